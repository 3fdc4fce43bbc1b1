"""A Chat server whose model reasons as its request says, and which counts the tokens that it has sent."""

import json
from itertools import chain, cycle, islice

import httpx2

from reasoning_guard import AsyncGuardedClient, GuardedClient
from tests.rig import generate_prose

URL = "http://127.0.0.1:9/v1"
ASK = [{"role": "user", "content": "What is 17 times 3?"}]
DEFAULT_CAP = 200_000


def think(token_count):
    return [("reasoning_content", word + " ") for word in generate_prose(token_count).split()]


def say(text):
    return [("content", text)]


def repeat(field, text):
    return cycle((field, word) for word in text.replace(" ", " \0").split("\0"))


def loop_in_reasoning(text="Wait, let me check the result one more time. "):
    return chain(think(100), repeat("reasoning_content", text))


class ReasoningServer:
    """`generate(body)` returns an HTTP response, or the tokens as pairs of a field and its text."""

    def __init__(self, generate, *, url=URL, host=None, models=None, counts_reasoning=False, **rules):
        self.generate, self.counts_reasoning = generate, counts_reasoning
        self.bodies, self.token_counts, self.reports = [], [], []
        policy = {"defaults": rules, "hosts": {url: host} if host else {}, "models": models or {}}
        self._options = {"base_url": url, "api_key": "k", "store": "memory://", "policy": policy, "max_retries": 0}
        self._options["on_call"] = self.reports.append
        self.client = GuardedClient(http_client=httpx2.Client(transport=httpx2.MockTransport(self)), **self._options)

    def create_async_client(self):
        async def handle_request(request):
            response = self(request)

            async def generate_chunks():
                for chunk in response.stream:
                    yield chunk

            return httpx2.Response(response.status_code, headers=response.headers, content=generate_chunks())

        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(handle_request))
        return AsyncGuardedClient(http_client=http_client, **self._options)

    def ask(self, *, model="m", messages=ASK, **options):
        """Return the visible text."""
        response = self.client.chat.completions.create(model=model, messages=messages, **options)
        if options.get("stream"):
            return "".join(choice.delta.content or "" for chunk in response for choice in chunk.choices)
        return response.choices[0].message.content

    @property
    def caps(self):
        return [body.get("max_tokens") or body.get("max_completion_tokens") for body in self.bodies]

    @property
    def applied(self):
        return [change.cause for change in self.reports[-1].changes if change.applied]

    @property
    def notices(self):
        return [c.cause for c in self.reports[-1].changes if not c.applied and c.cause != "unknown_model"]

    def __call__(self, request):
        self.bodies.append(body := json.loads(request.content))
        self.token_counts.append(0)
        if isinstance(tokens := self.generate(body), httpx2.Response):
            return tokens
        chunks = self._generate_chunks(tokens, self.caps[-1] or DEFAULT_CAP, len(self.bodies) - 1)
        if body.get("stream"):
            events = chain((f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks), [b"data: [DONE]\n\n"])
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events)
        *deltas, closing, last = chunks
        message = {"role": "assistant", "content": None}
        for field in ("reasoning_content", "content"):
            if text := "".join(chunk["choices"][0]["delta"].get(field, "") for chunk in deltas):
                message[field] = text
        choice = {"index": 0, "finish_reason": closing["choices"][0]["finish_reason"], "message": message}
        return httpx2.Response(200, json={**last, "object": "chat.completion", "choices": [choice]})

    def _generate_chunks(self, tokens, cap, index):
        top, reasoning_tokens = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}, 0
        for field, text in islice(tokens, cap):
            self.token_counts[index] += 1
            reasoning_tokens += field == "reasoning_content"
            yield {**top, "choices": [{"index": 0, "delta": {field: text}, "finish_reason": None}]}
        count = self.token_counts[index]
        yield {**top, "choices": [{"index": 0, "delta": {}, "finish_reason": "length" if count == cap else "stop"}]}
        usage = {"prompt_tokens": 20, "completion_tokens": count, "total_tokens": 20 + count}
        if self.counts_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        yield {**top, "choices": [], "usage": usage}


def build_error(message, status=400):
    return httpx2.Response(status, json={"error": {"message": message}})
