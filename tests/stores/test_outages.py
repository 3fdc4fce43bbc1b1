import sqlite3
from contextlib import closing

import pytest

from reasoning_guard.stores import base, sync_worker
from reasoning_guard.stores.accounts import StoreDown
from reasoning_guard.stores.entries import JobUpdate, Settlement
from reasoning_guard.stores.status import read_status
from tests.servers import redis_cluster, wait_until
from tests.stores.helpers import (
    KEY,
    Worker,
    make_account,
    make_batch,
    make_reservation,
    open_store,
    read_totals,
    run_sql,
)

AGE_RECORDS = """for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  local record = cmsgpack.unpack(redis.call('HGET', KEYS[1], field))
  record[#record] = math.max(record[#record] - ARGV[1], 0)
  redis.call('HSET', KEYS[1], field, cmsgpack.pack(record))
end"""


def count_round_trips(server):
    return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def test_a_store_that_is_down_at_startup_is_used_once_it_is_up(tmp_path, background_sync):
    worker = Worker(url := f"sqlite:///{tmp_path}/missing/guard.db")
    worker.get_history(KEY).add(7)
    with pytest.raises(StoreDown, match=r"unable to open .*missing/guard\.db"):
        worker.reserve_usd(0.5)
    assert (worker.watcher.is_up, worker.watcher.faults[0][0]) == (False, "store")
    (tmp_path / "missing").mkdir()
    wait_until(lambda: worker.watcher.is_up)
    assert read_status(url).histories == {KEY: (7,)}


@pytest.mark.integration
def test_a_reservation_that_is_granted_after_the_driver_timed_out_is_released(private_redis, driver_timeout):
    worker = Worker(private_redis.url)
    with private_redis.frozen(), pytest.raises(StoreDown, match="Timeout"):
        worker.reserve_usd(0.5)
    wait_until(lambda: read_totals(private_redis.url) == (0, 0.5))  # Redis ran the script when it resumed.
    round_trip_count = count_round_trips(private_redis)
    with pytest.raises(StoreDown):
        worker.reserve_usd(0.5)
    assert count_round_trips(private_redis) == round_trip_count
    worker.flush()
    assert (read_totals(private_redis.url), worker.watcher.is_up) == ((0, 0), True)


