"""Five incidents and a control on the example service. tools/dashboard/drill.py says how time is compressed."""

import pytest

from tests.servers import need_program
from tools.dashboard.drill import BASELINE_STEPS, INCIDENT_STEPS, INCIDENTS, run_drill
from tools.dashboard.layout import load_panels

pytestmark = pytest.mark.integration

ROUTES = dict(zip(INCIDENTS, ("alpha", "bravo", "charlie", "delta", "echo", "foxtrot"), strict=True))
# Incident: its alert, that alert's extra labels, and the alerts for its consequences.
EXPECTED_ALERTS = {
    "tier change": ("ServiceTierChange", {"service_tier": "priority"}, {"CostJump"}),
    "cache collapse": ("CacheHitRateDrop", {}, {"CostJump"}),
    "longer reasoning": ("ReasoningJump", {}, {"CostJump"}),
    "repetition loop": ("RepetitionLoops", {}, {"CostJump", "ReasoningJump", "Waste", "BlankAnswers"}),
    "rate limit": ("ErrorRate", {"error_type": "429"}, set()),
}


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    need_program("prometheus")
    need_program("promtool")
    with run_drill(tmp_path_factory.mktemp("drill"), {route: name for name, route in ROUTES.items()}) as drill:
        yield drill


@pytest.fixture(scope="module")
def alerts(drill):
    return drill.list_firing_alerts()


@pytest.mark.parametrize("incident", EXPECTED_ALERTS)
def test_an_incident_fires_its_alert_within_30_minutes(alerts, incident):
    name, labels, consequences = EXPECTED_ALERTS[incident]
    fired = {alert.name: alert for alert in alerts if alert.labels.get("route") == ROUTES[incident]}
    assert fired.keys() - consequences == {name}
    assert fired[name].labels == {"job": "service", "route": ROUTES[incident], **labels}
    assert 0 < fired[name].minutes_after_start <= 30
    print(f"\n{incident}:", {alert.name: alert.minutes_after_start for alert in fired.values()})


def test_no_alert_fires_on_the_control_or_before_the_incidents(alerts):
    assert {alert.labels.get("route") for alert in alerts} == {ROUTES[incident] for incident in EXPECTED_ALERTS}
    assert min(alert.minutes_after_start for alert in alerts) > 0


@pytest.mark.parametrize(
    ("incident", "title"),
    [
        ("tier change", "Calls outside the default tier"),
        ("cache collapse", "Cache hit rate"),
        ("longer reasoning", "Reasoning tokens per call"),
        ("repetition loop", "Repetition loops per minute"),
        ("rate limit", "Error rate by type"),
        ("rate limit", "Wait time per call"),
    ],
)
def test_a_panel_shows_the_incident_and_not_the_control(drill, incident, title):
    (target,) = load_panels()[title]["targets"]

    def query_mean(route, end_step):
        start, end = drill.scrape_times[end_step - 10], drill.scrape_times[end_step]
        result = drill.prometheus.query_target(target, start, end, route=route)
        return sum(float(value) for series in result for _, value in series["values"]) / 11

    def has_changed_twofold(route):
        means = query_mean(route, BASELINE_STEPS), query_mean(route, BASELINE_STEPS + INCIDENT_STEPS)
        return max(means) > 2 * min(means)

    assert has_changed_twofold(ROUTES[incident])
    assert not has_changed_twofold(ROUTES["control"])


def test_the_counts_of_all_workers_equal_the_bill(drill):
    def query_total(name):
        query = f"sum(reasoning_guard_{name}_total @ {drill.scrape_times[-1]})"
        return sum(drill.prometheus.query_values(query))

    assert query_total("calls") + query_total("retries") - query_total("errors") == drill.bill.calls
    for name in ("input_tokens", "output_tokens", "reasoning_tokens"):
        assert query_total(name) == getattr(drill.bill, name)
