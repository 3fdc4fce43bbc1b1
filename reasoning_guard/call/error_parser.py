"""Reads which parameter a server rejected, and which limit it stated. No server's exact sentence is known here."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.preflight.capabilities import CapabilityOverride, RejectedSetting
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.reasoning import STREAM
from reasoning_guard.preflight.server_limits import CapLimit
from reasoning_guard.registry.facts import EFFORTS
from reasoning_guard.registry.host_facts import Host

_UNSUPPORTED = re.compile(
    r"unsupported|(?:not|n't) (?:\w+ )?(?:support|permit|allow|accept|recogni)|unknown|unrecogni|unexpected|extra", re.I
)
_ABOUT_VALUE = re.compile(r"\bvalues?\b|\brange\b|\bonly\b|\bmust\b", re.I)
_REASONING_WORDS = ("reasoning", "thinking", "think")
_CONTROL_WORDS = ("thinking", "budget")
_BELOW_MINIMUM = re.compile(
    r"(?:must|should) be (?:greater|larger|higher|at least|>)|too (?:small|low)|below min", re.I
)
_MIN_GUESSED_CAP = 4096
_ANOTHER_NAME = re.compile(r"\b[a-z]+_[a-z]+\b")
_TOOLS = re.compile(r"\b(?:tools|functions|(?:tool|function)[ _]call(?:s|ing))\b", re.I)


class Correction(NamedTuple):
    param: str
    override: CapabilityOverride


NO_CONTINUATION = Correction("continuation", CapabilityOverride(rejects_continuation=True))


def parse_correction(plan: AttemptPlan, sent: RequestKey, failure: RequestFailure) -> Correction | None:
    """Return the parameter that the server rejected, with the override that avoids the rejection."""
    api, effort, message = plan.context.api, plan.validation.named_effort, failure.message
    # Where the error names its parameter, the message may only explain it.
    subject, has_tools = failure.param or message, ("tools", True) in sent.settings
    if (tier := plan.validation.edits.service_tier) and find_first_mention(subject, ("service_tier", tier)) is not None:
        return Correction("service_tier", CapabilityOverride(rejected_tier=tier))
    if min_cap := _parse_min_cap(plan, failure):
        return Correction(api.cap_names[0], CapabilityOverride(min_caps=frozenset([(effort, min_cap)])))
    if effort and _is_about_effort(plan.context.host, effort, failure):
        is_about_tools = has_tools and _TOOLS.search(message)
        if conflicting := "tools" if is_about_tools else _find_mentioned_setting(message, sent):
            return _correct_setting(conflicting, sent, effort, message)
        override = CapabilityOverride(
            rejected_efforts=frozenset([effort]), offered_efforts=_parse_supported_efforts(effort, message)
        )
        return Correction(api.effort_param, override)
    if param := _find_mentioned_setting(subject, sent):
        return _correct_setting(param, sent, effort, message)
    if has_tools and failure.param == api.effort_param:
        return _correct_setting("tools", sent, effort, message)  # the default effort is the one in conflict
    if (
        plan.validation.edits.adds_usage
        and find_first_mention(subject, ("stream_options", "include_usage")) is not None
    ):
        return Correction("stream_options", CapabilityOverride(rejects_stream_usage=True))

    cap_name = next((name for name, _ in sent.caps if find_first_mention(subject, [name]) is not None), None)
    other_name = next((name for name in api.cap_names if name != cap_name), None)
    if cap_name and other_name and _UNSUPPORTED.search(f"{failure.code} {message}") and not _exceeds_maximum(failure):
        return Correction(cap_name, CapabilityOverride(cap_name=other_name))
    return None


def is_effort_refusal(plan: AttemptPlan, failure: RequestFailure) -> bool:
    """A chat template or a gateway may refuse an effort under any status, even 500."""
    effort = plan.validation.named_effort
    is_transient = failure.status in (None, 401, 408, 429)
    return bool(effort and not is_transient and _is_about_effort(plan.context.host, effort, failure))


def suspect_added_control(plan: AttemptPlan, failure: RequestFailure, *, is_explained: bool) -> Correction | None:
    """Attribute a rejection to a field that the guard added, unless the error has another cause."""
    own = plan.validation.control
    control, limit = (STREAM, None) if plan.streams_internally else (own.added, own.limit)
    if control is None:
        return None
    names = (control, control.rpartition(".")[2], *(("stream_options",) if control == STREAM else _CONTROL_WORDS))
    is_named = find_first_mention(f"{failure.param} {failure.message}", names) is not None
    if not is_named and (is_explained or is_about_length(failure)):
        return None
    rejected = RejectedSetting(control, frozenset(plan.key.settings), str(limit))
    return Correction(control, CapabilityOverride(rejected_settings=frozenset([rejected])))


def _parse_min_cap(plan: AttemptPlan, failure: RequestFailure) -> int | None:
    """Return a cap to try if the server says that the one it got is too low."""
    cap, message = plan.cap or 0, failure.message
    offset = find_first_mention(message, plan.context.host.refusals.get("cap", ()))
    if offset is None or not _BELOW_MINIMUM.search(message, offset):
        return None
    if numbers := [number.value for number in _find_numbers(message)]:
        return max(numbers) + max(cap, 1) if max(numbers) > cap else None
    return max(2 * cap, _MIN_GUESSED_CAP)


def _find_mentioned_setting(text: str, sent: RequestKey) -> str | None:
    offsets = {name: index for name, _ in sent.settings if (index := find_first_mention(text, [name])) is not None}
    return min(offsets, key=offsets.__getitem__, default=None)


def _is_about_effort(host: Host, effort: str, failure: RequestFailure) -> bool:
    names = host.refusals.get("effort", ())
    if failure.param:
        return find_first_mention(failure.param, names) is not None or failure.param in _REASONING_WORDS
    message = failure.message
    if find_first_mention(message, names) is not None:
        return True
    if re.search(rf"""['"`]{re.escape(effort)}\\?['"`]""", message) and len(find_efforts(message)) > 1:
        return True
    # Many errors speak of thinking, so it takes more than the word.
    is_likely = effort == "none" or effort in find_efforts(message) or bool(_UNSUPPORTED.search(message))
    return is_likely and find_first_mention(message, _REASONING_WORDS) is not None and not _ANOTHER_NAME.search(message)


