"""Reads JSON that callers and servers may have put anything in."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]


def as_object(value: object) -> Json:
    """Servers and callers put null, and worse, where an object belongs."""
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, (list, tuple)) else []


def as_text(value: object) -> str | None:
    """Text, from text or from an enum."""
    return value if value is None or type(value) is str else str(getattr(value, "value", value))


def as_count(value: object) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and value >= 0 else None


def decode_object(content: bytes) -> Json:
    """The JSON object in `content`, or an empty one."""
    try:
        return as_object(from_json(content))
    except ValueError:
        # The quick decoder refuses half a surrogate pair, which a truncated response can end on.
        with suppress(ValueError):
            return as_object(json.loads(content))
    return {}


def is_incomplete_json(text: str) -> bool:
    """Whether `text` is the start of a JSON object or array, and ends inside it."""
    try:
        from_json(text)
    except ValueError as error:
        return str(error).startswith("EOF") and text.lstrip().startswith(("{", "["))
    return False


def is_json(text: object) -> bool:
    try:
        from_json(str(text))
    except ValueError:
        return False
    return True
