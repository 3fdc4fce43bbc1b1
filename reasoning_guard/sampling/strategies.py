"""Plurality vote and best-of-n. Each strategy decides the winner and the number of samples in flight."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from reasoning_guard.apis.wire import Json, as_object, as_objects
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.selection import Sample, Stopped
from reasoning_guard.sampling.stopping import Standing, count_samples_in_flight
from reasoning_guard.sampling.tally import Tally, count_votes

MAX_ABSTENTION_LEAD = 3
MAX_UNMATCHED_SAMPLES = 6
"""After so many samples with no winner, no answer can have a majority of the default 9."""
MAX_FAILED_PROBES = 3
_PERMANENT_STATUSES = ("400", "401", "403", "404")


class StageProgress(NamedTuple):
    n: int
    is_last: bool
    typical_tokens: float | None
    samples: Sequence[Sample]
    pending_count: int
    """Samples that are queued or in flight."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    tally: Tally = field(default_factory=Tally)
    target_count: int = 0
    """How many samples should now be pending in this stage."""
    is_conclusive: bool = False
    """No later stage is needed."""
    stopped: Stopped | None = None
    """Set if more samples would be wasted, whatever the stopping rule says."""


class Strategy(Protocol):
    def decide_next(self, stage: StageProgress, earlier_samples: Sequence[Sample]) -> Decision: ...


class PluralityVote:
    """The most frequent answer or, with a verifier, the one with the greatest total score."""

    def __init__(self, comparer: AnswerComparer, *, offers_tools: bool, schema: Json) -> None:
        self._comparer, self._settings, self._offers_tools = comparer, comparer.settings, offers_tools
        self._schema_field_count = 0 if self._settings.field else _count_schema_fields(schema)

    def decide_next(self, stage: StageProgress, earlier_samples: Sequence[Sample]) -> Decision:
        tally = count_votes(stage.samples, self._comparer, offers_tools=self._offers_tools)
        decision = self._apply_rule(stage, tally)
        if self._settings.is_route_vote:
            return self._probe_route(stage.samples, decision)
        return _stop_on_permanent_error(stage.samples, decision)

    def _apply_rule(self, stage: StageProgress, tally: Tally) -> Decision:
        drawn_count = len(stage.samples)
        remaining_count, is_unanimous = stage.n - drawn_count, tally.lead == drawn_count
        if not stage.is_last:
            # Two samples are the fewest that can disagree.
            target_count = min(1 if drawn_count else 2, remaining_count) if is_unanimous else 0
            is_conclusive = is_unanimous and not remaining_count and tally.winner is not None
            return Decision(tally=tally, target_count=target_count, is_conclusive=is_conclusive)
        if tally.copy_count >= MAX_UNMATCHED_SAMPLES and tally.vote_count <= 1:
            return Decision(tally=tally, stopped="unvotable")
        if (tally.is_fallback or not tally.winner) and not (tally.is_refused or self._settings.extract):
            usable_count = len(tally.contenders)
            if 2 * tally.abstention_count - usable_count >= MAX_ABSTENTION_LEAD:
                return Decision(tally=tally, stopped="unvotable")
            if usable_count >= MAX_UNMATCHED_SAMPLES and tally.vote_count <= 1:
                return Decision(tally=tally, stopped="unvotable")
            if usable_count and stage.pending_count:  # those in flight may show that it is unvotable
                return Decision(tally=tally, target_count=stage.pending_count)
        if tally.lead < 0:  # no sample has the consensus, or the scores and the counts disagree
            return Decision(tally=tally, target_count=min(1, remaining_count))
        standing = Standing(
            counts=tuple(sorted(tally.counts, reverse=True)),
            drawn=drawn_count,
            remaining=remaining_count,
            output_tokens=sum(sample.usage.output_tokens or 0 for sample in stage.samples),
            typical_tokens=stage.typical_tokens,
        )
        rule = self._settings.get_stop_rule(len(tally.field_counts) - 1 if drawn_count else self._schema_field_count)
        # A field's lead is the least of many, so it does not show how contested the question is.
        hedges = self._settings.rule == "thrifty" and len(tally.field_counts) < 2
        target_count = count_samples_in_flight(rule, standing, self._settings.spare, hedges=hedges)
        if not (target_count or tally.winner or tally.is_refused):
            target_count = min(1, remaining_count)
        return Decision(tally=tally, target_count=target_count)

    def _probe_route(self, samples: Sequence[Sample], decision: Decision) -> Decision:
        """A route draws one sample at a time, until one shows whether its responses can be voted on."""
        first_index = next((index for index, sample in enumerate(samples) if sample.usable), None)
        if first_index is None:
            if len(samples) < MAX_FAILED_PROBES and all(map(_is_transient_failure, samples)):
                return replace(decision, target_count=min(decision.target_count, 1))
        elif (
            first_index < len(samples) - 1
            or samples[-1].vote.kind not in ("prose", None)
            or self._offers_tools
            or self._settings.labels
            or self._settings.get_reader()
        ):
            return decision
        return Decision(tally=replace(decision.tally, winner=None), stopped="unvotable")


