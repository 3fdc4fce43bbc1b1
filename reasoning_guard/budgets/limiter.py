"""The limiters that reserve money: for budgets and a scope's `max_usd`, for observe mode, and for shadows."""

import threading
import time
import weakref

import anyio

from reasoning_guard.budgets import errors
from reasoning_guard.budgets.lease import BudgetLease, Shortfall
from reasoning_guard.budgets.scopes import Scopes
from reasoning_guard.budgets.sizing import SOLE_CALL_FRACTION, AccountHistories, CapRange, can_start_with_low_cap
from reasoning_guard.call.deadline import Wait
from reasoning_guard.call.state import CallState, Rejection
from reasoning_guard.effects import Flow
from reasoning_guard.errors import BudgetExceededError, GuardError
from reasoning_guard.limiters.base import Decision
from reasoning_guard.preflight.first_attempt import compute_size_limit
from reasoning_guard.preflight.plan import BUDGET_REASON, MIN_CAP, TIMEOUT_REASON, AttemptPlan, TokenLimit
from reasoning_guard.pricing.cost import estimate_input_tokens
from reasoning_guard.reports import Change
from reasoning_guard.stores.accounts import Balance, ReservationRequest, get_elapsed_fraction
from reasoning_guard.stores.state import State

_SHORT_WAIT_S = 10.0
"""For a call that can proceed with a lower cap, or that waits for a stream which may never be read."""

_deferred_leases: weakref.WeakKeyDictionary[BudgetLease, tuple[CallState, object]] = weakref.WeakKeyDictionary()


class BudgetLimiter:
    """Reserves the most that an attempt can cost. If that does not fit, the attempt waits, or gets a lower cap."""

    def __init__(self, store: State, scopes: Scopes, histories: AccountHistories) -> None:
        self._store, self._scopes, self._histories = store, scopes, histories

    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Flow[Decision]:
        lease = BudgetLease(self._store, plan, self._scopes)
        decision: Decision = None
        try:
            state.log.add_changes(*errors.list_missing_tags(plan.context, lease.tags))
            lease.quote_request(state, plan, self._histories)
            if lease.quote is None:
                return build_rejection(errors.build_unpriced_error(plan.context, lease.tags))
            decision = yield from _reserve_caps(state, plan, lease)
            if decision is lease and (plan.key.streams or plan.key.in_background):
                _deferred_leases[lease] = state, _get_caller_id()
            return decision
        finally:
            if decision is not lease:
                lease.settle_cost(0)


def _reserve_caps(state: CallState, plan: AttemptPlan, lease: BudgetLease) -> Flow[Decision]:
    context, max_uncapped = plan.context, _compute_max_uncapped(state, plan, lease)
    requested = caps = CapRange.from_plan(plan, lease.history, max_uncapped)
    if plan.purpose == "ask" and plan.key.cap and state.log.estimated_cost_usd:
        caps = requested = caps._replace(minimum=caps.preferred)  # the retry of a timeout never gets a lower cap
    if state.options.is_sample and plan.purpose == "ask":  # the other samples need the same money
        requested = caps._replace(uncontended_fraction=0.5)
    error, needs_margin, min_amount = None, True, lease.compute_amount(caps.minimum)
    while shortfall := (yield from lease.reserve_caps(requested, _get_store_timeout_s(state, plan), needs_margin)):
        available = shortfall.balance.available
        can_proceed = plan.purpose == "ask" and plan.key.cap is None and not lease.margin and available >= min_amount
        if wait := _plan_wait(state, shortfall, min_amount, can_proceed=can_proceed):
            return wait
        if available < min_amount:
            shortfall = shortfall._replace(required_amount=min_amount)
            return build_rejection(errors.build_shortfall_error(context, shortfall))
        if plan.purpose == "ask" and plan.key.cap is not None and available < lease.compute_amount(caps.preferred):
            error = errors.build_shortfall_error(context, shortfall)  # raised if the lowered cap truncates it
        requested, needs_margin = _choose_affordable_cap(lease, caps, shortfall.balance), False
    if rejection := _handle_outage(state, plan, lease):
        return rejection
    cap = lease.compute_cap(requested, lease.amount - lease.margin * needs_margin)
    if cap < (plan.cap or context.max_output_tokens):
        reason = TIMEOUT_REASON if cap == max_uncapped else BUDGET_REASON
        if cap < caps.maximum and lease.history.output_tokens and can_start_with_low_cap(plan):
            cap = min(cap, 2 * caps.preferred)  # a cancellation is charged the whole cap, and a retry can have the rest
        lease.limit = TokenLimit(cap if plan.cap else _limit_to_server(state, plan, cap), reason, error)
    return lease


