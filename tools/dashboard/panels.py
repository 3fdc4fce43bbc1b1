"""Builders for the dashboard's panel types."""

import re
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATA_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
USD, SHARE, COUNT, SECONDS = "currencyUSD", "percentunit", "short", "s"
MIN_STEP_MINUTES = 2
"""Grafana makes `$__rate_interval` at least 4 times this, so that a mean per call covers several calls."""
MAX_BARS = 8

Thresholds = tuple[tuple[float | None, str], ...]
"""Colours, each with its lower bound."""
NEUTRAL: Thresholds = ((None, "blue"),)


def build_thresholds(warning: float, critical: float) -> Thresholds:
    return ((None, "green"), (warning, "orange"), (critical, "red"))


def build_stat(title: str, description: str, query: str, unit: str, thresholds: Thresholds = NEUTRAL) -> Any:
    panel = _set_instant_query(stat.Panel(), query, "", thresholds).graph_mode(options.BigValueGraphMode.NONE)
    return _set_common_options(panel, title, description, unit).span(4).height(4)


def build_bar_gauge(
    title: str, description: str, query: str, unit: str, thresholds: Thresholds = NEUTRAL, *, legend: str = "{{route}}"
) -> Any:
    panel = (
        _set_instant_query(bargauge.Panel(), f"sort_desc(topk({MAX_BARS}, {query}))", legend, thresholds)
        .orientation(options.VizOrientation.HORIZONTAL)
        .display_mode(options.BarGaugeDisplayMode.BASIC)
        # Without a display name, Grafana leaves a single bar unlabelled.
        .display_name(re.sub(r"\{\{(\w+)}}", r"${__field.labels.\1}", legend))
    )
    return _set_common_options(panel, title, description, unit)


def build_graph(
    title: str, description: str, query: str, unit: str, *, legend: str = "{{route}}", is_stacked: bool = False
) -> Any:
    legend_options = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .with_target(_build_target(query, legend).range().interval(f"{MIN_STEP_MINUTES}m"))
        .legend(legend_options.placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
        # A route has the same colour in every panel.
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .no_value("none")
    )
    if is_stacked:
        panel.fill_opacity(50).stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    return _set_common_options(panel, title, description, unit)


def build_table(title: str, description: str, columns: list[tuple[str, str, str]], names: dict[int, str]) -> Any:
    """Show a row for each label set. A column is a title, a query and a unit; `names` replace the first's values."""
    panel = table.Panel().with_transformation(DataTransformerConfig(id_val="merge", options={}))
    panel.with_transformation(DataTransformerConfig(id_val="organize", options={"excludeByName": {"Time": True}}))
    mappings = [{"type": "value", "options": {str(value): {"text": name} for value, name in names.items()}}]
    for ref_id, (column_title, query, unit) in zip(ascii_uppercase, columns, strict=False):
        settings = {"displayName": column_title, "unit": unit} | ({"mappings": mappings} if ref_id == "A" else {})
        panel.with_target(_build_target(query, "").ref_id(ref_id).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(f"Value #{ref_id}", [DynamicConfigValue(*setting) for setting in settings.items()])
    return panel.title(title).description(description).datasource(DATA_SOURCE).span(24).height(7)


def _build_target(query: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATA_SOURCE).expr(query).legend_format(legend).ref_id("A")


def _set_instant_query(panel: Any, query: str, legend: str, thresholds: Thresholds) -> Any:
    steps = [Threshold(value=value, color=color) for value, color in thresholds]
    return (
        panel.with_target(_build_target(query, legend).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
        .no_value("none")
    )


def _set_common_options(panel: Any, title: str, description: str, unit: str) -> Any:
    if unit == SHARE:
        panel.max(1)  # Grafana's default is the largest value shown
    return panel.title(title).description(description).unit(unit).min(0).datasource(DATA_SOURCE).span(6).height(7)
