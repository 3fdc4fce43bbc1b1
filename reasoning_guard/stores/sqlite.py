"""A store for one machine: a SQLite file."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from reasoning_guard import _lifecycle
from reasoning_guard.history import WINDOW
from reasoning_guard.stores import base
from reasoning_guard.stores.accounts import SEPARATOR, Balance, get_current_period
from reasoning_guard.stores.base import BatchResult, LedgerBatch, Namespace, SampleBatch
from reasoning_guard.stores.migrations import NAMESPACE_TABLES, check_format, has_table, read_format_1, upgrade_schema
from reasoning_guard.stores.sqlite_ledger import BatchTransaction, SqliteRows
from reasoning_guard.stores.sqlite_totals import SqliteTotals


class SqliteStore:
    def __init__(self, path: str, *, read_only: bool = False) -> None:
        self._path, self._is_read_only = path, read_only
        self._db: sqlite3.Connection | None = None
        self._file_identity: tuple[int, int] | None = None
        self._was_replaced = self._is_marker_checked = False
        self.lock = threading.RLock()
        with _fork_lock:
            _stores.add(self)

    def apply_batch(self, batch: LedgerBatch) -> BatchResult:
        def apply_rows(db: sqlite3.Connection) -> BatchResult:
            if not self._is_marker_checked:
                _check_marker(db, Path(f"{self._path}-marker"))
            was_replaced = self._was_replaced and bool(batch.epoch)
            return BatchTransaction(db, batch).apply_batch(was_replaced=was_replaced)

        result = self._run_transaction(apply_rows, is_write=True)
        self._was_replaced, self._is_marker_checked = False, True
        return result

    def read_losses(self, hour: str) -> tuple[str, dict[str, int]]:
        def read_rows(db: sqlite3.Connection) -> tuple[str, dict[str, int]]:
            if not has_table(db, "totals"):
                return "", {}
            (unverified_hour,) = db.execute("SELECT unverified_hour FROM ledger").fetchone()
            return unverified_hour, SqliteTotals(db).read_missing_amounts(hour)

        return self._run_transaction(read_rows, is_write=False)

    def read_balances(self, period: str) -> dict[str, Balance]:
        def read_rows(db: sqlite3.Connection) -> dict[str, Balance]:
            prefix, rows = period + SEPARATOR, SqliteRows(db, {})
            if check_format(db) == 1:
                return {key: balance for key, balance in read_format_1(db)[0].items() if key.startswith(prefix)}
            keys = db.execute("SELECT id FROM accounts WHERE id GLOB ?", (f"{prefix}*",))
            return {key: rows[key] for (key,) in keys}

        return self._run_transaction(read_rows, is_write=False)

    def sync_page(self, namespace: Namespace, batch: SampleBatch | None, cursor: int) -> list[tuple[str, bytes, int]]:
        def sync_rows(db: sqlite3.Connection) -> list[tuple[str, bytes, int]]:
            table = NAMESPACE_TABLES[namespace]
            if batch:
                values = {}
                for key, samples in batch.samples.items():
                    query = f"SELECT lengths FROM {table} WHERE key = ? AND stamp > ?"
                    (stored,) = db.execute(query, (key, _get_idle_version())).fetchone() or (b"",)
                    values[key] = (stored + samples)[-4 * WINDOW :]
                _write_values(db, table, values)
            elif self._is_read_only and not has_table(db, table):
                return []
            query = f"SELECT key, lengths, stamp FROM {table} WHERE stamp > ? ORDER BY stamp LIMIT ?"
            return db.execute(query, (max(cursor, _get_idle_version()), base.PAGE_SIZE)).fetchall()

        return self._run_transaction(sync_rows, is_write=batch is not None)

    def replace_document(self, key: str, value: bytes, expected_version: int) -> int | None:
        def replace_row(db: sqlite3.Connection) -> int | None:
            query = "SELECT 1 FROM documents WHERE key = ? AND stamp != ? AND stamp > ?"
            has_conflict = db.execute(query, (key, expected_version, _get_idle_version())).fetchone()
            return None if has_conflict else _write_values(db, "documents", {key: value})

        return self._run_transaction(replace_row, is_write=True)

    def close(self) -> None:
        with self.lock:
            db, self._db = self._db, None
            if db is not None:
                db.close()

    def _run_transaction[T](self, operation: Callable[[sqlite3.Connection], T], *, is_write: bool) -> T:
        # Polls, because the backoff of SQLite's busy handler lets busier workers starve this one.
        deadline = time.monotonic() + base.TIMEOUT_SECONDS
        while True:
            try:
                with self.lock:
                    with self._connect() as db:
                        db.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
                        check_format(db)
                        result = operation(db)
                    if is_write:
                        self._accept_modification()
                    return result
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise sqlite3.DatabaseError(
                        f"{error}. Restore {self._path}, or move it away with its -wal and -shm files"
                    ) from None
                if code == sqlite3.SQLITE_CANTOPEN:
                    raise sqlite3.OperationalError(f"{error} {self._path}") from None
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.001)

    def _connect(self) -> sqlite3.Connection:
        # An open connection does not detect that its file was replaced or overwritten.
        if self._db is not None and self._file_identity == self._identify_file():
            return self._db
        self.close()
        uri = f"{Path(self._path).as_uri()}?mode={'ro' if self._is_read_only else 'rwc'}"
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            if not self._is_read_only:
                upgrade_schema(db)
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            db.close()
            raise
        previous, self._file_identity = self._file_identity, self._identify_file()
        self._was_replaced |= bool(previous and self._file_identity and previous[0] != self._file_identity[0])
        self._db, self._is_marker_checked = db, False
        return db

    def _accept_modification(self) -> None:
        """This connection's own checkpoint changes the file's modification time, and needs no new connection."""
        identity = self._identify_file()
        if identity and self._file_identity and identity[0] == self._file_identity[0]:
            self._file_identity = identity

    def _identify_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _check_marker(db: sqlite3.Connection, path: Path) -> None:
    """The file at `path` identifies the ledger. It outlasts a database that is deleted or replaced by another."""
    if found := path.exists() and path.read_text("ascii", "replace"):
        hour = get_current_period("hour").label
        db.execute("UPDATE ledger SET marker = ?1, unverified_hour = ?2 WHERE marker != ?1", (found, hour))
    else:
        path.write_text(db.execute("SELECT marker FROM ledger").fetchone()[0], "ascii")


def _get_idle_version() -> int:
    """Rows at or below this version have expired."""
    return time.time_ns() // 1000 - base.IDLE_SECONDS * 10**6


def _write_values(db: sqlite3.Connection, table: str, values: dict[str, bytes]) -> int:
    """Write `values`, delete idle and surplus rows, and return the first new version."""
    latest: int = db.execute(f"SELECT max(stamp) FROM {table}").fetchone()[0] or 0
    first_version = max(time.time_ns() // 1000, latest + 1)
    for version, (key, value) in enumerate(values.items(), first_version):
        db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", (key, version, value))
    surplus = db.execute(f"SELECT stamp FROM {table} ORDER BY stamp DESC LIMIT 1 OFFSET ?", (base.MAX_HISTORIES,))
    db.execute(f"DELETE FROM {table} WHERE stamp <= ?", (max([_get_idle_version(), *(surplus.fetchone() or ())]),))
    return first_version


# A child that inherits a connection assumes that it holds the parent's file locks, even on connections that it
# opens later. So every connection is closed before a fork, and each process reopens its own.
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_paused_stores: list[SqliteStore] = []
_fork_lock = threading.RLock()


def _pause_stores() -> None:
    _fork_lock.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _paused_stores.append(store)
        store.close()


def _resume_stores() -> None:
    while _paused_stores:
        _paused_stores.pop().lock.release()
    _fork_lock.release()


_lifecycle.around_fork(pause=_pause_stores, resume=_resume_stores)
