"""Compares one response with two of a reference setting. Shadows and the lab share it.

Prose with no answer is compared only if two responses are identical, or if two share at least 30% of their words and
the third shares under a quarter as many with either.
"""

import re
from typing import NamedTuple

from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.selection import Sample

_WORD = re.compile(r"\w+")
_MAX_CHARS = 4000
_MIN_PAIR_OVERLAP, _MAX_OUTLIER_RATIO = 0.3, 0.25


class Comparison(NamedTuple):
    references_agree: bool
    matched: int
    """How many of the two references the other response agrees with."""

    @property
    def gap(self) -> float:
        """Its mean is how much less often the setting agrees with the reference than the reference with itself."""
        return self.references_agree - self.matched / 2


def compare_samples(comparer: AnswerComparer, references: tuple[Sample, Sample], other: Sample) -> Comparison | None:
    """A response with no answer agrees with nothing. Return `None` if there is nothing to compare, as with poems."""
    samples = (*references, other)
    keys = [_get_key(comparer, sample) for sample in samples]
    first, second, third = keys
    comparison = Comparison(first == second, (third == first) + (third == second))
    has_answer = any(sample.vote.kind not in ("prose", None) or sample.vote.tools for sample in references)
    if has_answer or len(set(keys)) < len(keys):
        return comparison
    is_different_action = other.vote.tools or not other.usable
    if not all(sample.usable for sample in references):
        return None
    return Comparison(True, 0) if is_different_action else _compare_words(samples)


def _get_key(comparer: AnswerComparer, sample: Sample) -> object:
    if sample.vote.kind == "refusal":
        return "refusal"
    if sample.usable and sample.vote.kind:
        return comparer.get_answer_key(sample)
    return sample.vote.tools or object()


def _compare_words(samples: tuple[Sample, Sample, Sample]) -> Comparison | None:
    """Compare prose that has no answer. Return `None` unless one response, even a reference, is an outlier."""
    first, second, third = (frozenset(_WORD.findall(sample.text[:_MAX_CHARS].casefold())) for sample in samples)
    if _is_outlier(third, first, second):
        return Comparison(True, 0)
    return Comparison(False, 1) if _is_outlier(first, second, third) or _is_outlier(second, first, third) else None


def _is_outlier(words: frozenset[str], first: frozenset[str], second: frozenset[str]) -> bool:
    """Whether `words` overlaps far less with `first` and `second` than they do, by the Jaccard index."""
    pair_overlap, *overlaps = (
        len(a & b) / max(len(a | b), 1) for a, b in ((first, second), (words, first), (words, second))
    )
    return pair_overlap >= _MIN_PAIR_OVERLAP and max(overlaps) < pair_overlap * _MAX_OUTLIER_RATIO
