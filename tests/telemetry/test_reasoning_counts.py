"""Estimated and unknown reasoning counts, loops and reasoning limits, in metrics, spans and the usage log."""

import json

import pytest

from reasoning_guard.telemetry import metrics as m
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig
from tests.telemetry.scripted_rig import ANSWER, LOOP, LOOP_TOKENS, OUTPUT_USD, Response, ScriptedRig, build_reasoning

NO_COUNT = {"usage": {"prompt_tokens": 100, "completion_tokens": 900}}
REASONING_ATTRIBUTE = "gen_ai.usage.reasoning.output_tokens"
SUBTOTALS = (m.ESTIMATED_REASONING, m.ESTIMATED_OUTPUT, m.UNCOUNTED, m.UNCOUNTED_OUTPUT, m.UNCOUNTED_COST, m.LOOPS)


def read_counters(rig, *metrics):
    """Return each counter's total, which both back ends must agree on, or `None` if it has no series."""
    samples, otel = [sample for family in rig.registry.collect() for sample in family.samples], rig.otel()
    prometheus_values = [[s.value for s in samples if s.name == metric.prometheus_name] for metric in metrics]
    assert prometheus_values == [[point.value for point in otel.get(metric.otel_name, ())] for metric in metrics]
    return [sum(values) if values else None for values in prometheus_values]


def list_flags(span):
    flags = (name.partition(".") for name, value in span.attributes.items() if value is True)
    return sorted(name for prefix, _, name in flags if prefix == "reasoning_guard")


@pytest.mark.parametrize("thinking", [0, 400])
def test_a_servers_own_count_has_no_mark(thinking, tmp_path):
    rig = Rig(Turn(thinking=thinking))
    rig.ask(client=rig.new_client(usage_log=tmp_path / "log"))
    assert read_counters(rig, m.REASONING, m.REASONING_COST) == pytest.approx([thinking, thinking * OUTPUT_USD])
    assert read_counters(rig, *SUBTOTALS, m.LOOP_TOKENS) == [None] * 7
    assert (rig.spans[0].attributes[REASONING_ATTRIBUTE], list_flags(rig.spans[0])) == (thinking, [])
    assert "is_estimated" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_an_estimate_is_counted_and_marked(stream, tmp_path):
    rig = Rig(Turn(thinking=2000), dialect="llama.cpp")
    list(rig.ask("chat", client=rig.new_client(usage_log=tmp_path / "log"), stream=stream))
    estimate = rig.last.usage.reasoning_tokens
    assert estimate == pytest.approx(2000, rel=0.05)
    assert read_counters(rig, m.REASONING, m.ESTIMATED_REASONING, m.UNCOUNTED) == [estimate, estimate, None]
    assert rig.metric("call_reasoning_tokens_sum") == rig.spans[0].attributes[REASONING_ATTRIBUTE] == estimate
    assert list_flags(rig.spans[0]) == ["reasoning_is_estimated"]
    line = json.loads((tmp_path / "log").read_text())
    assert line["usage"]["reasoning_is_estimated"] is line["attempts"][0]["usage"]["reasoning_is_estimated"] is True


@pytest.mark.parametrize(
    ("overrides", "output_tokens", "cost_usd"), [(NO_COUNT, 900, 0.0092), ({"usage": None}, None, None)]
)
def test_an_unknown_count_has_no_series_and_its_call_is_counted(overrides, output_tokens, cost_usd):
    rig = Rig(Turn(thinking=800, overrides=overrides))
    rig.ask("chat")
    assert read_counters(rig, m.REASONING, m.REASONING_COST, m.UNCOUNTED) == [None, None, 1]
    assert read_counters(rig, m.OUTPUT, m.UNCOUNTED_OUTPUT) == [output_tokens, output_tokens]
    assert read_counters(rig, m.UNCOUNTED_COST) == [cost_usd and pytest.approx(cost_usd)]
    assert (rig.metric("call_reasoning_tokens_count"), m.CALL_REASONING.otel_name in rig.otel()) == (0, False)
    assert (rig.spans[0].attributes.get(REASONING_ATTRIBUTE), list_flags(rig.spans[0])) == (
        None,
        ["reasoning_uncounted"],
    )


@pytest.mark.parametrize("thinking", [0, 400])
def test_a_count_that_covers_one_of_two_attempts_is_not_the_calls_count(thinking):
    rig = Rig([Turn(thinking=5000, overrides=NO_COUNT), Turn(thinking=thinking)])
    rig.ask("chat", cap=900)
    assert read_counters(rig, m.REASONING, m.UNCOUNTED, m.UNCOUNTED_OUTPUT) == [thinking, 1, 900]
    assert rig.metric("call_reasoning_tokens_count") == 0
    assert rig.spans[0].attributes.get(REASONING_ATTRIBUTE) == (thinking or None)


def test_a_request_that_was_not_billed_does_not_make_the_count_unknown():
    rig = Rig([Turn(error=Refusal.rate_limited()), Turn(thinking=400)])
    rig.ask(client=rig.new_client(max_retries=1))
    assert (len(rig.last.attempts), rig.metric("call_reasoning_tokens_sum")) == (2, 400)
    assert read_counters(rig, m.UNCOUNTED) == [None]


def test_a_loop_that_ran_to_the_cap_has_its_exact_tokens():
    rig = ScriptedRig(LOOP, ANSWER)
    rig.send_chat(cap=LOOP_TOKENS)
    assert read_counters(rig, m.LOOPS, m.LOOP_TOKENS) == [1, LOOP_TOKENS]
    assert (rig.metric("cuts_total", cause="loop"), rig.metric("cuts_total", cause="cap")) == (1, 0)


def test_a_stopped_loop_has_estimated_tokens_and_cost():
    rig = ScriptedRig(LOOP, ANSWER)
    rig.send_chat(cap=LOOP_TOKENS, stream=True)
    estimate = rig.last.attempts[0].usage.output_tokens
    assert 0 < estimate < LOOP_TOKENS / 2
    assert read_counters(rig, m.LOOPS, m.LOOP_TOKENS, m.ESTIMATED_OUTPUT) == [1, estimate, estimate]
    # The second attempt has the server's own counts.
    assert read_counters(rig, m.ESTIMATED_REASONING, m.REASONING, m.OUTPUT) == [estimate, estimate + 49, estimate + 50]
    assert rig.metric("estimated_cost_usd_total") >= estimate * OUTPUT_USD
    assert list_flags(rig.spans[0]) == ["output_is_estimated", "reasoning_is_estimated"]


def test_a_reasoning_limit_is_not_a_truncation():
    host = {"like": "llama.cpp", "thinking_budget": ""}
    rig = ScriptedRig(Response(build_reasoning(3000)), Response([]), host=host, max_reasoning_tokens=900)
    rig.send_chat(model="smol3", cap=1000)
    assert [attempt.cut for attempt in rig.last.attempts] == ["reasoning_limit", None]
    assert [rig.metric(f"{name}_total") for name in ("cuts", "wasted_tokens", "near_cap_calls", "loops")] == [0] * 4
    assert (rig.metric("changes_total", cause="reasoning_limited"), rig.metric("retries_total", cause="force")) == (
        1,
        1,
    )
