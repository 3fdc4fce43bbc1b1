"""The calls of one Responses WebSocket. Those with one `stream_id` are answered in the order that they were sent."""

import json
import math
import re
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from reasoning_guard.apis.wire import Json, as_object, decode_object
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.budgets.lease import BudgetLease
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import AttemptResult, find_embedded_error
from reasoning_guard.effects import Flow, Send
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.plan import AttemptPlan, build_body
from reasoning_guard.preflight.validation import accept_request
from reasoning_guard.reports import Outcome
lazy from reasoning_guard.call.recovery import describe_truncation

_STEER, _BUFFER = "response.steer", "content_part_buffer"


class Command(NamedTuple):
    """A message that is not a call. It is kept until it is answered, since its errors look like a call's."""

    family: str
    serial: int
    """Its position among all that the socket has sent."""
    lane_id: object

    @property
    def is_steer(self) -> bool:
        return self.family == _STEER


class Commands:
    def __init__(self) -> None:
        self._unanswered: list[Command] = []

    def record_sent(self, kind: str, serial: int, lane_id: object) -> None:
        if family := _get_family(kind):
            self._unanswered.append(Command(family, serial, lane_id))

    def record_answer(self, kind: str) -> None:
        if family := _get_family(kind):
            self._pop_first([command for command in self._unanswered if command.family == family])

    def find_rejected_command(self, event: Json, *, sent_before: float) -> Command | None:
        """The server answers in order, so only a command from before the call that waits can have an error first."""
        if event.get("sequence_number") is not None:  # it is part of a response
            return None
        error = as_object(event.get("error"))
        if error.get("param") == "buffer_id" or error.get("code") == "buffer_not_found":
            buffers = [command for command in self._unanswered if not command.is_steer]
            return self._pop_first(buffers) or Command(_BUFFER, 0, None)
        return self._pop_first([command for command in self._unanswered if command.serial < sent_before])

    def _pop_first(self, candidates: list[Command]) -> Command | None:
        if not candidates:
            return None
        self._unanswered.remove(candidates[0])
        return candidates[0]


def _get_family(kind: str) -> str | None:
    return next((family for family in (_STEER, _BUFFER) if kind.startswith(family)), None)


type Message = str | bytes
type CreateCall = Callable[[Json, CallOptions], Flow[Call]]

_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DELTA = re.compile(rb'\{\s*"type":\s*"response\.[\w.]+\.delta"')
_TEXT_DELTA = re.compile(_DELTA.pattern.decode())


class _Turn:
    """The transport of one call on the socket. Its result is deferred until the socket's owner reads it."""

    def __init__(self, call: Call, write: Callable[[str], Send] | None, serial: int = 0) -> None:
        """`write` is `None` for a response that the server starts by itself."""
        self.call, self.write, self.serial = call, write, serial
        self.data: Json = {}
        """Empty until the server has begun the response."""
        self.has_visible_token = False
        call.state.is_idle = True

    def send_attempt(self, call: Call, plan: AttemptPlan) -> Flow[list[AttemptResult]]:
        if self.write:
            if failure := (yield self.write(json.dumps(build_body(plan, call.state.request)))):
                return [failure]
            call.record_acceptance({})
        return []

    def interrupt_call(self, outcome: Outcome, error_name: str | None) -> None:
        failure = RequestFailure(
            name=error_name,
            outcome=outcome,
            was_in_flight=True,
            is_final=True,
            partial_data=self.data,
            has_shown_output=self.has_visible_token,
        )
        self.call.finish_with(failure)


