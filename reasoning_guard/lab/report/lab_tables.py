"""A lab run's tables, for both the terminal and the HTML page."""

from collections.abc import Sequence

from reasoning_guard.lab.analysis.findings import Findings, StrategyResult
from reasoning_guard.lab.analysis.metrics import VERDICTS, PartResult
from reasoning_guard.lab.analysis.pools import Unit
from reasoning_guard.lab.analysis.reference import ReferenceFindings
from reasoning_guard.lab.report.formats import Cell, ReportTable, format_integer
from reasoning_guard.lab.report.lab_text import format_amount, format_percent, format_points, format_spend
from reasoning_guard.lab.run.budget import Spend
from reasoning_guard.lab.run.experiment import Estimate
from reasoning_guard.lab.run.trial import TrialResult

_GAP_VERDICTS = {"reference": "reference", "within": "yes", "open": "too close to call", "outside": "no"}


def build_tables(findings: Findings | ReferenceFindings) -> list[ReportTable]:
    if isinstance(findings, ReferenceFindings):
        return [_build_gap_table(findings)]
    tables = [
        _build_accuracy_table(findings),
        _build_label_table(findings),
        _build_field_table(findings),
        _build_agreement_table(findings),
        _build_length_table(findings),
        _build_frontier_table(findings),
        _build_verdict_table(findings),
    ]
    return [table for table in tables if table.rows]


def _build_accuracy_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="One call to each setting",
        columns=["setting", "repeats", "accuracy", "truncated", "failed", "cost", "cost per correct answer"],
        rows=[
            [
                result.setting,
                str(result.repeats),
                format_percent(result.accuracy),
                format_percent(result.truncated),
                format_percent(result.failed),
                format_amount(result.cost, findings.unit),
                format_amount(result.cost_per_correct, findings.unit),
            ]
            for result in findings.settings
        ],
    )


def _build_label_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="Accuracy of one call, by known label",
        columns=["label", "most frequent mistake", "questions", *(result.setting for result in findings.settings)],
        rows=[[part.name, part.commonest_error or "-", *_format_part(part)] for part in findings.labels],
        text_columns=2,
    )


def _build_field_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="Accuracy of one call, by field",
        columns=["field", "questions", *(result.setting for result in findings.settings)],
        rows=[[part.name, *_format_part(part)] for part in findings.fields],
    )


def _format_part(part: PartResult) -> list[Cell]:
    return [format_integer(part.questions), *map(format_percent, part.accuracy)]


def _build_agreement_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="Sending uncertain questions to a person",
        note=(
            "Make several calls, accept the answer if enough of them agree, and send the other questions to a person. "
            'To do that, set vote = { n = ..., rule = "fixed" } on the route, and check each report\'s agreement.'
        ),
        columns=["setting", "accepted if", "questions accepted", "their accuracy", "accuracy of the rest", "cost"],
        rows=[
            [
                step.setting,
                f"{step.agree} of {step.n} agree",
                format_percent(step.automated),
                format_percent(step.accuracy) if step.accuracy else None,
                format_percent(step.accuracy_of_rest) if step.accuracy_of_rest else None,
                format_amount(step.cost, findings.unit),
            ]
            for step in findings.agreement
        ],
        text_columns=2,
    )


def _build_length_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="Output tokens and latency",
        columns=["setting", "tokens p50", "tokens p95", "seconds p50", "seconds p95", "seconds to first token p50"],
        rows=[
            [
                result.setting,
                format_amount(result.tokens_p50),
                format_amount(result.tokens_p95),
                format_amount(result.seconds_p50),
                format_amount(result.seconds_p95),
                format_amount(result.first_token_p50),
            ]
            for result in findings.settings
        ],
    )


def _build_frontier_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="The cheapest strategy for each level of accuracy",
        note="These are simulated on all questions, so they can differ from the results on the held-out half.",
        columns=["strategy", "accuracy", "cost", "mean calls"],
        rows=[
            [
                result.strategy.format_description(),
                format_percent(result.accuracy),
                format_amount(result.cost, findings.unit),
                format_amount(result.samples),
            ]
            for result in _select_frontier(findings)
        ],
    )


def _select_frontier(findings: Findings) -> list[StrategyResult]:
    """Return about ten steps of the Pareto frontier, and the recommended strategy."""
    frontier = [result for result in findings.strategies if result.on_frontier]
    cheapest, best = frontier[0], frontier[-1]
    step = (best.accuracy.value - cheapest.accuracy.value) / 10
    kept = [cheapest]
    for result in frontier[1:]:
        if result.accuracy.value >= kept[-1].accuracy.value + step or result is best:
            kept.append(result)
    chosen = findings.recommendation.strategy if findings.recommendation else None
    return [result for result in findings.strategies if result in kept or result.strategy == chosen]


def _build_verdict_table(findings: Findings) -> ReportTable:
    return ReportTable(
        title="Do more calls or a stronger setting help?",
        columns=["result", "share of questions"],
        rows=[[VERDICTS[name], format_percent(share)] for name, share in findings.verdicts.items()],
    )


def _build_gap_table(findings: ReferenceFindings) -> ReportTable:
    return ReportTable(
        title=f"One call to each setting, compared with {findings.reference}",
        note="Agreement lost is how much less often a setting agrees with the reference than that does with itself.",
        columns=[
            "setting",
            "within tolerance",
            "agreement lost",
            "agreement",
            "questions",
            "answered",
            "failed",
            "cost",
            "seconds p50",
        ],
        rows=[
            [
                result.setting,
                "not judged" if findings.withheld and result.verdict != "reference" else _GAP_VERDICTS[result.verdict],
                format_points(result.gap) if result.gap else None,
                format_percent(result.agreement) if result.agreement else None,
                format_integer(result.questions),
                format_percent(result.answered).value,
                format_percent(result.failed).value,
                format_amount(result.cost, findings.unit),
                format_amount(result.seconds_p50),
            ]
            for result in findings.settings
        ],
        text_columns=2,
    )


def build_estimate_table(estimates: Sequence[Estimate]) -> ReportTable:
    rows = [
        [
            estimate.setting,
            format_integer(estimate.calls),
            f"{estimate.response_tokens:,}, {'measured' if estimate.measured else 'assumed'}",
            format_spend(estimate.expected),
            format_spend(estimate.maximum),
        ]
        for estimate in estimates
    ]
    expected = Spend.sum_parts([estimate.expected for estimate in estimates])
    maximum = Spend.sum_parts([estimate.maximum for estimate in estimates])
    rows.append(
        ["all", format_integer(sum(e.calls for e in estimates)), "", format_spend(expected), format_spend(maximum)]
    )
    columns = ["setting", "calls left", "tokens per response", "expected", "at most"]
    return ReportTable(title="Estimate", columns=columns, rows=rows)


def build_trial_table(result: TrialResult, unit: Unit) -> ReportTable:
    accuracy, cost = result.accuracy, result.cost
    rows: list[list[Cell]] = [
        ["accuracy", format_percent(accuracy.simulated), format_percent(accuracy.real), format_points(accuracy.gap)]
    ]
    if cost:
        factor = f"{format_amount(cost.gap)} times"
        rows.append(["cost", format_amount(cost.simulated, unit), format_amount(cost.real, unit), factor])
    return ReportTable(
        title=f"On {result.questions:,} held-out questions",
        columns=["", "simulated", "real", "difference"],
        rows=rows,
    )
