"""Shared stores under the real client, with real processes and real faults."""

import asyncio
import json
import multiprocessing
import os
import signal
import tomllib
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry
from typer.testing import CliRunner

from reasoning_guard import AsyncGuardedClient, BudgetExceededError, GuardedClient, Policy, report
from reasoning_guard.cli.app import app as cli
from reasoning_guard.stores import outbox
from reasoning_guard.stores.status import read_status
from reasoning_guard.stores.sync_worker import SyncWorker, flush_workers
from reasoning_guard.testing import StandIn, Turn
from tests.servers import wait_until
from tests.shadows.rig import SPARE_RATE_LIMIT
from tests.stores.helpers import read_totals, run_children, run_sql, start_child

REQUEST = {"model": "thinker", "input": "Why?"}
TURN = Turn(input_tokens=5, thinking=990, visible_tokens=9)  # $0.01
BUDGET = {"usd": 2, "per": "month"}
POLICY = {
    "models": {"thinker": {"like": "gpt-6.2-sol", "prices": {"input": 2, "output": 10}}},
    "routes": {
        "paid": {"budget": BUDGET, "max_cap": 4000, "raise_on": "never"},
        "lenient": {"budget": BUDGET | {"on_store_down": "allow"}, "max_cap": 4000},
        "free": {},
        "shadowed": {"shadow": {"share": 1, "tolerance": 0.15, "adopt": True, "candidates": [{"effort": "low"}]}},
    },
}


class App:
    def __init__(self, url, server=None, **options):
        self.server, self.registry = server or StandIn(TURN), CollectorRegistry()
        options |= self.server.options()
        self.client = GuardedClient(store=url, policy=POLICY, prometheus_registry=self.registry, **options)

    def call_route(self, route, **parameters):
        return self.client.route(route).responses.create(**REQUEST | parameters)

    def get_metric(self, name, **labels):
        return self.registry.get_sample_value(f"reasoning_guard_{name}", labels)

    def assert_outage_is_contained(self):
        with pytest.raises(BudgetExceededError) as refusal:
            self.call_route("paid")
        assert refusal.value.cause == "store_down"
        assert self.call_route("lenient").output_text == self.call_route("free").output_text == "42"
        assert (self.get_metric("faults_total", part="store") >= 1, self.get_metric("store_up")) == (True, 0)


def start_outage_during_second_call(url, inject_fault):
    def respond(request):
        requests.append(request)
        if len(requests) == 2:
            inject_fault()
        return TURN

    requests = []
    app = App(url, StandIn(respond))
    assert [app.call_route("paid").output_text for _ in range(2)] == ["42", "42"]
    app.assert_outage_is_contained()
    return app


@pytest.mark.integration
def test_eight_processes_race_for_one_budget(url, tmp_path):
    barrier = multiprocessing.get_context("fork").Barrier(8)
    App("memory://").call_route("paid")  # Loads the model registry once, before the forks.

    def spend_until_refused(seed):
        app = App(url, StandIn(seed=seed, median_thinking=500))
        app.call_route("paid")
        for _ in range(2):  # A refusal in the first round can be due to other workers' reservations.
            barrier.wait(60)
            with pytest.raises(BudgetExceededError):
                [app.call_route("paid") for _ in range(1000)]
        bill = app.server.bill
        (tmp_path / f"{seed}.bill").write_text(str((bill.input_tokens * 2 + bill.output_tokens * 10) / 1e6))

    run_children(spend_until_refused, 8)
    billed_usd = sum(float(path.read_text()) for path in tmp_path.glob("*.bill"))
    print(f"billed ${billed_usd:.4f} of $2")
    assert 1.8 <= billed_usd <= 2
    assert read_totals(url) == (pytest.approx(billed_usd), 0)


def test_redis_is_killed_during_a_call_and_restarted(private_redis):
    app = start_outage_during_second_call(private_redis.url, private_redis.kill)
    private_redis.restart()
    flush_workers()
    app.call_route("paid")
    assert (app.get_metric("store_up"), app.get_metric("budget_spent_usd", budget="paid")) == (1, 0.03)


@pytest.mark.integration
def test_redis_freezes_during_a_call(private_redis, driver_timeout):
    with ExitStack() as stack:
        app = start_outage_during_second_call(private_redis.url, lambda: stack.enter_context(private_redis.frozen()))
    flush_workers()
    assert app.get_metric("store_up") == 1
    assert [read_totals(private_redis.url, name) for name in ("paid", "lenient")] == [(0.02, 0), (0.01, 0)]


