"""`reasoning-guard run`, with real processes and the fake server on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import venv
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import reasoning_guard
from reasoning_guard.cli.app import app
from reasoning_guard.testing import StandIn

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and a shell")

RUN = [sys.executable, "-m", "reasoning_guard.cli", "run"]
STARTUP = Path(reasoning_guard.__file__).parent / "startup"
# Chat Completions, since the SDK is slow to import the types of Responses.
CALL = "OpenAI().chat.completions.create(model='gpt-6.2-sol', messages=[{'role': 'user', 'content': 'Hello'}])"


@pytest.fixture(autouse=True)
def _enter_directory_with_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    Path("policy.toml").write_text('[defaults]\nmax_effort = "low"\n')


@pytest.fixture
def model(monkeypatch):
    model = StandIn()
    with model.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield model


@contextmanager
def start_run(*arguments, **options):
    """In a session of its own, so that it has no terminal and a failed test leaves no process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, *arguments], start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_with_hook(code, *directories, python=sys.executable):
    """Runs code with the path that `run` gives it, without waiting for the command itself to start."""
    path = os.pathsep.join(filter(None, map(str, [STARTUP, *directories, os.environ.get("PYTHONPATH", "")])))
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True, timeout=60)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_usage_log():
    return [json.loads(line) for line in Path("usage.jsonl").read_text().splitlines()]


def test_child_processes_are_guarded_and_their_metrics_are_served(model):
    Path("elsewhere").mkdir()
    Path("elsewhere/worker.py").write_text(
        f"import os\nfrom openai import OpenAI\n{CALL}\nif os.fork(): os.wait()\nelse: {CALL}"
    )
    port = find_free_port()
    flags = ["--policy=policy.toml", "--usage-log=usage.jsonl", "--store=sqlite:///guard.db", f"--metrics-port={port}"]
    script = 'cd elsewhere; "$0" worker.py; echo $?; read line; exit 7'
    with start_run(*flags, "--", "sh", "-c", script, sys.executable) as process:
        assert process.stdout.readline() == "0\n"
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
            samples = [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]
        process.communicate("\n", timeout=60)

    assert process.returncode == 7
    assert [request.effort for request in model.requests] == ["low", "low"]
    assert [call["outcome"] for call in read_usage_log()] == ["completed", "completed"]
    assert sum(s.value for s in samples if s.name == "reasoning_guard_calls_total") == 2
    assert sum(s.value for s in samples if s.name == "reasoning_guard_output_tokens_total") == model.bill.output_tokens
    assert (Path("guard.db").exists(), os.listdir("elsewhere")) == (True, ["worker.py"])


@pytest.mark.parametrize(
    "imports",
    [
        "from reasoning_guard import GuardedClient as OpenAI",
        "import reasoning_guard.testing; from openai import OpenAI",
        "import importlib.util as u; u.find_spec('openai'); import openai.types.chat; from openai import OpenAI",
    ],
    ids=["a guarded client", "the guard first", "a probe, then a submodule"],
)
def test_a_call_is_guarded_once_whatever_is_imported_first(imports, model, monkeypatch):
    monkeypatch.setenv("REASONING_GUARD_POLICY", "policy.toml")
    monkeypatch.setenv("REASONING_GUARD_USAGE_LOG", "usage.jsonl")
    result = run_with_hook(f"{imports}\n{CALL}")
    assert result.returncode == 0, result.stderr
    assert [request.effort for request in model.requests] == [call["effort"] for call in read_usage_log()] == ["low"]


def test_a_process_that_does_not_use_the_sdk_does_not_load_it():
    assert run_with_hook("import sys; print({'openai', 'reasoning_guard'} & set(sys.modules))").stdout == "set()\n"


def test_the_program_replaces_the_command_and_keeps_its_own_sitecustomize(monkeypatch):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("NAME = 'own'")
    monkeypatch.setenv("PYTHONPATH", "own", prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    code = "import os, sys, sitecustomize; print(os.getpid(), sitecustomize.NAME, *sys.argv[1:]); sys.exit(3)"
    with start_run(sys.executable, "-c", code, "--policy", "--help") as process:
        printed, _ = process.communicate(timeout=60)
    assert (process.returncode, printed.split()) == (3, [str(process.pid), "own", "--policy", "--help"])


def test_a_run_within_the_run_of_another_installation():
    shutil.copytree(STARTUP, "other")
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    result = run_with_hook("pass", "other", STARTUP, "own")
    assert (result.stdout, result.stderr) == ("own\n", "")


def test_a_closed_pipe_ends_the_program_as_it_would_without_the_command():
    with start_run("--", "sh", "-c", "kill -PIPE $$") as process:
        assert process.wait(60) == -signal.SIGPIPE


@pytest.fixture
def _reset_ignored_signals():
    """A test run in the background, or under nohup, would hand down its ignored signals."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.usefixtures("_reset_ignored_signals")
def test_with_a_metrics_port_signals_and_open_files_reach_the_program():
    code = (
        "import os, signal, sys, time\n"
        "for name in ('SIGINT', 'SIGHUP'):\n"
        "    signal.signal(getattr(signal, name), lambda number, _: os.write(1, b'%d\\n' % number))\n"
        "os.write(1, os.read(int(sys.argv[1]), 100))\n"
        "for _ in range(1200): time.sleep(0.05)"
    )
    Path("greeting").write_text("ready\n")
    with open("greeting") as file:
        command = [f"--metrics-port={find_free_port()}", "--", sys.executable, "-c", code, str(file.fileno())]
        with start_run(*command, pass_fds=[file.fileno()]) as process:
            assert process.stdout.readline() == "ready\n"
            for number in (signal.SIGINT, signal.SIGHUP):
                process.send_signal(number)
                assert process.stdout.readline() == f"{number:d}\n"
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM


def test_an_interpreter_without_the_package_fails_at_every_import_of_the_sdk():
    venv.create("bare", symlinks=True)
    Path("sdk").mkdir()
    Path("sdk/openai.py").touch()
    code = "for _ in range(2):\n try: import openai\n except RuntimeError as error: print(error)"
    lines = run_with_hook(code, "sdk", python="bare/bin/python").stdout.splitlines()
    assert ["Install reasoning-guard for that interpreter" in line for line in lines] == [True, True]


def get_error_output(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
        result = CliRunner().invoke(app, ["run", *arguments])
    assert (result.exit_code, result.stderr[:7]) == (1, "error: "), result.output
    return result.stderr


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        ('[defaults]\nmax_efort = "low"', "max_efort"),
        ("[defaults", "policy.toml"),
        ('[routes.triage]\nbudget = { usd = 1, per = "day" }', "--store"),
    ],
)
def test_a_bad_policy_is_refused_before_the_program_starts(policy, named):
    Path("policy.toml").write_text(policy)
    assert named in get_error_output("--policy=policy.toml", "--", "true")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("-- no-such-program", "'no-such-program' was not found"),
        ("--policy=missing.toml -- true", "missing.toml"),
        ("--usage-log=missing/usage.jsonl -- true", "usage.jsonl"),
        ("--store=postgres://db -- true", "store"),
        ("--metrics-port=70000 -- true", "70000"),
    ],
)
def test_a_bad_argument_is_refused_before_the_program_starts(arguments, named):
    assert named in get_error_output(*arguments.split())


def test_a_metrics_port_that_is_taken_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot be served on 127.0.0.1:{port}" in get_error_output(f"--metrics-port={port}", "--", "true")
