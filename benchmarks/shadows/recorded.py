"""Pairs of recorded settings on one task: the more expensive is the route's own, and the cheaper its candidate."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, count
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.shadows.route import Route
from benchmarks.traces import Row, boinf
from reasoning_guard.shadows.monitor import StudyMonitor
from reasoning_guard.testing import Received, Turn

TOLERANCE, MAX_SHADOWED = 0.02, 3000


class Pair(NamedTuple):
    name: str
    own: list[Row]
    candidate: list[Row]


class ReplayResult(NamedTuple):
    name: str
    gap: float
    loss: float
    saving: float
    """Times fewer tokens."""
    adopted_after: int | None


def list_pairs(data: Path) -> Iterator[Pair]:
    for (name, rows), (other_name, other_rows) in combinations(boinf(data), 2):
        if name.partition("__")[2] == other_name.partition("__")[2]:
            sides = sorted([(name, rows), (other_name, other_rows)], key=lambda side: -_compute_tokens(side[1]))
            if [row["gold"] for row in rows] != [row["gold"] for row in other_rows]:
                raise ValueError(f"{name} and {other_name} do not hold the same questions")
            yield Pair(f"{sides[0][0]} > {sides[1][0]}", sides[0][1], sides[1][1])


def replay_pair(pair: Pair, seed: int) -> ReplayResult:
    generator = random.Random(f"{pair.name} {seed}")

    def build_turn(request: Received) -> Turn:
        row = (pair.own if request.effort == "high" else pair.candidate)[int(request.prompt)]
        sample = generator.randrange(len(row["answers"]))
        answer = row["answers"][sample]
        # Recorded answers are compared as written, as the true gap is: each spelling becomes a number.
        # A sample with no answer becomes unique prose, since it agrees with nothing.
        text = (
            " ".join(f"{word}{next(failure_ids)}" for word in ("and", "so", "on") * 4)
            if answer is None
            else f"Answer: {numbers.setdefault(answer, len(numbers))}"
        )
        return Turn(text, thinking=row["output_tokens"][sample] or 0)

    numbers: dict[str, int] = {}
    failure_ids = count()
    route = Route(build_turn, {"candidates": [{"effort": "low"}], "tolerance": TOLERANCE, "reader": False})
    # A call that is not shadowed adds no evidence, so each one is, until the candidate is ruled out.
    with patch.object(StudyMonitor, "draw_uniform", lambda _: 0.0):
        while route.effort == "high" and route.shadowed_count <= MAX_SHADOWED and not _is_rejected(route):
            route.send_call(str(generator.randrange(len(pair.own))))
    return ReplayResult(
        name=pair.name,
        gap=_compute_agreement(pair.own, pair.own) - _compute_agreement(pair.own, pair.candidate),
        loss=_compute_accuracy(pair.own) - _compute_accuracy(pair.candidate),
        saving=_compute_tokens(pair.own) / _compute_tokens(pair.candidate),
        adopted_after=route.finding.calls if route.effort == "low" else None,
    )


def format_summary(results: list[ReplayResult]) -> Iterator[str]:
    def format_adopted(among: list[ReplayResult]) -> str:
        adopted = sum(result.adopted_after is not None for result in among)
        return f"{adopted} of {len(among)} ({adopted / max(len(among), 1):.1%})"

    adoptions = [result for result in results if result.adopted_after]
    good = [result for result in results if result.gap <= 0]
    worse = [result for result in results if result.gap > TOLERANCE]
    bad = [result for result in adoptions if result.loss > 0.03]
    calls = median(result.adopted_after for result in adoptions)
    yield f"Adopted: {format_adopted(results)}, after a median of {calls:.0f} shadowed calls"
    yield f"Of those whose gap is at most 0: {format_adopted(good)}"
    yield f"Of those whose gap is above the tolerance: {format_adopted(worse)}"
    yield f"Adoptions that lose more than 3 true points: {len(bad)} ({len(bad) / len(adoptions):.1%})"
    savings = [result.saving for result in adoptions]
    yield f"Times fewer tokens once adopted: median {median(savings):.2f}, at most {max(savings):.2f}"
    for result in good:
        if result.adopted_after is None:
            yield f"  missed {result.name}: gap {result.gap:.1%}, {result.saving:.2f} times fewer tokens"


def _is_rejected(route: Route) -> bool:
    return route.finding is not None and not route.was_shadowed


def _compute_agreement(rows: list[Row], others: list[Row]) -> float:
    """A sample with no answer agrees with nothing."""

    def compare_rows(row: Row, other: Row) -> float:
        counts, other_counts = Counter(row["answers"]), Counter(other["answers"])
        same = sum(n * other_counts[answer] for answer, n in counts.items() if answer is not None)
        return same / counts.total() / other_counts.total()

    return fmean(compare_rows(row, other) for row, other in zip(rows, others, strict=True))


def _compute_accuracy(rows: list[Row]) -> float:
    return fmean(row["answers"].count(row["gold"]) / len(row["answers"]) for row in rows)


def _compute_tokens(rows: list[Row]) -> float:
    return fmean(fmean(tokens or 0 for tokens in row["output_tokens"]) for row in rows)
