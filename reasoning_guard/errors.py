"""The guard's errors. Each is also the SDK error that it replaces, so existing handlers still match.

Frameworks classify an error in three ways, and the base classes here answer each one:

- By `status_code`. An error without one counts as a 500, which is retried and marks the server as down.
- By SDK type. An `APIStatusError` is a failure of one model, so it allows a fallback. Others propagate.
- By built-in type. A `ValueError` or an `ArithmeticError` is deterministic, and any unknown type is retried.
"""

from datetime import datetime
from typing import Any

import openai

from reasoning_guard.causes import BudgetCause
from reasoning_guard.portable import reduce_error


class GuardError(openai.OpenAIError):
    """Base of every error the guard raises."""

    status_code: Any = 400

    def __init__(self, message: str) -> None:
        # Not super(): the SDK errors that subclasses mix in each require different arguments.
        Exception.__init__(self, message)
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_error(self)


class PolicyError(GuardError):
    """The policy, or the store it needs, cannot be used."""


class UnsupportedRequestError(GuardError, openai.BadRequestError, ValueError):
    """The model or the route's policy refuses this request. `param` names the cause."""


class BudgetExceededError(GuardError, OverflowError):
    """A budget cannot cover this call, or cannot be enforced on it. It was not sent.

    It is not a `ValueError` or a `RuntimeError`, since handlers for invalid JSON or a missing event loop catch those.
    """

    cause: BudgetCause = "budget_spent"
    budget: str | None = None
    """Its name, or `"scope"` for a scope's `max_usd`."""
    key: str | None = None
    """The value of the budget's `each` tag."""
    limit_usd: float | None = None
    spent_usd: float | None = None
    held_usd: float | None = None
    """Reserved by calls in flight."""
    resets_at: datetime | None = None


class BatchError(GuardError):
    """A batch cannot be started or resumed. Nothing new was sent."""


class TruncatedError(GuardError, openai.APIStatusError, ValueError):
    """The response was truncated or unusable, and could not be recovered.

    `response` is that response, with the `status_code`, `headers` and `request` of a 400. The error also subclasses
    what the SDK would have raised: `LengthFinishReasonError`, or Chat's `BadRequestError` for an exhausted cap, in
    which case `response` is the HTTP response.
    """

    response: Any
    _request_hash: int | None = None
