"""One process of a scenario's application, with the SDK's client or with the guard's on its default settings."""

import asyncio
import inspect
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2
import openai
from prometheus_client import CollectorRegistry

from benchmarks.arena.clock import START, Clock, run_in_virtual_time
from benchmarks.arena.scenario import Prompt, Scenario
from benchmarks.arena.server import Exchange, Server
from benchmarks.arena.transport import Transport
from benchmarks.arena.wire import END_MARKER, generate_text
from reasoning_guard import AsyncGuardedClient, GuardedClient, route

APPLICATION_RETRY_DELAY = 1.0
STARTUP_SECONDS = 1.0
"""Between the creation of a client that has a store and its first call."""
RETRYABLE_RESULTS = ("429", "500", "502", "503", "504", "timeout", "dropped")
SDK_INITIAL_BACKOFF, SDK_MAX_BACKOFF = 0.5, 8.0


class RequestRecord(NamedTuple):
    seconds: float
    prompt: int
    cap: int | None
    result: str
    input_tokens: int
    output_tokens: int


@dataclass
class Trace:
    outcomes: dict[int, str] = field(default_factory=dict)
    """By the index of the call in `Scenario.prompts`."""
    requests: list[RequestRecord] = field(default_factory=list)
    max_overrun_seconds: float = 0
    end_time: float = START


def get_time_limit(timeout: float, max_retries: int, exchanges: Iterable[Exchange]) -> float:
    """Return `timeout`, plus a backoff and another `timeout` for each failure that the SDK itself would retry."""
    backoffs = [
        float(exchange.response.headers.get("retry-after", 0))
        for exchange in exchanges
        if exchange.result in RETRYABLE_RESULTS
    ]
    return timeout + sum(
        timeout + max(retry_after, min(SDK_INITIAL_BACKOFF * 2**index, SDK_MAX_BACKOFF))
        for index, retry_after in enumerate(sorted(backoffs, reverse=True)[:max_retries])
    )


