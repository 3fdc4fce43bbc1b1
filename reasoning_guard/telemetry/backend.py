"""What the two metric back ends share: bound instruments, a limit on label sets, and batching."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from reasoning_guard import _lifecycle
from reasoning_guard.reports import CallReport
from reasoning_guard.telemetry.attributes import Labels
from reasoning_guard.telemetry.logs import log
from reasoning_guard.telemetry.metrics import FAULTS, Metric
from reasoning_guard.telemetry.readings import Point, Reading, compute_readings

MAX_SERIES = 500
_MAX_MERGED_SERIES = 100
OVERFLOW = "__overflow__"
BATCH_SIZE = 64

BACKEND_ATTRIBUTE = "_reasoning_guard_backend"
"""A backend is kept on the registry or provider it writes to, so that every client there finds the same one."""

Record = Callable[[float], object]


class Series:
    """The instruments of one label set, each bound on first use."""

    def __init__(self, backend: Backend, labels: Labels | None) -> None:
        self._backend, self._labels = backend, labels
        self._bound: dict[Point, Record] = {}

    def add_report(self, report: CallReport) -> None:
        backend = self._backend
        backend.pending_reports.append((self, report))
        if len(backend.pending_reports) >= backend.batch_size:
            backend.flush_reports()

    def record_readings(self, readings: Iterable[Reading]) -> None:
        """Never raises."""
        bound = self._bound
        for point, value in readings:
            try:
                (bound.get(point) or self._bind_point(point))(value)
            except Exception as error:
                log.write_fault("metrics", error)
                with suppress(Exception):
                    self._backend.unlabelled._bind_point((FAULTS, "metrics"))(1)

    def _bind_point(self, point: Point) -> Record:
        metric, *values = point if isinstance(point, tuple) else (point,)
        with self._backend.lock:
            if point not in self._bound:
                self._bound[point] = self._backend.bind_metric(metric, self._labels, tuple(values))
        return self._bound[point]


class Backend(ABC):
    """Reports wait until there are `batch_size` of them or the metrics are read, so no reader sees a delay.

    Run once per call, between the SDK's own work, the metric libraries' code is never in the CPU's cache.
    Run in a batch it costs a third as much.
    """

    def __init__(self, batch_size: int = BATCH_SIZE) -> None:
        self.batch_size, self.lock = batch_size, threading.RLock()
        self.pending_reports: deque[tuple[Series, CallReport]] = deque()
        self.unlabelled = Series(self, None)
        self._series: dict[Labels, Series] = {}
        _lifecycle.reset_in_child(self)

    def get_series(self, labels: Labels, table: str | None) -> Series:
        """Past the limit, new label sets merge under the policy table that they match, and then all in one."""
        if labels not in self._series and len(self._series) >= MAX_SERIES:
            labels = Labels(table or OVERFLOW, OVERFLOW, OVERFLOW, OVERFLOW, OVERFLOW)
        if labels not in self._series and len(self._series) >= MAX_SERIES + _MAX_MERGED_SERIES:
            labels = labels._replace(route=OVERFLOW)
        if labels not in self._series:
            self.initialize_series(self._series.setdefault(labels, Series(self, labels)))
        return self._series[labels]

    def flush_reports(self) -> None:
        with self.lock:
            batches = defaultdict(list)
            for _ in range(len(self.pending_reports)):
                series, report = self.pending_reports.popleft()
                batches[series].append(report)
            for series, reports in batches.items():
                series.record_readings(compute_readings(reports))

    def after_fork(self) -> None:
        """Called in a child process, which must not count again what its parent did."""
        self.lock = threading.RLock()
        self.pending_reports.clear()
        for series in (self.unlabelled, *self._series.values()):
            series._bound.clear()

    def initialize_series(self, series: Series) -> None:  # noqa: B027
        """Called once for each new label set."""

    @abstractmethod
    def bind_metric(self, metric: Metric, labels: Labels | None, values: tuple[str, ...]) -> Record: ...
