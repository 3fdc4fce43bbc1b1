"""Server-sent events: their framing, and the gate that holds back those that a retry may replace."""

import json
import re
from collections.abc import Callable

from reasoning_guard.apis.base import Splice, StreamParser
from reasoning_guard.apis.wire import Json, as_object, decode_object

DONE = b"[DONE]"

_ERROR = re.compile(rb'"error"(?!:\s*null)')
_KEEP_ALIVE = re.compile(rb'"type":\s*"(?:[\w.]*keep.?alive|ping)"')

_BLANK_LINE = re.compile(rb"(?>\r\n|\r|\n){2}")
_LF_BLANK_LINE = re.compile(rb"\n\n")
"""Many times quicker to find, and the same where there is no CR."""
_MAX_BLANK_LINE_BYTES = 4


class EventSplitter:
    """Splits bytes, however they arrive, into whole events. Joined again, they are the same bytes."""

    def __init__(self) -> None:
        self.partial = bytearray()

    def split_chunk(self, chunk: bytes) -> list[bytes]:
        if not self.partial and chunk.find(b"\n\n") == len(chunk) - 2 > 0 and chunk.find(b"\r") < 0:
            return [chunk]
        # Only the new bytes are searched, or one long event in many chunks would cost its length squared.
        unsearched = max(len(self.partial) - _MAX_BLANK_LINE_BYTES + 1, 0)
        self.partial += chunk
        blank_line = _LF_BLANK_LINE if self.partial.find(b"\r", unsearched) < 0 else _BLANK_LINE
        ends = [found.end() for found in blank_line.finditer(self.partial, unsearched)]
        if not ends:
            return []
        whole = bytes(self.partial[: ends[-1]])
        del self.partial[: ends[-1]]
        return [whole[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def take_remainder(self) -> bytes:
        """Return the incomplete event at the end of the stream."""
        remainder = bytes(self.partial)
        self.partial.clear()
        return remainder


def read_event_data(event: bytes) -> bytes:
    """Empty for a comment."""
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).lstrip()


def replace_event_data(event: bytes, data: Json) -> bytes:
    fields = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
    if isinstance(kind := data.get("type"), str):
        fields = [b"event: " + kind.encode() if line.startswith(b"event:") else line for line in fields]
    return b"\n".join([*fields, b"data: " + json.dumps(data, separators=(",", ":")).encode(), b"", b""])


def replace_usage(events: bytes, usage: Json) -> bytes:
    """Put `usage` in place of each one that these whole events have."""

    def replace_in_event(event: bytes) -> bytes:
        data = decode_object(read_event_data(event))
        holder = as_object(data.get("response")) or data
        if not holder.get("usage"):
            return event
        holder["usage"] = usage
        return replace_event_data(event, data)

    splitter = EventSplitter()
    return b"".join(map(replace_in_event, splitter.split_chunk(events))) + splitter.take_remainder()


class EventGate:
    """Reads the events of one attempt. Two kinds are held back.

    Opening events name the response, so they wait for its first content if a retry could not follow them. Closing
    events wait for the usage, since callers stop at them and the SDK's helpers raise on those of a truncated response.
    """

    def __init__(
        self,
        parser: StreamParser,
        *,
        hides_usage: bool,
        holds_opening: bool,
        is_retry: bool,
        splice: Splice | None,
        on_fault: Callable[[Exception], None],
    ) -> None:
        """`splice` is for an attempt that follows one which the caller has seen part of."""
        self.parser, self.splice = parser, splice
        self.has_passed = self.saw_done = False
        self._hides_usage, self._holds_opening, self._on_fault = hides_usage, holds_opening, on_fault
        self._splitter, self._is_retry = EventSplitter(), is_retry
        self._held: list[bytes] = []

    @property
    def has_ended(self) -> bool:
        return self.saw_done or self.parser.has_ended

    @property
    def has_diverged(self) -> bool:
        """Whether this attempt turned out not to continue the text that the caller has."""
        return self.splice is not None and self.splice.merger.has_diverged

    @property
    def can_skip_chunks(self) -> bool:
        """Whether a chunk of whole events that `parser` does not need may bypass the gate."""
        return not (self._held or self.splice or self._splitter.partial)

    def feed_chunk(self, chunk: bytes) -> bytes:
        """Return the bytes that can pass now."""
        return b"".join([self._take_event(event) for event in self._splitter.split_chunk(chunk)])

    def flush_remainder(self) -> None:
        """For when the body has ended, perhaps inside an event."""
        if (remainder := self._splitter.take_remainder()) and self._read_event(remainder):
            self._held.append(remainder)

    def inject_ending(self, closing_event: Json) -> bytes:
        """End the stream as if the server had sent `closing_event`. Return the bytes that can pass now."""
        self._splitter.take_remainder()
        return self.feed_chunk(replace_event_data(b"", closing_event) + b"data: " + DONE + b"\n\n")

    def release_events(self, *, without_done: bool = False) -> bytes:
        """The SDK stops reading at `[DONE]`, so an error must come in its place."""
        held, self._held = self._held, []
        if without_done:
            held = [event for event in held if not read_event_data(event).startswith(DONE)]
        passed = b"".join(map(self._splice_event, held) if self.splice else held)
        self.has_passed |= bool(passed)
        return passed

    def _take_event(self, event: bytes) -> bytes:
        if not self._read_event(event):
            return b""
        parser = self.parser
        if repaired := parser.repaired_event:
            event, parser.repaired_event = replace_event_data(event, repaired), None
        if self._holds_opening and parser.shown == "nothing" and _KEEP_ALIVE.search(event):
            self._holds_opening = False  # a keep-alive passes at once, and the SDK needs the opening before it
        is_opening = self._holds_opening and parser.shown == "nothing"
        is_finishing = parser.is_finishing and (self._is_retry or not parser.has_usage)
        must_wait = is_opening or self.has_ended or parser.must_wait or is_finishing
        if must_wait and event.lstrip().startswith(b":") and not read_event_data(event):
            return event  # a comment keeps the connection alive, and belongs to no response
        self._held.append(event)
        return b"" if must_wait else self.release_events()

    def _read_event(self, event: bytes) -> bool:
        """Return whether the event is for the caller."""
        if not (self.parser.event_filter.search(event) or _ERROR.search(event) or DONE in event):
            return True
        data = read_event_data(event)
        if data.startswith(DONE):
            self.saw_done = True
            self.parser.record_done()
            return True
        try:
            has_only_usage = bool(data) and self.parser.parse_event(decode_object(data))
        except Exception as error:
            self._on_fault(error)
            self._holds_opening = False  # an unreadable event may hold the caller's text
            return True
        return not (has_only_usage and self._hides_usage)

    def _splice_event(self, event: bytes) -> bytes:
        if self.splice is None or not (data := decode_object(read_event_data(event))):
            return event
        spliced = self.splice.rewrite_event(data)
        return b"" if self.has_diverged else b"".join(replace_event_data(event, each) for each in spliced)
