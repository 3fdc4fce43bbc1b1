"""Runs a selection from its request to its result, under one parent span."""

import copy
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_json

from reasoning_guard.context import verifier_calls
from reasoning_guard.effects import Flow
from reasoning_guard.guard.guard import Guard
from reasoning_guard.policy.rules import Vote
from reasoning_guard.portable import Deferred
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import CallReport, Change, attach_report, sum_reports
from reasoning_guard.sampling.sampler import Annotate, Sampler
from reasoning_guard.sampling.selection import NoAnswerError, Sample, Selection, Stopped
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.sampling.tally import build_field_votes, find_unsettled_fields
from reasoning_guard.sampling.telemetry import end_span, publish_selection, start_span
from reasoning_guard.telemetry.logs import log
from reasoning_guard.telemetry.spans import CallSpan
from reasoning_guard.transports.http import build_result, create_call, run_http_call
from reasoning_guard.transports.sender import Sender
from reasoning_guard.transports.stream import run_sdk_call

_NO_ANSWER = "held no answer"
_MAX_LISTED_ITEMS, _MAX_ERROR_CHARS = 5, 300


def select_sample(guard: Guard, context: RouteContext, sender: Sender, settings: Settings) -> Flow[Selection]:
    """For `client.vote` and `client.best_of`."""
    if skip_reason := _find_skip_reason(context, sender):
        raise sender.build_unsupported_error(f"This request cannot be sampled more than once: {skip_reason}.", "n")
    if settings.max_cost_usd is not None and context.prices.get_tariff() is None:
        model = context.target.model
        raise ValueError(f'max_cost_usd needs a price for {model!r}. Give it one under [models."{model}"].')
    sampler = Sampler(guard, context, sender, settings)
    for stage in sampler.stages:
        if stage.validation.refusal:  # the call raises it, and is counted once
            yield from run_http_call(create_call(guard, stage.context, sender, stage.request), sender)

    selection = yield from _run_sampler(sampler)
    if selection.winner is None:
        errors = [*(sample.error for sample in selection.samples), sampler.source.reader_error]
        error = NoAnswerError(_describe_no_answer(selection, sampler))
        error.selection = selection
        attach_report(error, selection.report)
        raise error from next(filter(None, errors), None)
    return selection


def vote_on_route(
    guard: Guard, context: RouteContext, sender: Sender, vote: Vote, annotate: Annotate | None = None
) -> Flow[Any]:
    """For a plain `create` or `parse` on a route with a `vote`. Return the winning response."""
    is_in_verifier, skip_reason = verifier_calls.get() is not None, _find_skip_reason(context, sender)
    if is_in_verifier or skip_reason or context.is_observing:
        call = create_call(guard, context, sender)
        if annotate:
            annotate(call)
        if not is_in_verifier:
            observed = Change("voted", "n", before=1, after=vote.n, message="would have voted", applied=False)
            call.state.log.add_changes(_build_skip_notice(skip_reason) if skip_reason else observed)
        return (yield from run_sdk_call(call, sender))

    sampler = Sampler(guard, context, sender, Settings.from_route(vote), annotate)
    selection = yield from _run_sampler(sampler)
    own_samples = sampler.stages[-1].samples
    if selection.winner is None and not own_samples and sampler.rejections:
        attach_report(sampler.rejections[-1], selection.report)
        raise sampler.rejections[-1]
    # With no winner, the caller gets the winning refusal, or the first usable response to the call as they made it.
    is_refused = sampler.tally.is_refused
    fallbacks = (s for s in own_samples if (s.vote.kind == "refusal" if is_refused else s.usable))
    sample = selection.winner or next(fallbacks, sampler.samples[-1])
    if (result := sampler.find_result(sample)) is None:
        error = sample.error or NoAnswerError("The call gave no response.")
        attach_report(error, selection.report)
        raise error
    return build_result(sender, result, selection.report)


def _run_sampler(sampler: Sampler) -> Flow[Selection]:
    guard, context, settings = sampler.guard, sampler.context, sampler.settings
    span = start_span(guard.telemetry, context.target, settings)
    selection = None
    try:
        with CallSpan(span):
            stopped = yield from sampler.run_stages()
        if not sampler.samples:
            raise sampler.rejections[-1]
        sampler.record_winner()
        notices = _build_notices(sampler)
        selection = _build_selection(sampler, stopped, notices)
    finally:
        end_span(guard.telemetry, span, selection, settings)
    if error := sampler.comparer.same_error:
        message = f"same= raised {type(error).__name__}, so the answers that it was given counted as different"
        log.write_once((context.target.route, "same"), message)
    if (outer_reports := verifier_calls.get()) is not None:
        outer_reports.extend(sampler.source.other_reports)
    series = guard.telemetry.get_series(sampler.stages[-1].validation.labels, context.route.table)
    publish_selection(series, selection, settings, sampler.tally, notices)
    return selection


def _build_notices(sampler: Sampler) -> list[Change]:
    tally, sample_count, notices = sampler.tally, len(sampler.samples), []
    for name in find_unsettled_fields(tally, sampler.comparer)[:_MAX_LISTED_ITEMS]:
        message = f"no two samples agreed on the field {name!r}. If it need not agree, set ignore=[{name!r}]"
        notices.append(Change("field_unsettled", name, None, None, message, applied=False))
    if tally.copy_count:
        message = "some samples were cached copies of one response, and counted once. Turn the cache off for votes"
        notices.append(
            Change("sample_cached", "n", sample_count, sample_count - tally.copy_count, message, applied=False)
        )
    if sampler.settings.is_route_vote and tally.winner:
        notices.append(
            Change("voted", "n", 1, sample_count, f"voted: {tally.vote_count} of {sample_count} samples agree")
        )
    elif sampler.settings.is_route_vote:
        reason = "the response has no structured, marked or bare answer"
        if tally.is_refused or sampler.source.reader_error:
            reason = "the model refused" if tally.is_refused else "the reader failed"
        notices.append(_build_skip_notice(reason))
    return notices


