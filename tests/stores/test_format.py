"""Frozen dumps of each stored format."""

import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from reasoning_guard.stores.accounts import Account, StoreDown
from reasoning_guard.stores.entries import JobLookup, JobUpdate
from reasoning_guard.stores.namespaces import SampleKey
from reasoning_guard.stores.schema import decode_account, encode_account
from reasoning_guard.stores.status import BudgetStatus, Status, read_status
from tests.servers import need_program
from tests.stores.helpers import KEY, RefusedError, Worker, make_account, make_batch, open_store, read_totals, run_sql

COSTS_KEY = SampleKey("api.example", "triage", "cost")
FORMAT_1_COSTS_KEY = '["api.example","triage","","cost"]'


@pytest.fixture(params=["sqlite", "redis"])
def load_dump(request, tmp_path, set_clock):
    """Loads a dump and then runs `sql` or `redis`. Returns its URL and a function that reads all its data."""
    set_clock(datetime(2100, 1, 1, tzinfo=UTC))

    def load(directory, sql="", redis=""):
        directory = Path(__file__).parent / directory
        if request.param == "sqlite":
            run_sql(tmp_path / "guard.db", (directory / "sqlite.sql").read_text() + sql)
            return f"sqlite:///{tmp_path}/guard.db", dump_sqlite
        server = request.getfixturevalue("private_redis")
        command = [need_program("redis-cli"), "-s", server.socket]
        subprocess.run(command, input=(directory / "redis.txt").read_text() + redis, text=True, check=True)
        server.client.config_set("rdbcompression", "no")
        return server.url, lambda: {key: server.client.dump(key) for key in sorted(server.client.keys())}

    def dump_sqlite():
        with closing(sqlite3.connect(tmp_path / "guard.db")) as db:
            return [*db.iterdump(), *db.execute("PRAGMA user_version")]

    return load


def test_format_1_is_read_as_it_is_and_migrated_on_first_writable_use(load_dump):
    url, dump_data = load_dump(
        "format_1",
        sql=f"INSERT INTO histories VALUES ('{FORMAT_1_COSTS_KEY}', 4102444800000001, X'09000000');",
        redis=f"""HSET {{reasoning_guard}}:lengths '{FORMAT_1_COSTS_KEY}' "\\x09\\x00\\x00\\x00"
            ZADD {{reasoning_guard}}:stamps 4102444800000001 '{FORMAT_1_COSTS_KEY}'\n""",
    )
    original_data = dump_data()
    expected = Status({KEY: (100, -300)}, [BudgetStatus("triage", "month", "2100-01", 0.3, 0.2, 1)])
    assert (read_status(url), dump_data()) == (expected, original_data)
    assert "idle" in str(original_data)

    worker = Worker(url)
    assert ("epoch" in str(dump_data()), read_status(url)) == (True, expected)
    assert (worker.get_history(KEY).summary.mean, worker.get_samples(COSTS_KEY).summary.longest) == (200, 9)
    with pytest.raises(RefusedError):
        worker.reserve_usd(0.51)
    worker.get_history(KEY).add(7)
    worker.spend_usd(0.5)
    assert (read_totals(url), read_status(url).histories) == ((0.8, 0.2), {KEY: (100, -300, 7)})
    assert "idle" not in str(dump_data())


def test_format_2_is_read_as_it_is_and_its_migration_counts_the_totals(load_dump):
    url, dump_data = load_dump("format_2")
    original_data, status = dump_data(), read_status(url)
    assert [(budget.spent_usd, budget.limit_usd) for budget in status.budgets] == [(0.08, 3.5), (0.3, 1)]
    assert dump_data() == original_data
    with open_store(url) as store:
        totals = store.apply_batch(make_batch("new", 1, is_heartbeat=True)).totals
    assert totals == {"2100-01\x1ftenants": 80_000_000, "2100-01\x1ftriage": 300_000_000}
    assert read_status(url) == status