class Application:
    """Construct it in virtual time, since the server reads the clock."""

    def __init__(self, scenario: Scenario, guarded: bool, store_url: str | None) -> None:
        self._scenario, self._guarded, self._store_url = scenario, guarded, store_url
        self._server, self._trace = Server(scenario), Trace()
        self._http = (httpx2.Client if scenario.sync else httpx2.AsyncClient)(transport=Transport(self._server))
        self._registry = CollectorRegistry()

    async def run_calls(self, call_indexes: Iterable[int]) -> Trace:
        scenario, trace = self._scenario, self._trace
        client = self._create_client()
        if scenario.uses_store:
            await asyncio.sleep(STARTUP_SECONDS)
        queue, start = enumerate(call_indexes), time.monotonic()

        async def run_worker() -> None:
            for position, index in queue:
                await asyncio.sleep(start + position * scenario.seconds_between_calls - time.monotonic())
                prompt = scenario.prompts[index]
                with route(f"{scenario.family}-{prompt.route}"):
                    trace.outcomes[index] = await self._call_with_retries(client, prompt)

        await asyncio.gather(*(run_worker() for _ in range(scenario.workers)))
        await resolve_result(client.close())
        for exchange in self._server.exchanges:
            if exchange.result == "open":
                raise RuntimeError(f"The connection for prompt {exchange.prompt.id} was not closed, so was not billed.")
            prompt, seconds = exchange.prompt, exchange.sent_at - START
            input_tokens = prompt.tokens if exchange.generation else 0
            trace.requests.append(
                RequestRecord(seconds, prompt.id, exchange.cap, exchange.result, input_tokens, exchange.billed)
            )
        trace.end_time = time.monotonic()
        return trace

    def _create_client(self) -> Any:
        scenario = self._scenario
        options = {
            "base_url": f"http://127.0.0.1:9/{scenario.family}/v1",
            "api_key": scenario.family,
            "http_client": self._http,
            "max_retries": scenario.max_retries,
        }
        if scenario.timeout:
            options["timeout"] = scenario.timeout
        if self._guarded:
            client_class = GuardedClient if scenario.sync else AsyncGuardedClient
            return client_class(**options, store=self._store_url, prometheus_registry=self._registry)
        return (openai.OpenAI if scenario.sync else openai.AsyncOpenAI)(**options)

    async def _call_with_retries(self, client: Any, prompt: Prompt) -> str:
        for _ in range(self._scenario.application_retries):
            if (outcome := await self._get_outcome(client, prompt)) in ("finished", "partial", "cancelled"):
                return outcome
            await asyncio.sleep(APPLICATION_RETRY_DELAY)
        return await self._get_outcome(client, prompt)

    async def _get_outcome(self, client: Any, prompt: Prompt) -> str:
        """Return the outcome of the best choice, or the name of the error."""
        try:
            async with asyncio.timeout(prompt.cancel_after) as deadline:
                texts = await self._fetch_texts(client, prompt)
        except (openai.OpenAIError, httpx2.TransportError) as error:
            return type(error).__name__
        except TimeoutError:
            if not deadline.expired():
                raise
            return "cancelled"
        return "finished" if any(text.endswith(END_MARKER) for text in texts) else "partial" if any(texts) else "empty"

    async def _fetch_texts(self, client: Any, prompt: Prompt) -> list[str]:
        scenario = self._scenario
        response = await self._create_response(self._create_client() if scenario.client_per_request else client, prompt)
        if scenario.stream and scenario.sync:
            return join_deltas(scenario, response)
        if scenario.stream:
            async with response:
                return join_deltas(scenario, [event async for event in response])
        if scenario.api == "responses":
            return [response.output_text]
        return [choice.message.content or "" for choice in response.choices]

    async def _create_response(self, client: Any, prompt: Prompt) -> Any:
        """Time `create` only. After it returns a stream, `timeout` limits each read and not the total."""
        scenario, exchanges = self._scenario, self._server.exchanges
        resource = client.responses if scenario.api == "responses" else client.chat.completions
        start, first_exchange = time.monotonic(), len(exchanges)
        try:
            return await resolve_result(resource.create(**build_arguments(scenario, prompt)))
        finally:
            if scenario.timeout:
                own_exchanges = (exchange for exchange in exchanges[first_exchange:] if exchange.prompt is prompt)
                limit = get_time_limit(scenario.timeout, scenario.max_retries, own_exchanges)
                overrun = round(time.monotonic() - start - limit, 3)
                self._trace.max_overrun_seconds = max(self._trace.max_overrun_seconds, overrun)


def run_application(
    scenario: Scenario, guarded: bool, clock: Clock, process_index: int = 0, store_url: str | None = None
) -> Trace:
    async def run_calls() -> Trace:
        call_indexes = range(process_index, len(scenario.prompts), scenario.process_count)
        return await Application(scenario, guarded, store_url).run_calls(call_indexes)

    return run_in_virtual_time(run_calls(), clock)


async def resolve_result(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def build_arguments(scenario: Scenario, prompt: Prompt) -> dict[str, Any]:
    text, cap, effort = (
        f"{prompt.id}:{generate_text(scenario, prompt.tokens)}",
        scenario.get_cap(prompt),
        scenario.effort,
    )
    if scenario.api == "responses":
        arguments = {"input": text, "max_output_tokens": cap, "reasoning": effort and {"effort": effort}}
    else:
        arguments = {
            "messages": [{"role": "user", "content": text}],
            "max_tokens" if scenario.legacy_cap_name else "max_completion_tokens": cap,
            "reasoning_effort": effort,
            "n": scenario.n > 1 and scenario.n,
            "stream_options": scenario.stream_usage and {"include_usage": True},
        }
    arguments |= {"model": scenario.model, "stream": scenario.stream}
    return {name: value for name, value in arguments.items() if value}


def join_deltas(scenario: Scenario, events: Iterable[Any]) -> list[str]:
    if scenario.api == "responses":
        return ["".join(event.delta for event in events if event.type == "response.output_text.delta")]
    texts: defaultdict[int, str] = defaultdict(str)
    for chunk in events:
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    return list(texts.values())
