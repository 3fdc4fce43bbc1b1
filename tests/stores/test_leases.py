"""Several workers on one shared ledger: leases, retried batches and recovery from data loss."""

import sqlite3
import time
from contextlib import closing

import pytest

from reasoning_guard.stores import sync_worker
from reasoning_guard.stores.accounts import Balance, to_nanos
from reasoning_guard.stores.base import HEARTBEAT_MARGIN_SECONDS
from reasoning_guard.stores.sync_worker import SYNC_INTERVAL_SECONDS
from tests.servers import wait_until
from tests.stores.helpers import (
    RefusedError,
    Worker,
    make_account,
    make_batch,
    make_reservation,
    open_store,
    read_totals,
)


def test_workers_share_a_budget_without_a_flush(url):
    first, second = Worker(url), Worker(url)
    reservation = first.reserve_usd(0.6)
    with pytest.raises(RefusedError):
        second.reserve_usd(0.6)
    first.submit_settlement(reservation, 0.4)
    wait_until(lambda: read_totals(url) == (0.4, 0))
    second.reserve_usd(0.6)


@pytest.mark.parametrize("backend", ["sqlite", "redis"])
def test_an_idle_worker_extends_its_lease(backend, create_url, shared_redis, tmp_path, background_sync):
    def read_lease_end():
        if backend == "redis":
            key, field = f"{{{url.partition('=')[2]}}}:ledger", f"worker:{worker.ledger._outbox._worker_id}"
            return (
                shared_redis.client.eval(
                    "return cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1]))[3] * 1e6", 1, key, field
                )
                / 1e6
            )
        with closing(sqlite3.connect(tmp_path / "guard.db")) as db:
            return db.execute("SELECT lease_end FROM workers").fetchone()[0]

    worker = Worker(url := create_url(backend))
    worker.reserve_usd(0.6)
    for _ in range(2):
        # The lease must last for many heartbeats at the default interval, so that it cannot expire between two.
        min_lease_end = time.time() + 20 * SYNC_INTERVAL_SECONDS
        previous_end = read_lease_end()
        wait_until(lambda previous_end=previous_end: read_lease_end() > previous_end)
        assert read_lease_end() > min_lease_end
    assert (read_totals(url), worker.watcher.faults) == ((0, 0.6), [])


def test_an_expired_lease_is_charged_an_estimate_until_its_worker_returns(url):
    reservation = make_reservation(0.6, initial_cost=to_nanos(0.1), cost_per_second=to_nanos(0.01))
    with open_store(url) as store:
        assert store.apply_batch(make_batch("a", 1, reservations=[reservation])).amounts == [to_nanos(0.6)]
        assert store.apply_batch(make_batch("b", 1)).expired_worker_count == 0
        assert store.apply_batch(make_batch("a", 2, lease_seconds=0)).expired_worker_count == 1
        assert store.apply_batch(make_batch("b", 2)).expired_worker_count == 0
        spent_usd, reserved_usd = read_totals(url)
        assert (0.1 + 0.01 * HEARTBEAT_MARGIN_SECONDS <= spent_usd < 0.6, reserved_usd) == (True, 0)
        store.apply_batch(make_batch("a", 3))
        assert read_totals(url) == (0, 0.6)


def test_a_repeated_or_late_batch_changes_nothing(url):
    account_id = make_account().id
    with open_store(url) as store:
        for _ in range(2):
            store.apply_batch(make_batch("a", 2, costs=[(account_id, 5)]))
        result = store.apply_batch(make_batch("a", 1, reservations=[make_reservation(0.1)]))
    assert (result.amounts, result.balances[account_id].spent, result.balances[account_id].reserved) == ([None], 5, 0)


def test_an_idle_worker_does_not_restore_an_outdated_policy_limit(url, background_sync, monkeypatch):
    monkeypatch.setattr(sync_worker, "_SYNCS_PER_GAUGE_REFRESH", 2)
    idle, busy = Worker(url), Worker(url)
    idle.spend_usd(0.5)
    busy.spend_usd(1, make_account(usd=3))
    wait_until(lambda: idle.watcher.budgets["triage"] == (1.5, 3))


def test_after_data_loss_a_store_accepts_restored_balances_and_grants_nothing(url):
    account_id = make_account().id
    with open_store(url) as store:
        result = store.apply_batch(make_batch("a", 1, epoch="previous", grace_seconds=600))
        assert (result.has_lost_data, result.is_recovering) == (True, True)
        lost_balances = [(account_id, Balance(spent=7), "previous")]
        for worker_id in "bc":
            fields = {"lost_balances": lost_balances, "costs": [(account_id, 1)], "grace_seconds": 600}
            result = store.apply_batch(make_batch(worker_id, 1, reservations=[make_reservation(0.1)], **fields))
    assert (result.is_recovering, result.amounts, result.balances[account_id].spent) == (True, [None], 9)
