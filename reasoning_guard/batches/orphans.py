"""Settles a part whose directory was deleted, from its job in the ledger and its batch on the server."""

import tempfile
import time
from collections.abc import Iterable
from itertools import batched, takewhile
from pathlib import Path

from pydantic_core import from_json

from reasoning_guard.apis.wire import Json, as_object, as_text, decode_object
from reasoning_guard.batches.budget import PartReservation, commit_cost, format_job_id
from reasoning_guard.batches.outcomes import LineOutcome, Send
from reasoning_guard.batches.parts import METADATA_KEY, TERMINAL_STATUSES
from reasoning_guard.batches.server_files import Server
from reasoning_guard.errors import BatchError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.stores.accounts import NANOS_PER_USD, RETENTION_SECONDS, to_nanos
from reasoning_guard.stores.entries import JobLookup
from reasoning_guard.transports.pending import PendingAttempt


def settle_orphans(guard: Guard, server: Server, newest_batches: Iterable[Json]) -> dict[str, float]:
    """Return what was charged, by batch ID. Files stay on the server, since a directory may still collect them."""
    ledger, charges, oldest = guard.store.ledger, {}, time.time() - max(RETENTION_SECONDS.values())
    recent_batches = takewhile(lambda batch: (batch.get("created_at") or oldest) >= oldest, newest_batches)
    for page in batched(recent_batches, 100, strict=False):
        lookups = [(batch, JobLookup(job_id, should_claim=False)) for batch in page if (job_id := _find_job_id(batch))]
        for _, lookup in lookups:
            ledger.submit_entry(lookup)
        for batch, lookup in lookups:
            ledger.wait_for_entry(lookup)
            if lookup.outage:
                raise BatchError(f"The ledger could not be read. {lookup.outage}")
            if lookup.payload and not lookup.was_claimed:
                reservation_json, attempt_json = from_json(lookup.payload)
                reservation = PartReservation.from_json(reservation_json)
                cost_usd = _price_output(guard, server, batch, PendingAttempt.from_json(attempt_json))
                cost = reservation.amount if cost_usd is None else to_nanos(cost_usd)
                commit_cost(guard, lookup.job_id, reservation.accounts, cost)
                charges[batch["id"]] = cost / NANOS_PER_USD
    return charges


def _find_job_id(batch: Json) -> str | None:
    """`None` unless the guard started the batch and it has ended."""
    name, _, part = (as_text(as_object(batch.get("metadata")).get(METADATA_KEY)) or "").partition("/")
    return format_job_id(name, part) if part and batch.get("status") in TERMINAL_STATUSES else None


def _price_output(guard: Guard, server: Server, batch: Json, attempt: PendingAttempt) -> float | None:
    """Return `None` if the cost of any line is unknown."""
    if not (file_id := batch.get("output_file_id")):
        return 0.0
    cost_usd, body = 0.0, {"model": attempt.target.model}
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            server.download_file(file_id, path := Path(temporary_directory, "output.jsonl"))
        except Exception as error:
            if getattr(error, "status_code", None) == 404:
                return None
            raise
        with path.open("rb") as file:
            for raw in filter(bytes.strip, file):
                outcome = LineOutcome(guard, body, [Send(attempt, decode_object(raw))], started_at=0, tags={})
                if (line_usd := outcome.last_cost_usd) is None:
                    return None
                cost_usd += line_usd
    return cost_usd
