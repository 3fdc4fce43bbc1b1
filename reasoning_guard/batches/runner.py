"""Advances a batch. Each step reads its state from the directory, so a kill at any point repeats no step."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from random import Random

from pydantic_core import from_json, to_json

from reasoning_guard.apis.wire import decode_object
from reasoning_guard.batches import parts
from reasoning_guard.batches.allowance import BatchAllowance
from reasoning_guard.batches.budget import BatchBudget
from reasoning_guard.batches.directory import BatchDirectory, lock_directory
from reasoning_guard.batches.lines import BatchLines, Problem, parse_line
from reasoning_guard.batches.loader import Origin, add_refused_line, has_started, load_batch
from reasoning_guard.batches.orphans import settle_orphans
from reasoning_guard.batches.outcomes import CANCELLED, LineOutcome, Send
from reasoning_guard.batches.results import Batch, BatchProgress, Results, ToModel, read_report
from reasoning_guard.batches.server_files import Server, delete_obsolete_files
from reasoning_guard.batches.stage import Stage
from reasoning_guard.batches.validation import FindSchemaError, ValidLine, validate_line
from reasoning_guard.budgets.scopes import Scopes, add_to_totals
from reasoning_guard.errors import GuardError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.preflight.validation import accept_request
from reasoning_guard.reports import ApiName
from reasoning_guard.telemetry.logs import logger

_MAX_ORPHAN_CANDIDATES = 100
"""One page of the server's list."""
_MAX_OUTAGE_POLLS = 60


