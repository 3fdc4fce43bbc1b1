"""The token bucket that bounds what increases and retries can waste. It is shared through the store.

A route spends its own credit first, and then borrows from the shared capacity, which refills over a day.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.stores.namespaces import TOKEN_BUCKET_KEY
from reasoning_guard.stores.state import State

CAPACITY = 250_000
MAX_ROUTE_DEBT = 200_000
"""So that no one route can drain the shared capacity."""

_REFILL_PER_S = CAPACITY / 86_400
_MAX_CREDIT = 10 * CAPACITY
"""So that a year's credit cannot be lost in a day."""
_MAX_ROUTES = 1000
_MAX_TRIAL_AGE_S = 25 * 3600
"""An older trial stays charged. A background job can run for a day."""
_EVICTED = ""
"""Carries the debts of the routes that were evicted. No route has this name."""


class Trial(NamedTuple):
    """A debit whose attempt is in flight, and which is refunded if that is answered. It is stored by position."""

    route: str
    tokens: int
    started_at: float
    is_background: bool = False

    @property
    def age_s(self) -> float:
        return time.time() - self.started_at


class Balances:
    """Each route's credit if positive, or its debt to the shared capacity if negative."""

    def __init__(self, document: bytes = b"") -> None:
        stored = json.loads(document or "{}")
        self._refilled_at: float = stored.get("refilled_at", 0.0)
        self._balances: dict[str, float] = stored.get("balances", {})
        self.trials = {trial_id: Trial(*trial) for trial_id, trial in stored.get("trials", {}).items()}
        self._total_debt = sum(_get_shared_debt(route, balance) for route, balance in self._balances.items())

    def encode_document(self) -> bytes:
        balances = {route: round(balance, 3) for route, balance in self._balances.copy().items() if balance}
        document = {"refilled_at": self._refilled_at, "balances": balances, "trials": self.trials}
        return json.dumps(document, separators=(",", ":")).encode()

    def start_trial(self, trial_id: str, trial: Trial) -> None:
        self.add_tokens(trial.route, -trial.tokens)
        trials = {key: each for key, each in self.trials.items() if each.age_s < _MAX_TRIAL_AGE_S}
        self.trials = trials | {trial_id: trial} if trial.tokens else trials

    def end_trial(self, trial_id: str, route: str, change: int) -> None:
        """Only a debit that was recorded is refunded. An outage can lose it."""
        trials = self.trials.copy()
        self.add_tokens(route, change + (trials.pop(trial_id).tokens if trial_id in trials else 0))
        self.trials = trials

    def copy_with_refunds(self, trial_ids: Iterable[str]) -> Balances:
        refunded = Balances(self.encode_document())
        for trial_id in refunded.trials.keys() & trial_ids:
            refunded.end_trial(trial_id, refunded.trials[trial_id].route, 0)
        return refunded

    def get_credit(self, route: str) -> float:
        return max(self._balances.get(route, 0), 0)

    def get_available(self, route: str) -> float:
        if self._total_debt > 0:
            self._refill()
        balance = self._balances.get(route, 0)
        return min(balance + MAX_ROUTE_DEBT, max(balance, 0) + max(CAPACITY - self._total_debt, 0))

    def add_tokens(self, route: str, tokens: float) -> None:
        before = self._balances.pop(route, 0)  # inserted again, so that the least recently used route comes first
        self._balances[route] = after = min(max(before + tokens, -CAPACITY), _MAX_CREDIT)
        if before < 0 or after < 0:
            if self._total_debt <= 0:
                self._refilled_at = time.time()
            self._total_debt += _get_shared_debt(route, after) - _get_shared_debt(route, before)
        if len(self._balances) > _MAX_ROUTES:
            oldest = next(name for name in self._balances if name != _EVICTED)
            debt = _get_shared_debt(oldest, self._balances.pop(oldest))
            self._balances[_EVICTED] = self._balances.get(_EVICTED, 0) - debt

    def _refill(self) -> None:
        """Repay every debt by the same fraction."""
        now = time.time()
        if (elapsed_s := now - self._refilled_at) < 10:
            return
        debts = {route: balance for route, balance in self._balances.copy().items() if balance < 0}
        unpaid_fraction = max(1 - elapsed_s * _REFILL_PER_S / max(-sum(debts.values()), 1), 0)
        self._balances |= {route: balance * unpaid_fraction for route, balance in debts.items()}
        self._total_debt = sum(_get_shared_debt(route, self._balances[route]) for route in debts)
        self._refilled_at = now


