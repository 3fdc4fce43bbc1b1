"""The batches that the server sees: each is submitted once, and collected."""

import time
from functools import lru_cache
from pathlib import Path

from pydantic_core import from_json, to_json

from reasoning_guard.apis.wire import Json, as_count, as_object, as_objects, as_text, decode_object
from reasoning_guard.batches.directory import BatchDirectory
from reasoning_guard.batches.queue_limit import QUEUE_FULL, lower_queue_limit, raise_queue_limit
from reasoning_guard.batches.server_files import Server, format_upload_name, mark_obsolete
from reasoning_guard.errors import BatchError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.preflight.plan import set_cap
from reasoning_guard.telemetry.logs import logger
from reasoning_guard.transports.pending import PendingAttempt

METADATA_KEY = "reasoning_guard"
TERMINAL_STATUSES = ("completed", "expired", "cancelled", "failed")
_MAX_CLOCK_SKEW_S = 86_400
_AMBIGUOUS_STATUSES = (408, 409)
"""The request may have taken effect."""
_ADD_OUTPUT = "INSERT OR IGNORE INTO replies SELECT round, place, ? FROM sends JOIN lines USING (place) WHERE part = ?"
MAX_EMPTY_SUBMISSIONS = 10
"""Consecutive submissions in which the server ran no line."""
_EMPTY_SUBMISSIONS_NOTE = "fruitless tries"

parse_attempt = lru_cache(maxsize=64)(PendingAttempt.from_json)
"""Most lines of a part share one."""


def find_parts(directory: BatchDirectory, condition: str) -> list[int]:
    return [number for (number,) in directory.db.execute(f"SELECT number FROM parts WHERE {condition}")]


def submit_parts(directory: BatchDirectory, guard: Guard, server: Server, name: str) -> None:
    """A part keeps its `asked_at` only if the server may have started it."""
    query = "SELECT number, url FROM parts WHERE batch_id IS NULL AND NOT is_collected"
    for part, url in directory.db.execute(query).fetchall():
        with directory.create_temporary_file("upload.jsonl") as path:
            _write_part(directory, guard, part, path)
            file_id = server.upload_file(path, format_upload_name(name, part))
        directory.db.execute(
            "UPDATE parts SET file_id = ?, asked_at = ? WHERE number = ?", (file_id, time.time(), part)
        )
        try:
            batch = server.create_batch(file_id, url, f"{name}/{part}")
        except Exception as error:
            if 400 <= (status := getattr(error, "status_code", 0)) < 500 and status not in _AMBIGUOUS_STATUSES:
                directory.db.execute("UPDATE parts SET asked_at = NULL WHERE number = ?", (part,))
            raise
        _record_start(directory, part, batch)


def reconcile_parts(directory: BatchDirectory, server: Server) -> None:
    """If the response to `create_batch` was lost, only the server knows whether the batch exists."""
    query = "SELECT number, file_id, asked_at FROM parts WHERE batch_id IS NULL AND asked_at IS NOT NULL"
    for part, file_id, asked_at in directory.db.execute(query).fetchall():
        if batch := _find_batch(server, file_id, asked_at):
            _record_start(directory, part, batch)
        else:
            directory.db.execute("UPDATE parts SET asked_at = NULL WHERE number = ?", (part,))


def withdraw_unsent(directory: BatchDirectory, name: str) -> None:
    query = "SELECT number, file_id FROM parts WHERE asked_at IS NULL AND NOT is_collected"
    with directory.transaction():
        for part, file_id in directory.db.execute(query).fetchall():
            _withdraw_part(directory, part, file_id or format_upload_name(name, part))


def collect_part(directory: BatchDirectory, server: Server, part: int) -> bool:
    """Poll a part, and store its responses if it has ended. Return whether the server's queue was full."""
    query = "SELECT batch_id, file_id, lines FROM parts WHERE number = ?"
    batch_id, file_id, line_count = directory.db.execute(query, (part,)).fetchone()
    batch = server.retrieve_batch(batch_id)
    counts, errors = as_object(batch.get("request_counts")), as_objects(as_object(batch.get("errors")).get("data"))
    processed_count = (as_count(counts.get("completed")) or 0) + (as_count(counts.get("failed")) or 0)
    directory.db.execute(
        "UPDATE parts SET status = ?, answered = ? WHERE number = ?", (batch.get("status"), processed_count, part)
    )
    if batch.get("status") not in TERMINAL_STATUSES:
        return False
    output_ids = list(filter(None, (batch.get("output_file_id"), batch.get("error_file_id"))))
    if has_run := bool(processed_count or output_ids):
        directory.set_note(_EMPTY_SUBMISSIONS_NOTE, 0)
        raise_queue_limit(directory, part)
    empty_count = directory.get_note(_EMPTY_SUBMISSIONS_NOTE)
    is_queue_full = not has_run and {as_text(error.get("code")) for error in errors} == {QUEUE_FULL}
    if is_queue_full:
        exceeds_limit = lower_queue_limit(directory, part, errors)
        if line_count > 1 or exceeds_limit:  # a smaller part may fit
            directory.set_note(_EMPTY_SUBMISSIONS_NOTE, 0)
        # One line that never fits may be too long itself. If the next does not fit either, the queue is the cause.
        if line_count > 1 or not (exceeds_limit or empty_count == MAX_EMPTY_SUBMISSIONS):
            with directory.transaction():
                _withdraw_part(directory, part, file_id)
            return True
    _download_outputs(directory, server, part, output_ids)
    query = "SELECT count(*) FROM sends JOIN replies USING (round, place) WHERE part = ?"
    if directory.query_value(query, part) < processed_count:
        logger.warning("batch %s has lines that could not be read, so %s stay on the server", batch_id, output_ids)
        output_ids = []
    with directory.transaction():
        _close_part(directory, part, batch, errors, can_resubmit=not has_run and empty_count < MAX_EMPTY_SUBMISSIONS)
        mark_obsolete(directory, [file_id, *output_ids])
    return is_queue_full


