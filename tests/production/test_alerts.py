"""`promtool test rules` on each alert. Series have one sample a minute; `_` is a minute without one."""

import json
import re
import subprocess
from itertools import accumulate
from random import Random

import pytest

from reasoning_guard.shadows.monitor import StudyMonitor
from reasoning_guard.testing import Turn
from tests.rig import Rig
from tests.servers import need_program
from tests.shadows.rig import ShadowRig
from tests.telemetry.scripted_rig import OUTPUT_USD
from tools.dashboard import SHIPPED
from tools.dashboard.alerts import ALERTS
from tools.dashboard.layout import load_dashboard, load_panels
from tools.dashboard.promql import build_increase_from_zero


def build_series(name, values, **labels):
    labels = {"job": "app", "instance": "a", **labels}
    if not name.startswith(("budget", "store")):
        labels = {"route": "r", "model": "m", "effort": "low", **labels}
    matchers = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return {"series": f"reasoning_guard_{name}{{{matchers}}}", "values": values}


def build_calls(values, outcome="completed"):
    return build_series("calls_total", values, outcome=outcome)


def build_tokens(wasted, output):
    return [build_series("wasted_tokens_total", wasted), build_series("output_tokens_total", output)]


def build_budget(spent, limit=10, machines="abc"):
    pairs = (("budget_spent_usd", spent), ("budget_limit_usd", limit))
    return [
        build_series(name, f"{value}+0x20", budget="b", instance=machine)
        for name, value in pairs
        for machine in machines
    ]


def build_refusals(values, cause="budget_spent"):
    return [build_series("refusals_total", values, cause=cause)]


def build_unpriced(values):
    return build_series("unpriced_calls_total", values, reason="no_price")


def build_moves(values, move):
    return [build_series("route_moves_total", values, move=move)]


def build_store(*machines):
    return [build_series("store_up", values, instance=index) for index, values in enumerate(machines)]


EMPTY = "{} of calls on route r end in an empty response."
REFUSING = "A budget is refusing calls on route r (budget_spent)."
MOVED = "Route r switched to a cheaper setting that passed its shadow test."
UNPRICED = "{} of calls to m have an unknown or partial cost."
LABELS = {"BudgetNearlySpent": {"budget": "b"}, "UnpricedCalls": {"model": "m"}, "StoreDown": {}}
LABELS["BudgetRefusing"] = {"route": "r", "cause": "budget_spent"}

