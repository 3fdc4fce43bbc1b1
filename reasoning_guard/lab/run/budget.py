"""Enforces a run's spending limit, including calls in flight and across a resume."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from threading import Lock

from reasoning_guard.lab.data.storage import Journal, read_journal
from reasoning_guard.lab.errors import LabError
from reasoning_guard.stores import ledger
from reasoning_guard.stores.accounts import NANOS_PER_USD, Balance, ReservationRequest

_UNLIMITED = 2**63


@dataclass(frozen=True, slots=True)
class Spend:
    usd: float | None
    output_tokens: int | None

    @classmethod
    def sum_parts(cls, parts: Sequence[Spend]) -> Spend:
        """A total is `None` if it is `None` in any part."""
        prices, lengths = [part.usd for part in parts], [part.output_tokens for part in parts]
        return cls(
            None if None in prices else sum(filter(None, prices)),
            None if None in lengths else sum(filter(None, lengths)),
        )

    def multiply_by(self, count: int) -> Spend:
        return Spend(self.usd and self.usd * count, self.output_tokens and self.output_tokens * count)


@dataclass(frozen=True, slots=True)
class SpendLimit:
    usd: float | None = None
    output_tokens: int | None = None

    def __post_init__(self) -> None:
        if any(limit is not None and not 0 < limit < inf for limit in (self.usd, self.output_tokens)):
            raise LabError("A spend limit must be a number above 0.")

    def check_enforceable(self, name: str, max_spend: Spend) -> None:
        """Raise `LabError` if the limit cannot be enforced, because `max_spend` is unknown."""
        if (self.usd or self.output_tokens) and max_spend.output_tokens is None:
            raise LabError(f"A spend limit needs a cap on {name}, as its maximum output is unknown: model@4000.")
        if self.usd and max_spend.usd is None:
            raise LabError(f"{name} has no known price. Give it one under [models] in a policy, or limit tokens.")


class RunBudget:
    """Journals a call's maximum cost before it is sent, and the difference when it ends.

    A call that was in flight when its process was killed may have been billed, so its maximum cost stays charged.
    """

    def __init__(self, path: Path, limit: SpendLimit) -> None:
        limits = _to_amounts(Spend(limit.usd, limit.output_tokens))
        self._rows = {unit: Balance(policy_limit=limits.get(unit, _UNLIMITED)) for unit in ("nanos", "tokens")}
        self._ledger, self._lock = ledger.Ledger(self._rows), Lock()
        for entry in read_journal(path, Spend):
            self._add_spend(entry)
        self._journal = Journal(path)

    @property
    def spent(self) -> Spend:
        return Spend(self._rows["nanos"].spent / NANOS_PER_USD or None, self._rows["tokens"].spent)

    def reserve_spend(self, max_spend: Spend) -> bool:
        """Charge `max_spend` if it is within both limits. Return whether it is."""
        amounts = dict.fromkeys(self._rows, 0) | _to_amounts(max_spend)
        with self._lock:
            if any(ReservationRequest(n, n).compute_grant([self._rows[unit]]) is None for unit, n in amounts.items()):
                return False
            self._journal.append_entry(max_spend)
            self._add_spend(max_spend)
            return True

    def settle_spend(self, max_spend: Spend, billed: Spend) -> None:
        """A part of `billed` that is unknown stays at its maximum cost."""
        usd = None if billed.usd is None else billed.usd - (max_spend.usd or 0)
        tokens = None if billed.output_tokens is None else billed.output_tokens - (max_spend.output_tokens or 0)
        with self._lock:
            self._journal.append_entry(difference := Spend(usd, tokens))
            self._add_spend(difference)

    def close(self) -> None:
        self._journal.close()

    def _add_spend(self, spend: Spend) -> None:
        for unit, amount in _to_amounts(spend).items():
            self._ledger.add_amounts([unit], amount)


def _to_amounts(spend: Spend) -> dict[str, int]:
    """Return the known parts, as integers."""
    amounts = {"nanos": spend.usd and spend.usd * NANOS_PER_USD, "tokens": spend.output_tokens}
    return {unit: round(amount) for unit, amount in amounts.items() if amount is not None}
