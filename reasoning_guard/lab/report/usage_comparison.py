"""A comparison of two periods as a summary of causes, and as tables."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import copysign, sqrt
from typing import NamedTuple

from reasoning_guard.lab.report.formats import (
    UNKNOWN,
    Cell,
    ReportTable,
    format_count,
    format_fraction,
    format_integer,
    format_usd,
)
from reasoning_guard.lab.report.usage_format import (
    format_mean,
    format_mix,
    format_route,
    format_seconds,
    format_share,
    mark_estimate,
)
from reasoning_guard.lab.usage.comparison import NOISE_STANDARD_ERRORS, Comparison, PeriodUsage, RouteChange
from reasoning_guard.lab.usage.decomposition import Part
from reasoning_guard.lab.usage.performance import ErrorCount

_MAX_ROWS = 10
_MAX_CAUSES = 5
_MIN_CAUSE_SHARE = 0.03  # of the earlier spend or mean duration
_MIN_CACHED_SHARE_CHANGE = 0.15
_NO_ERRORS = ErrorCount(0, 0)


class _Factor(NamedTuple):
    label: str
    indicator: str
    """The figure whose change is the evidence for this part."""
    format_value: Callable[[PeriodUsage], str]
    is_noisy: bool = True
    """Whether it varies between samples of the same traffic as much as the total does."""


def _format_cost_per_call(usage: PeriodUsage) -> str:
    billed_count = usage.calls - usage.unpriced - usage.free
    return format_usd((usage.spend_usd or 0) / billed_count if billed_count else None, rounding="significant")


_FACTORS: dict[Part, _Factor] = {
    "volume": _Factor("volume", "calls", lambda usage: format_integer(usage.calls)),
    "route_mix": _Factor("route mix", "calls", lambda usage: format_integer(usage.calls)),
    "unpriced_calls": _Factor(
        "unpriced calls", "calls of unknown cost", lambda usage: format_integer(usage.unpriced), False
    ),
    "free_calls": _Factor(
        "free calls", "calls that failed at no cost", lambda usage: format_integer(usage.free), False
    ),
    "mix": _Factor("model and effort", "setting", lambda usage: format_mix(usage.settings)),
    "waits": _Factor(
        "backoff and limiter waits", "mean wait", lambda usage: format_seconds(usage.latency.mean_wait_s), False
    ),
    "errors": _Factor(
        "errors and their retries", "calls with an error", lambda usage: format_integer(usage.calls_with_errors), False
    ),
    "thinking_length": _Factor(
        "reasoning length",
        "reasoning tokens per response",
        lambda usage: mark_estimate(format_mean(usage.mean_reasoning_tokens), usage.reasoning_is_estimated),
    ),
    "answer_length": _Factor(
        "answer length", "visible tokens per response", lambda usage: format_mean(usage.mean_answer_tokens)
    ),
    "output_length": _Factor(
        "output length", "output tokens per response", lambda usage: format_mean(usage.mean_output_tokens)
    ),
    "input_length": _Factor(
        "input length", "input tokens per response", lambda usage: format_mean(usage.mean_input_tokens), False
    ),
    "retries": _Factor("retries", "discarded responses", lambda usage: format_integer(usage.retries)),
    "loops": _Factor("repetition loops", "loops", lambda usage: format_integer(usage.loops), False),
    "service_tier": _Factor("service tier", "tier", lambda usage: format_mix(usage.service_tiers), False),
    "cache": _Factor("prompt cache", "cached input", lambda usage: format_share(usage.cached_share)),
    "price": _Factor("list price and fees", "cost per call", _format_cost_per_call, False),
    "token_speed": _Factor("token speed", "tokens per second", lambda usage: format_mean(usage.tokens_per_second)),
    "not_split": _Factor(
        "not split", "output tokens per response", lambda usage: format_mean(usage.mean_output_tokens)
    ),
}


@dataclass(frozen=True, slots=True)
class Finding:
    """The change in one of spend, latency, errors and policy, with its main causes."""

    headline: str
    causes: list[str]


@dataclass(frozen=True, slots=True)
class WaterfallStep:
    label: str
    evidence: str
    start_usd: float
    usd: float
    text: str
    """The amount, rounded so that the steps still add up."""
    is_total: bool = False


def list_findings(comparison: Comparison) -> list[Finding]:
    before, after = comparison.before, comparison.after
    findings = [_explain_spend(comparison), _explain_latency(comparison), _explain_errors(comparison)]
    if (
        before.policy_versions
        and after.policy_versions
        and before.policy_versions.keys() != after.policy_versions.keys()
    ):
        findings.append(Finding(f"Policy version: {_format_pair(comparison, _format_policy_versions)}", []))
    return findings


def list_waterfall_steps(comparison: Comparison) -> list[WaterfallStep]:
    """Return the earlier spend, the parts that do not round to 0, and the later spend."""
    digits, level = _choose_digits(comparison), comparison.before.spend_usd or 0

    def build_total(label: str, usage: PeriodUsage) -> WaterfallStep:
        return WaterfallStep(label, str(usage.period), 0, usage.spend_usd or 0, _format_spend(usage, digits), True)

    steps = [build_total("before", comparison.before)]
    for part, usd in comparison.parts_usd.items():
        if rounded_usd := round(level + usd, digits) - round(level, digits):
            text = _format_usd_change(rounded_usd, digits)
            evidence = _format_evidence(comparison, part, _get_spend_parts)
            steps.append(WaterfallStep(_FACTORS[part].label, evidence, level, usd, text))
        level += usd
    return [*steps, build_total("after", comparison.after)]


def build_comparison_tables(comparison: Comparison) -> dict[str, ReportTable]:
    return {
        "spend_change": ReportTable(
            title="Why the spend changed",
            columns=["part", "evidence", "dollars"],
            rows=[[step.label, step.evidence, step.text] for step in list_waterfall_steps(comparison)],
            text_columns=2,
        ),
        "latency_change": ReportTable(
            title="Why the mean latency changed",
            columns=["part", "evidence", "time"],
            rows=[
                [
                    _FACTORS[part].label,
                    _format_evidence(comparison, part, _get_time_parts),
                    _format_time_change(seconds),
                ]
                for part, seconds in comparison.parts_s.items()
                if round(seconds, 3)
            ],
            text_columns=2,
        ),
        "error_change": ReportTable(
            title="Errors, before and after",
            columns=["error type", "routes", "failed requests", "failed calls"],
            rows=[_format_error_change(comparison, name) for name in _list_error_types(comparison)[:_MAX_ROWS]],
            text_columns=2,
        ),
        "route_change": _build_route_table(comparison),
    }


def list_comparison_warnings(
    comparison: Comparison, log_start: datetime | None, log_end: datetime | None
) -> Iterator[str]:
    durations = []
    for name, usage in (("earlier", comparison.before), ("later", comparison.after)):
        since, until = usage.period.since, usage.period.until
        if not (since and until):
            continue
        durations.append(until - since)
        margin = (until - since) / 10  # no call starts exactly at a bound
        if not usage.calls:
            yield f"The {name} period has no calls, so the whole change is volume."
        elif log_start and log_end and (log_start > since + margin or log_end < until - margin):
            yield f"The log covers only part of the {name} period. If a file is missing, volume is wrong."
        if usage.unpriced:
            unpriced = (
                f"{format_count(usage.unpriced, 'unpriced call')} ({format_fraction(usage.unpriced, usage.calls)})"
            )
            estimate = f" The estimate for unknown costs is {format_usd(usage.estimated_usd)}."
            yield f"The {name} period's spend leaves out {unpriced}.{estimate if usage.estimated_usd else ''}"
    if len(durations) == 2 and abs(durations[0] - durations[1]) > durations[0] / 100 and comparison.parts_usd["volume"]:
        unit = next((unit for unit in ("days", "minutes") if min(durations) >= timedelta(**{unit: 1})), "seconds")
        earlier, later = (duration / timedelta(**{unit: 1}) for duration in durations)
        yield f"The periods last {earlier:,.4g} and {later:,.4g} {unit}. The difference counts as volume."


def _get_spend_parts(change: Comparison | RouteChange) -> tuple[Mapping[Part, float], float]:
    return change.parts_usd, change.noise_usd


def _get_time_parts(change: Comparison | RouteChange) -> tuple[Mapping[Part, float], float]:
    return change.parts_s, change.noise_s


type _PartGetter = Callable[[Comparison | RouteChange], tuple[Mapping[Part, float], float]]


def _explain_spend(comparison: Comparison) -> Finding:
    before, after, digits = comparison.before, comparison.after, _choose_digits(comparison)
    headline = f"Spend: {_format_pair(comparison, lambda usage: _format_spend(usage, digits))}"
    headline += f"{_format_growth(before.spend_usd, after.spend_usd)}, for {before.calls:,} -> {after.calls:,} calls"
    scale_usd = before.spend_usd or 0
    causes = _list_causes(comparison, _get_spend_parts, scale_usd, lambda usd: _format_usd_change(usd, digits))
    # Attempts of unknown cost, such as loops that were stopped, are on the bill but not in the known spend.
    loop_usd = (after.loop_estimated_usd or 0) - (before.loop_estimated_usd or 0)
    other_usd = (after.estimated_usd or 0) - (before.estimated_usd or 0) - loop_usd
    for usd, label in ((loop_usd, "repetition loops that were stopped"), (other_usd, "attempts of unknown cost")):
        if round(usd, digits) and abs(usd) >= _MIN_CAUSE_SHARE * scale_usd:
            causes.append(f"~{_format_usd_change(usd, digits)} {label} (an estimate, not in the spend)")
    return Finding(headline, causes)


def _explain_latency(comparison: Comparison) -> Finding:
    old_s, new_s = comparison.before.latency.mean_s, comparison.after.latency.mean_s
    headline = f"Latency: mean {format_seconds(old_s)} -> {format_seconds(new_s)}{_format_growth(old_s, new_s)}"
    headline += f", p95 {_format_pair(comparison, lambda usage: format_seconds(usage.latency.p95_s))}"
    return Finding(headline, _list_causes(comparison, _get_time_parts, old_s or 0, _format_time_change))


def _explain_errors(comparison: Comparison) -> Finding:
    headline = f"Errors: {_format_pair(comparison, _format_request_error_rate)} of requests, "
    headline += f"{_format_pair(comparison, _format_call_error_rate)} of calls"
    causes = []
    for name in _list_error_types(comparison):
        old_count, new_count = _count_errors(comparison.before, name), _count_errors(comparison.after, name)
        # If the error rate were constant, the later share of these errors would be binomial.
        later_share = comparison.after.calls / (comparison.before.calls + comparison.after.calls)
        noise = NOISE_STANDARD_ERRORS * sqrt((old_count + new_count) * later_share * (1 - later_share))
        if not old_count or abs(new_count - (old_count + new_count) * later_share) > noise:
            _, routes, requests, calls = _format_error_change(comparison, name)
            causes.append(f"{name} on {routes}: {requests} requests, {calls} calls")
    return Finding(headline, causes[:_MAX_CAUSES])


def _list_causes(
    comparison: Comparison, get_parts: _PartGetter, scale: float, format_amount: Callable[[float], str]
) -> list[str]:
    """Describe the largest parts that exceed the sampling noise, in total or on their main route."""
    parts, _ = get_parts(comparison)
    candidates = [part for part in parts if abs(parts[part]) > _MIN_CAUSE_SHARE * scale]
    causes = []
    for part in sorted(candidates, key=lambda part: -abs(parts[part])):
        main_route = comparison if part in ("volume", "route_mix") else _rank_routes(comparison, part, get_parts)[0]
        if _exceeds_noise(comparison, part, get_parts) or _exceeds_noise(main_route, part, get_parts):
            evidence = _format_evidence(comparison, part, get_parts)
            causes.append(f"{format_amount(parts[part])} {_FACTORS[part].label} ({evidence})")
    if candidates and not causes:
        return ["no part exceeds the sampling noise"]
    return causes[:_MAX_CAUSES]


def _exceeds_noise(change: Comparison | RouteChange, part: Part, get_parts: _PartGetter) -> bool:
    (parts, noise), before, after = get_parts(change), change.before, change.after
    if part == "volume":  # arrivals are Poisson
        is_significant = abs(after.calls - before.calls) > NOISE_STANDARD_ERRORS * sqrt(after.calls + before.calls)
        return is_significant or not (before.calls and after.calls)
    if part == "cache" and abs((after.cached_share or 0) - (before.cached_share or 0)) > _MIN_CACHED_SHARE_CHANGE:
        return True  # however much the reasoning makes the spend vary
    return abs(parts[part]) > noise or not _FACTORS[part].is_noisy


def _find_main_cause(route: RouteChange) -> str:
    """Return the largest significant part of a route's change in spend, or else in latency."""
    for get_parts, scale in ((_get_spend_parts, route.before.spend_usd or 0), (_get_time_parts, 0)):
        parts, _ = get_parts(route)
        for part in sorted(parts, key=lambda part: -abs(parts[part])):
            if abs(parts[part]) > _MIN_CAUSE_SHARE * scale and _exceeds_noise(route, part, get_parts):
                return _FACTORS[part].label
    return "none beyond noise"


