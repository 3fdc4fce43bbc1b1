"""Extracts the answer from a saved response as a vote does, and scores it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from reasoning_guard.apis import APIS
from reasoning_guard.apis.base import Content
from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.lab.analysis.known_answers import (
    build_known_vote,
    build_text_vote,
    find_stated_label,
    infer_labels,
    is_identical,
    matches_known,
    parse_structure,
)
from reasoning_guard.lab.analysis.samples import build_settings, compute_digest, list_texts, offers_tools
from reasoning_guard.lab.data.questions import Question
from reasoning_guard.lab.data.records import Record, Task
from reasoning_guard.lab.data.storage import Readings, compute_reading_key
from reasoning_guard.lab.errors import LabError
from reasoning_guard.policy.labels import Labels, LabelSet
from reasoning_guard.sampling.answers import find_answer
from reasoning_guard.sampling.parsing import parse_document, parse_label_vote, parse_vote
from reasoning_guard.sampling.reader import Reading
from reasoning_guard.sampling.selection import Vote

Scorer = Callable[[str, Question], bool]
"""Takes a response's text or tool arguments, and its question. Returns whether the response is correct."""

NO_TOOL = "no tool"


def get_scorer_name(scorer: Scorer | None) -> str | None:
    """Return the name that a run saves, so that it is resumed with the same scorer."""
    if scorer is None:
        return None
    return getattr(scorer, "__name__", type(scorer).__name__)


def parse_choices(choices: Labels | None) -> tuple[str, ...]:
    if not choices:
        return ()
    if isinstance(choices, Mapping):
        raise LabError("The lab takes choices as a list of labels, with no other spellings.")
    try:
        return tuple(LabelSet(choices).names)
    except ValueError as error:
        raise LabError(f"{error}.") from None


def parse_ignore(ignore: Sequence[str]) -> tuple[str, ...]:
    if isinstance(ignore, str) or not all(isinstance(name, str) for name in ignore):
        raise LabError(f'ignore must be a list of field names, such as ["reason"], not {ignore!r:.60}.')
    return tuple(sorted(set(ignore)))


