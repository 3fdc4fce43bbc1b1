"""The simulated server: it accepts or rejects a request, schedules the parts of the response, and bills it."""

import json
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.arena import wire
from benchmarks.arena.error_messages import CONTEXT_WINDOW_MESSAGES, MAX_OUTPUT_MESSAGES
from benchmarks.arena.rate_limiter import RateLimiter
from benchmarks.arena.scenario import LATENCY, MODEL_MAX_OUTPUT, Limit, Prompt, Scenario
from benchmarks.arena.wire import Choice, Events, Generation, Json

CAP_NAMES = ("max_output_tokens", "max_completion_tokens", "max_tokens")
JSON, EVENTS, HTML = ({"content-type": kind} for kind in ("application/json", "text/event-stream", "text/html"))


class Part(NamedTuple):
    due: float
    """Seconds after the request."""
    content: bytes | str
    """Bytes to send, or the way in which the connection breaks: "timeout" or "dropped"."""


class ServerResponse(NamedTuple):
    """The headers go out with the first part."""

    result: str
    status: int
    headers: dict[str, str]
    parts: list[Part]


@dataclass
class Exchange:
    id: str
    sent_at: float
    prompt: Prompt
    cap: int | None
    response: ServerResponse = field(init=False)
    generation: Generation | None = None
    result: str = "open"
    billed: int = 0
    """Output tokens."""


