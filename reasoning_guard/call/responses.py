"""Parses a response: how it ended, what it cost, and what it shows of the cap that its route needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reasoning_guard.apis.base import Content, ResponseSummary
from reasoning_guard.apis.continuation import ContinuationPrefix
from reasoning_guard.apis.repetition import Loop, find_any_loop, find_trailing_loop
from reasoning_guard.apis.usage import format_output_usage
from reasoning_guard.apis.wire import Json, as_object, is_json
from reasoning_guard.bounded import bound_label
from reasoning_guard.call.classification import (
    MonitoredStream,
    find_labelled_truncation,
    find_visible_loop,
    has_incomplete_json,
    lacks_answer,
)
from reasoning_guard.call.failures import RequestFailure, parse_embedded_error
from reasoning_guard.call.reasoning_count import (
    Verification,
    count_stopped_stream,
    measure_texts,
    move_leaked_reasoning,
    split_output,
    verify_control,
)
from reasoning_guard.preflight.plan import BUDGET_REASON, AttemptPlan
from reasoning_guard.preflight.reasoning import NO_CONTROL
from reasoning_guard.pricing.cost import BATCH, NO_USAGE_COST, Cost, compute_cost
from reasoning_guard.registry.host_facts import Ending
from reasoning_guard.reports import Outcome, TruncationCause, Usage
lazy from reasoning_guard.call.error_parser import is_effort_refusal

_CHARS_PER_TOKEN = 4
_OUTCOMES: dict[Ending, Outcome] = {
    "finished": "completed",
    "steered": "completed",
    "filtered": "filtered",
    "failed": "failed",
    "abandoned": "abandoned",
    "pending": "pending",
}


@dataclass(slots=True, eq=False)
class ParsedResponse:
    """The parser fills the first group of fields and the transport the second, before the state machine reads it."""

    plan: AttemptPlan
    summary: ResponseSummary
    outcome: Outcome
    is_reasoning: bool
    usage: Usage
    """Of the whole response. `summary.billed` is this attempt's part."""
    truncation: TruncationCause | None = None
    contents: Sequence[Content] = ()
    """Kept only if the response is incomplete."""
    is_continuation: bool = False
    was_stopped: bool = False
    """The guard closed its stream."""
    reasoning_loop: Loop | None = None
    verification: Verification | None = None
    required_cap: int | None = None
    """The cap, per choice, at which the caller gets all that they asked for. `None` if that is not shown."""
    reasoning_length: int | None = None
    """Per choice. `None` unless the reasoning finished."""
    visible_tokens: int = 0
    """Set only if the response is truncated."""
    cost: Cost = NO_USAGE_COST
    own_usage: Json | None = None
    """This attempt's `usage` as the server wrote it, or an estimate of its output if the guard stopped it."""

    handle: Any = None
    """The transport's own object for this response."""
    request_id: str | None = None
    elapsed_s: float | None = None
    """`None` if it does not show the server's throughput."""
    sdk_error: BaseException | None = None
    """What the SDK raises on this response."""
    error_name: str | None = None
    is_final: bool = False
    """The caller has seen part of it, so no earlier response can be returned in its place."""
    has_shown_text: bool = False

    attempt_index: int = -1
    """Set when the state machine records it."""

    @property
    def needs_recovery(self) -> bool:
        """A call that does not reason keeps truncated prose, even none, as it does with the SDK alone."""
        if self.truncation is None:
            return False
        is_broken = any(c.has_partial_call or has_incomplete_json(self.plan, c) for c in self.contents)
        return self.is_reasoning or is_broken or not self.shows_length or self.plan.limited_by == BUDGET_REASON

    @property
    def shows_length(self) -> bool:
        """Whether it says anything of the cap that its route needs."""
        return self.truncation not in ("loop", "reasoning_limit", "no_answer") and self.reasoning_loop is None

    @property
    def reached_cap(self) -> int:
        """The cap that truncated the whole response, which the server chose if none was sent."""
        return self.plan.cumulative_cap or (self.usage.output_tokens or 0) // self.summary.choices


type AttemptResult = ParsedResponse | RequestFailure