def _parse_supported_efforts(rejected: str, message: str) -> tuple[str, ...] | None:
    mentioned = find_efforts(message)
    if others := tuple(effort for effort in mentioned if effort != rejected):
        return () if others == ("none",) else others  # its other value is its own word for thinking
    takes_none = not mentioned and _rejects_any_value(message)
    return () if takes_none else None


def _correct_setting(param: str, sent: RequestKey, effort: str | None, message: str) -> Correction:
    value = dict(sent.settings)[param]
    is_any_value = _rejects_any_value(message) and not _find_numbers(message) and str(value) not in message
    settings = frozenset(setting for setting in sent.settings if not (is_any_value and setting[0] == param))
    return Correction(
        param, CapabilityOverride(rejected_settings=frozenset([RejectedSetting(param, settings, effort)]))
    )


def _rejects_any_value(message: str) -> bool:
    return bool(_UNSUPPORTED.search(message)) and not _ABOUT_VALUE.search(message)


_EXCEEDS_MAXIMUM = re.compile(
    r"too (?:large|long|big|high|many)|exceed|(?:greater|larger|less) than|at most|range|maximum|[<>]=? ?\d", re.I
)
_WINDOW = re.compile(r"context|window|model.?len|seq(?:uence)?.?len", re.I)
_ABOUT_LENGTH = re.compile(r"too large|context[ _](?:length|window|size|limit)|max_?\w*(?:tokens|len)", re.I)
_PROMPT = re.compile(r"\b(?:inputs?|prompt|messages)(?:\b|_)(?! validation| should)", re.I)
_TOTAL = re.compile(r"(?:requested|total)\W+(?:\w+\W+){0,3}$", re.I)
_RATE = re.compile(r"\blimit\W{0,3}$", re.I)
_BELOW = re.compile(r"(?:(?:less|lower|fewer|smaller) than|below|<)\W{0,2}(?<!=)(?<!= )$", re.I)
_MIN_LIMIT = 16


def is_about_length(failure: RequestFailure) -> bool:
    return _ABOUT_LENGTH.search(f"{failure.param} {failure.message}") is not None


def _exceeds_maximum(failure: RequestFailure) -> bool:
    return _EXCEEDS_MAXIMUM.search(failure.message) is not None


def is_too_large(failure: RequestFailure) -> bool:
    """Whether this one request exceeds the rate limit, so that waiting cannot help."""
    return "too large" in failure.message.lower()


def parse_token_rate_limit(failure: RequestFailure) -> int | None:
    """The tokens per minute that a 429 names."""
    if not re.search(r"token|TPM", failure.message, re.I) or re.search(r"per day|TPD", failure.message):
        return None
    return next((number.value for number in _find_numbers(failure.message) if _RATE.search(number.before)), None)


