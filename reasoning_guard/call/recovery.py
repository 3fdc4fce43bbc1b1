"""What follows an incomplete response: the remedies that fit its cause, and else an error that names it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from reasoning_guard.apis.continuation import ContinuationPrefix, PartialOutput
from reasoning_guard.apis.thinking import find_marked_block
from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.call.responses import ParsedResponse
from reasoning_guard.history import DEFAULT_CAP, CapEstimate
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.first_attempt import MAX_EXPLORATORY_CAP, RETRY_GROWTH, get_policy_limit
from reasoning_guard.preflight.plan import (
    BUDGET_REASON,
    MIN_CAP,
    TIMEOUT_REASON,
    AttemptPlan,
    Recovery,
    describe_cap,
    limit_cap,
)
from reasoning_guard.preflight.reasoning import CLOSING_PHRASE
from reasoning_guard.preflight.validation import validate_request
from reasoning_guard.registry.facts import EFFORTS, RANK
from reasoning_guard.reports import Attempt, CallReport, Change, TruncationCause

_PER_TOKEN_OUTPUT = ("logprobs", "top_logprobs", "include")
_MAX_QUOTED_REASONING_CHARS = 4000
_ANSWER_NOW = "Time is up. Do not think any further: give your best final answer now, in the form asked for."


class Remedy(NamedTuple):
    """A forced answer can follow any of them. See `may_force_answer`."""

    retry: Literal["increase", "resample"] | None
    """`increase` sends a higher cap, and continues the response where the server can."""
    problem: str
    fix: str | None = None


REMEDIES: dict[TruncationCause, Remedy] = {
    "cap": Remedy("increase", "was truncated by {cap}"),
    "context": Remedy(None, "was truncated by the context window", "shorten the input"),
    "loop": Remedy("resample", "fell into a repetition loop", "raise the temperature or a repetition penalty"),
    "reasoning_limit": Remedy(None, "reached its reasoning limit", "raise max_reasoning_tokens"),
    "no_answer": Remedy("resample", "ended its response ({reason}){position}"),
    "other": Remedy(None, "was truncated by the server ({reason})"),
}


def find_retry_obstacle(truncated: ParsedResponse, retry_count: int) -> str | None:
    """Return why the retry that fits this response's cause would not help, if it would not."""
    plan, retry = truncated.plan, REMEDIES[truncated.truncation or "other"].retry
    if retry == "resample":
        if truncated.outcome == "truncated":
            return "its output is usable"
        if truncated.reasoning_loop and ("temperature", 0) in plan.key.settings:
            return "at temperature 0 a new sample would repeat the loop"
    elif obstacle := "a larger cap cannot help" if retry is None else _find_increase_obstacle(truncated):
        return obstacle
    return "truncation_retries is spent" if retry_count >= plan.context.rules.truncation_retries else None


def _find_increase_obstacle(truncated: ParsedResponse) -> str | None:
    plan, context, cap = truncated.plan, truncated.plan.context, truncated.reached_cap
    own_cap = plan.key.own_cap
    is_budgets_cap = plan.limited_by == BUDGET_REASON and plan.key.cap is None
    if not truncated.is_reasoning and plan.cap is not None and not (plan.key.has_implied_cap or is_budgets_cap):
        return "the call does not reason"
    if plan.cap is None and (context.host.reports_cuts or context.override.has_fixed_cap or not cap):
        return "a larger cap cannot help"
    if own_cap is not None and truncated.visible_tokens >= own_cap:
        return "the visible text alone passed the caller's cap"
    is_mostly_text = truncated.visible_tokens > (truncated.reasoning_length or cap - truncated.visible_tokens)
    if (plan.key.cap is not None or plan.cap is None) and truncated.outcome == "truncated" and is_mostly_text:
        return "visible text, not reasoning, used most of the cap"
    return None


def may_force_answer(truncated: ParsedResponse) -> bool:
    rules = truncated.plan.context.rules
    is_recovered_loop = truncated.reasoning_loop is not None and rules.truncation_retries > 0
    return (
        truncated.truncation == "reasoning_limit"
        or is_recovered_loop
        or (rules.force_answer and truncated.is_reasoning)
    )


