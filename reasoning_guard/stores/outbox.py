"""A worker's pending ledger entries, and the batches that send them to the store."""

import time
import uuid
from collections.abc import Sequence
from itertools import islice

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.stores.accounts import NANOS_PER_USD, UNBOUNDED, Account, Balance
from reasoning_guard.stores.base import BatchResult, LedgerBatch, Reporter, Store
from reasoning_guard.stores.entries import Adjustment, Entry, JobLookup, JobUpdate, Reservation, Settlement
from reasoning_guard.stores.recovery import DataLossError, KnownLedger

LEASE_SECONDS = 60.0
GRACE_SECONDS = 3.0
"""How long a store grants nothing after data loss. Every live worker sends at least two batches in that time."""
_MAX_BATCH_ITEMS, _MAX_OPEN_JOBS = 500, 5000
_RESTORING_MESSAGE = (
    "The store lost data. Running workers are restoring the balances, limits and credits that they have seen."
)


class LeaseExpiredError(Exception):
    pass


class Outbox:
    """Only the store's thread uses it. Costs are summed by account, so an outage needs little memory."""

    def __init__(self, store: Store, reporter: Reporter, parent: Outbox | None) -> None:
        """After a fork, `parent` is the parent process's outbox."""
        self.is_recovering = False
        self._store, self._reporter = store, reporter
        self._known: KnownLedger = parent._known if parent else KnownLedger()
        self._worker_id, self._sequence, self._acknowledged_sequence = uuid.uuid4().hex, 0, 0
        self._unacknowledged_batch: LedgerBatch | None = None
        self._pending_reservations: dict[int, Reservation] = {}
        self._open_reservations: dict[int, Reservation] = {}
        self._adjustments: list[Adjustment] = []
        self._job_lookups: list[JobLookup] = []
        self._job_updates: list[JobUpdate] = []
        self._open_jobs: BoundedDict[str, tuple[JobUpdate, float]] = BoundedDict(_MAX_OPEN_JOBS)
        self._uncommitted_entries: list[Entry] = []
        self._costs: dict[Account, int] = {}
        self._released_ids: list[int] = []
        self._lost_balances: dict[str, tuple[str, Balance, str]] = {}
        self._lost_totals: list[tuple[str, int, str]] = []
        self._has_lost_reservations = False

    @property
    def has_writes(self) -> bool:
        """Whether anything is pending that the store accepts even during recovery."""
        has_changes = self._costs or self._job_updates or self._released_ids or self._uncommitted_entries
        return bool(has_changes or self._job_lookups or self._lost_balances or self._has_lost_reservations)

    @property
    def has_requests(self) -> bool:
        return bool(self._pending_reservations or self._adjustments)

    def add_entry(self, entry: Entry) -> None:
        if isinstance(entry, Reservation):
            self._pending_reservations[entry.id] = entry
        elif isinstance(entry, Adjustment):
            self._adjustments.append(entry)
        elif isinstance(entry, JobLookup):
            self._job_lookups.append(entry)
        elif isinstance(entry, JobUpdate):
            self._uncommitted_entries.append(entry)
            self._job_updates.append(entry)
            self._open_jobs.pop(entry.job_id, None)
            if entry.cost is None:
                self._open_jobs.put(entry.job_id, (entry, time.monotonic() + entry.restore_seconds))
        elif isinstance(entry, Settlement):
            self._uncommitted_entries.append(entry)
            if (reservation := entry.reservation) and self._pending_reservations.pop(reservation.id, None):
                reservation.done.set()
            elif reservation and self._open_reservations.pop(reservation.id, None):
                self._released_ids.append(reservation.id)
            for account in entry.accounts if entry.cost else ():
                self._costs[account] = self._costs.get(account, 0) + entry.cost

    def send_batch(
        self, accounts_to_read: Sequence[Account] = (), *, is_heartbeat: bool = False, should_end_lease: bool = False
    ) -> None:
        """Make one round trip, or two if the previous one failed."""
        if self._unacknowledged_batch:
            self._apply_batch(self._unacknowledged_batch)
        batch, accounts = self._build_batch(accounts_to_read, is_heartbeat=is_heartbeat)
        if should_end_lease:
            batch = batch._replace(lease_seconds=0, reservations=())
        # If it fails, the callers of these entries get an `outage`, so a retry omits them.
        self._unacknowledged_batch = batch._replace(reservations=(), adjustments=(), job_lookups=())
        try:
            result = self._apply_batch(batch)
        except Exception:
            self._released_ids += [reservation.id for reservation in batch.reservations]
            raise
        for lookup, job in zip(batch.job_lookups, result.jobs, strict=True):
            lookup.payload, lookup.was_claimed = job
            self._job_lookups.pop(0).done.set()
        if not result.is_recovering:
            for account in accounts:
                self._reporter.report_balance(account, result.balances[account.id])
            self._complete_requests(batch, result)
        while self._uncommitted_entries and not (self._costs or self._job_updates):
            self._uncommitted_entries.pop().done.set()

    def fail_entries(self, outage: str) -> None:
        """Wake every waiting caller. Costs, releases and job updates stay queued."""
        entries = [*self._pending_reservations.values(), *self._adjustments, *self._job_lookups]
        for entry in entries + self._uncommitted_entries:
            entry.outage = outage
            entry.done.set()
        self._pending_reservations, self._adjustments, self._job_lookups, self._uncommitted_entries = {}, [], [], []

    def _build_batch(
        self, accounts_to_read: Sequence[Account], *, is_heartbeat: bool
    ) -> tuple[LedgerBatch, list[Account]]:
        reservations = list(islice(self._pending_reservations.values(), _MAX_BATCH_ITEMS))
        adjustments = self._adjustments[:_MAX_BATCH_ITEMS]
        costs, lost_balances = _pop_items(self._costs), list(_pop_items(self._lost_balances).values())
        job_updates, self._job_updates = self._job_updates[:_MAX_BATCH_ITEMS], self._job_updates[_MAX_BATCH_ITEMS:]
        released_ids: list[int] = []
        if not (self._costs or self._job_updates):  # A release must not precede the cost or job that replaces it.
            released_ids, self._released_ids = self._released_ids, []
        lost_reservations = list(self._open_reservations.values()) if self._has_lost_reservations else None
        lost_totals, self._lost_totals, self._has_lost_reservations = self._lost_totals, [], False

        accounts = [*accounts_to_read, *costs, *(adjustment.account for adjustment in adjustments)]
        accounts += [account for entry in (lost_reservations or []) + reservations for account in entry.accounts]
        accounts += [account for update in job_updates for account in update.accounts]
        limits = {account_id: balance.policy_limit for account_id, balance, _ in lost_balances}
        self._sequence += 1
        batch = LedgerBatch(
            worker_id=self._worker_id,
            sequence=self._sequence,
            acknowledged_sequence=self._acknowledged_sequence,
            epoch=self._known.epoch,
            lease_seconds=LEASE_SECONDS,
            grace_seconds=GRACE_SECONDS,
            limits=limits | {account.id: account.limit for account in accounts},
            lost_balances=lost_balances,
            lost_totals=lost_totals,
            lost_reservations=lost_reservations,
            costs=[(account.id, cost) for account, cost in costs.items()],
            released_ids=released_ids,
            job_updates=job_updates,
            job_lookups=self._job_lookups[:_MAX_BATCH_ITEMS],
            adjustments=adjustments,
            reservations=reservations,
            unverified_hour=self._known.unverified_hour,
            is_heartbeat=is_heartbeat or not self._known.epoch,  # A worker with an epoch must know every total.
        )
        return batch, list(dict.fromkeys(accounts))

    def _apply_batch(self, batch: LedgerBatch) -> BatchResult:
        result, known = self._store.apply_batch(batch), self._known
        self._unacknowledged_batch, self._acknowledged_sequence = None, batch.sequence
        if result.has_lost_data:
            lost = {account_id: (account_id, balance, known.epoch) for account_id, balance in known.balances.items()}
            self._lost_balances, self._has_lost_reservations = lost | self._lost_balances, True
            self._lost_totals += [(total_id, amount, known.epoch) for total_id, amount in known.totals.items()]
            self._job_updates += [job for job, expires_at in self._open_jobs.values() if expires_at > time.monotonic()]
            self._reporter.report_fault(DataLossError(_RESTORING_MESSAGE))
        self.is_recovering = result.is_recovering
        known.record_result(result, is_heartbeat=batch.is_heartbeat)
        for _ in range(result.expired_worker_count):
            message = "A worker's lease expired. Its reservations were charged at their estimated cost."
            self._reporter.report_fault(LeaseExpiredError(message))
        return result

    def _complete_requests(self, batch: LedgerBatch, result: BatchResult) -> None:
        for reservation, amount in zip(batch.reservations, result.amounts, strict=True):
            reservation.amount = amount
            reservation.balances = tuple(result.balances[account.id] for account in reservation.accounts)
            if amount is not None:
                self._open_reservations[reservation.id] = reservation
            elif outage := _describe_loss(reservation):
                reservation.outage = outage
                self._reporter.report_fault(DataLossError(outage))
            self._pending_reservations.pop(reservation.id).done.set()
        for adjustment in batch.adjustments:
            adjustment.balance = result.balances[adjustment.account.id]._replace(policy_limit=adjustment.account.limit)
            self._adjustments.pop(0).done.set()


def _describe_loss(refused: Reservation) -> str | None:
    """Return a message if only the lost spend caused the refusal."""
    if refused.request.compute_grant(balance._replace(lost=0) for balance in refused.balances) is None:
        return None
    lost, account = max(zip((balance.lost for balance in refused.balances), refused.accounts, strict=True))
    amount = "an unknown amount" if lost >= UNBOUNDED else f"${lost / NANOS_PER_USD:.4f}"
    return (
        f"The store lost {amount} of the spend of budget {account.name!r} in {account.period}, which no running worker "
        "could restore. Restore the store from a backup, or run `reasoning-guard resume URL` to continue without it"
    )


def _pop_items[K, V](items: dict[K, V]) -> dict[K, V]:
    return dict(items.popitem() for _ in range(min(len(items), _MAX_BATCH_ITEMS)))
