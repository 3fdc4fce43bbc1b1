"""Updates the shared estimates from each attempt: response lengths, throughput, rate limits and capabilities."""

import time
from collections.abc import Mapping

from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import ParsedResponse
from reasoning_guard.guard.guard import Guard
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.server_limits import RATE_WINDOW_S, RateLimitStatus, ServerLimits, parse_rate_limit
lazy from reasoning_guard.call.error_parser import NO_CONTINUATION, parse_token_rate_limit

_TOKEN_UNITS = ("tokens", "project-tokens")


def learn_from_headers(server: ServerLimits, plan: AttemptPlan, headers: Mapping[str, str]) -> None:
    if status := parse_rate_limit(headers, _TOKEN_UNITS):
        server.token_rate = status
        # A fixed window also looks unused each time it starts, so headers close only a breaker that opened once.
        if status.used_fraction < 0.5 and server.rate_breaker.cooldown_s <= RATE_WINDOW_S:
            server.rate_breaker.is_closed = True
    if plan.context.rules.shadow:
        statuses = (status, parse_rate_limit(headers, ("requests",)))
        server.has_stated_rate_limit = any(status and status.limit for status in statuses)
        if any(status and status.used_fraction > 0.5 for status in statuses):
            server.shadow_breaker.pause_requests()


def learn_from_failure(server: ServerLimits, plan: AttemptPlan, failure: RequestFailure) -> None:
    if failure.status == 429:
        if time.monotonic() < server.last_shadow_at + RATE_WINDOW_S:
            server.shadow_breaker.record_failure()
        server.shadow_breaker.pause_requests()
    if failure.may_be_token_rate:
        status = parse_rate_limit(failure.headers, _TOKEN_UNITS)
        if status is None and (limit := parse_token_rate_limit(failure)):
            status = RateLimitStatus(limit, limit, time.monotonic())
        server.token_rate = status or server.token_rate
        is_usual_size = not plan.is_increased or (plan.cap or 0) <= server.max_accepted_cap
        if is_usual_size and server.has_recent_increase:
            server.rate_breaker.record_failure()
    elif failure.is_too_slow and not plan.is_increased and failure.resent_at is None:
        # A timeout that persists at the caller's own cap was not caused by an increase.
        server.timeout_breakers.pop(plan.context.target.route, None)


def learn_from_response(guard: Guard, server: ServerLimits, response: ParsedResponse) -> None:
    plan, usage = response.plan, response.summary.billed.usage
    if plan.cap:
        server.record_accepted_cap(plan.cap, usage.input_tokens or 0)
    if response.elapsed_s and usage.output_tokens:
        # A stream is timed to its first output, since the rest depends on how fast it is read.
        tokens = (plan.key.streams and response.reasoning_length) or usage.output_tokens // plan.key.choices
        server.throughput[plan.key.streams].record_response(tokens, response.elapsed_s)
    if plan.recovery and plan.recovery.prefix and not response.is_continuation and response.outcome != "failed":
        guard.shared.add_override(plan.context.target, NO_CONTINUATION.override)
    if plan.recovery and plan.recovery.was_uncapped and plan.purpose == "recover":
        if (response.usage.output_tokens or 0) // plan.key.choices > plan.recovery.truncated_cap:
            guard.shared.add_override(plan.context.target, CapabilityOverride(default_cap=plan.recovery.truncated_cap))
        elif response.truncation == "context":
            guard.shared.add_override(plan.context.target, CapabilityOverride(has_fixed_cap=True))
    if response.verification:
        known, override = plan.context.override, response.verification.override
        if known.merge_override(override) != known:
            guard.shared.add_override(plan.context.target, override)
    if response.truncation == "loop":
        server.looped_routes.put(plan.context.target.route, None)
    if response.is_reasoning and plan.estimate is None:
        guard.shared.add_reasoning_model(plan.context.target)


def record_lengths(guard: Guard, response: ParsedResponse) -> None:
    """Add a call's last response to its route's histories. A call counts once, however many attempts it took."""
    validation, truncated_cap = response.plan.validation, response.truncation == "cap" and response.plan.cumulative_cap
    outputs = guard.store.get_history(validation.output_history)
    reasoning = guard.store.get_samples(validation.reasoning_history)
    if response.required_cap:
        outputs.add(response.required_cap)
    elif limiting_cap := truncated_cap or (response.reasoning_length is not None and response.plan.key.cap):
        outputs.add(limiting_cap, is_truncated=True)
    if response.reasoning_length is not None:
        reasoning.add(response.reasoning_length)
    elif truncated_cap and not response.visible_tokens:
        reasoning.add(truncated_cap, is_truncated=True)