def _rank_routes(comparison: Comparison, part: Part, get_parts: _PartGetter) -> list[RouteChange]:
    """Return the routes that moved `part` in the direction of its total, largest first."""
    sign = copysign(1, get_parts(comparison)[0][part])
    routes = [route for route in comparison.routes if sign * get_parts(route)[0].get(part, 0) > 0]
    return sorted(routes, key=lambda route: -abs(get_parts(route)[0][part]))


def _format_evidence(comparison: Comparison, part: Part, get_parts: _PartGetter) -> str:
    factor = _FACTORS[part]
    if part == "volume":
        return f"{factor.indicator} {_format_pair(comparison, factor.format_value)}"
    routes = _rank_routes(comparison, part, get_parts)
    evidence = f"{format_route(routes[0].route)}: {factor.indicator} {_format_pair(routes[0], factor.format_value)}"
    amounts = [abs(get_parts(route)[0][part]) for route in routes]
    # Name another route only if it accounts for a tenth of the part, or if the first accounts for under half.
    others = [route for route, amount in zip(routes[1:], amounts[1:], strict=True) if amount >= sum(amounts) / 10]
    if others:
        return f"{evidence}; also {_join_routes(others)}"
    return (
        f"{evidence}; also {format_count(len(routes) - 1, 'other route')}"
        if amounts[0] < sum(amounts) / 2
        else evidence
    )


