"""The ledger's contract. `budget` covers every back end, `any_url` every store, and `url` the shared stores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime
from random import Random

import pytest

from reasoning_guard import scope
from reasoning_guard.budgets.scopes import ScopeLimits, get_remaining_usd
from reasoning_guard.lab.run.budget import RunBudget, Spend, SpendLimit
from reasoning_guard.stores.accounts import NANOS_PER_USD, UNSET, Balance, get_current_period, to_nanos
from reasoning_guard.stores.entries import JobLookup, JobUpdate
from reasoning_guard.stores.status import BudgetStatus, read_status
from tests.stores.conftest import SHARED_BACKENDS
from tests.stores.helpers import RefusedError, Worker, make_account, make_reservation


class StoreBudget:
    """Each adapter has a limit of $1. `reserve_usd` returns a function that settles, or `None` if refused."""

    def __init__(self, url):
        self.worker = Worker(url)

    def reserve_usd(self, usd):
        with suppress(RefusedError):
            reservation = self.worker.reserve_usd(usd)
            return lambda cost_usd: self.worker.submit_settlement(reservation, cost_usd)

    def get_spent_usd(self):
        return self.worker.get_totals()[0]


class ScopeBudget:
    def __init__(self):
        self.scopes = [scope(max_usd=5), scope(), scope(max_usd=1)]

    def reserve_usd(self, usd):
        limits = ScopeLimits(self.scopes)
        is_refused = isinstance(limits.reserve_amount(make_reservation(usd).request), Balance)
        return None if is_refused else lambda cost_usd: limits.settle_cost(to_nanos(cost_usd))

    def get_spent_usd(self):
        return round(5 - get_remaining_usd(self.scopes[:1]), 9)


class LabBudget(RunBudget):
    def reserve_usd(self, usd):
        is_granted = self.reserve_spend(max_spend := Spend(usd, 1))
        return (lambda cost_usd: self.settle_spend(max_spend, Spend(cost_usd, 1))) if is_granted else None

    def get_spent_usd(self):
        return self.spent.usd


@pytest.fixture(params=["memory", *SHARED_BACKENDS, "scope", "lab"])
def budget(request, create_url, tmp_path):
    if request.param == "lab":
        with closing(LabBudget(tmp_path / "spend.jsonl", SpendLimit(usd=1))) as ledger:
            yield ledger
    else:
        yield ScopeBudget() if request.param == "scope" else StoreBudget(create_url(request.param))


def test_a_reservation_counts_to_the_nano_dollar_until_it_is_settled(budget):
    settle = budget.reserve_usd(0.7)
    assert budget.reserve_usd(0.300000001) is None
    settle(0.25)
    assert budget.reserve_usd(0.750000001) is None
    budget.reserve_usd(0.75)(0.000000007)
    assert budget.get_spent_usd() == 0.250000007


def test_a_cost_above_its_reservation_is_charged_in_full(budget):
    budget.reserve_usd(0.5)(1.25)
    assert (budget.get_spent_usd(), budget.reserve_usd(0)) == (1.25, None)


def test_concurrent_reservations_do_not_exceed_the_limit(budget):
    with ThreadPoolExecutor(20) as pool:
        assert sum(map(bool, pool.map(budget.reserve_usd, [0.3] * 20))) == 3


def test_gauges_show_the_spend_of_accounts_without_a_key(any_url):
    worker = Worker(any_url)
    worker.spend_usd(0.25, make_account(), make_account("tenants", key="acme"))
    assert (worker.watcher.budgets, worker.watcher.is_up, worker.watcher.faults) == ({"triage": (0.25, 1)}, True, [])


def test_accounts_are_reserved_together_or_not_at_all(any_url):
    worker = Worker(any_url)
    company, acme = make_account("réports/{*}: x", 10), make_account("tenants", key="acme")
    worker.spend_usd(0.8, company, acme)
    with pytest.raises(RefusedError) as refusal:
        worker.reserve_usd(0.3, company, acme)
    assert refusal.value.args == (0.8, 0)
    worker.reserve_usd(0.3, company, make_account("tenants", key="globex"))
    assert [worker.get_totals(company), worker.get_totals(acme)] == [(0.8, 0.3), (0.8, 0)]


def test_a_request_gets_a_fraction_of_the_surplus_above_its_minimum(any_url):
    worker = Worker(any_url)
    first = worker.reserve_usd(0.2, max_usd=5, base_amount=to_nanos(0.2), uncontended_fraction=0.75)
    second = worker.reserve_usd(0.1, max_usd=5, uncontended_fraction=0.75)
    amounts = (first.amount, second.amount, worker.adjust_account().reserved_extra)
    assert [amount / NANOS_PER_USD for amount in amounts] == [0.8, 0.15, 0.75]


def test_a_limit_override_persists_and_a_credit_ends_with_its_period(any_url, set_clock):
    set_clock(datetime(2099, 12, 31, tzinfo=UTC))
    worker = Worker(any_url)
    worker.adjust_account(limit=to_nanos(3))
    assert worker.adjust_account(credit=2).limit == to_nanos(5)
    worker.spend_usd(5)
    set_clock(datetime(2100, 1, 1, tzinfo=UTC))
    assert (worker.adjust_account().limit, worker.get_totals()) == (to_nanos(3), (0, 0))
    assert worker.adjust_account(make_account(usd=7), limit=UNSET).limit == to_nanos(7)


def test_job_updates_are_idempotent_and_one_lookup_claims_the_job(any_url):
    worker, accounts = Worker(any_url), (make_account(),)

    def look_up_job(job_id, *, should_claim):
        lookup = worker.run_entry(JobLookup(job_id, should_claim))
        return lookup.payload, lookup.was_claimed

    for _ in range(2):
        worker.run_entry(JobUpdate("job", accounts, to_nanos(0.6), payload="settings"))
    assert worker.get_totals() == (0, 0.6)
    assert look_up_job("unknown", should_claim=True) == (None, False)
    lookups = [look_up_job("job", should_claim=should_claim) for should_claim in (False, True, True)]
    assert lookups == [("settings", False), ("settings", False), ("settings", True)]
    for cost in (to_nanos(0.25), to_nanos(0.25), None):
        worker.run_entry(JobUpdate("job", accounts, to_nanos(0.6), cost=cost))
    assert (worker.get_totals(), look_up_job("job", should_claim=False)) == ((0.25, 0), ("settings", True))


def test_a_shared_store_matches_memory_on_random_operations(url):
    def record_balances(worker):
        random, reservations, history = Random(3), [], []
        tenants = [make_account("tenants", 1, key) for key in "abc"]
        for _ in range(150):
            draw, accounts = random.random(), (make_account("all", 3), random.choice(tenants))
            if draw < 0.5:
                usd, fields = random.random() / 5, {"uncontended_fraction": 0.875, "base_amount": to_nanos(0.05)}
                with suppress(RefusedError):
                    reservations.append(worker.reserve_usd(usd, *accounts, max_usd=usd * 4, **fields))
            elif draw < 0.9 and reservations:
                worker.submit_settlement(reservations.pop(random.randrange(len(reservations))), random.random() / 20)
            else:
                limit = random.choice([None, UNSET, to_nanos(0.5)])
                worker.adjust_account(accounts[1], credit=random.random() / 10, limit=limit)
            for balance in map(worker.adjust_account, accounts):
                history.append((balance.spent, balance.reserved, balance.reserved_extra, balance.limit))
        return history

    assert record_balances(Worker(url)) == record_balances(Worker("memory://"))


def test_a_cost_is_charged_to_the_period_of_its_reservation(any_url, set_clock):
    set_clock(datetime(2099, 12, 31, 23, 59, tzinfo=UTC))
    worker = Worker(any_url)
    december_reservation = worker.reserve_usd(0.5)
    worker.spend_usd(0.5)
    set_clock(datetime(2100, 1, 1, tzinfo=UTC))
    worker.flush()
    assert worker.watcher.budgets["triage"] == (0, 1)
    worker.submit_settlement(december_reservation, 0.4)
    worker.submit_settlement(worker.reserve_usd(1), 0.2)
    worker.flush()
    assert worker.watcher.budgets["triage"] == (0.2, 1)

    set_clock(datetime(2099, 12, 31, 23, 59, 59, tzinfo=UTC))  # The clock steps back.
    assert worker.get_totals() == (0.9, 0)
    if worker.is_shared:
        assert read_status(any_url).budgets == [BudgetStatus("triage", "month", "2099-12", 0.9, 0, 1)]


def test_a_worker_whose_clock_is_years_behind_still_has_a_budget(any_url, set_clock):
    set_clock(datetime(2001, 1, 1, tzinfo=UTC))
    worker = Worker(any_url)
    worker.spend_usd(0.6)
    worker.flush()
    with pytest.raises(RefusedError):
        worker.reserve_usd(0.6)


@pytest.mark.parametrize(
    ("unit", "label", "start", "end"),
    [
        ("hour", "2028-02-28T22", (2, 28, 22), (2, 28, 23)),
        ("day", "2028-02-28", (2, 28), (2, 29)),
        ("month", "2028-02", (2, 1), (3, 1)),
    ],
)
def test_period_boundaries(unit, label, start, end, set_clock):
    set_clock(datetime(2028, 2, 28, 22, 59, 59, tzinfo=UTC))
    boundaries = [datetime(2028, *moment, tzinfo=UTC).timestamp() for moment in (start, end)]
    assert get_current_period(unit) == (label, *boundaries)


def test_a_watcher_that_raises_does_not_affect_the_ledger(any_url):
    worker = Worker(any_url)
    worker.reporter.add_watcher(object())
    worker.spend_usd(0.5)
    assert worker.get_totals() == (0.5, 0)
