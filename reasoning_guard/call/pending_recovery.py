"""Chooses the next remedy for a call's latest incomplete response."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reasoning_guard.apis.wire import Json
from reasoning_guard.call.recovery import (
    find_prefix,
    find_retry_obstacle,
    may_force_answer,
    plan_forced_answer,
    plan_retry,
)
from reasoning_guard.call.responses import ParsedResponse
from reasoning_guard.history import estimate_cap
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.reports import Attempt
from reasoning_guard.stores.state import State

_SHOWN_REASON = "its stream had already shown part of it"


class CallView(NamedTuple):
    """What a recovery depends on in its call, at the moment of planning."""

    context: RouteContext
    request: Json
    store: State
    attempts: Sequence[Attempt]
    apply_limits: Callable[[AttemptPlan], AttemptPlan]
    remaining_s: float
    stop_reason: str | None
    has_usable_output: bool
    is_http: bool


class PendingRecovery:
    retry_obstacle: str | None = None
    """Why a limiter rejected the retry."""

    def __init__(self, context: RouteContext, response: ParsedResponse, request: Json, retry_count: int) -> None:
        """`retry_count` is of the call's attempts before `response`."""
        plan = response.plan
        # A server that ignored the prefix wrote a new response under a cap that was sized for the remainder.
        is_prefix_ignored = bool(plan.recovery and plan.recovery.prefix) and not response.is_continuation
        self.response = response
        self.prefix = None if is_prefix_ignored else find_prefix(context, response, request)
        self.retry_count = retry_count + (plan.purpose in ("recover", "resample") and not is_prefix_ignored)

    def plan_attempt(self, call: CallView) -> tuple[AttemptPlan | None, str | None]:
        """Return a retry, or else a forced answer, or else neither, and why there is no retry."""
        if not (call.context.continuation and call.is_http):
            self.prefix = None
        if obstacle := self._find_repeat_obstacle(call):
            return None, obstacle
        obstacle = self.retry_obstacle or find_retry_obstacle(self.response, self.retry_count)
        if not obstacle:
            retry = self._plan_retry(call)
            if not (obstacle := self._check_retry(call, retry)):
                return retry, None
        if call.has_usable_output or not (call.is_http and may_force_answer(self.response)):
            return None, obstacle
        forced = plan_forced_answer(call.context, self.response, call.request, self.prefix, call.attempts)
        forced = forced and call.apply_limits(forced)
        is_too_short = forced and forced.is_optional and (forced.cap or 0) < forced.min_cap
        return None if is_too_short else forced, obstacle

    def _find_repeat_obstacle(self, call: CallView) -> str | None:
        response = self.response
        if response.plan.purpose == "force":
            return "it was the forced answer, which is the last attempt"
        if hazard := response.plan.key.repeat_hazard:
            return hazard
        if any(content.had_side_effects for content in response.contents):
            return "it ran a hosted tool that may have side effects"
        return _SHOWN_REASON if response.has_shown_text and not self.prefix else call.stop_reason

    def _plan_retry(self, call: CallView) -> AttemptPlan:
        plan = self.response.plan
        outputs = call.store.get_history(plan.validation.output_history).summary
        reasoning = call.store.get_samples(plan.validation.reasoning_history).summary
        estimate = estimate_cap(outputs, reasoning, plan.key.cap, call.context.rules.headroom_factor)
        return call.apply_limits(plan_retry(call.context, self.response, call.request, estimate, self.prefix))

    def _check_retry(self, call: CallView, retry: AttemptPlan) -> str | None:
        response = self.response
        if (retry.cap or 0) < retry.min_cap:
            return f"the cap is limited by {retry.limited_by}"
        if retry.carried_tokens:
            return None
        if response.has_shown_text:
            return _SHOWN_REASON
        is_late = not retry.key.streams and call.remaining_s < (response.elapsed_s or 0)
        return "too little of the timeout is left" if is_late and response.shows_length else None
