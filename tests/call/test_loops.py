"""Repetition loops are stopped, and get a new sample or a forced answer in place of a higher cap."""

import asyncio
import json
from itertools import chain, cycle, islice

import openai
import pydantic
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Turn
from tests.call.dialect_server import Server, build_completion
from tests.call.reasoning_server import ReasoningServer, build_error, loop_in_reasoning, repeat, say, think
from tests.rig import FUNCTION, Rig

both_modes = pytest.mark.parametrize("stream", [False, True])
JSON_MODE = {"response_format": {"type": "json_object"}}


def serve_in_turn(*outputs, **options):
    """The last output is repeated."""
    server = ReasoningServer(lambda body: outputs[min(len(server.bodies), len(outputs)) - 1](), **options)
    return server


def answer():
    return think(20) + say("51")


@pytest.mark.parametrize(
    "text", ["Wait, let me check the result one more time. ", "让我再检查一遍结果。", 'a "b"\\\n ']
)
def test_a_loop_in_streamed_reasoning_is_stopped_and_resampled_at_the_same_cap(text):
    server = serve_in_turn(lambda: loop_in_reasoning(text), answer)
    assert server.ask(stream=True, max_tokens=32_000) == "51"
    assert (server.caps, server.applied[-2:]) == ([32_000, 32_000], ["loop_stopped", "resampled"])
    assert server.token_counts[0] < 5000
    call_report = server.reports[-1]
    assert [(attempt.cut, attempt.purpose) for attempt in call_report.attempts] == [("loop", "ask"), (None, "resample")]
    assert call_report.wasted_tokens == call_report.attempts[0].usage.output_tokens > 0


def test_an_async_stream_and_an_async_plain_call_are_stopped_too():
    server = serve_in_turn(loop_in_reasoning, answer, loop_in_reasoning, answer)

    async def ask_twice():
        create = server.create_async_client().chat.completions.create
        request = {"model": "m", "messages": [], "max_tokens": 32_000}
        chunks = [chunk async for chunk in await create(**request, stream=True)]
        return chunks[-2].choices[0].delta.content, (await create(**request)).choices[0].message.content

    assert asyncio.run(ask_twice()) == ("51", "51")
    assert max(server.token_counts) < 5000


@both_modes
def test_a_second_loop_has_its_answer_forced_from_the_reasoning_before_it(stream):
    server = serve_in_turn(loop_in_reasoning, loop_in_reasoning, answer)
    assert server.ask(stream=stream, max_tokens=8000) == "51"
    quote = server.bodies[-1]["messages"][-1]["content"]
    assert "".join(text for _, text in think(100)) in quote
    assert quote.count("one more time") <= 2
    assert (server.caps, server.bodies[-1]["reasoning_effort"]) == ([8000] * 3, "none")


def test_at_temperature_0_a_loop_is_not_resampled():
    server = serve_in_turn(loop_in_reasoning, answer)
    server.ask(stream=True, temperature=0)
    assert [attempt.purpose for attempt in server.reports[-1].attempts] == ["ask", "force"]


def test_after_one_loop_the_routes_plain_calls_are_streamed_and_stopped():
    server = serve_in_turn(loop_in_reasoning, answer, loop_in_reasoning, answer)
    assert [server.ask(max_tokens=20_000) for _ in range(2)] == ["51", "51"]
    assert [bool(body.get("stream")) for body in server.bodies] == [False, True, True, True]
    assert server.token_counts[0] == 20_000 > 5000 > server.token_counts[2]
    server.client.route("other").chat.completions.create(model="m", messages=[])
    assert "stream" not in server.bodies[-1]


def test_plain_calls_stay_plain_where_closing_a_stream_saves_nothing():
    server = serve_in_turn(loop_in_reasoning, answer, host={"finishes_closed_streams": ["*"]})
    server.ask(max_tokens=2000), server.ask(max_tokens=2000)
    assert not any("stream" in body for body in server.bodies)


def test_a_server_that_rejects_the_stream_gets_plain_calls_again():
    def generate(body):
        if body.get("stream"):
            return build_error("Your organization must be verified to stream this model.")
        return loop_in_reasoning() if len(server.bodies) == 1 else answer()

    server = ReasoningServer(generate)
    assert [server.ask(max_tokens=2000) for _ in range(2)] == ["51", "51"]
    assert ["stream" in body for body in server.bodies] == [False, True, False, False]


@both_modes
def test_no_loop_enters_the_history_or_increases_a_later_cap(stream):
    server = serve_in_turn(loop_in_reasoning)
    for _ in range(3):
        with pytest.raises(TruncatedError, match="repetition loop"):
            server.ask(stream=stream, max_tokens=1000)
    assert set(server.caps) == {1000}


def test_the_token_bucket_bounds_what_endless_loops_cost_beyond_the_callers_own_attempts():
    server = serve_in_turn(loop_in_reasoning, host={"finishes_closed_streams": ["*"]})
    for _ in range(12):
        with pytest.raises(TruncatedError):
            server.ask(max_tokens=20_000)
    assert 100_000 < sum(server.token_counts) - 12 * 20_000 <= 250_000


@both_modes
@pytest.mark.parametrize("rules", [{"stop_loops": False, "max_cap": 8000}, {"mode": "observe"}])
def test_a_loop_is_read_to_its_end_with_stop_loops_off_or_in_observe_mode(stream, rules):
    server = serve_in_turn(loop_in_reasoning, raise_on="never", **rules)
    server.ask(stream=stream, max_tokens=8000)
    assert server.token_counts == [8000]
    assert server.reports[-1].attempts[0].cut == ("loop" if "mode" in rules else "cap")
    assert ("resampled" in server.notices) == ("mode" in rules)


