"""The dashboard's rows. Stats and bar gauges cover the selected time range; graphs show rates."""

from typing import Any

from tools.dashboard.panels import (
    COUNT,
    SECONDS,
    SHARE,
    USD,
    build_bar_gauge,
    build_graph,
    build_stat,
    build_table,
    build_thresholds,
)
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
    subtract_uncounted,
)

FILTERS = ("route", "model", "effort")
UNFILTERED = " The filters do not apply."


def select_filtered(metric: str, *matchers: str) -> str:
    return build_selector(metric, *(f'{label}=~"${label}"' for label in FILTERS), *matchers)


def sum_total(metric: str, *matchers: str, by: str = "") -> str:
    return build_sum(build_increase_from_zero(select_filtered(metric, *matchers), "$__range"), by)


def sum_rate(metric: str, *matchers: str, by: str = "route") -> str:
    return build_sum(f"rate({select_filtered(metric, *matchers)}[$__rate_interval])", by)


def sum_cost_rate(by: str = "route") -> str:
    return add_optional(sum_rate("cost_usd_total", by=by), sum_rate("estimated_cost_usd_total", by=by))


def divide_rates(metric: str, denominator_metric: str = "calls_total") -> str:
    denominator = sum_rate(denominator_metric)
    return build_ratio(default_to_zero(sum_rate(metric), denominator), denominator)


def divide_totals(metric: str, denominator_metric: str = "calls_total", by: str = "route") -> str:
    denominator = sum_total(denominator_metric, by=by)
    return build_ratio(default_to_zero(sum_total(metric, by=by), denominator), denominator)


def build_mean(histogram: str) -> str:
    return build_ratio(sum_rate(f"{histogram}_sum"), sum_rate(f"{histogram}_count"))


def build_p95(histogram: str) -> str:
    # The comparison drops the NaN of a window without calls.
    return f"histogram_quantile(0.95, {sum_rate(f'{histogram}_bucket', by='route, le')}) >= 0"


def build_counts(title: str, description: str, selector: str, *labels: str) -> Any:
    query = build_sum(build_increase_from_zero(selector, "$__range"), ", ".join(labels)) + " > 0"
    legend = ": ".join(f"{{{{{label}}}}}" for label in labels)
    return build_bar_gauge(title, description, query, COUNT, legend=legend).decimals(0)


def build_cost_panels() -> list[Any]:
    cost = sum_total("cost_usd_total")
    counted_cost = subtract_uncounted(cost, sum_total("uncounted_cost_usd_total"))
    tier_calls = sum_rate("tier_calls_total", 'service_tier!~"default|unknown"', by="route, service_tier")
    return [
        build_stat("Known cost", "Priced from the server's usage. Retries, votes and shadows are included.", cost, USD),
        build_stat(
            "Estimated extra cost",
            "For requests that returned no usage, such as abandoned streams and timeouts. The graphs include it.",
            default_to_zero(sum_total("estimated_cost_usd_total"), cost),
            USD,
        ),
        build_stat(
            "Reasoning share of cost",
            "Of the known cost that has a reported or estimated reasoning count.",
            f"{sum_total('reasoning_cost_usd_total')}\n/ {counted_cost}",
            SHARE,
        ),
        build_stat(
            "Wasted share of cost",
            "Spent on truncated responses that gave the caller nothing. It overlaps with reasoning.",
            divide_totals("wasted_cost_usd_total", "cost_usd_total", by=""),
            SHARE,
            build_thresholds(0.02, 0.1),
        ),
        build_bar_gauge(
            "Cost by service tier",
            "The known cost, by the tier that the server reported.",
            sum_total("tier_cost_usd_total", by="service_tier"),
            USD,
            legend="{{service_tier}}",
        )
        .span(8)
        .height(4),
        build_graph("Cost per hour", "Calls times cost per call.", f"3600 * {sum_cost_rate()}", USD, is_stacked=True),
        build_graph("Calls per minute", "Each sample of a vote is a call.", f"60 * {sum_rate('calls_total')}", COUNT),
        build_graph(
            "Cost per call",
            "Per call that did not fail, retries included. The next five graphs show its factors.",
            build_ratio(sum_cost_rate(), sum_rate("calls_total", EXCLUDE_FAILED)),
            USD,
        ),
        build_graph(
            "Cost per hour by model and effort",
            "A new series means that a route changed its model or reasoning effort.",
            f"3600 * {sum_cost_rate('model, effort')}",
            USD,
            legend="{{model}}, {{effort}}",
            is_stacked=True,
        ),
        build_graph(
            "Input tokens per call", "The mean, with cached tokens and retries.", build_mean("call_input_tokens"), COUNT
        ),
        build_graph(
            "Cache hit rate",
            "The share of input tokens read from the prompt cache. It falls when the prompt's prefix varies.",
            divide_rates("cached_tokens_total", "input_tokens_total"),
            SHARE,
        ),
        build_graph(
            "Output tokens per call", "The mean, with reasoning and retries.", build_mean("call_output_tokens"), COUNT
        ),
        build_graph(
            "Calls outside the default tier",
            "The share of a route's calls. The priority tier costs more; flex and batch cost less and are slower.",
            build_ratio(tier_calls, sum_rate("tier_calls_total"), on="route"),
            SHARE,
            legend="{{route}}: {{service_tier}}",
        ),
    ]


