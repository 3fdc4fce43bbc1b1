"""The cost of an attempt whose usage never arrived: an upper bound for budgets, and otherwise an estimate."""

from reasoning_guard.apis.usage import BilledUsage
from reasoning_guard.apis.wire import as_count, as_object
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.call.state import CallState
from reasoning_guard.history import Summary
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.pricing.cost import Quote, compute_cost, estimate_input_tokens
from reasoning_guard.reports import Usage
from reasoning_guard.stores.state import State

_MIN_CHARS_PER_TOKEN = 2
_DEFAULT_THROUGHPUT = 1000
"""Tokens a second, until responses have shown the model's own. Few servers are faster."""
_MIN_THROUGHPUT_SAMPLES, _THROUGHPUT_MARGIN = 10, 1.4
_TOKENS_WHILE_CLOSING = 100
_TYPICAL_THROUGHPUT = 100


def bound_throughput(throughputs: Summary) -> float:
    """Not the maximum ever seen, which may be a gateway's cache."""
    observed = throughputs.p95 * _THROUGHPUT_MARGIN
    return observed if throughputs.finished >= _MIN_THROUGHPUT_SAMPLES else max(observed, _DEFAULT_THROUGHPUT)


def stops_on_disconnect(plan: AttemptPlan) -> bool:
    context, key = plan.context, plan.key
    if key.in_background or context.finishes_closed_streams:
        return False
    return key.streams or context.host.stops_on_disconnect


def estimate_unknown_cost(state: CallState, plan: AttemptPlan, result: AttemptResult, store: State) -> float:
    """Output that was not seen is taken to be the route's mean. Return 0 if nothing was billed, or without a price."""
    request = state.request
    tariff = plan.context.prices.get_tariff(tier=plan.validation.edits.service_tier or request.get("service_tier"))
    if tariff is None or (isinstance(result, RequestFailure) and (result.never_started or not result.may_be_billed)):
        return 0.0
    mean_tokens = store.get_history(plan.validation.output_history).summary.mean
    if isinstance(result, ParsedResponse):
        counted_tokens = result.summary.billed.usage.output_tokens
        tokens = counted_tokens or (result.reached_cap if result.truncation == "cap" else mean_tokens)
        is_running = result.was_stopped and plan.context.finishes_closed_streams
    else:
        tokens, is_running = result.event_count, not stops_on_disconnect(plan)
        if not (plan.key.streams and plan.context.shows_thinking):
            timed_tokens = (result.elapsed_s or state.log.elapsed_s) * _TYPICAL_THROUGHPUT
            hidden_tokens = store.get_samples(plan.validation.reasoning_history).summary.mean or timed_tokens
            tokens += hidden_tokens if result.has_shown_output else min(hidden_tokens, timed_tokens)
    tokens = min(max(tokens, mean_tokens * is_running), (plan.cap or plan.context.max_output_tokens) * plan.key.choices)
    return compute_cost(BilledUsage(Usage(estimate_input_tokens(request), int(tokens))), tariff).usd or 0.0


def bound_unknown_cost(plan: AttemptPlan, result: AttemptResult, quote: Quote, max_timed_tokens: float) -> float:
    """Return the least upper bound that the evidence gives.

    `max_timed_tokens` is the most that one choice can have grown to since the attempt was sent.
    """
    if isinstance(result, RequestFailure) and not result.may_be_billed:
        return 0.0
    if isinstance(result, ParsedResponse):
        data = result.summary.data
        is_running = result.was_stopped and plan.context.finishes_closed_streams
        may_have_reached_cap = is_running or result.truncation == "cap"
        may_have_reached_cap |= result.truncation == "loop" and not result.was_stopped
        char_count = sum(each.visible_chars + len(each.thinking) for each in plan.context.read_contents(data))
        stated_tokens = as_count(as_object(data.get("usage")).get("total_tokens")) or 0
        output_tokens = result.summary.billed.usage.output_tokens or 0
        seen_tokens = max(output_tokens, char_count // _MIN_CHARS_PER_TOKEN, stated_tokens)
    else:
        seen_tokens = result.event_count
        if stops_on_disconnect(plan):
            may_have_reached_cap = result.is_timeout and not seen_tokens
        else:
            may_have_reached_cap = result.is_timeout or (result.status is None and not result.never_started)
    tokens = (plan.cap or plan.context.max_output_tokens) * plan.key.choices + quote.uncapped_tokens
    if not may_have_reached_cap:
        tokens = min(max((int(max_timed_tokens) + _TOKENS_WHILE_CLOSING) * plan.key.choices, seen_tokens), tokens)
    return quote.input_usd + tokens * quote.token_usd
