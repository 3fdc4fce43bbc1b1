import tomllib

import httpx2
import pytest

from reasoning_guard import GuardedClient, report
from reasoning_guard.policy.policy import Policy
from tests.probe.fake_servers import LEVELS, SERVERS, THINKING_TOKENS, FakeServer, create_server

BOTH_CAPS = ["max_completion_tokens", "max_tokens"]
TEMPLATE = "chat_template_kwargs.enable_thinking"
GEMINI_BUDGET = "extra_body.google.thinking_config.thinking_budget"
COLUMNS = (
    *("cap_names", "levels_are_acted_on", "off_switches", "budget_field"),
    *("reasoning_is_counted", "reasoning_is_shown", "continues", "context_window"),
)
EXPECTED = {
    "vllm": (BOTH_CAPS, None, ["effort", TEMPLATE], "thinking_token_budget", True, True, True, 32_768),
    "gateway": (["max_tokens"], None, ["effort", TEMPLATE], "thinking_token_budget", True, True, True, 32_768),
    "sglang": (BOTH_CAPS, None, ["effort", TEMPLATE, "thinking.type"], False, True, True, True, None),
    "llama.cpp": (BOTH_CAPS, False, [TEMPLATE, "effort"], "thinking_budget_tokens", False, True, True, 2048),
    "ollama": (["max_tokens"], False, ["effort"], False, False, True, False, 4096),
    "openrouter": (
        *(["max_tokens"], True, ["effort", "reasoning.enabled"], "reasoning.max_tokens"),
        *(True, True, False, 200_000),
    ),
    "deepseek": (["max_tokens"], True, ["thinking.type"], False, True, True, False, None),
    "anthropic": (BOTH_CAPS, None, None, "thinking.budget_tokens", None, None, False, None),
    "gemini": (BOTH_CAPS, True, ["effort"], GEMINI_BUDGET, True, False, None, None),
    "openai": (["max_completion_tokens"], True, [], False, True, False, None, None),
}


@pytest.mark.parametrize("name", SERVERS)
def test_each_server_is_described(get_result, name):
    server = create_server(name)
    result = get_result(server)

    assert {column: result["values"][column] for column in COLUMNS} == dict(zip(COLUMNS, EXPECTED[name], strict=True))
    assert result["values"]["server"] == ("compatible" if name == "gateway" else name)
    assert result["values"]["efforts"] == list(server.efforts or LEVELS)
    assert result["stop_reason"] is None
    assert tomllib.loads(result["toml"]) == result["policy"]
    Policy.load(result["policy"])


@pytest.mark.parametrize("name", ["vllm", "ollama", "openai"])
def test_responses_gives_the_findings_of_chat(get_result, name):
    server = create_server(name, count="zero") if name == "ollama" else create_server(name)
    server.metadata = {"/v1/models": {"data": [{"id": "m:latest", "owned_by": "library"}]}, **server.metadata}
    values = get_result(server, "--api", "responses")["values"]

    assert (values["server"], values["cap_names"]) == (name, ["max_output_tokens"])
    assert tuple(values[column] for column in COLUMNS[1:]) == EXPECTED[name][1:]


def test_a_prompt_that_differs_between_levels_shows_that_they_are_acted_on(get_result):
    result = get_result(create_server("vllm", prompt_names_level=True))

    assert result["values"]["levels_are_acted_on"] is True
    assert result["policy"]["models"]["m"]["efforts"] == list(LEVELS)


def test_an_unknown_fact_gets_no_key(get_result, run_probe):
    policy = get_result(create_server("sglang"))["policy"]

    assert policy["models"]["m"] == {"reasoning": True}
    assert policy["hosts"]["127.0.0.1:9/v1"].keys().isdisjoint({"effort_levels", "default_cap"})
    rows = [line.split()[:2] for line in run_probe(create_server("sglang"), "--yes").stdout.splitlines()]
    assert ["levels_are_acted_on", "unknown"] in rows


def test_a_model_that_does_not_reason(get_result):
    result = get_result(create_server("ollama", reasons=False, efforts=("none",)))

    assert (result["values"]["reasons"], result["values"]["off_switches"]) == (False, None)
    assert result["policy"]["models"]["m"] == {"reasoning": False, "context_window": 4096}


