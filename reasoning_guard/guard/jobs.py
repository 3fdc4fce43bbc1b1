"""Calls that outlive their caller: background jobs, and the pending samples of votes. Each is counted once."""

import threading
import time
import weakref
from collections.abc import Sized
from typing import Protocol

from reasoning_guard import _lifecycle
from reasoning_guard.reports import CallReport

MAX_JOBS = 10_000
LIFETIME_S = 25 * 3600  # the API allows a job 24 hours


def format_job_id(host: str, response_id: str) -> str:
    return f"{host} {response_id}"


class Job(Protocol):
    started_at: float

    @property
    def report(self) -> CallReport | None: ...

    def expire_job(self) -> None:
        """Counts the call as pending, unless it has ended or a shared store knows of it."""


class Jobs(_lifecycle.EndsWhenDropped):
    def __init__(self) -> None:
        super().__init__()
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()

    def get_job(self, job_id: str) -> Job | None:
        return self._jobs.get(job_id)

    def add_job(self, job_id: str, job: Job) -> None:
        with self._lock:
            self._jobs[job_id] = job
        if self not in _in_use:
            _in_use.add(self)
            _lifecycle.reset_in_child(self)
            _lifecycle.exit_before_other_handlers()
        self.expire_jobs()

    def expire_jobs(self, lifetime_s: float = LIFETIME_S) -> None:
        """Expires the calls whose end this process will never see."""
        while job := self._take_expired(lifetime_s):
            job.expire_job()

    def dropped(self) -> None:
        if any(job.report is None for job in self._jobs.values()):
            _lifecycle.run_outside_finalizer(lambda: self.expire_jobs(0))

    def after_fork(self) -> None:
        self._jobs, self._lock = {}, threading.Lock()  # The parent counts its own.

    def _take_expired(self, lifetime_s: float) -> Job | None:
        if not self._jobs:
            return None
        with self._lock:
            for job_id, oldest in self._jobs.items():
                is_expired = len(self._jobs) > MAX_JOBS or time.time() - oldest.started_at >= lifetime_s
                return self._jobs.pop(job_id) if is_expired else None
        return None


_in_use: weakref.WeakSet[Jobs] = weakref.WeakSet()


def _expire_all_jobs() -> None:
    for jobs in list(_in_use):
        jobs.expire_jobs(0)


_lifecycle.at_exit("end_calls", _expire_all_jobs)

POLL_S = 0.02


class PendingSamples:
    """Closing the client waits for these, or their cost would never be known."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._votes: list[Sized] = []
        _lifecycle.reset_in_child(self)

    def add_vote(self, in_flight: Sized) -> None:
        """`in_flight` is one vote's calls, each of which leaves it when it ends."""
        with self._lock:
            self._votes = [calls for calls in (*self._votes, in_flight) if len(calls)]

    @property
    def are_running(self) -> bool:
        return any(map(len, self._votes))

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._votes = []
