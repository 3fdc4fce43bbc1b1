"""A stream that is truncated before any visible output continues in the same object, as one coherent response."""

import asyncio
import json
import threading

import httpx2
import openai
import pydantic
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS, both_apis, create_warm_rig
from tests.rig import Rig, text_of

LONG = Turn(text="one two three", thinking=30_000)


class Order(pydantic.BaseModel):
    sku: str


def get_final_result(stream, api):
    return stream.get_final_response() if api == "responses" else stream.get_final_completion()


def join_text(events):
    if hasattr(events[0], "choices"):
        return "".join(choice.delta.content or "" for event in events for choice in event.choices)
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def serve_streams(rig, *bodies):
    """A client whose requests get these streams of events, in turn."""
    caps, remaining = [], iter(bodies)

    def respond(request):
        caps.append(json.loads(request.content).get("max_output_tokens"))
        chunks = (
            event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()
            for event in next(remaining)
        )
        return httpx2.Response(200, content=iter(chunks), headers={"content-type": "text/event-stream"})

    return rig.new_client(http_client=httpx2.Client(transport=httpx2.MockTransport(respond))), caps


def build_event(kind, name, **response):
    return {"type": f"response.{kind}", "response": {"id": name, "output": [], **response}}


@both_apis
@pytest.mark.parametrize("is_async", [False, True])
def test_the_caller_sees_the_events_of_one_response(api, is_async):
    rig, untruncated = Rig(LONG), Rig(LONG)

    async def read():
        return [event async for event in await rig.ask(api, client=rig.async_client(), stream=True, cap=100)]

    events = asyncio.run(read()) if is_async else list(rig.ask(api, stream=True, cap=100))
    expected = list(untruncated.ask(api, stream=True, cap=100_000))
    if api == "chat":  # the first attempt's opening chunk has passed, so the retry's arrives as an empty delta
        assert events.pop(1).choices[0].delta.to_dict() == {"content": ""}
        assert [chunk.choices for chunk in events] == [chunk.choices for chunk in expected]
    assert [getattr(event, "type", None) for event in events] == [getattr(event, "type", None) for event in expected]
    assert (
        len({getattr(event, "response", event).id for event in events if hasattr(event, "response") or api == "chat"})
        == 1
    )
    assert (join_text(events), rig.caps, rig.model.open_streams) == ("one two three", [100, 100_000], 0)
    assert [(call_report.outcome, call_report.usage.output_tokens) for call_report in rig.reports] == [
        ("completed", rig.model.bill.output_tokens)
    ]


@both_apis
def test_the_sdks_helpers_parse_the_recovered_response(api):
    rig = Rig(Turn(text='{"sku": "A1"}', thinking=30_000))
    shape = {"text_format" if api == "responses" else "response_format": Order}
    with rig.ask(api, method="stream", cap=100, **shape) as stream:
        final = get_final_result(stream, api)
    assert (final.output_parsed if api == "responses" else final.choices[0].message.parsed) == Order(sku="A1")
    assert report(stream).wasted_tokens == 100


def test_a_chat_stream_that_has_shown_reasoning_continues_under_one_id_and_one_role():
    rig = Rig(Turn(text="Paris", thinking=900), dialect="llama.cpp")
    chunks = list(rig.ask("chat", model="local", cap=60, stream=True))
    assert (join_text(chunks), rig.caps, len({chunk.id for chunk in chunks})) == ("Paris", [60, 99_940], 1)
    assert [chunk.choices[0].delta.role for chunk in chunks if chunk.choices[0].delta.role] == ["assistant"]
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == ["stop"]


