"""Warns once when a program ends under `run` without a guarded call. It imports only the standard library.

`run` creates a marker file, and the first guarded call of any process deletes it. Until then each Python process holds
a shared lock on it, and at exit appends the names in `_LIBRARIES` that it has imported.

Each also holds a shared lock on the directory of their metrics, which the watcher deletes after the last has ended.
"""

import atexit
import os
import sys
import time

_LIBRARIES = {
    "dspy": 'DSPy sends its own HTTP, unless its LM has engine="litellm" and model_type="chat".',
    "litellm": "litellm sends its own HTTP for litellm.responses, and for most providers other than OpenAI and Azure.",
    "anthropic": "anthropic sends its own HTTP.",
    "google.genai": "google.genai sends its own HTTP.",
    "ollama": "ollama sends its own HTTP.",
}
_METRICS_DIRECTORY = os.environ.get("REASONING_GUARD_RUN_METRICS", "")
_POLL_INTERVAL_S = 0.1
_CHILD_STARTUP_S = 0.25


def register_process(program_pid: int, marker_path: str) -> None:
    _try_lock(_METRICS_DIRECTORY, is_exclusive=False)
    if _try_lock(marker_path, is_exclusive=False):
        atexit.register(_handle_exit, program_pid, marker_path)


def _handle_exit(program_pid: int, marker_path: str) -> None:
    try:
        with open(marker_path, "r+") as marker:
            marker.seek(0, os.SEEK_END)
            marker.writelines(f"{name}\n" for name in _LIBRARIES if name in sys.modules)
    except OSError:
        return
    # Unlike the watcher, this prints before the shell's prompt, and also as process 1 of a container.
    if os.getpid() == program_pid and not _has_child_process():
        _delete_marker(marker_path, should_warn=True)


def _has_child_process() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _try_lock(path: str, *, is_exclusive: bool) -> bool:
    """The lock is held until the process ends."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        if os.name == "posix":
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _delete_marker(marker_path: str, *, should_warn: bool) -> None:
    try:
        with open(marker_path) as marker:
            imported_names = marker.read().split()
        os.unlink(marker_path)  # succeeds in only one process
        os.rmdir(os.path.dirname(marker_path))
        if should_warn:
            lines = ["reasoning-guard: no call was guarded. Only calls through the openai Python SDK are seen."]
            lines += [message for name, message in _LIBRARIES.items() if name in imported_names]
            os.write(2, (" ".join(lines) + "\n").encode())
    except OSError:
        return


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _watch_program(program_pid: int, marker_path: str) -> None:
    """Warn for a program that cannot: one that is not Python, is killed by a signal, or has children at its exit."""
    if program_pid and os.fork():  # detached, so that the program has no unknown child to wait for
        return
    while program_pid and _is_running(program_pid):
        time.sleep(_POLL_INTERVAL_S)
    if _METRICS_DIRECTORY or os.path.exists(marker_path):
        time.sleep(_CHILD_STARTUP_S)
    # A process that outlives the program may still make a call.
    _delete_marker(marker_path, should_warn=_try_lock(marker_path, is_exclusive=True))
    if _METRICS_DIRECTORY:
        _delete_metrics_directory()


def _delete_metrics_directory() -> None:
    import fcntl
    import shutil

    try:
        descriptor = os.open(_METRICS_DIRECTORY, os.O_RDONLY)
    except OSError:
        return
    if not _try_lock(_METRICS_DIRECTORY, is_exclusive=True):
        os.close(2)  # the reader of a pipe must not wait for a daemon
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    shutil.rmtree(os.path.dirname(_METRICS_DIRECTORY), ignore_errors=True)


if __name__ == "__main__":
    _watch_program(int(sys.argv[1]), sys.argv[2])
