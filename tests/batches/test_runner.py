"""A batch from its lines to its results."""

import json

import pytest

from reasoning_guard import BatchError, report, scope
from reasoning_guard.batches import stage
from reasoning_guard.client.batches import SdkServer
from reasoning_guard.testing import Turn
from tests.batches.conftest import TURNS
from tests.rig import APIS, text_of


def list_error_codes(batch):
    return [result.error and result.error.code for result in batch.results]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("run", ["run_batch", "run_batch_async"])
def test_every_line_ends_in_order_answered_or_with_its_cause(rig, api, run):
    endings = {
        "plain": (1, None),
        "truncated": (2, None),
        "always truncated": (2, "truncated"),
        "expired": (2, None),
        "always expired": (2, "batch_expired"),
        "truncated then expired": (2, "truncated"),
        "rejected": (1, "invalid_prompt"),
    }
    lines = rig.make_lines(*endings, api=api)
    lines += [rig.make_line("refused", api, temperature=0.5), rig.make_line("invalid", api, stream=True)]
    batch = getattr(rig, run)(lines)

    assert [result.custom_id for result in batch.results] == [line["custom_id"] for line in lines]
    found = [(rig.sends[line["custom_id"]], code) for line, code in zip(lines, list_error_codes(batch), strict=True)]
    assert found == [*endings.values(), (0, "unsupported_param"), (0, "invalid_line")]
    assert [problem.number for problem in batch.problems] == [8, 9]
    assert [text_of(result.response) for result in batch.results if not result.error] == ["42"] * 3
    assert (batch.done, batch.progress.ended, batch.progress.resubmitted) == (True, 9, 5)

    reports = [result.report for result in batch.results]
    assert reports == rig.reports
    assert batch.cost_usd == rig.billed_usd
    assert sum(report.cost_usd for report in reports) == rig.billed_usd
    assert sum(report.usage.output_tokens or 0 for report in reports) == rig.model.bill.output_tokens
    assert (rig.metric("calls_total"), rig.metric("unguarded_calls_total")) == (9, 0)
    assert rig.metric("call_duration_seconds_count") == 0


def test_a_truncated_line_is_sent_again_with_a_higher_cap_and_reports_both(rig):
    (result,) = rig.run_batch(rig.make_lines("truncated")).results
    first, second = rig.caps
    assert 1000 < first < second
    assert [(attempt.cap, attempt.outcome) for attempt in result.report.attempts] == [
        (first, "empty"),
        (second, "completed"),
    ]
    assert (result.report.wasted_tokens, result.report.service_tier) == (first, "batch")
    assert report(result.response) == result.report


@pytest.mark.parametrize("api", ["responses", "chat"])
@pytest.mark.parametrize(
    ("turn", "cut"),
    [(Turn(text="", thinking=10), "no_answer"), (Turn(text="So" + " " * 200_000, thinking=10), "loop")],
)
def test_an_unusable_line_is_resampled_at_the_same_cap(rig, api, turn, cut, monkeypatch):
    monkeypatch.setitem(TURNS, "unusable", [turn, Turn(thinking=10)])
    (result,) = rig.run_batch(rig.make_lines("unusable", api=api)).results
    assert [(attempt.cut, attempt.purpose) for attempt in result.report.attempts] == [(cut, "ask"), (None, "resample")]
    assert (rig.caps, result.report.changes[-1].cause, result.error) == ([25_000] * 2, "resampled", None)


def test_an_expired_line_is_sent_again_at_the_same_cap_and_reports_no_reverted_increase(rig):
    (result,) = rig.run_batch(rig.make_lines("expired")).results
    assert (rig.caps, [change.cause for change in result.report.changes]) == ([25_000] * 2, ["cap_raised"])


def test_a_policy_edit_after_the_second_send_does_not_change_the_report(rig):
    rig.run_batch(rig.make_lines("truncated"), wait=False)
    while len(rig.model.batches) < 2:
        rig.run_batch(wait=False)
    rig.policy["defaults"] = {"truncation_retries": 0}
    (result,) = rig.run_batch(client=rig.new_client()).results
    assert [change.cause for change in result.report.changes] == ["cap_raised", "cap_retried"]
    assert [attempt.retry_of for attempt in result.report.attempts] == [None, "cut"]


def test_the_policy_applies_to_each_line(new_rig):
    rig = new_rig(routes={"nightly": {"max_effort": "low", "max_cap": 3000, "service_tier": "flex"}})
    batch = rig.run_batch(rig.make_lines("plain", reasoning={"effort": "high"}), client=rig.client.route("nightly"))
    assert (rig.model.requests[0].effort, rig.caps, "service_tier" in rig.sent) == ("low", [3000], False)
    assert batch.results[0].report.route == "nightly"


@pytest.mark.parametrize("rules", [{"mode": "observe"}, {"truncation_retries": 0, "headroom": "off"}])
def test_a_route_that_does_not_recover_sends_the_line_once_as_written(new_rig, rules):
    rig = new_rig(**rules)
    rig.run_batch(lines := rig.make_lines("truncated"))
    assert [request.body for request in rig.model.requests] == [lines[0]["body"]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{oops", "line 2: it is not JSON"),
        ('{"body": {}}', "line 2: it needs a custom_id"),
        ('{"custom_id": "plain/0"}', "line 2: its custom_id 'plain/0' is that of line 1"),
    ],
)
def test_a_line_that_no_result_could_name_stops_the_batch_before_any_upload(rig, tmp_path, bad, message):
    good = json.dumps(rig.make_line("plain/0"))
    (path := tmp_path / "lines.jsonl").write_text(f"{good}\n{bad}\n")
    with pytest.raises(BatchError, match=message):
        rig.run_batch(path)
    assert rig.client.files.list().data == []
    path.write_text(f"\ufeff{good}\r\n\r\n", encoding="utf-8")
    assert list_error_codes(rig.run_batch(path)) == [None]


