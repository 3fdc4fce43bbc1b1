import time

import pytest

from reasoning_guard.preflight.server_limits import CircuitBreaker


@pytest.fixture
def advance_clock(monkeypatch):
    steps = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(steps))
    return steps.append


def test_the_cooldown_grows_while_failures_recur_and_resets_after_a_quiet_period(advance_clock):
    breaker, cooldowns = CircuitBreaker(), []
    for _ in range(6):
        breaker.record_failure()
        cooldowns.append(breaker.get_wait_s())
        advance_clock(cooldowns[-1])
    assert cooldowns == [60, 240, 960, 3840, 14_400, 14_400]
    advance_clock(86_400)
    breaker.record_failure()
    assert breaker.get_wait_s() == 60


def test_concurrent_failures_count_once(advance_clock):
    breaker = CircuitBreaker()
    for _ in range(10):
        breaker.record_failure()
        advance_clock(1)
    assert breaker.get_wait_s() == 50


def test_only_a_success_after_the_cooldown_closes_it(advance_clock):
    breaker = CircuitBreaker()
    breaker.record_failure()
    breaker.record_success()
    assert not breaker.is_closed
    advance_clock(60)
    assert (breaker.get_wait_s(), breaker.is_closed) == (0, False)
    breaker.record_success()
    assert breaker.is_closed
