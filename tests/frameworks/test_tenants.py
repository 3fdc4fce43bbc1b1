"""`examples/tenants` on uvicorn's workers and Redis, judged by the bill of a model that keeps its own."""

import os
import random
import runpy
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import combinations, count
from pathlib import Path

import pytest

from tests.frameworks.harness import need
from tests.frameworks.metered_model import TOOL_CALLS, metered_model, order
from tests.servers import free_port, redis_server, wait_until

need("agents")
need("fastapi")
httpx = need("httpx")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "tenants"
WORKERS = 3
TIMEOUT = 3.5
ENDLESS = 20_000
"""Tokens of thinking. The example's `max_cap` cuts it after 5 s, which is past the timeout."""
CEILING = 0.10
ADMIN_TOKEN = "test-token"
ADMIN_HEADERS = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
LIMITS = {"steady": 0.30, "stopper": 0.50, "slow": 0.50, "killed": 0.25, "agents": 1.00}
USERS = {"steady": 4, "stopper": 6, "slow": 4, "killed": 3}


def connect(url):
    return httpx.Client(
        base_url=url,
        headers=ADMIN_HEADERS,
        timeout=60,
        trust_env=False,
        verify=False,
        limits=httpx.Limits(keepalive_expiry=60),
    )


def build_request(tenant, *job):
    return {"headers": {"X-Tenant": tenant}, "json": {"message": order(tenant, *job)}}


@contextmanager
def run_service(model, redis, directory):
    port, log = free_port(), directory / "uvicorn.log"
    command = [sys.executable, "-m", "uvicorn", "tests.frameworks.tenants_app:app", "--no-access-log"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", str(WORKERS)]
    command += ["--timeout-worker-healthcheck", "60", "--timeout-keep-alive", "120"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(EXAMPLE)]),
        "USE_REAL_API": "1",
        "ADMIN_TOKEN": ADMIN_TOKEN,
        "OPENAI_BASE_URL": model.url,
        "REASONING_GUARD_STORE": redis.url,
        "MODEL_TIMEOUT": str(TIMEOUT),
        "NO_PROXY": "127.0.0.1",
    }
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=output, stderr=output, process_group=0
        )
    try:
        wait_until(lambda: server.poll() is not None or log.read_text().count("startup complete") >= WORKERS, 120)
        assert server.poll() is None
        yield f"http://127.0.0.1:{port}"
        assert "Traceback" not in log.read_text()
    except BaseException:
        print(log.read_text())
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def kill_a_busy_worker(url, model, pool):
    """It has two streams and an unstreamed call in flight. A kept connection stays with its worker."""
    paths, by_worker = ["/chat", "/chat", "/agent"], defaultdict(list)
    with ExitStack() as stack:
        while True:
            http = stack.enter_context(connect(url))
            worker = int(http.get("/accounts/killed").headers["x-worker"])
            by_worker[worker].append(http)
            if len(by_worker[worker]) == len(paths):
                break
        calls = [
            pool.submit(http.post, path, **build_request("killed", "doomed", ENDLESS, 100))
            for http, path in zip(by_worker[worker], paths, strict=True)
        ]
        wait_until(lambda: len(model.find(job="doomed", ended=None)) == len(paths))
        time.sleep(0.5)  # for the streams to run up a bill
        os.kill(worker, signal.SIGKILL)
        assert all(isinstance(call.exception(), httpx.TransportError) for call in calls)


def send_request(http, tenant, turn, lengths):
    """One request. Gives the response, and how it ended."""
    path, job, thinking, text = "/chat", "chat", lengths.randint(400, 1000), lengths.randint(200, 400)
    if tenant == "slow":
        path, thinking = ["/agent", "/chat"][turn % 2], ENDLESS
    elif tenant == "stopper" and turn % 8 == 3:
        job, thinking = "stop_thinking", 2000
    elif tenant == "stopper" and turn % 8 == 7:
        job, text = "stop_text", 2000

    with http.stream("POST", path, **build_request(tenant, job, thinking, text)) as response:
        if response.status_code != 200:
            response.read()
            return response, response.json()["error"]
        if job == "stop_thinking":
            time.sleep(0.5)
            return response, job
        lines = []
        for line in filter(None, response.iter_lines()):
            if job == "stop_text" and line == "event: text":
                return response, job
            lines.append(line)
        return response, lines[-1].removeprefix("data: ").strip('"')


def spend_until_refused(url, tenant, user):
    """Goes on until it is refused and no money is held that could come back. Counts how its requests ended."""
    lengths, endings = random.Random(f"{tenant} {user}"), Counter()
    deadline = time.monotonic() + 120  # only ends a test that has already failed
    with connect(url) as http:
        for turn in count(user):
            assert time.monotonic() < deadline, (tenant, endings)
            was_held = http.get(f"/accounts/{tenant}").json()["held"]
            response, ending = send_request(http, tenant, turn, lengths)
            endings[ending] += 1
            if response.status_code == 429 and response.json()["budget"] == "tenants":
                if not was_held:
                    break
                time.sleep(0.3)
    return endings


def time_out_each_kind_of_call(url):
    """Each gets money of its own, since under contention a call's cap can end it before its timeout."""
    with connect(url) as http:
        for turn, share in enumerate((0.4, 0.8)):
            http.put("/accounts/slow/limit", json={"usd": LIMITS["slow"] * share}).raise_for_status()
            send_request(http, "slow", turn, random.Random(0))
        http.put("/accounts/slow/limit", json={"usd": LIMITS["slow"]}).raise_for_status()


