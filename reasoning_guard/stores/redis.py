"""A store for many machines: Redis or Redis Cluster. The operations run on the server, in `lua/`."""

import hashlib
import logging
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from pydantic_core import to_json
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.retry import Retry

from reasoning_guard.history import WINDOW
from reasoning_guard.stores import base, schema
from reasoning_guard.stores.accounts import (
    RETENTION_SECONDS,
    UNBOUNDED,
    UNSET,
    Balance,
    get_current_period,
    list_adjacent_labels,
)
from reasoning_guard.stores.base import BatchResult, LedgerBatch, Namespace, SampleBatch
from reasoning_guard.stores.entries import Reservation


def _build_script() -> str:
    constants = {"WINDOW": WINDOW, "UNSET": UNSET, "UNBOUNDED": UNBOUNDED}
    constants |= {f"{unit.upper()}_RETENTION": seconds for unit, seconds in RETENTION_SECONDS.items()}
    for module in (base, schema):  # Their public integer constants.
        constants |= {name: value for name, value in vars(module).items() if name[0] != "_" and type(value) is int}
    header = "".join(f"local {name} = {value}\n" for name, value in constants.items())
    names = ("common", "namespaces", "records", "leases", "ledger", "migrations")
    paths = [files(__package__) / "lua" / f"{name}.lua" for name in names]
    body = "".join(path.read_text("utf-8") for path in paths)
    return header + body + "return {'ok', operations[ARGV[1]](unpack(ARGV, 2))}"


_SCRIPT = _build_script()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_ESCAPE_ADVICE = "Percent-encode any / ? # & or @ in a password"
_NEW_LEDGER_MESSAGE = (
    "Started an empty ledger in Redis, under the prefix %r. Unless this is its first use, the earlier spend is lost. "
    "Turn on persistence, and add ?if_empty=refuse to the store's URL to refuse calls in this case."
)


@dataclass(frozen=True, slots=True)
class Target:
    url: str = field(repr=False)
    """In the form that redis-py reads."""
    prefix: str
    cluster_nodes: tuple[tuple[str, int], ...]
    requires_ledger: bool
    """Whether an empty server means data loss, and not first use."""


def parse_target(scheme: str, rest: str) -> Target:
    """Raise `ValueError` if invalid. The message quotes nothing, since any part could be a misplaced password."""
    try:
        parts = urlsplit(f"//{rest}")
        options = dict(parse_qsl(parts.query, strict_parsing=True, keep_blank_values=True))
        login, at, hosts = parts.netloc.rpartition("@")
        nodes = [
            (node.hostname or "", node.port or 6379) for node in (urlsplit(f"//{host}") for host in hosts.split(","))
        ]
    except ValueError:
        raise ValueError(f"its host, port or options are malformed. {_ESCAPE_ADVICE}") from None
    prefix = options.pop("prefix", "reasoning_guard")
    if (if_empty := options.pop("if_empty", "create")) not in ("create", "refuse"):
        raise ValueError("if_empty is create or refuse")
    is_cluster = scheme.endswith("+cluster")
    if parts.fragment:
        raise ValueError(f"it contains a #. {_ESCAPE_ADVICE}")
    if scheme == "unix":
        if hosts or not parts.path:
            raise ValueError("write unix:///path/to/redis.sock")
    elif not all(host for host, _ in nodes):
        raise ValueError("it names no host")
    elif not re.fullmatch(r"/?\d*", parts.path):
        raise ValueError(f"its path is not a database number. {_ESCAPE_ADVICE}")
    if len(nodes) > 1 and not is_cluster:
        raise ValueError("only redis+cluster:// and rediss+cluster:// take several hosts")
    if is_cluster and {parts.path.strip("/"), options.get("db", "")} - {"", "0"}:
        raise ValueError("a cluster has only database 0")
    if not re.fullmatch(r"[\w.:-]+", prefix):
        raise ValueError("a prefix is made of letters, digits and _ . : -")
    first = hosts.partition(",")[0]
    url = f"{scheme.removesuffix('+cluster')}://{login}{at}{first}{parts.path}?{urlencode(options)}"
    if "decode_responses" in options or not _is_accepted_by_driver(url):
        raise ValueError(f"one of its options is unknown or has a bad value. {_ESCAPE_ADVICE}")
    return Target(url, prefix, tuple(nodes) if is_cluster else (), if_empty == "refuse")


def _is_accepted_by_driver(url: str) -> bool:
    with suppress(Exception):
        redis.ConnectionPool.from_url(url).make_connection()  # Does not connect.
        return True
    return False


def _encode_reservation(reservation: Reservation) -> dict[str, object]:
    request = reservation.request
    return {
        "id": reservation.id,
        "account_ids": [account.id for account in reservation.accounts],
        "amount": reservation.amount,
        "min_amount": request.min_amount,
        "max_amount": request.max_amount,
        "base_amount": request.base_amount,
        "uncontended_fraction": request.uncontended_fraction,
        "contended_fraction": request.contended_fraction,
        "initial_cost": request.initial_cost,
        "cost_per_second": request.cost_per_second,
    }


