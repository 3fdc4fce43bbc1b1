"""How each candidate is set up, and switched on and off. Each runs in an environment of its own."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import openai
from openai.resources.chat import AsyncCompletions, Completions
from openai.resources.responses import AsyncResponses, Responses
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class Counted(SpanExporter):
    spans = 0

    def export(self, spans):
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


class Candidate:
    """The bare SDK, with real OpenTelemetry providers at hand."""

    def __init__(self):
        self.exporter, self.reader, self.tracing = Counted(), InMemoryMetricReader(), TracerProvider()
        self.tracing.add_span_processor(BatchSpanProcessor(self.exporter, max_queue_size=100_000))
        self.providers = {"tracer_provider": self.tracing, "meter_provider": MeterProvider([self.reader])}

    def client(self, is_async, options, **_):
        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(**options)

    def active(self):
        return nullcontext()

    def collect(self):
        self.reader.get_metrics_data()

    def spans(self):
        self.tracing.force_flush()
        return self.exporter.spans


class Guard(Candidate):
    def client(self, is_async, options, **extra):
        from reasoning_guard import AsyncGuardedClient, GuardedClient

        return (AsyncGuardedClient if is_async else GuardedClient)(**options, **self.providers, **extra)

    def collect(self):
        from prometheus_client import generate_latest

        generate_latest()
        super().collect()


class Patching(Candidate):
    """Patched once, then switched by swapping the methods: not every undo is whole, and a new patch starts cold."""

    def patch(self, classes, apply):
        before = {cls: dict(vars(cls)) for cls in classes}
        apply()
        self._patched = {
            (cls, name): now for cls in classes for name, now in vars(cls).items() if now is not before[cls].get(name)
        }
        self._bare = {(cls, name): before[cls].get(name) for cls, name in self._patched}
        self._switch(self._bare)

    @contextmanager
    def active(self):
        self._switch(self._patched)
        try:
            yield
        finally:
            self._switch(self._bare)

    def _switch(self, methods):
        for (cls, name), method in methods.items():
            delattr(cls, name) if method is None else setattr(cls, name, method)


class Installed(Patching, Guard):
    """Plain clients under `install()`."""

    client = Candidate.client

    def __init__(self):
        from reasoning_guard import install

        super().__init__()
        self.patch((openai.OpenAI, openai.AsyncOpenAI), partial(install, **self.providers))


class Instrumentation(Patching):
    def __init__(self, module):
        super().__init__()
        instrumentor = __import__(module, fromlist=["_"]).OpenAIInstrumentor()
        resources = (Responses, AsyncResponses, Completions, AsyncCompletions)
        self.patch(resources, partial(instrumentor.instrument, **self.providers))


class LiteLlm(Candidate):
    """Has `create` and streams only."""

    def client(self, is_async, options, **_):
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        import httpx
        import litellm
        from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler, HTTPHandler

        litellm.suppress_debug_info, litellm.telemetry = True, False
        handler = AsyncHTTPHandler() if is_async else HTTPHandler()
        transport = options["http_client"].replies.transport(httpx, is_async)
        handler.client = (httpx.AsyncClient if is_async else httpx.Client)(transport=transport)
        common = {"api_base": options["base_url"], "api_key": options["api_key"], "custom_llm_provider": "openai"}
        responses = partial(litellm.aresponses if is_async else litellm.responses, **common, client=handler)
        chat = partial(litellm.acompletion if is_async else litellm.completion, **common)
        chat = partial(chat, client=super().client(is_async, options))
        return SimpleNamespace(
            responses=SimpleNamespace(create=responses), chat=SimpleNamespace(completions=SimpleNamespace(create=chat))
        )

    def spans(self):
        return None


CANDIDATES = {
    "guard": Guard,
    "installed": Installed,
    "official": partial(Instrumentation, "opentelemetry.instrumentation.genai.openai"),
    "openllmetry": partial(Instrumentation, "opentelemetry.instrumentation.openai"),
    "litellm": LiteLlm,
}
