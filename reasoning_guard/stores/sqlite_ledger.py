"""Applies one `LedgerBatch` inside a SQLite transaction: leases, recovery from data loss, and the ledger's rows."""

import sqlite3
import time
from collections.abc import Mapping

from reasoning_guard.stores import schema
from reasoning_guard.stores.accounts import SEPARATOR, Balance, get_current_period, get_retention_seconds
from reasoning_guard.stores.base import HEARTBEAT_MARGIN_SECONDS, WORKER_RETENTION_SECONDS, BatchResult, LedgerBatch
from reasoning_guard.stores.entries import JobLookup, JobUpdate, Reservation
from reasoning_guard.stores.ledger import Job, Ledger
from reasoning_guard.stores.schema import BALANCE_COLUMNS, JOB_CLAIMED, JOB_OPEN, ReservationRecord
from reasoning_guard.stores.sqlite_totals import SqliteTotals

_MAX_DELETED_ROWS = 1000


class SqliteRows:
    """Balances by account id, cached for one transaction. A new account gets its limit from `limits`."""

    def __init__(self, db: sqlite3.Connection, limits: Mapping[str, int]) -> None:
        self._db, self._limits = db, limits
        self._cache: dict[str, Balance] = {}
        self._original_spent: dict[str, int] = {}
        """Of each changed account."""

    def __getitem__(self, account_id: str) -> Balance:
        if account_id not in self._cache:
            row = self._db.execute(f"SELECT {BALANCE_COLUMNS} FROM accounts WHERE id = ?", (account_id,)).fetchone()
            row = row or schema.encode_balance(Balance(policy_limit=self._limits.get(account_id, 0)))
            _, owner = schema.split_account_id(account_id)
            override = self._db.execute("SELECT amount, stamp FROM limits WHERE who = ?", (owner,)).fetchone()
            self._cache[account_id] = schema.decode_balance(row + (override or ()))
        return self._cache[account_id]

    def __setitem__(self, account_id: str, balance: Balance) -> None:
        if balance.limit_version != self[account_id].limit_version:
            _, owner = schema.split_account_id(account_id)
            self._db.execute("REPLACE INTO limits VALUES (?, ?, ?)", (owner, *schema.encode_override(balance)))
        self._original_spent.setdefault(account_id, self._cache[account_id].spent)
        self._cache[account_id] = balance

    def set_lost_amount(self, account_id: str, lost: int) -> None:
        """`lost` is derived from the totals, and is not stored with the account."""
        if lost:
            self._cache[account_id] = self[account_id]._replace(lost=lost)

    def write_changes(self) -> None:
        for account_id, original_spent in self._original_spent.items():
            if change := self._cache[account_id].spent - original_spent:
                SqliteTotals(self._db).add_amounts(schema.get_total_id(account_id), recorded=change)
            expires_at = time.time() + get_retention_seconds(schema.split_account_id(account_id)[0])
            self._db.execute(
                f"INSERT INTO accounts (id, keep_until, {BALANCE_COLUMNS}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) "
                f"ON CONFLICT (id) DO UPDATE SET ({BALANCE_COLUMNS}) = (?3, ?4, ?5, ?6, ?7, ?8, ?9)",
                (account_id, expires_at, *schema.encode_balance(self._cache[account_id])),
            )
        self._original_spent.clear()


