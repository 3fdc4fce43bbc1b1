"""Passes a stream's bytes through its transport, and continues with a retry's response in the same stream object."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from types import FrameType
from typing import Any

from reasoning_guard._lifecycle import OpenCalls, run_outside_finalizer
from reasoning_guard.client.drivers import run_flow, run_flow_async
from reasoning_guard.effects import Flow
from reasoning_guard.transports.stream import StreamTransport

# Every way to read a response goes through one of these, and so does every way to leave it.
_HOOKS = ("iter_bytes", "aiter_bytes", "close", "aclose")


class Relay(OpenCalls):
    """Replaces those methods on the HTTP response that the caller holds, until its call has ended.

    The two loops are the same, since one generator cannot be both sync and async.
    """

    def __init__(self, response: Any, transport: StreamTransport) -> None:
        super().__init__()
        self._response, self._transport, self._state = response, transport, transport.call.state
        self._response_class, self._context = type(response), copy_context()
        self._source = response
        """The response that is being read: the caller's, or a retry's."""
        self._is_reading = self._was_closed = self._is_unhooked = False
        self._state.is_idle = True
        vars(response).update(
            iter_bytes=self.iter_bytes, aiter_bytes=self.aiter_bytes, close=self.close, aclose=self.aclose
        )

    def iter_bytes(self, chunk_size: int | None = None) -> Iterator[bytes]:
        transport, state = self._transport, self._state
        self._start_reading()
        try:
            while True:
                try:
                    with closing(self._response_class.iter_bytes(self._source, chunk_size)) as chunks:
                        for chunk in chunks:
                            passed = transport.feed_chunk(chunk)
                            if transport.has_result:
                                run_flow(self._resume_call())
                                passed += transport.release_events()
                            if passed:
                                self._is_reading, state.is_idle = False, True
                                yield passed
                                self._is_reading, state.is_idle = True, False
                            if transport.should_close:
                                break
                except Exception as error:
                    transport.read_error = error
                self._response_class.close(self._source)
                if not self._switch_source(run_flow(self._resume_call())):
                    break
                state = transport.call.state  # a fallback is another call
        finally:
            self._unhook(sys.exception())
            if self._source is not self._response:
                self._response_class.close(self._source)
        if passed := transport.release_events():
            yield passed
        transport.raise_error()

    async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        transport, state = self._transport, self._state
        self._start_reading()
        try:
            while True:
                try:
                    async with aclosing(self._response_class.aiter_bytes(self._source, chunk_size)) as chunks:
                        async for chunk in chunks:
                            passed = transport.feed_chunk(chunk)
                            if transport.has_result:
                                await run_flow_async(self._resume_call())
                                passed += transport.release_events()
                            if passed:
                                self._is_reading, state.is_idle = False, True
                                yield passed
                                self._is_reading, state.is_idle = True, False
                            if transport.should_close:
                                break
                except Exception as error:
                    transport.read_error = error
                await self._response_class.aclose(self._source)
                if not self._switch_source(await run_flow_async(self._resume_call())):
                    break
                state = transport.call.state  # a fallback is another call
        finally:
            self._unhook(sys.exception())
            if self._source is not self._response:
                await self._response_class.aclose(self._source)
        if passed := transport.release_events():
            yield passed
        transport.raise_error()

    def close(self) -> None:
        self._record_close()
        self._response_class.close(self._source)

    async def aclose(self) -> None:
        self._record_close()
        await self._response_class.aclose(self._source)

    def abandon_calls(self) -> None:
        self._unhook(None)
        if not self._is_reading:  # left to the interpreter's last collection, closing it can crash
            with suppress(RuntimeError):  # an async response, which that collection leaves alone
                self._response_class.close(self._source)

    def dropped(self) -> None:
        self._unhook(GeneratorExit())

    def _resume_call(self) -> Flow[Any]:
        """A retry gets the context variables of its call, which the application's auth and hooks may read."""
        tokens = [variable.set(value) for variable, value in self._context.items()]
        try:
            return (yield from self._transport.resume_call())
        finally:
            with suppress(ValueError):  # a dropped coroutine is closed in another context
                for token in tokens:
                    token.var.reset(token)

    def _start_reading(self) -> None:
        self._is_reading, self._state.is_idle = True, False
        self._transport.start_reading(is_read_by_helper=_is_read_by_helper)

    def _switch_source(self, response: Any) -> bool:
        if response is not None:
            self._source = response.http
        return response is not None and not self._was_closed

    def _record_close(self) -> None:
        if not self._is_reading:  # otherwise the reader ends the call
            self._unhook(sys.exception())
        elif not _is_called_by_http_library():
            self._was_closed = True
            self._transport.mark_closed()

    def _unhook(self, error: BaseException | None) -> None:
        """End the call as abandoned, unless it has ended."""
        if self._is_unhooked:
            return
        self._is_unhooked = True
        for name in _HOOKS:
            vars(self._response).pop(name, None)
        if isinstance(error, GeneratorExit) and not self._transport.has_ended:
            run_outside_finalizer(self._transport.abandon_call)
        else:
            self._transport.abandon_call()


def _is_read_by_helper() -> bool:
    """`.stream()` sends the same request as `create`, so only the stack shows it."""
    frame: FrameType | None = sys._getframe(4)  # past this function, both `start_reading` and the hook
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(("openai.", "httpx", "contextlib")):
        if module.startswith("openai.lib.streaming"):
            return True
        frame = frame.f_back
    return False


def _is_called_by_http_library() -> bool:
    """It closes a response itself as it reads the last bytes, and nothing else tells that from the caller's close."""
    caller = sys._getframe(3)  # past this function, `_record_close` and the hook
    return str(caller.f_globals.get("__name__")).startswith("httpx")