def test_the_lost_spend_in_format_3_is_read(load_dump):
    url, _ = load_dump("format_3")
    assert read_status(url).lost_usd == {"partial": 0.25}


@pytest.mark.parametrize("directory", ["format_2", "format_3"])
def test_every_field_is_read(load_dump, directory):
    url, _ = load_dump(directory)
    worker, acme = Worker(url), make_account("tenants", 2, "acme")
    assert (read_status(url).histories, worker.get_samples(COSTS_KEY).summary.longest) == ({KEY: (100, -300)}, 9)
    assert worker.read_document("study") == b'{"compared":3}'
    balance = worker.adjust_account()
    assert (worker.get_totals(), balance.reserved_extra, balance.restored) == ((0.3, 0.2), 50_000_000, 50_000_000)
    balance = worker.adjust_account(acme)
    assert (worker.get_totals(acme), balance.credit, balance.limit_override) == ((0.08, 0.6), 500_000_000, 3 * 10**9)
    assert [budget.limit_usd for budget in read_status(url).budgets] == [3.5, 1]

    lookups = [worker.run_entry(JobLookup(job_id, should_claim=True)) for job_id in ("open job", "ended job")]
    assert [(lookup.payload, lookup.was_claimed) for lookup in lookups] == [("payload", False), ("done", True)]
    worker.run_entry(JobUpdate("open job", (acme,), cost=0))
    with open_store(url) as store:
        store.apply_batch(make_batch("live", 2, released_ids=[7]))
    assert (worker.get_totals(), worker.get_totals(acme)) == ((0.3, 0), (0.08, 0))
    assert worker.adjust_account().reserved_extra == 0


def test_a_hold_in_format_2_is_charged_its_estimate_when_its_lease_expires(load_dump):
    url, _ = load_dump(
        "format_2", sql="UPDATE workers SET lease_end = 0;", redis="ZADD {reasoning_guard}:leases 0 live\n"
    )
    worker = Worker(url, has_budgets=True)
    assert worker.get_totals() == (pytest.approx(0.3 + 0.02 + 3 * 0.001), 0)


def test_a_format_2_file_without_a_documents_table_gets_one(tmp_path):
    script = (Path(__file__).parent / "format_2/sqlite.sql").read_text()
    run_sql(tmp_path / "guard.db", script + "DROP TABLE documents;")
    url = f"sqlite:///{tmp_path}/guard.db"
    assert read_status(url).documents == {}
    worker = Worker(url)
    worker.edit_document("key", lambda _: b"value")
    worker.flush()
    assert read_status(url).documents == {"key": b"value"}


def test_an_account_is_stored_as_period_name_key_and_limit():
    account = Account(period="2100-01", name="tenants", key="acme", limit=5)
    assert encode_account(account) == ("2100-01", "tenants", "acme", 5)
    assert decode_account(["2100-01", "tenants", "acme", 5]) == account


def test_a_newer_format_is_not_modified(load_dump):
    url, dump_data = load_dump("format_3", sql="PRAGMA user_version = 4;", redis="SET {reasoning_guard}:format 4\n")
    original_data = dump_data()
    worker = Worker(url)
    worker.get_history(KEY).add(7)
    worker.flush()
    for use_store in (lambda: worker.reserve_usd(0.1), lambda: read_status(url)):
        with pytest.raises(StoreDown, match=r"in format 4 .* supports format 3"):
            use_store()
    assert (dump_data(), worker.watcher.is_up) == (original_data, False)


def test_another_programs_database_is_not_modified(tmp_path):
    run_sql(path := tmp_path / "app.db", "CREATE TABLE orders (id)")
    original_bytes = path.read_bytes()
    with pytest.raises(StoreDown, match="another program's tables"):
        Worker(f"sqlite:///{path}").reserve_usd(0.1)
    assert path.read_bytes() == original_bytes
