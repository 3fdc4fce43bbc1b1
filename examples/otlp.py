"""Sends the guard's metrics and spans over OTLP/HTTP. Needs `reasoning-guard[otlp]`.

OTEL_EXPORTER_OTLP_ENDPOINT names the collector; the default is http://localhost:4318.
It calls a fake server. With --real it sends billed requests to the API.
"""

import sys

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn

resource = Resource.create({"service.name": "otlp-example"})
meter_provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())], resource)
tracer_provider = TracerProvider(resource=resource)
tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
metrics.set_meter_provider(meter_provider)
trace.set_tracer_provider(tracer_provider)

client = GuardedClient(**({} if "--real" in sys.argv else StandIn().options()))
print(client.route("ask").responses.create(model="gpt-6.2-sol", input="What is 6 times 7?").output_text)
print(client.route("solve").vote(model="gpt-6.2-sol", input="What is 6 times 7?", n=3, rule="fixed").answer)

# Each flushes its buffered data.
tracer_provider.shutdown()
meter_provider.shutdown()
