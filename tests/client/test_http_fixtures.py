"""Calls over the SDK's default HTTP client, against fixed bodies in the API's formats. Nothing here uses `StandIn`."""

# ruff: noqa: RUF012

import asyncio
import json

import openai
import pytest
from respx import MockResponse

from reasoning_guard import AsyncGuardedClient, GuardedClient, TruncatedError, report

BASE_URL = "http://127.0.0.1:9/v1"
MODEL = "gpt-6.2-sol"
"""Its list prices are $2 and $10 per million tokens."""


class Responses:
    path, cap_name, effort_param = "/responses", "max_output_tokens", "reasoning.effort"
    effort_error = (
        "Unsupported value: 'high' is not supported with the 'gpt-6.2-sol' model. "
        "Supported values are: 'low' and 'medium'."
    )
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Paris.", "annotations": []}],
    }
    completed = {
        "id": "resp_completed",
        "object": "response",
        "created_at": 1_800_000_000,
        "model": MODEL,
        "status": "completed",
        "incomplete_details": None,
        "service_tier": "default",
        "output": [{"id": "rs_1", "type": "reasoning", "summary": []}, message],
        "usage": {
            "input_tokens": 20,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 150,
            "output_tokens_details": {"reasoning_tokens": 140},
            "total_tokens": 170,
        },
    }
    truncated = completed | {
        "id": "resp_truncated",
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": [{"id": "rs_0", "type": "reasoning", "summary": []}],
        "usage": {
            "input_tokens": 20,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 200,
            "output_tokens_details": {"reasoning_tokens": 200},
            "total_tokens": 220,
        },
    }
    opening = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    position = {"item_id": "msg_1", "output_index": 1, "content_index": 0}
    completed_events = (
        {"type": "response.created", "response": completed | opening},
        {"type": "response.output_text.delta", **position, "delta": "Par", "logprobs": []},
        {"type": "response.output_text.delta", **position, "delta": "is.", "logprobs": []},
        {"type": "response.completed", "response": completed},
    )
    truncated_events = (
        {"type": "response.created", "response": truncated | opening},
        {"type": "response.incomplete", "response": truncated},
    )

    def create(self, client, effort=None, **options):
        options |= {"reasoning": {"effort": effort}} if effort else {}
        return client.responses.create(model=MODEL, input="Capital of France?", max_output_tokens=200, **options)

    def encode_events(self, events):
        return "".join(
            f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': index})}\n\n"
            for index, event in enumerate(events)
        )

    def get_effort(self, body):
        return body["reasoning"]["effort"]

    def get_text(self, response):
        return response.output_text

    def read_stream(self, events):
        """Return the text, and the response ids that the caller saw."""
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        return text, {event.response.id for event in events if hasattr(event, "response")}


class Chat:
    path, cap_name, effort_param = "/chat/completions", "max_completion_tokens", "reasoning_effort"
    effort_error = (
        "Unsupported value: 'reasoning_effort' does not support 'high' with this model. "
        "Supported values are: 'low' and 'medium'."
    )
    completed = {
        "id": "chatcmpl-completed",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": MODEL,
        "service_tier": "default",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "Paris."}, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": 20,
            "prompt_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "completion_tokens": 150,
            "completion_tokens_details": {"reasoning_tokens": 140},
            "total_tokens": 170,
        },
    }
    truncated = completed | {
        "id": "chatcmpl-truncated",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}],
        "usage": {
            "prompt_tokens": 20,
            "prompt_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "completion_tokens": 200,
            "completion_tokens_details": {"reasoning_tokens": 200},
            "total_tokens": 220,
        },
    }
    chunk = {"object": "chat.completion.chunk", "usage": None}
    completed_events = (
        completed | chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]},
        completed | chunk | {"choices": [{"index": 0, "delta": {"content": "Par"}}]},
        completed | chunk | {"choices": [{"index": 0, "delta": {"content": "is."}}]},
        completed | chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        completed | chunk | {"choices": [], "usage": completed["usage"]},
    )
    truncated_events = (
        truncated | chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]},
        truncated | chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]},
        truncated | chunk | {"choices": [], "usage": truncated["usage"]},
    )

    def create(self, client, effort=None, **options):
        options |= {"reasoning_effort": effort} if effort else {}
        messages = [{"role": "user", "content": "Capital of France?"}]
        return client.chat.completions.create(model=MODEL, messages=messages, max_completion_tokens=200, **options)

    def encode_events(self, events):
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"

    def get_effort(self, body):
        return body["reasoning_effort"]

    def get_text(self, completion):
        return completion.choices[0].message.content

    def read_stream(self, chunks):
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), {chunk.id for chunk in chunks}


