"""Data that a store loses is restored by running workers, or else counts against its budget until an operator acts."""

import math
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from reasoning_guard import BudgetExceededError, report
from reasoning_guard.cli.app import app as cli
from reasoning_guard.stores import outbox
from reasoning_guard.stores.accounts import StoreDown, to_nanos
from reasoning_guard.stores.entries import JobUpdate
from reasoning_guard.stores.status import read_status, resume_budgets
from tests.rig import Rig
from tests.stores.helpers import RefusedError, Worker, make_account, make_batch, open_store, read_totals


def record_spend(url, usd, account):
    """As a worker that has exited."""
    with open_store(url) as store:
        fields = {"costs": [(account.id, to_nanos(usd))], "limits": {account.id: account.limit}}
        store.apply_batch(make_batch(account.id, 1, **fields))


@pytest.fixture(params=["redis", "sqlite"])
def erasable_store(request, tmp_path):
    """A store's URL, and a function that deletes its data."""
    if request.param == "redis":
        server = request.getfixturevalue("private_redis")
        return server.url, server.client.flushall
    return f"sqlite:///{tmp_path}/guard.db", lambda: [path.unlink() for path in list(tmp_path.glob("guard.db*"))]


def test_a_worker_restores_every_balance_that_it_has_seen(erasable_store):
    url, erase_store = erasable_store
    other, survivor = Worker(url), Worker(url)
    tenants = [make_account("tenants", key=str(index)) for index in range(1200)]
    other.spend_usd(0.5)
    survivor.spend_usd(0.3)
    survivor.spend_usd(0.25, *tenants)
    survivor.adjust_account(tenants[0], credit=2, limit=to_nanos(9))
    erase_store()
    survivor.flush()
    newcomer = Worker(url)
    assert newcomer.get_totals() == (0.8, 0)
    assert [newcomer.adjust_account(tenants[index]).available / 1e9 for index in (0, -1)] == [10.75, 0.75]


def test_a_worker_restores_what_its_running_jobs_hold(erasable_store):
    url, erase_store = erasable_store
    worker, accounts = Worker(url), (make_account(),)
    for job_id, restore_seconds in (("running", 900), ("ended", 900), ("old", 0)):
        worker.run_entry(JobUpdate(job_id, accounts, to_nanos(0.25), restore_seconds=restore_seconds))
    worker.run_entry(JobUpdate("ended", accounts, cost=to_nanos(0.1)))
    erase_store()
    worker.flush()
    assert worker.get_totals() == (0.1, 0.25)


def test_a_reservation_waits_for_recovery_after_failover_to_a_stale_replica(private_redis, monkeypatch):
    worker, client = Worker(private_redis.url), private_redis.client
    worker.spend_usd(0.2)
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    worker.spend_usd(0.3)
    client.flushall()
    for key, dump in snapshot.items():
        client.restore(key, 0, dump)
    monkeypatch.setattr(outbox, "GRACE_SECONDS", 0.2)
    with pytest.raises(RefusedError):
        worker.reserve_usd(0.51)
    assert read_totals(private_redis.url) == (0.5, 0)


def test_an_idle_worker_restores_a_budget_that_it_never_used(erasable_store):
    url, erase_store = erasable_store
    record_spend(url, 0.7, make_account())
    idle = Worker(url, has_budgets=True)
    erase_store()
    idle.flush()
    assert (read_totals(url), read_status(url).lost_usd) == ((0.7, 0), {})
    assert "lost data" in str(idle.watcher.faults[0][1])


def test_spend_that_no_worker_saw_counts_against_each_account_of_its_budget(erasable_store):
    url, erase_store = erasable_store
    seen, unseen = make_account("tenants", key="seen"), make_account("tenants", key="unseen")
    record_spend(url, 0.7, unseen)
    survivors = [Worker(url), Worker(url)]
    for survivor in survivors:
        survivor.spend_usd(0.1, seen)
    for _ in range(2):  # A second loss must neither forget the first nor add to it.
        erase_store()
        for survivor in survivors:
            survivor.flush()
        assert read_status(url).lost_usd == {"tenants": 0.7}
    newcomer = Worker(url)
    newcomer.spend_usd(0.3, unseen)
    newcomer.spend_usd(1, make_account("other"))
    with pytest.raises(StoreDown, match=r"lost \$0\.7000 of the spend of budget 'tenants'.*reasoning-guard resume"):
        newcomer.reserve_usd(0.01, unseen)
    with pytest.raises(RefusedError):
        newcomer.reserve_usd(0.81, seen)

    assert "$0.7000 of tenants" in CliRunner().invoke(cli, ["status", url]).stdout
    assert "$0.7000 of tenants" in CliRunner().invoke(cli, ["resume", url]).stdout
    newcomer.spend_usd(0.7, unseen)
    assert (read_status(url).lost_usd, newcomer.get_totals(seen)) == ({}, (0.2, 0))
    assert "no lost spend" in CliRunner().invoke(cli, ["resume", url]).stdout


@pytest.fixture(params=["redis key", "redis flush", "sqlite deleted", "sqlite replaced"])
def detectable_loss(request, tmp_path):
    """A store's URL, and a function that loses its ledger in a way that a new worker can detect."""
    if request.param.startswith("redis"):
        server = request.getfixturevalue("private_redis")
        if request.param == "redis key":
            return server.url, lambda: server.client.delete("{reasoning_guard}:ledger")
        resume_budgets(url := f"{server.url}?if_empty=refuse")
        return url, server.client.flushall
    path = tmp_path / "guard.db"
    record_spend(f"sqlite:///{tmp_path}/other.db", 0, make_account())
    return f"sqlite:///{path}", path.unlink if "deleted" in request.param else lambda: (tmp_path / "other.db").replace(
        path
    )


