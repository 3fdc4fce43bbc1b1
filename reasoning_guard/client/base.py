"""What the sync and the async client share: how they are built and copied."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import openai

from reasoning_guard.budgets.scopes import scope
from reasoning_guard.client.dispatch import Dispatcher
from reasoning_guard.client.installed import GuardOptions, GuardSelector
from reasoning_guard.client.sdk.compat import SdkSubclass, check_sdk_contract, intercept_sockets
from reasoning_guard.context import check_route_name
from reasoning_guard.guard.guard import Guard
from reasoning_guard.policy.policy import Policy, PolicySource
from reasoning_guard.reports import CallReport

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry


class Guarded(SdkSubclass):
    def __init__(
        self,
        client: openai.OpenAI | openai.AsyncOpenAI | None = None,
        *,
        policy: PolicySource | None = None,
        store: str | None = None,
        usage_log: str | os.PathLike[str] | None = None,
        prometheus_registry: CollectorRegistry | None = None,
        meter_provider: MeterProvider | None = None,
        tracer_provider: TracerProvider | None = None,
        on_call: Callable[[CallReport], object] | None = None,
        **sdk_options: Any,
    ) -> None:
        """
        Args:
            client: A client to wrap. Its auth, URL and HTTP client are kept.
            policy: A TOML file, a mapping of the same shape, or a `Policy`. Else that of `install()`, with its other
                keywords as defaults. Else `REASONING_GUARD_POLICY`.
            store: The URL where history and budgets are shared. Else `REASONING_GUARD_STORE`, else memory.
            usage_log: A file that gets one JSON line per call. Else `REASONING_GUARD_USAGE_LOG`.
            on_call: Gets each call's report.
            **sdk_options: Any keyword of `OpenAI()`.
        """
        guard_state = sdk_options.pop("_guard_state", None)
        if client is None:
            super().__init__(**sdk_options)
        else:
            self._copy_state(client.copy(**sdk_options) if sdk_options else client)
        options = GuardOptions(policy, store, usage_log, prometheus_registry, meter_provider, tracer_provider, on_call)
        if isinstance(client, Guarded) and policy is None:
            if not options.is_empty():
                raise TypeError("This client is already guarded. To guard it again, pass its policy too.")
            guard_state = client._selector, client._dispatcher
        if guard_state is None:
            check_sdk_contract(self._sdk_class)
            self._cache_platform()
            selector = GuardSelector(options)
            guard_state = selector, Dispatcher(selector.get_guard())
        self._selector: GuardSelector = guard_state[0]
        self._cached_dispatcher: Dispatcher = guard_state[1]
        self._request_templates = []
        self._dispatcher.get_host(self)

    @property
    def policy(self) -> Policy:
        """The policy in force."""
        return self._guard.policy

    def route(self, name: str) -> Self:
        """This client, with its calls on the route `name`. Cheap enough to call for every request."""
        return self._clone(route=check_route_name(name))

    def scope(self, *, max_usd: float | None = None, **tags: object) -> Self:
        """This client, with its calls in a scope that lies inside those of the context."""
        return self._clone(scopes=(*self._dispatcher.scopes, scope(max_usd=max_usd, **tags)))

    if not TYPE_CHECKING:  # a socket never passes through `request`

        @cached_property
        def responses(self):
            return intercept_sockets(super().responses, self._guard_socket)

        @cached_property
        def beta(self):
            beta = super().beta
            if hasattr(type(beta), "responses"):
                intercept_sockets(beta.responses, self._guard_socket)
            return beta

        @cached_property
        def realtime(self):
            return intercept_sockets(
                super().realtime, lambda *_: self._guard.telemetry.health.record_unguarded_call("realtime")
            )

    @property
    def _dispatcher(self) -> Dispatcher:
        if self._cached_dispatcher.guard is not (guard := self._selector.get_guard()):
            self._cached_dispatcher = self._cached_dispatcher._replace(guard=guard)
        return self._cached_dispatcher

    @property
    def _guard(self) -> Guard:
        return self._dispatcher.guard

    def _get_copy_options(self) -> dict[str, Any]:
        return {"_guard_state": (self._selector, self._dispatcher)}

    def _clone(self, **changes: Any) -> Self:
        clone = object.__new__(type(self))
        clone._copy_state(self)
        clone._cached_dispatcher = self._dispatcher._replace(**changes)
        return clone

    def _guard_socket(self, socket: Any, is_async: bool) -> None:
        self._dispatcher.guard_socket(socket, self._dispatcher.get_host(self), is_async=is_async)
