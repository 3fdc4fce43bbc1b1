"""Shadows have no effect on callers."""

import contextlib
import json
import subprocess
import sys
import threading
from datetime import UTC, datetime

import anyio
import httpx2
import openai
import pytest

from reasoning_guard import install, report, route, scope
from reasoning_guard.client import background_queue
from reasoning_guard.stores import accounts
from reasoning_guard.testing import Refusal, Turn
from tests.servers import wait_until
from tests.shadows.rig import ShadowRig, cycle_responses


@pytest.fixture
def blocked_rig():
    """A rig whose candidate does not answer until `release` is set."""
    release = threading.Event()
    rig = ShadowRig({"low": lambda _: release.wait(30) and "42"})
    rig.release = release
    yield rig
    release.set()
    rig.client.wait_for_shadows()


def test_the_caller_does_not_wait_and_the_queue_is_bounded(blocked_rig):
    for _ in range(background_queue.MAX_RUNNING + background_queue.MAX_WAITING + 5):
        blocked_rig.ask(effort="high")
    assert blocked_rig.metric("shadows_total", result="queue_full") == 5


@pytest.mark.parametrize("is_installed", [False, True])
def test_closing_a_client_neither_waits_for_its_shadows_nor_ends_them(blocked_rig, is_installed):
    with install(**blocked_rig.guard_options) if is_installed else contextlib.nullcontext():
        with openai.OpenAI(**blocked_rig.model.options()) if is_installed else blocked_rig.new_client() as client:
            blocked_rig.ask(client=client, effort="high")
        assert not client.is_closed()
        blocked_rig.release.set()
        wait_until(client.is_closed)
    assert blocked_rig.metric("shadows_total", result="compared") == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_client_shadows_on_its_own_loop(backend):
    rig = ShadowRig()

    async def main():
        async with rig.async_client() as client:
            for _ in range(40):
                await rig.ask(client=client, effort="high")
                await client.wait_for_shadows()
            await rig.ask(client=client, effort="high")
        await client.wait_for_shadows()
        await anyio.wait_all_tasks_blocked()
        assert client.is_closed()

    anyio.run(main, backend=backend)
    assert rig.served[-1].effort == "low"


def test_a_shadow_sends_the_request_as_it_was_and_stores_nothing(blocked_rig):
    notes = {"notes": ["first"]}
    blocked_rig.ask(effort="high", extra_body=notes, extra_headers={"Idempotency-Key": "k"})
    notes["notes"].append("later")
    blocked_rig.release.set()
    blocked_rig.client.wait_for_shadows()
    sent = blocked_rig.model.requests
    assert [(one.body["notes"], one.body.get("store")) for one in sent[1:]] == [(["first"], False)] * 2
    assert len({one.headers["idempotency-key"] for one in sent}) == 3


def test_a_shadow_uses_the_key_of_its_original_call(blocked_rig):
    for tenant in ("acme", "globex"):
        blocked_rig.client.api_key = tenant
        blocked_rig.ask(effort="high", input=tenant)
    blocked_rig.client.api_key = "other"
    blocked_rig.release.set()
    blocked_rig.client.wait_for_shadows()
    sent = sorted((request.prompt, request.headers["authorization"]) for request in blocked_rig.model.requests)
    assert sent == [("acme", "Bearer acme")] * 3 + [("globex", "Bearer globex")] * 3


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": [{"type": "mcp", "server_label": "bank", "server_url": "http://127.0.0.1:9"}]},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "unknown_tool"}]},
        {"conversation": "conv_1"},
        {"background": True},
    ],
)
def test_a_call_with_side_effects_is_neither_repeated_nor_moved(extra):
    rig = ShadowRig()
    rig.call_until_adopted()
    sent = len(rig.efforts)
    call_report = report(rig.send_calls(**extra))
    assert (rig.efforts[sent:], call_report.changes[-1].cause) == (["high"], "shadow_skipped")


def test_a_route_that_only_observes_spends_nothing():
    rig = ShadowRig(mode="observe")
    rig.send_calls()
    assert rig.efforts == ["high"]