@pytest.fixture(params=[Responses, Chat], ids=["responses", "chat"])
def api(request):
    return request.param()


@pytest.fixture
def serve_responses(httpx2_mock, api):
    """Mock the API's endpoint with `responses`, in order. Return the list that collects the request bodies."""

    def mock_endpoint(*responses):
        remaining, bodies = iter(responses), []

        def respond(request):
            bodies.append(json.loads(request.content))
            return next(remaining)

        httpx2_mock.post(BASE_URL + api.path).mock(side_effect=respond)
        return bodies

    return mock_endpoint


def create_client(client_class=GuardedClient, **rules):
    return client_class(base_url=BASE_URL, api_key="none", policy={"defaults": rules}, store="memory://")


def build_stream(api, events):
    return MockResponse(200, text=api.encode_events(events), content_type="text/event-stream")


def build_error(status, message, param=None, code=None, error_type="invalid_request_error", headers=None):
    body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}
    return MockResponse(status, json=body, headers=headers)


def build_rate_limit_error():
    message = (
        "Rate limit reached for gpt-6.2-sol in organization org-1 on tokens per min (TPM): "
        "Limit 30000, Used 29900, Requested 200. Please try again in 1ms."
    )
    headers = {"retry-after-ms": "1", "x-ratelimit-limit-tokens": "30000", "x-ratelimit-remaining-tokens": "100"}
    return build_error(429, message, code="rate_limit_exceeded", error_type="tokens", headers=headers)


def list_attempts(result):
    return [(attempt.cap, attempt.outcome) for attempt in report(result).attempts]


def test_a_plain_call_is_sent_as_written_and_priced(api, serve_responses):
    bodies = serve_responses(*[MockResponse(json=api.completed, headers={"x-request-id": "req_1"})] * 2)
    expected = api.create(openai.OpenAI(base_url=BASE_URL, api_key="none"))
    response = api.create(create_client())

    call = report(response)
    assert (bodies[1], response) == (bodies[0], expected)
    assert (call.outcome, call.changes, call.request_id) == ("completed", (), "req_1")
    assert (call.usage.input_tokens, call.usage.output_tokens, call.usage.reasoning_tokens) == (20, 150, 140)
    assert call.cost_usd == pytest.approx((20 * 2 + 150 * 10) / 1e6)


@pytest.mark.parametrize("client_class", [GuardedClient, AsyncGuardedClient])
def test_a_truncated_response_is_retried_at_a_higher_cap(api, serve_responses, client_class):
    bodies = serve_responses(MockResponse(json=api.truncated), MockResponse(json=api.completed))
    result = api.create(create_client(client_class))
    response = asyncio.run(result) if client_class is AsyncGuardedClient else result

    assert (api.get_text(response), response.id) == ("Paris.", api.completed["id"])
    assert bodies[1] == bodies[0] | {api.cap_name: 100_000}
    assert list_attempts(response) == [(200, "empty"), (100_000, "completed")]
    assert (report(response).wasted_tokens, report(response).usage.output_tokens) == (200, 350)
    assert report(response).cost_usd == pytest.approx((40 * 2 + 350 * 10) / 1e6)


