"""A truncated response is continued where the server can, and the caller gets one whole response."""

import asyncio
from random import Random

import pytest

from reasoning_guard import AsyncGuardedClient, Policy, PolicyError, TruncatedError, report
from reasoning_guard.testing import Turn
from tests.call.continuation_server import PROMPT_TOKENS, URL, ContinuationServer
from tests.call.helpers import both_apis
from tests.rig import Rig, text_of

plain_and_streamed = pytest.mark.parametrize("stream", [False, True])
ASK = [{"role": "user", "content": "Hi"}]


def send_request(client, api, cap, method="create", **options):
    if api == "responses":
        return getattr(client.responses, method)(model="m", input=ASK, max_output_tokens=cap, **options)
    return getattr(client.chat.completions, method)(model="m", messages=ASK, max_tokens=cap, **options)


def read_whole_response(client, api, cap, stream):
    """The thinking, the text, the input and output tokens and the report, by the SDK's own helpers for a stream."""
    if not stream:
        response = source = send_request(client, api, cap)
    else:
        options = {"stream_options": {"include_usage": True}} if api == "chat" else {}
        with send_request(client, api, cap, "stream", **options) as source:
            events = list(source)
            response = source.get_final_response() if api == "responses" else source.get_final_completion()
        kinds = ("response.output_text.delta", "content.delta")
        assert "".join(event.delta for event in events if event.type in kinds) == text_of(response)
        if api == "responses":
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert [event.text for event in events if event.type == "response.output_text.done"] == [text_of(response)]
            for edge in ("response.output_item.added", "response.output_item.done"):
                assert [event.item.id for event in events if event.type == edge] == [
                    item.id for item in response.output
                ]
    usage = response.usage.model_dump()
    if api == "responses":
        return (
            response.output[0].content[0].text,
            text_of(response),
            usage["input_tokens"],
            usage["output_tokens"],
            source,
        )
    message = response.choices[0].message.model_dump()
    thinking = message.get("reasoning_content") or message["reasoning"]
    return thinking, text_of(response), usage["prompt_tokens"], usage["completion_tokens"], source


@both_apis
@plain_and_streamed
@pytest.mark.parametrize("behaviour", ["repeats", "adds"])
def test_wherever_it_is_truncated_the_response_equals_the_complete_one_and_no_token_is_paid_twice(
    api, stream, behaviour
):
    random = Random(7)
    for _ in range(12):
        thinking, text = random.randint(17, 40), random.randint(2, 15)
        server = ContinuationServer(thinking, text, behaviour, ends_with_a_word=random.random() < 0.5)
        cap = random.choice([random.randint(16, thinking), random.randint(thinking, thinking + text - 1)])
        *actual, source = read_whole_response(server.create_client(), api, cap, stream)

        assert actual == ["".join(server.thinking), "".join(server.text), PROMPT_TOKENS, thinking + text]
        call = report(source)
        assert (server.generated, call.usage.output_tokens, call.wasted_tokens) == (thinking + text,) * 2 + (0,)
        assert (call.outcome, [attempt.carried_tokens for attempt in call.attempts]) == ("completed", [0, cap])


@both_apis
@plain_and_streamed
@pytest.mark.parametrize("behaviour", ["repeats", "adds"])
def test_a_continuation_that_is_truncated_is_continued_again(api, stream, behaviour, monkeypatch):
    monkeypatch.setattr("reasoning_guard.call.recovery.RETRY_GROWTH", 2)
    monkeypatch.setattr("reasoning_guard.call.recovery.MAX_EXPLORATORY_CAP", 0)
    server = ContinuationServer(38, 5, behaviour)
    thinking, text, *_, source = read_whole_response(server.create_client(truncation_retries=2), api, 20, stream)
    assert (thinking, text) == ("".join(server.thinking), "".join(server.text))
    assert (server.generated, report(source).wasted_tokens, len(server.requests)) == (43, 0, 3)


@both_apis
@plain_and_streamed
@pytest.mark.parametrize("behaviour", ["refuses", "stops"])
def test_a_refused_continuation_falls_back_to_a_retry_and_is_not_tried_again(api, stream, behaviour):
    server = ContinuationServer(30, 3, behaviour)
    client = server.create_client()
    _, text, *_, source = read_whole_response(client, api, 20, stream)
    assert (text, len(server.requests), report(source).outcome) == (" w0 w1 w2", 3, "completed")

    server.thinking *= 1000
    send_request(client.route("cold"), api, 20)
    assert [len(request.get("messages") or request["input"]) for request in server.requests[3:]] == [1, 1]


@both_apis
def test_a_new_response_in_place_of_a_continuation_is_not_joined_to_the_old(api):
    response = send_request(ContinuationServer(30, 6, "ignores").create_client(), api, 20)
    assert (text_of(response), report(response).wasted_tokens) == (" anew w0 w1 w2 w3 w4 w5", 20)
    # A continuation of text gets only the tokens that the text lacks, so it does not use up the retry.
    response = send_request(ContinuationServer(18, 6, "ignores").create_client(), api, 20)
    assert (text_of(response), len(report(response).attempts)) == (" w0 w1 w2 w3 w4 w5", 3)