def test_only_shared_budgets_pay_for_shadows():
    rig = ShadowRig(budget={"usd": 1000, "per": "day"})
    rig.policy["budgets"] = {"customers": {"usd": 1000, "per": "day", "each": "tenant"}}
    client = rig.new_client()
    with scope(tenant="acme", max_usd=100) as run:
        own = report(rig.send_calls(client=client)).cost_usd
    assert (run.calls, [shadow.tags for shadow in rig.shadows]) == (1, [{}, {}])
    assert client.budgets.get("customers", "acme").spent == pytest.approx(own)
    assert client.budgets.get("customers").spent == 0
    assert client.budgets.get("defaults").spent == pytest.approx(
        sum(call_report.cost_usd for call_report in rig.reports)
    )


def test_shadows_leave_a_budget_to_callers_once_it_is_spent_faster_than_its_day_passes(monkeypatch):
    monkeypatch.setattr(accounts, "get_time", datetime(2027, 3, 1, 6, tzinfo=UTC).timestamp)
    rig = ShadowRig(budget={"usd": 1, "per": "day"}, max_cap=2000)
    rig.send_calls(60)
    assert 0.05 < sum(shadow.cost_usd for shadow in rig.shadows) < 0.15
    assert rig.metric("shadows_total", result="budget") == 1


def test_shadows_stay_out_of_a_rate_limit_that_is_half_used():
    headers = {"x-ratelimit-limit-requests": "100", "x-ratelimit-remaining-requests": "49"}
    rig = ShadowRig({"high": Turn(headers=headers)})
    rig.send_calls(5)
    assert (len(rig.efforts), rig.metric("shadows_total", result="rate_limit")) == (5, 1)


def test_a_shadow_that_gets_a_429_is_not_retried_and_no_others_follow():
    rig = ShadowRig({"high": cycle_responses("42", Turn(error=Refusal.rate_limited()), *["42"] * 9)})
    rig.send_calls(5)
    assert (len(rig.efforts), rig.findings) == (6, {})


def test_a_shadow_is_no_part_of_the_callers_trace():
    rig = ShadowRig()
    with rig.tracing.get_tracer("app").start_as_current_span("request"):
        rig.send_calls()
    assert [span.parent is None for span in rig.spans] == [False, True, True, True]


def test_a_caller_cannot_name_a_shadow_route():
    with pytest.raises(ValueError, match="#shadow"):
        route("chat#shadow")


@pytest.mark.integration
def test_a_script_ends_without_waiting_and_logs_what_it_left(tmp_path):
    script = """
import sys, threading
from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn, Turn
started = threading.Event()
def build_turn(request):
    if request.body.get("store") is False:
        started.set()
        threading.Event().wait()
    return Turn()
policy = {"defaults": {"shadow": {"share": 1}}}
client = GuardedClient(**StandIn(build_turn).options(), policy=policy, usage_log=sys.argv[1])
client.responses.create(model="gpt-5", input="Hi")
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "log"], capture_output=True, text=True, timeout=60)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(line["route"], line["outcome"]) for line in lines] == [
        ("default", "completed"),
        ("default#shadow", "abandoned"),
    ]
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


def test_a_small_pool_of_connections_is_left_to_callers():
    rig = ShadowRig()
    with rig.model.serve() as url:
        connections = openai.DefaultHttpxClient(limits=httpx2.Limits(max_connections=2))
        rig.send_calls(client=rig.new_client(base_url=url, http_client=connections))
    assert (rig.efforts, rig.metric("shadows_total", result="queue_full")) == (["high"], 1)


def test_an_event_loop_for_each_call_pays_for_no_shadow(monkeypatch):
    monkeypatch.setattr(background_queue, "_STARTUP_DELAY_S", 60)
    rig = ShadowRig()

    async def main():
        await rig.ask(client=rig.async_client(), effort="high")
        await anyio.sleep(0.01)

    for _ in range(3):
        anyio.run(main)
    assert rig.efforts == ["high"] * 3


def test_a_caller_does_not_wait_for_tokens_that_shadows_took():
    rig = ShadowRig()
    rig.send_calls(3)
    rig.responses["high"] = Turn(error=Refusal.rate_limited())
    with pytest.raises(openai.RateLimitError):
        rig.send_calls(client=rig.client.with_options(max_retries=0))
    assert len(rig.last.attempts) == 1
