"""A guarded client over the real SDK and a stand-in model, with its own metrics and spans."""

from random import Random
from string import ascii_lowercase

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from reasoning_guard import AsyncGuardedClient, GuardedClient
from reasoning_guard.testing import StandIn

PRICES = {
    "input": 2,
    "cache_read": 0.2,
    "cache_write": 2.5,
    "output": 10,
    "tiers": {"flex": 0.5, "priority": 2},
    "long_context": {"above": 272_000, "input": 2, "output": 1.5},
}
_COMMON = {"apis": ["responses", "chat"], "max_output_tokens": 128_000, "prices": PRICES}
_OPTIONAL = {**_COMMON, "efforts": ["none", "low", "medium", "high"], "refuses": ["max_tokens", "stop"]}
MODELS = {
    "r-old": {
        **_COMMON,
        "efforts": ["minimal", "low", "medium", "high"],
        "default_effort": "medium",
        "refuses": ["temperature", "top_p", "logprobs", "penalties", "stop", "max_tokens"],
    },
    "r-opt": {**_OPTIONAL, "default_effort": "none", "refuses_while_reasoning": ["temperature", "chat_tools"]},
    "r-on": {**_OPTIONAL, "default_effort": "medium", "refuses_while_reasoning": ["temperature", "chat_tools"]},
    "r-new": {
        **_COMMON,
        "efforts": ["low", "medium", "high", "xhigh", "max"],
        "chat_efforts": ["low", "medium", "high", "xhigh"],
    },
    "r-old-chat": {**_COMMON, "reasoning": False, "max_output_tokens": 16_000},
}
URL = "http://127.0.0.1:9/v1"
APIS = ["responses", "chat"]
FUNCTION = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


class Rig:
    """`rules` are the policy's defaults. `served` are facts on which the server disagrees with the registry."""

    def __init__(self, script=None, *, host=None, routes=None, models=None, served=None, dialect="openai", **rules):
        known = {**MODELS, **(models or {})}
        self.model = StandIn(script, models={**known, **(served or {})}, dialect=dialect)
        self.policy = {"defaults": rules, "routes": routes or {}, "models": known, "hosts": {URL: host} if host else {}}
        self.registry, self.reader, self.reports = CollectorRegistry(), InMemoryMetricReader(), []
        self._exporter, self.tracing = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.guard_options = {
            "policy": self.policy,
            "store": "memory://",
            "prometheus_registry": self.registry,
            "meter_provider": MeterProvider([self.reader], shutdown_on_exit=False),
            "tracer_provider": self.tracing,
            "on_call": self.reports.append,
        }
        self.client = self.new_client()

    def new_client(self, **options):
        return GuardedClient(**{**self.model.options(), **self.guard_options, **options})

    def async_client(self, **options):
        return AsyncGuardedClient(**{**self.model.async_options(), **self.guard_options, **options})

    def ask(self, api="responses", *, client=None, method="create", model="r-old", cap=None, effort=None, **extra):
        """The same call on either API."""
        client = client or self.client
        if api == "responses":
            request = {"input": "Hi", "max_output_tokens": cap, "reasoning": effort and {"effort": effort}}
            resource = client.responses
        else:
            messages = [{"role": "user", "content": "Hi"}]
            request = {"messages": messages, "max_completion_tokens": cap, "reasoning_effort": effort}
            resource = client.chat.completions
        request = {key: value for key, value in request.items() if value is not None}
        return getattr(resource, method)(model=model, **{**request, **extra})

    @property
    def caps(self):
        return [request.cap for request in self.model.requests]

    @property
    def sent(self):
        return self.model.requests[-1].body

    @property
    def last(self):
        return self.reports[-1]

    @property
    def causes(self):
        return [change.cause for change in self.last.changes]

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def metric(self, name, **labels):
        samples = [sample for family in self.registry.collect() for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == f"reasoning_guard_{name}" and labels.items() <= s.labels.items()
        )

    def otel(self):
        scopes = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}


def text_of(response):
    return response.output_text if hasattr(response, "output") else response.choices[0].message.content


def generate_prose(word_count, seed=0):
    """Return text that does not repeat itself, with four characters and about one token for each word."""
    random = Random(seed)
    return "".join("".join(random.choices(ascii_lowercase, k=3)) + " " for _ in range(word_count))