class Server:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.exchanges: list[Exchange] = []
        self._prompts = {prompt.id: prompt for prompt in scenario.prompts}
        self._requests: Counter[int] = Counter()
        self._rate_limiter = RateLimiter(scenario.quota) if scenario.quota else None

    def receive_request(self, request: Json, timeout: float | None) -> Exchange:
        text = request["input"] if self.scenario.api == "responses" else request["messages"][0]["content"]
        prompt = self._prompts[int(text[: text.index(":")])]
        cap_name = next((name for name in CAP_NAMES if request.get(name)), "")
        exchange = Exchange(f"{prompt.id}_{len(self.exchanges)}", time.monotonic(), prompt, request.get(cap_name))
        self.exchanges.append(exchange)
        self._requests[prompt.id] += 1
        exchange.response = (
            self._fail_transiently(prompt)
            or self._check_size(exchange, cap_name)
            or self._check_quota(exchange, request)
            or self._generate_response(exchange, request, timeout or math.inf)
        )
        return exchange

    def close_exchange(self, exchange: Exchange) -> None:
        """Bills what was generated, whether or not the client got it."""
        if exchange.result != "open":
            return
        elapsed = time.monotonic() - exchange.sent_at
        is_complete = elapsed > exchange.response.parts[-1].due - 1e-6
        exchange.result = exchange.response.result if is_complete else "closed early"
        if exchange.generation:
            generated = max(0, round((elapsed - LATENCY) * exchange.prompt.tokens_per_second))
            max_billed = math.inf if self.scenario.finishes_abandoned else generated
            exchange.billed = sum(min(choice.completion.tokens, max_billed) for choice in exchange.generation.choices)
            if self._rate_limiter and not self._counts_cap(exchange):
                self._rate_limiter.debit_tokens(exchange.billed)

    def _fail_transiently(self, prompt: Prompt) -> ServerResponse | None:
        if self._requests[prompt.id] > prompt.transient_errors:
            return None
        return build_error_page((500, 502, 503, 504)[prompt.id % 4], LATENCY)

    def _check_size(self, exchange: Exchange, cap_name: str) -> ServerResponse | None:
        cap, prompt = exchange.cap or 0, exchange.prompt.tokens
        maximum = self.scenario.maximum or Limit(MODEL_MAX_OUTPUT, "openai")
        for limit, size, messages in (
            (maximum, cap, MAX_OUTPUT_MESSAGES),
            (self.scenario.window, prompt + cap, CONTEXT_WINDOW_MESSAGES),
        ):
            if limit and limit.message_style and size > limit.tokens:
                values = {"name": cap_name, "cap": cap, "prompt": prompt, "total": size, "limit": limit.tokens}
                message = messages[limit.message_style].format(**values)
                param = cap_name if limit.message_style == "schema" else None
                return build_json_error(
                    400, {"message": message, "type": "invalid_request_error", "param": param, "code": None}
                )
        return None

    def _counts_cap(self, exchange: Exchange) -> bool:
        return bool(self.scenario.quota and self.scenario.quota.counts_caps and exchange.cap)

    def _check_quota(self, exchange: Exchange, request: Json) -> ServerResponse | None:
        """Debits the quota, or returns the rate limit error."""
        if not (rate_limiter := self._rate_limiter):
            return None
        requested = exchange.prompt.tokens + (exchange.cap * request.get("n", 1) if self._counts_cap(exchange) else 0)
        if requested <= rate_limiter.get_remaining():
            rate_limiter.debit_tokens(requested)
            return None
        message, headers = rate_limiter.build_rejection(request["model"], requested)
        kind = "tokens" if rate_limiter.quota.message_style == "openai" else None
        code = "rate_limit_exceeded" if kind or rate_limiter.quota.inside_stream else "429"
        error = {"message": message, "type": kind, "param": None, "code": code}
        if shape := rate_limiter.quota.inside_stream:
            events = wire.iter_rejection_events(exchange.id, request, error, shape)
            return ServerResponse(
                "429 in the stream", 200, EVENTS | rate_limiter.build_headers(), encode_events(events, math.inf)
            )
        return build_json_error(429, error, headers)

    def _generate_response(self, exchange: Exchange, request: Json, timeout: float) -> ServerResponse:
        scenario, prompt = self.scenario, exchange.prompt
        output_limit, speed = scenario.get_output_limit(prompt, exchange.cap), prompt.tokens_per_second
        completions = prompt.completions[: request.get("n", 1)]
        choices = [
            Choice(completion.truncate_to(output_limit), completion.tokens <= output_limit)
            for completion in completions
        ]
        generation = exchange.generation = Generation(exchange.id, scenario, request, prompt, choices)
        result = "/".join(
            "finished" if c.finished else "partial" if c.completion.visible_tokens else "empty" for c in choices
        )
        headers = self._rate_limiter.build_headers() if self._rate_limiter else {}
        effective_timeout = min(timeout, scenario.gateway_timeout or math.inf)

        if request.get("stream"):
            events = wire.iter_response_events if scenario.api == "responses" else wire.iter_chat_events
            parts = encode_events(events(generation), speed)
            # A stream has few chunks here, but a real one is idle only during hidden reasoning.
            idle_seconds = (
                0 if scenario.shows_reasoning else min(choice.completion.reasoning_tokens for choice in choices) / speed
            )
            if idle_seconds > effective_timeout:
                result = "timeout" if timeout == effective_timeout else "dropped"
                parts = [parts[0], Part(LATENCY + effective_timeout, result)]
            return ServerResponse(result, 200, EVENTS | headers, parts)

        seconds = LATENCY + max(choice.completion.tokens for choice in choices) / speed
        if seconds <= effective_timeout:
            body = wire.build_response_body if scenario.api == "responses" else wire.build_chat_body
            return ServerResponse(result, 200, JSON | headers, [Part(seconds, json.dumps(body(generation)).encode())])
        return (
            ServerResponse("timeout", 0, {}, [Part(timeout, "timeout")])
            if timeout == effective_timeout
            else build_error_page(504, effective_timeout)
        )


def build_json_error(status: int, error: Json, headers: dict[str, str] | None = None) -> ServerResponse:
    return ServerResponse(
        str(status), status, JSON | (headers or {}), [Part(LATENCY, json.dumps({"error": error}).encode())]
    )


def build_error_page(status: int, seconds: float) -> ServerResponse:
    return ServerResponse(str(status), status, HTML, [Part(seconds, f"<h1>Error {status}</h1>".encode())])


def encode_events(events: Events, tokens_per_second: float) -> list[Part]:
    """Events that are due together share a part."""
    texts: dict[int, str] = {}
    for number, (tokens, event) in enumerate(events):
        if isinstance(event, str):
            lines = f"data: {event}"
        elif "type" in event:
            lines = f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}"
        else:
            lines = f"data: {json.dumps(event)}"
        texts[tokens] = f"{texts.get(tokens, '')}{lines}\n\n"
    return [Part(LATENCY + tokens / tokens_per_second, text.encode()) for tokens, text in texts.items()]