def test_a_truncated_response_raises_if_max_cap_forbids_a_retry(api, serve_responses):
    serve_responses(MockResponse(json=api.truncated))
    with pytest.raises(TruncatedError, match="max_cap") as caught:
        api.create(create_client(max_cap=200))
    assert (caught.value.response.id, list_attempts(caught.value)) == (api.truncated["id"], [(200, "empty")])


@pytest.mark.parametrize("api", [Chat()], ids=["chat"])
def test_a_400_for_a_spent_cap_is_retried_as_a_truncation(api, serve_responses):
    message = (
        "Could not finish the message because max_tokens or model output limit was reached. "
        "Please try again with higher max_tokens."
    )
    serve_responses(build_error(400, message), MockResponse(json=api.completed))
    assert list_attempts(api.create(create_client())) == [(200, "empty"), (100_000, "completed")]


def test_a_stream_is_relayed_and_counted(api, serve_responses):
    serve_responses(build_stream(api, api.completed_events))
    stream = api.create(create_client(), stream=True)

    assert api.read_stream(list(stream)) == ("Paris.", {api.completed["id"]})
    assert (list_attempts(stream), report(stream).usage.reasoning_tokens) == ([(200, "completed")], 140)


def test_a_truncated_stream_is_retried_under_one_id(api, serve_responses):
    serve_responses(build_stream(api, api.truncated_events), build_stream(api, api.completed_events))
    stream = api.create(create_client(), stream=True)
    text, response_ids = api.read_stream(list(stream))

    # A later request can name a Responses id, so it must be the retry's. Chat's first chunk has already been relayed.
    assert (text, response_ids) == ("Paris.", {(api.truncated if isinstance(api, Chat) else api.completed)["id"]})
    assert (list_attempts(stream), report(stream).wasted_tokens) == ([(200, "empty"), (100_000, "completed")], 200)


def test_a_rejected_effort_is_repaired_and_not_sent_again(api, serve_responses):
    rejection = build_error(400, api.effort_error, api.effort_param, "unsupported_value")
    bodies = serve_responses(rejection, *[MockResponse(json=api.completed)] * 2)
    client = create_client(on_invalid="repair")
    responses = [api.create(client, effort="high") for _ in range(2)]

    assert [api.get_effort(body) for body in bodies] == ["high", "medium", "medium"]
    assert [(api.get_text(response), report(response).effort) for response in responses] == [("Paris.", "medium")] * 2
    assert [attempt.error for attempt in report(responses[0]).attempts] == ["400", None]


def test_a_rejected_effort_raises_the_servers_error_by_default(api, serve_responses):
    bodies = serve_responses(build_error(400, api.effort_error, api.effort_param, "unsupported_value"))
    with pytest.raises(openai.BadRequestError) as caught:
        api.create(create_client(), effort="high")
    assert (caught.value.param, caught.value.body["message"], len(bodies)) == (api.effort_param, api.effort_error, 1)


def test_a_429_is_retried_unchanged_and_costs_nothing(api, serve_responses):
    bodies = serve_responses(build_rate_limit_error(), MockResponse(json=api.completed))
    response = api.create(create_client())

    assert (bodies[1], list_attempts(response)) == (bodies[0], [(200, "failed"), (200, "completed")])
    assert report(response).cost_usd == pytest.approx((20 * 2 + 150 * 10) / 1e6)


def test_a_429_that_persists_raises_after_the_sdks_retries(api, serve_responses):
    serve_responses(*[build_rate_limit_error()] * 3)
    with pytest.raises(openai.RateLimitError) as caught:
        api.create(create_client())
    assert (caught.value.code, list_attempts(caught.value)) == ("rate_limit_exceeded", [(200, "failed")] * 3)


def test_a_retry_whose_body_is_not_json_does_not_replace_the_truncated_response(api, serve_responses):
    serve_responses(MockResponse(json=api.truncated), MockResponse(text="<html>"))
    with pytest.raises(TruncatedError):
        api.create(create_client())
