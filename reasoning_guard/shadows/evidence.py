"""The statistics of one candidate: agreement, tokens, cost and latency."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reasoning_guard.reports import Setting, Verdict
from reasoning_guard.shadows.bounds import GapCounts

MIN_AGREEMENT = 0.2
"""A gap cannot exceed the route's agreement with itself, so below this even random output would have a small one."""
MIN_CALLS = 20
ANY_KIND = "*"
"""Holds the comparisons that were stored without a kind of call."""
_MAX_KINDS, _MAX_UNCOMPARED_FRACTION = 32, 0.05
_DEFICIT_THRESHOLD, _UNCOMPARED_DEFICIT = 15, 0.25
_SUSPECT_DRIFT = 0.3


class Cusum(NamedTuple):
    """Page's cumulative sum of the gaps in excess of the tolerance plus `slack`."""

    slack: float
    min_threshold: float
    variance_factor: float
    statistic: float = 0.0
    threshold: float = 1.0
    """Fixed when `statistic` leaves 0, so that a change does not raise its own threshold."""
    is_alarmed: bool = False
    """From when `statistic` reaches `threshold` until it returns to 0."""

    def add_excess(self, excess: float, variance: float) -> Cusum:
        threshold = self.threshold if self.statistic else self.min_threshold + self.variance_factor * variance
        statistic = max(self.statistic + excess - self.slack, 0)
        is_alarmed = statistic >= threshold or (self.is_alarmed and statistic > 0)
        return self._replace(statistic=statistic, threshold=threshold, is_alarmed=is_alarmed)


class CallCost(NamedTuple):
    usd: float | None
    output_tokens: int
    seconds: float


class Observation(NamedTuple):
    """The result of one shadowed call for one candidate."""

    gap: float | None = None
    """`None` if nothing could be compared."""
    references_agree: bool = False
    costs: tuple[CallCost, CallCost] | None = None
    """The route's and the candidate's, if both got a response."""
    kind: str | None = None
    """The kind of call, or `None` if a reference failed."""


class PairedTotals(NamedTuple):
    calls: int = 0
    route: float = 0.0
    candidate: float = 0.0

    def add_pair(self, route: float | None, candidate: float | None) -> PairedTotals:
        if route is None or candidate is None:
            return self
        return PairedTotals(self.calls + 1, self.route + route, self.candidate + candidate)

    @property
    def mean_difference(self) -> float | None:
        return (self.candidate - self.route) / self.calls if self.calls else None


class KindCounts(NamedTuple):
    calls: int = 0
    uncompared: int = 0
    gap_sum: float = 0.0

    def is_acceptable(self, tolerance: float) -> bool:
        return self.uncompared <= _MAX_UNCOMPARED_FRACTION * self.calls and self.gap_sum <= tolerance * self.calls


@dataclass(frozen=True, slots=True)
class Evidence:
    setting: Setting
    gaps: GapCounts = field(default_factory=GapCounts)
    agreement_count: int = 0
    uncompared_count: int = 0
    """Shadowed calls that had no answer to compare, or whose references failed."""
    usd: PairedTotals = field(default_factory=PairedTotals)
    tokens: PairedTotals = field(default_factory=PairedTotals)
    seconds: PairedTotals = field(default_factory=PairedTotals)
    has_one_price: bool = False
    is_proven: bool = False
    is_rejected: bool = False
    detectors: tuple[Cusum, ...] = (Cusum(0.025, 3, 30), Cusum(0.005, 6, 150))
    """They detect a large and a small change after the proof, which a long history would hide from the bounds."""
    agreement_deficit: float = 0.0
    """A CUSUM since the proof, which grows while the route's agreement with itself is below `MIN_AGREEMENT`."""
    is_last_unmatched: bool = False
    """In the last comparison the candidate matched neither reference: a gap of 1 if they agreed, and else of 0."""
    kinds: frozendict[str, KindCounts] = frozendict()

    @property
    def call_count(self) -> int:
        return self.gaps.total + self.uncompared_count

    @property
    def cost_ratio(self) -> float | None:
        """Relative to the route's own setting: in dollars or, if neither has a price, in output tokens."""
        totals = self.usd if self.usd.calls or self.has_one_price else self.tokens
        return totals.candidate / totals.route if totals.route else None

    @property
    def is_comparable(self) -> bool:
        compared = self.gaps.total
        has_signal = compared >= self.uncompared_count and self.agreement_count >= MIN_AGREEMENT * compared
        return has_signal or self.call_count < MIN_CALLS

    @property
    def drift(self) -> float:
        """The largest CUSUM statistic, as a fraction of its threshold."""
        return max(self.agreement_deficit / _DEFICIT_THRESHOLD, *(d.statistic / d.threshold for d in self.detectors))

    @property
    def is_suspect(self) -> bool:
        return self.is_last_unmatched or self.drift >= _SUSPECT_DRIFT

    @property
    def is_alarmed(self) -> bool:
        return any(detector.is_alarmed for detector in self.detectors)

    @property
    def verdict(self) -> Verdict:
        if not self.is_comparable:
            return "not_comparable"
        return "worse" if self.is_rejected else "within_tolerance" if self.is_proven and not self.is_alarmed else "open"

    def get_kind_counts(self, kind: str) -> KindCounts | None:
        """Return `None` until `kind` has `MIN_CALLS`."""
        counts = self.kinds.get(kind, KindCounts())
        return counts if counts.calls >= MIN_CALLS else self.kinds.get(ANY_KIND)

    def add_observation(self, observation: Observation, tolerance: float) -> Evidence:
        gap, references_agree, costs, kind = observation
        step = _UNCOMPARED_DEFICIT if gap is None else 1 - references_agree / MIN_AGREEMENT
        kinds = dict(self.kinds)
        if kind:
            calls, uncompared, gap_sum = kinds.pop(kind, KindCounts())
            if len(kinds) >= _MAX_KINDS:
                del kinds[min(kinds, key=kinds.__getitem__)]
            kinds[kind] = KindCounts(calls + 1, uncompared + (gap is None), gap_sum + (gap or 0))
        deficit = max(self.agreement_deficit + step, 0.0) if self.is_proven else 0.0
        updated = replace(self, agreement_deficit=deficit, kinds=frozendict(kinds))
        if gap is None:
            return replace(updated, uncompared_count=self.uncompared_count + 1)
        if costs:
            route, candidate = costs
            updated = replace(
                updated,
                usd=self.usd.add_pair(route.usd, candidate.usd),
                tokens=self.tokens.add_pair(route.output_tokens, candidate.output_tokens),
                seconds=self.seconds.add_pair(route.seconds, candidate.seconds),
                has_one_price=(route.usd is None) != (candidate.usd is None),
            )
        excess, variance = gap - tolerance if self.is_proven else 0, self.gaps.variance
        return replace(
            updated,
            gaps=self.gaps.add_gap(gap),
            agreement_count=self.agreement_count + references_agree,
            detectors=tuple(detector.add_excess(excess, variance) for detector in self.detectors),
            is_last_unmatched=gap == references_agree,
        )

    def update_verdict(self, tolerance: float, alpha: float) -> Evidence:
        is_proven = self.is_proven or (self.is_comparable and self.gaps.is_below(tolerance, alpha))
        return replace(self, is_proven=is_proven, is_rejected=self.is_rejected or self.gaps.is_above(tolerance, alpha))