def run_agent(url, job, rounds):
    with connect(url) as http:
        return http.post("/agent", **build_request("agents", job, 500, 100, rounds))


def get_next_month():
    first = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=32)).replace(day=1)


@pytest.fixture(autouse=True)
def _within_one_month():
    if (left := (get_next_month() - datetime.now(UTC)).total_seconds()) < 120:
        time.sleep(left + 1)


def test_no_tenant_is_billed_past_its_limit(tmp_path, capsys):
    with (
        ThreadPoolExecutor(32) as pool,
        redis_server() as redis,
        metered_model() as model,
        run_service(model, redis, tmp_path) as url,
        connect(url) as http,
    ):
        for tenant, usd in LIMITS.items():
            http.put(f"/accounts/{tenant}/limit", json={"usd": usd}).raise_for_status()
        time_out_each_kind_of_call(url)
        kill_a_busy_worker(url, model, pool)
        runs = [pool.submit(run_agent, url, "brief", 1), pool.submit(run_agent, url, "runaway", 9)]
        users = {
            tenant: [pool.submit(spend_until_refused, url, tenant, user) for user in range(n)]
            for tenant, n in USERS.items()
        }
        endings = {tenant: sum((user.result() for user in users[tenant]), Counter()) for tenant in users}
        brief, runaway = (run.result() for run in runs)

        def read_account(tenant):
            return http.get(f"/accounts/{tenant}").json()

        wait_until(lambda: not model.find(ended=None) and not any(read_account(tenant)["held"] for tenant in LIMITS))
        charged = {tenant: read_account(tenant)["spent"] for tenant in LIMITS}
        billed = {tenant: model.billed(tenant=tenant) for tenant in LIMITS}

    with capsys.disabled():
        print("\ntenant   limit  charged  billed  share  requests")
        for tenant, limit in LIMITS.items():
            figures = f"${limit:.2f}  ${charged[tenant]:.4f} ${billed[tenant]:.4f}  {billed[tenant] / limit:5.0%}"
            print(f"{tenant:<8} {figures}  {dict(endings.get(tenant, {})) or ''}")
        for job in ("brief", "runaway"):
            print(f"{job} run: ${model.billed(job=job):.4f} of ${CEILING:.2f}, in {len(model.find(job=job))} calls")

    for tenant, limit in LIMITS.items():
        assert billed[tenant] <= limit, tenant
    for tenant in ("steady", "stopper"):
        assert billed[tenant] >= 0.8 * LIMITS[tenant], tenant

    assert brief.status_code == 200
    assert brief.json()["calls"] == 2 + TOOL_CALLS
    assert brief.json()["cost_usd"] == pytest.approx(model.billed(job="brief"))
    assert runaway.status_code in (429, 502)  # its last call is refused, or is cut to the money that is left
    assert CEILING / 2 < model.billed(job="runaway") <= CEILING

    # Each hazard did reach the model.
    assert any(a.ended > b.started and b.ended > a.started for a, b in combinations(model.find(job="runaway"), 2))
    assert model.find(job="stop_thinking", left_during="thinking")
    assert model.find(job="stop_text", left_during="text")
    for streams in (True, False):
        assert model.find(tenant="slow", streams=streams, left_during="thinking")
        assert model.find(job="doomed", streams=streams, left_during="thinking")


def test_the_readme_on_the_stand_in_although_a_key_is_set(monkeypatch):
    monkeypatch.delenv("ADMIN_TOKEN", raising=False)
    monkeypatch.setenv("REASONING_GUARD_STORE", "memory://")
    monkeypatch.syspath_prepend(EXAMPLE)
    example = runpy.run_path(str(EXAMPLE / "app.py"))
    hello = {"headers": {"X-Tenant": "acme"}, "json": {"message": "Hello"}}
    assert example["RUN_MAX_USD"] == CEILING

    with need("fastapi.testclient").TestClient(example["app"]) as http:
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer None"}):
            assert http.put("/accounts/acme/limit", json={"usd": 9}, headers=headers).status_code == 401
        monkeypatch.setenv("ADMIN_TOKEN", ADMIN_TOKEN)
        assert http.get("/accounts/acme", headers={"Authorization": "Bearer wrong"}).status_code == 401
        http.headers.update(ADMIN_HEADERS)

        assert http.post("/agent", **hello).json()["calls"] == 4
        account = http.get("/accounts/acme").json()
        assert 0 < account["spent"] == pytest.approx(5 - account["left"])

        assert http.put("/accounts/acme/limit", json={"usd": 0}).json()["limit"] == 0
        refusal = {"error": "budget_spent", "budget": "tenants", "resets_at": get_next_month().isoformat()}
        for path in ("/chat", "/agent"):
            response = http.post(path, **hello)
            assert (response.status_code, response.json()) == (429, refusal)

        assert http.post("/accounts/acme/credits", json={"usd": 1}).json()["limit"] == 1
        assert http.post("/chat", **hello).text.endswith('event: end\ndata: "completed"\n\n')

        assert http.put("/accounts/acme/limit", json={"usd": -1}).status_code == 422
        assert http.get("/accounts/a b").status_code == 422
        assert http.post("/chat", json=hello["json"], headers={"X-Tenant": "a b"}).status_code == 422
