"""The shipped files and the command that exports them."""

import json
import re
from itertools import combinations

import pytest
import typer
from typer.testing import CliRunner

from reasoning_guard.cli.dashboard import dashboard
from reasoning_guard.cli.output import Command
from reasoning_guard.telemetry.metrics import TABLE
from tools.dashboard import SHIPPED
from tools.dashboard.alerts import render_alert_rules
from tools.dashboard.layout import flatten_panels, load_dashboard, load_panels, render_dashboard

DASHBOARD, ALERTS = (SHIPPED / "dashboard.json").read_text(), (SHIPPED / "alerts.yml").read_text()
PANELS = flatten_panels(load_dashboard())
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
SERIES = {
    metric.prometheus_name + part: metric
    for metric in TABLE
    for part in (("_bucket", "_sum", "_count") if metric.kind == "histogram" else ("",))
}


def find_selectors(text):
    found = re.findall(r"(reasoning_guard_\w+)(\{.*?})?", text)
    assert found
    return [(name, set(re.findall(r"(\w+)=", matchers))) for name, matchers in found]


def test_the_shipped_files_are_not_stale():
    assert (render_dashboard(), render_alert_rules()) == (DASHBOARD, ALERTS), "run `python -m tools.dashboard`"


def test_every_metric_and_label_is_in_the_table():
    for name, labels in find_selectors(DASHBOARD + ALERTS):
        assert name in SERIES
        assert labels <= {*SERIES[name].labels, *(("route", "model", "effort") if SERIES[name].per_route else ())}


def test_every_query_obeys_the_filters():
    for name, labels in find_selectors("\n".join(QUERIES)):
        assert not SERIES[name].per_route or labels >= {"route", "model", "effort"}, name


def test_the_data_source_is_a_variable():
    variables = json.loads(DASHBOARD)["templating"]["list"]
    assert [variable["name"] for variable in variables] == ["datasource", "route", "model", "effort"]
    assert set(re.findall(r'"uid": "(.*)"', DASHBOARD)) == {"${datasource}", "reasoning-guard"}


def test_the_four_questions_are_expanded_and_the_other_rows_are_collapsed():
    rows = [(panel["title"].endswith("?"), panel["collapsed"]) for panel in PANELS if panel["type"] == "row"]
    assert rows == [(True, False)] * 4 + [(False, True)] * 4


def test_every_share_has_a_fixed_scale():
    settings = [panel.get("fieldConfig", {}).get("defaults", {}) for panel in PANELS]
    assert {(item.get("min"), item.get("max")) for item in settings if item.get("unit") == "percentunit"} == {(0, 1)}


def test_every_panel_has_a_unique_title_and_a_description():
    assert len({panel["title"] for panel in PANELS}) == len(PANELS)
    assert all(panel["description"] for panel in load_panels().values())


def test_panels_have_unique_ids_and_do_not_overlap():
    def list_cells(panel):
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        assert x + w <= 24
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    for one, other in combinations(PANELS, 2):
        assert one["id"] != other["id"]
        assert not list_cells(one) & list_cells(other), (one["title"], other["title"])


def run_command(*arguments):
    app = typer.Typer()
    app.command(cls=Command)(dashboard)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_the_command_prints_both():
    assert run_command().stdout == f"{DASHBOARD}---\n{ALERTS}"
    assert json.loads(run_command("--json").stdout) == {"dashboard": json.loads(DASHBOARD), "alerts": ALERTS}


def test_the_command_writes_each_file(tmp_path):
    board, alerts = tmp_path / "board.json", tmp_path / "rules.yml"
    assert run_command("--alerts", alerts).stdout == f"wrote {alerts}\n"
    assert list(tmp_path.iterdir()) == [alerts]
    assert json.loads(run_command("--dashboard", board, "--json").stdout) == {"written": {"dashboard": str(board)}}
    assert (board.read_text(), alerts.read_text()) == (DASHBOARD, ALERTS)


@pytest.mark.parametrize(("board", "message"), [("missing/board.json", "No such file"), ("rules.yml", "the same file")])
def test_a_bad_path_is_an_error_without_a_traceback(tmp_path, board, message):
    result = run_command("--dashboard", tmp_path / board, "--alerts", tmp_path / "rules.yml")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
