"""A real Prometheus scrapes the example service under `run -- gunicorn`, which calls one fake model over HTTP."""

import re
import time
from itertools import cycle
from types import SimpleNamespace

import pytest

from examples.service.traffic import post_text, send_traffic
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.servers import need_program, wait_until
from tools.dashboard.alerts import ALERTS
from tools.dashboard.layout import load_dashboard, load_panels
from tools.dashboard.stack import SERVICE, format_legend, run_prometheus, run_service

pytestmark = pytest.mark.integration

PANELS = load_panels()
PANELS_WITHOUT_DATA = {
    "Internal errors",
    "Unguarded calls",
    "Monthly saving at a cheaper setting",
    "Cheaper settings (agreement is not correctness)",
    "Cost of shadow calls",
    "Shadow calls",
    # test_incidents.py checks these two, and test_alerts.py the shadow panels.
    "Calls outside the default tier",
    "Repetition loops per minute",
}
INPUT_USD, OUTPUT_USD = 2e-6, 10e-6
STEP_SECONDS = 2


def build_script():
    rate_limited = Turn(error=Refusal.rate_limited(), headers={"retry-after-ms": "1"})
    turns = {
        "Triage": cycle([Turn("bug", 30_000), *[Turn("bug", 300)] * 9]),  # truncated, then retried
        "Summarize": cycle([rate_limited, *[Turn("Short.", 3500)] * 9]),  # near its cap
        "Solve": cycle([Turn(f"Answer: {answer}", 900) for answer in (41, 42, 42)]),
        "Report": cycle([Turn("Long.", 20_000), Turn("Long.", 2000)]),  # empty at max_cap
    }
    return lambda request: next(turns[re.match(r"\w+", request.prompt)[0]])


def edit_policy(directory, old, new):
    policy = (directory / "guard.toml").read_text()
    assert old in policy
    (directory / "guard.new").write_text(policy.replace(old, new))
    (directory / "guard.new").replace(directory / "guard.toml")


def build_prometheus_config(service_url):
    config = (SERVICE / "prometheus.yml").read_text()
    return config.replace("service:8000", service_url.removeprefix("http://")).replace("15s", "1s")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    need_program("prometheus")
    model, directory = StandIn(build_script()), tmp_path_factory.mktemp("service")
    with (
        model.serve() as model_url,
        run_service(directory, model_url, (SERVICE / "guard.toml").read_text()) as service_url,
        run_prometheus(directory, build_prometheus_config(service_url)) as prometheus,
    ):
        start = time.time() - 1

        def send_round():
            assert {status for _, status in send_traffic(service_url, 48, concurrency=16)} == {200, 502}
            prometheus.wait_for_scrape()
            worker_pids = set(re.findall(r"(\d+)> POST", (directory / "access.log").read_text()))
            return len(worker_pids) == 4 and prometheus.query_values("reasoning_guard_overturned_total > 0")

        send_round()  # a rate needs an increase between two scrapes
        wait_until(send_round, 120)

        edit_policy(directory, "usd = 20,", "usd = 0.01,")
        wait_until(lambda: post_text(service_url, "report") == 429)
        edit_policy(directory, 'effort = "low"', 'model = "house-model"')

        priced_bill = None  # the bill before the one call that has no price

        def send_unpriced_call():
            nonlocal priced_bill
            priced_bill = model.bill
            post_text(service_url, "triage")
            return model.requests[-1].model == "house-model"

        wait_until(send_unpriced_call)
        prometheus.wait_for_scrape()
        usd = priced_bill.input_tokens * INPUT_USD + priced_bill.output_tokens * OUTPUT_USD
        end = time.time()
        yield SimpleNamespace(prometheus=prometheus, model=model, bill=model.bill, usd=usd, start=start, end=end)


def query_total(run, name, matchers=""):
    return run.prometheus.query_values(f"sum(reasoning_guard_{name}_total{{{matchers}}})")[0]


def query_panel(run, title, **filters):
    (target,) = PANELS[title]["targets"]
    result = run.prometheus.query_target(target, run.start, run.end, **filters)
    return {format_legend(target, series): float(series["value"][1]) for series in result}


def test_the_totals_equal_the_bill(run):
    bill = run.bill
    assert query_total(run, "calls") + query_total(run, "retries") - query_total(run, "refusals") == len(
        run.model.requests
    )
    assert query_total(run, "errors", 'error_type="429"') == len(run.model.requests) - bill.calls > 0
    assert query_total(run, "input_tokens") == bill.input_tokens
    assert query_total(run, "output_tokens") == bill.output_tokens
    assert query_total(run, "reasoning_tokens") == bill.reasoning_tokens
    assert query_total(run, "wasted_tokens") == bill.cut_tokens > 0
    assert query_total(run, "cost_usd") == pytest.approx(run.usd, rel=1e-9)


def test_the_dashboard_shows_the_bill_though_every_series_was_created_above_zero(run):
    assert query_panel(run, "Known cost") == {"": pytest.approx(run.usd, rel=1e-9)}
    assert query_panel(run, "Cost by service tier")["default"] == pytest.approx(run.usd, rel=1e-9)
    assert query_panel(run, "Unpriced calls") == {"no_price": 1}
    assert query_panel(run, "Calls refused by the guard") == {"report: budget_spent": 1}
    assert query_panel(run, "Instances without a store") == {"": 0}
    assert query_panel(run, "Calls near the output token limit")["summarize"] == 1
    reasoning = query_total(run, "reasoning_tokens", 'model="gpt-6.2-sol"')
    assert query_panel(run, "Reasoning share of cost") == {"": pytest.approx(reasoning * OUTPUT_USD / run.usd)}


@pytest.mark.parametrize(("label", "value"), [("route", "solve"), ("effort", "high")])
def test_a_filter_narrows_the_figures(run, label, value):
    expected = query_total(run, "cost_usd", f'{label}="{value}"')
    assert query_panel(run, "Known cost", **{label: value}) == {"": pytest.approx(expected)}
    assert 0 < expected < run.usd


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_has_finite_values_and_a_legend_for_its_labels(run, title):
    for target in PANELS[title]["targets"]:
        result = run.prometheus.query_target(target, run.start, run.end + STEP_SECONDS, STEP_SECONDS)
        assert bool(result) == (title not in PANELS_WITHOUT_DATA)
        for series in result:
            assert all(0 <= float(value) < float("inf") for _, value in series.get("values") or [series["value"]])
            assert set(re.findall(r"\{\{(\w+)}}", target["legendFormat"])) == set(series["metric"])


def test_every_variable_has_values(run):
    values = {}
    for variable in load_dashboard()["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values[label] = run.prometheus.call_api(
            f"label/{label}/values", **{"match[]": re.sub(r"\$\w+", ".*", selector)}
        )
    assert values["route"] == ["report", "solve", "summarize", "triage"]
    assert values["model"] == ["gpt-6.2-sol", "house-model"]
    assert {"low", "medium", "high"} <= set(values["effort"])


def test_prometheus_loads_the_rules_and_one_refusal_fires_an_alert(run):
    def get_states():
        (group,) = run.prometheus.call_api("rules")["groups"]
        assert not any(rule.get("lastError") for rule in group["rules"])
        return {rule["name"].removeprefix("ReasoningGuard"): rule["state"] for rule in group["rules"]}

    wait_until(lambda: get_states()["BudgetRefusing"] == "firing")
    assert set(get_states()) == {alert.name for alert in ALERTS}
    assert (get_states()["BlankAnswers"], get_states()["StoreDown"]) == ("pending", "inactive")
