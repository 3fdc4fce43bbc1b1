"""Every SDK internal that `reasoning_guard.client.sdk` relies on. When a new SDK breaks the guard, these say where."""

import asyncio
import inspect
import json
import sys
import time
from contextlib import nullcontext
from functools import cached_property
from traceback import walk_stack
from typing import get_origin

import httpx2
import openai
import pytest
from openai._base_client import get_platform
from openai._response import BaseAPIResponse
from openai._retry import rate_limit_deadline
from openai.lib import rate_limit_retry_budget
from openai.types.responses import Response

from reasoning_guard import AsyncGuardedClient, GuardedClient, GuardError
from reasoning_guard.client.sdk.compat import get_connections, get_pool_size, intercept_sockets
from reasoning_guard.client.sdk.errors import build_unretried_error, describe_failure
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.client.call_paths import MODEL, PATHS, Call, done, drained, entered

REQUEST = {"model": MODEL, "input": "Hi"}
URLS = {"responses": "/responses", "beta": "/responses?beta=true", "chat": "/chat/completions"}
RAW_HEADER = "X-Stainless-Raw-Response"

both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def create_spy(is_async=False, script=None, **overrides):
    """Return a bare client that records the arguments of `request`, and the exception handled at each backoff."""

    class Spy(openai.AsyncOpenAI if is_async else openai.OpenAI):
        def request(self, cast_to, options, *, stream=False, stream_cls=None):
            requests.append((cast_to, options))
            return super().request(cast_to, options, stream=stream, stream_cls=stream_cls)

        def _sleep_for_retry(self, **_):
            self.handled_errors.append(sys.exception())
            return asyncio.sleep(0) if is_async else None

    model, requests = StandIn(script), []
    client = Spy(**(model.async_options() if is_async else model.options()) | overrides)
    client.requests, client.handled_errors = requests, []
    return client


def list_calling_modules():
    return [frame.f_globals["__name__"] for frame, _ in walk_stack(sys._getframe(2))]


# The client


@pytest.mark.parametrize(("guarded", "sdk"), [(GuardedClient, openai.OpenAI), (AsyncGuardedClient, openai.AsyncOpenAI)])
@pytest.mark.parametrize(
    "name", ["post", "request", "_sleep_for_retry", "_send_request", "_prepare_url", "_make_status_error_from_response"]
)
def test_an_sdk_without_an_overridden_method_fails_at_construction(guarded, sdk, name, monkeypatch):
    owner = next(base for base in sdk.__mro__ if name in vars(base))
    if name == "post":
        monkeypatch.setattr(owner, "post", lambda self, path, **options: self._dispatch(path, options))
    else:
        for base in [base for base in sdk.__mro__ if name in vars(base)]:
            monkeypatch.delattr(base, name)
    with pytest.raises(GuardError, match="would run unguarded"):
        guarded(api_key="none")


@pytest.mark.parametrize("sdk", [openai.OpenAI, openai.AsyncOpenAI, openai.AzureOpenAI, openai.AsyncAzureOpenAI])
def test_copy_passes_extra_kwargs_to_the_constructor_and_shares_the_connections(sdk):
    class Tagged(sdk):
        def __init__(self, tag=None, **options):
            super().__init__(**options)
            self.tag = tag

    options = StandIn().async_options() if "Async" in sdk.__name__ else StandIn().options()
    client = Tagged(**options, **({"api_version": "preview"} if "Azure" in sdk.__name__ else {}))
    copy = client.copy(_extra_kwargs={"tag": "a"})
    assert (copy.tag, get_connections(copy), sdk.with_options) == ("a", options["http_client"], sdk.copy)
    assert copy.user_agent == f"Tagged/Python {openai.__version__}"


@both_modes
def test_only_cached_properties_refer_to_their_client(is_async):
    """A clone takes the client's `__dict__` without them."""
    client = create_spy(is_async)
    resources = [client.responses, client.chat, client.beta, client.realtime]
    bound = {name: value for name, value in vars(client).items() if getattr(value, "_client", None) is client}
    assert list(bound.values()) == resources
    assert all(isinstance(inspect.getattr_static(type(client), name), cached_property) for name in bound)
    assert not any(inspect.ismethod(value) for value in vars(client).values())


def test_an_async_client_caches_the_platform_on_its_first_call():
    client = create_spy(is_async=True)
    assert client._platform is None
    asyncio.run(client.responses.create(**REQUEST))
    assert client._platform == get_platform()


def test_the_credentials_are_attributes_of_the_client():
    def provide_key():
        return "provided"

    client = create_spy(api_key=provide_key, default_headers={"api-key": "header"})
    client.responses.create(**REQUEST)
    assert (client._api_key_provider, client.api_key) == (provide_key, "provided")
    assert (client._custom_headers, create_spy()._api_key_provider) == ({"api-key": "header"}, None)


