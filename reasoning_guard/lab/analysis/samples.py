"""Turns saved records into the samples of a vote, so that the lab compares them as the client does."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from hashlib import sha256
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple, cast

from reasoning_guard.apis import APIS
from reasoning_guard.apis.base import Content
from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.client.drivers import run_flow
from reasoning_guard.lab.data.records import Record, Task
from reasoning_guard.reports import CallReport, Usage
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.parsing import parse_document, parse_vote
from reasoning_guard.sampling.reader import MAX_ANSWER_CHARS, ReaderItem, Reading
from reasoning_guard.sampling.selection import NO_VOTE, Sample, Vote
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.sampling.tally import count_votes, find_unsettled_fields

_USAGE = Usage(output_tokens=1)


class QuestionSamples(NamedTuple):
    """One setting's records of one question, as a route with no reader counts them."""

    samples: list[Sample]
    comparer: AnswerComparer
    has_tools: bool
    has_stable_groups: bool
    """False if its groups depend on which answers are drawn, as where `5` equals both `5 km` and `5 kg`."""
    group_ids: list[int]
    """Equal answers share an id. A sample with no answer has a negative one, by its kind."""
    kinds: list[Hashable]
    """All that a tally sees of each sample, apart from its answer."""
    is_symmetric: bool
    """Whether exchanging two of its answers would only exchange their results, in any vote."""
    unsettled_fields: list[str]


def build_settings(task: Task) -> Settings:
    return Settings(
        strategy="vote",
        field=task.field,
        ignore=task.ignore,
        choices=task.choices or None,
        reader=False,
        is_route_vote=True,
    )


def build_sample(vote: Vote) -> Sample:
    return Sample(cast(CallReport, None), vote=vote, usable=True)  # no comparison reads a sample's report


def build_comparer(settings: Settings, samples: Iterable[Sample]) -> AnswerComparer:
    comparer = AnswerComparer(settings)
    run_flow(comparer.compare_answers(list(samples)))
    return comparer


def offers_tools(task: Task, question_index: int) -> bool:
    return APIS[task.api].offers_tools(task.get_request_fields(task.questions[question_index]))


def list_texts(vote: Vote, settings: Settings) -> list[str]:
    """Return the strings that are compared in `vote`: all of its text, or those of its JSON."""
    values = AnswerComparer(settings).get_fields(build_sample(vote)).values()
    return [value for value in values if isinstance(value, str)]


def compute_digest(prose: str) -> str:
    """Short prose is its own digest, so that it can equal a marked answer."""
    return prose if len(prose) <= MAX_ANSWER_CHARS else sha256(prose.encode()).hexdigest()


def compare_records(
    records: Sequence[Record], settings: Settings, *, uses_reader: bool
) -> tuple[AnswerComparer, list[Sample]]:
    """Return a comparer for one question's `records`, and a sample for each. Identical records share a sample."""
    comparer, samples = AnswerComparer(settings), []
    distinct: dict[Hashable, Sample] = {}
    for record in records:
        vote = _restore_vote(record, settings, uses_reader=uses_reader)
        spelling = repr(vote.value)
        if (key := (record.outcome, record.flaw, record.correct, vote.kind, spelling, vote.tools)) not in distinct:
            distinct[key] = _restore_sample(record, vote, spelling if vote.kind == "json" else record.text)
        samples.append(distinct[key])
    forms = {text: form for record in records if uses_reader for text, form in record.standard_forms.items()}
    own_fields = {sample: comparer.get_fields(sample) for sample in distinct.values() if forms and _is_voting(sample)}
    run_flow(comparer.compare_answers(list(distinct.values())))
    # A value that equals another by the rules of mathematics passes its standard form on to that one.
    readings = [
        (field_id, str(comparer.get_fields(sample)[field_id]), forms[value])
        for sample, fields in own_fields.items()
        for field_id, value in fields.items()
        if isinstance(value, str) and value in forms
    ]
    for field_id, text, form in dict.fromkeys(readings):
        comparer.record_reading((field_id, text), ReaderItem(text, is_prose=False), Reading(text, form))
    return comparer, samples


