"""Runs each example as a user would, against the stand-in over HTTP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reasoning_guard.testing import StandIn
from tests.frameworks.harness import forecaster, need

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"


@pytest.mark.parametrize(
    ("example", "framework", "calls"),
    [
        ("with_openai_agents.py", "agents", 2),
        ("with_pydantic_ai.py", "pydantic_ai", 2),
        ("with_langchain.py", "langchain_openai", 1),
        ("with_instructor.py", "instructor", 1),
    ],
)
def test_example(example, framework, calls):
    need(framework)
    with StandIn(forecaster).serve() as base_url:
        environment = {**os.environ, "OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url}
        command = [sys.executable, EXAMPLES / example]
        assert "--real" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
        ran = subprocess.run([*command, "--real"], env=environment, capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr
    *reports, answer = ran.stdout.splitlines()
    assert [line.split()[:2] for line in reports] == [["weather", "completed"]] * calls
    assert "sunny" in answer