class Grader:
    """It reads only saved records, so a run can be scored again without calling a model."""

    def __init__(self, task: Task, scorer: Scorer | None = None, *, all_questions: Sequence[Question] = ()) -> None:
        """Labels are inferred from `all_questions` if the task has only a subset of them, as in a trial."""
        self._task, self._scorer, self.settings = task, scorer, build_settings(task)
        self._labels = self.settings.labels or infer_labels(all_questions or task.questions)
        self.readings: Readings = {}
        if (choices := self.settings.labels) and scorer is None:
            for number, question in enumerate(task.questions, start=1):
                if question.answer and not choices.find_label(question.answer):
                    raise LabError(f"Question {number}'s known answer {question.answer!r:.60} is none of the choices.")

    def grade_record(self, record: Record) -> None:
        record.correct = None
        self.parse_record(record)
        if not record.failed:
            record.correct = self._score_record(record)

    def grade_run(self, records: Sequence[Record]) -> None:
        """Raise `LabError` if no completed response has the task's `field` or one of its `choices`."""
        for record in records:
            self.grade_record(record)
        completed = [record for record in records if record.outcome == "completed"]
        if completed and not has_expected_format(self._task, completed):
            raise LabError(f"{describe_missing_answers(self._task, completed)} Nothing was changed.")

    def regrade_record(self, record: Record) -> bool:
        """Apply the current readings without calling the scorer again. Return whether `record` changed."""
        before = replace(record)
        if self._scorer:
            self.parse_record(record)
        else:
            self.grade_record(record)
        return record != before

    def parse_record(self, record: Record) -> None:
        """Set the record's answer, from its text and the saved readings."""
        record.answer, record.kind, record.digest, record.standard_forms = None, None, None, {}
        record.marked = record.by_reader = record.was_read = False
        if record.flaw != "refusal":
            record.flaw = None
        if record.outcome != "completed" or record.flaw:
            return
        try:
            vote = self.parse_vote(record)
        except LookupError:
            record.flaw = "no_field"
        except ValueError:
            record.flaw = "invalid_json"
        else:
            record.kind, record.marked = vote.kind, vote.kind not in ("prose", None)
            if record.marked:
                record.answer = vote.value
                record.standard_forms = self._find_standard_forms(record.question, vote)
            elif record.is_prose:
                self._parse_prose(record)
            if record.standard_forms and (known := self._task.questions[record.question].answer):
                known_forms = self._find_standard_forms(record.question, build_known_vote(known))
                record.standard_forms = known_forms | record.standard_forms

    def parse_vote(self, record: Record) -> Vote:
        """For a usable record that has its text. Raise as `parse_document` and `parse_vote` do."""
        settings, task = self.settings, self._task
        if (extracted := record.extracted) is not None:
            if settings.labels:
                return parse_label_vote(extracted, settings) or Vote(value=extracted)
            return build_text_vote(extracted)
        content = Content(record.text, calls=record.calls)
        requests_json = APIS[task.api].requests_json(task.get_request_fields(task.questions[record.question]))
        return parse_vote(content, parse_document(content, settings, requests_json=requests_json), settings)

    def get_prose(self, record: Record) -> str:
        """Return the text that the reader gets, for a record that `is_prose`."""
        vote = self.parse_vote(record)
        return list_texts(vote, self.settings)[0] if vote.kind else str(vote.value)

    def _find_standard_forms(self, question_index: int, vote: Vote) -> dict[str, str]:
        texts = list_texts(vote, self.settings) if self.readings and not self.settings.labels else []
        readings = {text: self.readings.get(compute_reading_key(self._task, question_index, text)) for text in texts}
        return {text: reading.standard_form for text, reading in readings.items() if reading}

    def _parse_prose(self, record: Record) -> None:
        prose, choices = self.get_prose(record), self.settings.labels
        record.digest = None if choices else compute_digest(prose)
        record.was_read, reading = self._find_reading(record, prose)
        if reading and choices:
            record.answer, record.by_reader = choices.find_label(reading.quote)[0], True
        elif reading:
            record.answer, record.by_reader = reading.quote, True
            quotes = list_texts(Vote("extracted", value=reading.quote), self.settings)
            record.standard_forms = dict.fromkeys(quotes, reading.standard_form)
        elif not record.was_read:  # enough to score one call, but no vote counts it
            label = find_stated_label(prose, self._labels) if self._labels else None
            record.answer = label if label or choices else find_answer(prose)

    def _find_reading(self, record: Record, prose: str) -> tuple[bool, Reading | None]:
        """Return whether it was read, and the result. A reading made with no choices is kept if it spells one."""
        task, choices = self._task, self.settings.labels
        if not (prose and self.readings):
            return not prose, None
        for text in (prose, record.text):  # release 0.2.0 keyed a reading by the whole text
            if (key := compute_reading_key(task, record.question, text)) in self.readings:
                return True, self.readings[key]
            reading = choices and self.readings.get(
                compute_reading_key(replace(task, choices=()), record.question, text)
            )
            if choices and reading and choices.find_label(reading.quote):
                return True, reading
        return False, None

    def _score_record(self, record: Record) -> bool | None:
        question = self._task.questions[record.question]
        if not (question.answer or self._scorer or record.verdict is not None):
            return None
        if record.outcome != "completed":
            return False
        if self._scorer:
            return _call_scorer(self._scorer, record, question)
        if record.verdict is not None:
            return record.verdict
        if record.calls and not self._task.field and not isinstance(parse_structure(question.answer), dict | list):
            return {name for name, _ in record.calls} == {question.answer}
        if question.answer.casefold() == NO_TOOL and offers_tools(self._task, record.question):
            return record.usable and not record.calls
        return self._has_known_answer(record, question)

    def _has_known_answer(self, record: Record, question: Question) -> bool:
        """Compare the whole response, then its answer, and then that answer without a label or an explanation."""
        answer, known = record.answer, question.answer
        if record.usable and (
            is_identical(strip_thinking(record.text) if record.extracted is None else record.extracted, question)
            or (record.extracted is None and is_identical(record.text, question))
        ):
            return True
        if not record.has_answer:
            return False
        is_math = record.kind == "math"
        if matches_known(answer, known, record.standard_forms, is_math=is_math):
            return True
        if isinstance(answer, dict) and len(answer) == 1:
            (answer,) = answer.values()
        if not isinstance(answer, str):
            return False
        if is_identical(answer, question):
            return True
        if self._labels and (label := find_stated_label(answer, self._labels)):
            return [label] == self._labels.find_label(known)
        shortened = find_answer(record.text) if record.kind in ("short", "math") and not record.extracted else None
        return shortened is not None and matches_known(shortened, known, is_math=is_math)


def has_expected_format(task: Task, records: Iterable[Record]) -> bool:
    """Return whether any record has the task's `field` or one of its `choices`, or the task needs neither."""
    if not (task.field or (task.choices and not task.reader)):  # the reader finds labels only after sampling
        return True
    return any(record.marked or (not task.field and record.has_answer) for record in records)


def describe_missing_answers(task: Task, records: Sequence[Record]) -> str:
    expected = [f"the field {task.field!r}"] * bool(task.field) + ["one of the choices"] * bool(task.choices)
    example = _get_response_text(records[0])
    return f"None of {len(records):,} responses has {' with '.join(expected)}. One of them is {example!r:.300}."


def _get_response_text(record: Record) -> str:
    return record.text or record.extracted or "\n".join(arguments for _, arguments in record.calls)


def _call_scorer(scorer: Scorer, record: Record, question: Question) -> bool:
    try:
        if (verdict := scorer(_get_response_text(record), question)) not in (True, False):
            raise TypeError(f"a scorer returns True or False, not {verdict!r:.40}")
    except Exception as error:
        cause = f"The scorer failed on question {record.question + 1} ({type(error).__name__}: {error})."
        raise LabError(f"{cause} The response is saved, and is scored when you run this again.") from error
    return bool(verdict)