def _build_route_table(comparison: Comparison) -> ReportTable:
    digits, rows = _choose_digits(comparison), list[list[Cell]]()
    for route in comparison.routes[:_MAX_ROWS]:
        rows.append(
            [
                format_route(route.route),
                _find_main_cause(route),
                _format_pair(route, lambda usage: format_integer(usage.calls)),
                _format_pair(route, lambda usage: _format_spend(usage, digits)),
                _format_pair(route, lambda usage: format_seconds(usage.latency.p95_s)),
                _format_pair(route, _format_request_error_rate),
            ]
        )
    omitted_count = len(comparison.routes) - len(rows)
    return ReportTable(
        title="Routes, before and after",
        note=f"--json has {omitted_count:,} more, whose spend changed less." if omitted_count else None,
        columns=["route", "main cause", "calls", "spend", "p95 latency", "failed requests"],
        rows=rows,
        text_columns=2,
    )


def _list_error_types(comparison: Comparison) -> list[str]:
    """Return the error types of both periods, in descending order of their change per call."""

    def get_change(name: str) -> float:
        old, new = (_count_errors(usage, name) / max(usage.calls, 1) for usage in (comparison.before, comparison.after))
        return abs(new - old)

    return sorted(comparison.after.errors | comparison.before.errors, key=get_change, reverse=True)


