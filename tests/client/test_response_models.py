"""A guarded call returns the model that the SDK constructs, whether or not the body matches its schema."""

import httpx2
import openai
import pytest

from reasoning_guard import GuardedClient

MESSAGE = {"role": "assistant", "content": "42"}
CHOICE = {"index": 0, "finish_reason": "stop", "message": MESSAGE}
EXACT_BODY = {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [CHOICE]}
TOOL_CALL = {"id": "t", "type": "function", "function": {"name": "read", "arguments": "{}"}}
LOGPROBS = {"content": [{"token": "42", "logprob": 0, "bytes": None, "top_logprobs": []}]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"created": "1"},
        {"created": 1.0},
        {"timings": {"predicted_n": 3}},
        {"service_tier": "on_demand"},
        {"usage": {"prompt_tokens": 1}},
        {"usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3, "prompt_tokens_details": None}},
        {"choices": [CHOICE | {"message": MESSAGE | {"reasoning_content": "Six sevens."}}]},
        {"choices": [CHOICE | {"message": MESSAGE | {"tool_calls": [TOOL_CALL]}}]},
        {"choices": [CHOICE | {"message": MESSAGE | {"tool_calls": [TOOL_CALL | {"index": 0}]}}]},
        {"choices": [CHOICE | {"logprobs": LOGPROBS}]},
    ],
)
def test_a_chat_completion_equals_the_sdks(fields):
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, json=EXACT_BODY | fields, headers={"X-Request-Id": "req_1"})
    )
    options = {"base_url": "http://127.0.0.1:9/v1", "api_key": "k", "http_client": httpx2.Client(transport=transport)}
    expected, actual = (
        client_class(**options).chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        for client_class in (openai.OpenAI, GuardedClient)
    )
    assert (actual, repr(actual), actual._request_id) == (expected, repr(expected), "req_1")
    assert actual.to_dict(warnings=False) == expected.to_dict(warnings=False)