def build_latency_panels() -> list[Any]:
    duration = sum_rate("call_duration_seconds_sum")
    request_time = f"({duration} - {default_to_zero(sum_rate('wait_seconds_total'), duration)})"
    panels = [
        (
            "Call duration, p95",
            "With retries and waits. It is interpolated in histogram buckets that double in size.",
            build_p95("call_duration_seconds"),
            SECONDS,
        ),
        (
            "Time to first token, p95",
            "For streams: the time until visible output, which follows the reasoning.",
            build_p95("first_token_seconds"),
            SECONDS,
        ),
        (
            "Reasoning tokens per call, p95",
            "If this rose with the duration, the model reasons for longer, or is in repetition loops.",
            build_p95("call_reasoning_tokens"),
            COUNT,
        ),
        (
            "Output tokens per second",
            "Without waits. If this fell at the same output length, the server is slower or the input is longer.",
            build_ratio(sum_rate("output_tokens_total"), request_time),
            COUNT,
        ),
        (
            "Wait time per call",
            "Time spent in retry back-off, or waiting for a rate limit or a budget.",
            divide_rates("wait_seconds_total"),
            SECONDS,
        ),
        ("Retries per call", "After errors and truncations, the SDK's included.", divide_rates("retries_total"), COUNT),
    ]
    return [build_graph(*panel).span(8) for panel in panels]


def build_failure_panels() -> list[Any]:
    requests = add_optional(sum_rate("calls_total"), sum_rate("retries_total"))
    incomplete_calls = sum_rate("calls_total", EXCLUDE_SHADOWS, 'outcome!~"completed|pending"', by="route, outcome")
    truncations = sum_rate("cuts_total", by="route, cause")
    return [
        build_graph(
            "Error rate by type",
            "The share of requests that failed, retried or not, by HTTP status, error code or exception class.",
            build_ratio(sum_rate("errors_total", by="route, error_type"), requests, on="route"),
            SHARE,
            legend="{{route}}: {{error_type}}",
        ),
        build_graph(
            "Calls that did not complete",
            "The share of calls that ended truncated, empty, filtered, failed or abandoned, after all retries.",
            build_ratio(f"({incomplete_calls} > 0)", sum_rate("calls_total"), on="route"),
            SHARE,
            legend="{{route}}: {{outcome}}",
        ),
        build_graph(
            "Truncated responses per minute",
            "Retried or not, repetition loops included. The cause `cap` is the output token limit (max_tokens).",
            f"60 * {truncations} > 0",
            COUNT,
            legend="{{route}}: {{cause}}",
        ),
        build_graph(
            "Repetition loops per minute",
            "Responses in which the model repeated itself until it was stopped or truncated.",
            f"60 * {sum_rate('loops_total')}",
            COUNT,
        ),
        build_counts("Failed requests", "Retried or not.", select_filtered("errors_total"), "route", "error_type").span(
            8
        ),
        build_counts(
            "Truncated responses",
            "Retried or not, repetition loops included.",
            select_filtered("cuts_total"),
            "route",
            "cause",
        ).span(8),
        build_counts(
            "Calls refused by the guard",
            "They were never sent, for example because a budget was spent.",
            select_filtered("refusals_total", EXCLUDE_SHADOWS),
            "route",
            "cause",
        ).span(8),
    ]


