import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from reasoning_guard.testing import StandIn, Turn
from tests.servers import wait_until

RESPONSES = {"model": "o3", "input": "hi"}
CHAT = {"model": "o3", "messages": [{"role": "user", "content": "hi"}]}
USAGE = {"stream_options": {"include_usage": True}}


def test_the_stream_helpers_rebuild_text_from_words(connect):
    model = StandIn(Turn("one two  three\n", thinking=10, visible_tokens=4))
    client = connect(model)
    with client.responses.stream(**RESPONSES) as stream:
        words = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    with client.chat.completions.stream(**CHAT, **USAGE) as stream:
        completion = stream.get_final_completion()

    assert words == ["one", " two", "  three", "\n"]
    assert response.output_text == completion.choices[0].message.content == "one two  three\n"
    assert response.usage.output_tokens == completion.usage.completion_tokens == 14
    assert model.open_streams == 0


def test_the_stream_helpers_rebuild_tool_calls_and_refusals(connect):
    call, refusal = Turn(tool_call=("add", '{"a": 1, "b": 2}')), Turn(refusal="I will not.")
    client = connect(StandIn([call, refusal, call, refusal]))
    items, messages = [], []
    for _ in range(2):
        with client.responses.stream(**RESPONSES) as stream:
            items.append(stream.get_final_response().output[-1])
    for _ in range(2):
        with client.chat.completions.stream(**CHAT) as stream:
            messages.append(stream.get_final_completion().choices[0].message)

    assert items[0].arguments == messages[0].tool_calls[0].function.arguments == '{"a": 1, "b": 2}'
    assert items[1].content[0].refusal == messages[1].refusal == "I will not."


@pytest.mark.parametrize(
    ("turn", "last"),
    [
        (Turn(thinking=10), "response.completed"),
        (Turn(thinking=10, tool_call=("f", "{}")), "response.completed"),
        (Turn(thinking=500), "response.incomplete"),
        (Turn(thinking=10, failed=True), "response.failed"),
        (Turn(thinking=10, overrides={"status": "incomplete"}), "response.incomplete"),
        (Turn(drop_after=2), "response.in_progress"),
    ],
)
def test_events_fit_the_sdks_types_and_end_as_scripted(connect, turn, last):
    events = list(connect(StandIn(turn)).responses.create(**RESPONSES, max_output_tokens=100, stream=True))
    assert events[-1].type == last
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        type(event).model_validate(event.to_dict())


def test_chat_sends_usage_only_when_asked(connect):
    create = connect(StandIn(Turn(overrides={"model": "o3-2025-04-16"}))).chat.completions.create
    assert [chunk.usage for chunk in create(**CHAT, stream=True)] == [None] * 3
    chunks = list(create(**CHAT, **USAGE, stream=True))
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens > 0) == ([], True)
    assert {chunk.model for chunk in chunks} == {"o3-2025-04-16"}


def test_a_failed_chat_stream_raises(connect):
    with pytest.raises(openai.APIError, match="had an error"):
        list(connect(StandIn(Turn(failed=True))).chat.completions.create(**CHAT, stream=True))


def test_llama_cpp_streams_its_reasoning(connect):
    client = connect(StandIn(Turn(thinking=5), dialect="llama.cpp"))
    chunks = client.chat.completions.create(**CHAT, max_tokens=2, stream=True)
    thoughts = [getattr(chunk.choices[0].delta, "reasoning_content", None) for chunk in chunks]
    assert thoughts == [None, " aaa", " aab", None]
    last = list(client.responses.create(**RESPONSES, max_output_tokens=2, stream=True))[-1]
    assert (last.type, last.sequence_number) == ("response.completed", None)


def test_the_first_event_comes_before_the_reasoning_and_closing_shows(connect):
    model = StandIn(Turn(thinking=60, seconds_per_token=1))
    stream = connect(model, timeout=30).responses.create(**RESPONSES, stream=True)
    assert (next(stream).type, model.open_streams) == ("response.created", 1)
    stream.close()
    wait_until(lambda: model.open_streams == 0)  # the server detects the close in its own thread
    assert model.bill.output_tokens == 61


def test_a_timeout_is_billed(connect):
    model = StandIn(Turn(thinking=60, seconds_per_token=1))
    with pytest.raises(openai.APITimeoutError):
        connect(model).responses.create(**RESPONSES, timeout=openai.Timeout(30, read=0.01))
    wait_until(lambda: model.bill.calls)  # the server may read the request after the client's timeout
    assert model.bill.output_tokens == 61


def test_threads_share_a_script_and_a_bill(connect):
    model = StandIn([Turn(str(number), thinking=9) for number in range(40)])
    client = connect(model)
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: client.responses.create(**RESPONSES), range(40)))
    assert sorted(int(response.output_text) for response in responses) == list(range(40))
    assert (len({response.id for response in responses}), model.bill.output_tokens) == (40, 400)


def test_async_waiting_leaves_the_loop_free():
    model = StandIn(lambda request: Turn(delay=60 if request.api == "responses" else 0))

    async def main():
        async with openai.AsyncOpenAI(**model.async_options(), max_retries=0) as client:
            slow = asyncio.create_task(client.responses.create(**RESPONSES))
            while not model.requests:
                await asyncio.sleep(0.001)
            async with client.chat.completions.stream(**CHAT) as stream:
                assert (await stream.get_final_completion()).choices[0].message.content == "42"
            assert slow.cancel()
            with pytest.raises(openai.APITimeoutError):
                await client.responses.create(**RESPONSES, timeout=0.01)

    asyncio.run(main())
    assert (model.bill.calls, model.open_streams) == (3, 0)


def test_background_work_advances_by_polls_and_is_billed_once(connect):
    model = StandIn(Turn(thinking=9))
    responses = connect(model).responses
    queued = responses.create(**RESPONSES, background=True)
    polls = [responses.retrieve(queued.id) for _ in range(3)]
    assert (queued.status, queued.usage) == ("queued", None)
    assert [poll.status for poll in polls] == ["in_progress", "completed", "completed"]
    assert polls[-1].usage.output_tokens == model.bill.output_tokens == 10
    assert responses.cancel(queued.id).status == "completed"


def test_a_cancelled_response_stays_cancelled(connect):
    responses = connect(StandIn()).responses
    cancelled = responses.cancel(responses.create(**RESPONSES, background=True).id)
    assert (cancelled.status, cancelled.usage) == ("cancelled", None)
    assert responses.retrieve(cancelled.id).status == "cancelled"


def test_a_dropped_background_stream_resumes(connect):
    model = StandIn(Turn(drop_after=3))
    responses = connect(model).responses
    first = list(responses.create(**RESPONSES, background=True, stream=True))
    rest = list(responses.retrieve(first[0].response.id, stream=True, starting_after=2))
    assert (len(first), rest[0].sequence_number, rest[-1].response.output_text) == (3, 3, "42")
    assert (responses.retrieve(first[0].response.id).status, model.bill.calls) == ("completed", 1)
