"""Finds the sample that is closest to the consensus: by tool first, and then field by field."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.fields import ROOT, Fields
from reasoning_guard.sampling.selection import FieldVote, Sample
from reasoning_guard.sampling.stopping import compute_lead

_MISSING = object()
"""The value of a field that a sample lacks."""

type Group = list[Sample]
"""Samples with equal answers, in the order that they were sent."""
type Weights = Mapping[Sample, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    winner: Sample | None = None
    vote_count: int = 0
    """The winner's. For a record, that of its least agreed field."""
    counts: tuple[int, ...] = ()
    """The votes in the field with the smallest lead, the leader's first. A stopping rule sees these."""
    is_tied: bool = False
    groups: Sequence[Group] = ()
    contenders: Sequence[Sample] = ()
    """The usable samples that chose the leading tool, or no tool."""
    field_counts: Mapping[int, Mapping[Hashable, int]] = field(default_factory=dict)
    """The contenders' votes for each value of each field."""
    abstention_count: int = 0
    copy_count: int = 0
    is_refused: bool = False
    is_fallback: bool = False
    """No answer has won, and `winner` only stands for the choice of no tool."""

    @property
    def lead(self) -> int:
        return compute_lead(self.counts)


class _Candidate(NamedTuple):
    fields: Fields
    samples: Group
    weight: float


def count_votes(samples: Sequence[Sample], comparer: AnswerComparer, *, offers_tools: bool) -> Tally:
    if not samples:
        return Tally()
    originals = _remove_copies(samples)
    usable = [sample for sample in originals if sample.usable]
    weights = _compute_weights(usable)
    groups = comparer.group_samples(usable)
    if comparer.settings.extract or not (offers_tools or any(sample.vote.tools for sample in usable)):
        tally = _count_answers(usable, groups, weights, comparer, len(originals))
    else:
        tally = _count_tool_calls(usable, groups, weights, comparer, len(originals))

    if refusal_count := sum(sample.vote.kind == "refusal" for sample in originals):
        # Records that differ in a field still agree on answering, and so do texts that cannot be compared.
        is_comparable = tally.winner and tally.winner.vote.kind not in ("json", "prose", None)
        rival_count = tally.vote_count if is_comparable else len(tally.contenders)
        if refusal_count > rival_count:
            tally = replace(tally, winner=None, counts=(refusal_count, rival_count), is_refused=True)
        elif rival_count - refusal_count < tally.lead:
            is_tied = tally.is_tied or rival_count == refusal_count
            tally = replace(tally, counts=(rival_count, refusal_count), is_tied=is_tied)
    return replace(tally, groups=groups, copy_count=len(samples) - len(originals))


def build_field_votes(tally: Tally, comparer: AnswerComparer, sample_count: int) -> dict[str, FieldVote]:
    """An array or an object is as agreed as the least agreed field in it."""
    if tally.winner is None or len(tally.field_counts) < 2:
        return {}
    names, fields = comparer.field_index.names, comparer.get_fields(tally.winner)
    counts = {field_id: by_value[fields.get(field_id, _MISSING)] for field_id, by_value in tally.field_counts.items()}
    for field_id in sorted(counts, reverse=True):  # a parent's id is lower than its children's
        parent_id = names[field_id].parent_id
        counts[parent_id] = min(counts[parent_id], counts[field_id])
    return {
        names[field_id].path: FieldVote(value, counts[field_id] / sample_count if field_id in fields else None)
        for field_id, value in comparer.list_fields(tally.winner)
        if field_id != ROOT
    }


def find_unsettled_fields(tally: Tally, comparer: AnswerComparer) -> list[str]:
    """Return the fields on which no two samples agree, as `ignore` would name them."""
    patterns = (
        comparer.field_index.names[field_id].pattern
        for field_id, by_value in tally.field_counts.items()
        if field_id != ROOT and len(by_value) > 1 and max(by_value.values()) == 1
    )
    return list(dict.fromkeys(filter(None, patterns)))


def _count_tool_calls(
    usable: Sequence[Sample], groups: Sequence[Group], weights: Weights, comparer: AnswerComparer, sample_count: int
) -> Tally:
    by_tools: dict[tuple[str, ...], Group] = defaultdict(list)
    for sample in usable:
        by_tools[sample.vote.tools].append(sample)
    choice = _rank_candidates([_build_candidate({ROOT: tools}, group, weights) for tools, group in by_tools.items()])
    if choice.winner is None:
        return choice
    tools = choice.winner.vote.tools
    groups = [group for group in groups if group[0].vote.tools == tools]
    detail = _count_answers(by_tools[tools], groups, weights, comparer, sample_count)
    counts = min(choice.counts, detail.counts or choice.counts, key=compute_lead)
    if detail.winner:
        return replace(detail, counts=counts, is_tied=choice.is_tied or detail.is_tied)
    if not tools and (comparer.settings.labels or comparer.settings.field):
        return detail
    # They agree only on what to do, such as to ask the user a question, so the first of them stands for itself.
    group = max(groups, key=len, default=[choice.winner])
    tally = replace(detail, winner=group[0], vote_count=len(group))
    if tools or (comparer.settings.is_route_vote and not comparer.settings.get_reader()):
        return replace(tally, counts=choice.counts)
    return replace(tally, counts=counts, is_fallback=True)


