"""One span per call, named by the OpenTelemetry GenAI conventions."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Protocol

from opentelemetry import context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, get_current_span, set_span_in_context

from reasoning_guard.reports import ApiName, CallReport
from reasoning_guard.telemetry.attributes import Labels, build_attributes
from reasoning_guard.telemetry.readings import has_uncounted_reasoning

_STANDARD_USAGE, _OWN_USAGE = (
    tuple(
        f"{prefix}.usage.{name}_tokens"
        for name in ("input", "output", "reasoning.output", "cache_read.input", "cache_write.input")
    )
    for prefix in ("gen_ai", "reasoning_guard")
)


class ResponseSummary(Protocol):
    @property
    def data(self) -> Mapping[str, Any]: ...

    @property
    def reason(self) -> str | None: ...


@lru_cache(maxsize=2000)
def _build_request_attributes(labels: Labels, api: ApiName, port: int | None) -> dict[str, Any]:
    attributes = build_attributes(labels) | {"openai.api.type": "chat_completions" if api == "chat" else api}
    return attributes | {"server.port": port} if port else attributes


class CallSpan:
    """As a context manager, it makes its span current. It is left before a stream is read, so no task inherits it."""

    _usage_names = _STANDARD_USAGE
    _token: Any = None
    _on_fault: Callable[[str, BaseException], None]

    def __init__(self, span: Span | None) -> None:
        self._span = span if span is not None and span.is_recording() else None
        trace_id = (span or get_current_span()).get_span_context().trace_id
        self.trace_id = f"{trace_id:032x}" if trace_id else None
        """Also of a trace that is not sampled, or that the guard adds no span to."""

    @classmethod
    def start_span(
        cls,
        tracer: Tracer,
        labels: Labels,
        api: ApiName,
        port: int | None,
        on_fault: Callable[[str, BaseException], None],
    ) -> CallSpan:
        parent: Any = get_current_span()
        attributes = _build_request_attributes(labels, api, port)
        call_span = cls(tracer.start_span(f"chat {labels.model}", kind=SpanKind.CLIENT, attributes=attributes))
        call_span._on_fault = on_fault
        # Another instrumentation's span for this same call already carries the standard usage.
        if getattr(parent, "kind", None) is SpanKind.CLIENT and "gen_ai.request.model" in parent.attributes:
            call_span._usage_names = _OWN_USAGE
        return call_span

    def __enter__(self) -> None:
        if self._span is not None:
            self._token = context.attach(set_span_in_context(self._span))

    def __exit__(self, *_: object) -> None:
        if self._span is not None:
            context.detach(self._token)

    def end_span(self, report: CallReport | None, response: ResponseSummary | None) -> None:
        if (span := self._span) is None:
            return
        try:
            if report:
                span.set_attributes(self._build_attributes(report, response))
                if report.error or report.outcome in ("empty", "failed"):
                    span.set_status(StatusCode.ERROR)  # no description, since a server's error can quote the prompt
            span.end()
        except Exception as error:
            self._on_fault("tracing", error)

    def _build_attributes(self, report: CallReport, response: ResponseSummary | None) -> dict[str, Any]:
        usage, attempts, data = report.usage, report.attempts, response.data if response else {}
        input_name, output_name, reasoning_name, cache_read_name, cache_write_name = self._usage_names
        attributes = {
            input_name: usage.input_tokens,
            output_name: usage.output_tokens,
            reasoning_name: usage.reasoning_tokens,
            cache_read_name: usage.cached_tokens or None,
            cache_write_name: usage.cache_write_tokens or None,
            "gen_ai.request.max_tokens": attempts[-1].cap if attempts else None,
            "gen_ai.request.stream": report.streamed or None,
            "gen_ai.request.choice.count": attempts[-1].choices if attempts and attempts[-1].choices > 1 else None,
            "gen_ai.response.id": data.get("id"),
            "gen_ai.response.model": data.get("model"),
            "gen_ai.response.finish_reasons": (response.reason,) if response and response.reason else None,
            "gen_ai.response.time_to_first_chunk": report.first_chunk_s,
            "openai.response.service_tier": None if report.service_tier == "default" else report.service_tier,
            "reasoning_guard.time_to_first_token": report.first_token_s,
            "reasoning_guard.outcome": report.outcome,
            "reasoning_guard.cost_usd": report.cost_usd,
            "reasoning_guard.wasted_tokens": report.wasted_tokens or None,
            "reasoning_guard.attempts": len(attempts) if len(attempts) != 1 else None,
            "reasoning_guard.changes": ",".join([change.cause for change in report.changes]) or None,
            "error.type": report.error or report.error_type,
        }
        if has_uncounted_reasoning(report):
            attributes |= {reasoning_name: usage.reasoning_tokens or None, "reasoning_guard.reasoning_uncounted": True}
        if usage.reasoning_is_estimated:
            attributes["reasoning_guard.reasoning_is_estimated"] = True
        if usage.output_is_estimated:
            attributes["reasoning_guard.output_is_estimated"] = True
        for name, value in report.tags.items():
            attributes[f"reasoning_guard.tag.{name}"] = value
        return {name: value for name, value in attributes.items() if value is not None}
