"""Reduces the responses of one shadowed call to an observation for each candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.apis.usage import BilledUsage
from reasoning_guard.effects import Flow
from reasoning_guard.guard.guard import Guard
from reasoning_guard.pricing.cost import compute_cost
from reasoning_guard.reports import CallReport, Setting, Usage
from reasoning_guard.sampling.answers.markers import marked_answer
from reasoning_guard.sampling.comparison import compare_samples
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.samples import SampleSource
from reasoning_guard.sampling.selection import Sample
from reasoning_guard.sampling.tally import count_votes, find_unsettled_fields
from reasoning_guard.shadows.evidence import CallCost, Observation
from reasoning_guard.shadows.plan import ShadowPlan


def compare_candidates(
    guard: Guard,
    source: SampleSource,
    plan: ShadowPlan,
    references: Sequence[Sample],
    candidates: Mapping[Setting, Sample],
    first_usage: Usage,
    kind: str,
) -> Flow[tuple[dict[Setting, Observation], bool]]:
    """Return the observations, which are empty if the reader failed, and whether some field never agrees."""
    samples, comparer = [*references, *candidates.values()], AnswerComparer(plan.comparison, source.request)
    yield from comparer.compare_answers(samples)
    if source.can_read and (items := comparer.find_unread(samples, is_exhaustive=True)):
        yield from source.read_answers(comparer, items)
        if source.reader_error:
            return {}, False
        samples = list(map(comparer.apply_reading, samples))

    first, second, *others = samples
    route_cost = _estimate_cost(guard, second.report, first_usage)  # like the candidates, it had a warm prompt cache
    observations = {}
    for setting, sample in zip(candidates, others, strict=True):
        result = compare_samples(comparer, (first, second), sample)
        cost = _estimate_cost(guard, sample.report, first_usage)
        costs = (route_cost, cost) if route_cost and cost else None
        if result:
            observations[setting] = Observation(result.gap, result.references_agree, costs, kind)
        else:  # a marked answer shows that the references failed, and not that this kind of call has no answer
            is_marked = marked_answer(sample.text) not in (None, strip_thinking(sample.text).strip())
            observations[setting] = Observation(kind=None if is_marked else kind)
    return observations, bool(find_unsettled_fields(count_votes(samples, comparer, offers_tools=False), comparer))


def _estimate_cost(guard: Guard, report: CallReport, first_usage: Usage) -> CallCost | None:
    """Price a repeat with the cache hit rate of `first_usage`, since the first request has warmed the prompt cache."""
    usage, target = report.usage, report.attempts[-1].target
    if usage.output_tokens is None or target is None or report.outcome == "failed":
        return None
    scale = (usage.input_tokens or 0) / (first_usage.input_tokens or 1)
    adjusted = replace(
        usage,
        cached_tokens=int((first_usage.cached_tokens or 0) * scale),
        cache_write_tokens=int((first_usage.cache_write_tokens or 0) * scale),
    )
    tariff = guard.get_pinned_context(target).prices.get_tariff(tier=report.service_tier)
    adjusted_usd, billed_usd = (compute_cost(BilledUsage(each), tariff).usd or 0 for each in (adjusted, usage))
    usd = None if report.cost_usd is None else report.cost_usd + adjusted_usd - billed_usd
    return CallCost(usd, usage.output_tokens, report.duration_s)
