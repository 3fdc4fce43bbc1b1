"""Carries a call as one stream of server-sent events, over however many attempts it takes.

An attempt's result is deferred: the relay feeds this transport bytes, and resumes the call once they hold a result.
It works on bytes, so it serves the SDK's stream, its helpers and raw responses alike.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from reasoning_guard.apis import create_stream_parser
from reasoning_guard.apis.base import Splice
from reasoning_guard.apis.dialect import detect_kind_from_headers
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import (
    AttemptResult,
    ParsedResponse,
    find_embedded_error,
    is_empty_continuation,
    parse_failure,
)
from reasoning_guard.effects import Flow
from reasoning_guard.errors import TruncatedError
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.validation import NO_EDITS
from reasoning_guard.reports import CallReport, attach_report
from reasoning_guard.transports.http import (
    build_result,
    build_truncated_error,
    check_failure,
    prepare_request,
    run_http_call,
)
from reasoning_guard.transports.monitor import StreamMonitor
from reasoning_guard.transports.sender import Response, Sender
from reasoning_guard.transports.sse import EventGate, replace_usage
lazy from reasoning_guard.call.error_parser import NO_CONTINUATION
lazy from reasoning_guard.transports.background import register_background_call
lazy from reasoning_guard.transports.recorder import StreamRecorder

_BACKOFF_S = 0.5
"""The SDK's own initial delay."""


def run_sdk_call(call: Call, sender: Sender) -> Flow[Any]:
    """Return what the SDK alone would have returned, or raise."""
    if not sender.options.is_stream:
        result = yield from run_http_call(call, sender)
        return build_result(sender, result, call.get_report())
    transport = StreamTransport(call, sender)
    yield from call.run_attempts(transport)
    if response := transport.take_response():
        return response.build_stream(transport)
    return build_result(
        sender, call.state.response or check_failure(call, sender.build_unsupported_error), call.get_report()
    )


