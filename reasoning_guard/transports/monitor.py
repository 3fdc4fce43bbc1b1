"""Reads a stream's text as it passes, and decides when to stop it: on a repetition loop, or at the reasoning limit.

Chunks are read in batches and never decoded as JSON, and only the end of the text is kept.
"""

import json
from collections import deque
from contextlib import suppress

from reasoning_guard.apis.base import StreamParser
from reasoning_guard.apis.continuation import PartialOutput
from reasoning_guard.apis.repetition import Loop, LoopDetector
from reasoning_guard.apis.thinking import MarkedText
from reasoning_guard.apis.token_estimate import estimate_tokens
from reasoning_guard.apis.wire import Json, is_json
from reasoning_guard.call.classification import StreamText, is_requested_repetition
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.reasoning import STREAM
from reasoning_guard.reports import TruncationCause

_BATCH_BYTES = 16_384
"""About 64 events."""
_MAX_KEPT_CHARS = 262_144
_MIN_BYTES_PER_TOKEN = 4


class _Channel:
    """The reasoning, the text or the tool arguments of one response."""

    tokens, _kept_chars = 0.0, 0
    _detector: LoopDetector | None = None

    def __init__(self, *, is_visible: bool, detects_loops: bool) -> None:
        self.detects_loops, self._is_visible = detects_loops, is_visible
        self._pieces: deque[str] = deque()

    def add_text(self, text: str) -> Loop | None:
        self.tokens += estimate_tokens(text)
        self._pieces.append(text)
        self._kept_chars += len(text)
        while self._kept_chars - len(self._pieces[0]) >= _MAX_KEPT_CHARS:
            self._kept_chars -= len(self._pieces.popleft())
        if not self.detects_loops:
            return None
        self._detector = self._detector or LoopDetector(is_visible=self._is_visible)
        return self._detector.feed_text(text)

    def get_tail(self) -> str:
        """A batch can end inside a surrogate pair."""
        return "".join(self._pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class StreamMonitor:
    stop: TruncationCause | None = None
    """Why the stream is to be closed now."""
    _loop: Loop | None = None
    _event_count = 0
    """Of the batches with no visible text."""

    def __init__(self, plan: AttemptPlan, parser: StreamParser, request: Json) -> None:
        context, key, control = plan.context, plan.key, plan.validation.control
        may_stop = not (context.is_observing or key.in_background or key.choices > 1)
        self._thinking, self._text, self._arguments = (
            _Channel(is_visible=is_visible, detects_loops=may_stop and context.rules.stop_loops)
            for is_visible in (False, True, True)
        )
        self.reasoning_limit = control.limit if STREAM in control.controls and plan.purpose != "force" else None
        self._parser, self._request, self._requests_json = parser, request, key.requests_json
        self._marked: MarkedText | None = MarkedText(context.dialect) if context.dialect.markers else None
        self._pending = bytearray()
        self._due_bytes = self._compute_due_bytes()

    def add_chunk(self, chunk: bytes) -> bool:
        """Return whether the stream is to be stopped."""
        self._pending += chunk
        if len(self._pending) < self._due_bytes:
            return False
        self.stop = self.stop or self._read_lines(self._pending.rfind(b"\n") + 1)
        self._due_bytes = len(self._pending) * 2 + self._compute_due_bytes()
        return self.stop is not None

    def disable_stopping(self) -> None:
        """The response has ended by itself."""
        self.reasoning_limit = None
        self._thinking.detects_loops = self._text.detects_loops = self._arguments.detects_loops = False

    def build_closing_event(self) -> Json:
        """Whitespace after the requested JSON value leaves a finished response."""
        written = PartialOutput(self._thinking.get_tail(), self._text.get_tail())
        return self._parser.build_closing_event(written, is_finished=self._requests_json and is_json(written.text))

    def read_text(self) -> StreamText:
        """For when the stream has ended."""
        self.disable_stopping()
        self._read_lines(len(self._pending))
        # Whitespace is cheap in the estimate, but each event of a loop holds at least one token.
        min_visible_tokens = self._event_count - self._thinking.tokens if self.stop == "loop" and not self._loop else 0
        return StreamText(
            thinking=self._thinking.get_tail(),
            text=self._text.get_tail(),
            last_arguments=_strip_complete_values(self._arguments.get_tail()),
            thinking_tokens=self._thinking.tokens,
            visible_tokens=max(self._text.tokens + self._arguments.tokens, min_visible_tokens),
            loop=self._loop,
        )

    def _read_lines(self, end: int) -> TruncationCause | None:
        thinking, text, arguments = map(_unescape, self._parser.extract_deltas(bytes(self._pending[:end])))
        self._event_count += self._pending.count(b"data:", 0, end) if not text.strip() else 0
        del self._pending[:end]
        if text and (marked := self._marked):
            answer = marked.extract_answer(text)
            thinking += "".join(marked.thinking)
            marked.thinking = [""] if marked.thinking else []
            if answer or not (marked.is_thinking or marked.undecided or text.isspace()):
                self._marked = None
            text = text if text.isspace() and not marked.is_thinking else answer
        is_answering = bool(text.strip() or arguments)
        if thinking and (loop := self._thinking.add_text(thinking)) and not is_answering:
            self._loop = loop
            return "loop"
        for channel, piece in ((self._text, text), (self._arguments, arguments)):
            if piece and (loop := channel.add_text(piece)):
                if not is_requested_repetition(loop, self._request):
                    return "loop"
                channel.detects_loops = False
        if is_answering:
            self.reasoning_limit = None
        return "reasoning_limit" if self.reasoning_limit and self._thinking.tokens >= self.reasoning_limit else None

    def _compute_due_bytes(self) -> int:
        if self.reasoning_limit is None:
            return _BATCH_BYTES
        return min(int(self.reasoning_limit - self._thinking.tokens) * _MIN_BYTES_PER_TOKEN, _BATCH_BYTES)


def _unescape(contents: bytes) -> str:
    """Text with an invalid escape is left as it is. The SDK reports it."""
    text = contents.decode(errors="replace")
    with suppress(ValueError):
        return json.loads(f'"{text}"', strict=False) if "\\" in text else text
    return text


def _strip_complete_values(arguments: str) -> str:
    """The arguments of several calls follow each other. Return those of the first call that is not complete."""
    decoder, offset = json.JSONDecoder(), 0
    with suppress(ValueError, RecursionError):
        while (end := decoder.raw_decode(arguments, offset)[1]) < len(arguments.rstrip()):
            offset = end
    return arguments[offset:]
