"""The stored form of each record in format 3. Renaming or reordering an in-memory field does not change it.

`migrations.py` has the SQLite tables, `lua/` the Redis keys, and `tests/stores/format_*/` a dump of each format.
A history's key is the JSON array [host, route, model, effort], and that of other samples [host, name, kind]. Samples
are little-endian 32-bit integers, oldest first. A negative one is the length of a truncated response.
"""

import json
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic_core import to_json

from reasoning_guard.stores.accounts import SEPARATOR, Account, Balance

FORMAT = 3
JOB_OPEN, JOB_CLAIMED, JOB_ENDED = range(3)

# Each tuple lists the in-memory fields in their stored order. `lua/` uses the same orders.
_ACCOUNT_FIELDS = ("period", "name", "key", "limit")
_RESERVATION_FIELDS = ("account_ids", "amount", "extra", "initial_cost", "cost_per_second", "created_at")
_BALANCE_FIELDS = ("spent", "reserved", "reserved_extra", "policy_limit", "credit", "credit_version", "restored")
_OVERRIDE_FIELDS = ("limit_override", "limit_version")
"""Stored apart from the balance, since an override outlasts the period."""
BALANCE_COLUMNS = "spent, held, extra, policy_limit, credit, credit_stamp, restored"

_get_reservation_fields = attrgetter(*_RESERVATION_FIELDS)
encode_account = attrgetter(*_ACCOUNT_FIELDS)
encode_balance = attrgetter(*_BALANCE_FIELDS)
encode_override = attrgetter(*_OVERRIDE_FIELDS)


class ReservationRecord(NamedTuple):
    """A granted reservation, with what is needed to release it or to estimate its cost."""

    account_ids: Sequence[str]
    amount: int
    extra: int
    initial_cost: int
    cost_per_second: int
    created_at: float


class UnsupportedFormatError(Exception):
    def __init__(self, found: object) -> None:
        super().__init__(
            f"its data is in format {found} and this version of reasoning-guard supports format {FORMAT}. "
            "Upgrade, or use another store"
        )


def decode_account(values: Sequence[Any]) -> Account:
    return Account(**dict(zip(_ACCOUNT_FIELDS, values, strict=True)))


def split_account_id(account_id: str) -> tuple[str, str]:
    """Return the period and the owner: the budget's name and the key, joined by `SEPARATOR`."""
    period, _, owner = account_id.partition(SEPARATOR)
    return period, owner


def get_total_id(account_id: str) -> str:
    """Return the id of the total that includes the account: its period and its budget's name."""
    return account_id.rpartition(SEPARATOR)[0]


def decode_balance(values: Sequence[int]) -> Balance:
    """`values` is an encoded balance, optionally followed by its encoded override and then by `lost`."""
    return Balance(**dict(zip((*_BALANCE_FIELDS, *_OVERRIDE_FIELDS, "lost"), values, strict=False)))


def encode_reservation(record: ReservationRecord) -> str:
    return to_json(_get_reservation_fields(record)).decode()


def decode_reservation(text: str) -> ReservationRecord:
    return ReservationRecord(**dict(zip(_RESERVATION_FIELDS, json.loads(text), strict=True)))


def encode_samples(samples: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(samples)}i", *samples)


def decode_samples(data: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(data) // 4}i", data)
