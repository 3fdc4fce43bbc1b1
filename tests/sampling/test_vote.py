import asyncio
import itertools
import pickle
import threading

import openai
import pytest

from reasoning_guard import BudgetExceededError, NoAnswerError, UnsupportedRequestError, report
from reasoning_guard.testing import Refusal, Turn
from tests.rig import FUNCTION, Rig
from tests.sampling.helpers import (
    CHAT_REQUEST,
    REQUEST,
    Order,
    create_rig,
    run_vote,
    sync_and_async,
    vote_on_all,
)

FAILURE = Turn(failed=True)


@pytest.mark.parametrize("request_", [REQUEST, CHAT_REQUEST])
@sync_and_async
def test_a_vote_stops_when_the_first_wave_agrees_and_sums_its_cost(request_, is_async):
    rig = create_rig("The answer is 8.")
    result = asyncio.run(rig.async_client().vote(**request_)) if is_async else rig.client.vote(**request_)
    assert (result.answer, result.tally, result.agreement, result.stopped, result.waves) == (
        "8",
        {"8": 3},
        1,
        "settled",
        1,
    )
    assert result.usage.output_tokens == rig.model.bill.output_tokens
    assert result.cost_usd == pytest.approx(rig.metric("cost_usd_total")) == report(result.response).cost_usd
    assert not any("n" in request.body for request in rig.model.requests)


def test_each_wave_is_the_fewest_that_could_settle_it():
    result = create_rig("1", "1", "2", "1").client.vote(**REQUEST, rule=3, concurrency=1)
    assert (result.tally, result.waves) == ({"1": 4, "2": 1}, 2)


def test_wave_sets_the_minimum_batch_size():
    result = create_rig("1").client.vote(**REQUEST, wave=5)
    assert (len(result.samples), result.waves) == (5, 1)


@pytest.mark.parametrize(
    ("rule", "drawn"), [("fixed", 9), ("beta", 4), (2, 2), (lambda standing: standing.drawn >= 6, 6)]
)
def test_the_caller_chooses_the_rule(rule, drawn):
    assert len(create_rig("1").client.vote(**REQUEST, rule=rule).samples) == drawn


def test_failed_filtered_and_truncated_samples_never_vote():
    truncated = Turn(text="The answer is 7. " * 50, thinking=100)
    result = create_rig(FAILURE, Turn(filtered=True, thinking=5), truncated, "8", max_cap=200).client.vote(
        **REQUEST, n=5, rule="fixed"
    )
    assert (result.answer, result.tally, result.agreement) == ("8", {"8": 2}, 0.4)


def test_no_answer_is_an_error_with_its_causes_and_cost():
    rig = create_rig(FAILURE, "I cannot say.", Turn(error=Refusal(400, "No.")), "Who knows what that would be?")
    with pytest.raises(
        NoAnswerError, match=r"4 samples, at \$.*2 held no answer.*failed \(BadRequestError: .*No\."
    ) as caught:
        rig.client.vote(**REQUEST, n=4, concurrency=1)
    assert (caught.value.selection.answer, caught.value.selection.response) == (None, None)
    assert report(caught.value).usage.output_tokens == rig.model.bill.output_tokens


def test_a_tie_is_flagged_and_the_first_answer_wins():
    result = run_vote(create_rig("1250", "7", "7", "1250"), n=4)
    assert result.answer == "1250"
    assert (result.tally, result.tied, result.stopped) == ({"1250": 2, "7": 2}, True, "exhausted")


def test_extract_finds_the_answer_and_may_abstain_or_crash():
    result = create_rig("a!", "b", "", "A!").client.vote(
        **REQUEST, n=4, extract=lambda text: {"a!": 0, "b": None}[text.lower()]
    )
    assert (result.answer, result.tally) == (0, {0: 2})


@pytest.mark.parametrize("request_", [{**REQUEST, "text_format": Order}, {**CHAT_REQUEST, "response_format": Order}])
def test_structured_output_votes_on_every_field_or_on_one(request_):
    texts = [
        '{"sku":"A","note":"x"}',
        '{"note":"y","sku":"B"}',
        '{"sku":"B","note":"y"}',
        '{"sku":"A"}',
        '{"sku":"A","note":"z"}',
        "{}",
    ]
    whole = create_rig(*texts).client.vote(**request_, n=6, rule="fixed")
    assert (whole.answer, whole.agreement) == (Order(sku="B", note="y"), 2 / 6)
    assert create_rig(*texts).client.vote(**request_, n=6, rule="fixed", field="sku").tally == {"A": 3, "B": 2}


