"""A batch that the server will not take, or fails as a whole."""

import re

import pytest

from reasoning_guard import BatchError, BudgetExceededError
from reasoning_guard.batches.parts import MAX_EMPTY_SUBMISSIONS
from reasoning_guard.client.batches import SdkServer
from reasoning_guard.testing import StandIn, Turn
from tests.rig import MODELS

QUEUE_FULL = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached.", "line": None}]


class StatusError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


@pytest.fixture
def refuse(monkeypatch):
    def refuse(method, status, *, call=1):
        real, calls = getattr(SdkServer, method), []

        def refusing(*args):
            calls.append(args)
            if len(calls) == call:
                raise StatusError(status)
            return real(*args)

        monkeypatch.setattr(SdkServer, method, refusing)

    return refuse


@pytest.fixture
def fail(monkeypatch):
    """Fails the batches whose numbers are given, counting from 0, before they have run a line."""

    def fail(errors, numbers):
        real, seen = SdkServer.retrieve_batch, {}

        def retrieve_batch(server, batch_id):
            if seen.setdefault(batch_id, len(seen)) in numbers:
                return {"id": batch_id, "status": "failed", "errors": {"data": errors}}
            return real(server, batch_id)

        monkeypatch.setattr(SdkServer, "retrieve_batch", retrieve_batch)

    return fail


@pytest.mark.parametrize(
    ("method", "status"), [("create_batch", 400), ("create_batch", 429), ("upload_file", 413), ("upload_file", 500)]
)
def test_nothing_stays_reserved_for_a_batch_that_does_not_exist(rig, tmp_path, refuse, method, status):
    rig.with_budget(100, f"sqlite:///{tmp_path / 'guard.db'}")
    refuse(method, status)
    with pytest.raises(StatusError):
        rig.run_batch(rig.make_lines("plain"))
    assert (rig.account.held, rig.account.spent, rig.client.files.list().data) == (0, 0, [])
    rig.run_batch(wait=False)
    assert rig.account.held == pytest.approx(25_000 * 5e-6, rel=0.02)
    assert (rig.run_batch().cost_usd, rig.account.spent, rig.account.held) == (rig.billed_usd, rig.billed_usd, 0)


def test_a_batch_that_may_exist_stays_reserved(rig, refuse):
    refuse("create_batch", 500)
    with pytest.raises(StatusError):
        rig.with_budget(100).run_batch(rig.make_lines("plain"))
    assert rig.account.held == pytest.approx(25_000 * 5e-6, rel=0.02)
    assert (rig.run_batch().cost_usd, rig.account.spent, rig.account.held) == (rig.billed_usd, rig.billed_usd, 0)


def test_only_the_part_that_started_stays_reserved_and_the_other_is_checked_and_reserved_again(rig, tmp_path, refuse):
    store = f"sqlite:///{tmp_path / 'guard.db'}"
    refuse("create_batch", 400, call=2)
    with pytest.raises(StatusError):
        rig.with_budget(100, store).run_batch([rig.make_line("plain/0"), rig.make_line("plain/1", "chat")])
    assert rig.account.held == pytest.approx(25_000 * 5e-6, rel=0.02)
    with pytest.raises(BudgetExceededError):
        rig.with_budget(0.001, store).run_batch()
    rig.policy["defaults"] = {"max_cap": 300}
    assert [result.error for result in rig.with_budget(100, store).run_batch().results] == [None, None]
    assert (sorted(rig.caps), rig.account.spent, rig.account.held) == ([300, 25_000], rig.billed_usd, 0)


def test_each_line_that_the_server_names_gets_its_own_message_and_the_rest_keep_both_sends(rig, fail):
    fail([{"code": "one", "message": "First.", "line": 2}, {"code": "two", "message": "Second.", "line": 3}], [0])
    batch = rig.with_budget(100).run_batch(
        [rig.make_line("not sent", stream=True), *rig.make_lines("truncated", "plain", "plain")]
    )
    errors = [result.error for result in batch.results]
    assert [error and error.code for error in errors] == ["invalid_line", None, "one", "two"]
    assert [error.message.rpartition(" ")[2] for error in errors[2:]] == ["First.", "Second."]
    assert [attempt.outcome for attempt in batch.results[1].report.attempts] == ["empty", "completed"]
    assert (rig.sends, batch.progress.ended) == ({"truncated/0": 2}, 4)
    assert (rig.account.spent, rig.account.held) == (rig.billed_usd, 0)


def test_a_second_send_outlasts_a_fault_in_another_line(rig, fail):
    fail([{"code": "one", "message": "First.", "line": 1}], [1])
    results = rig.run_batch(rig.make_lines("expired", "expired")).results
    assert [result.error and result.error.code for result in results] == ["one", None]


