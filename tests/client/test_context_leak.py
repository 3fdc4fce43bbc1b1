import asyncio
import gc
import weakref

from reasoning_guard import AsyncGuardedClient
from reasoning_guard.testing import StandIn


def test_a_pooled_connection_does_not_retain_the_call_that_opened_it():
    """An asyncio transport keeps a copy of the context in which it was opened, with every context variable's value."""

    async def is_response_retained(url):
        async with AsyncGuardedClient(base_url=url, api_key="none") as client:
            raw_response = await client.responses.with_raw_response.create(model="gpt-6.2-sol", input="Hello")
            reference = weakref.ref(raw_response.http_response)
            del raw_response
            await asyncio.sleep(0)
            gc.collect()
            return reference() is not None

    with StandIn().serve() as url:
        assert not asyncio.run(is_response_retained(url))