def test_tool_calls_vote_by_name_and_arguments():
    calls = [Turn(tool_call=("read", text)) for text in ('{"a":1,"b":2}', '{"a":2}', '{"b": 2, "a": 1}')]
    result = create_rig(*calls).client.vote(**CHAT_REQUEST, tools=[FUNCTION], n=3)
    assert result.answer == {"name": "read", "arguments": {"a": 1, "b": 2}}


@pytest.mark.parametrize(
    "extra",
    [{"stream": True}, {"background": True}, {"conversation": "c"}, {"tools": [{"type": "mcp"}]}, {"temperature": 0.2}],
)
def test_a_request_that_is_unsafe_to_repeat_or_invalid_is_not_fanned_out(extra):
    rig = create_rig("1")
    with pytest.raises(UnsupportedRequestError):
        rig.client.vote(**REQUEST, **extra)
    assert rig.model.requests == []


def test_an_error_that_would_recur_ends_the_vote_after_one_wave():
    rig = create_rig(Turn(error=Refusal(401, "Bad key.")))
    with pytest.raises(NoAnswerError) as caught:
        rig.client.vote(**REQUEST)
    assert (type(caught.value.__cause__), len(rig.model.requests)) == (openai.AuthenticationError, 3)


def test_an_exhausted_budget_raises_budget_exceeded_error():
    with pytest.raises(BudgetExceededError):
        create_rig("1", budget={"usd": 0, "per": "day"}).client.vote(**REQUEST)


def test_max_failures_is_per_call_and_zero_means_zero():
    rig = create_rig(FAILURE, "1")
    assert rig.client.vote(**REQUEST, max_failures=0).stopped == "failures"
    assert rig.client.vote(**REQUEST, max_failures=0).stopped == "settled"


def test_samples_run_concurrently_up_to_the_limit():
    barrier, request_count, in_flight_counts = threading.Barrier(3, timeout=20), itertools.count(1), []

    def respond_to_request(_):
        in_flight_counts.append(next(request_count) - len(rig.reports))
        barrier.wait()
        return Turn()

    rig = Rig(respond_to_request)
    rig.client.vote(**REQUEST, n=6, rule="fixed", concurrency=3)
    assert (len(in_flight_counts), max(in_flight_counts)) == (6, 3)


def test_a_cancelled_vote_counts_its_samples_in_flight_as_unknown():
    rig = create_rig(Turn(delay=60))

    async def main():
        task = asyncio.create_task(rig.async_client().vote(**REQUEST))
        while len(rig.model.requests) < 3:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert ([(call.outcome, call.cost_usd) for call in rig.reports], len(rig.spans)) == ([("abandoned", None)] * 3, 4)


@pytest.mark.parametrize(
    ("cheap", "efforts", "answer"), [("111", 3 * ["low"], "1"), ("12", ["low", "low", "high", "high"], "9")]
)
def test_a_ladder_escalates_only_when_the_cheap_samples_disagree(cheap, efforts, answer):
    texts = iter(cheap)
    rig = Rig(lambda sent: Turn(text=next(texts) if sent.model == "r-on" else "9"), model="r-old")
    result = rig.client.vote(**REQUEST, reasoning={"effort": "high"}, ladder=[{"model": "r-on", "effort": "low"}])
    assert ([request.effort for request in rig.model.requests], result.answer) == (efforts, answer)


def test_a_verifier_weighs_the_votes_and_an_unscored_sample_is_not_wrong():
    scores = {"1": 0.1, "2": 0.9}
    result = create_rig("1", "1", "1", "2", "2").client.vote(
        **REQUEST, n=5, rule="fixed", verifier=lambda s: scores[s.answer]
    )
    assert (result.answer, result.agreement) == ("2", 0.4)
    assert create_rig("3", "3", "2").client.vote(**REQUEST, n=3, verifier=lambda s: scores[s.answer]).answer == "3"


