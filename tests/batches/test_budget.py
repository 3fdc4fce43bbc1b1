"""A batch under a budget, and under a scope's ceiling."""

import shutil
import sqlite3
from unittest.mock import Mock

import pytest

from reasoning_guard import BatchError, BudgetExceededError, scope
from reasoning_guard.stores.sqlite import SqliteStore
from tests.servers import wait_until

APPLY_BATCH = SqliteStore.apply_batch


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path / 'guard.db'}"


def test_it_is_reserved_while_it_runs_and_settled_once(rig, store):
    rig.with_budget(100, store).run_batch(rig.make_lines("plain", "truncated"), wait=False)
    held = rig.account.held
    assert held == pytest.approx(2 * rig.caps[0] * 5e-6, rel=0.02)
    rig.run_batch(wait=False)
    assert (rig.account.held, rig.account.spent) == (held, 0)
    rig.run_batch()
    rig.run_batch()
    assert (rig.account.held, rig.account.spent) == (0, rig.billed_usd)


def test_one_that_does_not_fit_is_refused_before_any_upload_and_can_be_resumed(rig, store):
    rig.with_budget(0.009, store)
    with pytest.raises(BudgetExceededError) as refusal:
        rig.run_batch(rig.make_lines("plain", "plain"))
    assert (refusal.value.cause, rig.account.held, rig.client.files.list().data) == ("budget_spent", 0, [])
    rig.client.budgets.credit("company", usd=1)
    assert rig.run_batch().cost_usd == rig.account.spent == rig.billed_usd


def test_a_tight_budget_lowers_the_increases_and_stops_the_second_round(rig):
    batch = rig.with_budget(0.04).run_batch(rig.make_lines("always truncated", "always truncated"))
    assert [1000 < cap < 2000 for cap in rig.caps[:2]] == [True, True]
    assert any("the budget cannot cover it" in result.error.message for result in batch.results)
    assert rig.account.spent <= 0.04
    assert (rig.account.held, rig.account.spent) == (0, rig.billed_usd)


def test_a_model_with_no_price_is_refused_by_a_budget_and_otherwise_has_no_cost(rig):
    lines, free = rig.make_lines("plain", model="in-house"), rig.client
    with pytest.raises(BudgetExceededError) as refusal:
        rig.with_budget(1).run_batch(lines)
    assert refusal.value.cause == "budget_unpriced"
    assert rig.run_batch(client=free).cost_usd is None


def test_a_line_of_unknown_cost_is_charged_its_cap_and_says_so(rig):
    (result,) = rig.with_budget(100).run_batch(rig.make_lines("no usage")).results
    assert rig.account.spent == pytest.approx(rig.caps[0] * 5e-6, rel=0.02)
    assert result.report.estimated_cost_usd == pytest.approx(rig.account.spent)


def test_max_usd_refuses_a_batch(rig):
    with scope(max_usd=0.001), pytest.raises(BudgetExceededError):
        rig.run_batch(rig.make_lines("plain"))
    assert rig.model.batches == []


def test_max_usd_is_reserved_between_polls_and_released_at_the_end(rig):
    def refusal():
        with pytest.raises(BudgetExceededError) as caught:
            rig.ask(input="word " * 10**6)
        return caught.value

    with scope(max_usd=1):
        rig.run_batch(rig.make_lines("plain"), wait=False)
        assert refusal().held_usd > 0
        rig.run_batch()
        assert (refusal().held_usd, refusal().spent_usd) == (0, rig.billed_usd)


@pytest.mark.parametrize("cap", [None, 1000, 19_000])
def test_a_batch_never_holds_more_than_half_of_an_account(rig, store, cap):
    accounts, lines = [], rig.with_budget(10, store).make_lines(*["plain"] * 100, max_output_tokens=cap)
    batch = rig.run_batch(lines, on_progress=lambda _: accounts.append(rig.account))
    assert all(account.held <= account.left for account in accounts)
    assert [result.error for result in batch.results] == [None] * 100
    assert (rig.account.held, rig.account.spent) == (0, rig.billed_usd)


