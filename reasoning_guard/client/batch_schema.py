"""Checks a batch line's body against the SDK's parameter types. A server reports such errors only after the upload."""

from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import is_typeddict

from reasoning_guard.apis.wire import Json
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.registry.hosts import COMPATIBLE

_PARAMETER_TYPES = {"responses": ResponseCreateParamsStreaming, "chat": CompletionCreateParamsStreaming}
_RENAMED_FIELDS = {
    "responses": {"response_format": "text.format", "reasoning_effort": "reasoning.effort", "functions": "tools"},
    "chat": {"input": "messages", "text": "response_format", "instructions": "a system message"},
}
_GATEWAY_FIELDS = ("reasoning", "include")
"""Fields of Responses that gateways also take on Chat Completions."""
_TAGS = ("type", "role")
"""The keys that select a member of a union. Other enumerations grow too often to be checked."""
_REQUIRED_KEYS = ("function", "json_schema", "name", "role", "schema")
"""The SDK marks more keys as required than the server does, such as a tool's `strict`."""
_KIND_NAMES = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class _Shape(NamedTuple):
    """One member of a union."""

    kind: type
    item_type: Any = None
    fields: Mapping[str, Any] = {}
    required_keys: tuple[str, ...] = ()
    tags: Mapping[str, tuple[object, ...]] = {}


def find_schema_error(context: RouteContext, body: Json) -> str | None:
    """Compatible servers take further fields and coerce values, so only OpenAI's are held to all of the types."""
    api = context.api.name
    if name := next((name for name in _RENAMED_FIELDS[api] if body.get(name) is not None), None):
        return f"{name} belongs to the other endpoint; use {_RENAMED_FIELDS[api][name]}"
    is_openai = context.host.provider in ("openai", "azure")
    if not (is_openai or (context.host.kind == COMPATIBLE and context.model.apis)):
        return None
    fields = _compile_type(_PARAMETER_TYPES[api])[0].fields
    for name, value in body.items():
        if name in fields:
            if error := _find_error(value, fields[name]):
                return f"{name}{error}"
        elif value is not None and (is_openai or _is_misplaced(name)):
            return f"{name!r:.80} is not a parameter of this endpoint in the installed openai package"
    return None


def _is_misplaced(name: str) -> bool:
    return name not in _GATEWAY_FIELDS and any(name in _compile_type(t)[0].fields for t in _PARAMETER_TYPES.values())


def _find_error(value: object, annotation: Any) -> str | None:
    """Return the path below `value`, followed by the error."""
    shapes, kind = _compile_type(annotation), str if isinstance(value, str) else type(value)
    matches = [shape for shape in shapes if shape.kind in (kind, object) or (kind, shape.kind) == (int, float)]
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer() and not matches:
        return _find_error(int(value), annotation)
    if not matches:
        return f" must be {' or '.join(dict.fromkeys(_KIND_NAMES[shape.kind] for shape in shapes))}"
    if isinstance(value, dict):
        for tag in filter(value.get, _TAGS):
            if not (matches := [shape for shape in matches if value[tag] in shape.tags.get(tag, (value[tag],))]):
                return f".{tag} cannot be {value[tag]!r:.80} here"
        # A member that declares none of the object's keys would accept anything.
        if any(shape.tags.keys() & value.keys() for shape in matches):
            matches = [shape for shape in matches if shape.tags.keys() & value.keys()]
    first_error = None
    for shape in matches:
        if (error := next(_list_member_errors(value, shape), None)) is None:
            return None
        first_error = first_error or error
    return first_error


def _list_member_errors(value: object, shape: _Shape) -> Iterator[str]:
    if isinstance(value, list) and shape.item_type:
        yield from (f"[{i}]{error}" for i, item in enumerate(value) if (error := _find_error(item, shape.item_type)))
    elif isinstance(value, dict):
        yield from (f".{key} is required" for key in shape.required_keys if key not in value)
        for key in value:
            if key in shape.fields and (error := _find_error(value[key], shape.fields[key])):
                yield f".{key}{error}"


@cache
def _compile_type(annotation: Any) -> tuple[_Shape, ...]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return tuple(shape for member in arguments if member is not NoneType for shape in _compile_type(member))
    if origin is Literal:
        return tuple(map(_Shape, dict.fromkeys(map(type, arguments))))
    if is_typeddict(annotation):
        fields, declared = get_type_hints(annotation), get_type_hints(annotation, include_extras=True)
        required_keys = tuple(key for key in _REQUIRED_KEYS if key in fields and declared[key] != fields[key])
        tags = {tag: get_args(fields[tag]) for tag in _TAGS if get_origin(fields.get(tag)) is Literal}
        return (_Shape(dict, None, fields, required_keys, tags),)
    if origin is dict:
        return (_Shape(dict),)
    if len(arguments) == 1:  # the SDK has several generic types for a list
        return (_Shape(list, arguments[0]),)
    return (_Shape(annotation if annotation in _KIND_NAMES else object),)
