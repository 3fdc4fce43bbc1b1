"""`reasoning-guard run`."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
lazy from prometheus_client import CollectorRegistry, start_http_server
lazy from prometheus_client.multiprocess import MultiProcessCollector

from reasoning_guard.cli.output import PolicyPath, StoreUrl, UsageLogPath
lazy from reasoning_guard.client.installed import record_guarded_call
lazy from reasoning_guard.policy.policy import Policy
lazy from reasoning_guard.stores.urls import to_absolute_url
lazy from reasoning_guard.telemetry.usage_log import UsageLog

_STARTUP_DIRECTORY = Path(__file__).parents[1] / "startup"
_MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")


def run_program(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments, after --.")],
    policy: PolicyPath = None,
    store: StoreUrl = None,
    usage_log: UsageLogPath = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(envvar="REASONING_GUARD_METRICS_PORT", help="Serve all processes' metrics on this port."),
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(envvar="REASONING_GUARD_METRICS_HOST", help="The address that --metrics-port listens on.")
    ] = "127.0.0.1",
) -> None:
    """Run a program with every OpenAI client guarded.

    It validates the policy, the store's URL and the usage log, and then adds a sitecustomize module to PYTHONPATH. That
    module calls install() in each Python process that imports openai, and runs your own sitecustomize too. If no call
    was guarded when the program ends, it prints a warning.

    Without --metrics-port, the program replaces this process, and each worker's default Prometheus registry shows the
    guard's metrics for all workers. They share a temporary directory. On Linux a watcher process deletes it after the
    last worker ends, unless the program is process 1.

    With --metrics-port, the program is a child process, and prometheus_client is in multiprocess mode, for the
    program's own metrics too. TERM, HUP, USR1 and USR2 are forwarded, and so are INT and QUIT outside a terminal's
    foreground. The exit status is the program's, or 128 plus the signal that ended it.

    On Windows, which is untested, the program is always a child process, and shared metrics need --metrics-port.
    """
    if (program := shutil.which(command[0])) is None:
        raise ValueError(f"the program {command[0]!r} was not found, or is not executable.")
    environment = _build_environment(policy, store, usage_log)
    if metrics_port is None and os.name == "posix":
        marker_path = _create_marker(environment, os.getpid())
        metrics_directory = environment["REASONING_GUARD_RUN_METRICS"] = _create_metrics_directory()
        if os.getpid() != 1 and os.path.exists("/proc/self/stat"):  # no process outlives process 1
            _watch_marker(marker_path, os.getpid(), metrics_directory)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(program, command, environment)
    with tempfile.TemporaryDirectory(prefix="reasoning-guard-") as directory:
        if metrics_port is not None:
            _serve_metrics(metrics_host, metrics_port, environment.setdefault(_MULTIPROCESS_VARIABLE, directory))
        marker_path = _create_marker(environment, 0)
        status = _supervise_program([program, *command[1:]], environment)
        _watch_marker(marker_path, 0)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _build_environment(policy: Path | None, store: str | None, usage_log: Path | None) -> dict[str, str]:
    """Validate the settings, and make their paths absolute, since the program may change its directory."""
    environment = dict(os.environ)
    if policy:
        if Policy.load(policy).has_budget() and not store:
            raise ValueError("the policy has a budget, which needs --store.")
        environment["REASONING_GUARD_POLICY"] = str(policy.absolute())
    if usage_log:
        UsageLog(usage_log)
        environment["REASONING_GUARD_USAGE_LOG"] = str(usage_log.absolute())
    if store:
        environment["REASONING_GUARD_STORE"] = to_absolute_url(store)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment.pop("REASONING_GUARD_METRICS_PORT", None)
    return environment


def _create_marker(environment: dict[str, str], program_pid: int) -> str:
    """Create the file that the first guarded call deletes. `program_pid` is 0 if this process outlives the program."""
    if "REASONING_GUARD_RUN" in environment:
        record_guarded_call()  # an enclosing `run` leaves the warning to this one
    try:
        directory = tempfile.mkdtemp(prefix="reasoning-guard-")
    except OSError:  # a read-only file system: the program runs without the warning
        environment["REASONING_GUARD_RUN"] = "0:"
        return ""
    descriptor, marker_path = tempfile.mkstemp(dir=directory)
    os.close(descriptor)
    os.chmod(directory, 0o733)  # a worker that changes its user can delete the file, but no other user can list it
    environment["REASONING_GUARD_RUN"] = f"{program_pid}:{marker_path}"
    return marker_path


def _create_metrics_directory() -> str:
    """Return where the program's processes share the guard's metrics, or an empty string on a read-only file system."""
    try:
        parent_directory = tempfile.mkdtemp(prefix="reasoning-guard-")
    except OSError:
        return ""
    # A worker that changes its user can use it, but no other user can find its random name.
    directory = os.path.join(parent_directory, secrets.token_hex())
    os.mkdir(directory)
    os.chmod(directory, 0o777)
    os.chmod(parent_directory, 0o711)
    return directory


def _watch_marker(marker_path: str, program_pid: int, metrics_directory: str = "") -> None:
    script = _STARTUP_DIRECTORY / "reasoning_guard_run_marker.py"
    command = [sys.executable, "-I", "-S", str(script), str(program_pid), marker_path]
    environment = os.environ | {"REASONING_GUARD_RUN_METRICS": metrics_directory}  # an argument is visible to all users
    subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=environment, start_new_session=True
    )


def _serve_metrics(host: str, port: int, directory: str) -> None:
    MultiProcessCollector(registry := CollectorRegistry(), directory)  # type: ignore[no-untyped-call]
    try:
        start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise ValueError(f"metrics cannot be served on {host}:{port}: {error}") from None


def _supervise_program(command: list[str], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(number: int, _: object) -> None:
        if child is None:
            pending_signals.append(number)
        # A terminal also sends keyboard signals to the program, and a second one would interrupt its cleanup.
        elif not (signal.Signals(number).name in _KEYBOARD_SIGNALS and _is_in_foreground()):
            child.send_signal(number)

    for name in _FORWARDED_SIGNALS + _KEYBOARD_SIGNALS:
        # An ignored signal, as under nohup, stays ignored for the program.
        if (signal_number := getattr(signal, name, None)) and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, forward_signal)
    child = subprocess.Popen(command, env=environment, close_fds=False)  # it may inherit a socket or a file
    for number in pending_signals:
        child.send_signal(number)
    return child.wait()


def _is_in_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
