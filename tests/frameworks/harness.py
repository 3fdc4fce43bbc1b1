"""Guarded clients on a stand-in that thinks past the caller's cap, and what the guard must then report."""

import importlib
import os
from unittest.mock import ANY

import pytest
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from reasoning_guard import AsyncGuardedClient, GuardedClient
from reasoning_guard.testing import StandIn, Turn

MODEL = "gpt-6.2-sol"
CAP = 200
SUNNY = '{"sky": "sunny"}'
THINKING = 30_000
VISIBLE = 10
RETRIED = [(CAP, "empty"), (100_000, "completed")]
# The route has learned from that, so its next call finishes at once.
LEARNED = [(ANY, "completed")]

# Turns off each framework's uploads and downloads. A client that one builds for itself reaches only the discard port.
OFFLINE_ENVIRONMENT = {
    "OPENAI_BASE_URL": "http://127.0.0.1:9/v1",
    "OPENAI_API_BASE": "http://127.0.0.1:9/v1",
    "OPENAI_API_KEY": "stand-in",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # otherwise it loads any .env file in a parent directory
}


class Forecast(BaseModel):
    sky: str


def set_offline_environment(monkeypatch):
    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def need(module: str):
    """Imports a framework. Without it the test is skipped, unless the run was meant to cover frameworks."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_offline_environment(monkeypatch)  # litellm reads it at import, before any fixture runs
        if os.environ.get("REASONING_GUARD_TEST_FRAMEWORKS") == "1":
            return importlib.import_module(module)
        return pytest.importorskip(module, reason=f"{module} is not installed: see tests/frameworks/requirements.txt")


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"It is sunny in {city}."


def forecaster(request) -> Turn:
    """Calls the tool on offer once, and then answers."""
    tools = [tool.get("function", tool)["name"] for tool in request.body.get("tools") or ()]
    if tools and "It is sunny in Paris." not in str(request.body):
        arguments = '{"city": "Paris"}' if tools[0] == "weather" else SUNNY
        return Turn(tool_call=(tools[0], arguments), thinking=THINKING, visible_tokens=VISIBLE)
    return Turn(text=SUNNY, thinking=THINKING, visible_tokens=VISIBLE)


class Harness:
    def __init__(self) -> None:
        self.model, self.reports, self.registry = StandIn(forecaster), [], CollectorRegistry()
        guard = {"prometheus_registry": self.registry, "on_call": self.reports.append}
        self.client = GuardedClient(**self.model.options(), **guard)
        self.async_client = AsyncGuardedClient(**self.model.async_options(), **guard)

    def check(self, api: str, *calls: list[tuple[int, str]]) -> None:
        """Each call made these attempts, and every billed token was counted on the route `weather`."""
        attempts = [[(attempt.cap, attempt.outcome) for attempt in r.attempts] for r in self.reports]
        assert attempts == list(calls), attempts
        assert {(r.route, r.api, r.outcome, r.asked_cap) for r in self.reports} == {("weather", api, "completed", CAP)}
        labels = {"route": "weather", "model": MODEL, "effort": "medium"}
        counted = self.registry.get_sample_value
        assert counted("reasoning_guard_calls_total", {**labels, "outcome": "completed"}) == len(calls)
        assert counted("reasoning_guard_output_tokens_total", labels) == self.model.bill.output_tokens
        assert self.model.open_streams == 0
