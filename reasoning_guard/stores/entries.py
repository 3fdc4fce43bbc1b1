"""The operations that a caller submits to `State.ledger`. The ledger writes each result into the entry."""

import itertools
import threading
from dataclasses import dataclass, field

from reasoning_guard.stores.accounts import Account, Balance, ReservationRequest, get_retention_seconds

_JOB_RETENTION_SECONDS = 3 * 86_400
_reservation_ids = itertools.count(1)


class Latch:
    """A `threading.Event` that is set once, by one thread. Every budgeted call creates two, and this is cheaper."""

    __slots__ = ("_is_set", "_lock")

    def __init__(self) -> None:
        self._is_set, self._lock = False, threading.Lock()
        self._lock.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._lock.release()

    def wait(self, timeout_s: float | None = None) -> bool:
        if not self._is_set and self._lock.acquire(timeout=-1 if timeout_s is None else max(timeout_s, 0)):
            self._lock.release()
        return self._is_set


@dataclass(eq=False, slots=True)
class Entry:
    done: Latch = field(default_factory=Latch, init=False)
    outage: str | None = field(default=None, init=False)
    """The error message if the store failed or the wait timed out. The entry may still be applied later."""


@dataclass(eq=False, slots=True)
class Reservation(Entry):
    """End it with a `Settlement` unless it was refused, even after an `outage`."""

    accounts: tuple[Account, ...]
    request: ReservationRequest
    id: int = field(default_factory=_reservation_ids.__next__)
    amount: int | None = None
    """`None` if it was refused."""
    balances: tuple[Balance, ...] = ()
    """One for each account, including `amount`."""


@dataclass(eq=False, slots=True)
class Settlement(Entry):
    """Charges `cost` and releases `reservation`, or cancels it if it is still pending."""

    accounts: tuple[Account, ...]
    cost: int
    reservation: Reservation | None = None


@dataclass(eq=False, slots=True)
class JobUpdate(Entry):
    """Starts or ends a job that outlives its process, and reserves `amount` with no lease. It is idempotent."""

    job_id: str
    accounts: tuple[Account, ...]
    amount: int = 0
    payload: str = ""
    """What another process needs to settle the job."""
    cost: int | None = None
    """`None` starts the job. A number ends it."""
    restore_seconds: float = 900
    """How long the worker that started the job restores it after data loss. Another worker may have ended it."""

    @property
    def retention_seconds(self) -> int:
        """An open job must be stored as long as the accounts that it reserves from."""
        periods = [account.period for account in self.accounts if self.cost is None]
        return max([_JOB_RETENTION_SECONDS, *map(get_retention_seconds, periods)])


@dataclass(eq=False, slots=True)
class JobLookup(Entry):
    job_id: str
    should_claim: bool
    """The first process to claim a job reports it."""
    payload: str | None = None
    was_claimed: bool = False


@dataclass(eq=False, slots=True)
class Adjustment(Entry):
    """With neither `credit` nor `limit`, it only reads the balance."""

    account: Account
    credit: int = 0
    limit: int | None = None
    """`UNSET` reverts to the policy's limit."""
    balance: Balance = field(default_factory=Balance)
