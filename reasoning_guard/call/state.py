"""The state machine of one call. It plans each attempt, records each result, and decides when the call is over."""

from typing import NamedTuple

from reasoning_guard.apis.usage import sum_usages
from reasoning_guard.apis.wire import Json
from reasoning_guard.call.deadline import CallOptions, Deadline, Wait
from reasoning_guard.call.failures import REJECTION_STATUSES, RequestFailure
from reasoning_guard.call.report_builder import ReportBuilder
from reasoning_guard.call.responses import AttemptResult, ParsedResponse, is_empty_continuation, is_improvement
from reasoning_guard.call.retry_policy import (
    FailureCause,
    UnconfirmedLimit,
    find_failure_cause,
    plan_rate_limit_wait,
)
from reasoning_guard.causes import RefusalCause
from reasoning_guard.conversations.conversation import Conversation
from reasoning_guard.conversations.state_editor import STATE_MESSAGES, StateEditor
from reasoning_guard.errors import GuardError
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.first_attempt import apply_server_limits, plan_first_attempt
from reasoning_guard.preflight.plan import (
    MIN_CAP,
    NO_LIMIT,
    TIMEOUT_REASON,
    AttemptPlan,
    TokenLimit,
    build_body,
    observe_plan,
)
from reasoning_guard.preflight.reasoning import STREAM, can_stream_internally, drop_control_changes
from reasoning_guard.preflight.server_limits import REJECTED_CAP_REASON, ServerLimits
from reasoning_guard.preflight.validation import validate_request
from reasoning_guard.pricing.cost import BATCH
from reasoning_guard.reports import CallReport, Change, Outcome, RetryOf
from reasoning_guard.stores.state import State
lazy from reasoning_guard.call.error_parser import (
    NO_CONTINUATION,
    Correction,
    is_about_length,
    is_effort_refusal,
    parse_correction,
    suspect_added_control,
)
lazy from reasoning_guard.call.pending_recovery import CallView, PendingRecovery
lazy from reasoning_guard.call.recovery import describe_obstacle, describe_stop

_MAX_RESENDS = 6
"""After the server rejects a request. They are not billed, but each is a round trip."""
_LIMIT_REASONS: dict[FailureCause, str] = {
    "rejected": REJECTED_CAP_REASON,
    "rate_limit": "the rate limit",
    "timeout": TIMEOUT_REASON,
}


class Rejection(NamedTuple):
    """A limiter's answer that an attempt may not be sent."""

    reason: str
    """Completes "the response was not retried: "."""
    error: Exception | None = None
    """Raised if the call has no response to return. The default is a `GuardError` with the reason."""
    cause: RefusalCause | None = None
    param: str | None = None


