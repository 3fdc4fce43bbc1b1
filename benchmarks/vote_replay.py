"""Replay votes and ladders on pre-drawn samples, through the product's own stopping rules."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.traces import Row
from reasoning_guard.sampling.stopping import Standing, StopRule, count_samples_in_flight

CHEAP_WAVES = (2, 1)
CONCURRENCY = 8


class Draws(NamedTuple):
    """The samples that one vote would get, in order. Their number is the vote's `n`."""

    gold: str
    answers: Sequence[str | None]
    tokens: Sequence[int]


class Result(NamedTuple):
    answer: str | None
    tokens: int
    samples: int
    waves: int
    wait: float = 0
    """In tokens: samples run side by side, and each takes a tick a token."""


class History:
    """A route's memory of the samples it sent, which leans toward contested questions."""

    def __init__(self, window: int = 1000, warm_at: int = 50) -> None:
        self._lengths: deque[int] = deque()
        self._total = 0
        self._window = window
        self._warm_at = warm_at

    @property
    def typical(self) -> float | None:
        return self._total / len(self._lengths) if len(self._lengths) >= self._warm_at else None

    def add(self, lengths: Sequence[int]) -> None:
        self._lengths.extend(lengths)
        self._total += sum(lengths)
        while len(self._lengths) > self._window:
            self._total -= self._lengths.popleft()


def order(questions: int, votes: int, rng: np.random.Generator) -> list[int]:
    """Question indices for at least `votes` votes, as whole shuffled passes."""
    return [index for _ in range(-(-votes // questions)) for index in rng.permutation(questions).tolist()]


def draw(rows: Sequence[Row], indices: Sequence[int], n: int, rng: np.random.Generator) -> list[Draws]:
    """`n` samples with replacement for each index. A failed call abstains and costs nothing."""
    answers = np.array([row["answers"] for row in rows], dtype=object)
    tokens = np.array([[count or 0 for count in row["output_tokens"]] for row in rows], dtype=object)
    picks = np.array(indices)[:, None], rng.integers(answers.shape[1], size=(len(indices), n))
    golds = [rows[index]["gold"] for index in indices]
    return list(map(Draws, golds, answers[picks].tolist(), tokens[picks].tolist(), strict=False))


def winner(answers: Iterable[str | None]) -> str | None:
    """The most frequent answer; of tied answers, the one that appeared first."""
    tally = Counter(answers)
    del tally[None]
    return max(tally, key=tally.__getitem__, default=None)


def replay_vote(
    rule: StopRule, draws: Draws, history: History, *, spare: int = 0, hedges: bool = False, in_waves: bool = False
) -> Result:
    """One vote, decided as each sample ends or, `in_waves`, only when none is in flight.

    It reads the history as it starts. Every sample that it sent is billed in full, and added to the history.
    """
    n, typical = len(draws.answers), history.typical
    in_flight: list[tuple[int, int, int]] = []  # when each ends, its index, and its wave
    ended: list[int] = []
    tally: Counter[str] = Counter()
    sent = spent = now = wave = waves = 0
    while True:
        counts = tuple(sorted(tally.values(), reverse=True))
        standing = Standing(counts, len(ended), n - len(ended), spent, typical)
        target_count = count_samples_in_flight(rule, standing, spare, hedges=hedges)
        if not target_count and (spare or not in_flight):
            break
        for _ in range(
            0
            if in_waves and in_flight
            else (target_count if in_waves else min(target_count, CONCURRENCY)) - len(in_flight)
        ):
            heapq.heappush(in_flight, (now + draws.tokens[sent], sent, wave + 1))
            sent += 1
        now, index, wave = heapq.heappop(in_flight)
        ended.append(index)
        spent, waves = spent + draws.tokens[index], max(waves, wave)
        if (answer := draws.answers[index]) is not None:
            tally[answer] += 1
    history.add(draws.tokens[:sent])
    return Result(winner(draws.answers[index] for index in sorted(ended)), sum(draws.tokens[:sent]), sent, waves, now)


def replay_ladder(rule: StopRule, cheap: Draws, strong: Draws, history: History) -> Result:
    """Accept three cheap samples that agree; at a disagreement or abstention, vote afresh on `strong`.

    `rule` and `history` are the top rung's.
    """
    drawn = 0
    for waves, size in enumerate(CHEAP_WAVES, start=1):
        drawn += size
        seen = set(cheap.answers[:drawn])
        if None in seen or len(seen) > 1:
            top = replay_vote(rule, strong, history, hedges=True)
            spent = sum(cheap.tokens[:drawn]) + top.tokens
            return Result(top.answer, spent, drawn + top.samples, waves + top.waves)
    return Result(cheap.answers[0], sum(cheap.tokens[:drawn]), drawn, len(CHEAP_WAVES))


def replay(rule: StopRule, votes: Iterable[Draws], **options: Any) -> list[Result]:
    """Votes one after another on one route, from a cold start."""
    history = History()
    return [replay_vote(rule, draws, history, **options) for draws in votes]