def _count_errors(usage: PeriodUsage, name: str) -> int:
    errors = usage.errors.get(name, _NO_ERRORS)
    return max(errors.requests, errors.calls)


def _format_error_change(comparison: Comparison, name: str) -> list[str]:
    routes = [route for route in comparison.routes if name in route.before.errors or name in route.after.errors]
    routes.sort(key=lambda route: -abs(_count_errors(route.after, name) - _count_errors(route.before, name)))
    return [
        name,
        _join_routes(routes),
        _format_pair(comparison, lambda usage: format_integer(usage.errors.get(name, _NO_ERRORS).requests)),
        _format_pair(comparison, lambda usage: format_integer(usage.errors.get(name, _NO_ERRORS).calls)),
    ]


def _join_routes(routes: list[RouteChange]) -> str:
    names = ", ".join(format_route(route.route) for route in routes[:2])
    return f"{names} and {len(routes) - 2:,} more" if len(routes) > 2 else names


def _format_pair(change: Comparison | RouteChange, format_value: Callable[[PeriodUsage], str]) -> str:
    return " -> ".join(format_value(usage) if usage.calls else "no calls" for usage in (change.before, change.after))


def _format_request_error_rate(usage: PeriodUsage) -> str:
    return format_fraction(sum(errors.requests for errors in usage.errors.values()), usage.requests)


def _format_call_error_rate(usage: PeriodUsage) -> str:
    return format_fraction(sum(errors.calls for errors in usage.errors.values()), usage.calls)


def _format_policy_versions(usage: PeriodUsage) -> str:
    return format_mix(usage.policy_versions)


def _format_spend(usage: PeriodUsage, digits: int) -> str:
    if usage.spend_usd is None:
        return UNKNOWN
    return f"${usage.spend_usd:,.{digits}f}{'+' if usage.unpriced or usage.partly_priced else ''}"


def _format_growth(old: float | None, new: float | None) -> str:
    return f" ({new / old - 1:+z.1%})" if old and new is not None else ""


def _format_usd_change(usd: float, digits: int) -> str:
    sign = "" if not round(usd, digits) else "+" if usd > 0 else "-"
    return f"{sign}${abs(usd):,.{digits}f}"


def _format_time_change(seconds: float) -> str:
    return f"{'+' if seconds > 0 else '-'}{format_seconds(abs(seconds))}"


def _choose_digits(comparison: Comparison) -> int:
    return 4 if 0 < max(comparison.before.spend_usd or 0, comparison.after.spend_usd or 0) < 1 else 2