class CallState:
    """A call plans its first attempt until a response arrives, then recovers while `_recovery` is set, and ends."""

    def __init__(
        self,
        context: RouteContext,
        request: Json,
        options: CallOptions,
        store: State,
        server: ServerLimits,
        conversation: Conversation | None = None,
    ) -> None:
        self.context, self.request, self.options, self.server = context, request, options, server
        self.key = context.describe_request(request, streams=options.is_stream)
        if options.carrier == "batch":  # a batch is a service tier of its own, so the route's is not asked for
            self.key = self.key._replace(completion_window=BATCH, names_tier=True)
        if options.carrier != "http":
            self.key = self.key._replace(is_detached=True)
        self.deadline = Deadline(options)
        self.log = ReportBuilder()
        self.response: ParsedResponse | None = None
        """The best response so far, which the caller gets."""
        self.last_sample: ParsedResponse | None = None
        """The latest response that shows how long the route's responses are."""
        self.failure: RequestFailure | None = None
        """What the caller gets if there is no `response`."""
        self.overrides: tuple[CapabilityOverride, ...] = ()
        """Learned from rejections. They apply to this call alone until the server accepts a request with them."""
        self.summed_usage: Json | None = None
        """Set when the call ends, if the server's own `usage` leaves out an attempt."""
        self.sdk_retry_count = 0
        self.is_finished = False
        self.is_idle = False
        """Only the application can make it progress, as with a stream that is not being read. Nothing waits for it."""
        self._store = store
        self._usages: tuple[Json, ...] = ()
        self._recovery: PendingRecovery | None = None
        self.is_discarded = False
        self._stop_reason: str | None = None
        self._retry_of: RetryOf | None = None
        self.cap_limit = NO_LIMIT
        """What this call's own failures allow."""
        self._unconfirmed: UnconfirmedLimit | None = None
        self._wait: Wait | None = None
        self._refused: RefusalCause | None = None
        self.conversation = conversation
        self.editor = StateEditor(request, conversation) if conversation and conversation.records_outputs else None
        if self.editor:
            self._edit_state(self.editor)
        self.first_plan = self._plan_first_attempt()

    def plan_next_step(self) -> AttemptPlan | Wait | None:
        """Return `None` when the call is over."""
        if self.is_finished:
            return None
        if wait := self._wait:
            self._wait = None
            return wait
        if self._recovery:
            return (plan := self._plan_recovery(self._recovery)) and self._choose_streaming(plan)
        if self.log.attempts or self.deadline.waited_s:
            self.first_plan = self._plan_first_attempt()
        if refusal := self.first_plan.validation.refusal:
            self.record_rejection(self.first_plan, Rejection(refusal.message, None, refusal.cause, refusal.param))
            return None
        return self._choose_streaming(self.first_plan)

    def record_start(self, plan: AttemptPlan) -> None:
        if plan.purpose == "ask":
            self.first_plan = plan
        elif self._retry_of is None:
            self._retry_of = "force" if plan.purpose == "force" else "cut"
        self.log.add_changes(*plan.validation.changes, *plan.cap_changes)

    def record_result(self, plan: AttemptPlan, result: AttemptResult) -> None:
        self.log.add_attempt(plan, result, self._retry_of)
        if self.options.is_stream:
            self.deadline.restart_timeout()
        if isinstance(result, ParsedResponse):
            self._record_response(result)
        elif result.sdk_retry in ("allow", "replan"):
            self._record_sdk_retry(plan, result)
        else:
            self.failure = result
            if result.is_final:
                self.response = None
            if result.is_final or not self._prepare_resend(plan, result):
                self.is_finished = True

    def record_rejection(self, plan: AttemptPlan, rejection: Rejection) -> None:
        if self._recovery and plan.purpose in ("recover", "resample"):
            self._recovery.retry_obstacle = rejection.reason  # a forced answer may still follow
            return
        self.is_finished = True
        if self._recovery:
            self.log.add_changes(describe_obstacle(self._recovery.response, rejection.reason))
        elif self.failure and self.failure.error and self.failure.may_be_billed:
            self.failure.error.add_note(f"reasoning-guard did not repeat it: {rejection.error or rejection.reason}")
        else:
            self.record_start(plan)
            error = rejection.error or (None if rejection.cause else GuardError(f"Not sent: {rejection.reason}."))
            name = type(error).__name__ if error else "UnsupportedRequestError"
            self.failure = RequestFailure(name=name, error=error, message=rejection.reason, param=rejection.param)
            self._refused = rejection.cause

    def record_interruption(self, error: BaseException) -> None:
        """End the call on an exception from outside a request, such as a cancellation during a wait."""
        outcome: Outcome = "failed" if isinstance(error, Exception) else "abandoned"
        self.response, self.failure = None, RequestFailure(name=type(error).__name__, outcome=outcome, error=error)
        self.is_finished = True

    def stop_retrying(self, reason: str) -> None:
        """The attempt in flight is the last."""
        self._stop_reason = reason

    def discard_result(self, reason: str) -> None:
        """Nobody waits for the attempt in flight, so its cancellation says nothing about a timeout."""
        self.stop_retrying(reason)
        self.is_discarded = True

    def sum_usage(self) -> None:
        """Give the response a `usage` with the output of every attempt."""
        if len(self._usages) < 2 or not (self.response and self.response.summary.data):
            return
        if total := sum_usages(self._usages, self.context.api.usage_names, self.context.dialect):
            summary, self.summed_usage = self.response.summary, total
            self.response.summary = summary._replace(data={**summary.data, "usage": total})

    def forget_responses(self) -> None:
        self.response = self.last_sample = self._recovery = None

    def build_report(self, *, is_pending: bool = False) -> CallReport:
        result = None if is_pending else self.response or self.failure
        return self.log.build_report(self.first_plan, result, self._refused, self.deadline.waited_s)

    # Planning

    def _plan_first_attempt(self) -> AttemptPlan:
        plan = plan_first_attempt(self.context, self.key, self._store, self.options.carrier)
        plan = apply_server_limits(plan, self.request, self.server, self.cap_limit)
        return observe_plan(plan) if self.context.is_observing else plan

    def _plan_recovery(self, recovery: PendingRecovery) -> AttemptPlan | None:
        view = CallView(
            context=self.context,
            request=self.request,
            store=self._store,
            attempts=self.log.attempts,
            apply_limits=lambda plan: apply_server_limits(plan, self.request, self.server, self.cap_limit),
            remaining_s=self.deadline.get_remaining_s(),
            stop_reason=self._stop_reason,
            has_usable_output=not (self.response and self.response.outcome == "empty"),
            is_http=self.options.carrier == "http",
        )
        plan, obstacle = recovery.plan_attempt(view)
        if self.context.is_observing:
            if plan and not any(
                change.cause == "cap_raised" for change in self.log.changes
            ):  # that would have sufficed
                self.log.add_changes(*observe_plan(plan).cap_changes)
            plan = None
        elif plan is None and obstacle:
            self.log.add_changes(describe_obstacle(recovery.response, obstacle))
        self.is_finished = plan is None
        return plan

    def _choose_streaming(self, plan: AttemptPlan) -> AttemptPlan:
        """An unstreamed call is streamed if the guard may have to stop it."""
        context = self.context
        has_looped = context.rules.stop_loops and context.target.route in self.server.looped_routes
        if plan.key.streams or context.is_observing or not (has_looped or STREAM in plan.validation.control.controls):
            return plan
        return plan._replace(streams_internally=can_stream_internally(context, plan.key))

    # Results

    def _record_response(self, response: ParsedResponse) -> None:
        recovery = response.plan.recovery
        if response.own_usage and response.usage.output_tokens:
            self._usages += (response.own_usage,)
        if self._unconfirmed:
            self._unconfirmed.confirm_limit(self.server)
        self._unconfirmed, self._retry_of = None, None
        if recovery and recovery.prefix and is_empty_continuation(response, recovery.prefix):
            self._discard_prefix()  # the same truncation is recovered again, from the start
            if response.outcome == "empty":  # a response with text may really have ended at the cap
                self._add_override(NO_CONTINUATION.override)
            return
        if response.verification and response.verification.notice:
            self.log.add_ignored_effort(response.verification.notice)
        if response.was_stopped:
            self.log.add_changes(describe_stop(response))
        if response.is_reasoning and response.shows_length and response.plan.purpose != "force":
            self.last_sample = response
        if self.response is None or response.is_final or is_improvement(response, self.response):
            self.response = response
        if response.needs_recovery:
            retry_count = self._recovery.retry_count if self._recovery else 0
            self._recovery = PendingRecovery(self.context, response, self.request, retry_count)
            self.cap_limit = self.cap_limit if self.cap_limit.tokens else NO_LIMIT
        else:
            self.is_finished = True

    def _record_sdk_retry(self, plan: AttemptPlan, failure: RequestFailure) -> None:
        self.sdk_retry_count += 1
        self.failure, self._retry_of = failure, "transport"
        if failure.retry_after_s and failure.status is None:  # a broken stream, for which the SDK has not backed off
            self._wait = self.deadline.plan_wait(seconds=failure.retry_after_s)
        if not plan.recovery:
            self.deadline.restart_timeout(failure.resent_at)
            if failure.sdk_retry == "replan" and plan.is_increased:
                self._lower_cap(plan, failure, "timeout" if failure.is_too_slow else "rejected")

    def _prepare_resend(self, plan: AttemptPlan, failure: RequestFailure) -> bool:
        """Return whether another attempt can avoid `failure`, and adjust the state so that it does."""
        rejection_count = sum(attempt.retry_of == "rejection" for attempt in self.log.attempts)
        if self._stop_reason or failure.is_safety_block or rejection_count >= _MAX_RESENDS:
            return False
        key = self.key
        if (
            key.repeat_hazard
            and key.has_hosted_tools
            and not (failure.was_immediate or failure.param in dict(key.caps))
        ):
            if find_failure_cause(plan, failure, self.server) == "rejected":
                UnconfirmedLimit.from_failure(plan, failure, self.request).confirm_limit(self.server)
            return False  # a tool may have run before the error
        self._retry_of = "rejection"
        if plan.recovery or self.context.is_observing or not failure.may_be_about_messages:
            return self._prepare_correction(plan, failure, rejection_count)
        self.editor = editor = self.editor or StateEditor(self.request, None)
        is_new = editor.record_error(self.context, f"{failure.code} {failure.message}")
        if (self._edit_state(editor) and is_new) or self._prepare_correction(plan, failure, rejection_count):
            return True
        return editor.revert_edits() and self._edit_state(editor)

    def _edit_state(self, editor: StateEditor) -> bool:
        """Return whether the request has changed."""
        earlier, (self.request, changes) = self.request, editor.build_request(self.context, self.key)
        self.log.changes = (*(change for change in self.log.changes if change.cause not in STATE_MESSAGES), *changes)
        return self.request != earlier

    def _prepare_correction(self, plan: AttemptPlan, failure: RequestFailure, rejection_count: int) -> bool:
        is_rejection = failure.status in REJECTION_STATUSES
        if plan.carried_tokens and (is_rejection or failure.status in (404, 500, 501)) and not is_about_length(failure):
            self._discard_prefix()
            return failure.status == 500 or self._apply_correction(plan, NO_CONTINUATION)
        if is_rejection or is_effort_refusal(plan, failure):
            sent = self.context.describe_request(build_body(plan, self.request), streams=self.options.is_stream)
            correction = parse_correction(plan, sent, failure)
            is_explained = bool(correction or rejection_count or find_failure_cause(plan, failure, self.server))
            if suspected := suspect_added_control(plan, failure, is_explained=is_explained):
                return self._apply_correction(plan, suspected, is_withdrawal=True)
            if correction:
                return self._apply_correction(plan, correction)
            if plan.purpose == "force" and not is_about_length(failure):
                self._discard_prefix()
                return True  # `plan_forced_answer` chooses another way to ask

        cause = find_failure_cause(plan, failure, self.server)
        if cause == "timeout":
            if failure.error and not plan.recovery:
                failure.error.add_note(f"reasoning-guard had raised the cap to {plan.cap:,}.")
            return False
        # A lower cap would not help the caller's own request, or a retry of a size that the server has accepted.
        is_usual_size = cause is None or (plan.recovery and (plan.cap or 0) <= self.server.max_accepted_cap)
        may_wait = failure.may_be_token_rate and is_usual_size and not self.context.is_observing
        if may_wait and (wait := plan_rate_limit_wait(failure, self.server, self.options, self.deadline)):
            message = "waited for a rate limit that increased caps had drawn on"
            self.log.add_changes(Change("rate_limit_awaited", "timeout", None, None, message))
            self._wait, self._retry_of = wait, "transport"
            return True
        may_repair = (
            self.context.rules.on_invalid == "repair" and not plan.recovery and failure.status in (400, 413, 422)
        )
        return bool(plan.cap and (cause or may_repair)) and self._lower_cap(plan, failure, cause or "rejected")

    def _lower_cap(self, plan: AttemptPlan, failure: RequestFailure, cause: FailureCause) -> bool:
        """Return whether the next attempt gets a lower cap than `plan`."""
        unconfirmed = UnconfirmedLimit.from_failure(plan, failure, self.request)
        limit = unconfirmed.limit
        self.cap_limit = TokenLimit(limit.cap + plan.carried_tokens, _LIMIT_REASONS[cause])
        if self.key.cap and not plan.recovery and not (unconfirmed.is_stated and MIN_CAP <= limit.cap < self.key.cap):
            self.cap_limit = TokenLimit(0)  # the caller's own cap is sure to do what the SDK alone does
        if failure.sdk_retry == "replan":
            pass  # the server failed in a way that says nothing of its limits
        elif plan.recovery or cause == "rate_limit" or limit.stated_input_tokens is not None:
            unconfirmed.confirm_limit(self.server)  # nothing but the cap explains these
        else:
            self._unconfirmed = unconfirmed
        if plan.recovery:
            return True
        cap = self._plan_first_attempt().cap
        if self.context.is_observing or (cap is not None and cap >= (plan.cap or 0)):
            return False
        if plan.is_increased or self.key.cap is None:
            message = f"the cap of {plan.cap:,} was reverted after the request failed with {failure.name}"
            self.log.add_changes(Change("cap_undone", self.context.api.cap_names[0], plan.cap, cap, message))
        return True

    def _apply_correction(self, plan: AttemptPlan, correction: Correction, *, is_withdrawal: bool = False) -> bool:
        """Return whether the request is worth sending again. `is_withdrawal` if it undoes the guard's own addition."""
        earlier = self.context
        is_new = not any(c.cause == "server_refused" and c.param == correction.param for c in self.log.changes)
        self._add_override(correction.override)
        if is_withdrawal and not plan.recovery:
            self.log.changes = drop_control_changes(self.log.changes)
        if plan.recovery or is_withdrawal:
            is_applied = is_withdrawal or plan.purpose == "force" or correction is NO_CONTINUATION
        elif correction.override.min_caps:
            is_applied = (self._plan_first_attempt().cap or 0) > (plan.cap or 0)
        else:
            validation = validate_request(self.context, self.key)
            is_changed = validation.edits != plan.validation.edits or self.context.cap_name != earlier.cap_name
            is_applied = is_new and is_changed and not validation.refusal and not earlier.is_observing
        subject = f"a request to which the guard had added {correction.param}" if is_withdrawal else correction.param
        message = f"the server refused {subject} for {earlier.target.model}"
        self.log.add_changes(Change("server_refused", correction.param, None, None, message, is_applied))
        return is_applied

    def _discard_prefix(self) -> None:
        if self._recovery:
            self._recovery.prefix = None

    def _add_override(self, override: CapabilityOverride) -> None:
        self.overrides += (override,)
        self.context = self.context.apply_override(override)