def parse_response(
    plan: AttemptPlan, data: Json, request: Json, stream: MonitoredStream | None = None
) -> ParsedResponse:
    """A continuation is parsed as the whole response that it completes."""
    context = plan.context
    api, dialect = context.api, context.dialect
    summary = api.parse_response(data, dialect)
    whole_usage, prefix = None, plan.recovery and plan.recovery.prefix
    if (
        prefix
        and summary.ending not in ("failed", "pending")
        and (joined := api.join_continuation(data, prefix, dialect))
    ):
        whole = api.parse_response(joined, dialect)
        summary, whole_usage = whole._replace(billed=summary.billed), whole.billed.usage

    stop, usage, has_limit = stream and stream.stop, summary.billed.usage, plan.validation.control.limit
    truncation = stop or find_labelled_truncation(plan, summary)
    is_unknown = plan.estimate is None and context.reasons_within_cap is None and not plan.key.is_prewarm
    is_uncounted = summary.shows_thinking and usage.reasoning_tokens is None
    may_lack_answer = summary.is_empty or summary.has_calls or plan.key.requests_json
    contents, text, has_leaked = [], None, False
    if truncation or is_unknown or is_uncounted or may_lack_answer or has_limit:
        text = stream.read_text() if stream else None
        if has_limit and summary.shows_thinking:
            summary, has_leaked = move_leaked_reasoning(plan, summary, text)
        contents = context.read_contents(summary.data)
        if text and len(contents) == 1:
            contents = [text.complete_content(contents[0])]
    if stop or is_uncounted:
        sizes = measure_texts(plan, contents, text, is_continuation=whole_usage is not None and not stop)
        usage = count_stopped_stream(*sizes) if stop else split_output(usage, contents, *sizes)
        summary = summary._replace(billed=summary.billed._replace(usage=usage))
    if not truncation and may_lack_answer and lacks_answer(plan, summary, contents):
        truncation = "no_answer"

    is_reasoning = _shows_reasoning(plan, summary, truncation, contents) if is_unknown else plan.estimate is not None
    outcome = _OUTCOMES.get(summary.ending, "truncated")
    response = ParsedResponse(plan, summary, outcome, is_reasoning, whole_usage or usage, truncation)
    response.is_continuation, response.was_stopped = whole_usage is not None, bool(stop)
    if outcome == "failed":
        response.error_name = bound_label(as_object(data.get("error")).get("code"))
    response.own_usage = format_output_usage(usage, api.usage_names) if stop else as_object(data.get("usage"))
    if plan.validation.control != NO_CONTROL and (summary.shows_thinking or not truncation):
        # Some servers count all of a truncated response as reasoning, so only its text is evidence.
        response.verification = verify_control(plan, usage, contents, has_leaked=has_leaked)
    if truncation:
        response.contents, response.reasoning_loop = contents, text and text.loop
        _classify_output(response, request)
    elif summary.shows_thinking and not stream and _is_unusually_long(response):
        response.reasoning_loop = find_any_loop("".join(each.thinking for each in context.read_contents(summary.data)))
    if is_reasoning and response.shows_length:
        _measure_lengths(response)
    return response


def price_response(response: ParsedResponse, served_model: str | None) -> Cost:
    data, window = response.summary.data, response.plan.key.completion_window
    tier = BATCH if window == BATCH else data.get("service_tier")
    tariff = response.plan.context.prices.get_tariff(served=served_model or data.get("model"), tier=tier)
    if response.was_stopped and tariff:  # it has an estimated cost instead
        return Cost(None, partial=True)
    return compute_cost(response.summary.billed, tariff, window)


def parse_failure(plan: AttemptPlan, failure: RequestFailure) -> AttemptResult:
    """Some servers report an empty, truncated response as a 400."""
    failure = failure.apply_dialect(plan.context.host)
    if not failure.is_cap_spent:
        return failure
    may_reason = plan.context.reasons_within_cap is None and not plan.validation.is_off
    return ParsedResponse(
        plan,
        ResponseSummary({}, "length", "length"),
        "empty",
        is_reasoning=plan.estimate is not None or may_reason,
        usage=Usage(),
        truncation="cap",
        request_id=failure.headers.get("x-request-id"),
        sdk_error=failure.error,
        error_name=failure.name,
    )


def find_embedded_error(response: ParsedResponse) -> RequestFailure | None:
    """Return the error of a 200 that has no output, and so is as free as the status that it stands for."""
    data = response.summary.data
    error = as_object(data.get("error")) if response.outcome == "failed" else None
    has_output = response.summary.billed.usage.output_tokens or data.get("output")
    if not error or has_output:
        return None
    failure = parse_embedded_error(error)
    return failure if (failure.status or 0) < 500 or is_effort_refusal(response.plan, failure) else None


def is_improvement(later: ParsedResponse, earlier: ParsedResponse) -> bool:
    """Whether a retry's response is at least as good as one that has been paid for."""
    is_readable = later.outcome != "failed" and bool(later.summary.data)
    return is_readable and _score_response(later) >= _score_response(earlier)


