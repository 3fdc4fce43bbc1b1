"""The plan of one attempt, and the request body that it stands for."""

import sys
from dataclasses import replace
from typing import NamedTuple

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.continuation import ContinuationPrefix
from reasoning_guard.apis.controls import apply_field_edits
from reasoning_guard.apis.wire import Json
from reasoning_guard.history import CapEstimate
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.validation import NO_EDITS, Validation
from reasoning_guard.reports import Change, Purpose

MIN_CAP = 16
MIN_RETRY_GROWTH = 1.1
_MIN_RESAMPLE_CAP = 2048
TIMEOUT_REASON, BUDGET_REASON = "the timeout", "what the budget has spare"


class TokenLimit(NamedTuple):
    """An upper bound on a cap. `min` of two gives the tighter one."""

    tokens: int = sys.maxsize
    reason: str = ""
    error: Exception | None = None
    """If it is set, the limit also lowers the caller's own cap, and this is raised for a truncation at it."""

    def tighten_limit(self, tokens: float | None, reason: str) -> TokenLimit:
        return self if tokens is None or tokens >= self.tokens else TokenLimit(max(int(tokens), 0), reason)


NO_LIMIT = TokenLimit()


class Recovery(NamedTuple):
    """What a retry or a forced answer knows of the incomplete attempt before it."""

    truncated_cap: int
    """The cap on that whole response, or its length if the server chose the cap."""
    input_tokens: int | None
    has_usable_output: bool
    prefix: ContinuationPrefix | None = None
    """The output that this attempt continues from."""
    carried_tokens: int = 0
    request: Json | None = None
    """Sent in place of the caller's request."""
    was_uncapped: bool = False
    follows_reasoning_loop: bool = False


class AttemptPlan(NamedTuple):
    context: RouteContext
    key: RequestKey
    """Describes the request as the caller made it."""
    validation: Validation
    estimate: CapEstimate | None
    """`None` if the call is not known to reason."""
    cap: int | None
    cap_changes: tuple[Change, ...] = ()
    purpose: Purpose = "ask"
    recovery: Recovery | None = None
    base_cap: int | None = None
    """The part of `cap` that the caller would have spent without the guard. `None` is all of it."""
    limited_by: str = ""
    streams_internally: bool = False
    """The caller asked for no stream, but the guard reads one so that it can stop the response."""
    truncation_error: Exception | None = None
    """Raised in place of `TruncatedError`."""

    @property
    def is_optional(self) -> bool:
        """Whether it is dropped if it cannot have `min_cap`. Any other attempt gets that much."""
        return self.recovery is not None and self.base_cap == 0

    @property
    def is_increased(self) -> bool:
        """Whether this attempt can generate tokens that the caller did not ask for."""
        return self.base_cap is not None and (self.cap or 0) > self.base_cap

    @property
    def has_higher_cap(self) -> bool:
        """A new sample, or the forced answer after it, is extra spend, but at a cap that the server has accepted."""
        return self.is_increased and (self.purpose == "recover" or not self.is_optional)

    @property
    def can_wait_for_cap(self) -> bool:
        """Only a retry with no usable output to return instead is worth a wait."""
        return self.is_optional and not (self.recovery and self.recovery.has_usable_output)

    @property
    def carried_tokens(self) -> int:
        return self.recovery.carried_tokens if self.recovery else 0

    @property
    def cumulative_cap(self) -> int | None:
        """The cap on the whole response, including the output that this attempt continues from."""
        return self.cap and self.cap + self.carried_tokens

    @property
    def min_cap(self) -> int:
        """The lowest cap at which the attempt is worth sending."""
        if self.recovery and self.purpose == "recover":
            return max(int(self.recovery.truncated_cap * MIN_RETRY_GROWTH) - self.carried_tokens, 1)
        if self.is_optional:
            return min(self.key.cap or _MIN_RESAMPLE_CAP, _MIN_RESAMPLE_CAP)
        return min(self.base_cap or self.key.cap or MIN_CAP, self.cap or MIN_CAP)


def limit_cap(plan: AttemptPlan, limit: TokenLimit) -> AttemptPlan:
    """Lower the plan's cap to `limit`. Only a retry can go below `min_cap`, and must then be abandoned."""
    if limit.tokens >= (plan.cap or NO_LIMIT.tokens):
        return plan
    if limit.error:
        return describe_cap(plan._replace(cap=limit.tokens, limited_by=limit.reason, truncation_error=limit.error))
    cap = limit.tokens if plan.is_optional else max(limit.tokens, plan.min_cap)
    return plan if cap == plan.cap else describe_cap(plan._replace(cap=cap, limited_by=limit.reason))


