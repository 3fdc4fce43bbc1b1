"""Splits a change in spend or in mean duration into parts that add up to it, by sequential substitution.

Each step gives one factor its later value, with the factors before it already changed and those after it not yet.
So lengths are valued at the earlier prices, and prices at the later volume and lengths. The factors nest: route, then
model and effort, then the roles of the tokens, then their price or speed. A route, model, effort or service tier that
only one period has gets its whole difference attributed to its own step.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial
from math import fsum, inf
from typing import Literal

from reasoning_guard.lab.usage.facts import Facts, Measures

Part = Literal[
    "volume",
    "route_mix",
    "unpriced_calls",
    "free_calls",
    "mix",
    "waits",
    "errors",
    "thinking_length",
    "answer_length",
    "output_length",
    "input_length",
    "retries",
    "loops",
    "service_tier",
    "cache",
    "price",
    "token_speed",
    "not_split",
]
type Steps = Iterator[tuple[Part, float]]
type RateFinder = Callable[[Cells], float | None]
"""Returns the dollars per output token of cells that share a period, model and service tier, if the log shows it."""

_CACHE_WRITE_PREMIUM = 0.25  # over the input rate; it only bounds the `cache` part


class Cells(tuple[Facts, ...]):
    """Sums of calls at the finest grouping of a comparison."""

    @cached_property
    def total(self) -> Measures:
        return Measures.sum_all(self)

    def select_where(self, predicate: Callable[[Facts], object]) -> Cells:
        selected = Cells(filter(predicate, self))
        return self if len(selected) == len(self) else selected

    def group_by[K: Hashable](self, get_key: Callable[[Facts], K]) -> dict[K, Cells]:
        groups: dict[K, list[Facts]] = defaultdict(list)
        for cell in self:
            groups[get_key(cell)].append(cell)
        return {key: Cells(cells) if len(groups) > 1 else self for key, cells in groups.items()}

    def get_mean(self, measure: str) -> float:
        return float(getattr(self.total, measure)) / max(self.total.calls, 1)


def split_spend(before: Cells, after: Cells, growth: float | None, find_rate: RateFinder) -> Steps:
    """Split the change in one route's spend. `growth` is the ratio of all later calls to all earlier ones."""
    old, new = before.total, after.total
    if growth is None:
        yield "volume", new.spend_usd
        return
    yield "volume", (growth - 1) * old.spend_usd
    yield "route_mix", (new.calls - growth * old.calls) * (before or after).get_mean("spend_usd")
    if not (before and after):
        return

    # Without these two steps, a model that lost its price or an outage would look like cheaper calls.
    old_billed, new_billed = (cells.select_where(lambda cell: cell.billing == "billed") for cells in (before, after))
    cost_per_call, route_growth = (old_billed or new_billed).get_mean("spend_usd"), new.calls / old.calls
    old_free, new_free = (sum(cell.calls for cell in cells if cell.billing == "free") for cells in (before, after))
    yield "unpriced_calls", (old.unpriced * route_growth - new.unpriced) * cost_per_call
    yield "free_calls", (old_free * route_growth - new_free) * cost_per_call
    yield from _split_by_setting(old_billed, new_billed, "spend_usd", partial(_split_cost, find_rate=find_rate))


def split_duration(before: Cells, after: Cells, all_before: Cells, all_after: Cells) -> Steps:
    """Split one route's contribution to the change in the mean duration of all calls."""
    call_count = all_after.total.calls
    share_change = after.total.calls / call_count - before.total.calls / all_before.total.calls
    yield "route_mix", share_change * ((before or after).get_mean("duration_s") - all_before.get_mean("duration_s"))
    if before and after:
        for part, seconds in _split_by_setting(before, after, "duration_s", _split_call_time):
            yield part, seconds / call_count


def _split_by_setting(before: Cells, after: Cells, measure: str, split_mean: Callable[[Cells, Cells], Steps]) -> Steps:
    """Split the change in the mean of `measure`, times the later calls. `split_mean` handles one model and effort."""
    old_mean = (before or after).get_mean(measure)
    old_settings, new_settings = (cells.group_by(lambda cell: (cell.model, cell.effort)) for cells in (before, after))
    for setting, new in new_settings.items():
        old = old_settings.get(setting, new)
        yield "mix", new.total.calls * (old.get_mean(measure) - old_mean)
        if old is not new:
            steps = list(split_mean(old, new))
            steps.append(("not_split", new.get_mean(measure) - old.get_mean(measure) - _sum_steps(steps)))
            yield from ((part, amount * new.total.calls) for part, amount in steps)


