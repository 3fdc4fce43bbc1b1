"""Compares the spend, latency and errors of two periods, in total and on each route."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import fsum, sqrt
from typing import get_args

lazy import numpy as np

from reasoning_guard.lab.usage.database import TOTAL, Database, RouteKey
from reasoning_guard.lab.usage.decomposition import Cells, Part, RateFinder, split_duration, split_spend
from reasoning_guard.lab.usage.facts import Facts, get_known
from reasoning_guard.lab.usage.performance import ErrorCount, Latency, query_errors, query_latencies
from reasoning_guard.lab.usage.periods import Period
from reasoning_guard.reports import Setting

NOISE_STANDARD_ERRORS = 3

_SECTIONS = ("baseline", "selected")
_SERVICE_TIER = "coalesce(service_tier, 'default')"
_CELL_KEYS = (
    *("section", "route", "model", "effort", "policy_version", "billing", "has_error"),
    f"{_SERVICE_TIER} AS service_tier",
    "measured IS NULL AS is_unmeasured",
    "duration_s IS NULL AS is_untimed",
)
_SPEND_PARTS = [part for part in get_args(Part) if part not in ("waits", "errors", "token_speed")]
_LATENCY_PARTS = [
    part
    for part in get_args(Part)
    if part not in ("volume", "unpriced_calls", "free_calls", "input_length", "service_tier", "cache", "price")
]
_ROUNDING_ERROR = 1e-11  # relative: what summing floats leaves where nothing changed
_MAX_RATE_SAMPLES = 30


@dataclass(frozen=True, slots=True)
class PeriodUsage:
    """The calls of one period, on one route or on all."""

    period: Period
    calls: int
    requests: int
    unpriced: int
    partly_priced: int
    free: int
    """Calls that failed or were refused at no cost."""
    spend_usd: float | None
    estimated_usd: float | None
    loop_estimated_usd: float | None
    """The part of `estimated_usd` that is for loops that were stopped."""
    cached_share: float | None
    """Of the input tokens."""
    mean_input_tokens: float | None
    """This mean and the next three are per final response, so they exclude loops and discarded attempts."""
    mean_output_tokens: float | None
    mean_reasoning_tokens: float | None
    mean_answer_tokens: float | None
    reasoning_is_estimated: bool
    tokens_per_second: float | None
    """Output tokens over duration less waits, for calls with no error."""
    loops: int
    retries: int
    """Responses that were billed and discarded, other than loops."""
    calls_with_errors: int
    """Calls that failed or had a failed request."""
    settings: dict[str, int]
    """Calls by `model:effort`."""
    service_tiers: dict[str, int]
    """Calls that were not free, by tier. A call that logs none counts as `default`."""
    policy_versions: dict[str, int]
    latency: Latency
    errors: dict[str, ErrorCount]


@dataclass(frozen=True, slots=True)
class RouteChange:
    route: str | None
    before: PeriodUsage
    after: PeriodUsage
    parts_usd: dict[Part, float]
    parts_s: dict[Part, float]
    """The route's contribution to each part of `Comparison`. Parts that are 0 are omitted."""
    noise_usd: float
    noise_s: float


@dataclass(frozen=True, slots=True)
class Comparison:
    before: PeriodUsage
    after: PeriodUsage
    change_usd: float
    """In the known spend."""
    parts_usd: dict[Part, float]
    noise_usd: float
    """`NOISE_STANDARD_ERRORS` of the later spend, if its calls were drawn from the earlier calls' distribution."""
    change_s: float | None
    """In the mean duration. `None`, with no parts, unless both periods have durations."""
    parts_s: dict[Part, float]
    noise_s: float
    routes: list[RouteChange]
    """In descending order of their absolute change in spend."""


