"""Loads a batch's input into its directory, and validates all of it before any is sent."""

import hashlib
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from pydantic_core import to_json

from reasoning_guard.batches.directory import ALLOWANCE_NOTE, OBSOLETE_FILES_NOTE, BatchDirectory
from reasoning_guard.batches.lines import BatchLines, Problem, read_raw_lines
from reasoning_guard.batches.outcomes import LineError, build_refusal_report
from reasoning_guard.batches.validation import (
    FindSchemaError,
    ValidLine,
    choose_caps,
    compute_max_cost,
    match_route,
    validate_lines,
)
from reasoning_guard.budgets.scopes import Scopes, get_remaining_usd, merge_tags
from reasoning_guard.errors import BatchError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.telemetry.logs import logger

_MAX_LISTED_PROBLEMS = 50
LINE_USD_NOTE = "line usd"
"""The mean of what the lines can cost at their minimum caps."""


class Origin(NamedTuple):
    """What a batch keeps from the call that began it."""

    name: str
    route: str
    host: str
    tags: dict[str, str]
    started_at: float
    max_usd: float | None
    digest: str = ""


def has_started(directory: BatchDirectory) -> bool:
    """Whether the server has, or may have, any of it, or it has a reservation."""
    return bool(directory.query_value("SELECT count(*) FROM parts WHERE batch_id IS NOT NULL OR NOT is_settled"))


def load_batch(
    directory: BatchDirectory,
    guard: Guard,
    source: BatchLines | None,
    find_schema_error: FindSchemaError,
    *,
    route: str | None,
    host: str,
    scopes: Scopes,
) -> Origin:
    """`route` is `None` if the call names none. A batch that has not started is loaded again."""
    tags, max_usd = merge_tags(scopes), get_remaining_usd(scopes)
    earlier = Origin(*note) if (note := directory.get_note("origin")) else None
    if earlier and has_started(directory):
        _check_can_resume(directory, earlier, source, route=route, host=host, tags=tags)
        return earlier
    if source is None:
        if earlier is None:
            raise BatchError(f"{directory.path} holds no batch to resume. Give the lines.")
        route, tags = route or earlier.route, tags or earlier.tags
        max_usd = earlier.max_usd if max_usd is None else max_usd

    problems, min_usd = [], 0.0
    with directory.transaction():
        directory.db.execute("DELETE FROM notes WHERE name NOT IN (?, ?)", (ALLOWANCE_NOTE, OBSOLETE_FILES_NOTE))
        for name in ("lines", "sends", "parts", "results"):
            directory.db.execute(f"DELETE FROM {name}")
        if source is not None:
            directory.db.execute("DELETE FROM inputs")
            directory.db.executemany("INSERT INTO inputs (number, raw) VALUES (?, ?)", read_raw_lines(source))
        route = route or match_route(guard, _read_inputs(directory))
        origin = Origin(uuid.uuid4().hex, route, host, tags, time.time(), max_usd)
        lines = validate_lines(guard, origin.route, host, _read_inputs(directory), find_schema_error)
        for index, line in enumerate(lines, 1):
            if isinstance(line, ValidLine):
                _add_line(directory, index, line)
                if max_usd is not None or line.plan.context.route.budgets:
                    min_usd += compute_max_cost(line.plan, line.body, choose_caps(line.plan, guard, tags).minimum) or 0
            else:
                problems.append(line)
                add_refused_line(directory, index, origin, line)
        valid_count = directory.query_value("SELECT count(*) FROM sends")
        if any(problem.custom_id is None for problem in problems) or not valid_count:
            raise BatchError(
                f"Nothing was sent. {_format_problems(problems) if problems else 'The batch has no lines.'}"
            )
        origin = origin._replace(digest=_compute_digest(_read_inputs(directory)))
        directory.set_note("origin", origin)
        directory.set_note("problems", problems)
        directory.set_note(LINE_USD_NOTE, min_usd / valid_count)
    for problem in problems[:_MAX_LISTED_PROBLEMS]:
        logger.warning("batch %s: not sent: %s", directory.path, problem)
    if len(problems) > _MAX_LISTED_PROBLEMS:
        logger.warning("batch %s: %d lines in all were not sent; see its `problems`", directory.path, len(problems))
    return origin


def _check_can_resume(
    directory: BatchDirectory,
    origin: Origin,
    source: BatchLines | None,
    *,
    route: str | None,
    host: str,
    tags: dict[str, str],
) -> None:
    if origin.host != host:
        raise BatchError(f"The batch in {directory.path} was sent to {origin.host}, and this client is for {host}.")
    if route not in (None, origin.route):
        raise BatchError(
            f"The batch in {directory.path} began on the route {origin.route!r}, and cannot move to {route!r}. "
            "Resume it on that route, or name none."
        )
    if not tags.items() <= origin.tags.items():
        raise BatchError(
            f"The batch in {directory.path} began with the tags {origin.tags}, and cannot take {tags}. "
            "Resume it with those tags, or with none."
        )
    if source is not None and _compute_digest(read_raw_lines(source)) != origin.digest:
        raise BatchError(
            f"{directory.path} holds a batch of other lines. Use a new directory, or give no lines to resume it."
        )


def _read_inputs(directory: BatchDirectory) -> Iterator[tuple[int, bytes]]:
    return ((number, raw) for _, number, raw in directory.iterate_rows("SELECT place, number, raw FROM inputs WHERE 1"))


def _compute_digest(lines: Iterator[tuple[int, bytes]]) -> str:
    digest = hashlib.sha256()
    for _, raw in lines:
        digest.update(raw + b"\n")
    return digest.hexdigest()


def _add_line(directory: BatchDirectory, index: int, valid: ValidLine) -> None:
    line = valid.line
    directory.db.execute(
        "INSERT INTO lines VALUES (?, ?, ?, ?)", (index, line.custom_id, line.url, to_json(valid.body))
    )
    directory.db.execute("INSERT INTO sends VALUES (1, ?, '', NULL)", (index,))  # its stage plans it


def add_refused_line(directory: BatchDirectory, index: int, origin: Origin, problem: Problem) -> None:
    if problem.custom_id is None:
        return
    report = build_refusal_report(problem, route=origin.route, host=origin.host, tags=origin.tags)
    error = to_json(LineError(problem.code, problem.message)).decode()
    directory.db.execute("REPLACE INTO lines VALUES (?, ?, NULL, NULL)", (index, problem.custom_id))
    directory.db.execute("INSERT INTO results VALUES (?, NULL, ?, 0, ?)", (index, error, to_json(report)))


def _format_problems(problems: list[Problem]) -> str:
    # Those that stop the batch come first.
    listed = sorted(problems, key=lambda problem: problem.custom_id is not None)[:_MAX_LISTED_PROBLEMS]
    lines = ["These lines are wrong:", *map(str, sorted(listed))]
    if omitted_count := len(problems) - len(listed):
        lines.append(f"and {omitted_count:,} more; `reasoning-guard batch check` lists them")
    return "\n".join(lines)
