"""Histories, samples and documents that workers share."""

import multiprocessing

import pytest

from reasoning_guard.history import WINDOW
from reasoning_guard.stores.base import MAX_HISTORIES, SampleBatch, encode_key
from reasoning_guard.stores.namespaces import MAX_COMMIT_ATTEMPTS, TOKEN_BUCKET_KEY, Documents, SampleKey
from reasoning_guard.stores.schema import encode_samples
from reasoning_guard.stores.status import read_status
from tests.servers import wait_until
from tests.stores.helpers import KEY, Worker, open_store, run_children


def commit_suffix(worker, suffix):
    worker.edit_document("key", lambda value: value + suffix)
    worker.flush()


def test_a_history_keeps_a_window(any_url):
    worker = Worker(any_url)
    for tokens in [9000] * 700 + [10] * (WINDOW + 100):
        worker.get_history(KEY).add(tokens)
    worker.flush()
    assert (worker.get_history(KEY).summary.count, worker.get_history(KEY).summary.mean) == (WINDOW, 10)


def test_histories_merge_and_a_new_worker_loads_them(url, background_sync):
    first, second = Worker(url), Worker(url)
    for _ in range(30):
        first.get_history(KEY).add(100)
        second.get_history(KEY).add(300, is_truncated=True)
    wait_until(lambda: first.get_history(KEY).summary.count == second.get_history(KEY).summary.count == 60)
    assert sorted(read_status(url).histories[KEY]) == [-300] * 30 + [100] * 30
    summary = Worker(url).get_history(KEY).summary
    assert (summary.count, summary.mean) == (60, 200)


def test_samples_are_shared_without_budgets_and_apart_from_lengths(url):
    worker, key = Worker(url), SampleKey("api.example", "triage", "reasoning")
    worker.get_samples(key).add(900)
    worker.flush()
    assert (Worker(url).get_samples(key).summary.longest, read_status(url).histories) == (900, {})


def test_a_store_bounds_its_samples_and_keys(url):
    worker = Worker(url)
    for index in range(MAX_HISTORIES + 150):
        worker.get_history(KEY._replace(route=str(index))).add(1)
        if index % 500 == 0:
            worker.flush()
    for tokens in range(WINDOW + 200):
        worker.get_history(KEY).add(tokens)
        if tokens == 600:
            worker.flush()
    worker.flush()
    histories = read_status(url).histories
    assert (len(histories), KEY._replace(route="0") in histories) == (MAX_HISTORIES, False)
    assert histories[KEY] == tuple(range(200, WINDOW + 200))


def test_redis_ignores_a_repeated_sample_batch(private_redis):
    with open_store(private_redis.url) as store:
        for _ in range(2):
            store.sync_page("lengths", SampleBatch("a", 1, {encode_key(KEY): encode_samples([7])}), 0)
    assert read_status(private_redis.url).histories == {KEY: (7,)}


def test_a_flush_commits_an_edit(any_url):
    commit_suffix(worker := Worker(any_url), b"a")
    assert (worker.read_document("key"), worker.read_document("other")) == (b"a", b"")


@pytest.mark.parametrize(("conflict_count", "expected_suffix"), [(3, b"a"), (MAX_COMMIT_ATTEMPTS, b"b")])
def test_a_conflicting_edit_is_retried_a_bounded_number_of_times(url, conflict_count, expected_suffix):
    worker, rival = Worker(url), Worker(url)

    def append_with_conflict(value):
        if len(value) < conflict_count:
            commit_suffix(rival, b"b")
        return value + b"a"

    worker.edit_document("key", append_with_conflict)
    worker.flush()
    assert worker.read_document("key").endswith(expected_suffix)
    worker.flush()
    assert read_status(url).documents == {"key": b"b" * conflict_count + b"a"}


def test_concurrent_processes_lose_no_edit_of_the_token_bucket(url):
    barrier = multiprocessing.get_context("fork").Barrier(6)

    def append_index(index):
        worker = Worker(url)
        for count in range(1, 6):
            barrier.wait(30)
            worker.edit_document(TOKEN_BUCKET_KEY, lambda value: value + bytes([index]))
            worker.flush()
            assert worker.read_document(TOKEN_BUCKET_KEY).count(index) == count

    run_children(append_index, 6)
    assert (len(Worker(url).read_document(TOKEN_BUCKET_KEY)), read_status(url).documents) == (30, {})


def test_an_edit_is_committed_after_the_store_rolls_back(private_redis):
    worker, client = Worker(private_redis.url), private_redis.client
    commit_suffix(worker, b"a")
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    commit_suffix(worker, b"b")
    worker.flush()
    for key, dump in snapshot.items():
        client.restore(key, 0, dump, replace=True)
    commit_suffix(worker, b"c")
    assert read_status(private_redis.url).documents == {"key": b"ac"}


def test_an_edit_whose_response_is_lost_applies_once(url, monkeypatch):
    documents = Documents()
    with open_store(url) as store:
        replace_document = store.replace_document
        documents.queue_edit("key", lambda value: value + b"a")
        with monkeypatch.context() as patch:
            patch.setattr(store, "replace_document", lambda *arguments: replace_document(*arguments) / 0)
            with pytest.raises(ZeroDivisionError):
                list(documents.sync_pages(store))
        documents.queue_edit("key", lambda value: value + b"b")
        list(documents.sync_pages(store))
    assert read_status(url).documents == {"key": b"ab"}


def test_an_edit_that_raises_is_a_fault_and_not_an_outage(url):
    worker = Worker(url)
    worker.edit_document("key", lambda value: 1 / 0)
    commit_suffix(worker, b"a")
    assert (worker.read_document("key"), worker.watcher.is_up) == (b"a", True)
    assert [type(error) for _, error in worker.watcher.faults] == [ZeroDivisionError]


def test_edits_apply_locally_during_an_outage_and_reach_the_store_later(tmp_path):
    worker = Worker(url := f"sqlite:///{tmp_path}/missing/guard.db")
    commit_suffix(worker, b"a")
    assert (worker.read_document("key"), worker.watcher.is_up) == (b"a", False)
    (tmp_path / "missing").mkdir()
    commit_suffix(worker, b"b")
    assert read_status(url).documents == {"key": b"ab"}
