"""A usage report as one page with plots."""

from datetime import datetime, timedelta

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from reasoning_guard.lab.report.html import ALERT, COLORS, MUTED, create_plot, encode_data_url, render_template
from reasoning_guard.lab.report.usage_comparison import list_findings, list_waterfall_steps
from reasoning_guard.lab.report.usage_format import format_route
from reasoning_guard.lab.report.usage_shadows import build_shadow_policies
from reasoning_guard.lab.report.usage_tables import (
    build_requested_tables,
    build_route_tables,
    format_heading,
    format_spend,
    list_key_figures,
    list_warnings,
)
from reasoning_guard.lab.usage import Comparison, Grouping, RouteUsage, UsageReport

_MAX_PLOTTED_ROUTES = 8
_LIGHT_BLUE = "#bfdbfe"
_WATERFALL_BAR_WIDTH = 0.62


def render_usage_page(report: UsageReport) -> str:
    priced = [usage for usage in report.routes if usage.spend_usd][:_MAX_PLOTTED_ROUTES]
    measured = [usage for usage in report.routes if usage.replies]
    return render_template(
        "usage.html",
        heading=format_heading(report),
        findings=list_findings(report.comparison) if report.comparison else [],
        cards=list_key_figures(report) if report.routes else [],
        warnings=list(list_warnings(report)),
        tables=build_requested_tables(report) | build_route_tables(report),
        policies=build_shadow_policies(report.shadows),
        waterfall=report.comparison and _plot_waterfall(report.comparison),
        spend_plots=[_plot_spend_by_route(priced), _plot_timeline(report.timeline)] if priced else [],
        length_plots=[_plot_lengths(usage) for usage in measured[:_MAX_PLOTTED_ROUTES]],
        unplotted_count=max(len(measured) - _MAX_PLOTTED_ROUTES, 0),
    )


def _plot_waterfall(comparison: Comparison) -> str:
    steps, width = list_waterfall_steps(comparison), _WATERFALL_BAR_WIDTH
    ends = [step.start_usd + step.usd for step in steps]
    fig, plot = create_plot(9.5, 3.8)
    for index, (step, end) in enumerate(zip(steps, ends, strict=True)):
        color = COLORS[7] if step.is_total else COLORS[1] if step.usd > 0 else COLORS[0]
        plot.bar(index, step.usd, width, step.start_usd, color=color)
        top = (index, max(step.start_usd, end))
        plot.annotate(step.text, top, (0, 4), textcoords="offset points", ha="center", fontsize=9)
        if index + 1 < len(steps):
            plot.hlines(end, index - width / 2, index + 1 + width / 2, color=MUTED, linewidth=0.7)
    plot.set_xticks(range(len(steps)), [step.label.replace(" ", "\n") for step in steps])
    plot.set_ylim(0, max(ends) * 1.12 or 1)
    plot.yaxis.set_major_formatter(FuncFormatter(lambda usd, _: f"${usd:,.10g}"))
    plot.grid(False, axis="x")
    return encode_data_url(fig)


def _plot_spend_by_route(routes: list[RouteUsage]) -> tuple[str, str]:
    fig, plot = create_plot(5.4, 3)
    positions = np.arange(len(routes))
    bars = plot.barh(positions, [usage.spend_usd for usage in routes], 0.66, color=_LIGHT_BLUE, label="all")
    plot.barh(positions, [usage.reasoning_usd or 0 for usage in routes], 0.66, color=COLORS[0], label="reasoning")
    plot.barh(positions, [usage.wasted_usd or 0 for usage in routes], 0.22, color=ALERT, label="waste")
    totals = [format_spend(usage) + (", reasoning unknown" if usage.reasoning_usd is None else "") for usage in routes]
    plot.bar_label(bars, totals, padding=4, fontsize=9)
    plot.set_yticks(positions, [_truncate_label(format_route(usage.route)) for usage in routes])
    plot.set(xticks=[], ylim=(max(len(routes), 3) - 0.5, -0.5))
    plot.margins(x=0.22)
    plot.grid(False)
    fig.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    return "The costliest routes", encode_data_url(fig)


def _plot_timeline(timeline: Grouping) -> tuple[str, str]:
    (unit,) = timeline.by
    by_time = {datetime.fromisoformat(str(row.key[0])): row.spend_usd or 0 for row in timeline.rows if row.key}
    fig, plot = create_plot(5.4, 3)
    step = timedelta(**{f"{unit}s": 1})
    plot.bar(list(by_time), list(by_time.values()), step * 0.85, align="edge")
    plot.set_xlim(min(by_time) - step, max(by_time) + 2 * step)
    locator = AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
    plot.xaxis.set_major_locator(locator)
    plot.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))  # type: ignore[no-untyped-call]
    plot.yaxis.set_major_formatter(FuncFormatter(lambda usd, _: f"${usd:,g}"))
    return f"Spend per {unit} (UTC)", encode_data_url(fig)


def _plot_lengths(usage: RouteUsage) -> tuple[str, str]:
    lines = [(under.cap, f"what if {under.cap:,}", COLORS[1], "--") for under in usage.under_caps]
    if usage.last_cap:
        lines.insert(0, (usage.last_cap, f"last cap {usage.last_cap:,}", "#0f172a", "-"))
    if usage.p95 and not usage.p95.at_least:
        lines.insert(0, (usage.p95.tokens, f"p95 {usage.p95.tokens:,}", MUTED, ":"))
    counts = (usage.finished_lengths, usage.truncated_lengths)
    marks = [*counts[0], *counts[1], *(tokens for tokens, *_ in lines)]
    low, high = max(min(marks), 1) / 1.3, max(*marks, 1) * 1.3
    edges = np.geomspace(low, high, 49)

    fig, plot = create_plot(5.4, 2.7)
    below = np.zeros(len(edges) - 1)
    for lengths, name, color in zip(counts, ("finished", "truncated"), (COLORS[0], ALERT), strict=True):
        if lengths:
            calls, _ = np.histogram([max(length, 1) for length in lengths], edges, weights=list(lengths.values()))
            plot.bar(edges[:-1], calls, np.diff(edges) * 0.88, below, align="edge", color=color, label=name)
            below = below + calls
    for tokens, name, color, style in lines:
        plot.axvline(tokens, color=color, linestyle=style, linewidth=1.2, label=name)
    plot.set(xscale="log", xlim=(low, high), ylim=(0, below.max() * 1.08))
    plot.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    plot.xaxis.set_minor_formatter(NullFormatter())
    plot.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axis, name in ((plot.xaxis, "output tokens"), (plot.yaxis, "calls")):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axis.set_label_text(name, color=MUTED, fontsize=9)
    fig.legend(loc="outside upper right", ncols=5, frameon=False, fontsize=8, handlelength=1.4, columnspacing=1)
    return format_route(usage.route), encode_data_url(fig)


def _truncate_label(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 22 else name[:21] + "…"
