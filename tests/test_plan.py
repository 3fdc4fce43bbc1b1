from collections import Counter
from functools import partial
from itertools import product
from math import inf, nan, prod
from statistics import NormalDist

import numpy as np
import pytest

from reasoning_guard.plan import (
    best_of_n,
    cost_per_correct,
    coverage,
    equal_spend,
    majority,
    plurality,
    project_month,
    smallest_n,
    top_score,
    verified,
)

THINKING_OFF = [count / 32 for count in [10, 3, *[2] * 4, *[1] * 11]]
ROUTE = {
    "requests": 100_000,
    "input_tokens": 1200,
    "median_reasoning": 1500,
    "visible_tokens": 150,
    "input_rate": 2,
    "output_rate": 8,
    "cap": 4000,
}
noisy_scores = partial(top_score, 0.4, right=(1, 1), wrong=(0, 1.6))


def project(**changes):
    return project_month(**ROUTE | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (best_of_n, (0.3, 8), "0.942"),
        (best_of_n, (0.6, 4), "0.974"),
        (best_of_n, (0.1, 32), "0.966"),
        (majority, (0.55, 5), "0.5931"),
        (majority, (0.55, 129), "0.873"),
        (majority, (0.4, 129), "0.011"),
        (plurality, ([0.4, 0.35, 0.25], 5), "0.4434"),
        (plurality, ([0.3, *[0.7 / 9] * 9], 65), "0.994"),
        (plurality, ([0.3, 0.25, 0.25, 0.2], 65), "0.544"),
        (plurality, (THINKING_OFF, 1), "0.31"),
        (plurality, (THINKING_OFF, 5), "0.51"),
        (plurality, (THINKING_OFF, 15), "0.82"),
        (coverage, (0.4, 0.8, 8), "0.665"),
        (coverage, (0.4, 0.8, 64), "0.851"),
        (verified, (0.3, 8, 0.9, 0.05), "0.839"),
        (verified, (0.3, 1000, 0.9, 0.05), "0.885"),
        (verified, (0.3, 8, 0.9, 0.2), "0.650"),
        (verified, (0.3, 1000, 0.9, 0.2), "0.659"),
        (cost_per_correct, (0.0032, 0.3), "0.0107"),
        (cost_per_correct, (0.0032, best_of_n(0.3, 8), 8), "0.0272"),
    ],
)
def test_reference_values(function, arguments, expected):
    assert f"{function(*arguments):.{len(expected) - 2}f}" == expected


def test_reference_values_that_hold_to_two_places():
    results = [plurality([0.3, 0.5, *[0.05] * 4], 65), noisy_scores(4), noisy_scores(128)]
    assert results == pytest.approx([0.035, 0.533, 0.238], abs=0.002)
    # From three million simulated votes, and from integrating the density directly.
    assert results == pytest.approx([0.0337, 0.53116, 0.23854], abs=1e-4)


def test_voting_confirms_a_common_error():
    accuracies = [plurality([7 / 32, 25 / 32], n) for n in (1, 5, 15)]
    assert accuracies == pytest.approx([0.219, 0.073, 0.008], abs=1e-3)


@pytest.mark.parametrize("n", range(1, 7))
@pytest.mark.parametrize(
    ("probs", "abstain"),
    [([0.4, 0.35, 0.25], 0), ([0.2] * 5, 0), ([0.3, 0.2, 0.2, 0], 0.3), ([0.4], 0.6), ([0, 1], 0), ([1], 0)],
)
def test_plurality_matches_enumeration(probs, abstain, n):
    chances = {**dict(enumerate(probs)), None: abstain}
    expected = 0
    for votes in product([answer for answer in chances if chances[answer]], repeat=n):
        tally = Counter(vote for vote in votes if vote is not None)
        if 0 in tally and tally[0] == max(tally.values()):
            expected += prod(map(chances.get, votes)) / list(tally.values()).count(tally[0])
    assert plurality(probs, n, abstain=abstain) == pytest.approx(expected, abs=1e-12)


def test_plurality_stays_exact_at_large_n():
    assert plurality([1 / 40] * 40, 500) == pytest.approx(1 / 40, abs=1e-10)
    assert plurality(np.array([0.52, 0.48]), 900) == pytest.approx(majority(0.52, 899), abs=1e-10)


def test_a_tie_loses_a_majority():
    assert majority(0.6, 2) == pytest.approx(0.36)


@pytest.mark.parametrize("p", [0, 1])
def test_certain_samples(p):
    results = [best_of_n(p, 6), majority(p, 6), verified(p, 6, 0.9, 0.2), top_score(p, 6, (1, 1), (0, 1))]
    assert results == pytest.approx([p] * 4)


def test_verifier_extremes():
    assert verified(0.3, 8, 1, 0) == pytest.approx(best_of_n(0.3, 8))
    assert verified(0.3, 8, 0, 0) == pytest.approx(0.3)
    assert verified(0.3, 8, 1, 1) == pytest.approx(0.3)


@pytest.mark.parametrize("sd", [1e-4, 1.6, 300])
def test_top_score_of_two_has_a_closed_form(sd):
    right_wins = NormalDist().cdf(1 / (1 + sd**2) ** 0.5)
    assert top_score(0.4, 2, (1, 1), (0, sd)) == pytest.approx(0.16 + 0.48 * right_wins, abs=1e-5)


