"""The operator's access to a store, with no client: reading its status, and resuming budgets after data loss."""

import json
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from reasoning_guard.history import HistoryKey
from reasoning_guard.stores.accounts import NANOS_PER_USD, RETENTION_SECONDS, SEPARATOR, StoreDown, get_current_period
from reasoning_guard.stores.base import PAGE_SIZE, LedgerBatch, Namespace, Store
from reasoning_guard.stores.namespaces import TOKEN_BUCKET_KEY
from reasoning_guard.stores.schema import decode_samples, split_account_id
from reasoning_guard.stores.urls import Address, parse_url


@dataclass(frozen=True, slots=True)
class BudgetStatus:
    name: str
    per: str
    period: str
    spent_usd: float
    reserved_usd: float
    limit_usd: float
    key: str | None = None


@dataclass(frozen=True, slots=True)
class Status:
    histories: dict[HistoryKey, tuple[int, ...]]
    """Lengths, oldest first, as `summarize` takes them: a negative one is a truncated response."""
    budgets: list[BudgetStatus]
    """The accounts used in the current hour, day or month."""
    documents: dict[str, bytes] = field(default_factory=dict)
    """The shadow studies."""
    lost_usd: dict[str, float] = field(default_factory=dict)
    """By budget, the spend that the store lost and no worker restored."""
    has_unknown_loss: bool = False
    """The store lost its ledger, and no worker knows what it held."""


def read_status(url: str | None) -> Status:
    """Raise `PolicyError` for an invalid URL, or `StoreDown`. A memory store is private, so its status is empty."""
    address = parse_url(url)
    return _use_store(address, _read_status, read_only=True) if address else Status({}, [])


def resume_budgets(url: str) -> Status:
    """Stop counting the spend that the store lost. Return the status from before that."""

    def resume(store: Store) -> Status:
        batch = LedgerBatch(uuid.uuid4().hex, 1, 0, "", lease_seconds=0, grace_seconds=0, limits={})
        store.apply_batch(batch)  # It records a loss that no worker has detected yet.
        status = _read_status(store)
        store.apply_batch(batch._replace(sequence=2, should_resume=True))
        return status

    address = parse_url(url)
    return _use_store(address, resume, read_only=False) if address else Status({}, [])


def _use_store[T](address: Address, operation: Callable[[Store], T], *, read_only: bool) -> T:
    try:
        with closing(address.open_store(read_only=read_only)) as store:
            return operation(store)
    except Exception as error:
        message = address.format_error(error)
    raise StoreDown(message)  # Outside the handler, so that the driver's error is not chained to it.


def _read_status(store: Store) -> Status:
    documents = _read_namespace(store, "documents")
    documents.pop(TOKEN_BUCKET_KEY, None)
    unverified_hour, missing_amounts = store.read_losses(get_current_period("hour").label)
    lost_usd = {
        split_account_id(key)[1]: amount / NANOS_PER_USD for key, amount in missing_amounts.items() if amount > 0
    }
    has_unknown_loss = get_current_period("month").label <= unverified_hour
    return Status(_read_histories(store), _read_budgets(store), documents, lost_usd, has_unknown_loss)


def _read_namespace(store: Store, namespace: Namespace) -> dict[str, bytes]:
    records = page = store.sync_page(namespace, None, 0)
    while len(page) == PAGE_SIZE:
        page = store.sync_page(namespace, None, page[-1][2])
        records += page
    return {key: value for key, value, _ in records}


def _read_histories(store: Store) -> dict[HistoryKey, tuple[int, ...]]:
    values = {HistoryKey(*json.loads(key)): value for key, value in _read_namespace(store, "lengths").items()}
    # Format 1 stores each route's costs in this namespace, with an empty model.
    return {key: decode_samples(values[key]) for key in sorted(values) if (key.model, key.effort) != ("", "cost")}


def _read_budgets(store: Store) -> list[BudgetStatus]:
    budgets = []
    for unit in RETENTION_SECONDS:
        for account_id, balance in store.read_balances(get_current_period(unit).label).items():
            period, owner = split_account_id(account_id)
            name, _, key = owner.rpartition(SEPARATOR)
            spent, reserved, limit = (n / NANOS_PER_USD for n in (balance.spent, balance.reserved, balance.limit))
            budgets.append(BudgetStatus(name, unit, period, spent, reserved, limit, key or None))
    return sorted(budgets, key=lambda budget: (budget.name, budget.key or "", budget.period))
