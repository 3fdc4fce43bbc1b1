"""Records a test's exchanges with a real server, and replays them."""

import gzip
import json
from pathlib import Path

import httpx2

RECORDINGS_DIRECTORY = Path(__file__).parent / "recorded"
_KEPT_HEADERS = ("content-type", "server")


class Recorder(httpx2.BaseTransport):
    """Records as much of each response as the client reads, so closing a stream still stops the server."""

    def __init__(self):
        self._server, self._exchanges = httpx2.HTTPTransport(), []

    def handle_request(self, request):
        request.headers["connection"] = "close"  # the server drops a connection whose stream was read to its end
        response = self._server.handle_request(request)
        exchange = {
            "path": request.url.path,
            "request": json.loads(request.content or "{}"),
            "status": response.status_code,
            "headers": {name: response.headers[name] for name in _KEPT_HEADERS if name in response.headers},
            "body": "",
        }
        self._exchanges.append(exchange)
        stream = _RecordedStream(response, exchange)
        return httpx2.Response(exchange["status"], headers=exchange["headers"], stream=stream)

    def save_exchanges(self, path, local_paths):
        text = "".join(json.dumps(exchange) + "\n" for exchange in self._exchanges)
        for local_path in local_paths:
            text = text.replace(str(local_path), "PATH")
        path.write_bytes(gzip.compress(text.encode(), mtime=0))


class _RecordedStream(httpx2.SyncByteStream):
    """Yields lines, as `Player` does, so that a client closes it at the same point in both."""

    def __init__(self, response, exchange):
        self._response, self._exchange = response, exchange

    def __iter__(self):
        for line in self._response.iter_lines():
            self._exchange["body"] += f"{line}\n"
            yield f"{line}\n".encode()

    def close(self):
        self._response.close()


class Player(httpx2.BaseTransport):
    """Answers only the requests that were recorded, each once."""

    def __init__(self, path):
        self._exchanges = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        self._is_first_request = True

    def handle_request(self, request):
        sent = self._build_key(request.url.path, json.loads(request.content or "{}"))
        exchange = next((e for e in self._exchanges if self._build_key(e["path"], e["request"]) == sent), None)
        assert exchange, f"the real server never got this request; record it again: {sent}"
        self._exchanges.remove(exchange)
        self._is_first_request = False
        lines = exchange["body"].encode().splitlines(keepends=True)
        return httpx2.Response(exchange["status"], headers=exchange["headers"], content=iter(lines))

    def _build_key(self, path, body):
        """After the first request only the name of a cap counts, since its value depends on the server's throughput."""
        caps = [] if self._is_first_request else [name for name in body if name.startswith("max_")]
        return path, body | dict.fromkeys(caps)