def group_records(records: Sequence[Record], settings: Settings, *, has_tools: bool) -> QuestionSamples:
    comparer, samples = compare_records(records, settings, uses_reader=False)
    verdicts = {sample: record.correct for sample, record in zip(samples, records, strict=True)}
    groups = comparer.group_samples(list(verdicts))
    fields = {sample: comparer.get_fields(sample) for group in groups for sample in group}
    kinds = {sample: _get_kind(sample, len(fields.get(sample, ())), has_tools) for sample in verdicts}
    other_kinds = list(dict.fromkeys(kind for sample, kind in kinds.items() if sample not in fields))
    group_ids = {sample: -1 - other_kinds.index(kind) for sample, kind in kinds.items() if sample not in fields}
    group_ids |= {sample: group_id for group_id, group in enumerate(groups) for sample in group}

    has_stable_groups = len(groups) == len(fields) or _are_groups_stable(list(fields), comparer)
    # Where tools are offered, a response with no answer still votes for using none.
    uses_tools = has_tools or any(sample.vote.tools for sample in verdicts)
    voters = [sample for sample in verdicts if sample in fields or (uses_tools and sample.usable)]
    shapes = {(kinds[sample], sample.vote.tools, frozenset(fields.get(sample, ()))) for sample in voters}
    value_counts = Counter(field_id for field_id, _ in {item for own in fields.values() for item in own.items()})
    is_symmetric = (
        has_stable_groups
        and len(shapes) <= 1
        and sum(count > 1 for count in value_counts.values()) <= 1
        and len({(group_ids[sample], verdicts[sample]) for sample in voters}) == len(groups)
    )
    may_be_unsettled = len(value_counts) > 1 and len(groups) == sum(map(_is_voting, samples))
    return QuestionSamples(
        samples=samples,
        comparer=comparer,
        has_tools=has_tools,
        has_stable_groups=has_stable_groups,
        group_ids=[group_ids[sample] for sample in samples],
        kinds=[kinds[sample] for sample in samples],
        is_symmetric=is_symmetric,
        unsettled_fields=(
            find_unsettled_fields(count_votes(samples, comparer, offers_tools=has_tools), comparer)
            if may_be_unsettled
            else []
        ),
    )


def _are_groups_stable(samples: Sequence[Sample], comparer: AnswerComparer) -> bool:
    """Return whether each pair, compared alone, is equal exactly if `comparer` has it in one group."""
    if not any(sample.vote.kind == "math" for sample in samples):
        return True
    return all(
        len(build_comparer(comparer.settings, pair).group_samples(pair)) == len(comparer.group_samples(pair))
        for pair in combinations(samples, 2)
    )


def _get_kind(sample: Sample, field_count: int, has_tools: bool) -> Hashable:
    vote_kind = "short" if sample.vote.kind == "math" else sample.vote.kind
    result = sample.report.outcome, sample.usable, sample.error is None
    return vote_kind, bool(sample.vote.tools), field_count, has_tools, result


def _restore_sample(record: Record, vote: Vote, text: str) -> Sample:
    """Its report has only what a vote's decisions read."""
    report = SimpleNamespace(outcome=record.outcome, usage=_USAGE, attempts=(), error=None)
    error = ValueError("the response is not valid JSON") if record.flaw == "invalid_json" else None
    return Sample(cast(CallReport, report), text=text, vote=vote, error=error, usable=record.usable)


def _is_voting(sample: Sample) -> bool:
    return sample.usable and sample.vote.kind is not None


def _restore_vote(record: Record, settings: Settings, *, uses_reader: bool) -> Vote:
    """From the saved answer, since the record's text may not be loaded."""
    if not record.usable:
        return Vote("refusal") if record.flaw == "refusal" else NO_VOTE
    if record.calls:
        content = Content(calls=record.calls)
        return parse_vote(content, parse_document(content, settings, requests_json=False), settings)
    answer = record.answer
    if record.marked or (record.by_reader and uses_reader):
        if settings.labels:
            return Vote("exact", answer, answer)
        # A record with no `kind` was saved when all text was compared by the rules of mathematics.
        kind = record.kind or ("math" if isinstance(answer, str) else "json")
        return Vote(kind if record.marked else "extracted", answer, answer)
    if settings.labels or record.flaw:
        return NO_VOTE
    digest = record.digest or compute_digest(strip_thinking(record.text))
    return Vote("prose", digest, digest) if digest else NO_VOTE
