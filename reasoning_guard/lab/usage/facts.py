"""The row that each call adds to the report's fact table: the keys to group by, and the measures to sum."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add, attrgetter
from typing import Literal

from msgspec import Struct

from reasoning_guard.lab.usage.schema import AttemptRow, CallRow, ChangeRow, UsageRow

Billing = Literal["unpriced", "free", "billed"]

_CUT_ERRORS = {"cap": "truncated", "context": "truncated", "loop": "repetition_loop", "no_answer": "empty_response"}
_OUTCOME_ERRORS = {"truncated": "truncated", "empty": "empty_response", "filtered": "filtered", "failed": "failed"}
_RESPONSE_OUTCOMES = frozenset(("completed", "truncated", "empty"))


class Measures(Struct, omit_defaults=True, gc=False):
    """The figures of one call, or their sums. Defaults are not encoded, which keeps rows small."""

    calls: int = 0
    requests: int = 0
    spend_usd: float = 0.0
    estimated_usd: float = 0.0
    unpriced: int = 0
    partly_priced: int = 0

    input_tokens: int = 0
    output_tokens: int = 0
    usage_uncounted: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_uncounted_input: int = 0
    """The input tokens of calls that have no count of cached tokens."""
    estimated_output_tokens: int = 0

    reasoning_tokens: int = 0
    reasoning_usd: float = 0.0
    reasoning_estimated: int = 0
    estimated_reasoning_tokens: int = 0
    reasoning_uncounted: int = 0
    partial_reasoning_tokens: int = 0
    """The part of `reasoning_tokens` that comes from the calls in `reasoning_uncounted`."""
    reasoning_uncounted_output: int = 0
    """The output tokens of attempts that have no reasoning count."""

    wasted_tokens: int = 0
    wasted_usd: float = 0.0
    waste_uncounted: int = 0
    waste_unpriced: int = 0
    waste_estimated: int = 0
    empty_responses: int = 0
    length_unknown: int = 0

    loops: int = 0
    loops_stopped: int = 0
    loops_uncounted: int = 0
    loops_unpriced: int = 0
    loop_tokens: int = 0
    loop_usd: float = 0.0
    loop_estimated_usd: float = 0.0

    duration_s: float = 0.0
    wait_s: float = 0.0
    wait_unknown: int = 0

    # In observe mode, counts of calls:
    observed: int = 0
    observed_truncated: int = 0
    would_change: int = 0
    would_refuse: int = 0
    would_increase_cap: int = 0
    would_truncate: int = 0
    would_truncate_unknown: int = 0

    # Under a replayed cap:
    replay_truncated: int = 0
    replay_unknown: int = 0
    replay_empty_unknown: int = 0
    min_usd: float = 0.0
    max_usd: float = 0.0

    # For comparisons: the billed tokens of a call whose counts are known, by the role of their attempt.
    measured: int = 0
    responses: int = 0
    """Calls that have a final response which is not a loop."""
    response_input: int = 0
    response_output: int = 0
    counted_responses: int = 0
    """The part of `responses` that has a reasoning count, and that the next two cover."""
    response_reasoning: int = 0
    response_answer: int = 0
    retries: int = 0
    retry_input: int = 0
    retry_output: int = 0
    loop_input: int = 0
    loop_output: int = 0
    stopped_loop_output: int = 0
    """Not billed, since the stream was closed before its usage."""
    priced_reasoning_tokens: int = 0
    priced_reasoning_usd: float = 0.0

    @classmethod
    def sum_all(cls, parts: Iterable[Measures]) -> Measures:
        return Measures(*(reduce(add, column) for column in zip(*map(_get_measures, parts), strict=True)))

    @property
    def known_spend_usd(self) -> float | None:
        return get_known(self.spend_usd, self.unpriced)

    @property
    def cached_share(self) -> float | None:
        counted_input = self.input_tokens - self.cache_uncounted_input
        return self.cached_tokens / counted_input if counted_input else None


MEASURE_TYPES: dict[str, type] = Measures.__annotations__
_get_measures = attrgetter(*MEASURE_TYPES)


class Facts(Measures):
    """Measures with their keys: those of one call, or those that a query grouped by."""

    section: Literal["selected", "baseline", "replay"] = "selected"
    started_at: float = 0.0
    route: str | None = None
    model: str | None = None
    effort: str | None = None
    service_tier: str | None = None
    policy_version: str | None = None
    outcome: str | None = None
    error_type: str | None = None
    refused: str | None = None
    unpriced_reason: str | None = None
    billing: Billing = "billed"
    has_error: bool = False
    """A request failed or the call was refused. A truncation or a loop does not count."""
    cap: int | None = None
    length: int | None = None
    is_truncated: bool = False
    first_token_s: float | None = None
    tag_values: Sequence[str | None] = ()
    request_errors: Sequence[str] = ()
    changes: Sequence[str] = ()
    observed_changes: Sequence[str] = ()
    group_key: Sequence[str | None] = ()


def get_known[T: (int, float)](total: T, unknown_count: int) -> T | None:
    """Return `total`, or `None` if it is 0 and leaves out `unknown_count` items: unknown is never reported as 0."""
    return None if unknown_count and not total else total


def extract_facts(row: CallRow) -> Facts:
    facts, attempts = Facts(), row.attempts
    facts.calls, facts.requests, facts.started_at = 1, len(attempts), row.started_at
    facts.route, facts.model, facts.effort, facts.outcome = row.route, row.model, row.effort, row.outcome
    facts.service_tier, facts.policy_version = row.service_tier or None, row.policy_version or None
    facts.first_token_s = row.first_token_s
    if row.duration_s:  # the lines of a batch have 0, which means unknown
        facts.duration_s = row.duration_s
    if row.wait_s is None:
        facts.wait_unknown = 1
    elif row.wait_s:
        facts.wait_s = row.wait_s
    if attempts:
        facts.cap = attempts[0].cap
    if row.changes and row.mode != "observe":
        facts.changes = [describe_change(change) for change in row.changes if change.applied]
    if len(attempts) != 1 or row.outcome != "completed" or attempts[0].cut or row.error:
        _add_errors(facts, row)
        _add_loops(facts, row)
    _add_costs(facts, row)
    _add_tokens(facts, row)

    attempt, length = find_response(row)
    if attempt and length is None:
        facts.length_unknown = 1
    elif attempt:
        facts.length, facts.is_truncated = length, bool(attempt.cut)
        if row.outcome == "empty":
            facts.empty_responses = 1
    return facts


def find_response(row: CallRow, *, max_length: int | None = None) -> tuple[AttemptRow | None, int | None]:
    """Return the call's last unforced response and its output tokens, which are no fewer than an earlier truncation's.

    A loop has no length. An answer that was forced at `max_reasoning_tokens` completes its response, and counts.
    Attempts after one that reached `max_length` are ignored.
    """
    response, length, limited_tokens = None, None, 0
    for attempt in row.attempts:
        cut, tokens = attempt.cut, attempt.usage.output_tokens
        if cut in ("loop", "reasoning_limit"):
            limited_tokens = (tokens or 0) * (cut == "reasoning_limit")
            continue
        is_forced = (attempt.purpose or attempt.retry_of) == "force"
        if attempt.outcome in _RESPONSE_OUTCOMES and (limited_tokens or not is_forced) and attempt.choices == 1:
            if tokens is None and cut == "cap":
                tokens = attempt.cap
            if tokens is not None:
                response, length = attempt, max(length or 0, tokens + (attempt.carried_tokens or limited_tokens))
                if max_length and length >= max_length:
                    break
            elif length is None:
                response = attempt
    return response, length


def describe_change(change: ChangeRow) -> str:
    """Include the values only if they are names. Numbers, such as learned caps, would give each call its own row."""
    description, after = f"{change.cause} {change.param}", change.after
    return f"{description}: {change.before or 'unset'} -> {after}" if isinstance(after, str) else description


def add_token_roles(facts: Facts, row: CallRow) -> None:
    """Divide the call's tokens among loops, discarded attempts and the final response, unless a count is missing."""
    attempts, call_usage = row.attempts, row.usage
    is_continued = attempts and (attempts[-1].carried_tokens or attempts[-1].purpose == "force")
    usages: dict[str, list[UsageRow]] = {"response": [] if attempts else [call_usage], "retry": [], "loop": []}
    for attempt in attempts:
        is_response = attempt is attempts[-1] or attempt.cut == "reasoning_limit" or (is_continued and attempt.cut)
        role = "loop" if attempt.cut == "loop" else "response" if is_response else "retry"
        usages[role].append(attempt.usage if len(attempts) > 1 else call_usage)
    if facts.billing == "free" or not (usages["response"] or facts.loop_tokens):
        return
    for usage in usages["response"]:
        if usage.input_tokens is None or usage.output_tokens is None or usage.output_is_estimated:
            return

    facts.measured = 1
    for usage in usages["loop"]:
        if usage.output_is_estimated:
            facts.stopped_loop_output += usage.output_tokens or 0
        else:
            facts.loop_input += usage.input_tokens or 0
            facts.loop_output += usage.output_tokens or 0
    for usage in usages["retry"]:
        if usage.output_tokens and not usage.output_is_estimated:
            facts.retries += 1
            facts.retry_input += usage.input_tokens or 0
            facts.retry_output += usage.output_tokens
    reasoning_tokens = 0
    for usage in usages["response"]:
        facts.responses = 1
        facts.response_input += usage.input_tokens or 0
        facts.response_output += usage.output_tokens or 0
        reasoning_tokens += usage.reasoning_tokens or 0
    if facts.responses and not facts.reasoning_uncounted:
        facts.counted_responses, facts.response_reasoning = 1, min(reasoning_tokens, facts.response_output)
        facts.response_answer = facts.response_output - facts.response_reasoning
    if row.reasoning_cost_usd is not None and not facts.estimated_output_tokens:
        facts.priced_reasoning_tokens = min(facts.reasoning_tokens, facts.output_tokens)
        facts.priced_reasoning_usd = row.reasoning_cost_usd


