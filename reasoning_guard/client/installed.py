"""A guard's options, the guard that `install()` installed, and the state that `run` passes to a process."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from reasoning_guard import _lifecycle
from reasoning_guard.guard.guard import Guard
from reasoning_guard.policy.policy import PolicySource
from reasoning_guard.reports import CallReport
from reasoning_guard.telemetry.publisher import Telemetry
lazy from reasoning_guard.stores.urls import to_absolute_url
lazy from reasoning_guard.telemetry.usage_log import UsageLog

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry


class _InstallLock:
    """Replaced in a forked child. Holding it across a fork could deadlock, since its holder opens stores."""

    def __init__(self) -> None:
        self.after_fork()
        _lifecycle.reset_in_child(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


install_lock = _InstallLock()


class GuardOptions(NamedTuple):
    policy: PolicySource | None = None
    store: str | None = None
    usage_log: str | os.PathLike[str] | None = None
    prometheus_registry: CollectorRegistry | None = None
    meter_provider: MeterProvider | None = None
    tracer_provider: TracerProvider | None = None
    on_call: Callable[[CallReport], object] | None = None

    def is_empty(self) -> bool:
        return all(option is None for option in self)

    def fill_from(self, defaults: GuardOptions) -> GuardOptions:
        return GuardOptions._make(default if own is None else own for own, default in zip(self, defaults, strict=True))

    def resolve_settings(self) -> GuardOptions:
        """Apply the environment, and make paths absolute so that a later `chdir` does not change them."""
        policy = get_setting("POLICY") if self.policy is None else self.policy
        store, usage_log = self.store or get_setting("STORE"), self.usage_log or get_setting("USAGE_LOG")
        return self._replace(
            policy=os.path.abspath(policy) if isinstance(policy, str | os.PathLike) else policy,
            store=store and to_absolute_url(store),
            usage_log=usage_log and os.path.abspath(usage_log),
        )

    def build_guard(self) -> Guard:
        log_path = self.usage_log or get_setting("USAGE_LOG")
        log = UsageLog(log_path) if log_path else None
        telemetry = Telemetry(self.prometheus_registry, self.meter_provider, self.tracer_provider, log, self.on_call)
        policy = get_setting("POLICY") if self.policy is None else self.policy
        return Guard(policy, self.store or get_setting("STORE"), telemetry)


class InstalledGuard:
    current: ClassVar[InstalledGuard | None] = None

    def __init__(self, options: GuardOptions) -> None:
        self.guard, self.options = options.build_guard(), options.resolve_settings()


class GuardSelector:
    """Selects the guard of a client and its copies. Without a policy of its own, a client follows `install()`."""

    def __init__(self, options: GuardOptions) -> None:
        self._options = options
        self._own_guard: Guard | None = None
        self._selected = self._select_guard(InstalledGuard.current)

    def get_guard(self) -> Guard:
        if self._selected[0] is not InstalledGuard.current:
            with install_lock:
                if self._selected[0] is not InstalledGuard.current:
                    self._selected = self._select_guard(InstalledGuard.current)
        return self._selected[1]

    def _select_guard(self, installed: InstalledGuard | None) -> tuple[InstalledGuard | None, Guard]:
        if installed is None or self._options.policy is not None:
            self._own_guard = self._own_guard or self._options.build_guard()
            return installed, self._own_guard
        if self._options.is_empty():
            return installed, installed.guard
        guard = self._options.fill_from(installed.options).build_guard()
        if self._options.store is None:
            guard.store = installed.guard.store  # a second `memory://` would have its own copy of each budget
        return installed, guard


def get_setting(name: str) -> str | None:
    return os.environ.get(f"REASONING_GUARD_{name}") or None


@cache
def record_guarded_call() -> None:
    """Delete the marker file of `run`, which warns if it still exists when the program ends."""
    if run_state := get_setting("RUN"):
        marker_path = run_state.partition(":")[2]
        with suppress(OSError):
            os.unlink(marker_path)
            os.rmdir(os.path.dirname(marker_path))
