"""Lines are checked against the SDK's parameter types, as far as the server is known to enforce them."""

import pytest

from reasoning_guard.batches.validation import preview_batch
from reasoning_guard.client.batch_schema import find_schema_error
from reasoning_guard.guard.preview import Previewer

OPENAI, GATEWAY, OPENROUTER = "https://api.openai.com/v1", "http://127.0.0.1:9/v1", "https://openrouter.ai/api/v1"
CHAT_TOOL = {"type": "function", "function": {"name": "read", "parameters": {}}}
RESPONSES_TOOL = {"type": "function", "name": "read"}


def find_problem(api, fields, *, base_url=OPENAI, model="gpt-5-mini", policy=None):
    """A preview sends nothing."""
    prompt = {"input": "Hi"} if api == "responses" else {"messages": [{"role": "user", "content": "Hi"}]}
    line = {"custom_id": "1", "method": "POST", "url": f"/v1/{api}", "body": {"model": model, **prompt, **fields}}
    problems = preview_batch(Previewer(policy, base_url=base_url), [line], find_schema_error, route=None).problems
    return problems[0].message if problems else None


@pytest.mark.parametrize("base_url", [OPENAI, GATEWAY])
@pytest.mark.parametrize(
    ("api", "fields", "expected_message"),
    [
        ("responses", {"response_format": {"type": "json_object"}}, "use text.format"),
        ("responses", {"reasoning_effort": "low"}, "use reasoning.effort"),
        ("responses", {"seed": 1}, "'seed' is not a parameter"),
        ("responses", {"tools": [CHAT_TOOL]}, "tools[0].name is required"),
        ("responses", {"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format.name is required"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "text"}]}]}, "input[0].content[0].type cannot"),
        ("responses", {"store": "no"}, "store must be a boolean"),
        ("chat/completions", {"tools": [RESPONSES_TOOL]}, "tools[0].function is required"),
        ("chat/completions", {"messages": [{"role": "usr", "content": "Hi"}]}, "messages[0].role cannot be 'usr'"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, "messages[0].role is required"),
        ("chat/completions", {"instructions": "Be brief."}, "use a system message"),
    ],
)
def test_an_invalid_field_is_named(base_url, api, fields, expected_message):
    assert expected_message in find_problem(api, fields, base_url=base_url)
    assert find_problem(api, fields, base_url=base_url, policy={"defaults": {"on_invalid": "warn"}}) is None


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("responses", {"tools": [RESPONSES_TOOL, {"type": "web_search"}], "tool_choice": "auto", "user": None}),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}}),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}),
        ("responses", {"input": [{"role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}]}),
        ("responses", {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}, {"id": "msg_1"}]}),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "1", "output": "42"}]}),
        ("responses", {"max_tool_calls": 2.0, "metadata": {"type": "test"}, "reasoning": {"summary": "newer"}}),
        ("chat/completions", {"tools": [CHAT_TOOL], "tool_choice": {"type": "function", "function": {"name": "read"}}}),
        ("chat/completions", {"messages": [{"role": "assistant", "content": None, "reasoning_content": "Hm"}]}),
    ],
)
def test_a_valid_line_passes(api, fields):
    assert find_problem(api, fields) is None


def test_only_openai_is_known_to_reject_further_fields():
    fields = {"top_k": 5, "reasoning": {"effort": "low"}}
    assert "'top_k' is not a parameter" in find_problem("chat/completions", fields)
    assert find_problem("chat/completions", fields, base_url=GATEWAY) is None
    assert find_problem("responses", {"seed": 1, "top_k": 5}, base_url=GATEWAY, model="qwen3-8b") is None
    assert find_problem("responses", {"seed": 1}, base_url=OPENROUTER, model="openai/gpt-5-mini") is None
