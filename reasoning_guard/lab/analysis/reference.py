"""Measures settings against a reference setting, where no answer is known."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean
from typing import Literal

import numpy as np

from reasoning_guard.lab.analysis.intervals import (
    Figure,
    Floats,
    estimate_difference,
    estimate_quantile,
    estimate_question_count,
    estimate_rate,
    estimate_ratio,
)
from reasoning_guard.lab.analysis.notes import describe_unread_prose, describe_unsettled_fields
from reasoning_guard.lab.analysis.pools import Pool, Unit, build_pools, get_column
from reasoning_guard.lab.analysis.recommendation import MIN_QUESTIONS, Goal
from reasoning_guard.lab.analysis.samples import build_settings, compare_records
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.data.records import Run, Setting
from reasoning_guard.lab.errors import LabError
from reasoning_guard.sampling.comparison import Comparison, compare_samples
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.selection import Sample
from reasoning_guard.shadows.evidence import MIN_AGREEMENT

DEFAULT_TOLERANCE = 0.02
_MIN_ANSWER_RATE = 0.5

GapVerdict = Literal["reference", "within", "open", "outside"]
"""Where the gap's interval lies against the tolerance. It is `open` while it allows both."""


@dataclass(frozen=True, slots=True)
class SettingGap:
    setting: str
    verdict: GapVerdict
    questions: int
    """Those on which there was something to compare."""
    agreement: Figure | None
    """With one response of the reference. For the reference, with another of its own."""
    gap: Figure | None
    """How much less often it agrees with the reference than that does with itself."""
    answered: Figure
    failed: Figure
    cost: Figure
    times_cheaper: Figure
    seconds_p50: Figure | None


@dataclass(frozen=True)
class ReferenceFindings:
    reference: str
    tolerance: float
    unit: Unit
    prices: list[str]
    questions: int
    settings: list[SettingGap]
    """Cheapest first."""
    recommendation: SettingGap | None
    """The cheapest setting that is within the tolerance, or else the reference."""
    block: str | None
    withheld: str | None
    """Why there is no recommendation."""
    notes: list[str]


def compare_with_reference(
    run: Run, reference: Setting, tolerance: float | None, route: str, unit: Unit | None
) -> ReferenceFindings:
    max_loss = Goal(tolerance=DEFAULT_TOLERANCE if tolerance is None else tolerance).max_loss
    pools, settings = build_pools(run, unit, needs_scores=False), build_settings(run.task)
    base = next((pool for pool in pools.pools if pool.setting == reference), None)
    if base is None or base.depth < 2:
        raise LabError(f"The reference {reference} needs 2 samples of each question, to be compared with itself.")
    comparisons: dict[Setting, list[list[Comparison]]] = defaultdict(list)
    answered: dict[Setting, list[float]] = defaultdict(list)
    for row in range(len(pools.questions)):
        records = [record for pool in pools.pools for record in pool.records[row]]
        comparer, samples = compare_records(records, settings, uses_reader=True)
        counts, remaining = Counter(samples), iter(samples)
        by_setting = {pool.setting: list(islice(remaining, pool.depth)) for pool in pools.pools}
        # A reference that failed or was truncated would seem to disagree with itself, and favour every other setting.
        references = [sample for sample in by_setting[reference] if sample.report.outcome == "completed"]
        found = {
            setting: _compare_cyclically(comparer, references, own)
            for setting, own in by_setting.items()
            if setting != reference or len(by_setting) == 1
        }
        found[reference] = list(chain(*found.values()))
        for setting, own in by_setting.items():
            comparisons[setting].append(found[setting])
            answered[setting].append(fmean(_has_answer(sample, counts[sample]) for sample in own))
    gaps = {
        pool.setting: _measure_gap(pool, base, comparisons[pool.setting], answered[pool.setting], max_loss)
        for pool in pools.pools
    }
    withheld = describe_unread_prose(run.task, pools) or _explain_no_recommendation(gaps[reference])
    chosen = next(setting for setting, gap in gaps.items() if gap.verdict in ("within", "reference"))
    return ReferenceFindings(
        reference=str(reference),
        tolerance=max_loss,
        unit=pools.unit,
        prices=pools.prices,
        questions=len(pools.questions),
        settings=list(gaps.values()),
        recommendation=None if withheld else gaps[chosen],
        block=None if withheld else Strategy(chosen).format_block(route),
        withheld=withheld,
        notes=[
            *pools.notes,
            *describe_unsettled_fields(pools),
            *([] if withheld else _describe_open_gaps(list(gaps.values()), gaps[chosen], max_loss)),
        ],
    )


