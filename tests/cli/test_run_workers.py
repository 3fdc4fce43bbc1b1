"""Under `run`, with no set-up, a scrape of several workers agrees with the fake server's bill."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from reasoning_guard.testing import StandIn

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses fork")

RUN = [sys.executable, "-m", "reasoning_guard.cli", "run", "--", sys.executable]
# It imports the SDK on the first call, so a scrape can reach a process that has not imported it.
APP = """
import multiprocessing, sys
from prometheus_client import generate_latest

def call_model(_):
    from openai import OpenAI
    OpenAI().chat.completions.create(model="gpt-6.2-sol", messages=[{"role": "user", "content": "Hello"}])

def serve_request(environ, start_response):
    start_response("200 OK", [])
    return [generate_latest() if environ["PATH_INFO"] == "/metrics" else call_model(0) or b""]

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        pool.map(call_model, range(6), chunksize=1)
    print(generate_latest().decode())
    import openai
    print("SDK IMPORTED", generate_latest().decode(), sep="\\n")
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    Path("app.py").write_text(APP)
    with (server := StandIn()).serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield server


def read_totals(scrape):
    samples = [sample for family in text_string_to_metric_families(scrape) for sample in family.samples]
    names = ("reasoning_guard_calls_total", "reasoning_guard_output_tokens_total")
    return [sum(sample.value for sample in samples if sample.name == name) for name in names]


@pytest.mark.parametrize(
    "start_method", ["fork", *(pytest.param(name, marks=pytest.mark.integration) for name in ("spawn", "forkserver"))]
)
def test_the_parent_of_a_pool_counts_each_call_once(server, start_method):
    output = subprocess.run([*RUN, "app.py", start_method], check=True, capture_output=True, text=True).stdout
    assert list(map(read_totals, output.split("SDK IMPORTED"))) == [[6, server.bill.output_tokens]] * 2


@pytest.mark.integration
@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["default", "preload"])
def test_gunicorn_keeps_the_counts_of_replaced_workers(server, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = ["--workers=2", "--max-requests=3", "--timeout=120", "--no-control-socket", *options]
        command = [*RUN, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", *arguments, "app:serve_request"]
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()]) as process,
            httpx2.Client(base_url=base_url, timeout=120, trust_env=False) as client,
        ):
            try:
                for _ in range(7):
                    client.get("/").raise_for_status()
                totals = [read_totals(client.get("/metrics").text) for _ in range(7)]
            finally:
                process.terminate()
    assert totals == [[7, server.bill.output_tokens]] * 7
