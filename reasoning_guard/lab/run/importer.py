"""Turns samples that were recorded elsewhere input_tokens a run."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, get_args

from reasoning_guard.lab.data.cells import TRUTH_VALUES, InputRow, format_cell, normalize_cell
from reasoning_guard.lab.data.notation import Notation, SavedAs, infer_notation
from reasoning_guard.lab.data.question_files import build_question, build_question_text, check_columns
from reasoning_guard.lab.data.questions import Question, add_question
from reasoning_guard.lab.data.records import MAX_RECORDS, Record, Run, Setting, Task, check_size
from reasoning_guard.lab.data.storage import SAMPLES_FILE, lock_directory, write_samples, write_task
from reasoning_guard.lab.data.tables import Table, read_table
from reasoning_guard.lab.errors import LabError, prefix_errors
from reasoning_guard.lab.run.grader import Grader, parse_choices, parse_ignore
from reasoning_guard.lab.run.sender import describe_prices, load_model_facts
from reasoning_guard.policy.labels import Labels
from reasoning_guard.policy.policy import PolicySource
from reasoning_guard.pricing.rates import find_tariff
from reasoning_guard.registry.hosts import load_server_kinds
from reasoning_guard.registry.models import find_model
from reasoning_guard.reports import Outcome

_COUNTS = ("cap", "input_tokens", "output_tokens", "reasoning_tokens")
_AMOUNTS = ("seconds", "first_token_s", "cost_usd")
_VERDICTS = TRUTH_VALUES | dict.fromkeys(("1", "1.0", "yes"), True) | dict.fromkeys(("0", "0.0", "no"), False)


def import_samples(
    directory: str | os.PathLike[str],
    samples: str | os.PathLike[str] | Iterable[InputRow],
    *,
    field: str | None = None,
    ignore: Sequence[str] = (),
    choices: Labels | None = None,
    reference: Setting | str | None = None,
    saved_as: SavedAs | None = None,
    policy: PolicySource | None = None,
) -> Run:
    """Save a file of samples, or an iterable of rows, as a run. `docs/reference/lab.md` lists the columns."""
    answer_columns = [] if reference else ["answer"]
    rows: Iterable[tuple[str, InputRow]]
    if isinstance(samples, str | os.PathLike):
        saved_as = saved_as or SavedAs()
        table = read_table(Path(samples), ["question", *answer_columns, "model"], saved_as)
        answers, amounts, counts = (_iterate_cells(table, names) for names in (("answer",), _AMOUNTS, _COUNTS))
        rows, notation = table.rows, infer_notation(answers, saved_as, table.delimiter, amounts=amounts, counts=counts)
    else:
        rows = ((f"row {number}", row) for number, row in enumerate(samples, start=1))
        notation = Notation(decimal="point", as_written=True)  # no spreadsheet has touched them
    parser = _RowParser(answer_columns, parse_choices(choices), notation, policy)
    records: list[Record] = []
    for location, row in rows:
        with prefix_errors(location):
            if len(records) == MAX_RECORDS:
                raise LabError(f"a run holds at most {MAX_RECORDS:,} samples.")
            records.append(parser.parse_row(row))
    if not records:
        raise LabError("There are no samples to import.")
    task = Task(
        questions=tuple(parser.questions.values()),
        settings=tuple(parser.settings),
        field=field,
        ignore=parse_ignore(ignore),
        choices=parser.choices,
        reference=Setting.parse(reference) if reference else None,
    )
    check_size(task, max(parser.repeats.values()))
    Grader(task).grade_run(records)
    directory = Path(directory)
    with lock_directory(directory):
        if (directory / SAMPLES_FILE).exists():
            raise LabError(f"{directory} already holds samples. Use another directory.")
        write_task(directory, task)
        write_samples(directory, records)
    return Run(task, records)


def _iterate_cells(table: Table, names: tuple[str, ...]) -> Iterable[Any]:
    return (row.get(name) for _, row in table.rows for name in names)


class _RowParser:
    def __init__(
        self, answer_columns: list[str], choices: tuple[str, ...], notation: Notation, policy: PolicySource | None
    ) -> None:
        self.questions: dict[str, Question] = {}
        self.settings: dict[Setting, int] = {}
        self.repeats: Counter[tuple[int, int]] = Counter()
        self.choices = choices
        self._question_indexes: dict[str, int] = {}
        self._answer_columns, self._notation = answer_columns, notation
        models = load_model_facts(policy)["models"]
        self._priced = describe_prices(any(model.prices for model in models.values()))
        self._tariff = cache(lambda name: find_tariff(name, load_server_kinds()["compatible"], [models]))
        self._is_reasoning = cache(lambda name: find_model(name, [models]).reasoning is not False)

    def parse_row(self, row: InputRow) -> Record:
        check_columns(row, ["question", *self._answer_columns, "model"])
        text = build_question_text(row, ["question"])
        notations = dict.fromkeys(self._answer_columns, self._notation)
        add_question(self.questions, build_question(text, row, notations, self.choices))
        effort: Any = normalize_cell(row.get("effort")).lower() or None
        setting = Setting(normalize_cell(row["model"]), effort, self._parse_count(row, "cap"))
        # Settings and questions are numbered in the order in which they first appear.
        setting_index = self.settings.setdefault(setting, len(self.settings))
        question_index = self._question_indexes.setdefault(text, len(self._question_indexes))
        record = Record(
            setting=setting_index,
            question=question_index,
            repeat=self.repeats[setting_index, question_index],
            reasons=effort != "none" and self._is_reasoning(setting.model),
            input_tokens=self._parse_count(row, "input_tokens"),
            output_tokens=self._parse_count(row, "output_tokens"),
            reasoning_tokens=self._parse_count(row, "reasoning_tokens"),
            seconds=self._parse_number(row, "seconds"),
            first_token_s=self._parse_number(row, "first_token_s"),
        )
        self.repeats[setting_index, question_index] += 1
        at_cap = setting.cap is not None and (record.output_tokens or 0) >= setting.cap
        outcome: Any = format_cell(row.get("outcome")).lower() or ("truncated" if at_cap else "completed")
        if outcome not in get_args(Outcome):
            raise LabError(f"outcome must be one of {', '.join(get_args(Outcome))}, not {outcome!r:.40}.")
        record.outcome = outcome
        self._parse_response(record, row)
        self._set_cost(record, row, setting)
        return record

    def _parse_response(self, record: Record, row: InputRow) -> None:
        if "reply" not in row and "extracted" not in row:
            raise LabError("a sample needs a 'reply', or an 'extracted' answer.")
        record.text, record.extracted = (
            self._normalize_cell(row.get("reply")),
            self._normalize_cell(row.get("extracted")) or None,
        )
        if verdict := format_cell(row.get("correct")).lower():
            if verdict not in _VERDICTS:
                raise LabError(f"correct must be true or false, not {verdict!r:.40}.")
            record.verdict = _VERDICTS[verdict]

    def _normalize_cell(self, cell: Any) -> str:
        """A spreadsheet reformats a bare response like a known answer. An ambiguous one is kept unchanged."""
        with suppress(LabError):
            return self._notation.normalize_value(cell)
        return normalize_cell(cell)

    def _set_cost(self, record: Record, row: InputRow, setting: Setting) -> None:
        input_tokens, output_tokens = record.input_tokens, record.output_tokens
        if (stated := self._parse_number(row, "cost_usd")) is not None:
            record.cost_usd, record.priced = stated, "as imported"
        elif input_tokens is not None and output_tokens is not None and (tariff := self._tariff(setting.model)):
            rates = tariff.get_rates(input_tokens)
            record.cost_usd, record.priced = input_tokens * rates.input + output_tokens * rates.output, self._priced

    def _parse_number(self, row: InputRow, name: str) -> float | None:
        if (cell := row.get(name)) in (None, ""):
            return None
        if isinstance(cell, str):
            with prefix_errors(name):
                cell = self._notation.normalize_number(normalize_cell(cell)).removeprefix(
                    "$" if name == "cost_usd" else ""
                )
        with suppress(ValueError):
            if 0 <= (number := float(str(cell))) < inf:
                return number
        raise LabError(f"{name} must be a plain number from 0 up, such as 1200 or 0.5, not {row[name]!r:.40}.")

    def _parse_count(self, row: InputRow, name: str) -> int | None:
        number = self._parse_number(row, name)
        if number is not None and (number % 1 or number > 1e9):
            raise LabError(f"{name} must be a whole number, not {row[name]!r:.40}.")
        return None if number is None else int(number)
