"""How much an attempt asks its budgets for. Only an account's own calls and its own conversation size that."""

from collections.abc import Hashable
from statistics import median_high
from typing import NamedTuple

from reasoning_guard.apis.wire import Json
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.call.responses import ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.history import DEFAULT_CAP
from reasoning_guard.preflight.first_attempt import can_retry_truncation
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.pricing.cost import Quote
from reasoning_guard.pricing.input_size import bound_input_size

SOLE_CALL_FRACTION = 7 / 8
"""A call may need nearly all that is left. The rest keeps an overlapping call from waiting for it."""
_MIN_CAP, _TYPICAL_ANSWER_TOKENS = 256, 4096
_RECENT_COUNT, _OUTPUT_MARGIN, _INPUT_MARGIN = 5, 1.5, 1.25
_UNKNOWN_INPUT_TOKENS = 200_000


class AccountHistory(NamedTuple):
    """One account's latest calls on one route and model, in this process."""

    output_tokens: tuple[int, ...] = ()
    added_usd: tuple[float, ...] = ()
    """What input and fees cost beyond the visible request, in the calls to which the server added any."""

    @property
    def typical_tokens(self) -> int:
        return median_high(self.output_tokens or [0])

    def add_response(self, response: ParsedResponse, added_usd: float | None) -> AccountHistory:
        output_tokens = (response.usage.output_tokens or 0) // response.plan.key.choices
        return AccountHistory(
            (*self.output_tokens[1 - _RECENT_COUNT :], output_tokens),
            self.added_usd if added_usd is None else (*self.added_usd[1 - _RECENT_COUNT :], added_usd),
        )


NO_HISTORY = AccountHistory()
type AccountHistories = BoundedDict[Hashable, AccountHistory]


class CapRange(NamedTuple):
    """The caps that an attempt asks its budgets for, per choice."""

    minimum: int
    """With less it is refused."""
    preferred: int
    """With less it waits, if other calls have reserved what it lacks."""
    maximum: int
    uncontended_fraction: float = 0.5
    contended_fraction: float = 0.5
    """Each is the fraction that it reserves of the balance that remains after `preferred`."""

    @classmethod
    def from_plan(cls, plan: AttemptPlan, history: AccountHistory, max_uncapped: int) -> CapRange:
        maximum, caller_cap = plan.cap or max_uncapped, plan.key.cap
        if plan.purpose == "ask" and caller_cap is not None:
            typical = max(history.typical_tokens, _MIN_CAP)
            minimum = int(typical * _OUTPUT_MARGIN) if history.output_tokens else _TYPICAL_ANSWER_TOKENS
            return cls(min(minimum, caller_cap, maximum), min(caller_cap, maximum), maximum)
        if plan.purpose == "ask":
            return cls.for_uncapped(plan, history.typical_tokens, maximum)
        minimum = min(max(plan.min_cap, _MIN_CAP) if plan.is_optional else caller_cap or _MIN_CAP, maximum)
        if caller_cap is None:  # the budget may have truncated the response, so the retry waits for the maximum
            return cls(minimum, maximum, maximum, SOLE_CALL_FRACTION)
        preferred = min(plan.estimate.recommended_cap, maximum) if plan.can_wait_for_cap and plan.estimate else 0
        return cls(minimum, max(preferred, minimum), maximum)

    @classmethod
    def for_uncapped(cls, plan: AttemptPlan, typical_tokens: int, maximum: int) -> CapRange:
        """For the first attempt of a call or a batch line that sets no cap."""
        preferred = plan.estimate.recommended_cap if plan.estimate else _TYPICAL_ANSWER_TOKENS
        preferred = min(max(preferred, _MIN_CAP), maximum)
        minimum = min(max(typical_tokens, _MIN_CAP), preferred)
        # Where calls compete, a large cap that proves too small wastes the money that their retries need.
        return cls(minimum, preferred, maximum, SOLE_CALL_FRACTION, 0 if can_start_with_low_cap(plan) else 0.5)


def can_start_with_low_cap(plan: AttemptPlan) -> bool:
    """Whether it is an uncapped call's first attempt, and a truncation would be retried before the caller saw it."""
    key = plan.key
    is_uncapped = plan.purpose == "ask" and key.cap is None
    return is_uncapped and not (key.streams or key.is_detached) and can_retry_truncation(plan.context, key)


class InputQuote(NamedTuple):
    quote: Quote
    visible_usd: float | None = None
    """The part of the input's cost that the request shows, if the server adds more."""
    margin_usd: float = 0.0
    """For a cost that nothing has shown yet. A call waits for it, but is never refused for it."""


def quote_attempt(state: CallState, plan: AttemptPlan, body: Json, history: AccountHistory) -> InputQuote | None:
    """Return `None` if the model has no price."""
    context, conversation, known_tokens, unknown = plan.context, state.conversation, 0, body
    if conversation and not (plan.recovery and plan.recovery.request):
        known_tokens, unknown = conversation.split_known_input(plan) or (0, body)
    size = bound_input_size(unknown)
    size = size._replace(tokens=size.tokens + known_tokens)
    has_default_tier = body.get("service_tier") in (None, "auto")
    tier = state.server.default_tier if has_default_tier else None
    if (quote := context.build_quote({**body, "service_tier": tier} if tier else body, size)) is None:
        return None
    margin_usd = 0.0
    if has_default_tier and tier is None and (priority := context.build_quote({"service_tier": "priority"}, size)):
        tokens = (plan.key.cap or DEFAULT_CAP) * plan.key.choices
        margin_usd = max(priority.compute_cost(tokens) - quote.compute_cost(tokens), 0)
    if not size.is_open:
        return InputQuote(quote, None, margin_usd)
    # Earlier calls show what a hosted tool tends to add, but nothing of another file or response.
    if not history.added_usd or size.has_hidden_input:
        margin_usd += quote.input_usd / max(size.tokens, 1) * _UNKNOWN_INPUT_TOKENS
    added_usd = max(history.added_usd, default=0) * _INPUT_MARGIN
    return InputQuote(quote._replace(input_usd=quote.input_usd + added_usd), quote.input_usd, margin_usd)
