"""The lab's self-contained HTML page and its plots."""

from itertools import islice
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from reasoning_guard.lab.analysis.findings import Findings
from reasoning_guard.lab.analysis.intervals import Figure, estimate_rate
from reasoning_guard.lab.analysis.metrics import VERDICTS
from reasoning_guard.lab.analysis.reference import ReferenceFindings
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.report import lab_text
from reasoning_guard.lab.report.html import ALERT, COLORS, MUTED, create_plot, encode_data_url, render_template
from reasoning_guard.lab.report.lab_tables import build_tables
from reasoning_guard.lab.report.lab_text import UNIT_NAMES

_LINE_COLOR = "#0f172a"
_MAX_LISTED_QUESTIONS = 100  # for each verdict


def render_page(findings: Findings | ReferenceFindings) -> str:
    context = {"findings": findings, "text": lab_text, "tables": build_tables(findings)}
    if isinstance(findings, ReferenceFindings):
        return render_template("lab.html", **context, has_known_answers=False, gap_plot=_plot_gaps(findings))
    questions = {
        verdict: list(islice((q for q in findings.questions if q.verdict == verdict), _MAX_LISTED_QUESTIONS))
        for verdict in reversed(VERDICTS)
    }
    return render_template(
        "lab.html",
        **context,
        has_known_answers=True,
        questions_by_verdict=questions,
        verdict_descriptions=VERDICTS,
        cost_plot=_plot_costs(findings),
        vote_plot=_plot_votes(findings),
        length_plot=_plot_lengths(findings),
        agreement_plot=_plot_agreement(findings),
    )


def measure_plotted_points(findings: Findings) -> dict[Strategy, tuple[float, Figure]]:
    """Return each strategy's cost and accuracy, cheapest first, on the same questions as the headline's figures."""
    rows = list(findings.recommendation.held_out) if findings.recommendation else slice(None)
    points = {s: (float(own.cost[rows].mean()), estimate_rate(own.accuracy[rows])) for s, own in findings.stats.items()}
    return dict(sorted(points.items(), key=lambda item: item[1][0]))


def _plot_costs(findings: Findings) -> str:
    fig, plot = create_plot(10.5, 4.2)
    points = measure_plotted_points(findings)

    def plot_strategies(strategies: list[Strategy], **style: Any) -> None:
        if strategies:
            plot.scatter([points[s][0] for s in strategies], [points[s][1].value for s in strategies], **style)

    def plot_interval(strategy: Strategy, **style: Any) -> None:
        cost, accuracy = points[strategy]
        errors = [[accuracy.value - accuracy.low], [accuracy.high - accuracy.value]]
        plot.errorbar(cost, accuracy.value, errors, elinewidth=1, **style)

    costs, accuracies = zip(*((cost, accuracy.value) for cost, accuracy in points.values()), strict=True)
    best = np.maximum.accumulate(accuracies)
    plot.step(costs, best, where="post", color=_LINE_COLOR, linewidth=1, label="best accuracy at this cost")
    cascades = [strategy for strategy in points if strategy.cheap]
    plot_strategies(cascades, s=18, marker="^", color=MUTED, alpha=0.55, linewidth=0, label="cascade of two settings")
    for index, pool in enumerate(findings.pools.pools):
        votes = [strategy for strategy in points if strategy.setting == pool.setting and not strategy.cheap]
        plot_strategies(votes, s=18, color=_get_color(index), linewidth=0)
        plot_interval(Strategy(pool.setting), fmt="s", color=_get_color(index), label=_format_label(str(pool.setting)))
    if chosen := findings.recommendation:
        name = "most accurate" if chosen.verdict in ("missed", "unreachable") else "recommended"
        label = f"{name}: {chosen.accuracy.value:.1%}"
        plot_interval(
            chosen.strategy, fmt="*", markersize=16, color=ALERT, markeredgecolor="white", zorder=5, label=label
        )
    _set_log_axis(plot, prefix="$" if findings.unit == "usd" else "")
    _set_accuracy_axis(plot, f"{UNIT_NAMES[findings.unit]} per question")
    plot.legend(frameon=False, fontsize=9, loc="lower right")
    return encode_data_url(fig)


