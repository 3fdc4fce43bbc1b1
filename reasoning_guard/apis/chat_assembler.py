"""Assembles the chunks of a Chat Completions stream into the response that an unstreamed request would have got."""

from typing import Any

from reasoning_guard.apis.chat_stream import ChatStreamParser
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.wire import Json, as_object, as_objects

_REPEATED_FIELDS = frozenset({"role", "type", "id", "name", "format", "finish_reason", "native_finish_reason"})
"""Servers send these whole, and some do so in every chunk. Any other string arrives in pieces."""


class _Pieces(list[str]):
    """A string that is still arriving."""


class ChatAssembler(ChatStreamParser):
    """For a request with one choice."""

    def __init__(self, body: Json, dialect: Dialect, *, may_be_spliced: bool) -> None:
        super().__init__(body, dialect, may_be_spliced=may_be_spliced)
        self._choice: Json = {"index": 0, "finish_reason": None, "delta": {"role": "assistant", "content": None}}

    def parse_event(self, event: Json) -> bool:
        for choice in as_objects(event.get("choices")):
            _merge_delta(self._choice, choice)
        return super().parse_event(event)

    def build_response(self) -> Json:
        response, choice = super().build_response(), _join_pieces(self._choice)
        message = as_object(choice.pop("delta"))
        for call in as_objects(message.get("tool_calls")):
            call.pop("index", None)
            message["content"] = message["content"] or None
        response.pop("obfuscation", None)
        finish_reason = response["choices"][0]["finish_reason"]
        return {**response, "choices": [{**choice, "finish_reason": finish_reason, "message": message}]}


def _merge_delta(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        earlier = whole.get(name)
        if isinstance(value, str) and name not in _REPEATED_FIELDS:
            whole[name] = pieces = earlier if isinstance(earlier, _Pieces) else _Pieces()
            pieces.append(value)
        elif isinstance(value, dict):
            whole[name] = as_object(earlier)
            _merge_delta(whole[name], value)
        elif isinstance(value, list):
            whole[name] = items = earlier if type(earlier) is list else []
            for item in value:
                _merge_item(items, item)
        elif value or not earlier:
            whole[name] = value


def _merge_item(items: list[Any], item: Any) -> None:
    """An item with an `index` continues the latest one with that index, unless it has another id or type."""
    if "index" not in as_object(item):
        items.append(item)
        return
    earlier = next((each for each in reversed(items) if as_object(each).get("index") == item["index"]), None)
    if earlier is None or any(
        item.get(name) and earlier.get(name) not in (None, item[name]) for name in ("id", "type")
    ):
        items.append(earlier := {})
    _merge_delta(earlier, item)


def _join_pieces(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _join_pieces(item) for name, item in value.items()}
    return [_join_pieces(item) for item in value] if isinstance(value, list) else value
