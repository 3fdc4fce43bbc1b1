"""Reads questions from a file: one column, several columns, a template, or whole requests."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reasoning_guard.lab.data.cells import (
    FormattedNumber,
    InputRow,
    format_names,
    normalize_cell,
    normalize_column_name,
)
from reasoning_guard.lab.data.notation import Notation, SavedAs, infer_notation
from reasoning_guard.lab.data.questions import Question, add_question
from reasoning_guard.lab.data.requests import format_request_text, parse_request_row
from reasoning_guard.lab.data.tables import read_table
from reasoning_guard.lab.errors import LabError, prefix_errors

# A name has no quote or colon, so an example of JSON in a template needs no escaping.
_NAME = r" *(\w[^{}\n\":,]*?) *"
_PLACEHOLDER = re.compile(rf"\\\{{|\{{\{{{_NAME}\}}\}}|\{{{_NAME}\}}")
_SPREADSHEET_ERROR = re.compile(r"#(?:\w/\w|NV|NB|[¡¿]?[^\W\d][\w/]{2,}[!?])")  # in upper case, in any language
_MISSING_VALUE = re.compile(r"n/a|nan|<na>|tbd|todo", re.IGNORECASE)
_TOTAL = re.compile(r"(?:grand )?total\w*|sum|summe|gesamt\w*|итого|合[計计]", re.IGNORECASE)

_logger = logging.getLogger("reasoning_guard")


def read_questions(
    path: str | os.PathLike[str],
    *,
    question_column: str | Sequence[str] = "question",
    answer_column: str | Sequence[str] | None = "answer",
    template: str | None = None,
    choices: Collection[str] = (),
    saved_as: SavedAs | None = None,
) -> list[Question]:
    """Return the questions of a workbook, a CSV file or JSON Lines, without duplicates.

    Args:
        question_column: Several columns are each put under their name.
        answer_column: Several columns are the fields of a record. `None` for questions with no known answers.
        template: The question's text, with columns in braces, in place of `question_column`. `\\{` is a literal brace.
        choices: Labels, which are kept as written even if they look like numbers or spreadsheet errors.
    """
    inputs = [question_column] if isinstance(question_column, str) else list(question_column)
    answers = [answer_column] if isinstance(answer_column, str) else list(answer_column or ())
    if template is not None:
        if question_column != "question":
            raise LabError("Give a template or question columns, not both.")
        if not (inputs := [match[1] or match[2] for match in _PLACEHOLDER.finditer(template) if match.lastindex]):
            raise LabError("The template names no column. Write one in braces, such as {subject}.")
    answer_keys = [normalize_column_name(name) for name in answers]
    if overlap := set(map(normalize_column_name, inputs)).intersection(answer_keys):
        raise LabError(f"The column {overlap.pop()!r} is a known answer, so it cannot be part of the question.")
    saved_as = saved_as or SavedAs()
    table = read_table(Path(path), [*inputs, *answers], saved_as)
    notations = {
        name: infer_notation((row.get(key) for _, row in table.rows), saved_as, table.delimiter)
        for name, key in zip(answers, answer_keys, strict=True)
    }

    questions: dict[str, Question] = {}
    for location, row in table.rows:
        with prefix_errors(location):
            is_request = table.is_json and inputs == ["question"] and "question" not in row
            request = parse_request_row(row, answer_keys) if is_request else None
            check_columns(row, answers if request else [*inputs, *answers])
            text = format_request_text(request) if request else build_question_text(row, inputs, template)
            add_question(questions, build_question(text, row, notations, choices, request))
    if not questions:
        raise LabError(f"{path} holds no questions.")
    if _TOTAL.fullmatch(text):
        _logger.warning("%s: the last row, %r, is read as a question. Remove it if it is a total.", location, text)
    known_answers = {question.answer for question in questions.values()}.difference(choices)
    if not saved_as.as_written and (markers := sorted(filter(_MISSING_VALUE.fullmatch, known_answers))):
        _logger.warning("%s: %s is read as a known answer, not as a missing value.", path, format_names(markers))
    return list(questions.values())


def check_columns(row: InputRow, columns: Sequence[str]) -> None:
    if missing := [name for name in columns if normalize_column_name(name) not in row]:
        raise LabError(f"no {missing[0]!r} among {format_names(list(row))}.")


def build_question_text(row: InputRow, columns: Sequence[str], template: str | None = None) -> str:
    """Return "" if every one of `columns` is empty. A placeholder inside a cell is not expanded."""
    texts = {name: normalize_cell(row[normalize_column_name(name)]) for name in columns}
    if not any(texts.values()):
        return ""
    if template is not None:
        return _PLACEHOLDER.sub(lambda match: texts[match[1] or match[2]] if match.lastindex else "{", template)
    if len(columns) > 1:
        return "\n\n".join(f"{name}: {text}" for name, text in texts.items())
    if isinstance(row[normalize_column_name(columns[0])], list | dict):
        raise LabError("the question must be text. A whole request goes under 'messages', 'input' or 'body'.")
    return texts[columns[0]]


def build_question(
    text: str,
    row: InputRow,
    notations: Mapping[str, Notation],
    choices: Collection[str] = (),
    request: InputRow | None = None,
) -> Question:
    """The keys of `notations` are the answer columns. Several form a record, in which an empty cell is null."""
    cells = {name: row[normalize_column_name(name)] for name in notations}
    if not cells or not text:
        return Question(text, request=request)
    answers = {name: _parse_answer(cell, notations[name], choices) or None for name, cell in cells.items()}
    if not any(answers.values()):
        raise LabError("the known answer is empty. Remove the row, or write null as text if that is the answer.")
    if len(cells) > 1:
        return Question(text, json.dumps(answers, ensure_ascii=False), request)
    (cell,), (answer,) = cells.values(), answers.values()
    written = f"{cell:.15g}" if isinstance(cell, FormattedNumber) else normalize_cell(cell)
    return Question(text, answer or "", request, written="" if written == answer else written)


def _parse_answer(cell: Any, notation: Notation, choices: Collection[str]) -> str:
    text = normalize_cell(cell)
    if notation.as_written or text.casefold() in map(str.casefold, choices):
        return text
    if text.isupper() and _SPREADSHEET_ERROR.fullmatch(text):
        raise LabError(
            f"the known answer {text!r:.40} is a spreadsheet's error. Correct the cell or, if it is a real answer, "
            "list it in --choices or pass --as-written."
        )
    return notation.normalize_value(cell)
