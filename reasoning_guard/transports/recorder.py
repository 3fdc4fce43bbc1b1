"""Assembles the events that a stream's reader gets, so that its conversation can remember the turn."""

from reasoning_guard.apis import STATE_ADAPTERS
from reasoning_guard.apis.wire import Json, decode_object
from reasoning_guard.pipeline import Call
from reasoning_guard.transports.sse import EventSplitter, read_event_data

_MAX_PENDING_CHUNKS = 1024


class StreamRecorder:
    """It decodes in batches, which keeps that work off the path of each chunk."""

    def __init__(self, call: Call, request: Json) -> None:
        context = call.state.context
        adapter = STATE_ADAPTERS[context.api.name]
        self._adapter, self._assembler = adapter, adapter.create_assembler(request, context.dialect)
        self._call, self._pending = call, list[bytes]()

    def add_events(self, events: bytes, *, is_last: bool = False) -> None:
        """`is_last` if the caller may read no further. More events can still follow."""
        if self._adapter.needed_events.search(events):
            self._pending.append(events)
            is_last |= self._adapter.has_whole_events and b".done" in events
        if self._pending and (is_last or len(self._pending) >= _MAX_PENDING_CHUNKS):
            pending, self._pending = self._pending, [] if is_last else [b""]  # the response is still to be recorded
            try:
                for event in EventSplitter().split_chunk(b"".join(pending) + b"\n\n"):
                    if self._adapter.needed_events.search(event):
                        self._assembler.parse_event(decode_object(read_event_data(event)))
                if is_last:
                    self._call.record_output(self._assembler.build_response())
            except Exception as fault:
                self._call.guard.telemetry.record_fault("conversations", fault)
