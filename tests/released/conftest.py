import sqlite3
import time
from contextlib import ExitStack, closing

import httpx2
import pytest

from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn, Turn
from tests.released.compatibility import FIXTURES, RECORDING
from tests.servers import extend_store_timeouts


@pytest.fixture
def clock_offset_s(monkeypatch):
    """Set the wall clock to 10 minutes after the fixtures were written. Return the seconds that it was set back by."""
    get_time_ns = time.time_ns
    offset_s = int(time.time()) - RECORDING["written_at"] - 600
    monkeypatch.setattr(time, "time_ns", lambda: get_time_ns() - offset_s * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)
    return offset_s


@pytest.fixture
def restore_sqlite(tmp_path, monkeypatch):
    extend_store_timeouts(monkeypatch)

    def restore(dump_name, relative_path):
        path = tmp_path / relative_path
        path.parent.mkdir(exist_ok=True)
        with closing(sqlite3.connect(path)) as database:
            database.executescript((FIXTURES / dump_name).read_text("utf-8"))
        return path

    return restore


@pytest.fixture
def server():
    return StandIn(Turn(text="after 30000", thinking=30_000, input_tokens=100, visible_tokens=10))


@pytest.fixture
def open_client(server, clock_offset_s):
    """Return a factory of clients. Paths in `server.json` get their recorded response, and others go to `server`."""
    recorded_responses = RECORDING["batches"] | RECORDING["sqlite"] | RECORDING["redis"]

    def handle_request(request):
        if body := recorded_responses.get(request.url.path):
            return httpx2.Response(200, headers={"content-type": "application/json"}, text=body)
        return server.transport().handle_request(request)

    def create_client(store_url, **options):
        options |= server.options() | {"http_client": httpx2.Client(transport=httpx2.MockTransport(handle_request))}
        return stack.enter_context(GuardedClient(policy=FIXTURES / "policy.toml", store=store_url, **options))

    with ExitStack() as stack:
        yield create_client
