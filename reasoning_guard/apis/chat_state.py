"""Reasoning state on Chat Completions: fields of an assistant message, of its first tool call, or part of its text."""

import re
from typing import Any, NamedTuple

from reasoning_guard.apis.dialect import Dialect, get_common_dialect
from reasoning_guard.apis.state import Description, OutputAssembler
from reasoning_guard.apis.thinking import opens_with_thinking, split_message, split_text
from reasoning_guard.apis.wire import Json, as_object, as_objects
from reasoning_guard.registry.reasoning_state import StateError, load_state_rules
lazy from reasoning_guard.apis.chat_assembler import ChatAssembler

_CALL_FIELD = "extra_content"


class MessageState(NamedTuple):
    fields: Json
    call_state: Json | None = None
    inline_thinking: str = ""
    """With its markers."""


class ChatStateAdapter:
    needed_events = re.compile(b'"choices"')
    has_whole_events = False

    def create_assembler(self, request: Json, dialect: Dialect) -> OutputAssembler:
        return ChatAssembler(request, dialect, may_be_spliced=False)

    def describe_item(self, item: Json) -> Description | None:
        role, text = item.get("role"), item.get("content") or ""
        if role != "assistant":
            return (item.get("tool_call_id"), text) if role == "tool" and type(text) is str else None
        if type(text) is not str:
            text = split_message(item, get_common_dialect())[1]
        if not (calls := item.get("tool_calls")):
            return "", "", text, str(item.get("function_call") or item.get("audio") or "")
        description: Description = (text,)
        for call in reversed(calls):
            tool = call.get("function") or call["custom"]
            description = (call.get("id") or "", tool["name"], tool.get("arguments") or tool.get("input"), description)
        return description

    def extract_states(self, data: Json, request: Json, dialect: Dialect) -> list[tuple[Json, Any]]:
        messages = [{**as_object(choice.get("message")), "role": "assistant"} for choice in as_objects(data["choices"])]
        return [(message, _extract_state(message, dialect)) for message in messages]

    def restore_states(self, items: list[Json], states: list[tuple[int, Any]]) -> tuple[list[Json], int]:
        restored, count = list(items), len(states)
        for index, (fields, call_state, inline_thinking) in states:
            restored[index] = merged = (message := items[index]) | fields
            if call_state or inline_thinking or len(merged) < len(message) + len(fields):
                restored[index] = _add_state(message, MessageState(fields, call_state, inline_thinking))
                count -= restored[index] is message
        return restored, count

    def remove_states(self, items: list[Json]) -> list[Json]:
        return [_remove_state(item) if item.get("role") == "assistant" else item for item in items]

    def replace_missing_states(self, items: list[Json], error: StateError) -> list[Json]:
        placeholder = MessageState(error.placeholder, error.call_placeholder)
        return [
            _add_state(item, placeholder)
            if item.get("role") == "assistant" and (item is not items[-1] or item.get("tool_calls"))
            else item
            for item in items
        ]


def _extract_state(message: Json, dialect: Dialect) -> MessageState | None:
    fields = {name: message[name] for name in message.keys() & load_state_rules().message_fields if message[name]}
    first_call = next(iter(as_objects(message.get("tool_calls"))), {})
    text, inline_thinking = message.get("content"), ""
    if isinstance(text, str) and opens_with_thinking(text, dialect):
        thinking, answer = split_text(text, dialect)
        inline_thinking = text.removesuffix(answer) if thinking else ""
    state = MessageState(fields, first_call.get(_CALL_FIELD), inline_thinking)
    return state if any(state) else None


def _add_state(message: Json, state: MessageState) -> Json:
    """Return `message` itself if it lacks nothing. A blank value is an application's placeholder."""
    missing, call_state, inline_thinking = state
    for name in missing:
        if (own := message.get(name)) and (own == state.fields[name] or type(own) is not str or not own.isspace()):
            missing = {other: value for other, value in missing.items() if other != name}
    if call_state and (calls := message.get("tool_calls")) and not calls[0].get(_CALL_FIELD):
        missing = {**missing, "tool_calls": [{**calls[0], _CALL_FIELD: call_state}, *calls[1:]]}
    if inline_thinking:
        text = split_message(message, dialect := get_common_dialect())[1]
        if not opens_with_thinking(text, dialect):
            missing = {**missing, "content": inline_thinking + text.lstrip()}
    return message | missing if missing else message


def _remove_state(message: Json) -> Json:
    message = {name: value for name, value in message.items() if name not in load_state_rules().message_fields}
    if calls := as_objects(message.get("tool_calls")):
        message["tool_calls"] = [{name: call[name] for name in call if name != _CALL_FIELD} for call in calls]
    return message