def test_one_parent_span_and_the_metrics_of_a_vote():
    rig = create_rig("2", "1")
    rig.client.vote(**REQUEST, rule=3, concurrency=1)
    *children, parent = rig.spans
    assert {child.parent.span_id for child in children} == {parent.context.span_id}
    assert (parent.attributes["reasoning_guard.agreement"], "gen_ai.usage.output_tokens" in parent.attributes) == (
        0.8,
        False,
    )
    names = ("samples_total", "calls_total", "overturned_total", "ties_total", "agreement_sum")
    assert [rig.metric(name) for name in names] == [5, 5, 1, 0, 0.8]
    assert rig.metric("selections_total", strategy="vote", stopped="settled") == 1


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"n": 10**6}, {"rule": "quick"}, {"max_seconds": 0}, {"ladder": [{"efort": "low"}]}]
)
def test_bad_options_are_refused_before_anything_is_sent(options):
    rig = create_rig("1")
    with pytest.raises(ValueError, match=r"must be|efort"):
        rig.client.vote(**REQUEST, **options)
    assert rig.model.requests == []


@pytest.mark.parametrize(("options", "request_count"), [({"max_failures": 0}, 1), ({}, 6)])
def test_failures_end_a_wave_that_is_still_queued(options, request_count):
    rig = create_rig(Turn(error=Refusal.server_error()))
    with pytest.raises(NoAnswerError):
        rig.client.with_options(max_retries=0).vote(**REQUEST, n=50, rule="fixed", concurrency=1, **options)
    assert len(rig.model.requests) == request_count


def test_a_null_field_is_a_vote():
    result = create_rig('{"a":"x"}', '{"a":null}').client.vote(**REQUEST, field="a", n=5, rule="fixed", concurrency=1)
    assert (result.answer, result.tally) == (None, {None: 4, "x": 1})


def test_calls_that_the_budget_refused_are_not_samples():
    result = create_rig(Turn(thinking=9, delay=0.05), budget={"usd": 0.3, "per": "day"}).client.vote(**REQUEST)
    assert (len(result.samples), result.agreement) == (3, 1)


def test_an_invalid_ladder_stage_is_refused_before_anything_is_sent():
    with pytest.raises(UnsupportedRequestError):
        create_rig("1").client.vote(**REQUEST, ladder=[{"effort": "xhigh"}])


def test_each_pair_of_answers_is_compared_once_and_a_comparison_may_raise():
    count, compared = itertools.count(), []

    def is_same(a, b):
        compared.append((a, b))
        raise ValueError

    result = Rig(lambda _: Turn(text=str(next(count)))).client.vote(
        **REQUEST, n=30, same=is_same, rule=lambda s: s.counts[0] > 1
    )
    assert (len(result.tally), len(compared)) == (30, 30 * 29 // 2)


def test_each_sample_has_an_idempotency_key_of_its_own():
    rig = create_rig("1")
    rig.client.vote(**REQUEST, extra_headers={"Idempotency-Key": "k"})
    assert sorted(request.headers["idempotency-key"] for request in rig.model.requests) == ["k", "k-1", "k-2"]


MCP = {"type": "mcp", "server_label": "pay", "server_url": "http://127.0.0.1:9", "require_approval": "never"}


@pytest.mark.parametrize(
    "item",
    [
        {"type": "configuration_update", "tools": {"add": [{"definition": MCP}]}},
        {"type": "additional_tools", "role": "developer", "tools": [MCP]},
        {"type": "tool_search_output", "tools": [{"type": "namespace", "name": "n", "tools": [MCP]}]},
        {"type": "mcp_approval_response", "approval_request_id": "1", "approve": True},
    ],
    ids=lambda item: item["type"],
)
def test_a_tool_with_side_effects_is_found_in_any_input_item(item):
    rig = Rig()
    with pytest.raises(UnsupportedRequestError, match="could run mcp again"):
        rig.client.vote(model="r-old", input=[item, {"role": "user", "content": "Pay."}])
    assert rig.caps == []


@pytest.mark.parametrize("samples", [["8", "9"], [{"sku": "A"}, {"sku": "B"}]])
def test_a_selection_can_be_pickled(samples):
    result = vote_on_all(samples[0], Turn(error=Refusal(400, "No.")), samples[1], samples[1], store=False)
    restored = pickle.loads(pickle.dumps(result))
    for name in ("answer", "tally", "agreement", "fields", "stopped", "usage", "cost_usd"):
        assert getattr(restored, name) == getattr(result, name)
    assert restored.winner is restored.samples[2]
    assert restored.response.output_text == result.winner.text
    assert report(restored.response).agreement == 0.5
    assert (type(restored.samples[1].error), restored.samples[1].error.status_code) == (openai.BadRequestError, 400)
