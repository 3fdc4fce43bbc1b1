"""Collects a call's attempts and changes into its report. It holds no prompt."""

import time

from reasoning_guard.apis.wire import as_text
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.causes import RefusalCause
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.reasoning import retract_effort_changes
from reasoning_guard.pricing import cost as costs
from reasoning_guard.pricing.cost import BATCH, Cost, sum_costs
from reasoning_guard.reports import (
    NO_USAGE,
    Attempt,
    CallReport,
    Change,
    Outcome,
    RetryOf,
    ShadowFinding,
    Usage,
    list_wasted_attempts,
    sum_known,
)


class ReportBuilder:
    changes: tuple[Change, ...] = ()
    shadow_findings: tuple[ShadowFinding, ...] = ()
    estimated_cost_usd: float | None = None
    first_chunk_s: float | None = None
    first_token_s: float | None = None
    request_id: str | None = None
    """Of the attempt in flight."""
    trace_id: str | None = None
    _service_tier: str | None = None
    _backoff_s = 0.0

    def __init__(self) -> None:
        self.started_at, self._started_counter = time.time(), time.perf_counter()
        self.tags: dict[str, str] = {}
        self.attempts: list[Attempt] = []
        self._costs: list[Cost] = []

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started_counter

    def set_start_time(self, started_at: float) -> None:
        """For a call that another process began."""
        self._started_counter -= self.started_at - started_at
        self.started_at = started_at

    def add_changes(self, *changes: Change) -> None:
        self.changes += tuple(change for change in changes if change not in self.changes) if self.changes else changes

    def add_ignored_effort(self, notice: Change) -> None:
        self.changes = retract_effort_changes((*self.changes, notice))

    def add_estimated_cost(self, cost_usd: float) -> None:
        if cost_usd:
            self.estimated_cost_usd = (self.estimated_cost_usd or 0) + cost_usd

    def record_chunk(self, *, has_visible_token: bool) -> None:
        self.first_chunk_s = self.first_chunk_s or self.elapsed_s
        if has_visible_token:
            self.first_token_s = self.first_token_s or self.elapsed_s

    def add_attempt(self, plan: AttemptPlan, result: AttemptResult, retry_of: RetryOf | None) -> None:
        carried_tokens = plan.carried_tokens
        if isinstance(result, ParsedResponse):
            summary, cost, truncation, error = result.summary, result.cost, result.truncation, result.error_name
            data, usage, choices, request_id = summary.data, summary.billed.usage, summary.choices, result.request_id
            carried_tokens *= result.is_continuation
            result.attempt_index = len(self.attempts)
            if summary.ending == "stopped" and not plan.context.dialect.is_known_reason(summary.reason):
                self.add_changes(_describe_unknown_finish_reason(str(summary.reason)[:40]))
        else:
            cost, truncation, error = costs.NO_USAGE_COST if result.may_be_billed else costs.FREE, None, result.name
            data, usage, choices, request_id = result.partial_data, NO_USAGE, 1, result.headers.get("x-request-id")
            self._backoff_s += result.backoff_s
        attempt = Attempt(
            cap=plan.cap,
            effort=plan.validation.effort,
            outcome=result.outcome,
            usage=usage,
            cost_usd=cost.usd,
            cut=truncation,
            error=error,
            retry_of=retry_of,
            choices=choices,
            target=plan.context.target,
            purpose=plan.purpose,
            carried_tokens=carried_tokens,
            response_id=as_text(data.get("id")) or None,
            request_id=request_id or self.request_id,
        )
        self.attempts.append(attempt)
        self._costs.append(cost)
        self.request_id, self._service_tier = None, as_text(data.get("service_tier")) or self._service_tier

    def build_report(
        self, first_plan: AttemptPlan, result: AttemptResult | None, refused: RefusalCause | None, waited_s: float
    ) -> CallReport:
        """`result` is what the caller gets, or `None` while the call is pending."""
        attempts, context, key = self.attempts, first_plan.context, first_plan.key
        outcome: Outcome = result.outcome if result else "pending"
        deciding, returned_index, error = attempts[-1] if attempts else None, None, None
        if isinstance(result, ParsedResponse):
            deciding, returned_index = (
                attempts[result.attempt_index],
                None if outcome == "empty" else result.attempt_index,
            )
        elif result:
            outcome = "abandoned" if result.is_cancellation else outcome
            error = type(result.error).__name__ if result.error else None if result.status else result.name
        cost = sum_costs(self._costs) if attempts or result else Cost(None)
        is_simple = len(attempts) == 1 and not attempts[0].cut
        wasted = () if is_simple else list_wasted_attempts(attempts, returned_index)
        return CallReport(
            route=context.target.route,
            model=context.target.model,
            effort=first_plan.validation.effort,
            outcome=outcome,
            changes=self.changes,
            attempts=tuple(attempts),
            usage=attempts[0].usage if len(attempts) == 1 else Usage.total(attempt.usage for attempt in attempts),
            wasted_tokens=sum_known(attempt.usage.output_tokens for attempt in wasted) if wasted else 0,
            cost_usd=cost.usd,
            cost_partial=cost.partial,
            reasoning_cost_usd=cost.reasoning_usd,
            wasted_cost_usd=sum_known(attempt.cost_usd for attempt in wasted) if wasted else 0.0,
            api=context.target.api,
            host=context.target.host,
            started_at=self.started_at,
            duration_s=self.elapsed_s,
            asked_cap=key.own_cap,
            floor=first_plan.estimate.recommended_cap if first_plan.estimate else None,
            mode=context.rules.mode,
            unpriced=cost.unpriced,
            estimated_cost_usd=self.estimated_cost_usd,
            first_chunk_s=self.first_chunk_s,
            first_token_s=self.first_token_s,
            forced=returned_index is not None and attempts[returned_index].purpose == "force",
            error=error,
            refused=refused,
            tags=self.tags,
            response_id=deciding.response_id if deciding else None,
            request_id=deciding.request_id if deciding else self.request_id,
            service_tier=BATCH if key.completion_window == BATCH else self._service_tier,
            streamed=key.streams,
            shadow_findings=self.shadow_findings,
            wait_s=waited_s + self._backoff_s,
            trace_id=self.trace_id,
            policy_tables=context.route.tables,
            policy_version=context.route.policy_version,
        )


def _describe_unknown_finish_reason(reason: str) -> Change:
    message = (
        f"a response ended with the unknown reason {reason!r}, so it counts as truncated. "
        "If it means that the response finished, add it to the server's finish_reasons."
    )
    return Change("unknown_finish_reason", "finish_reason", reason, None, message, applied=False)
