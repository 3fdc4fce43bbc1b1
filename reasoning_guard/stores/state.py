"""A process's view of one store."""

import threading
import weakref
from functools import partial

import anyio

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.history import History, HistoryKey
from reasoning_guard.stores.base import Reporter, Watcher
from reasoning_guard.stores.ledger import MemoryLedger
from reasoning_guard.stores.namespaces import Edit, Namespaces, SampleKey
from reasoning_guard.stores.sync_worker import SyncWorker
from reasoning_guard.stores.urls import Address, parse_url

WARM_UP_SECONDS = 1.0
LINGER_SECONDS = 30.0
"""The minimum lifetime of a store's thread and connection after a client is created, so that the next reuses them."""


class State:
    def __init__(
        self, address: Address | None, namespaces: Namespaces | None = None, *, has_budgets: bool = False
    ) -> None:
        """With no `address`, other clients of this process may share `namespaces`."""
        self.is_shared = address is not None
        """Whether other processes use the store. If so, `wait_for_entry` and `flush` block on I/O."""
        self.reporter = Reporter()
        self._address, self._namespaces = address, namespaces or Namespaces()
        self.ledger = self._start_worker(address, has_budgets) if address else MemoryLedger(self.reporter)
        _lifecycle.reset_in_child(self)

    def get_history(self, key: HistoryKey) -> History:
        return self._get_or_create(self._namespaces.lengths, key)

    def get_samples(self, key: SampleKey) -> History:
        return self._get_or_create(self._namespaces.costs, key)

    def read_document(self, key: str) -> bytes:
        """Return the last committed value, or `b""`, without I/O. It is the same object until it changes."""
        return self._namespaces.documents.read_value(key)

    def edit_document(self, key: str, edit: Edit) -> None:
        """With a shared store, `edit` runs at the next sync or `flush`, and again after each conflict."""
        if self.is_shared:
            self._namespaces.documents.queue_edit(key, partial(_run_edit, edit, self.reporter))
        else:
            self._namespaces.documents.apply_edit(key, edit)

    def enable_budgets(self) -> None:
        """Start heartbeats before the first reservation, so that the worker can detect data loss."""
        if isinstance(self.ledger, SyncWorker):
            self.ledger.has_budgets = True

    def flush(self, timeout_s: float | None = None) -> None:
        """Block until this process's samples, edits and costs are committed, the store fails or `timeout_s` expires."""
        self.ledger.flush(timeout_s)

    def after_fork(self) -> None:
        for history in (*self._namespaces.lengths.values(), *self._namespaces.costs.values()):
            history.take_unsent()  # The parent sends these.
        if self._address and isinstance(parent := self.ledger, SyncWorker):
            self.ledger = self._start_worker(self._address, parent.has_budgets, parent)

    def _get_or_create[Key](self, histories: BoundedDict[Key, History], key: Key) -> History:
        try:
            histories.move_to_end(key)
            return histories[key]
        except KeyError:
            return histories.get_or_add(key, partial(History, shared=self.is_shared))

    def _start_worker(self, address: Address, has_budgets: bool, parent: SyncWorker | None = None) -> SyncWorker:
        worker = SyncWorker(address, self._namespaces, self.reporter, has_budgets=has_budgets, parent=parent)
        weakref.finalize(self, worker.stop).atexit = False
        return worker


def _run_edit(edit: Edit, reporter: Reporter, value: bytes) -> bytes:
    """Skip an edit that raises. Otherwise it would fail every sync, and the store would appear to be down."""
    try:
        return edit(value)
    except Exception as error:
        reporter.report_fault(error)
        return value


_shared: weakref.WeakValueDictionary[object, State] = weakref.WeakValueDictionary()
_open_lock = threading.Lock()
_lifecycle.around_fork(pause=_open_lock.acquire, resume=_open_lock.release)


def open_state(
    url: str | None, watcher: Watcher, *, namespaces: Namespaces | None = None, has_budgets: bool = False
) -> State:
    """All clients of a process that name one shared store get one `State`, with one thread and one connection."""
    if (address := parse_url(url)) is None:
        state = State(None, namespaces)
    else:
        with _open_lock:
            state = _shared[address.identity] = _shared.get(address.identity) or State(address, has_budgets=has_budgets)
    state.reporter.add_watcher(watcher)
    if isinstance(worker := state.ledger, SyncWorker):
        if has_budgets:
            state.enable_budgets()
        worker.retain_reference(state, LINGER_SECONDS)
        if not _is_in_event_loop():
            worker.first_sync_done.wait(WARM_UP_SECONDS)
    return state


def _is_in_event_loop() -> bool:
    try:
        anyio.get_current_task()
    except RuntimeError:
        return False
    return True
