"""Each way in which a response can be unusable, and the remedy that it gets."""

import json

import httpx2
import openai
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Turn
from tests.call.dialect_server import ASK, Server, build_chunks, build_completion, build_response
from tests.call.reasoning_server import ReasoningServer, say, think
from tests.rig import APIS, FUNCTION, Rig

both_modes = pytest.mark.parametrize("stream", [False, True])
TOOL_RESULT = [{"role": "tool", "tool_call_id": "1", "content": "sent"}]


def build_call(arguments, index=0):
    return {"index": index, "id": f"c{index}", "type": "function", "function": {"name": "read", "arguments": arguments}}


@pytest.mark.parametrize(
    "unusable",
    [
        {"usage": {"prompt_tokens": 9, "completion_tokens": 0}},
        {"choices": []},
        {"choices": None},
        build_completion(""),
        build_completion(None, "tool_calls"),
        build_completion("", message={"reasoning_content": "Done."}),
        build_completion(None, "malformed_function_call"),
        build_completion("", "insufficient_system_resource"),
        build_completion(None, "tool_calls", message={"tool_calls": [build_call('{"path": "/a')]}),
        build_completion(None, "stop", message={"tool_calls": [build_call('{"path": ')]}),
        build_completion('{"a": {"b": 1}'),
    ],
)
def test_a_response_without_an_answer_is_resampled_once_and_then_raises(unusable):
    request = {"max_tokens": 500, "response_format": {"type": "json_object"}}
    server = Server(unusable, build_completion("{}"))
    call_report = server.chat(**request)
    assert (call_report.outcome, call_report.attempts[0].cut, server.caps) == ("completed", "no_answer", [500, 500])
    assert call_report.changes[-1].cause == "resampled"
    with pytest.raises(TruncatedError, match="2 sent"):
        Server(unusable).chat(**request)
    assert Server(unusable, defaults={"raise_on": "never"}).chat(**request).outcome == "empty"


@pytest.mark.parametrize(
    ("response", "options"),
    [
        (build_completion(""), {"extra_body": {"messages": TOOL_RESULT}}),
        (build_completion(""), {"extra_body": {"messages": [*ASK, {"role": "assistant", "content": "Done."}]}}),
        (build_completion(""), {"stop": ["\n"]}),
        (build_completion(None, "tool_calls", message={"tool_calls": [build_call("")]}), {}),
        (build_completion(None, "tool_calls", message={"tool_calls": [build_call("{'a': 1}")]}), {}),
        (build_completion('{"a": 1'), {}),
        (build_completion(None, message={"audio": {"id": "a", "data": "AAAA"}}), {}),
    ],
)
def test_a_response_that_may_be_what_the_caller_asked_for_is_returned(response, options):
    server = Server(response)
    assert (server.chat(**options).outcome, len(server.sent)) == ("completed", 1)


def test_reasoning_alone_after_a_tool_result_is_resampled():
    server = Server(build_completion("", message={"reasoning_content": "Report it."}), build_completion())
    assert len(server.chat(extra_body={"messages": TOOL_RESULT}).attempts) == 2


@pytest.mark.parametrize("reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY", "spii"])
def test_a_filter_is_never_retried(reason):
    server = Server(build_completion(None, reason), defaults={"force_answer": True})
    assert (server.chat(reasoning_effort="high").outcome, len(server.sent)) == ("filtered", 1)


def test_a_full_context_is_named_and_not_retried():
    server = Server(build_completion("", "model_context_window_exceeded", message={"reasoning_content": "So"}))
    with pytest.raises(TruncatedError, match=r"context window.*1 sent.*shorten the input"):
        server.chat(max_tokens=500)


@pytest.mark.parametrize(("last_arguments", "is_complete"), [('{"path": "/b"}', True), ('{"path": "/b', False)])
def test_a_streamed_tool_call_that_ends_inside_its_arguments_raises(last_arguments, is_complete):
    deltas = [
        {"tool_calls": [build_call(text, index)]} for index, text in enumerate(['{"path": "/a"}', last_arguments])
    ]
    server = Server(build_chunks(*deltas, finish="tool_calls"))
    if is_complete:
        assert server.chat(stream=True, tools=[FUNCTION]).outcome == "completed"
    else:
        with pytest.raises(TruncatedError):
            server.chat(stream=True, tools=[FUNCTION])
    assert len(server.sent) == 1


