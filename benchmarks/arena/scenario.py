"""A scenario: an application, its prompts and a server, identical for the bare SDK and the guard."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

UNBOUNDED = 10**9
MODEL_MAX_OUTPUT = 128_000
SDK_TIMEOUT = 600.0
LATENCY = 0.2


class Completion(NamedTuple):
    reasoning_tokens: int
    visible_tokens: int

    @property
    def tokens(self) -> int:
        return self.reasoning_tokens + self.visible_tokens

    def truncate_to(self, output_limit: int) -> Completion:
        reasoning_tokens = min(self.reasoning_tokens, output_limit)
        return Completion(reasoning_tokens, min(self.visible_tokens, output_limit - reasoning_tokens))


class Prompt(NamedTuple):
    id: int
    tokens: int
    completions: tuple[Completion, ...]
    """The untruncated output of each choice, identical on every attempt."""
    tokens_per_second: float
    transient_errors: int = 0
    """The number of its first requests that get an immediate 5xx."""
    cancel_after: float | None = None
    """The seconds after which the application cancels the call."""
    route: int = 0
    cap: int | None = None
    """Overrides `Scenario.cap`."""


class Limit(NamedTuple):
    tokens: int
    message_style: str | None
    """The error for a cap above the limit. If None, the cap is accepted and the output is truncated at the limit."""


class Quota(NamedTuple):
    tokens_per_minute: int
    fixed_window: bool
    counts_caps: bool
    headers: bool
    retry_after: bool
    message_style: str
    inside_stream: str | None
    """The shape of the error event, where a Responses stream is rejected inside a 200."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    family: str
    seed: int
    prompts: tuple[Prompt, ...]
    """One for each call, in order."""
    notes: tuple[str, ...] = ()
    """The parameters of the draw that the other fields do not show."""

    # The application
    api: str
    model: str
    effort: str | None = None
    cap: int | None
    legacy_cap_name: bool = False
    n: int = 1
    stream: bool = False
    stream_usage: bool = False
    timeout: float | None = None
    max_retries: int = 2
    application_retries: int = 0
    accepts_truncated_text: bool = False
    workers: int = 1
    sync: bool = False
    client_per_request: bool = False
    seconds_between_calls: float = 0

    # The deployment. Each process has its own simulated server, so `quota` requires a `process_count` of 1.
    uses_store: bool = False
    process_count: int = 1
    concurrent_processes: int = 1
    seconds_between_processes: float = 0
    """The delay between the exit of a process and the start of its replacement."""

    # The server
    characters_per_token: int = 4
    input_price_ratio: float = 0
    """The price of an input token over that of an output token."""
    shows_reasoning: bool = False
    """Chat responses contain the reasoning text, and no count of its tokens."""
    finishes_abandoned: bool = False
    """Generation continues, and is billed, after the client disconnects."""
    gateway_timeout: float | None = None
    window: Limit | None = None
    maximum: Limit | None = None
    quota: Quota | None = None

    def get_cap(self, prompt: Prompt) -> int | None:
        return prompt.cap or self.cap

    def get_output_limit(self, prompt: Prompt, cap: int | None) -> int:
        """Return the maximum number of output tokens for one choice."""
        maximum = self.maximum.tokens if self.maximum else MODEL_MAX_OUTPUT
        remaining_context = self.window.tokens - prompt.tokens if self.window else maximum
        return min(cap or maximum, maximum, remaining_context)

    def list_finishable_completions(self) -> list[Completion]:
        return [
            c for prompt in self.prompts for c in prompt.completions if c.tokens <= self.get_output_limit(prompt, None)
        ]

    def is_cap_sufficient(self) -> bool:
        """Return whether the caller's cap fits every completion that can finish."""
        return not any(
            (self.get_cap(prompt) or UNBOUNDED) < completion.tokens <= self.get_output_limit(prompt, None)
            for prompt in self.prompts
            for completion in prompt.completions
        )

    def is_answer(self, prompt: Prompt, outcome: str) -> bool:
        """Truncated text is an answer if the application accepts it, or if the caller's own cap produces it."""
        if outcome != "partial":
            return outcome == "finished"
        limit = self.get_output_limit(prompt, self.get_cap(prompt))
        return self.accepts_truncated_text or any(c.reasoning_tokens < limit < c.tokens for c in prompt.completions)

    def get_settings(self) -> dict[str, Any]:
        """Return the application, deployment and server fields that differ from their defaults."""
        return {
            field.name: value
            for field in fields(self)
            if field.name not in ("family", "seed", "prompts", "notes")
            and (value := getattr(self, field.name)) != field.default
        }

    def compute_digest(self) -> str:
        """Hash the values and not the field names, so that a rename keeps saved results valid."""
        return hashlib.sha256(json.dumps([self.prompts, *self.get_settings().values()]).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        settings = [name if value is True else f"{name}={value}" for name, value in self.get_settings().items()]
        return "; ".join([f"{len(self.prompts):,} calls", *self.notes, ", ".join(settings)])
