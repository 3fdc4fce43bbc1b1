"""A batch's share of the token bucket.

It withdraws tokens before each stage, and returns what is left, with what its lines earned, when it is done. The
directory holds them meanwhile, because one batch can earn more than the bucket's maximum credit. A kill between the two
writes loses tokens and never creates any.

It never withdraws the route's rescue credit. That shows the cap which earlier requests needed, and nothing about these
lines, all of which are billed before the first response is seen.
"""

from dataclasses import astuple, dataclass

from reasoning_guard.batches.directory import ALLOWANCE_NOTE, BatchDirectory
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.guard.guard import Guard
from reasoning_guard.history import DEFAULT_CAP
from reasoning_guard.limiters.allowance import compute_credit_changes, count_answered
from reasoning_guard.limiters.grant import RESCUE_SUFFIX, RESERVE, get_min_cap, weigh_repeated_input
from reasoning_guard.limiters.token_bucket import MAX_ROUTE_DEBT, Balances
from reasoning_guard.preflight.plan import AttemptPlan

_PRIOR_LOSSES = 3
"""After n responses with no loss, 3/n bounds the rate of losses with 95% confidence."""


@dataclass(slots=True)
class _AllowanceState:
    """Stored by position."""

    route: str
    credit: int = 0
    rescue_credit: int = 0
    """Earned by this batch's lines. It pays only for losses within a cap that the route's responses have needed."""
    withdrawn_tokens: int = 0
    response_count: int = 0
    """Of first sends."""
    loss_count: int = 0


class BatchAllowance:
    def __init__(self, directory: BatchDirectory, guard: Guard, route: str) -> None:
        self._directory, self._bucket, self._store = directory, guard.shared.token_bucket, guard.store
        self._state = _AllowanceState(*(directory.get_note(ALLOWANCE_NOTE) or [route]))
        if self._state.route != route:  # the batch was loaded again before it started
            self.return_tokens()
            self._state = _AllowanceState(route)

    @property
    def has_answers(self) -> bool:
        return self._state.response_count > self._state.loss_count

    def read_limits(self, *, is_retry: bool) -> tuple[float, float]:
        """Return the most that a stage may debit, in the order of `compute_debit`. The rest is left for live calls."""
        state, balances = self._state, self._read_balances()
        available = balances.get_available(state.route)
        if not self._store.is_shared:  # each process that resumes the batch has a full bucket
            available = min(available, MAX_ROUTE_DEBT + balances.get_credit(state.route) - state.withdrawn_tokens)
        available = max(available + state.credit, 0)
        spendable = max(available - (DEFAULT_CAP if is_retry else RESERVE), available / 2)
        return spendable + state.rescue_credit, spendable

    def compute_debit(self, plan: AttemptPlan, cap: int) -> tuple[float, float]:
        """Return what the line may lose at `cap`, and the part of that which rescue credit cannot pay.

        A retry counts in full. So does a first send, until the batch's own responses bound the rate of losses.
        """
        if not plan.is_increased:
            return 0, 0
        state = self._state
        risk = 1 if plan.recovery else min((state.loss_count + _PRIOR_LOSSES) / max(state.response_count, 1), 1)
        tokens = max(cap - (plan.base_cap or 0), 0) * plan.key.choices + weigh_repeated_input(plan)
        proven_tokens = _count_proven_tokens(plan, cap) if plan.estimate and plan.estimate.proven_cap else 0
        return tokens * risk, (tokens - proven_tokens * plan.key.choices) * risk

    def withdraw_tokens(self, total: float, unproven: float) -> bool:
        """Take what the batch lacks of a debit. Return `False` if another process has taken it since `read_limits`."""
        state = self._state
        tokens = int(max(max(total - state.rescue_credit, unproven) - state.credit, 0))
        self._transfer_tokens(tokens)
        if is_overdrawn := tokens > 0 and self._read_balances().get_available(state.route) <= 0:
            self._transfer_tokens(-tokens)
        self.save_state()
        return not is_overdrawn

    def record_result(self, plan: AttemptPlan, result: AttemptResult) -> None:
        """Call `save_state` in the same transaction."""
        if not isinstance(result, ParsedResponse):
            return  # a line that is rejected or expires is not billed
        state, proven_tokens = self._state, _count_proven_tokens(plan, plan.cap or 0)
        if not plan.recovery:
            state.response_count += 1
            state.loss_count += bool(count_answered(plan, result)[1])
        change, rescue_change = compute_credit_changes(plan, result, proven_tokens, state.rescue_credit)
        state.credit += change
        state.rescue_credit += rescue_change

    def save_state(self) -> None:
        """Losses beyond what was withdrawn are charged to the bucket now."""
        self._transfer_tokens(max(-self._state.credit, 0))
        self._directory.set_note(ALLOWANCE_NOTE, astuple(self._state))

    def return_tokens(self) -> None:
        state = self._state
        self._directory.set_note(ALLOWANCE_NOTE, None)
        if state.credit or state.rescue_credit:
            self._transfer_tokens(-state.credit)
            self._bucket.add_tokens(self._store, state.route + RESCUE_SUFFIX, state.rescue_credit)
            state.rescue_credit = 0
            self._store.flush()

    def _transfer_tokens(self, tokens: int) -> None:
        """From the bucket to the batch."""
        state = self._state
        state.credit += tokens
        state.withdrawn_tokens += tokens
        if tokens:
            self._bucket.add_tokens(self._store, state.route, -tokens)

    def _read_balances(self) -> Balances:
        self._bucket.read_balances(self._store)  # so that the flush fetches the document
        self._store.flush()
        return self._bucket.read_balances(self._store)


def _count_proven_tokens(plan: AttemptPlan, cap: int) -> int:
    """Per choice. A retry has none if the route's recommended cap would be too small for it."""
    recommended_cap = plan.estimate.recommended_cap if plan.estimate else 0
    is_useful = recommended_cap >= get_min_cap(plan)
    return max(min(cap, recommended_cap) - (plan.base_cap or 0), 0) if is_useful else 0