def test_increases_leave_enough_for_the_lines_that_wait(rig):
    rig.run_batch(rig.make_lines(*["always truncated"] * 50), client=rig.client.scope(max_usd=0.6))
    assert (len(rig.sends), rig.caps[0]) == (50, 25_000)
    assert rig.billed_usd.expected <= 0.6


@pytest.mark.parametrize("kind", ["plain", "no usage"])
def test_the_next_batch_settles_one_whose_directory_was_deleted(rig, store, kind):
    rig.with_budget(10, store).run_batch(rig.make_lines(kind), wait=False)
    held_usd = rig.account.held
    shutil.rmtree(rig.directory)
    for _ in range(2):
        rig.client.batches.retrieve(rig.model.batches[0]["id"])
    batch = rig.run_batch(rig.make_lines("plain"))
    expected_usd = rig.billed_usd if kind == "plain" else pytest.approx(held_usd + batch.cost_usd)
    assert (rig.account.held, rig.account.spent) == (0, expected_usd)


def test_a_batch_that_another_has_settled_is_collected_and_not_charged_again(rig, store):
    rig.with_budget(10, store).run_batch(rig.make_lines("plain"), wait=False)
    for _ in range(2):
        rig.client.batches.retrieve(rig.model.batches[0]["id"])
    rig.client.run_batch(rig.make_lines("plain"), folder=rig.directory.with_name("other"), poll_seconds=0)
    assert rig.run_batch().results[0].response.output_text == "42"
    assert (rig.account.held, rig.account.spent) == (0, rig.billed_usd)


def create_batch(client, endpoint="/v1/responses"):
    file = client.files.create(file=b"{}", purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def test_batches_create_is_refused_under_a_budget_or_max_usd(rig):
    for client, name in ((rig.client.scope(max_usd=1), "scope"), (rig.with_budget(1).client, "company")):
        with pytest.raises(BudgetExceededError, match="run_batch") as refusal:
            create_batch(client)
        assert (refusal.value.cause, refusal.value.budget, rig.model.batches) == ("budget_unpriced", name, [])


def test_a_route_that_lines_can_match_keeps_its_budget(new_rig):
    rig = new_rig(routes={"old": {"match": {"model": "r-old"}, "budget": {"usd": 1, "per": "day"}}})
    with pytest.raises(BudgetExceededError):
        create_batch(rig.client)
    assert create_batch(rig.client.route("other")).status == "validating"
    with pytest.raises(BatchError, match="routes"):
        rig.run_batch([rig.make_line("plain/0"), rig.make_line("plain/1", model="r-new")])
    assert rig.run_batch(rig.make_lines("plain")).results[0].report.route == "old"
    assert rig.client.budgets.get("old").spent == rig.billed_usd


@pytest.mark.parametrize(("tags", "notice_count"), [({}, 1), ({"tenant": "acme"}, 0)])
def test_a_line_reports_a_missing_tag(rig, tags, notice_count):
    rig.policy["budgets"] = {"customers": {"usd": 10, "per": "month", "each": "tenant"}}
    (result,) = rig.run_batch(rig.make_lines("truncated"), client=rig.new_client().scope(**tags)).results
    assert [change.cause for change in result.report.changes].count("tag_missing") == notice_count


def test_a_started_batch_outlasts_an_outage_of_the_store(rig, tmp_path, monkeypatch):
    rig.with_budget(100, f"sqlite:///{tmp_path / 'guard.db'}").run_batch(rig.make_lines("plain"), wait=False)
    monkeypatch.setattr(SqliteStore, "apply_batch", Mock(side_effect=sqlite3.OperationalError("disk I/O error")))
    failed_polls = []

    def end_outage(progress):
        if progress.ended == progress.lines and not progress.done and not failed_polls:
            failed_polls.append(progress)
            monkeypatch.setattr(SqliteStore, "apply_batch", APPLY_BATCH)
            wait_until(lambda: not rig.client._guard.store.reporter.is_down)

    assert rig.run_batch(on_progress=end_outage).done
    assert (len(failed_polls), rig.account.held, rig.account.spent) == (1, 0, rig.billed_usd)
