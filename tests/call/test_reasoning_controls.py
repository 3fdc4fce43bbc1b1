"""Efforts and reasoning limits, as each server is sent them and as its responses then show."""

import json
from random import Random

import httpx2
import openai
import pytest

from reasoning_guard.preflight.reasoning import CLOSING_PHRASE, DEFAULT_BUDGETS
from reasoning_guard.testing import Turn
from tests.call.reasoning_server import ReasoningServer, build_error, say, think
from tests.rig import APIS, Rig, text_of

OFF = {"chat_template_kwargs": {"enable_thinking": False}}
both_modes = pytest.mark.parametrize("stream", [False, True])


def google(**config):
    return {"extra_body": {"google": {"thinking_config": config}}}


def enabled(budget):
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


@pytest.mark.parametrize(
    ("kind", "rules", "own", "expected"),
    [
        ("vllm", {"effort": "low"}, {}, {"reasoning_effort": "low", "thinking_token_budget": 1024}),
        ("vllm", {"max_effort": "high"}, {}, {"thinking_token_budget": 24_576}),
        ("vllm", {"max_effort": "low", "effort_budgets": {"low": 300}}, {}, {"thinking_token_budget": 300}),
        ("vllm", {"max_effort": "low"}, OFF, OFF),
        ("vllm", {"effort": "high"}, OFF, OFF),
        ("vllm", {"max_effort": "low"}, {"thinking_token_budget": -1}, {"thinking_token_budget": 1024}),
        ("vllm", {"max_reasoning_tokens": 500}, {"thinking_token_budget": 100}, {"thinking_token_budget": 100}),
        ("vllm", {"min_effort": "low"}, OFF, {"reasoning_effort": "low", "thinking_token_budget": 1024}),
        (
            "vllm",
            {"max_effort": "none"},
            {"chat_template_kwargs": {"thinking": True}},
            {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": False}},
        ),
        (
            "sglang",
            {"max_effort": "low"},
            {"chat_template_kwargs": {"reasoning_effort": "ultra"}},
            {"chat_template_kwargs": {"reasoning_effort": "low"}, "custom_params": {"thinking_budget": 1024}},
        ),
        ("sglang", {"max_effort": "high"}, {"reasoning_effort": "off"}, {"reasoning_effort": "off"}),
        ("ollama", {"max_effort": "none"}, {"reasoning": {}}, {"reasoning": {"effort": "none"}}),
        ("llama.cpp", {"effort": "none"}, {}, OFF),
        (
            "llama.cpp",
            {"min_effort": "low"},
            OFF,
            {
                "reasoning_effort": "low",
                "chat_template_kwargs": {"enable_thinking": True},
                "thinking_budget_tokens": 1024,
                "reasoning_budget_message": CLOSING_PHRASE,
            },
        ),
        (
            "anthropic",
            {"min_effort": "low"},
            {"thinking": {"type": "disabled"}},
            {"reasoning_effort": "low", **enabled(1024)},
        ),
        (
            "anthropic",
            {"min_effort": "medium"},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "medium", **enabled(8192)},
        ),
        ("anthropic", {"max_reasoning_tokens": 2000}, {"thinking": {"type": "adaptive"}}, enabled(2000)),
        (
            "llama.cpp",
            {"max_reasoning_tokens": 64},
            {"reasoning_budget_tokens": 900},
            {"reasoning_budget_tokens": 64, "thinking_budget_tokens": 64, "reasoning_budget_message": CLOSING_PHRASE},
        ),
        ("deepseek", {"effort": "none"}, {}, {"thinking": {"type": "disabled"}}),
        ("anthropic", {"effort": "medium"}, {}, {"reasoning_effort": "medium", **enabled(8192)}),
        ("anthropic", {"effort": "high"}, {"max_tokens": 5000}, {"reasoning_effort": "high", **enabled(4000)}),
        ("anthropic", {"max_effort": "low"}, {}, {}),
        ("anthropic", {"max_reasoning_tokens": 2000}, {}, {}),
        ("anthropic", {"max_reasoning_tokens": 2000}, enabled(9000), enabled(2000)),
        ("anthropic", {"max_reasoning_tokens": 500}, enabled(9000), {"thinking": {"type": "disabled"}}),
        ("anthropic", {"max_effort": "none"}, enabled(9000), {"thinking": {"type": "disabled"}}),
        ("openrouter", {"effort": "low"}, {"reasoning": {"max_tokens": 2000}}, {"reasoning": {"max_tokens": 2000}}),
        ("openrouter", {"max_effort": "low"}, {"reasoning": {"max_tokens": 2000}}, {"reasoning": {"max_tokens": 1024}}),
        ("openrouter", {"max_effort": "low"}, {}, {}),
        (
            "openrouter",
            {"max_reasoning_tokens": 5000},
            {"reasoning_effort": "low"},
            {"reasoning": {"max_tokens": 1024}},
        ),
        ("gemini", {"effort": "low"}, {}, {"reasoning_effort": "low"}),
        (
            "gemini",
            {"effort": "low"},
            google(include_thoughts=True),
            google(include_thoughts=True, thinking_budget=1024),
        ),
        ("gemini", {"max_effort": "low"}, google(thinking_level="HIGH"), google(thinking_level="low")),
    ],
)
def test_the_policy_is_written_in_the_servers_own_fields(kind, rules, own, expected):
    server = ReasoningServer(lambda body: say("51"), host={"like": kind}, **rules)
    server.ask(extra_body=own)
    ignored = ("model", "messages", "max_tokens", "stream", "stream_options")
    assert {name: value for name, value in server.bodies[0].items() if name not in ignored} == expected


