"""Derives a reasoning count from the reasoning text, and checks a count against the limit that was in force."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reasoning_guard.apis.base import Content, ResponseSummary
from reasoning_guard.apis.continuation import PartialOutput
from reasoning_guard.apis.thinking import split_text
from reasoning_guard.apis.token_estimate import estimate_tokens
from reasoning_guard.call.classification import StreamText
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.reasoning import STREAM
from reasoning_guard.reports import Change, Usage

_ANSWER_MARKUP_TOKENS = 3
"""The markers around the reasoning and the end of the sequence, which no text shows."""
_CALL_MARKUP_TOKENS = 15
_MAX_SCALE = 1.5
"""If the output is this much longer than its text, the rest is reasoning that was not shown."""
_LIMIT_TOLERANCE, _LIMIT_MARGIN_TOKENS = 1.15, 32
"""For a server's closing phrase, and for the error of an estimate."""
_MAX_OFF_TOKENS = 8


class Verification(NamedTuple):
    """What a response shows of the control that was meant to limit it."""

    notice: Change | None
    override: CapabilityOverride


def measure_texts(
    plan: AttemptPlan, contents: Sequence[Content], stream: StreamText | None, *, is_continuation: bool
) -> tuple[float, float]:
    """Estimate the tokens in the reasoning and in the answer that this attempt generated."""
    if stream and not is_continuation and (stream.thinking_tokens or not any(c.thinking for c in contents)):
        return stream.thinking_tokens, stream.visible_tokens
    thinking = sum(estimate_tokens(content.thinking) for content in contents)
    visible = sum(estimate_tokens(text) for c in contents for text in (c.text, *(call[1] for call in c.calls)))
    if is_continuation and plan.recovery and (prefix := plan.recovery.prefix):
        inline_thinking, text = split_text(prefix.sent.text, plan.context.dialect)
        thinking -= estimate_tokens(prefix.sent.thinking + inline_thinking)
        visible -= estimate_tokens(text)
    return max(thinking, 0), max(visible, 0)


def count_stopped_stream(thinking: float, visible: float) -> Usage:
    return Usage(
        None, round(thinking + visible), round(thinking), reasoning_is_estimated=True, output_is_estimated=True
    )


def split_output(usage: Usage, contents: Sequence[Content], thinking: float, visible: float) -> Usage:
    """Divide the server's count of the output in the ratio of the two estimates."""
    if not usage.output_tokens:
        return usage
    visible += sum(_ANSWER_MARKUP_TOKENS * c.is_usable + _CALL_MARKUP_TOKENS * len(c.calls) for c in contents)
    scale = min(usage.output_tokens / (thinking + visible or 1), _MAX_SCALE)
    return replace(usage, reasoning_tokens=round(usage.output_tokens - visible * scale), reasoning_is_estimated=True)


def move_leaked_reasoning(
    plan: AttemptPlan, summary: ResponseSummary, stream: StreamText | None
) -> tuple[ResponseSummary, bool]:
    """After a bare budget, a model may reason on in its answer and close that with a second marker."""
    api, dialect = plan.context.api, plan.context.dialect
    control, output = plan.validation.control, api.parse_output(summary.data, dialect)
    if not (output and output.thinking) or STREAM in control.controls:
        return summary, False
    thinking_tokens = stream.thinking_tokens if stream else estimate_tokens(output.thinking)
    if thinking_tokens * _MAX_SCALE < (control.limit or 0):  # the budget was not reached, so a marker is only text
        return summary, False
    leaked, answer = split_text(max(output.text, stream.text if stream else "", key=len), dialect)
    if leaked and not plan.key.streams:
        moved = PartialOutput(f"{output.thinking}\n{leaked}", answer)
        summary = summary._replace(data=api.replace_output(summary.data, moved, dialect), is_empty=not answer)
    return summary, bool(leaked)


def verify_control(
    plan: AttemptPlan, usage: Usage, contents: Sequence[Content], *, has_leaked: bool
) -> Verification | None:
    context, control, tokens = plan.context, plan.validation.control, usage.reasoning_tokens
    if tokens is None and STREAM in control.controls:  # reasoning that is neither counted nor shown
        tokens = (usage.output_tokens or 0) - 2 * round(measure_texts(plan, contents, None, is_continuation=False)[1])
    if (tokens := (tokens or 0) // plan.key.choices) <= _MAX_OFF_TOKENS:
        return None
    if control.awaits_evidence:
        override = CapabilityOverride(thinks_by_default=True)
    else:
        override = CapabilityOverride(is_reasoning=True, ignored_controls=control.controls - {STREAM})
    limit = control.limit
    if limit is None or not (has_leaked or tokens > (limit and limit * _LIMIT_TOLERANCE + _LIMIT_MARGIN_TOKENS)):
        return Verification(None, override) if control.awaits_evidence else None
    evidence = "reasoned in its answer" if has_leaked else f"reasoned for {tokens:,} tokens"
    expected = f"a limit of {limit:,}" if limit else "reasoning being switched off"
    sent = f" by {' and '.join(sorted(control.controls))}" if control.controls - {STREAM} else ""
    param = "max_reasoning_tokens" if limit == context.rules.max_reasoning_tokens else context.api.effort_param
    message = f"{context.target.model} {evidence} despite {expected}{sent}"
    return Verification(Change("effort_ignored", param, limit, tokens, message, applied=False), override)
