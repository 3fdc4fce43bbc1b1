"""Redraws docs/images/dashboard.png from the shipped queries on an incident drill: `python -m tools.dashboard.picture`.

It needs `prometheus` and `promtool`.
"""

import tempfile
from pathlib import Path

from tools.dashboard import ROOT
from tools.dashboard.drawing import TIME_RANGE_MINUTES, draw_dashboard
from tools.dashboard.drill import BASELINE_STEPS, INCIDENTS, run_drill
from tools.dashboard.layout import load_dashboard

ROUTES = ("extract", "summarize", "review", "plan", "search", "translate")
CAPTION = (
    "Not a Grafana screenshot: drawn with matplotlib from the dashboard's queries on a real Prometheus.\n"
    "The model is fake and time is compressed. Five incidents start at 0 min, each on one route."
)


def main() -> None:
    panels = [panel for panel in load_dashboard()["panels"] if not panel.get("collapsed")]
    incidents = dict(zip(ROUTES, INCIDENTS, strict=True))
    with (
        tempfile.TemporaryDirectory() as directory,
        run_drill(Path(directory), incidents, calls_per_step=6, seconds_per_token=0.0005) as drill,
    ):
        incident_start = drill.scrape_times[BASELINE_STEPS]
        start, end = (incident_start + 60 * minutes for minutes in TIME_RANGE_MINUTES)
        for target in (target for panel in panels for target in panel.get("targets", ())):
            target["result"] = drill.prometheus.query_target(target, start, end)
    draw_dashboard(panels, incident_start, CAPTION, ROOT / "docs" / "images" / "dashboard.png")


if __name__ == "__main__":
    main()
