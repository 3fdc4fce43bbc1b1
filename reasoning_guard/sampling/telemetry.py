"""The metrics and the parent span of a selection. Its samples carry the tokens, so nothing counts twice."""

from collections.abc import Sequence

from opentelemetry.trace import Span, StatusCode

from reasoning_guard.reports import Change, Target
from reasoning_guard.sampling.selection import Sample, Selection
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.sampling.tally import Tally
from reasoning_guard.telemetry import metrics as m
from reasoning_guard.telemetry.backend import Series
from reasoning_guard.telemetry.logs import log
from reasoning_guard.telemetry.publisher import Telemetry
from reasoning_guard.telemetry.readings import Reading

_UNSETTLED = Change(
    "field_unsettled",
    "ignore",
    before=None,
    after=None,
    message="no two samples of a vote agreed on a field. The report's changes name it; add it to `ignore`",
)
"""Logged in place of the notice, since a field's name may come from a response."""


def start_span(telemetry: Telemetry, target: Target, settings: Settings) -> Span | None:
    attributes = {"reasoning_guard.route": target.route, "reasoning_guard.strategy": settings.strategy}
    if telemetry.tracer is None:
        return None
    try:
        return telemetry.tracer.start_span(f"{settings.strategy} {target.model}", attributes=attributes)
    except Exception as error:
        telemetry.record_fault("tracing", error)
        return None


def end_span(telemetry: Telemetry, span: Span | None, selection: Selection | None, settings: Settings) -> None:
    if span is None:
        return
    try:
        if selection:
            span.set_attributes(
                {
                    "reasoning_guard.samples": len(selection.samples),
                    "reasoning_guard.waves": selection.waves,
                    "reasoning_guard.agreement": selection.agreement,
                    "reasoning_guard.tied": selection.tied,
                    "reasoning_guard.stopped": selection.stopped,
                }
            )
        if not selection or not (selection.winner or (settings.is_route_vote and selection.stopped == "unvotable")):
            span.set_status(StatusCode.ERROR)
        span.end()
    except Exception as error:
        telemetry.record_fault("tracing", error)


def publish_selection(
    all_series: Sequence[Series], selection: Selection, settings: Settings, tally: Tally, notices: Sequence[Change]
) -> None:
    samples, winner = selection.samples, selection.winner
    readings: list[Reading] = [
        ((m.SELECTIONS, settings.strategy, selection.stopped), 1),
        ((m.SAMPLES, settings.strategy), len(samples) + selection.stragglers),
        (m.SELECTION_COST, selection.cost_usd or 0),
        (m.TIES, selection.tied),
    ]
    if winner:
        is_confirmed = samples[0] is winner or any(samples[0] in group and winner in group for group in tally.groups)
        readings += [(m.AGREEMENT, selection.agreement), (m.OVERTURNED, not is_confirmed)]
    if settings.verifier:
        readings += [((m.VERDICTS, _classify_score(sample)), 1) for sample in samples if sample.usable]
    if notices:
        readings += [
            ((m.CHANGES, cause, str(applied).lower()), 1) for cause, applied in {(n.cause, n.applied) for n in notices}
        ]
        log.write_changes(selection.report, [_UNSETTLED if n.cause == _UNSETTLED.cause else n for n in notices])
    for series in all_series:
        series.record_readings(readings)


def _classify_score(sample: Sample) -> str:
    if isinstance(sample.score, bool):
        return "accepted" if sample.score else "rejected"
    return "unscored" if sample.score is None else "scored"
