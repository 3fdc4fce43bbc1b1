"""Turns reports into readings of the metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from reasoning_guard.bounded import bound_label
from reasoning_guard.reports import CallReport, ShadowFinding, sum_known
from reasoning_guard.telemetry import metrics as m
from reasoning_guard.telemetry.metrics import Metric

Point = Metric | tuple[Any, ...]
"""A metric, or a metric followed by the values of its own labels."""
Reading = tuple[Point, float]


def has_uncounted_reasoning(report: CallReport) -> bool:
    """Return whether an attempt that may have generated output has no reasoning count."""
    for attempt in report.attempts:
        if attempt.usage.reasoning_tokens is None:
            output_tokens = attempt.usage.output_tokens
            if output_tokens or (output_tokens is None and attempt.cost_usd != 0):
                return True
    return False


def _get_reasoning_tokens(report: CallReport) -> int | None:
    """Return the call's reasoning count, or `None` if it is unknown for any attempt."""
    return None if has_uncounted_reasoning(report) else report.usage.reasoning_tokens


def _get_first_token_s(report: CallReport) -> float | None:
    """A stream that timed out while thinking waited at least that long. Left out, the slowest would look best."""
    timed_out = report.streamed and "Timeout" in (report.error or "")
    return report.duration_s if timed_out and report.first_token_s is None else report.first_token_s


_NEAR_CAP = 0.8
_VERDICT_VALUES = {"not_comparable": -2, "worse": -1, "open": 0, "within_tolerance": 1}
_SUMMED = {
    m.INPUT: attrgetter("usage.input_tokens"),
    m.CACHED: attrgetter("usage.cached_tokens"),
    m.CACHE_WRITE: attrgetter("usage.cache_write_tokens"),
    m.WASTED: attrgetter("wasted_tokens"),
    m.COST: attrgetter("cost_usd"),
    m.WASTED_COST: attrgetter("wasted_cost_usd"),
    m.ESTIMATED_COST: attrgetter("estimated_cost_usd"),
    m.WAIT: attrgetter("wait_s"),
}
_SUMMED_IF_KNOWN = {
    m.OUTPUT: attrgetter("usage.output_tokens"),
    m.REASONING: attrgetter("usage.reasoning_tokens"),
    m.REASONING_COST: attrgetter("reasoning_cost_usd"),
}
"""A known 0 creates the series, and an unknown value does not."""
_OBSERVED: dict[Metric, Callable[[CallReport], float | None]] = {
    m.CALL_REASONING: _get_reasoning_tokens,
    m.CALL_INPUT: attrgetter("usage.input_tokens"),
    m.CALL_OUTPUT: attrgetter("usage.output_tokens"),
    m.FIRST_CHUNK: attrgetter("first_chunk_s"),
    m.FIRST_TOKEN: _get_first_token_s,
}


def compute_readings(reports: Sequence[CallReport]) -> list[Reading]:
    """For the reports of one label set. Each counter gets one reading, however many reports there are."""
    readings: list[Reading] = list(Counter(_list_events(reports)).items())
    readings += [(metric, total) for metric, get in _SUMMED.items() if (total := sum(filter(None, map(get, reports))))]
    readings += [
        (metric, total)
        for metric, get in _SUMMED_IF_KNOWN.items()
        if (total := sum_known(map(get, reports))) is not None
    ]
    readings += _sum_subtotals(reports).items()
    readings += [
        (metric, value) for metric, get in _OBSERVED.items() for value in map(get, reports) if value is not None
    ]
    readings += [
        ((m.DURATION, error) if (error := report.error or report.error_type) else m.DURATION, report.duration_s)
        for report in reports
        if report.attempts and report.service_tier != "batch"  # a batch line's hours are not a caller's latency
    ]
    if recommended_cap := reports[-1].floor:
        readings.append((m.RECOMMENDED_CAP, recommended_cap))
    return readings


def compute_finding_readings(findings: Sequence[ShadowFinding]) -> Iterator[Reading]:
    for found in findings:
        values = {
            m.SHADOW_GAP: found.gap,
            m.SHADOW_GAP_LOW: found.gap_low,
            m.SHADOW_GAP_HIGH: found.gap_high,
            m.SHADOW_SAVING: found.saving_usd_per_month,
            m.SHADOW_WAIT: found.wait_change_s,
            m.SHADOW_VERDICT: _VERDICT_VALUES[found.verdict] + found.is_adopted,
        }
        labels = (str(found.candidate), ", ".join(found.candidate.as_rules()))
        yield from (((metric, *labels), value) for metric, value in values.items() if value is not None)


def _sum_subtotals(reports: Sequence[CallReport]) -> dict[Point, float]:
    """Sum the parts of the totals that are in each service tier, estimated, uncounted or in loops."""
    totals: dict[Point, float] = {}

    def add_amount(point: Point, amount: float | None) -> None:
        if amount:
            totals[point] = totals.get(point, 0) + amount

    for report in reports:
        if report.service_tier or report.usage.output_tokens is not None:
            add_amount((m.TIER_CALLS, tier := bound_label(report.service_tier or "unknown")), 1)
            add_amount((m.TIER_COST, tier), report.cost_usd)
        for attempt in report.attempts:
            usage = attempt.usage
            if usage.reasoning_tokens is None:
                add_amount(m.UNCOUNTED_OUTPUT, usage.output_tokens)
            elif usage.reasoning_is_estimated:
                add_amount(m.ESTIMATED_REASONING, usage.reasoning_tokens)
            # A cost that the server states for a model with no known rates has no reasoning share either.
            if usage.reasoning_tokens is None or report.reasoning_cost_usd is None:
                add_amount(m.UNCOUNTED_COST, attempt.cost_usd)
            if usage.output_is_estimated:
                add_amount(m.ESTIMATED_OUTPUT, usage.output_tokens)
            if attempt.cut == "loop":
                add_amount(m.LOOPS, 1)
                add_amount(m.LOOP_TOKENS, usage.output_tokens)
    return totals


def _list_events(reports: Sequence[CallReport]) -> Iterator[Point]:
    for report in reports:
        yield m.CALLS, report.outcome
        if report.refused:
            yield m.REFUSALS, report.refused
        if report.unpriced or report.cost_partial:
            yield m.UNPRICED, report.unpriced or "partial"
        if has_uncounted_reasoning(report):
            yield m.UNCOUNTED
        for change in report.changes:
            yield m.CHANGES, change.cause, "true" if change.applied else "false"
        for attempt in report.attempts:
            if attempt.error and attempt.outcome != "abandoned":
                yield m.ERRORS, attempt.error
            if attempt.retry_of:
                yield m.RETRIES, attempt.retry_of
            if attempt.cut == "reasoning_limit":
                continue  # `max_reasoning_tokens` took effect, which is not a truncation
            if attempt.cut:
                yield m.TRUNCATIONS, attempt.cut
            elif attempt.cap and (attempt.usage.output_tokens or 0) > attempt.cap * attempt.choices * _NEAR_CAP:
                yield m.NEAR_CAP
