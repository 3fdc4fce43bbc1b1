"""The code, policies and commands in the README and docs of each earlier release still work."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import reasoning_guard
from reasoning_guard import Policy
from reasoning_guard.cli.app import app
from reasoning_guard.testing import StandIn, Turn
from tests.released.blocks import read_blocks, read_commands
from tests.released.compatibility import MODEL

RELEASES = ("0.1.0", "0.2.0")

# A valid request on a route with no history is sent as written, so its cap is not increased.
COLD_INCREASE = 'assert [change.cause for change in report(response).changes] == ["cap_raised"]'
DOCUMENTED_BREAKS = {
    ("0.1.0", "docs/calls.md", 0): COLD_INCREASE,
    ("0.2.0", "docs/reference/client.md", 0): COLD_INCREASE,
}
"""By release, page and index of the Python block: the statement that no longer holds. The rest of the block runs."""


def parametrize_pages(read_pages, *arguments):
    return pytest.mark.parametrize(
        ("release", "page", "blocks"),
        [
            pytest.param(release, page, blocks, id=f"{release}-{page}")
            for release in RELEASES
            for page, blocks in read_pages(release, *arguments).items()
        ],
    )


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")


@pytest.mark.parametrize(("release", "expected_counts"), [("0.1.0", [12, 5, 17]), ("0.2.0", [26, 9, 32])])
def test_no_block_is_missed(release, expected_counts):
    groups = (read_blocks(release, "python"), read_blocks(release, "toml"), read_commands(release))
    assert [sum(map(len, pages.values())) for pages in groups] == expected_counts


@parametrize_pages(read_blocks, "python")
def test_the_code_runs(release, page, blocks, monkeypatch):
    for policy in read_blocks(release, "toml").get(page, []):
        if policy.startswith("# guard.toml\n"):
            Path("guard.toml").write_text(policy)
    namespace = {"__name__": "__main__"}
    with StandIn().serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        try:
            for index, code in enumerate(blocks):
                if broken_statement := DOCUMENTED_BREAKS.get((release, page, index)):
                    assert broken_statement in code
                    code = code.replace(broken_statement, "pass")
                exec(compile(code, f"{page}, block {index}", "exec"), namespace)
        finally:
            reasoning_guard.uninstall()
            if metrics_server := namespace.get("server"):
                metrics_server.shutdown()
                metrics_server.server_close()
            if client := namespace.get("client"):
                client.close()


@parametrize_pages(read_blocks, "python notest")
def test_code_that_needs_a_framework_finds_its_imports(release, page, blocks):
    (imports,) = re.findall(r"^from reasoning_guard .*", "\n".join(blocks), re.MULTILINE)
    exec(imports, {})


@parametrize_pages(read_blocks, "toml")
def test_the_policies_load(release, page, blocks):
    assert all(Policy(**tomllib.loads(text)).model_fields_set for text in blocks)


def check_run_command(arguments, server):
    """Run a program with the documented options, but on a free port, and assert that its call is guarded."""
    program = f"""
import openai, reasoning_guard
response = openai.OpenAI().chat.completions.create(model={MODEL!r}, messages=[], max_tokens=500)
assert reasoning_guard.report(response).outcome == "completed"
"""
    arguments = ["0" if word == "9464" else word for word in arguments]
    command = [sys.executable, "-m", "reasoning_guard.cli", *arguments, "--", sys.executable, "-c", program]
    subprocess.run(command, check=True)
    assert server.requests[-1].body["max_completion_tokens"] == 500


@parametrize_pages(read_commands)
def test_the_commands_run(release, page, blocks, monkeypatch, restore_sqlite):
    shutil.copy(Path(__file__).with_name(f"usage_{release.replace('.', '_')}.jsonl"), "usage.jsonl")
    shutil.copy(Path(__file__).with_name("tickets.xlsx"), "tickets.xlsx")
    Path("guard.toml").write_text("[defaults]\nmax_cap = 8000\n")
    restore_sqlite("store.sql", "guard.db")
    Path("questions.csv").write_text("question,answer\n" + "".join(f"{n} plus {42 - n}?,42\n" for n in range(10)))
    line = {"custom_id": "1", "method": "POST", "url": "/v1/responses", "body": {"model": MODEL, "input": "Hello"}}
    Path("lines.jsonl").write_text(json.dumps(line) + "\n")
    with (server := StandIn(Turn(thinking=100))).serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        for arguments in blocks:
            expanded = ["usage.jsonl" if word == "usage.jsonl*" else word for word in arguments]  # as a shell would
            if arguments[0] == "run":
                check_run_command(arguments[: arguments.index("--")], server)
                continue
            if arguments[:2] == ["batch", "lines.jsonl"]:
                expanded += ["--poll-seconds", "0"]
            result = CliRunner().invoke(app, expanded, input="y\n", catch_exceptions=False)
            assert result.exit_code == 0, (arguments, result.output)
