"""Keeps an increased cap within what the timeout can deliver and what the rate limit has spare."""

import math
import time

from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.limiters.base import Decision, Lease
from reasoning_guard.preflight.plan import NO_LIMIT, TIMEOUT_REASON, AttemptPlan, TokenLimit
from reasoning_guard.preflight.server_limits import RATE_WINDOW_S, CircuitBreaker, ServerLimits

_THROUGHPUT_MARGIN = 0.8
_EMPTY_RETRY_THROUGHPUT_MARGIN = 1.25
"""A timeout loses nothing if the earlier response was empty, and a short response understates the throughput."""
_MAX_BREAKER_CREDIT = 5
_CALLERS_RATE_SHARE = 0.25
"""The part of a stated rate limit that increases never use."""


class ServerLimiter:
    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Decision:
        if not plan.is_increased:
            return None
        server = state.server
        time_limit, rate_limit = _compute_time_limit(state, plan), _compute_rate_limit(server, plan)
        if plan.can_wait_for_cap and rate_limit.tokens < min(_get_useful_cap(plan), time_limit.tokens):
            can_refill = (
                server.rate_breaker.get_wait_s() <= RATE_WINDOW_S
                and _get_max_spare(server) > plan.min_cap * plan.key.choices
            )
            if can_refill and (wait := state.deadline.plan_wait(max_total_s=2 * RATE_WINDOW_S)):
                return wait
        limit = min(time_limit, rate_limit)
        return _ServerLease(server, plan, limit) if limit.tokens > (plan.base_cap or 0) else Lease(limit)


class _ServerLease(Lease):
    """Reports the result of an increase to the circuit breakers."""

    def __init__(self, server: ServerLimits, plan: AttemptPlan, limit: TokenLimit) -> None:
        self.limit = limit
        self._timeout_breaker = _find_timeout_breaker(server, plan)
        self._on_trial = [b for b in (server.rate_breaker, self._timeout_breaker) if b and not b.is_closed]
        for breaker in self._on_trial:
            breaker.pause_requests()  # half-open: this is its one trial
        self._tokens = min(limit.tokens, plan.cap or 0) * plan.key.choices
        self._rate_status = None if plan.recovery else server.token_rate
        if plan.recovery:
            server.open_retries[self] = self._tokens
        elif self._rate_status:  # until the next response's headers count this request
            self._rate_status.remaining -= self._tokens

    def release(self, state: CallState, plan: AttemptPlan, result: AttemptResult | None) -> None:
        server = state.server
        server.open_retries.pop(self, None)
        if result is None or not plan.has_higher_cap or (state.is_discarded and isinstance(result, RequestFailure)):
            for breaker in self._on_trial:
                breaker.cancel_trial()
            if self._rate_status:
                self._rate_status.remaining += self._tokens
            return
        if isinstance(result, ParsedResponse) or result.may_be_billed:
            server.last_increase_at = time.monotonic()
        if isinstance(result, RequestFailure):
            _record_failure(server, plan, result)
            return
        server.rate_breaker.record_success()
        if self._timeout_breaker and (result.usage.output_tokens or 0) > (plan.key.cap or 0):
            self._timeout_breaker.record_success()
        if result.outcome == "completed" and (result.reasoning_length or 0) >= (plan.key.cap or math.inf):
            # The caller's cap would have given nothing, so this makes up for one call that an increase loses.
            breaker = server.timeout_breakers.get_or_add(plan.context.target.route, CircuitBreaker)
            breaker.credit = min(breaker.credit + 1, _MAX_BREAKER_CREDIT)


def _record_failure(server: ServerLimits, plan: AttemptPlan, failure: RequestFailure) -> None:
    throughput = server.throughput[plan.key.streams]
    tokens = throughput.estimate_tokens(failure.elapsed_s)
    is_gateway_timeout = failure.is_too_slow and not failure.is_read_timeout and not failure.is_cancellation
    if is_gateway_timeout and tokens < 2 * (plan.cap or 0):  # or else the request had stalled
        throughput.record_gateway_timeout(failure.elapsed_s)
    # Well within the caller's own cap, the increase had no effect yet.
    base_cap = plan.base_cap or 0
    if failure.has_shown_output:  # its reader may simply have stopped
        is_late = failure.is_cancellation and base_cap < tokens < math.inf
    else:
        is_late = failure.is_too_slow or (failure.is_cancellation and tokens > base_cap / 2)
    if is_late and _risks_output(plan):
        server.timeout_breakers.get_or_add(plan.context.target.route, CircuitBreaker).record_failure()


def _risks_output(plan: AttemptPlan) -> bool:
    """Whether a timeout of this attempt can cost the caller output that their own cap would have given."""
    return plan.recovery is None or plan.recovery.has_usable_output


def _find_timeout_breaker(server: ServerLimits, plan: AttemptPlan) -> CircuitBreaker | None:
    breakers = server.timeout_breakers
    return breakers.get(plan.context.target.route) if breakers and _risks_output(plan) else None


def _compute_time_limit(state: CallState, plan: AttemptPlan) -> TokenLimit:
    if (breaker := _find_timeout_breaker(state.server, plan)) and breaker.get_wait_s():
        return TokenLimit(0, "an earlier increase that was cancelled or timed out")
    margin = _THROUGHPUT_MARGIN if _risks_output(plan) else _EMPTY_RETRY_THROUGHPUT_MARGIN
    tokens = margin * state.server.throughput[plan.key.streams].estimate_tokens(state.deadline.get_remaining_s())
    if plan.key.streams:
        tokens += plan.key.cap or 0  # text arrives as it is written
    return NO_LIMIT.tighten_limit(tokens, TIMEOUT_REASON)


def _compute_rate_limit(server: ServerLimits, plan: AttemptPlan) -> TokenLimit:
    if server.rate_breaker.get_wait_s():
        return TokenLimit(0, "the rate limit")
    if (status := server.token_rate) is None:
        return NO_LIMIT
    spare_tokens = status.estimate_remaining() - (status.limit or status.remaining) * _CALLERS_RATE_SHARE
    spare_tokens -= sum(server.open_retries.copy().values())
    return NO_LIMIT.tighten_limit(spare_tokens / plan.key.choices, "the rate limit")


def _get_max_spare(server: ServerLimits) -> float:
    status = server.token_rate
    return status.limit * (1 - _CALLERS_RATE_SHARE) if status and status.limit else math.inf


def _get_useful_cap(plan: AttemptPlan) -> int:
    """A retry below this cap will probably be truncated again."""
    proven_cap = plan.estimate.proven_cap if plan.estimate else 0
    return min(max(proven_cap, 2 * plan.min_cap), plan.cap or 0)
