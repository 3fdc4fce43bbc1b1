"""Accuracy, cost and latency by setting, question, label and field, and accuracy by level of agreement."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from reasoning_guard.lab.analysis.intervals import (
    Figure,
    compute_wilson_interval,
    estimate_quantile,
    estimate_rate,
    estimate_ratio,
)
from reasoning_guard.lab.analysis.known_answers import (
    find_stated_label,
    format_answer,
    infer_labels,
    match_fields,
    parse_structure,
)
from reasoning_guard.lab.analysis.pools import Pool, Pools, get_column
from reasoning_guard.lab.analysis.votes import VoteSimulator
from reasoning_guard.lab.data.questions import Question
from reasoning_guard.lab.data.records import Task
from reasoning_guard.policy.labels import LabelSet

QuestionVerdict = Literal["solved", "helps", "unclear", "hurts", "never"]
VERDICTS: dict[QuestionVerdict, str] = {
    "solved": "The cheapest setting was always correct",
    "helps": "A majority vote or a stronger setting finds the correct answer",
    "unclear": "The correct answer ties with a wrong one",
    "hurts": "A wrong answer is more frequent, so a majority vote picks it",
    "never": "No response was correct",
}


@dataclass(frozen=True, slots=True)
class SettingResult:
    setting: str
    repeats: int
    accuracy: Figure
    truncated: Figure
    failed: Figure
    cost: Figure
    cost_per_correct: Figure
    tokens_p50: Figure | None
    tokens_p95: Figure | None
    seconds_p50: Figure | None
    seconds_p95: Figure | None
    first_token_p50: Figure | None


@dataclass(frozen=True, slots=True)
class QuestionResult:
    question: str
    answer: str
    verdict: QuestionVerdict
    success: list[Figure]
    """For each setting, in the order of the analysis."""
    commonest_error: str | None


def measure_setting(pool: Pool) -> SettingResult:
    correct_rate, cost, seconds = pool.correct.mean(axis=1), pool.cost.mean(axis=1), get_column(pool.records, "seconds")
    return SettingResult(
        setting=str(pool.setting),
        repeats=pool.depth,
        accuracy=estimate_rate(correct_rate),
        truncated=estimate_rate(pool.truncated.mean(axis=1)),
        failed=estimate_rate(pool.failed.mean(axis=1)),
        cost=estimate_ratio(cost),
        cost_per_correct=estimate_ratio(cost, correct_rate),
        tokens_p50=estimate_quantile(pool.tokens, 0.5),
        tokens_p95=estimate_quantile(pool.tokens, 0.95),
        seconds_p50=estimate_quantile(seconds, 0.5),
        seconds_p95=estimate_quantile(seconds, 0.95),
        first_token_p50=estimate_quantile(get_column(pool.records, "first_token_s"), 0.5),
    )


def measure_question(question: Question, row: int, pools: Sequence[Pool]) -> QuestionResult:
    success = []
    margins = []  # for each setting that was ever correct: its lead over the most frequent wrong answer
    errors: Counter[str] = Counter()
    for pool in pools:
        groups, correct = pool.groups[row], pool.correct[row]
        success.append(compute_wilson_interval(float(correct.mean()), pool.depth))
        answered = groups >= 0
        correct_votes = np.bincount(groups[answered & correct], minlength=1)
        wrong_votes = np.bincount(groups[answered & ~correct], minlength=1)
        if correct.any():
            margins.append(1 if correct.all() else int(correct_votes.max() - wrong_votes.max()))
        if wrong_votes.any():
            first = int(np.argmax((groups == wrong_votes.argmax()) & ~correct))
            record = pool.records[row][first]
            errors[format_answer(record.answer) if record.has_answer else "no answer"] += int(wrong_votes.max())
    return QuestionResult(
        question=question.text,
        answer=question.answer,
        verdict=_choose_verdict(success[0].value, margins),
        success=success,
        commonest_error=errors.most_common(1)[0][0] if errors else None,
    )


def _choose_verdict(cheapest_success: float, margins: list[int]) -> QuestionVerdict:
    if cheapest_success == 1:
        return "solved"
    if not margins:
        return "never"
    if max(margins) > 0:
        return "helps"
    return "hurts" if max(margins) < 0 else "unclear"


_MAX_FIELDS = 200
_VOTE_SIZE = 5


@dataclass(frozen=True, slots=True)
class PartResult:
    """One call's accuracy on the questions that have this known label, or on this field of the known records."""

    name: str
    questions: int
    accuracy: list[Figure]
    """For each setting, in the order of the analysis."""
    commonest_error: str | None = None


@dataclass(frozen=True, slots=True)
class AgreementStep:
    """Draw `n` samples, keep the answer if at least `agree` of them give it, and else ask a person."""

    setting: str
    n: int
    agree: int
    automated: Figure
    accuracy: Figure | None
    """Of the answers that are kept."""
    accuracy_of_rest: Figure | None
    cost: Figure


def measure_labels(task: Task, pools: Pools) -> list[PartResult]:
    """The most frequent label first. Empty unless the known answers are labels."""
    labels = LabelSet(task.choices) if task.choices else infer_labels(task.questions)
    if labels is None:
        return []

    def get_label(text: str) -> str:
        return find_stated_label(text, labels) or text

    rows = defaultdict(list)
    for row, index in enumerate(pools.questions):
        rows[get_label(task.questions[index].answer)].append(row)
    results = []
    for label, own in rows.items():
        records = (record for pool in pools.pools for row in own for record in pool.records[row])
        errors = Counter(format_answer(r.answer) for r in records if r.has_answer and not r.correct)
        accuracy = [estimate_rate(pool.correct[own].mean(axis=1)) for pool in pools.pools]
        results.append(
            PartResult(label, len(own), accuracy, get_label(errors.most_common(1)[0][0]) if errors else None)
        )
    return sorted(results, key=lambda result: (-result.questions, result.name))


def measure_fields(task: Task, pools: Pools) -> list[PartResult]:
    """Empty unless the known answers are records. A scorer is not consulted, and a failed call matches no field."""
    rates: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in pools.pools])
    for row, index in enumerate(pools.questions):
        if not isinstance(known := parse_structure(task.questions[index].answer), dict):
            continue
        for column, pool in enumerate(pools.pools):
            match_counts: Counter[str] = Counter()
            for record in pool.records[row]:
                for path, is_match in match_fields(record.answer, known, record.standard_forms):
                    match_counts[path] += is_match
            for path, count in match_counts.items():
                rates[path][column].append(count / pool.depth)
    most_frequent = sorted(rates.items(), key=lambda item: -len(item[1][0]))[:_MAX_FIELDS]
    return [PartResult(path, len(own[0]), [estimate_rate(np.array(one)) for one in own]) for path, own in most_frequent]


def measure_agreement(pools: Sequence[Pool], votes: Sequence[VoteSimulator]) -> Iterator[AgreementStep]:
    for pool, own in zip(pools, votes, strict=True):
        n = min(pool.depth, _VOTE_SIZE)
        all_correct = own.measure_consensus(n, at_least=0)[1]
        cost = estimate_ratio(own.compute_cost(n))
        for agree in range(n, max(n // 2, 1), -1):
            kept, correct_rate = own.measure_consensus(n, at_least=agree)
            yield AgreementStep(
                setting=str(pool.setting),
                n=n,
                agree=agree,
                automated=estimate_rate(kept),
                accuracy=estimate_rate(correct_rate, weights=kept) if kept.any() else None,
                accuracy_of_rest=estimate_rate(all_correct - correct_rate, weights=1 - kept)
                if (kept < 1).any()
                else None,
                cost=cost,
            )
