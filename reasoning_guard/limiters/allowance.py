"""Takes each increase and retry from the token bucket, and charges the bucket for those that give no answer."""

import time
import uuid
import weakref
from collections.abc import Callable
from functools import partial

from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.effects import Flow, RunBlocking
from reasoning_guard.limiters.base import Decision, Lease
from reasoning_guard.limiters.grant import (
    MAX_FOREIGN_TRIAL_AGE_S,
    RESCUE_SUFFIX,
    Grant,
    compute_grant,
    get_preferred_cap,
    weigh_repeated_input,
)
from reasoning_guard.limiters.token_bucket import Balances, TokenBucket, Trial
from reasoning_guard.preflight.plan import AttemptPlan, TokenLimit
from reasoning_guard.stores.state import State

ALLOWANCE_REASON = "the route's retry_allowance"
_RESCUE_CREDIT = 3
"""A token of output that the caller's cap would have lost pays for this many tokens lost at the proven cap."""
_MAX_STORE_WAIT_S = 5.0


_open_leases: weakref.WeakKeyDictionary[AllowanceLease, None] = weakref.WeakKeyDictionary()


class AllowanceLimiter:
    def __init__(self, bucket: TokenBucket, store: State) -> None:
        self._bucket, self._store = bucket, store

    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Decision | Flow[Decision]:
        bucket, store, route = self._bucket, self._store, plan.context.target.route
        lease = AllowanceLease(bucket, store)
        if not plan.is_increased:
            return lease
        balances = bucket.read_balances(store)
        grant = compute_grant(plan, balances, bucket.held_tokens[route])
        if self._should_wait(plan, balances, grant) and (wait := state.deadline.plan_wait()):
            return wait
        if grant.debit and (plan.recovery or (plan.estimate and plan.estimate.p95 is None)):
            return self._start_trial(state, plan, lease)
        if grant.debit:
            bucket.add_tokens(store, route, -grant.debit)
        return lease.accept_grant(state, plan, grant)

    def _should_wait(self, plan: AttemptPlan, balances: Balances, grant: Grant) -> bool:
        """Whether attempts in flight hold the tokens that a retry lacks. Their responses also show the cap needed."""
        if not plan.can_wait_for_cap or grant.cap >= min(get_preferred_cap(plan), plan.cap or 0):
            return False
        route = plan.context.target.route
        leases = [lease for lease in _open_leases.copy() if lease.bucket is self._bucket and not lease.is_inherited]
        recent = (key for key, trial in balances.trials.items() if trial.age_s < MAX_FOREIGN_TRIAL_AGE_S)
        is_active = {key: not balances.trials[key].is_background for key in recent}
        is_active |= {lease.trial_id: not lease.is_idle for lease in leases}
        refunded = balances.copy_with_refunds(key for key in is_active if is_active[key])
        held_tokens = sum(lease.held_tokens for lease in leases if lease.is_idle and lease.route == route)
        return compute_grant(plan, refunded, held_tokens).cap > 2 * grant.cap

    def _start_trial(self, state: CallState, plan: AttemptPlan, lease: AllowanceLease) -> Flow[Decision]:
        """Large debits are rare, so each is worth a round trip that keeps other processes from taking it too."""
        bucket, store, route = self._bucket, self._store, plan.context.target.route
        held_tokens, lease.trial_id, lease.route = bucket.held_tokens[route], uuid.uuid4().hex, route
        decided: dict[str, Grant] = {}

        def debit_balances(balances: Balances) -> None:
            grant = decided["latest"] = decided.get("final") or compute_grant(plan, balances, held_tokens)
            balances.start_trial(lease.trial_id, Trial(route, grant.debit, time.time(), plan.key.in_background))

        bucket.edit_balances(store, debit_balances)
        try:
            if store.is_shared and not store.reporter.is_down:
                yield RunBlocking(partial(store.flush, min(state.deadline.get_remaining_s() / 2, _MAX_STORE_WAIT_S)))
        except BaseException:
            lease.grant = decided["final"] = decided.get("latest", Grant())
            lease.release(state, plan, None)
            raise
        if "latest" not in decided:  # the store has not answered, so this process's view decides
            bucket.edit_view(debit_balances)
        lease.accept_grant(state, plan, decided.setdefault("final", decided["latest"]))
        # The round trip may have shown other processes' trials.
        if self._should_wait(plan, bucket.read_balances(store), lease.grant) and (wait := state.deadline.plan_wait()):
            lease.release(state, plan, None)
            return wait
        return lease


