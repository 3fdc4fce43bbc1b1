"""The calls that are timed, and the canned replies that they get."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import httpx2
import openai
import pydantic

MODEL = "gpt-6.2-sol"
AT_ONCE = 64
VOTE_SAMPLES = 9
TENANTS = cycle([f"tenant-{number}" for number in range(100)])


class Answer(pydantic.BaseModel):
    answer: int


class Replies:
    """Gives the replies in turn: a body, or events one chunk at a time."""

    def __init__(self, replies):
        self._replies = cycle([r.encode() if isinstance(r, str) else [event.encode() for event in r] for r in replies])

    def transport(self, library, is_async):
        async def events(reply):
            for event in reply:
                yield event

        def answer(_):
            reply = next(self._replies)
            if isinstance(reply, bytes):
                return library.Response(200, content=reply, headers={"content-type": "application/json"})
            content = events(reply) if is_async else iter(reply)
            return library.Response(200, content=content, headers={"content-type": "text/event-stream"})

        return library.MockTransport(answer)

    def options(self, is_async):
        client = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=self.transport(httpx2, is_async))
        client.replies = self
        return {"base_url": "http://127.0.0.1:9/v1", "api_key": "none", "http_client": client}


def request_for(api, large):
    """Its cap is too small, so the guard has a change to make and report on every call."""
    roles = ("assistant", "user")
    messages = [{"role": roles[n % 2], "content": "word " * 200} for n in range(200)]
    if api == "chat":
        messages = messages if large else [{"role": "user", "content": "What is 6 times 7?"}]
        return {"model": MODEL, "messages": messages, "max_completion_tokens": 200, "reasoning_effort": "low"}
    text = messages if large else "What is 6 times 7?"
    return {"model": MODEL, "input": text, "max_output_tokens": 200, "reasoning": {"effort": "low"}}


def one_call(client, api, case):
    """A function that starts one call. It looks the method up each time, as a program would."""
    request = request_for(api, large="large" in case)

    def resource():
        routed = client.route("triage") if case == "route" and hasattr(client, "route") else client
        return routed.responses if api == "responses" else routed.chat.completions

    if "socket" in case:
        return lambda: _exchange(client, request)
    if case in ("scope", "budget") and hasattr(client, "scope"):
        return _scoped(lambda: resource().create(**request), client, {"max_usd": 1000} if case == "scope" else {})
    if case == "parse":
        return lambda: resource().parse(**request, **{"response_format" if api == "chat" else "text_format": Answer})
    if case == "raw":
        return lambda: resource().with_raw_response.create(**request)
    if case == "helper":
        return lambda: resource().stream(**request)
    if "vote" in case and hasattr(client, "vote"):
        return lambda: client.vote(
            **request, n=VOTE_SAMPLES, rule="fixed", ignore=["note"] if "field" in case else None
        )
    if "stream" in case:
        usage = {"stream_options": {"include_usage": True}} if api == "chat" else {}
        return lambda: resource().create(**request, stream=True, **usage)
    return lambda: resource().create(**request)


def _scoped(create, client, ceiling):
    from reasoning_guard import scope  # the peers' environments lack it

    def call():
        with scope(tenant=next(TENANTS), **ceiling):
            return create()

    async def call_async():
        with scope(tenant=next(TENANTS), **ceiling):
            return await create()

    return call_async if isinstance(client, openai.AsyncOpenAI) else call


def _exchange(socket, request):
    async def exchange_async():
        await socket.response.create(**request)
        while not _is_last(await socket.recv()):
            pass

    if inspect.iscoroutinefunction(socket.recv):
        return exchange_async()
    socket.response.create(**request)
    while not _is_last(socket.recv()):
        pass
    return None


def _is_last(event):
    if event.type in ("error", "response.incomplete"):
        raise RuntimeError(event)
    return event.type == "response.completed"


def run(start, case, count):
    def finish(_=None):
        result = start()
        if case == "helper":
            with result as stream:
                for _ in stream:
                    pass
        elif "stream" in case:
            for _ in result:
                pass
        elif case == "raw":
            result.parse()

    if case == "concurrent":
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(finish, range(count)))
    else:
        for _ in range(count):
            finish()


async def run_async(start, case, count):
    async def finish():
        result = start()
        result = await result if inspect.isawaitable(result) else result
        if case == "helper":
            async with result as stream:
                async for _ in stream:
                    pass
        elif "stream" in case:
            async for _ in result:
                pass
        elif case == "raw":
            result.parse()

    if case == "concurrent":
        for _ in range(count // AT_ONCE):
            await asyncio.gather(*(finish() for _ in range(AT_ONCE)))
    else:
        for _ in range(count):
            await finish()
    await asyncio.sleep(0)