def compute_vllm_reasoning(body):
    """Its model reasons only if asked to, and then for 30,000 tokens."""
    switches = dict(body.get("chat_template_kwargs") or {})
    if "reasoning_effort" in body:
        switches.setdefault("enable_thinking", body["reasoning_effort"] != "none")
    budget = body.get("thinking_token_budget", -1)
    return (30_000 if budget < 0 else budget) * bool(switches.get("thinking") or switches.get("enable_thinking"))


def test_a_limit_holds_and_never_increases_reasoning_whatever_the_caller_sets():
    random = Random(1)
    for _ in range(150):
        switches = {name: random.random() < 0.5 for name in ("thinking", "enable_thinking") if random.random() < 0.4}
        own = {"chat_template_kwargs": switches} if switches else {}
        own |= random.choice([{}, {"reasoning_effort": random.choice(["none", "low", "high"])}])
        own |= random.choice([{}, {"thinking_token_budget": random.choice([-1, 50, 20_000])}])
        max_effort, max_tokens = random.choice(["none", "low", "high"]), random.choice([700, 10_000])
        rules = {"max_effort": max_effort, "max_reasoning_tokens": max_tokens}
        server = ReasoningServer(lambda body: say("51"), host={"like": "vllm"}, **rules)
        server.ask(extra_body=own)
        limit = min(compute_vllm_reasoning(own), DEFAULT_BUDGETS.get(max_effort, 0), max_tokens)
        assert compute_vllm_reasoning(server.bodies[0]) == limit, (own, rules)


def test_a_limit_that_could_switch_reasoning_on_waits_until_the_model_has_reasoned_unasked():
    server = ReasoningServer(lambda body: think(50) + say("51"), host={"like": "openrouter"}, max_effort="low")
    server.ask(), server.ask()
    assert [body.get("reasoning_effort") for body in server.bodies] == [None, "low"]


def generate_unless_off(body):
    return say("51") if body.get("reasoning_effort") == "none" else think(3000) + say("51")


@both_modes
@pytest.mark.parametrize("rules", [{"max_reasoning_tokens": 300}, {"effort": "low", "effort_budgets": {"low": 300}}])
def test_without_a_budget_the_guard_ends_the_reasoning_and_forces_the_answer(stream, rules):
    server = ReasoningServer(generate_unless_off, host={"like": "ollama"}, **rules)
    assert server.ask(stream=stream) == "51"
    assert server.token_counts == [pytest.approx(300, abs=5), 1]
    assert "".join(text for _, text in think(290)) in server.bodies[1]["messages"][-1]["content"]
    call_report = server.reports[-1]
    assert (call_report.forced, call_report.wasted_tokens, call_report.usage.output_is_estimated) == (True, 0, True)
    assert "reasoning_limited" in server.applied
    assert server.notices == []


