"""A usage report as sentences and tables, for both the terminal and the page."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from reasoning_guard.lab.report.formats import (
    UNKNOWN,
    Cell,
    ReportTable,
    format_count,
    format_fraction,
    format_integer,
    format_usd,
)
from reasoning_guard.lab.report.usage_comparison import build_comparison_tables, list_comparison_warnings
from reasoning_guard.lab.report.usage_format import (
    format_mean,
    format_mix,
    format_route,
    format_seconds,
    format_share,
    mark_estimate,
)
from reasoning_guard.lab.report.usage_shadows import build_shadow_table
from reasoning_guard.lab.usage.database import MAX_ROUTES
from reasoning_guard.lab.usage.groups import Group, Grouping
from reasoning_guard.lab.usage.routes import (
    MIN_PROJECTION_DAYS,
    MONTH_DAYS,
    OTHERS,
    Enforcing,
    Percentile,
    RouteUsage,
    UnderCap,
)
from reasoning_guard.lab.usage.summary import UsageReport
from reasoning_guard.reports import ShadowFinding

_UNPRICED_REASONS = {
    "no_price": "no known price for the model",
    "no_usage": "no token counts",
    "inconsistent_usage": "token counts that do not add up",
}
_MISSING_VALUES = dict.fromkeys(("effort", "service_tier", "policy_version"), "(unknown)") | {"error_type": "(none)"}


def build_requested_tables(report: UsageReport) -> dict[str, ReportTable]:
    """Return the tables of the comparison, the grouping and the replayed caps, by name."""
    tables = build_comparison_tables(report.comparison) if report.comparison else {}
    if report.groups:
        tables["groups"] = _build_group_table(report.groups, " in the later period" * bool(report.comparison))
    tables["caps"] = _build_table(
        "Under another cap",
        "One attempt per call, with no retry. Unknown calls have no length, or were truncated by a lower cap.",
        ["cap", "finished", "truncated", "empty", "unknown", "spend", "as logged"],
        report.routes,
        lambda usage: map(_format_replay, usage.under_caps),
    )
    return {name: table for name, table in tables.items() if table.rows}


def build_route_tables(report: UsageReport) -> dict[str, ReportTable]:
    """Return the tables with a row for each route, by name."""
    routes, total = report.routes, report.total
    tables = {
        "spend": _build_table(
            "Spend",
            "Estimated is in addition to the spend, for calls that are unpriced because they returned no usage. "
            "Waste is the output of truncated responses that gave the caller nothing.",
            ["calls", "unpriced", "spend", "estimated", "wasted tokens", "waste", f"{MONTH_DAYS} days"],
            routes,
            lambda usage: [_format_costs(usage, report)],
            total=total,
        ),
        "errors": _build_table(
            "Errors",
            "Failed requests include those that were retried. Failed calls are what callers saw, so truncated "
            "requests can end in an empty_response call.",
            ["error type", "failed requests", "of requests", "failed calls", "of calls"],
            routes,
            _format_errors,
            text_columns=2,
        ),
        "latency": _build_table(
            "Latency",
            "The duration of whole calls. Wait is the mean time in backoff and limiter waits.",
            ["mean", "p50", "p95", "p99", "wait", "first token p95"],
            routes,
            lambda usage: [_format_latency(usage)],
            total=total,
        ),
        "tokens": _build_table(
            "Tokens",
            None,
            ["service tier", "input", "cached", "output"],
            routes,
            lambda usage: [_format_tokens(usage)],
            total=total,
            text_columns=2,
        ),
        "reasoning": _build_table(
            "Reasoning",
            "Only a shadow or a lab run can show that a lower effort is enough. Test the costliest route first.",
            ["effort", "cheaper setting", "tokens per call", "of output", "cost"],
            sorted(routes, key=lambda usage: -(usage.reasoning_usd or 0)),
            lambda usage: [_format_reasoning(usage, report.shadows)] if usage.reasoning_share != 0 else [],
            text_columns=3,
        ),
        "loops": _build_table(
            "Loops",
            "Responses that ended in a repetition loop. The tokens and cost of a stopped one are estimates (~).",
            ["loops", "stopped early", "output tokens", "cost"],
            routes,
            lambda usage: [_format_loops(usage)] if usage.loops.count else [],
            total=total,
        ),
        "lengths": _build_table(
            "Output lengths",
            "Output tokens, reasoning included. A truncated response is a lower bound; + means this or more.",
            ["models", "last cap", "p50", "p95", "p99", "truncated", "empty"],
            routes,
            lambda usage: [_format_lengths(usage)],
            text_columns=2,
        ),
        "enforcing": _build_table(
            "If enforced",
            "Calls in observe mode. Newly truncated calls finished, but exceed the cap that enforce mode would send.",
            ["observed", "changed", "refused", "truncated", "given a higher cap", "newly truncated"],
            routes,
            lambda usage: [_format_enforcement(usage.enforcing)] if usage.enforcing else [],
        ),
        "would_change": _build_table(
            "Changes that enforce mode would make",
            "The log cannot show how another effort or model would change the responses.",
            ["change", "calls"],
            routes,
            lambda usage: _format_counts(usage.enforcing.changes if usage.enforcing else {}),
            text_columns=2,
        ),
        "changes": _build_table(
            "Changes made",
            "What the guard did to calls in enforce mode.",
            ["change", "times"],
            routes,
            lambda usage: _format_counts(usage.changes),
            text_columns=2,
        ),
        "shadows": build_shadow_table(report.shadows),
    }
    return {name: table for name, table in tables.items() if table.rows}


def format_heading(report: UsageReport) -> str:
    selection = f" Selected: {report.period}." if report.period.since or report.period.until else ""
    if report.comparison and report.total.calls:
        return f"Before: {report.comparison.before.period}.\nAfter:  {report.period}."
    if report.total.calls:
        period = f"{report.first_call:%Y-%m-%d %H:%M} to {report.last_call:%Y-%m-%d %H:%M} UTC"
        return f"{format_count(report.total.calls, 'call')} from {period}.{selection}"
    if selection and report.log_start:
        selection += f" The log runs from {report.log_start:%Y-%m-%d %H:%M} to {report.log_end:%Y-%m-%d %H:%M} UTC."
    return f"No calls found.{selection}"


def list_warnings(report: UsageReport) -> Iterator[str]:
    total, torn = report.total, report.torn
    if torn.count:
        ellipsis = ", ..." if torn.count > len(torn.lines) else ""
        yield f"Skipped {format_count(torn.count, 'torn line')}: {', '.join(torn.lines)}{ellipsis}."
    if total.unpriced and not report.comparison:  # a comparison names those of each period
        reasons = "; ".join(
            f"{n:,} with {_UNPRICED_REASONS.get(reason, reason)}" for reason, n in total.unpriced.items()
        )
        yield f"The spend leaves out {format_count(sum(total.unpriced.values()), 'unpriced call')}: {reasons}."
    if total.refused:
        causes = ", ".join(f"{calls:,} {cause}" for cause, calls in total.refused.items())
        yield f"The calls include {sum(total.refused.values()):,} that the guard refused to send: {causes}."
    if failed_count := total.outcomes.get("failed", 0) - sum(total.refused.values()):
        yield f"{format_count(failed_count, 'call')} failed with an error, of {total.calls:,}."
    if filtered_count := total.outcomes.get("filtered"):
        yield f"A content filter stopped {format_count(filtered_count, 'call')}."
    if total.partly_priced:
        calls = format_count(total.partly_priced, "call")
        yield f"An attempt, a fee or a tier's rate is missing from the cost of {calls}."
    if total.reasoning_estimated:
        calls = format_count(total.reasoning_estimated, "call")
        yield f"The reasoning tokens of {calls} are estimated from their text. A ~ marks the figures that include them."
    if total.reasoning_uncounted:
        calls = format_count(total.reasoning_uncounted, "call")
        yield f"The reasoning count of {calls} is unknown or partial. The reasoning figures leave that output out."
    if total.length_unknown:
        calls = format_count(total.length_unknown, "call")
        yield f"The output length of {calls} is unknown. The lengths leave them out."
    if any(usage.route is None for usage in report.routes):
        yield f"All but the costliest {MAX_ROUTES} routes share one row. Select any of them with --route."
    if report.comparison:
        yield from list_comparison_warnings(report.comparison, report.log_start, report.log_end)
    elif total.calls and report.days < MIN_PROJECTION_DAYS:
        yield f"The log covers {report.days * 24:.1f} hours: too short to project a month, which takes a full day."
    elif total.calls and report.days < 7:
        yield f"The month is projected from {report.days:.1f} days, so it misses the weekly cycle."
    if total.calls and report.idle_days:
        idle_days = format_count(report.idle_days, "day")
        yield f"The log has {idle_days} with no calls. If a file is missing, the month is too low."


def list_key_figures(report: UsageReport) -> list[tuple[str, str]]:
    """Return each headline figure with its caption."""
    total = report.total
    return [
        (format_spend(total), "spent"),
        (_format_month(total, report), f"projected over {MONTH_DAYS} days"),
        (mark_estimate(format_share(total.reasoning_share), total.reasoning_estimated), "of output was reasoning"),
        (format_usd(total.wasted_usd, at_least=total.waste_unpriced > 0), "wasted on truncated responses"),
        (format_seconds(total.latency.p95_s), "p95 latency"),
        (format_fraction(sum(errors.calls for errors in total.errors.values()), total.calls), "of calls failed"),
    ]


def format_spend(usage: RouteUsage | Group) -> str:
    return format_usd(usage.spend_usd, at_least=bool(usage.unpriced or usage.partly_priced))


def _build_table(
    title: str,
    note: str | None,
    columns: Sequence[str],
    routes: Iterable[RouteUsage],
    format_rows: Callable[[RouteUsage], Iterable[Sequence[Cell]]],
    *,
    total: RouteUsage | None = None,
    text_columns: int = 1,
) -> ReportTable:
    rows = [[format_route(usage.route), *row] for usage in routes for row in format_rows(usage)]
    if total and len(rows) > 1:
        rows += [["(total)", *row] for row in format_rows(total)]
    return ReportTable(title=title, note=note, columns=["route", *columns], rows=rows, text_columns=text_columns)


def _build_group_table(grouping: Grouping, title_suffix: str) -> ReportTable:
    by, total, padding = grouping.by, grouping.total, [""] * (len(grouping.by) - 1)
    groups = [(list(map(_format_key, by, group.key or (), strict=True)), group) for group in grouping.rows]
    note = "Estimated is for attempts of unknown cost, and is no part of the spend."
    if grouping.rest:
        groups.append(([OTHERS, *padding], grouping.rest))
        note += f" All but the costliest {len(grouping.rows):,} share one row: see --top and --csv."
    if len(groups) > 1:
        groups.append((["(total)", *padding], total))
    return ReportTable(
        title=f"Spend by {', '.join(by)}{title_suffix}",
        note=note,
        columns=[*by, "calls", "unpriced", "spend", "estimated", "share", "input", "cached", "output", "reasoning"],
        rows=[[*names, *_format_group(group, total)] for names, group in groups],
        text_columns=len(by),
    )


def _format_key(dimension: str, value: str | None) -> str:
    return _MISSING_VALUES.get(dimension, "(untagged)") if value is None else value


def _format_group(group: Group, total: Group) -> list[Cell]:
    is_partial = group.usage_uncounted > 0
    reasoning_tokens = format_integer(group.reasoning_tokens, at_least=group.reasoning_uncounted > 0)
    return [
        format_integer(group.calls),
        format_integer(group.unpriced),
        format_spend(group),
        None if group.estimated_usd is None else format_usd(group.estimated_usd),
        format_share(group.spend_usd / total.spend_usd) if group.spend_usd is not None and total.spend_usd else None,
        format_integer(group.input_tokens, at_least=is_partial),
        format_integer(group.cached_tokens, at_least=is_partial or group.cache_uncounted_input > 0),
        mark_estimate(format_integer(group.output_tokens, at_least=is_partial), group.estimated_output_tokens),
        mark_estimate(reasoning_tokens, group.estimated_reasoning_tokens),
    ]


def _format_costs(usage: RouteUsage, report: UsageReport) -> list[Cell]:
    return [
        format_integer(usage.calls),
        format_integer(sum(usage.unpriced.values())),
        format_spend(usage),
        None if usage.estimated_usd is None else format_usd(usage.estimated_usd),
        mark_estimate(format_integer(usage.wasted_tokens, at_least=usage.waste_uncounted > 0), usage.waste_estimated),
        format_usd(usage.wasted_usd, at_least=usage.waste_unpriced > 0),
        _format_month(usage, report),
    ]


def _format_month(usage: RouteUsage, report: UsageReport) -> str:
    if report.days < MIN_PROJECTION_DAYS:
        return "too short"
    return format_usd(usage.month_usd, at_least=bool(usage.unpriced or usage.partly_priced))


def _format_errors(usage: RouteUsage) -> Iterator[list[Cell]]:
    for name, count in usage.errors.items():
        request_share = format_fraction(count.requests, usage.requests) if usage.requests else None
        yield [
            name,
            format_integer(count.requests),
            request_share,
            format_integer(count.calls),
            format_fraction(count.calls, usage.calls),
        ]


def _format_latency(usage: RouteUsage) -> list[Cell]:
    latency = usage.latency
    return [
        *map(format_seconds, (latency.mean_s, latency.p50_s, latency.p95_s, latency.p99_s, latency.mean_wait_s)),
        None if latency.first_token_p95_s is None else format_seconds(latency.first_token_p95_s),
    ]


def _format_tokens(usage: RouteUsage) -> list[Cell]:
    is_partial = usage.usage_uncounted > 0
    return [
        format_mix(usage.service_tiers),
        format_integer(usage.input_tokens, at_least=is_partial),
        format_share(usage.cached_share),
        mark_estimate(format_integer(usage.output_tokens, at_least=is_partial), usage.estimated_output_tokens),
    ]


def _format_reasoning(usage: RouteUsage, findings: Iterable[ShadowFinding]) -> list[Cell]:
    findings = [finding for finding in findings if finding.route == usage.route]
    candidates = sorted({str(finding.candidate) for finding in findings if finding.is_cheapest})
    is_partial = bool(usage.unpriced or usage.reasoning_uncounted)
    figures = (
        format_mean(usage.mean_reasoning_tokens),
        format_share(usage.reasoning_share),
        format_usd(usage.reasoning_usd, at_least=is_partial),
    )
    return [
        format_mix(usage.efforts),
        ", ".join(candidates) or ("none proven" if findings else "not tested"),
        *(mark_estimate(figure, usage.reasoning_estimated) for figure in figures),
    ]


def _format_loops(usage: RouteUsage) -> list[Cell]:
    loops = usage.loops
    return [
        format_integer(loops.count),
        format_integer(loops.stopped),
        mark_estimate(format_integer(loops.tokens, at_least=loops.uncounted > 0), loops.stopped),
        mark_estimate(format_usd(loops.usd, at_least=loops.unpriced > 0), loops.estimated_usd),
    ]


def _format_lengths(usage: RouteUsage) -> list[Cell]:
    return [
        format_mix(usage.models),
        "none" if usage.last_cap is None else format_integer(usage.last_cap),
        *map(_format_percentile, (usage.p50, usage.p95, usage.p99)),
        format_fraction(usage.cut_replies or 0, usage.replies),
        format_fraction(usage.empty_replies or 0, usage.replies),
    ]


def _format_percentile(percentile: Percentile | None) -> str:
    return format_integer(percentile.tokens, at_least=percentile.at_least) if percentile else UNKNOWN


def _format_replay(replay: UnderCap) -> list[Cell]:
    call_count = replay.finished + replay.cut + replay.unknown
    counts = (replay.finished, replay.cut, replay.blank, replay.unknown)
    return [
        format_integer(replay.cap),
        *(UNKNOWN if count is None else format_fraction(count, call_count) for count in counts),
        " to ".join(dict.fromkeys((format_usd(replay.least_usd), format_usd(replay.most_usd)))),
        format_usd(replay.logged_usd),
    ]


def _format_enforcement(enforcing: Enforcing) -> list[Cell]:
    counts = (enforcing.observed, enforcing.changed, enforcing.refused, enforcing.cut, enforcing.given_room)
    return [*map(format_integer, counts), format_integer(enforcing.newly_cut, at_least=enforcing.newly_cut_unknown > 0)]


def _format_counts(counts: Mapping[str, int]) -> list[list[Cell]]:
    return [[name, format_integer(count)] for name, count in counts.items()]
