"""Carries requests to the simulated server inside the process, for sync and async clients."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator

import httpx2

from benchmarks.arena.server import Part, Server


class Connection(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, server: Server, request: httpx2.Request) -> None:
        self._server, self._request = server, request
        self._exchange = server.receive_request(json.loads(request.content), request.extensions["timeout"]["read"])
        self.response = self._exchange.response

    def get_seconds_until(self, part: Part) -> float:
        return max(0, self._exchange.sent_at + part.due - time.monotonic())

    def read_part(self, part: Part) -> bytes:
        if isinstance(part.content, bytes):
            return part.content
        self.close()
        error = httpx2.ReadTimeout if part.content == "timeout" else httpx2.RemoteProtocolError
        raise error(part.content, request=self._request)

    def build_response(self) -> httpx2.Response:
        self.read_part(self.response.parts[0])  # The connection may break before any header.
        return httpx2.Response(self.response.status, headers=self.response.headers, stream=self)

    def __iter__(self) -> Iterator[bytes]:
        for part in self.response.parts:
            time.sleep(self.get_seconds_until(part))
            yield self.read_part(part)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self.response.parts:
            await asyncio.sleep(self.get_seconds_until(part))
            yield self.read_part(part)

    def close(self) -> None:
        self._server.close_exchange(self._exchange)

    async def aclose(self) -> None:
        self.close()


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, server: Server) -> None:
        self._server = server

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        connection = Connection(self._server, request)
        time.sleep(connection.get_seconds_until(connection.response.parts[0]))
        return connection.build_response()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        connection = Connection(self._server, request)
        try:
            await asyncio.sleep(connection.get_seconds_until(connection.response.parts[0]))
        except asyncio.CancelledError:
            connection.close()
            raise
        return connection.build_response()
