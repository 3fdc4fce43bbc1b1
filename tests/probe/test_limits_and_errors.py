import json

import httpx2
import pytest

from tests.probe.fake_servers import PROMPT_TOKENS, SERVERS, FakeServer, build_error, create_server

KEY = "sk-0123456789abcdef"


def test_the_limit_is_shown_before_any_request(run_probe):
    server = create_server("openai")
    result = run_probe(server, "--max-tokens", 2000, model="gpt-6.2-sol", stdin="n\n")

    assert "at most 2,000 tokens. That costs at most $0.0200." in result.stderr
    assert (result.exit_code, server.requests) == (1, [])


def test_json_needs_yes(run_probe):
    server = create_server("vllm")
    assert ("Pass --yes" in run_probe(server, "--json").stdout, server.requests) == (True, [])


@pytest.mark.parametrize("name", SERVERS)
def test_the_token_limit_holds(run_probe, name):
    run_probe(unlimited := create_server(name), "--yes")
    server, limit = create_server(name), unlimited.billed_tokens - 1
    result = run_probe(server, "--yes", "--max-tokens", limit)

    assert 0 < server.billed_tokens <= limit
    assert (result.exit_code, f"could exceed the limit of {limit:,} tokens" in result.stderr) == (1, True)
    assert "not checked" in result.stdout


def test_max_usd_lowers_the_token_limit(run_probe):
    server = create_server("openai")
    result = run_probe(server, "--yes", "--max-usd", 0.005, model="gpt-6.2-sol")

    assert ("at most $0.0050" in result.stderr, result.exit_code) == (True, 1)
    assert 0 < server.billed_tokens <= 500


def test_max_usd_needs_a_price(get_result):
    server = create_server("vllm")
    assert ("needs a price" in get_result(server, "--max-usd", 1)["error"], server.requests) == (True, [])


def test_only_one_request_has_a_cap_under_an_ignored_name(get_result):
    server = create_server("ollama")
    result = get_result(server)

    assert sum("max_tokens" not in body for body in server.requests) == 1
    assert server.billed_tokens <= result["spent_tokens"]


def test_streams_are_closed_where_no_cap_holds(get_result):
    server = FakeServer(cap_names=())
    result = get_result(server)

    assert (result["values"]["cap_names"], len(server.requests)) == ([], 2)
    assert server.billed_tokens - 2 * PROMPT_TOKENS < 60
    assert "No cap limits" in result["stop_reason"]


def test_a_cap_that_does_not_bound_hidden_reasoning_stops_the_probe(get_result):
    server = FakeServer(cap_bounds_reasoning=False, thinking_field=None)
    result = get_result(server)

    assert (result["policy"]["hosts"], len(server.requests)) == ({"127.0.0.1:9/v1": {"cap_bounds_reasoning": False}}, 2)


def refuse_connection(body):
    raise httpx2.ConnectError("refused")


@pytest.mark.parametrize(
    ("validate", "expected"),
    [
        (lambda body: build_error(401, f"Incorrect API key: {KEY[:12]}***"), "rejected the API key"),
        (lambda body: build_error(404, "model 'm' not found"), "model 'm' not found"),
        (lambda body: f"Invalid model name for {KEY}", "rejected a minimal request: Invalid model name for [key]"),
        (lambda body: build_error(429, "quota"), "rate limit or quota"),
        (lambda body: build_error(502, "Bad gateway"), "Bad gateway"),
        (lambda body: httpx2.Response(200, html="<p>Sign in</p>"), "no complete Chat Completions response"),
        (refuse_connection, "127.0.0.1:9/v1 failed: Connection error"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
def test_a_failure_of_the_first_request_is_explained_without_secrets(run_probe, validate, expected, options):
    server = FakeServer(url="http://user:password1@127.0.0.1:9/v1", validate=validate)
    result = run_probe(server, "--yes", *options)

    assert (result.exit_code, expected in result.output) == (1, True)
    assert not any(secret in result.output for secret in (KEY[:12], "password1"))


def test_a_missing_key_is_explained(run_probe, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "OPENAI_API_KEY" in run_probe(FakeServer(), "--yes").stderr


def test_a_rate_limit_is_waited_for(get_result):
    server = create_server("vllm")
    server.validate = lambda body: len(server.requests) % 3 == 0 and build_error(429, "wait", **{"retry-after": "0"})

    assert get_result(server)["values"] == get_result(create_server("vllm"))["values"]


def test_a_lasting_rate_limit_keeps_the_earlier_findings(get_result):
    server = create_server("vllm")
    server.validate = lambda body: len(server.requests) > 4 and build_error(429, "quota")
    result = get_result(server)

    assert (len(result["values"]["cap_names"]), result["values"]["efforts"]) == (2, None)
    assert "rate limit" in result["stop_reason"]


def test_an_effort_that_a_template_rejects_with_a_500_is_not_accepted(get_result):
    server = FakeServer(validate=lambda body: body.get("reasoning_effort") == "max" and build_error(500, "Bad effort"))
    assert get_result(server)["values"]["efforts"][-1] == "xhigh"


def test_an_error_event_after_a_truncation_is_no_failure(get_result):
    choice = {"index": 0, "delta": {"reasoning": "Let me see"}, "finish_reason": "length"}
    events = "".join(f"data: {json.dumps(event)}\n\n" for event in ({"choices": [choice]}, {"error": {"code": 502}}))
    server = FakeServer(validate=lambda body: "max_tokens" in body and httpx2.Response(200, text=events))

    assert get_result(server)["values"]["cap_names"] == ["max_completion_tokens", "max_tokens"]


def test_an_invalid_url_is_explained(get_result):
    assert "Invalid port" in get_result(FakeServer(url="http://127.0.0.1:port/v1"))["error"]
