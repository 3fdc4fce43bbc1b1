"""What a test gives the fake server, and what it receives from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from threading import Lock
from typing import Any, Self
from urllib.parse import urlsplit

from reasoning_guard.registry.facts import ApiName

CAP_NAMES = {"chat": ("max_completion_tokens", "max_tokens"), "responses": ("max_output_tokens",)}


@dataclass(frozen=True)
class Received:
    """A generation request. `effort` is that of the last configuration update, else the request's, else the default."""

    api: ApiName
    model: str
    effort: str | None
    cap: int | None
    body: dict[str, Any]
    url: str
    headers: Mapping[str, str] = field(repr=False)  # with lower-case names; it includes the API key

    @property
    def path(self) -> str:
        return urlsplit(self.url).path

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        messages = self.body.get("messages" if self.api == "chat" else "input") or ""
        if isinstance(messages, str):
            return messages
        content = next((m.get("content") for m in reversed(messages) if m.get("role") == "user"), None) or ""
        return _join_text(content)


def find_prefix(request: Received) -> tuple[str, str]:
    """Return the reasoning and the text that `request` ends with, which the model is to continue."""
    items = request.body.get("messages" if request.api == "chat" else "input")
    messages = items[-2:] if isinstance(items, list) else []
    reasoning = text = ""
    for message in reversed(messages):
        if message.get("type") == "reasoning":
            reasoning = _join_text(message.get("content") or "")
        elif message.get("role") == "assistant" and message is messages[-1]:
            reasoning, text = message.get("reasoning_content") or "", _join_text(message.get("content") or "")
        else:
            break
    return reasoning, text


def _join_text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def list_efforts(api: ApiName, body: Mapping[str, Any]) -> list[str]:
    """Return each effort that the request sets. The last one applies."""
    if api == "chat":
        efforts = [body.get("reasoning_effort")]
    else:
        items = body["input"] if isinstance(body.get("input"), list) else ()
        updates = [item for item in items if item.get("type") == "configuration_update"]
        efforts = [(item.get("reasoning") or {}).get("effort") for item in (body, *updates)]
    return [effort for effort in efforts if effort is not None]


def find_cap(api: ApiName, body: Mapping[str, Any]) -> int | None:
    return next((int(body[name]) for name in CAP_NAMES[api] if is_integer(body.get(name))), None)


def is_integer(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


@dataclass(frozen=True)
class Refusal:
    """An HTTP error in the API's format. It is never billed."""

    status: int = 400
    message: str = "The request was refused."
    param: str | None = None
    code: str | None = None
    type: str = "invalid_request_error"

    @classmethod
    def cap_spent(cls) -> Self:
        """The 400 that Chat Completions sometimes returns instead of `finish_reason="length"`."""
        return cls(
            message="Could not finish the message because max_tokens or model output limit was reached. "
            "Please try again with higher max_tokens."
        )

    @classmethod
    def too_large(cls, limit: int, requested: int) -> Self:
        """The 429 for a request that alone exceeds the token rate limit, so that waiting cannot help."""
        message = (
            "Request too large for this model in organization org-stand-in on tokens per min (TPM): "
            f"Limit {limit}, Requested {requested}. "
            "The input or output tokens must be reduced in order to run successfully."
        )
        return cls(429, message, code="rate_limit_exceeded", type="tokens")

    @classmethod
    def rate_limited(cls) -> Self:
        message = (
            "Rate limit reached for this model in organization org-stand-in on tokens per min (TPM): "
            "Limit 30000, Used 29500, Requested 1000. Please try again in 1ms."
        )
        return cls(429, message, code="rate_limit_exceeded", type="tokens")

    @classmethod
    def server_error(cls) -> Self:
        message = "The server had an error while processing your request."
        return cls(500, message, code="server_error", type="server_error")

    @classmethod
    def context_overflow(cls, limit: int, requested: int) -> Self:
        message = (
            f"This model's maximum context length is {limit} tokens. However, you requested {requested} "
            "tokens. Please reduce the length of the messages or completion."
        )
        return cls(400, message, "messages", "context_length_exceeded")

    def to_json(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Turn:
    """The scripted response to one request. The cap, the model's maximum output or the context window truncates it.

    Args:
        text: The answer.
        thinking: The reasoning token count. By default it is random, as `StandIn` describes.
        visible_tokens: The answer's token count. By default, one per four characters.
        tool_call: Answer with this (name, JSON arguments) instead of `text`.
        refusal: Answer with this refusal instead of `text`.
        filtered: End after the reasoning, as a content filter does.
        failed: Fail after the reasoning. An unstreamed Chat Completions call gets a 500.
        input_tokens: The input token count. By default, one per four bytes of the body.
        cached_tokens: The cached part of `input_tokens`.
        error: Return this HTTP error, and bill nothing.
        delay: The seconds to wait before the headers. The client's read timeout applies. A batch never waits.
        seconds_per_token: The seconds to wait for each generated token.
        drop_after: End the stream, or drop the WebSocket, after this many events.
        items: Additional output items of the Responses API, such as `{"type": "web_search_call"}`.
        overrides: Top-level fields that replace those of the final body.
        headers: Additional response headers.
        expires: In a batch, the line expires and is not billed. Elsewhere it has no effect.
    """

    text: str = "42"
    thinking: int | None = None
    visible_tokens: int | None = None
    tool_call: tuple[str, str] | None = None
    refusal: str | None = None
    filtered: bool = False
    failed: bool = False
    input_tokens: int | None = None
    cached_tokens: int = 0
    error: Refusal | None = None
    delay: float = 0.0
    seconds_per_token: float = 0.0
    drop_after: int | None = None
    items: Sequence[Mapping[str, Any]] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    expires: bool = False


Script = Turn | Sequence[Turn] | Callable[[Received], Turn] | None


def compile_script(script: Script) -> Callable[[Received], Turn]:
    if callable(script):
        return script
    turns = [Turn()] if script is None else [script] if isinstance(script, Turn) else list(script)
    if not (turns and all(isinstance(turn, Turn) for turn in turns)):
        raise ValueError(f"script must be a Turn, a sequence of at least one Turn, or a function, not {script!r:.80}.")
    remaining, lock = chain(turns, repeat(turns[-1])), Lock()

    def get_next_turn(_: Received) -> Turn:
        with lock:
            return next(remaining)

    return get_next_turn
