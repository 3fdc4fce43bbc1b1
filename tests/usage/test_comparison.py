"""The usual call costs $11: $1 of input, $8 of thinking and $2 of answer."""

import random
import re
import time
from decimal import Decimal

import pytest

from reasoning_guard.lab.report.usage_comparison import list_waterfall_steps
from reasoning_guard.lab.usage import Period, read_usage

NO_USAGE = dict.fromkeys(("input_tokens", "output_tokens", "reasoning_tokens"))
USUAL = {}
UNPRICED = {"cost_usd": None, "unpriced": "no_price"}
FREE = {"cost_usd": 0, "usage": NO_USAGE, "outcome": "failed"}
STATED = {"cost_usd": 11, "usage": NO_USAGE}
UNCOUNTED = {"counted": False}
LOW = {"effort": "low", "thinking": 500}
SHORT_ROUTE = {"route": "short", "thinking": 500}
PRIORITY = {"service_tier": "priority", "prices": (2, 8)}
RETRIED = {"discarded": ("cap", 1000)}
MARCH = ("--since", "2026-03", "--until", "2026-03", "--compare")


@pytest.fixture
def write_months(write_log, build_line):
    return lambda old, new: write_log(
        *(build_line("2026-02-10", **call) for call in old), *(build_line(**call) for call in new)
    )


@pytest.fixture
def compare_months(write_months):
    def compare_months(old, new):
        march = Period.parse_range("2026-03")
        result = read_usage([write_months(old, new)], period=march, against=march.get_previous()).comparison
        assert sum(result.parts_usd.values()) == pytest.approx(result.change_usd, abs=1e-7)
        assert sum(result.parts_s.values()) == pytest.approx(result.change_s or 0, abs=1e-7)
        for route in result.routes:
            change_usd = (route.after.spend_usd or 0) - (route.before.spend_usd or 0)
            assert sum(route.parts_usd.values()) == pytest.approx(change_usd, abs=1e-7)
        return result

    return compare_months


def build_varied_calls(more_answer=0, **fields):
    lengths = ((1000, 100), (3000, 900), (500, 500))
    return [
        {"input_tokens": input_tokens, "thinking": 0, "answer": answer + more_answer} | fields
        for input_tokens, answer in lengths
    ]


