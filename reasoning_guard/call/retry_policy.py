"""Decides whether the guard's cap explains a failure, and whether the SDK may retry it."""

import time
from typing import Literal, NamedTuple

from reasoning_guard.apis.wire import Json
from reasoning_guard.call.deadline import CallOptions, Deadline, Wait
from reasoning_guard.call.failures import REJECTION_STATUSES, RequestFailure, SdkRetry
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.server_limits import (
    INFERRED_LIMIT_TTL_S,
    RATE_WINDOW_S,
    STATED_LIMIT_TTL_S,
    CapLimit,
    ServerLimits,
)
from reasoning_guard.pricing.cost import estimate_input_tokens
lazy from reasoning_guard.call.error_parser import is_about_length, is_too_large, parse_cap_limit

FailureCause = Literal["rejected", "rate_limit", "timeout"]

_PROMPT_PARAMS = ("input", "messages", "prompt")
_TYPICAL_BACKOFF_S = 2.0


class UnconfirmedLimit(NamedTuple):
    """The limit that a rejection suggests. It is confirmed when a lower cap is accepted."""

    limit: CapLimit
    rejected_cap: int
    input_tokens: int
    ttl_s: float

    @classmethod
    def from_failure(cls, plan: AttemptPlan, failure: RequestFailure, request: Json) -> UnconfirmedLimit:
        cap, input_tokens = plan.cap or 0, estimate_input_tokens(request)
        limit = parse_cap_limit(failure, plan.context.host, cap=cap, estimated_input_tokens=input_tokens)
        ttl_s = INFERRED_LIMIT_TTL_S if limit.is_guess else STATED_LIMIT_TTL_S
        if failure.may_be_token_rate or failure.status == 402:  # a rate limit refills, and credit is topped up
            ttl_s = 2 * RATE_WINDOW_S
        return cls(limit, cap, input_tokens, ttl_s)

    @property
    def is_stated(self) -> bool:
        return self.ttl_s == STATED_LIMIT_TTL_S

    def confirm_limit(self, server: ServerLimits) -> None:
        server.record_rejected_cap(self.limit, cap=self.rejected_cap, input_tokens=self.input_tokens, ttl_s=self.ttl_s)


def find_failure_cause(plan: AttemptPlan, failure: RequestFailure, server: ServerLimits) -> FailureCause | None:
    """Return how a cap that the guard chose may have caused `failure`, or `None` if it cannot have."""
    if failure.is_safety_block or failure.is_cancellation:
        return None
    if not plan.has_higher_cap:
        # A cap on an uncapped call is less than the caller allowed, so only an explicit message implicates it.
        if plan.cap is None or (plan.key.cap is not None and not plan.carried_tokens):
            return None
        if failure.may_be_token_rate:
            return "rate_limit" if is_too_large(failure) else None
        return "rejected" if failure.status in (*REJECTION_STATUSES, 500) and is_about_length(failure) else None
    if failure.may_be_token_rate:
        return "rate_limit"
    if failure.is_too_slow:
        return "timeout"
    if failure.status in REJECTION_STATUSES and failure.param in (None, *plan.context.api.cap_names, *_PROMPT_PARAMS):
        return "rejected"
    if failure.status == 500 and is_about_length(failure):
        return "rejected"
    # Whatever it says, a client error on a cap that this server has never accepted may be about that cap.
    is_client_error = failure.status in range(400, 500) and failure.status not in (401, 408, 409, 424, 429)
    return "rejected" if is_client_error and (plan.cap or 0) > server.max_accepted_cap else None


def decide_sdk_retry(
    plan: AttemptPlan,
    failure: RequestFailure,
    server: ServerLimits,
    options: CallOptions,
    deadline: Deadline,
    *,
    has_single_use_lease: bool,
) -> SdkRetry:
    """The SDK's retries stand, unless they would repeat the guard's own mistake, bypass a lease or run late."""
    cause = find_failure_cause(plan, failure, server)
    if cause in ("rejected", "rate_limit") or (failure.status == 429 and not options.can_wait):
        return "forbid"
    if plan.recovery and (failure.is_timeout or cause):
        return "forbid"  # the earlier response is returned instead
    if cause and plan.key.repeat_hazard:
        return "forbid"  # the server may have finished it
    if plan.recovery or options.time_limit_s is not None:
        is_limited = options.time_limit_s is not None and failure.is_timeout
        if is_limited or deadline.get_remaining_s() <= (failure.retry_after_s or _TYPICAL_BACKOFF_S):
            return "forbid"
    is_untried_increase = plan.is_increased and not plan.recovery and (plan.cap or 0) > server.max_accepted_cap
    return "replan" if cause or is_untried_increase or (failure.may_be_billed and has_single_use_lease) else "allow"


def plan_rate_limit_wait(
    failure: RequestFailure, server: ServerLimits, options: CallOptions, deadline: Deadline
) -> Wait | None:
    """Wait out a token rate limit that the guard's increases may have used up, so that they cost no caller a call."""
    if not (failure.will_refill and server.has_recent_increase):
        return None
    seconds = max(failure.retry_after_s or 0, min(max(deadline.waited_s, 1), RATE_WINDOW_S / 4))
    if options.rate_limit_deadline is not None and time.monotonic() + seconds >= options.rate_limit_deadline:
        return None
    return deadline.plan_wait(max_total_s=2 * RATE_WINDOW_S, seconds=seconds)