def _plot_votes(findings: Findings) -> str:
    fig, plot = create_plot(5.6, 3.7)
    for index, setting in enumerate(findings.settings):
        points = [point for point in findings.curves if point.setting == setting.setting]
        sizes, color = [point.n for point in points], _get_color(index)
        votes = [point.vote for point in points]
        plot.plot(sizes, [v.value for v in votes], ".-", color=color, label=_format_label(setting.setting))
        plot.fill_between(sizes, [v.low for v in votes], [v.high for v in votes], color=color, alpha=0.1, linewidth=0)
        plot.plot(sizes, [point.best_of.value for point in points], "--", color=color, linewidth=1)
    plot.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _set_accuracy_axis(plot, "number of calls")
    plot.legend(frameon=False, fontsize=8, loc="lower right")
    return encode_data_url(fig)


def _plot_lengths(findings: Findings) -> str | None:
    pools = findings.pools.pools
    known = [pool.tokens[pool.tokens > 0] for pool in pools]
    if not any(map(len, known)):
        return None
    fig, plot = create_plot(5.6, 3.7)
    all_tokens = np.concatenate(known)
    bins = np.geomspace(all_tokens.min() * 0.95, all_tokens.max() * 1.001, 36)
    for index, (pool, tokens) in enumerate(zip(pools, known, strict=True)):
        shares = np.histogram(tokens, bins)[0] / max(len(tokens), 1)
        plot.stairs(shares, bins, color=_get_color(index), fill=True, alpha=0.15)
        plot.stairs(shares, bins, color=_get_color(index), label=_format_label(str(pool.setting)))
    for cap in {pool.setting.cap for pool in pools if pool.setting.cap}:
        plot.axvline(cap, color=ALERT, linestyle=":", linewidth=1.2)
        style = {"color": ALERT, "fontsize": 8, "rotation": 90, "ha": "right", "va": "top"}
        plot.text(cap, 0.98, f"limit {cap:,} ", transform=plot.get_xaxis_transform(), **style)
    _set_log_axis(plot)
    plot.set_ylim(top=plot.get_ylim()[1] * 1.3)
    plot.yaxis.set_major_formatter(PercentFormatter(1))
    plot.set(xlabel="output tokens", ylabel="share of responses")
    plot.legend(frameon=False, fontsize=8, loc="upper left")
    return encode_data_url(fig)


def _plot_agreement(findings: Findings) -> str | None:
    if not any(step.accuracy for step in findings.agreement):
        return None
    fig, plot = create_plot(10.5, 3.4)
    for index, setting in enumerate(findings.settings):
        steps = [step for step in findings.agreement if step.setting == setting.setting]
        points = [(step.automated.value, step.accuracy.value) for step in steps if step.accuracy]
        if points:
            plot.plot(*zip(*points, strict=True), "o-", color=_get_color(index), label=_format_label(setting.setting))
    plot.xaxis.set_major_formatter(PercentFormatter(1))
    _set_accuracy_axis(plot, "share of questions accepted")
    plot.legend(frameon=False, fontsize=9, loc="lower left")
    return encode_data_url(fig)


def _plot_gaps(findings: ReferenceFindings) -> str:
    fig, plot = create_plot(10.5, 3.8)
    for index, result in enumerate(findings.settings):
        style = {"color": _get_color(index), "label": _format_label(result.setting)}
        if result.verdict == "reference":
            plot.plot(result.cost.value, 0, "D", **style)
        elif gap := result.gap:
            spread = [[100 * (gap.value - gap.low)], [100 * (gap.high - gap.value)]]
            plot.errorbar(result.cost.value, 100 * gap.value, spread, fmt="s", elinewidth=1, capsize=3, **style)
    plot.axhline(100 * findings.tolerance, color=ALERT, linestyle=":", linewidth=1.2, label="tolerance")
    _set_log_axis(plot, prefix="$" if findings.unit == "usd" else "")
    plot.set(xlabel=f"{UNIT_NAMES[findings.unit]} per question", ylabel="agreement lost, in percentage points")
    plot.legend(frameon=False, fontsize=9, loc="upper right")
    return encode_data_url(fig)


def _get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _format_label(name: str) -> str:
    if len(name) > 44:
        name = f"{name[:24]}…{name[-19:]}"
    # A legend hides a label that starts with an underscore.
    return f" {name}" if name.startswith("_") else name


def _set_log_axis(plot: Any, prefix: str = "") -> None:
    plot.set_xscale("log")
    low, high = plot.get_xlim()
    plot.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    plot.xaxis.set_major_formatter(FuncFormatter(lambda x, _: prefix + f"{x:,.8f}".rstrip("0").rstrip(".")))
    plot.xaxis.set_minor_formatter(NullFormatter())


def _set_accuracy_axis(plot: Any, x_label: str) -> None:
    plot.yaxis.set_major_formatter(PercentFormatter(1))
    plot.set(xlabel=x_label, ylabel="accuracy")
