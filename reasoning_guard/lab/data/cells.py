"""Converts column names and cell values to text."""

import json
import re
import unicodedata
from datetime import date, time, timedelta
from functools import lru_cache
from typing import Any

type InputRow = dict[str, Any]
"""The keys are results of `normalize_column_name`."""

# As Excel saves them in English, German, French, Spanish, Portuguese, Italian, Dutch, Polish, Swedish and Russian.
_TRUE = "true wahr vrai verdadero verdadeiro vero waar prawda sant истина"
_FALSE = "false falsch faux falso onwaar fałsz falskt ложь"
TRUTH_VALUES = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)


class FormattedNumber(float):
    """A workbook's number, with the text that its number format displays, such as `02134` or `25%`."""

    text: str


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().lower())


def format_cell(value: object) -> str:
    """Return the text of `value`. Dates are in ISO 8601, and other values that are not strings are JSON."""
    match value:
        case None:
            return ""
        case str():
            return replace_surrogates(value.strip())
        case FormattedNumber():
            return value.text
        case time(second=0):
            return value.isoformat("minutes")
        case date() | time() | timedelta():
            return str(value).removesuffix(" 00:00:00")
    return replace_surrogates(json.dumps(value, ensure_ascii=False))


def normalize_cell(value: object) -> str:
    """Like `format_cell`, without the differences that are invisible: no-break spaces and decomposed accents."""
    return unicodedata.normalize("NFC", format_cell(value).replace("\xa0", " ").replace("\u202f", " "))


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which a truncated response can end with and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def format_names(names: list[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:12]) or "no names"