# Alert, situation, series, the minute to look at, and the summary if it fires.
CASES = [
    ("BlankAnswers", "steady", [build_calls("0+95x40"), build_calls("0+5x40", "empty")], 30, EMPTY.format("5%")),
    (
        "BlankAnswers",
        "created at 1",
        [build_calls("_x20 0+0x20"), build_calls("_x20 1+0x20", "empty")],
        27,
        EMPTY.format("100%"),
    ),
    ("BlankAnswers", "rare", [build_calls("0+999x40"), build_calls("0+1x40", "empty")], 30, None),
    ("BlankAnswers", "long ago", [build_calls("0+1x60"), build_calls("9+0x60", "empty")], 40, None),
    ("BlankAnswers", "idle", [build_calls("0+0x40"), build_calls("0+0x40", "empty")], 30, None),
    (
        "Waste",
        "25%",
        build_tokens("0+1000x99", "0+4000x99"),
        90,
        "25% of output tokens on route r are in discarded, truncated responses.",
    ),
    ("Waste", "a small share", build_tokens("0+1000x99", "0+40000x99"), 90, None),
    ("Waste", "a small amount", build_tokens("0+10x99", "0+20x99"), 90, None),
    ("BudgetNearlySpent", "at 90%", build_budget(9), 10, "Budget b is 90% spent."),
    (
        "BudgetNearlySpent",
        "one lags",
        build_budget(9, machines="a") + build_budget(1, machines="b"),
        10,
        "Budget b is 90% spent.",
    ),
    ("BudgetNearlySpent", "three machines each see 50%", build_budget(5), 10, None),
    ("BudgetRefusing", "created at 1", build_refusals("_x20 1+0x30"), 20, REFUSING),
    ("BudgetRefusing", "over", build_refusals("_x20 1+0x30"), 35, None),
    ("BudgetRefusing", "another cause", build_refusals("0+1x30", "store_down"), 20, None),
    (
        "UnpricedCalls",
        "created at 1",
        [build_calls("_x70 1+0x30"), build_unpriced("_x70 1+0x30")],
        90,
        UNPRICED.format("100%"),
    ),
    ("UnpricedCalls", "rare", [build_calls("0+100x99"), build_unpriced("0+1x99")], 90, None),
    (
        "BlankAnswers",
        "of a shadow",
        [build_series("calls_total", "0+5x40", outcome="empty", route="r#shadow")],
        30,
        None,
    ),
    ("RouteMoved", "just now", build_moves("0+0x20 1+0x9", "adopted"), 25, MOVED),
    ("RouteMoved", "back", build_moves("0+0x20 1+0x9", "back"), 25, None),
    (
        "RouteMovedBack",
        "just now",
        build_moves("0+0x20 1+0x9", "back"),
        25,
        "Route r rolled back to its configured setting.",
    ),
    ("RouteMovedBack", "long ago", build_moves("0+0x20 1+0x90", "back"), 100, None),
    (
        "StoreDown",
        "for one machine",
        build_store("1+0x9", "1 0+0x9"),
        5,
        "1 instance(s) of app cannot reach the store.",
    ),
    ("StoreDown", "a brief outage", build_store("1+0x9", "1 1 1 1 0 0 1 1"), 5, None),
]


