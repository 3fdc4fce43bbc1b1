"""After an incident, the first lines of `report --compare` name it and its route, and no other cause."""

import random
import time
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from openai import OpenAIError

from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig
from tests.telemetry.scripted_rig import ANSWER, LOOP, LOOP_TOKENS, ScriptedRig

CALL_COUNT = 60
RATE_LIMITED = Turn(error=Refusal(429, "Rate limit reached."), headers={"retry-after-ms": "40"})
CAUSES = ("service tier", "prompt cache", "reasoning length", "repetition loops", "429", "list price", "not split")


def send_traffic(log, seed, *, reasoning_scale=1, cached_share=0.9, error_rate=0, **request):
    """Send calls on two routes. The arguments apply to `solve` alone."""
    rng = random.Random(seed)

    def build_turn(received):
        is_affected = received.body["input"] == "solve"
        if is_affected and rng.random() < error_rate:
            return RATE_LIMITED
        input_tokens = rng.randint(4000, 6000)
        return Turn(
            thinking=round(rng.lognormvariate(6.5, 0.4) * (reasoning_scale if is_affected else 1)),
            visible_tokens=rng.randint(50, 150),
            input_tokens=input_tokens,
            cached_tokens=round(input_tokens * (cached_share if is_affected else 0.9)),
        )

    rig = Rig(build_turn)
    client = rig.new_client(usage_log=log, max_retries=2)
    for _ in range(CALL_COUNT // 2):
        rig.ask(client=client.route("triage"), input="triage")
        with suppress(OpenAIError):
            rig.ask(client=client.route("solve"), input="solve", **request)


@pytest.fixture
def compare_phases(run, log):
    """Returns the findings that compare the calls of two functions."""

    def compare_phases(send_before, send_after):
        times = [time.time()]
        for send_calls in (send_before, send_after):
            send_calls()
            times.append(time.time())
        start, middle, end = (datetime.fromtimestamp(each, UTC).isoformat() for each in times)
        output = run("report", log, "--since", middle, "--until", end, "--against", f"{start}..{middle}").stdout
        return output.split("\n\n")[1]

    return compare_phases


def list_causes(findings):
    spend, _, remainder = findings.partition("Latency:")  # a fake server's latency is noise
    return [cause for cause in CAUSES if f" {cause} " in spend + remainder.partition("Errors:")[2]]


@pytest.mark.parametrize(
    ("incident", "expected_causes", "evidence"),
    [
        ({}, [], "Errors: 0.0% -> 0.0% of requests"),
        ({"service_tier": "priority"}, ["service tier"], "(solve: tier default -> priority)"),
        ({"cached_share": 0}, ["prompt cache"], "(solve: cached input 90.0% -> 0.0%)"),
        ({"reasoning_scale": 3}, ["reasoning length"], "(solve: reasoning tokens per response"),
        ({"error_rate": 0.5}, ["429"], "429 on solve: 0 -> "),
        ({"service_tier": "priority", "cached_share": 0}, ["service tier", "prompt cache"], "(solve: "),
    ],
    ids=["none", "tier", "cache", "reasoning", "429", "tier and cache"],
)
def test_the_findings_name_the_incident(compare_phases, log, incident, expected_causes, evidence):
    findings = compare_phases(lambda: send_traffic(log, 1), lambda: send_traffic(log, 2, **incident))
    assert list_causes(findings) == expected_causes
    assert evidence in findings


def test_a_small_change_in_cache_hits_is_noise(compare_phases, log):
    findings = compare_phases(lambda: send_traffic(log, 1), lambda: send_traffic(log, 2, cached_share=0.82))
    assert list_causes(findings) == []


@pytest.mark.parametrize("stream", [False, True], ids=["billed", "stopped"])
def test_the_findings_name_a_repetition_loop(compare_phases, log, stream):
    def send_calls(*responses):
        rig = ScriptedRig(*responses, usage_log=log)
        for _ in range(6):
            rig.send_chat(route="solve", cap=LOOP_TOKENS, stream=stream)

    findings = compare_phases(lambda: send_calls(ANSWER), lambda: send_calls(LOOP, ANSWER, LOOP, ANSWER))
    assert list_causes(findings) == ["repetition loops"]
    assert "repetition_loop on solve: 0 -> 2 requests, 0 -> 0 calls" in findings
