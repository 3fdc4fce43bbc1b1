"""Plans a call's first attempt. The caller's cap is kept unless the policy or the route's history calls for another."""

from functools import lru_cache
from typing import Literal

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.wire import Json
from reasoning_guard.history import DEFAULT_CAP, CapEstimate, estimate_cap
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import MIN_CAP, NO_LIMIT, AttemptPlan, TokenLimit, describe_cap, limit_cap
from reasoning_guard.preflight.server_limits import ServerLimits
from reasoning_guard.preflight.validation import Validation, is_reasoning, validate_request
from reasoning_guard.pricing.cost import estimate_input_tokens
from reasoning_guard.stores.state import State

Carrier = Literal["http", "socket", "batch"]
"""A truncation cannot be retried on a socket, and in a batch its retry can take a day."""

RETRY_GROWTH = 4
MAX_EXPLORATORY_CAP = 4 * DEFAULT_CAP
_NO_RETRY_MARGIN = 2
_MIN_FITTED_CAP = 256
_AMPLE_WINDOW_RATIO = 16
"""Measuring a long prompt is the slowest step of a call, so it is skipped if the window holds this many caps."""


def plan_first_attempt(context: RouteContext, key: RequestKey, store: State, carrier: Carrier) -> AttemptPlan:
    """It only reads `store`'s histories, so it also shows what a request would get."""
    validation = validate_request(context, key)
    outputs = store.get_history(validation.output_history).summary
    if not is_reasoning(context, key, validation, has_history=outputs.count > 0):
        plan = _build_plan(context, key, validation, None, 0, carrier)
    else:
        reasoning = store.get_samples(validation.reasoning_history)
        estimate = estimate_cap(outputs, reasoning.summary, key.cap, context.rules.headroom_factor)
        plan = _build_plan(context, key, validation, estimate, max(-reasoning.last_length, 0), carrier)
    return _apply_min_cap(plan) if context.override.min_caps else plan


def apply_server_limits(plan: AttemptPlan, request: Json, server: ServerLimits, limit: TokenLimit) -> AttemptPlan:
    """Keep a cap that the guard chose within `limit`, the context window and what the server has accepted."""
    context, cap, window = plan.context, plan.cap, plan.context.context_window
    is_window_near = window and cap and (plan.recovery or window < cap * _AMPLE_WINDOW_RATIO) and cap != plan.key.cap
    if cap is None or not (is_window_near or server.cap_limits or limit is not NO_LIMIT):
        return plan
    input_tokens = estimate_input_tokens(request)
    if plan.purpose == "ask" and plan.key.cap and context.rules.on_invalid == "repair":
        stated = NO_LIMIT.tighten_limit(server.get_stated_max_cap(input_tokens), "the maximum that the server stated")
        stated = stated.tighten_limit(limit.tokens or None, "the maximum that the server stated")
        if stated.tokens < min(cap, plan.key.cap):
            return describe_cap(plan._replace(cap=stated.tokens, limited_by=stated.reason))
    limit = min(limit, compute_size_limit(plan, server, input_tokens))
    if plan.purpose != "ask":
        return limit_cap(plan, limit._replace(tokens=limit.tokens - plan.carried_tokens))
    if plan.key.cap is None and limit.tokens < cap and not context.rules.max_cap:
        return describe_cap(plan._replace(cap=None))  # the server's own limit is the tighter one
    if plan.key.cap is None and limit.tokens < MIN_CAP:
        return plan  # the prompt alone is too long, which the server will report
    return limit_cap(plan, limit)


def compute_size_limit(plan: AttemptPlan, server: ServerLimits, estimated_input_tokens: int) -> TokenLimit:
    """Return the largest cap that the server is expected to accept with this prompt."""
    input_tokens = (plan.recovery and plan.recovery.input_tokens) or estimated_input_tokens
    limit = server.get_cap_limit(estimated_input_tokens, input_tokens)
    if window := plan.context.context_window:
        # An uncapped call allows any length, so an overestimate of its prompt must not shorten it much.
        min_tokens = window // 2 if plan.key.cap is None and not plan.recovery else 0
        limit = limit.tighten_limit(max(window - input_tokens, min_tokens), "the context window")
    return limit


