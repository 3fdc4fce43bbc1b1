"""Reads and changes an account while the program runs."""

from dataclasses import dataclass
from datetime import datetime

from reasoning_guard.budgets.errors import get_reset_time
from reasoning_guard.budgets.lease import get_account
from reasoning_guard.budgets.scopes import format_tag_value
from reasoning_guard.errors import GuardError, PolicyError
from reasoning_guard.policy.error_messages import suggest_choices
from reasoning_guard.policy.policy import Policy
from reasoning_guard.stores.accounts import NANOS_PER_USD, Account, to_lost_usd
from reasoning_guard.stores.entries import Adjustment
from reasoning_guard.stores.state import State


@dataclass(frozen=True, slots=True)
class BudgetBalance:
    """One account in its current period, in dollars."""

    budget: str
    key: str | None
    limit: float
    """With `credit` added."""
    credit: float
    spent: float
    held: float
    """Reserved by calls in flight."""
    resets_at: datetime
    lost: float = 0.0
    """An upper bound on this account's spend that the store has lost. It is infinite if there is no bound."""

    @property
    def left(self) -> float:
        return max(self.limit - self.spent - self.held - self.lost, 0.0)


def apply_adjustment(state: State, adjustment: Adjustment) -> BudgetBalance:
    """Blocks on a shared store."""
    state.ledger.submit_entry(adjustment)
    was_rejected = adjustment.outage is not None
    state.ledger.wait_for_entry(adjustment)
    if adjustment.outage:
        may_be_applied = not was_rejected and (adjustment.credit or adjustment.limit is not None)
        raise GuardError(
            adjustment.outage
            + (". The change may still be applied: read the balance before retrying." if may_be_applied else "")
        )
    account, balance = adjustment.account, adjustment.balance
    return BudgetBalance(
        budget=account.name,
        key=account.key or None,
        limit=max(balance.limit, 0) / NANOS_PER_USD,
        credit=balance.credit / NANOS_PER_USD,
        spent=balance.spent / NANOS_PER_USD,
        held=balance.reserved / NANOS_PER_USD,
        resets_at=get_reset_time(account),
        lost=to_lost_usd(balance.lost),
    )


def find_account(policy: Policy, name: str, key: object) -> Account:
    if (budget := policy.all_budgets.get(name)) is None:
        raise PolicyError(
            f"The policy has no budget {name!r}. {suggest_choices(str(name), policy.all_budgets)}".strip()
        )
    value = format_tag_value(key)
    if value is not None and budget.each is None:
        raise ValueError(f"The budget {name!r} has no `each`, so it has one account and takes no key.")
    return get_account(budget, {budget.each: value} if budget.each and value else {})
