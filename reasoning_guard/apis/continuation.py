"""Joins a truncated response to its continuation.

Whether a server repeats what it was sent varies with its build and with streaming, so it is read from the response.
"""

from typing import NamedTuple

from reasoning_guard.apis.wire import Json

_MAX_CHARS_PER_TOKEN = 10
_MIN_MARKER_LENGTH = 5


class PartialOutput(NamedTuple):
    """The output of a truncated response. Thinking that the server left in the text stays there, with its markers."""

    thinking: str = ""
    text: str = ""


class ContinuationPrefix(NamedTuple):
    written: PartialOutput
    sent: PartialOutput
    """The same, or with the thinking closed."""
    usage: Json
    """Of the response so far, in the server's own format."""

    def join_output(self, later: PartialOutput, *, added_input_tokens: int | None) -> PartialOutput | None:
        """`None` if the server did not continue, but wrote a new response."""
        if added_input_tokens is not None and added_input_tokens < len("".join(self.sent)) // _MAX_CHARS_PER_TOKEN:
            return None  # a gateway dropped the message
        merger = OutputMerger(self)
        merger.merge_piece(later)
        return None if merger.has_diverged else PartialOutput(merger.thinking.full_text, merger.text.full_text)


class TextMerger:
    """The thinking or the text of a later attempt, piece by piece, minus what the caller has received."""

    def __init__(self, *, seen: str, sent: str) -> None:
        self.was_repeated = self.has_grown = False
        self._sent = sent
        self._kept = sent if sent.strip() else seen  # whitespace that only served to close the thinking is dropped
        self._undelivered = self._kept[len(seen) :]
        self._pieces: list[str] = []
        self._opening = ""

    @property
    def full_text(self) -> str:
        return self._kept + "".join(self._pieces)

    @property
    def has_restarted(self) -> bool:
        """It opens as what was sent does, and yet is no repeat of it."""
        return len(self._opening) == _MIN_MARKER_LENGTH and self._sent.lstrip().startswith(self._opening)

    def merge_piece(self, piece: str, *, may_repeat: bool = True) -> str:
        """A repeat comes as one piece, but a marker can come in several."""
        if piece:
            if (
                may_repeat
                and self._sent
                and not self._pieces
                and (rest := _strip_repeated_prefix(self._sent, piece)) is not None
            ):
                piece, self.was_repeated = rest, True
            if may_repeat and not self.was_repeated and len(self._opening) < _MIN_MARKER_LENGTH:
                self._opening = (self._opening + piece).lstrip()[:_MIN_MARKER_LENGTH]
            self._pieces.append(piece)
            self.has_grown = self.has_grown or bool(piece.strip())
        undelivered, self._undelivered = self._undelivered, ""
        return undelivered + piece


class OutputMerger:
    """Merges the thinking and the text of a later attempt. Without a prefix, all of its output is new."""

    def __init__(self, prefix: ContinuationPrefix | None, *, unseen: PartialOutput | None = None) -> None:
        """`unseen` is the end of the earlier attempt, which was held back with its finish reason."""
        self.prefix = prefix
        written, sent = (prefix.written, prefix.sent) if prefix else (PartialOutput(), PartialOutput())
        seen = PartialOutput(*map(str.removesuffix, written, unseen or PartialOutput(), strict=False))
        self.thinking, self.text = (
            TextMerger(seen=seen.thinking, sent=sent.thinking),
            TextMerger(seen=seen.text, sent=sent.text),
        )
        self.has_shown_text = bool(seen.text.strip())
        self._was_sent_text, self._thinks_in_text = bool(written.text.strip()), not written.thinking

    @property
    def has_diverged(self) -> bool:
        """The model has restarted, so it is writing another answer, which cannot follow the earlier text."""
        thinks_again = self.thinking.has_grown and not self._thinks_in_text
        return self._was_sent_text and (thinks_again or self.text.has_restarted)

    @property
    def has_added_text(self) -> bool:
        return self.text.has_grown and not self.has_diverged

    def merge_piece(self, piece: PartialOutput) -> PartialOutput:
        return PartialOutput(self.merge_thinking(piece.thinking), self.merge_text(piece.text))

    def merge_thinking(self, piece: str) -> str:
        return self.thinking.merge_piece(piece)

    def merge_text(self, piece: str) -> str:
        """Text can repeat itself by chance, so it is the thinking that shows whether the server repeats."""
        return self.text.merge_piece(piece, may_repeat=self._thinks_in_text or self.thinking.was_repeated)


def _strip_repeated_prefix(start: str, text: str) -> str | None:
    """What follows `start` in `text`, if it is there. A server may trim the whitespace around it."""
    core = start.strip()
    if not text.lstrip().startswith(core):
        return None
    return text.lstrip()[len(core) :].removeprefix(start[len(start.rstrip()) :]) if core else text.removeprefix(start)