def test_smallest_n():
    assert smallest_n(partial(best_of_n, 0.3), 0.94) == 8
    assert smallest_n(partial(best_of_n, 0.7), 0.91) == 2
    assert smallest_n(partial(majority, 0.55), 0.59) == 5
    assert smallest_n(partial(best_of_n, 0.3), 0.94, max_n=7) is None
    assert smallest_n(lambda n: verified(0.3, n, 0.9, 0.2), 0.7) is None


def test_smallest_n_finds_a_peak_that_later_falls():
    assert noisy_scores(256) < 0.53
    assert smallest_n(noisy_scores, 0.53) == 4


def test_equal_spend():
    result = equal_spend(partial(best_of_n, 0.3), sample_cost=0.1, strong_accuracy=0.6, strong_cost=0.3)
    assert (result.affordable, result.n, result.samples_win) == (3, 3, True)
    assert (result.accuracy, result.cost) == pytest.approx((0.657, 0.3))


def test_equal_spend_buys_no_sample_that_hurts():
    result = equal_spend(partial(majority, 0.4), sample_cost=1, strong_accuracy=0.6, strong_cost=20)
    assert (result.affordable, result.n, result.cost, result.samples_win) == (20, 1, 1, False)


@pytest.mark.parametrize(
    ("median", "accuracy", "p95", "truncated", "per_request", "per_correct"),
    [
        (400, 0.55, 1243, 0, 0.0075, 0.0136),
        (1500, 0.70, 4177, 0.058, 0.0174, 0.0263),
        (5000, 0.78, 13606, 0.669, 0.0314, 0.1214),
    ],
)
def test_projection_matches_simulated_reference(median, accuracy, p95, truncated, per_request, per_correct):
    month = project(median_reasoning=median, accuracy=accuracy)
    assert month.cut == pytest.approx(truncated, abs=0.002)
    assert (month.p95_output_tokens, month.cost_per_request) == pytest.approx((p95, per_request), rel=0.02)
    assert (month.cost_per_correct, month.cost_per_month) == pytest.approx((per_correct, per_request * 1e5), rel=0.02)


@pytest.mark.parametrize(
    ("prompt", "reasoning", "visible", "cap", "cost"),
    [(75, 1024, 162, None, 0.009638), (900, 2000, 150, 300, 0.0042), (1500, 4800, 400, 5200, 0.0446)],
)
def test_projection_bills_reasoning_once(prompt, reasoning, visible, cap, cost):
    month = project(input_tokens=prompt, median_reasoning=reasoning, visible_tokens=visible, cap=cap, sigma=0)
    assert month.cost_per_request == pytest.approx(cost)


def test_waits_count_only_calls_that_show_text():
    reasoning = np.random.default_rng(0).lognormal(np.log(5000), 0.6, 200_000)
    waits = 2 + reasoning[reasoning < 4000] / 50
    month = project(median_reasoning=5000, tokens_per_second=50, startup_seconds=2)
    assert [month.median_wait, month.p95_wait] == pytest.approx(np.quantile(waits, [0.5, 0.95]), rel=0.01)
    assert month.blank == pytest.approx(1 - len(waits) / len(reasoning), abs=0.005)


def test_projection_extremes():
    assert project(cap=None, tokens_per_second=50).median_wait == pytest.approx(30)
    assert project().median_wait is None
    assert project(median_reasoning=0).cost_per_request == pytest.approx(0.0036)
    month = project(sigma=0, cap=1500, tokens_per_second=50)
    assert (month.cut, month.blank, month.cost_per_correct, month.median_wait) == (1, 1, inf, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: best_of_n(30, 8), "p must be a probability"),
        (lambda: best_of_n("0.3", 8), "p must be a probability"),
        (lambda: majority(nan, 5), "p must be a probability"),
        (lambda: majority(0.5, 0), "n must be an integer"),
        (lambda: majority(0.5, 2.5), "n must be an integer"),
        (lambda: majority(0.5, 10**12), "n must be an integer from 1 to 1,000,000,"),
        (lambda: best_of_n(0.5, 10**400), "n must be an integer"),
        (lambda: plurality([0.6, 0.4], 10_001), "from 1 to 10,000,"),
        (lambda: plurality([], 5), "sum to 1"),
        (lambda: plurality([0.4, 0.3], 5), "sum to 1, not 0.7"),
        (lambda: plurality([0.4, -0.2, 0.8], 5), r"probs\[1\] must"),
        (lambda: coverage(0, 1, 5), "a must be a finite number above 0"),
        (lambda: verified(0.3, 8, 0.9, 5), "fpr must"),
        (lambda: top_score(0.4, 4, (1, 1), (0, 0)), r"wrong must be \(mean, sd\)"),
        (lambda: top_score(0.4, 4, 1, (0, 1)), r"right must be \(mean, sd\)"),
        (lambda: cost_per_correct(-1, 0.5), "sample_cost must"),
        (lambda: smallest_n(noisy_scores, 1), "target must be below 1"),
        (lambda: equal_spend(noisy_scores, sample_cost=2, strong_accuracy=1, strong_cost=1), "at least"),
        (lambda: project(cap=0), "cap must"),
        (lambda: project(sigma=600), "logarithm"),
        (lambda: project(tokens_per_second=0), "tokens_per_second must"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
