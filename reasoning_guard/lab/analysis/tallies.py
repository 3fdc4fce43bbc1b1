"""Counts simulated votes with the client's own `count_votes`, once for each set of samples that can differ in result.

Such a set has a 64-bit key: the sum of a random term for each sample. For a symmetric question the key stands for the
leader's and the runner-up's votes and the number of samples of each kind, so all such questions share their keys. For
any other it stands for the question, its samples and their order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reasoning_guard.lab.analysis.samples import QuestionSamples, build_comparer
from reasoning_guard.sampling.selection import Sample
from reasoning_guard.sampling.tally import Tally, count_votes

Keys = NDArray[np.uint64]

_SLOT_BITS = 14


class VoteState(NamedTuple):
    """It stands for all votes in which a stopping rule would decide alike."""

    samples: Sequence[Sample]
    tally: Tally
    has_tools: bool


class TallyResult(NamedTuple):
    state_id: int
    """The index in `TallyCache.states`."""
    winner_index: int
    """Among the vote's samples, or -1 if there is no winner."""
    vote_count: int
    is_refused: bool


class TallyCache:
    def __init__(self) -> None:
        self.states: list[VoteState] = []
        self._state_ids: dict[Hashable, int] = {}
        self._results: dict[int, TallyResult] = {}
        self._tallies: dict[Hashable, Tally] = {}
        self._get_comparer = cache(build_comparer)
        rng = Random(0)
        self._terms: dict[Hashable, int] = defaultdict(lambda: rng.getrandbits(64) | 1)
        # A direct-mapped cache in front of `_results`, so that most lookups need neither a sort nor a Python loop.
        self._slot_keys = np.zeros(1 << _SLOT_BITS, dtype=np.uint64)
        self._slot_results = np.zeros((1 << _SLOT_BITS, len(TallyResult._fields)), dtype=np.int32)

    def get_terms(self, values: Sequence[Hashable]) -> Keys:
        """Return a random odd number for each value. A sample's term is the product of two of them."""
        return np.array([self._terms[value] for value in values], dtype=np.uint64)

    def get_results(
        self, keys: Keys, list_samples: Callable[[int], tuple[QuestionSamples, list[int]]]
    ) -> NDArray[np.int32]:
        """Return a `TallyResult` row for each key. For a new key, `list_samples` gets its index in `keys`."""
        slots = (keys >> (64 - _SLOT_BITS)).astype(np.intp)
        results = self._slot_results.take(slots, axis=0)
        if len(misses := np.flatnonzero(self._slot_keys[slots] != keys)):
            distinct, first, inverse = np.unique(keys[misses], return_index=True, return_inverse=True)
            for key, index in zip(distinct.tolist(), misses[first].tolist(), strict=True):
                if key not in self._results:
                    self._results[key] = self._count_vote(*list_samples(index))
            found = np.array([self._results[key] for key in distinct.tolist()], dtype=np.int32)
            results[misses] = found[inverse]
            slots, first = np.unique(slots[misses[first]], return_index=True)
            self._slot_keys[slots], self._slot_results[slots] = distinct[first], found[first]
        return results

    def _count_vote(self, question: QuestionSamples, indexes: list[int]) -> TallyResult:
        """Count the samples of `question` at `indexes`, which are in the order that they were sent."""
        if question.is_symmetric:  # the key has no order, and a route's probe sees its failures first
            indexes.sort(key=lambda index: question.samples[index].usable)
        samples, comparer = [question.samples[index] for index in indexes], question.comparer
        # Identical records share a sample, and a tally depends on order only through each one's first appearance.
        if (tally := self._tallies.get(multiset := tuple(Counter(samples).items()))) is None:
            if not question.has_stable_groups:
                comparer = self._get_comparer(comparer.settings, frozenset(samples))
            tally = self._tallies[multiset] = count_votes(samples, comparer, offers_tools=question.has_tools)
        is_probe = not any(sample.usable for sample in samples[:-1])
        signature = (  # all that `PluralityVote` reads to decide
            (len(samples), len(tally.contenders), len(tally.field_counts), tally.abstention_count, tally.vote_count),
            (tally.lead, *sorted(tally.counts, reverse=True)[:2]),
            (tally.winner is None, tally.is_refused, tally.is_fallback, question.has_tools),
            tuple(question.kinds[index] for index in indexes) if is_probe else None,
        )
        if (state_id := self._state_ids.setdefault(signature, len(self.states))) == len(self.states):
            self.states.append(VoteState(samples, tally, question.has_tools))
        winner_index = samples.index(tally.winner) if tally.winner else -1
        return TallyResult(state_id, winner_index, tally.vote_count, tally.is_refused)
