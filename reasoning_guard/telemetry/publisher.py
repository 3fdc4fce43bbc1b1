"""Hands each report to every listener. A listener's fault is counted and never reaches the caller."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opentelemetry.trace import NoOpTracerProvider, TracerProvider, get_tracer

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.reports import ApiName, CallReport
from reasoning_guard.telemetry import metrics as m
from reasoning_guard.telemetry.attributes import Labels
from reasoning_guard.telemetry.backend import Backend, Series
from reasoning_guard.telemetry.logs import log, logger
from reasoning_guard.telemetry.readings import Point
from reasoning_guard.telemetry.spans import CallSpan
lazy from reasoning_guard.telemetry.otel import get_otel_backend
lazy from reasoning_guard.telemetry.prometheus import get_prometheus_backend
lazy from reasoning_guard.telemetry.usage_log import UsageLog

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from prometheus_client import CollectorRegistry

_PARTS = (
    "hook",
    "metrics",
    "tracing",
    "pricing",
    "reading",
    "usage_log",
    "store",
    "shadows",
    "limiter",
    "conversations",
)


@dataclass(frozen=True, slots=True)
class Health:
    """The metrics that belong to no route. It is equal for all clients that write to the same backends."""

    backends: tuple[Backend, ...]

    def record_value(self, point: Point, value: float = 1) -> None:
        for backend in self.backends:
            backend.unlabelled.record_readings([(point, value)])

    def record_fault(self, part: str, error: BaseException) -> None:
        log.write_fault(part, error)
        self.record_value((m.FAULTS, part))

    def record_unguarded_call(self, endpoint: str) -> None:
        advice = " Use run_batch to guard it." if endpoint == "batches" else ""
        log.write_once(
            endpoint, f"a call to /{endpoint} passed unguarded: it is not checked, priced or budgeted.{advice}"
        )
        self.record_value((m.UNGUARDED, endpoint))

    def record_store_status(self, *, up: bool) -> None:
        self.record_value(m.STORE_UP, int(up))

    def record_budget_status(self, name: str, *, spent_usd: float, limit_usd: float) -> None:
        self.record_value((m.BUDGET_SPENT, name), spent_usd)
        self.record_value((m.BUDGET_LIMIT, name), limit_usd)


class Telemetry:
    def __init__(
        self,
        registry: CollectorRegistry | None,
        meter_provider: MeterProvider | None,
        tracer_provider: TracerProvider | None,
        usage_log: UsageLog | None = None,
        on_call: Callable[[CallReport], object] | None = None,
    ) -> None:
        if inspect.iscoroutinefunction(on_call):
            raise TypeError("on_call must be a plain function: nothing would await it.")
        self.health = Health(tuple(filter(None, (get_prometheus_backend(registry), get_otel_backend(meter_provider)))))
        self.record_fault, self.usage_log = self.health.record_fault, usage_log
        is_disabled = isinstance(tracer_provider, NoOpTracerProvider)
        self.tracer = None if is_disabled else get_tracer("reasoning_guard", tracer_provider=tracer_provider)
        self._series: BoundedDict[Labels, Sequence[Series]] = BoundedDict(2000)
        listeners = (("usage_log", usage_log.write if usage_log else None), ("hook", on_call))
        self._listeners = [(part, listener) for part, listener in listeners if listener is not None]
        for part in _PARTS:
            self.health.record_value((m.FAULTS, part), 0)

    def start_span(self, labels: Labels, api: ApiName, port: int | None) -> CallSpan:
        if self.tracer is not None:
            try:
                return CallSpan.start_span(self.tracer, labels, api, port, self.record_fault)
            except Exception as error:
                self.record_fault("tracing", error)
        return CallSpan(None)

    def get_series(self, labels: Labels, table: str | None) -> Sequence[Series]:
        """`table` is the policy's table for the route."""
        return self._series.get(labels) or self._series.put(
            labels, [backend.get_series(labels, table) for backend in self.health.backends]
        )

    def publish_report(self, report: CallReport, labels: Labels, table: str | None) -> None:
        for series in self.get_series(labels, table):
            series.add_report(report)
        logger.debug("%s", report)
        if report.changes:
            log.write_changes(report, report.changes)
        for part, listener in self._listeners:
            try:
                listener(report)
            except Exception as error:
                self.record_fault(part, error)
