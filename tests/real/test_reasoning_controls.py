"""The probe, the cap and the reasoning count and limit, on llama.cpp, on Ollama and on llama.cpp behind litellm."""

import tomllib

import pytest

from reasoning_guard import GuardedClient, report
from reasoning_guard.policy.policy import Policy
from reasoning_guard.probe.checks import Probe
from reasoning_guard.probe.endpoint import Endpoint
from reasoning_guard.probe.tables import format_tables

QUESTIONS = {
    ("chat", False): "What is the capital of France? Answer in two sentences.",
    ("chat", True): "Why is the sky blue? Answer in one sentence.",
    ("responses", False): "Which planet is the largest? Answer in two sentences.",
    ("responses", True): "Who wrote Hamlet? Answer in two sentences.",
}
_LLAMA = {
    "server": "llama.cpp",
    "cap_names": ["max_completion_tokens", "max_tokens"],
    "efforts": ["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    "reasons": True,
    "reasons_by_default": True,
    "reasoning_is_counted": False,
    "reasoning_is_shown": True,
    "levels_are_acted_on": False,
    "off_switches": ["chat_template_kwargs.enable_thinking", "effort"],
    "budget_field": "thinking_budget_tokens",
    "continues": True,
    "context_window": 2048,
    "default_cap": None,
}
EXPECTED_FINDINGS = {
    "llama": _LLAMA,
    # The proxy serves neither /props nor the context window.
    "litellm": _LLAMA | {"levels_are_acted_on": None, "context_window": None},
    "ollama": _LLAMA
    | {"server": "ollama", "cap_names": ["max_tokens"], "efforts": ["none", "low", "medium", "high", "max"]}
    | {"off_switches": ["effort"], "budget_field": False, "continues": False, "context_window": 4096},
}

plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module", params=["llama", "litellm", "ollama"])
def server(request):
    return request.param


def send_question(bare, policy, question, *, api="chat", stream=False, cap=800):
    """Return the report, the reasoning text and the answer of a new client's first call."""
    client, options = GuardedClient(bare, policy=policy, store="memory://"), {"model": "local", "temperature": 0}
    if api == "chat":
        messages = [{"role": "user", "content": question}]
        response = client.chat.completions.create(
            messages=messages, max_completion_tokens=cap, stream=stream, **options
        )
        parts = [c.delta for chunk in response for c in chunk.choices] if stream else [response.choices[0].message]
        thinking = [getattr(part, "reasoning_content", None) or getattr(part, "reasoning", None) for part in parts]
        text = [part.content for part in parts]
    else:
        response = client.responses.create(input=question, max_output_tokens=cap, stream=stream, **options)
        if stream:
            deltas = [event for event in response if event.type.endswith(".delta")]
            thinking = [event.delta for event in deltas if "reasoning" in event.type]
            text = [event.delta for event in deltas if "output_text" in event.type]
        else:
            items = [item for item in response.output if item.type == "reasoning"]
            thinking = [part.text for item in items for part in item.content or item.summary]
            text = [response.output_text]
    return report(response), "".join(filter(None, thinking)), "".join(filter(None, text))


def test_the_probe_describes_the_server(bare, server):
    probe = Probe(Endpoint(bare, "local", "chat", max_tokens=15_000), Policy())
    probe.run_checks(lambda message: None)
    tables = format_tables(probe)
    print(f"\n{server}: {probe.endpoint.request_count} requests, {probe.endpoint.spent_tokens} tokens\n{tables}")

    assert {name: finding.value for name, finding in probe.findings.items()} == EXPECTED_FINDINGS[server]
    policy = {**tomllib.loads(tables), "defaults": {"effort": "none"}}
    call, thinking, text = send_question(bare, policy, "What is the capital of France? Answer in one word.")
    assert (len(call.attempts), thinking, "Paris" in text) == (1, "", True)


@plain_and_streamed
def test_max_cap_holds_from_the_first_call(bare, count_tokens, stream):
    policy = {"defaults": {"max_cap": 16, "raise_on": "never"}}
    call, thinking, text = send_question(bare, policy, QUESTIONS["chat", False], stream=stream, cap=200)

    assert [(attempt.cut, attempt.usage.output_tokens) for attempt in call.attempts] == [("cap", 16)]
    assert 0 < count_tokens(thinking + text) <= 16


@pytest.mark.parametrize("api", ["chat", "responses"])
@plain_and_streamed
def test_the_reasoning_count_is_within_5_percent(bare, count_tokens, server, api, stream):
    call, thinking, text = send_question(bare, {}, QUESTIONS[api, stream], api=api, stream=stream)
    usage, expected = call.usage, count_tokens(thinking)
    print(f"\n{server} {api} {stream=}: {usage.reasoning_tokens} for {expected} ({usage})")

    assert (call.outcome, bool(text), expected > 100) == ("completed", True, True)
    assert usage.reasoning_tokens == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("api", "stream", "has_host_table"),
    [
        pytest.param("chat", False, False, id="plain-chat"),
        pytest.param("chat", True, False, id="streamed-chat"),
        pytest.param("responses", False, False, id="plain-responses"),
        pytest.param("chat", False, True, id="plain-chat-host_table"),
        # The guard cannot end the reasoning of a Responses stream on a server that it has not identified.
        pytest.param("responses", True, True, id="streamed-responses-host_table"),
    ],
)
def test_max_reasoning_tokens_gives_an_answer(bare, count_tokens, server, api, stream, has_host_table):
    hosts = {str(bare.base_url): {"like": EXPECTED_FINDINGS[server]["server"]}} if has_host_table else {}
    policy = {"defaults": {"max_reasoning_tokens": 64}, "hosts": hosts}
    call, thinking, text = send_question(bare, policy, QUESTIONS["chat", False], api=api, stream=stream)
    attempts = [(attempt.purpose, attempt.usage.output_tokens) for attempt in call.attempts]
    token_count = count_tokens(thinking)
    print(f"\n{server} {api} {stream=}: {token_count} {attempts} {[change.cause for change in call.changes]} {text!r}")

    assert (call.outcome, "Paris" in text, "think>" in text) == ("completed", True, False)
    # Without a limit the model reasons for over 100 tokens here. The phrase that closes the reasoning takes 24.
    assert token_count <= 1.1 * 64 + 24
    assert call.usage.output_tokens < 160
