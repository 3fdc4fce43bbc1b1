"""A question and its known answer."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from reasoning_guard.lab.data.requests import remove_setting_fields
from reasoning_guard.lab.errors import LabError

MAX_QUESTIONS = 50_000


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    answer: str = ""
    """Empty if it is not known. A record or a list is JSON."""
    request: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """A whole request, which is sent in place of `text`."""
    written: str = field(default="", repr=False, compare=False)
    """The known answer as its file stores it, if that differs. A response with this spelling is also correct."""

    @property
    def asked(self) -> str:
        """The key that identifies the question."""
        return self.text if self.request is None else json.dumps(self.request, sort_keys=True)


def as_saved(question: Question) -> Question:
    """Normalize a question from Python, whose answer may be any value and whose request may name a model."""
    known: object = question.answer
    answer = json.dumps(known, ensure_ascii=False) if isinstance(known, dict | list | None) else str(known)
    request = question.request and remove_setting_fields(to_jsonable_python(question.request))
    return replace(question, answer=answer, request=request)


def add_question(questions_by_key: dict[str, Question], question: Question) -> Question:
    """Add `question` to `questions_by_key`, or return its earlier duplicate."""
    if not question.asked:
        raise LabError("the question is empty.")
    earlier = questions_by_key.setdefault(question.asked, question)
    if earlier.answer != question.answer:
        raise LabError(f"this question came before with the answer {earlier.answer!r:.60}.")
    if len(questions_by_key) > MAX_QUESTIONS:
        raise LabError(f"more than {MAX_QUESTIONS:,} questions.")
    return earlier
