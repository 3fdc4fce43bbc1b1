"""Serves the fake server on a loopback port, for other processes and for real connection handling."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from reasoning_guard.testing._http import Handler, Request, Response
from reasoning_guard.testing._websocket import Session, WebSocket

OpenSession = Callable[[Request, WebSocket], Session]


@contextmanager
def serve(handle: Handler, open_session: OpenSession) -> Iterator[str]:
    with _Server(handle, open_session) as server:
        thread = Thread(target=server.serve_forever, args=(0.01,), name="fake-server", daemon=True)
        thread.start()
        try:
            yield f"{server.origin}/v1"
        finally:
            server.shutdown()
            thread.join()
            server.close_connections()


class _Server(ThreadingTCPServer):
    request_queue_size = 1024  # the default of 5 stalls a burst of connections for a second

    def __init__(self, handle: Handler, open_session: OpenSession) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.handle, self.open_session = handle, open_session
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self._connections: set[socket.socket] = set()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def close_connections(self) -> None:
        """End keep-alive connections, whose threads would otherwise outlive the server."""
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client may disconnect at any time
            super().handle()

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        if headers.get("upgrade", "").lower() == "websocket" and urlsplit(self.path).path.endswith("/responses"):
            self._upgrade_connection(headers)
            return
        chunked = headers.get("transfer-encoding") == "chunked"  # an upload of unknown length
        content = b"".join(self._read_chunks()) if chunked else self.rfile.read(int(headers.get("content-length", 0)))
        if len(content) < int(headers.get("content-length", 0)):
            raise ConnectionAbortedError  # the client disconnected while sending
        response = self.server.handle(Request(self.command, self.server.origin + self.path, headers, content))
        self._sleep(response.delay)
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        if response.events is None:
            self.end_headers()
            self.wfile.write(response.content)
        else:
            self._write_stream(response)

    do_GET = do_DELETE = do_POST

    def _read_chunks(self) -> Iterator[bytes]:
        while line := self.rfile.readline():
            chunk = self.rfile.read(int(line, 16))
            self.rfile.readline()
            if not chunk:
                return
            yield chunk
        raise ConnectionAbortedError

    def _upgrade_connection(self, headers: dict[str, str]) -> None:
        self.close_connection = True
        # The protocol must parse the handshake itself, and the HTTP server has already consumed it.
        lines = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
        websocket = WebSocket(self.connection, self.rfile)
        request = Request(self.command, self.server.origin.replace("http", "ws") + self.path, headers, b"")
        self.server.open_session(request, websocket).run(websocket.read_messages("\r\n".join(lines).encode("latin-1")))

    def _write_stream(self, response: Response) -> None:
        response.on_open()
        try:
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            for delay, frame in response.encode_events():
                self._sleep(delay)
                self.wfile.write(b"%x\r\n%b\r\n" % (len(frame), frame))
        finally:
            response.on_close()
        self.wfile.write(b"0\r\n\r\n")

    def _sleep(self, seconds: float) -> None:
        """Wait on the socket, so that a disconnect ends the wait."""
        if not seconds:
            return
        self.connection.settimeout(seconds)
        try:
            with suppress(TimeoutError):
                if not self.connection.recv(1, socket.MSG_PEEK):
                    raise ConnectionAbortedError
        finally:
            self.connection.settimeout(None)
