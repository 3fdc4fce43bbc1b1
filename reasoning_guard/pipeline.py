"""Drives a call's state machine: plan, acquire leases, send, record, release, and at the end publish one report.

Every call goes through `Call.run_attempts`, except that a batch reserves and sends its lines together.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from reasoning_guard.apis.base import ResponseSummary
from reasoning_guard.apis.dialect import detect_kind_from_headers, detect_kind_from_response
from reasoning_guard.apis.wire import Json
from reasoning_guard.budgets.scopes import Scopes, add_to_totals, merge_tags
from reasoning_guard.call.classification import MonitoredStream
from reasoning_guard.call.deadline import CallOptions, Wait
from reasoning_guard.call.failures import RequestFailure, SdkRetry
from reasoning_guard.call.responses import AttemptResult, ParsedResponse, parse_response, price_response
from reasoning_guard.call.retry_policy import decide_sdk_retry
from reasoning_guard.call.state import CallState, Rejection
from reasoning_guard.context import verifier_calls
from reasoning_guard.conversations.conversation import Conversation
from reasoning_guard.effects import Flow, RunBlocking, Sleep
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.learning import learn_from_failure, learn_from_headers, learn_from_response, record_lengths
from reasoning_guard.limiters.base import Lease, Limiter
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import NO_LIMIT, AttemptPlan, limit_cap
from reasoning_guard.preflight.server_limits import ServerLimits
from reasoning_guard.pricing.cost import NO_PRICE
from reasoning_guard.registry.hosts import COMPATIBLE
from reasoning_guard.reports import NO_USAGE, CallReport, Change, attach_report
from reasoning_guard.telemetry.spans import CallSpan
lazy from reasoning_guard.budgets.unknown_cost import estimate_unknown_cost


class Transport(Protocol):
    def send_attempt(self, call: Call, plan: AttemptPlan) -> Flow[Iterable[AttemptResult]]:
        """Return the failures that the SDK retried, and then the attempt's result.

        A transport whose result comes later leaves it out, and passes it to `run_attempts` when it arrives.
        """


class Call:
    """Connects one `CallState` to its limiters, the shared estimates and telemetry."""

    report: CallReport | None = None
    """Set when the call ends."""
    plan: AttemptPlan
    """Of the latest attempt."""
    is_background = False
    create_fallback: Callable[[CallReport], Call | None] | None = None
    """Returns the call that continues this one's stream, if this one fails before the caller has seen output."""
    _is_detecting_kind = False

    def __init__(
        self,
        guard: Guard,
        context: RouteContext,
        request: Json,
        options: CallOptions,
        *,
        account: int = 0,
        scopes: Scopes = (),
        conversation: Conversation | None = None,
        is_published: bool = True,
    ) -> None:
        """`account` is equal for calls with the same credentials. Unless `is_published`, telemetry gets nothing."""
        target = context.target
        server = guard.shared.server_limits.get_or_add((target.host, target.model, account), ServerLimits)
        if context.rules.mode == "off":  # only a socket, a batch or `client.vote` still has a call
            scopes, is_published = (), False
        self.guard, self.scopes, self.is_published = guard, scopes, is_published
        self.state = state = CallState(context, request, options, guard.store, server, conversation)
        self.plan = state.first_plan
        self.conversation = conversation = None if target.is_shadow else conversation
        """Remembers the response. No conversation continues from a shadow's."""
        if conversation and conversation.previous:
            state.log.add_changes(*conversation.describe_setting(self.plan))
        self.limiters: tuple[Limiter, ...] = guard.select_limiters(context, scopes)
        self.leases: list[Lease] = []
        self.store_waits: list[Callable[[], None]] = []
        """They block, and run before the caller gets a result."""
        verifier_reports = verifier_calls.get()
        self.listeners: list[Callable[[CallReport], object]] = []
        if verifier_reports is not None:
            self.listeners.append(verifier_reports.append)
        if scopes:
            state.log.tags = merge_tags(scopes)
        self._open_attempt: list[AttemptPlan] = []
        labels, port = self.plan.validation.labels, guard.shared.server_ports.get(target.host)
        self._span = guard.telemetry.start_span(labels, target.api, port) if is_published else CallSpan(None)
        state.log.trace_id = self._span.trace_id
        self._open_span = [self._span]
        if self.plan.estimate:
            guard.shared.advisor.read_request(context, state.key, request)

    def run_attempts(self, transport: Transport, results: Iterable[AttemptResult] = ()) -> Flow[None]:
        """Run until the call ends, or until its transport defers a result. `results` resumes it after that."""
        state = self.state
        try:
            self.record_results(results)
            while not self._open_attempt and (step := state.plan_next_step()):
                if isinstance(step, AttemptPlan):
                    step = yield from self._acquire_leases(step)
                if isinstance(step, Wait):
                    yield Sleep(step.seconds)
                elif step:
                    self.open_attempt(step)
                    with self._span:
                        results = yield from transport.send_attempt(self, step)
                    self.record_results(results)
        except BaseException as error:
            state.record_interruption(error)
            attach_report(error, self.end_call())
            raise
        if not self._open_attempt:
            self.end_call()
        # An open stream has no owner yet, so a cancellation here would leak its connection.
        can_wait = (self.report or self.is_background) and not (state.failure and state.failure.is_cancellation)
        while self.store_waits and can_wait:
            yield RunBlocking(self.store_waits.pop())

    def finish_with(self, result: AttemptResult) -> None:
        """End the call on the open attempt, without blocking. It does nothing if no attempt is open."""
        self.state.stop_retrying("its caller had stopped reading")
        if self._open_attempt:
            self.record_results([result])
            self.state.plan_next_step()  # it only notes why a truncation is not retried
            self.end_call()

    def discard_report(self) -> None:
        """End a call that never ran, or that another process reports."""
        self.is_published, self.listeners, self.scopes = False, [], ()
        self.end_call()

    def get_report(self) -> CallReport:
        return self.report or self.state.build_report(is_pending=True)

    # For transports

    def open_attempt(self, plan: AttemptPlan) -> None:
        self.plan = plan
        self.state.record_start(plan)
        self._open_attempt.append(plan)

    def decide_sdk_retry(self, failure: RequestFailure) -> SdkRetry:
        if self.state.is_discarded:
            return "forbid"
        state, is_single_use = self.state, any(lease.is_single_use for lease in self.leases)
        return decide_sdk_retry(
            self.plan, failure, state.server, state.options, state.deadline, has_single_use_lease=is_single_use
        )

    def record_acceptance(self, headers: Mapping[str, str]) -> None:
        """The server accepted the request, so the overrides that shaped it apply to other calls too."""
        state, shared = self.state, self.guard.shared
        state.log.request_id = headers.get("x-request-id")
        learn_from_headers(state.server, self.plan, headers)
        for override in state.overrides:
            shared.add_override(state.context.target, override)
        state.overrides = ()
        if state.editor and (state_error := state.editor.record_acceptance(self.plan)):
            shared.add_override(state.context.target, CapabilityOverride(state_error=state_error))
        if state.context.host.kind == COMPATIBLE and shared.should_detect_kind(state.context.target):
            self._is_detecting_kind = True
            self._set_server_kind(detect_kind_from_headers(headers.get))

    def parse_response(
        self, data: Json, headers: Mapping[str, str], stream: MonitoredStream | None = None
    ) -> ParsedResponse:
        """A response that cannot be read or priced is still the caller's."""
        part = "reading"
        response = None
        try:
            if self._is_detecting_kind:
                self._set_server_kind(detect_kind_from_response(data))
            response = parse_response(self.plan, data, self.state.request, stream)
            part = "pricing"
            # Azure's Responses API names the deployment in the body, and the model in a header.
            served_model = headers.get("x-ms-served-model") if self.plan.context.host.names_deployments else None
            response.cost = price_response(response, served_model)
        except Exception as fault:
            self.guard.telemetry.record_fault(part, fault)
            if response is None:
                return ParsedResponse(self.plan, ResponseSummary({}, "finished"), "completed", False, NO_USAGE)
            response.cost = NO_PRICE
        return response

    def record_output(self, data: Json) -> None:
        """Remember the response that the caller gets, for the next request of its conversation."""
        try:
            if self.conversation:
                self.conversation.record_output(self.state.first_plan, data)
        except Exception as fault:
            self.guard.telemetry.record_fault("conversations", fault)

    def record_results(self, results: Iterable[AttemptResult]) -> None:
        state = self.state
        for result in results:
            is_retried = isinstance(result, RequestFailure) and result.sdk_retry == "allow"
            if not (self._open_attempt if is_retried else _pop_item(self._open_attempt)):
                return  # another thread has ended the attempt
            if isinstance(result, ParsedResponse):
                learn_from_response(self.guard, state.server, result)
            else:
                learn_from_failure(state.server, self.plan, result)
            if not isinstance(result, ParsedResponse) or (result.cost.usd is None and result.cost is not NO_PRICE):
                self._estimate_cost(result)
            if not is_retried:
                self._release_leases(self.plan, result)
            state.record_result(self.plan, result)

    # Internals

    def _acquire_leases(self, plan: AttemptPlan) -> Flow[AttemptPlan | Wait | None]:
        """Take a lease from every limiter and return the plan with the lowest cap that they grant, or take none."""
        state = self.state
        for limiter in self.limiters:
            try:
                decision = limiter.acquire_lease(state, plan)
                if not (decision is None or isinstance(decision, (Lease, Wait, Rejection))):
                    decision = yield from decision
            except Exception as fault:
                if state.response is None:
                    raise
                self.guard.telemetry.record_fault("limiter", fault)
                decision = Rejection("a limiter failed")
            if isinstance(decision, Lease):
                self.leases.append(decision)
                if decision.limit is NO_LIMIT or plan.context.is_observing:
                    continue
                plan = limit_cap(plan, decision.limit)
                is_too_low = plan.cap is not None and plan.cap < plan.min_cap
                decision = Rejection(f"the cap is limited by {plan.limited_by}") if is_too_low else None
            if decision is not None:
                self._release_leases(plan, None)
                if isinstance(decision, Wait):
                    return decision
                state.record_rejection(plan, decision)
                return None
        return plan

    def _estimate_cost(self, result: AttemptResult) -> None:
        """A budget's lease reports what it charged instead."""
        try:
            if not any(lease.estimates_cost for lease in self.leases):
                self.state.log.add_estimated_cost(
                    estimate_unknown_cost(self.state, self.plan, result, self.guard.store)
                )
        except Exception as fault:
            self.guard.telemetry.record_fault("pricing", fault)

    def _release_leases(self, plan: AttemptPlan, result: AttemptResult | None) -> None:
        leases, self.leases = self.leases, []
        for lease in leases:
            try:
                if wait := lease.release(self.state, plan, result):
                    self.store_waits.append(wait)
            except Exception as fault:
                self.guard.telemetry.record_fault("limiter", fault)

    def _set_server_kind(self, kind: str | None) -> None:
        if kind:
            self._is_detecting_kind, target = False, self.state.context.target
            self.guard.shared.set_detected_kind(target, kind)
            self.state.context = self.guard.get_pinned_context(target)
            self.plan = plan = self.plan._replace(context=self.state.context)
            if plan.validation.named_effort not in (None, "none") and not plan.context.has_levels:
                message = (
                    f"the server was identified as {kind}, which ignored this call's effort for {target.model}. "
                    "From the next call, a policy's effort is enforced as a limit on reasoning tokens."
                )
                notice = Change("effort_ignored", plan.context.api.effort_param, None, None, message, applied=False)
                self.state.log.add_ignored_effort(notice)

    def end_call(self) -> CallReport:
        if (span := _pop_item(self._open_span)) is None:
            return self.get_report()
        guard, state = self.guard, self.state
        self._open_attempt.clear()
        state.is_finished = True
        if self.leases:
            self._release_leases(self.plan, None)
        if state.last_sample:
            record_lengths(guard, state.last_sample)
        state.sum_usage()
        self.report = report = state.build_report()
        if self.conversation:
            usage = state.response.usage if state.response else NO_USAGE
            self.conversation.record_call(state.first_plan, report.response_id, usage)
        guard.shared.advisor.read_report(report)
        if self.scopes:
            add_to_totals(self.scopes, report)
        for listener in self.listeners:
            listener(report)
        if self.is_published:
            guard.telemetry.publish_report(report, state.first_plan.validation.labels, state.context.route.table)
        span.end_span(report if self.is_published else None, state.response.summary if state.response else None)
        if self.is_background:  # it stays in memory for a day
            state.forget_responses()
        return report


def _pop_item[T](items: list[T]) -> T | None:
    """It is atomic, so only one thread can close an attempt, and only one can end a call."""
    try:
        return items.pop()
    except IndexError:
        return None
