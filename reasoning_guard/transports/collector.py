"""Collects a stream that the guard asked for into the unstreamed response that the caller asked for."""

from reasoning_guard.apis import create_response_assembler
from reasoning_guard.apis.dialect import UNFINISHED
from reasoning_guard.apis.wire import Json, as_object, as_objects, decode_object
from reasoning_guard.call.failures import parse_embedded_error
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.transports.monitor import StreamMonitor
from reasoning_guard.transports.sse import DONE, EventSplitter, read_event_data


class StreamCollector:
    monitor: StreamMonitor | None = None
    """Of the latest response, if that was a stream."""

    def __init__(self, plan: AttemptPlan, request: Json) -> None:
        self._plan, self._request = plan, request

    def start_response(self, *, is_stream: bool) -> None:
        """The SDK may retry the request, and a server may ignore `stream`."""
        context = self._plan.context
        self._parser = create_response_assembler(context.api, self._request, context.dialect)
        self._splitter, self._error = EventSplitter(), Json()
        self.monitor = StreamMonitor(self._plan, self._parser, self._request) if is_stream else None

    @property
    def is_complete(self) -> bool:
        """Whether a failure of the connection can no longer lose any output."""
        return self._parser.is_finishing or self._parser.has_ended

    def feed_chunk(self, chunk: bytes) -> bool:
        """Return whether the response is to be closed before its end."""
        assert self.monitor is not None
        for event in self._splitter.split_chunk(chunk):
            self._read_event(event)
        if self.is_complete:
            self.monitor.disable_stopping()
        if should_stop := self.monitor.add_chunk(chunk):
            self._splitter.take_remainder()
            self._parser.parse_event(self.monitor.build_closing_event())
        return should_stop

    def build_response(self) -> tuple[int, Json] | None:
        """Return the status and the body, or `None` if the stream ended before its response did."""
        self._read_event(self._splitter.take_remainder())
        data = self._parser.build_response()
        reasons = [choice["finish_reason"] for choice in as_objects(data.get("choices"))]
        if self._error and reasons != ["length"]:
            status = parse_embedded_error(self._error).status or 500
            # A request that has begun to generate was not rejected.
            return 500 if status == 400 and self._parser.shown != "nothing" else status, {"error": self._error}
        return None if UNFINISHED in reasons or not (reasons or self._parser.has_ended) else (200, data)

    def _read_event(self, event: bytes) -> None:
        if (data := read_event_data(event)).startswith(DONE):
            self._parser.record_done()
        elif decoded := decode_object(data):
            if error := decoded if decoded.get("type") == "error" else decoded.get("error"):
                self._error = as_object(as_object(error).get("error") or error) or {"message": str(error)}
            self._parser.parse_event(decoded)
