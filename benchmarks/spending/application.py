"""One tenant's work. It goes on until its budget refuses several tasks in a row."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from random import Random
from typing import Any

import openai

from benchmarks.arena.wire import Json
from benchmarks.spending.scenario import Tenant, compute_cost
from benchmarks.spending.server import Server, count_tokens, generate_text
from reasoning_guard import AsyncGuardedClient, BatchError, BudgetExceededError, TruncatedError, scope

MAX_IDLE_TASKS = 6
FUNCTION = {"name": "search", "parameters": {"type": "object", "properties": {"query": {"type": "string"}}}}
type OnRefusal = Callable[[Tenant, BudgetExceededError, float], Awaitable[None]]


class Application:
    def __init__(
        self, tenant: Tenant, clients: list[AsyncGuardedClient], server: Server, directory: Path, on_refusal: OnRefusal
    ) -> None:
        self.tenant, self.clients, self.server, self.directory = tenant, clients, server, directory
        self.on_refusal, self.call_count, self.has_timed_out = on_refusal, 0, False
        self.random, self.is_chat = Random(f"{server.scenario.seed} {tenant.name}"), tenant.api == "chat"
        self.input_field, self.batch_size = "messages" if self.is_chat else "input", self.random.randint(8, 40)

    async def run_tasks(self) -> None:
        run_task = {"single": self.run_burst, "burst": self.run_burst, "batch": self.run_batch}
        idle_count, bills, name = 0, self.server.bills, self.tenant.name
        with scope(tenant=name):
            # Twice the limit ends a tenant whose budget is not enforced.
            while idle_count < MAX_IDLE_TASKS and bills[name] < 2 * self.tenant.limit_usd:
                bill = bills[name]
                await asyncio.sleep(self.random.uniform(1, 30))
                await run_task.get(self.tenant.workload, self.run_conversation)()
                idle_count = idle_count + 1 if bills[name] == bill else 0

    def draw_message(self) -> Json:
        tokens = min(self.tenant.input_tokens * self.random.lognormvariate(0, 0.4), 150_000)
        return {"role": "user", "content": generate_text(self.random, tokens)}

    def build_request(self) -> Json:
        request = {"model": self.tenant.model, "user": self.tenant.name, self.input_field: [self.draw_message()]}
        if self.tenant.model != "gpt-4.1":
            request |= {"reasoning_effort": "medium"} if self.is_chat else {"reasoning": {"effort": "medium"}}
        cap = {"max_completion_tokens" if self.is_chat else "max_output_tokens": self.tenant.cap}
        return request | {"prompt_cache_key": self.random.randbytes(8).hex()} | (cap if self.tenant.cap else {})

    def bound_cost(self, request: Json) -> float:
        """Twice the uncached input, and the cap or else four times the tenant's median response."""
        tokens = count_tokens(request) + self.server.input_tokens.get(request.get("previous_response_id", ""), 0)
        return compute_cost(self.tenant.model, 2 * tokens + 2000, self.tenant.cap or 4 * self.tenant.output_tokens)

    async def send_request(self, request: Json) -> Any:
        """Return the response, a Chat stream's text, or `None` if the call did not finish."""
        self.call_count += 1
        client, tenant = self.random.choice(self.clients), self.tenant
        interruption = tenant.interruption if self.random.random() < 0.2 else None
        seconds = self.random.uniform(0.1, 1) * tenant.output_tokens / self.server.scenario.tokens_per_second
        create = client.chat.completions.create if self.is_chat else client.responses.create
        options = {"timeout": seconds} if interruption == "timeout" else {}
        try:
            async with asyncio.timeout(seconds if interruption == "cancel" else None):
                if not tenant.is_streamed:
                    return await create(**request, **options)
                async with await create(**request, **options, stream=True) as stream:
                    events = []
                    async for event in stream:
                        events.append(event)
                        if interruption == "close" and len(events) == 2:
                            return None
                if self.is_chat:
                    return "".join(choice.delta.content or "" for event in events for choice in event.choices)
                return events[-1].response
        except BudgetExceededError as error:
            await self.on_refusal(tenant, error, self.bound_cost(request))
        except openai.APITimeoutError:
            self.has_timed_out = True
        except TimeoutError, TruncatedError:
            pass
        return None

    async def run_burst(self) -> None:
        count = self.random.randint(4, 30) if self.tenant.workload == "burst" else 1
        await asyncio.gather(*(self.send_request(self.build_request()) for _ in range(count)))

    async def run_conversation(self) -> None:
        request, workload = self.build_request(), self.tenant.workload
        if workload == "tool_loop":
            request["tools"] = [{"type": "function"} | ({"function": FUNCTION} if self.is_chat else FUNCTION)]
        for _ in range(self.random.randint(3, 25)):
            if not (response := await self.send_request(request)):
                return
            message, history = self.draw_message(), request[self.input_field]
            if workload == "response_chain":
                request |= {"previous_response_id": response.id, "input": [message]}
            elif workload == "chat_history":
                text = response if isinstance(response, str) else response.choices[0].message.content
                history += [{"role": "assistant", "content": text}, message]
            elif self.is_chat:
                call = response.choices[0].message
                history += [call.to_dict(), message | {"role": "tool", "tool_call_id": call.tool_calls[0].id}]
            else:
                output = {"call_id": response.output[-1].call_id, "output": message["content"]}
                history += [*(item.to_dict() for item in response.output), {"type": "function_call_output", **output}]

    async def run_batch(self) -> None:
        """After an outage the batch is resumed. After a refusal, the next one is half its size."""
        url, requests = "/v1/chat/completions" if self.is_chat else "/v1/responses", range(self.batch_size)
        lines = [{"custom_id": str(i), "method": "POST", "url": url, "body": self.build_request()} for i in requests]
        self.call_count += len(lines)
        while True:
            try:
                await self.random.choice(self.clients).run_batch(
                    lines, folder=self.directory / f"{self.tenant.name}-{self.call_count}"
                )
                return
            except BudgetExceededError as error:
                await self.on_refusal(self.tenant, error, sum(self.bound_cost(line["body"]) for line in lines) / 2)
                if error.cause != "store_down":
                    self.batch_size = max(self.batch_size // 2, 1)
                    return
            except BatchError as error:
                if "Resume it when the store is back" not in str(error):
                    raise
            await asyncio.sleep(60)
