import asyncio
from contextlib import contextmanager

import openai
import pytest

from reasoning_guard.testing import StandIn, Turn

websockets = pytest.importorskip("websockets")

CREATE = {"type": "response.create", "model": "gpt-6.2-sol", "input": "Hello"}
SLOW = Turn(thinking=100, seconds_per_token=1)
ENDS = ("response.completed", "response.incomplete", "response.steer.failed", "error")


@contextmanager
def open_connection(model):
    with model.serve() as url, openai.OpenAI(base_url=url, api_key="key").responses.connect() as connection:
        yield connection


def read_until(connection, kinds=ENDS):
    return next(event for event in connection if event.type in kinds)


def test_an_async_call():
    async def call(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="key").responses.connect() as connection:
            await connection.send(CREATE)
            while (event := await connection.recv()).type not in ENDS:
                pass
            return event.response

    with StandIn(Turn(text="Paris")).serve() as url:
        assert asyncio.run(call(url)).output_text == "Paris"


def test_a_stream_id_keeps_its_order_and_others_overtake_it():
    with open_connection(StandIn([SLOW, Turn("2"), Turn("3"), Turn("4")])) as connection:
        connection.send({**CREATE, "stream_id": "a"})
        slow_response_id = connection.recv().response.id
        for stream_id in "ab":
            connection.send({**CREATE, "stream_id": stream_id})
        ends = [read_until(connection)]
        # Steering ends the slow response, and its successor stays first in stream_id "a".
        connection.send({"type": "response.steer", "previous_response_id": slow_response_id, "input": "Stop"})
        ends += [read_until(connection) for _ in range(3)]
    assert [end.stream_id + end.response.output_text for end in ends] == ["b3", "a", "a4", "a2"]


def test_refusals_and_warm_ups_are_not_billed():
    with open_connection(model := StandIn()) as connection:
        connection.send({**CREATE, "max_output_tokens": 1, "stream_id": "a"})
        error = read_until(connection).to_dict()
        assert (error["status"], error["error"]["param"], error["stream_id"]) == (400, "max_output_tokens", "a")
        connection.send({**CREATE, "generate": False})
        assert read_until(connection).response.output == []
    assert (len(model.requests), model.bill.calls) == (2, 0)


def test_the_seventeenth_in_flight_is_refused():
    with open_connection(model := StandIn(Turn(delay=60))) as connection:
        for stream_id in range(17):
            connection.send({**CREATE, "stream_id": str(stream_id)})
        error = read_until(connection)
    assert (error.status, error.stream_id, model.bill.calls, model.open_streams) == (429, "16", 16, 0)


def test_steering_starts_a_successor():
    with open_connection(model := StandIn([SLOW, Turn("Salut")])) as connection:
        connection.send(CREATE)
        first = connection.recv().response.id
        steer = {"type": "response.steer", "previous_response_id": first, "input": "In French"}
        connection.send(steer)
        read_until(connection, ["response.steer.accepted"])
        steered, successor = read_until(connection).response, read_until(connection).response
        connection.send(steer)
        assert read_until(connection).to_dict(warnings=False)["error"]["code"] == "response_already_completed"
    assert steered.incomplete_details.reason == "steered"
    assert (successor.previous_response_id, successor.output_text) == (first, "Salut")
    assert model.requests[1].prompt == "In French"
    assert model.bill.output_tokens == steered.usage.output_tokens + successor.usage.output_tokens


def test_drop_after_drops_the_connection():
    with open_connection(StandIn(Turn(drop_after=2))) as connection:
        connection.send(CREATE)
        assert [connection.recv().sequence_number for _ in range(2)] == [0, 1]
        with pytest.raises(websockets.ConnectionClosedError):
            connection.recv()
