"""The HTTP requests of one vote's samples: built once, and closed if the vote no longer needs them."""

import socket
from contextlib import suppress
from typing import Any

import httpx2

from reasoning_guard.client.sdk.request_templates import copy_request, has_own_builder

_OWNER = "reasoning_guard_samples"


class SampleRequests:
    """It replaces `_build_request` on copies of the client. Hooks, authentication and retries still run per request."""

    def __init__(self, client: Any) -> None:
        self._can_reuse = has_own_builder(client, type(client)._build_request)
        self._http_client, self._token = client._client, object()
        self._last_built: tuple[tuple[Any, ...], httpx2.Request] | None = None

    def build_request(self, client: Any, options: Any, *, retries_taken: int = 0) -> httpx2.Request:
        """The body is serialized once, too."""
        key = (retries_taken, client.api_key, vars(options).copy())
        if (built := self._last_built) is None or built[0] != key or not self._can_reuse:
            built = self._last_built = (
                key,
                client.__class__._build_request(client, options, retries_taken=retries_taken),
            )
        request = copy_request(built[1])
        request.extensions[_OWNER] = self._token
        return request

    def close_connections(self) -> None:
        """Shut down the sockets that threads are blocked on. A custom transport, or HTTP/2, is left alone."""
        transport = self._last_built and self._http_client._transport_for_url(self._last_built[1].url)
        if not (isinstance(transport, httpx2.HTTPTransport) and (pool := transport._pool)):
            return
        with pool._optional_thread_lock:  # so that no connection passes to another request meanwhile
            in_use = {
                each.connection for each in pool._requests if each.request.extensions.get(_OWNER) is not self._token
            }
            for connection in {each.connection for each in pool._requests} - in_use:
                protocol: Any = getattr(connection, "_connection", None)
                if type(protocol).__name__ == "HTTP11Connection":
                    with suppress(OSError):
                        socket.socket.shutdown(protocol._network_stream.get_extra_info("socket"), socket.SHUT_RDWR)