def test_a_loss_of_unknown_size_blocks_the_current_periods_until_resumed(detectable_loss, set_clock):
    url, lose_ledger = detectable_loss
    set_clock(datetime(2100, 1, 31, tzinfo=UTC))
    record_spend(url, 0.5, make_account())
    lose_ledger()
    worker = Worker(url)
    with pytest.raises(StoreDown, match="lost an unknown amount"):
        worker.reserve_usd(0.01)
    assert read_status(url).has_unknown_loss

    set_clock(datetime(2100, 2, 1, tzinfo=UTC))
    worker.spend_usd(0.01)
    set_clock(datetime(2100, 1, 31, tzinfo=UTC))
    with pytest.raises(StoreDown):
        worker.reserve_usd(0.01)
    assert resume_budgets(url).has_unknown_loss
    worker.spend_usd(0.01)
    Worker(url).spend_usd(0.01)


def test_budgets_can_be_resumed_before_any_worker_starts(detectable_loss):
    url, lose_ledger = detectable_loss
    record_spend(url, 0.5, make_account())
    lose_ledger()
    assert "unknown amount" in CliRunner().invoke(cli, ["resume", url]).stdout
    Worker(url).spend_usd(1)


def test_a_running_worker_resolves_a_loss_that_a_new_worker_detected(detectable_loss):
    url, lose_ledger = detectable_loss
    survivor = Worker(url)
    survivor.spend_usd(0.5)
    survivor.ledger._store.close()  # So that the WAL is not applied to another file.
    lose_ledger()
    newcomer = Worker(url)
    with pytest.raises(StoreDown):
        newcomer.reserve_usd(0.01)
    survivor.flush()
    newcomer.spend_usd(0.25)
    assert read_totals(url) == (0.75, 0)


def test_deleting_any_one_redis_key_changes_no_balance(private_redis):
    worker = Worker(url := private_redis.url)
    worker.adjust_account(limit=to_nanos(9))
    for count, key in enumerate(private_redis.client.keys(), 1):
        reservation = worker.reserve_usd(0.5)
        private_redis.client.delete(key)
        worker.submit_settlement(reservation, 0.25)
        worker.flush()
        assert (read_totals(url), worker.adjust_account().available) == ((count / 4, 0), to_nanos(9 - count / 4))
    assert count == 3


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl", "allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_eviction_never_resets_spend(private_redis, policy):
    worker, client = Worker(private_redis.url), private_redis.client
    worker.spend_usd(0.6)
    pipeline = client.pipeline(transaction=False).config_set("maxmemory-policy", policy)
    pipeline.config_set("maxmemory-eviction-tenacity", 100).config_set("maxmemory", 1).ping()
    pipeline.config_set("maxmemory", 0).execute()
    assert client.exists("{reasoning_guard}:ledger") == policy.startswith("volatile")
    worker.flush()
    with pytest.raises(RefusedError):
        worker.reserve_usd(0.41)
    worker.spend_usd(0.4)


@pytest.mark.parametrize("method", ["backup", "rename", "unlink"])
def test_a_sqlite_file_is_replaced_under_a_running_worker(tmp_path, method):
    path, backup_path, accounts = tmp_path / "guard.db", tmp_path / "backup.db", [make_account(), make_account("other")]
    worker = Worker(url := f"sqlite:///{path}")
    # The padding puts the two accounts on different pages, so that the WAL has only one of them.
    worker.spend_usd(0.125, *accounts, *(make_account("padding", key=str(index)) for index in range(300)))
    stale_reservation = worker.reserve_usd(0.125, *accounts)
    with closing(sqlite3.connect(backup_path)) as backup, closing(sqlite3.connect(path)) as live:
        live.backup(backup)
        worker.submit_settlement(stale_reservation, 0.125)
        worker.spend_usd(0.25, *accounts)
        live.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        worker.spend_usd(0.125, accounts[0])
        if method == "backup":
            backup.backup(live)
    if method != "backup":  # The -wal and -shm files stay.
        backup_path.replace(path) if method == "rename" else path.unlink()
    worker.flush()
    # A rename mixes the backup's pages with the WAL's, so a reservation in the backup has no hold that releases it.
    stale_usd = 0.125 if method == "rename" else 0
    assert [read_totals(url, account.name) for account in accounts] == [(0.625, 0), (0.5, stale_usd)]
    assert read_status(url).lost_usd == {}


@pytest.mark.parametrize("on_store_down", ["refuse", "allow"])
def test_on_store_down_decides_a_call_whose_budget_has_lost_spend(tmp_path, on_store_down):
    record_spend(url := f"sqlite:///{tmp_path}/guard.db", 0.5, make_account())
    (tmp_path / "guard.db").unlink()
    rig = Rig(budget={"usd": 9, "per": "day", "on_store_down": on_store_down})
    client = rig.new_client(store=url)
    balance = client.budgets.get("defaults")
    assert (balance.lost, balance.left) == (math.inf, 0)
    if on_store_down == "allow":
        assert "budget_skipped" in [change.cause for change in report(rig.ask(client=client)).changes]
    else:
        with pytest.raises(BudgetExceededError, match="reasoning-guard resume") as refusal:
            rig.ask(client=client)
        assert (refusal.value.cause, rig.model.bill.calls) == ("store_down", 0)


def test_a_new_redis_ledger_is_logged(private_redis, caplog):
    for _ in range(2):
        Worker(private_redis.url).spend_usd(0.1)
    assert caplog.text.count("Started an empty ledger") == 1
