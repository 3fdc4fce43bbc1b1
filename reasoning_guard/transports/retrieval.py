"""Handles `retrieve` and `cancel`, which may show the end of a background call."""

from typing import Any

from reasoning_guard.call.deadline import Deadline
from reasoning_guard.effects import Flow
from reasoning_guard.guard.guard import Guard
from reasoning_guard.transports.background import find_background_call
from reasoning_guard.transports.http import HttpTransport, build_result, read_response
from reasoning_guard.transports.sender import Response, Sender
from reasoning_guard.transports.stream import StreamTransport

_RUNNING_STATUSES = ("queued", "in_progress")


def retrieve_job(guard: Guard, job_id: str, sender: Sender, *, is_cancel: bool) -> Flow[Any]:
    """Every response that shows the job's end carries the same report."""
    deadline = Deadline(sender.options)
    if sender.options.is_stream:
        call = yield from find_background_call(guard, job_id, deadline.get_remaining_s(), has_ended=False)
        response = yield from _fetch_response(sender)
        if call is None:
            return response.build_result(None)
        transport = StreamTransport(call, sender)
        transport.open_response(response)
        transport.take_response()
        return response.build_stream(transport)

    response = yield from _fetch_response(sender)
    has_ended = response.read_json().get("status") not in _RUNNING_STATUSES
    call = yield from find_background_call(guard, job_id, deadline.get_remaining_s(), has_ended=has_ended)
    if call is None:
        return response.build_result(None)
    parsed = read_response(call, response)
    if has_ended:
        parsed.elapsed_s = None
        yield from call.run_attempts(HttpTransport(sender), [parsed])
    report = call.get_report()
    return response.build_result(report) if is_cancel else build_result(sender, parsed, report)


def _fetch_response(sender: Sender) -> Flow[Response]:
    failures, response = yield sender.prepare_request(sender.body)
    if response is None:
        raise failures[-1].error
    result: Response = response
    return result
