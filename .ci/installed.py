"""Checks an installed copy of the package, in an empty directory. The argument `bare` means that it has no extras."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import reasoning_guard
from reasoning_guard import GuardedClient, report
from reasoning_guard.testing import StandIn

MODEL = "gpt-6.2-sol"
CHECKOUT, PACKAGE = Path(__file__).parents[1], Path(reasoning_guard.__file__).parent


def run_command(*arguments, exit_status=0):
    command = [Path(sys.executable).with_name("reasoning-guard"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == exit_status, (arguments, result.stderr)
    return result.stderr if exit_status else result.stdout


assert PACKAGE.is_relative_to(sys.prefix), PACKAGE
assert version("reasoning-guard") == tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
tracked_paths = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT / "reasoning_guard", text=True).splitlines()
# The two start-up files are installed beside the package.
top_level_paths = {f"startup/{path.name}" for path in PACKAGE.parent.iterdir()}
missing_paths = {path for path in tracked_paths if not (PACKAGE / path).exists()} - top_level_paths
assert not missing_paths, missing_paths
assert all(getattr(reasoning_guard, name) for name in reasoning_guard.__all__)

Path("guard.toml").write_text('[defaults]\nmax_effort = "low"\nbudget = { usd = 100, per = "day" }\n')
server = StandIn()
client = GuardedClient(**server.options(), policy="guard.toml", store="sqlite:///guard.db", usage_log="usage.jsonl")
call = report(client.responses.create(model=MODEL, input="Hi", max_output_tokens=100))
assert (call.outcome, call.effort, len(call.attempts), call.cost_usd > 0) == ("completed", "low", 2, True), call
assert client.vote(model=MODEL, input="Hi").answer == "42"
client.close()

if sys.argv[1] == "bare":
    assert "[cli] extra" in run_command("models", exit_status=1)
else:
    assert json.loads(run_command("models", MODEL, "--json"))["default_effort"] == "medium"
    assert json.loads(run_command("status", "sqlite:///guard.db", "--json"))["budgets"][0]["spent_usd"] > 0
    assert "0.5931" in run_command("plan", "majority", "0.55")
    assert "reasoning_guard_calls_total" in run_command("dashboard", "--json")
    run_command("report", "usage.jsonl", "--html", "usage.html")
    Path("questions.csv").write_text("question,answer\n" + "".join(f"{n} plus {42 - n}?,42\n" for n in range(10)))
    with server.serve() as url:
        os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        run_command("lab", "run", "sums", "questions.csv", "-s", f"{MODEL}:low@8000", "--max-usd", "10", "--yes")
        run_command("lab", "analyse", "sums", "--html", "lab.html")
        # `-I` ignores PYTHONPATH, so this needs the installed `reasoning_guard.start`.
        program = f"import openai; openai.OpenAI().responses.create(model={MODEL!r}, input='Hi')"
        run_command("run", "--usage-log", "run.jsonl", "--", sys.executable, "-I", "-c", program)
    assert json.loads(Path("run.jsonl").read_text())["outcome"] == "completed"
print(f"{sys.argv[1]}: reasoning-guard {version('reasoning-guard')} works")