def parse_cap_limit(failure: RequestFailure, host: Host, *, cap: int, estimated_input_tokens: int) -> CapLimit:
    """Return the narrowest limit that explains a rejection of `cap`. An unstated one holds only for similar prompts."""
    message, min_input_tokens = failure.message, estimated_input_tokens * 3 // 4
    numbers = _find_numbers(message)
    window, counted = _parse_window_and_input(numbers, cap, mentions_prompt=bool(_PROMPT.search(message)))
    input_tokens = counted or estimated_input_tokens
    if "at least" in message:  # it stopped counting once the request was over
        input_tokens = max(input_tokens, estimated_input_tokens)

    if failure.may_be_token_rate:
        shared, window = parse_token_rate_limit(failure), None
    else:
        shared = window
    if shared and 0 < shared - input_tokens < cap:
        return CapLimit(shared - input_tokens, min_input_tokens=min_input_tokens, context_window=window)

    below = [number.value - _is_exclusive(number) for number in numbers]
    below = [] if failure.may_be_token_rate else [value for value in below if _MIN_LIMIT <= value < cap]
    names_cap = find_first_mention(f"{failure.param} {message}", host.refusals.get("cap", ())) is not None
    if below and names_cap and not window and not counted:
        return CapLimit(max(below), stated_input_tokens=None if failure.status == 402 else min_input_tokens)
    # In other words, a limit is likely to be the largest number below the cap. Failing that, halve it.
    guess = max((value - input_tokens for value in below if value - input_tokens > cap // 8), default=cap // 2)
    return CapLimit(guess, min_input_tokens=min_input_tokens, is_guess=True)


def _parse_window_and_input(numbers: list[Number], cap: int, *, mentions_prompt: bool) -> tuple[int | None, int | None]:
    """A limit on the prompt and the cap together, and the prompt's size, as far as the numbers give them."""
    values = {number.value for number in numbers}
    totals = [
        n.value for n in numbers if n.value > cap and (n.value - cap in values - {cap} or _TOTAL.search(n.before))
    ]
    named = [n.value for n in numbers if _is_named_window(n) and n.value not in totals]
    others = sorted(value for value in values - {cap, *totals} if value > 1)
    if totals:
        counted = totals[0] - cap
        return next(iter(named), None) or max((n for n in others if counted < n < totals[0]), default=None), counted
    if named:
        rest = [value for value in others if value != named[0] and named[0] < value + cap]
        return named[0], rest[-1] if rest and mentions_prompt else None
    if mentions_prompt and len(others) > 1:
        return others[-1], others[-2]
    return None, None


def _is_exclusive(number: Number) -> bool:
    return "exclusive" in number.after[:12] or _BELOW.search(number.before) is not None


def _is_named_window(number: Number) -> bool:
    """The word stands just before the number, or just after it."""
    if number.after.lstrip().startswith("+"):
        return False
    word_before = _WINDOW.search(re.split(r"[.,;] ", number.before)[-1])
    return bool(word_before or _WINDOW.search(" ".join(re.split(r"[.,;] ", number.after)[0].split()[:2])))


_PLAIN_WORDS = ("n", "stop", "include", "tools", "functions", "prediction")
_NUMBER = re.compile(r"(?<![\w./:-])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\w/-]|\.\d)|(?<=[a-z]:)(\d{2,12})\b", re.A)
_NOT_A_COUNT = re.compile(r"(?:code|status|error|http|line|id)\W{0,4}$", re.I)
_CONTEXT_CHARS = 48
# Patterns match ASCII words, since Chinese puts no space around a name or a number.


class Number(NamedTuple):
    value: int
    before: str
    after: str
    """The words between it and the numbers next to it, as far as they are near."""


def find_first_mention(message: str, names: Iterable[str]) -> int | None:
    """Return the offset of the first of `names`, however its words are joined: `top_p`, `topP` or `top p`."""
    offsets = [found.start() for name in names if (found := re.search(_build_name_pattern(name), message, re.I | re.A))]
    return min(offsets, default=None)


def find_efforts(message: str) -> tuple[str, ...]:
    # Not `None` or `High`, which are Python's null and the start of a sentence.
    words = set(re.findall(r"[\w-]+", message, re.A))
    return tuple(effort for effort in EFFORTS if effort in words or effort.upper() in words)


def _find_numbers(message: str) -> list[Number]:
    """Whole numbers that are not part of a name, a date or an error's code."""
    found = list(_NUMBER.finditer(message))
    starts, ends = [*(match.start() for match in found), len(message)], [0, *(match.end() for match in found)]
    numbers = []
    for index, match in enumerate(found):
        before, after = message[ends[index] : starts[index]], message[ends[index + 1] : starts[index + 1]]
        if not _NOT_A_COUNT.search(before[-_CONTEXT_CHARS:]):
            numbers.append(Number(int(match[0].replace(",", "")), before[-_CONTEXT_CHARS:], after[:_CONTEXT_CHARS]))
    return numbers


def _build_name_pattern(name: str) -> str:
    if name in _PLAIN_WORDS:  # these count only where they are set off as a name
        return rf"""['"`]{name}['"`]|\b(?:parameter|argument|field):? {name}\b|\b{name}=|(?:^|: ){name}\W?$"""
    words = map(re.escape, re.split(r"[ ._]", name))
    return rf"(?<![^\W_])(?<![a-z]_){'[ ._-]?'.join(words)}(?!\w)"
