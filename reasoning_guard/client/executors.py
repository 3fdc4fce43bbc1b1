"""Runs a vote's samples concurrently, in threads or in tasks. Samples that outlive the vote finish and are counted."""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextvars import Context, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

import anyio

from reasoning_guard import _lifecycle
from reasoning_guard.effects import Flow
from reasoning_guard.guard.jobs import POLL_S

_IDLE_TIMEOUT_S = 1.0
_detached_tasks: set[asyncio.Task[None]] = set()
"""A loop keeps only weak references to its tasks."""


def start_task(run: Callable[[], Coroutine[Any, Any, None]], context: Context) -> None:
    """Outside any task group, on asyncio or on trio."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        sys.modules["trio"].lowlevel.spawn_system_task(run, context=context)
    else:
        task = loop.create_task(run(), context=context)
        _detached_tasks.add(task)
        task.add_done_callback(_detached_tasks.discard)


class _ThreadPool:
    """Starting a thread costs as much as guarding a call, so an idle one is kept for `_IDLE_TIMEOUT_S`."""

    def __init__(self) -> None:
        self.after_fork()
        _lifecycle.reset_in_child(self)
        _lifecycle.at_exit("await_samples", self._wait_until_idle)

    def after_fork(self) -> None:
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle_count = self._busy_count = 0

    def submit_task(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._idle_count:
                self._idle_count -= 1
            else:
                _lifecycle.exit_before_other_handlers()
                threading.Thread(
                    target=self._run_worker, name="reasoning-guard-sample", daemon=True, context=Context()
                ).start()
            self._busy_count += 1
            self._work.put(work)

    def _run_worker(self) -> None:
        while True:
            try:
                self._work.get(timeout=_IDLE_TIMEOUT_S)()
            except Empty:
                with self._lock:
                    if self._idle_count:  # otherwise a task has been submitted for this thread
                        self._idle_count -= 1
                        return
            else:
                with self._lock:
                    self._idle_count, self._busy_count = self._idle_count + 1, self._busy_count - 1

    def _wait_until_idle(self) -> None:
        """A sample that outlives its vote is still to be counted."""
        while self._busy_count:
            time.sleep(POLL_S)


_thread_pool = _ThreadPool()


class ThreadExecutor:
    def __init__(self, run_flow: Callable[[Flow[Any]], Any]) -> None:
        self._run_flow = run_flow
        self._waiting: list[Flow[Any]] = []
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._running_count = 0

    def submit_flow(self, flow: Flow[Any]) -> None:
        self._waiting.append(flow)
        if self._running_count or len(self._waiting) > 1:  # a single flow needs no thread
            while self._waiting:
                _thread_pool.submit_task(partial(copy_context().run, self._run_task, self._waiting.pop(0)))
                self._running_count += 1

    def cancel_flows(self) -> None:
        """A thread cannot be cancelled, so only a flow that has not started is dropped."""
        self._waiting.clear()

    def wait_for_result(self) -> Any:
        if self._waiting:
            return self._run_flow(self._waiting.pop())
        self._running_count -= 1
        result, error = self._results.get()
        if error:
            raise error
        return result

    def _run_task(self, flow: Flow[Any]) -> None:
        try:
            self._results.put((self._run_flow(flow), None))
        except BaseException as error:
            self._results.put((None, error))


class TaskExecutor:
    """Not a task group, which cannot exit while a task runs."""

    def __init__(self, run_flow: Callable[[Flow[Any]], Coroutine[Any, Any, Any]]) -> None:
        self._run_flow = run_flow
        self._scopes: set[anyio.CancelScope] = set()
        self._results: deque[futures.Future[Any]] = deque()
        self._changed = anyio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            return
        self.cancel_flows()
        with anyio.CancelScope(shield=True):
            while self._scopes:
                await self._wait_for_change()

    def submit_flow(self, flow: Flow[Any]) -> None:
        scope = anyio.CancelScope()
        self._scopes.add(scope)
        start_task(lambda: self._run_task(flow, scope), copy_context())

    def cancel_flows(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def wait_for_result(self) -> Any:
        while not self._results:
            await self._wait_for_change()
        return self._results.popleft().result()

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed = anyio.Event()

    async def _run_task(self, flow: Flow[Any], scope: anyio.CancelScope) -> None:
        outcome: futures.Future[Any] = futures.Future()
        try:
            with scope:
                outcome.set_result(await self._run_flow(flow))
        except Exception as error:
            outcome.set_exception(error)
        finally:
            outcome.cancel()  # only if it has no result
            self._scopes.discard(scope)
            self._results.append(outcome)
            self._changed.set()
