"""A route's candidates, the choice among them and their sampling rates. Workers share a study through the store.

`share` is an upper limit: a candidate's rate falls to as little as a hundredth of it when its saving is small or its
gap is close to the tolerance. Each setting that callers use has its own study, and a change to `field`, `ignore` or
`choices` starts a new one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from reasoning_guard.reports import Setting
from reasoning_guard.shadows.evidence import Evidence, Observation

_ALPHA = 0.05
"""The probability that a study ever proves a candidate whose gap is above the tolerance."""
MONITORING_SHARE = 0.015
_MIN_SAVING = 0.02
_MIN_SHARE_FRACTION = 0.01
_FULL_SHARE_SAVING = 0.4
_PRIOR_LOG_ODDS = 1.0


class StudyKey(NamedTuple):
    host: str
    route: str
    api: str
    model: str
    effort: str
    comparison: str
    """A checksum of the options that decide whether two responses agree."""


class StudyConfig(NamedTuple):
    candidates: tuple[Setting, ...]
    tolerance: float
    adopts: bool


class Trial(NamedTuple):
    """One shadowed call, which represents `weight` of the route's calls."""

    observations: Mapping[Setting, Observation]
    weight: float
    ended_at: float


@dataclass(frozen=True, slots=True)
class Study:
    config: StudyConfig
    evidence: tuple[Evidence, ...] = ()
    """It includes candidates that the policy no longer names, since each has used its part of `_ALPHA`."""
    choice: Setting | None = None
    """The cheapest proven candidate."""
    rollback_count: int = 0
    route_call_count: float = 0.0
    """An estimate, between `first_at` and `last_at`."""
    first_at: float = 0.0
    last_at: float = 0.0

    @property
    def alpha(self) -> float:
        """Per candidate. It falls with each rollback, so that a borderline candidate cannot oscillate."""
        return _ALPHA / max(len(self.evidence), 1) / (1 + self.rollback_count) ** 2

    @property
    def adopted(self) -> Setting | None:
        return self.choice if self.config.adopts else None

    @property
    def candidates(self) -> list[Evidence]:
        return [evidence for evidence in self.evidence if evidence.setting in self.config.candidates]

    @property
    def chosen_evidence(self) -> Evidence | None:
        return next((evidence for evidence in self.evidence if evidence.setting == self.choice), None)

    @property
    def best_cost_ratio(self) -> float:
        return 1.0 if (chosen := self.chosen_evidence) is None or chosen.cost_ratio is None else chosen.cost_ratio

    def apply_config(self, config: StudyConfig) -> Study:
        known = [evidence.setting for evidence in self.evidence]
        evidence = (*self.evidence, *(Evidence(setting) for setting in config.candidates if setting not in known))
        if config == self.config and len(evidence) == len(known):
            return self
        if config.tolerance != self.config.tolerance:
            evidence = tuple(replace(each, is_proven=False, is_rejected=False) for each in evidence)
        return replace(self, config=config, evidence=evidence)._update_choice()

    def add_trial(self, trial: Trial) -> Study:
        observations, tolerance = trial.observations, self.config.tolerance
        return replace(
            self,
            evidence=tuple(
                each.add_observation(observations[each.setting], tolerance) if each.setting in observations else each
                for each in self.evidence
            ),
            route_call_count=self.route_call_count + trial.weight if self.first_at else 0,
            first_at=self.first_at or trial.ended_at,
            last_at=max(self.last_at, trial.ended_at),
        )._update_choice()

    def compute_share(self, evidence: Evidence, max_share: float) -> float:
        """Return the fraction of calls on which to try a candidate."""
        if evidence.setting == self.choice:
            return max_share if evidence.is_suspect else min(max_share, MONITORING_SHARE)
        if evidence.is_alarmed or evidence.is_rejected:
            return max_share * evidence.is_alarmed
        # The odds of a gap of 0 against a gap at the tolerance, which could never be proven.
        gaps, tolerance = evidence.gaps, self.config.tolerance
        log_odds = gaps.total * tolerance * (tolerance / 2 - gaps.mean) / gaps.variance
        success_probability = math.exp(2 * min(log_odds + _PRIOR_LOG_ODDS, 0))
        saving = 0 if evidence.cost_ratio is None else self.best_cost_ratio - evidence.cost_ratio
        optimistic_saving = max(saving + 1 / math.sqrt(evidence.call_count + 1), 0)
        priority = evidence.is_comparable * success_probability * min(optimistic_saving / _FULL_SHARE_SAVING, 1) ** 2
        return max_share * max(priority, _MIN_SHARE_FRACTION)

    def _update_choice(self) -> Study:
        tolerance = self.config.tolerance
        study = replace(self, evidence=tuple(each.update_verdict(tolerance, self.alpha) for each in self.evidence))
        # An alarm, at a drift of 1, only suspends a proof: some alarms are false, and a new proof is expensive.
        if any(e.is_proven and (e.drift >= 2 or e.is_rejected or not e.is_comparable) for e in study.candidates):
            evidence = tuple(map(Evidence, self.config.candidates))  # the change makes every candidate's data stale
            return replace(self, evidence=evidence, choice=None, rollback_count=self.rollback_count + 1)

        ratios = {each.setting: each.cost_ratio for each in study.candidates if each.verdict == "within_tolerance"}
        costs = {setting: ratio for setting, ratio in ratios.items() if ratio is not None and ratio < 1}
        if study.choice not in costs:
            study = replace(study, choice=None)
        cheapest = min(costs, key=costs.__getitem__, default=None)
        is_better = cheapest is not None and costs[cheapest] < study.best_cost_ratio - _MIN_SAVING
        return replace(study, choice=cheapest) if is_better else study