def plan_retry(
    context: RouteContext,
    truncated: ParsedResponse,
    request: Json,
    estimate: CapEstimate,
    prefix: ContinuationPrefix | None,
) -> AttemptPlan:
    if REMEDIES[truncated.truncation or "other"].retry == "resample":
        return _plan_resample(context, truncated, request, estimate)
    earlier, recovery = truncated.plan, _build_recovery(context, truncated, request, prefix)
    cap = max(recovery.truncated_cap * RETRY_GROWTH, estimate.recommended_cap if estimate.p95 else 0)
    if truncated.reasoning_length is not None and earlier.key.own_cap is not None:
        # The reasoning finished, so its length is known. A new sample may reason for longer; a continuation cannot.
        cap = earlier.key.own_cap + truncated.reasoning_length * (1 if prefix else 2)
    elif estimate.is_often_truncated:
        cap = max(cap, min(recovery.truncated_cap * 2 * RETRY_GROWTH, MAX_EXPLORATORY_CAP))
    else:
        cap = max(cap, MAX_EXPLORATORY_CAP)
    cap = max(cap - recovery.carried_tokens, MIN_CAP)
    validation = earlier.validation
    if prefix and (reasoning_limit := validation.control.limit):  # the limit is on the whole response
        remaining = max(reasoning_limit - (truncated.summary.billed.usage.output_tokens or 0), 1)
        validation = replace(validate_request(context, earlier.key, max_reasoning_tokens=remaining), changes=())
    own_estimate = estimate if truncated.is_reasoning else None
    plan = AttemptPlan(context, earlier.key, validation, own_estimate, cap, (), "recover", recovery, base_cap=0)
    limit = get_policy_limit(context, earlier.key.cap)
    return limit_cap(describe_cap(plan), limit._replace(tokens=limit.tokens - recovery.carried_tokens))


def _plan_resample(
    context: RouteContext, truncated: ParsedResponse, request: Json, estimate: CapEstimate
) -> AttemptPlan:
    earlier, recovery = truncated.plan, _build_recovery(context, truncated, request, None)
    cap = earlier.cumulative_cap or _choose_bounding_cap(context, estimate)
    message = f"{_describe_problem(truncated, 'the model')}, so the request was sent again"
    change = Change("resampled", context.api.cap_names[0], earlier.cumulative_cap, cap, message)
    own_estimate = estimate if truncated.is_reasoning else None
    return AttemptPlan(context, earlier.key, earlier.validation, own_estimate, cap, (change,), "resample", recovery, 0)


def _choose_bounding_cap(context: RouteContext, estimate: CapEstimate | None) -> int:
    """The token bucket can bound only an attempt that has a cap."""
    return min(max(estimate.recommended_cap if estimate else 0, DEFAULT_CAP), context.max_output_tokens)