CASES = {
    "nothing": ([USUAL, LOW], [LOW, USUAL], {}),
    "volume": ([USUAL, LOW], [USUAL, LOW] * 3, {"volume": 32}),
    "mix": ([USUAL, LOW, LOW], [USUAL, USUAL, LOW], {"mix": 6}),
    "thinking": ([USUAL], [{"thinking": 3000}], {"thinking_length": 4}),
    "answer": ([USUAL], [{"answer": 250}], {"answer_length": -1}),
    "input": ([USUAL], [{"input_tokens": 4000}], {"input_length": 3}),
    "price": ([USUAL], [{"prices": (2, 2)}], {"price": -4}),
    "all at once": (
        [USUAL, LOW],
        [{"input_tokens": 2000, "thinking": 3000, "answer": 1000, "prices": (1, 5)}] * 3 + [LOW],
        {"volume": 16, "mix": 6, "thinking_length": 12, "answer_length": 6, "input_length": 3, "price": 12},
    ),
    "a new model": ([USUAL, USUAL], [USUAL, {"model": "new", "prices": (2, 8)}], {"mix": 11}),
    "an effort is gone": ([USUAL, LOW], [USUAL, USUAL], {"mix": 6}),
    "calls that did not think now do": ([USUAL, {"thinking": 0}], [USUAL, USUAL], {"thinking_length": 8}),
    "a price is lost": ([USUAL, USUAL], [USUAL, UNPRICED], {"unpriced_calls": -11}),
    "a price is found": ([UNPRICED], [USUAL], {"unpriced_calls": 11}),
    "an outage": ([USUAL, USUAL], [USUAL, FREE], {"free_calls": -11}),
    "counts are lost": ([USUAL] * 3, [USUAL, UNCOUNTED, STATED], {}),
    "uncounted and longer": ([USUAL], [UNCOUNTED | {"thinking": 3000}], {"output_length": 4}),
    "never counted": (build_varied_calls(**UNCOUNTED), build_varied_calls(250, **UNCOUNTED), {"output_length": 3}),
    "a model that does not reason": (
        build_varied_calls(),
        build_varied_calls(250, prices=(2, 4)),
        {"answer_length": 3, "price": 4.5},
    ),
    "a rate from another effort": ([LOW, {"thinking": 0}], [LOW, {"thinking": 0, "answer": 750}], {"answer_length": 1}),
    "no rate": ([{"thinking": 0}], [{"thinking": 0, "answer": 750}], {"not_split": 1}),
    "no one rate": (
        build_varied_calls() + build_varied_calls(1, prices=(2, 8)),
        build_varied_calls(250) + build_varied_calls(251, prices=(2, 8)),
        {"not_split": 9},
    ),
    "no tokens": ([STATED], [STATED | {"cost_usd": 15}], {"not_split": 4}),
    "route mix": ([USUAL, SHORT_ROUTE], [USUAL, USUAL], {"route_mix": 6}),
    "a new route": ([USUAL], [USUAL, SHORT_ROUTE], {"volume": 11, "route_mix": -6}),
    "a new tier": ([USUAL], [PRIORITY], {"service_tier": 11}),
    "a tier's share": ([USUAL, USUAL, PRIORITY], [USUAL, PRIORITY, PRIORITY], {"service_tier": 11}),
    "a tier is first logged": ([USUAL], [{"service_tier": "default", "prices": (2, 8)}], {"price": 11}),
    "a tier with no reasoning": (build_varied_calls(), build_varied_calls(**PRIORITY), {"service_tier": 10.5}),
    "a tier and a length": ([USUAL], [PRIORITY | {"thinking": 3000}], {"thinking_length": 4, "service_tier": 15}),
    "cache misses": ([{"cached": 1000}], [USUAL], {"cache": 0.9}),
    "cache hits": ([USUAL], [{"cached": 500}], {"cache": -0.45}),
    "a price with the same cache": ([{"cached": 500}], [{"cached": 500, "prices": (2, 4)}], {"price": 0.55}),
    "a tier and the cache": ([{"cached": 1000}], [PRIORITY], {"service_tier": 10.1, "cache": 1.8}),
    "a retry": ([USUAL], [RETRIED], {"retries": 5}),
    "a tier with the same retries": ([RETRIED], [RETRIED | PRIORITY], {"service_tier": 16}),
    "a loop": ([USUAL], [{"discarded": ("loop", 5000)}], {"loops": 21}),
    "no earlier calls": ([], [USUAL, UNPRICED], {"volume": 11}),
    "no later calls": ([USUAL], [], {"volume": -11}),
    "no calls": ([], [], {}),
}


@pytest.mark.parametrize(("old", "new", "parts"), CASES.values(), ids=CASES)
def test_a_known_split(compare_months, old, new, parts):
    assert {part: usd for part, usd in compare_months(old, new).parts_usd.items() if usd} == pytest.approx(parts)


# The usual call generates 2,500 tokens in 25 s.
LATENCY_CASES = {
    "reasoning": ([{"thinking": 4000, "duration_s": 45}], {"thinking_length": 20}),
    "reasoning, after a fixed overhead": ([{"thinking": 4000, "duration_s": 35}], {"thinking_length": 10}),
    "answer": ([{"answer": 1000, "duration_s": 30}], {"answer_length": 5}),
    "speed": ([{"duration_s": 40}], {"token_speed": 15}),
    "reasoning and speed": ([{"thinking": 4500, "duration_s": 100}], {"thinking_length": 25, "token_speed": 50}),
    "a limiter": ([{"duration_s": 31, "wait_s": 6}], {"waits": 6}),
    "429s": ([USUAL, {"discarded": ("429", 0), "duration_s": 35, "wait_s": 8}], {"waits": 4, "errors": 1}),
    "fast failures": ([USUAL, FREE | {"duration_s": 1}], {"errors": -12}),
    "a retry": ([RETRIED | {"duration_s": 35}], {"retries": 10}),
    "a loop": ([{"discarded": ("loop", 5000), "duration_s": 75}], {"loops": 50}),
    "an effort": ([LOW | {"duration_s": 10}], {"mix": -15}),
    "a route": ([USUAL, SHORT_ROUTE | {"duration_s": 11}], {"route_mix": -7}),
    "no tokens": ([STATED | {"duration_s": 30}], {"not_split": 5}),
}


