"""Responses that are empty or truncated: detecting them, recovering them, and raising what cannot be recovered."""

import json

import openai
import pydantic
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS, both_apis
from tests.rig import FUNCTION, Rig, text_of


class Order(pydantic.BaseModel):
    sku: str


def parse_order(rig, api, **extra):
    return rig.ask(api, method="parse", **{"text_format" if api == "responses" else "response_format": Order}, **extra)


@both_apis
def test_an_empty_response_raises_with_the_cap_the_effort_and_the_remedy(api):
    rig = Rig(ENDLESS, max_cap=300)
    with pytest.raises(
        TruncatedError, match=r"cap of 300 .*effort medium.*raise max_cap, or lower the effort"
    ) as caught:
        rig.ask(api, cap=300)
    call_report = report(caught.value)
    assert (call_report.outcome, call_report.wasted_tokens, call_report.wasted_cost_usd) == (
        "empty",
        300,
        call_report.cost_usd,
    )
    assert caught.value.response.usage.total_tokens == call_report.usage.input_tokens + 300


@both_apis
@pytest.mark.parametrize(("cap", "retry_cap"), [(1000, 100_000), (30_000, 120_000)])
def test_a_truncation_is_retried_at_a_higher_cap_and_both_attempts_are_billed(api, cap, retry_cap):
    rig = Rig(Turn(thinking=45_000, visible_tokens=10, input_tokens=100))
    response = rig.ask(api, cap=cap)
    call_report = report(response)
    assert text_of(response) == "42"
    assert [attempt.cap for attempt in call_report.attempts] == rig.caps == [cap, retry_cap]
    assert (call_report.usage.input_tokens, call_report.usage.output_tokens, call_report.wasted_tokens) == (
        200,
        cap + 45_010,
        cap,
    )
    assert call_report.cost_usd == pytest.approx((200 * 2 + (cap + 45_010) * 10) / 1e6)


def test_null_content_beside_reasoning_text_and_no_token_details_is_empty():
    message = {"role": "assistant", "content": None, "reasoning_content": "Hmm"}
    fields = {
        "choices": [{"index": 0, "finish_reason": "length", "message": message}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 300},
    }
    rig = Rig(Turn(overrides=fields), max_cap=300)
    with pytest.raises(TruncatedError):
        rig.ask("chat", model="unheard-of")
    assert (rig.last.usage.reasoning_tokens, rig.last.usage.reasoning_is_estimated) == (300, True)


@both_apis
@pytest.mark.parametrize("turn", [Turn(tool_call=("read", "{}")), Turn(refusal="No.")])
def test_no_text_beside_a_finished_call_or_a_refusal_is_not_empty(api, turn):
    assert report(Rig(turn).ask(api)).outcome == "completed"


def test_commentary_is_not_an_answer():
    note = {"type": "message", "role": "assistant", "phase": "commentary"}
    note["content"] = [{"type": "output_text", "text": "Let me look."}]
    with pytest.raises(TruncatedError):
        Rig(Turn(thinking=10**7, items=[note])).ask()


def test_completed_at_exactly_the_cap_is_a_truncation_on_a_compatible_server():
    rig = Rig(Turn(thinking=200, visible_tokens=40), max_cap=240)
    assert report(rig.ask()).outcome == "truncated"


def test_completed_at_exactly_the_cap_is_truncated_on_openai_too():
    rig = Rig(Turn(thinking=200, visible_tokens=40), max_cap=240, host={"like": "openai"})
    assert {report(rig.ask()).outcome for _ in range(60)} == {"truncated"}
    assert rig.last.floor == 25_000


@both_apis
@pytest.mark.parametrize(("model", "effort"), [("r-on", "none"), ("r-opt", None), ("r-old-chat", None)])
def test_a_call_that_does_not_reason_is_counted_and_otherwise_left_alone(api, model, effort):
    rig = Rig(Turn(thinking=80))
    response = rig.ask(api, model=model, effort=effort, cap=80)
    assert (text_of(response), rig.caps, rig.last.outcome) == ("", [80], "empty")


