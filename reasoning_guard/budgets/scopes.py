"""Tags, totals and a spending limit for the calls made inside a `with` block."""

import math
import re
import threading
from collections.abc import Sequence
from typing import Self

from reasoning_guard import _lifecycle
from reasoning_guard.context import MAX_NAME_LENGTH, TAG_NAME, BlockOwner
from reasoning_guard.context.blocks import context_blocks, get_active_owners
from reasoning_guard.reports import CallReport, Usage
from reasoning_guard.stores.accounts import NANOS_PER_USD, Balance, ReservationRequest, to_nanos
from reasoning_guard.stores.ledger import Ledger

MAX_TAGS = 32

_TAG_NAME = re.compile(TAG_NAME)
_lock = threading.Lock()
_lifecycle.around_fork(pause=_lock.acquire, resume=_lock.release)


class scope(BlockOwner):
    """Tags the guarded calls of a `with` block or a decorated function, totals them, and limits their cost.

    Scopes nest. On a decorator, `max_usd` applies to each invocation, and the totals cover all of them.
    Tags reach reports, spans and the usage log. They never become a metric's label or split a route's history.

    A forked child gets a copy of the scopes in force, and a shadow gets none. Python closes the target of a
    `yield from` without resuming the outer generator, so only a decorator on that generator covers the cleanup.
    In observe mode, `max_usd` refuses a call only once it has been reached.
    """

    _decorator: scope | None = None

    def __init__(self, *, max_usd: float | None = None, **tags: object) -> None:
        """A tag's value is kept as text. One that is `None` hides the same tag of an outer scope."""
        if len(tags) > MAX_TAGS:
            raise ValueError(f"A scope has at most {MAX_TAGS} tags, not {len(tags)}.")
        for name in tags:
            if not _TAG_NAME.fullmatch(name):
                raise ValueError(f"A tag's name must be up to 64 letters, digits and _ . -, not {name!r:.80}.")
        self.tags = {name: format_tag_value(value) for name, value in tags.items()}
        self.max_usd = None if max_usd is None else validate_usd(max_usd, "max_usd")
        self.calls = 0
        """The number of calls that were sent and have ended. Each sample of a vote counts as one."""
        self.usage = Usage()
        self.cost_usd = 0.0
        self.cost_partial = False
        self.estimated_cost_usd = 0.0
        """For attempts of unknown cost: what a budget or `max_usd` was charged, or else an estimate."""
        self._balance = Balance(policy_limit=to_nanos(self.max_usd or 0))

    def _copy_for_invocation(self) -> Self:
        if self.max_usd is None:
            return self
        invocation_scope = type(self)(max_usd=self.max_usd, **self.tags)
        invocation_scope._decorator = self
        return invocation_scope

    def __repr__(self) -> str:
        return f"scope(tags={self.tags}, max_usd={self.max_usd}, calls={self.calls}, cost_usd={self.cost_usd:.6f})"


Scopes = tuple[scope, ...]


def validate_usd(amount: object, name: str) -> float:
    try:
        value = math.nan if isinstance(amount, bool | str) else float(amount)  # type: ignore[arg-type]
    except TypeError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of dollars, 0 or more, not {amount!r:.80}.")
    return value


def format_tag_value(value: object) -> str | None:
    if value is None:
        return None
    text = str(getattr(value, "value", value))
    # An object's default `repr` contains its address, which would create a new account for every call.
    has_own_text = type(value).__str__ is not object.__str__ or type(value).__repr__ is not object.__repr__
    if not (has_own_text and 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()):
        raise ValueError(f"A tag's value must be 1 to {MAX_NAME_LENGTH} printable characters, not {text!r:.80}.")
    return text


def get_active_scopes(client_scopes: Scopes) -> Scopes:
    """Return the context's scopes, outermost first, followed by `client_scopes`."""
    scopes = (*get_active_owners(scope), *client_scopes) if context_blocks.get() else client_scopes
    return scopes if len(scopes) < 2 else tuple(reversed(dict.fromkeys(reversed(scopes))))


def merge_tags(scopes: Sequence[scope]) -> dict[str, str]:
    tags = {name: value for each in scopes for name, value in each.tags.items()}
    return {name: value for name, value in tags.items() if value is not None}


def add_to_totals(scopes: Sequence[scope], report: CallReport) -> None:
    if not report.attempts:
        return
    with _lock:
        for each in {*scopes, *(each._decorator for each in scopes if each._decorator)}:
            each.calls += 1
            each.usage = Usage.total((each.usage, report.usage))
            each.cost_usd += report.cost_usd or 0
            each.cost_partial |= report.cost_partial or report.cost_usd is None
            each.estimated_cost_usd += report.estimated_cost_usd or 0


def get_remaining_usd(scopes: Sequence[scope]) -> float | None:
    """Return the smallest unspent `max_usd`, or `None` if no scope has a limit."""
    balances = [each._balance for each in scopes if each.max_usd is not None]
    return min((max(balance.limit - balance.spent, 0) / NANOS_PER_USD for balance in balances), default=None)


class _ScopeRows:
    """Each scope holds its own balance, so that the balance is freed with the scope."""

    def __getitem__(self, key: scope) -> Balance:
        return key._balance

    def __setitem__(self, key: scope, balance: Balance) -> None:
        key._balance = balance


_ledger = Ledger(_ScopeRows())


class ScopeLimits:
    """One attempt's reservation against the `max_usd` of all its scopes. It is false if none has a limit."""

    def __init__(self, scopes: Sequence[scope]) -> None:
        self._scopes = [each for each in scopes if each.max_usd is not None]
        self._amount = self._extra = 0

    def __bool__(self) -> bool:
        return bool(self._scopes)

    def reserve_amount(self, request: ReservationRequest) -> int | Balance:
        """Return the reserved amount, or the lowest balance if it is refused. It replaces any earlier reservation."""
        with _lock:
            if (amount := _ledger.reserve_amount(self._scopes, request)) is None:
                return min((each._balance for each in self._scopes), key=lambda balance: balance.available)
            if self._amount:
                _ledger.add_amounts(self._scopes, 0, -self._amount, -self._extra)
            self._amount, self._extra = amount, request.compute_extra(amount)
            return amount

    def resize_reservation(self, amount: int, request: ReservationRequest) -> None:
        """Set the reservation to `amount`, without checking the limits."""
        self._replace_reservation(amount, request.compute_extra(amount), 0)

    def settle_cost(self, cost: int) -> None:
        self._replace_reservation(0, 0, cost)

    def _replace_reservation(self, amount: int, extra: int, cost: int) -> None:
        with _lock:
            _ledger.add_amounts(self._scopes, cost, amount - self._amount, extra - self._extra)
            self._amount, self._extra = amount, extra