def build_reasoning_stream(name, *ending):
    item = {"id": f"rs_{name}", "type": "reasoning", "summary": []}
    events = [
        build_event("created", name),
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.reasoning_text.delta", "output_index": 0, "content_index": 0, "delta": "Hmm"},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        *ending,
    ]
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def build_truncated_and_complete():
    at = {"output_index": 1, "content_index": 0, "item_id": "msg"}
    part = {"type": "output_text", "text": "Paris", "annotations": []}
    message = {"id": "msg", "type": "message", "role": "assistant", "content": [part]}
    whole = build_reasoning_stream(
        "second",
        {"type": "response.output_item.added", "output_index": 1, "item": {**message, "content": []}},
        {"type": "response.content_part.added", **at, "part": {**part, "text": ""}},
        {"type": "response.output_text.delta", **at, "delta": "Paris", "logprobs": []},
        build_event("completed", "second", output=[{"id": "rs_second", "type": "reasoning", "summary": []}, message]),
    )
    return build_reasoning_stream("first", build_event("incomplete", "first")), whole


def test_a_responses_stream_that_has_shown_reasoning_continues_where_ids_cannot_be_reused():
    rig = Rig(host={"keeps_responses": False})
    client, _ = serve_streams(rig, *build_truncated_and_complete())
    with rig.ask(client=client, method="stream", cap=100) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.output_index for event in events if event.type == "response.output_item.added"] == [0, 1]
    assert (final.id, final.output_text, [item.id for item in final.output]) == (
        "first",
        "Paris",
        ["rs_first", "msg"],
    )


def test_where_ids_can_be_reused_a_stream_with_a_summary_gets_twice_the_default_cap_and_no_retry():
    rig = Rig()
    client, caps = serve_streams(rig, *build_truncated_and_complete())
    with pytest.raises(TruncatedError):
        list(rig.ask(client=client, stream=True, cap=100, reasoning={"summary": "auto"}))
    assert (caps, "not_retried" in rig.causes) == ([50_000], True)


@both_apis
def test_a_stream_that_has_shown_text_is_never_repeated(api):
    rig = Rig(Turn(text="one two three four", thinking=24_995, visible_tokens=10))
    assert (join_text(list(rig.ask(api, stream=True, cap=25_000))), rig.caps) == ("one two t", [25_000])


@both_apis
@pytest.mark.parametrize("second", [Turn(error=Refusal(401, "No.")), Turn(failed=True), Turn(thinking=9, drop_after=1)])
def test_when_the_retry_fails_the_earlier_stream_decides(api, second):
    rig, events = Rig([ENDLESS, second]), []
    with pytest.raises(TruncatedError, match="cap of 100 "):
        events.extend(rig.ask(api, client=rig.client.with_options(max_retries=0), stream=True, cap=100))
    assert (events[-1].type if api == "responses" else events[-1].choices[0].finish_reason) in (
        "response.incomplete",
        "length",
    )
    assert ([len(call_report.attempts) for call_report in rig.reports], rig.model.open_streams) == ([2], 0)


@both_apis
def test_closing_a_recovered_stream_closes_its_second_response(api):
    rig = Rig(Turn(text="word " * 50, thinking=30_000))
    with rig.ask(api, stream=True, cap=100) as stream:
        next(event for event in stream if join_text([event]))
    assert ([call_report.outcome for call_report in rig.reports], len(rig.caps), rig.model.open_streams) == (
        ["abandoned"],
        2,
        0,
    )


@both_apis
def test_an_empty_stream_can_be_forced(api):
    rig = Rig(lambda sent: Turn(thinking=5) if sent.effort == "minimal" else ENDLESS, force_answer=True, max_cap=500)
    with rig.ask(api, method="stream") as stream:
        assert (text_of(get_final_result(stream, api)), report(stream).forced) == ("42", True)


@pytest.mark.parametrize(
    "refusal",
    [
        {"type": "error", "error": {"code": "rate_limit_exceeded", "message": "Slow down."}},
        {"type": "error", "code": "429", "message": "Too many requests."},
        build_event("failed", "first", error={"code": "context_length_exceeded", "message": "Too long."}),
    ],
)
def test_a_rejection_inside_a_stream_is_free_and_reverts_the_increase(refusal):
    rig = create_warm_rig()
    client, caps = serve_streams(rig, [build_event("created", "first"), refusal], build_truncated_and_complete()[1])
    events = list(rig.ask(client=client, stream=True, cap=100))
    assert (caps, events[0].response.id, join_text(events)) == ([25_000, 100], "second", "Paris")
    assert rig.last.attempts[0].cost_usd == 0


