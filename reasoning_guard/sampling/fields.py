"""Flattens a JSON answer to its fields, so that each can be tallied by itself."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from itertools import filterfalse
from typing import Any, NamedTuple

from reasoning_guard.sampling.answers.structure import freeze_value

ROOT = 0
_SCALAR_TYPES = frozenset((str, int, float))
"""Except for NaN, their values are compared as they are."""

type Fields = dict[int, Hashable]
"""The value of each field, by its id. That of an object or an array is its shape."""


class FieldName(NamedTuple):
    parent_id: int
    path: str
    """Such as `items.0.sku`."""
    pattern: str
    """As `ignore` names it: without array indexes, and relative to a tool call's arguments."""


class FieldIndex:
    """Gives each path an integer id, so that the cost of a field does not grow with its depth."""

    def __init__(self, ignore: Collection[str], root_pattern: str | None) -> None:
        self._ignore = {name.replace(".*.", ".") for name in ignore}
        self._child_ids: dict[int, dict[str | int, int]] = defaultdict(dict)
        self._ignored_ids: set[int] = set()
        self.names = [FieldName(ROOT, "", root_pattern or "")]

    def flatten_value(self, value: Any, *, is_tool_call: bool) -> Fields:
        return {
            field_id: inner if type(inner) in _SCALAR_TYPES and inner == inner else _freeze_field(inner)
            for field_id, inner in self.list_fields(value, is_tool_call=is_tool_call)
            if field_id not in self._ignored_ids
        }

    def list_fields(self, value: Any, *, is_tool_call: bool) -> list[tuple[int, Any]]:
        """Return each field's id and value, parents first. The children of an ignored field are skipped."""
        fields = [(ROOT, value)]
        for field_id, inner in fields:
            if isinstance(inner, (dict, list)) and field_id not in self._ignored_ids:
                keys, children = (inner, inner.values()) if isinstance(inner, dict) else (range(len(inner)), inner)
                ids = self._child_ids[field_id]
                ids |= {key: self._add_field(field_id, key, is_tool_call) for key in filterfalse(ids.get, keys)}
                fields += zip(map(ids.__getitem__, keys), children, strict=True)
        return fields

    def _add_field(self, parent_id: int, key: str | int, is_tool_call: bool) -> int:
        parent = self.names[parent_id]
        path = f"{parent.path}.{key}" if parent_id else str(key)
        is_envelope = is_tool_call and not parent.pattern and "arguments" not in parent.path
        pattern = parent.pattern
        if not (is_envelope or isinstance(key, int)):
            pattern = f"{pattern}.{key}" if pattern else key
        if not is_envelope and (pattern in self._ignore or path in self._ignore):
            self._ignored_ids.add(len(self.names))
        self.names.append(FieldName(parent_id, path, pattern))
        return len(self.names) - 1


def _freeze_field(value: Any) -> Hashable:
    if isinstance(value, dict):
        return ("object",)
    if isinstance(value, list):
        return ("array", len(value))
    return freeze_value(value)
