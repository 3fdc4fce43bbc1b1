"""Reasoning state that the application drops reaches the server on the turns where the server wants it."""

import asyncio
import copy
import json
from unittest.mock import Mock

import httpx2
import pytest

from reasoning_guard import AsyncGuardedClient
from tests.call.dialect_server import Server, build_chunks
from tests.conversations.agent import TOOLS, URL, Agent, StateServer, list_states

CHAT_FIELDS = ["reasoning_content", "reasoning", "reasoning_details", "extra_content", "content"]


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(("api", "field"), [*(("chat", field) for field in CHAT_FIELDS), ("responses", None)])
def test_every_turn_of_a_tool_loop_gets_its_state_back(api, field, stream):
    server = StateServer(field=field)
    agent = Agent(server.create_client(), api, stream=stream)
    for _ in range(4):
        agent.run_turn()
    history = copy.deepcopy(agent.history)
    agent.send_history(stream=None)
    assert list_states(server.bodies[-1]) == server.issued[:4]
    assert ("reasoning_restored", 4) in [(change.cause, change.after) for change in server.reports[-1].changes]
    assert agent.history == history


def test_streamed_reasoning_details_go_back_as_one_signed_block():
    server = StateServer(field="reasoning_details")
    agent = Agent(server.create_client(), stream=True)
    agent.run_turn()
    agent.run_turn()
    expected = [{"type": "reasoning.text", "index": 0, "text": "state-0", "signature": "signed"}]
    assert server.bodies[-1]["messages"][1]["reasoning_details"] == expected


@pytest.mark.parametrize(
    ("url", "request_fields", "expected"),
    [
        (URL, {}, [2]),
        (URL, {"model": "deepseek-v4-pro"}, [0, 1, 2]),
        (URL, {"model": "deepseek-reasoner"}, []),
        (URL, {"model": "moonshotai/Kimi-K2.5"}, [2]),
        (URL, {"model": "kimi-k2.5", "extra_body": {"thinking": {"keep": "all"}}}, [0, 1, 2]),
        (URL, {"model": "kimi-k3"}, [0, 1, 2]),
        (URL, {"model": "glm-5.2"}, [2]),
        (URL, {"model": "glm-5.5"}, [0, 1, 2]),
        (URL, {"model": "glm-5.5", "extra_body": {"thinking": {"clear_thinking": True}}}, [2]),
        (URL, {"model": "MiniMax-M3"}, [0, 1, 2]),
        (URL, {"model": "Qwen/Qwen3-32B"}, [2]),
        (URL, {"model": "qwen3.6", "extra_body": {"chat_template_kwargs": {"preserve_thinking": True}}}, [0, 1, 2]),
        ("http://127.0.0.1:9/api/coding/paas/v4", {"model": "glm-5.2"}, [0, 1, 2]),
        ("https://api.groq.com/openai/v1", {}, []),
    ],
)
def test_turns_before_the_last_user_message_follow_the_rule_of_the_server(url, request_fields, expected):
    server = StateServer()
    agent = Agent(server.create_client(url), **request_fields)
    for server.calls_tool in (True, False, True, True):
        agent.run_turn()
    assert list_states(server.bodies[-1]) == [f"state-{serial}" for serial in expected]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_chat_without_tools_goes_out_as_written(api):
    server = StateServer()
    server.calls_tool = False
    agent = Agent(server.create_client(), api, tools=None)
    agent.run_turn()
    agent.run_turn()
    assert list_states(server.bodies[-1]) == []


@pytest.mark.parametrize("rules", [{"preserve_reasoning": False}, {"mode": "observe"}])
def test_the_policy_can_leave_the_request_alone(rules):
    server = StateServer()
    agent = Agent(server.create_client(policy={"defaults": rules}))
    agent.run_turn()
    agent.send_history()
    assert server.bodies[-1]["messages"] == agent.history
    notices = [change.applied for change in server.reports[-1].changes if change.cause == "reasoning_restored"]
    assert notices == ([False] if "mode" in rules else [])


@pytest.mark.parametrize(("own", "expected"), [("my own", "my own"), (" ", "state-0"), ("", "state-0")])
def test_state_that_the_application_sends_is_kept_unless_it_is_blank(own, expected):
    server = StateServer()
    agent = Agent(server.create_client())
    agent.run_turn()
    agent.history[1]["reasoning_content"] = own
    agent.send_history()
    assert server.bodies[-1]["messages"][1]["reasoning_content"] == expected


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_history_of_the_responses_themselves_is_not_changed(api):
    server = StateServer(field="reasoning_content" if api == "chat" else "preamble")
    agent = Agent(server.create_client(), api)
    response = agent.send_history()
    agent.history += [response.choices[0].message] if api == "chat" else response.output
    agent.history.append({"role": "user", "content": "More"})
    agent.send_history()
    assert (list_states(server.bodies[-1]), server.causes) == (["state-0"], [])


def test_inline_thinking_that_a_framework_moved_to_a_field_goes_back_into_the_text():
    server = StateServer(field="content")
    agent = Agent(server.create_client(), model="MiniMax-M2")
    agent.run_turn()
    agent.history[1]["reasoning_content"] = "moved"
    agent.send_history()
    assert server.bodies[-1]["messages"][1]["content"] == "<think>\nstate-0\n</think>\n\n"


