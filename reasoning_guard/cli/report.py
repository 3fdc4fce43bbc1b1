"""`reasoning-guard report`."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from pydantic_core import to_jsonable_python

from reasoning_guard.cli.output import AsJson, print_json, print_policies, print_report_table, sanitize_text
lazy from reasoning_guard.lab.report.usage_comparison import list_findings
lazy from reasoning_guard.lab.report.usage_csv import write_csv
lazy from reasoning_guard.lab.report.usage_page import render_usage_page
lazy from reasoning_guard.lab.report.usage_shadows import build_shadow_policies
lazy from reasoning_guard.lab.report.usage_tables import (
    build_requested_tables,
    build_route_tables,
    format_heading,
    list_warnings,
)
lazy from reasoning_guard.lab.usage import Grouping, Period, UsageReport, read_usage
lazy from reasoning_guard.lab.usage.groups import TIME_FORMATS

_PLOT_FIELDS = {"finished_lengths", "truncated_lengths"}
_DEFAULT_ROW_COUNT = 50

Logs = Annotated[
    list[Path],
    typer.Argument(help="Usage logs, or a batch's output file or results.jsonl, in any order. *.gz files are gzipped."),
]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN",
        help="Only calls that started then or later: 2026-03, 2026-03-01, today, yesterday, 2026-03-01T09:30 "
        "(UTC, unless it has an offset), or a span back from now (90s, 15min, 12h, 7d, 2w).",
    ),
]
Until = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only calls up to then. A day or a month is included whole; a time is not."),
]
By = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAMES",
        help="Group by any comma-separated list of minute, hour, day, month, route, model, effort, service_tier, "
        "policy_version, error_type (a call's final error) "
        "and tags (NAME, or tag:NAME if a built-in has that name).",
    ),
]
Top = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Show this many of the costliest rows of --by, and sum the rest. "
        f"The default is {_DEFAULT_ROW_COUNT}, or every row when grouping by time alone.",
    ),
]
Compare = Annotated[
    bool,
    typer.Option(
        "--compare",
        help="Explain the change in spend, latency and errors from the period just before --since: "
        "as many whole months, or else the same duration. --until defaults to now.",
    ),
]
Against = Annotated[
    str | None, typer.Option(metavar="PERIOD", help="Compare with this day, month or SINCE..UNTIL instead.")
]


def report_usage(
    logs: Logs,
    cap: Annotated[
        list[int] | None, typer.Option(min=1, help="Show what this cap would have done. Repeatable.")
    ] = None,
    route: Annotated[str | None, typer.Option(help="Only the routes that match, such as 'reports/*'.")] = None,
    since: Since = None,
    until: Until = None,
    by: By = None,
    top: Top = None,
    compare: Compare = False,
    against: Against = None,
    csv: Annotated[Path | None, typer.Option(help="Also write every row of --by, or every route, here.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write one page with plots to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the spend, latency, errors and reasoning in usage logs, and why they changed.

    With --by or --compare, only --json and --html include the tables of every route.
    """
    # `--html logs/*`, with the page's name omitted, would otherwise overwrite the first log.
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html takes the page to write, whose name ends in .html, not {html}")
    if csv and csv.suffix.lower() != ".csv":
        raise ValueError(f"--csv takes the file to write, whose name ends in .csv, not {csv}")
    if top and not by:
        raise ValueError("--top needs --by")
    period, baseline = _parse_periods(since, until, compare, against)
    dimensions = [name.strip() for each in by or () for name in each.split(",")] or (["route"] if csv else [])
    usage = read_usage(logs, caps=cap or (), route=route, period=period, by=dimensions, against=baseline)
    if csv and usage.groups:
        write_csv(usage.groups, csv)
    usage = replace(usage, groups=_limit_rows(usage.groups, top) if by and usage.groups else None)
    if html:
        html.write_text(render_usage_page(usage), encoding="utf-8")
    if as_json:
        _print_json(usage)
        return
    _print_text(usage)
    for path in filter(None, (csv, html)):
        typer.echo(f"Wrote {sanitize_text(path)}")


def _parse_periods(
    since: str | None, until: str | None, compare: bool, against: str | None
) -> tuple[Period, Period | None]:
    now = datetime.now(UTC)
    period = Period.parse(since, until, now=now)
    if not compare and against is None:
        return period, None
    if period.since is None:
        raise ValueError("a comparison needs --since, such as --since 15min, or --since 2026-03 --until 2026-03")
    period = Period(period.since, period.until or now)
    return period, period.get_previous() if against is None else Period.parse_range(against, now=now)


def _limit_rows(grouping: Grouping, row_count: int | None) -> Grouping:
    is_timeline = all(name in TIME_FORMATS for name in grouping.by)  # which must have no gaps
    return grouping if is_timeline and not row_count else grouping.keep_costliest(row_count or _DEFAULT_ROW_COUNT)


def _print_json(usage: UsageReport) -> None:
    excluded: dict[str, Any] = {"timeline": True, "total": _PLOT_FIELDS, "routes": {"__all__": _PLOT_FIELDS}}
    print_json(
        {
            "findings": list_findings(usage.comparison) if usage.comparison else [],
            **to_jsonable_python(usage, exclude=excluded),
            "shadow_policies": build_shadow_policies(usage.shadows),
            "warnings": list(list_warnings(usage)),
        }
    )


def _print_text(usage: UsageReport) -> None:
    typer.echo(f"{format_heading(usage)}\n")
    if usage.comparison:
        for finding in list_findings(usage.comparison):
            typer.echo("\n    ".join(map(sanitize_text, [finding.headline, *finding.causes])))
        typer.echo()
    # The tables of every route would scroll the requested ones off the screen.
    route_tables = {} if usage.groups or usage.comparison else build_route_tables(usage)
    for name, table in (route_tables | build_requested_tables(usage)).items():
        print_report_table(table)
        if name == "shadows":
            print_policies(build_shadow_policies(usage.shadows))
    for warning in list_warnings(usage):
        typer.echo(f"warning: {sanitize_text(warning)}")
