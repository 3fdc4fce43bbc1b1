"""Runs a strategy's route policy against the model, and compares the results with the simulation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import openai

from reasoning_guard.lab.analysis.findings import Findings
from reasoning_guard.lab.analysis.intervals import Figure, Floats, estimate_difference, estimate_rate, estimate_ratio
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.data.records import Record, SampleKey, Setting, Task, check_size
from reasoning_guard.lab.data.storage import load
from reasoning_guard.lab.errors import LabError
from reasoning_guard.lab.run.budget import Spend, SpendLimit
from reasoning_guard.lab.run.collector import Collector, OnProgress, RunStatus
from reasoning_guard.lab.run.grader import Grader, Scorer, get_scorer_name
from reasoning_guard.lab.run.sender import Sender, get_host
from reasoning_guard.policy.policy import PolicySource

_ROUTE = "lab/trial"
_COST_TOLERANCE = 0.01  # if lengths hardly vary, the confidence interval is narrower than any relevant difference


@dataclass(frozen=True, slots=True)
class SimulatedAndReal:
    simulated: Figure
    real: Figure
    gap: Figure
    """Question by question: real minus simulated for accuracy, and real over simulated for cost."""


@dataclass(frozen=True, slots=True)
class TrialResult:
    strategy: str
    questions: int
    accuracy: SimulatedAndReal
    cost: SimulatedAndReal | None
    agrees: bool
    """Whether both confidence intervals include no difference."""
    status: RunStatus


class Trial:
    """A live test of the recommendation, or of the strategy so named, on the held-out questions.

    It is saved under the run's directory, and resumes as a run does.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        analysis: Findings,
        *,
        strategy: str | None = None,
        repeats: int = 1,
        client: openai.OpenAI | None = None,
        scorer: Scorer | None = None,
        policy: PolicySource | None = None,
    ) -> None:
        task, chosen = analysis.task, analysis.recommendation
        if chosen is None:
            raise LabError(f"This run has no recommendation to try. {analysis.withheld}")
        if get_scorer_name(scorer) != task.scorer:
            raise LabError(f"The run was scored by {task.scorer or 'answer equality'}, and so must its trial be.")
        named = {name: known for known in analysis.stats for name in (str(known), known.format_description())}
        if strategy is not None and strategy not in named:
            raise LabError(f"No strategy is named {strategy!r}. Copy a row's name from `lab analyse`.")
        self.strategy = named[strategy] if strategy else chosen.strategy
        client = client or openai.OpenAI()
        self._findings = analysis
        self._rows = list(chosen.held_out)
        self._repeats = repeats
        questions = tuple(task.questions[analysis.pools.questions[row]] for row in self._rows)
        settings = (self.strategy.setting,)
        self._task = replace(task, questions=questions, settings=settings, host=get_host(client), reference=None)
        check_size(self._task, repeats)
        self.directory = Path(directory, "trials", _compute_trial_id(self.strategy, self._task))
        self._grader = Grader(self._task, scorer, all_questions=task.questions)
        self._sender = Sender(
            self._task, client, policy, {_ROUTE: self.strategy.build_rules(task.field, task.choices, task.ignore)}
        )

    def estimate(self) -> tuple[int, float]:
        """Return the number of calls to the route, and their simulated cost in the analysis's unit."""
        cost = self._findings.stats[self.strategy].cost[self._rows]
        return len(cost) * self._repeats, float(cost.sum()) * self._repeats

    def run(
        self,
        *,
        max_usd: float | None = None,
        max_tokens: int | None = None,
        concurrency: int = 4,
        on_progress: OnProgress | None = None,
    ) -> TrialResult:
        model_only = Setting(self.strategy.setting.model)  # the route must supply the effort and the cap
        collector = Collector(
            task=self._task,
            directory=self.directory,
            sender=self._sender,
            grader=self._grader,
            send_sample=lambda record: self._sender.send_sample(model_only, record, route=_ROUTE, stream=False),
            compute_max_spend=self._compute_max_spend,
        )
        keys = [
            SampleKey(setting=0, question=question, repeat=repeat)
            for repeat in range(self._repeats)
            for question in range(len(self._rows))
        ]
        status = collector.collect_samples(keys, SpendLimit(max_usd, max_tokens), concurrency, on_progress)
        return self._compare_results(status)

    def _compute_max_spend(self, key: SampleKey) -> Spend:
        strategy, question = self.strategy, self._task.questions[key.question]
        settings = [strategy.setting] * strategy.n
        if strategy.cheap:
            settings += [strategy.cheap] * strategy.agree
        return Spend.sum_parts([self._sender.compute_max_sample_spend(setting, question) for setting in settings])

    def _compare_results(self, status: RunStatus) -> TrialResult:
        by_row: dict[int, list[Record]] = {}
        for record in load(self.directory).records:
            if (record.correct is not None or record.failed) and not self._task.needs_reader(record):
                by_row.setdefault(self._rows[record.question], []).append(record)
        if all(record.failed for records in by_row.values() for record in records):
            raise LabError(f"The trial has no scored response. {status.reason}")

        stats, rows = self._findings.stats[self.strategy], list(by_row)
        simulated = stats.accuracy[rows]
        real = np.array([np.mean([bool(record.correct) for record in own]) for own in by_row.values()])
        accuracy = SimulatedAndReal(
            simulated=estimate_rate(simulated), real=estimate_rate(real), gap=estimate_difference(real, simulated)
        )
        cost = self._compare_cost(stats.cost[rows], by_row.values())
        same_cost = cost is None or cost.gap.low - _COST_TOLERANCE <= 1 <= cost.gap.high + _COST_TOLERANCE
        return TrialResult(
            strategy=str(self.strategy),
            questions=len(rows),
            accuracy=accuracy,
            cost=cost,
            agrees=accuracy.gap.contains(0) and same_cost,
            status=status,
        )

    def _compare_cost(self, simulated: Floats, by_question: Iterable[list[Record]]) -> SimulatedAndReal | None:
        """On the questions whose real cost is known."""
        unit = self._findings.unit
        real = _compute_means(by_question, "first_call_usd" if unit == "usd" else "output_tokens")
        known = ~np.isnan(real)
        if unit == "calls" or not known.any():
            return None
        simulated, real = simulated[known], real[known]
        return SimulatedAndReal(
            simulated=estimate_ratio(simulated), real=estimate_ratio(real), gap=estimate_ratio(real, simulated)
        )