def _get_shared_debt(route: str, balance: float) -> float:
    return max(-balance, 0) if route == _EVICTED else min(max(-balance, 0), MAX_ROUTE_DEBT)


class TokenBucket:
    """A process's view: the store's balances as of the last sync, plus its own changes since."""

    def __init__(self) -> None:
        self._balances = Balances()
        self.after_fork()
        _lifecycle.reset_in_child(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._unsent: Counter[str] = Counter()
        self._balances, self._document = self._balances.copy_with_refunds(self._balances.trials), b""
        self._ended_trials: BoundedDict[str, int] = BoundedDict(_MAX_ROUTES)
        self.held_tokens: Counter[str] = Counter()
        """By route: what this process's attempts in flight are likely to lose at most, beyond their debits."""

    def read_balances(self, store: State) -> Balances:
        """It does no I/O."""
        if store.is_shared and (document := store.read_document(TOKEN_BUCKET_KEY)) is not self._document:
            with self._lock:
                self._balances, self._document = _add_changes(document, self._unsent), document
            if any(trial_id in self._ended_trials for trial_id in self._balances.trials):  # an outage lost its end
                self.edit_balances(store, self._end_trials_again)
        return self._balances

    def add_tokens(self, store: State, route: str, tokens: int) -> None:
        """It never blocks. The store gets the change at its next sync."""
        with self._lock:
            self._balances.add_tokens(route, tokens)
            if store.is_shared:
                if not self._unsent:
                    store.edit_document(TOKEN_BUCKET_KEY, partial(self._send_changes, self._unsent))
                self._unsent[route] += tokens

    def edit_balances(self, store: State, edit: Callable[[Balances], None]) -> None:
        """Atomic across processes. With a shared store, `edit` runs at the next sync, and again after each conflict."""

        def edit_document(document: bytes) -> bytes:
            edit(balances := Balances(document))
            return balances.encode_document()

        if store.is_shared:
            store.edit_document(TOKEN_BUCKET_KEY, edit_document)
        else:
            self.edit_view(edit)

    def edit_view(self, edit: Callable[[Balances], None]) -> None:
        with self._lock:
            edit(self._balances)

    def end_trial(self, store: State, trial_id: str, route: str, change: int) -> None:
        self.edit_balances(store, lambda balances: balances.end_trial(trial_id, route, change))
        self._ended_trials.put(trial_id, change)

    def add_hold(self, held_tokens: Counter[str], route: str, tokens: int) -> None:
        """`held_tokens` is the counter that the hold began on, which in a forked child is its parent's."""
        with self._lock:
            if total := held_tokens.pop(route, 0) + tokens:
                held_tokens[route] = total

    def _end_trials_again(self, balances: Balances) -> None:
        for trial_id, trial in balances.trials.items():
            if (change := self._ended_trials.get(trial_id)) is not None:
                balances.end_trial(trial_id, trial.route, change)

    def _send_changes(self, changes: Counter[str], document: bytes) -> bytes:
        """Runs on the store's thread, and again after each conflict."""
        with self._lock:
            if changes is self._unsent:
                self._unsent = Counter()
        return _add_changes(document, changes).encode_document()


def _add_changes(document: bytes, changes: Counter[str]) -> Balances:
    balances = Balances(document)
    for route, tokens in changes.items():
        balances.add_tokens(route, tokens)
    return balances