@both_modes
def test_reasoning_within_the_limit_takes_one_request_however_long_its_answer(stream):
    answer = [("content", text) for _, text in think(1000)]
    server = ReasoningServer(lambda body: think(280) + answer, max_reasoning_tokens=300)
    assert server.ask(stream=stream) == "".join(text for _, text in answer)
    assert server.token_counts == [1280]


@both_modes
@pytest.mark.parametrize("api", APIS)
def test_a_server_that_continues_has_its_reasoning_closed_at_the_limit(api, stream):
    host = {"like": "llama.cpp", "thinking_budget": ""}
    rig = Rig(Turn(thinking=1000), dialect="llama.cpp", host=host, max_reasoning_tokens=200)
    response = rig.ask(api, model="local", stream=stream)
    if stream:
        assert '"42"' in json.dumps([event.to_dict() for event in response])
    else:
        assert text_of(response) == "42"
    assert json.dumps(CLOSING_PHRASE)[1:-1] in json.dumps(rig.sent)
    assert [attempt.cut for attempt in rig.last.attempts] == ["reasoning_limit", None]


def test_a_forced_answer_has_the_callers_cap_although_its_reasoning_had_more():
    server = ReasoningServer(generate_unless_off, host={"like": "ollama"}, max_reasoning_tokens=300)
    assert (server.ask(max_tokens=200), server.caps) == ("51", [200, 100_000, 200])


def test_a_continuation_gets_only_what_is_left_of_the_limit():
    rig = Rig(Turn(thinking=5000), dialect="llama.cpp", host={"like": "llama.cpp"}, max_reasoning_tokens=2000)
    rig.ask("chat", model="local", cap=1500)
    assert [request.body["thinking_budget_tokens"] for request in rig.model.requests] == [2000, 500]


@pytest.mark.parametrize(("host", "options"), [({"like": "ollama"}, {}), (None, {"store": False})])
def test_the_responses_helper_gets_its_reasoning_item_closed_when_the_forced_answer_has_none(host, options):
    def generate(body):
        is_off = body.get("reasoning") == {"effort": "none"}
        kind, part_type = ("message", "output_text") if is_off else ("reasoning", "reasoning_text")
        pieces = ["51"] if is_off else [text for _, text in think(900)]
        item = {"id": kind, "type": kind, "role": "assistant", "summary": [], "content": []}
        part, location = (
            {"type": part_type, "text": "", "annotations": []},
            {"item_id": kind, "output_index": 0, "content_index": 0},
        )
        whole = {**item, "content": [{**part, "text": "".join(pieces)}]}
        events = [
            {"type": "response.created", "response": {"id": "r", "status": "in_progress", "output": []}},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            {"type": "response.content_part.added", **location, "part": part},
            *({"type": f"response.{part_type}.delta", **location, "delta": piece, "logprobs": []} for piece in pieces),
            {"type": "response.output_item.done", "output_index": 0, "item": whole},
            {"type": "response.completed", "response": {"id": "r", "status": "completed", "output": [whole]}},
        ]
        lines = (f"data: {json.dumps({**event, 'sequence_number': n})}\n\n".encode() for n, event in enumerate(events))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=lines)

    server = ReasoningServer(generate, host=host, max_reasoning_tokens=300)
    with server.client.responses.stream(model="m", input="Hi", **options) as stream:
        response = stream.get_final_response()
    assert ([item.type for item in response.output], response.output_text) == (["reasoning", "message"], "51")


def test_reasoning_that_leaks_past_a_bare_budget_is_kept_out_of_the_answer_and_the_budget_is_replaced():
    def generate(body):
        if "thinking_token_budget" in body:
            return think(300) + say("so then we add each case.\n</think>\n\n51")
        return generate_unless_off(body)

    server = ReasoningServer(generate, host={"like": "vllm"}, max_reasoning_tokens=300)
    assert (server.ask(), server.notices[-1]) == ("51", "effort_ignored")
    assert (server.ask(stream=True), server.reports[-1].forced) == ("51", True)


