"""Grouped spend as CSV that is safe to open in a spreadsheet."""

import csv
import re
from pathlib import Path

from reasoning_guard.lab.usage.groups import FIGURE_NAMES, TAG_PREFIX, TIME_FORMATS, Group, Grouping

_SIGNS = "-=+@\uff0d\uff1d\uff0b\uff20"  # the full-width forms start a formula in East Asian locales
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_UNSAFE_START = re.compile(rf"""[{_SIGNS}\s'"#(]|\Z""")
_VALUE = re.compile(rf"(?:true|false)\s*|(?=\D*\d)(?:[\d\s.,:/%$€£¥+-]|(?<=\d)[etz]|(?<=[\d ])[ap]m|{_MONTH})++", re.I)
# Where the list separator is not a comma, a spreadsheet starts a new cell in the middle of ours.
_INNER_FORMULA = re.compile(rf'([;\t\r\n])(?=[ "]*+[{_SIGNS}])')


def write_csv(grouping: Grouping, path: Path) -> None:
    """There is no row of totals, so that a column sums to the total."""
    by = grouping.by
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to read UTF-8
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(
            [*(escape_text(TAG_PREFIX + name if name in FIGURE_NAMES else name) for name in by), *FIGURE_NAMES]
        )
        for group in grouping.rows:
            named = zip(by, group.key or (), strict=True)
            names = [value if value is None or name in TIME_FORMATS else escape_text(value) for name, value in named]
            writer.writerow([*names, *_round_figures(group)])


def escape_text(text: str) -> str:
    """Prefix an apostrophe to what a spreadsheet would run as a formula, or convert to a number or a date.

    A formula sign after a `;`, tab or line break gets one too, and other control characters are replaced.
    """
    text = _INNER_FORMULA.sub(r"\1'", _CONTROL.sub("\ufffd", text))
    return "'" + text if _UNSAFE_START.match(text) or _VALUE.fullmatch(text) else text


def _round_figures(group: Group) -> list[float | None]:
    return [None if (value := getattr(group, name)) is None else round(value, 12) for name in FIGURE_NAMES]