def check_queue_progress(directory: BatchDirectory) -> None:
    """Raise if the queue stays full. The lines remain pending."""
    if directory.get_note(_EMPTY_SUBMISSIONS_NOTE) > MAX_EMPTY_SUBMISSIONS:
        directory.set_note(_EMPTY_SUBMISSIONS_NOTE, 0)
        raise BatchError(f"The server's queue is too full for even one line ({QUEUE_FULL}). Resume the batch later.")


def _record_start(directory: BatchDirectory, part: int, batch: Json) -> None:
    with directory.transaction():
        # Concurrent parts count as one submission.
        if not find_parts(directory, "batch_id IS NOT NULL AND NOT is_collected"):
            directory.set_note(_EMPTY_SUBMISSIONS_NOTE, (directory.get_note(_EMPTY_SUBMISSIONS_NOTE) or 0) + 1)
        directory.db.execute(
            "UPDATE parts SET batch_id = ?, status = ? WHERE number = ?", (batch["id"], batch.get("status"), part)
        )


def _withdraw_part(directory: BatchDirectory, part: int, upload: str) -> None:
    """It ran nothing, so it costs nothing, and its lines are pending again."""
    mark_obsolete(directory, [upload])
    directory.db.execute("UPDATE sends SET part = NULL WHERE part = ?", (part,))
    directory.db.execute("UPDATE parts SET is_collected = 1, cost_usd = 0 WHERE number = ?", (part,))


def _write_part(directory: BatchDirectory, guard: Guard, part: int, path: Path) -> None:
    query = "SELECT place, custom_id, url, ticket, body FROM sends JOIN lines USING (place) WHERE part = ?"
    with path.open("wb") as file:
        for _, custom_id, url, text, body in directory.iterate_rows(query, part):
            attempt, request = parse_attempt(text), from_json(body)
            context = guard.get_pinned_context(attempt.target)
            if attempt.cap != context.describe_request(request, streams=False).cap:
                request = set_cap(context, request, attempt.cap)
            file.write(to_json({"custom_id": custom_id, "method": "POST", "url": url, "body": request}) + b"\n")


def _find_batch(server: Server, file_id: str, asked_at: float) -> Json | None:
    for batch in server.list_newest_batches():
        if batch.get("input_file_id") == file_id:
            return batch
        if (batch.get("created_at") or asked_at) < asked_at - _MAX_CLOCK_SKEW_S:
            break
    return None


def _download_outputs(directory: BatchDirectory, server: Server, part: int, file_ids: list[str]) -> None:
    for file_id in file_ids:
        with directory.create_temporary_file("download.jsonl") as path:
            server.download_file(file_id, path)
            with directory.transaction(), path.open("rb") as file:
                for raw in file:
                    values = (raw, part, str(decode_object(raw).get("custom_id")))
                    directory.db.execute(f"{_ADD_OUTPUT} AND custom_id = ?", values)


def _close_part(directory: BatchDirectory, part: int, batch: Json, errors: list[Json], *, can_resubmit: bool) -> None:
    """Store an error for each line with no response, or leave it pending if only other lines were invalid."""
    indexes = [row[0] for row in directory.db.execute("SELECT place FROM sends WHERE part = ? ORDER BY place", (part,))]
    line_errors: dict[int, list[Json]] = {}
    batch_errors = []
    for error in errors:
        if 0 < (line := as_count(error.get("line")) or 0) <= len(indexes):
            line_errors.setdefault(indexes[line - 1], []).append(error)
        else:
            batch_errors.append(error)
    for index, own_errors in line_errors.items():
        refusal = to_json({"error": _merge_errors(own_errors, "The server refused this line")})
        directory.db.execute(f"{_ADD_OUTPUT} AND place = ?", (refusal, part, index))
    if can_resubmit and batch.get("status") == "failed" and line_errors and not batch_errors:
        others = [(part, index) for index in indexes if index not in line_errors]
        directory.db.executemany("UPDATE sends SET part = NULL WHERE part = ? AND place = ?", others)
        directory.db.execute("UPDATE parts SET lines = ? WHERE number = ?", (len(line_errors), part))
    else:
        missing = to_json({"error": _build_missing_error(batch, batch_errors, has_line_errors=bool(line_errors))})
        directory.db.execute(_ADD_OUTPUT, (missing, part))
    directory.db.execute("UPDATE parts SET is_collected = 1, answered = lines WHERE number = ?", (part,))


def _merge_errors(errors: list[Json], prefix: str) -> Json:
    messages = " ".join(str(error.get("message")) for error in errors)
    return {"code": errors[0].get("code") or "batch_failed", "message": f"{prefix}: {messages}"}


def _build_missing_error(batch: Json, errors: list[Json], *, has_line_errors: bool) -> Json:
    """For a line that is in neither of the batch's files, and that no error names."""
    refused = f"The server refused the whole batch {batch.get('id')}"
    if errors:
        return _merge_errors(errors[:1], refused)
    if has_line_errors:
        return {"code": "batch_failed", "message": f"{refused}, because of errors in other lines."}
    status = batch.get("status")
    return {
        "code": f"batch_{status}",
        "message": f"The batch {batch.get('id')} is {status}, with no response to this line.",
    }
