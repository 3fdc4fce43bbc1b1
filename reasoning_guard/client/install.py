"""Guards every OpenAI client of the process. This is the only code that changes the SDK itself."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self

from openai import AsyncOpenAI, OpenAI

from reasoning_guard.client.base import Guarded
from reasoning_guard.client.dispatch import Dispatcher
from reasoning_guard.client.drivers import get_task_queue, run_flow, run_flow_async, thread_queue
from reasoning_guard.client.installed import GuardOptions, InstalledGuard, get_setting, install_lock
from reasoning_guard.client.sdk.compat import check_sdk_contract, get_connections
from reasoning_guard.client.sdk.request import SdkArguments, intercept_retry
from reasoning_guard.errors import PolicyError
from reasoning_guard.policy.policy import PolicySource
from reasoning_guard.registry.hosts import normalize_address
from reasoning_guard.reports import CallReport
from reasoning_guard.telemetry.logs import logger

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

_metrics_servers = ExitStack()


class Installation:
    """The result of `install()`. As a context manager, it uninstalls the guard on exit."""

    _run_guard: ClassVar[InstalledGuard | None] = None
    """The guard of `run`, which applies whenever no other is installed."""

    def __init__(self, installed: InstalledGuard) -> None:
        self._installed = installed

    def uninstall(self) -> None:
        """Uninstall this guard, unless another has replaced it."""
        with install_lock:
            if InstalledGuard.current is self._installed:
                uninstall()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


class _SdkPatches:
    current: ClassVar[_SdkPatches | None] = None

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher: Dispatcher | None = dispatcher
        self._undo_stack = ExitStack()
        self._patch_method(OpenAI, "request", _wrap_request)
        self._patch_method(OpenAI, "_sleep_for_retry", _wrap_sleep)
        self._patch_method(AsyncOpenAI, "request", _wrap_request_async)
        self._patch_method(AsyncOpenAI, "_sleep_for_retry", _wrap_sleep_async)
        self._patch_method(OpenAI, "close", _wrap_close)
        self._patch_method(AsyncOpenAI, "close", _wrap_close_async)
        # Some frameworks open their own socket, with no SDK client in between.
        for module, wrap in (("sync", _wrap_handshake), ("asyncio", _wrap_handshake_async)):
            with suppress(ImportError):
                self._patch_method(import_module(f"websockets.{module}.client").ClientConnection, "handshake", wrap)

    def get_dispatcher(self, client: object) -> Dispatcher | None:
        return None if isinstance(client, Guarded) else self.dispatcher

    def remove_patches(self) -> None:
        self.dispatcher = None
        self._undo_stack.close()

    def _patch_method(self, owner: type, name: str, wrap: Callable[[_SdkPatches, Any], Any]) -> None:
        own_method = vars(owner).get(name)

        def call_original(instance: Any, *args: Any, **options: Any) -> Any:
            # Looked up on each call, so that a later patch of a base class still runs.
            method = own_method.__get__(instance) if own_method else getattr(super(owner, instance), name)
            return method(*args, **options)

        wrapper = wraps(getattr(owner, name))(wrap(self, call_original))
        setattr(owner, name, wrapper)

        @self._undo_stack.callback
        def remove_patch() -> None:
            if vars(owner).get(name) is wrapper:  # beneath another library's patch it stays, and passes calls through
                setattr(owner, name, own_method) if own_method else delattr(owner, name)


def install(
    *,
    policy: PolicySource | None = None,
    store: str | None = None,
    usage_log: str | os.PathLike[str] | None = None,
    metrics_port: int | None = None,
    metrics_host: str | None = None,
    prometheus_registry: CollectorRegistry | None = None,
    meter_provider: MeterProvider | None = None,
    tracer_provider: TracerProvider | None = None,
    on_call: Callable[[CallReport], object] | None = None,
) -> Installation:
    """Guard the calls of every OpenAI client in this process, including clients that already exist.

    It replaces an earlier installation, but not the policy of `run`. The keywords are those of `GuardedClient`, and:

    Args:
        metrics_port: The port on which to serve Prometheus metrics. Defaults to `REASONING_GUARD_METRICS_PORT`.
        metrics_host: The address that it listens on. Defaults to `REASONING_GUARD_METRICS_HOST`, or loopback.
    """
    check_sdk_contract(OpenAI)
    options = GuardOptions(policy, store, usage_log, prometheus_registry, meter_provider, tracer_provider, on_call)
    if get_setting("RUN"):
        install_for_run()
        options = _apply_run_policy(options)
    installed = InstalledGuard(options)
    with install_lock:
        _set_installed_guard(installed)
        if port := metrics_port or get_setting("METRICS_PORT"):
            _metrics_servers.callback(_serve_metrics(port, metrics_host, prometheus_registry))
    return Installation(installed)


def uninstall() -> None:
    """Undo `install`. Calls in flight stay guarded, and under `run` the command's guard stays installed."""
    with install_lock:
        _set_installed_guard(Installation._run_guard)


