import pytest

from reasoning_guard.sampling.stopping import Standing, beta, count_samples_in_flight, fixed, lead, thrifty

EARLY_RULES = [lead(3), beta(), thrifty()]


def build_standing(*counts, abstained=0, n=40, length=1000, typical=1000.0):
    drawn = sum(counts) + abstained
    return Standing(counts, drawn, n - drawn, drawn * length, typical)


@pytest.mark.parametrize(("counts", "expected"), [((), 0), ((4,), 4), ((4, 4), 0), ((5, 2, 2), 3)])
def test_lead_is_over_the_runner_up(counts, expected):
    assert build_standing(*counts).lead == expected


def test_fixed_draws_everything_at_once():
    assert count_samples_in_flight(fixed(), build_standing(n=9)) == 9
    assert count_samples_in_flight(fixed(), build_standing(8, n=9)) == 1
    assert count_samples_in_flight(fixed(), build_standing(9, n=9)) == 0


@pytest.mark.parametrize(
    ("rule", "state", "size"),
    [
        (lead(3), build_standing(), 3),
        (lead(3), build_standing(2, 1), 2),
        (lead(3), build_standing(4, 1), 0),
        (lead(9), build_standing(n=9), 5),
        (beta(), build_standing(), 4),
        (beta(), build_standing(3, 1), 3),
        (beta(0.99), build_standing(), 6),
        (beta(), build_standing(n=1), 1),
        (thrifty(), build_standing(), 3),
        (thrifty(), build_standing(typical=None), 3),
        (thrifty(), build_standing(n=3), 2),
        (thrifty(), build_standing(2, 1, n=9), 2),
        (thrifty(), build_standing(2, 1, length=4000), 1),
        (thrifty(), build_standing(2, 1, length=100), 3),
        (thrifty(15), build_standing(), 2),
        (lambda state: state.drawn >= 7, build_standing(2), 5),
        (lambda state: False, build_standing(2, n=9), 7),
        (lambda state: False, build_standing(9, n=9), 0),
    ],
)
def test_a_wave_is_the_fewest_samples_that_could_settle_the_vote(rule, state, size):
    assert count_samples_in_flight(rule, state) == size


@pytest.mark.parametrize("rule", EARLY_RULES)
def test_stops_once_the_lead_exceeds_the_remaining_samples(rule):
    assert rule(build_standing(5, 3, n=9))
    assert not rule(build_standing(4, 3, 1, n=9))


@pytest.mark.parametrize("rule", [*EARLY_RULES, fixed(), lead(1), beta(0.51), thrifty(0.001)])
def test_no_answer_or_a_tie_goes_on_while_samples_remain(rule):
    assert count_samples_in_flight(rule, build_standing(abstained=39, length=10**6)) == 1
    assert count_samples_in_flight(rule, build_standing(19, 19, 1, length=10**6)) == 1
    assert rule(build_standing(abstained=40))


def test_beta_matches_the_posterior():
    # Beta(7, 2) has 247/256 of its mass above a half.
    assert beta(0.9648)(build_standing(6, 1))
    assert not beta(0.9649)(build_standing(6, 1))
    assert beta()(build_standing(1100, 900, n=5000))


@pytest.mark.parametrize(
    "usage", [{}, {"typical": None}, {"length": 0}, {"typical": 0.0}, {"length": 7, "typical": 7.0}]
)
@pytest.mark.parametrize(("ahead", "first_stop"), [(3, 3), (2, 9), (1, 27)])
def test_thrifty_at_a_typical_or_unknown_price(usage, ahead, first_stop):
    states = [build_standing(ahead, abstained=others, n=100, **usage) for others in range(50)]
    assert [state.drawn for state in states if thrifty()(state)] == list(range(first_stop, ahead + 50))


@pytest.mark.parametrize(("length", "required_lead"), [(100, 4), (1000, 3), (10_000, 2)])
def test_thrifty_requires_a_smaller_lead_for_long_samples(length, required_lead):
    assert thrifty()(build_standing(required_lead + 1, 1, length=length))
    assert not thrifty()(build_standing(required_lead, 1, length=length))


@pytest.mark.parametrize(
    ("create_rule", "name"),
    [
        (lambda: lead(0), "margin"),
        (lambda: beta(0.5), "confidence"),
        (lambda: beta(95), "confidence"),
        (lambda: thrifty(float("nan")), "worth"),
    ],
)
def test_bad_parameters_are_named(create_rule, name):
    with pytest.raises(ValueError, match=name):
        create_rule()


def test_only_a_contested_vote_sends_hedged_samples():
    contested = build_standing(*[1] * 6)
    assert count_samples_in_flight(lead(3), contested, hedges=True) > count_samples_in_flight(lead(3), contested) == 3
    assert count_samples_in_flight(lead(9), build_standing(1), hedges=True) == 8


@pytest.mark.parametrize(
    ("state", "expected"), [(build_standing(), 7), (build_standing(2, 1, n=6), 3), (build_standing(3), 0)]
)
def test_spare_adds_samples_up_to_n_until_the_vote_is_settled(state, expected):
    assert count_samples_in_flight(lead(3), state, spare=4) == expected
