"""Compares an answer with the known answer.

Text is compared by a vote's `AnswerComparer`, so case, order, units and digits are significant. A known answer is
stored as text, so the only additions are for typed values: JSON numbers, booleans and null, dates and amounts.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from reasoning_guard.apis.wire import is_json
from reasoning_guard.lab.analysis.samples import build_comparer, build_sample
from reasoning_guard.lab.data.cells import TRUTH_VALUES, format_cell, normalize_cell, normalize_column_name
from reasoning_guard.lab.data.notation import parse_unambiguous_date, remove_currency
from reasoning_guard.lab.data.questions import Question
from reasoning_guard.policy.labels import LabelSet
from reasoning_guard.sampling.answers import marked_answer
from reasoning_guard.sampling.answers.markers import MarkedAnswer
from reasoning_guard.sampling.fields import ROOT
from reasoning_guard.sampling.reader import ReaderItem, Reading
from reasoning_guard.sampling.selection import Vote
from reasoning_guard.sampling.settings import Settings

_MAX_INFERRED_LABELS = 200
_MAX_LABEL_WORDS = 8
_CLAUSE_END = re.compile(r"[.,;!](?:\s|$)|[()\n\u2013\u2014]|\s-\s")
_DECLARATION = re.compile(r"(?:This|It) is an? ([^?]+)")
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+|,\d\d?)?(?:[eE][-+]?\d+)?")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_SETTINGS = Settings(strategy="vote")

type StandardForms = Mapping[str, str]
"""The reader model's standard form of each text that it has read."""


def is_identical(text: str, question: Question) -> bool:
    """Return whether `text` is the known answer, as stored or as its file spelled it."""
    return bool(text) and _normalize_text(text) in (_normalize_text(question.answer), question.written or None)


def matches_known(answer: Any, known: Any, forms: StandardForms = frozendict(), *, is_math: bool = False) -> bool:
    """A JSON object matches if it has every known field, whatever others it has. `is_math` is for a boxed answer."""
    if isinstance(answer, dict | list):
        known = parse_structure(known)
    if isinstance(known, dict):
        is_object = isinstance(answer, dict) and bool(known or not answer)
        return is_object and all(is_match for _, is_match in match_fields(answer, known, forms))
    if isinstance(known, list):
        is_same_length = isinstance(answer, list) and len(answer) == len(known)
        return is_same_length and all(matches_known(a, k, forms) for a, k in zip(answer, known, strict=True))
    if isinstance(answer, dict) and len(answer) == 1:
        return matches_known(next(iter(answer.values())), known, forms)  # as in {"category": "billing"}
    text, known = format_answer(answer), format_answer(known)
    if answer is None:
        return known.casefold() in ("null", "none")
    if type(answer) in (int, float) and _DECIMAL.fullmatch(number := remove_currency(known)):
        return bool(answer == json.loads(number.replace(",", ".")))  # a JSON number has no significant zeros
    return text == known or _is_equal_text(text, known, forms.get(text), forms.get(known), is_math)


def match_fields(answer: Any, known: dict[str, Any], forms: StandardForms) -> Iterator[tuple[str, bool]]:
    """Yield each known field's dotted path, and whether `answer` matches it. A name may be a column header."""
    fields = answer if isinstance(answer, dict) else {}
    keys = {normalize_column_name(name): name for name in fields}
    for name, value in known.items():
        key = name if name in fields else keys.get(normalize_column_name(name))
        if isinstance(value, dict) and value:
            yield from ((f"{name}.{path}", is_match) for path, is_match in match_fields(fields.get(key), value, forms))
        else:
            yield name, key is not None and matches_known(fields[key], value, forms)


def build_known_vote(known: str) -> Vote:
    value = parse_structure(known)
    return build_text_vote(known) if isinstance(value, str) else Vote("json", value, value)


def build_text_vote(text: str, *, is_math: bool = False) -> Vote:
    return Vote("math" if is_math or MarkedAnswer(text, 0).is_math else "short", text, text)


def parse_structure(known: Any) -> Any:
    """A known answer is stored as text, in which an object or an array is JSON."""
    is_structure = isinstance(known, str) and known.startswith(("{", "[")) and is_json(known)
    return json.loads(known) if is_structure else known


def format_answer(answer: Any) -> str:
    return "null" if answer is None else format_cell(answer)


def infer_labels(questions: Sequence[Question]) -> LabelSet | None:
    """Return the known answers as labels, if they are short words that occur twice on average."""
    answers = [question.answer for question in questions if question.answer]
    labels = list(dict.fromkeys(answers))
    are_words = all(label[0].isalpha() and len(label) <= 80 for label in labels)
    if are_words and len(labels) <= min(len(answers) / 2, _MAX_INFERRED_LABELS):
        with suppress(ValueError):  # there is only one, or two differ only in case or punctuation
            return LabelSet(labels)
    return None


def find_stated_label(text: str, labels: LabelSet) -> str | None:
    """Return the label that the first clause of `text`, or of its marked answer, states. It is only for scoring.

    The label is all of that clause after any heading, or directly follows an opening `This is a`. A label that is
    merely mentioned may be negated, so neither `not safe` nor `Safe: no` states `safe`. Nor does a list of labels.
    """
    text = marked_answer(text) or text
    clause, next_clause, *_ = *filter(str.strip, _CLAUSE_END.split(text)), "", ""
    clause = clause.rpartition(":")[2].strip()
    is_list = labels.find_label(next_clause) not in ([], labels.find_label(clause))
    candidates = [text] if "?" in clause or is_list else [text, clause]
    if declaration := _DECLARATION.fullmatch(clause):
        words = declaration[1].split()[:_MAX_LABEL_WORDS]
        candidates += [" ".join(words[:count]) for count in range(len(words), 0, -1)]
    return next((str(label) for candidate in candidates for label in labels.find_label(candidate)), None)


def _normalize_text(text: str) -> str:
    """Apply what reading a question file does to a known answer."""
    return normalize_cell(text).replace("\r\n", "\n")


@lru_cache(maxsize=4096)
def _is_equal_text(text: str, known: str, text_form: str | None, known_form: str | None, is_math: bool) -> bool:
    # A date cell that lost its format is saved as a day count.
    if (date := parse_unambiguous_date(text)) and (
        date == parse_unambiguous_date(known) or known == str((date - _SPREADSHEET_EPOCH).days)
    ):
        return True
    if text.lower() in ("true", "false") and known.lower() in TRUTH_VALUES:
        return TRUTH_VALUES[text.lower()] is TRUTH_VALUES[known.lower()]
    if text == remove_currency(known):
        return True
    samples = [build_sample(build_text_vote(text, is_math=is_math)), build_sample(build_text_vote(known))]
    comparer = build_comparer(_SETTINGS, samples)
    for value, form in ((text, text_form), (known, known_form)):
        if form is not None:
            comparer.record_reading((ROOT, value), ReaderItem(value, is_prose=False), Reading(value, form))
    return len(comparer.group_samples(samples)) == 1
