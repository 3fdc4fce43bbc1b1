"""The one table of metrics, for Prometheus and OpenTelemetry alike."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

TABLE: list[Metric] = []


@dataclass(frozen=True, eq=False)
class Metric:
    kind: Literal["counter", "histogram", "gauge"]
    unit: str
    name: str
    help: str
    labels: tuple[str, ...] = ()
    standard_name: str | None = None
    """Its name in the OpenTelemetry GenAI conventions, after `gen_ai.client.inference.`."""
    buckets: tuple[float, ...] = ()
    per_route: bool = True
    """Whether it also carries `route`, `model` and `effort`."""

    def __post_init__(self) -> None:
        TABLE.append(self)

    @property
    def prometheus_name(self) -> str:
        return f"reasoning_guard_{self.name}{'_total' if self.kind == 'counter' else ''}"

    @property
    def otel_name(self) -> str:
        if self.standard_name:
            return f"gen_ai.client.inference.{self.standard_name}"
        return f"reasoning_guard.{self.name.removesuffix('_seconds')}"


_count_calls = partial(Metric, "counter", "{call}")
_count_requests = partial(Metric, "counter", "{request}")
_count_tokens = partial(Metric, "counter", "{token}")
_count_dollars = partial(Metric, "counter", "{USD}")
_observe_tokens = partial(Metric, "histogram", "{token}", buckets=tuple(4**power for power in range(2, 11)))
# Reasoning calls last minutes, far past the usual last bucket.
_observe_seconds = partial(
    Metric, "histogram", "s", buckets=(0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 240, 480, 960, 1920, 3600)
)
_create_gauge = partial(Metric, "gauge")

CALLS = _count_calls("calls", "Guarded calls.", ("outcome",))
INPUT = _count_tokens("input_tokens", "Input, cached or not.", (), "usage.input_tokens")
CACHED = _count_tokens("cached_tokens", "Input read from the cache.", (), "usage.cache_read.input_tokens")
CACHE_WRITE = _count_tokens("cache_write_tokens", "Input written to the cache.", (), "usage.cache_write.input_tokens")
OUTPUT = _count_tokens("output_tokens", "Output, reasoning included.", (), "usage.output_tokens")
REASONING = _count_tokens("reasoning_tokens", "Output spent on reasoning.", (), "usage.reasoning.output_tokens")
WASTED = _count_tokens("wasted_tokens", "Output of discarded, truncated responses.")
LOOP_TOKENS = _count_tokens("loop_tokens", "Output of responses that looped.")
ESTIMATED_OUTPUT = _count_tokens("estimated_output_tokens", "Output of streams that the guard closed.")
ESTIMATED_REASONING = _count_tokens("estimated_reasoning_tokens", "Reasoning estimated from its text.")
UNCOUNTED_OUTPUT = _count_tokens("uncounted_output_tokens", "Output with no reasoning count.")
UNCOUNTED = _count_calls("uncounted_calls", "Calls with no full reasoning count.")

COST = _count_dollars("cost_usd", "Known cost.")
REASONING_COST = _count_dollars("reasoning_cost_usd", "Cost of reasoning.")
WASTED_COST = _count_dollars("wasted_cost_usd", "Cost of discarded, truncated responses.")
UNCOUNTED_COST = _count_dollars("uncounted_cost_usd", "Cost whose reasoning share is unknown.")
ESTIMATED_COST = _count_dollars("estimated_cost_usd", "Estimate of unknown cost.")
UNPRICED = _count_calls("unpriced_calls", "Calls of unknown or partial cost.", ("reason",))
TIER_CALLS = _count_calls("tier_calls", "Calls with a response, by tier.", ("service_tier",))
TIER_COST = _count_dollars("tier_cost_usd", "Cost by tier.", ("service_tier",))

ERRORS = _count_requests("errors", "Failed requests, retried or not.", ("error_type",))
CHANGES = Metric("counter", "{change}", "changes", "Changes and notices.", ("cause", "applied"))
REFUSALS = _count_calls("refusals", "Calls not sent.", ("cause",))
RETRIES = _count_requests("retries", "Requests after a call's first.", ("cause",))
TRUNCATIONS = _count_requests("cuts", "Truncated responses, recovered or not.", ("cause",))
LOOPS = _count_requests("loops", "Truncations in a repetition loop.")
NEAR_CAP = _count_calls("near_cap_calls", "Calls that used over 80% of their cap.")
RECOMMENDED_CAP = _create_gauge("{token}", "floor_tokens", "The recommended cap.")

DURATION = _observe_seconds("call_duration_seconds", "Duration, retries included.", (), "duration")
WAIT = Metric("counter", "s", "wait_seconds", "Time in backoff or waiting for a limiter.")
FIRST_CHUNK = _observe_seconds("first_chunk_seconds", "Time to first chunk.", (), "time_to_first_chunk")
FIRST_TOKEN = _observe_seconds("first_token_seconds", "Time to first visible token, or timeout.")
CALL_INPUT = _observe_tokens("call_input_tokens", "Input per call.", (), "operation.input_tokens")
CALL_OUTPUT = _observe_tokens("call_output_tokens", "Output per call.", (), "operation.output_tokens")
CALL_REASONING = _observe_tokens(
    "call_reasoning_tokens", "Reasoning per call.", buckets=(0, *(2**power for power in range(6, 19)))
)

SELECTIONS = _count_calls("selections", "Votes and best-of-n runs.", ("strategy", "stopped"))
SAMPLES = _count_calls("samples", "Samples, each also a call.", ("strategy",))
TIES = _count_calls("ties", "Tied selections.")
OVERTURNED = _count_calls("overturned", "Selections whose first sample lost.")
VERDICTS = Metric("counter", "{sample}", "verdicts", "Verifier results.", ("verdict",))
SELECTION_COST = _count_dollars("selection_cost_usd", "Cost of selections, verifiers included.")
AGREEMENT = Metric(
    "histogram", "1", "agreement", "The winner's share of samples.", buckets=(0.2, 0.35, 0.5, 0.65, 0.8, 0.99, 1)
)

_create_candidate_gauge = partial(_create_gauge, labels=("candidate", "policy"))
SHADOWS = _count_calls("shadows", "Calls picked for shadowing.", ("result",))
MOVES = Metric("counter", "{move}", "route_moves", "Adoptions and rollbacks, per worker.", ("move",))
SHADOW_GAP = _create_candidate_gauge("1", "shadow_gap", "A candidate's loss of agreement.")
SHADOW_GAP_LOW = _create_candidate_gauge("1", "shadow_gap_low", "The gap's lower bound.")
SHADOW_GAP_HIGH = _create_candidate_gauge("1", "shadow_gap_high", "The gap's upper bound.")
SHADOW_SAVING = _create_candidate_gauge("{USD}", "shadow_monthly_saving_usd", "Saving in 30 days.")
SHADOW_WAIT = _create_candidate_gauge("s", "shadow_wait_change_seconds", "Added latency per call.")
SHADOW_VERDICT = _create_candidate_gauge(
    "1", "shadow_standing", "-2 not comparable, -1 worse, 0 open, 1 within tolerance, 2 adopted."
)

FAULTS = Metric("counter", "{fault}", "faults", "Contained faults.", ("part",), per_route=False)
UNGUARDED = _count_calls("unguarded_calls", "Calls that passed unguarded.", ("endpoint",), per_route=False)
RELOADS = Metric("counter", "{edit}", "policy_reloads", "Edits of the policy file.", ("result",), per_route=False)
STORE_UP = _create_gauge("1", "store_up", "Whether the store answers.", per_route=False)
BUDGET_LIMIT = _create_gauge("{USD}", "budget_limit_usd", "A budget's limit.", ("budget",), per_route=False)
BUDGET_SPENT = _create_gauge("{USD}", "budget_spent_usd", "A budget's spend this period.", ("budget",), per_route=False)
