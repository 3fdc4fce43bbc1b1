"""Self-contained HTML pages: escaped templates, and plots that are embedded as images."""

import warnings
from base64 import b64encode
from functools import cache
from io import BytesIO
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.text import Text

COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
MUTED = "#64748b"
ALERT = "#dc2626"
_GRID_COLOR = "#e2e8f0"


def render_template(template_name: str, **context: object) -> str:
    return _get_environment().get_template(template_name).render(context)


def create_plot(width: float = 7.5, height: float = 3.8, *, rows: int = 1, columns: int = 1) -> tuple[Figure, Any]:
    """Return a figure of this size in inches and its axes, as `pyplot.subplots` gives them but with no global state."""
    fig = Figure(figsize=(width, height), layout="constrained")
    axes = fig.subplots(rows, columns)
    for plot in fig.axes:
        plot.set_prop_cycle(color=COLORS)
        plot.spines[["top", "right"]].set_visible(False)
        plot.spines[["left", "bottom"]].set_color(_GRID_COLOR)
        plot.tick_params(which="both", color=_GRID_COLOR, labelcolor=MUTED, labelsize=9)
        plot.grid(color=_GRID_COLOR, linewidth=0.6)
        plot.set_axisbelow(True)
    return fig, axes


def encode_data_url(fig: Figure) -> str:
    """Return the figure as a `data:` URL for `<img src>`. No text in it is read as mathtext.

    That goes for the default labels of a log axis too, so give such an axis a plain formatter.
    """
    for plot in fig.axes:
        # Ticks are made lazily and do not inherit the setting, so make them all first.
        plot.get_xticklabels(which="both")
        plot.get_yticklabels(which="both")
    for text in fig.findobj(Text):
        text.set_parse_math(False)
    buffer = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        fig.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return "data:image/png;base64," + b64encode(buffer.getvalue()).decode()


@cache
def _get_environment() -> Environment:
    return Environment(
        loader=PackageLoader("reasoning_guard.lab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
