"""The metrics as OpenTelemetry instruments. Counters and gauges are kept here and observed."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import (
    CallbackOptions,
    MeterProvider,
    NoOpMeterProvider,
    Observation,
    get_meter_provider,
)
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from reasoning_guard.telemetry.attributes import Labels, build_attributes
from reasoning_guard.telemetry.backend import BACKEND_ATTRIBUTE, Backend, Record
from reasoning_guard.telemetry.metrics import TABLE, Metric

_STANDARD_LABELS = {"error_type": "error.type", "service_tier": "openai.response.service_tier"}
_creation_lock = threading.Lock()
_global_backend: list[Backend] = []
# A batch is recorded inside whichever call fills it, whose trace must not become the others' exemplar.
_NO_TRACE = set_span_in_context(INVALID_SPAN, Context())


def get_otel_backend(provider: MeterProvider | None) -> Backend | None:
    provider = provider or get_meter_provider()
    if isinstance(provider, NoOpMeterProvider):
        return None
    with _creation_lock:
        if not hasattr(provider, BACKEND_ATTRIBUTE):
            # The global provider may be set after the first client is built. That client's instruments
            # then move to it, and a second set under the same names would be ignored.
            is_global = provider is get_meter_provider()
            if is_global and not _global_backend:
                _global_backend.append(OtelBackend(provider))
            setattr(provider, BACKEND_ATTRIBUTE, _global_backend[0] if is_global else OtelBackend(provider))
    backend: Backend = getattr(provider, BACKEND_ATTRIBUTE)
    return backend


class _Cell:
    __slots__ = ("attributes", "lock", "value")

    def __init__(self, attributes: dict[str, str]) -> None:
        self.attributes, self.lock = attributes, threading.Lock()
        self.value: float = 0

    def add(self, amount: float) -> None:
        with self.lock:
            self.value += amount

    def set(self, value: float) -> None:
        self.value = value


class OtelBackend(Backend):
    def __init__(self, provider: MeterProvider) -> None:
        super().__init__()
        meter = provider.get_meter("reasoning_guard")
        self._cells: dict[str, dict[tuple[str, ...], _Cell]] = {metric.name: {} for metric in TABLE}
        self._histograms: dict[str, Any] = {}
        for metric in TABLE:
            options: Any = {"name": metric.otel_name, "unit": metric.unit, "description": metric.help}
            if metric.kind == "histogram":
                histogram = meter.create_histogram(**options, explicit_bucket_boundaries_advisory=metric.buckets)
                self._histograms[metric.name] = histogram
            else:
                create: Any = (
                    meter.create_observable_gauge if metric.kind == "gauge" else meter.create_observable_counter
                )
                create(**options, callbacks=[partial(self._observe_metric, metric)])

    def bind_metric(self, metric: Metric, labels: Labels | None, values: tuple[str, ...]) -> Record:
        attributes = build_attributes(labels, is_standard=bool(metric.standard_name)) if labels else {}
        names = [_STANDARD_LABELS.get(label, f"reasoning_guard.{label}") for label in metric.labels] or ["error.type"]
        attributes.update(zip(names, values, strict=False))
        if metric.kind == "histogram":
            return partial(self._histograms[metric.name].record, attributes=attributes, context=_NO_TRACE)
        if metric.standard_name and ".reasoning." not in metric.standard_name:
            attributes["gen_ai.token.modality"] = "unknown"
        cell = self._cells[metric.name].setdefault(tuple(attributes.values()), _Cell(attributes))
        return cell.add if metric.kind == "counter" else cell.set

    def after_fork(self) -> None:
        super().after_fork()
        for metric in TABLE:
            for cell in self._cells[metric.name].values():
                cell.lock, cell.value = threading.Lock(), 0 if metric.kind == "counter" else cell.value

    def _observe_metric(self, metric: Metric, _: CallbackOptions) -> Iterable[Observation]:
        # Callbacks run before the histograms are read, so what is recorded here is in this same collection.
        self.flush_reports()
        return [Observation(cell.value, cell.attributes) for cell in tuple(self._cells[metric.name].values())]
