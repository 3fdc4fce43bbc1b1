"""The transport of a batch line: it replays the stored responses through a call, to get its report or its next send."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast, get_args

from reasoning_guard.apis.wire import Json, as_count, as_object, as_text
from reasoning_guard.batches.lines import Problem
from reasoning_guard.batches.validation import BATCH_OPTIONS, ValidLine, compute_max_cost
from reasoning_guard.budgets.errors import list_missing_tags
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.recovery import describe_truncation
from reasoning_guard.call.responses import AttemptResult, ParsedResponse, parse_failure
from reasoning_guard.call.state import Rejection
from reasoning_guard.causes import RefusalCause
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.preview import Previewer
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.plan import AttemptPlan, describe_cap
from reasoning_guard.pricing.cost import BATCH
from reasoning_guard.reports import ApiName, Attempt, CallReport, Target, Usage
from reasoning_guard.transports.pending import PendingAttempt

MAX_SENDS = 2
CANCELLED = "batch_cancelled"
_OUTPUT_ROUTE = "batch"


@dataclass(frozen=True, slots=True)
class LineError:
    """Why a line has no answer."""

    code: str
    """The server's code, the guard's cause of refusal, `truncated`, or the outcome of an unfinished response."""
    message: str
    status: int | None = None

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Send(NamedTuple):
    attempt: PendingAttempt
    output_line: Json
    """A line of the output or the error file."""


class LineOutcome:
    """It publishes nothing, and the route's history learns from the line only at `finish`."""

    def __init__(
        self, guard: Guard, body: Json, sends: Sequence[Send], *, started_at: float, tags: dict[str, str]
    ) -> None:
        context = guard.get_pinned_context(sends[0].attempt.target)
        self._call = call = Call(guard, context, body, BATCH_OPTIONS, is_published=False)
        state, self._body = call.state, body
        self._error: LineError | None = None
        state.log.tags = tags
        if context.rules.mode != "off":
            state.log.add_changes(*list_missing_tags(context, tags))
        state.log.set_start_time(started_at)
        for index, send in enumerate(sends, 1):
            state.context = guard.get_pinned_context(send.attempt.target)  # the route's model can have changed
            call.open_attempt(plan := send.attempt.to_plan(state.context, state.key))
            state.key = plan.key
            if index == MAX_SENDS:
                state.stop_retrying("a batch sends a line at most twice")
            self.last_plan, self.last_result = (
                plan,
                self._parse_line(plan, send.output_line, can_resend=index < MAX_SENDS),
            )
            call.record_results([self.last_result])
        step = state.plan_next_step()
        self.next_plan = step if isinstance(step, AttemptPlan) else None
        if self.next_plan and self.next_plan.purpose == "ask":  # the line expired
            self.next_plan = plan

    @property
    def deciding_round(self) -> int:
        state = self._call.state
        return state.response.attempt_index + 1 if state.response else len(state.log.attempts)

    @property
    def last_cost_usd(self) -> float | None:
        return self._call.state.log.attempts[-1].cost_usd

    @property
    def last_charge_usd(self) -> float:
        """What a budget is charged for the last send."""
        attempt = self._call.state.log.attempts[-1]
        return self._compute_max_cost(attempt) if attempt.cost_usd is None else attempt.cost_usd

    def revalidate_plan(self, line: ValidLine | Problem) -> AttemptPlan | None:
        """Return `next_plan`, given what the policy now makes of the line."""
        if (plan := self.next_plan) is None:
            return None
        if isinstance(line, Problem):
            self.reject_plan(f"it is now refused ({line.code})")
            self._error = LineError(line.code, line.message)
            return None
        if plan.purpose == "ask" or plan.context.target != line.plan.context.target:
            return line.plan
        return describe_cap(plan._replace(validation=line.plan.validation))

    def reject_plan(self, reason: str) -> None:
        state = self._call.state
        if self.next_plan and self.next_plan.recovery:
            state.record_rejection(self.next_plan, Rejection(reason))
            state.plan_next_step()

    def finish(self, *, is_budgeted: bool = False) -> tuple[CallReport, LineError | None]:
        report, response, error = self._call.end_call(), self._call.state.response, self._error
        if response is None:
            report = replace(report, error=error.code if error else None)
        elif response.outcome == "failed":
            error = _parse_error(as_object(response.summary.data.get("error")), None)
        elif message := describe_truncation(response, report):
            error = LineError("truncated", message)
        elif response.outcome == "empty" and response.plan.context.raise_on != "never":
            error = LineError("truncated", "The response reached its cap before any usable output.")
        elif response.outcome in ("filtered", "abandoned", "pending"):
            reason = response.summary.reason or response.outcome
            error = LineError(response.outcome, f"The server did not finish the response: {reason!r:.60}.")
        else:
            error = None
        unpriced = [attempt for attempt in report.attempts if attempt.cost_usd is None]
        if is_budgeted and (estimate_usd := sum(map(self._compute_max_cost, unpriced))):
            report = replace(report, estimated_cost_usd=estimate_usd)
        return report, error

    def _compute_max_cost(self, attempt: Attempt) -> float:
        return compute_max_cost(self._call.plan, self._body, attempt.cap) or 0.0

    def _parse_line(self, plan: AttemptPlan, line: Json, *, can_resend: bool) -> AttemptResult:
        response = as_object(line.get("response"))
        status, body = as_count(response.get("status_code")), as_object(response.get("body"))
        self._call.state.log.request_id = as_text(response.get("request_id"))
        if status == 200:
            return self._call.parse_response(body, {})
        self._error = error = _parse_error(as_object(line.get("error") or body.get("error")), status)
        if status is None:
            is_resent = can_resend and error.code == "batch_expired"
            return RequestFailure(name=error.code, sdk_retry="allow" if is_resent else None)
        result = parse_failure(plan, RequestFailure.from_body(status, body))
        if not isinstance(result, ParsedResponse):
            self._call.state.stop_retrying("the server rejected the line")
        return result


