"""The token bucket's arithmetic."""

import time

import pytest

from reasoning_guard.limiters.token_bucket import Balances, Trial


def create_balances(**changes):
    balances = Balances()
    for route, tokens in changes.items():
        balances.add_tokens(route, tokens)
    return balances


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [200_000, 200_000]),
        ({"a": -200_000}, [0, 50_000]),
        ({"a": -900_000}, [-50_000, 50_000]),
        ({"a": -150_000, "b": -100_000}, [0, 0]),
        ({"a": 7000, "b": -200_000, "c": -50_000}, [7000, 0]),
    ],
)
def test_a_route_has_its_own_credit_and_a_bounded_part_of_the_shared_capacity(changes, expected):
    balances = create_balances(**changes)
    for view in (balances, Balances(balances.encode_document())):
        assert [view.get_available(route) for route in "ab"] == expected


def test_debts_are_repaid_over_a_day_and_idle_time_earns_no_credit(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    balances = create_balances(a=-125_000, b=-125_000)
    for elapsed_s, expected in ((0, 0), (8640, 25_000), (10 * 86_400, 200_000)):
        monkeypatch.setattr(time, "time", lambda elapsed_s=elapsed_s: elapsed_s)
        assert balances.get_available("a") == pytest.approx(expected)


def test_evicting_a_route_does_not_forgive_its_debt():
    balances = create_balances(**{f"route-{index}": -100 for index in range(2000)})
    assert balances.get_available("new") == pytest.approx(50_000, abs=500)
    assert b'"route-0"' not in balances.encode_document()


def test_only_a_recorded_trial_is_refunded_and_only_once():
    balances = Balances()
    balances.start_trial("recorded", Trial("a", 50_000, time.time()))
    balances = Balances(balances.encode_document())
    assert balances.get_available("a") == 150_000
    for trial_id in ("recorded", "recorded", "lost in an outage"):
        balances.end_trial(trial_id, "a", 0)
    assert (balances.get_available("a"), balances.trials) == (200_000, {})
