"""A generator of samples whose true accuracies and costs are known."""

from functools import cached_property
from math import exp

import numpy as np

from reasoning_guard import lab
from reasoning_guard.lab.analysis.intervals import estimate_difference, estimate_rate, estimate_ratio
from reasoning_guard.lab.analysis.metrics import measure_setting
from reasoning_guard.lab.analysis.pools import build_pools
from reasoning_guard.lab.analysis.recommendation import Goal, recommend_strategy
from reasoning_guard.lab.analysis.simulation import Simulator
from reasoning_guard.lab.analysis.strategies import Strategy, list_strategies
from reasoning_guard.lab.data.records import Record, Run, Task
from reasoning_guard.plan import majority

SIGMA = 0.5


class Population:
    """Questions come from a fixed population. All errors on a question agree, so a vote is a plain majority."""

    def __init__(self, settings=2):
        rng = np.random.default_rng(1)
        self.settings = tuple(lab.Setting(f"model-{index}") for index in range(settings))
        difficulty = rng.normal(size=400)
        self.success = np.array([1 / (1 + np.exp(3 * difficulty - 2 - 2 * index)) for index in range(settings)])
        self.median_tokens = np.array([500 * 3**index * np.exp(0.6 * difficulty) for index in range(settings)])

    def _generate_samples(self, questions, repeats, seed):
        rng = np.random.default_rng(seed)
        picked = rng.integers(self.success.shape[1], size=questions)
        shape = len(self.settings), questions, repeats
        right = rng.random(shape) < self.success[:, picked, None]
        tokens = (self.median_tokens[:, picked, None] * rng.lognormal(0, SIGMA, shape)).round().astype(int)
        return zip(np.ndindex(shape), right.ravel().tolist(), tokens.ravel().tolist(), strict=True)

    def generate_rows(self, questions, repeats, seed=0):
        for (index, question, _), right, tokens in self._generate_samples(questions, repeats, seed):
            yield {
                "question": f"Question {question}",
                "answer": str(question),
                "model": self.settings[index].model,
                "extracted": str(question + (not right)),
                "output_tokens": tokens,
            }

    def generate_run(self, questions, repeats, seed=0):
        task = Task(questions=tuple(lab.Question(f"Q{q}", "1") for q in range(questions)), settings=self.settings)
        records = [
            Record(*key, answer=str(int(right)), marked=True, correct=right, output_tokens=tokens)
            for key, right, tokens in self._generate_samples(questions, repeats, seed)
        ]
        return Run(task, records)

    @cached_property
    def _majorities(self):
        return {n: np.vectorize(majority)(self.success, n) for n in (1, 3, 5)}

    def compute_accuracy(self, strategy):
        """Exact, for votes of up to 5."""
        index = self.settings.index(strategy.setting)
        top = self._majorities[strategy.n][index]
        if strategy.n == 5 and strategy.rule != "fixed":
            # A lead of 2 after two or four samples, or else the fifth. Thrifty may differ, and is not asked for.
            p = self.success[index]
            split = 2 * p * (1 - p)
            top = p**2 * (1 + split) + split**2 * p
        if strategy.cheap:
            p = self.success[self.settings.index(strategy.cheap)]
            top = p**strategy.agree + (1 - p**strategy.agree - (1 - p) ** strategy.agree) * top
        return top.mean()

    @cached_property
    def _lengths(self):
        rng = np.random.default_rng(2)
        return np.quantile(self.median_tokens[0][:, None] * rng.lognormal(0, SIGMA, (400, 2000)), [0.5, 0.95])

    def check_coverage(self, questions, repeats, seed):
        """Whether each interval of one generated run holds the truth."""

        pools = build_pools(self.generate_run(questions, repeats, seed))
        simulator, (cheap, strong) = Simulator(pools, votes=2000), self.settings
        known = (s for s in list_strategies({cheap: repeats, strong: repeats}) if s.rule != "thrifty")
        stats = {strategy: simulator.simulate_strategy(strategy) for strategy in known}
        chosen, measured = recommend_strategy(stats, Goal()), measure_setting(pools.pools[0])
        one, vote, cascade = Strategy(cheap), Strategy(strong, 5, 2), Strategy(strong, 3, 2, cheap, 3)
        tokens = self.median_tokens[0].mean() * exp(SIGMA**2 / 2)
        gap = self.compute_accuracy(cascade) - self.compute_accuracy(vote)
        p = self.success[0]
        return {
            "accuracy": measured.accuracy.contains(self.compute_accuracy(one)),
            "vote": estimate_rate(stats[vote].accuracy).contains(self.compute_accuracy(vote)),
            "cascade": estimate_rate(stats[cascade].accuracy).contains(self.compute_accuracy(cascade)),
            "difference": estimate_difference(stats[cascade].accuracy, stats[vote].accuracy).contains(gap),
            "recommended": chosen.accuracy.contains(self.compute_accuracy(chosen.strategy)),
            "cost": measured.cost.contains(tokens),
            "samples": estimate_ratio(stats[Strategy(cheap, 3, 2)].samples).contains(2 + (2 * p * (1 - p)).mean()),
            "cost per correct": measured.cost_per_correct.contains(tokens / self.compute_accuracy(one)),
            "p50": measured.tokens_p50.contains(self._lengths[0]),
            "p95": measured.tokens_p95.contains(self._lengths[1]),
        }
