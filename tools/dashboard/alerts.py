"""The Prometheus alert rules."""

import json
from collections.abc import Callable
from textwrap import indent
from typing import NamedTuple

from tools.dashboard.promql import (
    EXCLUDE_FAILED,
    EXCLUDE_SHADOWS,
    add_optional,
    build_budget_share,
    build_increase_from_zero,
    build_ratio,
    build_selector,
    build_sum,
    default_to_zero,
)

ROUTE = "job, route"
SHORT_WINDOW, LONG_WINDOW, BASELINE_WINDOW = "[20m]", "[1h]", "[1d] offset 1h"
MIN_SAMPLE_SIZE = 30
PENDING_PERIOD = "10m"
"""With `SHORT_WINDOW`, any lasting change past a threshold fires within 30 minutes."""
EVALUATION_INTERVAL = "1m"
"""Each evaluation reads a day of samples, so a global interval of 15 s would cost four times the CPU."""

WindowQuery = Callable[[str], str]
"""Builds a query for a range such as `[20m]`."""


class Alert(NamedTuple):
    name: str
    expression: str
    pending_period: str
    severity: str
    summary: str
    description: str


class Statistic(NamedTuple):
    """A value for each route, which is undefined in a window with fewer than `MIN_SAMPLE_SIZE` samples."""

    value: WindowQuery
    sample_size: WindowQuery

    def build_recent(self) -> str:
        """Use `SHORT_WINDOW`, or `LONG_WINDOW` on a route with too few samples for that."""
        fallback = f"{self._build_window(LONG_WINDOW)}\nunless {self._build_size_filter(SHORT_WINDOW)}"
        return f"({self._build_window(SHORT_WINDOW)}\nor {fallback})"

    def build_baseline(self) -> str:
        """The value is a ratio of counters, so a Prometheus with under a day of history gives it too."""
        return f"({self._build_window(BASELINE_WINDOW)})"

    def _build_window(self, window: str) -> str:
        return f"{self.value(window)}\nand {self._build_size_filter(window)}"

    def _build_size_filter(self, window: str) -> str:
        return f"on ({ROUTE}) {self.sample_size(window)} >= {MIN_SAMPLE_SIZE}"


def sum_events(metric: str, window: str, *matchers: str, by: str = ROUTE) -> str:
    """Count the first event of a new series too, for the alerts that one event can fire."""
    return build_sum(build_increase_from_zero(build_selector(metric, EXCLUDE_SHADOWS, *matchers), window), by)


def sum_increase(metric: str, *matchers: str, by: str = ROUTE) -> WindowQuery:
    return lambda window: build_sum(f"increase({build_selector(metric, EXCLUDE_SHADOWS, *matchers)}{window})", by)


def add_counters(required: WindowQuery, optional: WindowQuery) -> WindowQuery:
    return lambda window: add_optional(required(window), optional(window))


def build_mean(total: WindowQuery, count: WindowQuery) -> Statistic:
    return Statistic(lambda window: build_ratio(total(window), count(window), on=ROUTE), count)


def build_jump(total: WindowQuery, count: WindowQuery, *, min_baseline: float) -> str:
    """`min_baseline` keeps a negligible mean from firing, and lets a mean that was 0 fire."""
    mean = build_mean(total, count)
    return f"{mean.build_recent()}\n/ clamp_min({mean.build_baseline()}, {min_baseline})\n> 2"


def build_event_rate(events: WindowQuery, count: WindowQuery, *, min_events: int, threshold: float) -> str:
    rate = build_mean(lambda window: f"({events(window)} >= {min_events})", count)
    return f"{rate.build_recent()}\n> {threshold}"


def build_tier_change() -> str:
    # A failed call has no tier, and a batch is the caller's own choice.
    tiers = ("tier_calls_total", 'service_tier!~"unknown|batch"')
    tier_calls = sum_increase(*tiers, by=f"{ROUTE}, service_tier")
    current_tiers = build_sum(build_selector(*tiers), f"{ROUTE}, service_tier")
    share = build_mean(lambda window: default_to_zero(tier_calls(window), current_tiers), sum_increase(*tiers))
    return f"{share.build_recent()}\n- {share.build_baseline()}\n> 0.25"


