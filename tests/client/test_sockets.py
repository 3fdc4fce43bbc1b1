"""Responses over a WebSocket, against the stand-in on loopback."""

import asyncio
import json

import pytest
from openai import OpenAI
from openai.lib.responses_websocket import ResponsesWebSocketLimits, ResponsesWebSocketSession
from websockets.sync.client import connect

from reasoning_guard import AsyncGuardedClient, BudgetExceededError, GuardedClient, UnsupportedRequestError, install
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig

ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")
CENT = Turn(thinking=999, visible_tokens=1, input_tokens=0)
DOLLAR = {"usd": 1, "per": "day"}


@pytest.fixture
def served():
    """Gives a rig whose client reaches its model over the network."""
    servers = []

    def serve(*args, **options):
        rig = Rig(*args, **options)
        servers.append(server := rig.model.serve())
        rig.where = {"base_url": server.__enter__(), "api_key": "none"}
        rig.client = GuardedClient(**rig.where, **rig.guard_options)
        return rig

    yield serve
    for server in servers:
        server.__exit__(None, None, None)


def create(**more):
    return {"type": "response.create", "model": "r-old", "input": "Hi", **more}


def ending(socket):
    return next(event for event in socket if event.type in ENDINGS)


def test_a_call_gets_its_routes_limits_its_headroom_and_its_report(served):
    rig = served(CENT, routes={"agent": {"max_effort": "low"}})
    with rig.client.route("agent").responses.connect() as socket:
        socket.response.create(model="r-old", input="Hi", reasoning={"effort": "high"}, max_output_tokens=100)
        last = ending(socket)
        assert (rig.model.requests[0].effort, rig.caps) == ("low", [50_000])
        assert (rig.last.route, rig.last.cost_usd) == ("agent", pytest.approx(0.01))
        assert rig.last.response_id == last.response.id


def test_the_async_client_reports_each_lane_its_own_calls(served):
    rig = served(lambda request: Turn(thinking=int(request.prompt), visible_tokens=1))

    async def main():
        async with AsyncGuardedClient(**rig.where, **rig.guard_options).responses.connect() as socket:
            for lane, thinking in (("a", 100), ("b", 200), ("a", 300)):
                await socket.send(create(input=str(thinking), stream_id=lane, max_output_tokens=30_000 + thinking))
            async for _ in socket:
                if len(rig.reports) == 3:
                    break

    asyncio.run(main())
    pairs = sorted((seen.asked_cap, seen.usage.reasoning_tokens) for seen in rig.reports)
    assert pairs == [(30_100, 100), (30_200, 200), (30_300, 300)]


def test_a_cut_is_reported_and_not_sent_again(served):
    rig = served(Turn(thinking=10**7))
    with rig.client.responses.connect() as socket:
        socket.send(create(max_output_tokens=100))
        assert ending(socket).type == "response.incomplete"
    assert (rig.last.outcome, rig.last.wasted_tokens, rig.caps) == ("empty", 50_000, [50_000])


@pytest.mark.parametrize(
    ("request_", "error"),
    [({"temperature": 0.2}, UnsupportedRequestError), ({"input": "word " * 10**6}, BudgetExceededError)],
)
def test_a_refused_call_is_not_sent_and_the_socket_goes_on(served, request_, error):
    rig = served(CENT, budget=DOLLAR)
    with rig.client.responses.connect() as socket:
        with pytest.raises(error):
            socket.send(create(**request_))
        socket.send(create())
        assert ending(socket).type == "response.completed"
    assert (len(rig.caps), rig.metric("budget_spent_usd")) == (1, pytest.approx(0.01))


def test_a_refusal_of_what_was_queued_before_connecting_arrives_as_an_error_event(served):
    rig = served(CENT)
    manager = rig.client.responses.connect()
    manager.send(create(temperature=0.2))
    manager.send(create())
    with manager as socket:
        assert [ending(socket).type for _ in range(2)] == ["error", "response.completed"]
    assert len(rig.caps) == 1