def test_every_wait_for_the_store_is_limited_by_the_calls_timeout(private_redis, monkeypatch):
    def record_timeout(worker, entry, timeout_s=None):
        timeouts.setdefault(type(entry).__name__, []).append(timeout_s)
        wait_for_entry(worker, entry, timeout_s)

    app, timeouts, wait_for_entry = App(private_redis.url), {}, SyncWorker.wait_for_entry
    monkeypatch.setattr(SyncWorker, "wait_for_entry", record_timeout)
    app.call_route("paid", timeout=100)
    app.call_route("lenient", timeout=100)
    assert timeouts["Reservation"][0] > 50 >= timeouts["Reservation"][1]
    job = app.call_route("paid", timeout=100, background=True)
    while app.client.responses.retrieve(job.id, timeout=100).status != "completed":
        pass
    assert set(timeouts) == {"Reservation", "Settlement", "JobLookup", "JobUpdate"}
    assert max(max(each) for each in timeouts.values()) <= 100


def test_a_sqlite_file_is_corrupted_during_a_call(tmp_path):
    path, garbage = tmp_path / "guard.db", b"not a database " * 4000

    def corrupt_file():
        run_sql(path, "PRAGMA wal_checkpoint(TRUNCATE)")
        path.write_bytes(garbage)

    app = start_outage_during_second_call(url := f"sqlite:///{path}", corrupt_file)
    App(url).assert_outage_is_contained()
    assert path.read_bytes() == garbage
    path.rename(tmp_path / "corrupt.db")
    flush_workers()
    assert (app.get_metric("store_up"), read_totals(url, "paid")) == (1, (0.02, 0))


def test_a_killed_workers_reservation_is_charged_in_full(url, background_sync):
    def call_and_get_killed():
        outbox.LEASE_SECONDS = 0.3
        App(url, StandIn(lambda request: os.kill(os.getpid(), signal.SIGKILL))).call_route("paid")

    app = App(url)
    assert start_child(call_and_get_killed)() == -signal.SIGKILL
    # The server may have generated all 4,000 tokens of the cap.
    wait_until(lambda: read_totals(url) == (pytest.approx(0.04, abs=0.001), 0))
    wait_until(lambda: app.get_metric("faults_total", part="store"))
    assert app.get_metric("store_up") == 1


def test_a_call_without_a_budget_makes_no_round_trip(private_redis):
    app = App(private_redis.url)
    private_redis.client.config_resetstat()
    for _ in range(20):
        app.call_route("free")
    assert list(private_redis.client.info("commandstats")) == ["cmdstat_config|resetstat"]


def test_a_frozen_store_does_not_block_the_event_loop(private_redis):
    async def make_calls():
        client = AsyncGuardedClient(store=private_redis.url, policy=POLICY, **StandIn(TURN).async_options())
        await client.route("paid").responses.create(**REQUEST)
        with private_redis.frozen():
            paid = asyncio.create_task(client.route("paid").responses.create(**REQUEST))
            for _ in range(5):
                await asyncio.sleep(0)
                free = await client.route("free").responses.create(**REQUEST)
            assert (free.output_text, paid.done()) == ("42", False)
        assert (await paid).output_text == "42"

    asyncio.run(make_calls())


def test_a_client_created_before_a_fork_works_in_each_child(url):
    app = App(url)
    app.call_route("paid")

    def run_child(_):
        app.call_route("paid")
        assert app.get_metric("store_up", pid=str(os.getpid())) == 1
        assert not app.get_metric("faults_total", part="store", pid=str(os.getpid()))

    run_children(run_child, 4)
    assert (read_totals(url), [len(lengths) for lengths in read_status(url).histories.values()]) == ((0.05, 0), [5])


@pytest.mark.integration
@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
def test_workers_pool_their_shadows_and_a_new_worker_uses_the_adopted_setting(url, tmp_path):
    log_path = tmp_path / "usage.jsonl"

    def run_worker(call_count):
        server = StandIn(
            lambda request: Turn(
                "Answer: secret", thinking=200 if request.effort == "low" else 1200, headers=SPARE_RATE_LIMIT
            )
        )
        app = App(url, server, usage_log=log_path)
        for _ in range(call_count):
            response = app.call_route("shadowed", input="secret", reasoning={"effort": "high"})
            app.client.wait_for_shadows()
        (tmp_path / "effort").write_text(report(response).effort)

    efforts = []
    for call_count in (12, 12, 12, 12, 1):
        run_children(lambda _, call_count=call_count: run_worker(call_count), 1)
        efforts.append((tmp_path / "effort").read_text())
    assert (efforts[0], efforts[-1]) == ("high", "low")
    assert b"secret" not in b"".join(read_status(url).documents.values()) + log_path.read_bytes()

    for command in (["status", url], ["report", str(log_path)]):
        result = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
        assert (result["shadows"][0]["is_adopted"], result["shadows"][0]["saving_usd_per_month"] > 0) == (True, True)
        assert result["shadow_policies"][0] in CliRunner().invoke(cli, command).stdout
        assert (
            Policy.load(tomllib.loads(result["shadow_policies"][0])).resolve_route("shadowed").rules.max_effort == "low"
        )