def _compute_max_uncapped(state: CallState, plan: AttemptPlan, lease: BudgetLease) -> int:
    """A timeout is charged its whole cap, so an unstreamed call gets no more tokens than could arrive in time."""
    timeout_s = state.options.timeout_s
    if plan.cap is None and timeout_s and not plan.key.streams and not plan.key.in_background:
        return min(plan.context.max_output_tokens, lease.compute_timed_cap(timeout_s))
    return plan.context.max_output_tokens


def _choose_affordable_cap(lease: BudgetLease, caps: CapRange, balance: Balance) -> CapRange:
    """Return a range of one cap, so that the request fails if another call has reserved the money meanwhile."""
    amount, fraction = lease.compute_amount(caps.preferred), 0.5 if balance.reserved else SOLE_CALL_FRACTION
    if balance.available >= amount:  # only the margin does not fit
        fraction = min(fraction, caps.uncontended_fraction)
    else:
        amount = lease.compute_amount(caps.minimum)
    cap = max(lease.compute_cap(caps, amount + int((balance.available - amount) * fraction)), caps.minimum)
    return CapRange(cap, cap, cap, uncontended_fraction=SOLE_CALL_FRACTION, contended_fraction=0)


def _handle_outage(state: CallState, plan: AttemptPlan, lease: BudgetLease) -> Rejection | None:
    """If the store did not answer, cancel the reservation and apply `on_store_down`."""
    if lease.reservation and (outage := lease.reservation.outage):
        lease.cancel_reservation()
        if error := errors.build_outage_error(plan.context, lease.tags, outage):
            return build_rejection(error)
        message = "the store is down, so the budget was not applied"
        state.log.add_changes(Change("budget_skipped", "budget", None, None, message))
    return None


def _limit_to_server(state: CallState, plan: AttemptPlan, cap: int) -> int:
    """A cap that the budget adds to an uncapped request must be one that the server accepts."""
    size_limit = compute_size_limit(plan, state.server, estimate_input_tokens(state.request))
    return min(cap, max(min(state.cap_limit, size_limit).tokens, MIN_CAP))


class BudgetRecorder:
    """For observe mode. It only records costs, so only a `max_usd` that has been reached stops a call."""

    def __init__(self, store: State, scopes: Scopes, histories: AccountHistories) -> None:
        self._store, self._scopes, self._histories = store, scopes, histories

    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Decision:
        lease = BudgetLease(self._store, plan, self._scopes)
        lease.quote_request(state, plan, self._histories)
        state.log.add_changes(*errors.list_missing_tags(plan.context, lease.tags))
        if isinstance(balance := lease.scope_limits.reserve_amount(ReservationRequest(1, 1)), Balance):
            return build_rejection(errors.build_shortfall_error(plan.context, Shortfall(balance, 1, None)))
        return lease


def build_rejection(error: BudgetExceededError) -> Rejection:
    return Rejection("the budget cannot cover it", error, error.cause)


def _get_store_timeout_s(state: CallState, plan: AttemptPlan) -> float:
    """A call that may go on without the store keeps half of its remaining time for the request."""
    for budget in plan.context.route.budgets:
        if budget.terms.on_store_down == "refuse":
            return state.deadline.get_remaining_s()
    return state.deadline.get_remaining_s() / 2