class BatchTransaction:
    def __init__(self, db: sqlite3.Connection, batch: LedgerBatch) -> None:
        self._db, self._batch, self._now = db, batch, time.time()
        self._rows = SqliteRows(db, batch.limits)
        self._ledger, self._totals = Ledger(self._rows), SqliteTotals(db)

    def apply_batch(self, *, was_replaced: bool) -> BatchResult:
        db, batch, now = self._db, self._batch, self._now
        epoch, grace_end = db.execute("SELECT epoch, grace_end FROM ledger").fetchone()
        worker = db.execute("SELECT serial, heard, has_lapsed FROM workers WHERE id = ?", (batch.worker_id,)).fetchone()
        last_sequence, last_heartbeat, has_expired = worker or (0, now, False)
        if has_other_epoch := batch.epoch not in ("", epoch):
            db.execute("UPDATE ledger SET unverified_hour = ?", (batch.unverified_hour,))
        if was_replaced:  # The previous file's WAL can leave recent totals and sequences beside outdated accounts.
            self._totals.recount_accounts()
        has_lost_data = has_other_epoch or was_replaced or last_sequence < batch.acknowledged_sequence
        if has_lost_data or batch.lost_balances:
            grace_end = max(grace_end, now + batch.grace_seconds / (1 if has_lost_data else 3))
            db.execute("UPDATE ledger SET grace_end = ?", (grace_end,))
        is_recovering = now < grace_end <= now + batch.grace_seconds  # The upper bound allows for a clock step.
        is_new = batch.sequence > last_sequence

        if has_expired:
            self._charge_reservations(batch.worker_id, last_heartbeat, sign=-1)
        row = (batch.worker_id, max(last_sequence, batch.sequence), now, now + batch.lease_seconds)
        db.execute("REPLACE INTO workers VALUES (?, ?, ?, ?, 0)", row)
        if is_new:
            self._apply_writes(epoch)
        expired_worker_count = self._expire_leases()
        (unverified_hour,) = db.execute("SELECT unverified_hour FROM ledger").fetchone()
        account_ids = list(batch.limits)
        if batch.is_heartbeat:
            self._delete_expired_rows()
            current_totals = self._totals.read_missing_amounts(get_current_period("hour").label)
            account_ids += [total_id + SEPARATOR for total_id in current_totals]
        for account_id in account_ids:
            self._rows.set_lost_amount(account_id, self._totals.read_lost_amount(account_id, unverified_hour))
        amounts: list[int | None] = [None] * len(batch.reservations)
        if is_new and not is_recovering:
            for adjustment in batch.adjustments:
                self._ledger.adjust_limit(adjustment.account.id, adjustment)
            amounts = [self._reserve_amount(reservation) for reservation in batch.reservations]
        jobs = [self._look_up_job(lookup) for lookup in batch.job_lookups]
        balances = {account_id: self._rows[account_id] for account_id in account_ids}
        self._rows.write_changes()
        total_ids = {*map(schema.get_total_id, account_ids), *(total_id for total_id, _, _ in batch.lost_totals)}
        totals = {total_id: self._totals.read_known_amount(total_id) for total_id in total_ids}
        return BatchResult(
            epoch, has_lost_data, is_recovering, amounts, jobs, balances, expired_worker_count, totals, unverified_hour
        )

    def _apply_writes(self, epoch: str) -> None:
        batch = self._batch
        for total_id, known, known_epoch in batch.lost_totals:
            self._totals.restore_total(total_id, known, is_same_epoch=known_epoch == epoch)
        for account_id, balance, known_epoch in batch.lost_balances:
            restored = self._ledger.restore_balance(account_id, balance, is_same_epoch=known_epoch == epoch)
            self._totals.add_amounts(schema.get_total_id(account_id), missing=-restored)
        if batch.lost_reservations is not None:
            query = "SELECT number FROM holds WHERE worker = ?"
            for (reservation_id,) in self._db.execute(query, (batch.worker_id,)).fetchall():
                self._release_reservation(reservation_id)
            for reservation in batch.lost_reservations:
                record = self._insert_reservation(reservation, reservation.amount or 0)
                self._ledger.add_amounts(record.account_ids, 0, record.amount, record.extra)
        for account_id, cost in batch.costs:
            self._ledger.add_amounts([account_id], cost)
        for reservation_id in batch.released_ids:
            self._release_reservation(reservation_id)
        for update in batch.job_updates:
            self._update_job(update)
        if batch.should_resume:
            self._totals.clear_missing_amounts()
            self._db.execute("UPDATE ledger SET unverified_hour = ''")

    def _reserve_amount(self, reservation: Reservation) -> int | None:
        account_ids = [account.id for account in reservation.accounts]
        for account_id in account_ids:
            # Only a reservation sets `policy_limit`, because an idle worker may have an outdated policy.
            if (balance := self._rows[account_id]).policy_limit != (limit := self._batch.limits[account_id]):
                self._rows[account_id] = balance._replace(policy_limit=limit)
        if (amount := self._ledger.reserve_amount(account_ids, reservation.request)) is not None:
            self._insert_reservation(reservation, amount)
        return amount

    def _insert_reservation(self, reservation: Reservation, amount: int) -> ReservationRecord:
        request, account_ids = reservation.request, [account.id for account in reservation.accounts]
        extra = request.compute_extra(amount)
        record = ReservationRecord(account_ids, amount, extra, request.initial_cost, request.cost_per_second, self._now)
        row = (self._batch.worker_id, reservation.id, schema.encode_reservation(record))
        self._db.execute("INSERT INTO holds VALUES (?, ?, ?)", row)
        return record

    def _release_reservation(self, reservation_id: int) -> None:
        key = (self._batch.worker_id, reservation_id)
        if row := self._db.execute("SELECT hold FROM holds WHERE worker = ? AND number = ?", key).fetchone():
            self._db.execute("DELETE FROM holds WHERE worker = ? AND number = ?", key)
            record = schema.decode_reservation(row[0])
            self._ledger.add_amounts(record.account_ids, 0, -record.amount, -record.extra)

    def _read_job(self, job_id: str) -> Job | None:
        row = self._db.execute("SELECT stage, amount, ticket FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return Job(stage=row[0], amount=row[1], payload=row[2]) if row else None

    def _update_job(self, update: JobUpdate) -> None:
        account_ids = [account.id for account in update.accounts]
        if job := self._ledger.update_job(account_ids, self._read_job(update.job_id), update):
            row = (update.job_id, self._now + update.retention_seconds, job.stage, job.amount, job.payload)
            self._db.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", row)

    def _look_up_job(self, lookup: JobLookup) -> tuple[str | None, bool]:
        job = self._read_job(lookup.job_id)
        if job and lookup.should_claim and job.stage == JOB_OPEN:
            self._db.execute("UPDATE jobs SET stage = ? WHERE id = ?", (JOB_CLAIMED, lookup.job_id))
        return (job.payload, job.stage != JOB_OPEN) if job else (None, False)

    def _expire_leases(self) -> int:
        query, worker_count = "SELECT id, heard FROM workers WHERE has_lapsed = 0 AND lease_end <= ? LIMIT 100", 0
        for worker_id, last_heartbeat in self._db.execute(query, (self._now,)).fetchall():
            worker_count += self._charge_reservations(worker_id, last_heartbeat, sign=1)
            self._db.execute("UPDATE workers SET has_lapsed = 1 WHERE id = ?", (worker_id,))
        return worker_count

    def _charge_reservations(self, worker_id: str, last_heartbeat: float, *, sign: int) -> bool:
        """Replace a worker's reservations with their estimated cost, or revert that if `sign` is -1. Return if any."""
        rows = self._db.execute("SELECT hold FROM holds WHERE worker = ?", (worker_id,)).fetchall()
        for record in (schema.decode_reservation(text) for (text,) in rows):
            seconds = max(last_heartbeat + HEARTBEAT_MARGIN_SECONDS - record.created_at, 0)
            cost = min(record.amount, record.initial_cost + int(record.cost_per_second * seconds))
            self._ledger.add_amounts(record.account_ids, sign * cost, -sign * record.amount, -sign * record.extra)
        return bool(rows)

    def _delete_expired_rows(self) -> None:
        workers = "SELECT id FROM workers WHERE has_lapsed = 1 AND lease_end < ? ORDER BY lease_end LIMIT ?"
        for table, column in (("holds", "worker"), ("workers", "id")):
            parameters = (self._now - WORKER_RETENTION_SECONDS, _MAX_DELETED_ROWS)
            self._db.execute(f"DELETE FROM {table} WHERE {column} IN ({workers})", parameters)
        for table in ("accounts", "totals", "jobs"):
            expired = f"SELECT id FROM {table} WHERE keep_until < ? LIMIT ?"
            self._db.execute(f"DELETE FROM {table} WHERE id IN ({expired})", (self._now, _MAX_DELETED_ROWS))
