"""Makes a run's calls concurrently and within its spend limit, and saves each sample as it arrives."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from reasoning_guard.lab.data import storage
from reasoning_guard.lab.data.records import Record, SampleKey, Task
from reasoning_guard.lab.data.storage import Journal
from reasoning_guard.lab.errors import LabError
from reasoning_guard.lab.run.budget import RunBudget, Spend, SpendLimit
from reasoning_guard.lab.run.grader import Grader, describe_missing_answers, has_expected_format
from reasoning_guard.lab.run.reader import MAX_CONSECUTIVE_FAILURES, RunReader, check_reader
from reasoning_guard.lab.run.sender import CallResult, Sender

MAX_CONCURRENCY = 256
RETRY_DELAYS_S = (1.0, 5.0)
MAX_FORMAT_MISSES = 5
"""A run stops if this many responses lack its `field` or `choices`, before any response has them."""

type OnProgress = Callable[[int, int], object]
"""Receives the number of finished samples and the total."""


@dataclass(frozen=True, slots=True)
class RunStatus:
    """It includes earlier invocations on the same directory."""

    expected: int
    saved: int
    failed: int
    spent: Spend
    """A call of unknown cost counts at its maximum."""
    stopped: Literal["done", "limit", "failures"]
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class Collector:
    task: Task
    directory: Path
    sender: Sender
    grader: Grader
    send_sample: Callable[[Record], CallResult]
    compute_max_spend: Callable[[SampleKey], Spend]

    def collect_samples(
        self, keys: Sequence[SampleKey], limit: SpendLimit, concurrency: int, on_progress: OnProgress | None
    ) -> RunStatus:
        """Draw those of `keys` that the directory lacks, or that failed before."""
        task, directory = self.task, self.directory
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise LabError(f"concurrency must be from 1 to {MAX_CONCURRENCY}, not {concurrency}.")
        for index, key in {key.setting: key for key in keys}.items():
            limit.check_enforceable(str(task.settings[index]), self.compute_max_spend(key))
        if task.reader:
            check_reader(task, task.reader, self.sender, limit)
        with storage.lock_directory(directory):
            records = storage.load_matching_records(directory, task)
            storage.write_task(directory, task)
            with (
                closing(Journal(directory / storage.SAMPLES_FILE)) as journal,
                closing(RunBudget(directory / storage.SPEND_FILE, limit)) as budget,
            ):
                self.grader.readings = storage.load_readings(directory)
                for record in records:
                    if task.scorer and record.correct is None and not record.failed:
                        self._grade_and_save(record, journal)  # the call succeeded, and only the scorer failed
                saved = {record.key: record for record in records}
                rejected_spend = self._draw_samples(keys, saved, journal, budget, concurrency, on_progress)
                reader_error = None
                if task.reader:
                    reader = RunReader(task, task.reader, self.sender, self.grader, budget)
                    with closing(Journal(directory / storage.READINGS_FILE)) as readings:
                        reader.read_records(storage.load(directory, texts=True).records, readings, concurrency)
                    rejected_spend, reader_error = rejected_spend or reader.rejected_spend, reader.error
                # All records must be parsed alike, even if the reader was removed or an earlier release saved some.
                if task.reader or any(r.was_read or r.standard_forms or (r.usable and not r.kind) for r in records):
                    for record in storage.load(directory, texts=True).records:
                        if self.grader.regrade_record(record):
                            journal.append_entry(record)
                return _build_status(keys, saved, budget.spent, rejected_spend, reader_error)

    def _draw_samples(
        self,
        keys: Sequence[SampleKey],
        saved: dict[SampleKey, Record],
        journal: Journal,
        budget: RunBudget,
        concurrency: int,
        on_progress: OnProgress | None,
    ) -> Spend | None:
        """Add the missing samples to `saved`. Return the reservation that the budget rejected, if any."""
        # Each entry has its retry count. Earlier failures go last, so that they cannot block untried samples.
        queue = deque((key, 0) for key in keys if key not in saved)
        queue += [(key, 0) for key in keys if key in saved and saved[key].failed]
        finished_count = len(keys) - len(queue)
        running: dict[Future[CallResult], int] = {}
        failure_counts: Counter[int] = Counter()  # consecutive, by setting
        format_check = _FormatCheck(self.task, saved.values())

        def send_attempt(key: SampleKey, retry_count: int, max_spend: Spend) -> CallResult:
            if retry_count:
                time.sleep(RETRY_DELAYS_S[retry_count - 1])
            result = self.send_sample(Record(*key))
            try:
                self._grade_and_save(result.record, journal)
            finally:
                budget.settle_spend(max_spend, result.billed)
            return result

        # On any error, including Ctrl-C, the executor waits for the calls in flight, which save their samples.
        with ThreadPoolExecutor(concurrency) as executor:
            while True:
                if on_progress:
                    on_progress(finished_count, len(keys))
                if not (queue or running):
                    return None
                while queue and len(running) < format_check.limit_concurrency(concurrency):
                    key, retry_count = queue[0]
                    if failure_counts[key.setting] < MAX_CONSECUTIVE_FAILURES:
                        if not budget.reserve_spend(max_spend := self.compute_max_spend(key)):
                            if running:
                                break  # the calls in flight will release most of their reservations
                            return max_spend
                        running[executor.submit(send_attempt, key, retry_count, max_spend)] = retry_count
                    queue.popleft()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    result, retry_count = future.result(), running.pop(future)
                    record = result.record
                    format_check.check_record(record)
                    saved[record.key] = replace(record, text="")  # a large run's texts would exhaust memory
                    if result.is_retryable and retry_count < len(RETRY_DELAYS_S):
                        queue.appendleft((record.key, retry_count + 1))
                    else:
                        finished_count += 1
                        failure_counts[record.setting] = failure_counts[record.setting] + 1 if record.failed else 0

    def _grade_and_save(self, record: Record, journal: Journal) -> None:
        try:
            self.grader.grade_record(record)
        finally:
            journal.append_entry(record)


class _FormatCheck:
    """Limits a run to a few calls until a response has the task's `field` or one of its `choices`."""

    def __init__(self, task: Task, saved: Iterable[Record]) -> None:
        self._task = task
        self._misses: list[Record] = []
        self._has_passed = has_expected_format(task, saved)

    def check_record(self, record: Record) -> None:
        self._has_passed = self._has_passed or has_expected_format(self._task, [record])
        if not self._has_passed and record.outcome == "completed":
            self._misses.append(record)
            if len(self._misses) >= MAX_FORMAT_MISSES:
                raise LabError(
                    f"{describe_missing_answers(self._task, self._misses)} The run has stopped. If the option is "
                    "wrong, correct it with `lab rescore` and run again. Otherwise the same command tries a few more."
                )

    def limit_concurrency(self, concurrency: int) -> int:
        return concurrency if self._has_passed else min(concurrency, MAX_FORMAT_MISSES - len(self._misses))


def _build_status(
    keys: Sequence[SampleKey],
    saved: dict[SampleKey, Record],
    spent: Spend,
    rejected_spend: Spend | None,
    reader_error: str | None,
) -> RunStatus:
    records = [saved[key] for key in keys if key in saved]
    errors = [record.error for record in records if record.failed]
    status = RunStatus(len(keys), len(records) - len(errors), len(errors), spent, "done", None)
    if rejected_spend:
        price = f" (${rejected_spend.usd:.4f})" if rejected_spend.usd else ""
        reason = f"The next call could use {rejected_spend.output_tokens:,} output tokens{price} and exceed the limit."
        return replace(status, stopped="limit", reason=f"{reason} Increase the limit to continue.")
    if errors:
        reason = f"Failed calls count as incorrect until a resumed run repeats them. The last error: {errors[-1]}"
    elif reader_error:
        reason = f"The reader model failed on some responses. Resume to retry them. Its last error: {reader_error}"
    else:
        return status
    return replace(status, stopped="failures", reason=reason)
