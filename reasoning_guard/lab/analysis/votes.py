"""Simulates many votes at once on one setting's samples. The client's own code makes each tally and each decision."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reasoning_guard.lab.analysis.intervals import Floats
from reasoning_guard.lab.analysis.pools import Pool
from reasoning_guard.lab.analysis.samples import QuestionSamples
from reasoning_guard.lab.analysis.strategies import MAX_VOTE_SIZE
from reasoning_guard.lab.analysis.tallies import TallyCache
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.sampling.strategies import Decision, PluralityVote, StageProgress
from reasoning_guard.sampling.tally import Tally

Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
type Decider = Callable[[int, int, float | None], Decision]
"""Takes a state id, the pending sample count and the route's typical tokens."""

_MINOR_VOTE = MAX_VOTE_SIZE
"""The term index of a vote that changes neither the leader's count nor the runner-up's."""


class StrategyStats(NamedTuple):
    """Means over the trials of each question."""

    accuracy: Floats
    cost: Floats
    samples: Floats
    tokens: Floats


class VoteSimulator:
    """A trial is one vote on one question. Its tables have a column per trial, and row k is for the k + 1st sample."""

    def __init__(self, pool: Pool, orders: list[Ints], tallies: TallyCache) -> None:
        """`orders[question][trial]` has the indexes of the samples that one vote would get."""
        self._pool, self._tallies = pool, tallies
        self._trial_counts = np.array([len(order) for order in orders])
        self._questions = np.repeat(np.arange(len(orders)), self._trial_counts)
        self._trials = np.arange(len(self._questions))
        self._cells = np.ascontiguousarray(np.concatenate(orders).T) + self._questions * pool.depth
        """Indexes into a flattened question-by-sample array, such as the next five."""
        group_ids = np.array([question.group_ids for question in pool.samples]).ravel()
        self._groups, self._has_group = group_ids % pool.depth, group_ids >= 0
        self._is_answer = self._has_group & ~pool.prose.ravel()
        self._lengths = np.nan_to_num(pool.tokens).ravel()
        self._terms = np.concatenate(
            [tallies.get_terms(q.kinds if q.is_symmetric else q.samples) for q in pool.samples]
        )
        self._index_terms = tallies.get_terms(range(_MINOR_VOTE + 1))
        self._is_symmetric = np.array([question.is_symmetric for question in pool.samples])[self._questions]

        self._cost = np.maximum(pool.cost - pool.repeat_discount[:, None], 0).take(self._cells)
        self._cost[0] = pool.cost.take(self._cells[0])
        self._tokens, self._has_correct = self._lengths.take(self._cells), pool.correct.take(self._cells)
        for table in (self._cost, self._tokens, self._has_correct):
            for previous, row in pairwise(table):  # several times faster than `cumsum` along this axis
                row += previous
        self._state_ids, self._vote_counts, self._is_correct = self._count_prefixes()

    def simulate_vote(self, settings: Settings, typical_tokens: float | None) -> StrategyStats:
        """Simulate a route's last stage."""
        return self._summarize_trials(self._count_sent(settings, typical_tokens, is_last=True), self._is_correct)

    def simulate_fixed_vote(self, n: int) -> StrategyStats:
        return self._summarize_trials(np.minimum(self._fixed_sent_counts, n), self._is_correct)

    def simulate_first_stage(self, settings: Settings) -> tuple[StrategyStats, Floats]:
        """Simulate a stage that draws while its samples agree. Also return each question's escalation rate."""
        sent_counts = self._count_sent(settings, None, is_last=False)
        state_ids, inverse = np.unique(self._state_ids[sent_counts - 1, self._trials], return_inverse=True)
        decide = _build_decider(settings, self._tallies, is_last=False)
        is_final = np.array([decide(state_id, 0, None).is_conclusive for state_id in state_ids.tolist()])[inverse]
        stats = self._summarize_trials(sent_counts, self._is_correct[: settings.n] & is_final)
        return stats, self._average_trials(~is_final)

    def simulate_best_of(self, n: int) -> StrategyStats:
        """With a perfect verifier that costs nothing: batches of 1, 2, 4 and so on until a sample passes."""
        return self._summarize_trials(np.minimum(self._best_of_sent_counts, n), self._has_correct)

    def measure_consensus(self, n: int, *, at_least: int) -> tuple[Floats, Floats]:
        """Return how often `at_least` of `n` samples agree, and how often they agree on the correct answer."""
        has_consensus = self._vote_counts[n - 1] >= at_least
        return self._average_trials(has_consensus), self._average_trials(has_consensus & self._is_correct[n - 1])

    def compute_cost(self, n: int) -> Floats:
        return self._average_trials(self._cost[n - 1])

    @cached_property
    def _fixed_sent_counts(self) -> Ints:
        n = len(self._cells)
        # With this rule the client decides nothing while samples are queued, so `concurrency` has no effect.
        settings = replace(self._pool.samples[0].comparer.settings, n=n, rule="fixed", concurrency=n)
        return self._count_sent(settings, None, is_last=True)

    @cached_property
    def _best_of_sent_counts(self) -> Ints:
        counts: Ints = 2 ** np.ceil(np.log2((~self._has_correct).sum(axis=0) + 2)).astype(np.int64) - 1
        return counts

    def _count_prefixes(self) -> tuple[Ints, Ints, Bools]:
        """Return the state id, the winner's votes and whether the caller's response is correct, after each sample."""
        n, trials, pool = len(self._cells), self._trials, self._pool
        state_ids, vote_counts = np.empty((2, *self._cells.shape), dtype=np.int32)
        is_correct = np.empty(self._cells.shape, dtype=np.bool_)
        progress = _Progress(trials, n, pool.depth)
        first_positions = np.full(len(trials) * pool.depth, n, dtype=np.int8)  # by trial and group
        leader_ranks, fallbacks, has_usable = np.zeros_like(trials), np.zeros_like(trials), trials < 0
        for position, cells in enumerate(self._cells):
            counts = self._add_samples(progress, cells, position)
            results = self._tallies.get_results(progress.keys, partial(self._list_samples, slice(position + 1)))
            state_ids[position], winners, vote_counts[position], is_refused = results.T
            # A symmetric question's winner is its most frequent answer, and the earliest of those.
            groups = progress.offsets + self._groups[cells]
            first_positions[groups] = firsts = np.minimum(first_positions[groups], position)
            np.maximum(leader_ranks, (counts * n - firsts) * self._has_group[cells], out=leader_ranks)
            winners = np.where(self._is_symmetric & (winners >= 0), -leader_ranks % n, winners)
            # With no winner the caller gets the first usable sample, or else the last.
            fallbacks[~has_usable] = position
            has_usable |= pool.usable.take(cells)
            returned = self._cells.take(np.where(winners >= 0, winners, fallbacks) * len(trials) + trials)
            is_correct[position] = pool.correct.take(returned) & (is_refused == 0)
        return state_ids, vote_counts, is_correct

    def _count_sent(self, settings: Settings, typical_tokens: float | None, *, is_last: bool) -> Ints:
        """As in `Sampler`, each sample that ends may queue more. Time is counted in tokens."""
        n, trial_count = settings.n, len(self._trials)
        decide = cache(_build_decider(settings, self._tallies, is_last=is_last))
        progress = _Progress(self._trials, n, self._pool.depth)
        sent_counts = np.ones(trial_count, dtype=np.int64)  # a route starts with one sample
        end_times = np.full((trial_count, 1), 0.0)  # by position; infinite unless the sample is in flight

        def list_ended(row: int) -> tuple[QuestionSamples, list[int]]:
            trial = progress.trials[row]
            return self._list_samples(np.flatnonzero(np.isinf(end_times[row, : sent_counts[trial]])), trial)

        ended_count = 0
        while len(trials := progress.trials):
            rows, positions = np.arange(len(trials)), end_times.argmin(axis=1)
            now, end_times[rows, positions] = end_times[rows, positions], np.inf
            cells = self._cells.take(positions * trial_count + trials)
            self._add_samples(progress, cells, positions)
            progress.tokens += self._lengths[cells]
            state_ids = self._tallies.get_results(progress.keys, list_ended)[:, 0]
            sent, ended_count = sent_counts[trials], ended_count + 1
            running = sent - ended_count
            pending = running + progress.queued
            typical = None
            if typical_tokens:  # each sample's report has 1 output token, so it is relative to the vote's mean sample
                typical = np.ones(len(trials))
                np.divide(typical_tokens * ended_count, progress.tokens, out=typical, where=progress.tokens > 0)
            targets = _count_targets(decide, state_ids, pending, typical)
            queued = np.where(targets > 0, np.clip(targets, pending, n - ended_count) - running, 0)
            started = np.minimum(queued, settings.concurrency - running)
            progress.queued, sent_counts[trials] = queued - started, sent + started

            # Only trials that can still send a sample continue.
            rows = np.flatnonzero((running + started > 0) & (sent + started < n))
            progress.keep_rows(rows)
            now, sent, started, trials = now[rows], sent[rows], started[rows], progress.trials
            kept_times = end_times[rows]
            end_times = np.full((len(rows), max(kept_times.shape[1], (sent + started).max(initial=0))), np.inf)
            end_times[:, : kept_times.shape[1]] = kept_times
            for offset in range(started.max(initial=0)):
                rows = np.flatnonzero(started > offset)
                positions = sent[rows] + offset
                cells = self._cells.take(positions * trial_count + trials[rows])
                end_times[rows, positions] = now[rows] + self._lengths[cells]
        return sent_counts

    def _add_samples(self, progress: _Progress, cells: Ints, positions: Ints | int) -> Ints:
        """Add one ended sample to each trial's key. Return the size of that sample's group."""
        groups, is_answer = progress.offsets + self._groups[cells], self._is_answer[cells]
        counts = progress.vote_counts[groups].astype(np.intp)
        progress.vote_counts[groups] = counts + 1
        levels = progress.trials * progress.n + counts
        progress.level_counts[levels] = level_counts = progress.level_counts[levels] + is_answer
        indexes = np.where(is_answer & (level_counts > 2), _MINOR_VOTE, counts)
        indexes = np.where(self._is_symmetric[progress.trials], indexes, positions)
        progress.keys += self._terms[cells] * self._index_terms[indexes]
        return counts + 1

    def _list_samples(self, positions: Ints | slice, trial: int) -> tuple[QuestionSamples, list[int]]:
        indexes = self._cells[positions, trial] % self._pool.depth
        return self._pool.samples[self._questions[trial]], indexes.tolist()

    def _summarize_trials(self, sent_counts: Ints, is_correct: Bools) -> StrategyStats:
        last = (sent_counts - 1) * len(self._trials) + self._trials
        columns = is_correct.take(last), self._cost.take(last), sent_counts, self._tokens.take(last)
        return StrategyStats(*map(self._average_trials, columns))

    def _average_trials(self, values: NDArray[Any]) -> Floats:
        starts = self._trial_counts.cumsum() - self._trial_counts
        means: Floats = np.add.reduceat(values, starts, dtype=np.float64) / self._trial_counts
        return means


