"""Reads what a response of either API says of its bill, so that reasoning is counted exactly once."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.wire import Json, as_count, as_object
from reasoning_guard.registry.host_facts import Host, UsagePart
from reasoning_guard.reports import NO_USAGE, Usage

_NONE: dict[str, Any] = {}


class UsageNames(NamedTuple):
    input: str
    output: str
    input_details: str
    output_details: str


class BilledUsage(NamedTuple):
    """Everything in a response that bears on its price."""

    usage: Usage = NO_USAGE
    consistent: bool = True
    partial: bool = False
    """Something was used that the counts here do not cover, or they can be read in two ways."""
    long_cache_writes: int = 0
    web_searches: int = 0
    file_searches: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    stated_cost: float | None = None


def read_usage(response: Json, names: UsageNames, dialect: Dialect, *, thought: bool) -> BilledUsage:
    """`thought` says that the response shows thinking."""
    host, found = dialect.host, dialect.billing.find(response)
    stated_cost = _read_stated_cost(host, found) if found else None
    raw = as_object(response.get("usage") or _find_field("usage", host, found))
    into, out, total = (
        as_count(raw.get(names.input)),
        as_count(raw.get(names.output)),
        as_count(raw.get("total_tokens")),
    )
    if not into and not out:
        return BilledUsage(stated_cost=stated_cost or None)  # some servers fill in zeros for what they did not count
    into_details, out_details = raw.get(names.input_details) or _NONE, raw.get(names.output_details) or _NONE
    cached, written = as_count(into_details.get("cached_tokens")), as_count(into_details.get("cache_write_tokens"))
    reasoning = as_count(out_details.get("reasoning_tokens"))
    partial = False
    if found:
        cached = cached or as_count(_find_field("cached", host, found, cached))
        written = written or as_count(_find_field("cache_write", host, found, written))
        reasoning = reasoning or as_count(_find_field("reasoning", host, found, reasoning))
        partial = any(found.get(path) for path in host.fee_fields)
    if reasoning == 0 and (thought or not host.counts_reasoning):
        reasoning = None

    gap = 0
    if into is not None and out is not None:
        gap, from_cache = total - into - out if total else 0, (cached or 0) + (written or 0)
        if gap > 0 and (gap == reasoning or host.reasoning_in_total):
            out, reasoning, gap = out + gap, gap, 0
        elif gap > 0 and gap == from_cache:  # the cache is counted beside the input, as Anthropic does
            into, gap = into + gap, 0
        partial = partial or from_cache > into or (reasoning or 0) > out

    long_writes = 0
    if written and (lifetimes := into_details.get("cache_write_tokens_details")):
        long_writes = min(written, as_count(lifetimes.get("ttl_12h_tokens")) or 0)
    return BilledUsage(
        usage=Usage(into, out, reasoning, cached, written),
        consistent=gap == 0,
        partial=partial,
        long_cache_writes=long_writes,
        audio_input_tokens=as_count(into_details.get("audio_tokens")) or 0,
        audio_output_tokens=as_count(out_details.get("audio_tokens")) or 0,
        stated_cost=stated_cost,
    )


def count_added_input(earlier: Json, later: Json, names: UsageNames) -> int | None:
    before, after = as_count(earlier.get(names.input)), as_count(later.get(names.input))
    return after - before if before and after else None


def join_usage(earlier: Json, later: Json, names: UsageNames, dialect: Dialect) -> Json:
    """Return the usage of two attempts as that of one response: its input once, and the output and cost of both."""
    into = as_count(earlier.get(names.input))
    out_before, out_after = as_count(earlier.get(names.output)), as_count(later.get(names.output))
    if into is None or out_before is None or out_after is None:
        return later
    # Some servers count reasoning only in the total.
    totals = [as_count(part.get("total_tokens")) or 0 for part in (earlier, later)]
    out, later_input = out_before + out_after, as_count(later.get(names.input)) or 0
    whole = {**earlier, names.output: out, "total_tokens": max(into + out, sum(totals) - later_input)}
    for key in dialect.cost_keys & earlier.keys():
        whole[key] = _add_costs(earlier[key], later.get(key))
    details = [as_object(part.get(names.output_details)) for part in (earlier, later)]
    if reasoning := sum(as_count(part.get("reasoning_tokens")) or 0 for part in details):
        whole[names.output_details] = {**details[0], "reasoning_tokens": reasoning}
    return whole


def sum_usages(usages: Iterable[Json], names: UsageNames, dialect: Dialect) -> Json | None:
    """Return `None` if no attempt's input was counted."""
    total, *others = sorted(usages, key=lambda usage: not usage.get(names.input))
    for usage in others:
        total = join_usage(total, usage, names, dialect)
    return total if total.get(names.input) else None


def format_output_usage(usage: Usage, names: UsageNames) -> Json:
    return {names.output: usage.output_tokens, names.output_details: {"reasoning_tokens": usage.reasoning_tokens}}


def _add_costs(earlier: Any, later: Any) -> Any:
    """Of two amounts, or two tables of them. One that only an attempt states is unknown."""
    if isinstance(earlier, dict):
        return {key: _add_costs(value, as_object(later).get(key)) for key, value in earlier.items()}
    if not _is_amount(earlier):
        return earlier
    return earlier + later if _is_amount(later) else None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _find_field(part: UsagePart, host: Host, found: dict[str, Any], default: object = None) -> object:
    return next((found[path] for path in host.usage_fields.get(part, ()) if path in found), default)


def _read_stated_cost(host: Host, found: dict[str, Any]) -> float | None:
    for cost in host.reports_cost:
        amounts: list[Any] = [found.get(cost.field)]
        if cost.plus and (cost.plus_when is None or found.get(cost.plus_when)):
            amounts.append(found.get(cost.plus))
        if all(map(_is_amount, amounts)) and (amounts[-1] or (cost.zero_is_free and len(amounts) == 1)):
            return float(sum(amounts) / cost.per_dollar)
    return None
