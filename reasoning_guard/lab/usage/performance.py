"""The latency and errors of each route."""

from dataclasses import dataclass

from reasoning_guard.lab.usage.database import TOTAL, Database, RouteKey


@dataclass(frozen=True, slots=True)
class Latency:
    """In seconds, over the calls whose duration is known. Percentiles are nearest-rank."""

    calls: int = 0
    mean_s: float | None = None
    stddev_s: float | None = None
    p50_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    first_token_p95_s: float | None = None
    """Over streams."""
    mean_wait_s: float | None = None
    """The part of `mean_s` that was spent in back-off and limiter waits, over the calls that log it."""


@dataclass(frozen=True, slots=True)
class ErrorCount:
    requests: int
    """HTTP requests that ended with this error, including those that were retried."""
    calls: int
    """Calls that it ended."""


def query_latencies(database: Database, where: str) -> dict[RouteKey, Latency]:
    rows = database.fetch_rows(
        "SELECT grouping(route), route, count(*), avg(duration_s), stddev_samp(duration_s), "
        "quantile_disc(duration_s, [0.5, 0.95, 0.99]), quantile_disc(first_token_s, 0.95), "
        "avg(coalesce(wait_s, 0)) FILTER (wait_unknown IS NULL) "
        f"FROM calls WHERE {where} AND duration_s IS NOT NULL GROUP BY ROLLUP (route) HAVING count(*) > 0"
    )
    return {
        TOTAL if is_total else route: Latency(count, mean, stddev, p50, p95, p99, first_token, wait)
        for is_total, route, count, mean, stddev, (p50, p95, p99), first_token, wait in rows
    }


def query_errors(database: Database, where: str) -> dict[RouteKey, dict[str, ErrorCount]]:
    """Return each route's error types, in descending order of failed calls, then of failed requests."""
    requests, calls = database.count_values(("request_errors", "error_type"), where)
    errors = {}
    for route in requests.keys() | calls.keys():
        request_counts, call_counts = requests[route], calls[route]
        names = sorted(request_counts | call_counts, key=lambda name: (-call_counts[name], -request_counts[name], name))
        errors[route] = {name: ErrorCount(request_counts[name], call_counts[name]) for name in names}
    return errors
