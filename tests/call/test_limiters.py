"""What the pipeline does with each decision of a limiter."""

import asyncio

import pytest

from reasoning_guard import BudgetExceededError, GuardError, TruncatedError, report, scope
from reasoning_guard.call.state import Rejection
from reasoning_guard.limiters.base import Lease
from reasoning_guard.preflight.plan import TokenLimit
from reasoning_guard.testing import Turn
from tests.rig import Rig


class ScriptedLimiter:
    def __init__(self, decide):
        self.acquire_lease = decide


class RecordingLease(Lease):
    def __init__(self):
        self.releases = []

    def release(self, state, plan, result):
        self.releases.append((plan.purpose, result and result.outcome))


def create_rig(*decisions, **rules):
    rig = Rig(Turn(thinking=5000), **rules)
    rig.client._guard._limiters += tuple(map(ScriptedLimiter, decisions))
    return rig


def test_a_rejected_first_attempt_raises_its_reason_and_sends_nothing():
    rig = create_rig(lambda *_: Rejection("no slot is free"))
    with pytest.raises(GuardError, match="no slot is free"):
        rig.ask(cap=1000)
    assert (rig.caps, rig.last.outcome) == ([], "failed")


def test_a_retry_that_is_limited_below_its_minimum_is_released_unsent():
    lease = RecordingLease()
    rig = create_rig(lambda *_: lease, lambda *_: Lease(TokenLimit(500, "a test")))
    with pytest.raises(TruncatedError, match="limited by a test"):
        rig.ask(cap=1000)
    assert (rig.caps, lease.releases) == ([1000], [("ask", "empty"), ("recover", None)])
    assert (
        rig.client._guard.shared.token_bucket.read_balances(rig.client._guard.store).get_available("default") == 200_000
    )


def test_a_fault_in_a_release_loses_neither_the_response_nor_the_later_leases():
    class FailingLease(Lease):
        def release(self, state, plan, result):
            raise KeyError

    lease = RecordingLease()
    rig = create_rig(lambda *_: FailingLease(), lambda *_: lease)
    assert report(rig.ask(cap=9000)).usage.reasoning_tokens == 5000
    assert (lease.releases, rig.metric("faults_total", part="limiter")) == ([("ask", "completed")], 1)


def test_a_fault_while_acquiring_for_a_retry_returns_the_paid_response():
    rig = create_rig(lambda _, plan: {"ask": None}[plan.purpose], raise_on="never")
    assert report(rig.ask(cap=1000)).outcome == "empty"
    assert rig.metric("faults_total", part="limiter") == 1


def test_observe_mode_ignores_a_limit():
    rig = create_rig(lambda *_: Lease(TokenLimit(500, "a test")), mode="observe")
    assert (report(rig.ask()).attempts[0].cap, rig.caps) == (None, [None])


def test_an_attempt_that_waits_for_another_limiter_takes_nothing_from_the_rate_limit():
    def wait_before_retry(state, plan):
        return state.deadline.plan_wait(max_total_s=5) if plan.recovery else None

    headers = {"x-ratelimit-limit-tokens": "1000000", "x-ratelimit-remaining-tokens": "999000"}
    rig = Rig(Turn(thinking=5000, headers=headers))
    rig.client._guard._limiters += (ScriptedLimiter(wait_before_retry),)
    rig.ask(cap=1000)
    assert rig.caps == [1000, 100_000]


def test_a_truncation_at_a_cap_that_the_budget_set_names_the_budget():
    rig = Rig(Turn(thinking=19_000))
    with scope(max_usd=0.2), pytest.raises(TruncatedError, match="To fix it: raise the budget"):
        rig.ask(cap=1000)


def test_a_call_does_not_wait_for_budget_that_its_callers_unread_streams_hold(clock):
    rig, streams = Rig(), []
    with scope(max_usd=0.5), pytest.raises(BudgetExceededError):
        streams.extend(rig.ask(stream=True) for _ in range(20))
    assert (len(streams) > 1, clock.sleeps) == (True, [])
    for stream in streams:
        stream.close()


def test_concurrent_retries_wait_for_a_useful_share_of_the_budget():
    rig = Rig(Turn(thinking=3000, delay=1))
    client = rig.async_client()

    async def main():
        with scope(max_usd=0.5):
            await asyncio.gather(*(rig.ask(client=client, cap=500) for _ in range(8)))

    asyncio.run(main())
    assert [call_report.outcome for call_report in rig.reports] == ["completed"] * 8
