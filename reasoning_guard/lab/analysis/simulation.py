"""Estimates each strategy's accuracy and cost on each question, by resampling a run."""

from dataclasses import replace
from functools import cache
from math import ceil, log2, sqrt

import numpy as np

from reasoning_guard.lab.analysis.intervals import Floats
from reasoning_guard.lab.analysis.pools import Pool, Pools
from reasoning_guard.lab.analysis.strategies import MAX_VOTE_SIZE, Strategy, list_strategies
from reasoning_guard.lab.analysis.tallies import TallyCache
from reasoning_guard.lab.analysis.votes import Ints, StrategyStats, VoteSimulator
from reasoning_guard.lab.data.records import Setting
from reasoning_guard.lab.errors import LabError
from reasoning_guard.policy.rules import CascadeStage

_MAX_TRIALS = 400
_MAX_ASYMMETRIC_SAMPLES = 10_000
"""For each setting. No two questions that are not symmetric share a tally, so they get fewer trials."""


class Simulator:
    """Each trial takes a question's samples in a random order, never one twice.

    Such a draw is distributed as fresh samples are, so the results are unbiased however few the repeats.
    Drawing with replacement would make samples agree more often than they do.
    """

    def __init__(self, pools: Pools, votes: int = 40_000) -> None:
        """`votes` is the maximum number of trials for each setting, spread over its questions."""
        rng, tallies = np.random.default_rng(0), TallyCache()
        self._pools = {pool.setting: pool for pool in pools.pools}
        self.votes = {
            pool.setting: VoteSimulator(pool, _draw_orders(pool, votes, rng), tallies) for pool in pools.pools
        }
        self._settings = pools.pools[0].samples[0].comparer.settings
        self._simulate_vote = cache(
            lambda setting, settings, typical: self.votes[setting].simulate_vote(settings, typical)
        )
        self._simulate_first_stage = cache(
            lambda setting, n: self.votes[setting].simulate_first_stage(replace(self._settings, n=n))
        )

    def simulate_all(self) -> dict[Strategy, StrategyStats]:
        depths = {setting: pool.depth for setting, pool in self._pools.items()}
        return {strategy: self.simulate_strategy(strategy) for strategy in list_strategies(depths)}

    def simulate_strategy(self, strategy: Strategy) -> StrategyStats:
        self._check_size(strategy.setting, strategy.n)
        if strategy.cheap is None:
            return self._simulate_last_stage(strategy, None)
        self._check_size(strategy.cheap, strategy.agree)
        cheap, escalation_rate = self._simulate_first_stage(strategy.cheap, strategy.agree)
        top = self._simulate_last_stage(strategy, escalation_rate)
        # Each figure is the first stage's, plus the last stage's weighted by the escalation rate.
        return StrategyStats(*(below + escalation_rate * above for below, above in zip(cheap, top, strict=True)))

    def _simulate_last_stage(self, strategy: Strategy, escalation_rate: Floats | None) -> StrategyStats:
        """`escalation_rate` is how often each question reaches this stage, or `None` if it is the only one."""
        pool = self._pools[strategy.setting]
        if strategy.n == 1:
            return StrategyStats(
                accuracy=pool.correct.mean(axis=1),
                cost=pool.cost.mean(axis=1),
                samples=np.ones(len(pool.cost)),
                tokens=np.nan_to_num(pool.tokens).mean(axis=1),
            )
        # Only the thrifty rule depends on whether there is an earlier stage.
        ladder = (CascadeStage(),) if escalation_rate is not None and strategy.rule == "thrifty" else ()
        settings = replace(self._settings, n=strategy.n, rule=strategy.rule, ladder=ladder)
        stats: StrategyStats = self._simulate_vote(pool.setting, settings, None)
        if strategy.rule == "thrifty" and pool.is_reasoning:
            # A warm route's typical sample is the mean of those it drew, which are weighted toward contested questions.
            weights = np.ones_like(stats.samples) if escalation_rate is None else escalation_rate
            if spent := float(weights @ stats.tokens):
                mean = spent / float(weights @ stats.samples)
                # Rounded to an eighth of a doubling, so that cascades with the same last stage share one cached vote.
                typical = 2 ** (round(log2(mean) * 8) / 8)
                stats = self._simulate_vote(pool.setting, settings, typical)
        return stats

    def _check_size(self, setting: Setting, n: int) -> None:
        if setting not in self._pools or not 1 <= n <= min(self._pools[setting].depth, MAX_VOTE_SIZE):
            raise LabError(f"This run cannot simulate {n} samples of {setting}.")


def _draw_orders(pool: Pool, votes: int, rng: np.random.Generator) -> list[Ints]:
    """Return rotations of shuffles for each question, so that each sample comes first about equally often."""
    depth, length = pool.depth, min(pool.depth, MAX_VOTE_SIZE)
    max_trials = min(ceil(votes / len(pool.samples)), _MAX_TRIALS)
    asymmetric_count = max(sum(not question.is_symmetric for question in pool.samples), 1)
    # The fewer such questions, the less their noise adds to a mean.
    sample_count = _MAX_ASYMMETRIC_SAMPLES * sqrt(asymmetric_count / len(pool.samples))
    asymmetric_trials = min(ceil(sample_count / asymmetric_count / length), max_trials)
    orders: list[Ints] = []
    for question in pool.samples:
        trial_count = max_trials if question.is_symmetric else asymmetric_trials
        if len(set(question.group_ids)) == 1:  # only its cost varies, and one set of rotations averages that
            trial_count = min(trial_count, depth)
        rotation_count = min(trial_count, depth)
        shuffles = rng.random((trial_count // rotation_count, depth)).argsort(axis=1)
        indexes = (np.arange(rotation_count)[:, None] * depth // rotation_count + np.arange(length)) % depth
        orders.append(shuffles[:, indexes].reshape(-1, length))
    return orders
