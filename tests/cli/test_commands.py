import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import reasoning_guard
from reasoning_guard import lab
from reasoning_guard.cli.app import app
from reasoning_guard.registry.models import load_model_ids
from reasoning_guard.testing import Turn
from tests.rig import Rig


def invoke_command(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin)


def invoke_for_json(*arguments, **options):
    return json.loads(invoke_command(*arguments, "--json", **options).stdout)


def test_models_shows_facts_prices_and_sources():
    facts = invoke_for_json("models", "gpt-6.2-sol")
    assert (facts["default_effort"], facts["usd_per_million"]["output"]) == ("medium", 10)
    assert "openai-docs" in facts["sources"]
    assert "gpt-6.2-sol" in invoke_command("models").stdout


def test_models_suggests_a_spelling():
    result = invoke_command("models", "gpt-6.2-sool")
    assert (result.exit_code, "Did you mean 'gpt-6.2-sol'" in result.stderr) == (1, True)


def test_models_lists_what_the_registry_lacks(monkeypatch):
    monkeypatch.delitem(load_model_ids(), "gpt-4")
    missing = invoke_for_json("models", "--missing")
    assert ("gpt-6.2-sol" in missing, sorted(missing["gpt-4"])) == (False, ["genai-prices", "openai"])


@pytest.mark.parametrize("name", ["claude-opus-5", "gemini-4-argon", "deepseek-flash", "qwen3-max", "glm-latest"])
def test_models_lists_a_missing_model_of_another_maker_once(monkeypatch, name):
    before = invoke_for_json("models", "--missing")
    monkeypatch.delitem(load_model_ids(), name)
    assert invoke_for_json("models", "--missing") == {**before, name: ["genai-prices"]} != before


def test_models_omits_uncovered_makers_and_the_policys_models_from_the_missing_ids(tmp_path):
    path = tmp_path / "guard.toml"
    path.write_text("[models.kimi-k2]\nreasoning = false")
    missing = invoke_for_json("models", "--missing")
    assert missing.keys() - invoke_for_json("models", "--missing", "--policy", path).keys() == {"kimi-k2"}
    assert not [name for name in missing if "llama" in name or "/" in name]


def test_check(tmp_path):
    path = tmp_path / "guard.toml"
    path.write_text('[routes."[red]a"]\nmodel = "gpt-6.2-sol"\neffort = "none"')
    assert "does not accept the effort 'none'" in invoke_for_json("check", path)["warnings"][0]
    assert "[red]a" in invoke_command("check", path).stdout
    path.write_text("[defaults]\nefort = 1")
    assert (invoke_command("check", path).exit_code, "Did you mean" in invoke_for_json("check", path)["error"]) == (
        1,
        True,
    )


def test_explain():
    request = {"model": "gpt-6.2-sol", "messages": [], "max_tokens": 800}
    explained = invoke_for_json("explain", "-", stdin=json.dumps(request))
    assert explained["sends"] == {"model": "gpt-6.2-sol", "max_completion_tokens": 800}
    assert [change["cause"] for change in explained["changes"]] == ["cap_renamed"]
    background = {"model": "gpt-6.2-sol", "input": "Hi", "max_output_tokens": 800, "background": True}
    explained = invoke_for_json("explain", "-", stdin=json.dumps(background))
    assert (explained["sends"]["max_output_tokens"], explained["changes"][0]["cause"]) == (50_000, "cap_raised")
    refused = invoke_command("explain", "-", stdin=json.dumps({**request, "temperature": 0.2}))
    assert (refused.exit_code, "does not accept temperature" in refused.stdout) == (1, True)
    assert "not valid JSON" in invoke_command("explain", "-", stdin="{").stderr


def test_status_and_explain_read_a_store(tmp_path):
    url = f"sqlite:///{tmp_path}/guard.db"
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget={"usd": 5, "per": "month"})
    with rig.new_client(store=url) as client:
        for _ in range(60):
            rig.ask(client=client, model="gpt-6.2-sol")
    status = invoke_for_json("status", url)
    assert [(row["replies"], row["p95"]) for row in status["floors"]] == [(60, 1000)]
    assert status["budgets"][0]["spent_usd"] == pytest.approx(0.6)
    request = json.dumps({"model": "gpt-6.2-sol", "input": "Hi", "max_output_tokens": 20})
    assert invoke_for_json("explain", "-", "--store", url, stdin=request)["cap"] == status["floors"][0]["floor"]


@pytest.mark.parametrize("url", ["redis://:hunter2@127.0.0.1:1/0", "redsi://u:hunter2@127.0.0.1"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_password_shows_nowhere(url, flags):
    result = invoke_command("status", url, *flags)
    assert (result.exit_code, "127.0.0.1" in result.output, "hunter2" in result.output) == (1, True, False)


@pytest.mark.parametrize(
    ("command", "unneeded_modules"),
    [
        ("--help", {"openai", "numpy"}),
        ("check guard.toml", {"numpy"}),
        ("plan majority 0.6", {"openai"}),
        ("run --metrics-port 0 -- true", {"openai", "numpy"}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, command, unneeded_modules):
    (tmp_path / "guard.toml").write_text("[defaults]\n")
    entry_point = Path(reasoning_guard.__file__).parent / "startup" / "_reasoning_guard_start.py"
    program = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules));"
    program += f"runpy.run_path({str(entry_point)!r})['run_command']()"
    arguments = [sys.executable, "-c", program, *command.split()]
    modules = set(subprocess.check_output(arguments, cwd=tmp_path, text=True).splitlines()[-1].split())
    assert "reasoning_guard.cli.app" in modules
    assert not modules & {"matplotlib", "duckdb", "reasoning_guard.lab.run", *unneeded_modules}


def test_lazy_groups_and_names_are_all_there():
    assert "rescore" in invoke_command("lab").output
    assert "Calls no model" in invoke_command("plan", "--help").output
    assert "Did you mean 'analyse'" in invoke_command("lab", "analise").output
    assert all(callable(getattr(lab, name)) for name in lab.__all__)
    assert set(lab.__all__) <= set(dir(lab))
    assert not hasattr(lab, "Experiments")
