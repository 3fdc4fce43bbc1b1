"""The guard's metrics in files of `prometheus_client`'s multiprocess format, without putting that library in the mode.

Multiprocess mode is global, and would change the application's own metrics.
"""

# mypy: allow-untyped-calls

import fcntl
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Mapping
from itertools import count
from math import inf
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.utils import floatToGoString

from reasoning_guard import _lifecycle
from reasoning_guard.telemetry.backend import Record
from reasoning_guard.telemetry.metrics import Metric

_FILE_PREFIXES = {"counter": "counter", "histogram": "histogram", "gauge": "gauge_mostrecent"}
_ENTRY_OVERHEAD_BYTES = 32


class MetricFiles:
    """A process writes to the first slot that is not locked, so workers that are replaced add no files."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._lock_descriptor: int | None = None
        self.after_fork()
        _lifecycle.reset_in_child(self)

    def after_fork(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
        self._lock_descriptor, self._slot, self._lock = None, "", threading.Lock()
        self._files: dict[str, MmapedDict] = {}

    def bind_metric(self, metric: Metric, labels: Mapping[str, str]) -> Record:
        name, kind = metric.prometheus_name.removesuffix("_total"), metric.kind

        def build_key(suffix: str, **extra_labels: str) -> str:
            all_labels = {**labels, **extra_labels}
            return mmap_key(name, name + suffix, list(all_labels), list(all_labels.values()), metric.help)

        if kind != "histogram":
            key = build_key("_total" if kind == "counter" else "")
            return lambda value: self._write_value(kind, key, value)
        bounds = [*metric.buckets, inf]
        sum_key, bucket_keys = build_key("_sum"), [build_key("_bucket", le=floatToGoString(le)) for le in bounds]
        for bucket_key in bucket_keys:
            self._write_value(kind, bucket_key, 0)

        def observe_value(value: float) -> None:
            self._write_value(kind, sum_key, value)
            self._write_value(kind, bucket_keys[bisect_left(bounds, value)], 1)

        return observe_value

    def _write_value(self, kind: str, key: str, value: float) -> None:
        """Set a gauge to `value`, or add it to any other kind."""
        with self._lock:
            if kind not in self._files:
                self._slot = self._slot or self._acquire_slot()
                self._files[kind] = _AllocatedFile(f"{self._directory}/{_FILE_PREFIXES[kind]}_{self._slot}.db")
            file = self._files[kind]
            if kind == "gauge":
                file.write_value(key, value, time.time())
            else:
                file.write_value(key, file.read_value(key)[0] + value, 0)

    def _acquire_slot(self) -> str:
        for index in count():
            slot = f"{os.geteuid()}-{index}"
            descriptor = os.open(f"{self._directory}/{slot}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                os.close(descriptor)
                if not isinstance(error, BlockingIOError):
                    raise
        self._lock_descriptor = descriptor
        return slot


class _AllocatedFile(MmapedDict):
    """On a full disk it raises `OSError`, where a write to a sparse mapping would kill the process with SIGBUS."""

    def __init__(self, path: str) -> None:
        if not os.path.exists(path):  # a scrape fails on an empty file, so it must never see one
            Path(f"{path}.new").write_bytes(bytes(_ENTRY_OVERHEAD_BYTES))
            os.replace(f"{path}.new", path)
        super().__init__(path)

    def _init_value(self, key: str) -> None:
        _allocate_bytes(self._f.fileno(), self._used + len(key) + _ENTRY_OVERHEAD_BYTES)
        super()._init_value(key)


def _allocate_bytes(descriptor: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
