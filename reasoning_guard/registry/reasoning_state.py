"""The rules for reasoning state: on which turns a server expects it, and how to handle its errors."""

import re
from functools import cache
from importlib.resources import files
from typing import Any, Literal
lazy import tomllib

from pydantic import Field

from reasoning_guard.registry.facts import ApiName, TomlTable
from reasoning_guard.registry.host_facts import Scalar
from reasoning_guard.reports import Target

Turns = Literal["none", "tool_loop", "all"]
"""A tool loop is everything since the last user message."""


class StateRule(TomlTable):
    """It applies if every condition that it sets holds. `models` and `address` are regular expressions."""

    turns: Turns
    api: ApiName | None = None
    kinds: tuple[str, ...] | None = None
    models: str = ""
    address: str = ""
    has_tools: bool = False
    request: dict[str, Scalar] = Field(default={})
    """Request fields, by dotted path."""

    def matches_target(self, target: Target, kind: str) -> bool:
        if self.api not in (None, target.api) or (self.kinds and kind not in self.kinds):
            return False
        return bool(re.search(self.models, target.model.lower()) and re.search(self.address, f"{target.host}/"))


class StateError(TomlTable):
    """An error that a request avoids once its state is removed, or once its missing state is replaced."""

    pattern: str
    is_general: bool = False
    """It shows a rule of the server, which holds for every conversation."""
    removes_state: bool = False
    turns: Turns = "tool_loop"
    """The turns on which the server requires state."""
    placeholder: dict[str, Any] = Field(default={})
    """The fields of a Chat message that replace missing state."""
    call_placeholder: dict[str, Any] = Field(default={})
    """The same for the `extra_content` of its first tool call."""

    def __hash__(self) -> int:
        return hash(self.pattern)


class StateRules(TomlTable):
    message_fields: frozenset[str]
    rules: tuple[StateRule, ...]
    errors: tuple[StateError, ...]


@cache
def load_state_rules() -> StateRules:
    text = files(__package__).joinpath("reasoning_state.toml").read_text("utf-8")
    return StateRules.model_validate(tomllib.loads(text))


def find_state_error(message: str) -> StateError | None:
    return next((error for error in load_state_rules().errors if re.search(error.pattern, message, re.I)), None)