def compare_periods(database: Database, earlier: Period, later: Period) -> Comparison:
    cells = Cells(database.sum_measures(_CELL_KEYS, "section <> 'replay'"))
    periods = dict(zip(_SECTIONS, (earlier, later), strict=True))
    latencies = {section: query_latencies(database, f"section = '{section}'") for section in _SECTIONS}
    errors = {section: query_errors(database, f"section = '{section}'") for section in _SECTIONS}
    stddevs_usd: dict[RouteKey, float | None] = {
        TOTAL if is_total else route: stddev
        for is_total, route, stddev in database.fetch_rows(
            "SELECT grouping(route), route, stddev_samp(coalesce(spend_usd, 0)) "
            "FROM calls WHERE section = 'baseline' GROUP BY ROLLUP (route)"
        )
    }

    def summarize_periods(route: RouteKey, sides: Iterable[Cells]) -> list[PeriodUsage]:
        return [
            _summarize_cells(side, periods[name], latencies[name].get(route, Latency()), errors[name].get(route, {}))
            for name, side in zip(_SECTIONS, sides, strict=True)
        ]

    def estimate_noise(route: RouteKey, old: PeriodUsage, new: PeriodUsage) -> tuple[float, float]:
        mean_noise_s = _estimate_mean_noise(old.latency.stddev_s, old.latency.calls, new.latency.calls)
        return (
            new.calls * _estimate_mean_noise(stddevs_usd.get(route), old.calls, new.calls),
            mean_noise_s * new.latency.calls / max(after.latency.calls, 1),
        )

    all_sides = _split_sections(cells)
    before, after = summarize_periods(TOTAL, all_sides)
    all_timed, find_rate = _select_timed(all_sides), _build_rate_finder(database, cells)
    growth = after.calls / before.calls if before.calls else None
    scale_usd = max(before.spend_usd or 0, after.spend_usd or 0)
    scale_s = max(before.latency.mean_s or 0, after.latency.mean_s or 0)
    routes = []
    for route, route_cells in cells.group_by(lambda cell: cell.route).items():
        sides = _split_sections(route_cells)
        parts_usd = _sum_parts(split_spend(*sides, growth, find_rate), scale_usd)
        parts_s = _sum_parts(split_duration(*_select_timed(sides), *all_timed), scale_s) if all(all_timed) else {}
        old, new = summarize_periods(route, sides)
        routes.append(RouteChange(route, old, new, parts_usd, parts_s, *estimate_noise(route, old, new)))

    parts_usd = _sum_parts((step for each in routes for step in each.parts_usd.items()), scale_usd)
    parts_s = _sum_parts((step for each in routes for step in each.parts_s.items()), scale_s)
    noise_usd, noise_s = estimate_noise(TOTAL, before, after)
    old_mean_s, new_mean_s = before.latency.mean_s, after.latency.mean_s
    return Comparison(
        before=before,
        after=after,
        change_usd=(after.spend_usd or 0) - (before.spend_usd or 0),
        parts_usd=dict.fromkeys(_SPEND_PARTS, 0.0) | parts_usd,
        noise_usd=noise_usd,
        change_s=None if old_mean_s is None or new_mean_s is None else new_mean_s - old_mean_s,
        parts_s=dict.fromkeys(_LATENCY_PARTS, 0.0) | parts_s if all(all_timed) else {},
        noise_s=noise_s,
        routes=sorted(routes, key=lambda each: (-abs(fsum(each.parts_usd.values())), each.route or "")),
    )


def _split_sections(cells: Cells) -> tuple[Cells, Cells]:
    sections = cells.group_by(lambda cell: cell.section)
    return sections.get("baseline", Cells()), sections.get("selected", Cells())


def _select_timed(sides: tuple[Cells, Cells]) -> tuple[Cells, Cells]:
    before, after = (cells.select_where(lambda cell: cell.duration_s) for cells in sides)
    return before, after


def _sum_parts(steps: Iterable[tuple[Part, float]], scale: float) -> dict[Part, float]:
    parts: dict[Part, float] = {}
    for part, amount in steps:
        parts[part] = parts.get(part, 0.0) + amount
    return {part: amount for part, amount in parts.items() if abs(amount) > _ROUNDING_ERROR * scale}


def _estimate_mean_noise(stddev: float | None, old_count: int, new_count: int) -> float:
    return NOISE_STANDARD_ERRORS * stddev * sqrt(1 / old_count + 1 / new_count) if stddev and new_count else 0.0


