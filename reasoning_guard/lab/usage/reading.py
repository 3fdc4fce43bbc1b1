"""Streams the rows of usage logs and batch files. A torn line is skipped and counted; any other bad line raises."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

import msgspec
from pydantic_core import from_json, to_json

from reasoning_guard.apis.wire import as_object, decode_object
from reasoning_guard.lab.usage.schema import CallRow
from reasoning_guard.telemetry.usage_log import FORMAT_VERSION
from reasoning_guard.text_files import TextFileError, open_text
lazy from reasoning_guard.batches.outcomes import OutputReader

MAX_LINE_LENGTH = 2**20
"""In characters, with the line ending. A call takes about 1,000."""

_MAX_LISTED_LINES = 20
_EXPECTED_OBJECT = "expected one JSON object per line, in UTF-8 or UTF-16"
_NUL_RUN = re.compile("\0+")
_RECORD_START = re.compile('\ufeff|(?=\\{"v": ?\\d)')
_BATCH_LINE = re.compile(r'\s*\{\s*(?="(?!v"))(.*,\s*)?"custom_id"\s*:')
_decode_row = msgspec.json.Decoder(CallRow).decode


class UsageLogError(ValueError):
    """A file is not a usage log that this release can read."""


@dataclass(slots=True)
class TornLines:
    count: int = 0
    lines: list[str] = field(default_factory=list)
    """The first `_MAX_LISTED_LINES`, as `file:line`."""


def read_calls(paths: Iterable[Path], torn: TornLines) -> Iterator[CallRow]:
    first_rows: list[tuple[CallRow, Path]] = []
    for path in paths:
        rows = _read_file(path, torn)
        if first_row := next(rows, None):
            # A glob can match a log and its compressed copy, which would double the spend.
            if duplicate := next((other for row, other in first_rows if row == first_row), None):
                raise UsageLogError(f"{path} starts with the same call as {duplicate}. Pass only one of them.")
            first_rows.append((first_row, path))
            yield first_row
            yield from rows


def _read_file(path: Path, torn: TornLines) -> Iterator[CallRow]:
    try:
        # A torn line can end inside a character, so an invalid byte is judged with its line.
        with open_text(gzip.open(path) if path.suffix == ".gz" else path, errors="surrogateescape") as file:
            first_number = 1
            while (line := file.readline(MAX_LINE_LENGTH + 1)).isspace():
                first_number += 1
            if _BATCH_LINE.match(line) and "v" not in decode_object(_encode_line(line)):  # not a tag named custom_id
                first_line = line if line.endswith("\n") else line + file.readline()
                yield from _parse_batch_lines(path, enumerate(chain([first_line], file), first_number))
                return
            for line_number in count(first_number):
                if len(line) > MAX_LINE_LENGTH:
                    line = _read_long_line(line, file, f"{path}:{line_number}")
                    if line_number == 1 and line == "\0":
                        raise UsageLogError(f"{path} holds nothing but zero bytes")
                try:
                    yield _decode_row(line)
                except ValueError, RecursionError:
                    yield from _recover_rows(line, f"{path}:{line_number}", torn)
                if not (line := file.readline(MAX_LINE_LENGTH + 1)):
                    return
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageLogError(f"{path} is not a whole gzip file: {error}") from None
    except TextFileError as error:
        raise UsageLogError(f"{path}: {error}") from None


def _parse_batch_lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[CallRow]:
    """Convert each line of a batch's output, error or results file to the row that a usage log would have."""
    reader, modified_at = OutputReader(), path.stat().st_mtime
    for line_number, text in lines:
        if not (text := text.removeprefix("\ufeff").strip()):
            continue
        try:
            line = decode_object(_encode_line(text))
            if "body" in line:
                raise ValueError("this is a batch's input. Pass its output file, or use `reasoning-guard batch check`.")
            if "custom_id" not in line or not (line.get("response") or line.get("error")):
                raise ValueError("expected a whole line of a batch's output, with custom_id and response or error")
            report = as_object(line.get("report")) or reader.build_report(line, undated_at=modified_at)
            yield _convert_row({"v": FORMAT_VERSION} | from_json(to_json(report)))
        except ValueError as error:
            raise UsageLogError(f"{path}:{line_number}: {error}") from None


def _read_long_line(chunk: str, file: TextIO, location: str) -> str:
    """Finish a line, with each run of NULs as one NUL. A crash or `copytruncate` can leave gigabytes of them."""
    line, nul_chunk = "", "\0" * len(chunk)
    while chunk:
        line = _NUL_RUN.sub("\0", line + ("\0" if chunk == nul_chunk else chunk))
        if len(line) > MAX_LINE_LENGTH:
            raise UsageLogError(f"{location}: the line has over {MAX_LINE_LENGTH:,} characters. Is this a usage log?")
        chunk = "" if chunk.endswith("\n") else file.readline(MAX_LINE_LENGTH + 1)
    return line


def _recover_rows(line: str, location: str, torn: TornLines) -> Iterator[CallRow]:
    """A line holds several records after a torn write, or where files were concatenated."""
    for record in _RECORD_START.split(line):
        if not record.strip():
            continue
        try:
            # A power failure can leave NULs for the remainder.
            yield _convert_row(from_json(_encode_line(record.rstrip("\0\n"))))
        except UsageLogError as error:
            raise UsageLogError(f"{location}: {error}") from None
        except ValueError as error:
            if not str(error).startswith("EOF"):
                reason = str(error).replace("line 1 ", "")
                raise UsageLogError(f"{location}: {_EXPECTED_OBJECT} (Invalid JSON: {reason})") from None
            torn.count += 1
            if len(torn.lines) < _MAX_LISTED_LINES:
                torn.lines.append(location)


def _encode_line(line: str) -> bytes:
    return line.encode(errors="surrogateescape")


def _convert_row(value: Any) -> CallRow:
    try:
        return msgspec.convert(value, CallRow, strict=False)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
    keys = re.findall(r"\w+", path)
    if reason.startswith("Object missing"):
        raise UsageLogError(f"the field {'.'.join([*keys, reason.split('`')[1]])!r} is missing")
    if not keys:
        raise UsageLogError(f"{_EXPECTED_OBJECT} ({reason})")
    for key in keys:
        value = value[int(key) if key.isdigit() else key]
    if keys == ["v"] and isinstance(value, int) and value > FORMAT_VERSION:
        raise UsageLogError(
            f"the log is in format {value}, and this release reads format {FORMAT_VERSION}. Upgrade reasoning-guard."
        )
    raise UsageLogError(f"the field {'.'.join(keys)!r} is {value!r:.60}. {reason:.100}.")
