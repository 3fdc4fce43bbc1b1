"""What happens at a fork, at exit and in the garbage collector. No other module registers a hook for these."""

import _thread
import atexit
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Literal, Protocol, get_args

Hook = Callable[[], object]

ExitStage = Literal["await_samples", "end_calls", "flush_stores", "stop_processes"]
"""In the order that they run: a call that ends at exit still has its cost written."""

_FINALIZER_TIMEOUT_S = 0.1


class ResetsInChild(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, which has its parent's locks and unsent work but none of its threads."""


_fork_hooks: list[tuple[Hook, Hook]] = []
_owners_to_reset: weakref.WeakKeyDictionary[ResetsInChild, None] = weakref.WeakKeyDictionary()
_exit_hooks: dict[ExitStage, list[Hook]] = {stage: [] for stage in get_args(ExitStage)}


def around_fork(*, pause: Hook, resume: Hook) -> None:
    """`pause` runs before each fork, and `resume` after it in both processes."""
    _fork_hooks.append((pause, resume))


def reset_in_child(owner: ResetsInChild) -> None:
    """Owners are reset in the order that they were added, and are not kept alive."""
    _owners_to_reset[owner] = None


def at_exit(stage: ExitStage, hook: Hook) -> None:
    """The hook may run twice: see `exit_before_other_handlers`."""
    _exit_hooks[stage].append(hook)


def exit_before_other_handlers() -> None:
    """Also runs the exit hooks ahead of every handler registered so far, such as an exporter's shutdown."""
    atexit.unregister(_run_exit_hooks_early)
    atexit.register(_run_exit_hooks_early)


class EndsWhenDropped:
    """For an object that holds something open, and that its user may drop without closing."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a child's copy. What it holds is the parent's to end."""
        return self._pid != os.getpid()

    def dropped(self) -> None:
        """Runs in the garbage collector, so it must take no lock: see `run_outside_finalizer`."""
        raise NotImplementedError

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Bound as a default, since late in shutdown this module's globals are `None`.
        if not is_finalizing() and not self.is_inherited:
            self.dropped()


def run_outside_finalizer(job: Hook) -> None:
    """Runs `job` on a thread of its own. The collector can interrupt a thread that holds a lock that `job` needs."""
    if sys.is_finalizing():
        return
    finished = _thread.allocate_lock()
    finished.acquire()

    def run_job() -> None:
        try:
            job()
        finally:
            finished.release()

    try:
        _thread.start_new_thread(run_job, ())
    except RuntimeError:  # the interpreter is exiting
        return
    finished.acquire(timeout=_FINALIZER_TIMEOUT_S)


def _pause_for_fork() -> None:
    for pause, _ in reversed(_fork_hooks):
        pause()


def _resume_after_fork() -> None:
    for _, resume in _fork_hooks:
        resume()


def _resume_in_child() -> None:
    _resume_after_fork()
    for owner in list(_owners_to_reset):
        owner.after_fork()


def _run_exit_hooks() -> None:
    for hooks in _exit_hooks.values():
        for hook in hooks:
            hook()


def _run_exit_hooks_early() -> None:
    _run_exit_hooks()


atexit.register(_run_exit_hooks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_in_child)


class OpenCalls(EndsWhenDropped):
    """Holds calls open for its owner to read, and ends them if the owner drops it or the program exits."""

    def __init__(self) -> None:
        super().__init__()
        _end_before_exporters()
        _open_calls.add(self)

    def abandon_calls(self) -> None:
        """Ends as abandoned the calls that have not ended."""
        raise NotImplementedError

    def dropped(self) -> None:
        run_outside_finalizer(self.abandon_calls)


_open_calls: weakref.WeakSet[OpenCalls] = weakref.WeakSet()
_end_before_exporters = cache(exit_before_other_handlers)


def _abandon_all_calls() -> None:
    for calls in list(_open_calls):
        if not calls.is_inherited:
            calls.abandon_calls()


at_exit("end_calls", _abandon_all_calls)
