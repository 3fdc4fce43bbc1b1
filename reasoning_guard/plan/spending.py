"""Chooses a sample count. A curve maps n to accuracy, such as `lambda n: majority(0.6, n)`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from reasoning_guard.plan._validation import (
    MAX_COUNT,
    check_count,
    check_non_negative,
    check_positive,
    check_probability,
)

Curve = Callable[[int], float]

MAX_N = 256
_TOLERANCE = 1e-12


@dataclass(frozen=True, slots=True)
class Comparison:
    """The best sample count that costs no more than one stronger call."""

    affordable: int  # the sample count that `strong_cost` pays for
    n: int  # the smallest count that reaches `accuracy`
    accuracy: float
    cost: float
    strong_accuracy: float
    strong_cost: float

    @property
    def samples_win(self) -> bool:
        return self.accuracy > self.strong_accuracy + _TOLERANCE


def cost_per_correct(sample_cost: float, accuracy: float, n: int = 1) -> float:
    """Return the cost of `n` samples divided by their combined `accuracy`, or infinity if that is 0."""
    check_non_negative(sample_cost=sample_cost)
    check_probability(accuracy=accuracy)
    check_count(n=n)
    return n * sample_cost / accuracy if accuracy else inf


def smallest_n(curve: Curve, target: float, *, max_n: int = MAX_N) -> int | None:
    """Return the smallest n that reaches `target`, or `None` if no n up to `max_n` does.

    It tries every n, since a curve can dip at even n, or peak and then fall.
    """
    check_probability(target=target)
    check_count(max_n=max_n)
    if target == 1:
        raise ValueError("target must be below 1: a curve reaches 1 only by rounding")
    return next((n for n in range(1, max_n + 1) if curve(n) >= target - _TOLERANCE), None)


def equal_spend(
    curve: Curve, *, sample_cost: float, strong_accuracy: float, strong_cost: float, max_n: int = MAX_N
) -> Comparison:
    """Compare one stronger call with the best sample count, up to `max_n`, that its cost pays for."""
    check_positive(sample_cost=sample_cost, strong_cost=strong_cost)
    check_probability(strong_accuracy=strong_accuracy)
    check_count(max_n=max_n)
    affordable = int(min(strong_cost / sample_cost * (1 + _TOLERANCE), MAX_COUNT))
    if affordable < 1:
        raise ValueError(f"strong_cost ({strong_cost:g}) must be at least sample_cost ({sample_cost:g})")
    accuracies = [curve(n) for n in range(1, min(affordable, max_n) + 1)]
    best = max(accuracies)
    n = next(n for n, accuracy in enumerate(accuracies, start=1) if accuracy >= best - _TOLERANCE)
    return Comparison(affordable, n, accuracies[n - 1], n * sample_cost, strong_accuracy, strong_cost)
