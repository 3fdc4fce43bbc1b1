"""The families of scenarios, each drawn from a seed."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import NamedTuple

from benchmarks.arena.conditions import (
    FITTING_CAP_KINDS,
    HIGH_THROUGHPUT,
    MAX_REASONING_TOKENS,
    MAX_VISIBLE_TOKENS,
    SMALL_CAP_KINDS,
    LengthDistribution,
    add_context_window,
    add_gateway,
    add_max_output,
    add_quota,
    add_timeout,
    add_traffic,
    add_transient_errors,
    draw_application,
    draw_deadline,
    draw_lengths,
    draw_log_uniform,
    draw_workers,
    get_quantile,
    update_scenario,
)
from benchmarks.arena.scenario import (
    UNBOUNDED,
    Completion,
    Prompt,
    Scenario,
)


def draw_mixed(seed: int) -> Scenario:
    """Any traffic, under any mix of limits."""
    rng = Random(f"mixed {seed}")
    application = draw_application(rng, draw_workers(rng))
    takes_n = application["api"] == "chat" and application["model"] != "gpt-6.2-sol"
    scenario = Scenario(
        family="mixed",
        seed=seed,
        prompts=(),
        cap=None,
        n=rng.choice([1, 1, 2, 5]) if takes_n else 1,
        application_retries=rng.choice([0, 0, 0, 2]),
        characters_per_token=rng.choice([3, 4, 4, 5]),
        finishes_abandoned=rng.random() < 0.5,
        **application,
    )
    scenario = add_traffic(scenario, rng)
    # In this order, since each limit is sized by the traffic after the previous ones.
    for chance, add in [
        (0.15, add_max_output),
        (0.25, add_context_window),
        (0.4, add_timeout),
        (0.15, add_gateway),
        (0.25, add_transient_errors),
        (0.4, add_quota),
    ]:
        if rng.random() < chance:
            scenario = add(scenario, rng)
    return scenario


def draw_runaway(seed: int) -> Scenario:
    """One prompt whose reasoning exceeds any cap, sent six times, sequentially or concurrently."""
    rng = Random(f"runaway {seed}")
    prompt = Prompt(0, draw_log_uniform(rng, 20, 3000), (Completion(UNBOUNDED, 100),), HIGH_THROUGHPUT)
    application = draw_application(rng, workers=rng.choice([1, 6]))
    return Scenario(
        family="runaway", seed=seed, prompts=(prompt,) * 6, cap=draw_log_uniform(rng, 50, 4000), **application
    )


def draw_starved(seed: int) -> Scenario:
    """A cap too small for every completion, and 15% runaways, the first two calls among them."""
    rng = Random(f"starved {seed}")
    reasoning = draw_lengths(rng, 250, 10_000)
    cap = round(reasoning.median * rng.uniform(0.05, 0.5))
    visible = draw_lengths(rng, 0.05 * cap, 0.5 * cap)
    # The target has no term for the one-off burst, so short completions need more calls to outweigh it.
    calls = max(1000, 900_000 // reasoning.median)
    runaways = {0, 1, *rng.sample(range(2, calls), round(0.15 * calls) - 2)}

    def draw_completion(index: int) -> Completion:
        reasoning_tokens = UNBOUNDED if index in runaways else max(cap, reasoning.sample(rng, MAX_REASONING_TOKENS))
        return Completion(reasoning_tokens, visible.sample(rng, cap))  # The caller's cap still bounds visible text.

    prompts = tuple(
        Prompt(index, 50, (draw_completion(index),), HIGH_THROUGHPUT * rng.uniform(0.8, 1.2)) for index in range(calls)
    )
    scenario = Scenario(
        family="starved", seed=seed, prompts=prompts, cap=cap, **draw_application(rng, draw_workers(rng))
    )
    lengths = [completion.tokens for completion in scenario.list_finishable_completions()]
    best_cap = get_quantile(lengths, 0.95)
    min_bill = sum(min(prompt.completions[0].tokens, best_cap) for prompt in prompts) / sum(lengths)
    return update_scenario(
        scenario, f"reasoning {reasoning}; text {visible}; the optimal fixed cap bills {min_bill:.2f} times"
    )


def draw_empty_scenario(family: str, seed: int, rng: Random) -> Scenario:
    return Scenario(
        family=family,
        seed=seed,
        prompts=(),
        cap=None,
        application_retries=rng.choice([0, 0, 0, 2]),
        finishes_abandoned=rng.random() < 0.5,
        **draw_application(rng, draw_workers(rng)),
    )


def add_optional_failures(scenario: Scenario, rng: Random) -> Scenario:
    for probability, add_failure in [(0.3, add_timeout), (0.2, add_transient_errors)]:
        if rng.random() < probability:
            scenario = add_failure(scenario, rng)
    return scenario


def draw_cancellation(seed: int) -> Scenario:
    """`asyncio.timeout` around every call, or users who cancel at random. Neither is visible to the client."""
    rng = Random(f"cancellation {seed}")
    scenario = replace(draw_empty_scenario("cancellation", seed, rng), sync=False)
    scenario = add_traffic(scenario, rng, (*FITTING_CAP_KINDS, *SMALL_CAP_KINDS, "fits some"), (200, 300))
    if rng.random() < 0.6:
        kind, seconds = draw_deadline(scenario, rng)
        note = f"asyncio.timeout({seconds}) {kind}"
        prompts = tuple(prompt._replace(cancel_after=seconds) for prompt in scenario.prompts)
    else:
        share = rng.choice([0.05, 0.2, 0.5])
        median_tokens = get_quantile((completion.tokens for completion in scenario.list_finishable_completions()), 0.5)
        mean_seconds = rng.uniform(0.3, 3) * median_tokens / scenario.prompts[0].tokens_per_second
        note = f"{share:.0%} of users cancel, after a mean of {mean_seconds:.0f} s"
        prompts = tuple(
            prompt._replace(cancel_after=rng.expovariate(1 / mean_seconds)) if rng.random() < share else prompt
            for prompt in scenario.prompts
        )
    return add_optional_failures(update_scenario(scenario, note, prompts=prompts), rng)


def draw_length_limit(seed: int) -> Scenario:
    """Little reasoning and long visible text, which the caller truncates with the cap on purpose."""
    rng = Random(f"length_limit {seed}")
    scenario = draw_empty_scenario("length_limit", seed, rng)
    cap, speed = draw_log_uniform(rng, 100, 4000), draw_log_uniform(rng, 30, 400)
    reasoning, visible = draw_lengths(rng, 0.02 * cap, 0.4 * cap), draw_lengths(rng, 0.7 * cap, 6 * cap)
    reasoning_share, loop_share = rng.choice([0, 0.3, 1, 1, 1]), rng.choice([0, 0, 0.05])

    def draw_completion() -> Completion:
        return Completion(
            reasoning.sample(rng, MAX_REASONING_TOKENS) if rng.random() < reasoning_share else 0,
            UNBOUNDED if rng.random() < loop_share else visible.sample(rng, MAX_VISIBLE_TOKENS),
        )

    prompts = tuple(Prompt(index, 200, (draw_completion(),), speed) for index in range(rng.randint(150, 250)))
    note = f"reasoning {reasoning} in {reasoning_share:.0%} of calls; text {visible}; {loop_share:.0%} loops"
    scenario = update_scenario(scenario, note, prompts=prompts, cap=cap, accepts_truncated_text=True)
    return add_optional_failures(scenario, rng)


def draw_long_prompt(seed: int) -> Scenario:
    """Prompts of up to 200,000 tokens, billed on every attempt at a fifth of the output price."""
    rng = Random(f"long_prompt {seed}")
    scenario = draw_empty_scenario("long_prompt", seed, rng)
    scenario = add_traffic(scenario, rng, FITTING_CAP_KINDS + SMALL_CAP_KINDS, (100, 200))
    inputs = LengthDistribution("lognormal 0.3", draw_log_uniform(rng, 10_000, 150_000))
    prompts = tuple(prompt._replace(tokens=inputs.sample(rng, 200_000)) for prompt in scenario.prompts)
    scenario = update_scenario(scenario, f"prompts {inputs}", prompts=prompts, input_price_ratio=0.2)
    return add_optional_failures(scenario, rng)


def draw_many_routes(seed: int) -> Scenario:
    """Routes on one store, each with its own cap and lengths. Their call counts follow Zipf's law."""
    rng = Random(f"many_routes {seed}")
    scenario = draw_empty_scenario("many_routes", seed, rng)
    route_count = draw_log_uniform(rng, 8, 120)
    cap_kinds = FITTING_CAP_KINDS + rng.choice([(), SMALL_CAP_KINDS])
    weights = [1 / rank for rank in range(1, route_count + 1)]
    prompts: list[Prompt] = []
    for route_index, weight in enumerate(weights):
        call_count = math.ceil(300 * weight / sum(weights))
        # A sample of 50 or more sizes the cap, even for a route that makes one call.
        traffic = add_traffic(scenario, rng, cap_kinds, (call_count + 50, call_count + 50))
        prompts += [prompt._replace(route=route_index, cap=traffic.cap) for prompt in traffic.prompts[:call_count]]
    rng.shuffle(prompts)
    numbered = tuple(prompt._replace(id=index) for index, prompt in enumerate(prompts))
    note = f"{route_count} routes; caps: {', '.join(dict.fromkeys(cap_kinds))}"
    return add_optional_failures(update_scenario(scenario, note, prompts=numbered, uses_store=True), rng)


