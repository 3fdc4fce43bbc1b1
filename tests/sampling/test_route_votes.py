"""A plain `create` on a route with a `vote`."""

import asyncio

import openai
import pytest

from reasoning_guard import TruncatedError, UnsupportedRequestError, report
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, Rig, text_of
from tests.sampling.helpers import (
    REFUSAL,
    Order,
    create_rig,
    get_causes,
    sync_and_async,
)

VOTE = {"n": 9, "rule": 3}


@pytest.mark.parametrize("api", APIS)
@sync_and_async
def test_create_returns_the_winner_with_a_report_of_every_sample(api, is_async):
    rig = create_rig("7", "8", vote=VOTE)
    response = asyncio.run(rig.ask(api, client=rig.async_client())) if is_async else rig.ask(api)
    call_report = report(response)
    assert (text_of(response), len(call_report.attempts), call_report.changes[-1].cause) == ("8", 5, "voted")
    assert call_report.usage.output_tokens == rig.model.bill.output_tokens == rig.metric("output_tokens_total")


def test_parse_and_raw_responses_vote_too():
    texts = ('{"sku":"A"}', '{"sku":"B"}')
    assert create_rig(*texts, vote=VOTE).ask(method="parse", text_format=Order).output_parsed == Order(sku="B")
    raw = create_rig(*texts, vote=VOTE).client.responses.with_raw_response.create(model="r-old", input="Hi")
    assert (raw.parse().output_text, len(report(raw).attempts)) == (texts[1], 5)


def test_prose_runs_once_with_a_notice(caplog):
    rig = create_rig("We shipped 3 orders on Monday, and the rest will follow later this week.", vote=VOTE)
    assert [change.cause for change in report(rig.ask()).changes] == ["vote_skipped"]
    assert (len(rig.caps), rig.metric("changes_total", cause="vote_skipped"), caplog.text.count("did not vote")) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize("extra", [{"stream": True}, {"conversation": "c"}, {"api": "chat", "n": 2}])
def test_streams_and_unrepeatable_calls_run_once_with_a_notice(extra):
    rig = create_rig("1", vote=VOTE)
    assert "vote_skipped" in [change.cause for change in report(rig.ask(**extra)).changes]
    assert len(rig.caps) == 1


@pytest.mark.parametrize(
    ("turn", "error", "request_count"),
    [(Turn(error=Refusal(400, "No.")), openai.BadRequestError, 1), (Turn(thinking=999), TruncatedError, 3)],
)
def test_when_every_first_sample_fails_it_fails_as_the_plain_call_would(turn, error, request_count):
    rig = create_rig(turn, vote=VOTE, max_cap=100)
    with pytest.raises(error):
        rig.ask()
    assert len(rig.caps) == request_count


@pytest.mark.parametrize("first", [Turn(failed=True), Turn(thinking=999), Turn(error=Refusal.server_error())])
def test_a_first_sample_that_fails_does_not_end_the_vote(first):
    rig = create_rig(first, "8", vote=VOTE, max_cap=200)
    response = rig.ask(client=rig.new_client(max_retries=0))
    assert (response.output_text, report(response).agreement) == ("8", 0.75)


def test_vote_takes_the_routes_table_under_its_own_options():
    rig = create_rig("Billing.", routes={"t": {"vote": {"n": 5, "rule": "fixed", "choices": ["billing", "other"]}}})
    routed = rig.client.route("t")
    results = [routed.vote(model="r-old", input="?", **options) for options in ({}, {"n": 2})]
    assert [(result.answer, len(result.samples)) for result in results] == [("billing", 5), ("billing", 2)]


def test_a_route_with_choices_returns_a_response_that_gave_the_winning_label():
    rig = create_rig(
        "Shipping.",
        "Category: Billing.",
        reader={"Category: Billing.": "billing"},
        vote={"choices": {"billing": ["invoices"], "shipping": []}},
    )
    assert rig.ask().output_text == "Category: Billing."


def test_a_routes_ladder_never_returns_the_cheap_models_prose():
    ladder = {"ladder": [{"model": "r-on"}]}
    rig = Rig(lambda sent: Turn(text=f"Here is a long letter that {sent.model} wrote for you today."), vote=ladder)
    assert "r-old" in rig.ask().output_text
    rig = create_rig("1", vote=ladder)
    assert (report(rig.ask()).model, len(rig.caps)) == ("r-on", 3)


def test_observe_does_not_vote():
    rig = create_rig("1", vote=VOTE, mode="observe")
    assert (report(rig.ask()).changes[0].applied, len(rig.caps)) == (False, 1)


def test_a_route_can_cancel_an_inherited_vote_or_fix_the_last_stages_effort():
    rig = create_rig("1", vote=VOTE, routes={"once": {"vote": False}, "high": {"vote": {"n": 1, "effort": "high"}}})
    for route in ("once", "high"):
        rig.ask(client=rig.client.route(route), effort="low")
    assert [request.effort for request in rig.model.requests] == ["low", "high"]


def test_an_unsupported_request_raises_as_the_plain_call_would():
    with pytest.raises(UnsupportedRequestError):
        create_rig("1", vote=VOTE).ask(temperature=0.2)


def test_unique_prose_cannot_outvote_a_short_answer():
    texts = [f"I cannot tell which one you mean, so please go back to step {index}." for index in range(4)]
    assert create_rig("billing", *texts, vote={"n": 5}).ask().output_text == "billing"


def test_a_majority_of_identical_prose_outvotes_a_short_answer():
    text = "I cannot tell which one you mean, so please go back to step 2."
    response = create_rig("billing", text, vote={"n": 5, "rule": "fixed"}).ask()
    assert (response.output_text, report(response).agreement) == (text, 0.8)


@pytest.mark.parametrize("api", APIS)
def test_a_winning_refusal_is_returned_as_the_response(api):
    response = create_rig("Answer: 7310", REFUSAL, vote=VOTE).ask(api)
    message = response.output[-1].content[0] if api == "responses" else response.choices[0].message
    assert (message.refusal, bool(text_of(response))) == (REFUSAL.refusal, False)
    assert (len(report(response).attempts), get_causes(report(response))) == (5, ["vote_skipped"])


def test_a_minority_of_refusals_lowers_agreement():
    response = create_rig("8", REFUSAL, "8", vote=VOTE).ask()
    assert (response.output_text, report(response).agreement) == ("8", 0.8)
