"""Reads a stream beneath the SDK's retry loop, so that the SDK sees a response that was never streamed.

Its retries, its errors and its parsing therefore apply unchanged.
"""

import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

import anyio
import httpx2

from reasoning_guard.transports.collector import StreamCollector


def read_stream(client: Any, collector: StreamCollector, request: httpx2.Request, **options: Any) -> Any:
    """Replaces the sync client's `_send_request`."""
    deadline = time.monotonic() + _get_timeout_s(request)
    response = client.__class__._send_request(client, request, **{**options, "stream": True})
    with closing(response), _limit_reads(response, deadline), _keep_complete_response(collector):
        if not _start_response(collector, response):
            response.read()
            return response
        for chunk in response.iter_bytes():
            if collector.feed_chunk(chunk):
                break
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("The response was not complete within the timeout.", request=request)
    return _replace_body(collector, response)


async def read_stream_async(client: Any, collector: StreamCollector, request: httpx2.Request, **options: Any) -> Any:
    """Replaces the async client's `_send_request`."""
    deadline = anyio.current_time() + _get_timeout_s(request)
    response = await client.__class__._send_request(client, request, **{**options, "stream": True})
    async with aclosing(response):
        with anyio.CancelScope(deadline=deadline) as scope, _keep_complete_response(collector):
            if not _start_response(collector, response):
                await response.aread()
                return response
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    if collector.feed_chunk(chunk):
                        break
    if scope.cancelled_caught and not collector.is_complete:
        raise httpx2.ReadTimeout("The response was not complete within the timeout.", request=request)
    return _replace_body(collector, response)


def _get_timeout_s(request: httpx2.Request) -> float:
    """An unstreamed response arrives in one read, so the read timeout is a limit on all of it."""
    return request.extensions.get("timeout", {}).get("read") or math.inf


def _start_response(collector: StreamCollector, response: httpx2.Response) -> bool:
    is_stream = response.is_success and "text/event-stream" in response.headers.get("content-type", "")
    collector.start_response(is_stream=is_stream)
    return is_stream


def _replace_body(collector: StreamCollector, response: httpx2.Response) -> httpx2.Response:
    if (result := collector.build_response()) is None:
        raise httpx2.RemoteProtocolError("The server closed the response before its end.", request=response.request)
    response.status_code, response._content = result[0], json.dumps(result[1]).encode()
    response.headers.update({"content-type": "application/json", "content-length": str(len(response.content))})
    for name in ("content-encoding", "transfer-encoding"):
        response.headers.pop(name, None)
    return response


@contextmanager
def _keep_complete_response(collector: StreamCollector) -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError:
        if not collector.is_complete:
            raise


@contextmanager
def _limit_reads(response: httpx2.Response, deadline: float) -> Iterator[None]:
    """HTTP/1 fixes its read timeout for the whole body, so each read of the socket is given the time that is left."""
    stream, thread_id = response.extensions.get("network_stream"), threading.get_ident()
    if not hasattr(stream, "__dict__") or deadline == math.inf or response.http_version == "HTTP/2":
        yield
        return

    def read_before_deadline(max_bytes: int, timeout: float | None = None) -> Any:
        if threading.get_ident() == thread_id:  # after the last byte, the pool may give the connection to another
            timeout = max(deadline - time.monotonic(), 0.001)
        return stream.__class__.read(stream, max_bytes, timeout)  # type: ignore[union-attr]

    vars(stream)["read"] = read_before_deadline
    try:
        yield
    finally:
        if vars(stream).get("read") is read_before_deadline:
            vars(stream).pop("read", None)