def test_reasoning_that_is_neither_shown_nor_counted_still_gets_a_notice():
    body = {"choices": [{"message": {"content": "51"}}], "usage": {"prompt_tokens": 9, "completion_tokens": 3000}}
    server = ReasoningServer(lambda _: httpx2.Response(200, json=body), max_reasoning_tokens=2000)
    server.ask()
    assert (server.notices, server.reports[-1].usage.reasoning_tokens) == (["effort_ignored"], None)


def test_a_server_with_neither_a_budget_nor_visible_reasoning_gets_a_notice_on_the_first_call():
    rig = Rig(max_reasoning_tokens=500)
    rig.ask()
    assert [(change.cause, change.param, change.applied) for change in rig.last.changes] == [
        ("effort_ignored", "max_reasoning_tokens", False)
    ]


@both_modes
def test_a_budget_that_the_server_ignores_is_reported_and_replaced(stream):
    server = ReasoningServer(generate_unless_off, host={"like": "sglang"}, max_reasoning_tokens=300)
    server.ask(stream=stream)
    assert (server.notices, "reasoning_limited" in server.applied) == (["reasoning_limited", "effort_ignored"], False)
    assert server.ask(stream=stream) == "51"
    assert server.token_counts == [3001, pytest.approx(300, abs=5), 1]


@pytest.mark.parametrize("rules", [{}, {"effort": "none"}])
def test_an_ignored_none_is_reported_and_another_switch_is_used(rules):
    server = ReasoningServer(lambda body: think(0 if "chat_template_kwargs" in body else 800) + say("51"), **rules)
    own = {} if rules else {"reasoning_effort": "none"}
    server.ask(**own)
    assert (server.notices[-1], server.applied) == ("effort_ignored", [])
    server.ask(**own)
    assert (server.token_counts, server.notices) == ([801, 1], [])


def test_observe_mode_reports_an_ignored_none_and_changes_nothing():
    server = ReasoningServer(lambda body: think(800) + say("51"), mode="observe", max_reasoning_tokens=100)
    for _ in range(2):
        server.ask(reasoning_effort="none")
        assert "effort_ignored" in server.notices
    assert server.bodies[0] == server.bodies[1]
    assert server.token_counts == [801, 801]


@both_modes
@pytest.mark.parametrize("message", ["thinking_token_budget needs a reasoning parser", "Bad request"])
def test_a_rejected_budget_is_withdrawn_and_the_limit_still_holds(stream, message):
    def generate(body):
        return build_error(message) if "thinking_token_budget" in body else generate_unless_off(body)

    server = ReasoningServer(generate, host={"like": "vllm"}, max_reasoning_tokens=300)
    assert [server.ask(stream=stream) for _ in range(2)] == ["51", "51"]
    assert server.token_counts == [0, pytest.approx(300, abs=5), 1, pytest.approx(300, abs=5), 1]


def test_a_budget_that_conflicts_with_one_request_is_kept_for_the_others():
    def generate(body):
        has_conflict = "thinking" in body and "temperature" in body
        return build_error("`temperature` may only be 1 when thinking is enabled") if has_conflict else say("51")

    server = ReasoningServer(generate, host={"like": "anthropic"}, effort="low")
    assert server.ask(temperature=0.2) == "51"
    assert (server.applied, server.notices) == (["server_refused"], ["effort_set", "effort_ignored"])
    server.ask()
    assert "thinking" in server.bodies[-1]


def test_an_error_that_the_budget_did_not_cause_reaches_the_caller_and_teaches_nothing():
    server = ReasoningServer(lambda body: build_error("Invalid role"), host={"like": "vllm"}, max_reasoning_tokens=300)
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="Invalid role"):
            server.ask()
    assert ["thinking_token_budget" in body for body in server.bodies] == [True, False] * 2


REFUSAL = {
    "error": {"message": "Unexpected reasoning effort xhigh. Supported types are low, medium and high.", "code": 500}
}


@pytest.mark.parametrize(
    ("stream", "response"),
    [
        (False, {"status_code": 500, "json": REFUSAL}),
        (False, {"status_code": 200, "json": REFUSAL}),
        (True, {"status_code": 500, "json": REFUSAL}),
        (True, {"status_code": 200, "content": f"data: {json.dumps(REFUSAL)}\n\n"}),
    ],
)
def test_a_refused_effort_is_repaired_under_any_status(stream, response):
    def generate(body):
        return httpx2.Response(**response) if body["reasoning_effort"] == "xhigh" else say("51")

    server = ReasoningServer(generate, on_invalid="repair")
    assert server.ask(reasoning_effort="xhigh", stream=stream) == "51"
    assert [body["reasoning_effort"] for body in server.bodies] == ["xhigh", "high"]


