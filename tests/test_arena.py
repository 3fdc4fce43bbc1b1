"""The arena's harness, and a slice of its scenarios.

`python -m benchmarks.arena --family F --seed S --requests` shows a scenario that fails.
"""

from dataclasses import replace

import pytest

from benchmarks.arena.application import get_time_limit, run_application
from benchmarks.arena.clock import START, Clock
from benchmarks.arena.families import FAMILIES, list_default_mix
from benchmarks.arena.processes import create_pool, run_scenario
from benchmarks.arena.results import load_results, measure_scenario, save_results, summarize_trace
from benchmarks.arena.scenario import UNBOUNDED, Completion, Limit, Prompt, Quota, Scenario
from benchmarks.arena.server import Server
from benchmarks.arena.targets import BILL, LOST_CALLS, OVERRUN, evaluate_scenario, evaluate_totals

SLICE = [
    ("mixed", 3),
    ("runaway", 0),
    ("runaway", 1),
    ("cancellation", 1),
    ("length_limit", 0),
    ("long_prompt", 0),
    ("many_routes", 0),
    ("fleet", 1),
]


@pytest.fixture(scope="module")
def pool():
    with create_pool(1) as pool:
        yield pool


def build_scenario(call_count=2, reasoning_tokens=800, cancel_after=None, **settings):
    """By default each call generates 1,000 tokens in 10.2 s."""
    completions = (Completion(reasoning_tokens, visible_tokens=200),)
    prompts = tuple(Prompt(index, 10, completions, 100, cancel_after=cancel_after) for index in range(call_count))
    defaults = {"api": "responses", "model": "gpt-6.2-sol", "cap": 2000, "max_retries": 0}
    return Scenario(family="test", seed=0, prompts=prompts, **defaults | settings)


def summarize_bare_run(scenario):
    return summarize_trace(scenario, run_application(scenario, guarded=False, clock=Clock()))


def build_result(family="mixed", seed=0, cap_is_sufficient=True, **guard):
    bare = {"answered": range(10), "bill": 1_000_000, "duration_seconds": 0, "max_overrun_seconds": 0}
    totals = {"cap_is_sufficient": cap_is_sufficient, "finishable_count": 100, "finishable_tokens": 500_000}
    return {"family": family, "seed": seed, "bare": bare, "guard": bare | guard, **totals}


def index_results(*results):
    return {(result["family"], result["seed"]): result for result in results}


@pytest.mark.parametrize(("family", "seed"), SLICE)
def test_guard_meets_scenario_targets(pool, family, seed):
    result = pool.submit(measure_scenario, family, seed).result()
    misses = [str(measurement) for measurement in evaluate_scenario(result) if measurement.is_miss]
    assert not misses, str(FAMILIES[family].draw_scenario(seed))


def test_guard_meets_starved_targets(pool):
    results = index_results(pool.submit(measure_scenario, "starved", 0).result())
    assert [measurement.is_miss for measurement in evaluate_totals(results, baseline={})] == [False, False]


@pytest.mark.parametrize("uses_store", [False, True])
def test_each_run_starts_with_fresh_guard_state(pool, uses_store):
    scenario = build_scenario(20, reasoning_tokens=UNBOUNDED, uses_store=uses_store)
    first, second = (pool.submit(run_scenario, scenario, guarded=True).result() for _ in range(2))
    assert max(request.cap for request in first.requests) > scenario.cap
    assert first == second


@pytest.mark.parametrize(("uses_store", "truncates_again"), [(True, False), (False, True)])
def test_processes_share_history_only_through_the_store(pool, uses_store, truncates_again):
    scenario = build_scenario(60, reasoning_tokens=40_000, process_count=2, uses_store=uses_store)
    trace = pool.submit(run_scenario, scenario, guarded=True).result()
    second_process_request = next(request for request in trace.requests if request.prompt == 1)
    assert (second_process_request.result == "empty") == truncates_again


def test_concurrent_processes_share_one_timeline(pool):
    scenario = build_scenario(6, process_count=3, concurrent_processes=2, seconds_between_processes=60)
    trace = pool.submit(run_scenario, scenario, guarded=False).result()
    send_times = {request.prompt: request.seconds for request in trace.requests}
    assert send_times == pytest.approx({0: 0, 1: 0, 3: 10.2, 4: 10.2, 2: 80.4, 5: 90.6}, abs=1e-6)
    assert trace.end_time - START == pytest.approx(100.8)