def _get_caller_id() -> object:
    try:
        return anyio.get_current_task().id
    except RuntimeError:
        return threading.get_ident()


def _plan_wait(state: CallState, shortfall: Shortfall, min_amount: int, *, can_proceed: bool) -> Wait | None:
    """Wait if calls in flight have reserved enough to cover the attempt, apart from the caller's own streams."""
    caller_id, account, own_amount, idle_amount = _get_caller_id(), shortfall.account, 0, 0
    for lease, (other, owner_id) in _deferred_leases.copy().items():
        is_reserved = other.is_idle and not (lease.is_settled or lease.job_id)
        if is_reserved and (account in lease.accounts if account else lease.scope_limits):
            own_amount += lease.amount * (owner_id == caller_id)
            idle_amount += lease.amount
    reserved = shortfall.balance.reserved_extra
    if reserved <= own_amount or shortfall.balance.available + reserved - own_amount < min_amount:
        return None
    is_short = can_proceed or reserved <= idle_amount
    if wait := state.deadline.plan_wait(max_total_s=_SHORT_WAIT_S) if is_short else state.deadline.plan_wait():
        message = "waited for budget that calls in flight had reserved"
        state.log.add_changes(Change("budget_awaited", "budget", None, None, message))
    return wait


_MAX_SPENDING_RATE, _INITIAL_FRACTION = 0.8, 0.1
"""Shadows stop while a budget is spent faster than this, once it is past its first tenth."""


class ShadowLimiter:
    """Shadows take only the rate limit and the money that callers do not need."""

    def __init__(self, store: State, histories: AccountHistories) -> None:
        self._store, self._histories = store, histories

    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Flow[Decision]:
        server, outputs = state.server, self._store.get_history(plan.validation.output_history).summary
        tokens = max(outputs.p95, plan.key.cap or 0) + estimate_input_tokens(state.request)
        is_near_limit = server.token_rate is not None and tokens > server.token_rate.estimate_remaining() / 2
        if is_near_limit or server.shadow_breaker.get_wait_s() or server.rate_breaker.get_wait_s():
            reason = "callers may need the rate limit"
            return Rejection(reason, GuardError(reason))
        server.shadow_breaker.record_success()
        server.last_shadow_at = time.monotonic()
        if not plan.context.route.budgets:
            return None

        lease, is_granted = BudgetLease(self._store, plan, ()), False
        try:
            lease.quote_request(state, plan, self._histories)
            # All or nothing, since a response that its budget had truncated would count against its setting.
            caps = CapRange.from_plan(plan, lease.history, plan.context.max_output_tokens)
            cap = caps.preferred if plan.cap is None else caps.maximum
            if error := (yield from _reserve_for_shadow(state, plan, lease, cap)):
                return build_rejection(error)
            lease.limit, is_granted = TokenLimit(cap, BUDGET_REASON), True
            return lease
        finally:
            if not is_granted:
                lease.settle_cost(0)


def _reserve_for_shadow(
    state: CallState, plan: AttemptPlan, lease: BudgetLease, cap: int
) -> Flow[BudgetExceededError | None]:
    context = plan.context
    if lease.quote is None:
        return errors.build_unpriced_error(context, {})
    if shortfall := (yield from lease.reserve_caps(CapRange(cap, cap, cap), state.deadline.get_remaining_s(), True)):
        return errors.build_shortfall_error(context, shortfall)
    assert lease.reservation is not None
    if lease.reservation.outage:
        return errors.build_shadow_error(context, lease.accounts[0], "store_down")
    for account, balance in zip(lease.accounts, lease.reservation.balances, strict=True):
        max_spent = max(get_elapsed_fraction(account.period) * _MAX_SPENDING_RATE, _INITIAL_FRACTION) * balance.limit
        if balance.spent > max_spent or balance.reserved > balance.available:
            return errors.build_shadow_error(context, account, "budget_spent")
    return None
