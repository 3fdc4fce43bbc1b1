"""Runs math-verify in a child process, so that a comparison can be killed.

Its own timeout needs the main thread, and no thread can interrupt a huge integer power.
"""

import json
import os
import subprocess
import sys
import threading
from fractions import Fraction
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from reasoning_guard import _lifecycle
from reasoning_guard.telemetry.logs import logger

TIMEOUT_SECONDS = 3.0


class _Worker:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        self.has_start_failed = False

    def send_request(self, request: list[object]) -> bool:
        with self.lock:
            try:
                if not self._ensure_running():
                    return False
                response = self._exchange_line(json.dumps(request).encode() + b"\n")
            except BaseException:
                self.stop_process()  # Otherwise the next request would get this one's response.
                raise
            if not response:
                self.stop_process()
                logger.warning("math-verify did not finish within %s s; the answers count as different", request[0])
            return response == b"1"

    def _ensure_running(self) -> bool:
        if self.process is not None and self.process.poll() is not None:
            self.stop_process()
        if self.process is None and not self.has_start_failed and not self._start_process():
            self.stop_process()
            self.has_start_failed = True
            logger.warning("math-verify could not be started; answers are compared without it")
        return self.process is not None

    def _start_process(self) -> bool:
        try:
            # Run as a script, so that it imports neither the user's __main__ nor this package.
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,  # A buffer has a lock, which a fork could inherit while it is held.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
                start_new_session=True,
            )
        except OSError:
            return False
        return self._exchange_line(b"") == b"R"

    def _exchange_line(self, line: bytes) -> bytes:
        """Return the one-byte response, which is empty if the worker's watchdog ended it."""
        assert self.process is not None
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            self.process.stdin.write(line)
            return self.process.stdout.read(1)
        except OSError:
            return b""

    def stop_process(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self._close_pipes()

    def after_fork(self) -> None:
        """Drop the handle without killing the worker, which the parent process still uses."""
        self.lock = threading.Lock()
        self._close_pipes()

    def _close_pipes(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.poll()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()


_worker = _Worker()
_lifecycle.at_exit("stop_processes", _worker.stop_process)
_lifecycle.reset_in_child(_worker)


@cache
def is_available() -> bool:
    # In a frozen application sys.executable is the application itself.
    return bool(sys.executable) and not getattr(sys, "frozen", False) and find_spec("math_verify") is not None


def is_equal(a: str, b: str, error: Fraction) -> bool:
    """Whether two LaTeX expressions are equal, or are numbers within `error`. False on a timeout."""
    # Each is evaluated alone first, so that a slow expression costs one timeout, and not one for every pair.
    return (
        is_available()
        and _compare_expressions((a,))
        and _compare_expressions((b,))
        and _compare_expressions((min(a, b), max(a, b)), str(error))
    )


@lru_cache(maxsize=4096)
def _compare_expressions(expressions: tuple[str, ...], error: str = "0") -> bool:
    return _worker.send_request([TIMEOUT_SECONDS, expressions, error])