def test_the_servers_refusal_reaches_the_caller_and_costs_nothing(served):
    rig = served(Turn(error=Refusal(400, "No.")), budget=DOLLAR)
    with rig.client.responses.connect() as socket:
        socket.send(create())
        assert ending(socket).type == "error"
    assert (rig.last.outcome, rig.client.budgets.get("defaults").left) == ("failed", 1)


def test_calls_sent_before_any_is_read_do_not_wait_for_each_other(served):
    rig = served(CENT, budget=DOLLAR)
    with rig.client.responses.connect() as socket:
        for lane in "abc":
            socket.send(create(stream_id=lane))
        with pytest.raises(BudgetExceededError, match="may fit once the calls in flight end"):
            socket.send(create(max_output_tokens=50_000))
        assert [ending(socket).type for _ in range(3)] == ["response.completed"] * 3
    assert not any(change.cause == "budget_awaited" for seen in rig.reports for change in seen.changes)


def test_closing_ends_the_calls_in_flight_and_frees_their_money(served):
    rig = served(Turn(thinking=500, seconds_per_token=0.002), budget=DOLLAR)
    with rig.client.responses.connect() as socket:
        socket.send(create())
        socket.recv()
    balance = rig.client.budgets.get("defaults")
    assert (rig.last.outcome, balance.held) == ("abandoned", 0)
    assert balance.spent == pytest.approx(rig.last.estimated_cost_usd)


def test_a_steered_response_and_its_successor_are_each_counted(served):
    rig = served([Turn(thinking=500, seconds_per_token=0.02), CENT], budget={"usd": 50, "per": "day"})
    with rig.client.responses.connect() as socket:
        socket.send(create())
        socket.send({"type": "response.steer", "previous_response_id": socket.recv().response.id, "input": "Shorter."})
        assert [ending(socket).type for _ in range(2)] == ["response.incomplete", "response.completed"]
    assert sum(seen.usage.output_tokens for seen in rig.reports) == rig.model.bill.output_tokens
    assert rig.metric("budget_spent_usd") == pytest.approx(sum(seen.cost_usd for seen in rig.reports))


def test_install_guards_the_sdks_socket_and_one_opened_without_it_and_each_once(served):
    rig = served(CENT, max_effort="low")
    with install(**rig.guard_options):
        for client in (OpenAI(**rig.where), rig.client):
            with client.responses.connect() as socket:
                socket.send(create())
                ending(socket)
        url = rig.where["base_url"].replace("http", "ws") + "/responses"
        with connect(url, additional_headers={"Authorization": "Bearer none"}) as bare:
            bare.send(json.dumps(create()))
            next(message for message in bare if json.loads(message)["type"] in ENDINGS)
    assert ([request.effort for request in rig.model.requests], len(rig.reports)) == (["low"] * 3, 3)


def test_a_sessions_lane_is_usable_after_a_refusal(served):
    rig, limits = served(CENT), ResponsesWebSocketLimits(4, 10**4, 10**4, 10**7, 10**7)
    with rig.client.responses.connect() as socket, ResponsesWebSocketSession(socket, limits=limits) as session:
        lane = session.lane("a")
        with pytest.raises(UnsupportedRequestError):
            lane.send(create(temperature=0.5))
        lane.send(create())
        assert lane.get_final_response(timeout=30).status == "completed"


@pytest.mark.parametrize(("raise_on", "expected"), [("empty", "incomplete"), ("never", "completed")])
def test_an_empty_response_does_not_arrive_as_completed(served, raise_on, expected):
    rig = served(Turn(thinking=50, text=""), raise_on=raise_on)
    with rig.client.responses.connect() as socket:
        socket.send(create())
        event = ending(socket)
    assert (event.type, event.response.status, rig.last.outcome) == (f"response.{expected}", expected, "empty")