class BestOfN:
    """The first accepted sample or, with a verifier that scores, the highest score."""

    def __init__(self, comparer: AnswerComparer) -> None:
        self._comparer, self._accept_at = comparer, comparer.settings.accept_at

    def decide_next(self, stage: StageProgress, earlier_samples: Sequence[Sample]) -> Decision:
        tally = self._find_best([*earlier_samples, *stage.samples])
        if tally.winner and self.is_accepted(tally.winner):
            return Decision(tally=tally, is_conclusive=True)
        remaining_count = stage.n - len(stage.samples)
        # Without `accept_at`, scores can only be compared, so every sample is needed. Else 1, 2, 4 and so on.
        if self._accept_at is None and any(type(sample.score) is float for sample in stage.samples):
            return Decision(tally=tally, target_count=remaining_count)
        target_count = stage.pending_count or min(len(stage.samples) + 1, remaining_count)
        return _stop_on_permanent_error(stage.samples, Decision(tally=tally, target_count=target_count))

    def _find_best(self, samples: Sequence[Sample]) -> Tally:
        groups = self._comparer.group_samples(samples)
        scored = [sample for sample in samples if sample.score is not None and sample.score is not False]
        best = max(scored, key=lambda sample: (self.is_accepted(sample), sample.score or 0), default=None)
        is_rejected = self._accept_at is not None or all(sample.score == 0 for sample in scored)
        if best is None or (is_rejected and not self.is_accepted(best)):
            return Tally(groups=groups)
        group = next((group for group in groups if best in group), [best])
        tied_samples = [s for s in scored if s.score == best.score and s not in group and s.text != best.text]
        return Tally(
            winner=best, vote_count=len(group), is_tied=bool(tied_samples) and best.score is not True, groups=groups
        )

    def is_accepted(self, sample: Sample) -> bool:
        if isinstance(sample.score, bool) or sample.score is None:
            return sample.score is True
        return self._accept_at is not None and sample.score >= self._accept_at


def _count_schema_fields(schema: Json) -> int:
    definitions = as_objects(list(as_object(schema.get("$defs")).values()))
    children = as_objects([*as_object(schema.get("properties")).values(), schema.get("items")])
    return len(as_object(schema.get("properties"))) + sum(map(_count_schema_fields, [*definitions, *children]))


def _stop_on_permanent_error(samples: Sequence[Sample], decision: Decision) -> Decision:
    if samples and all(map(_is_permanent_failure, samples)):
        return replace(decision, target_count=0, stopped="failures")
    return decision


def _is_permanent_failure(sample: Sample) -> bool:
    attempts = sample.report.attempts
    return sample.error is not None and bool(attempts) and attempts[-1].error in _PERMANENT_STATUSES


def _is_transient_failure(sample: Sample) -> bool:
    """A refusal or partial text is returned to the caller, and a timeout has used up the call's deadline."""
    if sample.report.outcome == "completed":
        return sample.error is not None
    is_failure = sample.report.outcome in ("failed", "empty")
    return is_failure and not _is_permanent_failure(sample) and sample.report.error != "APITimeoutError"
