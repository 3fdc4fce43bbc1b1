"""A plain call that the guard streams must look to its caller as if it had not been."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx2
import openai
import pydantic
import pytest

from reasoning_guard import AsyncGuardedClient, GuardedClient
from reasoning_guard.testing import Turn
from tests.call.reasoning_server import ASK, ReasoningServer, say, think
from tests.rig import APIS, Rig

LIMIT = {"max_reasoning_tokens": 10_000}
SSE = {"content-type": "text/event-stream"}


def encode_events(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events).encode()


def build_chunk(delta, **choice):
    return {"id": "c1", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, **choice}]}


def drop_volatile_fields(value):
    if isinstance(value, list):
        return [drop_volatile_fields(item) for item in value]
    volatile = ("id", "call_id", "created", "created_at", "completed_at")
    if not isinstance(value, dict):
        return value
    return {name: drop_volatile_fields(item) for name, item in value.items() if name not in volatile and item}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "fields", [{"text": "one two three"}, {"tool_call": ("read", '{"a": "b c"}')}, {"refusal": "No."}]
)
def test_the_object_is_the_one_that_a_plain_call_returns(api, fields):
    rigs = [Rig(Turn(thinking=30, input_tokens=9, **fields), **rules) for rules in ({}, LIMIT)]
    plain, streamed = (drop_volatile_fields(rig.ask(api, model="local").to_dict()) for rig in rigs)
    assert [rig.sent.get("stream") for rig in rigs] == [None, True]
    assert streamed == plain


def test_parallel_calls_logprobs_and_reasoning_details_are_assembled():
    def call(index, arguments, **more):
        return {"tool_calls": [{"index": index, "function": {"arguments": arguments, **more.pop("f", {})}, **more}]}

    def detail(text):
        return {"reasoning_details": [{"index": 0, "type": "reasoning.text", "format": "f", "text": text}]}

    content = encode_events(
        build_chunk({"role": "assistant", **detail("a")}),
        build_chunk({"role": "assistant", **detail("b")}),
        *(build_chunk({"content": text}, logprobs={"content": [{"token": text}]}) for text in "xy"),
        build_chunk(call(0, '{"a"', id="1", type="function", f={"name": "read"})),
        build_chunk(call(1, "{}", id="2", type="function", f={"name": "list"})),
        build_chunk(call(0, ": 1}", id=None, f={"name": ""})),
        build_chunk({}, finish_reason="tool_calls"),
        "[DONE]",
    )
    server = ReasoningServer(lambda body: httpx2.Response(200, headers=SSE, content=content), **LIMIT)
    (choice,) = server.client.chat.completions.create(model="m", messages=ASK).to_dict()["choices"]
    assert choice["logprobs"] == {"content": [{"token": "x"}, {"token": "y"}]}
    assert choice["message"] == {
        "role": "assistant",
        "content": "xy",
        **detail("ab"),
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"a": 1}'}},
            {"id": "2", "type": "function", "function": {"name": "list", "arguments": "{}"}},
        ],
    }


def test_parse_and_raw_responses_work():
    class Product(pydantic.BaseModel):
        value: int

    server = ReasoningServer(lambda body: think(20) + say('{"value"') + say(": 51}"), **LIMIT)
    completions, request = server.client.chat.completions, {"model": "m", "messages": ASK}
    assert completions.parse(**request, response_format=Product).choices[0].message.parsed == Product(value=51)
    assert completions.with_raw_response.create(**request).parse().usage.completion_tokens == 22
    with completions.with_streaming_response.create(**request) as response:
        assert (response.headers["content-type"], response.json()["object"]) == ("application/json", "chat.completion")
    assert all(body["stream"] for body in server.bodies)


@pytest.mark.parametrize(
    ("ending", "error"),
    [((), openai.APIConnectionError), (({"error": {"message": "Overloaded"}},), openai.InternalServerError)],
)
def test_a_stream_that_fails_gets_the_sdks_retries_and_error(ending, error, clock):
    content = encode_events(build_chunk({"content": "5"}), *ending)
    server = ReasoningServer(lambda body: httpx2.Response(200, headers=SSE, content=content), **LIMIT)
    with pytest.raises(error):
        server.client.with_options(max_retries=2).chat.completions.create(model="m", messages=ASK)
    assert len(server.bodies) == 3


def test_a_connection_that_fails_after_the_finish_reason_loses_nothing():
    def generate_chunks():
        yield encode_events(build_chunk({"content": "51"}, finish_reason="stop"))
        raise httpx2.ReadError("reset")

    assert (
        ReasoningServer(lambda body: httpx2.Response(200, headers=SSE, content=generate_chunks()), **LIMIT).ask()
        == "51"
    )


def test_a_server_that_ignores_the_stream_flag_is_read_as_usual():
    body = {"choices": [{"finish_reason": "stop", "message": {"content": "51"}}]}
    assert ReasoningServer(lambda _: httpx2.Response(200, json=body), **LIMIT).ask() == "51"


@contextmanager
def serve_endless_comments():
    """Yield the URL of a stream that never ends, and never lets a read time out."""
    is_done = threading.Event()

    def send_comments():
        with listener.accept()[0] as connection:
            connection.recv(65_536)
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            while not is_done.wait(0.01) and connection.send(b": ping\n\n", socket.MSG_NOSIGNAL):
                pass

    def run_until_closed():
        try:
            send_comments()
        except ConnectionError:
            is_done.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=run_until_closed)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            is_done.set()
            thread.join()


@pytest.mark.parametrize("client_class", [GuardedClient, AsyncGuardedClient])
def test_the_timeout_limits_the_whole_response(client_class):
    with serve_endless_comments() as url:
        options = {"api_key": "k", "timeout": 0.5, "max_retries": 0, "store": "memory://"}
        client = client_class(base_url=url, policy={"defaults": LIMIT}, **options)
        with pytest.raises(openai.APITimeoutError):
            asyncio.run(client.chat.completions.create(model="m", messages=ASK))
