"""With no truncation and no policy, a valid request goes out as the SDK alone would send it."""

import asyncio
from random import Random
from typing import NamedTuple

import httpx2
import openai
import pytest

from reasoning_guard import AsyncGuardedClient, GuardedClient, Policy
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.rig import FUNCTION, MODELS, Rig

POLICY = Policy(models=MODELS)
SCHEMA = {"name": "answer", "schema": {"type": "object"}}
CAP_NAMES = {"responses": "max_output_tokens", "chat": "max_completion_tokens"}
EFFORTS = {
    "r-old": [None, "minimal", "high"],
    "r-on": [None, "none", "low"],
    "r-opt": [None, "none", "high"],
    "r-new": [None, "low", "xhigh"],
    "r-old-chat": [None],
    "unknown-model": [None, "low"],
}
OPTIONAL_PARAMS = {
    "responses": [
        {"instructions": "Be brief."},
        {"previous_response_id": "resp_1"},
        {"text": {"format": {"type": "json_schema", **SCHEMA}}},
        {"tools": [{"type": "function", "name": "read", "parameters": {"type": "object"}}]},
        {"tools": [{"type": "web_search"}]},
        {"store": False, "include": ["reasoning.encrypted_content"]},
    ],
    "chat": [{"seed": 7}, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}],
}
COMMON_PARAMS = [
    {"metadata": {"k": "é"}},
    {"service_tier": "flex"},
    {"extra_body": {"vendor": [None]}},
    {"timeout": 30},
]
REFUSALS = [
    Refusal(400, "Bad request."),
    Refusal(400, "Invalid schema.", "tools[0].parameters"),
    Refusal(400, "max_tokens is too large: this model supports at most 512 completion tokens."),
    Refusal.context_overflow(8192, 9000),
    Refusal.rate_limited(),
    Refusal.too_large(1000, 9000),
    Refusal(429, "You exceeded your current quota.", code="insufficient_quota"),
    Refusal.server_error(),
    Refusal(503, "Overloaded."),
]
RETRY_HEADERS = [{"retry-after-ms": ""}, {"retry-after-ms": "3000"}, {"x-should-retry": "false"}]
TRANSPORT_ERRORS = [httpx2.ConnectError, httpx2.ReadError, httpx2.ReadTimeout]


class Observation(NamedTuple):
    result: str
    """The text of the response, or the name of the error."""
    bodies: list[dict]
    slept_s: float


def generate_request(random, api, stream):
    model = random.choice(list(EFFORTS))
    effort, cap = random.choice(EFFORTS[model]), random.choice([None, 1000, 4096, 16_000])
    messages, cap_name = [{"role": "user", "content": f"Question {random.random()}"}], CAP_NAMES[api]
    if api == "responses":
        request = {"input": messages, "reasoning": effort and {"effort": effort}}
    else:
        request = {"messages": messages, "reasoning_effort": effort}
        if stream:
            request["stream_options"] = random.choice([None, None, {"include_usage": True}, {"include_usage": False}])
        else:
            request["n"] = random.choice([None, None, 2])
        if model in ("r-old-chat", "unknown-model"):
            cap_name, request["tools"] = random.choice([cap_name, "max_tokens"]), random.choice([None, [FUNCTION]])
    if model in ("r-old-chat", "unknown-model") or effort == "none":
        request["temperature"] = random.choice([None, 0.2])
    for params in random.sample(OPTIONAL_PARAMS[api] + COMMON_PARAMS, k=2):
        request |= params
    request |= {"model": model, cap_name: cap, "stream": stream or None}
    return {name: value for name, value in request.items() if value is not None}


def generate_behaviour(random):
    """Return a `Turn`, or the class of a transport error."""
    success = Turn(thinking=random.randint(0, 300))
    refusal = Turn(error=random.choice(REFUSALS), headers=random.choice(RETRY_HEADERS))
    return random.choices([success, refusal, random.choice(TRANSPORT_ERRORS)], weights=[4, 4, 2])[0]


def observe_calls(client_class, api, requests, behaviours, clock, **options):
    """Send `requests` on one client, to a server that follows `behaviours`."""
    remaining, is_async = iter(behaviours), issubclass(client_class, openai.AsyncOpenAI)

    def play_turn(_):
        if isinstance(behaviour := next(remaining), Turn):
            return behaviour
        raise behaviour("The connection failed.")

    async def send_request(request):
        result = (client.responses if api == "responses" else client.chat.completions).create(**request)
        result = await result if is_async else result
        if not request.get("stream"):
            return result.output_text if api == "responses" else result.choices[0].message.content
        events = [event async for event in result] if is_async else list(result)
        if api == "responses":
            return events[-1].response.output_text
        return "".join(choice.delta.content or "" for chunk in events for choice in chunk.choices)

    async def observe_call(request):
        model.requests.clear()
        clock.sleeps.clear()
        try:
            result = await send_request(request)
        except openai.OpenAIError as error:
            result = type(error).__name__
        return Observation(result, [sent.body for sent in model.requests], sum(clock.sleeps))

    model = StandIn(play_turn, models=MODELS)
    client = client_class(**(model.async_options() if is_async else model.options()), **options)
    with asyncio.Runner() as runner:
        return [runner.run(observe_call(request)) for request in requests]


