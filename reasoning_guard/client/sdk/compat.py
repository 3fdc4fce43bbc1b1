"""What it takes to subclass, wrap and copy the SDK's client, and to reach its connections and sockets."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, wraps
from typing import TYPE_CHECKING, Any, ClassVar, Self

import openai

from reasoning_guard.client.sdk.request_templates import build_request
from reasoning_guard.errors import GuardError

_OPTIONS = ("method", "url", "headers", "json_data", "extra_json", "post_parser", "timeout", "max_retries")
_METHODS = (
    "request",
    "_sleep_for_retry",
    "_send_request",
    "_make_status_error_from_response",
    "_build_request",
    "_build_headers",
    "_prepare_url",
    "_auth_headers",
    "_auth_query",
    "_process_response_data",
)


class SdkSubclass:
    _sdk_class: ClassVar[type]
    _request_templates: list[Any]

    def __new__(cls, client: object = None, **_: Any) -> Self:
        if client is not None and not isinstance(client, cls._sdk_class):
            pairs = "GuardedClient wraps an OpenAI, and AsyncGuardedClient an AsyncOpenAI"
            raise TypeError(f"{cls.__name__} cannot wrap a {type(client).__name__}: {pairs}.")
        wrapped = cls if client is None else type(client)
        return object.__new__(cls if issubclass(cls, wrapped) else _combine_classes(cls, wrapped))  # type: ignore[arg-type]

    @property
    def user_agent(self) -> str:
        return _build_user_agent(type(self))  # type: ignore[arg-type]

    def _build_request(self, options: Any, *, retries_taken: int = 0) -> Any:
        sdk_build = super(SdkSubclass, self.__class__)._build_request  # type: ignore[misc]
        return build_request(self, sdk_build, options, retries_taken)

    def _copy_state(self, client: object) -> None:
        """Takes `client`'s auth, URL and HTTP client, and leaves what is bound to `client` itself."""
        self.__dict__ = state = client.__dict__.copy()
        for name in _list_bound_names(type(client)).intersection(state):  # type: ignore[arg-type]
            del state[name]

    def _cache_platform(self) -> None:
        """An async client looks this up in a thread on its first call, and so would every clone of it."""
        with suppress(ImportError):
            from openai._base_client import get_platform

            self._platform: Any = get_platform()

    def _get_copy_options(self) -> dict[str, Any]:
        """Further keywords for the constructor of a copy."""
        raise NotImplementedError

    if not TYPE_CHECKING:  # type checkers keep the SDK's own signatures

        def copy(self, *, _extra_kwargs=None, **options):
            return super().copy(**options, _extra_kwargs={**(_extra_kwargs or {}), **self._get_copy_options()})

        with_options = copy


def is_azure(client: object) -> bool:
    return isinstance(client, openai.AzureOpenAI | openai.AsyncAzureOpenAI)


def check_sdk_contract(sdk_class: Any) -> None:
    """Raises unless this SDK still sends its calls through the methods that the guard overrides."""
    seen: list[Any] = []

    class Probe:
        def request(self, cast_to: Any, options: Any, **_: Any) -> Any:
            seen.append(options)
            raise LookupError

    # Only `request` exists on the probe, so a `post` that goes another way can send nothing.
    with suppress(Exception):
        inspect.unwrap(sdk_class.post)(Probe(), "/responses", cast_to=object, body={"model": ""}).send(None)
    if not (
        seen
        and all(hasattr(seen[0], name) for name in _OPTIONS)
        and seen[0].json_data == {"model": ""}
        and all(hasattr(sdk_class, name) for name in _METHODS)
    ):
        raise GuardError(
            f"openai {openai.__version__} no longer sends its calls the way reasoning-guard expects, so they "
            "would run unguarded. Upgrade reasoning-guard, or install an earlier openai."
        )


@cache
def _combine_classes(guarded: type, wrapped: type) -> type:
    """A class that is both, so that a wrapped `AzureOpenAI` keeps its behaviour and passes `isinstance`."""
    return wrapped if issubclass(wrapped, guarded) else type(guarded.__name__, (guarded, wrapped), {})


@cache
def _build_user_agent(guarded: type[SdkSubclass]) -> str:
    """The SDK names its own class in this header, and gateways may filter on it."""
    bases = [base for base in guarded.__mro__ if not issubclass(base, SdkSubclass)]
    sdk = next(base for base in bases if issubclass(base, guarded._sdk_class))
    return f"{sdk.__name__}/Python {openai.__version__}"


@cache
def _list_bound_names(client_class: type) -> frozenset[str]:
    """Cached resources, and methods that an instrumentation may have replaced on one instance."""
    members = inspect.getmembers_static(client_class)
    return frozenset(name for name, kind in members if isinstance(kind, cached_property) or inspect.isfunction(kind))


def get_connections(client: Any) -> object:
    """The HTTP client that all of its copies share."""
    return client._client


def get_pool_size(connections: Any) -> int:
    """A transport of the user's own states no limit."""
    pool = getattr(getattr(connections, "_transport", None), "_pool", None)
    return getattr(pool, "_max_connections", None) or sys.maxsize


def intercept_sockets[T](resource: T, opened: Callable[[Any, bool], None]) -> T:
    """`opened` takes the socket, and whether it is async. Only this one resource is changed."""

    def connect(*args: Any, **options: Any) -> Any:
        manager = type(resource).connect(resource, *args, **options)  # type: ignore[attr-defined]
        open_socket = manager._connect_ws

        @wraps(open_socket)
        def open_sync(*args: Any, **options: Any) -> Any:
            opened(socket := open_socket(*args, **options), False)
            return socket

        @wraps(open_socket)
        async def open_async(*args: Any, **options: Any) -> Any:
            opened(socket := await open_socket(*args, **options), True)
            return socket

        manager._connect_ws = open_async if inspect.iscoroutinefunction(open_socket) else open_sync
        return manager

    if hasattr(type(resource), "connect"):
        vars(resource)["connect"] = connect
    return resource