@pytest.mark.parametrize("http_class", [httpx2.Client, httpx2.AsyncClient])
def test_the_pool_states_its_size(http_class):
    assert get_pool_size(http_class(limits=httpx2.Limits(max_connections=7), verify=False)) == 7


# Requests


@both_modes
@pytest.mark.parametrize(
    ("path", "api"),
    [(path, api) for path, api in PATHS if path.__name__ in ("create", "parse", "stream_helper", "raw")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_every_generation_passes_through_request(path, api, is_async):
    client = create_spy(is_async, Turn(text='{"name": "Paris"}'))
    asyncio.run(path(client, Call(api, None)))
    ((_, options),) = client.requests
    assert (options.method, options.url, options.json_data["model"]) == ("post", URLS[api], MODEL)
    assert callable(options.post_parser) == (path.__name__ == "parse")
    assert (RAW_HEADER in (options.headers or ())) == (path.__name__ == "raw")


def test_the_options_hold_what_the_caller_passed():
    client = create_spy()
    client.responses.create(**REQUEST)
    client.responses.create(**REQUEST, extra_body={"top_k": 5}, extra_headers={"x-team": "a"}, timeout=7)
    (_, default), (_, options) = client.requests
    assert (isinstance(default.timeout, openai.NotGiven), default.get_max_retries(4)) == (True, 4)
    assert (options.json_data, options.extra_json) == (REQUEST, {"top_k": 5})
    assert (options.headers, options.timeout) == ({"x-team": "a"}, 7)


def test_a_copy_of_the_options_is_sent_with_its_edits():
    client = create_spy(script=[Turn(), Turn(error=Refusal.server_error())])
    client.responses.create(**REQUEST)
    ((cast_to, options),) = client.requests
    edited = options.__copy__()
    vars(edited).update(json_data=REQUEST | {"input": "Bye"}, max_retries=0, timeout=openai.Timeout(5, read=3))
    with pytest.raises(openai.InternalServerError) as caught:
        client.request(cast_to, edited)
    sent = caught.value.request
    assert (json.loads(sent.content)["input"], sent.extensions["timeout"]["read"]) == ("Bye", 3)
    assert (client.handled_errors, options.json_data) == ([], REQUEST)


def test_rate_limit_retry_budget_sets_a_deadline_on_the_monotonic_clock():
    assert rate_limit_deadline.get() is None
    before = time.monotonic()
    with rate_limit_retry_budget(60):
        assert before + 60 <= rate_limit_deadline.get() <= time.monotonic() + 60


def test_a_base_url_that_changes_between_the_sdks_retries_is_followed():
    model = StandIn([Turn(error=Refusal.server_error()), Turn()])
    options = model.options()
    client = GuardedClient(**options)
    options["http_client"].event_hooks["response"].append(
        lambda _: setattr(client, "base_url", "http://127.0.0.1:10/v1")
    )
    client.responses.create(**REQUEST)
    assert [":10/" in str(request.url) for request in model.requests] == [False, True]


def test_a_subclass_sees_the_body_of_each_sample_of_a_vote():
    models = []

    class Routing(openai.OpenAI):
        def _prepare_options(self, options):
            models.append(options.json_data["model"])
            return super()._prepare_options(options)

    GuardedClient(Routing(**StandIn().options())).vote(**REQUEST, n=3, rule="fixed")
    assert models == [MODEL] * 3


# Failures


@both_modes
@pytest.mark.parametrize(
    ("failure", "error_class", "expected"),
    [
        (None, openai.InternalServerError, {"status": 500}),
        (httpx2.ReadTimeout("slow"), openai.APITimeoutError, {"is_read_timeout": True, "was_in_flight": True}),
        (httpx2.ReadError("reset"), openai.APIConnectionError, {"is_read_timeout": False, "was_in_flight": True}),
        (httpx2.ConnectError("refused"), openai.APIConnectionError, {"was_in_flight": False}),
    ],
    ids=["status", "timeout", "reset", "connect"],
)
def test_the_sdk_backs_off_while_it_handles_the_failure(failure, error_class, expected, is_async):
    def respond(_):
        if failure:
            raise failure
        return httpx2.Response(500, json={})

    http_client = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=httpx2.MockTransport(respond))
    client = create_spy(is_async, http_client=http_client, max_retries=1)
    with pytest.raises(error_class) as caught:
        asyncio.run(done(client.responses.create(**REQUEST)))
    (handled,) = client.handled_errors
    assert type(build_unretried_error(client, handled)) is type(caught.value)
    for error in (handled, caught.value):
        assert {name: getattr(describe_failure(error, 0), name) for name in expected} == expected


# Responses


@both_modes
def test_casting_to_the_http_response_gives_it_unparsed_and_the_sync_parser_reads_its_edited_body(is_async):
    client = create_spy(is_async)
    http = asyncio.run(done(client.post("/responses", cast_to=httpx2.Response, body=REQUEST)))
    ((_, options),) = client.requests
    assert type(http) is httpx2.Response

    http._content = json.dumps(json.loads(http.text) | {"id": "edited"}).encode()
    del vars(http)["_text"]
    raw = openai.APIResponse(raw=http, cast_to=Response, client=client, stream=False, stream_cls=None, options=options)
    assert (type(raw.parse()), raw.parse().id, json.loads(http.text)["id"]) == (Response, "edited", "edited")


def test_the_parser_takes_the_body_from_the_http_responses_json_method():
    client = create_spy()
    with client.responses.with_streaming_response.create(**REQUEST) as raw:
        raw.http_response.json = {"id": "decoded"}.copy
        assert (type(raw), raw.parse().id) == (openai.APIResponse, "decoded")


@pytest.mark.parametrize(
    "cast_to",
    [httpx2.Response, str, bytes, object, dict[str, object], type(None), Response, openai.APIResponse[Response]],
)
def test_a_direct_post_gives_whatever_cast_to_asks_for(cast_to):
    reports = []
    bare = openai.OpenAI(**StandIn().options()).post("/responses", cast_to=cast_to, body=REQUEST)
    guarded = GuardedClient(**StandIn().options(), on_call=reports.append).post(
        "/responses", cast_to=cast_to, body=REQUEST
    )
    assert (type(guarded), [seen.outcome for seen in reports]) == (type(bare), ["completed"])


@pytest.mark.parametrize("wrapper", ["with_raw_response", "with_streaming_response"])
def test_a_raw_response_runs_the_post_parser_of_its_options_when_it_is_parsed(wrapper):
    client = create_spy()
    result = getattr(client.responses, wrapper).create(**REQUEST)
    with nullcontext(result) if wrapper == "with_raw_response" else result as raw:
        vars(raw._options)["post_parser"] = lambda response: response.output_text
        assert (type(raw.http_response), raw.parse()) == (httpx2.Response, "42")
    assert RAW_HEADER in client.requests[0][1].headers
    assert issubclass(get_origin(openai.APIResponse[Response]), BaseAPIResponse)


@both_modes
@pytest.mark.parametrize("reader", ["stream", "helper", "read", "iter_bytes", "iter_text", "iter_lines"])
def test_a_stream_is_read_and_closed_through_the_attributes_of_its_http_response(reader, is_async):
    """The relay replaces those attributes, and finds out from the stack who reads or closes."""
    read_name, close_name = ("aiter_bytes", "aclose") if is_async else ("iter_bytes", "close")
    client, stacks = create_spy(is_async), {}

    def replace_methods(http):
        def wrap_method(name):
            def record_stack(*arguments, **options):
                stacks.setdefault(name, list_calling_modules())
                return getattr(type(http), name)(http, *arguments, **options)

            return record_stack

        vars(http).update({name: wrap_method(name) for name in (read_name, close_name)})

    async def replace_methods_async(http):
        replace_methods(http)

    async def read_stream():
        if reader == "stream":
            return await drained(await done(client.responses.create(**REQUEST, stream=True)))
        if reader == "helper":
            async with entered(client.responses.stream(**REQUEST)) as events:
                return await drained(events)
        async with entered(client.responses.with_streaming_response.create(**REQUEST, stream=True)) as raw:
            return await (done if reader == "read" else drained)(getattr(raw, reader)())

    get_connections(client).event_hooks["response"].append(replace_methods_async if is_async else replace_methods)
    assert asyncio.run(read_stream())
    assert any(name.startswith("openai.lib.streaming") for name in stacks[read_name]) == (reader == "helper")
    assert reader in ("stream", "helper") or stacks[close_name][0].startswith("httpx")
    assert close_name in stacks


# WebSockets


@both_modes
@pytest.mark.parametrize("api", ["responses", "beta"])
def test_a_connection_uses_the_attributes_of_the_socket_that_connect_ws_opens(api, is_async):
    stacks, sockets, event = {}, [], {"type": "response.create", **REQUEST}

    def replace_methods(socket, is_async_socket):
        def wrap_method(name):
            def record_stack(*arguments, **options):
                stacks.setdefault(name, list_calling_modules())
                return getattr(type(socket), name)(socket, *arguments, **options)

            return record_stack

        sockets.append((socket.request.headers["authorization"], is_async_socket))
        vars(socket).update({name: wrap_method(name) for name in ("send", "recv", "close")})

    async def exchange_messages(client):
        manager = intercept_sockets(Call(api, None).on(client), replace_methods).connect()
        manager.send(event)
        async with entered(manager) as connection:
            return await done(connection.recv())

    with StandIn().serve() as url:
        assert (
            asyncio.run(exchange_messages(create_spy(is_async, base_url=url, api_key="k"))).type == "response.created"
        )
    assert (sockets, list(stacks)) == ([("Bearer k", is_async)], ["send", "recv", "close"])
    assert "openai._send_queue" in stacks["send"][:3]