def test_the_remedy_never_says_to_lower_the_lowest_effort():
    with pytest.raises(TruncatedError) as caught:
        Rig(ENDLESS, max_cap=80).ask(effort="minimal")
    assert "lower the effort" not in str(caught.value)


@both_apis
def test_parse_recovers_from_half_written_json(api):
    rig = Rig(Turn(text='{"sku":"A1"}', thinking=24_995, visible_tokens=10))
    response = parse_order(rig, api, cap=25_000)
    assert (response.output_parsed if api == "responses" else response.choices[0].message.parsed) == Order(sku="A1")
    assert [attempt.outcome for attempt in report(response).attempts] == ["empty", "completed"]


@pytest.mark.parametrize(("api", "sdk_error"), [("responses", ValueError), ("chat", openai.LengthFinishReasonError)])
def test_parse_that_cannot_recover_raises_an_error_that_old_handlers_match(api, sdk_error):
    rig = Rig(Turn(text='{"sku":"A1"}', thinking=95, visible_tokens=10), max_cap=100)
    with pytest.raises(sdk_error) as caught:
        parse_order(rig, api)
    assert isinstance(caught.value, TruncatedError)
    assert text_of(caught.value.response) == '{"sku"'
    assert report(caught.value).usage.output_tokens == rig.metric("wasted_tokens_total") == 100
    assert api == "responses" or caught.value.completion.usage.completion_tokens == 100


def test_parse_of_a_whole_response_that_fails_validation_raises_the_sdks_error_and_is_counted():
    rig = Rig(Turn(text='{"other":1}', thinking=10))
    with pytest.raises(pydantic.ValidationError):
        parse_order(rig, "responses")
    assert rig.last.usage.output_tokens == rig.model.bill.output_tokens > 0


@both_apis
def test_a_half_written_tool_call_is_never_returned(api):
    rig = Rig(Turn(tool_call=("read", '{"path":"/a/b/c"}'), thinking=95, visible_tokens=10), max_cap=100)
    with pytest.raises(TruncatedError):
        rig.ask(api, **({"tools": [FUNCTION]} if api == "chat" else {}))


@both_apis
@pytest.mark.parametrize(
    ("raise_on", "thinking", "raises"),
    [("empty", 95, False), ("empty", 100, True), ("truncated", 95, True), ("never", 100, False)],
)
def test_raise_on(api, raise_on, thinking, raises):
    rig = Rig(Turn(text="one two three four", thinking=thinking, visible_tokens=10), max_cap=100, raise_on=raise_on)
    if raises:
        with pytest.raises(TruncatedError):
            rig.ask(api)
    else:
        assert text_of(rig.ask(api)) == ("one two t" if thinking == 95 else "")
    assert rig.last.wasted_tokens == (0 if thinking == 95 else 100)


@both_apis
def test_a_filtered_response_is_not_retried(api):
    rig = Rig(Turn(filtered=True, thinking=10))
    assert (report(rig.ask(api, cap=100)).outcome, len(rig.caps)) == ("filtered", 1)


@both_apis
def test_a_full_context_window_is_not_retried(api):
    rig = Rig(Turn(thinking=9000, input_tokens=7000), served={"r-old": {"context_window": 8000}})
    with pytest.raises(TruncatedError, match=r"context window.*shorten the input"):
        rig.ask(api, cap=25_000)
    assert [attempt.cut for attempt in rig.last.attempts] == ["context"]


def test_a_steered_response_is_not_a_failure():
    turn = Turn(overrides={"status": "incomplete", "incomplete_details": {"reason": "steered"}})
    assert report(Rig(turn).ask()).outcome == "completed"


def test_chats_400_for_a_spent_cap_is_retried_and_its_cost_is_unknown():
    rig = Rig([Turn(error=Refusal.cap_spent()), Turn(thinking=10)])
    call_report = report(rig.ask("chat", cap=1))
    assert (rig.caps, call_report.attempts[0].cost_usd, call_report.cost_partial) == ([1, 100_000], None, True)