def test_an_empty_stream_is_resampled():
    server = Server([{"choices": []}], build_chunks({"content": "A"}))
    assert [attempt.outcome for attempt in server.chat(stream=True).attempts] == ["empty", "completed"]


@both_modes
def test_a_servers_default_cap_is_passed_once_and_then_known(stream):
    def generate(body):
        tokens = think(900) + say("51")
        if "max_tokens" in body:
            return tokens
        server.bodies[-1]["max_tokens"] = 400
        return tokens

    server = ReasoningServer(generate)
    assert [server.ask(stream=stream) for _ in range(3)] == ["51"] * 3
    assert server.token_counts == [400, 901, 901, 901]
    assert [each.asked_cap for each in server.reports] == [None] * 3


@pytest.mark.parametrize("reasoning_tokens", [0, 100])
def test_json_that_a_servers_default_cap_truncates_gets_a_cap_every_time(reasoning_tokens):
    def generate(body):
        body.setdefault("max_tokens", 400)
        return think(reasoning_tokens) + say("[") + [("content", f"{n}, ") for n in range(900)] + say("0]")

    server = ReasoningServer(generate)
    for _ in range(3):
        assert len(json.loads(server.ask(response_format={"type": "json_object"}))) == 901


def test_a_server_limit_that_no_cap_changes_is_tried_once():
    server = Server(build_completion("", "length", output_tokens=400, message={"reasoning_content": "So"}))
    for _ in range(3):
        with pytest.raises(TruncatedError):
            server.chat()
    assert server.caps == [None, 100_000, None, None]


@pytest.mark.parametrize("api", APIS)
def test_a_stream_that_breaks_before_any_output_uses_the_sdks_retries(api, clock):
    rig = Rig(Turn(drop_after=1))
    with pytest.raises(openai.APIConnectionError):
        list(rig.ask(api, client=rig.client.with_options(max_retries=2), cap=5000, stream=True))
    assert [attempt.retry_of for attempt in rig.last.attempts] == [None, "transport", "transport"]

    rig = Rig([Turn(drop_after=1), Turn()])
    assert '"42"' in json.dumps([event.to_dict() for event in rig.ask(api, cap=5000, stream=True)])
    assert (rig.last.outcome, rig.model.open_streams) == ("completed", 0)


@pytest.mark.parametrize("api", APIS)
def test_a_stream_that_ends_inside_its_text_raises_and_is_not_repeated(api):
    rig = Rig(Turn(text="one two three four five six", thinking=5, drop_after=8 if api == "responses" else 3))
    with pytest.raises(openai.APIConnectionError, match="ended before") as raised:
        list(rig.ask(api, stream=True))
    assert (report(raised.value).outcome, len(rig.caps)) == ("failed", 1)


def test_a_terminal_event_without_output_gets_the_items_that_were_streamed():
    item = {"id": "m", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "51"}]}
    events = [
        {"type": "response.output_text.delta", "item_id": "m", "delta": "51"},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": build_response()},
    ]
    server = Server(events)
    *_, last = server.client.responses.create(model="m", input="Hi", stream=True)
    assert (last.response.output_text, len(server.sent)) == ("51", 1)


def test_a_stream_that_ends_with_done_and_no_finish_reason_is_complete():
    content = 'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\ndata: [DONE]\n\n'
    server = ReasoningServer(lambda body: httpx2.Response(200, content=content))
    assert (server.ask(stream=True), server.reports[-1].outcome) == ("Hi", "completed")


def test_a_200_that_holds_only_an_error_raises_the_sdks_error_for_its_code():
    with pytest.raises(openai.InternalServerError, match="Upstream failed") as raised:
        Server({"error": {"message": "Upstream failed", "code": 502}}).chat()
    assert (raised.value.status_code, report(raised.value).outcome) == (502, "failed")


def test_a_call_that_does_not_reason_raises_on_a_truncated_tool_call_and_keeps_its_cap():
    rig = Rig(Turn(tool_call=("read", '{"path": "/a/b/c"}'), thinking=0, visible_tokens=200))
    with pytest.raises(TruncatedError, match="raise max_completion_tokens"):
        rig.ask("chat", model="r-old-chat", cap=100, tools=[FUNCTION])
    assert rig.caps == [100]
