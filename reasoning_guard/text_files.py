"""The package's one reader of text files. It translates CRLF and CR to LF, and drops a byte order mark."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

lazy import chardet

type TextSource = str | os.PathLike[str] | io.BufferedIOBase | IO[bytes]

MAX_BYTES = 200_000_000
"""Of a file that is read whole, and of one line of a stream."""
_SAMPLE_BYTES = 65_536
_MIN_CONFIDENCE = 0.1
_UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SINGLE_BYTE_ENCODINGS = (*(f"cp{number}" for number in range(1250, 1258)), "cp874")
_ALL_ENCODINGS = (*_UNICODE_ENCODINGS, *_SINGLE_BYTE_ENCODINGS, "cp932", "cp949", "gb18030", "big5", "ascii")
_CODE_FENCE = re.compile(r"\s*```[\w-]* *(\n.*\n|\n)```\s*", re.DOTALL)
_JSON_SEPARATOR = re.compile(r"[\s,]*")


class TextFileError(ValueError):
    """The file is too large or cannot be decoded. The message omits the path, which the caller adds."""


@contextmanager
def open_text(source: TextSource, *, errors: str = "strict", encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Stream a file, a pipe or a binary file object, and close it on exit.

    Only UTF-8 and UTF-16 are detected here: the start of a stream cannot prove that the remainder is not UTF-8.
    `errors` is as for `open`. Under "strict", an invalid byte raises `TextFileError`.
    """
    with io.BufferedReader(_open_binary(source), _SAMPLE_BYTES) as file:  # type: ignore[type-var]
        encoding = encoding or _detect_encoding(file.peek(), _UNICODE_ENCODINGS)[0]
        with _explain_decode_error(encoding), io.TextIOWrapper(file, encoding, errors) as text:
            yield text


def read_text(source: TextSource, *, encoding: str | None = None, max_bytes: int = MAX_BYTES) -> str:
    """Read a whole file in UTF-8, UTF-16 or a Windows code page, without a Markdown code fence around it."""
    with _open_binary(source) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise TextFileError(f"the file is larger than {max_bytes:,} bytes")
    with open_text(io.BytesIO(content), encoding=encoding or _detect_whole_encoding(content, source)) as stream:
        text = stream.read().removeprefix("\ufeff").replace("\n\ufeff", "\n")  # concatenated files have a mark each
    return fenced[1] if (fenced := _CODE_FENCE.fullmatch(text)) else text


def detect_file_encoding(path: Path) -> str | None:
    """Return the `encoding` for `open_text`, or `None` for a pipe or a file too large to be examined whole.

    This is stricter than `read_text`, for prompts that are billed with no preview: a doubtful guess is refused.
    """
    is_whole = path.is_file() and path.stat().st_size <= MAX_BYTES
    return _detect_whole_encoding(path.read_bytes(), path, _MIN_CONFIDENCE) if is_whole else None


def split_json_records(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each record of JSON Lines, a JSON array, or indented JSON objects.

    JSON Lines is streamed and not parsed; its blank lines, comment lines and code fences are skipped. The other forms
    are read whole. Numbers always increase, so the items of an array on one line are numbered as if each had its own.
    """
    is_first = True
    for number, line in enumerate(iter(partial(file.readline, MAX_BYTES + 1), ""), 1):
        if len(line) > MAX_BYTES:
            raise TextFileError(f"line {number} is longer than {MAX_BYTES:,} characters.")
        record = line.removeprefix("\ufeff").strip(" \t\n\xa0")  # U+FEFF remains where files were concatenated
        if not record or record.startswith(("#", "//", "```")):
            continue
        if is_first and record[0] in "[{" and (record[0] == "[" or record[-1] in "[{,"):
            yield from _split_json_document("\n" * (number - 1) + record + "\n" + file.read(MAX_BYTES + 1))
            return
        is_first = False
        yield number, record


def _split_json_document(text: str) -> Iterator[tuple[int, str]]:
    if len(text) > MAX_BYTES:
        raise TextFileError(
            f"a file of more than {MAX_BYTES:,} characters must be JSON Lines, one object on each line."
        )
    text, decoder = text.rstrip().removesuffix("```").rstrip(), json.JSONDecoder()
    start, end, line_number, number, is_in_array = 0, 0, 1, 0, False
    while (index := _JSON_SEPARATOR.match(text, end).end()) < len(text) or is_in_array:  # type: ignore[union-attr]
        if text.startswith("]" if is_in_array else "[", index):
            end, is_in_array = index + 1, not is_in_array
            continue
        line_number, start = line_number + text.count("\n", start, index), index
        try:
            _, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = "the array has no closing ]" if start == len(text) else getattr(error, "msg", "too large or deep")
            raise TextFileError(f"line {getattr(error, 'lineno', line_number)}: not JSON ({cause}).") from None
        number = max(line_number, number + 1)
        yield number, text[start:end]


def _open_binary(source: TextSource) -> io.BufferedIOBase | IO[bytes]:
    return open(source, "rb") if isinstance(source, str | os.PathLike) else source


def _detect_whole_encoding(content: bytes, source: TextSource, min_confidence: float = 0) -> str:
    """A code page is a statistical guess, so it is logged with some of the characters that it gives.

    `min_confidence` does not apply to cp1252, whose text is mostly ASCII and so scores below 0.1 even when correct.
    """
    encoding, confidence = _detect_encoding(content, _ALL_ENCODINGS)
    if encoding.startswith(("utf", "ascii")):
        return encoding
    lines = {number: line for number, line in enumerate(content.splitlines(), 1) if not line.isascii()}
    invalid_numbers = [number for number, line in lines.items() if line.decode(errors="replace").encode() != line]
    if encoding in _SINGLE_BYTE_ENCODINGS and 0 < len(invalid_numbers) < len(lines):  # it would garble the UTF-8 lines
        raise TextFileError(
            f"the file mixes encodings: line {min(lines.keys() - invalid_numbers)} is UTF-8, and line "
            f"{invalid_numbers[0]} is not. Save all of it as UTF-8."
        )
    non_ascii_content = b"\n".join(lines.values())
    sample = non_ascii_content[:_SAMPLE_BYTES].decode(encoding, "ignore")
    if confidence < min_confidence and len({non_ascii_content.decode(e, "replace") for e in (encoding, "cp1252")}) > 1:
        raise TextFileError(f"the file is not UTF-8, and could be {encoding} or cp1252. Save it as UTF-8.")
    logging.getLogger("reasoning_guard").warning(
        "%s is not UTF-8, and was read as %s, with characters such as %r. If those are wrong, save it as UTF-8.",
        source if isinstance(source, str | os.PathLike) else getattr(source, "name", "The input"),
        encoding,
        "".join(sorted({character for character in sample if not character.isascii()})[-10:]),
    )
    return encoding


def _detect_encoding(content: bytes, candidates: tuple[str, ...]) -> tuple[str, float]:
    result = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=candidates, no_match_encoding=None, compat_names=False
    )
    return result["encoding"] or "utf-8", result["confidence"]


@contextmanager
def _explain_decode_error(encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise TextFileError(
            f"the file's encoding is not {encoding} (byte {error.object[error.start]:#04x}: {error.reason}). "
            "Save it as UTF-8 text, not in a compressed or binary format."
        ) from None
