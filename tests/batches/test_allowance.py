"""A batch's increases and retries draw on the token bucket."""

import pytest

from reasoning_guard.limiters.token_bucket import MAX_ROUTE_DEBT
from reasoning_guard.testing import Turn
from tests.batches.conftest import TURNS


@pytest.fixture(autouse=True)
def _add_long_turns(monkeypatch):
    monkeypatch.setitem(TURNS, "long", [Turn(thinking=3000)])
    monkeypatch.setitem(TURNS, "very long", [Turn(thinking=30_000)])


def get_part_sizes(rig):
    return [batch["request_counts"]["total"] for batch in rig.model.batches]


def get_available_tokens(client):
    guard = client._dispatcher.guard
    return guard.shared.token_bucket.read_balances(guard.store).get_available("default")


def test_a_route_with_no_history_learns_from_a_small_first_part(rig):
    batch = rig.run_batch(rig.make_lines(*["long"] * 200))
    assert ([result.error for result in batch.results], rig.model.bill.cut_tokens) == ([None] * 200, 0)
    assert (get_part_sizes(rig)[0], len(rig.model.batches)) == (5, 3)
    assert max(rig.caps[5:]) < 10_000
    assert get_available_tokens(rig.client) == pytest.approx(
        MAX_ROUTE_DEBT + rig.model.bill.output_tokens / 10, abs=200
    )


@pytest.mark.parametrize("cap", [None, 30_000])
def test_lines_that_need_no_increase_are_sent_together(rig, cap):
    rig.run_batch(rig.make_lines(*["long"] * 50, max_output_tokens=cap))
    assert (get_part_sizes(rig), set(rig.caps)) == ([50], {cap})


def build_history(rig):
    for _ in range(50):
        rig.client.responses.create(model="r-old", input="long", max_output_tokens=1000)


@pytest.mark.parametrize(("line_count", "part_count"), [(20, 1), (100, 2)])
def test_a_route_with_a_history_sends_one_part_if_the_bucket_covers_it(rig, line_count, part_count):
    build_history(rig)
    batch = rig.run_batch(rig.make_lines(*["long"] * line_count))
    assert (len(rig.model.batches), [result.error for result in batch.results]) == (part_count, [None] * line_count)


def test_lines_that_never_finish_do_not_spend_the_routes_rescue_credit(rig):
    build_history(rig)
    earlier_tokens = rig.model.bill.output_tokens
    rig.run_batch(rig.make_lines(*["always truncated"] * 200))
    lost_tokens = rig.model.bill.output_tokens - earlier_tokens - 200 * 1000
    assert MAX_ROUTE_DEBT / 2 < lost_tokens <= MAX_ROUTE_DEBT + earlier_tokens / 10


def test_a_retry_shows_the_cap_if_the_whole_first_part_is_truncated(rig):
    batch = rig.run_batch(rig.make_lines(*["very long"] * 30))
    assert ([result.error for result in batch.results], get_part_sizes(rig)[:2]) == ([None] * 30, [5, 1])


@pytest.mark.parametrize("short_count", [0, 10])
@pytest.mark.parametrize("has_one_process", [True, False])
def test_lines_that_never_finish_lose_no_more_than_the_bucket(rig, short_count, has_one_process):
    batch = rig.run_batch(rig.make_lines(*["plain"] * short_count, *["always truncated"] * 100), wait=False)
    while not batch.done:
        batch = rig.run_batch(client=rig.client if has_one_process else rig.new_client(), wait=False)
    assert rig.model.bill.cut_tokens <= 100 * 1000 + MAX_ROUTE_DEBT + short_count * 11
    assert len(rig.sends) == 100 + short_count
    assert any("limited by the route's retry_allowance" in result.error.message for result in batch.results[-100:])


def test_batches_and_live_calls_share_one_bucket(rig, tmp_path):
    store = f"sqlite:///{tmp_path / 'guard.db'}"
    for index in range(4):
        client = rig.new_client(store=store)
        client.run_batch(rig.make_lines(*["always truncated"] * 10), folder=tmp_path / str(index), poll_seconds=0)
    lost_tokens = rig.model.bill.cut_tokens - 40 * 1000
    assert MAX_ROUTE_DEBT / 2 < lost_tokens <= MAX_ROUTE_DEBT
    assert get_available_tokens(client) == pytest.approx(MAX_ROUTE_DEBT - lost_tokens, abs=1000)


def test_retries_that_do_not_fit_together_are_sent_in_stages(new_rig):
    rig = new_rig(retry_allowance=0, max_cap=60_000)
    batch = rig.run_batch(rig.make_lines(*["truncated"] * 8, "plain", max_output_tokens=30_000))
    assert ([result.error for result in batch.results], get_part_sizes(rig)) == ([None] * 9, [9, 2, 2, 2, 2])