def test_chats_400_for_a_spent_cap_stays_a_bad_request_error():
    with pytest.raises(openai.BadRequestError) as caught:
        Rig(Turn(error=Refusal.cap_spent())).ask("chat", cap=1)
    assert isinstance(caught.value, TruncatedError)
    assert (caught.value.response.status_code, report(caught.value).cost_usd) == (400, None)


@pytest.mark.parametrize(
    "second",
    [
        Turn(error=Refusal.server_error()),
        Turn(failed=True),
        Turn(filtered=True),
        Turn(text="", thinking=5),
        ENDLESS,
        Turn(text="one two three four", thinking=74_989, visible_tokens=10),
    ],
)
def test_when_the_retry_fails_or_is_worse_the_earlier_partial_response_is_returned(second):
    rig = Rig([Turn(text="one two three four", thinking=24_995, visible_tokens=10), second])
    response = rig.ask(cap=25_000)
    assert (response.output_text, report(response).outcome) == ("one two t", "truncated")
    assert rig.caps[:2] == [25_000, 25_000 + 2 * 24_995]


@pytest.mark.parametrize(
    ("extra", "turn"),
    [
        ({"conversation": "conv_1"}, ENDLESS),
        ({"tools": [{"type": "mcp", "server_label": "x"}]}, Turn(thinking=10**7, items=[{"type": "mcp_call"}])),
    ],
)
def test_a_call_with_side_effects_gets_twice_the_default_cap_and_no_retry(extra, turn):
    rig = Rig(turn)
    with pytest.raises(TruncatedError):
        rig.ask(cap=100, **extra)
    assert rig.caps == [50_000]


def test_a_tool_that_may_have_side_effects_bars_a_retry_even_if_no_output_shows_that_it_ran():
    rig = Rig([ENDLESS, Turn()])
    with pytest.raises(TruncatedError, match="could run code_interpreter again"):
        rig.ask(cap=100, tools=[{"type": "code_interpreter", "container": "auto"}])
    assert rig.caps == [50_000]


def test_runaway_whitespace_gets_no_higher_cap_and_is_not_learned():
    rig = Rig(Turn(text='{"rows":[' + " " * 200_000, thinking=100))
    for _ in range(4):
        with pytest.raises(TruncatedError, match="repetition loop"):
            rig.ask(cap=2000)
    assert rig.caps == [2000] * 8
    assert rig.last.floor == 25_000


def test_an_unknown_model_reasons_once_its_responses_show_it():
    rig = Rig(Turn(thinking=900))
    assert rig.ask(model="r-next", cap=300).output_text == "42"
    rig.ask(model="r-next", cap=300)
    assert rig.caps == [300, 100_000, rig.last.floor]
    assert 900 < rig.last.floor < 25_000


@both_apis
@pytest.mark.parametrize("stream", [False, True])
def test_an_effort_in_the_request_shows_that_an_unknown_model_reasons(api, stream):
    rig = Rig(Turn(thinking=6000), truncation_retries=0)
    list(rig.ask(api, model="support-eu", effort="high", cap=800, stream=stream))
    assert (rig.caps, rig.last.outcome) == ([50_000], "completed")


def test_the_routes_effort_does_not_show_that_an_unknown_model_reasons():
    rig = Rig(Turn(thinking=0), effort="low", truncation_retries=0)
    rig.ask(model="plain-next", cap=800)
    assert rig.caps == [800]


def test_an_unknown_model_that_shows_no_reasoning_keeps_its_cap():
    rig = Rig(Turn(text="word " * 500, thinking=0))
    for _ in range(2):
        assert report(rig.ask("chat", model="plain-next", cap=50)).outcome == "truncated"
    assert rig.caps == [50, 50]


@both_apis
def test_llama_cpp_is_recognised_and_its_truncation_is_seen(api):
    rig = Rig(Turn(thinking=900), dialect="llama.cpp")
    call_report = report(rig.ask(api, model="local", cap=300))
    assert [attempt.outcome for attempt in call_report.attempts] == ["empty", "completed"]
    assert call_report.usage.reasoning_tokens == pytest.approx(900, rel=0.01)


