"""Prometheus, OpenTelemetry and spans."""

import importlib
import logging
import os
from contextlib import suppress

import openai
import pytest
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode
from prometheus_client import Gauge, generate_latest

from reasoning_guard import report
from reasoning_guard.telemetry import metrics, prometheus
from reasoning_guard.telemetry.backend import BATCH_SIZE, MAX_SERIES, OVERFLOW
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig


def test_both_back_ends_hold_the_same_figures():
    rig = Rig(Turn(thinking=30_000, visible_tokens=10, input_tokens=100, cached_tokens=40))
    rig.ask(client=rig.client.route("r"), cap=25_000, effort="high")
    expected = {
        metrics.CALLS: 1,
        metrics.INPUT: 200,
        metrics.CACHED: 80,
        metrics.OUTPUT: 55_010,
        metrics.REASONING: 55_000,
        metrics.WASTED: 25_000,
        metrics.COST: 0.550356,
        metrics.REASONING_COST: 0.55,
        metrics.WASTED_COST: 0.250128,
        metrics.CHANGES: 1,
        metrics.RETRIES: 1,
        metrics.TRUNCATIONS: 1,
        metrics.RECOMMENDED_CAP: 25_000,
    }
    otel = rig.otel()
    for metric, value in expected.items():
        name = metric.prometheus_name.removeprefix("reasoning_guard_")
        assert rig.metric(name, route="r", model="r-old", effort="high") == pytest.approx(value), name
        assert sum(point.value for point in otel[metric.otel_name]) == pytest.approx(value), name
    assert otel["reasoning_guard.call_reasoning_tokens"][0].sum == rig.metric("call_reasoning_tokens_sum") == 55_000
    assert otel["gen_ai.client.inference.duration"][0].count == rig.metric("call_duration_seconds_count") == 1


def test_the_span_follows_the_genai_conventions():
    rig = Rig(Turn(thinking=400, visible_tokens=5))
    with rig.tracing.get_tracer("app").start_as_current_span("request") as parent:
        rig.ask(effort="high")
    span = rig.spans[0]
    assert (span.name, span.kind, span.parent) == ("chat r-old", SpanKind.CLIENT, parent.get_span_context())
    expected = {
        "gen_ai.provider.name": "openai",
        "gen_ai.request.reasoning.level": "high",
        "gen_ai.usage.output_tokens": 405,
        "gen_ai.usage.reasoning.output_tokens": 400,
        "reasoning_guard.outcome": "completed",
    }
    assert expected.items() <= span.attributes.items()


def test_a_failed_call_marks_its_span():
    rig = Rig(Turn(error=Refusal(400, "No.")))
    with pytest.raises(openai.BadRequestError):
        rig.ask()
    assert (rig.spans[0].status.status_code, rig.spans[0].attributes["error.type"]) == (
        StatusCode.ERROR,
        "BadRequestError",
    )


def test_under_another_instrumentations_span_the_standard_usage_is_not_repeated():
    rig = Rig()
    outer = {"kind": SpanKind.CLIENT, "attributes": {"gen_ai.request.model": "r-old"}}
    with rig.tracing.get_tracer("other").start_as_current_span("chat r-old", **outer):
        rig.ask()
    assert not any(name.startswith("gen_ai.usage") for name in rig.spans[0].attributes)
    assert rig.spans[0].attributes["reasoning_guard.usage.output_tokens"] == rig.model.bill.output_tokens


def test_no_op_providers_turn_their_signals_off():
    rig = Rig()
    rig.ask(client=rig.new_client(meter_provider=NoOpMeterProvider(), tracer_provider=NoOpTracerProvider()))
    assert (rig.spans, "reasoning_guard.calls" in rig.otel(), rig.metric("calls_total")) == ((), False, 1)


def test_two_clients_and_a_reloaded_module_share_their_metrics():
    rig = Rig()
    rig.ask()
    importlib.reload(prometheus)
    rig.ask(client=rig.new_client())
    assert rig.metric("calls_total") == rig.otel()["reasoning_guard.calls"][0].value == 2


def test_a_long_call_lands_in_a_finite_bucket():
    assert max(metrics.DURATION.buckets) >= 1800


def test_label_sets_are_bounded_and_a_policys_routes_keep_their_name():
    rig = Rig(Turn(thinking=1), routes={"users/*": {}})
    for number in range(MAX_SERIES + 20):
        rig.ask(model=f"m{number}")
    rig.ask(client=rig.client.route("users/7"))
    assert (rig.metric("calls_total", route=OVERFLOW), rig.metric("calls_total", route="users/*")) == (20, 1)
    assert rig.last.route == "users/7"