def compare_clients(api, requests, behaviours, clock, *, is_async, max_retries):
    """Return a pair of observations for each request: the SDK's, and the guard's."""
    sdk_class, guarded_class = (openai.AsyncOpenAI, AsyncGuardedClient) if is_async else (openai.OpenAI, GuardedClient)
    arguments = api, requests, behaviours, clock
    expected = observe_calls(sdk_class, *arguments, max_retries=max_retries)
    actual = observe_calls(guarded_class, *arguments, max_retries=max_retries, policy=POLICY, store="memory://")
    return list(zip(expected, actual, strict=True))


def add_stream_usage(api, body):
    is_added = api == "chat" and body.get("stream") and "stream_options" not in body
    return body | {"stream_options": {"include_usage": True}} if is_added else body


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
@pytest.mark.parametrize("api", CAP_NAMES)
def test_the_guard_sends_what_the_sdk_sends_and_sleeps_no_longer(api, stream, is_async, clock, monkeypatch):
    monkeypatch.setattr("openai._base_client.random", lambda: 0.5)  # the jitter of its backoff
    random, results, retried_count = Random(f"{api} {stream} {is_async}"), set(), 0
    for max_retries in (0, 1, 2, 5):
        requests = [generate_request(random, api, stream) for _ in range(12)]
        behaviours = [generate_behaviour(random) for _ in range(100)]
        for expected, actual in compare_clients(
            api, requests, behaviours, clock, is_async=is_async, max_retries=max_retries
        ):
            assert actual.bodies == [add_stream_usage(api, body) for body in expected.bodies]
            assert actual.result == expected.result
            assert actual.slept_s <= expected.slept_s + 1e-6
            results.add(expected.result)
            retried_count += len(expected.bodies) > 1 and expected.slept_s > 0
    assert results >= {"42", "BadRequestError", "RateLimitError"}
    assert retried_count >= 5


NOT_RETRYABLE = [
    ("responses", {"conversation": "conv_1"}),
    ("responses", {"prompt": {"id": "pmpt_1"}}),
    ("responses", {"tools": [{"type": "image_generation"}]}),
    ("responses", {"stream": True, "reasoning": {"summary": "auto"}}),
    ("chat", {"stream": True, "n": 2}),
]


def build_request(api, **params):
    return {
        "model": "r-old",
        "input" if api == "responses" else "messages": [{"role": "user", "content": "Hi"}],
    } | params


@pytest.mark.parametrize(("api", "params"), NOT_RETRYABLE)
@pytest.mark.parametrize(
    ("cap", "first_behaviour", "expected_caps"),
    [
        (1000, Turn(thinking=9), [50_000]),
        (1000, Turn(error=Refusal.server_error()), [50_000, 1000]),
        (1000, Turn(error=Refusal.rate_limited()), [50_000, 1000]),
        (1000, httpx2.ConnectError, [50_000, 1000]),
        (50_001, Turn(thinking=9), [50_001]),
        (None, Turn(thinking=9), [None]),
    ],
)
def test_a_call_that_cannot_be_retried_differs_only_in_its_cap(api, params, cap, first_behaviour, expected_caps, clock):
    request = build_request(api, **params, **({CAP_NAMES[api]: cap} if cap else {}))
    behaviours = [first_behaviour, Turn(thinking=9)]
    [(expected, actual)] = compare_clients(api, [request], behaviours, clock, is_async=False, max_retries=2)
    assert actual.bodies == [
        add_stream_usage(api, body) | ({CAP_NAMES[api]: sent_cap} if sent_cap else {})
        for body, sent_cap in zip(expected.bodies, expected_caps, strict=True)
    ]
    assert actual.result == expected.result


def test_a_400_on_such_an_increase_costs_one_more_request_which_is_the_callers_own(clock):
    request = build_request("responses", conversation="conv_1", max_output_tokens=1000)
    behaviours = [Turn(error=Refusal(400, "Bad request."))] * 2
    [(expected, actual)] = compare_clients("responses", [request], behaviours, clock, is_async=False, max_retries=2)
    assert actual == expected._replace(bodies=[request | {"max_output_tokens": 50_000}, *expected.bodies])


def test_on_a_warm_route_such_a_call_gets_twice_the_recommended_cap_if_that_is_more_than_its_own():
    rig = Rig(Turn(thinking=199, visible_tokens=1), headroom_factor=2)
    for cap in (1000, 1000, 500):
        rig.ask(cap=cap, conversation="conv_1")
    assert rig.caps == [50_000, 1000, 2 * 400]
