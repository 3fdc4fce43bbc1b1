"""Virtual time, in which generation, timeouts, backoff and quota windows cost nothing."""

import asyncio
import math
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any
from unittest import mock

import anyio.to_thread

START, EPOCH = 1000.0, 1_798_880_000.0


class Clock(selectors.SelectSelector):
    """An event loop waits in its selector, so this one advances the time instead."""

    def __init__(self, start: float = START, wait_until: Callable[[float], None] | None = None) -> None:
        """`wait_until` blocks until other threads and processes have reached the given virtual time."""
        super().__init__()
        self.now, self._wait_until = start, wait_until

    def sleep(self, seconds: float) -> None:
        # Rounding must not leave the clock just short of a timer for ever.
        wake_time = math.nextafter(self.now + seconds, math.inf)
        if self._wait_until and seconds > 0:
            self._wait_until(wake_time)
        self.now = wake_time

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("Every task is waiting, and none for a timer.")
        self.sleep(timeout)
        return []


async def call_inline[T](function: Callable[..., T], *arguments: Any, **_thread_options: Any) -> T:
    """Replaces a worker thread, which would race with the clock and make runs differ."""
    return function(*arguments)


def bind_to_current_thread[T](virtual: Callable[..., T], real: Callable[..., T]) -> Callable[..., T]:
    owner = threading.get_ident()
    return lambda *arguments: (virtual if threading.get_ident() == owner else real)(*arguments)


def run_in_virtual_time[T](main: Coroutine[Any, Any, T], clock: Clock | None = None) -> T:
    clock = clock or Clock()
    virtual = {
        "monotonic": lambda: clock.now,
        "perf_counter": lambda: clock.now,
        "sleep": clock.sleep,
    }
    patches = {name: bind_to_current_thread(function, getattr(time, name)) for name, function in virtual.items()}
    with (
        # A store's thread keeps real timers, but the timestamps that it writes must be virtual.
        mock.patch.multiple(time, time=lambda: EPOCH + clock.now, **patches),
        mock.patch.object(asyncio, "to_thread", call_inline),
        mock.patch.object(anyio.to_thread, "run_sync", call_inline),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(main)
