"""The result of a scenario, in the JSON format of `--save` and `--baseline`."""

import json
from pathlib import Path
from typing import TypedDict

from benchmarks.arena.application import Trace
from benchmarks.arena.clock import START
from benchmarks.arena.families import FAMILIES
from benchmarks.arena.processes import run_scenario
from benchmarks.arena.scenario import Scenario


class RunSummary(TypedDict):
    answered: list[int]
    """The indexes of the answered calls."""
    bill: float
    """In units of the price of one output token."""
    duration_seconds: float
    max_overrun_seconds: float


class Result(TypedDict):
    family: str
    seed: int
    digest: str
    cap_is_sufficient: bool
    finishable_count: int
    finishable_tokens: int
    bare: RunSummary
    guard: RunSummary


type Results = dict[tuple[str, int], Result]
"""By family and seed."""


def summarize_trace(scenario: Scenario, trace: Trace) -> RunSummary:
    return RunSummary(
        answered=[
            index for index, prompt in enumerate(scenario.prompts) if scenario.is_answer(prompt, trace.outcomes[index])
        ],
        bill=sum(
            request.output_tokens + scenario.input_price_ratio * request.input_tokens for request in trace.requests
        ),
        duration_seconds=round(trace.end_time - START, 3),
        max_overrun_seconds=trace.max_overrun_seconds,
    )


def build_result(scenario: Scenario, bare: RunSummary, guard: RunSummary) -> Result:
    finishable = scenario.list_finishable_completions()
    return Result(
        family=scenario.family,
        seed=scenario.seed,
        digest=scenario.compute_digest(),
        cap_is_sufficient=scenario.is_cap_sufficient(),
        finishable_count=len(finishable),
        finishable_tokens=sum(completion.tokens for completion in finishable),
        bare=bare,
        guard=guard,
    )


def measure_scenario(family: str, seed: int, baseline: Result | None = None) -> Result:
    """Run in a worker of `create_pool`. With a `baseline`, reuse its run of the bare SDK."""
    scenario = FAMILIES[family].draw_scenario(seed)
    if baseline and baseline["digest"] != scenario.compute_digest():
        raise ValueError(f"The baseline has a different scenario for {family} {seed}. Record it again with --save.")
    bare = baseline["bare"] if baseline else summarize_trace(scenario, run_scenario(scenario, guarded=False))
    return build_result(scenario, bare, summarize_trace(scenario, run_scenario(scenario, guarded=True)))


def save_results(path: Path, results: Results) -> None:
    path.write_text(json.dumps(list(results.values()), separators=(",", ":")))


def load_results(path: Path) -> Results:
    return {(result["family"], result["seed"]): result for result in json.loads(path.read_text())}
