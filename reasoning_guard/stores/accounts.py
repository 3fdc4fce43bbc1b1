"""Accounts, their periods and balances, and the rule that grants a reservation. Amounts are in nano-dollars."""

import math
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

NANOS_PER_USD = 10**9
MAX_USD = 10**9  # Keeps sums within SQLite's 64-bit integers.
UNSET = -1
UNBOUNDED = 4 * MAX_USD * NANOS_PER_USD
"""The value of `Balance.lost` if no worker knows how much the store held."""
SEPARATOR = "\x1f"

type PeriodUnit = Literal["hour", "day", "month"]
RETENTION_SECONDS = {"hour": 2 * 86_400, "day": 3 * 86_400, "month": 62 * 86_400}
"""Measured on the store's clock, since a worker's clock may be wrong."""


class Period(NamedTuple):
    label: str
    """Such as `2027-01`, `2027-01-31` or `2027-01-31T23`."""
    start: int
    end: int


class Account(NamedTuple):
    """One budget in one period and, if the budget has `each`, for one value (`key`) of that tag."""

    period: str
    name: str
    key: str
    limit: int
    """The limit in this process's policy."""

    @property
    def id(self) -> str:
        return f"{self.period}{SEPARATOR}{self.name}{SEPARATOR}{self.key}"


class Balance(NamedTuple):
    spent: int = 0
    reserved: int = 0
    reserved_extra: int = 0
    """The part of `reserved` above the requests' `base_amount`: what calls in flight will soon release."""
    policy_limit: int = 0
    credit: int = 0
    credit_version: int = 0
    restored: int = 0
    """The part of `spent` that workers restored after the store lost data."""
    limit_override: int = UNSET
    limit_version: int = 0
    lost: int = 0
    """The budget's spend that the store lost and no worker restored. Any of its accounts may have spent all of it."""

    @property
    def limit(self) -> int:
        return (self.policy_limit if self.limit_override == UNSET else self.limit_override) + self.credit

    @property
    def available(self) -> int:
        return self.limit - self.spent - self.reserved - self.lost

    def add_amounts(self, *, spent: int = 0, reserved: int = 0, reserved_extra: int = 0) -> Balance:
        """No total goes below 0. It runs twice for each account of every call, so it avoids `max` and `_replace`."""
        spent, reserved, extra = self.spent + spent, self.reserved + reserved, self.reserved_extra + reserved_extra
        totals = (spent if spent > 0 else 0, reserved if reserved > 0 else 0, extra if extra > 0 else 0)
        return tuple.__new__(Balance, totals + self[3:])


class ReservationRequest(NamedTuple):
    """Requests one amount between `min_amount` and `max_amount`, from every account or from none."""

    min_amount: int
    max_amount: int
    base_amount: int = 0
    """The part that other calls do not wait for, since it can be held for hours."""
    uncontended_fraction: float = 0.5
    """The fraction of the surplus over `min_amount` that it may take while nothing is reserved. Otherwise it is 0.5,
    or `contended_fraction` if the surplus is less than it could use."""
    initial_cost: int = 0
    cost_per_second: int = 0
    """With `initial_cost`, estimates the charge if the worker's lease expires."""
    contended_fraction: float = 0.5

    def compute_grant(self, balances: Iterable[Balance]) -> int | None:
        """Return the amount to reserve, or `None` if any balance has less than `min_amount` available."""
        amount = self.max_amount
        for balance in balances:
            if (surplus := balance.available - self.min_amount) < 0:
                return None
            fraction = self.uncontended_fraction
            if balance.reserved:
                fraction = self.contended_fraction if surplus < self.max_amount - self.min_amount else 0.5
            amount = min(amount, self.min_amount + int(surplus * fraction))
        return amount

    def compute_extra(self, amount: int) -> int:
        return max(amount - self.base_amount, 0)


class StoreDown(Exception):
    """The store is unavailable. The message includes its URL, without the password."""


def get_time() -> float:
    """Return the time that selects budget periods."""
    return time.time()


def get_current_period(unit: str) -> Period:
    return _build_period(unit, int(get_time() // 3600))


def list_adjacent_labels() -> set[str]:
    """Return the labels of the periods within an hour of now, which allows for clock skew between workers."""
    epoch_hours = int(get_time() // 3600)
    return {_build_period(unit, epoch_hours + offset).label for unit in RETENTION_SECONDS for offset in (-1, 0, 1)}


@lru_cache(maxsize=8)
def _build_period(unit: str, epoch_hours: int) -> Period:
    hour = datetime.fromtimestamp(epoch_hours * 3600, UTC)
    if unit == "hour":
        label, start, end = f"{hour:%Y-%m-%dT%H}", hour, hour + timedelta(hours=1)
    elif unit == "day":
        start = hour.replace(hour=0)
        label, end = f"{hour:%Y-%m-%d}", start + timedelta(days=1)
    else:
        start = hour.replace(day=1, hour=0)
        label, end = f"{hour:%Y-%m}", (start + timedelta(days=31)).replace(day=1)
    return Period(label, int(start.timestamp()), int(end.timestamp()))


def get_elapsed_fraction(label: str) -> float:
    """Return how much of the current period with the same unit as `label` has elapsed, from 0 to 1."""
    period = get_current_period(get_period_unit(label))
    return (get_time() - period.start) / (period.end - period.start)


def get_period_unit(label: str) -> PeriodUnit:
    return "hour" if "T" in label else "day" if label.count("-") == 2 else "month"


def get_retention_seconds(label: str) -> int:
    return RETENTION_SECONDS[get_period_unit(label)]


def to_lost_usd(lost: int) -> float:
    return math.inf if lost >= UNBOUNDED else lost / NANOS_PER_USD


def to_nanos(usd: float) -> int:
    return round(min(max(usd, 0), MAX_USD) * NANOS_PER_USD)
