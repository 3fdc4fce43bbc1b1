"""Servers that say the same thing in other ways. The bodies are reduced to what each case is about."""

import pytest

from reasoning_guard import BudgetExceededError, NoAnswerError, TruncatedError, Usage, report
from reasoning_guard.apis.dialect import get_common_dialect
from reasoning_guard.apis.thinking import MarkedText, split_text
from tests.call.dialect_server import (
    ASK,
    AZURE,
    GATEWAY,
    OPENAI,
    OPENROUTER,
    XAI,
    Server,
    build_chunks,
    build_completion,
    build_response,
)

# Usage and cost


@pytest.mark.parametrize(
    ("url", "usage", "cost"),
    [
        (OPENROUTER, {"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.4}}, 0.5),
        (OPENROUTER, {"cost": 0.02, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.4}}, 0.42),
        (GATEWAY, {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.4}}, 0.4),
        (OPENROUTER, {"cost": 0}, 0),
        (XAI, {"cost_in_usd_ticks": 5_000_000_000}, 0.5),
        (GATEWAY, {"cost": {"request_cost": 0.005, "total_cost": 0.007}}, 0.007),
        (GATEWAY, {"cost": 0.7}, 0.7),
        (GATEWAY, {"cost": 0}, None),
        (OPENROUTER, {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0}}, None),
        (GATEWAY, {"cost_in_usd_ticks": 0}, None),
        (OPENROUTER, {"cost": 0, "is_byok": True, "cost_details": {}}, None),
        (OPENROUTER, {"cost": -1}, None),
    ],
)
def test_a_stated_cost_is_the_cost(url, usage, cost):
    assert Server(build_completion(usage=usage), url=url).chat().cost_usd == pytest.approx(cost)


@pytest.mark.parametrize("field", ["cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"])
def test_cache_reads_are_found_beside_the_input(field):
    assert Server(build_completion(usage={field: 900})).chat().usage.cached_tokens == 900


def test_a_streams_usage_is_found_under_the_vendors_key():
    stream = build_chunks({"content": "A"}, x_groq={"usage": {"prompt_tokens": 5, "completion_tokens": 7}})
    assert Server(stream).chat(stream=True).usage == Usage(5, 7)


@pytest.mark.parametrize(
    "response",
    [
        build_completion(usage={"prompt_tokens_details": {"cached_tokens": 1100}}),
        build_completion(usage={"num_sources_used": 2}),
        build_completion(message={"executed_tools": [{"type": "search"}]}),
        build_completion(service_tier="provisioned"),
        build_completion(model="a-model-with-no-price"),
    ],
)
def test_a_price_that_may_be_missing_something_is_partial(response):
    call = Server(response, url=OPENAI).chat("gpt-5.2")
    assert call.cost_partial
    assert call.cost_usd >= Server(build_completion(), url=OPENAI).chat("gpt-5.2").cost_usd


def test_a_user_adds_to_a_dialect():
    host = {
        "finish_reasons": {"DONE": "finished"},
        "usage_fields": {"cached": ["meta.hits"]},
        "reports_cost": [{"field": "meta.cents", "per_dollar": 100}],
        "thinking_markers": {"<<": ">>"},
    }
    responses = (
        build_completion("<<hm>>A", "done", meta={"hits": 4, "cents": 3}),
        build_completion("<think>hm", "length"),
    )
    server = Server(*responses, hosts={GATEWAY: host}, defaults={"raise_on": "never"})
    call = server.chat()
    assert (call.outcome, call.usage.cached_tokens, call.cost_usd) == ("completed", 4, 0.03)
    assert server.chat().outcome == "empty"


def test_reports_cost_true_is_usage_cost():
    assert Server(build_completion(usage={"cost": 7}), hosts={GATEWAY: {"reports_cost": True}}).chat().cost_usd == 7


# Endings


@pytest.mark.parametrize(
    ("reason", "outcome"),
    [("eos", "completed"), ("STOP", "completed"), ("", "completed"), ("abort", "truncated"), ("SAFETY", "filtered")],
)
def test_finish_reasons(reason, outcome):
    assert Server(build_completion(finish=reason)).chat().outcome == outcome


