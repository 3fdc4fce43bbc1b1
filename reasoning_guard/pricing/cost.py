"""A model's rates on one server, the cost of a response, and the most that a request can cost."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from reasoning_guard.apis.usage import BilledUsage
from reasoning_guard.apis.wire import Json
from reasoning_guard.pricing.input_size import InputSize, encode_json
from reasoning_guard.reports import Unpriced, sum_known

BATCH = "batch"
"""Stands for the Batch API as a tier, and as a completion window."""
BATCH_FACTOR = 0.5


class Rates(NamedTuple):
    """Dollars per token, per use of a hosted tool or per request, for requests with more input than `above`."""

    above: int
    input: float
    cache_read: float
    cache_write: float
    output: float
    web_search: float | None = None
    file_search: float | None = None
    request: float = 0.0
    audio_input: float | None = None
    audio_output: float | None = None


class Tariff(NamedTuple):
    bands: tuple[Rates, ...]
    """The long-context bands first; the last one covers every request."""
    exact: bool
    """False when another tier's or another seller's rates stand in."""

    def get_rates(self, input_tokens: int) -> Rates:
        for band in self.bands:
            if input_tokens > band.above:
                break
        return band

    def scale_rates(self, factor: float) -> Tariff:
        def scale_band(band: Rates) -> Rates:
            rates = {name: rate and rate * factor for name, rate in band._asdict().items() if name != "above"}
            return band._replace(**rates)

        return self._replace(bands=tuple(map(scale_band, self.bands)))


LONG_CACHE_WRITE_FACTOR = 2.0  # on the input rate, for the 12-hour cache
_BACKGROUND_FACTORS: dict[str | None, float] = {"2h": 0.7, "8h": 0.6}


class Cost(NamedTuple):
    usd: float | None
    reasoning_usd: float | None = None
    partial: bool = False
    unpriced: Unpriced | None = None


FREE = Cost(0.0)
NO_USAGE_COST = Cost(None, unpriced="no_usage")
NO_PRICE = Cost(None, unpriced="no_price")


def compute_cost(billed: BilledUsage, tariff: Tariff | None, completion_window: str | None = None) -> Cost:
    """`completion_window` is the request's, since no response shows the discount that it earns."""
    factor = _BACKGROUND_FACTORS.get(completion_window, 1.0)
    usage = billed.usage
    into, out, reasoning = usage.input_tokens, usage.output_tokens, usage.reasoning_tokens
    if billed.stated_cost is not None and (tariff is None or into is None):
        return Cost(billed.stated_cost)
    if into is None or out is None:
        return NO_USAGE_COST
    if not billed.consistent and billed.stated_cost is None:
        return Cost(None, unpriced="inconsistent_usage")
    if tariff is None:
        return NO_PRICE

    rates = tariff.get_rates(into)
    reasoning_usd = None if reasoning is None else min(reasoning, out) * rates.output * factor
    if billed.stated_cost is not None:
        return Cost(billed.stated_cost, reasoning_usd and min(reasoning_usd, billed.stated_cost))
    read, written, long_lived = usage.cached_tokens or 0, usage.cache_write_tokens or 0, billed.long_cache_writes
    # Cache counts that pass the input cannot be part of it.
    uncached = into - read - written if read + written <= into else into
    usd = rates.request + factor * (
        (uncached + long_lived * LONG_CACHE_WRITE_FACTOR) * rates.input
        + read * rates.cache_read
        + (written - long_lived) * rates.cache_write
        + out * rates.output
    )
    partial = billed.partial or not tariff.exact
    if billed.web_searches or billed.file_searches or billed.audio_input_tokens or billed.audio_output_tokens:
        for uses, rate, charged_so_far in (
            (billed.web_searches, rates.web_search, 0),
            (billed.file_searches, rates.file_search, 0),
            (billed.audio_input_tokens, rates.audio_input, rates.input),
            (billed.audio_output_tokens, rates.audio_output, rates.output),
        ):
            usd += 0 if rate is None else uses * (rate - charged_so_far)
            partial |= bool(uses) and rate is None
    return Cost(usd, reasoning_usd, partial)


def sum_costs(costs: Sequence[Cost]) -> Cost:
    if len(costs) < 2:
        return costs[0] if costs else FREE
    unpriced = next((cost.unpriced for cost in costs if cost.unpriced), None)
    # A free failure beside an attempt of unknown cost does not make the call free.
    usd = sum_known(cost.usd for cost in costs if cost.usd or not unpriced)
    return Cost(
        usd=usd,
        reasoning_usd=sum_known(cost.reasoning_usd for cost in costs),
        partial=usd is not None and (unpriced is not None or any(cost.partial for cost in costs)),
        unpriced=unpriced,
    )


_INLINE_DATA = re.compile(rb'"data:[\w./+-]+;base64,[^"]*"')
_BYTES_PER_TOKEN = 3  # English prose has about four
_TEMPLATE_TOKENS = 256


def estimate_input_tokens(body: Json) -> int:
    """A generous guess, not a bound. Inline files and images are left out, since their bytes say little."""
    return len(_INLINE_DATA.sub(b"", encode_json(body))) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS


class Quote(NamedTuple):
    """The most that a request can cost, for any number of output tokens."""

    input_usd: float
    token_usd: float
    uncapped_tokens: int = 0
    """The thinking that its cap does not bound."""

    def compute_cost(self, capped_tokens: int) -> float:
        return self.input_usd + (capped_tokens + self.uncapped_tokens) * self.token_usd


def compute_quote(body: Json, size: InputSize, tariffs: Sequence[Tariff], *, uncapped_tokens: int) -> Quote:
    """At the most expensive of `tariffs`, with all of the input written to the cache."""
    write_factor = LONG_CACHE_WRITE_FACTOR if "12h" in str(body.get("prompt_cache_options")) else 1
    speaks = "audio" in str(body.get("modalities"))
    input_usd = token_usd = 0.0
    for rates in (tariff.get_rates(size.tokens) for tariff in tariffs):
        text_usd = size.tokens * max(rates.input * write_factor, rates.cache_write)
        input_usd = max(input_usd, text_usd + size.audio_tokens * (rates.audio_input or rates.input) + rates.request)
        token_usd = max(token_usd, rates.output, (speaks and rates.audio_output) or 0)
    return Quote(input_usd, token_usd, uncapped_tokens)