def plan_forced_answer(
    context: RouteContext,
    truncated: ParsedResponse,
    request: Json,
    prefix: ContinuationPrefix | None,
    attempts: Sequence[Attempt],
) -> AttemptPlan | None:
    """Budget forcing (Muennighoff et al., 2025). Return `None` once the server has rejected every way to ask."""
    earlier, api, truncation = truncated.plan, context.api, truncated.truncation
    key, validation = earlier.key, earlier.validation
    loop_length = truncated.reasoning_loop.length if truncated.reasoning_loop else 0
    prefix = _close_reasoning(context, prefix, loop_length) if prefix and truncation != "context" else None
    rejected_efforts = [a.effort for a in attempts if a.purpose == "force" and not a.carried_tokens]
    message = f"{_describe_problem(truncated, 'the model')}, so the answer was forced"
    # The server closes the reasoning block itself, which leaves half of the cap for the answer.
    budget = (
        (truncated.usage.output_tokens or 0) // 2 if truncation in ("cap", "context") and not rejected_efforts else 0
    )
    budgeted = validate_request(context, key, max_reasoning_tokens=budget) if budget and not prefix else None
    if prefix:
        change = Change("answer_forced", "continuation", None, None, f"{message} by closing its reasoning")
    elif truncated.has_shown_text:
        return None
    elif budgeted and (path := context.host.thinking_budget) and path in budgeted.control.controls:
        validation, change = replace(budgeted, changes=()), Change("answer_forced", path, None, budget, message)
    else:
        lower_efforts = list_lower_efforts(context, earlier)
        effort = next((effort for effort in lower_efforts if effort not in rejected_efforts), None)
        if effort is None and validation.effort in rejected_efforts:
            return None
        reasoning = truncated.contents[0].thinking if truncated.contents and truncation != "context" else ""
        reasoning = reasoning[: len(reasoning) - loop_length]
        reasoning = reasoning if truncation == "reasoning_limit" else reasoning[-_MAX_QUOTED_REASONING_CHARS:]
        quote = f"Your reasoning so far:\n{reasoning}\n\n" if reasoning else ""
        request, before = api.append_message(request, quote + _ANSWER_NOW), validation.named_effort
        change = Change("answer_forced", api.effort_param, before, effort or before, message)
        key = context.describe_request(request, streams=key.streams)
        rules = {"effort": effort, "min_effort": None, "max_effort": effort, "allow_pro": True} if effort else {}
        validation = replace(validate_request(context, key, **rules), changes=())
        if validation.refusal:
            return None
    # An attempt that the route asked for always gets the caller's cap. Any other draws on the token bucket.
    cap, base_cap = earlier.cumulative_cap, key.cap
    if truncation == "reasoning_limit":  # any increase was for reasoning, which is over
        cap = min(filter(None, (key.cap, cap)), default=None)
    elif truncation == "loop" and not context.rules.force_answer:
        cap, base_cap = cap or _choose_bounding_cap(context, None), 0
    recovery = _build_recovery(context, truncated, request, prefix)
    return AttemptPlan(context, key, validation, earlier.estimate, cap, (change,), "force", recovery, base_cap)


def list_lower_efforts(context: RouteContext, plan: AttemptPlan) -> list[str]:
    """Return the efforts that the model may accept below the one in force, lowest first."""
    if plan.key.is_persistent:
        return []
    supported = EFFORTS if context.capabilities.efforts is None else context.capabilities.efforts
    current_rank = RANK.get(plan.validation.effort, RANK["medium"])
    return sorted((effort for effort in supported if RANK[effort] < current_rank), key=RANK.__getitem__)


def find_prefix(context: RouteContext, truncated: ParsedResponse, request: Json) -> ContinuationPrefix | None:
    """Return the output that the server can continue from, or `None` if only a new response will do."""
    continuation, api, data, key = context.continuation, context.api, truncated.summary.data, truncated.plan.key
    if continuation is None or any(name in _PER_TOKEN_OUTPUT and value for name, value in key.settings):
        return None
    messages = api.get_messages(request)
    if not isinstance(messages, list | tuple) or not messages or as_object(messages[-1]).get("role") == "assistant":
        return None  # the caller has prefilled the response
    output = api.parse_output(data, context.dialect)
    if output and truncated.contents[0].text.strip() and api.requests_json(request) and not continuation.keeps_format:
        # The server would restart its grammar, so only the reasoning is kept, and a stream cannot continue.
        output = None if key.streams else PartialOutput(thinking=output.thinking)
    # Without the reasoning, a new response could not be told from the rest of this one.
    if not output or not (output.thinking.strip() or find_marked_block(output.text, context.dialect)):
        return None
    return ContinuationPrefix(written=output, sent=output, usage=as_object(data.get("usage")))


def _build_recovery(
    context: RouteContext, truncated: ParsedResponse, request: Json, prefix: ContinuationPrefix | None
) -> Recovery:
    truncated_cap, carried_tokens = truncated.reached_cap, 0
    if prefix and (continuation := context.continuation):
        output = prefix.sent
        if (
            continuation.thinking_field
            and not output.thinking
            and (block := find_marked_block(output.text, context.dialect))
        ):
            output = PartialOutput(block[0], block[2])  # the chat template writes the markers itself
        request = context.api.append_prefix(request, output, continuation)
        carried_tokens = truncated.usage.output_tokens or truncated_cap or 1
    return Recovery(
        truncated_cap=truncated_cap,
        input_tokens=truncated.usage.input_tokens,
        has_usable_output=truncated.outcome == "truncated",
        prefix=prefix,
        carried_tokens=carried_tokens,
        request=request,
        was_uncapped=truncated.plan.cap is None,
        follows_reasoning_loop=truncated.reasoning_loop is not None,
    )


