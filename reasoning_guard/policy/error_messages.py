"""Formats a policy's validation errors: the key's path, the problem and the closest valid value."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args
lazy import difflib

from pydantic import BaseModel, ValidationError

_MAX_REPORTED_ERRORS = 10


def format_validation_error(error: ValidationError, root: type[BaseModel]) -> str:
    messages: dict[str, str] = {}
    for detail in error.errors(include_url=False):
        path, keys = _resolve_location(root, detail["loc"])
        value = detail["input"]
        if detail["type"] == "extra_forbidden":
            message = f"unknown key. {_suggest_table(path, value, root) or suggest_choices(path[-1], keys)}"
        elif detail["type"] == "literal_error":
            choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
            message = f"{value!r} is not allowed. {suggest_choices(str(value), choices)}"
        elif detail["type"] in ("model_type", "dict_type"):
            message = f"should be a table, not {value!r}."
        elif detail["type"] == "tuple_type":
            message = f"should be a list, not {value!r}."
        elif detail["type"] in ("missing", "value_error"):
            message = detail["msg"].removeprefix("Value error, ").replace("Field required", "is required") + "."
        else:
            message = f"{detail['msg'].removeprefix('Input ')}, not {value!r}."
        # A union reports each of its members; the first says enough.
        messages.setdefault(".".join(p if re.fullmatch(r"[\w-]+", p) else f'"{p}"' for p in path), message)
    return "\n".join(f"{key}: {message}" for key, message in list(messages.items())[:_MAX_REPORTED_ERRORS])


def suggest_choices(word: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word.strip().lower(), choices, n=1, cutoff=0.5)
    listed = f"Choose from: {', '.join(choices)}." if len(choices) <= 25 else ""
    return f"Did you mean {nearest[0]!r}? {listed}".strip() if nearest else listed


def _suggest_table(path: Sequence[str], value: object, root: type[BaseModel]) -> str | None:
    if len(path) == 1 and not isinstance(value, dict) and path[0] in _resolve_location(root, ("defaults", ""))[1]:
        return "It belongs under [defaults] or a [routes.*] table."
    return None


def _resolve_location(root: type[BaseModel], location: Sequence[str | int]) -> tuple[list[str], list[str]]:
    """Return the key's path as written, and the keys of the table that holds it."""
    table: type[BaseModel] | None = root
    path: list[str] = []
    keys: list[str] = []
    steps = iter(location)
    for step in steps:
        if table is None and isinstance(step, str):
            break  # the rest names a member of a union
        path.append(str(step))
        if table is not None and isinstance(step, str):
            keys = list(table.model_fields)
            annotation = table.model_fields[step].annotation if step in keys else None
            table = next(_find_table_types(annotation), None)
            if getattr(annotation, "__origin__", None) is dict and (name := next(steps, None)) is not None:
                path.append(str(name))
    return path, keys


def _find_table_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_table_types(argument)