def run_promtool(directory, test, names=(), evaluation_interval="1m"):
    """Load only the shipped rules `names`, since promtool evaluates every rule at every interval."""
    header, *rules = re.split(r"(?m)^(?= +- alert:)", (SHIPPED / "alerts.yml").read_text())
    rules = [rule for rule in rules if re.search(r"ReasoningGuard(\w+)", rule)[1] in names]
    (directory / "alerts.yml").write_text(header + "".join(rules))
    config = {"rule_files": ["alerts.yml"], "evaluation_interval": evaluation_interval, "tests": [test]}
    (directory / "test.yml").write_text(json.dumps(config))  # JSON is YAML
    command = [need_program("promtool"), "test", "rules", directory / "test.yml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("name", "_", "inputs", "minute", "summary"), CASES, ids=[f"{c[0]}: {c[1]}" for c in CASES])
def test_alert(tmp_path, name, _, inputs, minute, summary):
    alert = next(alert for alert in ALERTS if alert.name == name)
    firing = {
        "exp_labels": {"job": "app", "severity": alert.severity, **LABELS.get(name, {"route": "r"})},
        "exp_annotations": {"summary": summary, "description": alert.description},
    }
    check = {"alertname": f"ReasoningGuard{name}", "eval_time": f"{minute}m", "exp_alerts": [firing] if summary else []}
    run_promtool(tmp_path, {"interval": "1m", "input_series": inputs, "alert_rule_test": [check]}, [name])


# What one call adds to each counter. A key is a metric, or a metric with one label and its value.
DEFAULT_TIER, PRIORITY_TIER, UNKNOWN_TIER, BATCH_TIER = (
    ("tier_calls_total", "service_tier", tier) for tier in ("default", "priority", "unknown", "batch")
)
COMPLETED, FAILED = (("calls_total", "outcome", outcome) for outcome in ("completed", "failed"))
RATE_LIMITED, SERVER_ERROR = (("errors_total", "error_type", status) for status in ("429", "500"))
RETRIED = ("retries_total", "cause", "transport")
COST, DURATION, REASONING = "cost_usd_total", "call_duration_seconds_sum", "call_reasoning_tokens_sum"
NORMAL_CALL = {
    COMPLETED: 1,
    DEFAULT_TIER: 1,
    COST: 0.01,
    DURATION: 4,
    "call_duration_seconds_count": 1,
    REASONING: 500,
    "call_reasoning_tokens_count": 1,
    "input_tokens_total": 10_000,
    "cached_tokens_total": 8000,
}
# Alert: the values that change in the incident, and the alert's extra labels and summary 30 minutes later.
INCIDENTS = {
    "CostJump": (
        {COST: 0.015, "estimated_cost_usd_total": 0.006},
        {},
        "A call on route r costs 2.1 times its baseline.",
    ),
    "LatencyJump": ({DURATION: 8.4}, {}, "A call on route r takes 2.1 times its baseline duration."),
    "ReasoningJump": ({REASONING: 1050}, {}, "A call on route r uses 2.1 times its baseline reasoning tokens."),
    "ServiceTierChange": (
        {DEFAULT_TIER: 0.7, PRIORITY_TIER: 0.3},
        {"service_tier": "priority"},
        "30% of calls on route r moved to the priority tier.",
    ),
    "CacheHitRateDrop": ({"cached_tokens_total": 3500}, {}, "The prompt cache hit rate on route r fell to 35%."),
    "RepetitionLoops": ({"loops_total": 0.04}, {}, "Repetition loops are at 4% of calls on route r."),
    "ErrorRate": (
        {RATE_LIMITED: 0.25, SERVER_ERROR: 0.01, RETRIED: 0.25},
        {"error_type": "429"},
        "20% of requests on route r fail with 429.",
    ),
}
ALL_INCIDENTS = {key: value for changes, *_ in INCIDENTS.values() for key, value in changes.items()}


def build_traffic(*periods, **labels):
    """A period is minutes, calls per minute and changes to `NORMAL_CALL`. A series starts with its first event."""
    increments = [
        {key: value * call_rate for key, value in (NORMAL_CALL | changes).items()}
        for minutes, call_rate, changes in periods
        for _ in range(minutes)
    ]
    inputs = []
    for key in {key for increment in increments for key in increment}:
        metric, *label = key if isinstance(key, tuple) else (key,)
        totals = accumulate((increment.get(key, 0) for increment in increments), initial=0)
        values = " ".join(f"{total:.6f}" if total else "_" for total in totals)
        inputs.append(build_series(metric, values, **dict([label] if label else []), **labels))
    return inputs


def assert_fired_alerts(directory, inputs, minutes, names, alert_checks=()):
    """Assert that, of the alerts in `INCIDENTS`, exactly `names` fired at some time."""
    query = f'group by (alertname) (count_over_time(ALERTS{{alertstate="firing"}}[{minutes}m]))'
    samples = [{"labels": f'{{alertname="ReasoningGuard{name}"}}', "value": 1} for name in names]
    check = {"expr": query, "eval_time": f"{minutes}m", "exp_samples": samples}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check], "alert_rule_test": alert_checks}
    run_promtool(directory, test, INCIDENTS, evaluation_interval="5m")


@pytest.mark.parametrize("name", INCIDENTS)
def test_an_incident_just_past_the_threshold_fires_only_its_alert_in_30_minutes_on_2_hours_of_history(tmp_path, name):
    changes, labels, summary = INCIDENTS[name]
    alert = next(alert for alert in ALERTS if alert.name == name)
    firing = {
        "exp_labels": {"job": "app", "route": "r", "severity": alert.severity, **labels},
        "exp_annotations": {"summary": summary, "description": alert.description},
    }
    check = {"alertname": f"ReasoningGuard{name}", "eval_time": "150m", "exp_alerts": [firing]}
    assert_fired_alerts(tmp_path, build_traffic((120, 10, {}), (30, 10, changes)), 150, [name], [check])


def test_a_route_with_one_call_a_minute_fires_on_the_one_hour_window(tmp_path):
    inputs = build_traffic((240, 1, {}), (70, 1, ALL_INCIDENTS | {"loops_total": 0.1, COST: 0.03, DURATION: 12}))
    assert_fired_alerts(tmp_path, inputs, 310, INCIDENTS)