def describe_cap(plan: AttemptPlan) -> AttemptPlan:
    """Set `cap_changes` to explain the plan's cap. A new sample or a forced answer keeps the change that it has."""
    if plan.purpose in ("resample", "force"):
        return plan
    changes = [change] if (change := _build_cap_change(plan)) else []
    if plan.cap and (name := _find_misnamed_cap(plan)):
        context = plan.context
        message = f"sent {name} as {context.cap_name}, the name that {context.target.model} reads here"
        changes.append(Change("cap_renamed", name, name, context.cap_name, message))
    return plan._replace(cap_changes=tuple(changes))


def observe_plan(plan: AttemptPlan) -> AttemptPlan:
    """Observe mode: the caller's request is sent as written, and each change becomes a notice."""
    notices = tuple(replace(change, applied=False) for change in (*plan.validation.changes, *plan.cap_changes))
    validation = replace(plan.validation, changes=())
    return plan._replace(validation=validation, cap=plan.key.cap, cap_changes=notices, base_cap=None)


def build_body(plan: AttemptPlan, request: Json) -> Json:
    """Return `request` itself if the plan changes nothing. It is never modified."""
    context, key, edits = plan.context, plan.key, plan.validation.edits
    if context.is_observing:
        return request
    api, body = context.api, (plan.recovery and plan.recovery.request) or request
    if edits != NO_EDITS:
        if edits.model:
            body = {**body, "model": edits.model}
        if edits.efforts:
            body = api.set_efforts(body, *edits.efforts)
        body = apply_field_edits(body, edits.fields)
        if edits.service_tier:
            body = {**body, "service_tier": edits.service_tier}
        for param in edits.dropped:
            body = api.remove_param(body, param)
        if edits.adds_usage:
            body = api.add_stream_usage(body)
    has_second_cap = len(key.caps) > 1 and context.rules.max_cap  # a server may read either
    is_misnamed = plan.cap and context.cap_name and _find_misnamed_cap(plan)
    if plan.cap != key.cap or has_second_cap or is_misnamed or key.has_implied_cap:
        body = set_cap(context, body, plan.cap)
    if plan.streams_internally:
        body = {**(api.add_stream_usage(body) if context.host.stream_usage else body), "stream": True}
    return body


def set_cap(context: RouteContext, body: Json, cap: int | None) -> Json:
    names = context.api.cap_names
    if len(names) == 1:
        return {**body, names[0]: cap}
    if context.cap_name:
        chosen = [context.cap_name]
    else:
        # Every compatible server reads the oldest name. Only OpenAI's own models reject it.
        is_third_party = not context.model.apis and not context.host.reports_cuts
        chosen = [name for name in names if body.get(name) is not None] or [names[-1 if is_third_party else 0]]
    body = body | dict.fromkeys(chosen, cap)
    for name in names:
        if name not in chosen:
            body.pop(name, None)
    return body


def _build_cap_change(plan: AttemptPlan) -> Change | None:
    cap, caller_cap, estimate = plan.cap, plan.key.cap, plan.estimate
    param = plan.context.api.cap_names[0]
    limit_note = f" It is limited by {plan.limited_by}." if plan.limited_by else ""
    if cap is None:
        return None
    if recovery := plan.recovery:
        truncated = f"a response was truncated at {recovery.truncated_cap:,} tokens"
        if recovery.prefix:
            message = f"{truncated}, so it was continued for up to {cap:,} more.{limit_note}"
            return Change("cut_continued", param, recovery.truncated_cap, plan.cumulative_cap, message)
        message = f"{truncated}, so it was retried with a cap of {cap:,}.{limit_note}"
        return Change("cap_retried", param, recovery.truncated_cap, cap, message)

    evidence = "no response of this route has completed yet"
    if estimate and estimate.p95 is not None:
        evidence = f"the route's p95 is {estimate.p95:,} tokens"
    if caller_cap is None:
        return Change("cap_set", param, None, cap, f"set the cap to {cap:,}: {plan.limited_by or evidence}")
    if cap == caller_cap and plan.key.has_implied_cap:
        return Change("cap_set", param, None, cap, f"set the cap to {cap:,}, which is the server's default")
    if cap < caller_cap:
        message = f"lowered the cap from {caller_cap:,} to {cap:,}: {plan.limited_by}"
        return Change("cap_lowered", param, caller_cap, cap, message)
    if cap > caller_cap:
        message = f"raised the cap from {caller_cap:,} to {cap:,}: reasoning counts against it, and {evidence}."
        return Change("cap_raised", param, caller_cap, cap, message + (limit_note or " Set max_cap to limit it."))
    if estimate and plan.limited_by and estimate.recommended_cap > cap:
        recommended = estimate.recommended_cap
        message = f"kept the cap of {cap:,}, below the recommended {recommended:,}: {evidence}.{limit_note}"
        return Change("cap_too_low", param, cap, recommended, message, applied=False)
    return None


def _find_misnamed_cap(plan: AttemptPlan) -> str | None:
    if expected_name := plan.context.cap_name:
        for name, _ in plan.key.caps:
            if name != expected_name:
                return name
    return None
