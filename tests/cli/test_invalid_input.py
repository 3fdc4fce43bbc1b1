"""Invalid arguments and files give one line and exit status 1, and valid files are read in any usual encoding."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reasoning_guard.cli.app import app
from reasoning_guard.testing import StandIn

REQUEST = {"model": "gpt-6.2-sol", "input": "Grüße"}
MONTH = "plan month --requests 1 --input-tokens 1 --median-reasoning 1 --visible-tokens 1 --input-rate 1"


def invoke_command(command, **options):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False, **options)


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    Path("binary").write_bytes(bytes(range(256)) * 20)
    Path("nested").write_text("[" * 100_000)
    Path("request.json").write_text(json.dumps(REQUEST))
    line = {"custom_id": "1", "method": "POST", "url": "/v1/responses", "body": REQUEST}
    Path("lines.jsonl").write_text(json.dumps(line))
    Path("corrupt").mkdir()
    Path("corrupt/batch.db").write_text("not a database" * 100)
    with StandIn().serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield


@pytest.mark.parametrize(
    "command",
    [
        *(
            template.format(path)
            for template in (
                "check {}",
                "explain {}",
                "models --policy {}",
                "batch {} --folder out",
                "status sqlite:///{}",
            )
            for path in ("missing", "corrupt", "binary", "nested")
        ),
        "explain empty",
        "explain request.json --base-url http://[",
        "explain request.json --route a#shadow",
        "explain request.json --store unknown://",
        "batch check empty",
        "batch lines.jsonl --folder corrupt",
        "batch lines.jsonl --folder binary",
        "batch lines.jsonl --base-url http://127.0.0.1:port",
        "batch lines.jsonl --usage-log corrupt",
        "batch settle --store sqlite:///binary",
        "resume sqlite:///binary",
        "probe m --base-url http://127.0.0.1:port",
        "dashboard --alerts corrupt",
        "run --metrics-port 99999 -- true",
        "plan majority 0.5 -n 1000000000000",
        f"plan best-of-n 0.5 -n {10**400}",
        "plan majority nan",
        "plan majority 0.5 --cost -1",
        "plan majority 0.5 --cost 1 --versus 0.5 inf",
        "plan top-score 0.5 --right 0 0 --wrong 0 1",
        f"{MONTH} --output-rate 1 --cap {10**400}",
        f"{MONTH} --output-rate inf",
    ],
    ids=lambda command: command[:70],
)
def test_invalid_input_gives_one_line(command):
    result = invoke_command(command)
    assert (result.exit_code, result.stderr[:7], result.stderr.count("\n")) == (1, "error: ", 1), result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("source", ["request.json", "-"])
def test_explain_reads_each_encoding(encoding, source):
    content = json.dumps(REQUEST | {"user": "Jürgen Müller"}, ensure_ascii=False).encode(encoding)
    Path("request.json").write_bytes(content)
    assert (
        json.loads(invoke_command(f"explain {source} --json", input=content).stdout)["sends"]["user"] == "Jürgen Müller"
    )


@pytest.mark.parametrize(
    "fields", [{"user": "\ud83d"}, {"model": "\ud83d"}, {"reasoning": 1}, {"input": 1, "tools": 1}]
)
def test_explain_prints_json_for_an_unusual_request(fields):
    result = invoke_command("explain - --json", input=json.dumps(REQUEST | fields))
    assert json.loads(result.stdout)["model"] == (REQUEST | fields)["model"]
