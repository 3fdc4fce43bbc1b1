"""One attempt's reservation on all its budgets and scopes: taken together or not at all, and settled once."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from reasoning_guard import _lifecycle
from reasoning_guard.apis.wire import as_text
from reasoning_guard.budgets.scopes import ScopeLimits, Scopes, merge_tags
from reasoning_guard.budgets.sizing import NO_HISTORY, AccountHistories, CapRange, quote_attempt
from reasoning_guard.budgets.unknown_cost import bound_throughput, bound_unknown_cost, stops_on_disconnect
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.effects import Flow, RunBlocking
from reasoning_guard.history import History, Summary
from reasoning_guard.limiters.base import Lease
from reasoning_guard.policy.policy import AppliedBudget
from reasoning_guard.preflight.plan import AttemptPlan, build_body
from reasoning_guard.pricing.cost import Quote
from reasoning_guard.stores.accounts import (
    NANOS_PER_USD,
    Account,
    Balance,
    ReservationRequest,
    get_current_period,
    to_nanos,
)
from reasoning_guard.stores.entries import Entry, JobUpdate, Reservation, Settlement
from reasoning_guard.stores.namespaces import SampleKey
from reasoning_guard.stores.state import State

_MIN_TIMED_TOKENS = 50
"""A shorter response's time is mostly latency."""
_MAX_THROUGHPUT, _MIN_TIMED_CAP, _LATENCY_FACTOR = 5000, 4096, 2
"""No model generates more tokens a second. The factor allows for the latency in a short response's throughput."""


class Shortfall(NamedTuple):
    balance: Balance
    required_amount: int
    account: Account | None
    """`None` for a scope's `max_usd`."""

    @classmethod
    def from_reservation(cls, refused: Reservation) -> Shortfall:
        pairs = zip(refused.balances, refused.accounts, strict=True)
        balance, account = min(pairs, key=lambda pair: pair[0].available + pair[0].lost)
        return cls(balance, refused.request.min_amount, account)


def get_account(budget: AppliedBudget, tags: Mapping[str, str]) -> Account:
    key = tags.get(budget.each or "", "")
    return Account(get_current_period(budget.terms.per).label, budget.name, key, to_nanos(budget.terms.usd))


