"""Which calls an adopted setting serves, and what happens when it fails."""

import itertools
import json

import anyio
import openai
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.shadows.monitor import StudyMonitor
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, FUNCTION, generate_prose
from tests.shadows.rig import ShadowRig

CHEAP_MODEL = {"candidates": [{"model": "cheap"}]}
TOOL_TURN = Turn("", thinking=10, tool_call=("read", "{}"))


def list_causes(source):
    return [change.cause for change in report(source).changes]


def join_deltas(events):
    deltas = (event.delta for event in events if getattr(event, "type", None) == "response.output_text.delta")
    chunks = (choice.delta.content or "" for event in events for choice in getattr(event, "choices", ()))
    return "".join((*deltas, *chunks))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("failure", [Turn(thinking=9000), Turn(""), Turn(error=Refusal())])
def test_a_moved_stream_falls_back_to_the_routes_own_setting(api, failure):
    rig = ShadowRig(max_cap=3000)
    rig.call_until_adopted(api=api)
    rig.responses["low"] = failure
    stream = rig.ask(api, effort="high", stream=True)
    events = list(stream)
    rig.client.wait_for_shadows()
    assert (join_deltas(events), report(stream).effort, report(stream).outcome) == ("42", "high", "completed")
    assert "setting_undone" in list_causes(stream)
    ids = {
        event.id if api == "chat" else event.response.id
        for event in events
        if api == "chat" or "response" in vars(event)
    }
    assert len(ids) == 1
    rig.send_calls(12, api, stream=True)
    assert rig.moves[-1] == "route_moved_back"


def test_an_async_stream_helper_gets_the_fallbacks_response():
    rig = ShadowRig(max_cap=3000)

    async def read_stream():
        client = rig.async_client()
        for _ in range(40):
            await rig.ask(client=client, effort="high")
            await client.wait_for_shadows()
        rig.responses["low"] = Turn(thinking=9000)
        async with rig.ask(client=client, method="stream", effort="high") as stream:
            response = await stream.get_final_response()
        await client.wait_for_shadows()
        return response.output_text

    assert anyio.run(read_stream) == "42"
    assert [each.effort for each in rig.served[-2:]] == ["low", "high"]


@pytest.mark.parametrize(
    ("own_response", "error_class"),
    [(Turn(thinking=9000), TruncatedError), (Turn(error=Refusal()), openai.BadRequestError)],
)
def test_a_stream_raises_the_error_of_its_fallback(own_response, error_class):
    rig = ShadowRig(max_cap=3000)
    rig.call_until_adopted()
    rig.responses.update(low=Turn(thinking=9000), high=own_response)
    with pytest.raises(error_class) as raised:
        list(rig.ask(effort="high", stream=True))
    rig.client.wait_for_shadows()
    assert report(raised.value).effort == "high"


def test_a_stream_that_has_shown_text_does_not_fall_back():
    rig = ShadowRig(max_cap=300, raise_on="truncated")
    rig.responses["all"] = Turn(thinking=100)
    rig.responses["low"] = Turn(thinking=10)
    rig.call_until_adopted()
    rig.responses["low"], served_count = Turn(generate_prose(1000), thinking=10), len(rig.served)
    with pytest.raises(TruncatedError):
        list(rig.ask(effort="high", stream=True))
    rig.client.wait_for_shadows()
    assert [each.effort for each in rig.served[served_count:]] == ["low"]


@pytest.mark.parametrize("share", [0.1, 1])
def test_a_candidate_that_turns_wrong_serves_under_100_calls(real_sampling, monkeypatch, share):
    rig = ShadowRig(shadow={"share": share})
    with monkeypatch.context() as patch:
        patch.setattr(StudyMonitor, "draw_uniform", lambda _: 0.0)
        rig.call_until_adopted()
    rig.responses["low"], served_count = "41", len(rig.served)
    rig.send_calls(180)
    assert 0 < [each.effort for each in rig.served[served_count:]].count("low") < 100
    assert rig.moves == ["route_moved", "route_moved_back"]


