"""The guard sizes caps by measured throughput, so these tests run on a fake clock unless they ask for `real_clock`."""

import asyncio
import selectors
import threading
import time

import pytest


class FakeClock:
    """Advances only when the test's thread sleeps, or when its event loop would wait for a timer."""

    def __init__(self):
        self.elapsed_s, self.sleeps = 0.0, []
        self._patch = pytest.MonkeyPatch()

    def install(self):
        clock, thread, real_sleep = self, threading.current_thread(), time.sleep

        def sleep(seconds):
            if threading.current_thread() is thread:
                clock.record_sleep(seconds)
            else:
                real_sleep(seconds)

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if timeout and threading.current_thread() is thread:
                    clock.record_sleep(timeout)
                    timeout = 0
                return super().select(timeout)

        def run_inline(loop, _executor, function, *arguments):  # or else timers would fire while a thread works
            future = loop.create_future()
            future.set_result(function(*arguments))
            return future

        self._patch.setattr(asyncio.BaseEventLoop, "run_in_executor", run_inline)
        self._patch.setattr(time, "sleep", sleep)
        self._patch.setattr(selectors, "DefaultSelector", Selector)
        for name in ("monotonic", "perf_counter", "time"):
            start = int(getattr(time, name)())
            self._patch.setattr(time, name, lambda start=start: start + clock.elapsed_s)

    def uninstall(self):
        self._patch.undo()

    def record_sleep(self, seconds):
        self.sleeps.append(seconds)
        self.elapsed_s += seconds


@pytest.fixture(autouse=True)
def clock():
    fake_clock = FakeClock()
    fake_clock.install()
    yield fake_clock
    fake_clock.uninstall()


@pytest.fixture
def real_clock(clock):
    """For a test that waits for another thread or process."""
    clock.uninstall()
