"""The monthly cost of one route under an output cap, in closed form."""

from dataclasses import dataclass
from math import erfc, exp, inf, log, sqrt
from statistics import NormalDist

from reasoning_guard.plan._validation import check_count, check_non_negative, check_positive, check_probability
from reasoning_guard.plan.spending import cost_per_correct


@dataclass(frozen=True, slots=True)
class Projection:
    """Costs are in dollars and waits in seconds."""

    p95_output_tokens: float  # without the cap
    cut: float  # the fraction of calls that are truncated
    blank: float  # the fraction truncated before any visible text, which `cut` includes
    accuracy: float  # with truncated calls counted as wrong
    cost_per_request: float
    cost_per_correct: float
    cost_per_month: float
    median_wait: float | None  # for the first visible token, among calls that have one
    p95_wait: float | None


@dataclass(frozen=True, slots=True)
class _Lognormal:
    median: float
    sigma: float

    def compute_cdf(self, limit: float, shift: float = 0) -> float:
        if self.sigma == 0 or self.median == 0 or limit <= 0:
            return float(self.median <= limit)
        return erfc((shift - (log(limit) - log(self.median)) / self.sigma) / sqrt(2)) / 2

    def compute_partial_mean(self, limit: float) -> float:
        """Return the mean, with values above `limit` counted as 0."""
        return self.median * exp(self.sigma**2 / 2) * self.compute_cdf(limit, shift=self.sigma)

    def compute_quantile(self, fraction: float) -> float:
        return self.median * exp(self.sigma * NormalDist().inv_cdf(fraction))


def project_month(
    *,
    requests: float,
    input_tokens: float,
    median_reasoning: float,
    visible_tokens: float,
    input_rate: float,
    output_rate: float,
    sigma: float = 0.6,
    cap: int | None = None,
    accuracy: float = 1,
    tokens_per_second: float | None = None,
    startup_seconds: float = 0,
) -> Projection:
    """Project `requests` calls whose reasoning is lognormal. A truncated call is billed at the cap and is wrong.

    Rates are dollars per million tokens, with no discount for cached input. `accuracy` is that of a call that is not
    truncated. The waits need `tokens_per_second`, and include `startup_seconds`, the time to the first token.
    """
    check_non_negative(
        requests=requests,
        input_tokens=input_tokens,
        median_reasoning=median_reasoning,
        visible_tokens=visible_tokens,
        input_rate=input_rate,
        output_rate=output_rate,
        sigma=sigma,
        startup_seconds=startup_seconds,
    )
    check_probability(accuracy=accuracy)
    if sigma > 10:
        raise ValueError(f"sigma, the standard deviation of the length's logarithm, must be at most 10, not {sigma!r}")
    if cap is not None:
        check_count(cap=cap)
    if tokens_per_second is not None:
        check_positive(tokens_per_second=tokens_per_second)

    reasoning = _Lognormal(median_reasoning, sigma)
    limit = cap or inf
    finished = reasoning.compute_cdf(limit - visible_tokens)
    non_empty = max(finished, reasoning.compute_cdf(limit - 1))
    billed_tokens = reasoning.compute_partial_mean(limit - visible_tokens) + finished * visible_tokens
    billed_tokens += (1 - finished) * (cap or 0)
    cost = (input_tokens * input_rate + billed_tokens * output_rate) / 1e6

    def compute_wait(fraction: float) -> float | None:
        if tokens_per_second is None or fraction * non_empty == 0:
            return None
        return startup_seconds + reasoning.compute_quantile(fraction * non_empty) / tokens_per_second

    return Projection(
        p95_output_tokens=reasoning.compute_quantile(0.95) + visible_tokens,
        cut=1 - finished,
        blank=1 - non_empty,
        accuracy=accuracy * finished,
        cost_per_request=cost,
        cost_per_correct=cost_per_correct(cost, accuracy * finished),
        cost_per_month=cost * requests,
        median_wait=compute_wait(0.5),
        p95_wait=compute_wait(0.95),
    )
