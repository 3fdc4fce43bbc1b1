"""Programs that know nothing of the guard, under `reasoning-guard run`, against the stand-in on loopback."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from reasoning_guard.testing import StandIn
from tests.frameworks.harness import CAP, VISIBLE, forecaster, need

UNEDITED = Path(__file__).parent / "unedited"
POLICY = '[defaults]\nmax_effort = "low"\nmax_cap = 20000\n'
THINKING = 5 * CAP
SLOW = "Take your time."


class Ran(NamedTuple):
    printed: list[str]
    model: StandIn
    log: list[dict]


def thinker(request):
    """Thinks past the programs' cap, so that an unguarded call gets no answer."""
    return replace(forecaster(request), thinking=THINKING, delay=20 if request.prompt == SLOW else 0)


def run(directory, *arguments):
    (directory / "policy.toml").write_text(POLICY)
    guard = [sys.executable, "-m", "reasoning_guard.cli", "run", "--policy=policy.toml", "--usage-log=usage.jsonl"]
    model = StandIn(thinker)
    with model.serve() as url:
        environment = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
        command = [*guard, "--", sys.executable, *arguments]
        ran = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    log = [json.loads(line) for line in (directory / "usage.jsonl").read_text().splitlines()]
    return Ran(ran.stdout.splitlines(), model, log)


class Program(NamedTuple):
    framework: str
    script: str
    answered_calls: int
    transport: str = "http"


PROGRAMS = {
    "langchain": Program("langchain_openai", "on_langchain.py", 3),
    "instructor": Program("instructor", "on_instructor.py", 2),
    "pydantic-ai": Program("pydantic_ai", "on_pydantic_ai.py", 3),
    "openai-agents": Program("agents", "on_openai_agents.py", 3),
    "openai-agents-websocket": Program("agents", "on_openai_agents.py", 3, "websocket"),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_framework_runs_unedited(program, tmp_path):
    need(program.framework)
    script = UNEDITED / program.script
    assert "reasoning_guard" not in script.read_text()
    (*answers, last_line), model, log = run(tmp_path, script, program.transport)
    requests = model.requests

    assert answers
    assert all("sunny" in answer for answer in answers), answers
    assert {request.effort for request in requests} == {"low"}
    # The first call is answered by its retry. A socket cannot retry, so there it starts at the policy's max_cap.
    first_caps = [attempt["cap"] for attempt in log[0]["attempts"]]
    assert first_caps == ([20_000] if program.transport == "websocket" else [CAP, 20_000])
    assert [request.cap for request in requests] == [attempt["cap"] for call in log for attempt in call["attempts"]]

    # It keeps its headers and its timeouts. A socket states no timeout, so there only the slow call shows it.
    assert {request.headers.get("x-team") for request in requests} == {"weather"}
    assert last_line == "timed out"
    if program.transport == "websocket":
        assert {request.headers["upgrade"] for request in requests} == {"websocket"}
    else:
        first, retry, *later = [float(request.headers["x-stainless-read-timeout"]) for request in requests]
        assert 0 < retry <= first == 77  # the retry gets what remains of the timeout
        assert later == [77] * (program.answered_calls - 1) + [0.5]

    # Each call is counted once.
    assert [call["outcome"] == "completed" for call in log] == [True] * program.answered_calls + [False]
    assert {call["asked_cap"] for call in log} == {CAP}
    used_tokens = [call["usage"]["output_tokens"] - call["wasted_tokens"] for call in log[:-1]]
    assert used_tokens == [THINKING + VISIBLE] * program.answered_calls


ALREADY_GUARDED = """
import asyncio, agents
from reasoning_guard import AsyncGuardedClient

agents.set_tracing_disabled(True)

async def main():
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIResponsesWSModel):
        model = kind("gpt-6.2-sol", AsyncGuardedClient())
        print((await agents.Runner.run(agents.Agent("forecaster", model=model), "Weather?")).final_output)
        await model.close()

asyncio.run(main())
"""


def test_a_client_that_is_already_guarded_is_counted_once(tmp_path):
    need("agents")
    answers, model, log = run(tmp_path, "-c", ALREADY_GUARDED)
    assert ["sunny" in answer for answer in answers] == [True, True]
    assert [(r.headers.get("upgrade"), r.effort) for r in model.requests] == [(None, "low"), ("websocket", "low")]
    assert [call["outcome"] for call in log] == ["completed"] * 2
    assert sum(call["usage"]["output_tokens"] for call in log) == model.bill.output_tokens
