"""A batch on disk: one SQLite file, so that each step is atomic. A backup must include its `-wal` file.

A line's index, from 1, is the column `place`. Round 1 sends every valid line, and round 2 repeats those that were
truncated or expired. A stage is the lines that are sent together, and a part is one batch on the server.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import from_json, to_json

from reasoning_guard.errors import BatchError
from reasoning_guard.private_files import create_private_directory, create_private_file

FORMAT = 1
ALLOWANCE_NOTE, OBSOLETE_FILES_NOTE = "allowance", "obsolete files"
"""These outlive a batch that is loaded again."""
_PAGE_ROWS = 500
_MAX_PAGE_BYTES = 8_000_000

_SCHEMA = f"""
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE inputs (place INTEGER PRIMARY KEY, number INTEGER NOT NULL, raw BLOB NOT NULL);
CREATE TABLE lines (place INTEGER PRIMARY KEY, custom_id TEXT NOT NULL UNIQUE, url TEXT, body BLOB);
-- One row for each time that a line is sent. With no `part`, it is pending and has no reservation.
-- `ticket` is a `PendingAttempt`, `reply` a line of the server's output, and `funding` a `PartReservation`.
CREATE TABLE sends (round INTEGER, place INTEGER, ticket TEXT NOT NULL, part INTEGER, PRIMARY KEY (round, place));
CREATE INDEX sends_by_part ON sends (part, place);
CREATE TABLE replies (round INTEGER, place INTEGER, reply BLOB NOT NULL, PRIMARY KEY (round, place));
CREATE TABLE parts (number INTEGER PRIMARY KEY, round INTEGER NOT NULL, url TEXT NOT NULL, lines INTEGER NOT NULL,
    file_id TEXT, asked_at REAL, batch_id TEXT, status TEXT, answered INTEGER NOT NULL DEFAULT 0,
    is_collected INTEGER NOT NULL DEFAULT 0, funding TEXT, cost_usd REAL, is_settled INTEGER NOT NULL DEFAULT 0);
-- `round` is that of the response which the caller gets.
CREATE TABLE results (place INTEGER PRIMARY KEY, round INTEGER, error TEXT, cost_usd REAL, report BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
"""


class BatchDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = sqlite3.connect(path / "batch.db", isolation_level=None, check_same_thread=False)
        try:
            version = self.db.execute("PRAGMA user_version").fetchone()[0]
            if not version:
                self.db.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA} COMMIT;")
        except sqlite3.DatabaseError as error:
            self.db.close()
            raise BatchError(f"{path / 'batch.db'} is not a batch database: {error}") from None
        if version > FORMAT:
            self.db.close()
            raise BatchError(f"{path} is in format {version}, and reasoning-guard supports format {FORMAT}.")

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.db:
            self.db.execute("BEGIN")
            yield

    def get_note(self, name: str) -> Any:
        row = self.db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return row and from_json(row[0])

    def set_note(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO notes VALUES (?, ?)", (name, to_json(value).decode()))

    def query_value(self, query: str, *values: object) -> Any:
        return self.db.execute(query, values).fetchone()[0]

    @contextmanager
    def create_temporary_file(self, name: str) -> Iterator[Path]:
        try:
            yield create_private_file(self.path / name)
        finally:
            (self.path / name).unlink(missing_ok=True)

    def iterate_rows(self, query: str, *values: object, after: int = 0) -> Iterator[Sequence[Any]]:
        """Read by pages, so the tables can change meanwhile. The query's first column must be `place`."""
        while True:
            page, size = [], 0
            with closing(
                self.db.execute(f"{query} AND place > ? ORDER BY place LIMIT {_PAGE_ROWS}", (*values, after))
            ) as rows:
                for row in rows:
                    page.append(row)
                    if (size := size + sum(len(cell) for cell in row if type(cell) is bytes)) > _MAX_PAGE_BYTES:
                        break
            if not page:
                return
            yield from page
            after = page[-1][0]


@contextmanager
def lock_directory(path: Path) -> Iterator[BatchDirectory]:
    """Only one process may run a batch. The lock is released if that process is killed."""
    create_private_directory(path)
    create_private_file(path / "batch.db")  # SQLite gives its journal the same mode
    try:  # the async client acquires and releases it in different threads
        lock = FileLock(path / "lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise BatchError(f"Another process is running the batch in {path}.") from None
    with lock, closing(BatchDirectory(path)) as directory:
        yield directory
