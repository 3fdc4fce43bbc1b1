"""A request from a template is the one that the SDK would have built, whatever the application has changed."""

import itertools
from functools import wraps
from random import Random

import httpx2
import openai
import pytest
from openai._base_client import BaseClient

from reasoning_guard import GuardedClient

CHANGES = [
    lambda client, text: setattr(client, "api_key", text),
    lambda client, text: setattr(client, "organization", text),
    lambda client, text: setattr(client, "base_url", f"http://127.0.0.1:9/{text}"),
    lambda client, text: setattr(client, "timeout", 500 + ord(text)),
    lambda client, text: client._custom_headers.update({"X-Default": text}),
    lambda client, text: client._custom_query.update(tenant=text),
    lambda client, text: client._client.headers.update({"X-Http": text}),
    lambda client, text: client._client.cookies.set("session", text),
    lambda client, _: client._client.cookies.clear(),
    lambda client, text: setattr(client._client, "params", {"proxy": text}),
]
OPTIONS = [
    {"extra_headers": {"X-Call": "a"}},
    {"extra_headers": {"X-Call": "b", "User-Agent": openai.omit}},
    {"extra_headers": {"Content-Length": "7"}},
    {"extra_query": {"q": ["a", "b"]}},
    {"extra_body": {"seed": 1}},
    {"timeout": openai.Timeout(700, connect=2)},
    *[{}] * 6,
]


def create_client(sdk_class, requests, **options):
    def handle_request(request):
        requests.append((str(request.url), request.headers.raw, b"".join(request.stream), repr(request.extensions)))
        request.headers["X-Edited"], request.extensions["timeout"]["pool"] = "yes", 1
        return httpx2.Response(200, json={"choices": [{"message": {"content": "42"}, "finish_reason": "stop"}]})

    http_client = httpx2.Client(transport=httpx2.MockTransport(handle_request))
    if issubclass(sdk_class, openai.AzureOpenAI):
        return sdk_class(azure_endpoint="http://127.0.0.1:9", api_version="v", api_key="k", http_client=http_client)
    return sdk_class(base_url="http://127.0.0.1:9/v1", api_key="k", http_client=http_client, **options)


def send_chat(client, text="Hi", model="m", **options):
    client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


@pytest.mark.parametrize("sdk_class", [openai.OpenAI, openai.AzureOpenAI])
def test_every_request_equals_the_sdks(sdk_class):
    random, expected, actual = Random(29), [], []
    clients = [create_client(sdk_class, expected), GuardedClient(create_client(sdk_class, actual), store="memory://")]
    for _ in range(400):
        change, text = random.choice(CHANGES) if random.random() < 0.2 else None, random.choice("ab")
        request = {"text": "é" * random.randrange(1, 200), "model": random.choice("mn"), **random.choice(OPTIONS)}
        for client in clients:
            if change:
                change(client, text)
            send_chat(client, **request)
    assert actual == expected


def test_the_sdk_builds_one_request_and_no_prompt_is_kept():
    client = GuardedClient(create_client(openai.OpenAI, []), store="memory://")
    for text in ("a", "bb", "ccc"):
        send_chat(client.route(text), text)
    assert [template.content for _, template in client._request_templates] == [b""]


@pytest.mark.parametrize("target", ["subclass", "sdk", "http_client"])
def test_a_header_that_is_computed_for_each_request_stays_so(target, monkeypatch):
    numbers, requests = itertools.count(), []

    class NumberedClient(openai.OpenAI):
        @property
        def default_headers(self):
            return {**super().default_headers, "X-Number": str(next(numbers))}

    client = GuardedClient(create_client(NumberedClient if target == "subclass" else openai.OpenAI, requests))
    send_chat(client)
    if target != "subclass":
        owner, name = (BaseClient, "_build_request") if target == "sdk" else (client._client, "build_request")
        original = getattr(owner, name)

        @wraps(original)
        def build_numbered_request(*args, **options):
            request = original(*args, **options)
            request.headers["X-Number"] = str(next(numbers))
            return request

        monkeypatch.setattr(owner, name, build_numbered_request)
    send_chat(client)
    send_chat(client)
    first, second = (int(httpx2.Headers(headers)["X-Number"]) for _, headers, _, _ in requests[1:])
    assert second == first + 1
