"""A run's samples as arrays: one pool for each setting, over the questions that all settings share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from reasoning_guard.lab.analysis.intervals import Floats
from reasoning_guard.lab.analysis.samples import QuestionSamples, build_settings, group_records, offers_tools
from reasoning_guard.lab.data.records import Record, Run, Setting, Task
from reasoning_guard.lab.errors import LabError

Unit = Literal["usd", "tokens", "calls"]
Cells = list[list[Record]]
"""One setting's samples, by question."""

_MAX_DROPPED_FRACTION = 0.05
_MIN_REPORTED_DISCOUNT = 0.02


@dataclass(frozen=True)
class Pool:
    """Each array has a row per question and a column per sample. NaN is unknown."""

    setting: Setting
    records: Cells
    samples: list[QuestionSamples]
    groups: NDArray[np.int16]
    """Equal answers of one question share a number. A negative one abstains."""
    correct: NDArray[np.bool_]
    usable: NDArray[np.bool_]
    prose: NDArray[np.bool_]
    """Whether it votes for its whole text."""
    votable: NDArray[np.bool_]
    """Whether it gives an answer that is not prose, or a choice of tool."""
    truncated: NDArray[np.bool_]
    failed: NDArray[np.bool_]
    tokens: Floats
    cost: Floats
    """Of a question that is requested for the first time."""
    repeat_discount: Floats
    """For each question, the prompt cache discount on each further sample of a vote."""
    is_reasoning: bool
    unsettled_fields: list[str]
    """The fields on which no two samples agree, on most questions."""

    @property
    def depth(self) -> int:
        """The samples that each question has."""
        return int(self.groups.shape[1])


@dataclass(frozen=True)
class Pools:
    pools: list[Pool]
    """Cheapest first."""
    questions: list[int]
    """The task's index of the question in each row."""
    unit: Unit
    prices: list[str]
    notes: list[str]


def get_column(cells: Cells, name: str) -> Floats:
    """Return one field of every record, with a row per question. `None` becomes NaN."""
    return np.array(list(map(attrgetter(name), chain.from_iterable(cells))), dtype=np.float64).reshape(len(cells), -1)


def build_pools(run: Run, unit: Unit | None = None, *, needs_scores: bool = True) -> Pools:
    by_setting, notes = _group_scored_records(run, needs_scores)
    if not by_setting:
        raise LabError(" ".join(["The run has no scored samples.", *notes]))
    # All questions need the same sample count. Dropping a few with fewer samples keeps that count high.
    shared = [q for q in range(len(run.task.questions)) if all(cells[q] for cells in by_setting.values())]
    if not shared:
        raise LabError("No question has a scored sample under every setting.")
    depths = {
        setting: sorted(len(cells[q]) for q in shared)[int(len(shared) * _MAX_DROPPED_FRACTION)]
        for setting, cells in by_setting.items()
    }
    kept = [q for q in shared if all(len(by_setting[setting][q]) >= depth for setting, depth in depths.items())]
    if left_out := len(run.task.questions) - len(kept):
        notes.append(
            f"{left_out:,} of {len(run.task.questions):,} questions have too few scored samples and are left out."
        )
    balanced = {setting: [cells[q][: depths[setting]] for q in kept] for setting, cells in by_setting.items()}
    if surplus := sum(len(cells[q]) - depths[setting] for setting, cells in by_setting.items() for q in kept):
        notes.append(f"{surplus:,} samples are left out so that every question of a setting has as many.")

    unit = _choose_unit(list(balanced.values()), unit, notes)
    pools = [_build_pool(setting, cells, run.task, unit, notes) for setting, cells in balanced.items()]
    return Pools(
        pools=sorted(pools, key=lambda pool: pool.cost.mean()),
        questions=kept,
        unit=unit,
        prices=sorted({record.priced for record in run.records if record.priced}) if unit == "usd" else [],
        notes=notes,
    )