def build_reasoning_panels() -> list[Any]:
    counted_output = subtract_uncounted(
        sum_total("output_tokens_total", by="route"), sum_total("uncounted_output_tokens_total", by="route")
    )
    savings = f"{select_filtered('shadow_monthly_saving_usd')} and {select_filtered('shadow_standing')} == 1"
    return [
        build_graph(
            "Reasoning tokens per call",
            "The mean of reported and estimated counts, repetition loops included.",
            build_mean("call_reasoning_tokens"),
            COUNT,
        ),
        build_bar_gauge(
            "Reasoning cost",
            "By route and effort. A lower effort saves the most at the top, unless that route has repetition loops.",
            sum_total("reasoning_cost_usd_total", by="route, effort"),
            USD,
            legend="{{route}}: {{effort}}",
        ),
        build_bar_gauge(
            "Reasoning share of output",
            "Of the output that has a reasoning count. A high share on a simple task suggests testing a lower effort.",
            f"{sum_total('reasoning_tokens_total', by='route')}\n/ {counted_output}",
            SHARE,
        ),
        build_bar_gauge(
            "Monthly saving at a cheaper setting",
            "Settings that passed a shadow test and are not in use yet. It needs `shadow` in the route's policy.",
            f"max by (route, candidate) ({savings})",
            USD,
            legend="{{route}}: {{candidate}}",
        ),
    ]


def build_budget_panels() -> list[Any]:
    description, query = "In each budget's current period." + UNFILTERED, build_budget_share("budget")
    thresholds = build_thresholds(0.8, 0.95)
    return [
        build_bar_gauge("Budget used", description, query, SHARE, thresholds, legend="{{budget}}").span(8),
        build_graph("Budget used over time", description, query, SHARE, legend="{{budget}}").span(16),
    ]


def build_vote_panels() -> list[Any]:
    cost = sum_total("selection_cost_usd_total")
    extra_cost = f"{cost}\n* (1 - {build_ratio(sum_total('selections_total'), sum_total('samples_total'))})"

    def divide_by_votes(metric: str) -> str:
        return divide_totals(metric, "selections_total", by="")

    return [
        build_stat("Cost of votes", "Majority votes and best-of-n. It is part of the known cost.", cost, USD),
        build_stat("Samples per vote", "After early stopping.", divide_by_votes("samples_total"), COUNT),
        build_stat(
            "Agreement",
            "The winning answer's mean share of the samples.",
            divide_totals("agreement_sum", "agreement_count", by=""),
            SHARE,
        ),
        build_stat("Ties", "The share of votes with no single winner.", divide_by_votes("ties_total"), SHARE),
        build_stat(
            "Answers changed",
            "The share of votes whose answer differs from the first sample's. Near 0, one sample would do as well.",
            divide_by_votes("overturned_total"),
            SHARE,
        ),
        build_stat(
            "Extra cost per changed answer",
            "The cost beyond one sample per vote. A changed answer need not be correct, so voting pays only if a "
            "corrected answer is worth more than this.",
            build_ratio(extra_cost, sum_total("overturned_total")),
            USD,
        ),
    ]


