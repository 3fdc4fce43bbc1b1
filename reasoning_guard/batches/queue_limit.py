"""Learns how many input tokens the server's queue takes for each model, from the parts that it rejects."""

import re
from typing import NamedTuple

from pydantic_core import from_json

from reasoning_guard.apis.wire import Json
from reasoning_guard.batches.directory import BatchDirectory
from reasoning_guard.pricing.cost import estimate_input_tokens
from reasoning_guard.transports.pending import PendingAttempt

QUEUE_FULL = "token_limit_exceeded"
_STATED_LIMIT = re.compile(r"Limit: (\d[\d,]{0,19})")
_NOTE = "queue limits"


class QueueLimit(NamedTuple):
    """Stored by position. Tokens are the guard's estimates."""

    tokens: int
    stated_tokens: int | None


def read_queue_limits(directory: BatchDirectory) -> dict[str, QueueLimit]:
    return {model: QueueLimit(*row) for model, row in (directory.get_note(_NOTE) or {}).items()}


def lower_queue_limit(directory: BatchDirectory, part: int, errors: list[Json]) -> bool:
    """Return whether the part exceeds the stated limit.

    Any other part is halved, since other batches share the queue and the estimate can be low.
    """
    rows = directory.iterate_rows("SELECT place, body FROM sends JOIN lines USING (place) WHERE part = ?", part)
    tokens = sum(estimate_input_tokens(from_json(body)) for _, body in rows)
    match = _STATED_LIMIT.search(" ".join(str(error.get("message")) for error in errors))
    stated_tokens = int(match[1].replace(",", "")) if match else None
    limit = QueueLimit(stated_tokens if stated_tokens and tokens > stated_tokens else tokens // 2, stated_tokens)
    directory.set_note(_NOTE, read_queue_limits(directory) | {_read_model(directory, part): limit})
    return limit.tokens == stated_tokens


def raise_queue_limit(directory: BatchDirectory, part: int) -> None:
    """After a part has run. Whatever else filled the queue may have left it."""
    if (limits := read_queue_limits(directory)) and (limit := limits.get(model := _read_model(directory, part))):
        tokens = limit.stated_tokens or 2 * limit.tokens
        directory.set_note(_NOTE, limits | {model: limit._replace(tokens=tokens)})


def _read_model(directory: BatchDirectory, part: int) -> str:
    return PendingAttempt.from_json(directory.query_value("SELECT ticket FROM sends WHERE part = ?", part)).target.model
