"""The protocol of a limiter. To add one, implement it and add it to `Guard._limiters`."""

from collections.abc import Callable
from typing import Protocol

from reasoning_guard.call.deadline import Wait
from reasoning_guard.call.responses import AttemptResult
from reasoning_guard.call.state import CallState, Rejection
from reasoning_guard.effects import Flow
from reasoning_guard.preflight.plan import NO_LIMIT, AttemptPlan, TokenLimit


class Lease:
    """Permission for one attempt. This base class holds nothing, and may only lower the cap."""

    limit: TokenLimit = NO_LIMIT
    is_single_use = False
    """It covers one billed request, so the SDK may not retry one under it."""
    estimates_cost = False
    """It adds an estimate to the report for an attempt of unknown cost."""

    def __init__(self, limit: TokenLimit = NO_LIMIT) -> None:
        self.limit = limit

    def release(self, state: CallState, plan: AttemptPlan, result: AttemptResult | None) -> Callable[[], None] | None:
        """Called once, and never blocks. `result` is `None` if the attempt was not sent, or another process ends it.

        It may return a blocking function, such as a wait for the store, which runs before the caller gets a result.
        """


type Decision = Lease | Wait | Rejection | None
"""`None` allows the attempt and holds nothing. After a `Wait`, from `state.deadline.plan_wait`, it is planned again."""


class Limiter(Protocol):
    def acquire_lease(self, state: CallState, plan: AttemptPlan) -> Decision | Flow[Decision]:
        """`plan` has the cap that earlier limiters left. A limiter that must do I/O returns a flow."""
