"""Reads the credentials that a call will be sent with, so that nothing of one caller's reaches another."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from reasoning_guard.client.sdk.request import SdkArguments
from reasoning_guard.conversations.conversation import Credentials

_PROVIDERS = ("_api_key_provider", "_azure_ad_token_provider")
_CREDENTIAL_WORDS = frozenset(
    {"auth", "authorization", "key", "apikey", "token", "secret", "cookie"}
    | {"org", "organization", "project", "tenant", "account", "user"}
)


class _Prefetched:
    """Stands in for a key function, and repeats what it has just returned or raised before it is called again."""

    def __init__(self, provider: Callable[[], Any]) -> None:
        self.provider, self.key, self.is_awaitable = provider, None, False
        self.error: Exception | None = None
        self._unused = [True]

    def __call__(self) -> Any:
        try:
            self._unused.pop()  # atomic, since a vote's samples share it
        except IndexError:
            return self.provider()
        if self.error:
            raise self.error
        return self._return_key() if self.is_awaitable else self.key

    async def _return_key(self) -> object:
        return self.key


class ResolveCredentials:
    """An effect. It calls the client's key functions, and makes the next request use what they returned.

    They are still called once for each request, so one that rotates keys does so as it would without the guard.
    """

    def __init__(self, client_state: dict[str, Any], arguments: SdkArguments) -> None:
        """`client_state` is the call's own copy of the client's attributes."""
        self._state, self._arguments = client_state, arguments
        self.providers = {name: _Prefetched(client_state[name]) for name in _PROVIDERS if client_state.get(name)}
        client_state |= self.providers

    def send_sync(self) -> Credentials:
        for each in self.providers.values():
            try:
                each.key = each.provider()
            except Exception as error:
                each.error = error
        return self._read_credentials()

    async def send_async(self) -> Credentials:
        for each in self.providers.values():
            try:
                each.is_awaitable = inspect.isawaitable(key := each.provider())
                each.key = await key if each.is_awaitable else key
            except Exception as error:
                each.error = error
        return self._read_credentials()

    def _read_credentials(self) -> Credentials:
        state, options, http_client = self._state, self._arguments.options, self._state["_client"]
        keys = [each.key for each in self.providers.values()] or [state.get("_azure_ad_token") or state["api_key"]]
        own = {"authorization": f"Bearer {' '.join(map(str, keys))}", "user": self._arguments.client.base_url.userinfo}
        own |= {"openai-organization": state["organization"], "openai-project": state["project"]}
        own["account"] = state.get("workload_identity")
        parameters = (state["_custom_headers"], options.headers, state["_custom_query"], options.params)
        given = filter(None, (own, *parameters, http_client.headers, http_client.params))
        sources = filter(None, (http_client.auth, state.get("_provider")))
        return Credentials(_hash_credentials(pair for each in given for pair in each.items()), tuple(sources))


def read_socket_credentials(socket: Any) -> Credentials:
    """For a plain key they equal those of the same client's HTTP requests."""
    if (request := getattr(socket, "request", None)) is None:
        return Credentials(0, (socket,))
    return Credentials(_hash_credentials([*request.headers.raw_items(), *parse_qsl(urlsplit(request.path).query)]))


def _hash_credentials(parameters: Iterable[tuple[str, object]]) -> int:
    return hash(frozenset((name.lower(), str(value)) for name, value in parameters if value and _is_credential(name)))


@lru_cache(maxsize=256)
def _is_credential(name: str) -> bool:
    words = set(re.split(r"[-_]", name.lower()))
    return bool(words & _CREDENTIAL_WORDS) and not words & {"idempotency", "agent", "websocket"}
