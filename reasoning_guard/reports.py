"""The frozen records of a call. They never hold a prompt, a response or a key."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from reasoning_guard.causes import ChangeCause, RefusalCause

ApiName = Literal["responses", "chat"]
Mode = Literal["enforce", "observe", "off"]
Outcome = Literal["completed", "truncated", "empty", "filtered", "failed", "abandoned", "pending"]
TruncationCause = Literal["cap", "context", "loop", "reasoning_limit", "no_answer", "other"]
Purpose = Literal["ask", "recover", "resample", "force"]
RetryOf = Literal["transport", "rejection", "cut", "force"]
Unpriced = Literal["no_price", "no_usage", "inconsistent_usage"]
Verdict = Literal["open", "within_tolerance", "worse", "not_comparable"]

SHADOW_SUFFIX = "#shadow"
"""A route's shadows run on a route of their own, whose name ends in this."""


def sum_known[T: (int, float)](values: Iterable[T | None]) -> T | None:
    """The sum of the values that are known, or `None` when none is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, the same for both APIs. Unknown is `None`, never 0."""

    input_tokens: int | None = None
    """All input, cache reads and writes included."""
    output_tokens: int | None = None
    """All output, reasoning included."""
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_is_estimated: bool = False
    """The server gave no reasoning count, so `reasoning_tokens` was derived from the reasoning text."""
    output_is_estimated: bool = False
    """The guard closed a stream before its usage, so `output_tokens` was derived from the text received."""

    @classmethod
    def total(cls, usages: Iterable[Usage]) -> Usage:
        parts = list(usages)
        return cls(
            sum_known(part.input_tokens for part in parts),
            sum_known(part.output_tokens for part in parts),
            sum_known(part.reasoning_tokens for part in parts),
            sum_known(part.cached_tokens for part in parts),
            sum_known(part.cache_write_tokens for part in parts),
            any(part.reasoning_is_estimated for part in parts),
            any(part.output_is_estimated for part in parts),
        )


NO_USAGE = Usage()


@dataclass(frozen=True, slots=True)
class Change:
    """Something the guard did to a call or, if not `applied`, only noticed or would have done."""

    cause: ChangeCause
    """A stable name, also the `cause` label of the metrics."""
    param: str
    before: object
    after: object
    message: str
    applied: bool = True


@dataclass(frozen=True, slots=True)
class Target:
    """Where a request goes."""

    route: str
    host: str
    api: ApiName
    model: str

    @property
    def is_shadow(self) -> bool:
        return self.route.endswith(SHADOW_SUFFIX)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One HTTP request, the SDK's own retries included."""

    cap: int | None
    effort: str | None
    outcome: Outcome
    usage: Usage = NO_USAGE
    cost_usd: float | None = None
    cut: TruncationCause | None = None
    """Why it is incomplete. `no_answer` claimed to have finished, and `other` was stopped by the server."""
    error: str | None = None
    """The HTTP status, the error code of a failed response, or the exception's class."""
    retry_of: RetryOf | None = None
    """What made it necessary, if it was not the first."""
    choices: int = 1
    """How many responses its usage covers: Chat's `n`."""
    target: Target | None = None
    purpose: Purpose = "ask"
    """What it was for. A request that is repeated after an error keeps its purpose."""
    carried_tokens: int = 0
    """The output of earlier attempts that it continued from, and so did not pay for again."""
    response_id: str | None = None
    request_id: str | None = None


def list_wasted_attempts(attempts: Sequence[Attempt], returned: int | None) -> list[Attempt]:
    """Return the incomplete attempts that are no part of the response at index `returned`."""
    wasted, is_continued = [], False
    for index, attempt in reversed(list(enumerate(attempts))):
        if index == returned:
            is_continued = attempt.carried_tokens > 0
        elif attempt.cut:
            led_to_answer = is_continued or (attempt.cut == "reasoning_limit" and returned is not None)
            if attempt.cut == "loop" or not led_to_answer:
                wasted.append(attempt)
            is_continued = is_continued and attempt.carried_tokens > 0
    return wasted[::-1]


@dataclass(frozen=True, slots=True)
class Setting:
    model: str
    effort: str | None = None
    """`None` for a model that is sent none."""

    def __str__(self) -> str:
        return f"{self.model}:{self.effort}" if self.effort else self.model

    def as_rules(self) -> list[str]:
        """The lines of a policy that hold a route to this setting, whatever its callers ask for."""
        if self.effort is None:
            rules = {"model": self.model, "on_invalid": "repair"}
        else:
            rules = {"model": self.model} | dict.fromkeys(("effort", "min_effort", "max_effort"), self.effort)
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in rules.items()]