@both_apis
def test_force_answer_asks_once_more_with_the_least_effort(api):
    rig = Rig(lambda sent: Turn(thinking=5) if sent.effort == "minimal" else ENDLESS, force_answer=True, max_cap=500)
    response = rig.ask(api, effort="high")
    assert (text_of(response), report(response).forced, rig.last.wasted_tokens) == ("42", True, 500)
    assert [attempt.effort for attempt in rig.last.attempts] == ["high", "minimal"]
    assert "final answer now" in json.dumps(rig.model.requests[1].body)


@both_apis
def test_force_answer_uses_the_servers_own_thinking_budget(api):
    rig = Rig(ENDLESS, dialect="llama.cpp", host={"continues": False}, force_answer=True, max_cap=500)
    response = rig.ask(api, model="local")
    assert (text_of(response), report(response).forced, rig.sent["thinking_budget_tokens"]) == ("42", True, 250)


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(400, "Unsupported value for reasoning_effort.", "reasoning_effort"),
        Refusal(400, "Reasoning is mandatory for this endpoint."),
    ],
)
@pytest.mark.parametrize("least", ["none", "minimal", "low"])
def test_force_answer_finds_the_least_effort_that_an_unknown_model_accepts(refusal, least):
    order = ["none", "minimal", "low"]

    def script(sent):
        effort = sent.body.get("reasoning_effort")
        if effort in order[: order.index(least)]:
            return Turn(error=refusal)
        return Turn(thinking=5) if effort else ENDLESS

    rig = Rig(script, force_answer=True, max_cap=500)
    assert text_of(rig.ask("chat", model="house")) == "42"
    assert [attempt.effort for attempt in rig.last.attempts] == [None, *order[: order.index(least) + 1]]


def test_a_forced_request_keeps_its_purpose_when_the_sdk_repeats_it():
    rig = Rig([ENDLESS, Turn(error=Refusal.server_error()), Turn(thinking=5)], force_answer=True, max_cap=500)
    call_report = report(rig.ask())
    assert [(a.purpose, a.retry_of) for a in call_report.attempts] == [
        ("ask", None),
        ("force", "force"),
        ("force", "transport"),
    ]
    assert call_report.forced
    assert {attempt.target.model for attempt in call_report.attempts} == {"r-old"}


def test_a_forced_response_is_not_learned_as_a_natural_length():
    script = lambda sent: Turn(thinking=5) if sent.effort == "minimal" else ENDLESS  # noqa: E731
    rig = Rig(script, force_answer=True, max_cap=1000, retry_allowance=1)
    for _ in range(60):
        rig.ask()
    assert rig.last.floor == 25_000  # no response has finished by itself


def test_a_server_that_thinks_despite_effort_none_is_recovered():
    rig = Rig(Turn(thinking=900), dialect="llama.cpp")
    assert text_of(rig.ask("chat", model="local", effort="none", cap=300)) == "42"


def test_a_response_that_ends_inside_its_reasoning_is_empty():
    choice = {"index": 0, "finish_reason": "stop", "message": {"content": "", "reasoning_content": "Done."}}
    rig = Rig(Turn(overrides={"choices": [choice]}))
    with pytest.raises(TruncatedError):
        rig.ask("chat", model="local")


def test_an_error_sent_with_a_200_has_failed():
    rig = Rig(Turn(overrides={"status": None, "error": {"message": "No."}}), raise_on="never")
    assert report(rig.ask()).outcome == "failed"


@pytest.mark.parametrize(
    ("rules", "params", "reason"),
    [
        ({}, {"conversation": "conv_1"}, "it writes to a conversation"),
        ({}, {"timeout": 19}, "too little of the timeout is left"),
        ({}, {}, "truncation_retries is spent"),
        ({"host": {"context_window": 1050}}, {}, "the context window"),
        ({"max_cap": 1000}, {}, "max_cap"),
    ],
)
def test_the_error_says_why_no_retry_followed(rules, params, reason):
    rig = Rig(Turn(thinking=10**7, delay=10), **rules)
    with pytest.raises(TruncatedError, match=f"not retried: [^.]*{reason}"):
        rig.ask(cap=1000, **params)
