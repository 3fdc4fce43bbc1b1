"""Runs a scenario in virtual time on a real store, injects its faults, and checks the mock's bill."""

import asyncio
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import anyio.from_thread
import httpx2

from benchmarks.arena.clock import run_in_virtual_time
from benchmarks.spending.application import Application
from benchmarks.spending.scenario import Scenario, Tenant
from benchmarks.spending.server import Server
from reasoning_guard import AsyncGuardedClient, BudgetExceededError
from reasoning_guard.stores import state
from tests.servers import RedisServer, redis_server

BASE_URL = "http://127.0.0.1:9/v1"
HEARTBEAT_SECONDS, FAULT_SECONDS, MIN_USABLE_SHARE = 30, 20, 0.9


def run_inline(function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """A batch's thread runs on the virtual clock's event loop, so its requests must too. None of them waits."""
    coroutine = function()
    try:
        while True:
            coroutine.send(None)
    except StopIteration as stop:
        return stop.value


class Result(NamedTuple):
    call_count: int
    billed_shares: dict[str, float]
    usable_shares: dict[Tenant, float]
    """Of the tenants with no timeouts, where the company's limit covers every tenant's."""
    unjustified_refusals: list[str]
    contended_count: int
    """Refusals because other tenants had reserved the last tenth of the company's limit."""

    def list_violations(self) -> list[str]:
        overspent = [f"overspent: {name} at {share:.2%}" for name, share in self.billed_shares.items() if share > 1]
        unusable = [
            f"unusable: {share:.1%} for {tenant}"
            for tenant, share in self.usable_shares.items()
            if share < MIN_USABLE_SHARE and not tenant.interruption
        ]
        return overspent + self.unjustified_refusals + unusable


def measure_scenario(scenario: Scenario, mode: str = "enforce") -> Result:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(redis_server()) if scenario.store == "redis" else None
        url = (
            redis.url if redis else {"memory": "memory://", "sqlite": f"sqlite:///{directory}/guard.db"}[scenario.store]
        )
        stack.enter_context(mock.patch.object(anyio.from_thread, "run", run_inline))
        return run_in_virtual_time(Simulation(scenario, mode, directory, redis).run_tenants(url))


class Simulation:
    def __init__(self, scenario: Scenario, mode: str, directory: Path, redis: RedisServer | None) -> None:
        self.scenario, self.mode, self.directory, self.redis = scenario, mode, directory, redis
        self.server, self.has_fault, self.contended_count = Server(scenario), False, 0
        self.unjustified_refusals: list[str] = []

    def create_client(self, url: str) -> AsyncGuardedClient:
        scenario = self.scenario
        policy = {
            "defaults": {"mode": self.mode} | ({"max_cap": scenario.max_cap} if scenario.max_cap else {}),
            "hosts": {
                BASE_URL: {"like": "openai", "finishes_closed_streams": ["*"] * scenario.finishes_closed_streams}
            },
            "budgets": {
                "tenants": {"usd": 1, "per": "month", "each": "tenant"},
                "company": {"usd": scenario.company_usd, "per": "month"},
            },
        }
        http_client = httpx2.AsyncClient(transport=self.server)
        with mock.patch.object(state, "_shared", {}):  # Its own thread and connection, as in another process.
            return AsyncGuardedClient(api_key="-", base_url=BASE_URL, http_client=http_client, policy=policy, store=url)

    async def run_tenants(self, url: str) -> Result:
        scenario, bills = self.scenario, self.server.bills
        other_threads = set(threading.enumerate())
        self.clients = [self.create_client(url) for _ in range(scenario.worker_count)]
        store_threads = set(threading.enumerate()) - other_threads
        self.stores = [client._dispatcher.guard.store for client in self.clients]
        for tenant in scenario.tenants:
            await self.clients[0].budgets.set_limit("tenants", tenant.name, usd=tenant.limit_usd)
        shared = (self.clients, self.server, self.directory, self.check_refusal)
        applications = [Application(tenant, *shared) for tenant in scenario.tenants]
        total_usd, faults = sum(tenant.limit_usd for tenant in scenario.tenants), list(scenario.faults)
        work = asyncio.gather(*(application.run_tasks() for application in applications))
        try:
            while not work.done():
                self.sync_stores()
                if faults and bills.total() > faults[0][0] * min(total_usd, scenario.company_usd):
                    await self.inject_fault(faults.pop(0)[1])
                await asyncio.sleep(HEARTBEAT_SECONDS)
            await work
        finally:
            for store in self.stores if scenario.store != "memory" else ():
                store.ledger.stop()
            for thread in store_threads:
                thread.join()
        shares = {tenant.name: bills[tenant.name] / tenant.limit_usd for tenant in scenario.tenants}
        eligible = [
            each.tenant for each in applications if not each.has_timed_out and scenario.company_usd >= total_usd
        ]
        return Result(
            sum(application.call_count for application in applications),
            shares | {"company": bills.total() / scenario.company_usd},
            {tenant: shares[tenant.name] for tenant in eligible if tenant.interruption != "timeout"},
            self.unjustified_refusals,
            self.contended_count,
        )

    def sync_stores(self) -> None:
        """A store's thread keeps real time, so it would miss its heartbeats."""
        for store in self.stores:
            store.flush()

    async def inject_fault(self, kind: str) -> None:
        self.has_fault = kind != "disconnect"
        if kind == "delete":  # A wait for the store stops the virtual clock, so SQLite's grace period needs real time.
            get_time, started_ns = time.time, time.monotonic_ns()
            time.time = lambda: (
                get_time() + (time.monotonic_ns() - started_ns) / 1e9
            )  # `run_in_virtual_time` restores it.
        with ExitStack() as stack:
            if kind == "disconnect":
                self.redis.client.client_kill_filter(_type="normal")
            elif kind == "freeze":
                stack.enter_context(self.redis.frozen())
            elif kind == "restart":
                self.redis.kill()
                stack.callback(self.redis.restart)
            elif kind == "lock":
                database = stack.enter_context(closing(sqlite3.connect(self.directory / "guard.db")))
                database.execute("BEGIN IMMEDIATE")
            else:
                for suffix in ("", "-wal", "-shm"):
                    (self.directory / f"guard.db{suffix}").unlink(missing_ok=True)
            await asyncio.sleep(FAULT_SECONDS)
        for _ in range(2):  # The first may join a round trip that is about to fail.
            self.sync_stores()
        self.has_fault = False

    async def check_refusal(self, tenant: Tenant, error: BudgetExceededError, cost_usd: float) -> None:
        """A refusal is justified by a fault, the tenant's own spend and reservations, or the company's spend."""
        if self.has_fault:
            return
        own, company = [await self.clients[0].budgets.get(*key) for key in (("tenants", tenant.name), ("company",))]
        if (left_usd := min(own.left, company.limit - company.spent - own.held)) <= cost_usd:
            return
        if error.budget == "company" and company.spent > MIN_USABLE_SHARE * company.limit:
            self.contended_count += 1
        else:
            detail = f"${left_usd:.4f} left for ${cost_usd:.4f}: {error} {error.__notes__}"
            self.unjustified_refusals.append(f"refused: {tenant} with {detail}")
