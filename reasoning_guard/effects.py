"""What a flow may ask of its driver. A flow is a generator, so sync and async calls share every step."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, Protocol


class Send(Protocol):
    """One request. It knows how to send itself, in either style."""

    def send_sync(self) -> Any: ...

    async def send_async(self) -> Any: ...


class Sleep(NamedTuple):
    seconds: float


class RunBlocking(NamedTuple):
    """Returns the function's result. An async driver runs it off the event loop."""

    function: Callable[[], Any]


class RunBridged(NamedTuple):
    """As `RunBlocking`, for a function that may meet async code. It gets a function that waits for an awaitable."""

    function: Callable[[Callable[[Awaitable[Any]], Any]], Any]


class RunCallback(NamedTuple):
    """Returns the result of a user's function, sync or async, or raises `TimeoutError`."""

    function: Callable[[], Any]
    timeout: float | None


class Executor(Protocol):
    """Runs flows concurrently."""

    def submit_flow(self, flow: Flow[Any]) -> None: ...

    def cancel_flows(self) -> None:
        """Cancel the flows that can be cancelled, without waiting for them to end."""


class WithExecutor(NamedTuple):
    """Returns the result of the flow that `main` creates.

    Flows that are still running then continue by themselves. If `main` raises, they are cancelled where possible.
    """

    main: Callable[[Executor], Flow[Any]]


class NextResult(NamedTuple):
    """Returns the result of whichever of the executor's flows ends next."""

    executor: Executor


class BackgroundJob(Protocol):
    """Work that no caller waits for."""

    connections: object
    """Those of its client, which must stay open until it ends."""
    max_connections: int

    def run_job(self, delay_s: float) -> Flow[None]: ...

    def abandon_job(self) -> None:
        """The program is exiting. It may be called from another thread."""


class Enqueue(NamedTuple):
    """Returns whether the background queue accepted the job."""

    job: BackgroundJob


type Effect = Send | Sleep | RunBlocking | RunBridged | RunCallback | WithExecutor | NextResult | Enqueue
type Flow[T] = Generator[Effect, Any, T]
