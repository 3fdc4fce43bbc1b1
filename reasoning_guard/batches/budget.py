"""Reads what a stage may spend, reserves it, and settles each part."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from reasoning_guard.batches.directory import BatchDirectory
from reasoning_guard.batches.loader import LINE_USD_NOTE, Origin, has_started
from reasoning_guard.budgets import errors
from reasoning_guard.budgets.lease import Shortfall, get_account
from reasoning_guard.budgets.scopes import ScopeLimits, Scopes, scope
from reasoning_guard.errors import BatchError, BudgetExceededError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.pricing.cost import Quote
from reasoning_guard.stores.accounts import MAX_USD, NANOS_PER_USD, Account, Balance, ReservationRequest, to_nanos
from reasoning_guard.stores.entries import JobUpdate, Reservation, Settlement
from reasoning_guard.stores.schema import decode_account, encode_account

_MAX_ACCOUNT_SHARE = 0.5
"""Of what an account has available. A stage can hold it for a day, so the rest is left for live calls."""


class PartReservation(NamedTuple):
    """Stored in the column `parts.funding`."""

    accounts: list[Account]
    amount: int

    @classmethod
    def from_json(cls, text: str) -> PartReservation:
        accounts, amount = from_json(text)
        return cls([decode_account(account) for account in accounts], amount)

    def to_json(self) -> str:
        return to_json([[encode_account(account) for account in self.accounts], self.amount]).decode()


class StageBudget(NamedTuple):
    available_usd: float
    stage_usd: float
    """A stage exceeds this only if it has one line."""
    extra_usd: float
    """For caps above the minimum. It leaves enough for the lines that have not been sent."""
    lowest_balance: Shortfall | None
    tags: dict[str, str]

    def require_quote(self, plan: AttemptPlan, quote: Quote | None) -> Quote:
        if quote is None:
            raise errors.build_unpriced_error(plan.context, self.tags)
        return quote

    def build_error(self, context: RouteContext, required_usd: float) -> BudgetExceededError:
        assert self.lowest_balance is not None
        return errors.build_shortfall_error(
            context, self.lowest_balance._replace(required_amount=to_nanos(required_usd))
        )


_MAX_PART_SECONDS = 2 * 86_400
_scope_reservations: dict[str, ScopeLimits] = {}
"""By job ID. Each outlives a call with `wait=False`, and any client of this process may settle it."""


class BatchBudget:
    def __init__(self, directory: BatchDirectory, guard: Guard, origin: Origin, scopes: Scopes) -> None:
        self._directory, self._guard, self._origin, self._scopes = directory, guard, origin, scopes
        self._db, self._ledger = directory.db, guard.store.ledger

    @property
    def is_enforced(self) -> bool:
        return any(reservation.accounts or reservation.amount for reservation in self._read_reservations("1"))

    def read_stage_budget(self, context: RouteContext, round_number: int) -> StageBudget | None:
        """Return `None` if nothing limits the cost. A batch whose lines' own caps do not all fit is not started."""
        accounts, limits = self._get_accounts(context), self._build_limits()
        if context.is_observing or not (accounts or limits):
            return None
        balances: list[Shortfall] = []
        if limits and isinstance(lowest := limits.reserve_amount(_build_request(to_nanos(MAX_USD) + 1)), Balance):
            balances.append(Shortfall(lowest, 0, None))
        if accounts:
            query = self._reserve_in_accounts(context, accounts, 0)
            if not query.outage:
                balances += map(Shortfall, query.balances, [0] * len(accounts), accounts, strict=True)
                if query.amount is not None:
                    self._ledger.submit_entry(Settlement(query.accounts, 0, query))
        lowest_balance = min(balances, key=lambda each: each.balance.available, default=None)
        available_usd = lowest_balance.balance.available / NANOS_PER_USD if lowest_balance else math.inf
        shares = (each.balance.available * (_MAX_ACCOUNT_SHARE if each.account else 1) for each in balances)
        stage_usd = max(min(shares, default=math.inf) / NANOS_PER_USD, 0)
        unsent_count = self._directory.query_value("SELECT count(*) FROM sends WHERE round = 1 AND part IS NULL")
        unsent_usd = unsent_count * (self._directory.get_note(LINE_USD_NOTE) or 0)
        surplus_usd = max(available_usd - unsent_usd, 0)
        if round_number > 1:
            return StageBudget(surplus_usd, min(stage_usd, surplus_usd), surplus_usd, lowest_balance, self._origin.tags)
        budget = StageBudget(available_usd, stage_usd, surplus_usd / 2, lowest_balance, self._origin.tags)
        if unsent_usd > available_usd and not has_started(self._directory):
            raise budget.build_error(context, unsent_usd)
        return budget

    def reserve_stage(self, context: RouteContext, assign_parts: Callable[[], dict[int, float]]) -> None:
        """Store the parts with their reservations, or raise `BudgetExceededError` and store none."""
        accounts, limits, reservation = self._get_accounts(context), self._build_limits(), None
        try:
            with self._directory.transaction():
                amounts = {part: to_nanos(usd) for part, usd in assign_parts().items()}
                if amount := sum(amounts.values()):
                    if limits and isinstance(lowest := limits.reserve_amount(_build_request(amount)), Balance):
                        raise errors.build_shortfall_error(context, Shortfall(lowest, amount, None))
                    reservation = self._reserve_in_accounts(context, accounts, amount) if accounts else None
                    if reservation and reservation.amount is None and not reservation.outage:
                        raise errors.build_shortfall_error(context, Shortfall.from_reservation(reservation))
                for part, amount in amounts.items():
                    row = (PartReservation(accounts, amount).to_json(), part)
                    self._db.execute("UPDATE parts SET funding = ? WHERE number = ?", row)
            self.restore_reservations(replaced=reservation if reservation and not reservation.outage else None)
        finally:
            limits.settle_cost(0)

    def restore_reservations(self, *, replaced: Reservation | None = None) -> None:
        """Record each unsettled part's reservation in the ledger and in the scopes. It is idempotent."""
        updates = []
        query = """SELECT number, funding, (SELECT ticket FROM sends WHERE part = number)
            FROM parts WHERE cost_usd IS NULL"""
        for part, reservation_json, attempt_json in self._db.execute(query).fetchall():
            job_id, (accounts, amount) = (
                format_job_id(self._origin.name, part),
                PartReservation.from_json(reservation_json),
            )
            if job_id not in _scope_reservations and (limits := _force_reservation(self._scopes, amount)):
                _scope_reservations[job_id] = limits
            if accounts:
                payload = to_json([reservation_json, attempt_json]).decode()  # for `settle_orphans`
                update = JobUpdate(job_id, tuple(accounts), amount, payload, restore_seconds=_MAX_PART_SECONDS)
                self._ledger.submit_entry(update)
                updates.append(update)
        if replaced:
            self._ledger.submit_entry(Settlement(replaced.accounts, 0, replaced))
        for update in updates:
            self._ledger.wait_for_entry(update)

    def settle_part(self, part: int) -> None:
        """Replace the part's reservation with its cost. It is idempotent."""
        cost = to_nanos(self._directory.query_value("SELECT cost_usd FROM parts WHERE number = ?", part))
        job_id, (reservation,) = format_job_id(self._origin.name, part), self._read_reservations(f"number = {part}")
        if reservation.accounts:
            commit_cost(self._guard, job_id, reservation.accounts, cost)
        if limits := _scope_reservations.pop(job_id, None):
            limits.settle_cost(cost)

    def _read_reservations(self, condition: str) -> list[PartReservation]:
        rows = self._db.execute(f"SELECT funding FROM parts WHERE {condition}")
        return [PartReservation.from_json(text) for (text,) in rows]

    def _get_accounts(self, context: RouteContext) -> list[Account]:
        budgets = () if context.rules.mode == "off" else context.route.budgets
        return [get_account(budget, self._origin.tags) for budget in budgets]

    def _build_limits(self) -> ScopeLimits:
        """Of this call's scopes and of the `max_usd` that the batch began under. No part is running."""
        original_scope = scope(max_usd=self._origin.max_usd)
        ScopeLimits([original_scope]).settle_cost(
            to_nanos(self._directory.query_value("SELECT total(cost_usd) FROM parts"))
        )
        return ScopeLimits((*self._scopes, original_scope))

    def _reserve_in_accounts(self, context: RouteContext, accounts: list[Account], amount: int) -> Reservation:
        """After an outage it is cancelled, and raises unless the budgets allow that."""
        self._ledger.submit_entry(reservation := Reservation(tuple(accounts), _build_request(amount)))
        self._ledger.wait_for_entry(reservation)
        if reservation.outage:
            self._ledger.submit_entry(Settlement(reservation.accounts, 0, reservation))
            if error := errors.build_outage_error(context, self._origin.tags, reservation.outage):
                raise error
        return reservation


def format_job_id(batch_name: str, part: int | str) -> str:
    """Its spelling is stored in the ledger."""
    return f"batch {batch_name} {part}"


def commit_cost(guard: Guard, job_id: str, accounts: Sequence[Account], cost: int) -> None:
    guard.store.ledger.submit_entry(update := JobUpdate(job_id, tuple(accounts), cost=cost))
    guard.store.ledger.wait_for_entry(update)
    if update.outage:
        raise BatchError(f"The batch's cost could not be recorded. Resume it when the store is back. {update.outage}")


def _build_request(amount: int) -> ReservationRequest:
    """Nothing has been sent yet, so it has no `initial_cost` for a process that dies."""
    return ReservationRequest(amount, amount, amount)


def _force_reservation(scopes: Sequence[scope], amount: int) -> ScopeLimits:
    limits = ScopeLimits(scopes)
    limits.resize_reservation(amount, _build_request(amount))
    return limits
