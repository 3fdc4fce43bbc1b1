"""Sends attempts as plain HTTP requests, and turns a call's result into what the SDK would return or raise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.call.classification import MonitoredStream
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.failures import parse_embedded_error
from reasoning_guard.call.responses import AttemptResult, ParsedResponse, find_embedded_error, parse_failure
from reasoning_guard.effects import Flow, Send
from reasoning_guard.guard.guard import Guard
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan, build_body
from reasoning_guard.reports import CallReport, attach_report
from reasoning_guard.transports.sender import Response, Sender
lazy from reasoning_guard.call.recovery import describe_truncation
lazy from reasoning_guard.transports.background import register_background_call
lazy from reasoning_guard.transports.collector import StreamCollector


class HttpTransport:
    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.pending: ParsedResponse | None = None
        """The response that started a background job."""

    def send_attempt(self, call: Call, plan: AttemptPlan) -> Flow[list[AttemptResult]]:
        collector = StreamCollector(plan, call.state.request) if plan.streams_internally else None
        failures, response = yield prepare_request(call, plan, self.sender, collector)
        results = [parse_failure(plan, failure) for failure in failures] if failures else []
        if response is None:
            if call.state.is_discarded and failures[-1].status is None:  # its vote closed the connection
                results[-1] = replace(failures[-1], outcome="abandoned", is_cancellation=True, is_final=True)
            return results
        call.record_acceptance(response.headers)
        parsed = read_response(call, response, collector.monitor if collector else None)
        if parsed.outcome == "completed":
            return [*results, parsed]
        if parsed.truncation and self.sender.parses_output:
            try:
                response.parse_model()
            except Exception as error:  # output that `parse` cannot read is of no use to the caller
                parsed.outcome, parsed.sdk_error = "empty", error
        if parsed.outcome == "pending" and register_background_call(call, parsed.summary.data):
            self.pending = parsed
            return results
        failure = find_embedded_error(parsed)
        return [*results, replace(failure, handle=response) if failure else parsed]


def create_call(
    guard: Guard, context: RouteContext, sender: Sender, request: Json | None = None, options: CallOptions | None = None
) -> Call:
    request, options = request or sender.body, options or sender.options
    return Call(
        guard, context, request, options, account=sender.account, scopes=sender.scopes, conversation=sender.conversation
    )


def prepare_request(call: Call, plan: AttemptPlan, sender: Sender, collector: StreamCollector | None = None) -> Send:
    """All of a call's attempts share the SDK's `max_retries` and one deadline."""
    state = call.state
    timeout_s = state.deadline.get_request_timeout_s(is_first_request=not state.log.attempts)
    max_retries = max(state.options.max_retries - state.sdk_retry_count, 0) if state.sdk_retry_count else None
    return sender.prepare_request(
        build_body(plan, state.request), call.decide_sdk_retry, timeout_s, max_retries, collector
    )


def read_response(call: Call, response: Response, stream: MonitoredStream | None = None) -> ParsedResponse:
    parsed = call.parse_response(data := response.read_json(), response.headers, stream)
    if parsed.summary.data and parsed.summary.data is not data:  # it was joined to an earlier attempt, or repaired
        response.replace_json(parsed.summary.data)
    parsed.handle, parsed.elapsed_s = response, response.elapsed_s
    return parsed


def run_http_call(call: Call, sender: Sender) -> Flow[AttemptResult]:
    """Run a call that is not streamed. Raise if it ends without an HTTP response or a truncation."""
    transport = HttpTransport(sender)
    yield from call.run_attempts(transport)
    result = transport.pending or call.state.response or check_failure(call, sender.build_unsupported_error)
    if result.outcome == "failed" and call.state.context.raise_on != "never":
        data = result.handle.read_json()
        if data.get("error") and not (data.get("choices") or data.get("status")):  # a 200 that holds only an error
            error = sender.build_status_error(parse_embedded_error(as_object(data["error"])).status or 500, data)
            attach_report(error, call.get_report())
            raise error
    if isinstance(result, ParsedResponse) and result.handle and not transport.pending:
        if call.state.summed_usage:
            result.handle.replace_json(result.summary.data)
        if call.conversation and result.summary.data:
            call.record_output(result.summary.data)
    return result


def check_failure(call: Call, build_refusal: Callable[[str, str], Exception]) -> AttemptResult:
    """Raise the error that ended the call, or return its failure if that arrived in the body of a 200."""
    failure, report = call.state.failure, call.get_report()
    assert failure is not None
    error = failure.error
    if error is None and report.refused:
        error = build_refusal(failure.message, failure.param or "")
    if error is None:
        return failure
    for change in report.changes:
        if change.cause == "cap_undone":
            error.add_note(f"reasoning-guard had raised the cap to {change.before:,}; this is after undoing that.")
    attach_report(error, report)
    raise error


def build_result(sender: Sender, result: AttemptResult, report: CallReport) -> Any:
    """Return what the SDK alone would have returned for `result`, or raise."""
    try:
        if isinstance(result, ParsedResponse) and result.truncation:
            if error := build_truncated_error(sender, result, report):
                raise error
            if result.handle is None and result.sdk_error:
                raise result.sdk_error
        return result.handle.build_result(report)
    except Exception as error:
        attach_report(error, report)
        raise


def build_truncated_error(sender: Sender, response: ParsedResponse, report: CallReport) -> Exception | None:
    if not (message := describe_truncation(response, report)):
        return None
    if response.truncation == "cap" and response.plan.truncation_error:
        return response.plan.truncation_error
    return sender.build_truncated_error(message, response.summary.data, sdk_error=response.sdk_error)
