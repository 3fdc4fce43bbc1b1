"""Assembles the rows and the variables as Grafana's JSON."""

import json
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, DatasourceVariable, QueryVariable, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption, VariableRefresh, VariableSort

from tools.dashboard import SHIPPED
from tools.dashboard.panels import DATA_SOURCE
from tools.dashboard.promql import build_selector
from tools.dashboard.rows import COLLAPSED_ROWS, EXPANDED_ROWS, FILTERS


def build_filter_variable(label: str) -> QueryVariable:
    matchers = [f'{previous}=~"${previous}"' for previous in FILTERS[: FILTERS.index(label)]]
    return (
        QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values({build_selector('calls_total', *matchers)}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(text="All", value="$__all"))
    )


def render_dashboard() -> str:
    builder = (
        Dashboard("Reasoning guard")
        .uid("reasoning-guard")
        .tags(["reasoning-guard"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for label in FILTERS:
        builder.with_variable(build_filter_variable(label))
    for title, build_panels in EXPANDED_ROWS.items():
        builder.with_row(Row(title))
        for panel in build_panels():
            builder.with_panel(panel)
    for title, build_panels in COLLAPSED_ROWS.items():
        row = Row(title).collapsed(True)
        for panel in build_panels():
            row.with_panel(panel)
        builder.with_row(row)
    dashboard = json.loads(json.dumps(builder.build(), cls=JSONEncoder))
    for panel_id, panel in enumerate(flatten_panels(dashboard), 1):
        panel["id"] = panel_id
    return json.dumps(dashboard, indent=2, sort_keys=True) + "\n"


def flatten_panels(dashboard: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows and panels in display order. A collapsed row nests its panels."""
    return [panel for parent in dashboard["panels"] for panel in (parent, *parent.get("panels", ()))]


def load_dashboard() -> dict[str, Any]:
    return json.loads((SHIPPED / "dashboard.json").read_text())


def load_panels() -> dict[str, dict[str, Any]]:
    """Return the shipped panels by title, without the rows."""
    return {panel["title"]: panel for panel in flatten_panels(load_dashboard()) if panel["type"] != "row"}