def _count_answers(
    usable: Sequence[Sample], groups: Sequence[Group], weights: Weights, comparer: AnswerComparer, sample_count: int
) -> Tally:
    tally = _rank_candidates([_build_candidate(comparer.get_fields(group[0]), group, weights) for group in groups])
    unanswered = [sample for sample in usable if sample.vote.kind is None]
    unanswered += [group[0] for group in groups if len(group) == 1 and group[0].vote.kind == "prose"]
    winner = tally.winner
    if comparer.settings.extract:
        return replace(tally, contenders=usable)
    # Text from only one response may be a quotation, and there is no winner if most samples have no answer.
    is_unconfirmed = (
        winner and tally.vote_count == 1 and winner.vote.kind in ("prose", "extracted") and not winner.score
    )
    if sample_count > 1 and (is_unconfirmed or 2 * len(unanswered) > len(usable)):
        winner = winner if winner and winner.score else None
    # Long text may yet be repeated. A route counts it as an abstention, since its caller did not request a vote.
    counted = unanswered if comparer.settings.is_route_vote else [s for s in unanswered if s.vote.kind is None]
    abstention_count = sum(map(comparer.has_no_answer, counted))
    return replace(tally, winner=winner, contenders=usable, abstention_count=abstention_count)


def _build_candidate(fields: Fields, group: Group, weights: Weights) -> _Candidate:
    supported = [sample for sample in group if weights[sample]]
    return _Candidate(fields, supported, sum(map(weights.__getitem__, supported)))


def _rank_candidates(candidates: Sequence[_Candidate]) -> Tally:
    if not (candidates := [candidate for candidate in candidates if candidate.samples]):
        return Tally()
    counts = _sum_by_field(candidates, [len(candidate.samples) for candidate in candidates])
    is_weighted = any(candidate.weight != len(candidate.samples) for candidate in candidates)
    weights = _sum_by_field(candidates, [candidate.weight for candidate in candidates]) if is_weighted else counts
    consensus = set()
    for field_id, by_value in weights.items():
        max_weight = max(by_value.values())
        consensus.update([(field_id, value) for value, weight in by_value.items() if weight == max_weight])
    omitted_ids = {field_id for field_id, value in consensus if value is _MISSING}

    def count_matches(candidate: _Candidate) -> int:
        """Return the fields in which it has the consensus, minus those that the consensus omits."""
        fields = candidate.fields
        return len(consensus.intersection(fields.items())) - len(omitted_ids.intersection(fields))

    best = max(candidates, key=lambda candidate: (count_matches(candidate), candidate.weight))
    field_tallies, is_tied = [], False
    for field_id, by_value in counts.items():
        best_value, other_counts = best.fields.get(field_id, _MISSING), dict(by_value)
        field_tallies.append((other_counts.pop(best_value), *other_counts.values()))
        if other_counts and not is_tied:
            is_tied = max(map(weights[field_id].__getitem__, other_counts)) >= weights[field_id][best_value]
    return Tally(
        winner=_choose_representative(best.samples),
        vote_count=min(field_tally[0] for field_tally in field_tallies),
        counts=min(field_tallies, key=compute_lead),
        is_tied=is_tied,
        field_counts=counts,
    )


def _sum_by_field[T: (int, float)](
    candidates: Sequence[_Candidate], amounts: Sequence[T]
) -> dict[int, dict[Hashable, T]]:
    """Candidates with the same amount are counted together, which moves the inner loop into `Counter`."""
    by_amount: dict[T, list[Fields]] = defaultdict(list)
    for candidate, amount in zip(candidates, amounts, strict=True):
        by_amount[amount].append(candidate.fields)
    holder_counts = Counter(chain.from_iterable(candidate.fields for candidate in candidates))
    sums: dict[int, dict[Hashable, T]] = {field_id: {} for field_id in holder_counts}
    for amount, records in by_amount.items():
        for (field_id, value), count in Counter(chain.from_iterable(map(dict.items, records))).items():
            by_value = sums[field_id]
            by_value[value] = by_value.get(value, 0) + amount * count
    total = sum(amounts)
    for field_id, by_value in sums.items():
        if holder_counts[field_id] < len(candidates):
            by_value[_MISSING] = total - sum(by_value.values())
    return sums


def _choose_representative(group: Group) -> Sample:
    """Of equal answers, return the best scored, then the most frequent spelling, then the shortest."""
    spellings = [sample.answer if isinstance(sample.answer, str) else sample.text for sample in group]
    frequencies = Counter(spellings)
    ranks = [(s.score or 0, frequencies[text], -len(text)) for s, text in zip(group, spellings, strict=True)]
    return group[ranks.index(max(ranks))]


def _remove_copies(samples: Sequence[Sample]) -> Sequence[Sample]:
    """A cache repeats a response with its id. An id that different responses share is ignored."""
    by_id: dict[Hashable, Group] = defaultdict(list)
    for sample in samples:
        if sample.fingerprint:
            by_id[sample.fingerprint[0]].append(sample)
    copies = {
        sample
        for first, *others in by_id.values()
        if others and all(other.fingerprint == first.fingerprint for other in others)
        for sample in others
    }
    return [sample for sample in samples if sample not in copies] if copies else samples


def _compute_weights(samples: Sequence[Sample]) -> Weights:
    """An unscored sample is not wrong, so it has the mean weight of those with a positive score."""
    default = fmean([sample.score for sample in samples if sample.score and sample.score > 0] or [1])
    return {sample: default if sample.score is None else max(sample.score, 0) for sample in samples}