class BudgetLease(Lease, _lifecycle.EndsWhenDropped):
    """It holds nothing until `reserve_caps`, and only records the attempt's cost if that is never called."""

    is_single_use = estimates_cost = True
    quote: Quote | None = None
    """`None` if the model has no price."""
    history = NO_HISTORY
    _histories: AccountHistories | None = None
    _throughputs: History | None = None
    margin = 0

    def __init__(self, store: State, plan: AttemptPlan, scopes: Scopes) -> None:
        _lifecycle.EndsWhenDropped.__init__(self)
        self.amount, self.is_settled = 0, False
        self.tags, self.scope_limits = merge_tags(scopes), ScopeLimits(scopes)
        self.accounts = tuple([get_account(budget, self.tags) for budget in plan.context.route.budgets])
        self.reservation: Reservation | None = None
        self.job_id: str | None = None
        self.started_counter = time.perf_counter()
        self._store, self._choices = store, plan.key.choices
        self._is_stream = plan.key.streams and not plan.key.in_background
        self._stops_on_close = self._is_stream and stops_on_disconnect(plan)

    def quote_request(self, state: CallState, plan: AttemptPlan, histories: AccountHistories) -> None:
        target, body = plan.context.target, build_body(plan, state.request)
        # Another route's short responses, or a slow tier's, say little of this throughput.
        name = f"{target.route} {target.model} {body.get('service_tier')}"
        self._throughputs = self._store.get_samples(SampleKey(target.host, name, "pace"))
        owner = self.tags.values() if self.scope_limits else [account.key for account in self.accounts]
        self._histories, self._history_key = histories, (target.route, target.model, *owner)
        self.history = histories.get(self._history_key, NO_HISTORY)
        self._has_default_tier = body.get("service_tier") in (None, "auto")
        if quoted := quote_attempt(state, plan, body, self.history):
            self.quote, self._visible_usd, self.margin = quoted.quote, quoted.visible_usd, to_nanos(quoted.margin_usd)

    def get_max_throughput(self) -> float:
        return bound_throughput(self._throughputs.summary if self._throughputs else Summary())

    def compute_timed_cap(self, timeout_s: float) -> int:
        """Return the most tokens that could arrive within `timeout_s`."""
        throughput = min(self.get_max_throughput() * _LATENCY_FACTOR, _MAX_THROUGHPUT)
        return max(int(throughput * timeout_s), _MIN_TIMED_CAP)

    def compute_amount(self, cap: int) -> int:
        return to_nanos(self.quote.compute_cost(cap * self._choices)) if self.quote else 0

    def compute_cap(self, caps: CapRange, amount: int) -> int:
        """Return the cap that `amount` covers."""
        if self.quote is None or amount >= self.compute_amount(caps.maximum):
            return caps.maximum
        spare_usd = (amount - self.compute_amount(caps.preferred)) / NANOS_PER_USD
        return caps.preferred + math.floor(spare_usd / (self.quote.token_usd * self._choices))

    def reserve_caps(self, caps: CapRange, timeout_s: float, needs_margin: bool) -> Flow[Shortfall | None]:
        """If the store does not answer, `reservation.outage` says why, and only the scopes' limits are applied."""
        assert self.quote is not None
        min_amount, max_amount = self.compute_amount(caps.preferred), self.compute_amount(caps.maximum)
        min_amount += self.margin * needs_margin
        initial_cost, cost_per_second = max_amount, 0
        if self._stops_on_close:
            initial_cost = to_nanos(self.quote.input_usd)
            cost_per_second = to_nanos(self.get_max_throughput() * self._choices * self.quote.token_usd)
        request = ReservationRequest(
            min_amount=min_amount,
            max_amount=max_amount + self.margin,
            uncontended_fraction=caps.uncontended_fraction,
            contended_fraction=caps.contended_fraction,
            initial_cost=initial_cost,
            cost_per_second=cost_per_second,
        )
        amount = self.scope_limits.reserve_amount(request) if self.scope_limits else request.max_amount
        if isinstance(amount, Balance):
            return Shortfall(amount, min_amount, None)
        self.amount = amount
        if self.accounts:
            self.reservation = reservation = Reservation(self.accounts, request._replace(max_amount=amount))
            if not self._store.ledger.submit_entry(reservation):
                yield RunBlocking(partial(self._store.ledger.wait_for_entry, reservation, timeout_s))
            if reservation.outage:
                return None
            if reservation.amount is None:
                self.reservation, self.amount = None, 0
                self.scope_limits.settle_cost(0)
                return Shortfall.from_reservation(reservation)
            self.amount = reservation.amount
            if self.scope_limits:
                self.scope_limits.resize_reservation(self.amount, request)
        self.started_counter = time.perf_counter()
        return None

    def cancel_reservation(self) -> Entry | None:
        """The store may still grant a reservation that its caller has stopped waiting for."""
        reservation, self.reservation = self.reservation, None
        if reservation is None:
            return None
        self._store.ledger.submit_entry(settlement := Settlement(self.accounts, 0, reservation))
        return settlement

    def transfer_to_job(self, job_id: str, payload: str) -> Entry:
        """From here on the store holds the amount, for whichever process sees the job end."""
        self.job_id = job_id
        self._store.ledger.submit_entry(update := JobUpdate(job_id, self.accounts, self.amount, payload))
        return self.cancel_reservation() or update

    def release(self, state: CallState, plan: AttemptPlan, result: AttemptResult | None) -> Callable[[], None] | None:
        cost_usd = 0.0
        if isinstance(result, ParsedResponse) and result.cost.usd is not None:
            cost_usd = result.cost.usd
            self._record_response(state, result, cost_usd)
        elif result and self.quote:
            timed_tokens = self.get_max_throughput() * (time.perf_counter() - self.started_counter)
            state.log.add_estimated_cost(cost_usd := bound_unknown_cost(plan, result, self.quote, timed_tokens))
        entry = self.settle_cost(cost_usd)
        if entry is None:
            return None
        # The process may exit as soon as it has its response.
        return lambda: self._store.ledger.wait_for_entry(entry, state.deadline.get_remaining_s())

    def settle_cost(self, cost_usd: float) -> Entry | None:
        """Replace the reservation with `cost_usd`, once. It never waits, and returns the entry if that is queued."""
        if self.is_settled or self.is_inherited:
            return None
        self.is_settled, cost = True, to_nanos(cost_usd)
        if self.scope_limits:
            self.scope_limits.settle_cost(cost)
        entry: Entry
        if self.job_id:
            entry = JobUpdate(self.job_id, self.accounts, cost=cost)
        elif self.accounts and (cost or self.reservation):
            entry = Settlement(self.accounts, cost, self.reservation)
        else:
            return None
        return None if self._store.ledger.submit_entry(entry) else entry

    def dropped(self) -> None:
        # A stream that is collected with it ends its own call, and knows more of the cost.
        if self.amount and not (self.is_settled or self.job_id or self._is_stream):
            _lifecycle.run_outside_finalizer(partial(self.settle_cost, self.amount / NANOS_PER_USD))

    def _record_response(self, state: CallState, response: ParsedResponse, cost_usd: float) -> None:
        plan, output_tokens = response.plan, response.summary.billed.usage.output_tokens or 0
        if self._throughputs and not plan.key.in_background and output_tokens >= _MIN_TIMED_TOKENS * self._choices:
            elapsed_s = max(time.perf_counter() - self.started_counter, 1e-4)
            self._throughputs.add(math.ceil(output_tokens / self._choices / elapsed_s))
        if self._histories is None or self.quote is None:
            return
        if self._has_default_tier:
            state.server.default_tier = as_text(response.summary.data.get("service_tier")) or "default"
        added_usd = None
        if self._visible_usd is not None:
            added_usd = max(cost_usd - output_tokens * self.quote.token_usd - self._visible_usd, 0)
        history = self._histories.get(self._history_key, NO_HISTORY)
        self._histories.put(self._history_key, history.add_response(response, added_usd))
