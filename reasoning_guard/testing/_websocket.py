"""The Responses API over a WebSocket, with a queue for each `stream_id`, and steering."""

import json
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BufferedIOBase
from threading import Condition, Lock, Thread
from typing import Any

lazy from websockets.frames import DATA_OPCODES, Frame
lazy from websockets.http11 import Request as Handshake
lazy from websockets.protocol import State
lazy from websockets.server import ServerProtocol

from reasoning_guard.testing import _responses
from reasoning_guard.testing._generation import Generate, Generation
from reasoning_guard.testing._http import INVALID_JSON, Json, Request
from reasoning_guard.testing._script import Refusal, Turn


class WebSocket:
    """Wraps a connection that the HTTP server accepted. One thread reads, and any may send."""

    def __init__(self, connection: socket.socket, reader: BufferedIOBase) -> None:
        self._connection, self._reader = connection, reader
        self._protocol = ServerProtocol(max_size=None)
        self._lock = Lock()

    def read_messages(self, handshake: bytes) -> Iterator[bytes]:
        data, message = handshake, b""
        while data:
            for event in self._receive(data):
                if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                    message += event.data
                    if event.fin:
                        yield message
                        message = b""
            data = self._reader.read1()

    def send(self, event: Json) -> None:
        with self._lock:
            if self._protocol.state is State.OPEN:
                self._protocol.send_text(json.dumps(event).encode())
                self._flush()

    def drop(self) -> None:
        """Disconnect with no closing handshake."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _receive(self, data: bytes) -> list[object]:
        with self._lock:
            self._protocol.receive_data(data)
            events = self._protocol.events_received()
            if events and isinstance(events[0], Handshake):
                self._protocol.send_response(self._protocol.accept(events[0]))
            self._flush()
            return list(events)

    def _flush(self) -> None:
        with suppress(OSError):  # a client may disconnect at any time, and the reader will see it
            for data in self._protocol.data_to_send():
                if data:
                    self._connection.sendall(data)
                else:
                    self._connection.shutdown(socket.SHUT_WR)


_MAX_IN_FLIGHT = 16
_TOO_MANY_RESPONSES = Refusal(
    429, f"A connection may have {_MAX_IN_FLIGHT} responses in flight.", code="too_many_responses"
)


@dataclass
class _Call:
    stream_id: str | None
    turn: Turn
    outcome: Generation | Refusal
    event_count: int = 0
    steering: list[Json] = field(default_factory=list)


class Session:
    """One connection's calls. Each consumes the script on arrival, so that the order does not depend on threads.

    Calls with the same `stream_id` run in order, and others interleave. `generate: false` is validated and not billed.
    `response.steer` ends a running response as `incomplete` and starts a successor, which is a separate call. The
    60-minute limit, `response.steer.pending` and retrieval over HTTP are not modelled.
    """

    def __init__(
        self, generate: Generate, count_stream: Callable[[int], None], request: Request, socket: WebSocket
    ) -> None:
        self._generate, self._count_stream, self._request, self._socket = generate, count_stream, request, socket
        self._queues: dict[str | None, deque[_Call]] = {}
        self._started: dict[str, _Call] = {}
        self._ended: dict[str, str | None] = {}  # each response's stream_id
        self._is_closed = False
        self._changed = Condition()  # guards all of the above, and is released only to wait

    def run(self, messages: Iterable[bytes]) -> None:
        try:
            for message in messages:
                self._receive(message)
        finally:
            with self._changed:
                self._close()
                self._changed.wait_for(lambda: not self._queues)

    def _close(self) -> None:
        self._is_closed = True
        self._changed.notify_all()

    def _receive(self, message: bytes) -> None:
        try:
            body = json.loads(message)
            kind, stream_id = body.pop("type", None), body.pop("stream_id", None)
        except ValueError, TypeError, AttributeError:
            self._send_error(None, INVALID_JSON)
            return
        if not isinstance(stream_id, str | None):
            self._send_error(None, Refusal(400, "Invalid 'stream_id': expected a string.", "stream_id", "invalid_type"))
        elif kind == "response.create":
            self._enqueue_call(stream_id, body)
        elif kind == "response.steer":
            with self._changed:
                self._steer(str(body.get("previous_response_id")), body.get("input"))
        else:
            self._send_error(stream_id, Refusal(400, f"Unsupported event type: {kind!r}.", "type", "invalid_value"))

    def _enqueue_call(self, stream_id: str | None, body: Json) -> None:
        with self._changed:
            if self._is_closed:
                return
            if sum(map(len, self._queues.values())) >= _MAX_IN_FLIGHT:
                self._send_error(stream_id, _TOO_MANY_RESPONSES)
                return
        call = self._start_call(stream_id, body)
        with self._changed:
            if stream_id not in self._queues:
                self._queues[stream_id] = deque()
                Thread(target=self._process_queue, args=(stream_id,), name="fake-server-stream", daemon=True).start()
            self._queues[stream_id].append(call)

    def _start_call(self, stream_id: str | None, body: Json) -> _Call:
        request = replace(self._request, content=json.dumps(body, separators=(",", ":")).encode())
        return _Call(
            stream_id, *self._generate("responses", request, "warm-up" if body.get("generate") is False else "call")
        )

    def _steer(self, response_id: str, steer_input: Any) -> None:
        call = self._started.get(response_id)
        items = [{"role": "user", "content": steer_input}] if isinstance(steer_input, str) else steer_input
        steer = {"previous_response_id": response_id}
        if not (items and isinstance(items, list) and all(_is_user_message(item) for item in items)):
            code, message = "invalid_input", "Steering accepts only user messages."
        elif call:
            steer["id"] = f"steer_{secrets.token_hex(12)}"
            self._emit_event(call, {"type": "response.steer.accepted", "steer": steer})
            call.steering += items
            self._changed.notify_all()
            return
        elif response_id in self._ended:
            code, message = "response_already_completed", "The response is no longer accepting steering input."
        else:
            code, message = "response_not_found", "The response is not available on this connection."
        error = {"type": "invalid_request_error", "code": code, "message": message}
        event = {"type": "response.steer.failed", "steer": {**steer, "input": steer_input}, "error": error}
        if call:
            self._emit_event(call, event)
        else:
            self._send(self._ended.get(response_id), {**event, "sequence_number": 0})

    def _process_queue(self, stream_id: str | None) -> None:
        with self._changed:
            queue = self._queues[stream_id]
            self._count_stream(1)
            try:
                while queue and not self._is_closed:
                    if successor := self._stream_response(queue[0]):
                        queue[0] = self._start_call(stream_id, successor)
                    else:
                        queue.popleft()
            finally:
                self._count_stream(-1)
                del self._queues[stream_id]
                self._changed.notify_all()

    def _stream_response(self, call: _Call) -> Json | None:
        """Return the successor's request, if the call was steered."""
        generation = call.outcome
        if self._wait_for_interrupt(call, call.turn.delay):
            return None
        if isinstance(generation, Refusal):
            self._send_error(call.stream_id, generation, dict(call.turn.headers))
            return None
        response_id = generation.get_shared_fields("resp_")["id"]
        self._started[response_id] = call
        done_items = []
        for delay, event in _responses.generate_events(generation):
            assert isinstance(event, dict)
            if self._wait_for_interrupt(call, delay):
                break
            self._emit_event(call, event)
            if event["type"] == "response.output_item.done":
                done_items.append(event["item"])
        del self._started[response_id]
        self._ended[response_id] = call.stream_id
        if not call.steering:
            return None
        # It keeps its whole usage, because it was billed in full on arrival.
        ending = {
            "status": "incomplete",
            "incomplete_details": {"reason": "steered"},
            "error": None,
            "output": done_items,
        }
        self._emit_event(
            call, {"type": "response.incomplete", "response": {**_responses.build_body(generation), **ending}}
        )
        if self._is_closed:
            return None
        return {**generation.request.body, "previous_response_id": response_id, "input": call.steering}

    def _wait_for_interrupt(self, call: _Call, seconds: float) -> bool:
        return self._changed.wait_for(lambda: self._is_closed or bool(call.steering), seconds)

    def _emit_event(self, call: _Call, event: Json) -> None:
        if call.event_count == call.turn.drop_after:
            self._socket.drop()
            self._close()
            return
        self._send(call.stream_id, {**event, "sequence_number": call.event_count})
        call.event_count += 1

    def _send_error(self, stream_id: str | None, refusal: Refusal, headers: dict[str, str] | None = None) -> None:
        error = {**refusal.to_json()["error"], **({"headers": headers} if headers else {})}
        self._send(stream_id, {"type": "error", "status": refusal.status, "error": error})

    def _send(self, stream_id: str | None, event: Json) -> None:
        self._socket.send(event if stream_id is None else {**event, "stream_id": stream_id})


def _is_user_message(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") == "user"
