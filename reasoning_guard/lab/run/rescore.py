"""Scores a saved run again with other options, without calling a model."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from reasoning_guard.apis.wire import is_json
from reasoning_guard.lab.data.cells import format_cell
from reasoning_guard.lab.data.question_files import read_questions
from reasoning_guard.lab.data.questions import Question, as_saved
from reasoning_guard.lab.data.records import Run, Setting, check_size
from reasoning_guard.lab.data.storage import load, load_readings, lock_directory, read_task, write_samples, write_task
from reasoning_guard.lab.errors import LabError
from reasoning_guard.lab.run.grader import Grader, Scorer, get_scorer_name, parse_choices, parse_ignore
from reasoning_guard.policy.labels import Labels
from reasoning_guard.sampling.answers import find_answer, same_answer

_log = logging.getLogger("reasoning_guard")


def rescore(
    directory: str | os.PathLike[str],
    *,
    field: str | None = None,
    ignore: Sequence[str] | None = None,
    choices: Labels | None = None,
    scorer: Scorer | Literal[False] | None = None,
    answers: Iterable[Question] | str | os.PathLike[str] | None = None,
    reference: Setting | str | None = None,
) -> Run:
    """An omitted option keeps its saved value. An empty value, or `scorer=False`, removes the option.

    Args:
        answers: Known answers for some or all of the run's questions, or a file of them. They replace the
            run's reference, unless one is given too.
    """
    directory = Path(directory)
    format_version, _ = read_task(directory)  # before locking, which would create the directory
    with lock_directory(directory):
        run = load(directory, texts=True)
        if format_version == 1:
            _recover_format_1_columns(run)
        task = run.task
        if field is not None:
            task = replace(task, field=field or None)
        if ignore is not None:
            task = replace(task, ignore=parse_ignore(ignore))
        if choices is not None:
            task = replace(task, choices=parse_choices(choices))
        if answers is not None:
            given = read_questions(answers) if isinstance(answers, str | os.PathLike) else answers
            task = replace(task, questions=_replace_answers(task.questions, given), reference=None)
        if reference is not None:
            task = replace(task, reference=Setting.parse(reference) if reference else None)
        check_size(task, 1)
        if scorer is not None:
            task = replace(task, scorer=get_scorer_name(scorer or None))
        elif task.scorer and replace(task, reference=run.task.reference, ignore=run.task.ignore) != run.task:
            raise LabError(f"The run was scored by {task.scorer}. Give a scorer again, or pass --no-scorer.")
        if scorer is not None or not task.scorer:
            grader = Grader(task, scorer or None)
            grader.readings = load_readings(directory)
            grader.grade_run(run.records)
            if not scorer and (count := sum(record.verdict is not None for record in run.records)):
                _log.warning(
                    "%d samples keep the verdict that they were imported with. Only a scorer replaces it.", count
                )
            write_samples(directory, run.records)
        write_task(directory, task)
    return Run(task, run.records)


def _replace_answers(questions: tuple[Question, ...], given: Iterable[Question]) -> tuple[Question, ...]:
    by_asked = {question.asked: question for question in questions}
    for question in map(as_saved, given):
        if question.asked not in by_asked:
            raise LabError(f"The run never asked {question.text!r:.80}. Read the file as the run's own was read.")
        by_asked[question.asked] = question
    return tuple(by_asked[question.asked] for question in questions)


def _recover_format_1_columns(run: Run) -> None:
    """Recover an import's `extracted` and `correct` columns, of which format 1 stored only the effect."""
    if run.task.host is not None:
        return
    grader, questions = Grader(run.task), run.task.questions
    completed = [record for record in run.records if record.outcome == "completed"]
    for record in completed:
        grader.grade_record(reread := replace(record))
        is_from_response = reread.marked and record.answer in (reread.answer, find_answer(record.text))
        if record.marked and isinstance(record.answer, str) and not is_from_response:
            record.extracted = record.answer
    if any(
        record.correct != _is_correct_in_format_1(record.answer, questions[record.question].answer)
        for record in completed
    ):
        for record in completed:
            record.verdict = record.correct


def _is_correct_in_format_1(answer: Any, known: str) -> bool:
    """Return how format 1 scored a sample that had no verdict."""
    if answer is None:
        return False
    if not isinstance(answer, str) and is_json(known):
        return same_answer(answer, json.loads(known))
    return same_answer(format_cell(answer), known)