def _summarize_cells(cells: Cells, period: Period, latency: Latency, errors: dict[str, ErrorCount]) -> PeriodUsage:
    sums = cells.total
    timed = cells.select_where(lambda cell: cell.measured and cell.duration_s and not cell.has_error).total
    settings, service_tiers, policy_versions = Counter[str](), Counter[str](), Counter[str]()
    for cell in sorted(cells, key=lambda cell: (cell.model or "", cell.effort or "", cell.service_tier or "")):
        settings[str(Setting(cell.model or "", cell.effort))] += cell.calls
        if cell.service_tier and cell.billing != "free":
            service_tiers[cell.service_tier] += cell.calls
        if cell.policy_version:
            policy_versions[cell.policy_version] += cell.calls
    return PeriodUsage(
        period=period,
        calls=sums.calls,
        requests=sums.requests,
        unpriced=sums.unpriced,
        partly_priced=sums.partly_priced,
        free=sum(cell.calls for cell in cells if cell.billing == "free"),
        spend_usd=get_known(sums.spend_usd, sums.unpriced),
        estimated_usd=sums.estimated_usd or None,
        loop_estimated_usd=sums.loop_estimated_usd or None,
        cached_share=sums.cached_share,
        mean_input_tokens=_divide_known(sums.response_input, sums.responses),
        mean_output_tokens=_divide_known(sums.response_output, sums.responses),
        mean_reasoning_tokens=_divide_known(sums.response_reasoning, sums.counted_responses),
        mean_answer_tokens=_divide_known(sums.response_answer, sums.counted_responses),
        reasoning_is_estimated=sums.reasoning_estimated > 0,
        tokens_per_second=_divide_known(timed.output_tokens, timed.duration_s - timed.wait_s),
        loops=sums.loops,
        retries=sums.retries,
        calls_with_errors=sum(cell.calls for cell in cells if cell.has_error),
        settings=dict(settings.most_common()),
        service_tiers=dict(service_tiers.most_common()),
        policy_versions=dict(policy_versions.most_common()),
        latency=latency,
        errors=errors,
    )


def _divide_known(total: float, count: float) -> float | None:
    return total / count if count > 0 else None


def _build_rate_finder(database: Database, all_cells: Cells) -> RateFinder:
    """Rates come from the log itself, since today's price list may not be that of the time."""

    def get_tariff(cell: Facts) -> tuple[str, str | None, str | None]:
        return cell.section, cell.model, cell.service_tier

    def get_reasoning_rate(cells: Cells) -> float | None:
        return _divide_known(cells.total.priced_reasoning_usd, cells.total.priced_reasoning_tokens)

    def find_rate(cells: Cells) -> float | None:
        tariff = get_tariff(cells[0])
        for rate in (get_reasoning_rate(cells), get_reasoning_rate(cells_by_tariff[tariff])):
            if rate is not None:
                return rate
        return solve_rate(database, tariff)

    cells_by_tariff, solve_rate = all_cells.group_by(get_tariff), cache(_solve_output_rate)
    return find_rate


def _solve_output_rate(database: Database, tariff: tuple[str, str | None, str | None]) -> float | None:
    """Return the output rate, if exactly one fits both a sample of the calls and their mean."""
    names = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "spend_usd")
    columns = ", ".join(f"coalesce({name}, 0)" for name in names)
    query = f"""
        WITH billed AS (
            SELECT {columns} FROM calls WHERE section = ? AND model = ? AND {_SERVICE_TIER} = ?
                AND measured AND unpriced IS NULL AND estimated_output_tokens IS NULL
        )
        (SELECT DISTINCT * FROM billed ORDER BY hash(*COLUMNS(*)) LIMIT {_MAX_RATE_SAMPLES})
        UNION ALL SELECT avg(COLUMNS(*)) FROM billed HAVING count(*) > 0
    """
    samples = np.array(list(database.fetch_rows(query, tariff)), dtype=float)
    if not samples.size:
        return None
    tokens, costs = samples[:, :-1], samples[:, -1]
    rates, _, rank, _ = np.linalg.lstsq(tokens, costs)
    # With no more samples than unknowns any costs fit, and output proportional to input could have any share of them.
    is_determined = len(samples) - 1 > rank > np.linalg.matrix_rank(tokens[:, :-1])
    is_exact = np.allclose(tokens @ rates, costs, rtol=1e-6, atol=0)
    return float(rates[-1]) if is_determined and is_exact and rates[-1] >= 0 else None
