"""`reasoning-guard check` and `reasoning-guard explain`."""

import json
import sys
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from reasoning_guard.cli.output import (
    OPENAI_URL,
    AsJson,
    BaseUrl,
    PolicyPath,
    StoreUrl,
    print_json,
    print_table,
    sanitize_text,
)
lazy from reasoning_guard.context import check_route_name
lazy from reasoning_guard.guard.preview import Previewer
lazy from reasoning_guard.policy.policy import Policy
lazy from reasoning_guard.policy.rules import Rules
lazy from reasoning_guard.registry.models import UNKNOWN, find_model
lazy from reasoning_guard.stores.status import read_status
lazy from reasoning_guard.text_files import read_text

_PROMPT_FIELDS = ("input", "messages", "instructions", "tools")
_LABELS = {"history": "history_count", "floor": "recommended_cap", "most_one_attempt_costs_usd": "max_attempt_cost_usd"}


def check_policy(
    file: Annotated[Path, typer.Argument(help="The policy file, in TOML.")], as_json: AsJson = False
) -> None:
    """Validate a policy, and show each route's rules and budgets.

    It warns about a model that the registry lacks, and about an effort that a model rejects. Exits with 1 if the
    policy is invalid.
    """
    policy = Policy.load(file)
    routes = {f"routes.{name}": policy.resolve_route(name) for name in policy.routes}
    tables = {"defaults": policy.defaults} | {name: route.rules for name, route in routes.items()}
    overrides = {name: rules.model_dump(mode="json", exclude_defaults=True) for name, rules in tables.items()}
    warnings = [f"{name}: {warning}" for name, rules in tables.items() for warning in _find_warnings(rules, policy)]
    global_names = {"defaults", *(name for name, budget in policy.budgets.items() if budget.routes is None)}
    budgets = {"defaults": [str(budget) for name, budget in policy.all_budgets.items() if name in global_names]}
    # A budget can name a route that has no table.
    for name in (*policy.routes, *(pattern for budget in policy.budgets.values() for pattern in budget.routes or ())):
        budgets[f"routes.{name}"] = list(map(str, policy.resolve_route(name).budgets))
    needs_store = policy.has_budget()
    if as_json:
        print_json(
            {"valid": True, "rules": overrides, "budgets": budgets, "needs_store": needs_store, "warnings": warnings}
        )
        return
    rows = [
        (name, ", ".join(f"{k}={v}" for k, v in overrides.get(name, {}).items() if k != "budget"), ", ".join(names))
        for name, names in budgets.items()
    ]
    print_table(["table", "differs from the built-in defaults", "budgets"], rows)
    for warning in warnings:
        typer.echo(f"warning: {sanitize_text(warning)}")
    typer.echo("The policy is valid." + (" Its budgets need a store." if needs_store else ""))


def _find_warnings(rules: Rules, policy: Policy) -> Iterator[str]:
    stages = rules.vote.ladder if rules.vote else ()
    candidates = (rules.shadow and rules.shadow.candidates) or ()
    settings: list[Any] = [rules, *stages, *candidates]
    for setting in settings:
        name, effort = setting.model or rules.model, setting.effort
        model = find_model(name, [policy.models]) if name else None
        if model is UNKNOWN:
            yield f"{name!r} is not in the registry, so its requests are not validated"
        elif model and effort and (efforts := model.get_efforts("responses")) is not None and effort not in efforts:
            yield f"{name} does not accept the effort {effort!r}; it accepts {', '.join(efforts) or 'no effort'}"


def explain_request(
    request: Annotated[str, typer.Argument(help="A JSON file with the request body, or - for stdin.")],
    route: Annotated[str, typer.Option(help="The call's route.")] = "default",
    policy: PolicyPath = None,
    store: StoreUrl = None,
    base_url: BaseUrl = OPENAI_URL,
    as_json: AsJson = False,
) -> None:
    """Show what the guard would change in a request, and why.

    Nothing is sent. With --store, the cap is sized from the route's history. Exits with 1 if the guard would refuse
    the request.
    """
    check_route_name(route)
    read_status(store)  # raises for an unreachable store, which the preview would treat as empty
    preview = Previewer(policy, base_url=base_url, store=store).preview_request(_read_request(request), route=route)
    context, plan, refusal = preview.context, preview.plan, preview.plan.validation.refusal
    changes = (*plan.validation.changes, *plan.cap_changes)
    facts: dict[str, Any] = {
        "route": route,
        "policy_table": context.route.table or "defaults",
        "api": context.target.api,
        "server": context.host.kind,
        "model": context.target.model,
        "effort": plan.validation.effort,
        "history": preview.history_count,
        "floor": plan.estimate.recommended_cap if plan.estimate else None,
        "cap": plan.cap,
        "most_one_attempt_costs_usd": (cost := preview.max_cost_usd) and round(cost, 6),
        "budgets": ", ".join(map(str, context.route.budgets)) or None,
        "votes": context.rules.vote and context.rules.vote.n,
    }
    body = None if refusal else {key: value for key, value in preview.body.items() if key not in _PROMPT_FIELDS}
    if as_json:
        print_json({**facts, "changes": changes, "refusal": refusal and refusal._asdict(), "sends": body})
    else:
        print_table(["fact", "value"], [(_LABELS.get(key, key), value) for key, value in facts.items()])
        rows = [(change.cause, "yes" if change.applied else "no", change.message) for change in changes]
        print_table(["change", "applied", "reason"], rows or [("none", None, None)])
        typer.echo(sanitize_text(f"Refused: {refusal.message}" if refusal else f"Sends: {json.dumps(body)}"))
    raise typer.Exit(1 if refusal else 0)


def _read_request(path: str) -> dict[str, Any]:
    try:
        body = json.loads(read_text(cast(BufferedIOBase, sys.stdin.buffer) if path == "-" else path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        raise ValueError('the request must be a JSON object with a string "model".')
    return body