@both_apis
@pytest.mark.parametrize("behaviour", ["ignores", "refuses"])
def test_text_that_a_stream_has_shown_is_never_followed_by_another_answer(api, behaviour):
    server = ContinuationServer(18, 6, behaviour)
    events = list(stream := send_request(server.create_client(), api, 20, stream=True))
    if api == "chat":
        text = "".join(event.choices[0].delta.content or "" for event in events)
        assert events[-1].choices[0].finish_reason == "length"
    else:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert events[-1].type == "response.incomplete"
    assert (text, report(stream).outcome, len(server.requests)) == (" w0 w1", "truncated", 2)


@both_apis
def test_a_server_that_only_ends_the_text_sent_back_does_not_make_it_complete(api):
    assert text_of(send_request(ContinuationServer(18, 6, "stops").create_client(), api, 20)) == " w0 w1 w2 w3 w4 w5"
    events = list(stream := send_request(ContinuationServer(18, 6, "stops").create_client(), api, 20, stream=True))
    assert report(stream).outcome == "truncated"
    assert (
        events[-1].choices[0].finish_reason == "length" if api == "chat" else events[-1].type == "response.incomplete"
    )


@plain_and_streamed
def test_text_that_repeats_itself_is_not_taken_for_an_echo(stream):
    server = ContinuationServer(18, 4, "adds")
    server.text = [" 0,000,000,000,000,000"] * 4
    assert read_whole_response(server.create_client(), "chat", 19, stream)[1] == "".join(server.text)


@both_apis
def test_raw_and_async_callers_get_the_whole_response_too(api):
    server = ContinuationServer(18, 6, "adds")
    raw = send_request(server.create_client().with_raw_response, api, 20)
    assert text_of(raw.parse()) == "".join(server.text)
    assert int(raw.headers["content-length"]) == len(raw.content)
    assert text_of(asyncio.run(send_request(server.create_client(AsyncGuardedClient), api, 20))) == "".join(server.text)


@both_apis
def test_max_cap_bounds_the_whole_response(api):
    server = ContinuationServer(500, 6)
    with pytest.raises(TruncatedError, match="cap of 100") as raised:
        send_request(server.create_client(max_cap=100), api, 20)
    assert server.generated == report(raised.value).wasted_tokens == 100


def test_the_route_learns_the_length_of_the_whole_response():
    rig = Rig(Turn(thinking=27_000), dialect="llama.cpp")
    for _ in range(2):
        rig.ask("chat", model="deepseek-r1", cap=60)
    assert [attempt.carried_tokens for attempt in rig.reports[0].attempts] == [0, 60]
    assert rig.caps[-1] > 27_000


@both_apis
@plain_and_streamed
def test_a_forced_answer_closes_the_real_reasoning(api, stream):
    server = ContinuationServer(500, 3)
    thinking, text, *_, source = read_whole_response(
        server.create_client(max_cap=40, force_answer=True), api, 40, stream
    )
    assert thinking.startswith("".join(server.thinking[:40]))
    assert (text.split(), server.generated, report(source).forced) == (["w0", "w1", "w2"], 43, True)


@pytest.mark.parametrize(
    ("kind", "message", "fields"),
    [
        ("sglang", {"content": "<think>\n aaa aab"}, {"continue_final_message": True}),
        ("vllm", {"content": "", "reasoning": " aaa aab"}, {"add_generation_prompt": False}),
        ("deepseek", {"content": "", "reasoning_content": " aaa aab", "prefix": True}, {}),
    ],
)
def test_other_servers_continue_in_their_own_way_once_told_to(kind, message, fields):
    rig = Rig(Turn(thinking=9), dialect="llama.cpp", host={"like": kind, "continues": True}, raise_on="never")
    rig.ask("chat", model="local", cap=2)
    assert rig.model.requests[1].body["messages"][-1] == {"role": "assistant", **message}
    assert fields.items() <= rig.model.requests[1].body.items()

    rig = Rig(Turn(thinking=9), dialect="llama.cpp", host={"like": kind})
    rig.ask("chat", model="local", cap=2)
    assert (len(rig.sent["messages"]), "cap_retried" in rig.causes) == (1, True)


@pytest.mark.parametrize(
    ("options", "retry_cap"), [({"n": 2}, pytest.approx(125_000 / 2, abs=10)), ({"logprobs": True}, 100_000)]
)
def test_what_cannot_be_joined_is_retried(options, retry_cap):
    rig = Rig(Turn(thinking=90), dialect="llama.cpp")
    rig.ask("chat", model="local", cap=20, **options)
    assert (rig.caps, len(rig.sent["messages"])) == ([20, retry_cap], 1)


def test_continues_needs_a_way_to_continue():
    with pytest.raises(PolicyError, match="vllm"):
        Policy(hosts={URL: {"continues": True}})
