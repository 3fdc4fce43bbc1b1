"""The interface of a shared store, and the reporting of its health. Amounts are in nano-dollars."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.stores.accounts import NANOS_PER_USD, Account, Balance, get_current_period, get_period_unit
from reasoning_guard.stores.entries import Adjustment, JobLookup, JobUpdate, Reservation

MAX_HISTORIES = 2000
"""The maximum number of keys in a namespace."""
IDLE_SECONDS = 30 * 86_400
"""A namespace deletes a key that has not changed for this long."""
PAGE_SIZE = 100
"""Keys transferred in one round trip, so that a sync delays a reservation only briefly."""
TIMEOUT_SECONDS = 1.5
WORKER_RETENTION_SECONDS = 2 * 86_400
"""How long a worker whose lease expired can still return and replace its estimated costs with real ones."""
HEARTBEAT_MARGIN_SECONDS = 3
"""How long a worker is assumed to have run after its last heartbeat."""
_MAX_WATCHERS = 16
_MAX_GAUGES = 500

type Namespace = Literal["lengths", "costs", "documents"]


class LedgerBatch(NamedTuple):
    """One worker's ledger operations and heartbeat. A repeated `sequence` applies no operation, so a retry is safe."""

    worker_id: str
    sequence: int
    acknowledged_sequence: int
    epoch: str
    """The last that the worker saw, or `""`. A store gets a new epoch whenever it starts empty."""
    lease_seconds: float
    grace_seconds: float
    limits: Mapping[str, int]
    """The policy's limit by account id, for every account that the batch reads or changes."""
    lost_balances: Sequence[tuple[str, Balance, str]] = ()
    """To restore after data loss: the account id, its last known balance, and that balance's epoch."""
    lost_totals: Sequence[tuple[str, int, str]] = ()
    """Likewise for each budget's total spend in a period."""
    lost_reservations: Sequence[Reservation] | None = None
    """They replace all the reservations that the store has for this worker."""
    costs: Sequence[tuple[str, int]] = ()
    released_ids: Sequence[int] = ()
    job_updates: Sequence[JobUpdate] = ()
    job_lookups: Sequence[JobLookup] = ()
    adjustments: Sequence[Adjustment] = ()
    reservations: Sequence[Reservation] = ()
    unverified_hour: str = ""
    """The last that the worker saw. It replaces the store's if `epoch` differs, since this worker knows the totals."""
    is_heartbeat: bool = False
    """Also read every current total and its account with no key, and delete expired records."""
    should_resume: bool = False
    """Stop counting the spend that is lost."""


class BatchResult(NamedTuple):
    epoch: str
    has_lost_data: bool
    """Since this worker's previous batch."""
    is_recovering: bool
    """While workers restore lost data, the store applies no adjustment and grants no reservation."""
    amounts: Sequence[int | None]
    """One for each reservation."""
    jobs: Sequence[tuple[str | None, bool]]
    """The payload and `was_claimed` for each lookup."""
    balances: Mapping[str, Balance]
    expired_worker_count: int
    """Workers whose lease expired with open reservations."""
    totals: Mapping[str, int]
    """By total id, with what is known to be lost."""
    unverified_hour: str
    """The hour in which an unknown amount was lost, or `""`. It affects each period that had started by then."""


class SampleBatch(NamedTuple):
    worker_id: str
    sequence: int
    samples: Mapping[str, bytes]


class Store(Protocol):
    """Used by one thread at a time. It connects on first use and again after `close`. Each write is atomic."""

    def apply_batch(self, batch: LedgerBatch) -> BatchResult: ...

    def read_balances(self, period: str) -> dict[str, Balance]: ...

    def read_losses(self, hour: str) -> tuple[str, dict[str, int]]:
        """Return the `unverified_hour`, and the missing amount by total id for the periods that contain `hour`."""

    def sync_page(self, namespace: Namespace, batch: SampleBatch | None, cursor: int) -> list[tuple[str, bytes, int]]:
        """Append `batch`, then return a page of (key, value, version) with versions above `cursor`, ascending.

        A version is a time in microseconds, strictly increasing within a namespace.
        """

    def replace_document(self, key: str, value: bytes, expected_version: int) -> int | None:
        """Compare and swap. Return the new version, or `None` if another version is stored."""

    def close(self) -> None: ...


def encode_key(key: tuple[str, ...]) -> str:
    return json.dumps(key, separators=(",", ":"))


class Watcher(Protocol):
    """Records a store's metrics. Watchers with the same registry are equal. None may reference the `State`."""

    def record_fault(self, part: str, error: BaseException) -> None: ...

    def record_store_status(self, *, up: bool) -> None: ...

    def record_budget_status(self, name: str, *, spent_usd: float, limit_usd: float) -> None: ...


# A fork waits for this lock. Otherwise the child could inherit a metric's lock while it is held.
_report_lock = threading.RLock()
_lifecycle.around_fork(pause=_report_lock.acquire, resume=_report_lock.release)


class Reporter:
    """Notifies the watchers, and suppresses their exceptions."""

    def __init__(self) -> None:
        self._watchers: BoundedDict[Watcher, None] = BoundedDict(_MAX_WATCHERS)
        self._is_up = False
        self._outage: Exception | None = None
        self._gauge_accounts: dict[str, Account] = {}

    def add_watcher(self, watcher: Watcher) -> None:
        with _report_lock:
            if watcher not in self._watchers:
                self._watchers.put(watcher, None)
                if outage := self._outage:
                    self._notify(lambda watcher: watcher.record_fault("store", outage), watcher)
                if self._is_up or outage:
                    self._notify(lambda watcher: watcher.record_store_status(up=self._is_up), watcher)

    @property
    def is_down(self) -> bool:
        return self._outage is not None

    def report_up(self) -> None:
        if not self._is_up:
            self._is_up, self._outage = True, None
            self._notify(lambda watcher: watcher.record_store_status(up=True))

    def report_fault(self, error: Exception) -> None:
        self._notify(lambda watcher: watcher.record_fault("store", error))

    def report_outage(self, error: Exception) -> None:
        self.report_fault(error)
        # Reported every time, since another worker's recovery may have overwritten a shared gauge.
        self._is_up, self._outage = False, error
        self._notify(lambda watcher: watcher.record_store_status(up=False))

    def report_balance(self, account: Account, balance: Balance) -> None:
        """An account with a `key` has no gauge, because a tag's value must not become a label."""
        if account.key or account.period != get_current_period(get_period_unit(account.period)).label:
            return
        if account.name in self._gauge_accounts or len(self._gauge_accounts) < _MAX_GAUGES:
            self._gauge_accounts[account.name] = account
            spent_usd, limit_usd = balance.spent / NANOS_PER_USD, balance.limit / NANOS_PER_USD
            self._notify(
                lambda watcher: watcher.record_budget_status(account.name, spent_usd=spent_usd, limit_usd=limit_usd)
            )

    def list_gauge_accounts(self) -> list[Account]:
        return [
            account._replace(period=get_current_period(get_period_unit(account.period)).label)
            for account in self._gauge_accounts.values()
        ]

    def _notify(self, callback: Callable[[Watcher], None], *recipients: Watcher) -> None:
        with _report_lock:
            for watcher in recipients or self._watchers:
                try:  # noqa: SIM105  # `suppress` would allocate on every budgeted call.
                    callback(watcher)
                except Exception:
                    pass
