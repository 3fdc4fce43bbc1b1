"""What explains one call: its line, its trace, its policy and its errors."""

import json
import logging
import shlex
import subprocess
import sys
from contextlib import suppress

import openai
import pytest
from opentelemetry.trace import NoOpTracerProvider

from reasoning_guard import GuardError, Policy
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, Rig


def parse_line(call_report):
    return dict(pair.split("=", 1) for pair in shlex.split(str(call_report)))


def test_the_line_shows_the_attempts_changes_and_policy():
    rig = Rig(Turn(thinking=1000, visible_tokens=10, input_tokens=100), routes={"a*": {}, "ab": {"effort": "low"}})
    rig.ask(client=rig.client.route("ab"), cap=200)
    pairs = parse_line(rig.last)
    expected = {
        "route": "ab",
        "effort": "low",
        "outcome": "completed",
        "output_tokens": "1210",
        "reasoning_tokens": "1200",
        "cost_usd": "0.012500",
        "attempts": "truncated at 200, completed",
        "changes": "effort_set None -> low, cap_retried 200 -> 100000",
        "policy_tables": "routes.a*, routes.ab",
        "policy_version": rig.client.policy.version,
    }
    assert {key: pairs.get(key) for key in expected} == expected


@pytest.mark.parametrize("model", ['a\nb outcome="x"', "a\x1b[2J", "a\u2028b", "a=b"])
def test_a_name_cannot_forge_a_pair_or_a_line(model):
    rig = Rig(served={model: {}})
    rig.ask(model=model)
    assert str(rig.last).isprintable()
    assert parse_line(rig.last)["outcome"] == "completed"


def test_each_call_logs_its_line_at_debug(caplog):
    caplog.set_level(logging.DEBUG, "reasoning_guard")
    rig = Rig([Turn(), Turn(), Turn(error=Refusal(401))])
    for _ in range(3):
        with suppress(openai.AuthenticationError):
            rig.ask()
    lines = [record.message for record in caplog.records if record.levelno == logging.DEBUG]
    assert lines == [str(call_report) for call_report in rig.reports]
    assert "error_type=401" in lines[2]


@pytest.mark.parametrize("has_own_span", [True, False])
def test_the_usage_log_names_the_trace_and_the_policy(tmp_path, has_own_span):
    rig = Rig(routes={"a": {}}, effort="low")
    tracing = {} if has_own_span else {"tracer_provider": NoOpTracerProvider()}
    client = rig.new_client(usage_log=tmp_path / "log", **tracing).route("a")
    with rig.tracing.get_tracer("app").start_as_current_span("request") as parent:
        rig.ask(client=client)
    line = json.loads((tmp_path / "log").read_text())
    assert line["trace_id"] == f"{parent.get_span_context().trace_id:032x}"
    assert (line["policy_tables"], line["policy_version"]) == (["defaults", "routes.a"], client.policy.version)


def test_a_policys_version_follows_its_values_in_every_process(tmp_path):
    text = '[routes.a]\neffort = "low"\nvote = { n = 3, choices = ["yes", "no"] }\n[models.m]\nefforts = ["low"]\n'
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "b.toml").write_text("# a comment\n\n" + text.replace(" = ", "="))
    (tmp_path / "c.toml").write_text(text.replace("n = 3", "n = 5"))
    program = "import sys, reasoning_guard; print(reasoning_guard.Policy.load(sys.argv[1]).version)"
    other = subprocess.check_output([sys.executable, "-c", program, tmp_path / "b.toml"], text=True).strip()
    assert Policy.load(tmp_path / "a.toml").version == other != Policy.load(tmp_path / "c.toml").version
    assert Policy().version is None


def test_errors_that_the_sdk_retried_are_counted_with_their_backoff():
    rig = Rig([Turn(error=Refusal.rate_limited())] * 2 + [Turn()])
    rig.ask(client=rig.new_client(max_retries=2))
    assert (rig.metric("errors_total", error_type="429"), rig.last.error_type) == (2, None)
    assert 0 < rig.last.wait_s == rig.metric("wait_seconds_total") < rig.last.duration_s
    assert parse_line(rig.last)["attempts"] == "429 x2, completed"
    assert rig.otel()["reasoning_guard.errors"][0].attributes["error.type"] == "429"


@pytest.mark.parametrize(
    ("turn", "effort", "error_type", "span_error_type"),
    [
        (Turn(error=Refusal(401)), None, "401", "AuthenticationError"),
        (Turn(failed=True, thinking=1), None, "server_error", "server_error"),
        (Turn(thinking=10**7), None, "empty_response", "empty_response"),
        (Turn(), "max", "unsupported_effort", "UnsupportedRequestError"),
    ],
)
def test_every_failure_has_an_error_type(turn, effort, error_type, span_error_type):
    rig = Rig(turn)
    with suppress(openai.OpenAIError, GuardError):
        rig.ask(effort=effort, cap=100)
    assert (rig.last.error_type, rig.spans[0].attributes["error.type"]) == (error_type, span_error_type)


def test_calls_and_cost_are_counted_by_tier():
    rig = Rig([Turn(), Turn(), Turn(error=Refusal(401))])
    for tier in ("priority", "default", "flex"):
        with suppress(openai.AuthenticationError):
            rig.ask(service_tier=tier)
    assert (rig.metric("tier_calls_total"), rig.metric("tier_calls_total", service_tier="priority")) == (2, 1)
    assert rig.metric("tier_cost_usd_total", service_tier="priority") == rig.reports[0].cost_usd


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("finishes", [False, True])
def test_an_abandoned_stream_is_estimated_near_its_bill_without_a_budget(api, finishes):
    turn = Turn(text=" ".join(f"w{number}" for number in range(2000)), thinking=2000, visible_tokens=2000)
    rig = Rig(turn, host={"like": "openai", "finishes_closed_streams": ["*"] if finishes else []})
    list(rig.ask(api, stream=True))
    with rig.ask(api, stream=True) as stream:
        for _ in zip(range(10), stream, strict=False):
            pass
    expected_usd = rig.reports[0].cost_usd * (1 if finishes else 0.5)
    assert (rig.last.outcome, rig.last.cost_usd) == ("abandoned", None)
    assert rig.metric("estimated_cost_usd_total") == pytest.approx(expected_usd, rel=0.1)
