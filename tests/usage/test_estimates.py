"""Estimated and unknown reasoning counts, loops and reasoning limits, in the report."""

import csv
from contextlib import suppress

import pytest
from openai import OpenAIError

from reasoning_guard.lab.usage import read_usage
from reasoning_guard.testing import Turn
from tests.rig import Rig
from tests.telemetry.scripted_rig import (
    ANSWER,
    INPUT_TOKENS,
    INPUT_USD,
    LOOP,
    LOOP_TOKENS,
    OUTPUT_USD,
    Response,
    ScriptedRig,
    build_reasoning,
)

NO_COUNT = {"usage": {"prompt_tokens": 100, "completion_tokens": 900}}
LOOP_USD = INPUT_TOKENS * INPUT_USD + LOOP_TOKENS * OUTPUT_USD


@pytest.fixture
def read_report(run, log):
    return lambda *arguments: " ".join(run("report", log, *arguments).stdout.split())


def send_chat(log, route, *turns, dialect="openai", **request):
    rig = Rig(turns, dialect=dialect)
    rig.ask("chat", client=rig.new_client(usage_log=log).route(route), **request)
    return rig.last


def test_estimated_and_unknown_counts_are_marked_in_every_format(log, read_report, run_json_report, tmp_path):
    estimate = send_chat(log, "local", Turn(thinking=2000), dialect="llama.cpp").usage
    send_chat(log, "counted", Turn(thinking=300, visible_tokens=100))
    send_chat(log, "hidden", Turn(overrides=NO_COUNT))
    tokens, share = estimate.reasoning_tokens, estimate.reasoning_tokens / estimate.output_tokens

    text = read_report("--html", tmp_path / "page.html", "--csv", tmp_path / "out.csv")
    for output in (text, (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert f"~{share:.1%}" in output
        assert "75.0%" in output
        assert "~75.0%" not in output
        assert "The reasoning tokens of 1 call are estimated" in output
        assert "The reasoning count of 1 call is unknown" in output
    assert "Loops" not in text
    assert f"{estimate.output_tokens + 1300:,} ~{tokens + 300:,}+" in read_report("--by", "route")

    total = run_json_report(log)["total"]
    assert total["reasoning_share"] == pytest.approx((tokens + 300) / (estimate.output_tokens + 400))
    assert (total["reasoning_estimated"], total["reasoning_uncounted"]) == (1, 1)

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        columns = ("reasoning_tokens", "estimated_reasoning_tokens", "reasoning_uncounted")
        rows = {row["route"]: [row[name] for name in columns] for row in csv.DictReader(file)}
    assert rows == {"local": [str(tokens), str(tokens), "0"], "counted": ["300", "0", "0"], "hidden": ["", "0", "1"]}


@pytest.mark.parametrize(("thinking", "share", "tokens"), [(300, 0.75, 300), (0, None, None)])
def test_an_attempt_with_no_count_is_left_out_of_the_share(log, thinking, share, tokens):
    send_chat(log, "r", Turn(thinking=5000, overrides=NO_COUNT), Turn(thinking=thinking, visible_tokens=100), cap=900)
    usage = read_usage([log], by="route")
    assert (usage.total.reasoning_share, usage.total.reasoning_uncounted) == (share, 1)
    assert usage.groups.total.reasoning_tokens == tokens


def test_a_comparison_marks_estimated_reasoning(write_log, build_line, run):
    estimated = build_line("2026-03-10", thinking=3000)
    estimated["usage"]["reasoning_is_estimated"] = True
    log = write_log(build_line("2026-02-10"), estimated)
    assert "2,000 -> ~3,000" in run("report", log, "--since", "2026-03", "--until", "2026-03", "--compare").stdout


def test_loops_have_a_row_with_their_tokens_and_cost(log, read_report):
    ScriptedRig(LOOP, ANSWER, usage_log=log).send_chat(route="capped", cap=LOOP_TOKENS)
    rig = ScriptedRig(LOOP, ANSWER, usage_log=log)
    rig.send_chat(route="stopped", cap=LOOP_TOKENS, stream=True)
    tokens, estimated_usd = rig.last.attempts[0].usage.output_tokens, rig.last.estimated_cost_usd
    ScriptedRig(LOOP, ANSWER, usage_log=log).send_chat(route="unpriced", model="smol3", cap=LOOP_TOKENS)

    text = read_report()
    assert "capped 1 0 20,000 $0.20 " in text
    assert f"stopped 1 1 ~{tokens:,} ~${estimated_usd:.4f} " in text
    assert "unpriced 1 0 20,000 unknown " in text
    assert f"(total) 3 1 ~{2 * LOOP_TOKENS + tokens:,} ~${LOOP_USD + estimated_usd:.2f}+" in text


def test_a_loop_is_not_a_length(log, read_report):
    rig = ScriptedRig(ANSWER, LOOP, usage_log=log)
    rig.send_chat(cap=LOOP_TOKENS)
    for _ in range(2):
        with suppress(OpenAIError):
            rig.send_chat(cap=LOOP_TOKENS)
    total = read_usage([log]).total
    assert (total.calls, total.outcomes["completed"], total.replies, total.p99.tokens) == (3, 1, 1, 50)
    assert "50 50 50 0.0% 0.0%" in read_report()


def test_a_loop_is_replayed_as_a_billed_truncation(log):
    ScriptedRig(LOOP, ANSWER, usage_log=log).send_chat(cap=LOOP_TOKENS)
    (replay,) = read_usage([log], caps=[4000]).routes[0].under_caps
    assert (replay.cut, replay.blank) == (1, 1)
    assert replay.least_usd == pytest.approx(INPUT_TOKENS * INPUT_USD + 4000 * OUTPUT_USD)


def test_an_observed_loop_is_a_truncation_that_enforcing_would_resample(log):
    ScriptedRig(LOOP, usage_log=log, mode="observe").send_chat(cap=LOOP_TOKENS)
    enforcing = read_usage([log]).routes[0].enforcing
    assert (enforcing.cut, enforcing.changed, enforcing.given_room) == (1, 1, 0)
    assert enforcing.changes == {"resampled max_completion_tokens": 1}


@pytest.mark.parametrize("continues", [True, False])
def test_a_reasoning_limit_gives_a_finished_response_and_no_waste(log, continues):
    host = {"like": "llama.cpp", "thinking_budget": "", "continues": continues}
    responses = Response(build_reasoning(3000)), Response([])
    rig = ScriptedRig(*responses, usage_log=log, host=host, max_reasoning_tokens=900)
    rig.send_chat(model="smol3")
    assert rig.last.attempts[0].cut == "reasoning_limit"
    total = read_usage([log], caps=[500]).routes[0]
    assert (total.replies, total.cut_replies, total.wasted_tokens, total.loops.count) == (1, 0, 0, 0)
    assert (total.p50.tokens, total.p50.at_least) == (pytest.approx(900, rel=0.15), False)
    assert total.under_caps[0].cut == 1
