"""`run` names a library that sends its own HTTP, and guards it where it uses the SDK."""

import os
import subprocess
import sys

import pytest

from reasoning_guard.testing import StandIn
from tests.frameworks.harness import need

DSPY_CALL = "import dspy; dspy.LM('openai/gpt-6.2-sol', cache=False, {})('Hello')"
LITELLM_CALL = "import litellm; litellm.responses(model='openai/gpt-6.2-sol', input='Hello', {})"


@pytest.mark.parametrize(
    ("code", "expected_warning"),
    [
        (DSPY_CALL.format(""), "DSPy sends its own HTTP"),
        (DSPY_CALL.format("engine='litellm', model_type='chat'"), None),
        (LITELLM_CALL.format(""), "litellm sends its own HTTP"),
        (LITELLM_CALL.format("use_chat_completions_api=True"), None),
    ],
    ids=["dspy", "dspy on litellm", "litellm.responses", "litellm.responses on chat"],
)
def test_a_call_is_either_guarded_or_named_in_the_warning(code, expected_warning, tmp_path, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    need("dspy" if "dspy" in code else "litellm")
    model, usage_log = StandIn(), tmp_path / "usage.jsonl"
    command = [sys.executable, "-m", "reasoning_guard.cli", "run", f"--usage-log={usage_log}", "--", sys.executable]
    with model.serve() as url:
        environment = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
        result = subprocess.run([*command, "-c", code], env=environment, capture_output=True, text=True, timeout=120)

    assert (result.returncode, model.bill.calls) == (0, 1), result.stderr
    assert len(usage_log.read_text().splitlines()) == (0 if expected_warning else 1)
    assert result.stderr.count("no call was guarded") == (1 if expected_warning else 0)
    assert expected_warning is None or expected_warning in result.stderr
