"""Every example runs. A new file under `examples/` is run here as a script, unless another test starts it."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from examples.service.traffic import opener
from reasoning_guard import Policy
from tests.servers import free_port, wait_until

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"


def find(pattern):
    return sorted(path.relative_to(EXAMPLES).as_posix() for path in EXAMPLES.glob(pattern))


# For each example that needs another environment or a server: the test file that starts it, and the text that does so.
STARTED_ELSEWHERE = {
    **{name: ("frameworks/test_examples.py", f'"{Path(name).name}"') for name in find("frameworks/*.py")},
    "otlp.py": ("production/test_otlp.py", '"otlp.py"'),
    "tenants/app.py": ("frameworks/test_tenants.py", '"app.py"'),
    "tenants/fake_model.py": ("frameworks/test_tenants.py", "readme_on_the_stand_in"),
}
SERVICE = ["service/app.py", "service/fake_model.py", "service/gunicorn.conf.py", "service/traffic.py"]
SCRIPTS = [name for name in find("**/*.py") if name not in STARTED_ELSEWHERE and name not in SERVICE]

# Patterns that a script's output must hold. One that is not listed only has to end without an error.
PRINTS = {
    "demo.py": [
        r"empty responses +[1-9]\d* +0\n400s +[1-9]\d* +0\n",
        r"(?s)truncated at 1,200 tokens, so it was retried.*from 1,200 to [\d,]+: [^\n]*p95",
        "fake server",
        "vote:",
        "best-of-n:",
        r"reasoning_guard_calls_total\{",
    ],
    "lab.py": [
        "2,700 of 2,700 saved",
        "The goal is the cheapest policy",
        r'\[routes\."products"\]',
        "Simulated .*, real ",
        r"Open .*lab\.html",
    ],
    "verify_code.py": [r"Verdicts: \[False, True, True\]"],
}


def run(example, *arguments, directory):
    """Run an example with a key set, which it must not use, and return its output. Its files go into `directory`."""
    command = [sys.executable, EXAMPLES / example, *arguments]
    environment = os.environ | {"TMPDIR": str(directory), "OPENAI_API_KEY": "unused"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "example", [pytest.param(name, marks=() if name == "demo.py" else pytest.mark.integration) for name in SCRIPTS]
)
def test_a_script_runs(example, tmp_path):
    printed = run(example, directory=tmp_path)
    for pattern in PRINTS.get(example, []):
        assert re.search(pattern, printed), printed


@pytest.mark.parametrize("example", STARTED_ELSEWHERE)
def test_an_example_that_cannot_run_here_is_started_by_another_test(example):
    test_file, text = STARTED_ELSEWHERE[example]
    assert text in (TESTS / test_file).read_text("utf-8"), f"no test runs {example}: add it to tests/{test_file}"


def test_every_listed_example_exists():
    assert {*STARTED_ELSEWHERE, *SERVICE, *PRINTS} <= set(find("**/*.py"))


@pytest.mark.integration
@pytest.mark.skipif(not hasattr(os, "fork"), reason="gunicorn needs fork")
def test_the_service_answers_its_traffic_script_on_the_stand_in(tmp_path):
    """`tests/production` runs the service under Prometheus, but not on its own model or from `traffic.py`'s command."""
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "gunicorn", "--bind", address, "--workers", "1", "--graceful-timeout", "5"]
    environment = os.environ | {"REASONING_GUARD_STORE": f"sqlite:///{tmp_path / 'guard.db'}", "TMPDIR": str(tmp_path)}
    environment["OPENAI_API_KEY"] = "unused"

    def is_up():
        with suppress(OSError), opener.open(f"http://{address}/metrics", timeout=30):
            return True
        return False

    with subprocess.Popen(command, cwd=EXAMPLES / "service", env=environment) as service:
        try:
            wait_until(is_up, 60)
            printed = run("service/traffic.py", "--url", f"http://{address}", "--requests", "8", directory=tmp_path)
        finally:
            service.terminate()

    # Lengths are random, so a response can stay truncated. The service then answers 502, or ends its stream.
    statuses = re.findall(r"(\w+) +(\d+) x \d+", printed)
    assert {route for route, _ in statuses} == {"triage", "summarize", "solve", "report"}
    assert {status for _, status in statuses} <= {"200", "502", "0"}
    assert ("triage", "200") in statuses


@pytest.mark.parametrize("policy", find("**/*.toml"))
def test_a_policy_loads(policy):
    assert Policy.load(EXAMPLES / policy).routes


def test_the_example_policy_caps_triage():
    assert Policy.load(EXAMPLES / "guard.toml").resolve_route("triage").rules.max_cap == 8000
