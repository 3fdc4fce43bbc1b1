"""Parses the Batch API's input lines."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, from_json, to_json

from reasoning_guard.apis import CHAT, RESPONSES
from reasoning_guard.apis.base import Api
from reasoning_guard.apis.wire import Json
from reasoning_guard.errors import BatchError
from reasoning_guard.text_files import TextFileError, detect_file_encoding, open_text, split_json_records

BatchLines = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MAX_FILE_BYTES = 200_000_000
_MAX_LINE_BYTES = MAX_FILE_BYTES - 1000
_URL = re.compile(r"\s*(?:(?:\S*/)?(v1)/|(?:https?://[^/]+)?/?)(responses|chat/completions)/?\s*", re.IGNORECASE)
_ENDPOINTS = {"/responses": RESPONSES, "/chat/completions": CHAT}


class Problem(NamedTuple):
    number: int
    """Of the line, from 1."""
    custom_id: str | None
    """`None` for a line that no result could be matched to."""
    code: str
    message: str
    model: str = ""
    api: str = ""

    def __str__(self) -> str:
        suffix = f" ({self.custom_id!r:.80})" if self.custom_id else ""
        return f"line {self.number}{suffix}: {self.message}"


class Line(NamedTuple):
    number: int
    custom_id: str
    url: str
    api: Api
    body: Json


def find_api(url: str) -> Api | None:
    return _ENDPOINTS.get(url.removeprefix("/v1"))


def read_raw_lines(source: BatchLines) -> Iterator[tuple[int, bytes]]:
    """Yield the JSON of each request, with its line number."""
    if isinstance(source, Mapping):
        raise BatchError("A batch takes a file or a list of lines, not one line.")
    if not isinstance(source, str | os.PathLike):
        yield from ((number, _encode_line(line)) for number, line in enumerate(source, 1))
        return
    # With "surrogateescape", an invalid byte reaches `parse_line`, which reports its line number.
    try:
        with open_text(source, errors="surrogateescape", encoding=detect_file_encoding(Path(source))) as file:
            for number, record in split_json_records(file):
                if len(raw := record.encode(errors="surrogateescape")) > _MAX_LINE_BYTES:
                    raise BatchError(f"line {number} is longer than a batch's file may be, {MAX_FILE_BYTES:,} bytes.")
                if number == 1 and b"\0" in raw:
                    raise BatchError(f"{os.fspath(source)} is a binary file. A batch needs JSON Lines.")
                yield number, raw
    except TextFileError as error:
        raise BatchError(f"{os.fspath(source)}: {error}") from None


def parse_line(number: int, raw: bytes) -> Line | Problem:
    try:
        line = from_json(raw)
    except ValueError as error:
        if raw.decode(errors="replace").encode() != raw:
            return Problem(number, None, "invalid_json", "its encoding is not UTF-8")
        return Problem(number, None, "invalid_json", f"it is not JSON ({str(error).replace('line 1 ', '')})")
    if not isinstance(line, dict) or type(line.get("custom_id")) not in (str, int) or line["custom_id"] == "":
        return Problem(number, None, "invalid_line", "it needs a custom_id, which is text or an integer")

    custom_id, url, body = str(line["custom_id"]), str(line.get("url")), line.get("body")
    if match := _URL.fullmatch(url):  # the client's base_url decides the host
        url = "/".join(("", *filter(None, match.groups()))).lower()
    if isinstance(body, dict):
        body |= {
            name: _parse_count(body[name]) for name in (*CHAT.cap_names, *RESPONSES.cap_names, "n") if name in body
        }
    api = find_api(url)
    if api is None:
        message = f"its url is {url!r:.80}, and only /v1/responses and /v1/chat/completions are guarded"
    elif str(line.get("method")).strip().upper() != "POST":
        message = f'its method must be "POST", not {line.get("method")!r:.40}'
    elif (b"NaN" in raw or b"Infinity" in raw) and to_json(body) != to_json(body, inf_nan_mode="null"):
        message = "its body has NaN or Infinity, which JSON does not allow. Write a value or null"
    elif not isinstance(body, dict) or not isinstance(body.get("model"), str) or not body["model"]:
        message = "it needs a body with a model"
    elif body.get("stream") or body.get("background"):
        message = "a line of a batch cannot stream or run in the background"
    elif api is CHAT and not (isinstance(body.get("messages"), list) and body["messages"]):
        message = "a line for Chat Completions needs a list of messages"
    elif api is RESPONSES and "messages" in body:
        message = "it has messages, which belong to /v1/chat/completions"
    elif foreign_name := next(
        (name for name in (*CHAT.cap_names, *RESPONSES.cap_names) if name in body and name not in api.cap_names), None
    ):
        message = f"{url} has no {foreign_name}; its cap is {api.cap_names[0]}"
    elif invalid_name := next((name for name in (*api.cap_names, "n") if not _is_count(body.get(name))), None):
        message = f"its {invalid_name} must be a positive integer, not {body[invalid_name]!r:.80}"
    else:
        return Line(number, custom_id, url, api, body)
    return Problem(number, custom_id, "invalid_line", message)


def _parse_count(value: object) -> object:
    """pandas writes 2000.0 in a column with missing values, and `csv` reads "2000". "2.000" is ambiguous."""
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,18})(?:\.0)?", str(value))) else value


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and value > 0)


def _encode_line(line: object) -> bytes:
    if isinstance(line, bytes):
        return line
    try:
        return line.encode() if isinstance(line, str) else to_json(line)
    except PydanticSerializationError, UnicodeError:
        return b"?"  # `parse_line` reports it as invalid JSON
