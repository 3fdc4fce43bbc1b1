"""Calls the reader model for a run: within the run's spend limit, and at most once for each text."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from threading import Lock

from reasoning_guard.apis.wire import Json
from reasoning_guard.client.drivers import run_flow
from reasoning_guard.effects import Flow
from reasoning_guard.lab.analysis.known_answers import build_known_vote
from reasoning_guard.lab.analysis.samples import build_sample
from reasoning_guard.lab.data.records import Record, Setting, Task
from reasoning_guard.lab.data.storage import Journal, Readings, compute_reading_key, encode_readings
from reasoning_guard.lab.errors import LabError
from reasoning_guard.lab.run.budget import RunBudget, Spend, SpendLimit
from reasoning_guard.lab.run.grader import Grader
from reasoning_guard.lab.run.sender import Sender
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.reader import MAX_ITEMS, ReaderItem, Reading

MAX_CONSECUTIVE_FAILURES = 8
"""After this many failed calls in a row, a setting or the reader model gets no further calls."""


class _CallError(LabError):
    def __init__(self, message: str | None, status_code: int | None) -> None:
        super().__init__(message)
        self.status_code = status_code


class _LimitError(LabError):
    """The maximum cost of the next call exceeds the run's limit."""


def check_reader(task: Task, setting: Setting, sender: Sender, limit: SpendLimit) -> None:
    """Raise `LabError` if the reader's model rejects `setting`, or `limit` cannot be applied to it."""
    reader, name = sender.requests.create_reader(setting, task.questions[0]), f"The reader {setting}"
    request = sender.requests.replace_cap(reader.build_request("", [ReaderItem("", is_prose=True)]), setting.cap)
    sender.requests.check_body(name, request)
    limit.check_enforceable(name, sender.compute_max_spend(request))


class RunReader:
    def __init__(self, task: Task, setting: Setting, sender: Sender, grader: Grader, budget: RunBudget) -> None:
        self._task, self._setting, self._sender, self._grader, self._budget = task, setting, sender, grader, budget
        self._lock, self._failure_count = Lock(), 0
        self.rejected_spend: Spend | None = None
        """The maximum cost of a call that would have exceeded the limit."""
        self.error: str | None = None

    def read_records(self, records: Sequence[Record], journal: Journal, concurrency: int) -> None:
        """Add each new reading to `journal` and to the grader's. `records` have their texts."""
        by_question = defaultdict(list)
        for record in records:
            if record.usable:
                by_question[record.question].append(record)
        # Calls in flight reserve their maximum cost, so one that exceeds the limit beside them may fit alone.
        for worker_count in (concurrency, 1):
            self.rejected_spend = None
            executor = ThreadPoolExecutor(worker_count)
            try:
                list(executor.map(lambda index: self._read_question(index, by_question[index], journal), by_question))
            finally:
                executor.shutdown(cancel_futures=True)
            if self.rejected_spend is None:
                return

    def _read_question(self, index: int, records: list[Record], journal: Journal) -> None:
        """All settings' responses are read together, so that equal answers get one standard form."""
        task, saved = self._task, self._grader.readings
        prompt = "\n\n".join(filter(None, [task.instructions, task.questions[index].text]))
        reader = self._sender.requests.create_reader(self._setting, task.questions[index])
        items = {compute_reading_key(task, index, item.text): item for item in self._find_items(records)}
        # An answer that the reader has already quoted from prose needs no call.
        quoted: Readings = {
            key: Reading(text, form)
            for record in records
            for text, form in record.standard_forms.items()
            if (key := compute_reading_key(task, index, text)) in items and key not in saved
        }
        if quoted:
            self._save_readings(quoted, journal)
        for keys in batched([key for key in items if key not in saved], MAX_ITEMS, strict=False):
            if self.rejected_spend or self._failure_count >= MAX_CONSECUTIVE_FAILURES:
                return
            forms = [form for record in records for form in record.standard_forms.values()]
            forms += [reading.standard_form for key in items if (reading := saved.get(key))]
            try:
                found = run_flow(reader.read_items(prompt, [items[key] for key in keys], forms, self._send_request))
            except _LimitError:
                return
            except _CallError as error:
                with self._lock:
                    self.error, self._failure_count = str(error), self._failure_count + 1
                return
            self._failure_count = 0
            self._save_readings(dict(zip(keys, found, strict=True)), journal)

    def _save_readings(self, readings: Readings, journal: Journal) -> None:
        journal.append_entry(encode_readings(readings))
        self._grader.readings.update(readings)

    def _find_items(self, records: list[Record]) -> list[ReaderItem]:
        """Prose is read even if it is all identical, since a known answer is compared with what the reader quotes."""
        for record in records:
            self._grader.regrade_record(record)
        unread = [record for record in records if record.is_prose and not record.was_read]
        items = [ReaderItem(self._grader.get_prose(record), is_prose=True) for record in unread]
        task, settings, question = self._task, self._grader.settings, self._task.questions[records[0].question]
        votes = [self._grader.parse_vote(record) for record in records if not record.flaw]
        is_known_answer_compared = question.answer and not (task.scorer or task.choices)
        if is_known_answer_compared and (unread or not all(record.correct for record in records)):
            votes.append(build_known_vote(question.answer))
        elif len(task.settings) == 1:  # no other setting is compared with it
            return items
        comparer, samples = AnswerComparer(settings, task.get_request_fields(question)), list(map(build_sample, votes))
        run_flow(comparer.compare_answers(samples))
        different = comparer.find_unread(samples, is_exhaustive=True).values()
        return items + [item for item in different if not item.is_prose]

    def _send_request(self, request: Json) -> Flow[str]:
        yield from ()  # it blocks, so it needs no effect
        request = self._sender.requests.replace_cap(request, self._setting.cap)
        max_spend = self._sender.compute_max_spend(request)
        if not self._budget.reserve_spend(max_spend):
            self.rejected_spend = max_spend
            raise _LimitError
        result = self._sender.send_request(request, Record(setting=0, question=0, repeat=0), stream=False)
        self._budget.settle_spend(max_spend, result.billed)
        if result.record.failed:
            raise _CallError(result.record.error, result.status_code)
        return result.record.text
