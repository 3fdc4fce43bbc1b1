"""`run` guards every process that it can, and warns when it guards none."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from reasoning_guard.testing import StandIn
from tests.servers import free_port, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the watcher process reads /proc")

ROOT = Path(__file__).parents[2]
WARNING = "reasoning-guard: no call was guarded."
SEND_CALL = """
def send_call():
    from openai import OpenAI
    OpenAI().chat.completions.create(
        model="gpt-6.2-sol", messages=[{"role": "user", "content": "Hello"}], reasoning_effort="high"
    )
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    Path("policy.toml").write_text('[defaults]\nmax_effort = "low"\n')
    Path("call.py").write_text(SEND_CALL + "send_call()")
    model = StandIn()
    with model.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield model


def run_program(*command, options=("--policy=policy.toml",)):
    """Return stderr once every process has closed it."""
    arguments = [sys.executable, "-m", "reasoning_guard.cli", "run", *options, "--", *command]
    stderr = subprocess.run(arguments, capture_output=True, text=True, timeout=90).stderr
    assert "Traceback" not in stderr, stderr
    wait_until(lambda: os.listdir("temporary") == [])
    return stderr


def list_efforts(model):
    return [request.effort for request in model.requests]


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-c", "import ollama"],
        [sys.executable, "-c", "import os, sys; os.fork() and os.wait() or __import__('ollama')"],
        ["sh", "-c", '"$0" -c pass; "$0" -c "import ollama"; true', sys.executable],
    ],
    ids=["python", "fork", "shell"],
)
def test_a_program_without_guarded_calls_gets_one_warning_that_names_its_library(command):
    Path("ollama.py").touch()
    (line,) = run_program(*command).splitlines()
    assert line.startswith(WARNING)
    assert line.endswith("ollama sends its own HTTP.")


@pytest.mark.parametrize("has_metrics_port", [False, True])
def test_a_program_that_is_killed_gets_the_warning(has_metrics_port):
    options = [f"--metrics-port={free_port()}"] if has_metrics_port else []
    stderr = run_program(sys.executable, "-c", "import os; os.kill(os.getpid(), 15)", options=options)
    assert (stderr.count(WARNING), "HTTP" in stderr) == (1, False)


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-c", "import subprocess, sys; subprocess.run([sys.executable, 'call.py'])"],
        [sys.executable, "-c", "import os; os.fork() or __import__('call')"],
        ["sh", "-c", '"$0" -c pass; "$0" call.py; "$0" -c pass', sys.executable],
        [sys.executable, "-m", "reasoning_guard.cli", "run", "--", sys.executable, "call.py"],
    ],
    ids=["child", "daemon", "shell", "nested run"],
)
def test_there_is_no_warning_if_another_process_makes_the_calls(command, model):
    assert WARNING not in run_program(*command)
    assert list_efforts(model) == ["low"]


def test_a_child_that_ignores_pythonpath_is_guarded(model):
    """The environment holds the files that the wheel puts at the top level of site-packages."""
    venv.create("environment", symlinks=True)
    (site_packages,) = Path("environment/lib").glob("*/site-packages")
    (site_packages / "paths.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for source, destination in wheel["force-include"].items():
        shutil.copy(ROOT / source, site_packages / destination)

    python = "environment/bin/python"
    run_program("sh", "-c", f"{python} -I call.py; PYTHONPATH=. {python} call.py")
    subprocess.run([python, "-I", "call.py"], check=True, timeout=60)
    assert list_efforts(model) == ["low", "low", "high"]


def test_a_python_child_with_a_replaced_environment_gets_one_warning():
    code = (
        "import os, subprocess, sys\n"
        "for env in (None, {**os.environ}): subprocess.run([sys.executable, '-c', ''], env=env)\n"
        "subprocess.run(['true'], env={}); print('replaced', file=sys.stderr)\n"
        "for _ in range(2): subprocess.run([sys.executable, '-c', ''], env={})"
    )
    before, _, after = run_program(sys.executable, "-c", code).partition("replaced\n")
    assert (before, after.count("omits REASONING_GUARD_RUN")) == ("", 1)


def test_a_call_is_guarded_while_another_thread_is_importing_the_package(model):
    code = f"""{SEND_CALL}
import sys, threading
is_importing, may_continue = threading.Event(), threading.Event()

def pause_import(frame, event, _):
    if frame.f_globals.get("__name__") == "reasoning_guard.budgets" and not is_importing.is_set():
        is_importing.set()
        may_continue.wait()

def import_package():
    sys.setprofile(pause_import)
    import reasoning_guard

threading.Thread(target=import_package).start()
is_importing.wait()
import openai.resources.chat
may_continue.set()
send_call()
"""
    run_program(sys.executable, "-c", code)
    assert list_efforts(model) == ["low"]


def test_the_programs_own_install_and_uninstall_leave_the_policy_in_force(model):
    code = f"""{SEND_CALL}
import sys, reasoning_guard
with reasoning_guard.install(policy={{}}, on_call=lambda call: print("hook", file=sys.stderr)):
    send_call()
send_call()
reasoning_guard.uninstall()
send_call()
"""
    stderr = run_program(sys.executable, "-c", code)
    assert list_efforts(model) == ["low"] * 3
    assert (stderr.count("install() ignored its policy"), stderr.count("hook")) == (1, 1)


def test_the_programs_own_policy_applies_if_run_has_none(model):
    code = f"{SEND_CALL}\nimport reasoning_guard; reasoning_guard.install(policy='policy.toml'); send_call()"
    assert "ignored" not in run_program(sys.executable, "-c", code, options=())
    assert list_efforts(model) == ["low"]
