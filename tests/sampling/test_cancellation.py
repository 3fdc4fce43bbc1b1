"""Spare samples are closed on a server that then stops generating, and left to finish on any other."""

import asyncio
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from reasoning_guard import AsyncGuardedClient, GuardedClient
from reasoning_guard.client import executors
from reasoning_guard.testing import StandIn, Turn
from tests.sampling.helpers import create_rig, sync_and_async
from tests.servers import wait_until

REQUEST = {"model": "local", "messages": [{"role": "user", "content": "How many?"}], "rule": 3, "spare": 2}


@contextmanager
def serve_slow_samples(server_header):
    """Once five requests have arrived, three are answered. The others wait for a disconnect, or for `release`."""
    indexes, barrier, release, outcomes = itertools.count(), threading.Barrier(5, timeout=20), threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            index = next(indexes)
            barrier.wait()
            self.connection.settimeout(0.01)
            while index >= 3 and not release.is_set():
                try:
                    if not self.connection.recv(1):
                        return outcomes.append("disconnected")
                except TimeoutError:
                    pass
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "42"}}
            body = json.dumps({"id": f"c{index}", "model": "local", "choices": [choice]}).encode()
            self.send_response_only(200)
            for name, value in {"server": server_header, "content-type": "application/json"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            return outcomes.append("answered")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", release, outcomes
        finally:
            release.set()
            server.shutdown()


@sync_and_async
@pytest.mark.parametrize(
    ("server_header", "expected", "expected_outcome"),
    [("llama.cpp", "disconnected", "abandoned"), ("gateway", "answered", "completed")],
)
def test_spare_samples_are_closed_only_where_that_stops_the_bill(is_async, server_header, expected, expected_outcome):
    reports = []
    with serve_slow_samples(server_header) as (base_url, release, outcomes):
        options = {"base_url": base_url, "api_key": "none", "store": "memory://", "on_call": reports.append}

        def finish_vote(selection):
            assert (selection.answer, selection.stragglers) == ("42", 2)
            if expected == "answered":
                release.set()

        async def vote_async():
            async with AsyncGuardedClient(**options) as client:
                finish_vote(await client.vote(**REQUEST))

        if is_async:
            asyncio.run(vote_async())
        else:
            with GuardedClient(**options) as client:
                finish_vote(client.vote(**REQUEST))
        wait_until(lambda: len(outcomes) == len(reports) == 5)
    assert sorted(outcomes) == ["answered"] * 3 + [expected] * 2
    assert [(report.outcome, len(report.attempts)) for report in reports[3:]] == [(expected_outcome, 1)] * 2


def test_each_sample_passes_the_applications_hooks_and_headers():
    numbers, model = itertools.count(), StandIn(Turn(thinking=9))

    class Client(GuardedClient):
        @property
        def default_headers(self):
            return {**super().default_headers, "x-trace": str(next(numbers))}

    def add_header(request):
        request.headers["x-hook"] = request.headers.get("x-hook", "") + "1"

    http_client = openai.DefaultHttpxClient(transport=model.transport(), event_hooks={"request": [add_header]})
    for cls in (GuardedClient, Client):
        cls(**model.options() | {"http_client": http_client}).vote(model="gpt-6.2-sol", input="How many?")
    assert [request.headers["x-hook"] for request in model.requests] == ["1"] * 6
    assert len({request.headers["x-trace"] for request in model.requests[3:]}) == 3


def test_a_spare_sample_that_starts_after_the_vote_is_decided_is_not_sent(monkeypatch):
    submitted = []

    def run_first_three(work):
        submitted.append(work)
        if len(submitted) <= 3:
            work()

    monkeypatch.setattr(executors._thread_pool, "submit_task", run_first_three)
    rig = create_rig("42")
    selection = rig.client.vote(model="r-old", input="How many?", rule=3, spare=2)
    for work in submitted[3:]:
        work()
    assert (len(submitted) > 3, selection.stragglers, len(rig.model.requests)) == (True, 0, 3)
