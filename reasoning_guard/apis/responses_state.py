"""Reasoning state on Responses: reasoning items, each of which is valid only before the item that followed it."""

import re
from typing import Any, NamedTuple

from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.repeatability import CALLER_ITEMS
from reasoning_guard.apis.state import Description, OutputAssembler
from reasoning_guard.apis.thinking import extract_text
from reasoning_guard.apis.wire import Json, as_objects
from reasoning_guard.registry.reasoning_state import StateError

_OPTIONAL_ID_ITEMS = (None, "message", "function_call", "custom_tool_call")


class ItemState(NamedTuple):
    id_field: Json
    """The item's own `id`, by which the server knows that it follows the reasoning."""
    adjacent: list[Json]
    """The reasoning items directly before the item."""
    leading: list[Json]
    """What it needs if the application kept nothing before it: also earlier reasoning, with the messages after that."""


class _StreamedItems(dict[object, Json]):
    """Only `output_item.done` is sure to have an item's `encrypted_content`."""

    def parse_event(self, event: Json) -> None:
        if item := event.get("item"):
            self[item.get("id") or event.get("output_index")] = item
        elif "arguments" in event and (item_id := event.get("item_id")) in self:
            self[item_id] = self[item_id] | {"arguments": event["arguments"]}

    def build_response(self) -> Json:
        return {"output": list(self.values())}


class ResponsesStateAdapter:
    needed_events = re.compile(rb'"response\.(?:output_item\.|function_call_arguments\.done)')
    has_whole_events = True

    def create_assembler(self, request: Json, dialect: Dialect) -> OutputAssembler:
        return _StreamedItems()

    def describe_item(self, item: Json) -> Description | None:
        kind = item.get("type")
        if kind == "function_call":
            return item.get("call_id") or "", item.get("name"), item.get("arguments") or ""
        if kind == "function_call_output":
            return (item.get("call_id"), text) if type(text := item.get("output")) is str else None
        if kind == "reasoning":
            return ()
        if item.get("role") == "assistant":
            return "", "", extract_text(item.get("content"))
        if kind in CALLER_ITEMS or str(kind).endswith("_call"):
            details = str([item.get(name) for name in ("arguments", "action", "operation", "output", "results")])
            return item.get("call_id") or item.get("id") or "", item.get("name") or kind, item.get("input"), details
        return None

    def extract_states(self, data: Json, request: Json, dialect: Dialect) -> list[tuple[Json, Any]]:
        states: list[tuple[Json, Any]] = []
        adjacent: list[Json] = []
        earlier: list[Json] = []
        for item in as_objects(data.get("output")):
            if item.get("type") == "reasoning":
                # An id alone refers to something only if the server stored the response.
                if item.get("encrypted_content") or item.get("content") or request.get("store") is not False:
                    adjacent.append(item)
                continue
            leading, id_field = (
                earlier + adjacent if earlier else adjacent,
                {"id": item["id"]} if item.get("id") else {},
            )
            states.append((item, ItemState(id_field, adjacent, leading) if leading else None))
            if item.get("type") == "message" and adjacent:
                earlier = [*leading, item]
            elif item.get("type") in CALLER_ITEMS:  # a reordered call must not bring the same items a second time
                earlier = []
            adjacent = []
        return states

    def restore_states(self, items: list[Json], states: list[tuple[int, Any]]) -> tuple[list[Json], int]:
        restored, count, ids = list(items), 0, {item["id"] for item in items if item.get("id")}
        for index, (id_field, adjacent, leading) in reversed(states):
            item, previous, start = items[index], items[index - 1] if index else {}, index
            if previous.get("type") in ("reasoning", "item_reference"):
                if not (adjacent and _is_bare_reference(previous, adjacent[-1])):
                    continue
                start, missing = index - 1, adjacent[-1:]
            else:
                missing = adjacent if leading is adjacent or self._is_output(previous) else leading
                if not missing or (ids and any(each.get("id") in ids for each in missing)):  # no id may appear twice
                    continue
            if "role" in item and id_field:  # a call that the application put before it would bring the same items
                item = item if "id" in item else _format_as_output(item)
                ids.add(id_field["id"])
            restored[start : index + 1] = *missing, item | id_field
            count += 1
        return restored, count

    def remove_states(self, items: list[Json]) -> list[Json]:
        return [item for item in items if not _is_reasoning(item)]

    def replace_missing_states(self, items: list[Json], error: StateError) -> list[Json]:
        """The server requires an item's reasoning only if it can identify the item. A search is nothing but its id."""
        replaced, has_reasoning = [], False
        for item in items:
            is_output = self._is_output(item)
            has_reasoning = _is_reasoning(item) or (has_reasoning and is_output)
            if has_reasoning or not is_output:
                replaced.append(item)
            elif item.get("type") in _OPTIONAL_ID_ITEMS:
                replaced.append({name: value for name, value in item.items() if name != "id"})
            elif not (error.removes_state and item.get("type") in ("web_search_call", "file_search_call")):
                replaced.append(item)
        return replaced

    def _is_output(self, item: Json) -> bool:
        return item.get("type") != "function_call_output" and self.describe_item(item) is not None


def _is_reasoning(item: Json) -> bool:
    kind = item.get("type")
    return kind == "reasoning" or (kind in ("item_reference", None) and str(item.get("id")).startswith("rs_"))


def _is_bare_reference(item: Json, original: Json) -> bool:
    is_same = item.get("id") == original.get("id")
    return is_same and bool(original.get("encrypted_content")) and not item.get("encrypted_content")


def _format_as_output(message: Json) -> Json:
    """A message that has an id must have this shape."""
    part = {"type": "output_text", "text": extract_text(message.get("content")), "annotations": []}
    return message | {"type": "message", "status": "completed", "content": [part]}
