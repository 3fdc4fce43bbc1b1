"""Refuses a `batches.create` that would bypass a budget. The guard never sees its lines, so it cannot price them."""

from reasoning_guard.apis.wire import as_object
from reasoning_guard.batches.lines import find_api
from reasoning_guard.budgets.errors import build_error
from reasoning_guard.budgets.lease import get_account
from reasoning_guard.budgets.scopes import ScopeLimits, Scopes
from reasoning_guard.guard.guard import Guard

_MESSAGE = (
    "batches.create has no known cost, so the limit cannot be enforced. "
    "Pass the lines to client.run_batch, or run `reasoning-guard batch FILE`."
)


def check_direct_batch(guard: Guard, route_name: str, scopes: Scopes, body: object) -> None:
    """Other endpoints, such as embeddings, pass: their live calls are not budgeted either."""
    if find_api(str(as_object(body).get("endpoint"))) is None:
        return
    if guard.has_files_to_read():
        guard.read_files()
    # Lines that name no route could match any table.
    for name in (route_name, *(guard.policy.matches if route_name == "default" else ())):
        route = guard.resolve_route(name)
        if route.rules.mode == "enforce" and (route.budgets or ScopeLimits(scopes)):
            account = get_account(route.budgets[0], {}) if route.budgets else None
            raise build_error(name, "budget_unpriced", account, _MESSAGE)
