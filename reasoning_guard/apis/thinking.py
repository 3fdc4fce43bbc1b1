"""Tells thinking from the answer, in every shape that servers send them. Nothing else looks for it."""

from reasoning_guard.apis.dialect import Dialect, get_common_dialect
from reasoning_guard.apis.wire import Json, as_objects, is_json

_THINKING_PARTS = ("thinking", "reasoning")
_QUOTES = ("`", '"', "'")
_MAX_INDENT = 64


class MarkedText:
    """Takes text piece by piece, and sets aside the marked blocks of thinking that it starts with."""

    def __init__(self, dialect: Dialect) -> None:
        self.thinking: list[str] = []
        self.undecided = ""
        """It may yet turn out to be a marker."""
        self._markers = dialect.markers
        self._closer: str | None = None

    @property
    def is_thinking(self) -> bool:
        return self._closer is not None

    def extract_answer(self, piece: str) -> str:
        """Empty until the answer starts."""
        text, self.undecided = self.undecided + piece, ""
        while True:
            if self._closer is None:
                start = text.lstrip()
                opener = next((opener for opener in self._markers if start.startswith(opener)), None)
                if opener is None:
                    if any(opener.startswith(start) for opener in self._markers):
                        self.undecided = start
                        return ""
                    return start
                text, self._closer = start[len(opener) :], self._markers[opener]

            closer = self._closer
            thinking, closed, text = text.partition(closer)
            if not closed:
                partial_length = next((n for n in range(len(closer) - 1, 0, -1) if thinking.endswith(closer[:n])), 0)
                thinking, self.undecided = thinking[: len(thinking) - partial_length], closer[:partial_length]
            # A model that is told not to think writes an empty block.
            if self.thinking or thinking.strip():
                self.thinking.append(thinking)
            if not closed:
                return ""
            self._closer = None


def opens_with_thinking(text: str, dialect: Dialect) -> bool:
    return text[: 2 * _MAX_INDENT].lstrip().startswith(dialect.openers)


def split_text(text: str, dialect: Dialect) -> tuple[str, str]:
    """The thinking and the answer, where a server leaves both in the text."""
    if opens_with_thinking(text, dialect):
        marked = MarkedText(dialect)
        answer = marked.extract_answer(text) or ("" if marked.is_thinking else marked.undecided)
        return "".join(marked.thinking), answer
    # Some chat templates open the block in the prompt, so the response only closes it.
    for opener, closer in dialect.markers.items():
        thinking, closed, answer = text.partition(closer)
        is_quoted = thinking.endswith(_QUOTES) and answer.startswith(_QUOTES)
        if closed and not is_quoted and opener not in thinking and not is_json(text):
            return thinking.strip(), answer.lstrip()
    return "", text


def find_marked_block(text: str, dialect: Dialect) -> tuple[str, str, str] | None:
    """Of the block that `text` starts with: its thinking, its closing marker and the rest, all untrimmed."""
    for opener, closer in dialect.markers.items():
        if text.lstrip().startswith(opener):
            thinking, _, rest = text.partition(opener)[2].partition(closer)
            return thinking, closer, rest
    return None


def strip_thinking(text: str) -> str:
    """For text from no known server. The guesses in its thinking are not answers."""
    return split_text(text, get_common_dialect())[1].strip()


def split_message(message: Json, dialect: Dialect) -> tuple[str | None, str]:
    """The thinking that a Chat message or delta holds apart from its text, and that text.

    The thinking is `None` where there was none, and empty where it is encrypted.
    """
    thinking, text = None, message.get("content") or ""
    if type(text) is not str:
        parts = as_objects(text)
        if thoughts := [part for part in parts if part.get("type") in _THINKING_PARTS]:
            thinking = extract_text(thoughts)
        text = extract_text([part for part in parts if part.get("type") not in _THINKING_PARTS])
    for field in dialect.host.thinking_fields:
        if not thinking and (value := message.get(field)):
            thinking = extract_text(value)  # some servers send the same thinking under two names
    return thinking, text


def extract_text(value: object) -> str:
    """All the text of a string, a part or a list of parts."""
    if isinstance(value, dict):
        value = value.get("text") or value.get("thinking") or value.get("content") or value.get("summary")
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return extract_text(value)
    return "".join(map(extract_text, value)) if isinstance(value, list | tuple) else ""
