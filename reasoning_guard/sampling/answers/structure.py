"""Reduces an answer of any type to a hashable value that compares by content."""

import dataclasses
from collections.abc import Hashable, Mapping, Set
from decimal import Decimal
from enum import Enum
from fractions import Fraction

from pydantic import BaseModel

MAX_DEPTH = 100
"""It also ends the walk through a value that contains itself."""


class _Opaque:
    """Any other object, compared by its own `==`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Opaque):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value == self.value)
        except TypeError, ValueError, RecursionError:
            return False

    def __repr__(self) -> str:
        return f"{self.value!r}"


def freeze_value(value: object, depth: int = 0) -> Hashable:
    """Key order is ignored, `True` is not 1, and 1.0 is 1."""
    if value is None or type(value) in (str, int):  # an int equals its Fraction
        return value
    if depth > MAX_DEPTH:
        return _Opaque(value)
    if isinstance(value, Enum):
        return freeze_value(value.value, depth + 1)
    if isinstance(value, bool):
        return ("bool", value)
    if isinstance(value, int | float | Decimal | Fraction):
        return _freeze_number(value)
    if isinstance(value, BaseModel):
        fields = dict(value)
        return freeze_value(fields["root"] if value.__pydantic_root_model__ else fields, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        compared = (field.name for field in dataclasses.fields(value) if field.compare)
        return freeze_value({name: getattr(value, name) for name in compared}, depth + 1)
    if isinstance(value, Mapping):
        # Sorted, since comparing nested frozensets whose hashes collide takes exponential time.
        pairs = [(freeze_value(key, depth + 1), freeze_value(item, depth + 1)) for key, item in value.items()]
        return ("map", *sorted(pairs, key=lambda pair: format_frozen(pair[0])))
    if isinstance(value, Set):
        return ("set", *sorted((freeze_value(item, depth + 1) for item in value), key=format_frozen))
    if isinstance(value, list | tuple):
        return ("list", *(freeze_value(item, depth + 1) for item in value))
    if callable(tolist := getattr(value, "tolist", None)):  # an array's own == is per element
        return freeze_value(tolist(), depth + 1)
    return str(value) if isinstance(value, str) else _Opaque(value)


def _freeze_number(value: int | float | Decimal | Fraction) -> Hashable:
    try:
        # Through its text, so that the float 0.1 is one tenth.
        return Fraction(str(value) if isinstance(value, float) else value)
    except ValueError, OverflowError:
        return ("not finite", str(float(value)))


def format_frozen(frozen: object) -> str:
    """Return a sort key that is the same for equal results of `freeze_value`."""
    if isinstance(frozen, tuple):
        return f"({','.join(map(format_frozen, frozen))})"
    if isinstance(frozen, Fraction) or type(frozen) is int:
        return f"{frozen.numerator:x}/{frozen.denominator:x}"  # Python limits the length of decimal text
    return repr(frozen)
