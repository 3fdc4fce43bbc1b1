"""Compares answers of any type by a function, and groups the equal ones."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from reasoning_guard.sampling.answers.math_equality import is_same_text
from reasoning_guard.sampling.answers.structure import format_frozen, freeze_value


def same_answer(a: object, b: object) -> bool:
    r"""Return whether two answers are equal: text by the rules of mathematics, and anything else by structure.

    - Numbers: `1,250` equals `$1250.00`, `50%` equals `0.5`, and `12,50` equals `12.5`. `5 million` is not `5`.
    - Codes keep their digits: `E11.9` is not `E11.90`, and `01234` is not `1234`.
    - A fraction equals its rounding to at least 2 decimal places and 3 digits: `2/3` is `0.667`, `1/3` is not `0.3`.
    - One side may omit a unit or a name: `150 km` equals `150`, and `x = 5` equals `5`. Units are not converted.
    - Labels ignore case and a final full stop, but not order: `Ann, Bob` is not `Bob, Ann`.
    - Sets and unbracketed lists of numbers are unordered, and tuples are ordered. `0 < x \le 1` equals `(0, 1]`.
    - With the `math` extra, `\sqrt{8}` equals `2\sqrt2`. math-verify compares expressions one pair at a time, in a
      child process that starts on first use. After 3 seconds a comparison logs a warning and returns `False`.
    - Text of over 1,000 characters is compared verbatim.
    """
    if isinstance(a, str) and isinstance(b, str):
        return is_same_text(a, b)
    return freeze_value(a) == freeze_value(b)


Same = Callable[[object, object], bool]


class Grouping:
    """Groups answers incrementally. Each pair of distinct answers is compared once.

    An answer joins a group only if it equals every member, in both directions, so `5` cannot bridge
    `5 km` and `5 kg`. Answers are assigned by frequency and then by content, so their order has no effect.
    """

    def __init__(self, same: Same | None = None) -> None:
        self._same, self._answer_count = same, 0
        self._distinct: dict[Hashable, _DistinctAnswer] = {}

    def add_answers(self, answers: Iterable[object]) -> list[list[int]]:
        """Return the indices of equal answers among all those added, grouped in order of first appearance."""
        for answer in answers:
            if (key := freeze_value(answer)) not in self._distinct:
                new = _DistinctAnswer(answer, format_frozen(key))
                for other in self._distinct.values():
                    if self._are_equal(answer, other.answer):
                        new.equals.add(other)
                        other.equals.add(new)
                self._distinct[key] = new
            self._distinct[key].indices.append(self._answer_count)
            self._answer_count += 1

        singletons = [list(entry.indices) for entry in self._distinct.values() if not entry.equals]
        groups: list[list[_DistinctAnswer]] = []
        for entry in sorted(
            (e for e in self._distinct.values() if e.equals), key=lambda e: (-len(e.indices), e.sort_key)
        ):
            if group := next((group for group in groups if entry.equals.issuperset(group)), None):
                group.append(entry)
            else:
                groups.append([entry])
        return sorted([*singletons, *(sorted(index for entry in group for index in entry.indices) for group in groups)])

    def _are_equal(self, a: object, b: object) -> bool:
        if self._same is not None:
            return self._same(a, b) and self._same(b, a)
        return isinstance(a, str) and isinstance(b, str) and is_same_text(a, b)


@dataclass(eq=False, slots=True)
class _DistinctAnswer:
    answer: object
    sort_key: str
    indices: list[int] = field(default_factory=list)
    equals: set[_DistinctAnswer] = field(default_factory=set)


def group_answers(answers: Sequence[object], same: Same | None = None) -> list[list[int]]:
    """Return the indices of equal answers, with the groups in order of first appearance."""
    return Grouping(same).add_answers(answers)
