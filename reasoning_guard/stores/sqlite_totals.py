"""Each budget's total spend in a SQLite store. Comparing it with the accounts shows how much a data loss took."""

import sqlite3
import time

from reasoning_guard.stores.accounts import UNBOUNDED, get_retention_seconds
from reasoning_guard.stores.schema import get_total_id, split_account_id

_IN_CURRENT_PERIODS = " OR ".join(
    f"(id > substr(?1, 1, {length}) || char(31) AND id < substr(?1, 1, {length}) || char(32))" for length in (7, 10, 13)
)
"""`?1` is the label of an hour, whose prefixes are the labels of its month and its day."""


class SqliteTotals:
    """`recorded` is the sum of the accounts' `spent`. `missing` is what workers saw beyond that before a data loss."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add_amounts(self, total_id: str, *, recorded: int = 0, missing: int = 0, restored: int = 0) -> None:
        expires_at = time.time() + get_retention_seconds(split_account_id(total_id)[0])
        self._db.execute(
            "INSERT INTO totals VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) "
            "DO UPDATE SET recorded = recorded + ?3, missing = missing + ?4, restored = restored + ?5",
            (total_id, expires_at, recorded, missing, restored),
        )

    def _read_total(self, total_id: str) -> tuple[int, int, int]:
        query = "SELECT recorded, missing, restored FROM totals WHERE id = ?"
        return self._db.execute(query, (total_id,)).fetchone() or (0, 0, 0)

    def read_known_amount(self, total_id: str) -> int:
        recorded, missing, _ = self._read_total(total_id)
        return recorded + max(missing, 0)

    def read_lost_amount(self, account_id: str, unverified_hour: str) -> int:
        if split_account_id(account_id)[0] <= unverified_hour:
            return UNBOUNDED
        return max(self._read_total(get_total_id(account_id))[1], 0)

    def read_missing_amounts(self, hour: str) -> dict[str, int]:
        """By total id, for the periods that contain `hour`."""
        return dict(self._db.execute(f"SELECT id, missing FROM totals WHERE {_IN_CURRENT_PERIODS}", (hour,)))

    def restore_total(self, total_id: str, known: int, *, is_same_epoch: bool) -> None:
        """The restored amount is missing until the accounts that spent it are restored too."""
        recorded, missing, restored = self._read_total(total_id)
        amount = max(known - (recorded + missing if is_same_epoch else restored), 0)
        self.add_amounts(total_id, missing=amount, restored=amount)

    def clear_missing_amounts(self) -> None:
        self._db.execute("UPDATE totals SET missing = 0")

    def recount_accounts(self) -> None:
        self._db.execute("UPDATE totals SET recorded = 0")
        sums: dict[str, int] = {}
        for account_id, spent in self._db.execute("SELECT id, spent FROM accounts"):
            total_id = get_total_id(account_id)
            sums[total_id] = sums.get(total_id, 0) + spent
        for total_id, spent in sums.items():
            self.add_amounts(total_id, recorded=spent)
