"""Numbers, money and tables as text, for every report."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, isfinite, log10
from typing import Literal

UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class WithInterval:
    """A value and its interval. A line of text shows them side by side, and a page one above the other."""

    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"


Cell = str | WithInterval | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportTable:
    """`templates/table.html` draws it on a page, and `cli.output.print_report_table` in the terminal."""

    title: str
    note: str | None = None
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int = 1
    """How many columns, from the left, hold names and not numbers."""


def format_significant(value: float) -> str:
    """Use at least three significant digits, with no exponent."""
    if not isfinite(value):
        return "∞"
    decimals = max(0, 2 - floor(log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def format_integer(value: int | None, *, at_least: bool = False) -> str:
    """`at_least` appends a `+`, which marks a lower bound."""
    if value is None:
        return UNKNOWN
    return f"{value:,}+" if at_least else f"{value:,}"


def format_usd(
    value: float | None, *, rounding: Literal["cents", "significant"] = "cents", at_least: bool = False
) -> str:
    """Cents suit a bill. Significant digits suit the cost of one question, which can be far below a cent."""
    if value is None:
        return UNKNOWN
    if rounding == "significant":
        digits = format_significant(value)
    elif 0 < value < 0.1:
        digits = f"{value:.4f}"
    else:
        digits = f"{value:,.2f}"
    return f"${digits}+" if at_least else f"${digits}"


def format_fraction(part: int, total: int) -> str:
    """Return a percentage that never rounds a nonzero `part` to zero."""
    if not total:
        return UNKNOWN
    return "<0.1%" if 0 < part < total / 1000 else f"{part / total:.1%}"


def format_count(number: int, noun: str) -> str:
    """Return text such as `1 call` or `2,000 calls`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