def test_a_server_that_names_one_more_line_each_time_is_not_tried_forever(rig, fail):
    fail([{"code": "one", "message": "First.", "line": 1}], range(100))
    results = rig.run_batch(rig.make_lines(*["plain"] * (MAX_EMPTY_SUBMISSIONS + 2))).results
    assert [result.error.code for result in results] == ["one"] * MAX_EMPTY_SUBMISSIONS + ["batch_failed"] * 2


def test_a_fault_of_the_whole_batch_ends_the_lines_that_are_not_named(rig, fail):
    fail([{"code": "one", "message": "First.", "line": 1}, {"code": "all", "message": "No.", "line": None}], [0])
    results = rig.run_batch(rig.make_lines("plain", "plain")).results
    assert ([result.error.code for result in results], len(rig.model.batches)) == (["one", "all"], 1)


def test_a_full_queue_is_tried_at_a_later_poll_and_leaves_the_retry(rig, fail):
    fail(QUEUE_FULL, [0, 1])
    lines = rig.with_budget(100).make_lines("truncated")
    for looks in (1, 2):
        batch = rig.run_batch(lines, wait=False)
        assert (batch.done, len(rig.model.batches), rig.account.held) == (False, looks, 0)
    (result,) = rig.run_batch().results
    assert [attempt.outcome for attempt in result.report.attempts] == ["empty", "completed"]
    assert (rig.account.spent, rig.account.held) == (rig.billed_usd, 0)


def test_a_queue_that_stays_full_ends_the_lines(rig, fail):
    fail(QUEUE_FULL, range(100))
    (result,) = rig.run_batch(rig.make_lines("plain")).results
    assert (result.error.code, len(rig.model.batches)) == ("token_limit_exceeded", MAX_EMPTY_SUBMISSIONS)


def test_a_part_waits_for_those_that_fill_the_queue(rig, fail):
    fail(QUEUE_FULL, [1])
    rig.run_batch([rig.make_line("plain/0"), rig.make_line("plain/1", "chat")], wait=False)
    rig.run_batch(wait=False)
    assert len(rig.model.batches) == 2
    assert ([result.error for result in rig.run_batch().results], len(rig.model.batches)) == ([None, None], 3)


def limit_queue(rig, max_queued_tokens):
    rig.model = StandIn(Turn(thinking=100), models=MODELS, max_queued_tokens=max_queued_tokens)
    rig.client = rig.new_client()


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_part_above_the_queue_limit_is_split(rig, monkeypatch, is_stated):
    if not is_stated:
        monkeypatch.setattr("reasoning_guard.batches.queue_limit._STATED_LIMIT", re.compile("^$"))
    limit_queue(rig, 10_000)
    batch = rig.run_batch(rig.make_lines(*["plain"] * 60, instructions="word " * 800, max_output_tokens=30_000))
    assert ([result.error for result in batch.results], len(rig.model.requests)) == ([None] * 60, 60)
    if is_stated:
        assert [each["status"] for each in rig.model.batches].count("failed") == 1
    assert rig.client.files.list().data == []


def test_only_a_line_that_exceeds_the_queue_limit_by_itself_fails(rig):
    limit_queue(rig, 1000)
    long_lines = [rig.make_line(f"long/{index}", instructions="word " * 2000) for index in range(2)]
    batch = rig.run_batch([*long_lines, *rig.make_lines(*["plain"] * 3)])
    assert [result.error and result.error.code for result in batch.results] == ["token_limit_exceeded"] * 2 + [None] * 3


def test_a_queue_that_stays_full_leaves_the_other_lines_pending(rig, fail):
    fail(QUEUE_FULL, refused_batches := [*range(100)])
    with pytest.raises(BatchError, match="Resume the batch later"):
        rig.run_batch(rig.make_lines(*["plain"] * 4))
    refused_batches.clear()
    assert [result.error for result in rig.run_batch().results].count(None) == 3


def test_a_file_that_could_not_be_deleted_is_deleted_by_the_next_call(rig, refuse):
    refuse("delete_file", 500)
    assert rig.run_batch(rig.make_lines("plain", "rejected")).done
    assert len(rig.client.files.list().data) == 1
    assert (rig.run_batch().done, rig.client.files.list().data) == (True, [])


def test_an_output_file_that_could_not_be_read_stays_on_the_server(rig, monkeypatch):
    monkeypatch.setattr(SdkServer, "download_file", lambda _, file_id, path: path.write_text("<html>"))
    assert rig.run_batch(rig.make_lines("plain")).results[0].error.code == "batch_completed"
    assert [file.purpose for file in rig.client.files.list()] == ["batch_output"]