SCHEMA = {"type": "json_schema", "name": "answer", "schema": {"type": "object", "properties": {"total": {}}}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.mark.parametrize(
    "other_kind",
    [
        {"tools": [{"type": "function", **FUNCTION["function"]}]},
        {"text": {"format": SCHEMA}},
        {"input": [{"role": "user", "content": [IMAGE]}]},
        {"input": generate_prose(20_000)},
    ],
    ids=["tools", "schema", "image", "long"],
)
def test_another_kind_of_call_is_moved_only_after_its_own_comparisons(other_kind):
    rig = ShadowRig({"all": json.dumps({"total": 5})})
    rig.call_until_adopted()
    served_count = len(rig.served)
    assert "shadow_skipped" in list_causes(rig.send_calls(**other_kind))
    rig.send_calls(20, **other_kind)
    assert [each.effort for each in rig.served[served_count:]] == ["high"] * 20 + ["low"]


@pytest.mark.parametrize(("short_response", "expected_effort"), [("Answer: 7", "low"), ("Sure", "high")])
def test_references_with_no_answer_block_a_kind_unless_the_candidate_marks_one(short_response, expected_effort):
    seeds = itertools.count()
    rig = ShadowRig(
        {
            "high": lambda request: generate_prose(60, next(seeds)) if request.prompt == "hard" else "42",
            "low": lambda request: short_response if request.prompt == "hard" else "42",
        },
        shadow={"reader": False},
    )
    for _ in range(12):
        rig.send_calls(input="hard")
        rig.send_calls(3)
    assert (rig.findings["r-old:low"].is_adopted, rig.served[-1].effort) == (True, expected_effort)


def run_tool_loop(rig):
    """Return the reports of a turn that calls a tool, and of the turn after its result."""
    messages = [{"role": "user", "content": "Hi"}]
    first = rig.send_calls(api="chat", messages=messages, tools=[FUNCTION])
    message = first.choices[0].message
    messages += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "5"}]
    return report(first), report(rig.send_calls(api="chat", messages=messages, tools=[FUNCTION]))


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [({"effort": "low"}, [("r-old", "low"), ("r-old", "high")]), ({"model": "cheap"}, [("r-old", "high")] * 2)],
)
def test_an_agents_closing_prose_is_not_moved(candidate, expected):
    seeds = itertools.count()

    def respond(request):
        is_closing = request.body["messages"][-1]["role"] == "tool"
        thinking = {"high": 1000, "low": 100}.get(request.effort, 0)
        if is_closing:
            return Turn(generate_prose(60, next(seeds)), thinking=thinking)
        return Turn("", thinking=thinking, tool_call=("read", "{}"))

    rig = ShadowRig({"all": respond}, shadow={"candidates": [candidate], "reader": False})
    for _ in range(40):
        rig.send_calls(api="chat")
        reports = run_tool_loop(rig)
    assert next(iter(rig.findings.values())).is_adopted
    assert [(each.model, each.effort) for each in reports] == expected


def test_a_tool_loop_keeps_its_model_when_the_route_moves_and_when_it_moves_back():
    rig = ShadowRig({"all": TOOL_TURN}, shadow=CHEAP_MODEL)

    def send_turn(messages):
        response = rig.send_calls(api="chat", messages=messages, tools=[FUNCTION])
        message = response.choices[0].message
        messages += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "5"}]
        return report(response).model

    early_loop, late_loop = [{"role": "user", "content": "Early"}], [{"role": "user", "content": "Late"}]
    assert {send_turn(early_loop) for _ in range(30)} == {"r-old"}
    rig.call_until_adopted(api="chat", tools=[FUNCTION])
    assert (send_turn(early_loop), send_turn(late_loop), send_turn(late_loop)) == ("r-old", "cheap", "cheap")

    rig.responses["cheap"] = Turn("", tool_call=("read", '{"path": "other"}'))
    rig.send_calls(12, api="chat", tools=[FUNCTION])
    assert (rig.moves[-1], rig.served[-1].model, send_turn(late_loop)) == ("route_moved_back", "r-old", "cheap")


def test_a_chain_of_responses_keeps_its_model():
    rig = ShadowRig(shadow=CHEAP_MODEL)
    early = rig.send_calls()
    rig.call_until_adopted()
    late = rig.send_calls()
    continued = [rig.send_calls(previous_response_id=response.id) for response in (early, late)]
    assert [report(response).model for response in continued] == ["r-old", "cheap"]
