"""A SQLite store and a Redis store that 0.2.0 wrote keep their histories, accounts, pending call and shadow study."""

import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pytest

from reasoning_guard import BudgetExceededError, report, scope
from reasoning_guard.stores.sync_worker import flush_workers
from tests.released.compatibility import FIXTURES, MODEL, RECORDING, assert_contains, run_json_command
from tests.servers import need_program, redis_server, wait_until


@pytest.fixture(params=["sqlite", "redis"])
def backend(request):
    return request.param


@pytest.fixture
def store_url(backend, restore_sqlite, clock_offset_s):
    if backend == "sqlite":
        yield f"sqlite:///{restore_sqlite('store.sql', 'store.db')}"
        return
    with redis_server() as redis:
        command = [need_program("redis-cli"), "-s", redis.socket]
        subprocess.run(command, input=(FIXTURES / "store.redis").read_bytes(), capture_output=True, check=True)
        # Redis expires idle entries by its own clock, so their timestamps in microseconds are moved up to it.
        for key in redis.client.keys("*stamps"):
            for member in redis.client.zrange(key, 0, -1):
                redis.client.zincrby(key, clock_offset_s * 10**6, member)
        yield f"unix://{redis.socket}"


def get_balance(client, *account):
    balance = client.budgets.get(*account)
    return pytest.approx((balance.limit, balance.credit, balance.spent, balance.held))


def test_status_shows_the_histories_accounts_and_study(store_url, backend):
    status = run_json_command("status", store_url)
    history = {"host": "127.0.0.1:9/v1", "route": "chat", "model": MODEL, "effort": "low"}
    assert_contains(status["floors"][0], history | {"replies": 5, "cut": 1, "p95": 3010})
    assert [(row["route"], row["effort"], row["p95"]) for row in status["floors"][1:3]] == [
        ("triage", "high", 904),
        ("triage", "low", 204),
    ]
    columns = ("name", "key", "period", "spent_usd", "reserved_usd", "limit_usd")
    assert [tuple(row[column] for column in columns) for row in status["budgets"]] == [
        ("chat", None, "2027-01-08", 0.1464, 0, 20),
        ("customers", None, "2027-01", 0.0053, 0, 5),
        ("customers", "acme", "2027-01", 0.0406, 0.060162, 7),
        ("customers", "globex", "2027-01", 0.1005, 0, 0.75),
    ]
    study = {"route": "triage", "api": "responses", "own": {"model": MODEL, "effort": "high"}, "tolerance": 0.15}
    adopted = {"candidate": {"effort": "low"}, "verdict": "within_tolerance", "is_adopted": True, "compared": 32}
    unproven = {"candidate": {"effort": "medium"}, "is_adopted": False, "compared": {"sqlite": 3, "redis": 6}[backend]}
    assert_contains(
        status["shadows"],
        [
            study | adopted | {"gap": 0, "own_agreement": 1, "cost_ratio": 0.22902444},
            study | unproven | {"gap": 1, "own_agreement": 1, "cost_ratio": 0.56066946},
        ],
    )


def test_the_accounts_keep_their_balances_and_take_new_spend(store_url, open_client):
    client = open_client(store_url)
    assert get_balance(client, "customers", "acme") == (7, 2, 0.0406, 0.060162)
    assert get_balance(client, "customers", "globex") == (0.75, 0, 0.1005, 0)
    assert get_balance(client, "customers") == (5, 0, 0.0053, 0)
    assert get_balance(client, "chat") == (20, 0, 0.1464, 0)
    assert client.budgets.get("customers", "acme").resets_at == datetime(2027, 2, 1, tzinfo=UTC)

    options = {"model": MODEL, "input": "Hello", "max_output_tokens": 60_000}
    with scope(tenant="globex"):
        client.route("nightly").responses.create(**options)
        with pytest.raises(BudgetExceededError) as refusal:
            client.route("nightly").responses.create(**options)
    assert (refusal.value.key, refusal.value.limit_usd) == ("globex", 0.75)
    assert get_balance(client, "customers", "globex") == (0.75, 0, 0.1005 + 0.3003, 0)


def test_the_pending_background_call_is_settled_once(store_url, backend, open_client):
    (response_path,) = RECORDING[backend]
    published_reports = []
    for _ in range(2):
        client = open_client(store_url, on_call=published_reports.append)
        call = report(client.responses.retrieve(response_path.rpartition("/")[2]))
        assert get_balance(client, "customers", "acme") == (7, 2, 0.0406 + 0.0403, 0)
        assert (call.route, call.model, call.api, call.tags) == ("research", MODEL, "responses", {"tenant": "acme"})
        assert (call.asked_cap, call.attempts[0].cap, call.floor) == (5000, 6000, 25_000)
        assert (call.outcome, call.cost_usd) == ("completed", pytest.approx(0.0403))
        assert RECORDING["written_at"] - 60 < call.started_at < RECORDING["written_at"]
        (change,) = call.changes
        assert (change.cause, change.param) == ("cap_raised", "max_output_tokens")
        assert (change.before, change.after, change.applied) == (5000, 6000, True)
    assert len(published_reports) == 1


def test_the_adopted_setting_is_still_applied(store_url, open_client, server):
    client = open_client(store_url).route("triage")
    flush_workers()  # A new client reads the study in the background.
    response = client.responses.create(model=MODEL, input="triage", reasoning={"effort": "high"})
    client.wait_for_shadows()
    assert "setting_adopted" in [change.cause for change in report(response).changes]
    assert server.requests[0].effort == "low"


def test_a_study_with_an_unknown_key_is_reported_and_not_overwritten(restore_sqlite, open_client, caplog):
    path = restore_sqlite("store.sql", "store.db")
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        query = "SELECT lengths FROM documents"
        document = database.execute(query).fetchone()[0].replace(b"is_proven", b"is_verified")
        database.execute("UPDATE documents SET lengths = ?", (document,))
        client = open_client(f"sqlite:///{path}")

        def is_reported():
            response = client.route("triage").responses.create(model=MODEL, input="Hi", reasoning={"effort": "high"})
            client.wait_for_shadows()
            assert (report(response).outcome, report(response).effort) == ("completed", "high")
            return "ValidationError" in caplog.text

        wait_until(is_reported)
        client.route("nightly").responses.create(model=MODEL, input="Hi", max_output_tokens=60_000)
        assert get_balance(client, "customers") == (5, 0, 0.0053 + 0.3003, 0)
        assert database.execute(query).fetchone() == (document,)