@dataclass(frozen=True, slots=True)
class ShadowFinding:
    """What a route's shadows have shown of one candidate. It is about agreement, which is not correctness."""

    route: str
    host: str
    api: str
    own: Setting
    candidate: Setting
    verdict: Verdict
    is_cheapest: bool
    """Of those within the tolerance, if it saves anything."""
    is_adopted: bool
    calls: int
    """Shadowed calls, of which `compared` had an answer to compare."""
    compared: int
    own_agreement: float | None
    gap: float
    """How much less often the candidate agrees with the route's own setting than that does with itself."""
    gap_low: float
    gap_high: float
    """Each end holds with 95% confidence, for all of the route's candidates together and whenever you look."""
    tolerance: float
    cost_ratio: float | None
    saving_usd_per_month: float | None
    """At the rate of calls over the `seen_days` that the route has been shadowed."""
    seen_days: float
    wait_change_s: float | None


@dataclass(frozen=True, slots=True)
class CallReport:
    """What one guarded call did and cost. Tokens and dollars are summed over its attempts."""

    route: str
    model: str
    effort: str | None
    """The effort in force: the request's, else the model's default if that is known."""
    outcome: Outcome
    changes: tuple[Change, ...]
    attempts: tuple[Attempt, ...]
    usage: Usage
    wasted_tokens: int | None
    """Output tokens of truncated responses that gave the caller nothing."""
    cost_usd: float | None
    cost_partial: bool
    """Whether `cost_usd` may leave something out: an attempt, a fee, or this tier's or seller's own rate."""
    reasoning_cost_usd: float | None
    wasted_cost_usd: float | None
    api: str
    host: str
    started_at: float
    """Unix time."""
    duration_s: float
    asked_cap: int | None
    """The caller's own cap."""
    floor: int | None
    """The recommended cap, for a call that reasons."""
    mode: Mode = "enforce"
    unpriced: Unpriced | None = None
    """Why an attempt has no cost."""
    estimated_cost_usd: float | None = None
    """For the attempts of unknown cost: what a budget was charged, or without one an estimate."""
    first_chunk_s: float | None = None
    first_token_s: float | None = None
    """For a stream, the wait for the first visible token."""
    forced: bool = False
    error: str | None = None
    """The class of the exception that ended the call."""
    refused: RefusalCause | None = None
    """The cause, when the guard refused to send the call."""
    agreement: float | None = None
    """For a vote or a best-of-n, the winner's share of the samples."""
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Of the scopes that the call was in."""
    response_id: str | None = None
    request_id: str | None = None
    """Both are of the response that decided the call, or else of its last attempt."""
    service_tier: str | None = None
    """As the server stated it."""
    streamed: bool = False
    shadow_findings: tuple[ShadowFinding, ...] = ()
    """On a route with a `shadow`, the first call after each shadowed one has them."""
    wait_s: float = 0.0
    """The part of `duration_s` that was spent in backoff, or waiting for a limiter."""
    trace_id: str | None = None
    policy_tables: tuple[str, ...] = ()
    """Those that gave the route its rules, from the least specific."""
    policy_version: str | None = None

    @property
    def error_type(self) -> str | None:
        """Why the call failed: a refusal's cause, `empty_response`, or as in `Attempt.error`."""
        if self.outcome == "failed":
            return self.refused or (self.attempts[-1].error if self.attempts else None) or self.error
        return "empty_response" if self.outcome == "empty" else self.error

    def __str__(self) -> str:
        """One line of `key=value` pairs, without those that are unknown or do not apply."""
        usage, is_plain = self.usage, len(self.attempts) == 1 and not self.attempts[0].cut
        pairs = {
            "route": self.route,
            "model": self.model,
            "effort": self.effort,
            "outcome": self.outcome,
            "error_type": self.error_type,
            "mode": None if self.mode == "enforce" else self.mode,
            "duration_s": f"{self.duration_s:.3f}",
            "wait_s": f"{self.wait_s:.3f}" if self.wait_s else None,
            "input_tokens": usage.input_tokens,
            "cached_tokens": usage.cached_tokens or None,
            "output_tokens": _mark_estimate(usage.output_tokens, usage.output_is_estimated),
            "reasoning_tokens": _mark_estimate(usage.reasoning_tokens, usage.reasoning_is_estimated),
            "cost_usd": None if self.cost_usd is None else f"{self.cost_usd:.6f}{'+' * self.cost_partial}",
            "estimated_cost_usd": self.estimated_cost_usd and f"{self.estimated_cost_usd:.6f}",
            "service_tier": None if self.service_tier == "default" else self.service_tier,
            "agreement": self.agreement and f"{self.agreement:.2f}",
            "attempts": None if is_plain else _join_repeats(map(_format_attempt, self.attempts)),
            "changes": _join_repeats(map(_format_change, self.changes)),
            "policy_tables": ", ".join(self.policy_tables),
            "policy_version": self.policy_version,
            "request_id": self.request_id,
            "trace_id": self.trace_id,
        }
        return " ".join(f"{key}={_quote_value(str(value))}" for key, value in pairs.items() if value not in (None, ""))


