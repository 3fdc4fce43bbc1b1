"""Sends the probe's requests through the plain SDK, within a limit on their total tokens."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx2
import openai

from reasoning_guard.apis import APIS, CHAT, create_response_assembler
from reasoning_guard.apis.continuation import PartialOutput
from reasoning_guard.apis.controls import apply_field_edits
from reasoning_guard.apis.dialect import Fields, detect_kind_from_headers, detect_kind_from_response, get_common_dialect
from reasoning_guard.apis.thinking import split_message
from reasoning_guard.apis.wire import Json, as_count, as_object, decode_object
from reasoning_guard.errors import GuardError
from reasoning_guard.pricing.cost import estimate_input_tokens
from reasoning_guard.registry.host_facts import Continuation
from reasoning_guard.registry.hosts import normalize_address
from reasoning_guard.reports import ApiName

MIN_CAP = 16
"""The lowest cap that OpenAI's Responses API accepts."""
_QUESTION = "Which numbers between 100 and 150 are prime? Give only the list."
"""Its answer is short, but exceeds `MIN_CAP`. It has no system message, since one can make a model skip reasoning."""
_MAX_CHARS_PER_TOKEN = 8
_RATE_LIMIT_RETRIES, _MAX_RETRY_SECONDS = 3, 60
_COUNTS = Fields(f"usage.{name}_tokens_details.reasoning_tokens" for name in ("completion", "output"))
_DELTAS = Fields(["choices.delta", "delta"])
_FATAL_STATUSES = {
    401: "The server rejected the API key. Set OPENAI_API_KEY",
    403: "The API key has no access to this model",
    404: "The server has no such model or path. Check MODEL, --base-url and --api",
    429: "The server's rate limit or quota was reached",
}


class ProbeError(GuardError):
    """No further request can be sent."""


class Sample(NamedTuple):
    """The response to one request."""

    rejection: str | None = None
    thinking: str = ""
    text: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    is_counted_in_total: bool = False
    is_truncated: bool = False
    exceeds_cap: bool = False

    @property
    def has_reasoning(self) -> bool:
        """A response that reaches its cap with no text has spent it on hidden reasoning."""
        return bool(self.thinking.strip() or self.reasoning_tokens or (self.is_truncated and not self.text.strip()))


