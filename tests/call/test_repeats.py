"""A request is repeated only if that is known to be safe, and then as its caller sent it."""

from contextlib import suppress
from contextvars import ContextVar

import openai
import pytest

from reasoning_guard import TruncatedError
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS
from tests.rig import Rig
from tests.shadows.rig import SPARE_RATE_LIMIT


@pytest.mark.parametrize("code", ["misalignment_policy_violation", "bio_policy", "invalid_prompt"])
def test_a_request_that_the_safety_system_blocked_is_not_sent_again(code):
    rig = Rig(
        lambda sent: Turn(error=Refusal(400, "Blocked.", code=code)) if sent.prompt == "bad" else Turn(thinking=1500)
    )
    rig.ask(cap=1000)
    request_count = len(rig.caps)
    with pytest.raises(openai.BadRequestError) as caught:
        rig.ask(cap=1000, input="bad")
    assert caught.value.code == code
    assert len(rig.caps) == request_count + 1
    assert rig.caps[-1] > 1000


def test_a_failed_response_that_shows_an_executed_tool_is_not_sent_again():
    executed = {"type": "mcp_call", "id": "mcp_1", "server_label": "billing", "name": "refund", "arguments": "{}"}
    failure = {
        "status": "failed",
        "usage": None,
        "output": [executed],
        "error": {"code": "invalid_image", "message": "."},
    }
    rig = Rig(lambda sent: Turn(overrides=failure) if sent.prompt == "refund" else Turn(thinking=1500))
    rig.ask(cap=1000)
    request_count = len(rig.caps)
    assert rig.ask(cap=1000, input="refund").status == "failed"
    assert len(rig.caps) == request_count + 1


def test_a_shadow_keeps_the_key_of_its_original_call(real_clock):
    rig = Rig(Turn(headers=SPARE_RATE_LIMIT), shadow={"share": 1, "candidates": [{"effort": "low"}]})
    for tenant in ("first", "second"):
        rig.client.api_key = tenant
        rig.ask(input=tenant, effort="high")
    rig.client.wait_for_shadows()
    sent = [(request.prompt, request.headers["authorization"]) for request in rig.model.requests]
    assert sorted(sent) == [("first", "Bearer first")] * 3 + [("second", "Bearer second")] * 3


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "name": "refund", "parameters": {}},
        {"type": "custom", "name": "refund"},
        {"type": "shell", "environment": {"type": "local"}},
        {"type": "web_search_2025_08_26"},
        {"type": "file_search", "vector_store_ids": ["vs_1"]},
    ],
    ids=lambda tool: tool["type"],
)
def test_a_request_whose_tools_are_on_the_allow_list_is_retried(tool):
    rig = Rig([ENDLESS, Turn()])
    assert (rig.ask(cap=1000, tools=[tool]).output_text, rig.caps) == ("42", [1000, 100_000])


@pytest.mark.parametrize(
    "params",
    [
        {"tools": [{"type": "image_generation"}]},
        {"tools": [{"type": "a_future_tool"}]},
        {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
        {"tools": [{"type": "web_search"}, {"type": "mcp", "server_label": "billing"}]},
        {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "code_interpreter"}]}]},
        {"input": [{"type": "additional_tools", "tools": [{"type": "mcp", "server_label": "billing"}]}]},
        {"input": [{"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}]},
        {"prompt": {"id": "pmpt_1"}},
    ],
)
def test_any_other_request_is_sent_once_at_a_higher_cap(params):
    rig = Rig([ENDLESS, Turn()])
    with pytest.raises(TruncatedError, match="a second request could run"):
        rig.ask(cap=1000, **params)
    assert rig.caps == [50_000]


@pytest.mark.parametrize(("item", "request_count"), [("web_search_call", 2), ("mcp_call", 1), ("a_future_call", 1)])
def test_a_response_is_retried_only_if_its_output_items_are_on_the_allow_list(item, request_count):
    rig = Rig([Turn(thinking=10**7, items=[{"type": item}]), Turn()], raise_on="never")
    rig.ask(cap=1000)
    assert len(rig.caps) == request_count


@pytest.mark.parametrize(("stream", "expected_keys"), [(False, ["a", "b", "c"]), (True, ["a", "a", "b"])])
def test_a_key_provider_is_asked_again_only_while_the_caller_is_inside_the_call(stream, expected_keys):
    rig, keys = Rig(Turn(thinking=1500)), iter("abc")
    client = rig.new_client(api_key=lambda: next(keys))
    for _ in range(2):
        response = rig.ask(client=client, cap=100, stream=stream)
        if stream:
            list(response)
    sent_keys = [request.headers["authorization"].removeprefix("Bearer ") for request in rig.model.requests]
    assert sent_keys == expected_keys


@pytest.mark.parametrize(("delay_s", "expected_caps"), [(0, [50_000, 300]), (30, [50_000])])
def test_a_request_with_an_unsafe_tool_is_sent_again_only_if_it_was_rejected_at_once(delay_s, expected_caps):
    rig = Rig([Turn(error=Refusal(400, "Too long.", code="context_length_exceeded"), delay=delay_s), Turn(thinking=9)])
    with suppress(openai.BadRequestError):
        rig.ask(cap=300, tools=[{"type": "mcp", "server_label": "billing", "server_url": "http://127.0.0.1:9"}])
    assert rig.caps == expected_caps


def test_a_streams_retry_sees_the_context_variables_of_its_call():
    rig, tenant, seen_tenants = Rig(Turn(thinking=1500)), ContextVar("tenant"), []
    rig.client._client.event_hooks["request"].append(lambda _: seen_tenants.append(tenant.get()))
    tenant.set("a")
    stream = rig.ask(cap=100, stream=True)
    tenant.set("b")
    list(stream)
    assert (seen_tenants, tenant.get()) == (["a", "a"], "b")