def test_an_unknown_finish_reason_is_named_and_neither_votes_nor_is_learned():
    server = Server(build_completion(finish="preempted"))
    calls = [server.chat("gpt-oss-20b", max_tokens=100) for _ in range(40)]
    assert {(call.outcome, call.floor, len(call.attempts)) for call in calls} == {("truncated", 25_000, 1)}
    assert "'preempted'" in next(c.message for c in calls[0].changes if c.cause == "unknown_finish_reason")
    with pytest.raises(NoAnswerError):
        server.client.vote(model="m", messages=ASK, n=3, reader=False)


@pytest.mark.parametrize("finish", ["stop", "tool_calls", None, "who_knows"])
@pytest.mark.parametrize("url", [OPENAI, GATEWAY])
def test_a_response_that_used_its_whole_cap_is_truncated(url, finish):
    server = Server(build_completion(finish=finish, output_tokens=500), build_completion(), url=url)
    assert [attempt.cut for attempt in server.chat("gpt-5.5", max_completion_tokens=500).attempts] == ["cap", None]


def test_a_response_with_only_reasoning_is_empty_unless_it_follows_a_tool():
    server = Server(build_response({"type": "reasoning", "summary": []}), url=OPENAI)
    with pytest.raises(TruncatedError):
        server.client.responses.create(model="gpt-5.5", input="Hi")
    result = {"type": "function_call_output", "call_id": "c", "output": "done"}
    assert report(server.client.responses.create(model="gpt-5.5", input=[*ASK, result])).outcome == "completed"


def test_an_error_that_stands_for_a_spent_cap_is_recovered():
    error = {"message": "Failed to generate JSON.", "failed_generation": "max completion tokens reached before"}
    server = Server((400, {"error": error}), build_completion())
    assert (server.chat(max_tokens=300).outcome, server.caps) == ("completed", [300, 100_000])


# Reasoning

