"""A policy file that can be edited while it is in use. All clients of a process share its last good policy."""

import os
import time

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.errors import PolicyError
from reasoning_guard.policy.policy import Policy

BUDGET_REMOVAL_DELAY_S = 10.0
"""A half-written file can be valid, so one that lacks a budget must stay unchanged for this long."""
_WRITE_S = 0.05
"""A file that changed more recently than this may still be open for writing."""


class PolicyFile:
    policy: Policy | None = None
    _last_version: tuple[int, ...] | None = None
    _pending: tuple[tuple[int, ...], float] | None = None
    """A version that removes a budget, and when it takes effect."""

    def __init__(self, path: str) -> None:
        self.path = path

    def has_changed(self) -> bool:
        version = self._read_version()
        if self._pending and self._pending[0] == version:
            return time.monotonic() >= self._pending[1]
        return version != self._last_version

    def update_policy(self, *, may_have_budget: bool) -> None:
        """Read the file if it has changed. An invalid edit raises `PolicyError`, once if there is a good policy."""
        if self.policy is None and may_have_budget:
            self._wait_for_writer()
        elif self.policy is not None and not self.has_changed():
            return
        self._last_version = version = self._read_version()
        is_confirmed, self._pending = self._pending is not None and self._pending[0] == version, None
        policy = Policy.load(self.path)
        if not policy.model_fields_set and (self.policy or may_have_budget):
            raise PolicyError(f"{self.path}: the file is empty. For a policy with no rules, write a [defaults] table.")
        removes_budget = self.policy and self.policy.all_budgets.keys() - policy.all_budgets.keys()
        if removes_budget and may_have_budget and not is_confirmed:
            self._pending = version, time.monotonic() + BUDGET_REMOVAL_DELAY_S
        else:
            self.policy = policy

    def _wait_for_writer(self) -> None:
        """The first read has no earlier policy to compare with."""
        if (version := self._read_version()) and 0 <= time.time() - version[-1] / 1e9 < _WRITE_S:
            time.sleep(_WRITE_S)

    def _read_version(self) -> tuple[int, ...]:
        try:
            stat = os.stat(self.path)
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns


_files: BoundedDict[str, PolicyFile] = BoundedDict(100)


def get_policy_file(path: str | os.PathLike[str]) -> PolicyFile:
    # Absolute, so that a later chdir does not lose it; not resolved, so that a swapped symlink is seen.
    absolute = os.path.abspath(path)
    return _files.get_or_add(absolute, lambda: PolicyFile(absolute))
