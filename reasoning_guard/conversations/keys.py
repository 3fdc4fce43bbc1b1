"""Identifies each output in a request by all that came before it.

A key is a chain of hashes, so two keys are equal only if the whole of both prefixes is. Reasoning that is stored
under a key was therefore derived from nothing but what the request with that key holds itself. Python's own hash is
used because it is keyed for each process, and is cached on the strings that an application sends again and again.
"""

import json
from collections.abc import Callable, Hashable
from contextlib import suppress

from pydantic_core import from_json, to_json

from reasoning_guard.apis.base import Api
from reasoning_guard.apis.state import Description
from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.apis.wire import Json, as_objects

_CONTEXT_FIELDS = ("instructions", "prompt", "previous_response_id", "conversation", "user", "safety_identifier")
_IGNORED_FIELDS = ("cache_control", "prompt_cache_breakpoint")
"""Applications move these from message to message."""
_encode_sorted = json.JSONEncoder(sort_keys=True).encode


def hash_context(request: Json) -> int:
    """Return the hash of what precedes the request's messages, and of the user that it names."""
    return hash(_freeze_value({name: request[name] for name in _CONTEXT_FIELDS if request.get(name)}))


def hash_definitions(api: Api, request: Json) -> frozenset[int]:
    definitions = filter(None, [*as_objects(request.get("tools")), api.get_schema(request)])
    return frozenset(hash(to_json(each, fallback=repr)) for each in definitions)


def describe_input(item: Json, describe_item: Callable[[Json], Description | None]) -> Hashable:
    """Return a value that is equal for equivalent forms of a message, such as a string or a list of one text part."""
    if len(item) == 2 and type(item.get("content")) is str:
        return frozenset(item.items())
    fields = {name: value for name, value in item.items() if name not in _IGNORED_FIELDS}
    if fields.get("type") == "message":
        del fields["type"]
    if len(parts := as_objects(item.get("content"))) == 1 and parts[0].get("type") in ("text", "input_text"):
        fields["content"] = parts[0].get("text")
    return describe_item(fields) or _freeze_value(fields)


def build_canonical_keys(prefix: int, description: Description) -> tuple[int, int]:
    """Return keys that survive a framework's rewriting of an output.

    The second ignores the id of its tool call, for servers that give none and leave it to the application.
    """
    call_id, name, payload = description[:3]
    if not name:
        payload = strip_thinking(str(payload))
    else:
        with suppress(ValueError):
            payload = _encode_sorted(from_json(str(payload) or "{}"))
    return hash((prefix, call_id, name, payload)), hash((prefix, "", name, payload))


def _freeze_value(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _freeze_value(item)) for name, item in value.items() if name not in _IGNORED_FIELDS)
    return tuple(map(_freeze_value, value)) if isinstance(value, list | tuple) else value
