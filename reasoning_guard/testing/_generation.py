"""Generates a request's tokens: reasoning first, then the answer, up to the token limit."""

import re
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, product
from random import Random
from string import ascii_lowercase
from typing import Any, Literal, Self

from reasoning_guard.registry.facts import ApiName, Model
from reasoning_guard.testing._http import Request
from reasoning_guard.testing._script import Received, Refusal, Turn, find_prefix

_SIGMA = 0.6
_EFFORT_SCALE: dict[str | None, float] = {"minimal": 0.1, "low": 0.4, "high": 2.5, "xhigh": 5, "max": 8}
_SERVED_TIER = {None: "default", "auto": "default", "fast": "priority"}
# One word per token: " aaa aab aac" and so on. The cycle is longer than any period that counts as a repetition loop.
_REASONING_WORDS = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
_REASONING_CYCLE = " " + " ".join(_REASONING_WORDS)
_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class Choice:
    reasoning_tokens: int
    visible_tokens: int
    text: str  # the generated part of the answer, the refusal or the tool's arguments
    finish_reason: Literal["stop", "truncated", "filtered", "failed"]
    # Sent by the client. llama.cpp repeats them in an unstreamed response, but neither streams nor counts them.
    prefix_reasoning: str = ""
    prefix_text: str = ""

    @property
    def output_tokens(self) -> int:
        return self.reasoning_tokens + self.visible_tokens

    @property
    def reasoning(self) -> str:
        return self.prefix_reasoning + self.new_reasoning

    @property
    def new_reasoning(self) -> str:
        start = _count_reasoning_tokens(self.prefix_reasoning)
        end = start + self.reasoning_tokens
        return (_REASONING_CYCLE * (end // len(_REASONING_WORDS) + 1))[4 * start : 4 * end]

    @property
    def new_text(self) -> str:
        return self.text.removeprefix(self.prefix_text)


@dataclass(frozen=True)
class Generation:
    """Everything that either API needs to serialize a response."""

    request: Received
    turn: Turn
    input_tokens: int
    choices: list[Choice]
    is_llama_cpp: bool
    is_warm_up: bool = False
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # unique across processes too
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def seconds(self) -> float:
        """The time to generate it. Choices are generated in parallel."""
        return self.turn.seconds_per_token * max(choice.output_tokens for choice in self.choices)

    def get_shared_fields(self, prefix: str) -> dict[str, Any]:
        """Return the fields that all events of a stream share, with the script's overrides."""
        fields = {"id": prefix + self.key, "model": self.request.model}
        if not self.is_llama_cpp:
            requested = self.request.body.get("service_tier")
            fields["service_tier"] = _SERVED_TIER.get(requested) or str(requested)
        return {name: self.turn.overrides.get(name, value) for name, value in fields.items()}

    def split_deltas(self, text: str, tokens: int) -> Iterator[tuple[float, str]]:
        """Return each word of `text`, with the delay before it."""
        words = _WORD.findall(text)
        return ((self.turn.seconds_per_token * tokens / len(words), word) for word in words)


Mode = Literal["call", "batch", "warm-up"]
Generate = Callable[[ApiName, Request, Mode], tuple[Turn, Generation | Refusal]]  # validates, scripts and bills


@dataclass(frozen=True)
class Bill:
    """Token totals. A call is billed in full on arrival, even if it then times out, is closed or is cancelled."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cut_tokens: int = 0  # the output tokens of truncated choices

    def _add_generation(self, generation: Generation) -> Self:
        choices = generation.choices
        return type(self)(
            self.calls + 1,
            self.input_tokens + generation.input_tokens,
            self.output_tokens + sum(choice.output_tokens for choice in choices),
            self.reasoning_tokens + sum(choice.reasoning_tokens for choice in choices),
            self.cut_tokens + sum(choice.output_tokens for choice in choices if choice.finish_reason == "truncated"),
        )


@dataclass(frozen=True)
class FakeModel:
    random: Random
    median: float
    is_llama_cpp: bool

    def generate(self, request: Received, facts: Model, turn: Turn, body_bytes: int) -> Generation:
        input_tokens = max(1, body_bytes // 4) if turn.input_tokens is None else turn.input_tokens
        window = None if facts.context_window is None else max(0, facts.context_window - input_tokens)
        limits = (request.cap, facts.max_output_tokens, window)
        token_limit = min((limit for limit in limits if limit is not None), default=None)
        n = int(request.body.get("n") or 1) if request.api == "chat" else 1
        prefix = find_prefix(request) if self.is_llama_cpp else ("", "")
        if any(prefix):
            choices = [_continue_choice(turn, self._draw_reasoning_tokens(request, facts, turn), token_limit, *prefix)]
            if turn.input_tokens:  # a scripted count excludes the prefix
                input_tokens += _count_reasoning_tokens(prefix[0]) + len(prefix[1]) // 4
        else:
            choices = [
                _generate_choice(turn, self._draw_reasoning_tokens(request, facts, turn), token_limit) for _ in range(n)
            ]
        return Generation(request, turn, input_tokens, choices, self.is_llama_cpp)

    def _draw_reasoning_tokens(self, request: Received, facts: Model, turn: Turn) -> int:
        effort = None if self.is_llama_cpp else request.effort  # llama.cpp ignores the effort
        if turn.thinking is not None:
            tokens = turn.thinking
        elif facts.reasoning is False or effort == "none":
            tokens = 0
        else:
            tokens = round(self.median * _EFFORT_SCALE.get(effort, 1) * self.random.lognormvariate(0, _SIGMA))
        if not self.is_llama_cpp:
            return tokens
        if (request.body.get("chat_template_kwargs") or {}).get("enable_thinking") is False:
            return 0
        budget = request.body.get("thinking_budget_tokens")
        return tokens if budget is None or budget < 0 else min(tokens, int(budget))


def _count_reasoning_tokens(reasoning: str) -> int:
    """Count the words that this model generated, without any text that the client appended."""
    return sum(word == expected for word, expected in zip(reasoning.split(), cycle(_REASONING_WORDS)))


def _continue_choice(turn: Turn, reasoning_tokens: int, token_limit: int | None, reasoning: str, text: str) -> Choice:
    """Continue from a prefix. Any `text` in it ends the reasoning."""
    remaining_tokens = 0 if text else max(reasoning_tokens - _count_reasoning_tokens(reasoning), 0)
    prefix_length = len(text) if turn.text.startswith(text) else 0
    remaining_fraction = 1 - prefix_length / max(len(turn.text), 1)
    visible_tokens = turn.visible_tokens and max(round(turn.visible_tokens * remaining_fraction), 1)
    turn = replace(turn, text=turn.text[prefix_length:], visible_tokens=visible_tokens)
    choice = _generate_choice(turn, remaining_tokens, token_limit)
    text = "" if turn.tool_call or turn.refusal else text
    return replace(choice, text=text + choice.text, prefix_reasoning=reasoning, prefix_text=text)


def _generate_choice(turn: Turn, reasoning_tokens: int, token_limit: int | None) -> Choice:
    if token_limit is not None and reasoning_tokens >= token_limit:
        return Choice(token_limit, 0, "", "truncated")
    if turn.failed or turn.filtered:
        return Choice(reasoning_tokens, 0, "", "failed" if turn.failed else "filtered")
    text = turn.tool_call[1] if turn.tool_call else turn.refusal or turn.text
    visible_tokens = max(1, len(text) // 4) if turn.visible_tokens is None else turn.visible_tokens
    if token_limit is None or reasoning_tokens + visible_tokens <= token_limit:
        return Choice(reasoning_tokens, visible_tokens, text, "stop")
    written_tokens = token_limit - reasoning_tokens
    length = max(1, len(text) * written_tokens // visible_tokens)
    return Choice(reasoning_tokens, written_tokens, text[:length], "truncated")
