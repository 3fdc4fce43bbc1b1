"""A lab run's results as sentences, for both the terminal and the HTML page."""

from reasoning_guard.lab.analysis.findings import Findings
from reasoning_guard.lab.analysis.intervals import Figure
from reasoning_guard.lab.analysis.pools import Unit
from reasoning_guard.lab.analysis.recommendation import format_tolerance
from reasoning_guard.lab.analysis.reference import ReferenceFindings
from reasoning_guard.lab.data.records import Task
from reasoning_guard.lab.report.formats import UNKNOWN, WithInterval, format_count, format_significant, format_usd
from reasoning_guard.lab.run.budget import Spend
from reasoning_guard.lab.run.collector import RunStatus
from reasoning_guard.lab.run.trial import TrialResult

UNIT_NAMES = {"usd": "dollars", "tokens": "output tokens", "calls": "calls"}
_GOAL_VERDICTS = {
    "met": "The held-out questions confirm that this strategy meets it.",
    "best": "No cheaper strategy came that close, so this is the most accurate one.",
    "open": "This strategy meets it, but there are too few questions to be sure of that.",
    "missed": "No strategy met it on the held-out questions, so this is the most accurate one.",
    "unreachable": "No strategy reached it, so this is the most accurate one.",
}
_AGREEMENT_WARNING = (
    "Agreement is not correctness. A setting that repeats the reference's mistakes looks as good as the reference, "
    "and one that corrects them looks worse."
)


def format_percent(figure: Figure) -> WithInterval:
    return WithInterval(f"{figure.value:.1%}", f"{figure.low * 100:.1f} to {figure.high * 100:.1f}")


def format_points(figure: Figure) -> WithInterval:
    return WithInterval(f"{figure.value * 100:z.1f} points", f"{figure.low * 100:z.1f} to {figure.high * 100:z.1f}")


def format_amount(figure: Figure | None, unit: Unit | None = None) -> WithInterval | None:
    if figure is None:
        return None
    value = format_usd(figure.value, rounding="significant") if unit == "usd" else format_significant(figure.value)
    return WithInterval(value, f"{format_significant(figure.low)} to {format_significant(figure.high)}")


def format_spend(spend: Spend) -> str:
    tokens = UNKNOWN if spend.output_tokens is None else f"{spend.output_tokens:,} output tokens"
    return tokens if spend.usd is None else f"{format_usd(spend.usd, rounding='significant')}, {tokens}"


def describe_run(findings: Findings | ReferenceFindings) -> str:
    count = len(findings.questions) if isinstance(findings, Findings) else findings.questions
    prices = f" (prices: {'; '.join(findings.prices)})" if findings.prices else ""
    return (
        f"{format_count(count, 'question')}. A setting is written model:effort@max_tokens. "
        f"Cost is in {UNIT_NAMES[findings.unit]} per question{prices}. Ranges are 95% confidence intervals."
    )


def format_headline(findings: Findings | ReferenceFindings) -> str:
    if findings.recommendation is None:
        return "No recommendation"
    if isinstance(findings, ReferenceFindings):
        gap = findings.recommendation
        return f"Recommended: {'keep ' if gap.verdict == 'reference' else ''}{gap.setting}"
    chosen = findings.recommendation
    prefix = "The goal is not met. The most accurate" if chosen.verdict in ("missed", "unreachable") else "Recommended"
    return f"{prefix}: {chosen.strategy.format_description()}"


def explain_recommendation(findings: Findings | ReferenceFindings) -> list[str]:
    """Return the sentences under the headline."""
    if isinstance(findings, ReferenceFindings):
        return [_explain_gap(findings), _AGREEMENT_WARNING]
    chosen, unit = findings.recommendation, findings.unit
    if chosen is None:
        return [findings.withheld or ""]
    lines = [
        f"It was chosen on half of the questions. On the other {len(chosen.held_out):,}, the held-out questions, its "
        f"accuracy is {format_percent(chosen.accuracy)} and it costs {format_amount(chosen.cost, unit)}"
        f"{'' if unit == 'usd' else ' ' + UNIT_NAMES[unit]} per question.",
        f"The goal is the cheapest policy with {chosen.goal}. {_GOAL_VERDICTS[chosen.verdict]}",
    ]
    if chosen.best != chosen.strategy:
        lines.append(
            f"The most accurate strategy is {chosen.best.format_description()}. "
            f"It costs {format_amount(chosen.times_cheaper)} times as much."
        )
    if chosen.passed_over:
        lines.append(
            "A cheaper strategy met the goal on the first half, but missed it on the held-out questions. Because those "
            "questions influenced the choice, the accuracy above may be slightly optimistic."
        )
    own = next(result for result in findings.strategies if result.strategy == chosen.strategy)
    cheapest = next(result for result in findings.strategies if result.accuracy.value >= own.accuracy.value)
    if cheapest.cost.value < own.cost.low:
        lines.append(
            f"Over all questions, a cheaper strategy is as accurate: {cheapest.strategy.format_description()}. "
            "More questions would show which is better."
        )
    return lines


def _explain_gap(findings: ReferenceFindings) -> str:
    chosen, tolerance = findings.recommendation, format_tolerance(findings.tolerance)
    if chosen is None:
        return findings.withheld or ""
    if chosen.gap is None:
        return f"No cheaper setting is shown to lose at most {tolerance} of agreement with the reference."
    return (
        f"It loses {format_points(chosen.gap)} of agreement with {findings.reference}, which is within the tolerance "
        f"of {tolerance}. The reference costs {format_amount(chosen.times_cheaper)} times as much."
    )


def describe_task(task: Task) -> str:
    """Show how the question file was parsed, before anything is spent."""
    first = task.questions[0]
    known = f", whose known answer is {first.answer!r:.100}" if first.answer else ""
    text = f"{format_count(len(task.questions), 'question')}. The first is {first.text!r:.200}{known}."
    if task.reader:
        text += (
            f"\n{task.reader} reads any prose and compares answers that differ, in about one more call per question. "
            "That counts against the spend limit."
        )
    return text


def describe_status(status: RunStatus) -> str:
    return (
        f"{status.saved:,} of {status.expected:,} saved, {status.failed:,} failed. "
        f"Spent: {format_spend(status.spent)}. {status.reason or ''}"
    ).strip()


def describe_trial(result: TrialResult) -> str:
    if result.agrees:
        return "The differences between the real calls and the simulation are within chance."
    return "The real calls differ from the simulation. Chance alone causes that in about 1 trial in 10."
