"""The probability of a correct answer from `n` independent samples, each correct with probability `p`."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import erfc, expm1, fsum, isfinite, isqrt, lgamma, log, log1p, sqrt
from typing import SupportsFloat

lazy import numpy as np
lazy from numpy.polynomial.legendre import leggauss
lazy from numpy.typing import NDArray

from reasoning_guard.plan._validation import check_count, check_positive, check_probability

type Floats = NDArray[np.float64]

_NEGLIGIBLE = 1e-18  # far below the rounding error of a sum of probabilities
_MAX_LINEAR_N = 1_000_000  # for functions whose time and memory grow with n
_MAX_PLURALITY_N = 10_000  # its time grows with n squared


def best_of_n(p: float, n: int) -> float:
    """Return the probability that any sample is correct, which is the accuracy with a perfect verifier."""
    check_probability(p=p)
    check_count(n=n)
    return 1.0 if p == 1 else abs(expm1(n * log1p(-p)))


def majority(p: float, n: int) -> float:
    """Return the probability that more than half of the samples are correct. A tie loses."""
    check_probability(p=p)
    check_count(_MAX_LINEAR_N, n=n)
    if p in (0, 1):
        return float(p)
    counts, logs = np.arange(n // 2 + 1, n + 1), _get_log_factorials(n)
    log_masses = logs[n] - logs[counts] - logs[n - counts] + counts * log(p) + (n - counts) * log1p(-p)
    return _clip_probability(np.exp(log_masses).sum())


def plurality(probs: Sequence[float], n: int, *, abstain: float = 0) -> float:
    """Return the probability that the answer with probability `probs[0]` wins a vote. A k-way tie counts 1/k.

    `probs` and `abstain`, the probability of no answer, must sum to 1.
    """
    check_probability(abstain=abstain, **{f"probs[{index}]": p for index, p in enumerate(probs)})
    check_count(_MAX_PLURALITY_N, n=n)
    total = fsum(probs) + abstain
    if len(probs) == 0 or abs(total - 1) > 1e-6:
        raise ValueError(f"probs must start with the correct answer and, with abstain, sum to 1, not {total:g}")

    # Multinomial counts are independent Poisson counts, conditioned on their sum being n. So for each vote count of the
    # correct answer, multiply the wrong answers' generating functions, truncated at that count, and take the
    # coefficient that brings the sum to n. An answer that ties is marked by t, since t^(k-1) integrates to 1/k.
    # Polynomials are represented by their values at `size` roots of unity, enough that no Poisson mass wraps around.
    size = (n + 10 * isqrt(n) + 40) | 1
    roots = np.exp(-2j * np.pi * np.arange(size) / size)
    frequencies = np.arange(size // 2 + 1)
    wrong_probs = Counter(p / total for p in probs[1:] if p > 0)  # equal probabilities share one polynomial
    exponents = np.array(list(wrong_probs.values()), dtype=np.int64)[:, None]
    wrong_masses = np.array([_compute_poisson_pmf(n * p, n) for p in wrong_probs]).reshape(-1, n + 1)
    abstentions = np.exp(n * abstain / total * (roots[frequencies] - 1))
    # The row of the inverse Fourier transform that gives coefficient n. Each frequency but 0 stands for two.
    inverse_row = abstentions * roots[-n * frequencies % size] * np.where(frequencies, 2, 1) / size
    correct_masses = _compute_poisson_pmf(n * probs[0] / total, n) / _compute_poisson_pmf(n, n)[n]

    probability = majority(probs[0] / total, n)
    vote_counts = 1 + np.flatnonzero(correct_masses[1 : n // 2 + 1] > _NEGLIGIBLE)
    fewer_votes = np.fft.rfft(wrong_masses[:, : min(vote_counts, default=1)], size)
    for vote_count in vote_counts.tolist():  # consecutive, since the Poisson distribution has one mode
        shift = roots[vote_count * frequencies % size]
        tied = wrong_masses[:, vote_count, None] * shift
        nodes, weights = _compute_quadrature(min(len(probs) - 1, n // vote_count - 1))
        factors = fewer_votes + nodes[:, None, None] * tied
        products = (factors if wrong_probs.total() == len(wrong_probs) else factors**exponents).prod(axis=1)
        probability += correct_masses[vote_count] * (weights @ products * shift @ inverse_row).real
        fewer_votes += tied
    return _clip_probability(probability)


def coverage(a: float, b: float, n: int) -> float:
    """Return the mean of `best_of_n` over questions whose `p` is distributed as Beta(a, b)."""
    check_positive(a=a, b=b)
    check_count(_MAX_LINEAR_N, n=n)
    indexes = np.arange(n)
    return _clip_probability(1 - np.prod((b + indexes) / (a + b + indexes)))


def verified(p: float, n: int, tpr: float, fpr: float) -> float:
    """Return the accuracy of the first sample that a verifier accepts, or of the first sample if it accepts none.

    It accepts a correct sample with probability `tpr`, and a wrong one with probability `fpr`.
    """
    check_probability(p=p, tpr=tpr, fpr=fpr)
    check_count(n=n)
    accept_rate = _clip_probability(p * tpr + (1 - p) * fpr)
    precision = p * tpr / accept_rate if accept_rate else 0
    return _clip_probability(best_of_n(accept_rate, n) * precision + p * (1 - tpr) * (1 - accept_rate) ** (n - 1))


def top_score(p: float, n: int, right: tuple[float, float], wrong: tuple[float, float]) -> float:
    """Return the accuracy of the highest-scoring sample. `right` and `wrong` are the normal scores' (mean, sd).

    It is a numerical integral, accurate to about 1e-5.
    """
    check_probability(p=p)
    check_count(n=n)
    for name, normal in (("right", right), ("wrong", wrong)):
        if np.shape(normal) != (2,) or not all(map(isfinite, normal)) or normal[1] <= 0:
            raise ValueError(f"{name} must be (mean, sd), finite and with sd above 0, not {normal!r}")
    right_cdf, wrong_cdf = _compute_normal_cdfs(tuple(right), tuple(wrong))
    cdf = p * right_cdf + (1 - p) * wrong_cdf
    # The probability that the top score is in each interval, times the fraction of its samples that are correct.
    masses = np.diff(cdf)
    correct_fractions = np.divide(np.diff(p * right_cdf), masses, out=np.zeros_like(masses), where=masses > 0)
    return _clip_probability(np.diff(cdf**n) @ correct_fractions)


def _clip_probability(value: SupportsFloat) -> float:
    return min(1.0, max(0.0, float(value)))


def _get_log_factorials(n: int) -> Floats:
    return _compute_log_factorials(1 << int(n).bit_length())[: n + 1]


@lru_cache(maxsize=1)
def _compute_log_factorials(count: int) -> Floats:
    return np.fromiter(map(lgamma, range(1, count + 1)), np.float64, count)


def _compute_poisson_pmf(mean: float, n: int) -> Floats:
    counts = np.arange(n + 1, dtype=np.float64)
    if mean == 0:
        return np.where(counts == 0, 1.0, 0.0)
    masses: Floats = np.exp(counts * log(mean) - mean - _get_log_factorials(n))
    return masses


@lru_cache(maxsize=256)
def _compute_quadrature(degree: int) -> tuple[Floats, Floats]:
    """Return Gauss-Legendre nodes and weights on [0, 1] that are exact for polynomials of `degree`."""
    nodes, weights = leggauss(degree // 2 + 1)
    return (nodes + 1) / 2, weights / 2


@lru_cache(maxsize=1)
def _compute_normal_cdfs(*normals: tuple[float, ...]) -> list[Floats]:
    """Evaluate each (mean, sd) on the union of their grids, so that a narrow one is resolved beside a wide one."""
    scores = np.unique([mean + sd * np.linspace(-8, 8, 2001) for mean, sd in normals])
    return [np.array([erfc(z) / 2 for z in ((mean - scores) / (sd * sqrt(2))).tolist()]) for mean, sd in normals]