class SocketCalls:
    def __init__(
        self, create_call: CreateCall, write: Callable[[str], Send], raise_failure: Callable[[Call], object]
    ) -> None:
        """`write` returns an effect whose result is a failure or `None`. `raise_failure` is for an unsent call."""
        self._create_call, self._write, self._raise_failure = create_call, write, raise_failure
        self._lanes: dict[object, deque[_Turn]] = {}
        self._latest_calls: BoundedDict[object, Call] = BoundedDict(256)
        """The last that each lane began, whose settings a successor inherits."""
        self._lane_ids: BoundedDict[object, object] = BoundedDict(256)
        """By the id of each response that has begun."""
        self._successors: dict[object, _Turn] = {}
        self._commands, self._serials = Commands(), count(1)
        self._awaits_first_token = False

    def send_message(self, message: object) -> Flow[bool]:
        """Return whether it has been sent. If not, it is to be sent as it is."""
        event = _decode_event(message)
        kind, lane_id = str(event.get("type")), event.get("stream_id")
        if kind == "response.steer":
            lane_id = self._lane_ids.get(event.get("previous_response_id"))
            yield from self._reserve_successor(lane_id, event)
        if kind != "response.create":
            self._commands.record_sent(kind, next(self._serials), lane_id)
            return False
        # The socket's other calls release their leases only when its owner reads, which it cannot do while it waits.
        options = CallOptions(is_stream=True, can_wait=not any(self._lanes.values()), carrier="socket")
        call = yield from self._create_call(event, options)
        lane, turn = self._lanes.setdefault(lane_id, deque()), _Turn(call, self._write, next(self._serials))
        lane.append(turn)  # first, since another thread may be reading
        self._awaits_first_token = True
        try:
            yield from call.run_attempts(turn)
        finally:
            if (is_unsent := call.state.is_finished and not turn.data) and turn in lane:
                lane.remove(turn)
        if is_unsent:
            self._raise_failure(call)
        return True

    def is_plain_delta(self, message: Message) -> bool:
        """True of nearly every message, which then needs no `receive_message`."""
        if self._awaits_first_token:
            return False
        return bool(_TEXT_DELTA.match(message) if isinstance(message, str) else _DELTA.match(message))

    def receive_message(self, message: Message) -> Flow[Message | None]:
        """Return what the caller gets: nothing for a rejection that the guard answered with another request."""
        event = _decode_event(message)
        kind, lane_id, data = str(event.get("type")), event.get("stream_id"), as_object(event.get("response"))
        self._commands.record_answer(kind)
        if kind in ("response.steer.failed", "response.steer.pending"):
            self._discard_successor(lane_id)
        elif kind == "response.created":
            self._begin_response(lane_id, data)
        elif kind == "error":
            return message if (yield from self._receive_error(lane_id, event)) else None
        elif lane := self._lanes.get(lane_id):
            # An error may have ended this response already, and the head of the lane is then another call.
            if kind in _TERMINAL_EVENTS and (lane[0].data or data.get("id") not in self._lane_ids):
                turn = lane[0]
                if not (yield from self._end_turn(lane_id, turn, {"status": kind.removeprefix("response."), **data})):
                    return None
                return _mark_unusable(message, event, turn.call) if kind == "response.completed" else message
            if kind.endswith(".delta") and "reasoning" not in kind:
                lane[0].has_visible_token = True
                lane[0].call.state.log.record_chunk(has_visible_token=True)
                self._update_awaited_tokens()
        return message

    def close_calls(self, outcome: Outcome, error_name: str | None = None) -> None:
        lanes, successors, self._lanes, self._successors = self._lanes, self._successors, {}, {}
        for turn in [turn for lane in lanes.values() for turn in lane]:
            turn.interrupt_call(outcome, error_name)
        for turn in successors.values():
            turn.call.discard_report()

    def _receive_error(self, lane_id: object, event: Json) -> Flow[bool]:
        lane = self._lanes.get(lane_id)
        sent_before = lane[0].serial if lane and not lane[0].data else math.inf
        if command := self._commands.find_rejected_command(event, sent_before=sent_before):
            if command.is_steer:
                self._discard_successor(command.lane_id)
            return True
        if not lane:
            return True
        # A request can be rejected on arrival, while an earlier one of its lane is being answered.
        is_rejected_on_arrival = event.get("sequence_number") is None and event.get("status") in range(400, 500)
        turn = lane[-1] if lane[0].data and is_rejected_on_arrival else lane[0]
        error = {"status": event.get("status"), **(as_object(event.get("error")) or event)}
        return (yield from self._end_turn(lane_id, turn, {**turn.data, "status": "failed", "error": error}))

    def _begin_response(self, lane_id: object, data: Json) -> None:
        lane = self._lanes.setdefault(lane_id, deque())
        if lane and lane[0].data:  # an error ended it, with no event of its own
            lane.popleft().interrupt_call("failed", "StreamEndedEarly")
        if successor := self._successors.pop(lane_id, None):
            lane.appendleft(successor)
        elif not lane and (parent := self._latest_calls.get(lane_id)):
            call = _create_successor(parent, {})
            call.leases.append(lease := BudgetLease(call.guard.store, call.state.first_plan, call.scopes))
            lease.quote_request(call.state, call.state.first_plan, call.guard.shared.account_histories)
            call.open_attempt(call.state.first_plan)
            lane.append(_Turn(call, None))
        if lane:
            lane[0].data = {"id": data.get("id")}
            lane[0].call.state.log.record_chunk(has_visible_token=False)
            self._latest_calls.put(lane_id, lane[0].call)
            self._lane_ids.put(data.get("id"), lane_id)
            self._awaits_first_token = True

    def _end_turn(self, lane_id: object, turn: _Turn, data: Json) -> Flow[bool]:
        call, lane = turn.call, self._lanes[lane_id]
        response = call.parse_response(data, {})
        failure = None if turn.has_visible_token else find_embedded_error(response)
        # If it were sent again behind other requests, its response would be taken for theirs.
        if failure is None or turn.write is None or len(lane) > 1 or turn.data:
            call.state.stop_retrying("it was sent over a WebSocket")
        try:
            yield from call.run_attempts(turn, [failure or response])
        finally:
            if call.report and turn in lane:
                lane.remove(turn)
                if not lane and self._lanes.get(lane_id) is lane and lane_id is not None:
                    del self._lanes[lane_id]
                self._update_awaited_tokens()
        if call.report and call.state.response:
            call.record_output(data)
        return call.report is not None

    def _reserve_successor(self, lane_id: object, steer: Json) -> Flow[None]:
        """Steering starts another response, which a budget must cover before it is asked for."""
        if lane_id in self._successors or (parent := self._latest_calls.get(lane_id)) is None:
            return
        turn = _Turn(_create_successor(parent, steer), None)
        yield from turn.call.run_attempts(turn)
        if turn.call.report:
            self._raise_failure(turn.call)
        self._successors[lane_id] = turn

    def _discard_successor(self, lane_id: object) -> None:
        if successor := self._successors.pop(lane_id, None):
            successor.call.discard_report()

    def _update_awaited_tokens(self) -> None:
        turns = (turn for lane in list(self._lanes.values()) for turn in list(lane))
        self._awaits_first_token = any(not turn.has_visible_token for turn in turns)