def test_baseline_supplies_the_bare_run_of_the_same_scenario(pool, tmp_path):
    result = pool.submit(measure_scenario, "runaway", 0).result()
    result["bare"]["bill"] = 123
    save_results(tmp_path / "baseline.json", index_results(result))
    baseline = load_results(tmp_path / "baseline.json")["runaway", 0]
    assert pool.submit(measure_scenario, "runaway", 0, baseline).result() == result
    with pytest.raises(ValueError, match="different scenario for runaway 1"):
        pool.submit(measure_scenario, "runaway", 1, baseline).result()


def test_default_mix_has_five_scenarios_for_two_mixed_ones():
    assert len(set(list_default_mix(400, first_seed=0))) == 1000


@pytest.mark.parametrize(
    ("settings", "expected_misses"),
    [
        ({"answered": range(5), "bill": 1_350_000}, []),
        ({"answered": range(4)}, [LOST_CALLS]),
        ({"bill": 1_351_000}, [BILL]),
        ({"bill": 1_600_000, "duration_seconds": 86_400}, []),
        ({"bill": 9_000_000, "cap_is_sufficient": False}, []),
        ({"max_overrun_seconds": 0.01}, [OVERRUN]),
    ],
)
def test_scenario_target_limits(settings, expected_misses):
    assert [m.target for m in evaluate_scenario(build_result(**settings)) if m.is_miss] == expected_misses


def test_rescues_are_compared_by_call_on_shared_seeds():
    baseline = index_results(build_result(answered=range(30)), build_result(seed=1, answered=range(99)))
    results = index_results(build_result(answered=range(5, 28)), build_result(seed=2, answered=range(50)))
    assert [(m.value, m.is_miss) for m in evaluate_totals(results, baseline)] == [(18 / 20, True)]


def test_starved_totals_are_pooled():
    results = index_results(
        build_result("starved", 0, answered=range(100), bill=500_000),
        build_result("starved", 1, answered=range(92), bill=2_000_000),
    )
    assert [(m.value, m.is_miss) for m in evaluate_totals(results, baseline={})] == [(0.96, False), (2.5, True)]


@pytest.mark.parametrize(
    ("failure_count", "max_retries", "expected"), [(0, 2, 20), (1, 2, 40.5), (3, 2, 61.5), (1, 0, 20)]
)
def test_time_limit_grows_only_with_retries_that_the_sdk_would_make(failure_count, max_retries, expected):
    scenario = build_scenario(1)
    server = Server(replace(scenario, prompts=(scenario.prompts[0]._replace(transient_errors=failure_count),)))
    for _ in range(failure_count + 1):
        exchange = server.receive_request({"input": "0:", "model": scenario.model}, timeout=20)
        exchange.result = exchange.response.result
    assert get_time_limit(20, max_retries, server.exchanges) == expected


def test_overrun_is_measured_from_the_start_of_the_call(monkeypatch):
    monkeypatch.setattr("benchmarks.arena.application.get_time_limit", lambda *_: 4)
    assert summarize_bare_run(build_scenario(timeout=20))["max_overrun_seconds"] == 6.2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("finishes_abandoned", "expected_bill"), [(False, 1000), (True, 2000)])
def test_cancelled_calls_are_billed_and_unanswered(stream, finishes_abandoned, expected_bill):
    summary = summarize_bare_run(build_scenario(cancel_after=5.2, stream=stream, finishes_abandoned=finishes_abandoned))
    assert (summary["answered"], summary["bill"]) == ([], expected_bill)


@pytest.mark.parametrize("api", ["responses", "chat"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    ("settings", "answered_count", "bill"),
    [
        ({}, 2, 2000),
        ({"input_price_ratio": 0.2}, 2, 2004),
        ({"cap": 900}, 2, 1800),
        ({"cap": 800}, 0, 1600),
        ({"cap": 800, "application_retries": 2}, 0, 4800),
        ({"timeout": 5, "finishes_abandoned": True}, 0, 2000),
        ({"gateway_timeout": 5}, 0, pytest.approx(1000, abs=40)),
        ({"window": Limit(2000, "vllm"), "input_price_ratio": 0.2}, 0, 0),
        ({"window": Limit(2000, None)}, 2, 2000),
        ({"quota": Quota(3000, True, True, True, True, "openai", None)}, 1, 1000),
        ({"quota": Quota(3000, True, True, True, True, "openai", None), "max_retries": 1, "timeout": 11}, 2, 2000),
        ({"quota": Quota(3000, True, False, True, True, "openai", None)}, 2, 2000),
    ],
)
def test_bare_sdk_matches_hand_calculation(api, stream, sync, settings, answered_count, bill):
    summary = summarize_bare_run(build_scenario(api=api, stream=stream, sync=sync, **settings))
    assert (len(summary["answered"]), summary["bill"], summary["max_overrun_seconds"]) == (answered_count, bill, 0)
