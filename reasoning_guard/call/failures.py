"""A request that got no complete response, as plain values."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from reasoning_guard.apis.wire import Json, as_count, as_object, as_text
from reasoning_guard.registry.host_facts import ErrorCategory, Host
from reasoning_guard.reports import Outcome

REJECTION_STATUSES = (400, 402, 413, 422)

SdkRetry = Literal["allow", "replan", "forbid"]
"""What to do with a retry that the SDK is about to make. `replan` lets it back off, and then takes the request back."""

_MAX_MESSAGE_LENGTH = 2000
_SAFETY_CODES = ("_policy", "_policy_violation", "invalid_prompt")
_GATEWAY_TIMEOUT_STATUSES = (408, 504, 524)
_INSTANT_S = 1.0
"""A gateway that fails sooner than this was not waiting for a model."""
_SLOW_S = 10.0
"""After this long, a dropped connection or a 502 is how some proxies time out."""
_OTHER_LIMIT = re.compile(
    r"insufficient_quota|requests per|\bRP[MD]\b|type: requests|overloaded|capacity|unavailable", re.I
)
_TOKENS = re.compile(r"token|\bTP[MD]\b", re.I)
_RATE_LIMIT = re.compile(r"rate.?limit|too many requests|too large for|quota|tokens per|\bTPM\b", re.I)
_LONG_TERM_LIMIT = re.compile(r"per day|\bTPD\b|daily|monthly|budget|billing|credit|spend", re.I)
_TEMPLATE_ERROR = re.compile("template|jinja|thinking|reasoning", re.I)
_SERVER_FAULT = re.compile(r"server|internal|overloaded|unavailable", re.I)


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestFailure:
    name: str | None = None
    """The HTTP status, or the exception's class."""
    outcome: Outcome = "failed"
    error: BaseException | None = None
    """What the SDK raises. `None` for an error in the body of a 200, or for a stream that was interrupted."""
    elapsed_s: float = 0.0
    sdk_retry: SdkRetry | None = None
    """`None` if the SDK would not have retried it."""
    backoff_s: float = 0.0
    resent_at: float | None = None
    """When the SDK's backoff ended, on the monotonic clock."""
    is_final: bool = False
    """It ends the call, and no earlier response is returned in its place."""

    # For an error from the server
    status: int | None = None
    message: str = ""
    param: str | None = None
    code: str | None = None
    body: str = field(default="", repr=False)
    """The whole error, which may quote the prompt or the response."""
    headers: Mapping[str, str] = frozendict()
    retry_after_s: float | None = None
    is_cap_spent: bool = False
    """It stands for an empty, truncated response."""
    is_safety_block: bool = False
    handle: Any = None
    """The transport's object for a 200 whose body holds the error."""

    # For a request that was interrupted
    was_in_flight: bool = False
    """The server may have received the request."""
    is_read_timeout: bool = False
    is_cancellation: bool = False
    partial_data: Json = field(default_factory=dict, repr=False)
    event_count: int = 0
    """The events that its stream had delivered, nearly all of which hold at least one token."""
    has_shown_output: bool = False

    @classmethod
    def from_body(cls, status: int, body: object) -> Self:
        """Servers wrap an error in a list, in `error`, in `detail` or in nothing, and gateways wrap it again."""
        body = body[0] if isinstance(body, list) and body else body
        error = as_object(body).get("error") or body
        details = as_object(error)
        texts = [
            details.get("message") or details.get("detail") or error,
            as_object(details.get("metadata")).get("raw"),
        ]
        param, code = as_text(details.get("param")) or None, as_text(details.get("code"))
        if param and " " in param:  # some servers put the message there
            texts, param = [*texts, param], None
        return cls(
            name=str(status),
            status=status,
            message=" ".join(str(text) for text in texts if text)[:_MAX_MESSAGE_LENGTH],
            param=param,
            code=code,
            body=json.dumps(body, ensure_ascii=False, default=str)[: 2 * _MAX_MESSAGE_LENGTH],
            is_safety_block=bool(details.get("misalignment")) or str(code).endswith(_SAFETY_CODES),
        )

    def apply_dialect(self, host: Host) -> Self:
        def has_phrase(topic: ErrorCategory) -> bool:
            return any(phrase.lower() in self.body.lower() for phrase in host.refusals.get(topic, ()))

        if self.status not in (400, 403, 422):
            return self
        if has_phrase("filtered"):
            return replace(self, outcome="filtered", is_safety_block=True)
        return replace(self, is_cap_spent=has_phrase("cap_spent"))

    @property
    def is_timeout(self) -> bool:
        return self.is_read_timeout or (self.status in _GATEWAY_TIMEOUT_STATUSES and not self.was_immediate)

    @property
    def is_too_slow(self) -> bool:
        """Whether a shorter response might have arrived in time."""
        return self.is_timeout or (self.elapsed_s >= _SLOW_S and (self.status == 502 or self.was_in_flight))

    @property
    def may_be_about_messages(self) -> bool:
        """Local servers answer 500 if a chat template raises, and a missing item is a 404."""
        is_template_error = self.status == 500 and bool(_TEMPLATE_ERROR.search(self.message))
        return is_template_error or self.status in (*REJECTION_STATUSES, 404)

    @property
    def may_be_billed(self) -> bool:
        if self.status is None:
            return self.was_in_flight
        return self.is_timeout or self.status < 400 or self.outcome == "filtered"

    @property
    def never_started(self) -> bool:
        """Whether the connection failed too soon for the model to have begun."""
        return self.error is not None and not self.is_cancellation and self.was_immediate

    @property
    def was_immediate(self) -> bool:
        return self.elapsed_s < _INSTANT_S

    @property
    def may_be_token_rate(self) -> bool:
        """Servers word this in many ways, so any 429 counts unless it names another limit."""
        text = f"{self.code} {self.message}"
        if self.status == 413:
            return bool(_TOKENS.search(text) and _RATE_LIMIT.search(text))
        return self.status == 429 and not (_OTHER_LIMIT.search(text) and not _TOKENS.search(text))

    @property
    def will_refill(self) -> bool:
        """Whether a minute's wait can end this rate limit."""
        is_long_term = _LONG_TERM_LIMIT.search(f"{self.code} {self.message}")
        return not is_long_term and self.headers.get("x-should-retry") != "false"


def parse_embedded_error(error: Json) -> RequestFailure:
    """Parse an error from the body of a 200 or from an event, with the status that it stands for."""
    kind = f"{error.get('code')} {error.get('type')}"
    status = as_count(error.get("code")) or as_count(error.get("status"))
    if status is None and _RATE_LIMIT.search(f"{kind} {error.get('message')}"[:_MAX_MESSAGE_LENGTH]):
        status = 429
    elif status is None:
        status = 500 if _SERVER_FAULT.search(kind) else 400
    return RequestFailure.from_body(status if 400 <= status < 600 else 500, {"error": error})