def test_a_final_assistant_message_gets_no_state():
    server = StateServer()
    server.calls_tool = False
    agent = Agent(server.create_client(), model="minimax-m3")
    agent.run_turn()
    agent.history.pop()
    agent.send_history()
    assert list_states(server.bodies[-1]) == []


def test_a_reasoning_item_comes_with_the_item_that_followed_it():
    server = StateServer(field="preamble")
    agent = Agent(server.create_client(), "responses")
    agent.run_turn()
    agent.send_history()
    assert [item.get("id") for item in server.bodies[-1]["input"]] == [None, "rs_0", "msg_0", "fc_0", None]

    agent.history.insert(1, {"role": "assistant", "content": "Done."})
    agent.send_history()
    assert [item.get("id") for item in server.bodies[-1]["input"]] == [None, "rs_0", "msg_0", None, None]


def test_a_reasoning_item_gets_back_its_encrypted_content():
    server = StateServer()
    agent = Agent(server.create_client(), "responses", store=False)
    agent.run_turn()
    agent.history.insert(1, {"id": "rs_0", "type": "reasoning", "summary": []})
    agent.send_history()
    assert [item.get("encrypted_content") for item in server.bodies[-1]["input"]] == [None, "state-0", None, None]


def test_the_ways_to_write_one_message_are_the_same_conversation():
    server = StateServer(call_id="")
    agent = Agent(server.create_client())
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    agent.history[0] = {"content": marked, "role": "user"}
    agent.run_turn()
    agent.history[0] = {"role": "user", "content": "Hi"}
    agent.send_history(tools=[*TOOLS["chat"], {"type": "function", "function": {"name": "added"}}])
    assert list_states(server.bodies[-1]) == ["state-0"]


def test_a_change_to_the_returned_response_does_not_reach_the_state():
    server = StateServer(field="reasoning_details")
    agent = Agent(server.create_client())
    agent.run_turn()
    agent.response.choices[0].message.reasoning_details[0].clear()
    agent.send_history()
    assert list_states(server.bodies[-1]) == ["state-0"]


def test_an_async_key_function_is_called_once_for_each_request():
    server, keys = StateServer(), iter(["a", "a", "b"])
    function = {"name": "read", "arguments": json.dumps(json.loads(server.arguments))}
    messages = [{"role": "user", "content": "Hi"}]
    messages += [{"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]}]
    messages += [{"role": "tool", "tool_call_id": "call_0", "content": "1"}]

    async def get_key():
        return next(keys)

    async def send_requests():
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(server))
        async with AsyncGuardedClient(base_url=URL, api_key=get_key, http_client=http_client) as client:
            for length in (1, 3, 3):
                await client.chat.completions.create(model="local", messages=messages[:length], tools=TOOLS["chat"])

    asyncio.run(send_requests())
    assert server.keys == ["Bearer a", "Bearer a", "Bearer b"]
    assert list(map(list_states, server.bodies)) == [[], ["state-0"], []]


def test_a_key_function_that_fails_is_called_once():
    server, get_key = StateServer(), Mock(side_effect=[KeyError("vault"), "k"])
    with pytest.raises(KeyError, match="vault"):
        Agent(server.create_client(api_key=get_key)).send_history()
    assert (get_key.call_count, server.bodies) == (1, [])


def test_a_last_step_without_tools_and_with_a_new_trace_id_gets_the_state():
    server = StateServer()
    agent = Agent(server.create_client())
    agent.run_turn(extra_headers={"x-portkey-trace-id": "1", "Idempotency-Key": "1"})
    agent.send_history(tools=None, extra_headers={"x-portkey-trace-id": "2", "Idempotency-Key": "2"})
    assert list_states(server.bodies[-1]) == ["state-0"]


def test_a_responses_stream_that_is_left_at_its_tool_call_is_remembered():
    server = StateServer()
    agent = Agent(server.create_client(), "responses")
    events = iter(agent.send_history(stream=True))
    call = next(event.item for event in events if event.type.endswith("item.done") and event.item.type != "reasoning")
    agent.history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "1"}]
    agent.send_history()
    assert list_states(server.bodies[-1]) == ["state-0"]


def test_a_retried_stream_is_remembered_with_the_reasoning_of_its_last_attempt():
    call = {"index": 0, "id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    server = Server(
        build_chunks({"reasoning_content": "discarded"}, finish="length", usage={"completion_tokens": 100}),
        build_chunks({"reasoning_content": "kept"}, {"tool_calls": [call]}, finish="tool_calls"),
    )
    agent = Agent(server.client, max_tokens=100, stream=True)
    list(agent.send_history())
    agent.history += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": ""}]
    list(agent.send_history())
    assert server.sent[-1]["messages"][1]["reasoning_content"] == "kept"


def test_no_item_appears_twice_if_the_application_reorders_a_turn():
    server = StateServer(field="preamble")
    agent = Agent(server.create_client(), "responses")
    agent.run_turn()
    agent.history.insert(2, {"role": "assistant", "content": "Done."})
    agent.send_history()
    assert [item["id"] for item in server.bodies[-1]["input"] if "id" in item] == ["rs_0", "msg_0"]