def _encode_batch(batch: LedgerBatch, *, requires_ledger: bool) -> bytes:
    """The wire format that `apply_batch` reads in `lua/ledger.lua`. Each tuple is a Lua function's arguments."""
    lost_reservations = batch.lost_reservations
    message = {
        "worker_id": batch.worker_id,
        "sequence": batch.sequence,
        "acknowledged_sequence": batch.acknowledged_sequence,
        "epoch": batch.epoch,
        "lease_seconds": batch.lease_seconds,
        "grace_seconds": batch.grace_seconds,
        "limits": batch.limits,
        "lost_balances": [
            (account_id, schema.encode_balance(balance) + schema.encode_override(balance), epoch)
            for account_id, balance, epoch in batch.lost_balances
        ],
        "lost_totals": batch.lost_totals,
        "lost_reservations": None if lost_reservations is None else list(map(_encode_reservation, lost_reservations)),
        "costs": batch.costs,
        "released_ids": batch.released_ids,
        "job_updates": [
            (job.job_id, [each.id for each in job.accounts], job.amount, job.payload, job.cost, job.retention_seconds)
            for job in batch.job_updates
        ],
        "job_lookups": [(lookup.job_id, lookup.should_claim) for lookup in batch.job_lookups],
        "adjustments": [(entry.account.id, entry.credit, entry.limit) for entry in batch.adjustments],
        "reservations": list(map(_encode_reservation, batch.reservations)),
        "hour": get_current_period("hour").label,
        "unverified_hour": batch.unverified_hour,
        "is_heartbeat": batch.is_heartbeat,
        "should_resume": batch.should_resume,
        "requires_ledger": requires_ledger,
    }
    return to_json(message)


def _decode_amounts(rows: list[tuple[bytes, int]]) -> dict[str, int]:
    return {total_id.decode(): amount for total_id, amount in rows}


def _decode_balances(rows: list[tuple[bytes, list[int]]]) -> dict[str, Balance]:
    return {account_id.decode(): schema.decode_balance(values) for account_id, values in rows}


class RedisStore:
    def __init__(self, target: Target, *, read_only: bool = False) -> None:
        self._target, self._is_read_only = target, read_only
        self._client: Any = None
        self._known_nodes: list[tuple[str, int]] = []

    def apply_batch(self, batch: LedgerBatch) -> BatchResult:
        message = _encode_batch(batch, requires_ledger=self._target.requires_ledger)
        epoch, unverified_hour, rows, totals, result = self._run_operation("apply_batch", message)
        is_new_ledger, has_lost_data, is_recovering, amounts, jobs, expired_worker_count = result
        if is_new_ledger and not (has_lost_data or unverified_hour):
            logging.getLogger("reasoning_guard").warning(_NEW_LEDGER_MESSAGE, self._target.prefix)
        return BatchResult(
            epoch=epoch.decode(),
            has_lost_data=bool(has_lost_data),
            is_recovering=bool(is_recovering),
            amounts=amounts,
            jobs=[(None if payload is None else payload.decode(), bool(was_claimed)) for payload, was_claimed in jobs],
            balances=_decode_balances(rows),
            expired_worker_count=expired_worker_count,
            totals=_decode_amounts(totals),
            unverified_hour=unverified_hour.decode(),
        )

    def read_losses(self, hour: str) -> tuple[str, dict[str, int]]:
        unverified_hour, rows = self._run_operation("read_losses", hour)
        return unverified_hour.decode(), _decode_amounts(rows)

    def read_balances(self, period: str) -> dict[str, Balance]:
        balances, cursor = {}, None
        while cursor != b"0":
            cursor, rows = self._run_operation("read_balances", period, cursor or 0)
            balances.update(_decode_balances(rows))
        return balances

    def sync_page(self, namespace: Namespace, batch: SampleBatch | None, cursor: int) -> list[tuple[str, bytes, int]]:
        arguments = [batch.worker_id, batch.sequence, *chain.from_iterable(batch.samples.items())] if batch else []
        page = self._run_operation("sync_page", namespace, cursor, *arguments)
        return [(key.decode(), value, version) for key, value, version in page]

    def replace_document(self, key: str, value: bytes, expected_version: int) -> int | None:
        return self._run_operation("replace_document", key, value, expected_version, uuid.uuid4().hex) or None

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None and self._target.cluster_nodes:
            # The nodes in the URL may be the ones that failed.
            self._known_nodes = [(node.host, node.port) for node in client.get_nodes()]
            client.disconnect_connection_pools()
        if client is not None:
            client.close()

    def _run_operation(self, name: str, *arguments: object) -> Any:
        """Every operation is idempotent, so it is sent again at once if its connection drops."""
        try:
            return self._run_script(name, *arguments)
        except redis.ConnectionError:
            self.close()
            return self._run_script(name, *arguments)

    def _run_script(self, name: str, *arguments: object) -> Any:
        if self._client is None:
            self._client = self._connect()
            if not self._is_read_only:
                self._run_script("upgrade_format", *list_adjacent_labels())
        arguments = (1, f"{{{self._target.prefix}}}:format", name, *arguments)
        try:
            status, result = self._client.evalsha(_SCRIPT_SHA, *arguments)
        except redis.exceptions.NoScriptError:
            status, result = self._client.eval(_SCRIPT, *arguments)
        if status != b"ok":
            raise schema.UnsupportedFormatError(result.decode())
        return result

    def _connect(self) -> Any:
        # By default redis-py waits 5 s and retries up to ten times, and it would repeat a request that timed out.
        # Protocol 2 has no maintenance notifications, which would extend the timeouts.
        settings: dict[str, Any] = {
            "socket_timeout": base.TIMEOUT_SECONDS,
            "socket_connect_timeout": base.TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        if not self._target.cluster_nodes:
            return redis.Redis.from_url(self._target.url, **settings)
        nodes = dict.fromkeys((*self._target.cluster_nodes, *self._known_nodes))
        return RedisCluster.from_url(
            self._target.url,
            startup_nodes=[ClusterNode(*node) for node in nodes],  # type: ignore[no-untyped-call]
            require_full_coverage=False,
            **settings,
        )
