import os
import subprocess
import sys
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from reasoning_guard.testing import StandIn, Turn
from tools.dashboard import ROOT


@pytest.fixture
def receiver():
    bodies = defaultdict(list)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


@pytest.mark.integration
def test_a_receiver_gets_the_examples_metrics_and_spans(receiver):
    endpoint, bodies = receiver
    model = StandIn(Turn("42", thinking=400))
    with model.serve() as url:
        env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "stand-in"}
        command = [sys.executable, ROOT / "examples" / "otlp.py", "--real"]
        result = subprocess.run(command, env=env | {"no_proxy": "127.0.0.1"}, capture_output=True, timeout=120)
    assert (result.returncode, result.stdout.split()) == (0, [b"42", b"42"]), result.stderr
    assert set(bodies) == {"/v1/metrics", "/v1/traces"}, result.stderr.decode()

    (resource,) = ExportMetricsServiceRequest.FromString(bodies["/v1/metrics"][-1]).resource_metrics
    assert attributes(resource.resource)["service.name"] == "otlp-example"
    metrics = {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}

    def by_route(name):
        return {attributes(point)["reasoning_guard.route"]: point.as_int for point in metrics[name].sum.data_points}

    assert by_route("gen_ai.client.inference.usage.reasoning.output_tokens") == {"ask": 400, "solve": 1200}
    assert sum(by_route("gen_ai.client.inference.usage.output_tokens").values()) == model.bill.output_tokens
    assert sum(point.count for point in metrics["gen_ai.client.inference.duration"].histogram.data_points) == 4

    exports = [ExportTraceServiceRequest.FromString(body) for body in bodies["/v1/traces"]]
    spans = [span for export in exports for r in export.resource_spans for s in r.scope_spans for span in s.spans]
    (vote,) = [span for span in spans if span.name == "vote gpt-6.2-sol"]
    calls = [span for span in spans if span.name == "chat gpt-6.2-sol"]
    assert [attributes(span)["gen_ai.usage.reasoning.output_tokens"] for span in calls] == [400] * 4
    assert sum(span.parent_span_id == vote.span_id for span in calls) == 3
    assert not any(b"6 times 7" in body for sent in bodies.values() for body in sent)