def build_shadow_panels() -> list[Any]:
    def average_machines(metric: str) -> str:
        # Each machine reports the whole fleet's result.
        return f"avg by (route, model, effort, candidate, policy) ({select_filtered(metric)})"

    columns = [
        ("verdict", f"round({average_machines('shadow_standing')})", COUNT),
        ("agreement loss", average_machines("shadow_gap"), SHARE),
        ("lower bound", average_machines("shadow_gap_low"), SHARE),
        ("upper bound", average_machines("shadow_gap_high"), SHARE),
        ("saving in 30 days", average_machines("shadow_monthly_saving_usd"), USD),
        ("latency change", average_machines("shadow_wait_change_seconds"), SECONDS),
    ]
    description = (
        "The agreement loss is how much less often a candidate agrees with the route than the route agrees with "
        "itself. To adopt a candidate, paste its policy into the route's table, one key per line."
    )
    verdicts = {-2: "not comparable", -1: "worse", 0: "undecided", 1: "within tolerance", 2: "adopted"}
    cost = sum_total("cost_usd_total", EXCLUDE_SHADOWS.replace("!~", "=~"))
    return [
        build_table("Cheaper settings (agreement is not correctness)", description, columns, verdicts),
        build_stat("Cost of shadow calls", "It is part of the known cost.", cost, USD).span(8).height(7),
        build_counts(
            "Shadow calls", "How they ended, or why they were skipped.", select_filtered("shadows_total"), "result"
        ).span(16),
    ]


def build_health_panels() -> list[Any]:
    counts = [
        ("Internal errors", "Caught by the guard." + UNFILTERED, build_selector("faults_total"), "part"),
        (
            "Unguarded calls",
            "Neither checked nor priced." + UNFILTERED,
            build_selector("unguarded_calls_total"),
            "endpoint",
        ),
        ("Policy reloads", "Edits of the policy file." + UNFILTERED, build_selector("policy_reloads_total"), "result"),
        ("Changes to requests", "Made by the guard.", select_filtered("changes_total", 'applied="true"'), "cause"),
        ("Notices", "Changes that were only reported.", select_filtered("changes_total", 'applied="false"'), "cause"),
        (
            "Unpriced calls",
            "The known cost omits all or part of them.",
            select_filtered("unpriced_calls_total"),
            "reason",
        ),
    ]
    return [
        build_stat(
            "Instances without a store",
            "Instances that cannot reach the shared store now." + UNFILTERED,
            f"sum({build_selector('store_up')} == bool 0)",
            COUNT,
            ((None, "green"), (1, "red")),
        )
        .span(6)
        .height(7),
        *(build_counts(*panel).span(6 if index < 3 else 8) for index, panel in enumerate(counts)),
        build_bar_gauge(
            "Calls near the output token limit",
            "The share of calls that used over 80% of max_tokens, and so were almost truncated.",
            divide_totals("near_cap_calls_total"),
            SHARE,
            build_thresholds(0.02, 0.1),
        ),
        build_bar_gauge(
            "Recommended output token limit",
            "The max_tokens that a route's observed lengths need: the highest over its models, efforts and machines.",
            f"max by (route) ({select_filtered('floor_tokens')})",
            COUNT,
        ),
        build_bar_gauge(
            "Estimated reasoning",
            "The share of reasoning tokens that was estimated from their text, since the server gave no count.",
            divide_totals("estimated_reasoning_tokens_total", "reasoning_tokens_total"),
            SHARE,
        ),
        build_bar_gauge(
            "Unknown reasoning",
            "The share of calls whose reasoning count is unknown or partial. Reasoning shares omit that output.",
            divide_totals("uncounted_calls_total"),
            SHARE,
        ),
    ]


EXPANDED_ROWS = {
    "Why did the bill rise?": build_cost_panels,
    "Why did latency rise?": build_latency_panels,
    "What is failing?": build_failure_panels,
    "Which route reasons more than it needs?": build_reasoning_panels,
}
COLLAPSED_ROWS = {
    "Budgets": build_budget_panels,
    "Votes": build_vote_panels,
    "Shadow tests": build_shadow_panels,
    "Health": build_health_panels,
}