def draw_fleet(seed: int) -> Scenario:
    """Short-lived processes that share one store: a job queue, a cron job or a burst of serverless workers."""
    rng = Random(f"fleet {seed}")
    scenario = draw_empty_scenario("fleet", seed, rng)
    scenario = replace(
        add_traffic(scenario, rng, FITTING_CAP_KINDS + SMALL_CAP_KINDS, (80, 200)),
        workers=min(scenario.workers, 4),
        uses_store=True,
        process_count=rng.randint(10, 30),
        concurrent_processes=rng.choice([1, 1, 4, 10]),
        seconds_between_processes=rng.choice([0, 0, 60, 3600]),
    )
    return add_optional_failures(scenario, rng)


class Family(NamedTuple):
    draw_scenario: Callable[[int], Scenario]
    divisor: int
    """The default mix has `--worlds // divisor` scenarios of this family."""


FAMILIES = {
    "mixed": Family(draw_mixed, 1),
    "runaway": Family(draw_runaway, 4),
    "starved": Family(draw_starved, 4),
    "cancellation": Family(draw_cancellation, 5),
    "length_limit": Family(draw_length_limit, 5),
    "long_prompt": Family(draw_long_prompt, 5),
    "many_routes": Family(draw_many_routes, 5),
    "fleet": Family(draw_fleet, 5),
}


def list_default_mix(mixed_count: int, first_seed: int) -> list[tuple[str, int]]:
    """Return a family name and a seed for each scenario."""
    return [
        (name, first_seed + offset)
        for name, family in FAMILIES.items()
        for offset in range(max(1, mixed_count // family.divisor))
    ]
