"""Streams pass through, and each ends in one report and one span."""

import asyncio
import gc
import json

import httpx2
import openai
import pydantic
import pytest
from opentelemetry import trace

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS, both_apis
from tests.rig import FUNCTION, Rig
from tests.servers import wait_until

LONG = Turn(text="word " * 50, thinking=100)


class Order(pydantic.BaseModel):
    sku: str


def assert_ended_once(rig, outcome):
    assert ([call_report.outcome for call_report in rig.reports], len(rig.spans)) == ([outcome], 1)
    assert rig.metric("calls_total", outcome=outcome) == rig.metric("calls_total") == 1


@both_apis
def test_a_finished_stream_is_counted_with_its_waits(api):
    rig = Rig(Turn(thinking=50, seconds_per_token=0.001, delay=0.01))
    stream = rig.ask(api, stream=True, cap=100)
    next(stream)
    assert (report(stream).outcome, rig.model.open_streams) == ("pending", 1)
    list(stream)
    assert_ended_once(rig, "completed")
    call_report = report(stream)
    assert (call_report.usage.output_tokens, rig.caps) == (rig.model.bill.output_tokens, [100])
    assert 0 < call_report.first_chunk_s < call_report.first_token_s <= call_report.duration_s


@both_apis
def test_an_empty_stream_that_stays_empty_raises_after_its_last_event(api):
    rig, events = Rig(ENDLESS), []
    with pytest.raises(TruncatedError) as caught:
        events.extend(rig.ask(api, stream=True, cap=100))
    assert (events[-1].type if api == "responses" else events[-1].choices[0].finish_reason) in (
        "response.incomplete",
        "length",
    )
    assert (report(caught.value).wasted_tokens, rig.caps) == (100_100, [100, 100_000])
    assert caught.value.response.id is not None
    assert_ended_once(rig, "empty")


@both_apis
@pytest.mark.parametrize(
    ("turn", "outcome"),
    [
        (Turn(text="word " * 50, thinking=80), "truncated"),
        (Turn(filtered=True, thinking=5), "filtered"),
    ],
)
def test_other_endings_raise_nothing(api, turn, outcome):
    rig = Rig(turn, max_cap=100)
    list(rig.ask(api, stream=True))
    assert_ended_once(rig, outcome)
    assert rig.last.cost_usd is not None


def test_a_failed_stream_keeps_its_usage():
    rig = Rig(Turn(failed=True, thinking=70))
    with rig.ask(method="stream") as stream, pytest.raises(RuntimeError):
        stream.get_final_response()
    assert_ended_once(rig, "failed")
    assert report(stream).usage.output_tokens == 70


def test_an_error_event_in_a_chat_stream_is_the_sdks_error():
    rig = Rig(Turn(failed=True))
    with pytest.raises(openai.APIError):
        list(rig.ask("chat", stream=True))
    assert_ended_once(rig, "failed")


@both_apis
def test_a_stream_that_times_out_has_failed(api):
    rig = Rig(Turn(thinking=1000, seconds_per_token=1))
    with pytest.raises(Exception, match=r"(?i)time"):
        list(rig.ask(api, stream=True, timeout=0.05))
    assert_ended_once(rig, "failed")


@both_apis
def test_a_half_written_tool_call_in_a_stream_raises(api):
    rig = Rig(Turn(tool_call=("read", '{"path": "/a/b/c"}'), thinking=95, visible_tokens=10), max_cap=100)
    with pytest.raises(TruncatedError):
        list(rig.ask(api, stream=True, **({"tools": [FUNCTION]} if api == "chat" else {})))


@pytest.mark.parametrize(("api", "error"), [("responses", ValueError), ("chat", openai.LengthFinishReasonError)])
def test_usage_survives_a_helper_that_raises_on_truncated_json(api, error):
    rig = Rig(Turn(text='{"sku": "A1"}', thinking=95, visible_tokens=10), max_cap=100)
    shape = {"text_format" if api == "responses" else "response_format": Order}
    with pytest.raises(error), rig.ask(api, method="stream", **shape) as stream:
        stream.until_done()
    assert [call_report.usage.output_tokens for call_report in rig.reports] == [100]


@pytest.mark.parametrize(("asked", "sent", "shown"), [(None, True, False), (True, True, True), (False, False, False)])
def test_the_usage_chunk_is_shown_only_to_a_caller_who_asked(asked, sent, shown):
    rig = Rig()
    chunks = list(
        rig.ask("chat", stream=True, **({} if asked is None else {"stream_options": {"include_usage": asked}}))
    )
    assert rig.sent["stream_options"] == {"include_usage": sent}
    assert (any(not chunk.choices for chunk in chunks), rig.last.cost_usd is not None) == (shown, sent)


def test_usage_is_not_asked_for_without_a_stream_or_where_the_host_says_not_to():
    for rig, stream in ((Rig(), False), (Rig(host={"stream_usage": False}), True)):
        rig.ask("chat", stream=stream)
        assert "stream_options" not in rig.sent


@pytest.mark.parametrize("status", [400, 422])
def test_a_server_that_refuses_stream_options_is_asked_once(status):
    refusal = Refusal(status, "Unknown field: stream_options")
    rig = Rig(lambda sent: Turn(error=refusal if "stream_options" in sent.body else None))
    for _ in range(2):
        assert list(rig.ask("chat", stream=True))
    assert len(rig.model.requests) == 3


