"""`run_batch` for both clients. The batch itself is blocking code, which the async client runs in a thread."""

import io
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import anyio
import anyio.from_thread
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from reasoning_guard.apis.wire import Json, as_objects
from reasoning_guard.batches.lines import BatchLines
from reasoning_guard.batches.orphans import settle_orphans
from reasoning_guard.batches.parts import METADATA_KEY
from reasoning_guard.batches.results import Batch, BatchProgress
from reasoning_guard.batches.runner import BatchRunner, open_batch
from reasoning_guard.budgets.scopes import get_active_scopes
from reasoning_guard.client.batch_schema import find_schema_error
from reasoning_guard.client.drivers import run_in_thread
from reasoning_guard.context import find_current_route
from reasoning_guard.telemetry.logs import logger

OnProgress = Callable[[BatchProgress], object] | None


class SdkServer:
    def __init__(self, client: Any) -> None:
        self._client = client

    def upload_file(self, path: Path, filename: str) -> str:
        # Given a path, the SDK would read all of it into memory.
        with io.FileIO(path) as file:
            return str(self._call_sdk(self._client.files.create, file=(filename, file), purpose="batch").id)

    def create_batch(self, file_id: str, url: str, name: str) -> Json:
        create = self._client.with_options(max_retries=0).batches.create
        options = {"endpoint": url, "completion_window": "24h", "metadata": {METADATA_KEY: name}}
        return _to_json(self._call_sdk(create, input_file_id=file_id, **options))

    def list_newest_batches(self) -> Iterator[Json]:
        after: dict[str, str] = {}
        while batches := as_objects(
            (page := _to_json(self._call_sdk(self._client.batches.list, limit=100, **after))).get("data")
        ):
            yield from batches
            if not page.get("has_more"):
                return
            after = {"after": batches[-1]["id"]}

    def retrieve_batch(self, batch_id: str) -> Json:
        return _to_json(self._call_sdk(self._client.batches.retrieve, batch_id))

    def download_file(self, file_id: str, path: Path) -> None:
        with self._client.files.with_streaming_response.content(file_id) as response:
            response.stream_to_file(path)

    def find_uploads(self, filename: str) -> list[str]:
        files = as_objects(_to_json(self._call_sdk(self._client.files.list, purpose="batch")).get("data"))
        return [file["id"] for file in files if file.get("filename") == filename]

    def delete_file(self, file_id: str) -> None:
        self._call_sdk(self._client.files.delete, file_id)

    def _call_sdk(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return method(*args, **options)


class AsyncSdkServer(SdkServer):
    """Used from a worker thread. Its requests run on the event loop."""

    def download_file(self, file_id: str, path: Path) -> None:
        async def download() -> None:
            async with self._client.files.with_streaming_response.content(file_id) as response:
                await response.stream_to_file(path)

        anyio.from_thread.run(download)

    def _call_sdk(self, method: Callable[..., Awaitable[Any]], *args: Any, **options: Any) -> Any:
        async def call() -> Any:
            return await method(*args, **options)

        return anyio.from_thread.run(call)


def run_batch(
    client: Any,
    lines: BatchLines | None,
    directory: str | os.PathLike[str],
    wait: bool,
    poll_seconds: float,
    on_progress: OnProgress,
) -> Batch:
    with _open_batch(client, SdkServer(client), lines, directory) as runner:
        while (batch := _advance_batch(runner, wait, on_progress)) is None:
            time.sleep(poll_seconds)
        return batch


async def run_batch_async(
    client: Any,
    lines: BatchLines | None,
    directory: str | os.PathLike[str],
    wait: bool,
    poll_seconds: float,
    on_progress: OnProgress,
) -> Batch:
    stack, lock = ExitStack(), threading.Lock()

    async def run_step[T](step: Callable[..., T], *args: object) -> T:
        def run_locked() -> T:
            with lock:
                return step(*args)

        return await run_in_thread(run_locked)

    try:
        runner = await run_step(stack.enter_context, _open_batch(client, AsyncSdkServer(client), lines, directory))
        while (batch := await run_step(_advance_batch, runner, wait, on_progress)) is None:
            await anyio.sleep(poll_seconds)
        return batch
    finally:
        # A cancelled task leaves its thread running, and another runner must not repeat what that is sending.
        with anyio.CancelScope(shield=True):
            await run_step(stack.close)


def settle_batches(client: Any) -> dict[str, float]:
    guard, server = client._dispatcher.guard, SdkServer(client)
    guard.read_files()
    return settle_orphans(guard, server, server.list_newest_batches())


def _open_batch(
    client: Any, server: SdkServer, lines: BatchLines | None, directory: str | os.PathLike[str]
) -> AbstractContextManager[BatchRunner]:
    dispatcher = client._dispatcher
    route = dispatcher.route or find_current_route()
    host, scopes = dispatcher.get_host(client), get_active_scopes(dispatcher.scopes)
    return open_batch(
        Path(directory), dispatcher.guard, server, lines, find_schema_error, route=route, host=host, scopes=scopes
    )


def _advance_batch(runner: BatchRunner, wait: bool, on_progress: OnProgress) -> Batch | None:
    """Return `None` if the caller must poll again."""
    done = runner.advance(will_poll=wait)
    progress = runner.get_progress(done=done)
    logger.info("batch: %s", progress)
    if on_progress:
        on_progress(progress)
    return runner.build_batch(_to_model, done=done) if done or not wait else None


def _to_json(model: Any) -> Json:
    data: Json = model.to_dict(warnings=False)
    return data


def _to_model(api: str, body: Json) -> Any:
    return (ChatCompletion if api == "chat" else Response).construct(**body)
