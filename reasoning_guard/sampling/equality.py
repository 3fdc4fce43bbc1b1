"""Decides which answers are equal. Code decides only what is certain, and records the reader's result for the rest.

Votes, shadows and the lab all compare through `AnswerComparer`.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from reasoning_guard.effects import Flow, RunBridged
from reasoning_guard.sampling.answers.structure import freeze_value
from reasoning_guard.sampling.fields import ROOT, FieldIndex, Fields
from reasoning_guard.sampling.parsing import parse_label_vote
from reasoning_guard.sampling.reader import MAX_ANSWER_CHARS, ReaderItem, Reading
from reasoning_guard.sampling.selection import Sample, Vote
from reasoning_guard.sampling.settings import Settings
lazy from reasoning_guard.sampling.answers.grouping import Grouping, same_answer

_EMPHASIS = re.compile(r"(\*\*|\*(?=\w)|`)((?:(?!\1).)+)\1")
_NUMBER = re.compile(r"(?:(?<!\w)-)?[0-9]+(?:\.[0-9]+)?")
_MAX_READER_FIELD_VALUES = 32
"""The most strings in records that the reader is asked about for one question."""

type FieldValue = tuple[int, Hashable]


class _ResolvedAnswer(NamedTuple):
    """An answer with each value replaced by its first equal."""

    fields: Fields
    key: Hashable


class AnswerComparer:
    """Holds the state of one question."""

    def __init__(self, settings: Settings, request: Mapping[str, Any] = frozendict()) -> None:
        """`request` is needed only to find what the reader should be asked."""
        self.settings, self._request = settings, request
        self.field_index = FieldIndex(settings.ignore, settings.field)
        self.same_error: Exception | None = None
        """The last exception that `same` raised."""
        self._fields: dict[Hashable, Fields] = {}
        self._resolved: dict[Hashable, _ResolvedAnswer] = {}
        """A cache for recounts, which is cleared when an alias changes."""
        self._math_values: set[Hashable] = set()
        self._grouping: Grouping | None = None
        self._grouped: dict[Hashable, None] = {}
        self._aliases: dict[Hashable, Hashable] = {}
        """Each whole answer's first equal, by `same` or the rules of mathematics."""
        self._readings: dict[FieldValue, Reading | None] = {}
        self._reader_aliases: dict[FieldValue, Hashable] = {}
        """Each value's first equal, by the reader."""
        self._equal_values: dict[tuple[int, str], list[str]] = {}
        """The values that the reader equated, by field and standard form."""

    def clear_groups(self) -> None:
        """Equality is not transitive: one stage's `5` must not join another's `5 km` and `5 kg`."""
        self._grouping, self._grouped, self._aliases, self._resolved = None, {}, {}, {}

    def get_fields(self, sample: Sample) -> Fields:
        """Return the fields of a sample that votes. They are equal for equal answers."""
        return self._resolve_answer(sample).fields

    def get_answer_key(self, sample: Sample) -> Hashable:
        """It is equal for samples that call the same tools and give equal answers."""
        return self._resolve_answer(sample).key

    def list_fields(self, sample: Sample) -> list[tuple[int, Any]]:
        return self.field_index.list_fields(sample.vote.value, is_tool_call=self._is_whole_call(sample.vote))

    def group_samples(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Return the usable samples that vote, by equal answers, in order of first appearance."""
        groups: dict[Hashable, list[Sample]] = defaultdict(list)
        for sample in samples:
            if sample.usable and sample.vote.kind:
                groups[self.get_answer_key(sample)].append(sample)
        return list(groups.values())

    def compare_answers(self, samples: Sequence[Sample]) -> Flow[None]:
        """Apply `same` or the rules of mathematics, which may block. Call it before new samples are grouped."""
        if not (self.settings.same or self._math_values or any(sample.vote.kind == "math" for sample in samples)):
            return
        answers = {}
        for sample in samples:
            if sample.usable and (sample.vote.kind in ("short", "math", "extracted") or self.settings.same):
                key = self._get_own_fields(sample)[ROOT]
                if sample.vote.kind and key not in self._grouped:
                    answers[key] = sample.answer if self.settings.same else key
        if answers and len(answers) + len(self._grouped) > 1:
            yield RunBridged(lambda wait: self._group_answers(answers, wait))

    # The reader

    def find_unread(self, samples: Sequence[Sample], *, is_exhaustive: bool) -> dict[FieldValue, ReaderItem]:
        """Return the values that the reader has not been sent, in each field where it could change the winner.

        If `is_exhaustive`, that is every field in which the samples differ.
        """
        by_field: dict[int, dict[Hashable, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        for group in self.group_samples(samples):
            for field_id, value in self.get_fields(group[0]).items():
                by_field[field_id][value] += group
        if self.settings.labels:
            has_majority = any(2 * len(group) > len(samples) for group in by_field[ROOT].values())
            texts = [s.vote.value for s in samples if s.usable and not s.vote.kind and s.vote.value]
            items = {(ROOT, text): ReaderItem(text, is_prose=True) for text in texts}
            is_needed = is_exhaustive or not has_majority
            return {key: item for key, item in items.items() if is_needed and key not in self._readings}

        unread: dict[FieldValue, ReaderItem] = {}
        for field_id, by_value in sorted(by_field.items(), key=lambda entry: len(entry[1])):
            counts = [len(group) for group in by_value.values()]
            if 2 * max(counts) <= sum(counts) or (is_exhaustive and len(counts) > 1):
                items = self._find_unread_values(field_id, by_value)
                if field_id == ROOT or len(self._readings) + len(unread) + len(items) <= _MAX_READER_FIELD_VALUES:
                    unread |= items
        return unread

    def get_standard_forms(self) -> list[str]:
        return list(dict.fromkeys(form for _, form in self._equal_values))

    def record_reading(self, key: FieldValue, item: ReaderItem, reading: Reading | None) -> None:
        self._readings[key] = reading
        if reading is None or self.settings.labels or self.settings.same:
            return
        field_id = key[0]
        text = _strip_emphasis(reading.quote) if item.is_prose else item.text
        self._readings.setdefault((field_id, text), reading)
        values = self._equal_values.setdefault((field_id, reading.standard_form), [])
        if not any(_are_distinct([text, value]) for value in values if value != text):
            values.append(text)
            self._resolved.clear()
            self._reader_aliases.setdefault(
                (field_id, text), self._reader_aliases.get((field_id, values[0]), values[0])
            )

    def apply_reading(self, sample: Sample) -> Sample:
        """Return the sample with the answer that the reader found in its prose, if any."""
        vote = sample.vote
        if vote.kind not in ("prose", None) or not self._readings or not isinstance(vote.value, str):
            return sample
        reading = self._readings.get(_get_prose_key(vote))
        if reading is None:
            return sample
        found = (
            Vote("extracted", reading.quote, reading.quote)
            if vote.kind
            else parse_label_vote(reading.quote, self.settings)
        )
        return replace(sample, vote=found._replace(tools=vote.tools)) if found else sample

    def has_no_answer(self, sample: Sample) -> bool:
        """For prose or an abstention: whether it is known to hold no answer, and is not just unread."""
        vote = sample.vote
        if vote.kind is None and (vote.value is None or self.settings.get_reader() is None):
            return True
        return self._readings.get(_get_prose_key(vote), True) is None

    # Internals

    @cached_property
    def _enum_values(self) -> set[str]:
        """The strings that the request's schemas list, which all differ in meaning."""
        values: set[str] = set()
        pending = [value for name, value in self._request.items() if name not in ("input", "messages")]
        for value in pending:
            if isinstance(value, dict) and isinstance(members := value.get("enum"), list):
                values.update(member for member in members if isinstance(member, str))
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
        return values

    def _resolve_answer(self, sample: Sample) -> _ResolvedAnswer:
        if (answer := self._resolved.get(cache_key := _get_cache_key(sample))) is None:
            fields = self._get_own_fields(sample)
            if self._aliases:
                fields = fields | {ROOT: self._aliases.get(fields[ROOT], fields[ROOT])}
            if aliases := self._reader_aliases:
                fields = {field_id: aliases.get((field_id, value), value) for field_id, value in fields.items()}
            answer = self._resolved[cache_key] = _ResolvedAnswer(fields, (sample.vote.tools, frozenset(fields.items())))
        return answer

    def _get_own_fields(self, sample: Sample) -> Fields:
        if (fields := self._fields.get(key := _get_cache_key(sample))) is None:
            fields = self._fields[key] = self._build_fields(sample.vote)
        return fields

    def _build_fields(self, vote: Vote) -> Fields:
        if self.settings.same:
            return {ROOT: freeze_value(vote.answer)}
        if vote.kind == "json" or (vote.kind == "exact" and self.settings.ignore):
            return self.field_index.flatten_value(vote.value, is_tool_call=self._is_whole_call(vote))
        if vote.kind == "exact":
            return {ROOT: freeze_value(vote.value)}
        text = _strip_emphasis(vote.value)
        if vote.kind == "math":
            self._math_values.add(text)
        return {ROOT: text}

    def _is_whole_call(self, vote: Vote) -> bool:
        return bool(vote.tools) and not self.settings.field

    def _find_unread_values(
        self, field_id: int, by_value: dict[Hashable, list[Sample]]
    ) -> dict[FieldValue, ReaderItem]:
        name = self.field_index.names[field_id]
        items = {}
        for value, (sample, *_) in by_value.items():
            is_prose = sample.vote.kind == "prose"
            if is_prose and self.settings.same:
                items[_get_prose_key(sample.vote)] = ReaderItem(sample.vote.value, is_prose=True)
            elif isinstance(value, str) and not self.settings.same and (is_prose or len(value) <= MAX_ANSWER_CHARS):
                field = (name.pattern or "answer") if sample.vote.kind == "json" else None
                items[field_id, value] = ReaderItem(value, is_prose=is_prose, field=field)
        texts = [item.text for item in items.values()]
        is_certain = not any(item.is_prose for item in items.values()) and (
            _are_distinct(texts) or self._math_values.issuperset(texts) or self._enum_values.issuperset(texts)
        )
        if is_certain or (len(items) < 2 and not self.settings.same):
            return {}
        return {key: item for key, item in items.items() if key not in self._readings}

    def _group_answers(self, answers: dict[Hashable, Any], wait: Callable[[Awaitable[Any]], Any]) -> None:
        self._wait = wait
        self._grouping = self._grouping or Grouping(self._are_equal)
        self._grouped |= dict.fromkeys(answers)
        keys = list(self._grouped)
        groups = self._grouping.add_answers(answers.values())
        self._aliases = {keys[index]: keys[group[0]] for group in groups for index in group[1:]}
        self._resolved.clear()

    def _are_equal(self, first: Any, second: Any) -> bool:
        if (same := self.settings.same) is None:
            return (first in self._math_values or second in self._math_values) and same_answer(first, second)
        try:
            result = same(first, second)
            return bool(self._wait(result) if inspect.isawaitable(result) else result)
        except Exception as error:  # answers that it cannot compare differ, and the paid samples are kept
            self.same_error = error
            return False


def _get_cache_key(sample: Sample) -> Hashable:
    """Identical JSON responses share a key, and so are flattened once."""
    return sample.text if sample.vote.kind == "json" and sample.text and not sample.vote.tools else sample


def _get_prose_key(vote: Vote) -> FieldValue:
    return ROOT, _strip_emphasis(vote.value) if vote.kind else vote.value


def _strip_emphasis(text: str) -> str:
    emphasized = _EMPHASIS.fullmatch(text) if text[:1] in "*`" else None
    return emphasized[2] if emphasized else text


def _are_distinct(texts: Sequence[str]) -> bool:
    """Whether it is certain that no two mean the same: they are option letters, or differ only in their numbers."""
    if all(len(text) == 1 and "A" <= text <= "Z" for text in texts):
        return True
    numbers = {tuple(map(Decimal, _NUMBER.findall(text))) for text in texts}
    return len(numbers) == len(texts) and len({_NUMBER.sub("0", text) for text in texts}) == 1
