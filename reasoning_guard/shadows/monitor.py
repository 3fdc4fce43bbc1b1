"""One process's cached copy of a study. It publishes each change to the metrics, the log and the next call."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from reasoning_guard.guard.guard import Guard
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.server_limits import CircuitBreaker
from reasoning_guard.reports import CallReport, Change, Setting, ShadowFinding
from reasoning_guard.shadows.findings import build_findings, is_expired, read_study, update_document
from reasoning_guard.shadows.plan import ShadowPlan
from reasoning_guard.shadows.study import Study
from reasoning_guard.telemetry import metrics
from reasoning_guard.telemetry.logs import log, logger
from reasoning_guard.telemetry.readings import Reading, compute_finding_readings

_GOLDEN_FRACTION = (5**0.5 - 1) / 2
_FAILURE_WINDOW, _MAX_FAILURES = 10, 3
_MIN_UNSETTLED_CALLS = 3
# A call's changes are logged, so this message must not name a field that came from a response.
_UNSETTLED_MESSAGE = (
    "no two responses of its shadows agree on a field of their records. If it need not agree, set `ignore`"
)
_SKIP_REASONS = {
    "budget": "callers may need the budget",
    "rate_limit": "callers may need the rate limit",
    "slow_start": "no header shows a spare rate limit, so their rate increases slowly",
    "server_busy": "callers need every slot that the server is known to have",
    "queue_full": "their queue is full, or the client's pool has few connections",
}


class StudyMonitor:
    """It takes no lock: at worst two threads both publish one change."""

    def __init__(self) -> None:
        self.study: Study | None = None
        self.shares: dict[Setting, float] = {}
        self.pending_weight = 0.0
        """An estimate of the route's calls since this process last added a trial."""
        self.shadow_breaker, self.adoption_breaker = CircuitBreaker(), CircuitBreaker()
        self._version: object = None
        self._changes: deque[Change] = deque(maxlen=8)
        self._findings: tuple[ShadowFinding, ...] = ()
        self._failures: deque[bool] = deque(maxlen=_FAILURE_WINDOW)
        self._unsettled_count = 0
        self._phase = random.SystemRandom().random()  # independent of the application's seed

    def draw_uniform(self) -> float:
        """Return the next term of a low-discrepancy sequence, which bounds the calls between two shadowed ones."""
        self._phase = phase = (self._phase + _GOLDEN_FRACTION) % 1
        return phase

    def record_moved_call(self, report: CallReport) -> None:
        self._failures.append(report.outcome in ("failed", "empty") and bool(report.attempts))
        if self._failures.count(True) >= _MAX_FAILURES:
            self._failures.clear()
            self.adoption_breaker.pause_requests()

    def record_fields(self, *, is_unsettled: bool) -> None:
        """One hard question may split three responses, so only consecutive shadowed calls give the notice."""
        self._unsettled_count = self._unsettled_count + 1 if is_unsettled else 0
        if self._unsettled_count >= _MIN_UNSETTLED_CALLS:
            self._changes.append(Change("field_unsettled", "shadow", None, None, _UNSETTLED_MESSAGE, applied=False))

    def refresh_study(self, guard: Guard, plan: ShadowPlan) -> None:
        version, previous = (guard.store.read_document(plan.document_key), plan.config, plan.max_share), self.study
        if version == self._version and not (previous and is_expired(previous)):
            return
        self.study = study = read_study(version[0], plan.config)
        self._version, previous = version, previous if previous and previous.last_at else None
        self.shares = {each.setting: study.compute_share(each, plan.max_share) for each in study.candidates}
        if previous and previous.config != plan.config:
            guard.store.edit_document(plan.document_key, partial(update_document, plan.config, None))
            removed = [each for each in build_findings(plan.key, previous) if each.candidate not in self.shares]
            _record_readings(plan, [*compute_finding_readings([replace(each, is_adopted=False) for each in removed])])
        self._findings = build_findings(plan.key, study) if study.last_at or previous else ()

        moves = {"adopted": 0, "back": 0}
        if previous and previous.adopted != study.adopted:
            moves["adopted" if study.adopted else "back"] = 1
            change = _describe_move(Setting(plan.key.model, plan.key.effort), previous.adopted, study.adopted)
            self._changes.append(change)
            logger.warning("route %r: %s", plan.key.route, change.message)
        readings: list[Reading] = [((metrics.MOVES, name), count) for name, count in moves.items()]
        _record_readings(plan, [*readings, *compute_finding_readings(self._findings)])

    def annotate_call(self, call: Call) -> None:
        call.state.log.shadow_findings, self._findings = self._findings, ()
        while self._changes:
            call.state.log.add_changes(self._changes.popleft())


def count_shadow(plan: ShadowPlan, result: str) -> None:
    _record_readings(plan, [((metrics.SHADOWS, result), 1)])
    if reason := _SKIP_REASONS.get(result):
        route = plan.key.route
        log.write_once((route, "shadow", result), f"route {route!r}: some shadows are skipped, since {reason}")


def _record_readings(plan: ShadowPlan, readings: Sequence[Reading]) -> None:
    for series in plan.series:
        series.record_readings(readings)


def _describe_move(own: Setting, before: Setting | None, after: Setting | None) -> Change:
    if after:
        message = f"moved from {before or own} to {after}, which its shadows showed to be within the tolerance"
        return Change("route_moved", "shadow", str(before or own), str(after), message)
    message = f"moved back to {own}, since {before} is no longer shown to be cheaper and within the tolerance"
    return Change("route_moved_back", "shadow", str(before), str(own), message)
