"""The fake server's HTTP messages, and the transport that passes them in process."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx2

from reasoning_guard.testing._script import Refusal

Json = dict[str, Any]
Event = tuple[float, Json | str]  # the delay in seconds, and the data

INVALID_JSON = Refusal(message="We could not parse the JSON body of your request.")


@dataclass(frozen=True)
class Request:
    method: str
    url: str
    headers: Mapping[str, str]
    content: bytes

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url).query))


@dataclass
class Response:
    status: int
    headers: dict[str, str]
    content: bytes = b""
    events: Iterable[Event] | None = None
    delay: float = 0.0  # before the headers
    on_open: Callable[[], None] = field(default=lambda: None)
    on_close: Callable[[], None] = field(default=lambda: None)

    def encode_events(self) -> Iterator[tuple[float, bytes]]:
        for delay, data in self.events or ():
            name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
            yield delay, f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


Handler = Callable[[Request], Response]


def build_json_response(body: Json, status: int = 200, delay: float = 0.0) -> Response:
    content = json.dumps(body).encode()
    headers = {**_build_headers("application/json"), "content-length": str(len(content))}
    return Response(status, headers, content, delay=delay)


def build_bytes_response(content: bytes) -> Response:
    return Response(200, {**_build_headers("application/octet-stream"), "content-length": str(len(content))}, content)


def build_page_response(items: list[Json], request: Request, default_limit: int, max_limit: int) -> Response:
    limit, after = request.query.get("limit", str(default_limit)), request.query.get("after")
    if not (limit.isdecimal() and 1 <= int(limit) <= max_limit):
        return build_error_response(
            Refusal(400, f"Invalid 'limit': expected an integer from 1 to {max_limit}.", "limit")
        )
    ids = [None, *(item["id"] for item in items)]
    if after not in ids:
        return build_error_response(Refusal(400, f"Invalid 'after': nothing has the ID '{after}'.", "after"))
    remaining = items[ids.index(after) :]
    data = remaining[: int(limit)]
    bounds = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return build_json_response({"object": "list", "data": data, **bounds, "has_more": len(remaining) > len(data)})


def build_stream_response(events: Iterable[Event]) -> Response:
    return Response(200, _build_headers("text/event-stream; charset=utf-8"), events=events)


def build_error_response(refusal: Refusal) -> Response:
    response = build_json_response(refusal.to_json(), refusal.status)
    if refusal.status in (408, 409, 429) or refusal.status >= 500:
        response.headers["retry-after-ms"] = "1"  # so that a test does not wait for the SDK's backoff
    return response


def _build_headers(content_type: str) -> dict[str, str]:
    return {"content-type": content_type, "x-request-id": f"req_{secrets.token_hex(12)}"}


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, handle: Handler) -> None:
        self._handle = handle

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        response = self._forward_request(request, request.read())
        _sleep(response.delay, request)
        return _convert_response(response, request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = self._forward_request(request, await request.aread())
        await _sleep_async(response.delay, request)
        return _convert_response(response, request)

    def _forward_request(self, request: httpx2.Request, content: bytes) -> Response:
        return self._handle(Request(request.method, str(request.url), dict(request.headers.items()), content))


class _EventStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, response: Response, request: httpx2.Request) -> None:
        self._forward_request, self._request = response, request
        self._is_open = True
        response.on_open()

    def __iter__(self) -> Iterator[bytes]:
        for delay, frame in self._forward_request.encode_events():
            _sleep(delay, self._request)
            if not self._is_open:
                return
            yield frame

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for delay, frame in self._forward_request.encode_events():
            await _sleep_async(delay, self._request)
            if not self._is_open:
                return
            yield frame

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._forward_request.on_close()

    async def aclose(self) -> None:
        self.close()


def _convert_response(response: Response, request: httpx2.Request) -> httpx2.Response:
    # A stream even for JSON: `content=` would mark the body as already read.
    stream = httpx2.ByteStream(response.content) if response.events is None else _EventStream(response, request)
    return httpx2.Response(response.status, headers=response.headers, stream=stream)


def _limit_delay(seconds: float, request: httpx2.Request) -> float:
    """Return `seconds`, or the read timeout of `request` if that is shorter."""
    timeout: float | None = request.extensions.get("timeout", {}).get("read")
    return seconds if timeout is None else min(seconds, timeout)


def _sleep(seconds: float, request: httpx2.Request) -> None:
    if seconds:
        wait_seconds = _limit_delay(seconds, request)
        time.sleep(wait_seconds)
        if wait_seconds < seconds:
            raise httpx2.ReadTimeout("The read operation timed out", request=request)


async def _sleep_async(seconds: float, request: httpx2.Request) -> None:
    wait_seconds = _limit_delay(seconds, request)
    await anyio.sleep(wait_seconds)  # even for 0: a real read lets other tasks run, and can be cancelled
    if wait_seconds < seconds:
        raise httpx2.ReadTimeout("The read operation timed out", request=request)