class StreamTransport:
    has_result = False
    """The events so far decide the attempt, so `resume_call` is due."""
    should_close = False
    """Nothing more is to be read from the current response."""
    _gate: EventGate
    _response: Response | None = None
    _result: AttemptResult | None = None
    _error: Exception | None = None
    _recorder: StreamRecorder | None = None
    _is_closed = has_ended = _parses_output = _parses_text = False

    def __init__(self, call: Call, sender: Sender) -> None:
        self.call, self._sender = call, sender

    def send_attempt(self, call: Call, plan: AttemptPlan) -> Flow[list[AttemptResult]]:
        failures, response = yield prepare_request(call, plan, self._sender)
        if response is not None:
            call.record_acceptance(response.headers)
            self.open_response(response)
        return [parse_failure(plan, failure) for failure in failures]

    def open_response(self, response: Response) -> None:
        call, plan = self.call, self.call.plan
        context, splice = plan.context, self._build_splice(plan) if self._result else None
        self._response, self._headers, self._result, self.should_close = response, response.headers, None, False
        self.read_error: Exception | None = None
        self._event_count = 0
        self._accepted_s = call.state.log.elapsed_s
        self._sent_s, self._output_s, self._unread_s = self._accepted_s - response.elapsed_s, 0.0, 0.0
        self._may_retry, self._can_splice = _may_retry(plan), context.can_splice_stream(plan.key)
        may_be_spliced = self._may_retry and self._can_splice
        parser = create_stream_parser(context.api, self._sender.body, context.dialect, may_be_spliced=may_be_spliced)
        self._gate = EventGate(
            parser,
            hides_usage=plan.validation.edits.adds_usage,
            holds_opening=self._may_retry
            and not self._can_splice
            and (_expects_retry(plan) or bool(call.create_fallback)),
            is_retry=splice is not None or plan.recovery is not None,
            splice=splice,
            on_fault=partial(call.guard.telemetry.record_fault, "reading"),
        )
        is_recorded = call.conversation and call.conversation.records_outputs and plan.key.choices == 1
        if is_recorded and not plan.carried_tokens:  # a new response does not follow from the earlier one's reasoning
            self._recorder = StreamRecorder(call, self._sender.body)
        self._monitor = StreamMonitor(plan, parser, call.state.request)
        self._search: Callable[[bytes], object] | None = None

    def take_response(self) -> Response | None:
        """Return the response of an attempt that has just opened. Keeping it would keep the caller's stream alive."""
        response, self._response = self._response, None
        return response

    def get_report(self) -> CallReport:
        return self.call.get_report()

    # For the relay

    def start_reading(self, *, is_read_by_helper: Callable[[], bool]) -> None:
        """The SDK's helpers parse what they read, and would raise on truncated JSON."""
        api, body = self._sender.api, self._sender.body
        self._parses_output = (api.requests_json(body) or api.offers_tools(body)) and is_read_by_helper()
        self._parses_text = self._parses_output and api.requests_json(body)
        self._unread_s = self.call.state.log.elapsed_s - self._accepted_s

    def feed_chunk(self, chunk: bytes) -> bytes:
        """Return the bytes to pass on now."""
        self._event_count += chunk.count(b"data:")
        # Nearly every chunk is whole events that the guard does not need.
        search, should_stop = self._search, self._monitor.add_chunk(chunk)
        if search and not should_stop and chunk.endswith(b"}\n\n") and not search(chunk) and chunk.find(b'"error"') < 0:
            if self._recorder:
                self._recorder.add_events(chunk)
            return chunk

        call, gate = self.call, self._gate
        passed = gate.feed_chunk(chunk)
        if should_stop:
            passed += self._stop_stream()
        if self._recorder and passed:
            # The caller may stop reading at the finish reason, and send its next request.
            self._recorder.add_events(passed, is_last=gate.parser.is_finishing)
        self._search = gate.parser.event_filter.search if gate.can_skip_chunks else None
        if self.has_ended:
            self.should_close = gate.saw_done and self._error is not None
            return passed + self.release_events()
        if not self._output_s and (gate.parser.shown == "output" or gate.has_ended):
            self._output_s = call.state.log.elapsed_s
        call.state.log.record_chunk(has_visible_token=gate.parser.has_visible_token)
        if call.plan.key.in_background:
            register_background_call(call, gate.parser.build_response())
        if gate.has_diverged:
            self.should_close = True
        elif gate.has_ended:
            self._result = result = self._result or self._read_result()
            # The caller may stop at the last event, so a call that needs no retry ends before that event passes.
            self.has_result = not self._can_be_replaced(result)
            # llama.cpp drops a connection whose stream was read to its end, and with it the next request.
            self.should_close = not self.has_result and (gate.saw_done or isinstance(result, ParsedResponse))
            self.should_close |= self._monitor.stop is not None
        return passed

    def resume_call(self) -> Flow[Response | None]:
        """Record the attempt's result. Return the response of the next attempt, or `None` if the call has ended."""
        was_decided, self.has_result = self.has_result, False
        if self.has_ended:
            self._gate.flush_remainder()
            self._error = self._error or self.read_error
            return None
        result = self._take_result()
        if result is not None:
            yield from self.call.run_attempts(self, [result])
        if self._response is None and not was_decided and (fallback := self._create_fallback()):
            self.call = fallback
            yield from fallback.run_attempts(self)
            if fallback.report and fallback.report.refused:
                check_failure(fallback, self._sender.build_unsupported_error)
        if self._response is None:
            self._end_stream(result)
        return self.take_response()

    def release_events(self) -> bytes:
        if self._parses_output and isinstance(self._error, TruncatedError):
            return b""  # the helper would raise its own error on these, ahead of the guard's
        events = self._gate.release_events(without_done=self._error is not None)
        if events and (usage := self.call.state.summed_usage):
            events = replace_usage(events, usage)
        if self._recorder:
            self._recorder.add_events(events, is_last=True)
        return events

    def raise_error(self) -> None:
        if self._error is not None:
            attach_report(self._error, self.call.get_report())
            raise self._error

    def mark_closed(self) -> None:
        """Another thread or task closed the stream under its reader, which will now end the call."""
        self._is_closed = True
        self.call.state.stop_retrying("its stream was closed")

    def abandon_call(self) -> None:
        """End the call because the stream was closed or dropped. It never blocks."""
        if not self.has_ended:
            self.mark_closed()
            self.has_ended = True
            if result := self._take_result():
                self.call.finish_with(result)
            if self._recorder:
                self._recorder.add_events(b"", is_last=True)

    # The attempt's result

    def _stop_stream(self) -> bytes:
        """End the stream as a truncation, unless it has just ended, or nothing could follow its reasoning."""
        gate, monitor = self._gate, self._monitor
        can_answer = gate.parser.shown != "output" or self._can_continue_text()
        if gate.has_ended or gate.parser.is_finishing or (monitor.stop == "reasoning_limit" and not can_answer):
            monitor.stop = monitor.reasoning_limit = None
            return b""
        return gate.inject_ending(monitor.build_closing_event())

    def _take_result(self) -> AttemptResult | None:
        """Return `None` for a background job that runs on without its stream."""
        self._gate.flush_remainder()
        self._result = result = self._result or self._read_result()
        if not (self._can_be_replaced(result) or self.call.state.context.is_observing):
            self.call.state.stop_retrying("its stream had already shown part of it")
        is_running = isinstance(result, RequestFailure) and result.status is None and self.call.is_background
        return None if is_running else result

    def _read_result(self) -> AttemptResult:
        gate = self._gate
        response = self.call.parse_response(gate.parser.build_response(), self._headers, self._monitor)
        if response.outcome == "pending" or gate.has_diverged:
            return self._describe_interruption()
        if gate.parser.shown == "nothing" and (failure := find_embedded_error(response)):
            return parse_failure(self.call.plan, failure)
        if response.truncation and self._parses_output and gate.parser.may_be_unusable:
            is_truncated_json = self._parses_text and any(content.is_usable for content in response.contents)
            if is_truncated_json or any(content.has_partial_call for content in response.contents):
                response.outcome, response.sdk_error = "empty", ValueError("truncated JSON")
        has_shown_output = gate.parser.shown == "output" and gate.has_passed
        response.has_shown_text = has_shown_output or bool(gate.splice and gate.splice.merger.has_shown_text)
        response.handle, response.is_final = gate, gate.has_passed and gate.parser.shown != "nothing"
        # Only reasoning in silence can outlast a stream's timeout, so only that shows the throughput.
        silent_s = self._output_s - self._sent_s
        if not (gate.parser.has_shown_thinking or self.call.is_background or self._unread_s > silent_s / 10):
            response.elapsed_s = silent_s
        return response

    def _describe_interruption(self) -> RequestFailure:
        """Some servers send running totals. They are not the bill, so the cost is unknown."""
        call, gate, read_error = self.call, self._gate, self.read_error
        name = None if self._is_closed else type(read_error).__name__ if read_error else "StreamEndedEarly"
        has_new_output = gate.parser.shown == "output"
        if gate.splice and gate.splice.merger.prefix:
            # Where the SDK alone would have ended on partial text, so does this, with whatever was added to it.
            has_new_output = gate.splice.merger.has_added_text and not gate.splice.merger.has_shown_text
        if gate.has_diverged:
            name = "NotContinued"
            call.guard.shared.add_override(call.plan.context.target, NO_CONTINUATION.override)
        if name == "StreamEndedEarly" and call.state.context.raise_on != "never" and not call.is_background:
            self.read_error = self._sender.build_connection_error("The stream ended before its response was complete.")
        failure = RequestFailure(
            name=name,
            outcome="abandoned" if self._is_closed else "failed",
            elapsed_s=call.state.log.elapsed_s - self._sent_s,
            is_final=self._is_closed or has_new_output or call.state.response is None,
            was_in_flight=True,
            is_read_timeout=name == "ReadTimeout",
            is_cancellation=self._is_closed,
            partial_data=gate.parser.build_response(),
            event_count=self._event_count,
            has_shown_output=gate.parser.shown == "output",
        )
        retry_count = call.state.sdk_retry_count
        is_broken = not (self._is_closed or failure.is_timeout or failure.has_shown_output or gate.has_diverged)
        can_restart = self._may_retry and not call.plan.key.repeat_hazard and (self._can_splice or not gate.has_passed)
        has_retries = retry_count < call.state.options.max_retries
        if is_broken and can_restart and has_retries and call.decide_sdk_retry(failure) != "forbid":
            return replace(failure, sdk_retry="replan", is_final=False, retry_after_s=_BACKOFF_S * 2**retry_count)
        return failure

    def _can_be_replaced(self, result: AttemptResult) -> bool:
        """Whether `result` may call for another attempt, and the caller has seen nothing that one could not follow."""
        gate, recovery = self._gate, self.call.plan.recovery
        if not self._may_retry:
            return False
        if isinstance(result, ParsedResponse):
            if recovery and recovery.prefix and is_empty_continuation(result, recovery.prefix):
                return True
            if not result.truncation and result.handle:
                return False
        elif result.status is None:
            return result.sdk_retry is not None or self._can_fall_back()
        if gate.parser.shown == "output" and gate.has_passed:
            return gate.parser.can_be_continued and self._can_continue_text()
        return not gate.has_passed or (self._can_splice and gate.parser.may_be_unusable)

    def _can_continue_text(self) -> bool:
        """A gateway can pass on a server's signs and drop the continuation, and the caller would get the text twice."""
        context = self.call.state.context
        is_detected = self.call.guard.shared.get_server_kind(context.target) == context.host.kind
        may_be_gateway = is_detected and not detect_kind_from_headers(self._headers.get)
        return context.continuation is not None and not may_be_gateway

    def _can_fall_back(self) -> bool:
        gate = self._gate
        if self._is_closed or not self.call.create_fallback or (gate.splice and gate.splice.merger.has_shown_text):
            return False
        return not gate.has_passed or (self._can_splice and gate.parser.shown != "output")

    def _create_fallback(self) -> Call | None:
        call, response = self.call, self.call.state.response
        if not (call.create_fallback and self._can_fall_back()):
            return None
        is_error = response is None or build_truncated_error(self._sender, response, call.get_report())
        return call.create_fallback(call.get_report()) if is_error else None

    def _build_splice(self, plan: AttemptPlan) -> Splice | None:
        """Make the next attempt's events follow those that the caller has seen."""
        gate, response = self._gate, self.call.state.response
        if isinstance(self._result, RequestFailure) and response and response.handle and not gate.has_passed:
            gate = response.handle
        prefix = plan.recovery.prefix if plan.recovery else None
        return gate.parser.create_splice(gate.splice, prefix) if gate.has_passed or gate.splice else None

    def _end_stream(self, result: AttemptResult | None) -> None:
        """Choose the closing events and the error that the caller gets."""
        self.has_ended, call = True, self.call
        response = result if call.is_background and isinstance(result, ParsedResponse) else call.state.response
        if response is not None:
            self._gate = response.handle or self._gate
            self._error = build_truncated_error(self._sender, response, call.get_report())
            if response is result:
                self._error = self._error or self.read_error
        elif (failure := call.state.failure) and failure.error:
            attach_report(failure.error, call.get_report())
            raise failure.error
        else:
            self._error = self.read_error
        self.should_close = (self._gate.saw_done and self._error is not None) or self._monitor.stop is not None


def _may_retry(plan: AttemptPlan) -> bool:
    """Whether the request alone allows another attempt."""
    context = plan.context
    is_own_change = plan.cap != plan.key.cap or plan.validation.edits != NO_EDITS  # a rejection of it is repaired
    return not (context.is_observing or plan.key.in_background) and (is_own_change or not plan.key.repeat_hazard)


def _expects_retry(plan: AttemptPlan) -> bool:
    """Whether another attempt is likely enough to delay the opening events for it."""
    context, rules = plan.context, plan.context.rules
    if plan.validation.control.added or (rules.on_invalid == "repair" and not context.host.reports_cuts):
        return True
    may_reason = (plan.estimate is not None or context.reasons_within_cap is None) and not plan.key.repeat_hazard
    if rules.truncation_retries and plan.cap is not None:
        return may_reason or plan.cap != plan.key.cap  # a rejection of the guard's own cap is reverted
    return may_reason and rules.force_answer