def _compute_trial_id(strategy: Strategy, task: Task) -> str:
    """Return the name of the trial's directory. The hashed text is a stored format: a change orphans saved trials."""
    questions = [f"Question(text={question.text!r}, answer={question.answer!r})" for question in task.questions]
    text = (
        f"(Strategy(setting={_format_setting(strategy.setting)}, n={strategy.n!r}, rule={strategy.rule!r}, "
        f"cheap={_format_setting(strategy.cheap)}, agree={strategy.agree!r}), "
        f"Task(questions=({', '.join(questions)}{',' if len(questions) == 1 else ''}), "
        f"settings=({_format_setting(strategy.setting)},), api={task.api!r}, instructions={task.instructions!r}, "
        f"request={task.request!r}, field={task.field!r}, scorer={task.scorer!r}, host={task.host!r}))"
        f"{''.join(task.choices)}{task.ignore or ''}"
    )
    return sha256(text.encode()).hexdigest()[:12]


def _format_setting(setting: Setting | None) -> str:
    return f"Setting(model={setting.model!r}, effort={setting.effort!r}, cap={setting.cap!r})" if setting else "None"


def _compute_means(by_question: Iterable[list[Record]], field: str) -> Floats:
    """Return each question's mean of `field`, or NaN if any of its records lacks it or failed."""
    values = ([None if record.failed else getattr(record, field) for record in records] for records in by_question)
    return np.array([np.array(own, dtype=float).mean() for own in values])
