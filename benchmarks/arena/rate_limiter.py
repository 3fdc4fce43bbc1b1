"""Counts tokens against a quota per minute."""

import math
import time

from benchmarks.arena.error_messages import OPENAI_REQUEST_TOO_LARGE, RATE_LIMIT_MESSAGES
from benchmarks.arena.scenario import Quota


class RateLimiter:
    """A token bucket or a fixed window. Output that is counted afterwards can overdraw either."""

    def __init__(self, quota: Quota) -> None:
        self.quota = quota
        self.limit = quota.tokens_per_minute
        self._used = 0.0
        self._read_at = time.monotonic()

    def get_remaining(self) -> float:
        now = time.monotonic()
        if not self.quota.fixed_window:
            self._used = max(0, self._used - (now - self._read_at) * self.limit / 60)
        elif now // 60 > self._read_at // 60:
            self._used = 0
        self._read_at = now
        return self.limit - self._used

    def debit_tokens(self, tokens: int) -> None:
        self._used = self.limit - self.get_remaining() + tokens

    def get_seconds_until(self, tokens: int) -> float:
        if self.quota.fixed_window:
            return 60 - time.monotonic() % 60
        return max(0, min(tokens, self.limit) - self.get_remaining()) * 60 / self.limit

    def build_headers(self) -> dict[str, str]:
        if not self.quota.headers:
            return {}
        minutes, seconds = divmod(round(self.get_seconds_until(self.limit), 3), 60)
        return {
            "x-ratelimit-limit-tokens": str(self.limit),
            "x-ratelimit-remaining-tokens": str(max(0, int(self.get_remaining()))),
            "x-ratelimit-reset-tokens": f"{minutes:.0f}m{seconds:.3f}s".removeprefix("0m"),
        }

    def build_rejection(self, model: str, requested: int) -> tuple[str, dict[str, str]]:
        """The message and the headers of a 429."""
        wait, remaining = max(1, math.ceil(self.get_seconds_until(requested))), max(0, int(self.get_remaining()))
        exceeds_limit = requested > self.limit and self.quota.message_style == "openai"
        message = (OPENAI_REQUEST_TOO_LARGE if exceeds_limit else RATE_LIMIT_MESSAGES[self.quota.message_style]).format(
            model=model,
            limit=self.limit,
            used=self.limit - remaining,
            remaining=remaining,
            requested=requested,
            wait=wait,
        )
        hint = {"retry-after": str(wait)} if self.quota.retry_after and not exceeds_limit else {}
        return message, self.build_headers() | hint