def get_policy_limit(context: RouteContext, caller_cap: int | None) -> TokenLimit:
    """Return the highest cap that the guard may choose."""
    rules = context.rules
    if context.thinking_follows_cap:
        return TokenLimit(0, "the model, whose reasoning grows with its cap")
    if caller_cap is not None and rules.headroom in ("warn", "off"):
        return TokenLimit(0, f'headroom = "{rules.headroom}"')
    limit = NO_LIMIT.tighten_limit(rules.max_cap, "the route's max_cap")
    return limit.tighten_limit(context.model.max_output_tokens, "the model's output limit")


def _apply_min_cap(plan: AttemptPlan) -> AttemptPlan:
    """Increase a cap that the server would reject as too low, if repairs are on or the policy chose the effort."""
    context, effort = plan.context, plan.validation.named_effort
    min_cap = max((cap for each, cap in context.override.min_caps if each == effort), default=0)
    may_repair = context.rules.on_invalid == "repair" or effort != plan.key.last_effort
    if not may_repair or not (plan.key.cap or 0) < min_cap <= (context.rules.max_cap or min_cap):
        return plan
    cap, reason = max(plan.cap or 0, min_cap), "the lowest cap that the server accepts"
    return describe_cap(plan._replace(cap=cap, base_cap=min_cap, limited_by=plan.limited_by or reason))


def can_retry_truncation(context: RouteContext, key: RequestKey) -> bool:
    is_shown_early = key.streams and (key.choices > 1 or (key.shows_summary and not context.can_splice_stream(key)))
    return not (is_shown_early or key.repeat_hazard) and context.rules.truncation_retries > 0


@lru_cache(maxsize=256)
def _build_plan(
    context: RouteContext,
    key: RequestKey,
    validation: Validation,
    estimate: CapEstimate | None,
    truncated_cap: int,
    carrier: Carrier,
) -> AttemptPlan:
    """`truncated_cap` is the cap at which the route's latest call was truncated while reasoning, or 0."""
    plan = AttemptPlan(context, key, validation, estimate, key.cap)
    rules, policy_limit = context.rules, get_policy_limit(context, key.cap)
    can_retry = carrier != "socket" and can_retry_truncation(context, key)
    margin = 1 if can_retry else _NO_RETRY_MARGIN
    if key.cap is None:
        if estimate and rules.headroom == "fit" and policy_limit.tokens >= MIN_CAP:
            min_cap = MIN_CAP if rules.headroom_factor else _MIN_FITTED_CAP
            cap = max(estimate.recommended_cap, min_cap if estimate.is_reliable else DEFAULT_CAP) * margin
            return limit_cap(describe_cap(plan._replace(cap=cap)), policy_limit)
        if rules.max_cap:
            cap = min(rules.max_cap, context.model.max_output_tokens or rules.max_cap)
            plan = plan._replace(cap=cap, limited_by="the route's max_cap")
        return describe_cap(plan)

    hard_limit = NO_LIMIT.tighten_limit(rules.max_cap, "the route's max_cap")
    if rules.on_invalid != "warn" and context.model.is_verified("max_output_tokens"):
        hard_limit = hard_limit.tighten_limit(
            context.model.max_output_tokens, f"the output limit of {context.target.model}"
        )
    if key.cap > hard_limit.tokens:
        return describe_cap(plan._replace(cap=hard_limit.tokens, limited_by=hard_limit.reason))
    if estimate is None or rules.headroom == "off" or key.cap == hard_limit.tokens:
        return describe_cap(plan)

    # If a retry is cheap, the first truncation is the evidence. Otherwise the estimate's uncertainty counts too.
    cap = estimate.recommended_cap * margin if estimate.is_near_cap or not can_retry or carrier == "batch" else 0
    if truncated_cap and not (estimate.is_often_truncated and estimate.is_reliable):
        cap = max(cap, DEFAULT_CAP, min(truncated_cap * RETRY_GROWTH, MAX_EXPLORATORY_CAP))
    return limit_cap(describe_cap(plan._replace(cap=max(cap, key.cap), base_cap=key.cap)), policy_limit)
