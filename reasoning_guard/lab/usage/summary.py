"""Reads usage logs into a report."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf, isfinite
from pathlib import Path

from reasoning_guard.lab.usage.comparison import Comparison, compare_periods
from reasoning_guard.lab.usage.database import open_database
from reasoning_guard.lab.usage.facts import Facts, add_token_roles, extract_facts
from reasoning_guard.lab.usage.groups import Grouping, check_tags, list_tags, normalize_dimensions, query_groups
from reasoning_guard.lab.usage.periods import Period
from reasoning_guard.lab.usage.reading import TornLines, read_calls
from reasoning_guard.lab.usage.replay import add_enforcement, replay_under_cap
from reasoning_guard.lab.usage.routes import RouteUsage, summarize_routes
from reasoning_guard.policy.policy import route_matches
from reasoning_guard.reports import ShadowFinding


@dataclass(frozen=True, slots=True)
class UsageReport:
    first_call: datetime | None
    last_call: datetime | None
    days: float
    idle_days: int
    """Calendar days within the log that have no call, as when a rotated file is left out."""
    torn: TornLines
    total: RouteUsage
    routes: list[RouteUsage]
    """In descending order of spend."""
    period: Period
    log_start: datetime | None
    log_end: datetime | None
    """With `log_start`, the times of the files' first and last calls, in the period or not."""
    groups: Grouping | None
    comparison: Comparison | None
    shadows: list[ShadowFinding]
    timeline: Grouping = field(repr=False)
    """The calls by minute, hour or day, whichever suits `days`."""


def read_usage(
    paths: Iterable[str | os.PathLike[str]],
    *,
    caps: Sequence[int] = (),
    route: str | None = None,
    period: Period | None = None,
    by: Sequence[str] = (),
    against: Period | None = None,
) -> UsageReport:
    """`route`, a pattern such as `reports/*`, and `period` select the calls.

    `caps` are replayed on every route, `by` names what to group by, and `against` is an earlier period to compare with.
    """
    if any(cap < 1 for cap in caps):
        raise ValueError(f"a cap must be 1 or more, not {min(caps)}")
    period = period or Period()
    if against and against.get_timestamps()[1] > period.get_timestamps()[0]:
        raise ValueError(f"the period to compare with ({against}) must end before the other starts ({period})")
    dimensions = normalize_dimensions([by] if isinstance(by, str) else by)
    scan = _Scan(sorted(set(caps)), route, period, against, list_tags(dimensions))
    with open_database(scan.read_facts(map(Path, paths))) as database:
        days = max(scan.last_call - scan.first_call, 0) / 86_400
        total, *routes = summarize_routes(database, scan.caps, days)
        return UsageReport(
            first_call=_convert_timestamp(scan.first_call),
            last_call=_convert_timestamp(scan.last_call),
            days=days,
            idle_days=max(scan.days) - min(scan.days) + 1 - len(scan.days) if scan.days else 0,
            torn=scan.torn,
            total=total,
            routes=sorted(routes, key=lambda usage: (-(usage.spend_usd or 0), -usage.calls, usage.route or "")),
            period=period,
            log_start=_convert_timestamp(scan.log_start),
            log_end=_convert_timestamp(scan.log_end),
            groups=query_groups(database, dimensions) if dimensions else None,
            comparison=compare_periods(database, against, period) if against else None,
            shadows=[finding for study in sorted(scan.findings, key=str) for finding in scan.findings[study][1]],
            timeline=query_groups(database, ("minute" if days < 0.1 else "hour" if days < 4 else "day",)),
        )


@dataclass(slots=True)
class _Scan:
    """One pass over the logs. It selects the calls, and records what does not depend on the selected route."""

    caps: Sequence[int]
    route: str | None
    period: Period
    against: Period | None
    tags: Sequence[str]
    torn: TornLines = field(default_factory=TornLines)
    log_start: float = inf
    log_end: float = -inf
    first_call: float = inf
    last_call: float = -inf
    days: set[int] = field(default_factory=set)
    findings: dict[object, tuple[float, Sequence[ShadowFinding]]] = field(default_factory=dict)
    """The latest findings of each study, with their time."""

    def read_facts(self, paths: Iterable[Path]) -> Iterator[Facts]:
        since, until = self.period.get_timestamps()
        baseline_since, baseline_until = self.against.get_timestamps() if self.against else (0, 0)
        logged_tags: set[str] = set()
        for row in read_calls(paths, self.torn):
            started_at, tags = row.started_at, row.tags or {}
            self.log_start, self.log_end = min(self.log_start, started_at), max(self.log_end, started_at)
            if self.tags:
                logged_tags.update(tags)
            if is_selected := since <= started_at < until:
                # Every route counts here: a rarely used route was idle for the rest of this time.
                self.first_call, self.last_call = min(self.first_call, started_at), max(self.last_call, started_at)
                self.days.add(int(started_at // 86_400))
            elif not baseline_since <= started_at < baseline_until:
                continue
            if self.route is not None and not route_matches(self.route, row.route):
                continue

            facts = extract_facts(row)
            if self.against:
                add_token_roles(facts, row)
            if not is_selected:
                facts.section = "baseline"
                yield facts
                continue
            if self.tags:
                facts.tag_values = [tags.get(tag) for tag in self.tags]
            if row.mode == "observe":
                add_enforcement(facts, row)
            if findings := row.shadow_findings:
                study = (findings[0].route, findings[0].host, findings[0].api, findings[0].own)
                if started_at >= self.findings.get(study, (0, ()))[0]:
                    self.findings[study] = started_at, findings
            yield facts
            for cap in self.caps:
                if replayed := replay_under_cap(row, cap):
                    yield replayed
        if isfinite(self.log_start):
            check_tags(self.tags, logged_tags)


def _convert_timestamp(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if isfinite(seconds) else None
