"""One path's clients, on threads and an event loop at once, with every signal and a budget for each tenant."""

import asyncio
import gc
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from random import Random
from threading import Lock
from unittest.mock import patch

import httpx2
import openai
from prometheus_client import CollectorRegistry

from benchmarks.overhead.candidates import Candidate
from benchmarks.soak.callers import Caller, done, without_loop
from benchmarks.soak.paths import LOCAL_MODEL
from reasoning_guard import AsyncGuardedClient, GuardedClient, install, scope

THREADS, TASKS = 4, 4
IDLE_CONNECTIONS = 4
BUDGETS = {"all": {"usd": 1e6, "per": "month"}, "tenants": {"usd": 1e5, "per": "month", "each": "tenant"}}
MODELS = {LOCAL_MODEL: {"reasoning": True, "max_output_tokens": 32_000, "prices": {"input": 1, "output": 4}}}


class Rig(ExitStack):
    def __init__(self, path, model, tenants):
        super().__init__()
        self.path, self.model, self.billed_before = path, model, model.bill()
        self.registry, self.otel = CollectorRegistry(), Candidate()
        self.callback(self.otel.tracing.shutdown)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.store, self.usage_log = folder / "guard.db", folder / "usage.jsonl"
        self._tenants, self._numbers = tenants, count()
        self._loop = self.enter_context(asyncio.Runner())
        # The store's thread must end with its clients, before its folder goes.
        self.enter_context(patch("reasoning_guard.stores.state.LINGER_SECONDS", 0))
        self.callback(self.rest)
        self._shadows, self.shadow_usd, self._counting = Counter(), 0.0, Lock()
        clients = self._clients()
        self._callers = [Caller(clients[n >= THREADS], folder, Random(n)) for n in range(THREADS + TASKS)]
        self.callback(lambda: self._loop.run(self._close()))

    @property
    def seen(self):
        return sum((caller.seen for caller in self._callers), self._shadows)

    def run(self, steps):
        share = steps // len(self._callers)

        async def on_loop():
            await asyncio.gather(*(self._work(caller, share) for caller in self._callers[THREADS:]))

        with ThreadPoolExecutor(THREADS) as pool:
            running = pool.map(lambda caller: without_loop(self._work(caller, share)), self._callers[:THREADS])
            self._loop.run(on_loop())
            list(running)

    def rest(self):
        """Lets dropped streams, stragglers and the store's thread end their work."""
        gc.collect()
        self._loop.run(asyncio.sleep(0.1))

    async def _work(self, caller, steps):
        for _ in range(steps):
            caller.number = next(self._numbers)
            with scope(tenant=f"tenant-{caller.number % self._tenants}"):
                await self.path.step(caller)

    def _count_shadow(self, report):
        """No caller sees one."""
        if report.route.endswith("#shadow"):
            with self._counting:
                self._shadows[report.outcome] += 1
                self.shadow_usd += report.cost_usd or 0

    def _clients(self):
        guard = {
            "policy": {"defaults": self.path.rules, "budgets": BUDGETS, "models": MODELS},
            "store": f"sqlite:///{self.store}",
            "usage_log": self.usage_log,
            "on_call": self._count_shadow,
            "prometheus_registry": self.registry,
            **self.otel.providers,
        }
        kinds = (GuardedClient, AsyncGuardedClient)
        if self.path.installed:
            self.enter_context(install(**guard))
            kinds, guard = (openai.OpenAI, openai.AsyncOpenAI), {}
        limits = httpx2.Limits(max_keepalive_connections=IDLE_CONNECTIONS)
        return [
            kind(base_url=self.model.url, api_key="none", http_client=pool(limits=limits, timeout=600), **guard)
            for kind, pool in zip(kinds, (httpx2.Client, httpx2.AsyncClient), strict=True)
        ]

    async def _close(self):
        for caller in self._callers:
            for opened in filter(None, (caller.socket, caller.client)):
                await done(opened.close())
        self._callers.clear()
