"""Argument validation. Each error names the argument, and NaN fails each check."""

from collections.abc import Callable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any

MAX_COUNT = 2**53
"""The largest integer that a float holds exactly."""


def check_probability(**values: float) -> None:
    _check_values(values, lambda value: 0 <= value <= 1, "a probability from 0 to 1")


def check_positive(**values: float) -> None:
    _check_values(values, lambda value: 0 < value < inf, "a finite number above 0")


def check_non_negative(**values: float) -> None:
    _check_values(values, lambda value: 0 <= value < inf, "a finite number, 0 or more")


def check_count(maximum: int = MAX_COUNT, /, **values: int) -> None:
    def is_valid(value: float) -> bool:
        return 1 <= value <= maximum and isinstance(value, Integral) and not isinstance(value, bool)

    _check_values(values, is_valid, f"an integer from 1 to {maximum:,}")


def _check_values(values: Mapping[str, Any], is_valid: Callable[[Any], bool], expected: str) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and is_valid(value)):
            raise ValueError(f"{name} must be {expected}, not {value!r}")