def _add_errors(facts: Facts, row: CallRow) -> None:
    attempts = row.attempts
    errors = [
        attempt.error or _CUT_ERRORS.get(attempt.cut or "") or _OUTCOME_ERRORS.get(attempt.outcome)
        for attempt in attempts
        if attempt.cut != "reasoning_limit"
    ]
    facts.request_errors = [error for error in errors if error]
    facts.has_error = row.outcome == "failed" or any(attempt.error for attempt in attempts)
    facts.refused = row.refused
    error_type = row.refused or row.error_type
    if not error_type and row.outcome in _OUTCOME_ERRORS:
        error_type = (errors and errors[-1]) or row.error or _OUTCOME_ERRORS[row.outcome]
    facts.error_type = error_type or row.error


def _add_loops(facts: Facts, row: CallRow) -> None:
    unpriced_count = 0
    for attempt in row.attempts:
        if attempt.cut == "loop":
            facts.loops += 1
            facts.loops_stopped += attempt.usage.output_is_estimated
            facts.loops_uncounted += attempt.usage.output_tokens is None
            facts.loop_tokens += attempt.usage.output_tokens or 0
            facts.loop_usd += attempt.cost_usd or 0
            unpriced_count += attempt.cost_usd is None
    if unpriced_count:
        # `estimated_cost_usd` covers every attempt of unknown cost, so it applies only if each of them is a loop.
        is_attributable = unpriced_count == sum(attempt.cost_usd is None for attempt in row.attempts)
        if is_attributable and row.estimated_cost_usd is not None:
            facts.loop_estimated_usd = row.estimated_cost_usd
        else:
            facts.loops_unpriced = unpriced_count