@pytest.mark.parametrize(("new", "parts"), LATENCY_CASES.values(), ids=LATENCY_CASES)
def test_a_known_latency_split(compare_months, new, parts):
    assert {part: value for part, value in compare_months([USUAL], new).parts_s.items() if value} == pytest.approx(
        parts
    )


def test_unknown_durations_have_no_split(compare_months):
    comparison = compare_months([{"duration_s": 0}], [USUAL])
    assert (comparison.before.latency.mean_s, comparison.change_s, comparison.parts_s) == (None, None, {})


def test_the_last_minutes_compare_with_those_before(run_json_report, write_log, build_line):
    def build_recent_line(minutes_ago, **fields):
        return build_line(**fields) | {"started_at": time.time() - 60 * minutes_ago}

    log = write_log(
        build_recent_line(40),
        build_recent_line(20, policy_version="a"),
        build_recent_line(5, policy_version="b", **PRIORITY),
    )
    spend, _, _, policy = run_json_report(log, "--since", "15min", "--compare")["findings"]
    assert spend["causes"] == ["+$11.00 service tier (triage: tier default -> priority)"]
    assert policy["headline"] == "Policy version: a -> b"


@pytest.mark.parametrize("seed", range(20))
def test_any_parts_add_up_even_as_printed(compare_months, seed):
    rng = random.Random(seed)

    def call():
        lengths = {name: rng.choice([0, rng.randrange(3000)]) for name in ("input_tokens", "thinking", "answer")}
        kind = rng.choice([USUAL, USUAL, LOW, UNPRICED, FREE, STATED, UNCOUNTED])
        keys = {"route": rng.choice("xy"), "model": rng.choice("abc"), "service_tier": rng.choice([None, "flex"])}
        keys |= {"cached": rng.randrange(lengths["input_tokens"] + 1), "duration_s": rng.choice([0, 9 * rng.random()])}
        return lengths | keys | {"prices": (rng.random(), rng.random()), "wait_s": keys["duration_s"] / 3} | kind

    result = compare_months(*([STATED, *(call() for _ in range(rng.randrange(30)))] for _ in range(2)))
    *shown, after = (Decimal(re.sub(r"[$,+]", "", step.text)) for step in list_waterfall_steps(result))
    assert sum(shown) == after


def test_the_terminal_json_and_page_agree(run, run_json_report, write_months):
    log = write_months([USUAL], [{"thinking": 3000}] * 2)
    text = " ".join(run("report", log, *MARCH, "--html", log.with_suffix(".html")).stdout.split())
    assert "Spend: $11.00 -> $30.00 (+172.7%), for 1 -> 2 calls" in text
    assert "reasoning length triage: reasoning tokens per response 2,000 -> 3,000 +$8.00" in text
    assert "triage reasoning length 1 -> 2 $11.00 -> $30.00 25.0 s -> 25.0 s" in text
    assert "The periods last 28 and 31 days" in text
    assert "covers only part of the earlier period" in text
    assert run_json_report(log, *MARCH)["comparison"]["parts_usd"]["thinking_length"] == pytest.approx(8)
    page = log.with_suffix(".html").read_text(encoding="utf-8")
    assert 'alt="A waterfall' in page
    assert "<li>+$8.00 reasoning length (triage: " in page


def test_another_period_and_one_route(run_json_report, write_log, build_line):
    log = write_log(
        build_line("2026-01-05"),
        build_line("2026-01-05", route="other"),
        build_line("2026-02-05"),
        build_line(),
        build_line(),
    )
    result = run_json_report(log, *MARCH, "--against", "2026-01", "--route", "triage")["comparison"]
    assert (result["before"]["spend_usd"], result["after"]["spend_usd"]) == (11, 22)


@pytest.mark.parametrize("new", [[], [UNPRICED]])
def test_an_unknown_spend_is_not_zero(run, run_json_report, write_months, new):
    log = write_months([UNPRICED | {"estimated_cost_usd": 3}], new)
    assert run_json_report(log, *MARCH)["comparison"]["before"]["spend_usd"] is None
    assert (
        "The estimate for unknown costs is $3.00"
        in run("report", log, *MARCH, "--html", log.with_suffix(".html")).stdout
    )
