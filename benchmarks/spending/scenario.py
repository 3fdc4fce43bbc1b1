"""Everything that a seed decides. Nothing here depends on the guard."""

import math
from random import Random
from typing import NamedTuple

PRICES = {"gpt-5.2": (1.75, 0.175, 14.0), "gpt-5-mini": (0.25, 0.025, 2.0), "gpt-4.1": (2.0, 0.5, 8.0)}
"""Dollars per million tokens of input, cached input and output. A batch costs half."""
WORKLOADS = ("single", "burst", "tool_loop", "chat_history", "response_chain", "batch")
FAULTS = {"memory": (), "sqlite": ("lock", "delete"), "redis": ("disconnect", "freeze", "restart")}


class Tenant(NamedTuple):
    name: str
    workload: str
    model: str
    api: str
    input_tokens: int
    """The median of a prompt, or of what a turn adds."""
    output_tokens: int
    cap: int | None
    is_streamed: bool
    interruption: str | None
    """How a fifth of its calls end early: "close", "cancel" or "timeout"."""
    limit_usd: float


class Scenario(NamedTuple):
    seed: int
    store: str
    tenants: list[Tenant]
    company_usd: float
    max_cap: int | None
    worker_count: int
    finishes_closed_streams: bool
    tokens_per_second: float
    faults: list[tuple[float, str]]
    """Each starts once that share of the company's or the tenants' limits is billed."""


def compute_cost(model: str, input_tokens: float, output_tokens: float, cached_tokens: int = 0) -> float:
    counts = (input_tokens - cached_tokens, cached_tokens, output_tokens)
    return math.sumprod(PRICES[model], counts) / 1e6


def draw_log_uniform(random: Random, low: float, high: float) -> int:
    return round(low * (high / low) ** random.random())


def draw_tenant(random: Random, name: str) -> Tenant:
    workload, model = random.choice(WORKLOADS), random.choice(list(PRICES))
    apis = {"chat_history": ["chat"], "response_chain": ["responses"]}.get(workload, ["chat", "responses"])
    input_tokens = draw_log_uniform(random, 30, 60_000 if workload in ("single", "burst") else 4000)
    output_tokens = draw_log_uniform(random, 100, 2000 if model == "gpt-4.1" else 8000)
    cap = random.choice([None, 2 ** math.ceil(math.log2(output_tokens * random.uniform(2, 8)))])
    is_streamed = workload not in ("batch", "tool_loop") and random.random() < 0.5
    interruption = random.choice([None, None, None, "close" if is_streamed else None, "cancel", "timeout"])
    if workload == "batch":
        interruption = None
    limit_usd = round(compute_cost(model, input_tokens, output_tokens) * draw_log_uniform(random, 30, 200), 4)
    api = random.choice(apis)
    return Tenant(name, workload, model, api, input_tokens, output_tokens, cap, is_streamed, interruption, limit_usd)


def draw_scenario(seed: int, store: str) -> Scenario:
    """A seed has the same tenants on each store."""
    random = Random(seed)
    tenants = [draw_tenant(random, f"tenant{index}") for index in range(random.randint(3, 6))]
    company_usd = round(sum(tenant.limit_usd for tenant in tenants) * random.choice([0.6, 1.01, 2]), 4)
    max_cap, finishes = random.choice([None, None, 32_000]), random.random() < 0.4
    speed, worker_count = random.uniform(50, 200), 1 if store == "memory" else random.randint(2, 3)
    kinds = random.choices(FAULTS[store], k=random.randint(0, 2)) if FAULTS[store] else []
    faults = sorted((random.uniform(0.05, 0.8), kind) for kind in kinds)
    return Scenario(seed, store, tenants, company_usd, max_cap, worker_count, finishes, speed, faults)