class Endpoint:
    def __init__(self, client: openai.OpenAI, model: str, api: ApiName, max_tokens: int) -> None:
        self._client = client.with_options(max_retries=0)  # a repeated request would be billed but not counted
        self.address, self.model, self.api = normalize_address(str(client.base_url)), model, APIS[api]
        self.max_tokens, self.spent_tokens, self.request_count = max_tokens, 0, 0
        self.cap_name = self.api.cap_names[0]
        self.kind: str | None = None
        self.optional_fields: Json = {"temperature": 0}
        """Each is dropped once the server rejects it."""
        if self.api is CHAT:
            self.optional_fields["stream_options"] = {"include_usage": True}
        self._max_billed_tokens = 0

    def send_request(
        self,
        fields: Mapping[str, Any] = {},
        *,
        cap: int = MIN_CAP,
        prefix: tuple[PartialOutput, Continuation] | None = None,
        stream: bool = True,
    ) -> Sample:
        """`fields` are by dotted path. A stream is closed once it exceeds `cap`, whatever they set."""
        body = self.api.append_message({"model": self.model, **self.optional_fields}, _QUESTION)
        body = self.api.append_prefix(body, *prefix) if prefix else body
        streaming = {"stream": True} if stream else {"stream_options": None}
        body = apply_field_edits(body, {self.cap_name: cap, **streaming, **fields}.items())
        reserved_tokens = max(estimate_input_tokens(body) + 2 * cap, self._max_billed_tokens)
        if self.spent_tokens + reserved_tokens > self.max_tokens:
            raise ProbeError(f"The next request could exceed the limit of {self.max_tokens:,} tokens.")
        try:
            sample = self._read_sample(body, cap)
        except (openai.APIError, httpx2.HTTPError, ValueError) as error:
            sample = self._classify_error(error, reserved_tokens)
        if rejected := next((name for name in self.optional_fields if name in (sample.rejection or "")), None):
            del self.optional_fields[rejected]
            return self.send_request(fields, cap=cap, prefix=prefix, stream=stream)
        if sample.rejection is None:
            billed_tokens = (sample.input_tokens or estimate_input_tokens(body)) + (sample.output_tokens or 2 * cap)
            self.spent_tokens += billed_tokens
            self._max_billed_tokens = max(self._max_billed_tokens, billed_tokens)
        return sample

    def fetch_metadata(self, path: str, body: Json | None = None) -> Json:
        """`path` is relative to the base URL. Return an empty object if the server does not serve it."""
        url, client = str(self._client.base_url.join(path)), self._client
        try:
            if body:
                return decode_object(client.post(url, body=body, cast_to=httpx2.Response).content)
            return decode_object(client.get(url, cast_to=httpx2.Response).content)
        except openai.APIError:
            return {}

    def _read_sample(self, body: Json, cap: int) -> Sample:
        dialect, was_closed = get_common_dialect(), False
        if body.get("stream"):
            data, was_closed = self._read_stream(body, cap)
        else:
            data = decode_object(self._post_request(body, cast_to=httpx2.Response).content)
        self.kind = self.kind or detect_kind_from_response(data)
        summary, contents = self.api.parse_response(data, dialect), self.api.parse_contents(data, dialect)
        if not was_closed and summary.ending in ("pending", "failed"):
            raise ValueError(data.get("error") or f"it returned no complete {self.api.title} response")
        usage = summary.billed.usage
        input_tokens, output_tokens = usage.input_tokens, usage.output_tokens
        reasoning_tokens = usage.reasoning_tokens or next(map(as_count, _COUNTS.find(data).values()), None)
        if not summary.billed.consistent and input_tokens and output_tokens is not None:
            reasoning_tokens = max(data["usage"]["total_tokens"] - input_tokens - output_tokens, 0)
            output_tokens += reasoning_tokens
        return Sample(
            thinking=contents[0].thinking,
            text=contents[0].text,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            reasoning_tokens=reasoning_tokens,
            is_counted_in_total=not summary.billed.consistent,
            is_truncated=summary.ending == "length" or (output_tokens or 0) >= cap,
            exceeds_cap=was_closed or (output_tokens or 0) > 1.5 * cap,
        )

    def _read_stream(self, body: Json, cap: int) -> tuple[Json, bool]:
        """Return the response, and whether its stream was closed for exceeding `cap`."""
        dialect, delta_count, char_count = get_common_dialect(), 0, 0
        assembler = create_response_assembler(self.api, body, dialect)
        with self._post_request(body, cast_to=object, stream=True, stream_cls=openai.Stream[object]) as events:
            self.kind = self.kind or detect_kind_from_headers(events.response.headers.get)
            try:
                for event in map(as_object, events):
                    assembler.parse_event(event)
                    for delta in _DELTAS.find(event).values():
                        pieces = [delta] if isinstance(delta, str) else split_message(as_object(delta), dialect)
                        length = sum(len(piece or "") for piece in pieces)
                        delta_count, char_count = delta_count + bool(length), char_count + length
                    if delta_count > 1.5 * cap or char_count > _MAX_CHARS_PER_TOKEN * cap:
                        return assembler.build_response(), True
            except openai.APIError:
                if not assembler.is_finishing:  # OpenRouter follows a truncation with an error about it
                    raise
        if delta_count:  # some servers give no finish reason
            assembler.record_done()
        return assembler.build_response(), False

    def _post_request(self, body: Json, **options: Any) -> Any:
        path = "/chat/completions" if self.api is CHAT else "/responses"
        self.request_count += 1
        for _ in range(_RATE_LIMIT_RETRIES):
            try:
                return self._client.post(path, body=body, **options)
            except openai.RateLimitError as error:
                seconds = error.response.headers.get("retry-after", "")
                if not seconds.isdecimal() or int(seconds) > _MAX_RETRY_SECONDS:
                    raise
                time.sleep(int(seconds))
        return self._client.post(path, body=body, **options)

    def _classify_error(self, error: Exception, reserved_tokens: int) -> Sample:
        """Return the sample for an error that is about the request's fields, and raise `ProbeError` for any other."""
        status = getattr(error, "status_code", None)
        message = str(as_object(getattr(error, "body", None)).get("message") or error)
        if len(key := self._client.api_key) >= 8:  # some servers echo it, and a shorter one is a placeholder
            message = message.replace(key, "[key]")
        message = " ".join(message.split())[:300]
        if status in _FATAL_STATUSES:
            detail = "" if status == 401 else f": {message}"  # a 401 can echo part of the key
            raise ProbeError(f"{_FATAL_STATUSES[status]} (HTTP {status} from {self.address}{detail}).") from None
        if any(phrase in message for phrase in get_common_dialect().host.refusals["cap_spent"]):
            return Sample(is_truncated=True)
        if status not in (400, 422):
            self.spent_tokens += reserved_tokens  # it may have been billed
            if not any(word in message.lower() for word in ("effort", "thinking", "reasoning")):
                raise ProbeError(f"The request to {self.address} failed: {message}") from None
        return Sample(rejection=message)
