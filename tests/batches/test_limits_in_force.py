"""What a batch keeps from the call that began it, and what it takes from the call that sends a line."""

import pytest

from reasoning_guard import BatchError, BudgetExceededError, route
from reasoning_guard.history import History

HIGH = {"reasoning": {"effort": "high"}}


def create_client(rig, **rules):
    rig.policy["defaults"] = rules
    return rig.new_client()


def test_the_directory_holds_both_rounds_to_the_max_usd_it_began_under(rig):
    rig.run_batch(rig.make_lines(*["always truncated"] * 4), client=rig.client.scope(max_usd=0.1), wait=False)
    batch = rig.run_batch(client=rig.new_client())
    assert (batch.cost_usd, len(rig.sends)) == (rig.billed_usd, 4)
    assert batch.cost_usd <= 0.1


def test_the_max_usd_is_what_the_scope_had_left(rig):
    client = rig.client.scope(max_usd=0.45)
    client.run_batch(rig.make_lines("always truncated"), folder=rig.directory.with_name("earlier"), poll_seconds=0)
    rig.run_batch([rig.make_line("always truncated/later")], client=client, wait=False)
    rig.run_batch(client=rig.new_client())
    assert sum(report.cost_usd for report in rig.reports) <= 0.45


def test_a_second_round_that_fits_the_max_usd_is_sent(rig):
    rig.run_batch(rig.make_lines("truncated"), client=rig.client.scope(max_usd=5), wait=False)
    assert rig.run_batch().results[0].error is None


@pytest.mark.parametrize("gives_lines", [True, False])
def test_a_directory_that_has_not_started_is_loaded_again(new_rig, gives_lines):
    rig = new_rig(routes={"cheap": {"max_effort": "low", "max_cap": 3000}})
    with pytest.raises(BudgetExceededError):
        rig.run_batch(rig.make_lines("plain", **HIGH), client=rig.client.scope(max_usd=0.001, tenant="x"))
    lines = [rig.make_line("plain/other", **HIGH)] if gives_lines else None
    (result,) = rig.run_batch(lines, client=rig.client.route("cheap").scope(max_usd=1, tenant="y")).results
    assert result.custom_id == ("plain/other" if gives_lines else "plain/0")
    assert (result.report.route, result.report.tags) == ("cheap", {"tenant": "y"})
    assert (rig.model.requests[0].effort, rig.caps) == ("low", [3000])


def test_a_bare_resume_of_one_that_has_not_started_keeps_its_max_usd(rig):
    for lines, client in ((rig.make_lines("plain"), rig.client.scope(max_usd=0.001)), (None, rig.client)):
        with pytest.raises(BudgetExceededError):
            rig.run_batch(lines, client=client)


@pytest.mark.parametrize(("kind", "max_cap"), [("expired", 3000), ("truncated", 30_000)])
def test_a_second_send_obeys_the_policy_now_in_force(rig, kind, max_cap):
    rig.run_batch(rig.make_lines(kind, **HIGH), wait=False)
    (result,) = rig.run_batch(client=create_client(rig, max_effort="low", max_cap=max_cap)).results
    sent = [(request.effort, request.cap) for request in rig.model.requests]
    assert sent == [("high", 25_000), ("low", max_cap)] == [(a.effort, a.cap) for a in result.report.attempts]


def test_a_line_that_the_policy_now_refuses_is_not_sent_again(rig):
    rig.run_batch(
        rig.make_lines("expired", temperature=0.5), client=create_client(rig, on_invalid="repair"), wait=False
    )
    (result,) = rig.run_batch(client=create_client(rig)).results
    assert (result.error.code, len(rig.model.batches)) == ("unsupported_param", 1)


def test_a_started_batch_refuses_another_route_or_other_tags(rig):
    rig.run_batch(rig.make_lines("plain"), client=rig.client.route("nightly").scope(tenant="x"), wait=False)
    with pytest.raises(BatchError, match="route 'nightly'"):
        rig.run_batch(client=rig.client.route("default"))
    with route("other"), pytest.raises(BatchError, match="route 'nightly'"):
        rig.run_batch()
    with pytest.raises(BatchError, match="tags"):
        rig.run_batch(client=rig.client.scope(tenant="y"))
    report = rig.run_batch().results[0].report
    assert (report.route, report.tags) == ("nightly", {"tenant": "x"})


@pytest.mark.parametrize(("retries", "batch_count", "expected_lengths"), [(0, 1, [25_000, 24_990]), (1, 2, [101, 100])])
def test_only_a_lines_last_response_enters_the_histories(new_rig, monkeypatch, retries, batch_count, expected_lengths):
    rig, lengths = new_rig(truncation_retries=retries, max_cap=25_000 * batch_count), []
    monkeypatch.setattr(History, "add", lambda _, tokens, **options: lengths.append(tokens))
    rig.run_batch(rig.make_lines("truncated in its text", max_output_tokens=25_000))
    assert (lengths, len(rig.model.batches)) == (expected_lengths, batch_count)
