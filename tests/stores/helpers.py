import os
import sqlite3
import threading
import traceback
import warnings
from contextlib import closing

from reasoning_guard.history import HistoryKey
from reasoning_guard.stores.accounts import (
    NANOS_PER_USD,
    Account,
    ReservationRequest,
    StoreDown,
    get_current_period,
    to_nanos,
)
from reasoning_guard.stores.base import LedgerBatch
from reasoning_guard.stores.entries import Adjustment, Reservation, Settlement
from reasoning_guard.stores.state import State
from reasoning_guard.stores.status import read_status
from reasoning_guard.stores.sync_worker import flush_workers
from reasoning_guard.stores.urls import parse_url

KEY = HistoryKey("api.example", "triage", "model", "low")


def make_account(name="triage", usd=1.0, key=""):
    return Account(get_current_period("month").label, name, key, to_nanos(usd))


def make_reservation(usd, *accounts, max_usd=None, **fields):
    request = ReservationRequest(to_nanos(usd), to_nanos(max_usd or usd), **fields)
    return Reservation(accounts or (make_account(),), request)


def make_batch(worker_id, sequence, **fields):
    account = make_account()
    return LedgerBatch(worker_id, sequence, 0, "", 600, 0, {account.id: account.limit})._replace(**fields)


class RefusedError(Exception):
    """Its arguments are the dollars spent and reserved."""


class RecordingWatcher:
    def __init__(self):
        self.faults, self.is_up, self.budgets = [], None, {}

    def record_fault(self, part, error):
        self.faults.append((part, error))

    def record_store_status(self, *, up):
        self.is_up = up

    def record_budget_status(self, name, *, spent_usd, limit_usd):
        self.budgets[name] = (spent_usd, limit_usd)


class Worker(State):
    """Simulates one process, with its own thread and connection. Amounts are in dollars."""

    def __init__(self, url, *, has_budgets=False):
        super().__init__(parse_url(url), has_budgets=has_budgets)
        self.watcher = RecordingWatcher()
        self.reporter.add_watcher(self.watcher)
        if self.is_shared:
            assert self.ledger.first_sync_done.wait(30)

    def run_entry(self, entry):
        self.ledger.submit_entry(entry)
        self.ledger.wait_for_entry(entry)
        if entry.outage:
            raise StoreDown(entry.outage)
        return entry

    def reserve_usd(self, usd, *accounts, **fields):
        reservation = make_reservation(usd, *accounts, **fields)
        try:
            self.run_entry(reservation)
        except StoreDown:
            self.submit_settlement(reservation, 0)
            raise
        if reservation.amount is None:
            balance = reservation.balances[-1]
            raise RefusedError(balance.spent / NANOS_PER_USD, balance.reserved / NANOS_PER_USD)
        return reservation

    def submit_settlement(self, reservation, usd):
        self.ledger.submit_entry(settlement := Settlement(reservation.accounts, to_nanos(usd), reservation))
        return settlement

    def spend_usd(self, usd, *accounts):
        self.ledger.wait_for_entry(self.submit_settlement(self.reserve_usd(usd, *accounts), usd))

    def adjust_account(self, account=None, *, credit=0, limit=None):
        return self.run_entry(Adjustment(account or make_account(), to_nanos(credit), limit)).balance

    def get_totals(self, account=None):
        balance = self.adjust_account(account)
        return balance.spent / NANOS_PER_USD, balance.reserved / NANOS_PER_USD


def open_store(url):
    return closing(parse_url(url).open_store())


def read_totals(url, name=None):
    """Return the dollars spent and reserved in the budget `name`, or in the store's only budget."""
    budgets = [budget for budget in read_status(url).budgets if name in (None, budget.name)]
    return next(((budget.spent_usd, budget.reserved_usd) for budget in budgets), None)


def get_store_threads():
    return {thread for thread in threading.enumerate() if thread.name == "reasoning-guard-store"}


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def start_child(function):
    """Run `function` in a forked child. Return a function that waits for its exit code."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns about any fork with threads.
        pid = os.fork()
    if pid == 0:
        try:
            function()
            flush_workers()  # As the interpreter does at exit.
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_children(function, count):
    """Run `function(index)` in `count` concurrent children, and assert that all succeed."""
    waiters = [start_child(lambda index=index: function(index)) for index in range(count)]
    assert [wait() for wait in waiters] == [0] * count