def _group_scored_records(run: Run, needs_scores: bool) -> tuple[dict[Setting, Cells], list[str]]:
    """A failed call counts as a sample with no answer. Dropping it would hide the questions that a setting fails."""
    task, notes = run.task, []
    cells: list[Cells] = [[[] for _ in task.questions] for _ in task.settings]
    # By repeat and not by arrival, which would favour short responses.
    for record in sorted(run.records, key=attrgetter("repeat")):
        can_be_scored = bool(task.scorer or task.questions[record.question].answer)
        if not needs_scores or record.correct is not None or (record.failed and can_be_scored):
            cells[record.setting][record.question].append(record)
    counted = {}
    for setting, own in zip(task.settings, cells, strict=True):
        records = [record for cell in own for record in cell]
        errors = [record.error for record in records if record.failed]
        cause = f" The last error: {errors[-1]}" if errors and errors[-1] else ""
        if len(errors) == len(records):
            notes.append(f"{setting} has no scored sample and is left out.{cause}")
            continue
        counted[setting] = own
        if errors:
            notes.append(
                f"{setting}: {len(errors):,} calls failed, and count as incorrect. If the error was temporary, "
                f"resume the run before you trust these figures.{cause}"
            )
    return counted, notes


def _get_successful_column(cells: Cells, name: str) -> Floats:
    """A failed call is often free, which must not make its setting look cheap."""
    return np.where(get_column(cells, "failed") > 0, np.nan, get_column(cells, name))


def _choose_unit(settings: Sequence[Cells], requested: Unit | None, notes: list[str]) -> Unit:
    def is_known(name: str) -> bool:
        return all(np.nan_to_num(_get_successful_column(cells, name)).any() for cells in settings)

    usable: dict[Unit, bool] = {"usd": is_known("cost_usd"), "tokens": is_known("output_tokens"), "calls": True}
    if requested is not None:
        if not usable.get(requested):
            raise LabError(f"This run's cost can be counted in {' or '.join(u for u in usable if usable[u])}.")
        return requested
    unit = next(unit for unit in usable if usable[unit])
    if unit != "usd":
        measure = "output tokens" if unit == "tokens" else "calls"
        notes.append(f"Not every setting has a price, so cost is counted in {measure}, alike for all models.")
    return unit


def _has_outcome(cells: Cells, *outcomes: str) -> NDArray[np.bool_]:
    return np.array([[record.outcome in outcomes for record in cell] for cell in cells])


def _build_pool(setting: Setting, cells: Cells, task: Task, unit: Unit, notes: list[str]) -> Pool:
    failed = get_column(cells, "failed") > 0
    tokens = np.where(failed, np.nan, get_column(cells, "output_tokens"))
    discount = np.zeros(len(cells))
    if unit == "usd":
        cost, discounts = _get_successful_column(cells, "first_call_usd"), get_column(cells, "repeat_discount_usd")
        discount = discounts.max(axis=1)
        if discounts.sum() > _MIN_REPORTED_DISCOUNT * np.nansum(cost):
            notes.append(
                f"{setting}: repeats hit the prompt cache, and the bill was {discounts.sum() / np.nansum(cost):.0%} "
                "below the cost shown, which is for questions that are requested once."
            )
    elif unit == "tokens":
        cost = tokens
    else:
        cost = np.ones_like(tokens)
    if unknown := int((np.isnan(cost) & ~failed).sum()):
        notes.append(f"{setting}: {unknown:,} samples of unknown cost count at the mean of the rest.")
    settings = build_settings(task)
    grouped = [group_records(cell, settings, has_tools=offers_tools(task, cell[0].question)) for cell in cells]
    kinds = np.array([[sample.vote.kind for sample in own.samples] for own in grouped])
    usable, is_prose = get_column(cells, "usable") > 0, kinds == "prose"
    groups = np.array([own.group_ids for own in grouped], dtype=np.int16)
    chooses_no_tool = np.array([[own.has_tools] for own in grouped]) & usable & (is_prose | (groups < 0))
    groups[chooses_no_tool] = groups.shape[1]
    unsettled_counts = Counter(name for own in grouped for name in own.unsettled_fields)
    return Pool(
        setting=setting,
        records=cells,
        samples=grouped,
        groups=groups,
        correct=get_column(cells, "correct") > 0,
        usable=usable,
        prose=is_prose,
        votable=(groups >= 0) & (chooses_no_tool | ~is_prose),
        truncated=_has_outcome(cells, "truncated", "empty"),
        failed=failed,
        tokens=tokens,
        cost=np.where(np.isnan(cost), np.nanmean(cost), cost),
        repeat_discount=discount,
        is_reasoning=any(record.reasons for cell in cells for record in cell),
        unsettled_fields=[name for name, count in unsettled_counts.items() if 2 * count > len(cells)],
    )