THINKING = [
    {"content": "<thought>Let me see"},
    {"content": "[THINK]Let me see"},
    {"content": "\n<think>Let me see</think>\n"},
    {"content": "", "reasoning": "Let me see"},
    {"content": None, "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]},
    {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Let me see"}]}]},
    {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see"}]}]},
]


@pytest.mark.parametrize("message", THINKING)
def test_a_response_that_only_reasoned_is_empty_in_every_shape(message):
    server = Server(build_completion(finish="length", output_tokens=50, message=message), build_completion())
    assert [attempt.outcome for attempt in server.chat(max_tokens=50).attempts] == ["empty", "completed"]
    with pytest.raises(TruncatedError):
        Server(build_chunks(message, finish="length"), defaults={"truncation_retries": 0}).chat(
            max_tokens=50, stream=True
        )


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<think>a</think> b", "a", "b"),
        ("<thought>a</thought><thought>b</thought>c", "ab", "c"),
        ("<think>\n\n</think>\n\nb", "", "b"),
        ("a\n</think>\n\nb", "a", "b"),
        ("Close it with `</think>`.", "", "Close it with `</think>`."),
        ('{"tag": "a </think> b"}', "", '{"tag": "a </think> b"}'),
        ("Use <think> and </think> tags", "", "Use <think> and </think> tags"),
        ("<thinking>a</thinking>b", "", "<thinking>a</thinking>b"),
        ("[1, 2]", "", "[1, 2]"),
    ],
)
def test_reasoning_in_the_text(text, thinking, answer):
    assert split_text(text, get_common_dialect()) == (thinking, answer)


def test_markers_are_found_however_a_stream_splits_them():
    text = " <thought>a < b</thought>\nYes"
    for size in range(1, len(text)):
        marked = MarkedText(get_common_dialect())
        pieces = (marked.extract_answer(text[start : start + size]) for start in range(0, len(text), size))
        assert "Yes".startswith(next(filter(None, pieces)))
        assert "".join(marked.thinking) == "a < b"


def test_what_the_caller_asked_for_is_not_taken_for_an_empty_response():
    assert Server(build_completion("<think>Let me see")).chat(stop=["</think>"]).outcome == "completed"
    assert Server(build_completion("<thought>I feel fine</thought>"), url=OPENAI).chat("gpt-5.5").outcome == "completed"


def test_a_call_that_switches_thinking_off_keeps_its_cap():
    server = Server(
        build_completion(message={"reasoning": "hm"}),
        build_completion(finish="length", output_tokens=50),
        defaults={"truncation_retries": 0},
    )
    server.chat("qwen3:4b")
    server.chat("qwen3:4b", max_tokens=50, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert server.caps == [None, 50]


def test_a_cap_that_does_not_bound_reasoning_is_never_increased_and_bounds_no_budget():
    usage = {"total_tokens": 61_200, "completion_tokens_details": {"reasoning_tokens": 60_000}}
    response = build_completion(finish="length", output_tokens=200, usage=usage)
    server = Server(response, url=XAI)
    assert [server.chat("grok-4.3", max_tokens=200).usage.output_tokens for _ in range(2)] == [60_200] * 2
    assert server.caps == [200, 200]
    with pytest.raises(BudgetExceededError):
        Server(response, url=XAI, defaults={"budget": {"usd": 0.01, "per": "day"}}).chat("grok-4.3", max_tokens=200)


# Which server, and which model


def test_each_model_behind_a_gateway_is_recognised_by_its_own_responses():
    server = Server(build_completion(), build_completion(system_fingerprint="fp_ollama"), build_completion())
    for model in ("a", "a", "a", "b"):
        server.chat(model, max_completion_tokens=50)
    assert ["max_tokens" in body for body in server.sent] == [False, False, True, False]


@pytest.mark.parametrize(
    "name", ["openai/gpt-6.2-sol", "openai.gpt-6.2-sol", "us.openai.gpt-6.2-sol", "OpenAI/GPT-6.2-sol:nitro"]
)
def test_a_hosts_spelling_gets_headroom_a_price_and_a_warning_but_no_refusal(name):
    server = Server(build_completion(), defaults={"truncation_retries": 0})
    call = server.chat(name, max_tokens=100, temperature=0.2)
    assert (server.sent[0]["max_tokens"], server.sent[0]["temperature"], server.sent[0]["model"]) == (50_000, 0.2, name)
    assert "unsupported_param" in [change.cause for change in call.changes]
    assert call.cost_usd == Server(build_completion(), url=OPENAI).chat("gpt-6.2-sol").cost_usd


@pytest.mark.parametrize("like", ["openai/gpt-5.5", "gpt-oss:120b", "deepseek-reasoner"])
def test_like_prices_a_model(like):
    assert Server(build_completion(), models={"house": {"like": like}}).chat("house").cost_usd > 0


def test_a_model_that_answers_in_place_of_the_mapped_one_sets_the_price():
    call = Server(build_completion(model="gpt-5.5"), models={"cheap": {"like": "gpt-4o-mini"}}).chat("cheap")
    assert (call.cost_usd, call.cost_partial) == (Server(build_completion()).chat("gpt-5.5").cost_usd, True)


def test_open_weights_on_your_own_server_have_no_price():
    assert Server(build_completion()).chat("openai/gpt-oss-120b").unpriced == "no_price"


@pytest.mark.parametrize(
    ("url", "called", "sent"),
    [
        (AZURE, "billing-eu", "billing-eu"),
        (AZURE, "other-eu", "gpt-5.5"),
        (OPENAI, "billing-eu", "gpt-5.5"),
        (OPENROUTER, "openai/gpt-5.5", "openai/gpt-5.5"),
    ],
)
def test_a_routes_model_keeps_the_servers_own_name_for_it(url, called, sent):
    models = {"billing-eu": {"like": "gpt-5.5"}, "other-eu": {"like": "gpt-5.2"}}
    server = Server(build_completion(), url=url, defaults={"model": "gpt-5.5"}, models=models)
    server.chat(called)
    assert server.sent[0]["model"] == sent
