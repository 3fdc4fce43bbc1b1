"""The figures of each route, and of all routes together."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from reasoning_guard.history import compute_weights
from reasoning_guard.lab.usage.database import SELECTED, TOTAL, Database, RouteKey
from reasoning_guard.lab.usage.facts import Measures, get_known
from reasoning_guard.lab.usage.performance import ErrorCount, Latency, query_errors, query_latencies

MONTH_DAYS = 30
MIN_PROJECTION_DAYS = 1
"""Traffic follows the time of day, so less than a day does not predict a month."""
OTHERS = "(others)"

_MAX_COUNTED_NAMES = 40
_NAME_COLUMNS = (
    *("model", "effort", "service_tier", "outcome", "refused", "unpriced_reason"),
    *("changes", "observed_changes"),
)
_LENGTH_COLUMNS = ("if(is_truncated, NULL, length)", "if(is_truncated, length, NULL)")
_HAS_REASONING_COUNT = "if(output_tokens AND reasoning_uncounted IS NULL, true, NULL)"


@dataclass(frozen=True, slots=True)
class Percentile:
    tokens: int
    at_least: bool = False
    """Truncations hide the true value, which is `tokens` or more."""


@dataclass(frozen=True, slots=True)
class LoopUsage:
    count: int
    stopped: int
    """The loops that the guard closed before their usage arrived. Their tokens are estimates."""
    tokens: int | None
    uncounted: int
    """The loops with no output count."""
    usd: float | None
    estimated_usd: float | None
    """The part of `usd` that is an estimate, and so is no part of the spend."""
    unpriced: int
    """The loops with neither a cost nor an estimate."""


@dataclass(frozen=True, slots=True)
class UnderCap:
    """Counts of calls, replayed under `cap`. The dollars cover the priced ones, and are `None` if there are none."""

    cap: int
    finished: int
    cut: int
    blank: int | None
    """The part of `cut` that is known to end before any usable output."""
    unknown: int
    """Logged with no length, or truncated by a lower cap, so this cap may or may not be enough."""
    logged_usd: float | None
    """What the same calls did cost, retries included."""
    least_usd: float | None
    most_usd: float | None


@dataclass(frozen=True, slots=True)
class Enforcing:
    """Counts of the calls in observe mode, by what enforce mode would have done."""

    observed: int
    changed: int
    refused: int
    cut: int
    given_room: int
    """The part of `cut` that would have had a higher cap, at once or on a retry."""
    newly_cut: int | None
    """Finished in the log, but longer than the cap that enforce mode would have sent first."""
    newly_cut_unknown: int
    """Would have had a lower cap, but have no logged length. They may belong in `newly_cut`."""
    changes: dict[str, int]


@dataclass(frozen=True, slots=True)
class RouteUsage:
    """Unknown is `None`. A sum that leaves calls out is a lower bound, and the count beside it says how many."""

    route: str | None
    """`None` for the total, and for the row that holds every route but the costliest `MAX_ROUTES`."""
    calls: int
    requests: int
    models: dict[str, int]
    efforts: dict[str, int]
    service_tiers: dict[str, int]
    outcomes: dict[str, int]
    refused: dict[str, int]
    """The calls that the guard did not send, by cause."""
    errors: dict[str, ErrorCount]
    latency: Latency
    spend_usd: float | None
    estimated_usd: float | None
    """The estimate for attempts of unknown cost. It is no part of the spend."""
    unpriced: dict[str, int]
    """Calls with no cost, by reason."""
    partly_priced: int
    month_usd: float | None
    input_tokens: int | None
    cached_tokens: int | None
    cached_share: float | None
    """Of the input tokens, among calls that count their cached tokens."""
    output_tokens: int | None
    estimated_output_tokens: int
    usage_uncounted: int
    """Calls whose input or output count is unknown or partial."""
    mean_reasoning_tokens: float | None
    """Per call that was billed and has a reasoning count, retries included."""
    reasoning_share: float | None
    """Of the output tokens, among attempts that have a reasoning count."""
    reasoning_usd: float | None
    reasoning_estimated: int
    """Calls whose reasoning count was estimated from its text."""
    reasoning_uncounted: int
    """Calls whose reasoning count is unknown or partial."""
    wasted_tokens: int | None
    waste_uncounted: int
    wasted_usd: float | None
    waste_unpriced: int
    waste_estimated: int
    """Calls with waste and an estimated output count."""
    loops: LoopUsage
    replies: int
    """Responses with a known length or a lower bound on it. The next two counts are parts of it."""
    cut_replies: int | None
    empty_replies: int | None
    length_unknown: int
    p50: Percentile | None
    p95: Percentile | None
    p99: Percentile | None
    changes: dict[str, int]
    last_cap: int | None
    """Of the latest call's first attempt."""
    under_caps: Sequence[UnderCap]
    enforcing: Enforcing | None
    finished_lengths: Counter[int] = field(repr=False)
    truncated_lengths: Counter[int] = field(repr=False)