def _close_reasoning(context: RouteContext, prefix: ContinuationPrefix, loop_length: int) -> ContinuationPrefix | None:
    """Any text after the reasoning ends it. Reasoning that the server left in the text is closed by its marker."""
    reasoning, text = prefix.written
    if not text.strip():
        return prefix._replace(
            sent=PartialOutput(reasoning[: len(reasoning) - loop_length] + CLOSING_PHRASE, text or "\n")
        )
    if (block := find_marked_block(text, context.dialect)) and (closer := block[1]) not in text:
        return prefix._replace(sent=PartialOutput(reasoning, f"{text}{CLOSING_PHRASE}{closer}\n"))
    return None


def describe_truncation(response: ParsedResponse, report: CallReport) -> str | None:
    """Return `None` unless the route's `raise_on` makes this response an error."""
    context = response.plan.context
    if not response.needs_recovery or context.raise_on not in ("truncated", response.outcome):
        return None
    position = "before any usable output" if response.outcome == "empty" else "before it was finished"
    details = f"route {context.target.route!r}, effort {report.effort or 'default'}, {len(report.attempts)} sent"
    notes = [change.message for change in report.changes if change.cause in ("not_retried", "cap_undone")]
    note = f"Note: {notes[-1]}. " if notes else ""
    problem, fixes = _describe_problem(response, context.target.model), ", or ".join(_list_fixes(response))
    return f"{problem} {position} ({details}). {note}To fix it: {fixes}."


def describe_stop(response: ParsedResponse) -> Change:
    """For a response whose stream the guard closed."""
    tokens, is_loop = response.summary.billed.usage.output_tokens, response.truncation == "loop"
    message = f"{_describe_problem(response, 'the model')}, and was stopped after about {tokens:,} tokens"
    if is_loop:
        return Change("loop_stopped", "stop_loops", None, tokens, message)
    return Change("reasoning_limited", "max_reasoning_tokens", None, response.plan.validation.control.limit, message)


def describe_obstacle(response: ParsedResponse, reason: str) -> Change:
    plan = response.plan
    position = f" at {plan.cumulative_cap:,} tokens" if plan.cumulative_cap else ""
    problem = (
        f"a response was truncated{position}" if response.shows_length else _describe_problem(response, "the model")
    )
    message = f"{problem} and {'' if response.shows_length else 'was '}not retried: {reason}"
    return Change("not_retried", plan.context.api.cap_names[0], plan.cap, None, message, applied=False)


def _describe_problem(response: ParsedResponse, subject: str) -> str:
    cap, is_inside_json = response.plan.cumulative_cap, any(c.text or c.last_arguments for c in response.contents)
    problem = REMEDIES[response.truncation or "other"].problem.format(
        cap=f"the cap of {cap:,} tokens" if cap else "the server's own output limit",
        position=" inside its JSON or tool arguments" if is_inside_json else "",
        reason=f"{response.summary.reason!r:.60}" if response.summary.reason else "no finish reason",
    )
    return f"{subject} {problem}"


def _list_fixes(response: ParsedResponse) -> list[str]:
    plan = response.plan
    context, cap = plan.context, plan.cumulative_cap
    fixes = list(filter(None, [REMEDIES[response.truncation or "other"].fix]))
    if response.truncation == "cap" and plan.limited_by == TIMEOUT_REASON:
        fixes.append("raise the timeout, which is too short for a longer response")
    elif response.truncation == "cap" and plan.limited_by == BUDGET_REASON:
        fixes.append("raise the budget, which limited the cap")
    elif response.truncation == "cap" and cap and cap != context.model.max_output_tokens:
        fixes.append("raise max_cap" if cap == context.rules.max_cap else f"raise {context.api.cap_names[0]}")
    if response.truncation == "loop" and not response.reasoning_loop:
        fixes.append("set stop_loops = false if the repetition is intended")
    elif response.is_reasoning and response.truncation != "reasoning_limit":
        fixes += ["lower the effort"] if list_lower_efforts(context, plan) else []
        fixes += [] if may_force_answer(response) else ["set force_answer = true"]
    if response.truncation == "no_answer":
        fixes += ["send the request again", 'set raise_on = "never" to get such a response as it is']
    return fixes or ["simplify the task"]
