"""Performs the effects of a flow, with a sync driver and an async driver."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from typing import Any, assert_never, cast

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from reasoning_guard import _lifecycle
from reasoning_guard.client.background_queue import TaskQueue, ThreadQueue
from reasoning_guard.client.executors import TaskExecutor, ThreadExecutor
from reasoning_guard.client.installed import record_guarded_call
from reasoning_guard.effects import (
    Effect,
    Enqueue,
    Flow,
    NextResult,
    RunBlocking,
    RunBridged,
    RunCallback,
    Sleep,
    WithExecutor,
)

_MAX_THREADS = 64
_thread_limiter: RunVar[anyio.CapacityLimiter] = RunVar("reasoning_guard_threads")
_task_queue: RunVar[TaskQueue] = RunVar("reasoning_guard_task_queue")


def run_flow[T](flow: Flow[T]) -> T:
    record_guarded_call()
    try:
        effect = next(flow)
        while True:
            try:
                result = _perform_effect(effect)
            except BaseException as error:
                effect = flow.throw(error)
            else:
                effect = flow.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


async def run_flow_async[T](flow: Flow[T]) -> T:
    record_guarded_call()
    try:
        effect = next(flow)
        while True:
            try:
                result = await _perform_effect_async(effect)
            except BaseException as error:
                effect = flow.throw(error)
            else:
                effect = flow.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def _perform_effect(effect: Effect) -> Any:
    if not isinstance(effect, tuple):
        return effect.send_sync()
    if isinstance(effect, RunBlocking):
        return effect.function()
    if isinstance(effect, Sleep):
        return time.sleep(effect.seconds)
    if isinstance(effect, RunCallback):
        return _run_in_daemon_thread(effect.function).result(effect.timeout)
    if isinstance(effect, RunBridged):
        return effect.function(_wait_for)
    if isinstance(effect, WithExecutor):
        return run_flow(effect.main(ThreadExecutor(run_flow)))
    if isinstance(effect, NextResult):
        return cast(ThreadExecutor, effect.executor).wait_for_result()
    if isinstance(effect, Enqueue):
        return thread_queue.add_job(effect.job)
    assert_never(effect)


async def _perform_effect_async(effect: Effect) -> Any:
    if not isinstance(effect, tuple):
        return await effect.send_async()
    if isinstance(effect, RunBlocking):
        return await run_in_thread(effect.function)
    if isinstance(effect, Sleep):
        return await anyio.sleep(effect.seconds)
    if isinstance(effect, RunCallback):
        return await _run_callback_async(effect)
    if isinstance(effect, RunBridged):
        return await run_in_thread(lambda: effect.function(_wait_on_loop))
    if isinstance(effect, WithExecutor):
        async with TaskExecutor(run_flow_async) as executor:
            return await run_flow_async(effect.main(executor))
    if isinstance(effect, NextResult):
        return await cast(TaskExecutor, effect.executor).wait_for_result()
    if isinstance(effect, Enqueue):
        return get_task_queue().add_job(effect.job)
    assert_never(effect)


thread_queue = ThreadQueue(run_flow)


def get_task_queue() -> TaskQueue:
    if (queue := _task_queue.get(None)) is None:
        _task_queue.set(queue := TaskQueue(run_flow_async))
    return queue


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Not on anyio's default threads, all of which the application may be using."""
    if (limiter := _thread_limiter.get(None)) is None:
        _thread_limiter.set(limiter := anyio.CapacityLimiter(_MAX_THREADS))
    return await anyio.to_thread.run_sync(function, limiter=limiter)


def _run_in_daemon_thread(function: Callable[[], Any]) -> Future[Any]:
    """A thread cannot be stopped, so one that hangs must not block the interpreter's exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            result = function()
            future.set_result(_wait_for(result) if inspect.isawaitable(result) else result)
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="reasoning-guard-verifier", daemon=True, context=copy_context())
    thread.start()
    return future


class _VerifierLoop:
    """One loop for all of a sync client's async verifiers, since their own clients stay bound to the first."""

    def __init__(self) -> None:
        self.after_fork()
        _lifecycle.reset_in_child(self)

    def after_fork(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._start_lock = threading.Lock()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._start_lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name="reasoning-guard-verifiers", daemon=True, context=Context()
                ).start()
            return self._loop


_verifier_loop = _VerifierLoop()


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(_await(awaitable), _verifier_loop.get_loop()).result()


def _wait_on_loop(awaitable: Awaitable[Any]) -> Any:
    from anyio import from_thread

    return from_thread.run(_await, awaitable)


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


async def _run_callback_async(effect: RunCallback) -> Any:
    def call_function() -> list[Any]:
        # An async function returns its coroutine at once, which trio rejects unless it is wrapped.
        return [effect.function()]

    with anyio.fail_after(effect.timeout):
        # A thread of its own: a verifier may hang, and a vote's `concurrency` already bounds how many run.
        (result,) = await anyio.to_thread.run_sync(
            call_function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        return await result if inspect.isawaitable(result) else result
