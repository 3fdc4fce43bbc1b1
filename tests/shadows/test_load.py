"""Shadows yield to callers on rate limits that no header states, on concurrency limits and on a single slot."""

import collections
import threading
import time

import anyio
import openai
import pytest

from reasoning_guard.limiters import load
from reasoning_guard.shadows import job
from reasoning_guard.testing import Refusal, Turn
from tests.servers import wait_until
from tests.shadows.rig import SPARE_RATE_LIMIT, ShadowRig


@pytest.fixture
def clock(monkeypatch):
    """`offset_s` is added to the monotonic clock."""

    class Clock:
        offset_s = 0.0

    monkeypatch.setattr(time, "monotonic", lambda read_clock=time.monotonic: read_clock() + Clock.offset_s)
    return Clock


def is_shadow(request):
    return request.body.get("store") is False


@pytest.mark.parametrize(("calls_per_minute", "limit"), [(10, 14), (30, 40)])
def test_shadows_find_an_unstated_rate_limit_at_a_cost_of_at_most_two_calls(clock, calls_per_minute, limit):
    request_counts, shadow_counts, rejected_count = collections.Counter(), collections.Counter(), 0

    def enforce_limit(request):
        if request_counts[minute] >= limit:
            return Turn(error=Refusal.rate_limited())
        request_counts[minute] += 1
        shadow_counts[minute] += is_shadow(request)
        return "42"

    rig = ShadowRig({"all": enforce_limit}, shadow={"adopt": False, "tolerance": 0.001}, headers={})
    client = rig.client.with_options(max_retries=0)
    for index in range(15 * calls_per_minute):
        minute, clock.offset_s = index // calls_per_minute, index * 60 / calls_per_minute
        try:
            rig.send_calls(client=client)
        except openai.RateLimitError:
            rejected_count += 1
    assert rejected_count <= 2
    assert shadow_counts[0] == 2
    assert max(request_counts.values()) == limit
    assert shadow_counts[13] + shadow_counts[14] > 0


def test_an_adopted_setting_is_checked_whatever_the_shadows_rate():
    rig = ShadowRig(headers=(headers := dict(SPARE_RATE_LIMIT)))
    rig.call_until_adopted()
    headers.clear()
    shadow_count = len(rig.shadows)
    rig.send_calls(5)
    assert len(rig.shadows) == shadow_count + 10


@pytest.fixture
def blocking_rig(request):
    """A served rig whose shadows, and calls with the input "slow", get no response until `release` is set."""
    started, release = threading.Semaphore(0), threading.Event()

    def respond(received):
        if is_shadow(received) or received.prompt == "slow":
            started.release()
            release.wait(30)
        return rig.errors.pop() if rig.errors and not is_shadow(received) else "42"

    rig = ShadowRig({"all": respond}, headers=getattr(request, "param", {}), routes={"plain": {"shadow": False}})
    rig.started, rig.release, rig.errors = started, release, []
    with rig.model.serve() as rig.url:
        yield rig
        release.set()


def connect_client(rig, client_class=openai.DefaultHttpxClient):
    create_client = rig.new_client if client_class is openai.DefaultHttpxClient else rig.async_client
    return create_client(base_url=rig.url, http_client=client_class())


def assert_one_interrupted_shadow(rig):
    assert [(shadow.outcome, len(shadow.attempts)) for shadow in rig.shadows] == [("abandoned", 1)]
    assert (rig.metric("shadows_total", result="server_busy"), rig.findings) == (1, {})


def test_a_call_on_any_route_or_model_interrupts_the_shadow_on_a_local_server(blocking_rig):
    rig, client = blocking_rig, connect_client(blocking_rig)
    rig.ask(client=client, effort="high")
    assert rig.started.acquire(timeout=30)
    rig.ask(client=client.route("plain"), model="cheap")
    client.wait_for_shadows()
    assert_one_interrupted_shadow(rig)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_call_interrupts_the_shadow_on_a_local_server(blocking_rig, backend):
    rig = blocking_rig

    async def send_calls():
        async with connect_client(rig, openai.DefaultAsyncHttpxClient) as client:
            await rig.ask(client=client, effort="high")
            assert await anyio.to_thread.run_sync(lambda: rig.started.acquire(timeout=30))
            await rig.ask(client=client.route("plain"))
            await client.wait_for_shadows()

    anyio.run(send_calls, backend=backend)
    assert_one_interrupted_shadow(rig)


@pytest.mark.parametrize(("is_overtaken", "result"), [(False, "server_busy"), (True, "compared")])
def test_a_shadow_runs_beside_a_call_only_if_the_server_has_answered_out_of_order(
    clock, monkeypatch, is_overtaken, result
):
    monkeypatch.setattr(job, "_MAX_SLOT_WAIT_S", 0)
    monkeypatch.setattr(load, "_MIN_LEAD_S", 0.25 if is_overtaken else 3600)
    rig, release = ShadowRig(headers={}, routes={"plain": {"shadow": False}}), threading.Event()
    rig.responses["cheap"] = lambda _: release.wait(30) and "42"
    rig.send_calls()
    slow_call = threading.Thread(target=rig.ask, kwargs={"client": rig.client.route("plain"), "model": "cheap"})
    slow_call.start()
    wait_until(lambda: rig.sent["model"] == "cheap")
    clock.offset_s += 61
    rig.send_calls()
    release.set()
    slow_call.join()
    assert rig.metric("shadows_total", result=result) == 1 + is_overtaken


@pytest.mark.parametrize("blocking_rig", [SPARE_RATE_LIMIT], indirect=True)
def test_after_one_429_beside_a_shadow_callers_interrupt_it(blocking_rig):
    rig, client = blocking_rig, connect_client(blocking_rig).with_options(max_retries=0)
    rig.ask(client=client, effort="high")
    assert rig.started.acquire(timeout=30)
    rig.ask(client=client.route("plain"))
    rig.errors.append(Turn(error=Refusal.rate_limited()))
    with pytest.raises(openai.RateLimitError):
        rig.ask(client=client.route("plain"))
    assert rig.shadows == []
    rig.ask(client=client.route("plain"))
    client.wait_for_shadows()
    assert_one_interrupted_shadow(rig)
