"""What one account can get from one model on one server: how large a cap, how fast, and how many tokens a minute.

These are estimates, so they take no lock: a lost update only makes one less precise.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.preflight.plan import NO_LIMIT, TokenLimit

RATE_WINDOW_S = 60
STATED_LIMIT_TTL_S, INFERRED_LIMIT_TTL_S = 3600, 600
REJECTED_CAP_REASON = "the server, which rejected a larger one"

_MAX_CAP_LIMITS = 16
_MAX_COOLDOWN_S = 4 * 3600
_COOLDOWN_GROWTH = 4
_THROUGHPUT_DECAY = 0.95


class CircuitBreaker:
    """Opens on a failure and half-opens after a cooldown, which grows while failures recur."""

    def __init__(self) -> None:
        self.is_closed = True
        self.cooldown_s = 0.0
        self.credit = 0
        """The number of further failures that it tolerates."""
        self._opened_at = self._half_opens_at = -math.inf

    def get_wait_s(self) -> float:
        """Return the seconds until a trial request is allowed, which is 0 if the breaker is closed or half-open."""
        return 0.0 if self.is_closed else max(self._half_opens_at - time.monotonic(), 0.0)

    def pause_requests(self) -> None:
        """Open for at least one rate window, without counting a failure. A trial request does this too."""
        self.is_closed, self._half_opens_at = False, max(self._half_opens_at, time.monotonic() + RATE_WINDOW_S)

    def cancel_trial(self) -> None:
        """The trial request was not sent, so another may be."""
        self._half_opens_at = self._opened_at + self.cooldown_s

    def record_success(self) -> None:
        """A request that was sent before the breaker opened does not close it."""
        self.is_closed = self.is_closed or time.monotonic() >= self._opened_at + self.cooldown_s

    def record_failure(self) -> None:
        now = time.monotonic()
        if self.credit:
            self.credit -= 1
        elif self.is_closed or now >= self._opened_at + self.cooldown_s:  # concurrent failures count once
            is_recurring = now < self._opened_at + self.cooldown_s * _COOLDOWN_GROWTH + 5 * RATE_WINDOW_S
            cooldown_s = min(self.cooldown_s * _COOLDOWN_GROWTH, _MAX_COOLDOWN_S) if is_recurring else RATE_WINDOW_S
            self.is_closed, self.cooldown_s = False, cooldown_s
            self._opened_at, self._half_opens_at = now, now + cooldown_s


@dataclass(slots=True)
class RateLimitStatus:
    """A limit per minute, as a response's `x-ratelimit-*` headers state it."""

    limit: int | None
    remaining: int
    read_at: float

    @property
    def used_fraction(self) -> float:
        """One half if the limit is not stated."""
        return 1 - self.remaining / self.limit if self.limit else 0.5

    def estimate_remaining(self) -> float:
        elapsed_s = time.monotonic() - self.read_at
        if self.limit is None:
            return self.remaining if elapsed_s < RATE_WINDOW_S else math.inf
        return min(self.remaining + self.limit * elapsed_s / RATE_WINDOW_S, self.limit)


def parse_rate_limit(headers: Mapping[str, str], units: tuple[str, ...]) -> RateLimitStatus | None:
    """Return the tightest of the limits on `units`."""
    tightest = None
    for unit in units:
        remaining = headers.get(f"x-ratelimit-remaining-{unit}")
        if remaining and remaining.isdecimal() and (tightest is None or int(remaining) < tightest.remaining):
            limit = headers.get(f"x-ratelimit-limit-{unit}") or ""
            tightest = RateLimitStatus(int(limit) if limit.isdecimal() else None, int(remaining), time.monotonic())
    return tightest


class ThroughputEstimator:
    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0
        self._gateway_timeout_s, self._gateway_expires_at = math.inf, -math.inf

    def record_response(self, tokens: int, seconds: float) -> None:
        # Weighted by length, since a short response's time is mostly latency.
        self._tokens = self._tokens * _THROUGHPUT_DECAY + tokens * tokens
        self._seconds = self._seconds * _THROUGHPUT_DECAY + tokens * seconds
        if seconds > self._gateway_timeout_s:
            self._gateway_expires_at = -math.inf

    def record_gateway_timeout(self, seconds: float) -> None:
        self._gateway_timeout_s, self._gateway_expires_at = seconds, time.monotonic() + STATED_LIMIT_TTL_S

    def estimate_tokens(self, seconds: float) -> float:
        """Return how many tokens arrive within `seconds`, and before a gateway's timeout if one has been seen."""
        if time.monotonic() < self._gateway_expires_at:
            seconds = min(seconds, self._gateway_timeout_s)
        return seconds * self._tokens / self._seconds if self._seconds else math.inf


