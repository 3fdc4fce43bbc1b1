"""The accounting rules, over any kind of row, and the in-memory ledger. `lua/ledger.lua` has the rules for Redis."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.stores.accounts import UNSET, Account, Balance, ReservationRequest, get_retention_seconds
from reasoning_guard.stores.base import Reporter
from reasoning_guard.stores.entries import Adjustment, Entry, JobLookup, JobUpdate, Reservation, Settlement
from reasoning_guard.stores.schema import JOB_CLAIMED, JOB_ENDED, JOB_OPEN

_MAX_MEMORY_JOBS = 10_000
_ZERO_BALANCE = Balance()


class Rows[Key](Protocol):
    def __getitem__(self, key: Key, /) -> Balance: ...

    def __setitem__(self, key: Key, balance: Balance, /) -> None: ...


class Job(NamedTuple):
    stage: int
    amount: int
    payload: str


class Ledger[Key]:
    """It takes no lock: the owner of `rows` provides a lock or a transaction."""

    def __init__(self, rows: Rows[Key]) -> None:
        self.rows = rows

    def reserve_amount(self, keys: Sequence[Key], request: ReservationRequest) -> int | None:
        """Reserve the same amount in every row and return it, or change nothing and return `None`."""
        amount = request.compute_grant([self.rows[key] for key in keys])
        if amount is not None:
            self.add_amounts(keys, 0, amount, request.compute_extra(amount))
        return amount

    def add_amounts(self, keys: Sequence[Key], spent: int, reserved: int = 0, reserved_extra: int = 0) -> None:
        rows = self.rows
        for key in keys:
            rows[key] = rows[key].add_amounts(spent=spent, reserved=reserved, reserved_extra=reserved_extra)

    def adjust_limit(self, key: Key, adjustment: Adjustment) -> None:
        balance = self.rows[key]
        version = max(time.time_ns() // 1000, balance.credit_version + 1, balance.limit_version + 1)
        if adjustment.credit:
            self.rows[key] = balance._replace(credit=balance.credit + adjustment.credit, credit_version=version)
        if adjustment.limit is not None:
            self.rows[key] = self.rows[key]._replace(limit_override=adjustment.limit, limit_version=version)

    def restore_balance(self, key: Key, known: Balance, *, is_same_epoch: bool) -> int:
        """Merge a worker's last `known` balance and return the restored spend. In a new epoch it adds to `spent`."""
        balance = self.rows[key]
        missing = max(known.spent - (balance.spent if is_same_epoch else balance.restored), 0)
        balance = balance._replace(spent=balance.spent + missing, restored=balance.restored + missing)
        if known.credit_version > balance.credit_version:
            balance = balance._replace(credit=known.credit, credit_version=known.credit_version)
        if known.limit_version > balance.limit_version:
            balance = balance._replace(limit_override=known.limit_override, limit_version=known.limit_version)
        self.rows[key] = balance
        return missing

    def update_job(self, keys: Sequence[Key], job: Job | None, update: JobUpdate) -> Job | None:
        """Return the job to store, or `None` if `update` is a duplicate."""
        if job and (job.stage == JOB_ENDED or update.cost is None):
            return None
        stage, amount = (JOB_OPEN, update.amount) if update.cost is None else (JOB_ENDED, 0)
        self.add_amounts(keys, update.cost or 0, amount - (job.amount if job else 0))
        return Job(stage, amount, (job or update).payload)


class _MemoryRows:
    def __init__(self) -> None:
        self.periods: dict[str, dict[tuple[str, str], Balance]] = {}
        self._expiry_times: dict[str, float] = {}
        self._overrides: dict[tuple[str, str], int] = {}

    def __getitem__(self, account: Account) -> Balance:
        period, name, key, limit = account
        balance = self.periods.get(period, {}).get((name, key), _ZERO_BALANCE)
        override = self._overrides.get((name, key), UNSET)
        if balance.policy_limit == limit and balance.limit_override == override:
            return balance
        return balance._replace(policy_limit=limit, limit_override=override)

    def __setitem__(self, account: Account, balance: Balance) -> None:
        period, name, key, _ = account
        if period not in self.periods:
            now = time.monotonic()
            for expired in [label for label, expires_at in self._expiry_times.items() if expires_at < now]:
                del self.periods[expired], self._expiry_times[expired]
            self.periods[period], self._expiry_times[period] = {}, now + get_retention_seconds(period)
        self.periods[period][name, key] = balance
        if balance.limit_version:
            self._overrides[name, key] = balance.limit_override


class MemoryLedger:
    """Applies each entry when it is submitted. One process needs no thread and no lease."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._rows = reporter, _MemoryRows()
        self._ledger = Ledger(self._rows)
        self._jobs: BoundedDict[str, Job] = BoundedDict(_MAX_MEMORY_JOBS)
        self._lock = threading.Lock()
        _lifecycle.reset_in_child(self)
        reporter.report_up()

    def submit_entry(self, entry: Entry) -> bool:
        ledger = self._ledger
        with self._lock:
            if isinstance(entry, Reservation):
                entry.amount = ledger.reserve_amount(entry.accounts, entry.request)
                entry.balances = tuple(self._rows[account] for account in entry.accounts)
                if entry.amount is None:
                    self._report_balances(entry.accounts)
            elif isinstance(entry, Settlement):
                amount = extra = 0
                if (reservation := entry.reservation) and reservation.amount:
                    amount, extra = reservation.amount, reservation.request.compute_extra(reservation.amount)
                ledger.add_amounts(entry.accounts, entry.cost, -amount, -extra)
                self._report_balances(entry.accounts)
            elif isinstance(entry, Adjustment):
                ledger.adjust_limit(entry.account, entry)
                (entry.balance,) = self._report_balances([entry.account])
            elif isinstance(entry, JobUpdate):
                if job := ledger.update_job(entry.accounts, self._jobs.get(entry.job_id), entry):
                    self._jobs.put(entry.job_id, job)
                    self._report_balances(entry.accounts)
            elif isinstance(entry, JobLookup) and (job := self._jobs.get(entry.job_id)):
                entry.payload, entry.was_claimed = job.payload, job.stage != JOB_OPEN
                if entry.should_claim and job.stage == JOB_OPEN:
                    self._jobs[entry.job_id] = job._replace(stage=JOB_CLAIMED)
        return True

    def wait_for_entry(self, entry: Entry, timeout_s: float | None = None) -> None:
        """`submit_entry` has already applied it."""

    def flush(self, timeout_s: float | None = None) -> None:
        with self._lock:
            self._report_balances(self._reporter.list_gauge_accounts())

    def after_fork(self) -> None:
        """The child keeps a copy of the parent's spend, without the parent's reservations."""
        self._lock = threading.Lock()
        for balances in self._rows.periods.values():
            for owner in [owner for owner, balance in balances.items() if balance.reserved]:
                balances[owner] = balances[owner]._replace(reserved=0, reserved_extra=0)

    def _report_balances(self, accounts: Sequence[Account]) -> tuple[Balance, ...]:
        balances = []
        for account in accounts:
            balances.append(balance := self._rows[account])
            self._reporter.report_balance(account, balance)
        return tuple(balances)
