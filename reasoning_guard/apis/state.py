"""The protocol through which reasoning state is read from a response, and put back into a later request."""

import re
from collections.abc import Hashable
from typing import Any, Protocol

from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.wire import Json
from reasoning_guard.registry.reasoning_state import StateError

type Description = tuple[Hashable, ...]
"""All that the model reads of one of its own outputs, apart from reasoning. It starts with a tool call's id, name
and arguments, or else with two empty strings and the text. It is empty for an item that holds only reasoning.
For a tool's result in plain text, it is a pair: the call's id and that text."""


class OutputAssembler(Protocol):
    def parse_event(self, event: Json) -> object: ...

    def build_response(self) -> Json: ...


class StateAdapter(Protocol):
    """No method modifies its arguments."""

    needed_events: re.Pattern[bytes]
    """Matches the events of a stream that the assembler needs."""
    has_whole_events: bool
    """Those events hold whole outputs, so the caller may stop reading at any of them."""

    def create_assembler(self, request: Json, dialect: Dialect) -> OutputAssembler: ...

    def describe_item(self, item: Json) -> Description | None:
        """Return `None` for any other input. It runs for every item of every request in a tool loop."""

    def extract_states(self, data: Json, request: Json, dialect: Dialect) -> list[tuple[Json, Any]]:
        """Return the outputs of a response, each with the state that belongs to it, or else `None`."""

    def restore_states(self, items: list[Json], states: list[tuple[int, Any]]) -> tuple[list[Json], int]:
        """`states` are by index, in order. Return the items, and how many of them had lost their state."""

    def remove_states(self, items: list[Json]) -> list[Json]: ...

    def replace_missing_states(self, items: list[Json], error: StateError) -> list[Json]:
        """Make the outputs that have no state acceptable to a server that answers them with `error`."""
