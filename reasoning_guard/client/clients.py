"""The two clients. Each is the SDK's own, with `request` overridden."""

import os
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, cast

import anyio
from openai import AsyncOpenAI, OpenAI

from reasoning_guard.client.base import Guarded
from reasoning_guard.client.dispatch import SelectionRequest
from reasoning_guard.client.drivers import get_task_queue, run_flow, run_flow_async, run_in_thread, thread_queue
from reasoning_guard.client.sdk.compat import get_connections
from reasoning_guard.client.sdk.request import SdkArguments, intercept_retry
from reasoning_guard.client.selecting import SelectionMethods, get_sdk_method
from reasoning_guard.guard.jobs import POLL_S
lazy from reasoning_guard.batches.lines import BatchLines
lazy from reasoning_guard.batches.results import Batch, BatchProgress
lazy from reasoning_guard.budgets.control import BudgetBalance
lazy from reasoning_guard.client.batches import run_batch, run_batch_async
lazy from reasoning_guard.client.budgets import Budgets
lazy from reasoning_guard.sampling.selection import Selection
lazy from reasoning_guard.sampling.settings import Strategy

_SHADOW_POLL_S = 0.002


class GuardedClient(Guarded, SelectionMethods["Selection"], OpenAI):
    """An `OpenAI` client whose Responses and Chat Completions calls are checked, sized, recovered and counted."""

    _sdk_class = OpenAI

    if not TYPE_CHECKING:

        def request(self, cast_to, options, *, stream=False, stream_cls=None):
            request = super(GuardedClient, type(self)).request
            flow = self._dispatcher.select_flow(request, SdkArguments(self, cast_to, options, stream, stream_cls))
            return run_flow(flow) if flow else request(self, cast_to, options, stream=stream, stream_cls=stream_cls)

    @property
    def budgets(self) -> Budgets[BudgetBalance]:
        return Budgets(self._guard, lambda apply: apply())

    def run_batch(
        self,
        lines: BatchLines | None = None,
        *,
        folder: str | os.PathLike[str],
        wait: bool = True,
        poll_seconds: float = 60,
        on_progress: Callable[[BatchProgress], object] | None = None,
    ) -> Batch:
        """Checks, sizes, reserves and sends the Batch API's own lines, and collects their results.

        Args:
            lines: A JSONL file, or an iterable of the same objects. It can be left out to resume.
            folder: Holds the batch, its prompts and responses included. The same call resumes from it after a kill.
            wait: If false, it does what can be done now and returns.
        """
        return run_batch(self._clone(runs_batch=True), lines, folder, wait, poll_seconds, on_progress)

    def _sleep_for_retry(self, **arguments: Any) -> None:
        with intercept_retry():
            super()._sleep_for_retry(**arguments)

    def close(self) -> None:
        """Also waits for the pending samples of votes, and writes what this worker learned and spent to the store."""
        while self._guard.pending_samples.are_running:
            time.sleep(POLL_S)
        self._guard.store.flush()
        if not thread_queue.defer_close(get_connections(self), super().close):
            super().close()

    def wait_for_shadows(self) -> None:
        """Waits for those that the process has queued so far. A script that ends sooner abandons them."""
        jobs = thread_queue.jobs
        while jobs & thread_queue.jobs:
            time.sleep(_SHADOW_POLL_S)
        self._guard.store.flush()

    def _select(self, strategy: Strategy, options: dict[str, Any], request: dict[str, Any]) -> Selection:
        client = self._clone(selection_request=(selection_request := SelectionRequest(strategy, options)))
        get_sdk_method(client, request)(**request)
        return cast(Selection, selection_request.selection)


class AsyncGuardedClient(Guarded, SelectionMethods[Coroutine[Any, Any, "Selection"]], AsyncOpenAI):
    """`GuardedClient` over `AsyncOpenAI`."""

    _sdk_class = AsyncOpenAI

    if not TYPE_CHECKING:

        async def request(self, cast_to, options, *, stream=False, stream_cls=None):
            request = super(AsyncGuardedClient, type(self)).request
            flow = self._dispatcher.select_flow(request, SdkArguments(self, cast_to, options, stream, stream_cls))
            return await (
                run_flow_async(flow) if flow else request(self, cast_to, options, stream=stream, stream_cls=stream_cls)
            )

    @property
    def budgets(self) -> Budgets[Coroutine[Any, Any, BudgetBalance]]:
        return Budgets(self._guard, run_in_thread)

    async def run_batch(
        self,
        lines: BatchLines | None = None,
        *,
        folder: str | os.PathLike[str],
        wait: bool = True,
        poll_seconds: float = 60,
        on_progress: Callable[[BatchProgress], object] | None = None,
    ) -> Batch:
        """As `GuardedClient.run_batch`. Its files are read and written in a thread."""
        return await run_batch_async(self._clone(runs_batch=True), lines, folder, wait, poll_seconds, on_progress)

    async def _sleep_for_retry(self, **arguments: Any) -> None:
        with intercept_retry():
            await super()._sleep_for_retry(**arguments)

    async def close(self) -> None:
        """Also waits for the pending samples of votes, and writes what this worker learned and spent to the store."""
        try:
            while self._guard.pending_samples.are_running:
                await anyio.sleep(POLL_S)
            if self._guard.store.is_shared:
                await run_in_thread(self._guard.store.flush)
        finally:
            if not get_task_queue().defer_close(get_connections(self), super().close):
                await super().close()

    async def wait_for_shadows(self) -> None:
        """Waits for those that this event loop has queued so far. A loop that ends sooner abandons them."""
        jobs = get_task_queue().jobs
        while jobs & get_task_queue().jobs:
            await anyio.sleep(_SHADOW_POLL_S)
        if self._guard.store.is_shared:
            await run_in_thread(self._guard.store.flush)

    async def _select(self, strategy: Strategy, options: dict[str, Any], request: dict[str, Any]) -> Selection:
        client = self._clone(selection_request=(selection_request := SelectionRequest(strategy, options)))
        await get_sdk_method(client, request)(**request)
        return cast(Selection, selection_request.selection)
