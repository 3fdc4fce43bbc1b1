"""The metrics in a Prometheus registry: of all workers if they share a directory, and else marked as one worker's."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client import values as value_classes
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from reasoning_guard import _lifecycle
from reasoning_guard.telemetry import metrics as m
from reasoning_guard.telemetry.attributes import Labels
from reasoning_guard.telemetry.backend import BACKEND_ATTRIBUTE, BATCH_SIZE, Backend, Record, Series
from reasoning_guard.telemetry.logs import log
from reasoning_guard.telemetry.metrics import Metric
from reasoning_guard.telemetry.readings import Point
lazy from reasoning_guard.telemetry.metric_files import MetricFiles

_creation_lock = threading.Lock()
_VERBS = {"counter": "inc", "histogram": "observe", "gauge": "set"}
_PF_FORKNOEXEC = 0x40
_PARTIAL_SCRAPE_WARNING = (
    "a scrape shows the calls of only one of this program's processes. To count all, serve the default registry, and "
    "start the program with `reasoning-guard run` or set PROMETHEUS_MULTIPROC_DIR."
)
_forking_pids: set[int] = set()
_lifecycle.around_fork(pause=lambda: _forking_pids.add(os.getpid()), resume=lambda: None)


def get_prometheus_backend(registry: CollectorRegistry | None) -> Backend:
    registry = REGISTRY if registry is None else registry
    with _creation_lock:
        if not hasattr(registry, BACKEND_ATTRIBUTE):
            setattr(registry, BACKEND_ATTRIBUTE, PrometheusBackend(registry))
    backend: Backend = getattr(registry, BACKEND_ATTRIBUTE)
    return backend


class PrometheusBackend(Backend, Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._directory: str | None = None
        """Where all workers' values are read."""
        self._files: MetricFiles | None = None
        is_multiprocess = value_classes.ValueClass is not value_classes.MutexValue
        if registry is REGISTRY and is_multiprocess:
            self._directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("prometheus_multiproc_dir")  # noqa: SIM112
        elif registry is REGISTRY and os.access(
            directory := os.environ.get("REASONING_GUARD_RUN_METRICS", ""), os.W_OK
        ):
            self._directory, self._files = directory, MetricFiles(directory)
        # Another worker may answer the scrape, so no report can wait.
        super().__init__(batch_size=1 if is_multiprocess or self._files else BATCH_SIZE)
        self._instruments: dict[Metric, Any] = {}
        registry.register(self)

    def after_fork(self) -> None:
        super().after_fork()
        self._instruments = {metric: gauge for metric, gauge in self._instruments.items() if metric.kind == "gauge"}

    def describe(self) -> Iterator[Family]:
        return (Family(f"reasoning_guard_{metric.name}", metric.help, metric.kind) for metric in m.TABLE)

    def collect(self) -> Iterator[Family]:
        self.flush_reports()
        if self._directory:
            return iter(_merge_files(self._directory))
        families = [family for instrument in list(self._instruments.values()) for family in instrument.collect()]
        if (is_worker := _is_worker_process()) or _has_workers():
            log.write_once(_PARTIAL_SCRAPE_WARNING, _PARTIAL_SCRAPE_WARNING)
        if is_worker:  # or else the workers' counters would be one series, which seems to reset at each scrape
            pid_label = {"pid": str(os.getpid())}
            for family in families:
                family.samples = [sample._replace(labels=sample.labels | pid_label) for sample in family.samples]
        return iter(families)

    def initialize_series(self, series: Series) -> None:
        # `increase()` cannot see a counter's first step unless it was scraped at zero before.
        outcomes = [(m.CALLS, outcome) for outcome in ("completed", "truncated", "empty", "failed")]
        # A count that the server may omit is left out, since 0 would read as a measurement.
        amounts = [m.WASTED, m.COST, m.WASTED_COST, m.NEAR_CAP]
        points: list[Point] = [*outcomes, *amounts, (m.TRUNCATIONS, "cap")]
        series.record_readings((point, 0) for point in points)

    def bind_metric(self, metric: Metric, labels: Labels | None, values: tuple[str, ...]) -> Record:
        label_values = (*(labels[:3] if labels else ()), *values[: len(metric.labels)])
        if self._files:
            return self._files.bind_metric(metric, dict(zip(_list_label_names(metric), label_values, strict=True)))
        if metric not in self._instruments:
            self._instruments[metric] = _create_instrument(metric)
        instrument = self._instruments[metric]
        record: Record = getattr(instrument.labels(*label_values) if label_values else instrument, _VERBS[metric.kind])
        return record


def _merge_files(directory: str) -> Iterable[Family]:
    """Return only the guard's families. A fault must not fail the scrape of the application's own."""
    try:
        families = MultiProcessCollector(None, directory).collect()  # type: ignore[no-untyped-call]
    except Exception as error:
        log.write_fault("metrics", error)
        return []
    names = {f"reasoning_guard_{metric.name}" for metric in m.TABLE}
    return [family for family in families if family.name in names]


def _is_worker_process() -> bool:
    """Return whether this process was forked, or spawned by `multiprocessing`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if _forking_pids - {os.getpid()} or (multiprocessing and multiprocessing.parent_process()):
        return True
    try:  # for a fork that came before this module was imported
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return bool(flags & _PF_FORKNOEXEC) or "gunicorn.arbiter" in sys.modules


def _has_workers() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return os.getpid() in _forking_pids or bool(multiprocessing and multiprocessing.active_children())


def _list_label_names(metric: Metric) -> tuple[str, ...]:
    return (*(("route", "model", "effort") if metric.per_route else ()), *metric.labels)


def _create_instrument(metric: Metric) -> Any:
    common = (metric.prometheus_name, metric.help, _list_label_names(metric))
    if metric.kind == "counter":
        return Counter(*common, registry=None)
    if metric.kind == "histogram":
        return Histogram(*common, registry=None, buckets=metric.buckets)
    # Workers share what a gauge shows, so the most recent value is correct.
    return Gauge(*common, registry=None, multiprocess_mode="mostrecent")
