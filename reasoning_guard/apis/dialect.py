"""A server's facts, arranged for reading its responses quickly."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from reasoning_guard.apis.wire import Json
from reasoning_guard.registry.host_facts import Ending, Host, Scalar
from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds

UNFINISHED = "unfinished"
"""Stands for the finish reason of a stream that has not given one yet."""

_Tree = dict[str, tuple[str, "_Tree"]]


class Fields:
    """Finds many dotted paths in one walk, which leaves a branch as soon as the JSON lacks it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._tree: _Tree = {}
        for path in paths:
            *parents, last = path.split(".")
            tree = self._tree
            for step in parents:
                tree = tree.setdefault(step, ("", {}))[1]
            tree[last] = (path, tree.get(last, ("", {}))[1])

    def find(self, data: Json) -> dict[str, Any]:
        """The values that are there and not null, by path."""
        found: dict[str, Any] = {}
        _walk_tree(self._tree, data, found)
        return found


def _walk_tree(tree: _Tree, data: Json, found: dict[str, Any]) -> None:
    for key in filter(data.__contains__, tree):
        if (value := data[key]) is None:
            continue
        path, branches = tree[key]
        if path:
            found[path] = value
        if branches:
            inner = value[0] if type(value) is list and value else value
            if type(inner) is dict:
                _walk_tree(branches, inner, found)


class Dialect:
    def __init__(self, host: Host, *, marks_thinking: bool = True) -> None:
        """`marks_thinking` is false for a model that never leaves its thinking in the text."""
        self.host = host
        self.markers = host.thinking_markers if marks_thinking else {}
        self.summary_is_thinking = marks_thinking and not host.counts_reasoning
        """A server that cannot count reasoning does not summarize it either, though it may call it a summary."""
        self.openers = tuple(self.markers)
        self._endings: dict[str, Ending] = {word.lower(): ending for word, ending in host.finish_reasons.items()}
        self._endings[UNFINISHED] = "pending"
        self.budget_paths = tuple(filter(None, (host.thinking_budget, *host.thinking_budget_fields)))
        controls = (*host.thinking_off, *host.effort_fields, *self.budget_paths, *host.excludes_effort)
        self._controls = Fields(filter(None, (*controls, *host.thinking_budget_request, host.thinking_budget_message)))
        self._control_keys = frozenset(path.partition(".")[0] for path in controls)
        costs = [path for cost in host.reports_cost for path in (cost.field, cost.plus, cost.plus_when) if path]
        counts = [path for paths in host.usage_fields.values() for path in paths]
        self.billing = Fields([*counts, *costs, *host.fee_fields])
        amounts = [path for cost in host.reports_cost for path in (cost.field, cost.plus) if path]
        self.cost_keys = {path.split(".")[1] for path in amounts if path.startswith("usage.")}
        """The keys of `usage` that hold money."""

    def classify_ending(self, reason: object) -> Ending:
        """Some servers give no reason for a response that finished. One that is not known may mean anything."""
        return self._endings.get(_normalize_reason(reason), "stopped") if reason else "finished"

    def is_known_reason(self, reason: object) -> bool:
        return _normalize_reason(reason) in self._endings

    def read_controls(self, request: Json) -> tuple[tuple[str, Scalar], ...]:
        """Return the reasoning controls that `request` sets. A value that is an object or a list is just `True`."""
        if self._control_keys.isdisjoint(request) or not (found := self._controls.find(request)):
            return ()
        return tuple((path, value if isinstance(value, int | float | str) else True) for path, value in found.items())


def _normalize_reason(reason: object) -> str:
    return str(reason).partition(":")[0].strip().lower()


@cache
def get_common_dialect() -> Dialect:
    return Dialect(load_server_kinds()[COMPATIBLE])


def detect_kind_from_headers(header: Callable[[str], str | None]) -> str | None:
    return next(
        (name for name, kind in load_server_kinds().items() if _matches_patterns(kind.header_patterns, header)), None
    )


def detect_kind_from_response(response: Json) -> str | None:
    found = _get_pattern_fields().find(response)
    return next(
        (name for name, kind in load_server_kinds().items() if _matches_patterns(kind.response_patterns, found.get)),
        None,
    )


@cache
def _get_pattern_fields() -> Fields:
    return Fields(path for kind in load_server_kinds().values() for path in kind.response_patterns)


def _matches_patterns(patterns: dict[str, str], value_of: Callable[[str], object]) -> bool:
    values = ((value_of(name), pattern) for name, pattern in patterns.items())
    return any(value is not None and fnmatchcase(str(value), pattern) for value, pattern in values)