def _add_costs(facts: Facts, row: CallRow) -> None:
    if (cost_usd := row.cost_usd) is None:
        facts.billing, facts.unpriced, facts.unpriced_reason = "unpriced", 1, row.unpriced or "no_usage"
    elif cost_usd or row.usage.output_tokens:
        facts.spend_usd, facts.reasoning_usd = cost_usd, row.reasoning_cost_usd or 0.0
    else:
        facts.billing = "free"
    if row.cost_partial and cost_usd is not None:
        facts.partly_priced = 1
    if row.estimated_cost_usd:
        facts.estimated_usd = row.estimated_cost_usd
    if row.wasted_tokens != 0:
        facts.wasted_tokens, facts.waste_uncounted = row.wasted_tokens or 0, int(row.wasted_tokens is None)
        facts.wasted_usd, facts.waste_unpriced = row.wasted_cost_usd or 0.0, int(row.wasted_cost_usd is None)
        facts.waste_estimated = int(row.usage.output_is_estimated)


def _add_tokens(facts: Facts, row: CallRow) -> None:
    total = row.usage
    facts.input_tokens, facts.output_tokens = total.input_tokens or 0, total.output_tokens or 0
    facts.reasoning_tokens = total.reasoning_tokens or 0
    if total.cached_tokens is None:
        facts.cache_uncounted_input = facts.input_tokens
    facts.cached_tokens, facts.cache_write_tokens = total.cached_tokens or 0, total.cache_write_tokens or 0
    if total.reasoning_is_estimated:
        facts.reasoning_estimated = 1
    parts: Sequence[AttemptRow | CallRow] = row.attempts if len(row.attempts) > 1 else (row,)
    for part in parts:
        usage = part.usage
        output_tokens = usage.output_tokens
        is_uncounted = output_tokens is None and part.cost_usd != 0  # a free failure generated nothing
        if is_uncounted or (output_tokens and usage.input_tokens is None):
            facts.usage_uncounted = 1
        if usage.reasoning_tokens is None and (output_tokens or is_uncounted):
            facts.reasoning_uncounted, facts.partial_reasoning_tokens = 1, facts.reasoning_tokens
            facts.reasoning_uncounted_output += output_tokens or 0
        if usage.reasoning_is_estimated:
            facts.estimated_reasoning_tokens += usage.reasoning_tokens or 0
        if usage.output_is_estimated:
            facts.estimated_output_tokens += output_tokens or 0
