"""What a route's reasoning rules send to each kind of server, found by planning a request as a call would."""

from collections.abc import Iterator

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.policy.policy import Policy
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.context import compile_context
from reasoning_guard.preflight.reasoning import STREAM
from reasoning_guard.preflight.validation import validate_request
from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds
from reasoning_guard.reports import Target

RULES = {"effort": "low", "max_reasoning_tokens": 2000}
COLUMNS = ["Server", *(f"`{key}`" for key in RULES)]


def describe_request(kind: str, rule: dict[str, object]) -> str:
    policy = Policy.load({"defaults": rule, "models": {"m": {"reasoning": True}}})
    target = Target("default", "server.test", "chat", "m")
    context = compile_context(target, policy, policy.resolve_route("default"), CapabilityOverride(), kind)
    validation = validate_request(context, RequestKey("m"))
    if STREAM in validation.control.controls:
        return "Enforced by the guard"
    if validation.control.edits:
        return "Sent as a budget"
    return "Sent as written" if validation.edits.efforts and context.has_levels else "No effect"


def generate_rows() -> Iterator[list[str]]:
    """Servers that are treated alike share a row."""
    names_by_cells: dict[tuple[str, ...], list[str]] = {}
    for kind in load_server_kinds():
        cells = tuple(describe_request(kind, {key: value}) for key, value in RULES.items())
        names_by_cells.setdefault(cells, []).append("unidentified" if kind == COMPATIBLE else f"`{kind}`")
    for cells, names in names_by_cells.items():
        yield [", ".join(names), *cells]
