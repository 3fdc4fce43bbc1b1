"""The error for a call that its budgets cannot cover, and the notice for a call that lacks a budget's tag.

An error's text may reach a tenant, so it has no amount and no address. Those go to its attributes, a note and the log.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

from reasoning_guard.budgets.lease import Shortfall, get_account
from reasoning_guard.causes import BudgetCause
from reasoning_guard.errors import BudgetExceededError
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import Change
from reasoning_guard.stores.accounts import NANOS_PER_USD, Account, get_current_period, get_period_unit
from reasoning_guard.telemetry.logs import log


def get_reset_time(account: Account) -> datetime:
    return datetime.fromtimestamp(get_current_period(get_period_unit(account.period)).end, UTC)


def list_missing_tags(context: RouteContext, tags: Mapping[str, str]) -> list[Change]:
    """Return a notice for each budget whose `each` is not in `tags`."""
    notices = []
    for budget in context.route.budgets:
        if budget.each and budget.each not in tags:
            message = (
                f"the call has no tag {budget.each!r} (its tags: {', '.join(tags) or 'none'}), so budget "
                f"{budget.name!r} charges the account that all such calls share. "
                f"To refuse them, call budgets.set_limit({budget.name!r}, usd=0)"
            )
            notices.append(Change("tag_missing", budget.each, None, None, message, applied=False))
    return notices


def build_shortfall_error(context: RouteContext, shortfall: Shortfall) -> BudgetExceededError:
    balance, account = shortfall.balance, shortfall.account
    limit, spent, reserved = (amount / NANOS_PER_USD for amount in (balance.limit, balance.spent, balance.reserved))
    message = "too little is left for this call."
    if balance.available + balance.reserved >= shortfall.required_amount:
        message += " It may fit once the calls in flight end."
    elif balance.limit < shortfall.required_amount:
        message += " Lower its cap, shorten its input or raise the limit."
    elif account:
        message += f" It resets at {get_reset_time(account):%Y-%m-%d %H:%M} UTC."
    detail = f"The call could cost ${shortfall.required_amount / NANOS_PER_USD:.6g}, "
    detail += f"but ${max(balance.available, 0) / NANOS_PER_USD:.6g} is left."
    detail += f" Of ${limit:g}{f' per {get_period_unit(account.period)}' if account else ''} ${spent:.4f} is spent"
    detail += f" and ${reserved:.4f} is reserved by calls in flight." if reserved else "."
    error = _build_logged_error(context, "budget_spent", account, message, detail)
    error.limit_usd, error.spent_usd, error.held_usd = limit, spent, reserved
    return error


def build_unpriced_error(context: RouteContext, tags: Mapping[str, str]) -> BudgetExceededError:
    model = context.target.model
    message = f"{model!r} has no known price, so the budget cannot be enforced."
    detail = (
        f'Under [models."{model}"], give it `prices = {{ input = 0.5, output = 2 }}` in dollars per million tokens, '
        "or a `like` that has a price."
    )
    account = next((get_account(budget, tags) for budget in context.route.budgets), None)
    return _build_logged_error(context, "budget_unpriced", account, message, detail)


def build_outage_error(context: RouteContext, tags: Mapping[str, str], outage: str) -> BudgetExceededError | None:
    """`None` if every budget lets the call go on."""
    strict_budget = next((budget for budget in context.route.budgets if budget.terms.on_store_down == "refuse"), None)
    message = "the store is down, so the budget cannot be enforced."
    detail = f'{outage}. Set on_store_down = "allow" in the budget to let calls go on without it.'
    return strict_budget and _build_logged_error(
        context, "store_down", get_account(strict_budget, tags), message, detail
    )


def build_shadow_error(context: RouteContext, account: Account, cause: BudgetCause) -> BudgetExceededError:
    return _build_logged_error(context, cause, account, "callers may need the money that this shadow would take.", "")


def build_error(route: str, cause: BudgetCause, account: Account | None, message: str) -> BudgetExceededError:
    """`account` is `None` for a scope's `max_usd`."""
    name = "the scope's max_usd"
    if account:
        name = f"budget {account.name!r}" + (f" for {account.key!r}" if account.key else "")
    error = BudgetExceededError(f"Route {route!r}, {name}: {message}")
    error.cause, error.budget = cause, account.name if account else "scope"
    if account:
        error.key, error.limit_usd = account.key or None, account.limit / NANOS_PER_USD
        error.resets_at = get_reset_time(account) if cause == "budget_spent" else None
    return error


def _build_logged_error(
    context: RouteContext, cause: BudgetCause, account: Account | None, message: str, detail: str
) -> BudgetExceededError:
    error = build_error(context.target.route, cause, account, message)
    if not context.target.is_shadow:
        error.add_note(detail)
        # Only a shortfall is specific to one account. An outage must not log a line for every tenant.
        log.write_once(
            (context.target.route, account, message) if cause == "budget_spent" else detail, f"{error} {detail}"
        )
    return error
