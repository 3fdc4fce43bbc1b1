"""`batch`, `batch check`, and `report` on what a batch leaves."""

import gzip
import json
import shutil

import openai
import pytest
from typer.testing import CliRunner

from reasoning_guard.cli.app import app
from tests.rig import APIS

MODEL = "gpt-5-mini"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments):
    return json.loads(run_command("report", *arguments, "--json").stdout)


@pytest.fixture
def write(tmp_path):
    def write(lines, name="lines.jsonl"):
        (path := tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return write


@pytest.fixture
def batch(rig, monkeypatch):
    with rig.model.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield lambda *arguments: run_command("batch", *arguments, "--poll-seconds", 0)


def get_results_path(path):
    return path.with_suffix(".batch") / "results.jsonl"


def test_it_exits_with_75_until_the_results_are_written(rig, batch, write):
    path = write(lines := rig.make_lines("plain", "rejected", "half a pair", model=MODEL))
    assert [batch(path, "--no-wait").exit_code for _ in range(2)] == [75, 75]
    assert not get_results_path(path).exists()
    last = batch(path, "--no-wait")
    assert last.exit_code == 1
    assert "2 of 3 lines answered" in last.stdout
    assert "invalid_prompt: 1 lines" in last.stdout
    rows = [json.loads(row) for row in get_results_path(path).read_bytes().splitlines()]
    assert [row["custom_id"] for row in rows] == [line["custom_id"] for line in lines]
    assert (rows[1]["response"], rows[1]["error"]["status"]) == (None, 400)
    assert rows[2]["response"]["body"]["output"][-1]["content"][0]["text"] == "ends on \ud83d"


@pytest.mark.parametrize(("kind", "exit_status"), [("truncated", 0), ("always truncated", 1), ("always expired", 1)])
def test_it_exits_with_0_only_if_every_line_was_answered(rig, batch, write, kind, exit_status):
    ran = batch(path := write(rig.make_lines("plain", kind, model=MODEL)))
    assert (ran.exit_code, f"{2 - exit_status} of 2 lines answered" in ran.stdout) == (exit_status, True)
    assert get_results_path(path).stat().st_mode & 0o077 == 0


def test_settle_charges_a_batch_whose_directory_was_deleted(rig, batch, write, tmp_path):
    (policy_path := tmp_path / "guard.toml").write_text('[budgets.company]\nusd = 10\nper = "month"\n')
    store = f"sqlite:///{tmp_path / 'guard.db'}"
    options = ("--policy", policy_path, "--store", store)
    batch(path := write(rig.make_lines("plain", "rejected", model=MODEL)), "--no-wait", *options)
    shutil.rmtree(path.with_suffix(".batch"))
    assert "Batches settled: 0" in run_command("batch", "settle", *options).stdout
    for _ in range(2):
        rig.client.batches.retrieve(rig.model.batches[0]["id"])
    assert [run_command("batch", "settle", *options).stdout.split()[-1] for _ in range(2)] == ["1", "0"]
    account, bill = rig.with_budget(10, store).account, rig.model.bill
    assert (account.held, account.spent) == (0, pytest.approx((bill.input_tokens / 8 + bill.output_tokens) / 1e6))


def test_a_bad_file_is_an_error_without_a_traceback(rig, batch, write, tmp_path):
    ran = batch(write([rig.make_line("plain/0")] * 2))
    assert (ran.exit_code, "is that of line 1" in ran.stderr, rig.model.batches) == (1, True, [])
    assert batch(tmp_path / "missing.jsonl").exit_code == 1


def test_check_names_each_bad_line_and_bounds_the_cost(rig, write):
    good = rig.make_line("plain/0", model=MODEL)
    ran = run_command("batch", "check", write([good, rig.make_line("hot", model=MODEL, temperature=0.5), [], good]))
    assert ran.exit_code == 1
    assert [line.partition(":")[0] for line in ran.stdout.splitlines()[:3]] == ["line 2 ('hot')", "line 3", "line 4"]

    ran = run_command("batch", "check", write([good]), "--json")
    found = json.loads(ran.stdout)
    assert (ran.exit_code, found["problems"], found["changes"]["cap_raised"]) == (0, [], 1)
    assert found["max_cost_usd"] > 1000 * 1e-6


def test_report_reads_the_results_as_it_does_their_usage_log(rig, batch, write, tmp_path):
    lines = rig.make_lines("plain", "truncated", "always expired", "half a pair", model=MODEL)
    path, log = write([*lines, rig.make_line("invalid", stream=True)]), tmp_path / "usage.jsonl"
    batch(path, "--usage-log", log, "--route", "nightly")
    found = report(get_results_path(path))
    assert found == report(log)
    assert (found["routes"][0]["route"], found["total"]["calls"]) == ("nightly", 5)
    assert "Pass only one" in report(get_results_path(path), log)["error"]


def download_server_files(rig, lines, directory):
    with openai.OpenAI(**rig.model.options()) as bare:
        file = bare.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        sent = bare.batches.create(input_file_id=file.id, endpoint=lines[0]["url"], completion_window="24h")
        ended = [bare.batches.retrieve(sent.id) for _ in range(3)][-1]
        for file_id in filter(None, (ended.output_file_id, ended.error_file_id)):
            (directory / file_id).write_bytes(bare.files.content(file_id).content)
            yield directory / file_id


@pytest.mark.parametrize("api", APIS)
def test_report_prices_the_servers_own_files_at_half(rig, tmp_path, api):
    lines = rig.make_lines("plain", "truncated", "half a pair", "expired", "rejected", api=api, model=MODEL)
    output, errors = download_server_files(rig, lines, tmp_path)
    total, bill = report(output, errors)["total"], rig.model.bill
    assert total["spend_usd"] == pytest.approx((bill.input_tokens * 0.25 + bill.output_tokens * 2) / 1e6 / 2)
    assert (total["calls"], total["wasted_tokens"], total["cut_replies"]) == (5, 1000, 1)
    assert "2 calls failed with an error, of 5." in report(output, errors)["warnings"]

    (packed := tmp_path / "output.gz").write_bytes(gzip.compress(output.read_bytes()))
    assert report(packed, "--by", "model")["total"]["spend_usd"] == total["spend_usd"]


def test_report_takes_long_responses_and_names_a_line_that_is_none(rig, tmp_path, write):
    (output,) = download_server_files(rig, rig.make_lines("plain", model=MODEL), tmp_path)
    long = json.loads(output.read_text()) | {"padding": "x" * 2**21}
    assert report(write([long, long]))["total"]["calls"] == 2
    assert "lines.jsonl:2" in report(write([long, {"a": 1}]))["error"]
    assert "a batch's input" in report(write(rig.make_lines("plain")))["error"]
