"""One shadowed route on a fake server, with nothing measured but its bill and its findings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider
from prometheus_client import CollectorRegistry

from reasoning_guard import CallReport, GuardedClient, ShadowFinding
from reasoning_guard.testing import Received, StandIn, Turn

MODEL = {
    "efforts": ["low", "medium", "high"],
    "default_effort": "medium",
    "max_output_tokens": 200_000,
    "prices": {"input": 2, "output": 10},
}
_RATE_LIMIT = {"x-ratelimit-limit-requests": "10000", "x-ratelimit-remaining-requests": "9999"}
"""A spare rate limit, without which shadows would be paced by the clock."""


class Route:
    """Its caller always asks for high effort."""

    def __init__(self, build_turn: Callable[[Received], Turn], shadow: dict[str, Any]) -> None:
        self.finding: ShadowFinding | None = None
        """Of low effort."""
        self.effort, self.usd, self.shadowed_count, self.rollback_count = "high", 0.0, 0, 0
        self._model = StandIn(
            lambda request: replace(build_turn(request), headers=_RATE_LIMIT),
            models={"model": MODEL},
            keep_requests=False,
        )
        self.was_shadowed = False
        self._client = GuardedClient(
            **self._model.options(),
            policy={"defaults": {"shadow": {**shadow, "adopt": True}}, "models": {"model": MODEL}},
            store="memory://",
            prometheus_registry=CollectorRegistry(),
            meter_provider=NoOpMeterProvider(),
            tracer_provider=NoOpTracerProvider(),
            on_call=self._record_report,
        )

    def send_call(self, question: str) -> None:
        """Waits for the shadow too, since calls to a fake server would fill any queue."""
        messages, self.was_shadowed = [{"role": "user", "content": question}], False
        self._client.chat.completions.create(model="model", messages=messages, reasoning_effort="high")
        self._client.wait_for_shadows()
        self.shadowed_count += self.was_shadowed

    def _record_report(self, report: CallReport) -> None:
        self.usd += report.cost_usd or 0
        if report.route.endswith("#shadow"):
            self.was_shadowed = True
            return
        self.effort = report.effort
        self.rollback_count += any(change.cause == "route_moved_back" for change in report.changes)
        self.finding = next((f for f in report.shadow_findings if f.candidate.effort == "low"), self.finding)