def _measure_gap(
    pool: Pool, base: Pool, by_question: list[list[Comparison]], answered: list[float], max_loss: float
) -> SettingGap:
    means: Floats = np.array([np.mean(own, axis=0) for own in by_question if own]).reshape(-1, 2)
    with_itself, with_it = means[:, 0], means[:, 1] / 2
    is_compared = len(means) > 0
    gap = estimate_difference(with_itself, with_it) if is_compared and pool is not base else None
    return SettingGap(
        setting=str(pool.setting),
        verdict="reference" if pool is base else _choose_verdict(gap, len(means), max_loss),
        questions=len(means),
        agreement=estimate_rate(with_itself if pool is base else with_it) if is_compared else None,
        gap=gap,
        answered=estimate_rate(np.array(answered)),
        failed=estimate_rate(pool.failed.mean(axis=1)),
        cost=estimate_ratio(pool.cost.mean(axis=1)),
        times_cheaper=estimate_ratio(base.cost.mean(axis=1), pool.cost.mean(axis=1)),
        seconds_p50=estimate_quantile(get_column(pool.records, "seconds"), 0.5),
    )


def _has_answer(sample: Sample, identical_count: int) -> bool:
    """Prose is an answer if another response repeats it."""
    return identical_count > 1 if sample.vote.kind == "prose" else bool(sample.vote.kind or sample.vote.tools)


def _compare_cyclically(
    comparer: AnswerComparer, references: Sequence[Sample], others: Sequence[Sample]
) -> list[Comparison]:
    """Compare each response with the next two references, cyclically, so that all are used about equally."""
    if len(references) < 2:
        return []
    triples = [
        (references[index % len(references)], references[(index + 1) % len(references)], others[index % len(others)])
        for index in range(max(len(references), len(others)))
    ]
    results = {triple: compare_samples(comparer, triple[:2], triple[2]) for triple in set(triples)}
    return [result for triple in triples if (result := results[triple]) is not None]


def _choose_verdict(gap: Figure | None, questions: int, max_loss: float) -> GapVerdict:
    if gap is None or questions < MIN_QUESTIONS:
        return "open"
    if gap.high <= max_loss:
        return "within"
    return "outside" if gap.low > max_loss else "open"


def _explain_no_recommendation(reference: SettingGap) -> str | None:
    if reference.answered.value < _MIN_ANSWER_RATE:
        return (
            f"Only {reference.answered.value:.0%} of the reference's responses have an answer that can be compared. "
            "Ask for a last line that starts with 'Answer:', increase the token limit, or pass --reader."
        )
    if reference.agreement is None or reference.questions < MIN_QUESTIONS:
        return f"It takes {MIN_QUESTIONS} questions on which there is something to compare."
    if reference.agreement.value < MIN_AGREEMENT:
        return (
            f"The reference agrees with itself only {reference.agreement.value:.0%} of the time, so a poor setting "
            "would look just as good. Use --ignore for a field that need not agree, --field for the one that matters, "
            "or known answers."
        )
    return None


def _describe_open_gaps(gaps: list[SettingGap], chosen: SettingGap, max_loss: float) -> Iterator[str]:
    for result in gaps[: gaps.index(chosen)]:
        if result.verdict == "open" and (gap := result.gap) and gap.value < max_loss:
            needed = estimate_question_count(gap, result.questions, max_loss)
            yield (
                f"{result.setting} costs less and may be within the tolerance. At its current agreement, "
                f"it would take about {needed:,} questions to show that."
            )
