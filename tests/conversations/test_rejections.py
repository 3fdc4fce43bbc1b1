"""A server's error about reasoning state is answered once, and only its accepted remedy is remembered."""

import json
from contextlib import nullcontext

import openai
import pytest

from reasoning_guard import report
from tests.conversations.agent import Agent, StateServer, list_states

REJECTIONS = [
    ("responses", None, 400, "The encrypted content gAAA could not be verified."),
    ("responses", None, 404, "Item with id 'rs_0' not found. Items are not persisted when `store` is set to false."),
    ("responses", None, 400, "Item 'rs_0' of type 'reasoning' was provided without its required following item."),
    ("chat", "reasoning_details", 400, "messages.1.content.0: Invalid `signature` in `thinking` block"),
    ("chat", "extra_content", 400, "Corrupted thought signature."),
    ("chat", "reasoning_content", 500, "Jinja Exception: Cannot pass both content and thinking"),
    ("chat", "reasoning_content", 400, "Something that no rule describes."),
]


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(("api", "field", "status", "message"), REJECTIONS)
def test_rejected_state_is_not_restored_again_and_later_state_is(api, field, status, message, stream):
    server = StateServer(lambda body: "state-0" in list_states(body) and (status, message), field=field)
    agent, reports = Agent(server.create_client(), api, stream=stream), []
    for _ in range(3):
        agent.run_turn()
        reports.append(report(agent.response))
    assert list(map(list_states, server.bodies)) == [[], ["state-0"], [], ["state-1"]]
    assert "reasoning_restored" not in [change.cause for change in reports[1].changes]


def test_rejected_state_of_the_application_is_removed_with_the_ids_that_depend_on_it():
    server = StateServer(lambda body: "foreign" in json.dumps(body) and (400, "invalid_encrypted_content"))
    agent = Agent(server.create_client(policy={"defaults": {"on_invalid": "raise"}}), "responses")
    agent.history += [
        {"id": "rs_9", "type": "reasoning", "summary": [], "encrypted_content": "foreign"},
        {"id": "fc_9", "type": "function_call", "call_id": "9", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "9", "output": "1"},
    ]
    agent.run_turn()
    assert server.causes == ["reasoning_removed"]
    agent.run_turn()
    sent_ids = [[item["id"] for item in body["input"] if "id" in item] for body in server.bodies]
    assert sent_ids == [["rs_9", "fc_9"], [], ["rs_0", "fc_0"]]


def lacks_reasoning_content(body):
    is_missing = any(each["role"] == "assistant" and not each.get("reasoning_content") for each in body["messages"])
    return is_missing and (400, "The `reasoning_content` in the thinking mode must be passed back to the API.")


def lacks_signature(body):
    calls = [message["tool_calls"][0] for message in body["messages"] if "tool_calls" in message]
    return any("extra_content" not in call for call in calls) and (400, "Function call is missing a thought_signature")


@pytest.mark.parametrize(
    ("field", "find_error", "placeholder"),
    [
        ("reasoning_content", lacks_reasoning_content, '"reasoning_content": " "'),
        ("extra_content", lacks_signature, '"thought_signature": "skip_thought_signature_validator"'),
    ],
)
def test_lost_state_gets_the_placeholder_and_only_the_first_call_is_rejected(field, find_error, placeholder):
    server = StateServer(find_error, field=field)
    agent = Agent(server.create_client())
    agent.run_turn()
    agent.client = server.create_client()  # another worker
    agent.run_turn()
    agent.run_turn()
    assert [len(report.attempts) for report in server.reports] == [1, 2, 1]
    assert json.dumps(server.bodies[-1]).count(placeholder) == 1
    assert (list_states(server.bodies[-1]), server.causes) == (["state-1"], ["reasoning_restored", "reasoning_missing"])


def test_an_item_whose_reasoning_is_lost_is_sent_without_its_id():
    message = "Item 'fc_9' of type 'function_call' was provided without its required 'reasoning' item: 'rs_9'."
    server = StateServer(lambda body: "fc_9" in json.dumps(body) and (400, message))
    agent = Agent(server.create_client(), "responses")
    agent.run_turn()
    agent.history += [
        {"id": "fc_9", "type": "function_call", "call_id": "9", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "9", "output": "1"},
    ]
    agent.send_history()
    assert [item["id"] for item in server.bodies[-1]["input"] if "id" in item] == ["rs_0", "fc_0"]


@pytest.mark.parametrize(
    "message",
    [
        "'messages.1': property 'reasoning_content' is unsupported",
        "reasoning: Extra inputs are not permitted",
        "Unknown parameter: 'messages[1].reasoning_content'.",
    ],
)
def test_an_unsupported_field_is_left_out_of_later_calls(message):
    server = StateServer(lambda body: "reasoning_content" in json.dumps(body) and (400, message))
    agent = Agent(server.create_client())
    for _ in range(3):
        agent.run_turn()
        agent.history[-2]["reasoning_content"] = "my own"
    assert [len(report.attempts) for report in server.reports] == [1, 2, 1]


@pytest.mark.parametrize("message", ["Unknown parameter 'colour'.", "Invalid `signature` in `thinking` block"])
def test_an_error_that_persists_without_the_state_is_raised_and_the_state_is_kept(message):
    server = StateServer(lambda body: "colour" in body and (400, message))
    agent = Agent(server.create_client())
    agent.run_turn()
    with pytest.raises(openai.BadRequestError, match=message):
        agent.send_history(extra_body={"colour": 1})
    agent.send_history()
    assert list(map(list_states, server.bodies)) == [[], ["state-0"], [], ["state-0"]]


def test_an_error_about_state_that_the_request_lacks_is_not_retried():
    server = StateServer(lambda body: (400, "invalid_encrypted_content"))
    with pytest.raises(openai.BadRequestError):
        Agent(server.create_client(), "responses").send_history()
    assert len(server.bodies) == 1


@pytest.mark.parametrize("fits_without_state", [False, True])
def test_a_full_context_is_not_reported_as_missing_state(fits_without_state):
    def find_error(body):
        is_too_long = len(body["messages"]) > 1 and (list_states(body) or not fits_without_state)
        return lacks_reasoning_content(body) or (is_too_long and (400, "The context is full."))

    server = StateServer(find_error)
    agent = Agent(server.create_client())
    agent.run_turn()
    with nullcontext() if fits_without_state else pytest.raises(openai.BadRequestError, match="context is full"):
        agent.send_history()
    assert {"reasoning_removed", "reasoning_missing"} <= set(server.causes)


def test_a_known_placeholder_is_not_sent_when_thinking_is_off():
    server = StateServer(lambda body: "thinking" not in body and lacks_reasoning_content(body))
    agent = Agent(server.create_client(), model="deepseek-v4-pro")
    agent.run_turn()
    agent.client = server.create_client("https://api.deepseek.com")
    agent.send_history()
    agent.send_history(extra_body={"thinking": {"type": "disabled"}})
    assert server.bodies[-1]["messages"] == agent.history
