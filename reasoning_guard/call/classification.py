"""Decides why a response is incomplete, from its content as well as its labels. Every transport uses it."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from reasoning_guard.apis.base import Content, ResponseSummary
from reasoning_guard.apis.repetition import Loop, find_trailing_loop
from reasoning_guard.apis.thinking import extract_text
from reasoning_guard.apis.wire import Json, as_objects, is_incomplete_json
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.registry.host_facts import Ending
from reasoning_guard.reports import TruncationCause, Usage

_COUNT_TOLERANCE = 128
"""OpenAI counts reasoning in blocks, so a response that reached its cap can report somewhat less."""
_MIN_PROSE_LOOP_CHARS = 4000
_MIN_LOOP_CALLS = 10
_WORD = re.compile(r"[a-z0-9]+|[^\s.,;:!?\"'`]")
"""Each other character counts as a word, so that scripts without spaces are covered."""
_LABELLED_TRUNCATIONS: dict[Ending, TruncationCause] = {
    "context": "context",
    "loop": "loop",
    "interrupted": "no_answer",
}


class StreamText(NamedTuple):
    """What a stream carried, of which its parser keeps little. A very long text has lost its start."""

    thinking: str
    text: str
    last_arguments: str
    thinking_tokens: float
    visible_tokens: float
    """Both counts are estimates."""
    loop: Loop | None
    """The one in the reasoning that the guard closed the stream for."""

    def complete_content(self, content: Content) -> Content:
        has_text = content.text or not self.text.strip()  # or else it was commentary
        return content._replace(
            thinking=max(content.thinking, self.thinking, key=len),
            text=max(content.text, self.text, key=len) if has_text else content.text,
            last_arguments=content.last_arguments or self.last_arguments,
        )


class MonitoredStream(Protocol):
    stop: TruncationCause | None
    """Why the guard closed the stream, if it did."""

    def read_text(self) -> StreamText: ...


def find_labelled_truncation(plan: AttemptPlan, summary: ResponseSummary) -> TruncationCause | None:
    """Return what the finish reason and the token counts show."""
    if summary.ending not in ("finished", "length", "stopped"):
        has_failed_silently = summary.ending == "failed" and summary.is_empty and not summary.data.get("error")
        return "no_answer" if has_failed_silently else _LABELLED_TRUNCATIONS.get(summary.ending)
    context, usage, cap, unused = plan.context, summary.billed.usage, plan.cap or 0, None
    if cap and usage.output_tokens is not None:
        capped_tokens = usage.output_tokens - (0 if context.host.cap_bounds_reasoning else usage.reasoning_tokens or 0)
        unused = cap * (summary.choices if context.host.usage_covers_all_choices else 1) - capped_tokens
    if summary.ending == "length":
        is_well_below = unused is not None and unused > max(cap // 10, _COUNT_TOLERANCE)
        return "context" if summary.choices == 1 and (is_well_below or _fills_window(plan, usage, 1)) else "cap"
    if unused is not None and -2 <= unused <= 0:  # some servers count the end-of-sequence token
        return "cap"
    if summary.ending == "stopped":
        return "other"
    if context.api.may_hide_truncation and not context.host.reports_cuts:
        total, multiple = (usage.input_tokens or 0) + (usage.output_tokens or 0), context.host.context_multiple
        is_round = total and multiple and not context.host.context_window and total % multiple == 0
        if is_round or _fills_window(plan, usage, 0):
            return "context"
    is_near_cap = unused is not None and 0 < unused <= min(_COUNT_TOLERANCE, cap // 10)
    return "cap" if is_near_cap and summary.is_empty and not _may_be_empty(plan) else None


def lacks_answer(plan: AttemptPlan, summary: ResponseSummary, contents: Sequence[Content]) -> bool:
    """Whether a response that claims to have finished is empty, or ends inside JSON."""
    if summary.ending != "finished" or _may_be_empty(plan):
        return False
    if summary.is_empty:
        # An agent may have nothing left to say once its tools have run.
        has_reasoned = summary.billed.usage.reasoning_tokens or any(content.thinking.strip() for content in contents)
        return bool(has_reasoned) or not plan.key.follows_tool_result
    return all(has_incomplete_json(plan, content) for content in contents) and bool(contents)


def has_incomplete_json(plan: AttemptPlan, content: Content) -> bool:
    if content.last_arguments:
        return is_incomplete_json(content.last_arguments)
    return plan.key.requests_json and is_incomplete_json(content.text)


def find_visible_loop(plan: AttemptPlan, content: Content, request: Json) -> Loop | None:
    """Return the loop that a truncated choice's text or tool arguments end in."""
    if len(calls := content.calls[-_MIN_LOOP_CALLS - 1 : -1]) == _MIN_LOOP_CALLS and len(set(calls)) == 1:
        return Loop(content.visible_chars, calls[0][1])
    loop = find_trailing_loop(content.last_arguments or content.text, is_visible=True)
    if loop is None or (plan.recovery and plan.recovery.follows_reasoning_loop):
        return loop  # a model that has just looped in its reasoning needs no further evidence
    if is_requested_repetition(loop, request):
        return None
    if content.last_arguments or plan.key.requests_json or loop.unit.isspace():
        return loop  # it is unusable either way, and only the remedy differs
    # Other truncated text is still of use, and tables, matrices and code repeat by nature.
    is_prose = "|" not in loop.unit and any(map(str.isalpha, loop.unit)) and content.text.count("```") % 2 == 0
    return loop if is_prose and loop.length >= _MIN_PROSE_LOOP_CHARS else None


def is_requested_repetition(loop: Loop, request: Json) -> bool:
    """Whether the prompt holds the text that repeats, as when it asks for it many times."""
    texts = [
        *as_objects(request.get("messages") or request.get("input")),
        request.get("input"),
        request.get("instructions"),
    ]
    prompt = " ".join(_WORD.findall(" ".join(map(extract_text, texts)).casefold()))
    words = _WORD.findall(loop.unit.casefold())
    middle = len(words) // 2  # the unit may start anywhere in the text, so only one half of it is sure to be unbroken
    return any(f" {' '.join(half)} " in f" {prompt} " for half in (words[:middle], words[middle:]) if half)


def _may_be_empty(plan: AttemptPlan) -> bool:
    return plan.key.is_prewarm or plan.key.is_prefilled or ("stop", True) in plan.key.settings


def _fills_window(plan: AttemptPlan, usage: Usage, tolerance: int) -> bool:
    window, total = plan.context.context_window, (usage.input_tokens or 0) + (usage.output_tokens or 0)
    # Hosted tools and pro mode sum several passes, so a total far past the window proves nothing.
    return window is not None and -tolerance <= total - window <= _COUNT_TOLERANCE