def test_a_wait_times_out_even_if_the_driver_does_not(private_redis, monkeypatch):
    worker = Worker(private_redis.url)
    with private_redis.frozen(), monkeypatch.context() as patch:
        patch.setattr(sync_worker, "RESPONSE_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(StoreDown, match=r"no response in 0\.05 s"):
            worker.reserve_usd(0.5)
        assert worker.watcher.is_up is False
    worker.flush()
    assert (worker.watcher.is_up, worker.get_totals()) == (True, (0, 0))


def test_a_callers_timeout_does_not_mark_the_store_as_down(private_redis):
    worker = Worker(private_redis.url)
    expired, other = make_reservation(0.5), make_reservation(0.25)
    cancellation = Settlement(expired.accounts, 0, expired)
    with private_redis.frozen():
        for entry in (expired, cancellation):
            worker.ledger.submit_entry(entry)
            worker.ledger.wait_for_entry(entry, timeout_s=0.02)
            assert "timeout_s=0.02" in entry.outage
        worker.flush(timeout_s=0)
        worker.ledger.submit_entry(other)
    worker.ledger.wait_for_entry(other)
    assert (other.outage, worker.get_totals()) == (None, (0, 0.25))
    assert (worker.watcher.is_up, worker.watcher.faults) == (True, [])


def test_a_worker_restores_its_spend_and_reservations_after_redis_restarts_empty(private_redis):
    worker = Worker(url := private_redis.url)
    for _ in range(60):
        worker.get_history(KEY).add(100)
    worker.spend_usd(0.2)
    finished, _running = worker.reserve_usd(0.3), worker.reserve_usd(0.4)
    private_redis.kill()
    worker.submit_settlement(finished, 0.1)
    worker.get_history(KEY).add(100)
    worker.flush()
    assert worker.watcher.is_up is False
    private_redis.restart()
    worker.flush()
    assert (read_totals(url), read_status(url).histories) == ((0.3, 0.4), {KEY: (100,)})
    assert (worker.watcher.is_up, worker.get_history(KEY).summary.count) == (True, 61)


@pytest.mark.integration
def test_a_worker_follows_its_slot_when_the_cluster_node_in_its_url_fails(background_sync):
    with redis_cluster() as cluster:
        slot = cluster.nodes[0].client.cluster("KEYSLOT", "reasoning_guard")
        failed_node = cluster.nodes[slot * 3 // 16384]
        live_nodes = [node for node in cluster.nodes if node is not failed_node]
        worker = Worker(f"redis+cluster://127.0.0.1:{failed_node.port}")
        worker.spend_usd(0.25)
        failed_node.kill()
        wait_until(lambda: worker.watcher.is_up is False)
        for node in live_nodes:
            node.client.config_set("cluster-require-full-coverage", "no")
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", live_nodes[0].client.cluster("MYID"))
        wait_until(lambda: worker.watcher.is_up)
        assert read_totals(f"redis+cluster://127.0.0.1:{live_nodes[0].port}") == (0.25, 0)


def test_a_locked_sqlite_file_is_an_outage(tmp_path, monkeypatch):
    worker = Worker(f"sqlite:///{tmp_path}/guard.db")
    monkeypatch.setattr(base, "TIMEOUT_SECONDS", 0)
    with closing(sqlite3.connect(tmp_path / "guard.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreDown, match="locked"):
            worker.reserve_usd(0.5)
    worker.flush()
    assert worker.get_totals() == (0, 0)


def test_unchanged_keys_cause_no_traffic(private_redis):
    worker = Worker(private_redis.url)
    for index in range(500):
        worker.get_history(KEY._replace(route=str(index))).add(1)
    worker.flush()
    private_redis.client.config_resetstat()
    worker.flush()
    stats = private_redis.client.info("stats")
    assert stats["total_net_input_bytes"] + stats["total_net_output_bytes"] < 1000  # One request per namespace.


def test_a_call_takes_two_round_trips(private_redis):
    worker = Worker(private_redis.url)
    worker.spend_usd(0.05)
    private_redis.client.config_resetstat()
    for index in range(10):
        worker.spend_usd(0.05, make_account(), make_account("tenants", key=str(index)))
    assert count_round_trips(private_redis) == 20


def test_accounts_expire(private_redis, tmp_path):
    def age_records(day_count):
        private_redis.client.eval(AGE_RECORDS, 1, "{reasoning_guard}:ledger", day_count * 86_400)
        Worker(private_redis.url, has_budgets=True)
        return {field.partition(b":")[0] for field in private_redis.client.hkeys("{reasoning_guard}:ledger")}

    entries = {"costs": [(make_account().id, 5)], "reservations": [make_reservation(0.5)], "lease_seconds": 0}
    with open_store(private_redis.url) as store:
        store.apply_batch(make_batch("a", 1, job_updates=[JobUpdate("job", (make_account(),))], **entries))
        store.apply_batch(make_batch("a", 2, lease_seconds=0))
    assert age_records(1) == {b"header", b"worker", b"account", b"total", b"totals", b"job", b"hold", b"holds"}
    assert age_records(60) == {b"header", b"worker", b"account", b"total", b"totals", b"job"}
    assert age_records(2) == {b"header", b"worker"}

    worker = Worker(url := f"sqlite:///{tmp_path}/guard.db")
    worker.spend_usd(0.5)
    run_sql(tmp_path / "guard.db", "UPDATE accounts SET keep_until = keep_until - 62 * 86400 - 1")
    worker.flush()
    assert read_totals(url) is None