def _mark_estimate(count: int | None, is_estimated: bool) -> object:
    return f"~{count}" if count and is_estimated else count


def _format_attempt(attempt: Attempt) -> str:
    if attempt.cut:
        return f"truncated at {attempt.cap}" if attempt.cut == "cap" and attempt.cap else f"incomplete ({attempt.cut})"
    return attempt.error or attempt.outcome


def _format_change(change: Change) -> str:
    values = "" if change.before == change.after else f" {change.before} -> {change.after}"
    return f"{change.cause}{values}{'' if change.applied else ' (notice)'}"


def _join_repeats(texts: Iterable[str]) -> str:
    runs = [(text, len(list(run))) for text, run in groupby(texts)]
    return ", ".join(text if count == 1 else f"{text} x{count}" for text, count in runs)


def _quote_value(text: str) -> str:
    """Names come from callers and servers, so none may forge a pair or a line."""
    return text if text.isprintable() and not {*' "='} & {*text} else json.dumps(text)


def sum_reports(main: CallReport, reports: Sequence[CallReport]) -> CallReport:
    """`main`, standing for all of `reports`: the calls of one vote."""
    unpriced = next((report.unpriced for report in reports if report.unpriced), None)
    cost = sum_known(report.cost_usd for report in reports if report.cost_usd or not unpriced)
    started_at = min(report.started_at for report in reports)
    return replace(
        main,
        changes=tuple(dict.fromkeys(change for report in reports for change in report.changes)),
        attempts=tuple(attempt for report in reports for attempt in report.attempts),
        usage=Usage.total(report.usage for report in reports),
        wasted_tokens=sum_known(report.wasted_tokens for report in reports),
        cost_usd=cost,
        cost_partial=cost is not None and any(report.cost_partial or report.unpriced for report in reports),
        reasoning_cost_usd=sum_known(report.reasoning_cost_usd for report in reports),
        wasted_cost_usd=sum_known(report.wasted_cost_usd for report in reports),
        estimated_cost_usd=sum_known(report.estimated_cost_usd for report in reports),
        unpriced=unpriced,
        shadow_findings=max((report.shadow_findings for report in reports), key=len),
        started_at=started_at,
        duration_s=max(report.started_at + report.duration_s for report in reports) - started_at,
    )


# Kept as the SDK keeps `_request_id`: outside the model's fields, so no dump or comparison sees it.
_REPORT_ATTRIBUTE = "_reasoning_guard_report"
# How a stream, a stream helper or a raw response leads to its HTTP response.
_LINKS = ("http_response", "_response", "response")


def attach_report(target: object, report: CallReport | Callable[[], CallReport]) -> None:
    if hasattr(target, "__dict__"):
        vars(target)[_REPORT_ATTRIBUTE] = report


def report(source: object) -> CallReport:
    """The report of the guarded call that returned or raised `source`.

    Takes a response, a stream, a raw response or an error. A stream that has not ended reports `pending`.
    """
    if isinstance(whole := getattr(source, "__dict__", {}).get("report"), CallReport):
        return whole  # a selection or a sample
    own = getattr(source, "__dict__", {})
    for holder in (own, *(getattr(own.get(link), "__dict__", {}) for link in _LINKS)):
        if found := holder.get(_REPORT_ATTRIBUTE):
            return found if isinstance(found, CallReport) else found()
    raise LookupError(
        f"This {type(source).__name__} was not returned by a guarded call. "
        "For a stream, pass the stream itself and not one of its events or its final response."
    )
