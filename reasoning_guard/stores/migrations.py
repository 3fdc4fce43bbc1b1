"""The tables of a SQLite store, and the migrations from formats 1 and 2. `lua/migrations.lua` migrates Redis."""

import sqlite3
import time
import uuid

from reasoning_guard.stores.accounts import Account, Balance
from reasoning_guard.stores.schema import (
    BALANCE_COLUMNS,
    FORMAT,
    ReservationRecord,
    UnsupportedFormatError,
    encode_reservation,
)
from reasoning_guard.stores.sqlite_ledger import SqliteRows
from reasoning_guard.stores.sqlite_totals import SqliteTotals

NAMESPACE_TABLES = {"lengths": "histories", "costs": "costs", "documents": "documents"}
_FORMAT_1_COSTS_SUFFIX = ',"","cost"]'
"""Format 1 stores a route's costs among the lengths, under a key with this suffix."""

_FORMAT_2_STATEMENTS = (
    "CREATE TABLE ledger (epoch TEXT NOT NULL, grace_end REAL NOT NULL)",
    f"CREATE TABLE accounts (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, {BALANCE_COLUMNS}) WITHOUT ROWID",
    "CREATE INDEX accounts_by_end ON accounts (keep_until)",
    "CREATE TABLE limits (who TEXT PRIMARY KEY, amount INTEGER NOT NULL, stamp INTEGER NOT NULL) WITHOUT ROWID",
    """CREATE TABLE workers (id TEXT PRIMARY KEY, serial INTEGER NOT NULL, heard REAL NOT NULL,
        lease_end REAL NOT NULL, has_lapsed INTEGER NOT NULL) WITHOUT ROWID""",
    "CREATE INDEX workers_by_lease ON workers (has_lapsed, lease_end)",
    "CREATE TABLE holds (worker TEXT, number INTEGER, hold TEXT NOT NULL, PRIMARY KEY (worker, number)) WITHOUT ROWID",
    """CREATE TABLE jobs (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, stage INTEGER NOT NULL,
        amount INTEGER NOT NULL, ticket TEXT NOT NULL)""",
    "CREATE INDEX jobs_by_end ON jobs (keep_until)",
)
_FORMAT_3_STATEMENTS = (
    """CREATE TABLE totals (id TEXT PRIMARY KEY, keep_until REAL NOT NULL, recorded INTEGER NOT NULL,
        missing INTEGER NOT NULL, restored INTEGER NOT NULL) WITHOUT ROWID""",
    "ALTER TABLE ledger ADD COLUMN unverified_hour TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE ledger ADD COLUMN marker TEXT",
    "UPDATE ledger SET marker = epoch",
    f"PRAGMA user_version = {FORMAT}",
)
_NAMESPACE_COLUMNS = "key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, lengths BLOB NOT NULL"


def check_format(db: sqlite3.Connection) -> int:
    """Return the file's format, which is 0 for a new file. Raise if it is newer than `FORMAT`."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise UnsupportedFormatError(found)
    return found


def has_table(db: sqlite3.Connection, table: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone())


def upgrade_schema(db: sqlite3.Connection) -> None:
    """Create or migrate the tables. A file in format 2 may lack `documents`."""
    if check_format(db) == FORMAT:
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        if (found := check_format(db)) == FORMAT:
            return
        if not found and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("the file holds another program's tables")
        for table in NAMESPACE_TABLES.values():
            db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({_NAMESPACE_COLUMNS})")
            db.execute(f"CREATE INDEX IF NOT EXISTS {table}_by_stamp ON {table} (stamp)")
        if found < 2:
            for statement in _FORMAT_2_STATEMENTS:
                db.execute(statement)
            db.execute("INSERT INTO ledger VALUES (?, 0)", (uuid.uuid4().hex,))
        for statement in _FORMAT_3_STATEMENTS:
            db.execute(statement)
        if found == 1:
            _migrate_format_1(db)
        SqliteTotals(db).recount_accounts()


def read_format_1(db: sqlite3.Connection) -> tuple[dict[str, Balance], list[tuple[str, float, ReservationRecord]]]:
    """Return the balances by account id, and each open reservation as (worker id, lease end, record)."""
    balances, records, now = {}, [], time.time()
    for name, period, limit, spent in db.execute("SELECT name, period, allowed, spent_by_departed FROM budgets"):
        balances[Account(period, name, "", limit).id] = Balance(spent=spent, policy_limit=limit)
    query = "SELECT name, period, worker, spent, reserved, estimate, lease_end FROM shares"
    for name, period, worker_id, spent, reserved, estimate, lease_end in db.execute(query):
        account_id = Account(period, name, "", 0).id
        if reserved > 0 and lease_end > now:
            balances[account_id] = balances[account_id].add_amounts(spent=spent, reserved=reserved)
            records.append((worker_id, lease_end, ReservationRecord([account_id], reserved, 0, reserved, 0, now)))
        else:
            balances[account_id] = balances[account_id].add_amounts(spent=spent + estimate)
    return balances, records


def _migrate_format_1(db: sqlite3.Connection) -> None:
    """Workers of format 1 cannot write to the new format, so their leases will expire."""
    (balances, records), rows = read_format_1(db), SqliteRows(db, {})
    db.execute("DROP TABLE shares")
    db.execute("DROP TABLE budgets")
    for account_id, balance in balances.items():
        rows[account_id] = balance
    rows.write_changes()
    for worker_id, lease_end, record in records:
        db.execute("INSERT INTO workers VALUES (?, 0, ?, ?, 0)", (worker_id, record.created_at, lease_end))
        db.execute("INSERT INTO holds VALUES (?, 0, ?)", (worker_id, encode_reservation(record)))
    for key, version, samples in db.execute("SELECT key, stamp, lengths FROM histories").fetchall():
        if key.endswith(_FORMAT_1_COSTS_SUFFIX):
            new_key = key.removesuffix(_FORMAT_1_COSTS_SUFFIX) + ',"cost"]'
            db.execute("INSERT INTO costs VALUES (?, ?, ?)", (new_key, version, samples))
            db.execute("DELETE FROM histories WHERE key = ?", (key,))
