import json
import re

import pytest


def test_the_tables(run, sample):
    text = " ".join(run("report", sample, "--cap", 1000).stdout.split())
    assert "triage 3 0 $259.30 - 25,000 $250.10 too short" in text
    assert "local 1 1 unknown - 0 $0.00 too short" in text
    assert "triage medium not tested 12,940 99.9% $258.80" in text
    assert "triage truncated 1 33.3% 0 0.0%" in text
    assert "(total) 6 1 $267.50+" in text
    assert "résumé thinker 500 300 500+ 500+ 50.0% 50.0%" in text
    assert "résumé 1,000 50.0% 0.0% 0.0% 50.0% $8.20 to $13.20 $8.20" in text
    assert "résumé 2 2 0 1 1 0" in text
    assert "warning: The spend leaves out 1 unpriced call" in text


def test_json(run, sample):
    result = json.loads(run("report", sample, "--json", "--cap", 1000).stdout)
    _, observed, local = result["routes"]
    assert result["total"]["spend_usd"] == pytest.approx(267.5)
    assert observed["p95"] == {"tokens": 500, "at_least": True}
    assert (observed["enforcing"]["given_room"], observed["under_caps"][0]["unknown"]) == (1, 1)
    assert (local["spend_usd"], len(result["warnings"])) == (None, 3)
    assert "1 that the guard refused to send" in result["warnings"][1]


def test_the_page_is_self_contained_and_names_stay_text(run, write_log, tmp_path):
    log = write_log({"route": r"<b>$\frac{$ 日本", "model": "[red]<script>\x1b[2J"})
    result = run("report", log, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert r"&lt;b&gt;$\frac{$ 日本" in page
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="([^;"]*)', page) == ["data:image/png"] * 3
    assert "[red]<script>\ufffd[2J" in result.stdout


def test_an_empty_log(run, log):
    log.touch()
    result = run("report", log, "--html", log.with_suffix(".html"))
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "No calls found.")


def test_a_forgotten_page_name_does_not_overwrite_a_log(run, sample, write_log):
    log = write_log({})
    assert run("report", "--html", log, sample).exit_code == 1
    assert log.read_text().startswith('{"v"')


def test_errors_are_messages(run, log):
    assert "No such file" in run("report", log).stderr
    log.write_text('{"v":1}\n')
    result = run("report", log, "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (1, {"error": f"{log}:1: the field 'route' is missing"})
