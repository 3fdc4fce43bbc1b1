"""Detect repetition loops in generated text, in linear time and constant memory.

Every `step` characters, the latest characters (the probe) are searched for in a window of the text before them.
A match raises a score and a miss lowers it several times as fast, as in a CUSUM test. A score of 1 is a loop.
`benchmarks/loops.py` measures the parameters on recorded responses.
"""

import re
from typing import NamedTuple

_WINDOW_LENGTH = 16_000  # bounds the period
_MAX_UNIT_LENGTH = 200
_MAX_WHITESPACE = 2_000
_MAX_TRAILING_WHITESPACE = 500
_MIN_TRUNCATED_LENGTH = 400  # a shorter text is too little evidence for a loop
_DIGIT_MASK = bytes.maketrans(b"123456789", b"000000000")
_WHOLE_NUMBER = re.compile(r"(?<=\D)\d+(?=\D)", re.ASCII)


class Loop(NamedTuple):
    length: int
    """The characters at the end of the text that belong to the loop, without its first copy."""
    unit: str
    """The text that repeats, or its first 200 characters."""


class _Rule(NamedTuple):
    """A loop is `copy_count` periods, but at least `min_length` and at most `max_length` characters."""

    probe_length: int
    copy_count: int
    min_length: int
    max_length: int
    miss_penalty: int  # the matches that one miss cancels
    allows_counter: bool
    step: int = 250


_REASONING_RULE = _Rule(125, 50, 5_000, 10_000, miss_penalty=6, allows_counter=True)
_VISIBLE_RULE = _Rule(2_000, 1_000, 32_000, 64_000, miss_penalty=1_000, allows_counter=False)


class LoopDetector:
    """Finds a loop in one stream of reasoning or, if `is_visible`, of answer text or tool arguments."""

    def __init__(self, *, is_visible: bool) -> None:
        self._rule = _VISIBLE_RULE if is_visible else _REASONING_RULE
        # The windows are reversed, because `str.find` has a linear worst case and `str.rfind` a quadratic one.
        self._window = self._masked_window = self._pending = ""
        self._score = 0.0
        self._length = self._whitespace_length = 0
        self._unit = ""

    def feed_text(self, text: str) -> Loop | None:
        """Append `text`, and return the loop that the stream is now in, if any."""
        content_length = len(text.rstrip())
        self._whitespace_length = len(text) - content_length + (0 if content_length else self._whitespace_length)
        text, step = self._pending + text, self._rule.step
        end = len(text) - len(text) % step
        for start in range(0, end, step):
            self._score_block(text[start : start + step])
        self._pending = text[end:]
        if self._whitespace_length >= _MAX_WHITESPACE:
            return Loop(self._whitespace_length, self._window[:_MAX_UNIT_LENGTH][::-1])
        return Loop(self._length + len(self._pending), self._unit) if self._score >= 1 else None

    def _score_block(self, block: str) -> None:
        rule = self._rule
        self._window = block[::-1] + self._window[:_WINDOW_LENGTH]
        if rule.allows_counter:
            masked = block[::-1].encode(errors="replace").translate(_DIGIT_MASK).decode()
            self._masked_window = masked + self._masked_window[:_WINDOW_LENGTH]
        self._length += rule.step
        if (period := self._find_period()) < 0:
            self._score = max(self._score - rule.miss_penalty * rule.step / rule.max_length, 0)
            return
        if not self._score:
            self._start_loop(period)
        # A long passage can be drafted and then revised, so a loop needs three copies after the first.
        required_length = max(min(max(rule.copy_count * period, rule.min_length), rule.max_length), 3 * period)
        self._score = min(self._score + rule.step / required_length, 2)

    def _find_period(self) -> int:
        """Return the distance to the probe's previous copy, or -1. One counter may differ between the copies."""
        window, probe_length = self._window, self._rule.probe_length
        if not self._rule.allows_counter:
            return window.find(window[:probe_length], 1)
        distance = self._masked_window.find(self._masked_window[:probe_length], 1)
        if distance < 0:
            return distance
        numbers, earlier_numbers = (
            map(int, _WHOLE_NUMBER.findall(window[start : start + probe_length][::-1])) for start in (0, distance)
        )
        increments = {number - earlier for number, earlier in zip(numbers, earlier_numbers, strict=True)} - {0}
        if len(increments) == 1 and min(increments) > 0:
            return distance
        return window.find(window[:probe_length], distance)

    def _start_loop(self, period: int) -> None:
        """Extend the probe's match backwards, to the end of the first copy."""
        window, length = self._masked_window or self._window, self._rule.probe_length
        while period + length < len(window) and window[length] == window[period + length]:
            length += 1
        self._length = length
        unit = self._window[length : length + period][::-1]
        # The match can extend into the separator before the first copy. Rotate that to the end of the unit.
        self._unit = re.sub(r"(?s)^(\W*)(.*)", r"\2\1", unit)[:_MAX_UNIT_LENGTH]


def find_trailing_loop(text: str, *, is_visible: bool) -> Loop | None:
    """Return the loop in which a truncated `text` ends: one that fills half of the text, or 5,000 characters."""
    if (whitespace_length := len(text) - len(text.rstrip())) >= _MAX_TRAILING_WHITESPACE:
        return Loop(whitespace_length, text[-_MAX_UNIT_LENGTH:])
    if len(text) < _MIN_TRUNCATED_LENGTH:
        return None
    detector = LoopDetector(is_visible=is_visible)
    length = min(len(text) // 2, _REASONING_RULE.min_length)
    probe_length, step = min(detector._rule.probe_length, length // 4), length // 20
    detector._rule = detector._rule._replace(probe_length=probe_length, min_length=length, max_length=length, step=step)
    return detector.feed_text(text[len(text) % step :])


def find_any_loop(reasoning: str) -> Loop | None:
    """Return the first loop for which a stream of `reasoning` would have been stopped."""
    if len(reasoning) < _REASONING_RULE.min_length:
        return None
    detector, step = LoopDetector(is_visible=False), 4 * _REASONING_RULE.step
    loops = (detector.feed_text(reasoning[start : start + step]) for start in range(0, len(reasoning), step))
    return next(filter(None, loops), None)