@pytest.mark.parametrize(
    ("message", "caps"),
    [
        ("`max_tokens` must be greater than `thinking.budget_tokens`.", [3000, 6000, 12_000, 12_000]),
        ("max_tokens must be at least 8193", [3000, 11_193, 11_193]),
    ],
)
def test_repair_increases_a_cap_that_the_server_rejects_as_too_low(message, caps):
    server = ReasoningServer(
        lambda body: say("51") if body["max_tokens"] > 8192 else build_error(message), on_invalid="repair"
    )
    assert [server.ask(max_tokens=3000, reasoning_effort="medium") for _ in range(2)] == ["51", "51"]
    assert server.caps == caps


def test_a_votes_rung_gets_its_effort_as_a_budget_and_a_callers_effort_does_not():
    rig = Rig(Turn(thinking=3000), dialect="llama.cpp", host={"like": "llama.cpp"})
    rig.client.vote(model="local", input="Hi", n=3, ladder=[{"effort": "low", "n": 2}])
    assert {request.body["thinking_budget_tokens"] for request in rig.model.requests} == {1024}
    rig.ask(model="local", effort="low")
    assert ("thinking_budget_tokens" in rig.sent, "effort_ignored" in rig.causes) == (False, True)


def test_a_marker_in_an_answer_is_kept_if_the_budget_was_not_reached():
    answer = "The model closes its block with </think> and then answers."
    server = ReasoningServer(lambda body: think(50) + say(answer), host={"like": "vllm"}, max_reasoning_tokens=300)
    assert (server.ask(), server.notices) == (answer, [])


def test_a_callers_effort_that_overrides_the_routes_gets_a_notice():
    rig = Rig(effort="high")
    rig.ask(effort="low")
    assert [(change.cause, change.applied) for change in rig.last.changes] == [("effort_skipped", False)]


def test_an_effort_is_not_reported_as_applied_once_the_response_identifies_a_server_without_levels():
    rig = Rig(Turn(thinking=3000), dialect="llama.cpp", effort="low")
    rig.ask("chat", model="local"), rig.ask("chat", model="local")
    first, second = ({change.cause for change in each.changes if change.applied} for each in rig.reports)
    assert (first, second) == (set(), {"effort_set", "effort_translated"})
    assert rig.last.usage.reasoning_tokens == pytest.approx(1024, rel=0.02)


def test_max_cap_uses_the_name_that_every_server_reads_until_the_server_is_identified():
    server = ReasoningServer(lambda body: say("51"), max_cap=600)
    server.ask(max_completion_tokens=600)
    assert (server.bodies[0].get("max_tokens"), server.bodies[0].get("max_completion_tokens")) == (600, None)


@both_modes
@pytest.mark.parametrize(("counts_reasoning", "reasoning_tokens"), [(True, 400), (False, 400), (False, 0)])
def test_reasoning_is_counted_from_its_text_and_marked_where_the_server_gives_no_count(
    stream, counts_reasoning, reasoning_tokens
):
    answer = [("content", text) for _, text in think(900)]
    server = ReasoningServer(lambda body: think(reasoning_tokens) + answer, counts_reasoning=counts_reasoning)
    server.ask(stream=stream)
    usage = server.reports[-1].usage
    assert usage.reasoning_tokens == (pytest.approx(400, rel=0.02) if reasoning_tokens else None)
    assert usage.reasoning_is_estimated == (bool(reasoning_tokens) and not counts_reasoning)


@both_modes
def test_reasoning_between_markers_in_the_text_is_counted(stream):
    tokens = [("content", text) for text in ("<think>", *(text for _, text in think(500)), "</think>", "51")]
    server = ReasoningServer(lambda body: tokens)
    server.ask(stream=stream)
    assert server.reports[-1].usage.reasoning_tokens == pytest.approx(500, rel=0.02)