def test_a_batch_with_nothing_to_send_is_an_error(rig):
    with pytest.raises(BatchError, match="no lines"):
        rig.run_batch([])
    with pytest.raises(BatchError, match="Nothing was sent"):
        rig.run_batch(rig.make_lines("plain", temperature=0.5))
    with pytest.raises(BatchError, match="no batch to resume"):
        rig.run_batch()


@pytest.mark.parametrize("api", APIS)
def test_a_field_of_the_wrong_type_does_not_stop_the_others(new_rig, api):
    rig = new_rig().with_budget(10_000)
    names = ["n", "tools", "text", "response_format", "metadata", "instructions", "reasoning", "reasoning_effort"]
    names.append("max_completion_tokens" if api == "chat" else "max_output_tokens")
    odd = [{name: value} for name in names for value in ("two", -1, 1.5, [1], {"a": []}, True, None)]
    batch = rig.run_batch([rig.make_line(f"plain/{number}", api, **body) for number, body in enumerate(odd)])
    assert (len(rig.reports), batch.cost_usd) == (len(odd), rig.billed_usd)
    assert sum("must be a positive integer" in problem.message for problem in batch.problems) == 12


def test_without_waiting_each_call_polls_once(rig):
    lines, seen = rig.make_lines("plain", "truncated"), []
    batch = rig.run_batch(lines, wait=False, on_progress=seen.append)
    assert (batch.done, batch.results[0].report, batch.results[0].error, rig.reports) == (False, None, None, [])
    while not batch.done:
        batch = rig.run_batch(client=rig.new_client(), wait=False, on_progress=seen.append)
    assert [progress.ended for progress in seen] == [1, 2, 1, 2, 2]
    assert str(seen[-1]) == "2 of 2 lines ended, 1 sent again, done"
    assert rig.run_batch(lines).cost_usd == rig.billed_usd
    assert (len(rig.model.batches), len(rig.reports)) == (2, 2)


def test_results_are_a_sequence(rig):
    results = rig.run_batch(rig.make_lines(*["plain"] * 4)).results
    assert (len(results), results[-1].custom_id) == (4, "plain/3")
    assert [result.custom_id for result in results[1::2]] == ["plain/1", "plain/3"]
    with pytest.raises(IndexError):
        results[4]


def test_a_scope_tags_and_totals_the_lines(rig):
    with scope(tenant="acme") as run:
        rig.run_batch(rig.make_lines("plain", "truncated"))
    assert (run.calls, run.cost_usd, rig.last.tags) == (2, rig.billed_usd, {"tenant": "acme"})


def test_a_batch_that_is_cancelled_keeps_what_it_paid_for(rig):
    rig.run_batch(rig.make_lines("plain", "plain"), wait=False)
    rig.client.batches.cancel(rig.model.batches[0]["id"])
    batch = rig.run_batch()
    assert (list_error_codes(batch), batch.cost_usd) == ([None, "batch_cancelled"], rig.billed_usd)


def test_cancelling_a_part_ends_the_lines_that_wait(rig):
    rig.run_batch(rig.make_lines(*["always truncated"] * 20), wait=False)
    rig.client.batches.cancel(rig.model.batches[0]["id"])
    batch = rig.run_batch()
    assert (sorted(list_error_codes(batch)), len(rig.model.batches)) == (
        ["batch_cancelled"] * 18 + ["truncated"] * 2,
        1,
    )


def test_it_splits_by_endpoint_and_model_and_at_the_maximum_lines(new_rig, monkeypatch):
    monkeypatch.setattr(stage, "MAX_LINES", 2)
    rig = new_rig(headroom="off")
    lines = [
        rig.make_line("plain/chat", "chat"),
        *rig.make_lines(*["plain"] * 5),
        rig.make_line("plain/new", model="r-new"),
    ]
    batch = rig.run_batch(lines)
    assert sorted(sent["request_counts"]["total"] for sent in rig.model.batches) == [1, 1, 1, 2, 2]
    assert [(result.custom_id, result.error) for result in batch.results] == [(x["custom_id"], None) for x in lines]


def test_it_splits_at_the_maximum_bytes(rig, monkeypatch):
    monkeypatch.setattr(stage, "MAX_FILE_BYTES", 5000)
    monkeypatch.setattr(SdkServer, "delete_file", lambda *_: None)
    assert list_error_codes(rig.run_batch(rig.make_lines(*["plain"] * 5, instructions="é" * 1000))) == [None] * 5
    sizes = [rig.client.files.retrieve(batch["input_file_id"]).bytes for batch in rig.model.batches]
    assert len(sizes) == 3
    assert max(sizes) <= 5000


@pytest.mark.parametrize(
    ("api", "turn", "expected_code"),
    [
        ("chat", Turn(overrides={"choices": [{"message": {}, "finish_reason": "content_filter"}]}), "filtered"),
        ("responses", Turn(overrides={"status": "cancelled"}), "abandoned"),
        ("responses", Turn(overrides={"status": "failed", "error": {"code": "server_error"}}), "server_error"),
        ("responses", Turn(text=""), "truncated"),
        ("chat", Turn(overrides={"choices": []}), "truncated"),
    ],
)
def test_a_response_with_no_answer_is_an_error(rig, monkeypatch, api, turn, expected_code):
    monkeypatch.setitem(TURNS, "unusable", [turn])
    assert list_error_codes(rig.run_batch(rig.make_lines("unusable", api=api))) == [expected_code]
