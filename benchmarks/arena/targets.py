"""The guard's targets relative to the bare SDK: in each scenario, and over all scenarios."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.arena.results import Result, Results

DAILY_TOKENS, SECONDS_PER_DAY = 250_000, 86_400


class Target(NamedTuple):
    name: str
    limit: float
    format: str
    is_minimum: bool = False

    def format_limit(self) -> str:
        return f"at {'least' if self.is_minimum else 'most'} {self.limit:{self.format}}"


LOST_CALLS = Target("Calls answered fewer than the bare SDK", 5, ",.0f")
BILL = Target("Where the cap fits: the bill less 250,000 tokens a day, over the bare SDK's", 1.1, ".3f")
OVERRUN = Target("Seconds past `timeout` and the SDK's own retries", 0, ",.3f")
SCENARIO_TARGETS = (LOST_CALLS, BILL, OVERRUN)

RESCUED = Target("Calls rescued, over the baseline's", 0.95, ".1%", is_minimum=True)
STARVED_ANSWERED = Target("Cap too small, 15% runaways: others answered", 0.95, ".1%", is_minimum=True)
STARVED_BILL = Target("Cap too small, 15% runaways: the bill over the others' tokens", 2, ".2f")


class Measurement(NamedTuple):
    target: Target
    value: float
    subject: str
    """A family, or a family and a seed."""

    @property
    def is_miss(self) -> bool:
        return self.value < self.target.limit if self.target.is_minimum else self.value > self.target.limit

    def __str__(self) -> str:
        target, verdict = self.target, "MISSED" if self.is_miss else "met   "
        return f"{verdict} {self.subject}: {target.name}: {self.value:{target.format}} ({target.format_limit()})"


def evaluate_scenario(result: Result) -> Iterator[Measurement]:
    bare, guard, subject = result["bare"], result["guard"], f"{result['family']} {result['seed']}"
    yield Measurement(LOST_CALLS, len(bare["answered"]) - len(guard["answered"]), subject)
    if result["cap_is_sufficient"]:
        # A token bucket that starts full and refills over a day.
        allowance = DAILY_TOKENS * (1 + guard["duration_seconds"] / SECONDS_PER_DAY)
        yield Measurement(BILL, max(0, guard["bill"] - allowance) / max(1, bare["bill"]), subject)
    yield Measurement(OVERRUN, guard["max_overrun_seconds"], subject)


def count_rescued(results: Iterable[Result]) -> int:
    """Count the calls that the guard answers and the bare SDK does not."""
    return sum(len(set(result["guard"]["answered"]) - set(result["bare"]["answered"])) for result in results)


def group_by_family(results: Results) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results.values():
        groups.setdefault(result["family"], []).append(result)
    return groups


def evaluate_totals(results: Results, baseline: Results) -> Iterator[Measurement]:
    """Rescues are compared only on the scenarios that both `results` and `baseline` contain."""
    for family, group in group_by_family({key: results[key] for key in results if key in baseline}).items():
        if baseline_count := count_rescued(baseline[family, result["seed"]] for result in group):
            yield Measurement(RESCUED, count_rescued(group) / baseline_count, family)
    if starved := group_by_family(results).get("starved"):
        answered_count = sum(len(result["guard"]["answered"]) for result in starved)
        bill = sum(result["guard"]["bill"] for result in starved)
        yield Measurement(STARVED_ANSWERED, answered_count / sum(r["finishable_count"] for r in starved), "starved")
        yield Measurement(STARVED_BILL, bill / sum(result["finishable_tokens"] for result in starved), "starved")