def test_a_route_that_did_not_reason_fires_when_it_starts_to(tmp_path):
    inputs = build_traffic((120, 10, {REASONING: 0.001}), (30, 10, {}))
    assert_fired_alerts(tmp_path, inputs, 150, ["ReasoningJump"])


def test_a_cache_collapse_fires_when_a_restart_leaves_no_cached_tokens_series(tmp_path):
    inputs = build_traffic((120, 10, {}), instance="old")
    inputs += build_traffic((120, 0, {}), (30, 10, {"cached_tokens_total": 0}), instance="new")
    assert_fired_alerts(tmp_path, inputs, 150, ["CacheHitRateDrop"])


def build_noisy_periods():
    """Six hours at 2 calls a minute, with log-normal lengths (sigma 0.6) and a cache that misses 1 call in 5."""
    random = Random(0)
    for _ in range(360):
        factor = (random.lognormvariate(0, 0.6) + random.lognormvariate(0, 0.6)) / 2
        changes = {key: NORMAL_CALL[key] * factor for key in (COST, DURATION, REASONING)}
        yield 1, 2, changes | {"cached_tokens_total": 4500 * random.binomialvariate(2, 0.8)}


BACKGROUND_EVENTS = {"loops_total": 0.005, RATE_LIMITED: 0.02, RETRIED: 0.02, DEFAULT_TIER: 0.5, PRIORITY_TIER: 0.5}
REFUSED_CALLS = dict.fromkeys(NORMAL_CALL, 0) | {FAILED: 1}
QUIET_TRAFFIC = {
    "steady": [(180, 10, BACKGROUND_EVENTS)],
    "noisy": list(build_noisy_periods()),
    "low traffic with every incident": [(240, 0.35, {}), (90, 0.35, ALL_INCIDENTS | {"loops_total": 0.5})],
    "too little history for a baseline": [(20, 10, {}), (30, 10, {COST: 1, DEFAULT_TIER: 0, PRIORITY_TIER: 1})],
    "ten times the traffic": [(120, 10, {}), (60, 100, {})],
    "traffic stops and resumes": [(120, 10, {}), (90, 0, {}), (40, 10, {})],
    "a budget stops refusing": [(30, 10, {}), (120, 10, REFUSED_CALLS), (40, 10, {})],
    "two loops and four errors": [(120, 2, {}), (2, 2, {"loops_total": 0.5, RATE_LIMITED: 1}), (40, 2, {})],
    "negligible means triple": [(120, 10, {DURATION: 0.5, REASONING: 50}), (40, 10, {DURATION: 1.5, REASONING: 150})],
    "a low hit rate falls": [(120, 10, {"cached_tokens_total": 1000}), (40, 10, {"cached_tokens_total": 0})],
    "batch and unknown tiers": [(120, 10, {}), (40, 10, {DEFAULT_TIER: 0.2, BATCH_TIER: 0.4, UNKNOWN_TIER: 0.4})],
}


@pytest.mark.parametrize("periods", QUIET_TRAFFIC.values(), ids=QUIET_TRAFFIC)
def test_no_alert_fires(tmp_path, periods):
    assert_fired_alerts(tmp_path, build_traffic(*periods), sum(minutes for minutes, *_ in periods), [])


def test_shadow_traffic_fires_no_alert(tmp_path):
    assert_fired_alerts(tmp_path, build_traffic((120, 10, {}), (30, 10, ALL_INCIDENTS), route="r#shadow"), 150, [])


