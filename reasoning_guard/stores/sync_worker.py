"""The one thread in a process that uses a shared store.

Callers submit entries and wait with their own timeout, so neither a driver's retries nor a DNS lookup can block a
call. Entries that arrive together share a round trip.
"""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from reasoning_guard import _lifecycle
from reasoning_guard.history import HistoryKey
from reasoning_guard.stores.accounts import StoreDown
from reasoning_guard.stores.base import Reporter
from reasoning_guard.stores.entries import Entry, JobLookup, JobUpdate, Settlement
from reasoning_guard.stores.namespaces import HistorySync, Namespaces, SampleKey
from reasoning_guard.stores.outbox import Outbox
from reasoning_guard.stores.urls import Address

SYNC_INTERVAL_SECONDS = 1.0
RESPONSE_TIMEOUT_SECONDS = 2.0
FLUSH_TIMEOUT_SECONDS = 1.0
_WAIT_SLICE_SECONDS = 0.01
_RECOVERY_POLL_SECONDS = 0.05
_SYNCS_PER_GAUGE_REFRESH = 10


@dataclass(eq=False, slots=True)
class _Flush(Entry):
    should_end_lease: bool = False
    should_stop: bool = False


class SyncWorker:
    def __init__(
        self,
        address: Address,
        namespaces: Namespaces,
        reporter: Reporter,
        *,
        has_budgets: bool,
        parent: SyncWorker | None,
    ) -> None:
        self.has_budgets = has_budgets
        """Whether each sync sends a heartbeat, which also detects data loss."""
        self.first_sync_done = threading.Event()
        self._address, self._reporter, self._store = address, reporter, address.open_store()
        self._outbox: Outbox = Outbox(self._store, reporter, parent._outbox if parent else None)
        self._lengths = HistorySync("lengths", namespaces.lengths, HistoryKey)
        self._costs = HistorySync("costs", namespaces.costs, SampleKey)
        self._documents = namespaces.documents
        self._inbox: deque[Entry] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._flushes: list[_Flush] = []
        self._next_sync_time, self._sync_count, self._round_trip_count = 0.0, 0, 0
        self._outage: str | None = None
        """While it is set, entries fail immediately. Each sync retries the store."""
        self._retained: tuple[object, float] = (None, 0.0)
        self._has_settled = self._is_inherited = False
        _running_workers.add(self)
        _lifecycle.reset_in_child(self)
        threading.Thread(target=self._run_loop, name="reasoning-guard-store", daemon=True, context=Context()).start()

    def submit_entry(self, entry: Entry) -> bool:
        """Queue `entry` without I/O, so that an event loop can call it. Return `False`, as it is not applied yet."""
        self.has_budgets = self.has_budgets or not isinstance(entry, JobLookup)
        entry.outage = self._outage
        if entry.outage is None or isinstance(entry, Settlement | JobUpdate):
            self._enqueue_entry(entry)
        return False

    def wait_for_entry(self, entry: Entry, timeout_s: float | None = None) -> None:
        """When `timeout_s` expires, only this entry gets an `outage`: the store stays up for other callers."""
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        if entry.outage is None and isinstance(entry, Settlement) and not self._has_settled:
            # A process that exits after one call, such as a forked job, must still share its samples.
            self._has_settled = True
            self.flush(timeout_s)
        if entry.outage is not None or self._wait_until_done(entry, RESPONSE_TIMEOUT_SECONDS, deadline):
            return
        if time.monotonic() >= deadline:
            entry.outage = self._address.format_error(TimeoutError(f"no response within timeout_s={timeout_s:.3g}"))
        else:
            entry.outage = self._start_outage(TimeoutError(f"no response in {RESPONSE_TIMEOUT_SECONDS:g} s"))

    def flush(self, timeout_s: float | None = None, *, should_end_lease: bool = False) -> None:
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        self._enqueue_entry(flush := _Flush(should_end_lease))
        if self in _running_workers:
            self._wait_until_done(flush, FLUSH_TIMEOUT_SECONDS, deadline)

    def stop(self) -> None:
        self._enqueue_entry(_Flush(should_end_lease=True, should_stop=True))

    def retain_reference(self, owner: object, seconds: float) -> None:
        self._retained = (owner, time.monotonic() + seconds)

    def after_fork(self) -> None:
        # A thread does not survive a fork, but a gevent greenlet does.
        self._is_inherited, self._retained = True, (None, 0.0)
        _running_workers.discard(self)

    def _wait_until_done(self, entry: Entry, stall_seconds: float, deadline: float) -> bool:
        """Count waits with no round trip. In wall time, GIL contention or a long queue would look like an outage."""
        stalled_slices, last_count = 0, self._round_trip_count
        while not entry.done.wait(min(_WAIT_SLICE_SECONDS, deadline - time.monotonic())):
            stalled_slices = stalled_slices + 1 if last_count == self._round_trip_count else 0
            last_count = self._round_trip_count
            if stalled_slices * _WAIT_SLICE_SECONDS >= stall_seconds or time.monotonic() >= deadline:
                return False
        return True

    def _enqueue_entry(self, entry: Entry) -> None:
        self._inbox.append(entry)
        self._wakeups.put(None)

    def _run_loop(self) -> None:
        should_stop = False
        while not should_stop:
            with suppress(Empty):
                self._wakeups.get(timeout=max(self._get_idle_seconds(), 0))
            while self._is_inherited:  # It cannot return: `threading` no longer tracks it, and would raise.
                time.sleep(3600)
            self._receive_entries()
            flushes, self._flushes = self._flushes, []
            self._process_entries(flushes)
            self.first_sync_done.set()
            for flush in flushes:
                should_stop |= flush.should_stop
                flush.done.set()
            if time.monotonic() > self._retained[1]:
                self._retained = (None, 0.0)
        _running_workers.discard(self)
        with suppress(Exception):
            self._store.close()

    def _process_entries(self, flushes: list[_Flush]) -> None:
        try:
            if flushes or time.monotonic() >= self._next_sync_time:
                self._sync_store(flushes)
            elif outage := self._outage:
                self._outbox.fail_entries(outage)
            else:
                self._send_pending_entries()
        except Exception as error:
            self._outbox.fail_entries(self._start_outage(error))
            self._next_sync_time = time.monotonic() + SYNC_INTERVAL_SECONDS
            self._documents.apply_edits_locally()
            with suppress(Exception):
                self._store.close()

    def _get_idle_seconds(self) -> float:
        outbox, seconds_until_sync = self._outbox, self._next_sync_time - time.monotonic()
        if self._flushes or (outbox.has_writes and not self._outage):
            return 0
        if outbox.has_requests:
            return min(_RECOVERY_POLL_SECONDS, seconds_until_sync) if outbox.is_recovering else 0
        return seconds_until_sync

    def _receive_entries(self) -> None:
        while not self._wakeups.empty():
            self._wakeups.get_nowait()
        while self._inbox:
            if isinstance(entry := self._inbox.popleft(), _Flush):
                self._flushes.append(entry)
            else:
                self._outbox.add_entry(entry)

    def _sync_store(self, flushes: list[_Flush]) -> None:
        self._sync_count += 1
        self._next_sync_time = time.monotonic() + SYNC_INTERVAL_SECONDS
        if self.has_budgets:
            should_refresh = flushes or self._outage or self._sync_count % _SYNCS_PER_GAUGE_REFRESH == 0
            self._outbox.send_batch(self._reporter.list_gauge_accounts() if should_refresh else (), is_heartbeat=True)
        while self._outbox.has_writes:
            self._send_pending_entries()
        for namespace in (self._lengths, self._costs, self._documents):
            for _ in namespace.sync_pages(self._store):  # A long sync must not delay a reservation.
                self._round_trip_count += 1
                self._receive_entries()
                self._send_pending_entries()
        self._outage = None
        self._reporter.report_up()
        if self.has_budgets and any(flush.should_end_lease for flush in flushes):
            self._outbox.send_batch(should_end_lease=True)

    def _send_pending_entries(self) -> None:
        if self._outbox.has_writes or self._outbox.has_requests:
            self._outbox.send_batch()
            self._round_trip_count += 1

    def _start_outage(self, error: Exception) -> str:
        self._outage = outage = self._address.format_error(error)
        self._reporter.report_outage(StoreDown(outage))
        return outage


_running_workers: set[SyncWorker] = set()


def flush_workers() -> None:
    # The threads keep running, since a later exit handler may still make a call.
    for worker in list(_running_workers):
        worker.flush(should_end_lease=True)


_lifecycle.at_exit("flush_stores", flush_workers)
