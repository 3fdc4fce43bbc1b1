"""Sends one request through a guarded client, and records its response, usage and cost."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import openai
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider
from prometheus_client import CollectorRegistry

from reasoning_guard.apis import APIS
from reasoning_guard.apis.base import Content
from reasoning_guard.apis.dialect import get_common_dialect
from reasoning_guard.apis.wire import Json, as_object, as_objects
from reasoning_guard.client.clients import GuardedClient
from reasoning_guard.guard.preview import Previewer
from reasoning_guard.lab.data.cells import replace_surrogates
from reasoning_guard.lab.data.questions import Question
from reasoning_guard.lab.data.records import Record, Setting, Task
from reasoning_guard.lab.run.budget import Spend
from reasoning_guard.lab.run.prompt_cache import compute_repeat_discount, compute_shared_fractions
from reasoning_guard.lab.run.requests import PASSTHROUGH_ROUTE, PASSTHROUGH_RULES, RequestBuilder
from reasoning_guard.policy.policy import Policy, PolicySource
from reasoning_guard.reports import ApiName, Attempt, CallReport, report

_PROMPT_FIELDS = ("messages", "input")


@dataclass(slots=True)
class CallResult:
    record: Record
    billed: Spend
    status_code: int | None = None

    @property
    def is_retryable(self) -> bool:
        return self.record.failed and (self.status_code in (None, 408, 409, 429) or (self.status_code or 0) >= 500)


def load_model_facts(policy: PolicySource | None, client: openai.OpenAI | None = None) -> dict[str, Any]:
    """Return the `[models]` and `[hosts]` of the user's policy. Its routes would change what is measured."""
    if policy is None:
        own = client.policy if isinstance(client, GuardedClient) else None
        policy = own or os.environ.get("REASONING_GUARD_POLICY") or {}
    loaded = Policy.load(policy)
    return {"models": loaded.models, "hosts": loaded.hosts}


def get_host(client: openai.OpenAI) -> str:
    return urlsplit(str(client.base_url)).hostname or ""


def describe_prices(own_prices: bool) -> str:
    return f"{datetime.now(UTC).date()}, {'your policy and ' if own_prices else ''}{_get_price_source()}"


@cache
def _get_price_source() -> str:
    return f"genai-prices {version('genai-prices')}"