def test_a_rejection_of_the_callers_own_cap_reaches_the_caller_as_it_came():
    rig, events = Rig(), []
    refusal = {"type": "error", "error": {"code": "rate_limit_exceeded", "message": "Slow down."}}
    client, caps = serve_streams(rig, [build_event("created", "first"), refusal])
    with pytest.raises(openai.APIError, match="Slow down"):
        events.extend(rig.ask(client=client, stream=True, cap=30_000))
    assert (caps, [event.type for event in events], rig.last.outcome) == ([30_000], ["response.created"], "failed")


def test_a_keep_alive_releases_the_opening_event_at_once_and_no_retry_follows():
    rig, events = Rig(), []

    def generate_events():
        yield build_event("created", "first")
        assert events == []
        yield {"type": "keepalive", "sequence_number": 1}
        assert [event.type for event in events] == ["response.created", "keepalive"]
        yield build_event("incomplete", "first")

    client, caps = serve_streams(rig, generate_events(), build_truncated_and_complete()[1])
    with pytest.raises(TruncatedError) as caught:
        events.extend(rig.ask(client=client, stream=True, cap=100))
    assert (caps, events[-1].type, caught.value.response.id) == ([100], "response.incomplete", "first")


def test_a_keep_alive_does_not_prevent_a_retry_where_ids_cannot_be_reused():
    rig, keep_alive = Rig(host={"keeps_responses": False}), {"type": "keepalive", "sequence_number": 1}
    client, caps = serve_streams(
        rig,
        [build_event("created", "first"), keep_alive, build_event("incomplete", "first")],
        build_truncated_and_complete()[1],
    )
    assert (join_text(list(rig.ask(client=client, stream=True, cap=100))), caps) == ("Paris", [100, 100_000])


def test_a_chat_streams_opening_chunk_does_not_wait_for_its_reasoning(clock):
    rig = Rig()
    opening, text = {"role": "assistant"}, {"content": "42"}

    def generate_events():
        yield {"choices": [{"index": 0, "delta": opening}]}
        clock.elapsed_s += 50
        yield {"choices": [{"index": 0, "delta": text, "finish_reason": "stop"}]}

    client, _ = serve_streams(rig, generate_events())
    arrival_times = [clock.elapsed_s for _ in rig.ask("chat", client=client, stream=True, cap=100)]
    assert arrival_times == [0, 50]


def test_a_stream_that_another_thread_closes_is_not_sent_again():
    rig, streams = Rig(), []

    def close_between_events():
        yield build_event("created", "first")
        closer = threading.Thread(target=streams[0].close)
        closer.start()
        closer.join()
        yield build_event("incomplete", "first")

    client, caps = serve_streams(rig, close_between_events())
    streams.append(rig.ask(client=client, stream=True, cap=100))
    with pytest.raises(TruncatedError):
        list(streams[0])
    assert caps == [100]


def test_a_retry_that_stops_while_reasoning_is_not_a_silent_empty_response():
    rig = Rig([Turn(thinking=900), Turn(thinking=900, drop_after=3)], dialect="llama.cpp")
    with pytest.raises(TruncatedError):
        list(rig.ask("chat", model="local", cap=60, stream=True))


def test_comments_pass_while_the_opening_waits():
    rig = Rig()
    client, _ = serve_streams(
        rig, [build_event("created", "first"), b": keep-alive\n\n", build_event("completed", "first")]
    )
    with client.responses.with_streaming_response.create(
        model="r-old", input="Hi", max_output_tokens=100, stream=True
    ) as raw:
        assert next(raw.iter_bytes()) == b": keep-alive\n\n"


@pytest.mark.parametrize("request_and_rules", [({}, {}), ({"cap": 30_000}, {"truncation_retries": 0})])
def test_the_opening_does_not_wait_where_no_other_attempt_could_follow(request_and_rules):
    request, rules = request_and_rules
    rig = Rig(Turn(thinking=1000, seconds_per_token=1), **rules)
    with rig.ask(stream=True, timeout=0.2, **request) as stream:
        assert (next(stream).type, report(stream).outcome) == ("response.created", "pending")
