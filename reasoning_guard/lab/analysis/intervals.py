"""95% confidence intervals. Samples of one question are correlated, so the question is the sampling unit."""

from dataclasses import dataclass
from math import ceil, exp, inf, sqrt

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_Z = 1.959964


@dataclass(frozen=True, slots=True)
class Figure:
    value: float
    low: float
    high: float

    def contains(self, truth: float) -> bool:
        return self.low <= truth <= self.high


def compute_wilson_interval(rate: float, count: float) -> Figure:
    """For a proportion of `count` independent trials."""
    weight = _Z**2 / count
    center = (rate + weight / 2) / (1 + weight)
    half = sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return Figure(rate, max(0.0, min(rate, center - half)), min(1.0, max(rate, center + half)))


def estimate_rate(rates: Floats, weights: Floats | None = None) -> Figure:
    """Return the mean of one rate per question, with Wilson's interval at the effective sample size.

    `weights` is the fraction of each question's samples that count, if not all do.
    """
    weights = np.ones_like(rates) if weights is None else weights
    count = float(weights.sum())
    mean = min(max(float(rates.sum()) / count, 0.0), 1.0)
    # Add half a question at 0 and at 1, since a small set can miss the rare question that always fails.
    center = (count * mean + 0.5) / (count + 1)
    spread = float(((rates - center * weights) ** 2).sum()) + (center**2 + (1 - center) ** 2) / 2
    variance = spread / (count + 1)
    return compute_wilson_interval(mean, count * center * (1 - center) / variance)


def estimate_difference(first: Floats, second: Floats) -> Figure:
    """Return the mean of `first - second`, two rates on the same questions."""
    gaps = first - second
    count, mean = len(gaps), float(gaps.mean())
    # The 1 stands for a question on which they differ wholly, which a small set can miss.
    half = _compute_t_value(count) * sqrt(float(((gaps - mean) ** 2).sum()) + 1) / count
    return Figure(mean, max(-1.0, mean - half), min(1.0, mean + half))


def estimate_question_count(gap: Figure, count: int, limit: float) -> int:
    """Return how many questions would bring the interval of `gap`, measured on `count` questions, below `limit`."""
    variance = max(((gap.high - gap.value) * count / _compute_t_value(count)) ** 2 - 1, 0) / count
    margin = ((limit - gap.value) / _Z) ** 2
    return max(ceil((variance + sqrt(variance**2 + 4 * margin)) / (2 * margin)), count + 1)


def estimate_ratio(numerators: Floats, denominators: Floats | None = None) -> Figure:
    """Return a mean or a ratio of means, by the delta method on a log scale, as costs are skewed."""
    numerator, denominator = float(numerators.mean()), 1.0 if denominators is None else float(denominators.mean())
    if not denominator:
        return Figure(inf, 0.0, inf)
    if len(numerators) < 2 or not numerator:
        return Figure(numerator / denominator, 0.0, inf if numerator else 0.0)
    influence = numerators / numerator - (1 if denominators is None else denominators / denominator)
    factor = exp(_compute_t_value(len(numerators)) * float(influence.std(ddof=1)) / sqrt(len(numerators)))
    return Figure(numerator / denominator, numerator / denominator / factor, numerator / denominator * factor)


def estimate_quantile(values: Floats, level: float) -> Figure | None:
    """Return a quantile of a question-by-sample table in which NaN is unknown, by Woodruff's method."""
    known = ~np.isnan(values)
    if not known.any():
        return None
    value, counts = np.quantile(values[known], level), known.sum(axis=1)
    below = estimate_rate((values <= value).sum(axis=1)[counts > 0] / counts[counts > 0])
    levels = np.clip([level - (below.value - below.low), level + (below.high - below.value)], 0, 1)
    return Figure(float(value), *map(float, np.quantile(values[known], levels)))


def _compute_t_value(count: int) -> float:
    """Return the 97.5% quantile of Student's t, by Fisher's expansion."""
    freedom = max(count - 1, 1)
    return _Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
