import pytest

from reasoning_guard.registry.facts import ModelFacts
from reasoning_guard.registry.host_facts import HostFacts
from reasoning_guard.registry.hosts import find_host, load_server_kinds, normalize_address
from reasoning_guard.registry.models import UNKNOWN, find_model, load_families
from tools.resolved_table import SNAPSHOT, resolved_table


@pytest.mark.parametrize("model", load_families().values(), ids=load_families())
def test_each_family_has_its_sources_and_agrees_with_itself(model):
    assert model.sources
    assert model.checked
    assert model.default_effort is None or model.default_effort in model.efforts
    assert set(model.chat_efforts or ()) <= set(model.efforts or ())
    facts = {
        *model.model_fields_set,
        *model.refuses,
        *model.refuses_while_reasoning,
        *model.refuses_with_effort,
        "efforts",
    }
    assert {fact.partition(".")[0] for fact in model.weak} <= facts


def test_no_id_belongs_to_two_families():
    ids = [id_ for name, model in load_families().items() for id_ in (name, *model.ids)]
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gpt-5.6", "gpt-5.6-sol"),
        ("gpt-6.2-sol-2031-02-03", "gpt-6.2-sol"),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-05-13"),
        ("ft:gpt-4.1-2025-04-14:org::x1", "gpt-4.1"),
        ("gpt-4.1-mini.ft-x1", "gpt-4.1-mini"),
        ("gpt-oss-20b", "gpt-oss"),
        ("anthropic/claude-sonnet-4.6", "claude-sonnet-4-6"),
        ("~anthropic/claude-sonnet-latest", "claude-sonnet-5-6"),
        ("jp.anthropic.claude-opus-5", "claude-opus-5"),
        ("us.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", "claude-4"),
        ("claude-opus-5@default", "claude-opus-5"),
        ("claude-opus-4-1@20250805", "claude-4"),
        ("anthropic/claude-opus-5-20260724", "claude-opus-5"),
        ("anthropic/claude-opus-5.5:batch", "claude-opus-5-5"),
        ("models/gemini-3.8-flash", "gemini-3.8-flash"),
        ("databricks-gemini-3-5-flash-lite", "gemini-3.1-flash-lite"),
        ("google/gemini-2.5-flash-preview-09-2025", "gemini-2.5-flash"),
        ("deepseek-ai/deepseek-v4.1-flash-maas", "deepseek-v4"),
        ("qwen-plus-2025-12-01", "qwen-plus"),
        ("qwen3.8:27b", "qwen3.8"),
        ("qwen/qwen3.8-flash", "qwen3.8-max"),
        ("Qwen/Qwen3.8-Flash-Next", "qwen3.8"),
        ("Qwen/Qwen3.8-2.4T-A95B", "qwen3.8-2.4t-a95b"),
        ("Qwen/Qwen4-35B-A3B-FP8", "qwen4"),
        ("kimi-k3:cloud", "kimi-k3"),
        ("accounts/fireworks/models/kimi-k3p1-pro", "kimi-k3"),
        ("accounts/fireworks/models/kimi-k2p7-code", "kimi-k2.7-code"),
        ("accounts/fireworks/models/glm-5p3", "glm-5.3"),
        ("zai-glm-5-2", "glm-5.2"),
        ("zai-glm-4.7", "glm-4.5"),
        ("GLM-5-Turbo", "glm-5"),
    ],
)
def test_names_resolve_to_their_family(name, family):
    assert find_model(name).family == family


@pytest.mark.parametrize(
    "name",
    ["gpt-6.2-sol-mini", "claude-opus-5-9", "claude-opus-4-9", "glm-5-9", "kimi-k3-9", "gemini-2.5-pro-preview-tts"],
)
def test_nothing_is_guessed_from_a_prefix(name):
    assert find_model(name) is UNKNOWN


def test_each_pattern_starts_with_three_literal_characters():
    assert not [
        pattern for model in load_families().values() for pattern in model.patterns if {*"*?["} & {*pattern[:3]}
    ]


def test_a_policys_facts_apply_to_a_hosts_snapshot():
    layer = {"claude-haiku-4-5": ModelFacts(max_output_tokens=900)}
    assert find_model("claude-haiku-4-5@20251001", [layer]).max_output_tokens == 900


def test_a_users_facts_override_the_registry_and_are_verified():
    layer = {
        "mine": ModelFacts(like="base"),
        "base": ModelFacts(like="gpt-6.2-sol", efforts=("low",), refuses=("stop",)),
    }
    model = find_model("mine", [layer])
    assert (model.get_efforts("chat"), model.max_output_tokens) == (("low",), 128_000)
    assert (find_model("gpt-6.2-sol").is_verified("stop"), model.is_verified("stop")) == (False, True)


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://api.openai.com/v1/", "openai"),
        ("https://API.openai.com:443/v1", "openai"),
        ("https://eu.api.openai.com/v1", "openai-regional"),
        ("https://team.openai.azure.com/openai/v1", "azure"),
        ("http://localhost:11434/v1", "ollama"),
        ("https://api.openai.com.example.org/v1", "compatible"),
    ],
)
def test_a_server_is_known_by_its_address(url, kind):
    assert find_host(normalize_address(url), {}).kind == kind


def test_a_hosts_table_overrides_the_kind_and_matches_whole_path_segments():
    tables = {"http://localhost:11434": HostFacts(cap_name="max_completion_tokens")}
    host = find_host("localhost:11434/v1", tables)
    assert (host.cap_name, host.counts_reasoning) == ("max_completion_tokens", False)
    assert find_host("localhost:114345/v1", tables).cap_name is None


def test_each_kind_of_server_has_a_source():
    assert all(kind.source and kind.checked for kind in load_server_kinds().values())


def test_the_snapshot_shows_what_the_data_resolves_to():
    assert resolved_table() == SNAPSHOT.read_text("utf-8"), "run `make docs`, and read the diff"
