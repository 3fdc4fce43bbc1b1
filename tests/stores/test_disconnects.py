"""A connection to Redis drops before or after the server runs a command. The command takes effect once."""

import pytest
import redis

from reasoning_guard.stores.accounts import to_nanos
from reasoning_guard.stores.entries import JobLookup, JobUpdate
from reasoning_guard.stores.status import read_status
from tests.stores.helpers import KEY, RefusedError, Worker, make_account


@pytest.fixture(params=["request", "response"])
def worker(request, private_redis, monkeypatch):
    """Every operation loses its first request or its first response."""
    worker, evalsha, attempted = Worker(private_redis.url), redis.Redis.evalsha, set()

    def drop_first_attempt(client, *arguments):
        if arguments in attempted or "upgrade_format" in arguments:
            attempted.discard(arguments)
            return evalsha(client, *arguments)
        attempted.add(arguments)
        if request.param == "response":
            evalsha(client, *arguments)
        raise redis.ConnectionError("Connection reset by peer")

    monkeypatch.setattr(redis.Redis, "evalsha", drop_first_attempt)
    return worker


def test_reservations_costs_and_credits_are_applied_once(worker):
    worker.spend_usd(0.25)
    assert worker.reserve_usd(0.5).amount == to_nanos(0.5)
    with pytest.raises(RefusedError):
        worker.reserve_usd(0.5)
    assert worker.adjust_account(credit=2).credit == to_nanos(2)
    assert (worker.get_totals(), worker.watcher.faults) == ((0.25, 0.5), [])


def test_a_job_is_claimed_by_the_worker_whose_connection_dropped(worker):
    worker.run_entry(JobUpdate("job", (make_account(),), payload="payload"))
    lookups = [worker.run_entry(JobLookup("job", should_claim=True)) for _ in range(2)]
    assert [(lookup.payload, lookup.was_claimed) for lookup in lookups] == [("payload", False), ("payload", True)]


def test_samples_and_edits_are_applied_once(worker, private_redis):
    worker.get_history(KEY).add(7)
    worker.edit_document("key", lambda value: value + b"x")
    worker.flush()
    status = read_status(private_redis.url)
    assert (status.histories, status.documents, worker.watcher.faults) == ({KEY: (7,)}, {"key": b"x"}, [])


def test_a_data_loss_is_detected_even_if_the_first_response_is_dropped(worker, private_redis):
    worker.spend_usd(0.25)
    snapshot = private_redis.client.dump("{reasoning_guard}:ledger")
    worker.spend_usd(0.25)
    private_redis.client.restore("{reasoning_guard}:ledger", 0, snapshot, replace=True)
    worker.flush()
    assert worker.get_totals() == (0.5, 0)
