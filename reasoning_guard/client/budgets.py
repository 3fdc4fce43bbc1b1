"""`client.budgets`, for the sync and the async client."""

from collections.abc import Callable

from reasoning_guard.budgets.control import BudgetBalance, apply_adjustment, find_account
from reasoning_guard.budgets.scopes import validate_usd
from reasoning_guard.guard.guard import Guard
from reasoning_guard.stores.accounts import UNSET, to_nanos
from reasoning_guard.stores.entries import Adjustment


class Budgets[T]:
    """`key` is a value of the budget's `each` tag. Every method returns the account's resulting balance."""

    def __init__(self, guard: Guard, run: Callable[[Callable[[], BudgetBalance]], T]) -> None:
        self._guard, self._run = guard, run

    def get(self, budget: str, key: object = None) -> T:
        return self._adjust_account(budget, key)

    def set_limit(self, budget: str, key: object = None, *, usd: float | None) -> T:
        """Set the limit for this period and all later ones, on every worker. `None` reverts to the policy's limit."""
        return self._adjust_account(budget, key, limit=UNSET if usd is None else to_nanos(validate_usd(usd, "usd")))

    def credit(self, budget: str, key: object = None, *, usd: float) -> T:
        """Add `usd` to the limit for this period only. It may be negative."""
        magnitude = to_nanos(validate_usd(usd if isinstance(usd, bool | str | None) else abs(usd), "usd"))
        return self._adjust_account(budget, key, credit=-magnitude if usd < 0 else magnitude)

    def _adjust_account(self, budget: str, key: object, *, credit: int = 0, limit: int | None = None) -> T:
        def adjust_account() -> BudgetBalance:
            guard = self._guard
            if guard.has_files_to_read():
                guard.read_files()
            return apply_adjustment(guard.store, Adjustment(find_account(guard.policy, budget, key), credit, limit))

        return self._run(adjust_account)