def _build_selection(sampler: Sampler, stopped: Stopped, notices: list[Change]) -> Selection:
    tally, samples, winner = sampler.tally, sampler.samples, sampler.tally.winner
    agreement = tally.vote_count / len(samples) if winner else 0.0
    reports = [*(sample.report for sample in samples), *sampler.source.other_reports, *sampler.pending_reports]
    report = sum_reports((winner or samples[-1]).report, reports)
    # A verifier or a spare sample that was left running may still be billed.
    is_unfinished = any(pending.outcome == "pending" for pending in sampler.pending_reports)
    report = replace(
        report,
        agreement=agreement if winner else None,
        changes=(*report.changes, *notices),
        cost_partial=report.cost_partial or is_unfinished or any(isinstance(s.error, TimeoutError) for s in samples),
    )
    votes: dict[Hashable, int] = {}
    for group in sorted(tally.groups, key=lambda group: (winner not in group, -len(group))):
        sample = winner if winner and winner in group else group[0]
        key = _make_hashable(answer := _get_answer(sample, sampler))
        if key in votes:  # as for `True` and 1, or one argument of two tools
            key = " ".join([*sample.vote.tools, to_json(answer, fallback=repr).decode()])
        votes[key] = len(group)
    return Selection(
        answer=_get_answer(winner, sampler) if winner else None,
        winner=winner,
        tally=votes,
        agreement=agreement,
        tied=tally.is_tied,
        stopped=stopped,
        waves=sampler.wave_count,
        samples=tuple(samples),
        report=report,
        fields=build_field_votes(tally, sampler.comparer, len(samples)),
        stragglers=len(sampler.pending_reports),
        deferred_response=Deferred(partial(_copy_response, winner, report) if winner else None),
    )


def _get_answer(sample: Sample, sampler: Sampler) -> Any:
    vote, is_best_of = sample.vote, sampler.settings.strategy == "best_of"
    if vote.kind is None or (is_best_of and vote.kind == "prose"):
        return sample.text
    return vote.value if is_best_of and vote.kind == "short" else vote.answer


def _make_hashable(answer: Any) -> Hashable:
    try:
        hash(answer)
    except TypeError:
        return to_json(answer, fallback=repr).decode()
    key: Hashable = answer
    return key


def _copy_response(winner: Sample, report: CallReport) -> Any:
    """The winning sample's own response keeps its own report."""
    response = copy.copy(winner.response)
    attach_report(response, report)
    return response


def _find_skip_reason(context: RouteContext, sender: Sender) -> str | None:
    if sender.options.is_stream:
        return "it is a stream"
    return context.describe_request(sender.body, streams=False).sampling_obstacle


def _build_skip_notice(reason: str) -> Change:
    return Change("vote_skipped", "n", before=None, after=None, message=f"did not vote: {reason}", applied=False)


def _describe_no_answer(selection: Selection, sampler: Sampler) -> str:
    causes = Counter(_describe_sample(sample, sampler.settings) for sample in selection.samples)
    listed = ", ".join(f"{count} {cause}" for cause, count in causes.most_common(_MAX_LISTED_ITEMS))
    cost = "an unknown cost" if selection.cost_usd is None else f"${selection.cost_usd:.4f}"
    remedy = _describe_remedy(sampler) if _NO_ANSWER in causes and not sampler.tally.is_refused else ""
    if selection.stopped == "max_cost":
        remedy += f"It stopped at max_cost_usd={sampler.settings.max_cost_usd}. "
    return (
        f"No answer from {len(selection.samples)} samples, at {cost}: {listed}. {remedy}See this error's `selection`."
    )


def _describe_sample(sample: Sample, settings: Settings) -> str:
    if sample.score is not None and (settings.strategy == "best_of" or sample.score <= 0):
        return "rejected by the verifier"
    if sample.error:
        return f"{'unscored or unread' if sample.usable else 'failed'} ({_describe_error(sample.error)})"
    if sample.vote.kind == "refusal":
        return "refused"
    if not sample.usable:
        return "empty" if sample.report.outcome == "completed" else str(sample.report.outcome)
    if settings.strategy == "best_of":
        return "unscored (the verifier returned None)"
    return _NO_ANSWER if sample.vote.kind in ("prose", None) else "gave one, but too few to win"


def _describe_remedy(sampler: Sampler) -> str:
    settings = sampler.settings
    if settings.extract:
        return "Check that `extract` fits the responses. "
    if error := sampler.source.reader_error:
        return f"The reader failed ({_describe_error(error)}); name another with reader=. "
    if settings.choices and not settings.field and any(sample.parsed is not None for sample in sampler.samples):
        return "The responses are records: name the field that holds the label with field=. "
    remedies = ["add the responses' spellings to choices=" if settings.choices else "pass choices= or text_format="]
    remedies.append('ask for a last line such as "Answer: ..."')
    if settings.get_reader() is None:
        remedies.append("allow a reader")
    return f"To fix it: {', or '.join(remedies)}. For open-ended text, use best_of. "


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:_MAX_ERROR_CHARS]}".removesuffix(": ")
