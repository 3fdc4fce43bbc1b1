"""A vote decides as each sample ends."""

import asyncio
import threading
import time

import anyio
import pytest

from benchmarks.arena.clock import run_in_virtual_time
from reasoning_guard.testing import Turn
from tests.rig import Rig
from tests.sampling.helpers import (
    REQUEST,
    create_rig,
    sync_and_async,
)
from tests.servers import wait_until


def create_delayed_rig(*samples):
    return create_rig(*[Turn(text=text, thinking=100, delay=seconds) for text, seconds in samples])


def vote_in_virtual_time(rig, **options):
    async def main():
        started_at = time.monotonic()
        result = await rig.async_client().vote(**REQUEST, **{"rule": 3, **options})
        elapsed_s = time.monotonic() - started_at
        await asyncio.sleep(500)
        return result, round(elapsed_s)

    return run_in_virtual_time(main())


def test_more_samples_start_as_soon_as_two_disagree():
    result, elapsed_s = vote_in_virtual_time(create_delayed_rig(("1", 10), ("2", 10), ("1", 100), ("1", 90)))
    assert (result.tally, elapsed_s, result.stragglers) == ({"1": 4, "2": 1}, 100, 0)


@pytest.mark.parametrize(("spare", "expected_s"), [(0, 300), (2, 30)])
def test_spare_samples_are_sent_with_the_first_wave(spare, expected_s):
    rig = create_delayed_rig(("1", 300), ("1", 200), ("1", 10), ("1", 20), ("1", 30))
    result, elapsed_s = vote_in_virtual_time(rig, spare=spare)
    assert (len(result.samples), result.stragglers, len(rig.caps), elapsed_s) == (3, spare, 3 + spare, expected_s)


def test_with_spare_samples_pending_samples_are_not_awaited_but_still_counted():
    rig = create_delayed_rig(("1", 10), ("2", 10), ("1", 400), ("1", 20))
    result, elapsed_s = vote_in_virtual_time(rig, spare=4)
    assert (result.answer, elapsed_s, result.report.cost_partial) == ("1", 20, True)
    assert len(result.samples) + result.stragglers == len(rig.reports) == rig.metric("samples_total")
    assert rig.metric("output_tokens_total") == rig.model.bill.output_tokens


def test_max_seconds_ends_a_sample_in_flight_at_an_unknown_cost():
    result, elapsed_s = vote_in_virtual_time(create_delayed_rig(("1", 1), ("1", 1), ("2", 60)), max_seconds=10)
    assert (result.answer, result.stopped, elapsed_s) == ("1", "max_seconds", 10)
    assert (len(result.samples), result.report.cost_partial) == (3, True)


def test_max_seconds_applies_to_queued_samples():
    rig = create_delayed_rig(("1", 20))
    result, elapsed_s = vote_in_virtual_time(rig, n=40, rule="fixed", max_seconds=50, concurrency=2)
    assert (result.stopped, elapsed_s, len(rig.caps)) == ("max_seconds", 50, 6)


@pytest.mark.timing
def test_max_seconds_ends_a_sync_vote():
    result = create_rig("1", "1", Turn(delay=60)).client.vote(**REQUEST, max_seconds=1)
    assert (result.answer, result.stopped) == ("1", "max_seconds")
    assert (len(result.samples), result.report.cost_partial) == (3, True)


def test_a_sync_vote_does_not_await_its_pending_samples():
    release, turns = threading.Event(), iter(["1", "2", "slow"])

    def respond_to_request(_):
        if (text := next(turns, "1")) == "slow":
            release.wait(20)
        return Turn(text=text, thinking=9)

    rig = Rig(respond_to_request)
    result = rig.client.vote(**REQUEST, rule=3, spare=2)
    assert (result.answer, "slow" in result.tally, result.stragglers > 0) == ("1", False, True)
    release.set()
    wait_until(lambda: rig.metric("output_tokens_total") == rig.model.bill.output_tokens)


def test_under_trio():
    rig = create_delayed_rig(("1", 0), ("2", 0), ("1", 30), ("1", 0))
    result = anyio.run(lambda: rig.async_client().vote(**REQUEST, rule=3, spare=2), backend="trio")
    assert (result.answer, len(rig.reports)) == ("1", len(rig.caps))


@sync_and_async
def test_extract_and_same_may_be_async(is_async):
    async def extract_lowercase(text):
        return text.lower()

    async def has_same_initial(a, b):
        await asyncio.sleep(0)
        return a[0] == b[0]

    rig, options = (
        create_rig("AX", "B", "AY"),
        {**REQUEST, "n": 3, "extract": extract_lowercase, "same": has_same_initial, "concurrency": 1},
    )
    result = asyncio.run(rig.async_client().vote(**options)) if is_async else rig.client.vote(**options)
    assert result.tally == {"ax": 2, "b": 1}


def test_what_extract_returns_is_compared_as_it_is():
    assert create_rig("1.0", "1", "1").client.vote(**REQUEST, n=3, extract=str, concurrency=1).tally == {
        "1": 2,
        "1.0": 1,
    }


def test_closing_the_client_waits_for_pending_samples_so_that_their_cost_is_known():
    turns = iter([Turn(text="1"), Turn(text="2"), Turn(text="3", delay=0.3)])
    rig = Rig(lambda _: next(turns, Turn(text="1")))
    rig.client.vote(**REQUEST, rule=3, spare=2)
    rig.client.close()
    assert rig.metric("output_tokens_total") == rig.model.bill.output_tokens