def test_a_reasoning_model_that_skips_reasoning_is_not_called_a_plain_model(get_result):
    assert get_result(FakeServer(reasons=False), model="gpt-5")["values"]["reasons"] is None
    assert get_result(FakeServer(reasons=False, prompt_names_level=True))["values"]["reasons"] is None


@pytest.mark.parametrize(
    ("name", "changes"),
    [("vllm", {}), ("llama.cpp", {"effort_acts": False}), ("openrouter", {"budget_enables_thinking": True})],
)
def test_a_model_whose_reasoning_is_off_by_default(get_result, name, changes):
    server = create_server(name, reasons_by_default=False, **changes)
    result = get_result(server)

    (host,) = result["policy"]["hosts"].values()
    assert (result["values"]["reasons"], result["policy"]["models"]["m"]["default_effort"]) == (True, "none")
    assert host["thinking_budget"] == server.budget_field
    assert host.get("budget_enables_thinking", False) == server.budget_enables_thinking


def test_a_model_that_rejects_efforts_sets_no_fact_for_the_servers_other_models(get_result):
    policy = get_result(create_server("openai", efforts=()))["policy"]

    assert policy["hosts"]["api.openai.com/v1"].keys().isdisjoint({"effort_levels", "thinking_switches"})
    assert policy["models"]["m"] == {"reasoning": True, "efforts": []}


def test_reasoning_with_only_a_closing_tag_is_not_taken_for_an_answer(get_result):
    whole = {"choices": [{"finish_reason": "stop", "message": {"content": "Let me see.</think>101"}}]}
    server = FakeServer(reasons=False, validate=lambda body: "stream" not in body and httpx2.Response(200, json=whole))
    result = get_result(server)

    assert (result["values"]["reasons"], result["values"]["off_switches"]) == (True, None)
    assert "reasoning parser" in result["stop_reason"]


def test_disagreements_are_with_the_registry_and_the_policy(get_result, run_probe, tmp_path):
    result = get_result(create_server("sglang"))
    disagreement = {"key": "thinking_budget", "expected": "custom_params.thinking_budget", "found": ""}
    assert disagreement in result["disagreements"]
    assert "Disagreements" in run_probe(create_server("sglang"), "--yes").stdout

    (path := tmp_path / "policy.toml").write_text(result["toml"])
    assert get_result(create_server("sglang"), "--policy", path)["disagreements"] == []


def call_with_tables(server, tables, rules, **options):
    policy = {**tomllib.loads(tables), "defaults": rules}
    client = GuardedClient(
        base_url=server.url, api_key="none", http_client=server.create_http_client(), policy=policy, store="memory://"
    )
    server.requests.clear()
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], **options)


@pytest.mark.parametrize("name", [name for name in SERVERS if EXPECTED[name][2]])
def test_with_the_tables_the_first_request_switches_reasoning_off(get_result, name):
    server = create_server(name)
    response = call_with_tables(server, get_result(server)["toml"], {"effort": "none"})

    assert (server.thinking_tokens, len(server.requests), report(response).outcome) == (0, 1, "completed")


@pytest.mark.parametrize("name", ["vllm", "gateway", "llama.cpp", "openrouter", "gemini"])
def test_with_the_tables_the_first_request_has_the_servers_budget(get_result, name):
    server = create_server(name)
    response = call_with_tables(server, get_result(server)["toml"], {"max_reasoning_tokens": 100})

    assert (len(server.requests), report(response).outcome) == (1, "completed")
    assert 50 < server.thinking_tokens <= 100 < THINKING_TOKENS


@pytest.mark.parametrize("name", SERVERS)
def test_with_the_tables_the_first_request_has_a_cap_that_holds(get_result, name):
    server = create_server(name)
    rules = {"headroom": "off", "raise_on": "never"}
    response = call_with_tables(server, get_result(server)["toml"], rules, max_completion_tokens=20)

    assert (report(response).usage.output_tokens, len(server.requests)) == (20, 1)


def test_with_the_tables_a_gateway_continues_a_truncated_response(get_result):
    server = create_server("gateway")
    response = call_with_tables(server, get_result(server)["toml"], {}, max_completion_tokens=40)

    assert [attempt.carried_tokens for attempt in report(response).attempts] == [0, 40]