def build_error_event(error: Exception, message: object) -> str:
    """Return the guard's refusal of `message`, as the server would have sent it."""
    details = {
        "type": "invalid_request_error",
        "message": str(error),
        "code": getattr(error, "cause", "unsupported_value"),
        "param": getattr(error, "param", None),
    }
    lane = {"stream_id": stream_id} if (stream_id := _decode_event(message).get("stream_id")) else {}
    return json.dumps({"type": "error", "status": 400, "error": details, **lane})


def _mark_unusable(message: Message, event: Json, call: Call) -> Message:
    """An exception would end every call on the socket, so a response that would raise is delivered as incomplete."""
    response = call.state.response
    if not (response and response.truncation and describe_truncation(response, call.get_report())):
        return message
    reason = "max_output_tokens" if response.truncation == "cap" else response.truncation
    data = {**event["response"], "status": "incomplete", "incomplete_details": {"reason": reason}}
    text = json.dumps({**event, "type": "response.incomplete", "response": data})
    return text if isinstance(message, str) else text.encode()


def _create_successor(parent: Call, steer: Json) -> Call:
    """It has the settings that its parent was sent with, which the guard cannot change."""
    sent, options = parent.plan, CallOptions(is_stream=True, can_wait=False, carrier="socket")
    call = Call(parent.guard, sent.context, steer, options, scopes=parent.scopes)
    key = sent.key._replace(caps=((sent.context.api.cap_names[0], sent.cap),) if sent.cap else ())
    validation = accept_request(sent.context, sent.validation.named_effort)
    call.state.first_plan = AttemptPlan(sent.context, key, validation, sent.estimate, sent.cap)
    return call


def _decode_event(message: object) -> Json:
    if isinstance(message, str):
        return decode_object(message.encode(errors="surrogatepass"))
    return decode_object(bytes(message)) if isinstance(message, bytes | bytearray | memoryview) else {}
