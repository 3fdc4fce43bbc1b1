"""Only the store's thread uses a SQLite file, and its ledger agrees with those in memory and on Redis."""

import asyncio
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reasoning_guard.stores.accounts import to_nanos
from tests.rig import Rig
from tests.stores.helpers import Worker, make_account, make_batch, make_reservation, open_store, read_totals, run_sql


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/guard.db"


@pytest.fixture
def worker(url):
    worker = Worker(url)
    worker.spend_usd(0.125)
    return worker


def test_no_statement_runs_on_the_event_loop(url, monkeypatch):
    thread_names, connect = set(), sqlite3.connect

    def connect_with_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(lambda _: thread_names.add(threading.current_thread().name))
        return db

    async def make_calls():
        client = rig.async_client(store=url)
        for _ in range(5):
            await rig.ask(client=client)
        return await client.budgets.get("company")

    rig = Rig()
    rig.policy["budgets"] = {"company": {"usd": 100, "per": "month"}}
    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    assert asyncio.run(make_calls()).spent == pytest.approx(sum(report.cost_usd for report in rig.reports))
    assert thread_names == {"reasoning-guard-store"}


def test_the_callers_timeout_applies_to_a_locked_file(worker, tmp_path):
    with closing(sqlite3.connect(tmp_path / "guard.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        reservation = make_reservation(0.5)
        worker.ledger.submit_entry(reservation)
        worker.ledger.wait_for_entry(reservation, timeout_s=0.02)
        assert "timeout_s=0.02" in reservation.outage
        worker.submit_settlement(reservation, 0)
    assert worker.get_totals() == (0.125, 0)


def test_a_settlement_replaces_the_estimate_for_an_expired_lease(worker, url, tmp_path):
    reservation = worker.reserve_usd(0.5, initial_cost=to_nanos(0.5))
    run_sql(tmp_path / "guard.db", "UPDATE workers SET lease_end = 0")
    with open_store(url) as store:
        assert store.apply_batch(make_batch("other", 1)).expired_worker_count == 1
    worker.ledger.wait_for_entry(worker.submit_settlement(reservation, 0.25))
    assert read_totals(url) == (0.375, 0)


def test_concurrent_threads_lose_no_cost(worker, url):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: worker.spend_usd(0.001), range(400)))
    assert read_totals(url) == (0.525, 0)


def test_random_entries_get_the_same_results_as_in_memory_and_on_redis(url, create_url):
    def run_entries(worker):
        generator, open_reservations, results = random.Random(1), [], []
        for _ in range(600):
            accounts = make_account(usd=9), make_account("tenants", generator.choice([1, 2]), generator.choice("abcde"))
            if generator.random() < 0.05:
                worker.adjust_account(accounts[1], credit=0.1, limit=generator.choice([None, to_nanos(1.5)]))
            elif len(open_reservations) > generator.randrange(8):
                reservation = open_reservations.pop(generator.randrange(len(open_reservations)))
                worker.ledger.wait_for_entry(worker.submit_settlement(reservation, generator.choice([0, 0.05])))
            else:
                reservation = make_reservation(0.2, *accounts, max_usd=0.6, base_amount=to_nanos(0.3))
                open_reservations += [reservation] if worker.run_entry(reservation).amount else []
                results.append((reservation.amount, [balance[:5] for balance in reservation.balances]))
        return results

    expected = run_entries(Worker("memory://"))
    assert {amount is None for amount, _ in expected} == {True, False}
    assert run_entries(Worker(url)) == run_entries(Worker(create_url("redis"))) == expected
