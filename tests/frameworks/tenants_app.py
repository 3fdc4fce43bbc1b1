"""`examples/tenants` as its test serves it: with a short lease, and a header that names the worker."""

import os

from app import app as example

from reasoning_guard.stores import outbox

outbox.LEASE_SECONDS = 5.0


async def app(scope, receive, send):
    async def send_named(message):
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-worker", b"%d" % os.getpid())]
        await send(message)

    await example(scope, receive, send_named)
