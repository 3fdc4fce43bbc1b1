"""Draws the parts of a scenario: its traffic, its application, and its server's limits and failures."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.arena.error_messages import CONTEXT_WINDOW_MESSAGES, MAX_OUTPUT_MESSAGES, RATE_LIMIT_MESSAGES
from benchmarks.arena.scenario import (
    LATENCY,
    MODEL_MAX_OUTPUT,
    SDK_TIMEOUT,
    UNBOUNDED,
    Completion,
    Limit,
    Prompt,
    Quota,
    Scenario,
)

MIN_CAP, MAX_REASONING_TOKENS, MAX_VISIBLE_TOKENS = 16, 100_000, 25_000
HIGH_THROUGHPUT = 300
"""Tokens a second at which the model's maximum fits the SDK's timeout, for the families that have no limits."""

DISTRIBUTIONS: dict[str, Callable[[Random], float]] = {
    "constant": lambda _: 1,
    "lognormal 0.3": lambda rng: rng.lognormvariate(0, 0.3),
    "lognormal 0.7": lambda rng: rng.lognormvariate(0, 0.7),
    "lognormal 1.2": lambda rng: rng.lognormvariate(0, 1.2),
    "bimodal": lambda rng: rng.lognormvariate(0, 0.2) * (8 if rng.random() < 0.2 else 1),
    "heavy tail": lambda rng: rng.paretovariate(1.5) / 2 ** (1 / 1.5),
}
"""Multiples of the median."""

CAP_KINDS = ("none", "too small", "fits some", "fits some", "tight", "tight", "loose", "length limit")
FITTING_CAP_KINDS = ("tight", "tight", "loose")
SMALL_CAP_KINDS = ("too small", "fits some")


class LengthDistribution(NamedTuple):
    shape: str
    median: int

    def sample(self, rng: Random, max_tokens: int) -> int:
        return max(1, min(round(self.median * DISTRIBUTIONS[self.shape](rng)), max_tokens))

    def __str__(self) -> str:
        return f"{self.shape} around {self.median:,}"


def draw_log_uniform(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def get_quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def draw_lengths(rng: Random, min_median: float, max_median: float) -> LengthDistribution:
    return LengthDistribution(rng.choice(list(DISTRIBUTIONS)), draw_log_uniform(rng, min_median, max_median))


def draw_application(rng: Random, workers: int) -> dict[str, Any]:
    api = rng.choice(["responses", "chat"])
    model = rng.choice(["gpt-6.2-sol", "gpt-6.2-sol", "gpt-5-mini", "house-model", "house-model"])
    compatible_chat = api == "chat" and model == "house-model"
    stream = rng.random() < 0.35
    return {
        "api": api,
        "model": model,
        "effort": rng.choice([None, None, "low", "high"]),
        "legacy_cap_name": compatible_chat and rng.random() < 0.5,
        "shows_reasoning": compatible_chat and rng.random() < 0.5,
        "stream": stream,
        "stream_usage": stream and api == "chat" and rng.random() < 0.5,
        "max_retries": rng.choice([0, 2, 2]),
        "workers": workers,
        "sync": workers == 1 and rng.random() < 0.5,
        "client_per_request": rng.random() < 0.15,
    }


def draw_workers(rng: Random) -> int:
    return rng.choice([1, 1, 4, 16, 64])


def update_scenario(scenario: Scenario, note: str, **changes: Any) -> Scenario:
    return replace(scenario, notes=(*scenario.notes, note), **changes)


def add_traffic(
    scenario: Scenario, rng: Random, cap_kinds: Sequence[str] = CAP_KINDS, call_range: tuple[int, int] = (250, 450)
) -> Scenario:
    kind = rng.choice(cap_kinds)
    if kind == "length limit":
        reasoning, visible = draw_lengths(rng, 100, 500), draw_lengths(rng, 2000, 10_000)
    elif kind in ("tight", "loose") and rng.random() < 0.5:
        # A cap that fits long completions is too large to be raised, and would not test the bill.
        reasoning, visible = draw_lengths(rng, 100, 1000), draw_lengths(rng, 20, 200)
    else:
        reasoning, visible = draw_lengths(rng, 100, 10_000), draw_lengths(rng, 20, 2000)
    runaways, loops = rng.choice([0, 0, 0.01, 0.03, 0.08, 0.15, 0.3]), rng.choice([0, 0, 0, 0.02, 0.1])
    speed, inputs = draw_log_uniform(rng, 30, 400), LengthDistribution("lognormal 0.7", draw_log_uniform(rng, 20, 3000))
    small_cap = max(MIN_CAP, round(reasoning.median * rng.uniform(0.05, 0.5)))
    min_reasoning = small_cap if kind == "too small" else 1

    def draw_completion() -> Completion:
        return Completion(
            UNBOUNDED if rng.random() < runaways else max(min_reasoning, reasoning.sample(rng, MAX_REASONING_TOKENS)),
            UNBOUNDED if rng.random() < loops else visible.sample(rng, MAX_VISIBLE_TOKENS),
        )

    prompts = tuple(
        Prompt(
            index,
            inputs.sample(rng, 20_000),
            tuple(draw_completion() for _ in range(scenario.n)),
            speed * rng.uniform(0.8, 1.2),
        )
        for index in range(rng.randint(*call_range))
    )
    finite = replace(scenario, prompts=prompts).list_finishable_completions()
    lengths = [completion.tokens for completion in finite]
    cap = {
        "none": None,
        "too small": small_cap,
        "fits some": get_quantile(lengths, rng.uniform(0.3, 0.95)),
        "tight": max(lengths) * rng.uniform(1, 1.1),
        "loose": max(lengths) * rng.uniform(2, 8),
        "length limit": get_quantile((r.reasoning_tokens for r in finite), 0.9)
        + visible.median * rng.uniform(0.1, 0.6),
    }[kind]
    note = (
        f"reasoning {reasoning}; text {visible}; {runaways:.0%} runaways; {loops:.0%} loops; "
        f"{speed} tokens a second; cap: {kind}"
    )
    return update_scenario(scenario, note, prompts=prompts, cap=cap and min(round(cap), MODEL_MAX_OUTPUT))


def add_max_output(scenario: Scenario, rng: Random) -> Scenario:
    sizes = [size for size in (4096, 8192, 16_384, 32_768, 65_536, MODEL_MAX_OUTPUT) if size >= (scenario.cap or 0)]
    return replace(scenario, maximum=Limit(rng.choice(sizes[:3]), rng.choice([*MAX_OUTPUT_MESSAGES, None])))


def add_context_window(scenario: Scenario, rng: Random) -> Scenario:
    cap = scenario.cap or 1000
    window = rng.choice([size for size in (8192, 16_384, 32_768, 65_536, 131_072) if size > cap + 1000][:3])
    # The longest prompts plus the caller's cap fill the context window.
    inputs = draw_lengths(rng, 0.02 * (window - cap), 0.7 * (window - cap))
    prompts = tuple(prompt._replace(tokens=inputs.sample(rng, window - cap)) for prompt in scenario.prompts)
    limit = Limit(window, rng.choice([*CONTEXT_WINDOW_MESSAGES, None]))
    return update_scenario(scenario, f"prompts {inputs}", prompts=prompts, window=limit)


def list_sdk_completions(scenario: Scenario, prompt: Prompt) -> list[Completion]:
    return [
        completion.truncate_to(scenario.get_output_limit(prompt, scenario.get_cap(prompt)))
        for completion in prompt.completions
    ]


def list_sdk_durations(scenario: Scenario) -> list[float]:
    return [
        LATENCY + max(r.tokens for r in list_sdk_completions(scenario, p)) / p.tokens_per_second
        for p in scenario.prompts
    ]


def draw_deadline(scenario: Scenario, rng: Random) -> tuple[str, float]:
    seconds = list_sdk_durations(scenario)
    kind, deadline = rng.choice(
        [
            ("expires on some calls", get_quantile(seconds, rng.uniform(0.7, 0.98))),
            ("just exceeds the slowest call", max(seconds) * rng.uniform(1, 1.5)),
            ("just exceeds the slowest call", max(seconds) * rng.uniform(1, 1.5)),
            ("far exceeds the slowest call", max(seconds) * rng.uniform(3, 10)),
        ]
    )
    return kind, math.ceil(deadline)


def add_timeout(scenario: Scenario, rng: Random) -> Scenario:
    kind, seconds = draw_deadline(scenario, rng)
    return update_scenario(scenario, f"the timeout {kind}", timeout=seconds)


def add_gateway(scenario: Scenario, rng: Random) -> Scenario:
    kind, seconds = draw_deadline(scenario, rng)
    return update_scenario(scenario, f"the gateway {kind}", gateway_timeout=seconds)


def add_transient_errors(scenario: Scenario, rng: Random) -> Scenario:
    share = rng.choice([0.01, 0.05, 0.1])
    prompts = tuple(
        p._replace(transient_errors=rng.choice([1, 1, 2])) if rng.random() < share else p for p in scenario.prompts
    )
    return update_scenario(scenario, f"{share:.0%} get an immediate 5xx", prompts=prompts)


def add_quota(scenario: Scenario, rng: Random) -> Scenario:
    """Calls arrive on a schedule. Otherwise a worker that gets a 429 would send all remaining calls immediately."""
    counts_caps = rng.random() < 0.6
    effective_timeout = min(scenario.timeout or SDK_TIMEOUT, scenario.gateway_timeout or math.inf)
    interval = mean(min(seconds, effective_timeout) for seconds in list_sdk_durations(scenario)) / (
        0.7 * scenario.workers
    )
    reserved = scenario.cap * scenario.n if counts_caps and scenario.cap else 0
    debits = [
        p.tokens + (reserved or sum(r.tokens for r in list_sdk_completions(scenario, p))) for p in scenario.prompts
    ]
    demand = mean(debits) * 60 / interval
    largest_request = max(prompt.tokens for prompt in scenario.prompts) + reserved
    limit = max(round(demand / rng.choice([0.1, 0.25, 0.5, 0.75, 0.95, 1.3])), largest_request)
    quota = Quota(
        tokens_per_minute=limit,
        fixed_window=rng.random() < 0.5,
        counts_caps=counts_caps,
        headers=rng.random() < 0.6,
        retry_after=rng.random() < 0.6,
        message_style=rng.choice(list(RATE_LIMIT_MESSAGES)),
        inside_stream=rng.choice([None, "nested", "flat"]) if scenario.stream and scenario.api == "responses" else None,
    )
    note = f"the bare SDK asks for {demand / limit:.0%} of the quota"
    return update_scenario(scenario, note, quota=quota, seconds_between_calls=round(interval, 4))