class BatchRunner:
    _outage_polls = 0

    def __init__(self, directory: BatchDirectory, guard: Guard, server: Server, origin: Origin, scopes: Scopes) -> None:
        self._directory, self._guard, self._server, self._origin = directory, guard, server, origin
        self._scopes, self._budget = scopes, BatchBudget(directory, guard, origin, scopes)
        self._allowance = BatchAllowance(directory, guard, origin.route)

    def advance(self, *, will_poll: bool) -> bool:
        """Return whether the batch is done. If the caller `will_poll`, a started batch outlasts a store outage."""
        try:
            is_done = self._run_step()
        except GuardError:
            self._outage_polls += 1
            is_outage = self._guard.store.reporter.is_down and self._outage_polls <= _MAX_OUTAGE_POLLS
            if not (will_poll and is_outage and has_started(self._directory)):
                raise
            return False
        self._outage_polls = 0
        return is_done

    def _run_step(self) -> bool:
        directory = self._directory
        self._guard.read_files()
        self._budget.restore_reservations()
        parts.reconcile_parts(directory, self._server)
        parts.withdraw_unsent(directory, self._origin.name)
        is_queue_full = self._poll_parts()
        while not is_queue_full and (round_number := self._choose_round()) and self._submit_stage(round_number):
            is_queue_full = self._poll_parts()
        delete_obsolete_files(directory, self._server)
        if is_queue_full:
            parts.check_queue_progress(directory)
        if parts.find_parts(directory, "NOT is_settled") or self._choose_round():
            return False
        self._allowance.return_tokens()
        self._publish_reports()
        return True

    def get_progress(self, *, done: bool) -> BatchProgress:
        query = self._directory.query_value
        lines, resubmitted = query("SELECT count(*) FROM lines"), query("SELECT count(*) FROM sends WHERE round > 1")
        unanswered = query("SELECT count(*) FROM sends") - query("SELECT coalesce(sum(answered), 0) FROM parts")
        return BatchProgress(lines=lines, ended=lines - unanswered, resubmitted=resubmitted, done=done)

    def build_batch(self, to_model: ToModel, *, done: bool) -> Batch:
        directory, progress = self._directory, self.get_progress(done=done)
        is_unpriced = directory.query_value("SELECT count(*) > count(cost_usd) AND total(cost_usd) = 0 FROM results")
        return Batch(
            folder=directory.path,
            done=done,
            cost_usd=None if is_unpriced else directory.query_value("SELECT total(cost_usd) FROM results"),
            progress=progress,
            problems=[Problem(*problem) for problem in directory.get_note("problems")],
            results=Results(directory.path, progress.lines, to_model),
        )

    def _choose_round(self) -> int | None:
        """Return the round of the next stage, or `None` if a stage is running or no line is pending."""
        if parts.find_parts(self._directory, "NOT is_settled"):
            return None
        # Retries could drain the bucket, so they go last, unless only they can show the cap that is needed.
        rounds = (1, 2) if self._allowance.has_answers else (2, 1)
        query = "SELECT EXISTS (SELECT 1 FROM sends WHERE part IS NULL AND +round = ?)"
        return next((number for number in rounds if self._directory.query_value(query, number)), None)

    def _submit_stage(self, round_number: int) -> bool:
        """Return `False` if it must be planned again at the next poll."""
        directory, guard, origin = self._directory, self._guard, self._origin
        context = guard.get_context(origin.route, origin.host, "responses", "", is_pinned=True)
        if context.route.budgets and not has_started(directory):
            self._settle_orphans()
        stage = Stage(
            directory, guard, round_number, self._allowance, self._budget.read_stage_budget(context, round_number)
        )
        with directory.transaction():
            self._fill_stage(stage, round_number)
        if stage.is_empty:
            return True
        if not stage.withdraw_tokens():
            return False
        self._budget.reserve_stage(context, stage.assign_parts)
        try:
            parts.submit_parts(directory, guard, self._server, origin.name)
        except Exception:
            parts.withdraw_unsent(directory, origin.name)
            self._settle_parts()
            delete_obsolete_files(directory, self._server)
            raise
        return True

    def _fill_stage(self, stage: Stage, round_number: int) -> None:
        """Plan pending lines under the policy and the history in force, until the stage is full."""
        directory, problems, is_budgeted = (
            self._directory,
            self._directory.get_note("problems"),
            self._budget.is_enforced,
        )
        query = "SELECT place FROM sends WHERE part IS NULL AND +round = ?"
        indexes = array("q", (index for (index,) in directory.db.execute(query, (round_number,))))
        Random(0).shuffle(indexes)  # a stage must be a fair sample, and the input may be sorted
        is_cancelled = bool(parts.find_parts(directory, "status = 'cancelled'"))
        for index in indexes:
            query = "SELECT number, raw, body FROM inputs JOIN lines USING (place) WHERE place = ?"
            number, raw, earlier_body = directory.db.execute(query, (index,)).fetchone()
            line = validate_line(self._guard, self._origin.route, self._origin.host, parse_line(number, raw))
            if is_cancelled and isinstance(line, ValidLine):
                line = line.to_problem(CANCELLED, "an earlier part of the batch was cancelled")
            outcome = self._replay_line(index, earlier_body, last_round=1) if round_number > 1 else None
            plan = outcome.revalidate_plan(line) if outcome else line.plan if isinstance(line, ValidLine) else None
            if plan and isinstance(line, ValidLine):
                body = to_json(line.body)
                if (reason := stage.offer_line(index, line, plan, len(body))) is None:
                    if stage.is_full:
                        break
                    if body != earlier_body:
                        directory.db.execute("UPDATE lines SET body = ? WHERE place = ?", (body, index))
                    continue
                assert outcome is not None
                outcome.reject_plan(reason)
            if outcome:
                self._store_result(index, outcome, is_budgeted)
            elif isinstance(line, Problem):
                problems.append(list(line))
                add_refused_line(directory, index, self._origin, line)
            directory.db.execute("DELETE FROM sends WHERE round = ? AND place = ?", (round_number, index))
        directory.set_note("problems", sorted(problems))

    def _settle_orphans(self) -> None:
        try:
            settle_orphans(
                self._guard, self._server, islice(self._server.list_newest_batches(), _MAX_ORPHAN_CANDIDATES)
            )
        except Exception as error:
            logger.warning("batch: could not settle earlier batches: %s", type(error).__name__)

    def _poll_parts(self) -> bool:
        """Return whether the server's queue was full."""
        is_queue_full = False
        self._settle_parts()
        for part in parts.find_parts(self._directory, "NOT is_collected"):
            is_queue_full |= parts.collect_part(self._directory, self._server, part)
            self._settle_parts()
        return is_queue_full

    def _settle_parts(self) -> None:
        directory = self._directory
        for part in parts.find_parts(directory, "is_collected AND cost_usd IS NULL"):
            self._evaluate_part(part)
        for part in parts.find_parts(directory, "is_collected AND NOT is_settled"):
            self._budget.settle_part(part)
            directory.db.execute("UPDATE parts SET is_settled = 1 WHERE number = ?", (part,))

    def _evaluate_part(self, part: int) -> None:
        """Store each line's result or its second send, and the part's cost."""
        directory, cost_usd, is_budgeted = self._directory, 0.0, self._budget.is_enforced
        round_number = directory.query_value("SELECT round FROM parts WHERE number = ?", part)
        lines = "SELECT place, body FROM sends JOIN lines USING (place) WHERE part = ?"
        with directory.transaction():
            for index, body in directory.iterate_rows(lines, part):
                outcome = self._replay_line(index, body, last_round=round_number)
                if outcome.next_plan:
                    directory.db.execute("INSERT INTO sends VALUES (2, ?, '', NULL)", (index,))
                else:
                    self._store_result(index, outcome, is_budgeted)
                cost_usd += outcome.last_charge_usd
                self._allowance.record_result(outcome.last_plan, outcome.last_result)
            self._allowance.save_state()
            directory.db.execute("UPDATE parts SET cost_usd = ? WHERE number = ?", (cost_usd, part))

    def _replay_line(self, index: int, body: bytes, *, last_round: int) -> LineOutcome:
        query = "SELECT ticket, reply FROM sends JOIN replies USING (round, place) WHERE round = ? AND place = ?"
        rows = [self._directory.db.execute(query, (earlier, index)).fetchone() for earlier in range(1, last_round + 1)]
        sends = [Send(parts.parse_attempt(text), decode_object(output_line)) for text, output_line in rows]
        origin = self._origin
        return LineOutcome(self._guard, from_json(body), sends, started_at=origin.started_at, tags=origin.tags)

    def _store_result(self, index: int, outcome: LineOutcome, is_budgeted: bool) -> None:
        report, error = outcome.finish(is_budgeted=is_budgeted)
        row = (index, outcome.deciding_round, error and to_json(error).decode(), report.cost_usd, to_json(report))
        self._directory.db.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?)", row)

    def _publish_reports(self) -> None:
        """Each is marked first, so none is published twice. After a kill, the usage log shows if the last was lost."""
        directory, guard = self._directory, self._guard
        directory.db.execute("PRAGMA synchronous = NORMAL")
        published = directory.get_note("published") or 0
        if directory.get_note("is publishing") and published and (usage_log := guard.telemetry.usage_log):
            last_report = read_report(directory.query_value("SELECT report FROM results WHERE place = ?", published))
            published -= not usage_log.contains_report(last_report)
        directory.set_note("is publishing", True)
        for index, text in directory.iterate_rows("SELECT place, report FROM results WHERE 1", after=published):
            report = read_report(text)
            api: ApiName = "chat" if report.api == "chat" else "responses"
            context = guard.get_context(report.route, report.host, api, report.model, is_pinned=True)
            directory.set_note("published", index)
            add_to_totals(self._scopes, report)
            guard.telemetry.publish_report(report, accept_request(context, report.effort).labels, context.route.table)
        directory.set_note("is publishing", False)


@contextmanager
def open_batch(
    path: Path,
    guard: Guard,
    server: Server,
    lines: BatchLines | None,
    find_schema_error: FindSchemaError,
    *,
    route: str | None,
    host: str,
    scopes: Scopes,
) -> Iterator[BatchRunner]:
    with lock_directory(path.absolute()) as directory:
        origin = load_batch(directory, guard, lines, find_schema_error, route=route, host=host, scopes=scopes)
        yield BatchRunner(directory, guard, server, origin, scopes)