def test_each_alert_is_tested_firing_and_quiet():
    shipped = re.findall(r"alert: ReasoningGuard(\w+)", (SHIPPED / "alerts.yml").read_text())
    expected = {(name, fires) for name in shipped if name not in INCIDENTS for fires in (True, False)}
    assert {(case[0], bool(case[-1])) for case in CASES} == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param("_x25 3 3 4 4 4 4", 4, id="created in the window"),
        pytest.param("_x22 3 5 stale", 5, id="created and gone"),
        pytest.param("0+2x30", 20, id="older"),
        pytest.param("7+0x9 _x15 7+0x9", 0, id="scrapes failed where the window starts"),
    ],
)
def test_a_total_counts_a_new_series_from_zero(tmp_path, values, expected):
    query = f"sum({build_increase_from_zero('reasoning_guard_calls_total', '10m')})"
    check = {"expr": query, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": expected}]}
    run_promtool(tmp_path, {"interval": "1m", "input_series": [build_calls(values)], "promql_expr_test": [check]})


def export_series(*rigs):
    """Return each rig's metrics as one instance's series."""
    inputs = []
    for index, rig in enumerate(rigs):
        for sample in (sample for family in rig.registry.collect() for sample in family.samples):
            labels = "".join(f",{name}={json.dumps(value)}" for name, value in sample.labels.items())
            inputs.append({"series": f'{sample.name}{{instance="{index}"{labels}}}', "values": f"{sample.value:.9f}"})
    return inputs


def test_the_shadow_panels_show_what_a_client_exports(tmp_path, monkeypatch):
    rig = ShadowRig()
    rig.call_until_adopted()
    monkeypatch.setattr(StudyMonitor, "draw_uniform", lambda _: 1.0)
    rig.send_calls()  # its report has the last finding
    finding, inputs = rig.findings["r-old:low"], export_series(rig)
    expected = [2, finding.gap, finding.gap_low, finding.gap_high, finding.saving_usd_per_month, finding.wait_change_s]
    expected += [sum(shadow.cost_usd for shadow in rig.shadows), finding.calls]

    (panels,) = (row["panels"] for row in load_dashboard()["panels"] if row["title"] == "Shadow tests")
    queries = [target["expr"].replace("$__range", "1h") for panel in panels for target in panel["targets"]]
    checks = [
        {
            "expr": f"count(abs(({re.sub(r'[$][a-z]+', '.*', query)}) - {value:.9f}) < 0.0001)",
            "eval_time": "1m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for query, value in zip(queries, expected, strict=True)
    ]
    run_promtool(tmp_path, {"interval": "1m", "input_series": inputs, "promql_expr_test": checks})


def build_panel_check(title, route, expected):
    """Check a panel's one value under a route filter, to 4 decimals. `None` expects no data."""
    query = load_panels()[title]["targets"][0]["expr"]
    query = re.sub(r"[$][a-z]+", ".*", query.replace("$__range", "1h").replace("$route", route))
    samples = [] if expected is None else [{"labels": "{}", "value": round(expected * 10_000)}]
    return {"expr": f"round(10000 * sum({query}))", "eval_time": "1m", "exp_samples": samples}


def test_the_reasoning_panels_show_what_a_client_exports(tmp_path):
    no_count = Turn(overrides={"usage": {"prompt_tokens": 100, "completion_tokens": 900}})
    remote, local = Rig([Turn(thinking=300, visible_tokens=100), no_count]), Rig(dialect="llama.cpp")
    for route in ("mixed", "mixed", "hidden"):
        remote.ask("chat", client=remote.client.route(route))
    local.ask("chat", client=local.client.route("local"))
    expected = {
        "Reasoning share of cost": {"mixed": 300 * OUTPUT_USD / remote.reports[0].cost_usd, "hidden": None},
        "Reasoning share of output": {"mixed": 0.75, "hidden": None},
        "Estimated reasoning": {"mixed": 0, "hidden": None, "local": 1},
        "Unknown reasoning": {"mixed": 0.5, "hidden": 1, "local": 0},
    }
    checks = [build_panel_check(title, *case) for title, cases in expected.items() for case in cases.items()]
    inputs = export_series(remote, local)
    run_promtool(tmp_path, {"interval": "1m", "input_series": inputs, "promql_expr_test": checks})