def build_refusal_report(problem: Problem, *, route: str, host: str, tags: dict[str, str]) -> CallReport:
    cause = cast(RefusalCause, problem.code if problem.code in get_args(RefusalCause) else "unsupported_param")
    return CallReport(
        route=route,
        model=problem.model,
        effort=None,
        outcome="failed",
        changes=(),
        attempts=(),
        usage=Usage(),
        wasted_tokens=0,
        cost_usd=0.0,
        cost_partial=False,
        reasoning_cost_usd=None,
        wasted_cost_usd=0.0,
        api=problem.api,
        host=host,
        started_at=time.time(),
        duration_s=0.0,
        asked_cap=None,
        floor=None,
        error=problem.code,
        refused=None if problem.code == CANCELLED else cause,
        tags=tags,
    )


def _parse_error(error: Json, status: int | None) -> LineError:
    code = as_text(error.get("code") or error.get("type")) or str(status or "failed")
    message = str(error.get("message") or "The server gave no reason.")
    return LineError(code, message.encode(errors="replace").decode(), status)  # it may quote half a surrogate pair


class OutputReader:
    """Reports on the server's output files. They name neither the host nor the request, so OpenAI's prices apply."""

    def __init__(self) -> None:
        self._previewer = Previewer(None, base_url="https://api.openai.com/v1")

    def build_report(self, line: Json, *, undated_at: float) -> CallReport:
        body = as_object(as_object(line.get("response")).get("body"))
        api: ApiName = "chat" if "choices" in body else "responses"
        model = as_text(body.get("model")) or "unknown"
        effort, cap = as_text(as_object(body.get("reasoning")).get("effort")), as_count(body.get("max_output_tokens"))
        attempt = PendingAttempt(
            Target(_OUTPUT_ROUTE, self._previewer.host, api, model), effort, cap, cap, completion_window=BATCH
        )
        created = body.get("created_at") or body.get("created")
        started_at = created if isinstance(created, int | float) else undated_at
        outcome = LineOutcome(
            self._previewer.guard, {"model": model}, [Send(attempt, line)], started_at=started_at, tags={}
        )
        return replace(outcome.finish()[0], effort=effort)