class _Progress:
    """The ended samples of each trial that is still running."""

    def __init__(self, trials: Ints, n: int, depth: int) -> None:
        self.n, self.trials, self.offsets = n, trials, trials * depth
        self.keys = np.zeros(len(trials), dtype=np.uint64)
        self.tokens, self.queued = np.zeros(len(trials)), np.zeros_like(trials)
        self.vote_counts = np.zeros(len(trials) * depth, dtype=np.int8)
        """At a trial's offset plus a group."""
        self.level_counts = np.zeros(len(trials) * n, dtype=np.int8)
        """At `trial * n + k`, the number of answers with more than k votes."""

    def keep_rows(self, rows: Ints) -> None:
        for name in ("trials", "offsets", "keys", "tokens", "queued"):
            setattr(self, name, getattr(self, name)[rows])


def _count_targets(decide: Decider, state_ids: Ints, pending: Ints, typical: Floats | None) -> Ints:
    """Return each trial's target count of pending samples, asking `decide` once for each distinct case."""
    codes = state_ids * (MAX_VOTE_SIZE + 1) + pending
    if typical is None:
        targets = np.bincount(codes)
        for code in np.flatnonzero(targets).tolist():
            state_id, pending_count = divmod(code, MAX_VOTE_SIZE + 1)
            targets[code] = decide(state_id, pending_count, 1).target_count
        return targets[codes]
    # For one code the target grows with `typical`, so bisection finds where it changes.
    order, targets = (codes + typical / (typical + 1)).argsort(), np.empty_like(pending)

    def get_target(index: int) -> int:
        row = order.item(index)
        return decide(state_ids.item(row), pending.item(row), typical.item(row)).target_count

    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(codes[order])) + 1).tolist(), len(order)]):
        last_target = get_target(stop - 1)
        while (target := get_target(start)) != last_target:
            end = bisect_right(range(stop), target, start + 1, stop - 1, key=get_target)
            targets[order[start:end]], start = target, end
        targets[order[start:stop]] = last_target
    return targets


class _CountedPluralityVote(PluralityVote):
    def decide_counted(self, stage: StageProgress, tally: Tally) -> Decision:
        return self._probe_route(stage.samples, self._apply_rule(stage, tally))


def _build_decider(settings: Settings, tallies: TallyCache, *, is_last: bool) -> Decider:
    strategies = {
        has_tools: _CountedPluralityVote(AnswerComparer(settings), offers_tools=has_tools, schema={})
        for has_tools in (False, True)
    }

    def decide_next(state_id: int, pending_count: int, typical_tokens: float | None) -> Decision:
        state = tallies.states[state_id]
        stage = StageProgress(settings.n, is_last, typical_tokens, state.samples, pending_count)
        return strategies[state.has_tools].decide_counted(stage, state.tally)

    return decide_next
