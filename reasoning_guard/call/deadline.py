"""The one deadline that covers a call's waits, store round trips and retries."""

import math
import time
from typing import NamedTuple

from reasoning_guard.preflight.first_attempt import Carrier

_DEFAULT_MAX_WAIT_S = 600.0
"""For a call with no timeout. It is the SDK's default timeout."""
_MIN_POLL_S, _MAX_POLL_S = 0.02, 2.0


class CallOptions(NamedTuple):
    """The caller's settings that bear on time and retries."""

    is_stream: bool = False
    timeout_s: float | None = None
    max_retries: int = 0
    rate_limit_deadline: float | None = None
    """The end of the SDK's `rate_limit_retry_budget`, on the monotonic clock."""
    time_limit_s: float | None = None
    """A limit on the whole call, which the SDK's retries do not restart."""
    can_wait: bool = True
    carrier: Carrier = "http"
    is_sample: bool = False
    """Other samples of the same vote run beside this call."""


class Wait(NamedTuple):
    """Sleep, and then plan again."""

    seconds: float


class Deadline:
    def __init__(self, options: CallOptions) -> None:
        self._options = options
        self.started_at = self._restarted_at = time.monotonic()
        self.waited_s = 0.0

    def restart_timeout(self, restarted_at: float | None = None) -> None:
        """The SDK gives each of its retries, and each read of a stream, a whole timeout."""
        self._restarted_at = restarted_at or time.monotonic()

    def get_remaining_s(self) -> float:
        options = self._options
        deadline = math.inf if options.timeout_s is None else self._restarted_at + options.timeout_s
        if options.time_limit_s is not None:
            deadline = min(deadline, self.started_at + options.time_limit_s)
        return max(deadline - time.monotonic(), 0.001)

    def get_request_timeout_s(self, *, is_first_request: bool) -> float | None:
        """Return the timeout of the next request, or `None` to keep the caller's."""
        options = self._options
        if options.time_limit_s is None and (options.is_stream or options.timeout_s is None):
            return None
        remaining_s = self.get_remaining_s()
        is_unchanged = is_first_request and not self.waited_s and remaining_s > (options.timeout_s or math.inf) * 0.95
        return None if is_unchanged else remaining_s

    def plan_wait(self, *, max_total_s: float = _DEFAULT_MAX_WAIT_S, seconds: float | None = None) -> Wait | None:
        """Return a wait, by default with exponential backoff, or `None` if the call has no time for it."""
        seconds = seconds or min(max(self.waited_s / 4, _MIN_POLL_S), _MAX_POLL_S)
        # Half of the timeout is kept for the request itself.
        max_total_s = min(max_total_s, self.get_remaining_s() - seconds)
        if not self._options.can_wait or self.waited_s + seconds > max_total_s:
            return None
        self.waited_s += seconds
        return Wait(seconds)