def compute_percentiles(
    finished: Counter[int], truncated: Counter[int], quantiles: Sequence[float]
) -> list[Percentile | None]:
    """Return Kaplan-Meier estimates, from the counts of each length. A truncated length is a lower bound."""
    lengths, count = sorted(finished.elements()), finished.total() + truncated.total()
    if not count:
        return [None] * len(quantiles)
    cumulative = list(accumulate(compute_weights(lengths, sorted(truncated.elements()))))
    lower_bound = Percentile(max(finished.keys() | truncated.keys()), at_least=True)
    indexes = [bisect_left(cumulative, (quantile - 1e-9) * count) for quantile in quantiles]
    return [Percentile(lengths[index]) if index < len(lengths) else lower_bound for index in indexes]


def summarize_routes(database: Database, caps: Sequence[int], days: float) -> Iterator[RouteUsage]:
    """Yield the total, then each route."""
    route_sums: dict[RouteKey, Measures] = {row.route: row for row in database.sum_measures(["route"])}
    counted_calls, *name_counts = database.count_values([_HAS_REASONING_COUNT, *_NAME_COLUMNS])
    finished_lengths, truncated_lengths = database.count_values(_LENGTH_COLUMNS)
    latencies, errors = query_latencies(database, SELECTED), query_errors(database, SELECTED)
    replay_sums = database.sum_measures(["route", "cap"], "section = 'replay'") if caps else ()
    replays = {(row.route, row.cap): row for row in replay_sums}
    query = f"SELECT route, arg_max_null(cap, started_at) FROM calls WHERE {SELECTED} AND requests GROUP BY route"
    last_caps = {route: cap for route, cap in database.fetch_rows(query)}  # noqa: C416

    for key, sums in ({TOTAL: Measures.sum_all(route_sums.values())} | route_sums).items():
        route, spend_usd = key if isinstance(key, str) else None, sums.known_spend_usd
        names = {column: _limit_names(counts[key]) for column, counts in zip(_NAME_COLUMNS, name_counts, strict=True)}
        finished, truncated = finished_lengths[key], truncated_lengths[key]
        p50, p95, p99 = compute_percentiles(finished, truncated, (0.5, 0.95, 0.99))
        counted_output, counted_count = sums.output_tokens - sums.reasoning_uncounted_output, counted_calls[key].total()
        has_reasoning_count = counted_output and get_known(sums.reasoning_tokens, sums.reasoning_uncounted) is not None
        is_route = key is not TOTAL
        yield RouteUsage(
            route=route,
            calls=sums.calls,
            requests=sums.requests,
            models=names["model"],
            efforts=names["effort"],
            service_tiers=names["service_tier"],
            outcomes=names["outcome"],
            refused=names["refused"],
            errors=errors.get(key, {}),
            latency=latencies.get(key, Latency()),
            spend_usd=spend_usd,
            estimated_usd=sums.estimated_usd or None,
            unpriced=names["unpriced_reason"],
            partly_priced=sums.partly_priced,
            month_usd=spend_usd / days * MONTH_DAYS if spend_usd is not None and days >= MIN_PROJECTION_DAYS else None,
            input_tokens=get_known(sums.input_tokens, sums.usage_uncounted),
            cached_tokens=get_known(sums.cached_tokens, sums.usage_uncounted + sums.cache_uncounted_input),
            cached_share=sums.cached_share,
            output_tokens=get_known(sums.output_tokens, sums.usage_uncounted),
            estimated_output_tokens=sums.estimated_output_tokens,
            usage_uncounted=sums.usage_uncounted,
            mean_reasoning_tokens=(
                (sums.reasoning_tokens - sums.partial_reasoning_tokens) / counted_count if counted_count else None
            ),
            reasoning_share=sums.reasoning_tokens / counted_output if has_reasoning_count else None,
            reasoning_usd=get_known(sums.reasoning_usd, sums.reasoning_tokens) if has_reasoning_count else None,
            reasoning_estimated=sums.reasoning_estimated,
            reasoning_uncounted=sums.reasoning_uncounted,
            wasted_tokens=get_known(sums.wasted_tokens, sums.waste_uncounted),
            waste_uncounted=sums.waste_uncounted,
            wasted_usd=get_known(sums.wasted_usd, sums.waste_unpriced),
            waste_unpriced=sums.waste_unpriced,
            waste_estimated=sums.waste_estimated,
            loops=_summarize_loops(sums),
            replies=finished.total() + truncated.total(),
            cut_replies=truncated.total() if finished or truncated or not sums.length_unknown else None,
            empty_replies=sums.empty_responses if finished or truncated or not sums.length_unknown else None,
            length_unknown=sums.length_unknown,
            p50=p50,
            p95=p95,
            p99=p99,
            changes=names["changes"],
            last_cap=last_caps.get(key),
            under_caps=[_summarize_replay(cap, replays.get((route, cap), Measures())) for cap in caps if is_route],
            enforcing=_summarize_enforcement(sums, names["observed_changes"]) if sums.observed else None,
            finished_lengths=finished,
            truncated_lengths=truncated,
        )


