"""Spend and log lines survive the ways that programs are run. Each case is a program of its own."""

import json
import subprocess
import sys

import pytest

from tests.stores.helpers import read_totals

pytestmark = pytest.mark.integration

PREAMBLE = """
import multiprocessing, os, sys, threading, time
from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn, Turn

def create_client():
    model = StandIn(Turn(text="word " * 9, thinking=990, visible_tokens=10, input_tokens=0))
    policy = {"defaults": {"budget": {"usd": 50, "per": "month"}}}
    return GuardedClient(**model.options(), policy=policy, store=sys.argv[1], usage_log=sys.argv[2])

def send_request(client, **options):
    return client.responses.create(model="gpt-6.2-sol", input="Hi", **options)
"""
FORK_PER_JOB = """
client = create_client()
for stream in (False, True) * 3:
    if not (child := os.fork()):
        list(send_request(client, stream=stream))
        os._exit(0)
    os.waitpid(child, 0)
"""
KILLED_POOL = """
def run_job(_):
    send_request(create_client())
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(run_job, range(6))
"""
CLIENT_PER_REQUEST = """
for _ in range(6):
    with create_client() as client:
        send_request(client)
assert threading.active_count() == 2
"""
BUSY_INTERPRETER = """
from reasoning_guard.stores import sync_worker
client, sync_worker.RESPONSE_TIMEOUT_SECONDS = create_client(), 0.5
send_request(client)
sys.setswitchinterval(0.002)
is_busy = True
def spin():
    while is_busy:
        pass
for _ in range(8):
    threading.Thread(target=spin, daemon=True).start()
send_request(client)
is_busy = False
for _ in range(4):
    send_request(client)
"""
GEVENT = """
client = create_client()
send_request(client)
if not (child := os.fork()):
    time.sleep(1.5)
    os._exit(0)
gevent.joinall([gevent.spawn(send_request, client) for _ in range(5)], raise_error=True)
os.waitpid(child, 0)
"""


def run_program(program, tmp_path):
    url, log = f"sqlite:///{tmp_path}/guard.db", tmp_path / "usage.jsonl"
    done = subprocess.run([sys.executable, "-c", program, url, log], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return read_totals(url), [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("name", ["FORK_PER_JOB", "KILLED_POOL", "CLIENT_PER_REQUEST", "BUSY_INTERPRETER", "GEVENT"])
def test_six_calls_are_charged_and_logged(name, tmp_path):
    patch = ""
    if name == "GEVENT":
        pytest.importorskip("gevent")
        # With trio installed, the HTTP library imports it, which fails once `select` is patched.
        patch = "import sys; sys.modules['trio'] = None\nimport gevent.monkey; gevent.monkey.patch_all()\n"
    totals, lines = run_program(patch + PREAMBLE + globals()[name], tmp_path)
    assert (totals, len(lines)) == ((pytest.approx(0.06), 0), 6)


def test_a_stream_that_is_open_at_exit_is_charged_and_logged(tmp_path):
    (spent, reserved), (line,) = run_program(
        PREAMBLE + "stream = send_request(create_client(), stream=True)\nnext(stream)", tmp_path
    )
    assert (line["outcome"], spent, reserved) == ("abandoned", pytest.approx(line["estimated_cost_usd"]), 0)
    assert 0 < spent < 0.1
