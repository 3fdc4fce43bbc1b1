"""What a run shows: its settings, its questions, the simulated strategies and the recommendation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from reasoning_guard.lab.analysis import notes
from reasoning_guard.lab.analysis.intervals import Figure, estimate_rate, estimate_ratio
from reasoning_guard.lab.analysis.metrics import (
    VERDICTS,
    AgreementStep,
    PartResult,
    QuestionResult,
    QuestionVerdict,
    SettingResult,
    measure_agreement,
    measure_fields,
    measure_labels,
    measure_question,
    measure_setting,
)
from reasoning_guard.lab.analysis.pools import Pool, Pools, Unit, build_pools
from reasoning_guard.lab.analysis.recommendation import Goal, Recommendation, recommend_strategy
from reasoning_guard.lab.analysis.simulation import Simulator
from reasoning_guard.lab.analysis.strategies import MAX_VOTE_SIZE, Strategy
from reasoning_guard.lab.analysis.votes import StrategyStats, VoteSimulator
from reasoning_guard.lab.data.records import Run, Task


@dataclass(frozen=True, slots=True)
class StrategyResult:
    """On all questions. Selecting the best biases its estimate upward, so the recommendation does not use these."""

    name: str
    strategy: Strategy
    accuracy: Figure
    cost: Figure
    samples: Figure
    on_frontier: bool


@dataclass(frozen=True, slots=True)
class CurvePoint:
    setting: str
    n: int
    vote: Figure
    vote_cost: Figure
    best_of: Figure
    """With a perfect verifier that costs nothing, so it is an upper bound."""
    best_of_cost: Figure


@dataclass(frozen=True)
class Findings:
    unit: Unit
    """Of every cost, which is per question."""
    prices: list[str]
    recommendation: Recommendation | None
    withheld: str | None
    """Why there is no recommendation."""
    notes: list[str]
    settings: list[SettingResult]
    labels: list[PartResult]
    fields: list[PartResult]
    agreement: list[AgreementStep]
    verdicts: dict[QuestionVerdict, Figure]
    strategies: list[StrategyResult]
    curves: list[CurvePoint]
    questions: list[QuestionResult]
    task: Task = field(repr=False)
    pools: Pools = field(repr=False)
    stats: Mapping[Strategy, StrategyStats] = field(repr=False)


def build_findings(run: Run, goal: Goal, *, route: str, unit: Unit | None) -> Findings:
    """Measure the settings, simulate every strategy, and recommend one for `route`."""
    pools = build_pools(run, unit)
    simulator = Simulator(pools)
    stats = simulator.simulate_all()
    withheld = notes.describe_unread_prose(run.task, pools) or notes.explain_no_recommendation(pools)
    chosen, task = None, run.task
    if not withheld:
        chosen = recommend_strategy(
            stats, goal, route=route, field=task.field, choices=task.choices, ignore=task.ignore
        )
    settings = [measure_setting(pool) for pool in pools.pools]
    questions = [measure_question(run.task.questions[q], row, pools.pools) for row, q in enumerate(pools.questions)]
    return Findings(
        unit=pools.unit,
        prices=pools.prices,
        recommendation=chosen,
        withheld=withheld,
        notes=[
            *pools.notes,
            *notes.describe_sample_size(pools, settings),
            *notes.describe_unmatched_answers(questions),
            *notes.describe_inferred_labels(run.task),
            *notes.describe_unsettled_fields(pools),
            *(notes.describe_stability(stats, chosen) if chosen else filter(None, [withheld])),
        ],
        settings=settings,
        labels=measure_labels(run.task, pools),
        fields=measure_fields(run.task, pools),
        agreement=list(measure_agreement(pools.pools, [simulator.votes[pool.setting] for pool in pools.pools])),
        verdicts={name: estimate_rate(np.array([float(q.verdict == name) for q in questions])) for name in VERDICTS},
        strategies=list(_rank_strategies(stats)),
        curves=[point for pool in pools.pools for point in _build_curve(pool, simulator.votes[pool.setting])],
        questions=questions,
        task=run.task,
        pools=pools,
        stats=stats,
    )


def _rank_strategies(stats: Mapping[Strategy, StrategyStats]) -> Iterator[StrategyResult]:
    """Cheapest first. A strategy is on the frontier if it is more accurate than all before it."""
    highest = -1.0
    for strategy in sorted(stats, key=lambda each: (stats[each].cost.mean(), -stats[each].accuracy.mean())):
        own = stats[strategy]
        accuracy = estimate_rate(own.accuracy)
        yield StrategyResult(
            name=str(strategy),
            strategy=strategy,
            accuracy=accuracy,
            cost=estimate_ratio(own.cost),
            samples=estimate_ratio(own.samples),
            on_frontier=accuracy.value > highest + 1e-9,
        )
        highest = max(highest, accuracy.value)


def _build_curve(pool: Pool, votes: VoteSimulator) -> Iterator[CurvePoint]:
    for n in range(1, min(pool.depth, MAX_VOTE_SIZE) + 1):
        vote, best_of = votes.simulate_fixed_vote(n), votes.simulate_best_of(n)
        yield CurvePoint(
            setting=str(pool.setting),
            n=n,
            vote=estimate_rate(vote.accuracy),
            vote_cost=estimate_ratio(vote.cost),
            best_of=estimate_rate(best_of.accuracy),
            best_of_cost=estimate_ratio(best_of.cost),
        )
