"""Gives callers priority over shadows on a server whose rate or concurrency limit no header states."""

import ipaddress
import math
import threading
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from reasoning_guard import _lifecycle
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.limiters.base import Decision, Lease
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.server_limits import RATE_WINDOW_S, STATED_LIMIT_TTL_S

_MIN_RATE, _RATE_GROWTH = 2.0, 1.1
_MIN_LEAD_S = 0.25
"""Requests that are sent closer together may reach the server in either order."""


class ServerLoad:
    """This process's requests in flight on one server, and the congestion control of its shadows."""

    def __init__(self) -> None:
        self.rate = _MIN_RATE
        """The shadows' requests per minute. One shadow may run at a time for each `_MIN_RATE`."""
        self.is_self_hosted = False
        self.last_shadow_at = self._next_shadow_at = self._reduced_at = -math.inf
        self._window_started_at, self._window_requests = time.monotonic(), 0.0
        self._slots = self._concurrency_limit = (0, -math.inf)
        """Each with its expiry time."""
        self.after_fork()
        _lifecycle.reset_in_child(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.calls: dict[CallState, float] = {}
        """The callers' attempts, with their start times."""
        self.shadows: dict[object, Callable[[], bool]] = {}
        """Each with a function that interrupts it, and returns whether a caller should wait for that."""

    def count_free_slots(self) -> float:
        now, (slots, slots_expire_at), (limit, limit_expires_at) = (
            time.monotonic(),
            self._slots,
            self._concurrency_limit,
        )
        capacity = (slots if now < slots_expire_at else 1) if self.is_self_hosted else math.inf
        return min(capacity, limit if now < limit_expires_at else math.inf) - len(self.calls) - len(self.shadows)

    def admit_shadow(self, request_count: int, *, has_stated_limit: bool, is_required: bool) -> bool:
        """Pace shadows at `rate`, which increases after each minute in which half of it was used."""
        now = time.monotonic()
        is_congested = now < self._reduced_at + STATED_LIMIT_TTL_S
        if (elapsed_s := now - self._window_started_at) >= RATE_WINDOW_S:
            if not is_congested and self._window_requests * RATE_WINDOW_S / elapsed_s >= self.rate / 2:
                self.rate = max(self.rate + _MIN_RATE, self.rate * _RATE_GROWTH)
            self._window_started_at, self._window_requests = now, 0
        if now < self._next_shadow_at and not is_required and (is_congested or not has_stated_limit):
            return False
        self._next_shadow_at = now + request_count * RATE_WINDOW_S / self.rate
        self._window_requests += request_count
        return True

    def acquire_slot(self, shadow: object, interrupt: Callable[[], bool]) -> bool:
        with self._lock:
            if is_free := self.count_free_slots() >= 1 and len(self.shadows) < self.rate // _MIN_RATE:
                self.shadows[shadow] = interrupt
            return is_free

    def release_slot(self, shadow: object) -> None:
        if self.shadows.pop(shadow, None):
            self.last_shadow_at = time.monotonic()

    def record_interruption(self) -> None:
        self._window_requests = -math.inf  # `rate` does not increase after this minute

    def record_rejection(self, concurrency: int | None = None) -> None:
        """For a 429 that shadows may have caused. `concurrency` counts the requests in flight, if any was a shadow."""
        now = time.monotonic()
        if now >= self._reduced_at + RATE_WINDOW_S:
            self.rate, self._reduced_at = max(self.rate / 2, _MIN_RATE), now
        if concurrency:
            self._concurrency_limit = (concurrency - 1, now + STATED_LIMIT_TTL_S)

    def record_response(self, started_at: float) -> None:
        """A server with one slot answers in order, so each earlier request that is still running shows another slot."""
        earlier = (state for state, at in self.calls.copy().items() if at < started_at - _MIN_LEAD_S)
        slots, now = 1 + sum(not state.is_idle for state in earlier), time.monotonic()
        if slots >= self._slots[0] or now >= self._slots[1]:
            self._slots = (slots, now + STATED_LIMIT_TTL_S)


class LoadLimiter:
    """Counts callers' attempts on the servers that have shadows, and interrupts a shadow whose slot one needs."""

    def __init__(self, loads: Mapping[str, ServerLoad]) -> None:
        self._loads = loads

    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Decision:
        load = self._loads.get(plan.context.target.host)
        if load is None or plan.context.target.is_shadow or plan.key.in_background:
            return None
        interrupts = list(load.shadows.values())
        if interrupts and load.count_free_slots() < 1 and interrupts[-1]() and (wait := state.deadline.plan_wait()):
            return wait  # until the server has seen the connection close
        return _LoadLease(load, state)


class _LoadLease(Lease):
    def __init__(self, load: ServerLoad, state: CallState) -> None:
        load.calls[state] = self._started_at = time.monotonic()
        self._load, self._attempt_count = load, len(state.log.attempts)
        self._concurrency = len(load.calls) + len(load.shadows) if load.shadows else None

    def release(self, state: CallState, plan: AttemptPlan, result: AttemptResult | None) -> None:
        load = self._load
        load.calls.pop(state, None)
        errors = [attempt.error for attempt in state.log.attempts[self._attempt_count :]]  # the SDK retried these
        if "429" in errors or (isinstance(result, RequestFailure) and result.status == 429):
            if self._concurrency or self._started_at < load.last_shadow_at + RATE_WINDOW_S:
                load.record_rejection(self._concurrency)
        elif load.is_self_hosted and isinstance(result, ParsedResponse):
            load.record_response(self._started_at)


def is_self_hosted(context: RouteContext) -> bool:
    """Whether the server is of a self-hosted kind or at a private address, so that it may queue requests."""
    name = urlsplit(f"//{context.target.host}").hostname or ""
    try:
        is_private = not ipaddress.ip_address(name).is_global
    except ValueError:
        is_private = "." not in name or name.endswith((".local", ".internal"))
    return is_private or context.host.stops_on_disconnect