def install_for_run() -> None:
    """Install the guard that the environment describes, once."""
    with install_lock:
        if Installation._run_guard is None:
            check_sdk_contract(OpenAI)
            Installation._run_guard = InstalledGuard(GuardOptions())
            _set_installed_guard(Installation._run_guard)


def _apply_run_policy(options: GuardOptions) -> GuardOptions:
    """The policy of `run`, and the store that holds its budgets, take precedence over the program's."""
    assert Installation._run_guard is not None
    run_options, own_options = Installation._run_guard.options, options.resolve_settings()
    if run_options.policy is None:
        return options
    for name in ("policy", "store"):
        if getattr(run_options, name) not in (None, getattr(own_options, name)):
            logger.warning("install() ignored its %s, since reasoning-guard run was given --%s.", name, name)
    return options._replace(policy=run_options.policy, store=run_options.store or options.store)


def _set_installed_guard(installed: InstalledGuard | None) -> None:
    """The patches stay while one guard replaces another, so that no call passes unguarded in between."""
    _metrics_servers.close()
    InstalledGuard.current, patches = installed, _SdkPatches.current
    if installed and patches:
        patches.dispatcher = Dispatcher(installed.guard)
    elif installed:
        _SdkPatches.current = _SdkPatches(Dispatcher(installed.guard))
    elif patches:
        patches.remove_patches()
        _SdkPatches.current = None


def _serve_metrics(port: int | str, host: str | None, registry: CollectorRegistry | None) -> Callable[[], None]:
    from prometheus_client import REGISTRY, start_http_server

    host = host or get_setting("METRICS_HOST") or "127.0.0.1"
    try:
        server, _ = start_http_server(int(port), host, registry or REGISTRY)
    except (OSError, ValueError, OverflowError) as error:
        raise PolicyError(f"The guard is installed, but metrics cannot be served on {host}:{port}: {error}") from None

    def stop_server() -> None:
        server.shutdown()
        server.server_close()

    return stop_server


def _wrap_request(patches: _SdkPatches, original: Any) -> Any:
    def request(client: Any, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        dispatcher = patches.get_dispatcher(client)
        arguments = SdkArguments(client, cast_to, options, stream, stream_cls)
        if dispatcher and (flow := dispatcher.select_flow(original, arguments)):
            return run_flow(flow)
        return original(client, cast_to, options, stream=stream, stream_cls=stream_cls)

    return request


def _wrap_request_async(patches: _SdkPatches, original: Any) -> Any:
    async def request(client: Any, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        dispatcher = patches.get_dispatcher(client)
        arguments = SdkArguments(client, cast_to, options, stream, stream_cls)
        if dispatcher and (flow := dispatcher.select_flow(original, arguments)):
            return await run_flow_async(flow)
        return await original(client, cast_to, options, stream=stream, stream_cls=stream_cls)

    return request


def _wrap_sleep(patches: _SdkPatches, original: Any) -> Any:
    def sleep(client: Any, **arguments: Any) -> None:
        with intercept_retry() if patches.get_dispatcher(client) else nullcontext():
            original(client, **arguments)

    return sleep


def _wrap_sleep_async(patches: _SdkPatches, original: Any) -> Any:
    async def sleep(client: Any, **arguments: Any) -> None:
        with intercept_retry() if patches.get_dispatcher(client) else nullcontext():
            await original(client, **arguments)

    return sleep


def _wrap_close(_: _SdkPatches, original: Any) -> Any:
    def close(client: Any) -> None:
        if not thread_queue.defer_close(get_connections(client), partial(original, client)):
            original(client)

    return close


def _wrap_close_async(_: _SdkPatches, original: Any) -> Any:
    async def close(client: Any) -> None:
        if not get_task_queue().defer_close(get_connections(client), partial(original, client)):
            await original(client)

    return close


def _wrap_handshake(patches: _SdkPatches, original: Any) -> Any:
    def handshake(socket: Any, *args: Any, **options: Any) -> None:
        original(socket, *args, **options)
        _guard_socket(patches, socket, is_async=False)

    return handshake


def _wrap_handshake_async(patches: _SdkPatches, original: Any) -> Any:
    async def handshake(socket: Any, *args: Any, **options: Any) -> None:
        await original(socket, *args, **options)
        _guard_socket(patches, socket, is_async=True)

    return handshake


def _guard_socket(patches: _SdkPatches, socket: Any, *, is_async: bool) -> None:
    if (dispatcher := patches.dispatcher) is None:
        return
    base, _, endpoint = socket.request.path.partition("?")[0].rstrip("/").rpartition("/")
    if endpoint == "responses":
        dispatcher.guard_socket(
            socket, normalize_address(f"https://{socket.request.headers['Host']}{base}"), is_async=is_async
        )
    elif endpoint == "realtime":
        dispatcher.guard.telemetry.health.record_unguarded_call(endpoint)
