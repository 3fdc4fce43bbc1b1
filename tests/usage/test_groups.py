import csv
import os
import tempfile

import duckdb
import pytest

from reasoning_guard.lab.report.usage_csv import escape_text
from reasoning_guard.lab.usage import read_usage
from reasoning_guard.lab.usage.database import open_database


@pytest.fixture
def tenants(write_log, build_line):
    unknown = dict.fromkeys(("input_tokens", "output_tokens", "reasoning_tokens"))
    return write_log(
        build_line("2026-03-02", tags={"tenant": "small"}, cost_usd=1),
        build_line("2026-02-28", cost_usd=2, effort=None),
        build_line("2026-03-01", tags={"tenant": "big", "model": "mine"}, cost_usd=5),
        build_line("2026-03-02", tags={"tenant": "big"}, cost_usd=4, response_id="r", service_tier=None, streamed=True),
        build_line("2026-03-02", tags={"tenant": "late"}, cost_usd=None, estimated_cost_usd=7, usage=unknown),
    )


def list_spends(grouping):
    return [(*row["key"], row["spend_usd"]) for row in grouping["rows"]]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("tenant", [("big", 9), ("late", None), (None, 2), ("small", 1)]),
        ("day", [("2026-02-28", 2), ("2026-03-01", 5), ("2026-03-02", 5)]),
        (
            "hour,service_tier",
            [("2026-02-28T00:00", None, 2), ("2026-03-01T00:00", None, 5), ("2026-03-02T00:00", None, 5)],
        ),
        ("effort, month", [(None, "2026-02", 2), ("medium", "2026-03", 10)]),
        ("model,tag:model,route", [("thinker", None, "triage", 7), ("thinker", "mine", "triage", 5)]),
    ],
)
def test_any_mix_of_names(run_json_report, tenants, by, expected):
    assert list_spends(run_json_report(tenants, "--by", by)["groups"]) == expected


def test_the_table_shows_estimates_and_adds_up(run, tenants):
    text = " ".join(run("report", tenants, "--by", "tenant", "--top", 2).stdout.split())
    assert "big 2 0 $9.00 - 75.0% 2,000 0 5,000 4,000 late 1 1 unknown $7.00 - unknown" in text
    assert "(others) 2 0 $3.00 - 25.0% 2,000 0 5,000 4,000 (total) 5 1 $12.00+ $7.00" in text


def test_an_unknown_name_lists_the_tags(run, tenants, sample):
    assert "'tenat'. The tags in the log are: tag:model, tenant." in run("report", tenants, "--by", "tenat").stderr
    assert "The log has no tags" in run("report", sample, "--by", "tenant").stderr
    assert "is empty" in run("report", sample, "--by", "day,").stderr
    assert run("report", tenants, "--by", "tenant", "--until", "2026-02").exit_code == 0


def test_a_hundred_thousand_tenants_are_exact(write_log, build_line):
    call = build_line()
    log = write_log(*(call | {"tags": {"t": str(n)}, "route": str(n), "cost_usd": n} for n in range(100_000)))
    report = read_usage([log], by=["t"])
    assert (len(report.groups.rows), report.groups.rest) == (100_000, None)
    assert [usage.spend_usd for usage in report.routes if usage.route] == list(range(99_999, 99_499, -1))
    top = report.groups.keep_costliest(2)
    assert [row.key for row in top.rows] == [("99999",), ("99998",)]
    assert top.rest.spend_usd == sum(range(99_998))
    assert report.total.spend_usd == top.total.spend_usd == sum(range(100_000))


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/fd")
def test_a_pipe_is_read(write_log, build_line):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(write_log(*(build_line(route=str(n)) for n in range(11))).read_bytes())
        assert len(read_usage([f"/dev/fd/{reader}"]).routes) == 11


def test_names_stay_data_and_no_file_is_left(write_log, build_line, tmp_path, monkeypatch):
    name = "a'b\"; -- $1 ? {x}\n\0"
    log = write_log(build_line(route=name, model=name, tags={name: name})).rename(tmp_path / "usage[1]*.jsonl")
    (tmp_path / "usage1.jsonl").write_text("The name above, as a glob, would match this file.")
    (temporary_directory := tmp_path / "it's [temp]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.setenv("HOME", str(temporary_directory))
    monkeypatch.chdir(temporary_directory)
    assert read_usage([log], by=[name, "route", "model"], route=name).groups.rows[0].key == (name,) * 3
    assert list(temporary_directory.iterdir()) == []


def test_the_database_loads_no_extension_and_writes_no_other_file(tmp_path):
    with open_database([]) as database:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
        assert list(database.fetch_rows(query)) == [("false",), ("false",)]
        with pytest.raises(duckdb.PermissionException):
            list(database.fetch_rows("COPY (SELECT 1) TO ?", [str(tmp_path / "out.csv")]))


def test_csv_has_every_row_and_numbers_as_numbers(run, tenants, tmp_path):
    run("report", tenants, "--by", "month,tenant", "--top", 1, "--csv", tmp_path / "out.csv")
    header, *rows = read_csv(tmp_path / "out.csv")
    assert header[:7] == ["month", "tenant", "calls", "unpriced", "partly_priced", "spend_usd", "estimated_usd"]
    assert [row[:7] for row in rows] == [
        ["2026-02", "", 1, 0, 0, 2, ""],
        ["2026-03", "big", 2, 0, 0, 9, ""],
        ["2026-03", "late", 1, 1, 0, "", 7],
        ["2026-03", "small", 1, 0, 0, 1, ""],
    ]


def test_csv_is_by_route_unless_told_otherwise(run, sample, tmp_path):
    assert "Output lengths" in run("report", sample, "--csv", tmp_path / "out.csv").stdout
    assert [row[0] for row in read_csv(tmp_path / "out.csv")] == ["route", "triage", "résumé", "local"]


def test_csv_headers_are_safe_and_distinct(run, write_log, build_line, tmp_path):
    log = write_log(build_line(tags={"=A1": "=1+1", "calls": 'a,"b"\nc'}))
    run("report", log, "--by", "=A1,calls", "--csv", tmp_path / "out.csv")
    header, row = read_csv(tmp_path / "out.csv")
    assert (header[:3], row[:3]) == (["'=A1", "tag:calls", "calls"], ["'=1+1", 'a,"b"\nc', 1])


def test_a_forgotten_csv_name_does_not_overwrite_a_log(run, sample, tenants):
    assert run("report", "--csv", tenants, sample).exit_code == 1
    assert tenants.read_text().startswith('{"v"')


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", "'quoted", "#N/A", "(others)", ""),
        *("007", "1E5", "12345678901234567890", "1-2", "MARCH1", "3 pm", "50%", "$5", "TRUE"),
    ],
)
def test_text_that_a_spreadsheet_would_change_is_marked(text):
    assert escape_text(text) == "'" + text


@pytest.mark.parametrize("text", ["acme", "gpt-6.2-sol", "a@b.example", "may", "日本", "3f2b8c1e-9d4a", "e1", "t-1"])
def test_other_text_is_left_alone(text):
    assert escape_text(text) == text


def test_no_formula_follows_another_separator():
    assert escape_text("a;=1\t@b\n-c\0") == "a;'=1\t'@b\n'-c\ufffd"
