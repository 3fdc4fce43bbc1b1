"""The turns that this process has seen, bounded in bytes and in age. They never reach a store."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from reasoning_guard.registry.reasoning_state import StateError

MAX_BYTES = 128 * 2**20
MAX_IDLE_S = 2 * 3600
_ENTRY_BYTES = 300
"""A `Turn`, its key, and its share of the table."""


@dataclass(slots=True)
class Turn:
    """One response, as a later request of its conversation needs it."""

    route: str
    model: str
    effort: str | None
    requested_effort: object
    """The effort in the caller's request."""
    state: Any = None
    definitions: frozenset[int] = frozenset()
    """The hashes of the tools and the schema that the model could read."""
    credentials: object = None
    """Held so that no other object takes an `id` that is part of this turn's key."""
    rejection: StateError | None = None
    """The server's error about the state of the conversation up to this turn."""
    stored_effort: str | None = None
    """What an input item has set for the rest of a conversation that the server stores."""
    context_tokens: int | None = None
    """The input and output of the response, as the server counted them."""
    byte_count: int = 0


class TurnMemory:
    """Two generations, so that a hit costs one lookup. Each has half of the bytes and half of the time."""

    def __init__(self) -> None:
        self.current: dict[int, Turn] = {}
        self._previous: dict[int, Turn] = {}
        self._current_bytes = self._period = 0

    def get_turn(self, key: int) -> Turn | None:
        if (turn := self.current.get(key)) is None and (turn := self._previous.pop(key, None)):
            self.put_turn(key, turn)
        return turn

    def put_turn(self, key: int, turn: Turn) -> None:
        if not turn.byte_count:
            turn.byte_count = _ENTRY_BYTES + sys.getsizeof(turn.definitions)
            turn.byte_count += _measure_bytes(turn.state) if turn.state else 0
        if turn.byte_count > MAX_BYTES // 2:
            return
        if self._current_bytes + turn.byte_count > MAX_BYTES // 2:
            self._start_generation(self.current)
        self.current[key] = turn
        self._current_bytes += turn.byte_count

    def expire_turns(self) -> None:
        period = int(time.monotonic() * 2 / MAX_IDLE_S)
        if period != self._period:
            self._start_generation(self.current if period == self._period + 1 else {})
            self._period = period

    def _start_generation(self, previous: dict[int, Turn]) -> None:
        self._previous, self.current, self._current_bytes = previous, {}, 0


def _measure_bytes(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + sum(map(_measure_bytes, children))
