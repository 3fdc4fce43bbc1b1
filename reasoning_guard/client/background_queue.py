"""Runs jobs that no caller waits for, a few at a time: in threads, or in tasks of the caller's own loop."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

import anyio
from opentelemetry import context as trace_context

from reasoning_guard import _lifecycle
from reasoning_guard.client.executors import start_task
from reasoning_guard.context import verifier_calls
from reasoning_guard.context.blocks import context_blocks
from reasoning_guard.effects import BackgroundJob, Flow

MAX_RUNNING, MAX_WAITING = 8, 64
_MIN_DELAY_S = 0.001
"""Lets the caller return before its job competes for the GIL."""
_STARTUP_DELAY_S = 0.5
"""A script or an event loop that makes one call and ends would pay for a job that it never sees finish."""
_CONNECTIONS_PER_JOB = 4

Close = Callable[[], Any]


class BackgroundQueue:
    """At exit it abandons running jobs, since waiting for them would delay the exit."""

    _starts_at: float

    def __init__(self) -> None:
        self.after_fork()
        _queues.add(self)
        _lifecycle.reset_in_child(self)

    @property
    def jobs(self) -> set[BackgroundJob]:
        with self._lock:
            return {*self._running, *(job for job, _ in self._waiting)}

    def add_job(self, job: BackgroundJob) -> bool:
        """False if it is full."""
        with self._lock:
            pool_job_count = sum(other.connections is job.connections for other in self.jobs)
            if len(self._waiting) >= MAX_WAITING or (pool_job_count + 1) * _CONNECTIONS_PER_JOB > job.max_connections:
                return False
            if not self._starts_at:
                self._starts_at = time.monotonic() + _STARTUP_DELAY_S
                _lifecycle.exit_before_other_handlers()
            self._waiting.append((job, _copy_detached_context()))
        self._start_next()
        return True

    def defer_close(self, connections: object, close: Close) -> bool:
        """If jobs still need these connections, the last of them calls `close`."""
        with self._lock:
            if is_needed := any(job.connections is connections for job in self.jobs):
                self._closes[id(connections)] = close
            return is_needed

    def abandon_jobs(self) -> None:
        with self._lock:
            self._waiting.clear()
            running = list(self._running)
        for job in running:
            job.abandon_job()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._waiting: deque[tuple[BackgroundJob, Context]] = deque()
        self._running: set[BackgroundJob] = set()
        self._closes: dict[int, Close] = {}
        self._starts_at = 0.0

    def _get_delay_s(self) -> float:
        return max(self._starts_at - time.monotonic(), _MIN_DELAY_S)

    def _start_job(self, job: BackgroundJob, context: Context) -> None:
        raise NotImplementedError

    def _start_next(self) -> None:
        with self._lock:
            if not self._waiting or len(self._running) >= MAX_RUNNING:
                return
            job, context = self._waiting.popleft()
            self._running.add(job)
        try:
            self._start_job(job, context)
        except RuntimeError:  # no thread can be started, as at exit
            self._running.discard(job)

    def _finish_job(self, job: BackgroundJob) -> Close | None:
        with self._lock:
            self._running.discard(job)
            is_last = self._closes and not any(other.connections is job.connections for other in self.jobs)
            close = self._closes.pop(id(job.connections), None) if is_last else None
        self._start_next()
        return close


class ThreadQueue(BackgroundQueue):
    def __init__(self, run_flow: Callable[[Flow[Any]], Any]) -> None:
        super().__init__()
        self._run_flow = run_flow

    def _start_job(self, job: BackgroundJob, context: Context) -> None:
        threading.Thread(
            target=self._run_job, args=(job,), name="reasoning-guard-shadow", daemon=True, context=context
        ).start()

    def _run_job(self, job: BackgroundJob) -> None:
        try:
            self._run_flow(job.run_job(self._get_delay_s()))
        finally:
            if close := self._finish_job(job):
                close()


class TaskQueue(BackgroundQueue):
    """For one event loop."""

    def __init__(self, run_flow: Callable[[Flow[Any]], Coroutine[Any, Any, Any]]) -> None:
        super().__init__()
        self._run_flow = run_flow

    def _start_job(self, job: BackgroundJob, context: Context) -> None:
        start_task(lambda: self._run_job(job), context)

    async def _run_job(self, job: BackgroundJob) -> None:
        try:
            await self._run_flow(job.run_job(self._get_delay_s()))
        except anyio.get_cancelled_exc_class():
            self._waiting.clear()  # only the loop's end cancels it
            raise
        finally:
            if close := self._finish_job(job):
                with anyio.CancelScope(shield=True):
                    await close()


_queues: weakref.WeakSet[BackgroundQueue] = weakref.WeakSet()


def _abandon_all_jobs() -> None:
    for queue in list(_queues):
        queue.abandon_jobs()


_lifecycle.at_exit("end_calls", _abandon_all_jobs)


def _copy_detached_context() -> Context:
    """Copy the context for the application's hooks, without the caller's routes, scopes, trace and verifier."""
    context = copy_context()
    context.run(context_blocks.set, ())
    context.run(verifier_calls.set, None)
    context.run(trace_context.attach, trace_context.Context())
    return context