class Sender:
    """Wraps a private client that has only `routes`, and uses neither the user's store nor their metrics."""

    def __init__(
        self, task: Task, client: openai.OpenAI, policy: PolicySource | None, routes: Mapping[str, Json] | None = None
    ) -> None:
        self._task, self._api = task, APIS[task.api]
        context = load_model_facts(policy, client)
        self._own_prices = any(model.prices for model in context["models"].values())
        self._client = GuardedClient(
            client,
            policy=Policy(**context, routes={PASSTHROUGH_ROUTE: PASSTHROUGH_RULES, **(routes or {})}),
            store="memory://",
            prometheus_registry=CollectorRegistry(),
            meter_provider=NoOpMeterProvider(),
            tracer_provider=NoOpTracerProvider(),
            max_retries=0,  # a retry by the SDK could be billed without a reservation
        )
        self._previewer = Previewer(self._client.policy, base_url=str(client.base_url))
        self._models_that_bill_writes: set[str] = set()
        self.requests = RequestBuilder(task, self._previewer)

    def compute_max_sample_spend(self, setting: Setting, question: Question) -> Spend:
        return self.compute_max_spend(self.requests.build_request(setting, question))

    def compute_max_spend(self, body: Json) -> Spend:
        preview = self._previewer.preview_request(body, route=PASSTHROUGH_ROUTE)
        max_output_tokens = preview.max_output_tokens
        return Spend(
            max_output_tokens and preview.context.compute_max_cost(preview.body, max_output_tokens), max_output_tokens
        )

    def estimate_cost(self, setting: Setting, question: Question, output_tokens: float) -> float | None:
        """Return the price of a call, assuming four characters for each input token and ignoring images."""
        body = self.requests.build_request(setting, question)
        tariff = self._previewer.preview_request(body).context.prices.get_tariff()
        if tariff is None:
            return None
        options = {
            name: value for name, value in self._task.get_request_fields(question).items() if name not in _PROMPT_FIELDS
        }
        input_tokens = (len(question.text) + len(self._task.instructions or "") + len(json.dumps(options))) // 4
        return (
            input_tokens * tariff.get_rates(input_tokens).input + output_tokens * tariff.get_rates(input_tokens).output
        )

    def send_sample(
        self, setting: Setting, record: Record, *, route: str = PASSTHROUGH_ROUTE, stream: bool
    ) -> CallResult:
        body = self.requests.build_request(setting, self._task.questions[record.question])
        return self.send_request(body, record, route=route, stream=stream)

    def send_request(self, body: Json, record: Record, *, route: str = PASSTHROUGH_ROUTE, stream: bool) -> CallResult:
        """Fill in `record`, except for its answer and its score."""
        client = self._client.route(route)
        create: Any = client.chat.completions.create if self._task.api == "chat" else client.responses.create
        named = {name: body[name] for name in ("model", *_PROMPT_FIELDS) if name in body}
        response, content, error = None, Content(), None
        try:
            response = create(**named, stream=stream, extra_body={k: v for k, v in body.items() if k not in named})
            data = assemble_response(self._task.api, response) if stream else response.to_dict(warnings=False)
            content = self._api.parse_contents(data, get_common_dialect())[0]
        except Exception as raised:  # a stream that breaks raises the HTTP library's own errors
            error = raised
        call_report = report(error if response is None else response)
        self._fill_record(record, call_report, content)
        if not record.failed:
            return CallResult(record, _get_billed_spend(call_report))
        cause = f"{type(error).__name__}: {error}" if error else call_report.error or "the response failed"
        key = client.api_key  # some servers echo it; a short one is a placeholder
        record.error = replace_surrogates(cause.replace(key, "[key]") if len(key) > 12 else cause)[:300]
        is_free = response is None and all(attempt.cost_usd == 0 for attempt in call_report.attempts)
        return CallResult(
            record, Spend(0, 0) if is_free else _get_billed_spend(call_report), getattr(error, "status_code", None)
        )

    def _fill_record(self, record: Record, call_report: CallReport, content: Content) -> None:
        usage = call_report.usage
        record.outcome, record.reasons = call_report.outcome, call_report.floor is not None
        record.text, record.flaw = replace_surrogates(content.text), "refusal" if content.is_refusal else None
        record.calls = tuple(
            (replace_surrogates(name), replace_surrogates(arguments)) for name, arguments in content.calls
        )
        record.input_tokens, record.output_tokens = usage.input_tokens, usage.output_tokens
        record.reasoning_tokens, record.cost_usd = usage.reasoning_tokens, call_report.cost_usd
        record.priced = None if call_report.cost_usd is None else describe_prices(self._own_prices)
        record.seconds, record.first_token_s = call_report.duration_s, call_report.first_token_s
        # A vote's later samples repeat the question in production too, so only each stage's first is repriced.
        first_attempts = {
            (attempt.target, attempt.effort): attempt for attempt in reversed(call_report.attempts) if attempt.cost_usd
        }
        record.repeat_discount_usd = sum(
            self._compute_discount(attempt, call_report, record.question) for attempt in first_attempts.values()
        )

    def _compute_discount(self, attempt: Attempt, call_report: CallReport, question: int) -> float:
        model, usage = attempt.target.model if attempt.target else call_report.model, attempt.usage
        if usage.cache_write_tokens:
            self._models_that_bill_writes.add(model)
        if not usage.cached_tokens:
            return 0
        context = self._previewer.preview_request(self._api.build_request(model, "", "")).context
        if (tariff := context.prices.get_tariff(tier=call_report.service_tier)) is None:
            return 0
        rates, bills_writes = tariff.get_rates(usage.input_tokens or 0), model in self._models_that_bill_writes
        return compute_repeat_discount(usage, self._shared_fractions[question], rates, bills_writes=bills_writes)

    @cached_property
    def _shared_fractions(self) -> list[float]:
        return compute_shared_fractions(self._task)


def _get_billed_spend(call_report: CallReport) -> Spend:
    """A total is `None` unless every attempt reported its usage."""
    has_usage = all(
        attempt.usage.output_tokens is not None or attempt.cost_usd == 0 for attempt in call_report.attempts
    )
    return Spend(
        None if call_report.cost_partial else call_report.cost_usd,
        call_report.usage.output_tokens if has_usage else None,
    )


def assemble_response(api: ApiName, stream: Iterable[Any]) -> Json:
    events = (event.to_dict(warnings=False) for event in stream)
    return _assemble_completion(events) if api == "chat" else _assemble_output(events)


def _assemble_completion(chunks: Iterator[Json]) -> Json:
    message: dict[str, str] = defaultdict(str)
    calls: dict[object, dict[str, str]] = defaultdict(lambda: defaultdict(str))
    for choice in (choice for chunk in chunks for choice in as_objects(chunk.get("choices"))):
        delta = as_object(choice.get("delta"))
        _append_delta(message, delta, ("content", "refusal"))
        for call in as_objects(delta.get("tool_calls")):
            parts = as_object(call.get("function") or call.get("custom"))
            _append_delta(calls[call.get("index", call.get("id"))], parts, ("name", "arguments", "input"))
    tool_calls = [{"function": dict(call)} for call in calls.values()]
    return {"choices": [{"finish_reason": "stop", "message": {**message, "tool_calls": tool_calls}}]}


def _append_delta(message: dict[str, str], delta: Json, names: tuple[str, ...]) -> None:
    for name in names:
        if isinstance(part := delta.get(name), str):
            message[name] += part


def _assemble_output(events: Iterator[Json]) -> Json:
    """Some servers omit the output from the last event, and others send no `output_item.done`."""
    items, output = [], None
    for event in events:
        if event.get("type") == "response.output_item.done":
            items.append(event.get("item"))
        output = as_object(event.get("response")).get("output") or output
    return {"output": output or items}