def _summarize_loops(sums: Measures) -> LoopUsage:
    return LoopUsage(
        count=sums.loops,
        stopped=sums.loops_stopped,
        tokens=get_known(sums.loop_tokens, sums.loops_uncounted),
        uncounted=sums.loops_uncounted,
        usd=get_known(sums.loop_usd + sums.loop_estimated_usd, sums.loops_unpriced),
        estimated_usd=sums.loop_estimated_usd or None,
        unpriced=sums.loops_unpriced,
    )


def _summarize_replay(cap: int, sums: Measures) -> UnderCap:
    is_priced = sums.calls > sums.unpriced
    return UnderCap(
        cap=cap,
        finished=sums.calls - sums.replay_truncated - sums.replay_unknown,
        cut=sums.replay_truncated,
        blank=get_known(sums.empty_responses, sums.replay_empty_unknown),
        unknown=sums.replay_unknown,
        logged_usd=sums.spend_usd if is_priced else None,
        least_usd=sums.min_usd if is_priced else None,
        most_usd=sums.max_usd if is_priced else None,
    )


def _summarize_enforcement(sums: Measures, changes: dict[str, int]) -> Enforcing:
    return Enforcing(
        observed=sums.observed,
        changed=sums.would_change,
        refused=sums.would_refuse,
        cut=sums.observed_truncated,
        given_room=sums.would_increase_cap,
        newly_cut=get_known(sums.would_truncate, sums.would_truncate_unknown),
        newly_cut_unknown=sums.would_truncate_unknown,
        changes=changes,
    )


def _limit_names(counts: Counter[str]) -> dict[str, int]:
    names = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_MAX_COUNTED_NAMES])
    return names | {OTHERS: counts.total() - sum(names.values())} if len(counts) > len(names) else names
