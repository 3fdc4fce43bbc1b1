"""Draws Grafana panels, each target with its Prometheus `result`, in the dashboard's own layout."""

from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, MultipleLocator
from PIL import Image

from tools.dashboard.stack import format_legend

Panel = dict[str, Any]
PAGE, CARD, GRID, INK, MUTED = "#111217", "#1b1e24", "#2c3038", "#e3e5ec", "#a0a6b4"
COLORS = {"blue": "#6ea6ff", "green": "#73bf69", "orange": "#ff9f40", "red": "#f2596b"}
SERIES = ("#6ea6ff", "#f2c94c", "#56c7b0", "#c792ea", "#f2596b", "#ff9f40", "#a0a6b4")
TIME_RANGE_MINUTES = (-60, 30)
HEADER, GAP = 2.6, 0.06
"""In grid units, as every position here is: 24 across, and counted downwards."""


def draw_dashboard(panels: list[Panel], incident_start: float, caption: str, path: Path) -> None:
    """The time axis is in minutes from `incident_start`."""
    height = max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in panels)
    names = {name for panel in panels if panel["type"] == "timeseries" for name, _ in list_named_series(panel)}
    colors = dict(zip(sorted({name.partition(":")[0] for name in names}), cycle(SERIES)))
    figure = Figure(figsize=(14, (height + HEADER) * 0.28), dpi=110, facecolor=PAGE)
    page = figure.add_axes((0, 0, 1, 1), xlim=(-0.2, 24.2), ylim=(height + 0.3, -HEADER))
    page.set_axis_off()
    page.text(GAP, -1.35, "Reasoning guard", color=INK, size=20, weight="bold", va="center")
    page.text(24 - GAP, -1.35, caption, color=COLORS["orange"], size=10, ha="right", va="center", linespacing=1.5)
    for panel in panels:
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        if panel["type"] == "row":
            page.text(GAP, y + 0.55, panel["title"], color=INK, size=11.5, weight="bold", va="center")
            continue
        page.add_patch(Rectangle((x + GAP, y + GAP), w - 2 * GAP, h - 2 * GAP, color=CARD))
        page.text(x + 0.25, y + 0.6, panel["title"], color=MUTED, size=10, va="center")
        if not list_named_series(panel):
            placeholder = panel["fieldConfig"]["defaults"].get("noValue", "No data")
            page.text(x + w / 2, y + h / 2 + 0.4, placeholder, color=MUTED, size=13, ha="center", va="center")
        elif panel["type"] == "stat":
            value = float(list_named_series(panel)[0][1]["value"][1])
            style: Any = {"color": get_threshold_color(panel, value), "size": 23, "ha": "center", "va": "center"}
            page.text(x + w / 2, y + h / 2 + 0.4, format_value(panel, value), **style)
        elif panel["type"] == "bargauge":
            draw_bars(page, panel)
        else:
            axes = page.inset_axes((x + 1.05, y + 1.3, w - 1.6, h - 3.4), transform=page.transData)
            draw_graph(axes, panel, incident_start, colors)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")
    image.quantize(256, dither=Image.Dither.NONE).save(path, optimize=True)


def list_named_series(panel: Panel) -> list[tuple[str, Any]]:
    return [(format_legend(target, series), series) for target in panel["targets"] for series in target["result"]]


def format_value(panel: Panel, value: float) -> str:
    unit = panel["fieldConfig"]["defaults"]["unit"]
    if unit == "currencyUSD":
        return f"${value:,.0f}" if value >= 100 or not value else f"${value:.2f}"
    if unit == "percentunit":
        return f"{value:.1%}".replace(".0%", "%")
    return f"{value:.2g} s" if unit == "s" else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def get_threshold_color(panel: Panel, value: float) -> str:
    steps = panel["fieldConfig"]["defaults"]["thresholds"]["steps"]
    return COLORS[[step["color"] for step in steps if value >= (step.get("value") or 0)][-1]]


def draw_bars(page: Axes, panel: Panel) -> None:
    x, y, w, h = (panel["gridPos"][key] for key in "xywh")
    bars = [(name, float(series["value"][1])) for name, series in list_named_series(panel)]
    max_value = panel["fieldConfig"]["defaults"].get("max") or max(value for _, value in bars) or 1
    pitch = min(1.15, (h - 1.4) / len(bars))
    for index, (name, value) in enumerate(bars):
        top = y + 1.45 + index * pitch
        page.text(x + 0.25, top, name, color=INK, size=9, va="center")
        page.text(x + w - 0.25, top, format_value(panel, value), color=INK, size=9, va="center", ha="right")
        for share, fill in ((1, GRID), (min(1, value / max_value), get_threshold_color(panel, value))):
            page.add_patch(Rectangle((x + 0.25, top + 0.3), (w - 0.5) * share, pitch * 0.25, color=fill, linewidth=0))


def draw_graph(axes: Axes, panel: Panel, incident_start: float, colors: dict[str, str]) -> None:
    lines = {
        name: {(timestamp - incident_start) / 60: float(value) for timestamp, value in series["values"]}
        for name, series in list_named_series(panel)
    }
    line_colors = [colors[name.partition(":")[0]] for name in lines]
    settings = panel["fieldConfig"]["defaults"]
    if "stacking" in settings.get("custom", {}):
        times = sorted({minute for line in lines.values() for minute in line})
        layers = [[line.get(minute, 0) for minute in times] for line in lines.values()]
        axes.stackplot(times, layers, labels=list(lines), colors=line_colors, alpha=0.85, linewidth=0)
    else:
        for (name, line), line_color in zip(lines.items(), line_colors, strict=True):
            axes.plot(list(line), list(line.values()), label=name, color=line_color, linewidth=1.4, clip_on=False)
    axes.set(facecolor=CARD, xlim=TIME_RANGE_MINUTES, ylim=(0, settings.get("max")), axisbelow=True)
    axes.spines[:].set_visible(False)
    axes.grid(axis="y", color=GRID)
    axes.tick_params(colors=MUTED, labelsize=8.5, length=0)
    axes.xaxis.set_major_locator(MultipleLocator(30))
    axes.xaxis.set_major_formatter("{x:.0f} min")
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: format_value(panel, value))
    style: Any = {
        "frameon": False,
        "labelcolor": INK,
        "fontsize": 8,
        "handlelength": 1,
        "labelspacing": 0.1,
        "columnspacing": 1,
        "borderpad": 0,
    }
    axes.legend(loc="upper left", bbox_to_anchor=(-0.1, -0.15), ncols=3, **style)
