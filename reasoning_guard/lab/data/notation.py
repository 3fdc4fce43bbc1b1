"""Infers how a column writes numbers and dates, and rewrites them as `1190.5` and `2024-03-05`.

Text is rewritten only if its type is certain. `1,2` may be a list and `1/2/10` a ratio, so such a cell is rewritten
only if its whole column has that type. `12.11.10` and `2024.1.2` may be versions even then, and need `SavedAs.dates`.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

lazy from dateutil import parser

from reasoning_guard.lab.data.cells import format_cell, normalize_cell
from reasoning_guard.lab.data.questions import MAX_QUESTIONS
from reasoning_guard.lab.errors import LabError

_CURRENCY = r"(?:[A-Z]{0,2}[$£¥\u20a0-\u20c0]|CHF|[DNS][EKO]K|zł|kr\.?|Kč|Ft|lei)"
_PRICE = re.compile(rf"{_CURRENCY} ?(-?[\d.]+)|(-?[\d.]+) ?{_CURRENCY}")
_AMOUNT = re.compile(
    rf"([-+\N{{MINUS SIGN}}]?(?:{_CURRENCY}|[A-Z]{{3}} )? ?-?)(\d(?:[\d., '\u2019\uff0c\uff0e]{{0,30}}\d)?)"
    rf"([eE][-+]?\d+| ?%| ?{_CURRENCY}| [^\W\d]{{1,4}})?"
)
_ACCOUNTING_NEGATIVE = re.compile(r"\(([$€£]?\d+(?:,\d{3})*\.\d+)\)|(\d[\d.,]*[.,]\d+)-")
_DIGITS_BY_DECIMAL_MARK = {
    "point": re.compile(r"(?:\d+|[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*)(?:\.\d+)?"),
    "comma": re.compile(r"(?:\d+|[1-9]\d{0,2}([. '])\d{3}(?:\1\d{3})*)(?:,\d+)?"),
}
_LIST_OR_NUMBER = re.compile(r"-?\d+(?:(?:,\d+)+|(?: \d+)+|(?:\.\d+){2,})")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"[0-3]?\d(?:st|nd|rd|th)?"
# dateutil finds a date in almost any digits, so it gets only the complete dates that match this.
_DATE = re.compile(
    r"(?:(?P<first>\d\d?)(?:\. ?\d\d?\. ?\d{4}|([-/])\d\d?\2\d{4}|/\d\d?/\d\d|(?<=\d\d)\.\d\d\.\d\d)"
    rf"|\d{{4}}[-/.年](?:0?[1-9]|1[0-2])[-/.月]\d\d?日?"
    rf"|{_DAY}\.?[ -]{_MONTH}[.,]?[ -]\d\d(?:\d\d)?|{_MONTH}\.? {_DAY},? \d{{4}})"
    r"(?:(?:T|,? )\d\d?:\d\d(?::\d\d)? ?(?:[AP]M)?)?",
    re.IGNORECASE,
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_RATIO_OR_DATE = re.compile(r"\d\d?/\d\d?/\d\d")
_VERSION_OR_DATE = re.compile(r"\d+\.\d+\.\d\d?")


@dataclass(frozen=True, kw_only=True)
class SavedAs:
    """How a file was saved. Each field is needed only where the file is ambiguous."""

    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["dmy", "mdy"] | None = None
    as_written: bool = False
    """Keep every known answer as text, for codes that look like numbers, dates or spreadsheet errors."""


@dataclass(frozen=True, kw_only=True)
class Notation:
    decimal: str | None = None
    """`point` or `comma`, or `None` if it is unknown."""
    date_order: str | None = None
    """`dmy` or `mdy`, or `None` if it is unknown."""
    is_number_column: bool = False
    is_date_column: bool = False
    has_dotted_dates: bool = False
    as_written: bool = False

    def normalize_value(self, cell: Any) -> str:
        """Raise `LabError` for a number or a date that has two possible values."""
        text = normalize_cell(cell)
        if self.as_written or not isinstance(cell, str):
            return text
        if dates := parse_dates(text):
            if (_VERSION_OR_DATE.fullmatch(text) and not self.has_dotted_dates) or (
                _RATIO_OR_DATE.fullmatch(text) and not self.is_date_column
            ):
                return text
            return _select_value(
                text, {key: format_cell(date) for key, date in dates.items()}, self.date_order, "dates"
            )
        if _LIST_OR_NUMBER.fullmatch(text):
            numbers = parse_numbers(text)
            # If kept, `1,190` is scored as 1190, which is wrong where the decimal mark may be the comma.
            is_ambiguous = len(set(numbers.values())) > 1 and self.decimal != "point"
            if not is_ambiguous and not (self.is_number_column and self.decimal in numbers):
                return text
        return self.normalize_number(text)

    def normalize_number(self, text: str) -> str:
        return _select_value(text, numbers, self.decimal, "decimal") if (numbers := parse_numbers(text)) else text


def infer_notation(
    cells: Iterable[Any],
    saved_as: SavedAs,
    delimiter: str | None,
    *,
    amounts: Iterable[Any] = (),
    counts: Iterable[Any] = (),
) -> Notation:
    """A cell with one possible value decides for the others. `amounts` are known to be numbers, `counts` integers."""
    texts, amount_texts, count_texts = (
        {text for cell in group if isinstance(cell, str) and (text := normalize_cell(cell))}
        for group in (cells, amounts, counts)
    )
    numbers, dates = {text: parse_numbers(text) for text in texts}, [parse_dates(text) for text in texts]
    # With decimal commas, a spreadsheet delimits with semicolons or tabs. Elsewhere, `1,2` only removes the default.
    evidence = [
        values
        for text, values in numbers.items()
        if not _LIST_OR_NUMBER.fullmatch(text) or (delimiter in (";", "\t") and text.count(",") == 1)
    ]
    evidence += map(parse_numbers, amount_texts)
    for text in count_texts:
        evidence.append({mark: n for mark, n in parse_numbers(text).items() if re.fullmatch(r"\d+(\.0+)?", n)})
    may_use_commas = (
        delimiter == ";"
        or any("." in text for text in count_texts)
        or (all(numbers.values()) and any("," in text and "point" not in numbers[text] for text in texts))
    )
    decimal = saved_as.decimal or _find_only_key(evidence) or (None if may_use_commas else "point")
    return Notation(
        decimal=decimal,
        date_order=saved_as.dates or _find_only_key(dates),
        is_number_column=bool(saved_as.decimal) or all(decimal in values for values in numbers.values()),
        is_date_column=bool(saved_as.dates) or all(dates),
        has_dotted_dates=bool(saved_as.dates),
        as_written=saved_as.as_written,
    )


def parse_numbers(text: str) -> dict[str, str]:
    """Return the value of `text` under each decimal mark that it fits, with any currency or unit."""
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not (amount := _AMOUNT.fullmatch(text)):
        return {}
    prefix, digits, suffix = amount.groups("")
    prefix, digits = prefix.replace("\N{MINUS SIGN}", "-"), unicodedata.normalize("NFKC", digits.replace("\u2019", "'"))
    return {
        mark: prefix + digits.replace(match[1] or "_", "").replace(",", ".") + suffix
        for mark, pattern in _DIGITS_BY_DECIMAL_MARK.items()
        if (match := pattern.fullmatch(digits))
    }


def parse_dates(text: str) -> dict[str, datetime]:
    """Return the value of `text` under each order of day and month that it fits. Dots never put the month first."""
    if not (match := _DATE.fullmatch(text)):
        return {}
    dates, first, text = {}, match["first"], re.sub("[年月]", "-", text).replace("日", "")
    for order in ("dmy",) if first and "." in text else ("dmy", "mdy"):
        with suppress(ValueError):
            date = _parse_date(text, dayfirst=bool(first) and order == "dmy")
            if not first or int(first) == (date.day if order == "dmy" else date.month):  # else dateutil swapped them
                dates[order] = date
    return dates


@lru_cache(maxsize=2 * MAX_QUESTIONS)  # a column is parsed twice, so a smaller cache would have no hits
def _parse_date(text: str, *, dayfirst: bool) -> datetime:
    return datetime.fromisoformat(text) if _ISO_DATE.fullmatch(text) else parser.parse(text, dayfirst=dayfirst)


def parse_unambiguous_date(text: str) -> datetime | None:
    dates = set(parse_dates(text).values())
    return dates.pop() if len(dates) == 1 else None


def remove_currency(text: str) -> str:
    return (price[1] or price[2]) if (price := _PRICE.fullmatch(text)) else text


def _find_only_key(candidates: Iterable[Mapping[str, object]]) -> str | None:
    keys = {key for values in candidates if len(values) == 1 for key in values}
    return keys.pop() if len(keys) == 1 else None


def _select_value(text: str, values: dict[str, str], key: str | None, option: str) -> str:
    if key in values or len(set(values.values())) == 1:
        return values.get(key or "") or next(iter(values.values()))
    meanings = " or ".join(f"{value} (--{option} {name})" for name, value in values.items())
    raise LabError(f"{text!r} can mean {meanings}. Pass the option that fits.")