def test_a_stopped_stream_that_may_not_raise_ends_as_a_truncated_one():
    server = serve_in_turn(lambda: repeat("content", "and so on "), raise_on="never")
    chunks = list(server.client.chat.completions.create(model="m", messages=[], stream=True))
    assert (chunks[-1].choices[0].finish_reason, len(chunks) < 15_000) == ("length", True)


def test_json_that_runs_on_in_whitespace_is_resampled():
    server = serve_in_turn(lambda: chain(say('{"a":'), repeat("content", "\n  ")), lambda: say('{"a": 51}'))
    assert (server.ask(max_tokens=2000, **JSON_MODE), server.caps) == ('{"a": 51}', [2000, 2000])


@both_modes
def test_whitespace_after_complete_json_is_returned(stream):
    server = serve_in_turn(lambda: chain(say('{"a": 51}'), repeat("content", "\n\t ")))
    assert json.loads(server.ask(stream=stream, max_tokens=20_000, **JSON_MODE)) == {"a": 51}
    assert len(server.bodies) == 1


def test_a_loop_in_text_that_the_caller_has_seen_raises_and_is_not_repeated():
    server = serve_in_turn(lambda: repeat("content", "and so on and on "))
    with pytest.raises(TruncatedError, match=r"repetition loop.*stop_loops = false"):
        server.ask(stream=True)
    assert server.token_counts[0] < 15_000
    assert len(server.bodies) == 1


@both_modes
@pytest.mark.parametrize("line", ["I will not tell lies. ", "我不说谎。"])
def test_repetition_that_the_prompt_asks_for_survives(stream, line):
    server = serve_in_turn(lambda: say(line * 20) * 1000)
    text = server.ask(
        messages=[{"role": "user", "content": f"Write '{line}' 20,000 times."}], stream=stream, max_tokens=900
    )
    assert (text, len(server.bodies)) == (line * 18_000, 1)


@both_modes
def test_a_finished_answer_is_returned_whatever_its_reasoning_repeated(stream):
    server = serve_in_turn(lambda: [("reasoning_content", "Let me check again. ")] * 100 + say("51"))
    assert (server.ask(stream=stream), len(server.bodies)) == ("51", 1)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_a_loop_in_tool_arguments_is_stopped_on_both_apis(api):
    looping = Turn(tool_call=("read", '{"path": "' + "a/b/c/ " * 9000), visible_tokens=60_000, thinking=10)
    rig = Rig([looping, Turn(), looping, Turn(tool_call=("read", "{}"))])
    tools = [FUNCTION if api == "chat" else {"type": "function", "name": "read"}]
    rig.ask(api, cap=50_000, tools=tools)
    call_report = report(rig.ask(api, cap=50_000, tools=tools))
    assert [change.cause for change in call_report.changes] == ["loop_stopped", "resampled"]
    assert (call_report.outcome, call_report.estimated_cost_usd > 0, rig.model.open_streams) == ("completed", True, 0)


def test_without_retries_a_loop_gets_no_forced_answer():
    server = serve_in_turn(loop_in_reasoning, truncation_retries=0)
    with pytest.raises(TruncatedError):
        server.ask(stream=True)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(("opening", "row"), [("", "|   |   |\n"), ("", "0 0 0 0\n"), ("```\n", "nop\n")])
def test_a_table_or_code_that_reaches_the_cap_is_returned(opening, row):
    server = serve_in_turn(lambda: say(opening) + say(row) * 3000)
    assert (server.ask(max_tokens=2001), len(server.bodies)) == (opening + row * 2000, 1)


def test_one_tool_call_that_repeats_up_to_the_cap_is_resampled():
    call = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    server = Server(
        build_completion(None, "length", message={"tool_calls": [call] * 50}), build_completion(output_tokens=5)
    )
    assert [attempt.cut for attempt in server.chat(max_tokens=30).attempts] == ["loop", None]


def test_a_loop_that_ends_in_an_answer_is_returned_and_stays_out_of_the_history():
    server = serve_in_turn(answer, lambda: chain(islice(loop_in_reasoning(), 4000), say("51")), answer)
    assert [server.ask(max_tokens=cap) for cap in (500, 8000, 500)] == ["51"] * 3
    assert server.caps == [500, 8000, 500]


def test_a_stopped_whitespace_loop_is_counted_by_its_events():
    server = serve_in_turn(lambda: chain(say("So"), cycle(say(" "))), raise_on="never")
    server.ask(stream=True)
    assert server.reports[-1].usage.output_tokens == pytest.approx(server.token_counts[0], rel=0.1)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_stream_helper_parses_json_whose_trailing_whitespace_was_stopped(api):
    class Product(pydantic.BaseModel):
        value: int

    rig = Rig(Turn(text='{"value": 51}' + " " * 20_000, thinking=10, visible_tokens=100))
    with rig.ask(
        api, method="stream", **{"text_format" if api == "responses" else "response_format": Product}
    ) as stream:
        parsed = (
            stream.get_final_response().output_parsed
            if api == "responses"
            else stream.get_final_completion().choices[0].message.parsed
        )
    assert (parsed, "loop_stopped" in rig.causes) == (Product(value=51), True)


def test_a_new_sample_does_not_make_later_calls_wait_for_a_rate_limit():
    server = serve_in_turn(list, answer, lambda: build_error("Too many requests", 429))
    server.ask(max_tokens=500)
    with pytest.raises(openai.RateLimitError):
        server.ask(max_tokens=500)
    assert len(server.bodies) == 3


def test_a_forced_answer_that_loops_too_raises_even_if_it_repeats_the_prompt():
    server = serve_in_turn(loop_in_reasoning, lambda: repeat("content", "What is 17 times 3? "))
    with pytest.raises(TruncatedError, match="repetition loop"):
        server.ask(temperature=0, max_tokens=700)