def test_no_prompt_reply_or_key_reaches_any_signal(caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "reasoning_guard")
    marker = "MARKER-123"

    def hook(_):
        raise ValueError(marker)

    script = [Turn(text=marker), Turn(error=Refusal(400, marker)), Turn(text=marker, thinking=10**7), Turn(text=marker)]
    rig = Rig(script, on_invalid="warn", served={"r-old": {}})
    client = rig.new_client(
        api_key=marker, usage_log=tmp_path / "log", on_call=hook, base_url=f"http://u:{marker}@127.0.0.1:9"
    )
    for _ in range(3):
        with suppress(openai.OpenAIError):
            rig.ask(
                "chat",
                client=client,
                messages=[{"role": "user", "content": f"Think step by step {marker}"}],
                stop=marker,
            )
    client.vote(model="r-old", input=marker, extract=str)
    signals = [caplog.text, generate_latest(rig.registry), rig.reader.get_metrics_data().to_json()]
    signals += [(tmp_path / "log").read_text(), *(span.to_json() for span in rig.spans)]
    assert all(signals)
    assert marker not in str(signals)


def test_each_change_is_logged_once_per_route_and_cause(caplog):
    rig = Rig(Turn(thinking=1000))
    for route in "aaaabbb":
        rig.ask(client=rig.client.route(route), cap=100)
    for cause, count in (("cap_retried", 2), ("cap_raised", 5)):
        messages = {change.message for seen in rig.reports for change in seen.changes if change.cause == cause}
        assert (sum(map(caplog.text.count, messages)), rig.metric("changes_total", cause=cause)) == (2, count)


@pytest.mark.parametrize("part", ["hook", "metrics", "tracing", "pricing"])
def test_a_fault_costs_no_reply_and_shows_in_a_metric(part, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError

    rig = Rig()
    client = rig.new_client(on_call=fail) if part == "hook" else rig.client
    if part == "metrics":
        monkeypatch.setattr(Gauge, "set", fail)
    elif part == "tracing":
        monkeypatch.setattr(rig.tracing.id_generator, "generate_trace_id", fail)
    elif part == "pricing":
        monkeypatch.setattr("reasoning_guard.pricing.rates.find_published_tariff", fail)
    response = rig.ask(client=client, model="gpt-6.2-sol")
    assert (response.output_text, report(response).outcome) == ("42", "completed")
    assert rig.metric("faults_total", part=part) == 1


def test_every_reader_sees_every_call_at_once_whatever_the_batch():
    rig = Rig(Turn(thinking=1))
    for calls in range(1, BATCH_SIZE + 3):
        rig.ask()
        only_calls = rig.registry.restricted_registry(["reasoning_guard_calls_total"])
        assert sum(sample.value for family in only_calls.collect() for sample in family.samples) == calls
    assert rig.otel()["gen_ai.client.inference.duration"][0].count == BATCH_SIZE + 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_export_its_parents_counts():
    rig = Rig()
    rig.ask()
    rig.otel()
    rig.ask()
    if (child := os.fork()) == 0:
        os._exit(int(rig.otel()["reasoning_guard.calls"][0].value))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize(
    ("base_url", "provider", "address", "port"),
    [
        ("https://api.mistral.ai/v1", "mistral_ai", "api.mistral.ai", 443),
        ("https://us-east1-aiplatform.googleapis.com/v1", "gcp.vertex_ai", "us-east1-aiplatform.googleapis.com", 443),
        ("https://generativelanguage.googleapis.com/v1", "gcp.gemini", "generativelanguage.googleapis.com", 443),
        ("http://[::1]:8080/v1", "openai", "::1", 8080),
        ("http://user:key@localhost/v1", "openai", "localhost", 80),
    ],
)
def test_a_span_names_its_server_and_omits_an_unknown_effort(base_url, provider, address, port):
    rig = Rig(served={"m": {}})
    list(rig.ask("chat", client=rig.new_client(base_url=base_url), model="m", stream=True))
    expected = {
        "gen_ai.provider.name": provider,
        "server.address": address,
        "server.port": port,
        "openai.api.type": "chat_completions",
        "gen_ai.request.stream": True,
        "gen_ai.request.reasoning.level": None,
    }
    assert {name: rig.spans[0].attributes.get(name) for name in expected} == expected
    (point,) = rig.otel()["gen_ai.client.inference.operation.output_tokens"]
    assert (point.sum, point.attributes["server.address"]) == (rig.last.usage.output_tokens, address)