def _split_cost(before: Cells, after: Cells, find_rate: RateFinder) -> Steps:
    """Split the change in the cost of one call."""
    before, after, share = _select_measured(before, after)
    if not share:
        return
    old_tiers, new_tiers = (cells.group_by(lambda cell: cell.service_tier) for cells in (before, after))
    token_changes = _split_tokens(before.total, after.total)
    output_rates = {tier: find_rate(cells) for tier, cells in old_tiers.items()}
    if None in output_rates.values() and any(map(any, token_changes.values())):
        return

    output_costs = {
        tier: min((output_rates[tier] or 0) * _count_output(cells.total), cells.total.spend_usd)
        for tier, cells in old_tiers.items()
    }
    input_rate, output_rate = _compute_rates(before.total, fsum(output_costs.values()))
    for part, (input_change, output_change) in token_changes.items():
        yield part, share * (input_change * input_rate + output_change * output_rate)

    weight = share / after.total.calls
    for tier, cells in new_tiers.items():
        input_tokens, output_tokens = _count_input(cells.total), _count_output(cells.total)
        new_output_rate = find_rate(cells) if output_rate else None
        if tier in old_tiers:
            reference = old_tiers[tier].total
            tier_input_rate, tier_output_rate = _compute_rates(reference, output_costs[tier])
        else:  # a service tier scales the input and output rates by about the same factor
            reference, factor = before.total, 1 if new_output_rate is None else new_output_rate / output_rate
            tier_input_rate, tier_output_rate = input_rate * factor, output_rate * factor
        expected_input_usd = input_tokens * tier_input_rate
        expected_usd = expected_input_usd + output_tokens * tier_output_rate
        yield "service_tier", weight * (expected_usd - input_tokens * input_rate - output_tokens * output_rate)

        # The cache explains a change in the input cost only as far as it could if cached tokens were free.
        input_usd = cells.total.spend_usd - output_tokens * (new_output_rate or tier_output_rate)
        old_misses, new_misses = _get_miss_share(reference), _get_miss_share(cells.total)
        max_cache_usd = expected_input_usd * (new_misses / old_misses - 1) if old_misses else inf if new_misses else 0
        cache_usd = _clamp_amount(input_usd - expected_input_usd, max_cache_usd)
        yield "cache", weight * cache_usd
        remainder_usd = cells.total.spend_usd - expected_usd - cache_usd
        yield "price" if tier in old_tiers else "service_tier", weight * remainder_usd


def _split_call_time(before: Cells, after: Cells) -> Steps:
    """Split the change in the duration of one call."""
    yield "waits", after.get_mean("wait_s") - before.get_mean("wait_s")
    active_change = _get_active_time(after) - _get_active_time(before)
    before, after = (cells.select_where(lambda cell: not cell.has_error) for cells in (before, after))
    error_free_change = _get_active_time(after) - _get_active_time(before) if before and after else 0
    yield "errors", active_change - error_free_change

    before, after, share = _select_measured(before, after)
    if not share:
        return
    token_changes = {part: output for part, (_, output) in _split_tokens(before.total, after.total).items()}
    token_changes["loops"] += after.get_mean("stopped_loop_output") - before.get_mean("stopped_loop_output")
    old_tokens = _count_output(before.total) / before.total.calls + before.get_mean("stopped_loop_output")
    token_change, time_change = fsum(token_changes.values()), _get_active_time(after) - _get_active_time(before)
    # The earlier seconds per token include each call's fixed overhead, so they are only an upper bound.
    rate = _get_active_time(before) / max(old_tokens, 1)
    if token_change:
        rate = _clamp_amount(time_change / token_change, rate)
    yield from ((part, share * tokens * rate) for part, tokens in token_changes.items())
    yield "token_speed", share * (time_change - token_change * rate)


def _split_tokens(old: Measures, new: Measures) -> dict[Part, tuple[float, float]]:
    """Return the change in billed input and output tokens per call that each part accounts for."""

    def get_change(measure: str, divisor: str = "calls") -> float:
        return float(getattr(new, measure) / getattr(new, divisor) - getattr(old, measure) / getattr(old, divisor))

    input_change = output_change = reasoning_change = answer_change = 0.0
    if old.responses and new.responses:
        response_share = new.responses / new.calls
        input_change = response_share * get_change("response_input", "responses")
        output_change = response_share * get_change("response_output", "responses")
        if counted_share := min(side.counted_responses / side.responses for side in (old, new)):
            reasoning_change = response_share * counted_share * get_change("response_reasoning", "counted_responses")
            answer_change = response_share * counted_share * get_change("response_answer", "counted_responses")
    return {
        "thinking_length": (0, reasoning_change),
        "answer_length": (0, answer_change),
        "output_length": (0, output_change - reasoning_change - answer_change),
        "input_length": (input_change, 0),
        "retries": (get_change("retry_input"), get_change("retry_output")),
        # A call that ends in a loop has no response, so the responses that loops displace count here too.
        "loops": (
            get_change("loop_input") + get_change("response_input") - input_change,
            get_change("loop_output") + get_change("response_output") - output_change,
        ),
    }


def _select_measured(before: Cells, after: Cells) -> tuple[Cells, Cells, float]:
    """Return the calls with token counts, and the share of calls that they represent in both periods."""
    old, new = (cells.select_where(lambda cell: cell.measured) for cells in (before, after))
    return old, new, min(before.get_mean("measured"), after.get_mean("measured"))


def _count_input(sums: Measures) -> int:
    return sums.response_input + sums.retry_input + sums.loop_input


def _count_output(sums: Measures) -> int:
    return sums.response_output + sums.retry_output + sums.loop_output


def _compute_rates(sums: Measures, output_usd: float) -> tuple[float, float]:
    """Return the dollars per input and per output token. The input rate includes cache discounts and fees."""
    return (sums.spend_usd - output_usd) / max(_count_input(sums), 1), output_usd / max(_count_output(sums), 1)


def _get_miss_share(sums: Measures) -> float:
    return max(
        1 - (sums.cached_tokens - _CACHE_WRITE_PREMIUM * sums.cache_write_tokens) / max(_count_input(sums), 1), 0
    )


def _get_active_time(cells: Cells) -> float:
    return cells.get_mean("duration_s") - cells.get_mean("wait_s")


def _clamp_amount(amount: float, bound: float) -> float:
    """Return the value nearest to `amount` between 0 and `bound`, which may be negative."""
    return sorted((0, amount, bound))[1]


def _sum_steps(steps: Iterable[tuple[Part, float]]) -> float:
    return fsum(amount for _, amount in steps)
