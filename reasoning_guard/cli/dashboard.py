"""`reasoning-guard dashboard`."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from reasoning_guard.cli.output import AsJson, print_json, sanitize_text


def dashboard(
    dashboard_file: Annotated[Path | None, typer.Option("--dashboard", help="Write the dashboard here.")] = None,
    alerts_file: Annotated[Path | None, typer.Option("--alerts", help="Write the alert rules here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the Grafana dashboard and the Prometheus alert rules, or write them to files."""
    directory = files("reasoning_guard.telemetry") / "grafana"
    dashboard_json, alert_rules = (
        (directory / name).read_text(encoding="utf-8") for name in ("dashboard.json", "alerts.yml")
    )
    if not dashboard_file and not alerts_file:
        if as_json:
            print_json({"dashboard": json.loads(dashboard_json), "alerts": alert_rules})
        else:
            typer.echo(f"{dashboard_json}---\n{alert_rules}", nl=False)
        return
    written_paths = {}
    if dashboard_file and alerts_file and dashboard_file.resolve() == alerts_file.resolve():
        raise ValueError("--dashboard and --alerts name the same file.")
    for name, path, text in (("dashboard", dashboard_file, dashboard_json), ("alerts", alerts_file, alert_rules)):
        if path:
            path.write_text(text, encoding="utf-8")
            written_paths[name] = str(path)
    if as_json:
        print_json({"written": written_paths})
    else:
        typer.echo("\n".join(f"wrote {sanitize_text(path)}" for path in written_paths.values()))
