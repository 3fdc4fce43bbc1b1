"""Calls to the models of vendors other than OpenAI, whose facts never justify a refusal."""

import pytest

from reasoning_guard.registry.facts import EFFORTS
from reasoning_guard.registry.models import load_families
from tests.call.dialect_server import Server, build_completion

MAKER_PREFIXES = ("claude", "gemini", "deepseek", "qwen", "qwq", "kimi", "glm")
FAMILY_NAMES = [name for name in load_families() if name.startswith(MAKER_PREFIXES)]


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_no_effort_or_cap_is_refused_or_changed(name):
    server = Server(build_completion())
    reports = [server.chat(name, reasoning_effort=effort, max_tokens=2_000_000) for effort in EFFORTS]
    assert [body["reasoning_effort"] for body in server.sent] == list(EFFORTS)
    assert set(server.caps) == {2_000_000}
    assert "unknown_model" not in {change.cause for report in reports for change in report.changes}


@pytest.mark.parametrize(
    ("name", "is_increased"),
    [
        ("claude-sonnet-5-6", True),
        ("gemini-4-argon", True),
        ("deepseek-flash", True),
        ("qwen4-max", True),
        ("kimi-k3", True),
        ("glm-5.4", True),
        ("claude-sonnet-4-6", False),
        ("gemini-2.5-flash-lite", False),
    ],
)
def test_the_first_cap_is_increased_only_if_the_model_reasons_by_default(name, is_increased):
    server = Server(build_completion(), defaults={"truncation_retries": 0})
    server.chat(name, max_tokens=100)
    assert (server.caps[0] > 100) is is_increased