class CapLimit(NamedTuple):
    """What one rejection of a cap shows."""

    cap: int
    """The largest that is likely to be accepted with this prompt."""
    min_input_tokens: int = 0
    """Shorter prompts may be allowed more."""
    context_window: int | None = None
    is_guess: bool = False
    stated_input_tokens: int | None = None
    """For a stated limit on the cap alone: about how long the prompt was."""


class ServerLimits:
    def __init__(self) -> None:
        self.max_accepted_cap = 0
        self.cap_limits: list[tuple[CapLimit, float]] = []
        """Each with its expiry time."""
        self._max_accepted_total = 0
        self._unexplained_cap: int | None = None

        self.throughput = {False: ThroughputEstimator(), True: ThroughputEstimator()}
        """By whether the call streams. A stream's timeout limits only the time that it reasons in silence."""
        self.timeout_breakers: BoundedDict[str, CircuitBreaker] = BoundedDict(1000)
        """By route, since each route has its own deadline."""

        self.default_tier: str | None = None
        """The service tier that served a budgeted request which named none."""
        self.looped_routes: BoundedDict[str, None] = BoundedDict(1000)

        self.token_rate: RateLimitStatus | None = None
        self.has_stated_rate_limit = False
        """Read only on routes with a `shadow`."""
        self.open_retries: dict[object, int] = {}
        """The caps of retries in flight. Some servers count their tokens against the rate limit only at the end."""
        self.rate_breaker, self.shadow_breaker = CircuitBreaker(), CircuitBreaker()
        self.last_increase_at = self.last_shadow_at = -math.inf

    @property
    def has_recent_increase(self) -> bool:
        """A rate limit that an increase has drained refills slowly while callers keep drawing on it."""
        return time.monotonic() < self.last_increase_at + 5 * RATE_WINDOW_S

    def record_accepted_cap(self, cap: int, input_tokens: int) -> None:
        if self._unexplained_cap and cap >= self._unexplained_cap:
            self._unexplained_cap = None
        self.max_accepted_cap = max(self.max_accepted_cap, cap)
        self._max_accepted_total = max(self._max_accepted_total, cap + input_tokens)

    def record_rejected_cap(self, limit: CapLimit, *, cap: int, input_tokens: int, ttl_s: float) -> None:
        if limit.is_guess:
            accepted_cap = min(self.max_accepted_cap, self._max_accepted_total - input_tokens)
            if accepted_cap >= cap:
                return
            # One rejection that states no limit may have any cause, so it takes a second.
            is_second, self._unexplained_cap = self._unexplained_cap is not None, cap
            if not is_second:
                return
            limit = limit._replace(cap=max(limit.cap, accepted_cap))
        self.cap_limits = [*self.cap_limits[1 - _MAX_CAP_LIMITS :], (limit, time.monotonic() + ttl_s)]

    def get_stated_max_cap(self, input_tokens: int) -> int | None:
        """Return the maximum that the server has stated for a prompt no longer than this one."""
        stated = [limit for limit in self._get_live_limits() if limit.stated_input_tokens is not None]
        return min((limit.cap for limit in stated if input_tokens >= (limit.stated_input_tokens or 0)), default=None)

    def get_cap_limit(self, estimated_input_tokens: int, input_tokens: int) -> TokenLimit:
        """`input_tokens` is the server's own count if there is one, and else the estimate."""
        tightest = NO_LIMIT
        for limit in self._get_live_limits():
            if limit.context_window:
                tightest = tightest.tighten_limit(limit.context_window - input_tokens, "the context window")
            if estimated_input_tokens >= limit.min_input_tokens:
                tightest = tightest.tighten_limit(limit.cap, REJECTED_CAP_REASON)
        return tightest

    def _get_live_limits(self) -> list[CapLimit]:
        now = time.monotonic()
        self.cap_limits = [(limit, expires_at) for limit, expires_at in self.cap_limits if expires_at > now]
        return [limit for limit, _ in self.cap_limits]
