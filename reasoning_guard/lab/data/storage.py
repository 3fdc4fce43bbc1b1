"""The run directory. It holds prompts and responses, so only its owner can read it.

`run.json` holds the task. `samples.jsonl` gains a line for each sample, `spend.jsonl` when a call starts and when it
ends, and `readings.jsonl` for each call to the reader model. Their keys are the field names of `Task`, `Record`,
`Spend` and `StoredReadings`, so renaming one of those fields changes the format.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from io import FileIO
from pathlib import Path
from threading import Lock
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from reasoning_guard.lab.data.records import Record, Run, Task
from reasoning_guard.lab.errors import LabError
from reasoning_guard.private_files import create_private_directory, create_private_file
from reasoning_guard.sampling.reader import Reading

FORMAT = 2
TASK_FILE = "run.json"
SAMPLES_FILE = "samples.jsonl"
SPEND_FILE = "spend.jsonl"
READINGS_FILE = "readings.jsonl"


class Journal:
    """Appends JSON lines without buffering, so that a killed process loses at most the line that it was writing."""

    def __init__(self, path: Path) -> None:
        self._file = FileIO(create_private_file(path), "a")
        self._lock = Lock()
        with path.open("rb") as lines:  # drop an incomplete last line, which would corrupt the next entry
            self._file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))

    def append_entry(self, entry: object) -> None:
        line = to_json(entry) + b"\n"
        with self._lock:
            while line:
                line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()


def read_journal[T](path: Path, entry_type: type[T]) -> Iterator[T]:
    """Yield the entries, skipping an incomplete last line."""
    if not path.exists():
        return
    parse_entry = TypeAdapter(entry_type).validator.validate_json
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                if line.endswith(b"\n"):
                    yield parse_entry(line)
            except ValidationError as error:
                raise LabError(f"{path}, line {number} is damaged: {error.errors()[0]['msg']}.") from None


def load(directory: str | os.PathLike[str], *, texts: bool = False) -> Run:
    """Load a saved run. Without `texts`, `Record.text` is empty for a scored response that is not prose."""
    _, task = read_task(Path(directory))
    records = {}
    for record in read_journal(Path(directory, SAMPLES_FILE), Record):
        if not (0 <= record.setting < len(task.settings) and 0 <= record.question < len(task.questions)):
            raise LabError(f"{Path(directory, SAMPLES_FILE)} holds a sample of another run.")
        if record.correct is not None and not (texts or record.is_prose):
            record.text = ""
        records[record.setting, record.question, record.repeat] = record  # a retry or a new score replaces a line
    return Run(task, list(records.values()))


def read_task(directory: Path) -> tuple[int, Task]:
    """Return the run's format version and its task."""
    path = directory / TASK_FILE
    if not path.is_file():
        raise LabError(f"{directory} holds no run: it has no {TASK_FILE}.")
    try:
        saved = from_json(path.read_bytes())
        if saved["format"] in (1, FORMAT):  # format 1 only lacks fields, whose defaults suit it
            return saved["format"], TypeAdapter(Task).validate_python(saved["task"])
    except ValueError, KeyError, TypeError:
        raise LabError(f"{path} is damaged.") from None
    raise LabError(f"{path} has format {saved['format']!r:.20}, and this version reads formats 1 and {FORMAT}.")


def load_matching_records(directory: Path, task: Task) -> list[Record]:
    """Return the saved samples of `task`. Raise `LabError` if `directory` holds a different run."""
    if not (directory / TASK_FILE).exists():
        if (directory / SAMPLES_FILE).exists():
            raise LabError(f"{directory} holds samples but no {TASK_FILE}. Use another directory.")
        return []
    run = load(directory)
    saved = run.task

    def find_differences(*names: str) -> list[str]:
        return [name for name in names if getattr(saved, name) != getattr(task, name)]

    differences = find_differences("api", "instructions", "request", "host")
    if [question.asked for question in saved.questions] != [question.asked for question in task.questions]:
        differences.append("questions")
    if saved.settings != task.settings[: len(saved.settings)]:
        differences.append("settings")
    advice = "Use another directory."
    if not differences:
        differences = find_differences("field", "ignore", "choices", "scorer")
        differences += ["known answers"] * (saved.questions != task.questions)
        advice = "To keep its responses, make that change with `lab rescore` first, which calls no model."
    if differences:
        raise LabError(f"{directory} holds a run that differs in its {' and '.join(differences)}. {advice}")
    return run.records


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it for writing. The lock is released if the process is killed."""
    try:
        lock = FileLock(create_private_directory(directory) / "lock", mode=0o600).acquire(blocking=False)
    except Timeout:
        raise LabError(f"Another process is writing to {directory}.") from None
    with lock:
        for name in (TASK_FILE, SAMPLES_FILE, SPEND_FILE, READINGS_FILE):
            if (directory / name).exists():  # releases before 0.3.0 used the umask
                create_private_file(directory / name)
        yield


def write_task(directory: Path, task: Task) -> None:
    _replace_file(directory / TASK_FILE, [to_json({"format": FORMAT, "task": task}, indent=1)])


def write_samples(directory: Path, records: Iterable[Record]) -> None:
    _replace_file(directory / SAMPLES_FILE, map(to_json, records))


def _replace_file(path: Path, lines: Iterable[bytes]) -> None:
    temporary_path = create_private_file(path.with_name(f"{path.name}.new"))
    with temporary_path.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())  # it replaces responses that were paid for
    temporary_path.replace(path)


type Readings = dict[str, Reading | None]
"""By `compute_reading_key`. `None` if the text has no answer."""


@dataclass(frozen=True, slots=True)
class StoredReadings:
    """The results of one call to the reader model, stored apart from the samples so that rescoring keeps them."""

    answers: dict[str, list[Any]]
    """Each text's one answer or none."""
    standard_forms: dict[str, str] = field(default_factory=dict)
    """An answer that has none here is its own standard form."""


def compute_reading_key(task: Task, question_index: int, text: str) -> str:
    return sha256(ascii((str(task.reader), task.choices, question_index, text)).encode()).hexdigest()[:32]


def encode_readings(readings: Readings) -> StoredReadings:
    return StoredReadings(
        answers={key: [reading.quote] if reading else [] for key, reading in readings.items()},
        standard_forms={key: reading.standard_form for key, reading in readings.items() if reading},
    )


def load_readings(directory: Path) -> Readings:
    return {
        key: Reading(str(answers[0]), stored.standard_forms.get(key, str(answers[0]))) if answers else None
        for stored in read_journal(directory / READINGS_FILE, StoredReadings)
        for key, answers in stored.answers.items()
    }
