"""Reads the rows of a workbook, a CSV file or JSON Lines, each with its location."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from reasoning_guard.lab.data.cells import InputRow, format_cell, format_names, normalize_column_name
from reasoning_guard.lab.data.notation import SavedAs
from reasoning_guard.lab.data.workbooks import WORKBOOK_SUFFIXES, apply_number_formats, read_sheets
from reasoning_guard.lab.errors import LabError
from reasoning_guard.text_files import TextFileError, read_text, split_json_records

MAX_FILE_BYTES = 200_000_000
MAX_HEADER_ROW = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_JSON_START = re.compile(r'[\s[]*\{\s*"')
_BLANK_CELL = re.compile(r"|:?-{2,}:?")  # or the rule under a Markdown table's header


@dataclass(frozen=True)
class Table:
    rows: list[tuple[str, InputRow]]
    """Each with its location, such as `questions.csv, line 3`."""
    delimiter: str | None = None
    is_json: bool = False


def read_table(path: Path, columns: Sequence[str], saved_as: SavedAs) -> Table:
    """The header is the row that names most of `columns`. JSON has no header, so its rows may lack them."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LabError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes.")
    required = [normalize_column_name(name) for name in columns]
    if path.suffix.lower() in WORKBOOK_SUFFIXES or (path.is_file() and zipfile.is_zipfile(path)):
        return _read_workbook(path, required, saved_as.sheet)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            text = read_text(file, encoding=saved_as.encoding, max_bytes=MAX_FILE_BYTES)
        if not text.strip():
            raise LabError(f"{path} is empty.")
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _JSON_START.match(text):
            return Table(list(_read_json_rows(path, text, required)), is_json=True)
    except (TextFileError, LookupError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LabError(f"{path}: {error}") from None
    return _read_csv(path, text, required)


def _read_workbook(path: Path, required: list[str], sheet: str | None) -> Table:
    sheets = read_sheets(path, sheet)
    headers = [
        (_score_header(cells, required), name, index)
        for name, grid in sheets.items()
        for index, cells in enumerate(grid[:MAX_HEADER_ROW])
    ]
    if not headers:
        raise LabError(f"{path} is empty.")
    if len(names := list({name: None for (count, _), name, _ in headers if count == len(set(required))})) > 1:
        raise LabError(f"{path}: the sheets {format_names(names)} all have these columns. Choose one with --sheet.")
    _, name, start = max(headers, key=lambda header: header[0])
    apply_number_formats(path, name, sheets[name])
    rows = ((f"{path}, sheet {name!r}, row {number}", cells) for number, cells in enumerate(sheets[name], 1))
    return Table(_build_rows(islice(rows, start, None), required))


def _read_csv(path: Path, text: str, required: list[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # process-wide, so it is only ever raised
    headers = [
        (_score_header(cells, required), index, delimiter if len(cells) > 1 else _NO_DELIMITER)
        for index, line in enumerate(islice(io.StringIO(text), MAX_HEADER_ROW))
        for delimiter in _DELIMITERS
        for cells in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    _, start, delimiter = max(headers, key=lambda header: header[0])

    def iterate_rows() -> Iterator[tuple[str, list[str]]]:
        lines, line_number = islice(io.StringIO(text), start, None), start + 1
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield f"{path}, line {line_number}", cells
                line_number = start + reader.line_num + 1
        except csv.Error as error:
            raise LabError(
                f"{path}, line {line_number}: {error}. Check this row's quotes: inside a cell, a quote is doubled, "
                "not escaped with a backslash."
            ) from None

    return Table(_build_rows(iterate_rows(), required), delimiter)


def _score_header(cells: Sequence[Any], required: list[str]) -> tuple[int, int]:
    """Return how many of `required` are named by `cells`, and then how many cells are filled."""
    names = [normalize_column_name(cell) for cell in cells if isinstance(cell, str) and cell]
    return len(set(required).intersection(names)), len(names)


def _build_rows(lines: Iterator[tuple[str, list[Any]]], required: list[str]) -> list[tuple[str, InputRow]]:
    """The first of `lines` is the header. Empty rows are skipped, as is the header of a concatenated file."""
    location, names = next(lines)
    header = [normalize_column_name(format_cell(name)) for name in names]
    for name in required:
        if name not in header:
            raise LabError(f"{location}: no column {name!r} among {format_names(list(filter(None, header)))}.")
        if header.count(name) > 1:
            raise LabError(f"{location}: two columns are named {name!r}.")
    rows, min_width = [], max(map(header.index, required), default=0) + 1
    for location, raw_cells in lines:
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in raw_cells]
        if all(isinstance(cell, str) and _BLANK_CELL.fullmatch(cell) for cell in cells) or _is_header(cells, header):
            continue
        # If the header ends with a delimiter, an unquoted delimiter in a row shifts only an empty cell past its end.
        if any(cell != "" or not header[-1] for cell in cells[len(header) :]):
            raise LabError(
                f"{location}: {len(cells)} cells under {len(header)} columns. "
                "Name every column, and quote text that holds the delimiter."
            )
        if len(cells) < min_width:
            raise LabError(f"{location}: the row {cells[0]!r:.40} ends before the column {header[min_width - 1]!r}.")
        rows.append((location, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))))
    return rows


def _is_header(cells: Iterable[Any], header: list[str]) -> bool:
    pairs = zip(chain(cells, repeat("")), header, strict=False)
    return all(isinstance(cell, str) and normalize_column_name(cell[:200]) == name for cell, name in pairs)


def _read_json_rows(path: Path, text: str, required: list[str]) -> Iterator[tuple[str, InputRow]]:
    values = [(number, _parse_json(path, record, number)) for number, record in split_json_records(io.StringIO(text))]
    unit = "line" if "\n" in text.strip() else "item"
    if len(values) == 1 and isinstance(document := values[0][1], dict):
        if rows := _find_nested_rows({normalize_column_name(name): cell for name, cell in document.items()}, required):
            values, unit = list(enumerate(rows, 1)), "item"
        else:
            unit = "line"
    for number, value in values:
        if not isinstance(value, dict):
            raise LabError(f"{path}, {unit} {number}: each row must be one JSON object.")
        yield f"{path}, {unit} {number}", {normalize_column_name(name): cell for name, cell in value.items()}


def _find_nested_rows(document: InputRow, required: list[str]) -> list[Any]:
    """Return the rows of an object that holds a whole table, as `{"data": [...]}` and pandas' `to_json` do."""
    members = {
        name: dict(enumerate(value)) if isinstance(value, list) else value
        for name, value in document.items()
        if isinstance(value, list | dict)
    }
    if required and members.keys() >= set(required) and len({frozenset(members[name]) for name in required}) == 1:
        return [{name: column.get(key) for name, column in members.items()} for key in members[required[0]]]
    if isinstance(document.get("columns"), list) and isinstance(data := document.get("data"), list):
        names = [str(name) for name in document["columns"]]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in data]
    tables = [
        rows
        for member in (document, *members.values())
        if (rows := list(member.values()))
        and isinstance(rows[0], dict)
        and set(map(normalize_column_name, rows[0])) >= set(required)
    ]
    return tables[0] if len(tables) == 1 and not document.keys() >= set(required) else []


def _parse_json(path: Path, text: str, line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(
            f"{path}, line {line_number}: not JSON ({getattr(error, 'msg', 'too large or deep')})."
        ) from None