def is_empty_continuation(response: ParsedResponse, prefix: ContinuationPrefix) -> bool:
    """Some chat templates close the message that was sent back, and the model then stops at once."""
    summary, context = response.summary, response.plan.context
    if summary.ending != "finished" or (summary.billed.usage.output_tokens or 0) > 2 or response.truncation == "cap":
        return False
    whole = context.api.parse_output(summary.data, context.dialect)
    return whole is not None and whole.text.strip() in ("", prefix.sent.text.strip())


def _classify_output(response: ParsedResponse, request: Json) -> None:
    """Look for a loop in an incomplete response, and decide whether the caller can use what it holds."""
    plan, contents = response.plan, response.contents
    if response.truncation in ("cap", "context") and len(contents) == 1 and plan.context.rules.stop_loops:
        (content,) = contents
        if content.last_arguments or content.text or content.calls:
            loop = find_visible_loop(plan, content, request)
        else:
            loop = response.reasoning_loop = find_trailing_loop(content.thinking, is_visible=False)
        response.truncation = "loop" if loop else response.truncation
    usable = [content for content in contents if content.is_usable and not has_incomplete_json(plan, content)]
    if response.truncation == "loop":  # only whitespace after a whole JSON value loses nothing
        usable = [content for content in usable if plan.key.requests_json and is_json(content.text)]
    is_usable = usable and not any(content.has_partial_call for content in contents)
    response.outcome = "truncated" if is_usable else "empty"


def _is_unusually_long(response: ParsedResponse) -> bool:
    """Only such a response could distort its route's history with a loop that it recovered from."""
    estimate = response.plan.estimate
    return response.plan.context.rules.stop_loops and (response.usage.output_tokens or 0) > (
        (estimate and estimate.p95) or 0
    )


def _measure_lengths(response: ParsedResponse) -> None:
    plan, summary = response.plan, response.summary
    output, reasoning, caller_cap = response.usage.output_tokens, response.usage.reasoning_tokens, plan.key.cap
    if response.truncation:
        response.visible_tokens = visible = _count_visible_tokens(response, response.contents)
        if output and visible and response.truncation == "cap" and summary.choices == 1:
            response.reasoning_length = reasoning = max(output - visible, 0)
            # The caller's cap would have given no text, and this response has as much text as that cap allows.
            if caller_cap and response.outcome == "truncated" and min(reasoning, visible) >= caller_cap:
                response.required_cap = reasoning + caller_cap
    elif output and summary.ending == "finished":
        if not reasoning:  # some servers do not count it, and some report 0
            reasoning = max(output - _count_visible_tokens(response, plan.context.read_contents(summary.data)), 0)
        if summary.choices > 1 and plan.context.host.usage_covers_all_choices:
            # Usage sums the choices. The longest is seldom twice their mean, but only the mean proves a cap too low.
            mean = output // summary.choices
            limit = caller_cap if caller_cap and mean <= caller_cap else plan.cap or output
            output, reasoning = min(2 * mean, limit), min(2 * reasoning // summary.choices, limit)
        response.required_cap, response.reasoning_length = output, reasoning
        if caller_cap and output - reasoning > caller_cap:  # an increase let the text pass the caller's limit
            response.required_cap = reasoning + caller_cap if reasoning >= caller_cap else None


def _shows_reasoning(
    plan: AttemptPlan, summary: ResponseSummary, truncation: TruncationCause | None, contents: Sequence[Content]
) -> bool:
    if plan.validation.is_off:
        # A truncated response's counts are unreliable, but a server that ignores the effort shows its reasoning.
        return any(content.thinking.strip() for content in contents)
    if summary.billed.usage.reasoning_tokens or any(content.has_reasoning for content in contents):
        return True
    # A cap that was spent with no visible output went on hidden tokens.
    return truncation == "cap" and not any(content.text or content.has_partial_call for content in contents)


def _count_visible_tokens(response: ParsedResponse, contents: Sequence[Content]) -> int:
    usage, char_count = response.usage, max((content.visible_chars for content in contents), default=0)
    if not (usage.reasoning_tokens and usage.output_tokens and response.summary.choices == 1):
        return char_count // _CHARS_PER_TOKEN
    counted = usage.output_tokens - usage.reasoning_tokens
    # A truncated response's split is unreliable, but no token is shorter than a character. A stream's text is not kept.
    return counted if response.plan.key.streams and char_count else min(counted, char_count)


def _score_response(response: ParsedResponse) -> tuple[bool, int, int]:
    if response.outcome not in ("completed", "truncated"):
        return False, 0, 0
    usable = [content for content in response.plan.context.read_contents(response.summary.data) if content.is_usable]
    is_complete = response.outcome == "completed" and bool(usable)
    return is_complete, len(usable), sum(len(content.text.strip()) + len(content.calls) for content in usable)
