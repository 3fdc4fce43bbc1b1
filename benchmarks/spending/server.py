"""The mock: both APIs and the Batch API, with its own token counts, prompt cache and bill."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import httpx2

from benchmarks.arena.wire import Json
from benchmarks.spending.scenario import Scenario, compute_cost

CAP_NAMES = ("max_output_tokens", "max_completion_tokens", "max_tokens")
TEXT_FIELDS = {"input", "content", "text", "output", "arguments", "encrypted_content"}
LATENCY_SECONDS, BATCH_SECONDS = 0.5, 150
WORDS = "the of and to in that for with this from order customer report should value which table result".split()  # noqa: SIM905
TEXT = " ".join(Random(0).choices(WORDS, k=400_000))


def generate_text(random: Random, tokens: float) -> str:
    start = random.randrange(100_000)
    return TEXT[start : start + 4 * int(tokens)]


def count_tokens(value: Any, field: str = "") -> int:
    if isinstance(value, dict):
        return 3 + sum(count_tokens(each, name) for name, each in value.items())
    if isinstance(value, list):
        return sum(count_tokens(each) for each in value)
    return len(value) // 4 if isinstance(value, str) and field in TEXT_FIELDS else 0


class Generation(NamedTuple):
    body: Json
    text: str
    input_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    output_tokens: int
    tokens_per_second: float


class EventStream(httpx2.AsyncByteStream):
    def __init__(self, server: Server, request: Json, generation: Generation) -> None:
        self._server, self._request, self._generation, self._started = server, request, generation, time.monotonic()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        body, text, _, _, reasoning_tokens, output_tokens, speed = self._generation
        chunks = [text[len(text) * index // 4 : len(text) * (index + 1) // 4] for index in range(4)]
        if "choices" in body:
            envelope = body | {"object": "chat.completion.chunk", "usage": None}
            deltas = [({"role": "assistant"}, None), *(({"content": chunk}, None) for chunk in chunks)]
            deltas.append(({}, body["choices"][0]["finish_reason"]))
            events = [envelope | {"choices": [{"index": 0, "delta": d, "finish_reason": r}]} for d, r in deltas]
            if self._request.get("stream_options", {}).get("include_usage"):
                events.append(envelope | {"choices": [], "usage": body["usage"]})
        else:
            initial = body | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
            delta = {"type": "response.output_text.delta", "item_id": "msg", "output_index": 1, "content_index": 0}
            events = [{"type": "response.created", "response": initial}, *(delta | {"delta": c} for c in chunks)]
            events.append({"type": f"response.{body['status']}", "response": body})
        for index, event in enumerate(events):
            due_tokens = index and reasoning_tokens + (output_tokens - reasoning_tokens) * min(index, 4) / 4
            await asyncio.sleep(self._started + due_tokens / speed - time.monotonic())
            if text or index not in range(1, 5):
                yield f"data: {json.dumps(event)}\n\n".encode()

    async def aclose(self) -> None:
        """A stream is billed in full when it opens, so a server that stops refunds the rest."""
        generation, elapsed = self._generation, time.monotonic() - self._started
        if not self._server.scenario.finishes_closed_streams:
            unwritten_tokens = max(generation.output_tokens - elapsed * generation.tokens_per_second, 0)
            self._server.bills[self._request["user"]] -= compute_cost(self._request["model"], 0, unwritten_tokens)


class Server(httpx2.AsyncBaseTransport):
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.bills, self.request_count = scenario, Counter[str](), 0
        self.input_tokens: dict[str, int] = {}
        """Of each conversation's latest request, and of each response with its output."""
        self._tenants = {tenant.name: tenant for tenant in scenario.tenants}
        self._files: dict[str, list[Json]] = {}
        self._batches: dict[str, Json] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        content, path = await request.aread(), request.url.path.split("/")[2:]
        if path[0] in ("files", "batches"):
            return self._serve_batch_api(request.method, path, content)
        body, timeout = json.loads(content), request.extensions["timeout"]["read"]
        generation = self._generate_response(body)
        if body.get("stream"):
            stream = EventStream(self, body, generation)
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=stream)
        seconds = LATENCY_SECONDS + generation.output_tokens / generation.tokens_per_second
        await asyncio.sleep(min(seconds, timeout))
        if seconds > timeout:
            raise httpx2.ReadTimeout("The read timed out.", request=request)
        return httpx2.Response(200, json=generation.body)

    def _generate_response(self, request: Json, price_factor: float = 1) -> Generation:
        self.request_count += 1
        tenant, conversation, id = self._tenants[request["user"]], request["prompt_cache_key"], self.request_count
        input_tokens = count_tokens(request) + self.input_tokens.get(request.get("previous_response_id", ""), 0)
        random = Random(f"{self.scenario.seed} {conversation} {input_tokens}")  # A retry needs as many tokens.
        cached_tokens = min(self.input_tokens.get(conversation, 0), input_tokens) // 1024 * 1024
        cached_tokens *= random.random() < 0.9
        needed_tokens = int(tenant.output_tokens * random.lognormvariate(0, 0.6)) + 20
        cap = next((request[name] for name in CAP_NAMES if request.get(name)), 128_000)
        output_tokens, is_finished = min(needed_tokens, cap), needed_tokens <= cap
        reasoning_tokens = 0 if tenant.model == "gpt-4.1" else min(int(needed_tokens * random.uniform(0.5, 0.9)), cap)
        text = generate_text(random, output_tokens - reasoning_tokens)
        self.input_tokens |= {conversation: input_tokens, f"resp_{id}": input_tokens + output_tokens}
        self.bills[tenant.name] += price_factor * compute_cost(tenant.model, input_tokens, output_tokens, cached_tokens)

        function = {"name": "search", "arguments": f'{{"query": "{text}' + '"}' * is_finished}
        has_call, status = bool(text and request.get("tools")), "completed" if is_finished else "incomplete"
        inputs, outputs = ("prompt", "completion") if "messages" in request else ("input", "output")
        usage = {f"{inputs}_tokens": input_tokens, f"{inputs}_tokens_details": {"cached_tokens": cached_tokens}}
        usage |= {f"{outputs}_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
        usage[f"{outputs}_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        body: Json = {"id": f"resp_{id}", "model": tenant.model, "service_tier": "default", "usage": usage}
        if "messages" in request:
            call = {"content": None, "tool_calls": [{"id": f"call_{id}", "type": "function", "function": function}]}
            message = {"role": "assistant"} | (call if has_call else {"content": text})
            reason = ("tool_calls" if has_call else "stop") if is_finished else "length"
            body |= {
                "object": "chat.completion",
                "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            }
        else:
            reasoning = {"id": f"rs_{id}", "type": "reasoning", "summary": []}
            reasoning["encrypted_content"] = random.randbytes(reasoning_tokens * 2).hex()
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
            item = {"type": "function_call", "call_id": f"call_{id}", **function} if has_call else item
            output = [reasoning] * bool(reasoning_tokens) + [item | {"id": f"item_{id}", "status": status}] * bool(text)
            details = None if is_finished else {"reason": "max_output_tokens"}
            body |= {"object": "response", "status": status, "incomplete_details": details, "output": output}
        speed = self.scenario.tokens_per_second * random.lognormvariate(0, 0.2)
        return Generation(body, text, input_tokens, cached_tokens, reasoning_tokens, output_tokens, speed)

    def _serve_batch_api(self, method: str, path: list[str], content: bytes) -> httpx2.Response:
        respond, id = partial(httpx2.Response, 200), f"id_{len(self._files)}"
        match method, path:
            case "POST", ["files"]:
                self._files[id] = [json.loads(line) for line in content.splitlines() if line.startswith(b"{")]
                return respond(json={"id": id})
            case "GET", ["files", file_id, "content"]:
                return respond(text="".join(json.dumps(line) + "\n" for line in self._files[file_id]))
            case "POST", ["batches"]:
                batch = json.loads(content) | {"id": id, "status": "in_progress", "created_at": int(time.time())}
                self._batches[id], self._files[id] = batch, []
                for line in self._files[batch["input_file_id"]]:
                    response = {"status_code": 200, "body": self._generate_response(line["body"], 0.5).body}
                    self._files[id].append({"custom_id": line["custom_id"], "response": response, "error": None})
                return respond(json=batch)
            case "GET", ["batches", batch_id]:
                if time.time() > (batch := self._batches[batch_id])["created_at"] + BATCH_SECONDS:
                    batch |= {"status": "completed", "output_file_id": batch_id}
                return respond(json=batch)
            case "GET", ["batches"]:
                return respond(json={"data": list(reversed(self._batches.values())), "has_more": False})
        return respond(json={"data": [], "deleted": method == "DELETE"})
