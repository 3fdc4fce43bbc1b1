"""Samples each setting on each question, without changing the setting's effort or cap."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, Literal

import openai

from reasoning_guard.apis import APIS
from reasoning_guard.lab.data.question_files import read_questions
from reasoning_guard.lab.data.questions import Question, as_saved
from reasoning_guard.lab.data.records import Record, SampleKey, Setting, Task, check_size
from reasoning_guard.lab.data.requests import check_repeatable
from reasoning_guard.lab.data.storage import TASK_FILE, load_matching_records, read_task
from reasoning_guard.lab.errors import LabError, prefix_errors
from reasoning_guard.lab.run.budget import Spend, SpendLimit
from reasoning_guard.lab.run.collector import Collector, OnProgress, RunStatus
from reasoning_guard.lab.run.grader import Grader, Scorer, get_scorer_name, parse_choices, parse_ignore
from reasoning_guard.lab.run.requests import build_shared_fields, check_schema, choose_api
from reasoning_guard.lab.run.sender import Sender, get_host
from reasoning_guard.policy.labels import Labels
from reasoning_guard.policy.policy import PolicySource
from reasoning_guard.registry.facts import ApiName

ASSUMED_OUTPUT_TOKENS = 2000


@dataclass(frozen=True, slots=True)
class Estimate:
    """The remaining calls of one setting."""

    setting: str
    calls: int
    response_tokens: int
    measured: bool
    """Whether `response_tokens` is the mean of saved samples. If not, it is an assumption."""
    expected: Spend
    maximum: Spend


class Experiment:
    """A run to start or to resume. Nothing is sent or written before `run`."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        questions: Iterable[Question] | str | os.PathLike[str],
        settings: Iterable[Setting | str],
        *,
        repeats: int = 5,
        client: openai.OpenAI | None = None,
        api: ApiName | None = None,
        instructions: str | None = None,
        request: Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | None = None,
        field: str | None = None,
        ignore: Sequence[str] = (),
        choices: Labels | None = None,
        scorer: Scorer | None = None,
        reference: Setting | str | None = None,
        reader: Setting | str | Literal[False] | None = None,
        policy: PolicySource | None = None,
    ) -> None:
        """
        Args:
            questions: Questions, or a file of them.
            settings: Each a `Setting`, or text such as `"gpt-6.2-sol:low@4000"`. Those of a saved run stay in it.
            client: Gives the server and the key. Else `OpenAI()`.
            api: Else the one that full requests are written for, else Chat Completions.
            request: Further fields of every request, such as `temperature` or `tools`.
            schema: The JSON Schema of the responses.
            field: The field of a JSON response that holds the answer.
            ignore: Fields or tool arguments that need not agree in a vote or with a reference.
            choices: The labels that a response picks from.
            scorer: Replaces the comparison with the known answer.
            reference: The setting to compare the others with, in index of known answers. It is sampled too.
            reader: Reads prose and groups answers. Else the saved run's, else a reference's model. `False` is none.
            policy: Only its `[models]` and `[hosts]` are used. Else the client's, else `REASONING_GUARD_POLICY`.
        """
        labels = parse_choices(choices)
        if isinstance(questions, str | os.PathLike):
            questions = read_questions(questions, answer_column=None if reference else "answer", choices=labels)
        task_questions = tuple(map(as_saved, questions))
        api, client = choose_api(task_questions, api, instructions), client or openai.OpenAI()
        reference_setting = Setting.parse(reference) if reference else None
        requested = [Setting.parse(setting) for setting in settings]
        requested += [reference_setting] if reference_setting and reference_setting not in requested else []
        self.directory = Path(directory)
        saved = (
            read_task(self.directory)[1] if (self.directory / TASK_FILE).exists() else Task(questions=(), settings=())
        )
        if reader is None:
            reader = saved.reader or (Setting(reference_setting.model) if reference_setting else None)
        if reference_setting:  # a run that is read without its known answers keeps them
            known = {question.asked: question for question in saved.questions}
            task_questions = tuple(
                question if question.answer else known.get(question.asked, question) for question in task_questions
            )
        self.task = Task(
            questions=task_questions,
            settings=(*saved.settings, *(setting for setting in requested if setting not in saved.settings)),
            api=api,
            instructions=instructions,
            request=build_shared_fields(api, request, schema),
            field=field,
            ignore=parse_ignore(ignore),
            scorer=get_scorer_name(scorer),
            host=get_host(client),
            choices=labels,
            reference=reference_setting,
            reader=Setting.parse(reader) if reader else None,
        )
        self._repeats = repeats
        self._setting_indexes = sorted({self.task.settings.index(setting) for setting in requested})
        _check_task(self.task, repeats)
        self._grader = Grader(self.task, scorer)
        self._sender = Sender(self.task, client, policy)
        for setting in requested:
            self._sender.requests.check_setting(setting)

    def estimate(self) -> list[Estimate]:
        saved = [record for record in load_matching_records(self.directory, self.task) if not record.failed]
        return [
            self._estimate_setting(index, [r for r in saved if r.setting == index]) for index in self._setting_indexes
        ]

    def run(
        self,
        *,
        max_usd: float | None = None,
        max_tokens: int | None = None,
        concurrency: int = 8,
        on_progress: OnProgress | None = None,
    ) -> RunStatus:
        """Draw the missing samples. The limits include what earlier runs in the directory spent."""
        settings, questions = self.task.settings, self.task.questions
        # Shuffled and by repeat, so that a run that stops early is an unbiased and balanced sample.
        order = Random(0).sample(range(len(questions)), len(questions))
        keys = [
            SampleKey(index, question, repeat)
            for repeat in range(self._repeats)
            for question in order
            for index in self._setting_indexes
        ]
        collector = Collector(
            task=self.task,
            directory=self.directory,
            sender=self._sender,
            grader=self._grader,
            send_sample=lambda record: self._sender.send_sample(settings[record.setting], record, stream=True),
            compute_max_spend=lambda key: self._sender.compute_max_sample_spend(
                settings[key.setting], questions[key.question]
            ),
        )
        return collector.collect_samples(keys, SpendLimit(max_usd, max_tokens), concurrency, on_progress)

    def _estimate_setting(self, index: int, saved: list[Record]) -> Estimate:
        setting, questions = self.task.settings[index], self.task.questions
        saved_counts = Counter(record.question for record in saved if record.repeat < self._repeats)
        call_counts = [self._repeats - saved_counts[question] for question in range(len(questions))]
        lengths = [record.output_tokens for record in saved if record.output_tokens is not None]
        length = round(fmean(lengths)) if lengths else min(ASSUMED_OUTPUT_TOKENS, setting.cap or ASSUMED_OUTPUT_TOKENS)
        expected = [Spend(self._sender.estimate_cost(setting, question, length), length) for question in questions]
        maximum = [self._sender.compute_max_sample_spend(setting, question) for question in questions]
        return Estimate(
            setting=str(setting),
            calls=sum(call_counts),
            response_tokens=length,
            measured=bool(lengths),
            expected=Spend.sum_parts(list(map(Spend.multiply_by, expected, call_counts, strict=True))),
            maximum=Spend.sum_parts(list(map(Spend.multiply_by, maximum, call_counts, strict=True))),
        )


def _check_task(task: Task, repeats: int) -> None:
    check_size(task, repeats)
    if task.reference and repeats < 2:
        raise LabError("A reference is compared with itself, which takes at least 2 repeats.")
    for number, question in enumerate(task.questions, start=1):
        with prefix_errors(f"Question {number}"):
            if not (question.answer or task.reference or task.scorer):
                raise LabError("it has no known answer. Give it one, or name a reference setting.")
            if question.request:
                check_repeatable(APIS[task.api], question.request)
            is_compared = not (task.scorer or task.reference)
            check_schema(task.get_request_fields(question), task.field, question.answer if is_compared else "")