@both_apis
@pytest.mark.parametrize("leave", ["close", "with", "drop", "drop_unread"])
def test_leaving_a_stream_early_gives_one_report_of_unknown_cost(api, leave, real_clock):
    rig = Rig(LONG)
    stream = rig.ask(api, stream=True)
    if leave != "drop_unread":
        next(stream)
    if leave == "close":
        stream.close()
    elif leave == "with":
        with stream:
            pass
    del stream
    gc.collect()
    wait_until(lambda: rig.spans)
    assert_ended_once(rig, "abandoned")
    assert rig.last.cost_usd is None
    assert leave == "drop_unread" or rig.model.open_streams == 0


@both_apis
@pytest.mark.parametrize("streams", [True, False])
def test_cancellation_propagates_and_is_counted_once(api, streams):
    rig = Rig(Turn(thinking=1000, seconds_per_token=1))

    async def read():
        async for _ in await rig.ask(api, client=rig.async_client(), stream=streams):
            pass

    async def main():
        task = asyncio.create_task(read())
        while not rig.model.requests:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert_ended_once(rig, "abandoned")
    assert rig.last.cost_usd is None


def test_a_stream_opened_in_one_task_closes_in_another(caplog):
    rig = Rig(LONG)

    async def main():
        stream = await asyncio.create_task(rig.ask(client=rig.async_client(), stream=True))
        await anext(stream)
        assert not trace.get_current_span().is_recording()
        await asyncio.create_task(stream.close())

    asyncio.run(main())
    assert_ended_once(rig, "abandoned")
    assert "context" not in caplog.text.lower()


def serve_in_chunks(rig, body, size):
    def respond(request):
        pieces = [body[at : at + size] for at in range(0, len(body), size)]
        return httpx2.Response(200, content=iter(pieces), headers={"content-type": "text/event-stream"})

    return rig.new_client(http_client=httpx2.Client(transport=httpx2.MockTransport(respond)))


@both_apis
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_the_report_does_not_depend_on_how_the_bytes_are_split(api, newline, size):
    rig = Rig(Turn(text='say "usage": {"finish_reason": "length"} é', thinking=40))
    bare = openai.OpenAI(**rig.model.options())
    resource = bare.responses if api == "responses" else bare.chat.completions
    request = {"input": "Hi"} if api == "responses" else {"messages": [], "stream_options": {"include_usage": True}}
    with resource.with_streaming_response.create(model="r-old", stream=True, **request) as raw:
        body = raw.read().replace(b"\n", newline)
    events = list(rig.ask(api, client=serve_in_chunks(rig, body, size), stream=True))
    assert len(events) == body.count(b"data: {") - (api == "chat")
    assert (rig.last.outcome, rig.last.usage.output_tokens) == ("completed", rig.model.bill.output_tokens)


def test_azures_empty_chunks_running_totals_and_a_missing_done_mark_are_tolerated():
    rig = Rig()
    events = [
        '{"model":"","choices":[]}',
        '{"choices":[{"index":0,"delta":null}]}',
        '{"choices":[{"index":0,"delta":{"content":"Hi"}}],"usage":{"prompt_tokens":5,"completion_tokens":1}}',
        '{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}],"usage":{"prompt_tokens":5,"completion_tokens":2}}',
    ]
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    assert len(list(rig.ask("chat", client=serve_in_chunks(rig, body, 50), stream=True))) == 4
    assert (rig.last.outcome, rig.last.usage.output_tokens) == ("completed", 2)


@both_apis
def test_a_truncation_on_llama_cpp_is_seen_in_a_stream(api):
    rig = Rig(Turn(thinking=900), dialect="llama.cpp", truncation_retries=0)
    with pytest.raises(TruncatedError):
        list(rig.ask(api, model="local", cap=100, stream=True))
    assert rig.last.first_token_s is None


def test_a_usage_chunk_for_each_choice_is_summed():
    rig, events = Rig(), []
    for index, tokens in enumerate((8, 67)):
        events.append({"choices": [{"index": index, "delta": {"content": "x"}, "finish_reason": "stop"}]})
        events.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": tokens}})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    list(rig.ask("chat", client=serve_in_chunks(rig, body, 50), stream=True, n=2))
    assert (rig.last.usage.input_tokens, rig.last.usage.output_tokens) == (5, 75)


def test_raw_bytes_outlive_the_objects_that_they_came_from():
    rig = Rig()
    create = rig.client.responses.with_raw_response.create
    chunks = create(model="r-old", input="Hi", stream=True).http_response.iter_bytes()
    gc.collect()
    assert b"response.completed" in b"".join(chunks)
    assert_ended_once(rig, "completed")


def test_an_empty_chat_helper_still_raises_the_sdks_error_type():
    rig = Rig(ENDLESS)
    with pytest.raises(openai.LengthFinishReasonError) as caught, rig.ask("chat", method="stream") as stream:
        stream.get_final_completion()
    assert (isinstance(caught.value, TruncatedError), caught.value.completion.usage.completion_tokens) == (
        True,
        128_000,
    )


def test_a_chat_stream_with_usage_and_no_finish_reason_is_complete():
    rig = Rig()
    body = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
    body += b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":2}}\n\ndata: [DONE]\n\n'
    list(rig.ask("chat", client=serve_in_chunks(rig, body, 50), stream=True))
    assert (rig.last.outcome, rig.last.usage.output_tokens) == ("completed", 2)


def test_an_earlier_attempts_truncation_is_not_raised_from_a_later_stream():
    rig = Rig([Turn(error=Refusal.cap_spent()), Turn(text="word " * 9, drop_after=4)])
    with pytest.raises(openai.APIConnectionError, match="ended before"):
        list(rig.ask("chat", stream=True, cap=9))
