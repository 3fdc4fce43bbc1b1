"""The recommended cap as a function of a route's response lengths. A negative length is a truncation at that cap."""

import random

import pytest

from reasoning_guard.history import estimate_cap, recommend_cap, summarize


def estimate_from_lengths(lengths, caller_cap, reasoning_lengths=()):
    return estimate_cap(summarize(lengths), summarize(reasoning_lengths), caller_cap, None)


def test_truncations_alone_prove_nothing():
    assert recommend_cap(summarize([-128_000] * 200)) == recommend_cap(summarize([])) == 25_000


@pytest.mark.parametrize("runaway_count", [20, 80, 300])
def test_runaways_do_not_move_the_percentiles(runaway_count):
    completed = list(range(1000, 1700))
    actual, expected = summarize([*completed, *[-128_000] * runaway_count]), summarize(completed)
    assert (actual.p95, actual.tail) == (expected.p95, expected.tail)


def test_a_cap_does_not_hide_the_responses_that_show_it_too_small():
    generator = random.Random(1)
    lengths = [round(1000 * generator.lognormvariate(0, 1)) for _ in range(20_000)]
    # Only one call in ten has a cap above 2,000.
    censored = [length if length <= 2000 or index % 10 == 0 else -2000 for index, length in enumerate(lengths)]
    assert summarize(censored).p95 == pytest.approx(summarize(lengths).p95, rel=0.1)


def test_the_margin_follows_the_tail():
    assert recommend_cap(summarize([1000] * 1000)) == 1500
    assert 14_000 <= recommend_cap(summarize([1000] * 990 + [10_000] * 10)) <= 15_000


def test_a_short_history_widens_the_margin():
    assert [recommend_cap(summarize([500] * count)) for count in (1, 10, 30)] == [2100, 1143, 956]


def test_nothing_is_proven_while_every_response_fits_the_callers_cap():
    assert [estimate_from_lengths([1000] * 1000, cap).proven_cap for cap in (1000, 999)] == [0, 1500]


def test_the_recommended_cap_approaches_the_p95_where_runaways_are_many():
    completed = [*range(1000, 1690), *[9000] * 10]
    few, many = (estimate_from_lengths([*completed, *[-5000] * count], 100) for count in (0, 300))
    assert few.recommended_cap > 9000
    assert many.p95 < many.recommended_cap < 2 * many.p95


def test_the_recommended_cap_is_at_most_the_callers_cap_plus_what_reasoning_needs():
    assert estimate_from_lengths([9000] * 1000, 300, reasoning_lengths=[100] * 1000).recommended_cap == 300 + 100
    assert estimate_from_lengths([390] * 1000, 300, reasoning_lengths=[100] * 1000).recommended_cap == 300 + 150