class AllowanceLease(Lease):
    route = trial_id = ""
    grant, held_tokens = Grant(), 0
    _state: CallState

    def __init__(self, bucket: TokenBucket, store: State) -> None:
        self.bucket, self._store, self._holds = bucket, store, bucket.held_tokens

    @property
    def is_inherited(self) -> bool:
        return self._holds is not self.bucket.held_tokens

    @property
    def is_idle(self) -> bool:
        return self._state.is_idle

    def accept_grant(self, state: CallState, plan: AttemptPlan, grant: Grant) -> AllowanceLease:
        self._state, self.route, self.grant, self.is_single_use = state, plan.context.target.route, grant, True
        risk = plan.estimate.truncation_risk if plan.estimate else 1
        self.held_tokens = int((grant.proven_cap - (plan.base_cap or 0)) * plan.key.choices * risk)
        self.bucket.add_hold(self._holds, self.route, self.held_tokens)
        _open_leases[self] = None
        if grant.cap < (plan.cap or 0):
            self.limit = TokenLimit(grant.cap, ALLOWANCE_REASON)
        return self

    def end_hold(self) -> None:
        if self.is_single_use:
            _open_leases.pop(self, None)
            self.bucket.add_hold(self._holds, self.route, -self.held_tokens)
            self.held_tokens = 0

    def release(self, state: CallState, plan: AttemptPlan, result: AttemptResult | None) -> Callable[[], None] | None:
        bucket, store, route = self.bucket, self._store, plan.context.target.route
        rescue_key, proven_tokens = route + RESCUE_SUFFIX, max(self.grant.proven_cap - (plan.base_cap or 0), 0)
        rescue_credit = int(bucket.read_balances(store).get_credit(rescue_key)) if plan.is_increased else 0
        change, rescue_change = compute_credit_changes(plan, result, proven_tokens, rescue_credit)
        if rescue_change:
            bucket.add_tokens(store, rescue_key, rescue_change)
        self.end_hold()
        if not self.trial_id:
            bucket.add_tokens(store, route, change + self.grant.debit)
            return None
        bucket.end_trial(store, self.trial_id, route, change)
        # The process may exit as soon as it has its response, and the debit has been committed.
        timeout_s = min(state.deadline.get_remaining_s(), _MAX_STORE_WAIT_S)
        return partial(store.flush, timeout_s) if result and store.is_shared and not store.reporter.is_down else None


def compute_credit_changes(
    plan: AttemptPlan, result: AttemptResult | None, proven_tokens: int, rescue_credit: int
) -> tuple[int, int]:
    """Return what an attempt adds to its route's credit and to its rescue credit. A loss is negative.

    Rescue credit pays for a loss only within `proven_tokens`, the part of each choice's increase that has paid off.
    """
    answered_tokens, lost_choices = count_answered(plan, result)
    change, rescue_change = round(answered_tokens * plan.context.rules.retry_allowance), 0
    if lost_choices and plan.is_increased:
        cap = plan.cap or 0
        if isinstance(result, ParsedResponse) and result.truncation != "cap":
            cap = min(cap, (result.summary.billed.usage.output_tokens or 0) // plan.key.choices)
        lost_tokens = max(cap - (plan.base_cap or 0), 0)
        covered = min(min(proven_tokens, lost_tokens) * lost_choices, rescue_credit)
        change -= lost_tokens * lost_choices - covered + weigh_repeated_input(plan)
        rescue_change -= covered
    is_rescue = isinstance(result, ParsedResponse) and (result.required_cap or lost_choices)
    if is_rescue and plan.key.cap and answered_tokens > plan.key.cap * (plan.key.choices - lost_choices):
        rescue_change += answered_tokens * _RESCUE_CREDIT
    return change, rescue_change


def count_answered(plan: AttemptPlan, result: AttemptResult | None) -> tuple[int, int]:
    """Return the output tokens that answered the caller, and the number of choices that were billed for no answer."""
    if not isinstance(result, ParsedResponse):
        is_lost = result is not None and result.may_be_billed and not result.has_shown_output
        return 0, plan.key.choices * is_lost
    output_tokens = result.usage.output_tokens or 0
    if result.outcome == "completed" or result.required_cap:
        return output_tokens, 0
    if result.truncation == "cap" and result.summary.choices_at_limit < result.summary.choices:
        lost_choices = result.summary.choices_at_limit
        return max(output_tokens - (plan.cap or 0) * lost_choices, 0), lost_choices
    return 0, plan.key.choices
