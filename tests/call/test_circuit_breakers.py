"""A failure after an increase stops further increases, in the narrowest scope that explains it."""

import asyncio

import pytest

from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import create_warm_rig
from tests.rig import Rig

TURNS = {"short": Turn(thinking=9), "long": Turn(thinking=3000), "stalls": Turn(delay=500)}


def create_async_rig():
    """Return a rig, and a function that sends one call with a cap of 500 and cancels it after 5 seconds."""
    rig = create_warm_rig(lambda sent: TURNS[sent.prompt], warm_routes=("default", "other"))
    client = rig.async_client()

    def send_call(prompt, route="default"):
        asyncio.run(asyncio.wait_for(rig.ask(client=client.route(route), cap=500, input=prompt), 5))
        return rig.caps[-1]

    return rig, send_call


def test_a_cancellation_after_an_increase_opens_the_breaker_of_its_route_only():
    rig, send_call = create_async_rig()
    with pytest.raises(TimeoutError):
        send_call("stalls")
    assert (rig.caps, send_call("short")) == ([25_000], 500)
    assert "cancelled or timed out" in rig.last.changes[0].message
    assert send_call("short", "other") == 25_000


@pytest.mark.parametrize(("trial", "next_cap"), [("long", 25_000), ("short", 500)])
def test_it_half_opens_for_one_trial_which_closes_it_by_passing_the_callers_cap(trial, next_cap, clock):
    _, send_call = create_async_rig()
    with pytest.raises(TimeoutError):
        send_call("stalls")
    clock.elapsed_s += 59
    assert send_call("short") == 500
    clock.elapsed_s += 2
    assert [send_call(trial), send_call("short")] == [25_000, next_cap]


def test_a_trial_that_is_cancelled_opens_it_for_longer(clock):
    rig, send_call = create_async_rig()
    for _ in range(2):
        with pytest.raises(TimeoutError):
            send_call("stalls")
        clock.elapsed_s += 61
    assert (rig.caps, send_call("short")) == ([25_000, 25_000], 500)
    clock.elapsed_s += 180
    assert send_call("short") == 25_000


def test_a_cancellation_at_the_callers_own_cap_opens_no_breaker():
    rig, send_call = create_async_rig()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(rig.ask(client=rig.async_client(), cap=30_000, input="stalls"), 5))
    assert send_call("short") == 25_000


@pytest.mark.parametrize(("first_cap", "next_cap"), [(500, 500), (30_000, 25_000)])
def test_a_rate_limit_opens_the_accounts_breaker_only_if_it_follows_an_increase(first_cap, next_cap, clock):
    script = [Turn(thinking=9), Turn(error=Refusal(429, "Token rate limit exceeded.")), Turn(thinking=9)]
    rig = create_warm_rig(script, warm_routes=("default", "other"))
    rig.ask(cap=first_cap)
    rig.ask(cap=30_000)
    rig.ask(cap=500, client=rig.client.route("other"))
    rig.ask(cap=500, client=rig.client.with_options(api_key="another account"))
    clock.elapsed_s += 61
    rig.ask(cap=500)
    assert rig.caps[-3:] == [next_cap, 25_000, 25_000]


def test_each_call_that_an_increase_rescued_makes_up_for_one_cancellation():
    _, send_call = create_async_rig()
    send_call("long")
    caps = []
    for _ in range(2):
        with pytest.raises(TimeoutError):
            send_call("stalls")
        caps.append(send_call("short"))
    assert caps == [25_000, 500]


def test_a_cancellation_before_the_callers_cap_could_be_reached_opens_no_breaker():
    rig = create_warm_rig(Turn(thinking=99, visible_tokens=1, delay=10))
    client = rig.async_client()
    asyncio.run(rig.ask(client=client, cap=500))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(rig.ask(client=client, cap=500), 1))
    asyncio.run(rig.ask(client=client, cap=500))
    assert rig.caps[-1] > 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancellation_during_a_retry_reaches_the_caller(stream):
    rig = Rig([Turn(thinking=5000), Turn(delay=500)])

    async def read_response():
        response = await rig.ask(client=rig.async_client(), cap=500, stream=stream)
        return [event async for event in response] if stream else response

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(read_response(), 5))
    assert (len(rig.caps), rig.last.outcome, rig.last.usage.output_tokens) == (2, "abandoned", 500)


def test_retries_in_flight_share_a_rate_limit_whose_headers_do_not_count_them():
    headers = {"x-ratelimit-limit-tokens": "40000", "x-ratelimit-remaining-tokens": "40000"}
    rig = Rig(lambda sent: Turn(thinking=5000, headers=headers, delay=0 if sent.cap == 500 else 100))
    client = rig.async_client()

    async def send_call(delay_s):
        await asyncio.sleep(delay_s)
        await rig.ask(client=client, cap=500)

    async def main():
        tasks = [asyncio.create_task(send_call(delay_s)) for delay_s in (0, 30, 60)]
        await asyncio.sleep(90)
        caps = rig.caps
        await asyncio.gather(*tasks, return_exceptions=True)
        return caps

    assert asyncio.run(main()) == [500, 30_000, 500, 500]
