"""Chooses the cheapest strategy that meets the goal on half of the questions and again on the held-out half."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from reasoning_guard.lab.analysis.intervals import Figure, estimate_difference, estimate_rate, estimate_ratio
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.analysis.votes import Ints, StrategyStats
from reasoning_guard.lab.errors import LabError

MIN_QUESTIONS = 10
DEFAULT_TOLERANCE = 0.01

GoalVerdict = Literal["met", "open", "missed", "best", "unreachable"]
"""`open`: it meets the goal, and its interval allows a miss. The last three give the most accurate strategy."""


@dataclass(frozen=True, slots=True)
class Goal:
    """An accuracy to reach or, with no target, the accepted loss against the most accurate strategy."""

    target: float | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.target is not None and self.tolerance is not None:
            raise LabError("Give a target or a tolerance, not both.")
        for name, value in (("target", self.target), ("tolerance", self.tolerance)):
            if value is not None and not 0 <= value <= 1:
                raise LabError(f"The {name} is a fraction from 0 to 1, such as 0.9 for 90%, not {value:g}.")

    @property
    def max_loss(self) -> float:
        return DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance

    def __str__(self) -> str:
        if self.target is None:
            return f"an accuracy within {format_tolerance(self.max_loss)} of the best"
        return f"an accuracy of {self.target:.1%}"


@dataclass(frozen=True, slots=True)
class Recommendation:
    """Every figure comes from the held-out questions."""

    strategy: Strategy
    block: str
    goal: Goal
    verdict: GoalVerdict
    accuracy: Figure
    cost: Figure
    best: Strategy
    """The most accurate strategy on all the questions."""
    against_best: Figure
    times_cheaper: Figure
    held_out: tuple[int, ...]
    """Rows of the analysis."""
    passed_over: tuple[Strategy, ...]
    """Cheaper ones that met the goal on the selection half, and missed it on the held-out half."""


def format_tolerance(tolerance: float) -> str:
    return f"{tolerance * 100:g} percentage point{'' if tolerance == 0.01 else 's'}"


def split_questions(questions: int, seed: int) -> tuple[Ints, Ints]:
    """Return the rows that select a strategy, and the held-out rows."""
    order = np.random.default_rng(seed).permutation(questions)
    return np.sort(order[: questions // 2]), np.sort(order[questions // 2 :])


def recommend_strategy(
    stats: Mapping[Strategy, StrategyStats],
    goal: Goal,
    *,
    route: str = "default",
    field: str | None = None,
    choices: Sequence[str] = (),
    ignore: Sequence[str] = (),
    seed: int = 0,
) -> Recommendation:
    selection_rows, held_out_rows = split_questions(len(next(iter(stats.values())).accuracy), seed)
    accuracy = {strategy: round(float(own.accuracy[selection_rows].mean()), 9) for strategy, own in stats.items()}
    cost = {strategy: float(own.cost[selection_rows].mean()) for strategy, own in stats.items()}
    # On all the questions, since on half of them a weak strategy can tie for first and become its own baseline.
    best = max(stats, key=lambda strategy: (round(float(stats[strategy].accuracy.mean()), 9), -cost[strategy]))
    top = stats[best]
    threshold = accuracy[best] - goal.max_loss if goal.target is None else goal.target
    held_out_threshold = (
        float(top.accuracy[held_out_rows].mean()) - goal.max_loss if goal.target is None else goal.target
    )

    eligible = sorted((strategy for strategy in stats if accuracy[strategy] >= threshold - 1e-9), key=cost.__getitem__)
    confirmed = [
        strategy for strategy in eligible if stats[strategy].accuracy[held_out_rows].mean() >= held_out_threshold - 1e-9
    ]
    chosen = confirmed[0] if confirmed else best

    own = stats[chosen]
    held_out_accuracy = estimate_rate(own.accuracy[held_out_rows])
    gap = (
        Figure(0, 0, 0)
        if chosen == best
        else estimate_difference(own.accuracy[held_out_rows], top.accuracy[held_out_rows])
    )
    verdict: GoalVerdict
    if not confirmed:
        verdict = "missed" if eligible else "unreachable"
    elif goal.target is None and chosen == best:
        verdict = "best"
    else:
        is_certain = gap.low >= -goal.max_loss if goal.target is None else held_out_accuracy.low >= goal.target
        verdict = "met" if is_certain else "open"
    return Recommendation(
        strategy=chosen,
        block=chosen.format_block(route, field, choices, ignore),
        goal=goal,
        verdict=verdict,
        accuracy=held_out_accuracy,
        cost=estimate_ratio(own.cost[held_out_rows]),
        best=best,
        against_best=gap,
        times_cheaper=estimate_ratio(top.cost[held_out_rows], own.cost[held_out_rows]),
        held_out=tuple(held_out_rows.tolist()),
        passed_over=tuple(strategy for strategy in eligible if cost[strategy] < cost[chosen]),
    )