def build_cache_drop() -> str:
    cached_tokens, input_tokens = sum_increase("cached_tokens_total"), sum_increase("input_tokens_total")

    def build_hit_rate(window: str) -> str:
        return build_ratio(default_to_zero(cached_tokens(window), input_tokens(window)), input_tokens(window))

    hit_rate = Statistic(build_hit_rate, BILLED_CALLS)
    return f"{hit_rate.build_recent()}\n< 0.5 * ({hit_rate.build_baseline()} > 0.2)"


CALLS, BILLED_CALLS = sum_increase("calls_total"), sum_increase("calls_total", EXCLUDE_FAILED)
PERCENT, FACTOR, ROUTE_NAME = "{{ $value | humanizePercentage }}", '{{ $value | printf "%.1f" }}', "{{ $labels.route }}"
ALERTS = (
    Alert(
        "CostJump",
        build_jump(
            add_counters(sum_increase("cost_usd_total"), sum_increase("estimated_cost_usd_total")),
            BILLED_CALLS,
            min_baseline=0.0001,
        ),
        PENDING_PERIOD,
        "warning",
        f"A call on route {ROUTE_NAME} costs {FACTOR} times its baseline.",
        "Compare the route's model, service tier, cache hit rate, and input and output tokens per call.",
    ),
    Alert(
        "LatencyJump",
        build_jump(
            sum_increase("call_duration_seconds_sum"), sum_increase("call_duration_seconds_count"), min_baseline=1
        ),
        PENDING_PERIOD,
        "warning",
        f"A call on route {ROUTE_NAME} takes {FACTOR} times its baseline duration.",
        "Compare the route's output tokens per call, output speed, retries and wait time.",
    ),
    Alert(
        "ReasoningJump",
        build_jump(
            sum_increase("call_reasoning_tokens_sum"), sum_increase("call_reasoning_tokens_count"), min_baseline=100
        ),
        PENDING_PERIOD,
        "warning",
        f"A call on route {ROUTE_NAME} uses {FACTOR} times its baseline reasoning tokens.",
        "Look for repetition loops, or a change of prompt, model or effort. max_reasoning_tokens sets a hard limit.",
    ),
    Alert(
        "ServiceTierChange",
        build_tier_change(),
        PENDING_PERIOD,
        "warning",
        f"{PERCENT} of calls on route {ROUTE_NAME} moved to the {{{{ $labels.service_tier }}}} tier.",
        "Tiers differ in price and latency. Check the requests' service_tier and the project's default tier.",
    ),
    Alert(
        "CacheHitRateDrop",
        build_cache_drop(),
        PENDING_PERIOD,
        "warning",
        f"The prompt cache hit rate on route {ROUTE_NAME} fell to {PERCENT}.",
        "Look for a prompt prefix that now varies, such as a timestamp or reordered tools, or a new prompt_cache_key.",
    ),
    Alert(
        "RepetitionLoops",
        build_event_rate(sum_increase("loops_total"), CALLS, min_events=3, threshold=0.02),
        PENDING_PERIOD,
        "warning",
        f"Repetition loops are at {PERCENT} of calls on route {ROUTE_NAME}.",
        "A higher cap does not help. Look for a change of prompt, model or sampling parameters.",
    ),
    Alert(
        "ErrorRate",
        build_event_rate(
            sum_increase("errors_total", by=f"{ROUTE}, error_type"),
            add_counters(CALLS, sum_increase("retries_total")),
            min_events=5,
            threshold=0.05,
        ),
        PENDING_PERIOD,
        "warning",
        f"{PERCENT} of requests on route {ROUTE_NAME} fail with {{{{ $labels.error_type }}}}.",
        "Requests that were retried count too, so callers may see only higher latency. 429 is a rate limit or a quota.",
    ),
    Alert(
        "BlankAnswers",
        build_ratio(sum_events("calls_total", "15m", 'outcome="empty"'), sum_events("calls_total", "15m")) + "\n> 0.01",
        "5m",
        "critical",
        f"{PERCENT} of calls on route {ROUTE_NAME} end in an empty response.",
        "Raise the route's max_cap or truncation_retries, or lower its effort. "
        "A higher cap does not help repetition loops.",
    ),
    Alert(
        "Waste",
        build_ratio(f"({sum_events('wasted_tokens_total', '1h')} > 10000)", sum_events("output_tokens_total", "1h"))
        + "\n> 0.1",
        "15m",
        "warning",
        f"{PERCENT} of output tokens on route {ROUTE_NAME} are in discarded, truncated responses.",
        "These responses are billed. Check the route's max_cap, headroom and repetition loops.",
    ),
    Alert(
        "BudgetNearlySpent",
        build_budget_share("job, budget") + " > 0.8",
        "5m",
        "warning",
        f"Budget {{{{ $labels.budget }}}} is {PERCENT} spent.",
        "A call is refused once the remainder cannot cover its maximum cost.",
    ),
    Alert(
        "BudgetRefusing",
        sum_events("refusals_total", "10m", 'cause=~"budget_spent|budget_unpriced"', by=f"{ROUTE}, cause") + "\n> 0",
        "0m",
        "critical",
        f"A budget is refusing calls on route {ROUTE_NAME} ({{{{ $labels.cause }}}}).",
        "Raise the budget, or give the model a price, in the policy file.",
    ),
    Alert(
        "UnpricedCalls",
        build_ratio(
            sum_events("unpriced_calls_total", "1h", by="job, model"), sum_events("calls_total", "1h", by="job, model")
        )
        + "\n> 0.05",
        "15m",
        "warning",
        f"{PERCENT} of calls to {{{{ $labels.model }}}} have an unknown or partial cost.",
        "The known cost is too low. The reason label of reasoning_guard_unpriced_calls_total says why.",
    ),
    Alert(
        "RouteMoved",
        sum_events("route_moves_total", "30m", 'move="adopted"') + "\n> 0",
        "0m",
        "info",
        f"Route {ROUTE_NAME} switched to a cheaper setting that passed its shadow test.",
        "`reasoning-guard status` has the evidence. Agreement is not correctness, so review some of its answers.",
    ),
    Alert(
        "RouteMovedBack",
        sum_events("route_moves_total", "30m", 'move="back"') + "\n> 0",
        "0m",
        "warning",
        f"Route {ROUTE_NAME} rolled back to its configured setting.",
        "The cheaper setting may have given worse answers recently, and the route's cost will rise.",
    ),
    Alert(
        "StoreDown",
        f"count by (job) ({build_selector('store_up')} == 0)",
        "2m",
        "critical",
        "{{ $value }} instance(s) of {{ $labels.job }} cannot reach the store.",
        "Calls with a budget are refused, unless it sets on_store_down to allow.",
    ),
)


def render_alert_rules() -> str:
    rules = "".join(
        f"""\
- alert: ReasoningGuard{alert.name}
  expr: |
{indent(alert.expression, "    ")}
  for: {alert.pending_period}
  labels:
    severity: {alert.severity}
  annotations:
    summary: {json.dumps(alert.summary)}
    description: {json.dumps(alert.description)}
"""
        for alert in ALERTS
    )
    return f"""\
# Generated by `python -m tools.dashboard` in reasoning-guard. Tune the thresholds in your own copy.
# `>= {MIN_SAMPLE_SIZE}` is the minimum sample size. A route with fewer in {SHORT_WINDOW} is evaluated on {LONG_WINDOW}.
# `{BASELINE_WINDOW}` is the baseline, and clamp_min() sets its minimum.
# `(max_over_time ... unless ...) or increase` is increase() that also counts a new series' first value.
groups:
  - name: reasoning_guard
    interval: {EVALUATION_INTERVAL}
    rules:
{indent(rules, "      ")}"""
