"""A batch that 0.2.0 stopped in either round, or finished, resumes with no line sent or charged twice."""

import pytest

from reasoning_guard import BatchError


@pytest.fixture
def restore_batch(open_client, restore_sqlite):
    def restore(state, **options):
        client = open_client(f"sqlite:///{restore_sqlite(f'batch_{state}_store.sql', 'store.db')}", **options)
        return client, restore_sqlite(f"batch_{state}.sql", "batch/batch.db").parent

    return restore


@pytest.mark.parametrize(
    ("state", "spent_usd", "held_usd", "request_count", "report_count"),
    [("round_1", 0, 0.375194, 1, 4), ("round_2", 0.13025, 0.300065, 0, 4), ("finished", 0.2804, 0, 0, 0)],
)
def test_the_batch_resumes(restore_batch, server, state, spent_usd, held_usd, request_count, report_count):
    published_reports = []
    client, batch_directory = restore_batch(state, on_call=published_reports.append)
    balance = client.budgets.get("customers", "acme")
    assert (balance.spent, balance.held) == (spent_usd, held_usd)

    batch = client.run_batch(folder=batch_directory, poll_seconds=0.001)

    balance = client.budgets.get("customers", "acme")
    assert (batch.cost_usd, balance.spent, balance.held) == pytest.approx((0.2804, 0.2804, 0))
    assert (len(server.requests), len(published_reports)) == (request_count, report_count)
    assert (batch.done, batch.progress.lines, batch.progress.ended, batch.progress.resubmitted) == (True, 4, 4, 1)
    (problem,) = batch.problems
    assert (problem.number, problem.custom_id, problem.code) == (3, "invalid", "unsupported_param")
    assert [
        (result.custom_id, result.error and result.error.code, result.response and result.response.output_text)
        for result in batch.results
    ] == [
        ("short", None, "after 1000"),
        ("long", None, "after 30000"),
        ("invalid", "unsupported_param", None),
        ("rejected", "invalid_request_error", None),
    ]
    reports = [result.report for result in batch.results]
    assert [call.cost_usd for call in reports] == pytest.approx([0.00515, 0.27525, 0, 0])
    assert [(call.route, call.tags) for call in reports] == [("nightly", {"tenant": "acme"})] * 4

    retried = reports[1]
    assert (retried.asked_cap, retried.floor, retried.wasted_tokens) == (500, 25_000, 25_000)
    assert (retried.usage.input_tokens, retried.usage.output_tokens) == (200, 55_010)
    assert [(attempt.outcome, attempt.cut, attempt.purpose, attempt.retry_of) for attempt in retried.attempts] == [
        ("empty", "cap", "ask", None),
        ("completed", None, "recover", "cut"),
    ]
    retry_cap = server.requests[0].cap if request_count else 60_000
    assert [attempt.cap for attempt in retried.attempts] == [25_000, retry_cap]
    assert [(change.cause, change.before, change.after) for change in retried.changes] == [
        ("cap_raised", 500, 25_000),
        ("cap_retried", 25_000, retry_cap),
    ]


def test_a_started_batch_rejects_another_route(restore_batch):
    client, batch_directory = restore_batch("round_1")
    with pytest.raises(BatchError, match="nightly"):
        client.route("chat").run_batch(folder=batch_directory, wait=False)
