"""Puts a conversation between a `websockets` connection and whoever reads and writes it."""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from traceback import walk_stack
from typing import Any

from reasoning_guard._lifecycle import OpenCalls
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.client.drivers import run_flow, run_flow_async
from reasoning_guard.client.sdk.errors import build_unsupported_error, describe_failure
from reasoning_guard.errors import GuardError
from reasoning_guard.transports.http import check_failure
from reasoning_guard.transports.websocket import CreateCall, Message, SocketCalls, build_error_event

_SESSION = "openai.lib.responses_websocket._session"
_HOOKS = ("send", "recv", "close")
_DRAIN_DELAY_S = 0.1
"""Lets a reader take what had arrived before the connection was lost."""


class _Write:
    """An effect. Its result is the failure, if the message could not be written."""

    def __init__(self, write: Callable[[str], Any], message: str) -> None:
        self._write, self._message = write, message

    def send_sync(self) -> RequestFailure | None:
        try:
            self._write(self._message)
        except BaseException as error:
            return describe_failure(error, 0)
        return None

    async def send_async(self) -> RequestFailure | None:
        try:
            await self._write(self._message)
        except BaseException as error:
            return describe_failure(error, 0)
        return None


class _Tap(OpenCalls):
    """Stands in for three methods on the connection itself, so that its owner's type checks still hold."""

    def __init__(self, socket: Any, create_call: CreateCall) -> None:
        super().__init__()
        plain, build_refusal = type(socket), partial(build_unsupported_error, url="/responses")
        self._write, self._read, self._close = (partial(getattr(plain, name), socket) for name in _HOOKS)
        self._calls = SocketCalls(
            create_call, partial(_Write, self._write), partial(check_failure, build_refusal=build_refusal)
        )
        self._ready: deque[Message] = deque()
        """Messages for the reader that did not come from the socket just now."""
        vars(socket).update({name: getattr(self, name) for name in _HOOKS})

    def abandon_calls(self) -> None:
        self._calls.close_calls("abandoned")

    def _report_refusal(self, error: GuardError, message: object) -> None:
        frames = {frame.f_globals.get("__name__"): frame for frame, _ in islice(walk_stack(sys._getframe()), 6)}
        if "openai._send_queue" in frames:  # the SDK would swallow the error, and drop the rest of its queue
            self._ready.append(build_error_event(error, message))
            return
        lane = getattr(frames[_SESSION].f_locals.get("self"), "_state", None) if _SESSION in frames else None
        if lane is not None and lane.pending_buffer_ids is not None:  # it has been marked as waiting for a response
            lane.in_flight, lane.awaiting_terminal, lane.pending_buffer_ids = False, False, None
        raise error

    def _record_disconnect(self, error: Exception) -> None:
        if type(error).__name__.startswith("ConnectionClosed"):
            self._calls.close_calls("failed", type(error).__name__)

    def _pop_ready(self, decode: bool | None) -> Message:
        message = self._ready.popleft()
        return message.encode() if decode is False and isinstance(message, str) else message


class SyncTap(_Tap):
    def send(self, message: Any, *args: Any, **options: Any) -> None:
        try:
            if not run_flow(self._calls.send_message(message)):
                self._write(message, *args, **options)
        except GuardError as error:
            self._report_refusal(error, message)

    def recv(self, *args: Any, **options: Any) -> Message:
        while not self._ready:
            try:
                message: Message = self._read(*args, **options)
            except Exception as error:
                self._record_disconnect(error)
                raise
            if self._calls.is_plain_delta(message):
                return message
            if (passed := run_flow(self._calls.receive_message(message))) is not None:
                return passed
        return self._pop_ready(options.get("decode"))

    def close(self, *args: Any, **options: Any) -> None:
        self.abandon_calls()
        self._close(*args, **options)


class AsyncTap(_Tap):
    def __init__(self, socket: Any, create_call: CreateCall) -> None:
        super().__init__(socket, create_call)
        with suppress(AttributeError):  # an owner that aborts the transport calls neither `close` nor `recv` again
            socket.connection_lost_waiter.add_done_callback(lambda _: self._end_if_aborted(socket))

    async def send(self, message: Any, *args: Any, **options: Any) -> None:
        try:
            if not await run_flow_async(self._calls.send_message(message)):
                await self._write(message, *args, **options)
        except GuardError as error:
            self._report_refusal(error, message)

    async def recv(self, *args: Any, **options: Any) -> Message:
        while not self._ready:
            try:
                message: Message = await self._read(*args, **options)
            except Exception as error:
                self._record_disconnect(error)
                raise
            if self._calls.is_plain_delta(message):
                return message
            self._ready.append(message)  # cancelling `recv` must lose nothing
            if (passed := await run_flow_async(self._calls.receive_message(message))) is None:
                self._ready.pop()
            else:
                self._ready[-1] = passed
        return self._pop_ready(options.get("decode"))

    async def close(self, *args: Any, **options: Any) -> None:
        self.abandon_calls()
        await self._close(*args, **options)

    def _end_if_aborted(self, socket: Any) -> None:
        if not socket.protocol.close_rcvd:
            socket.loop.call_later(_DRAIN_DELAY_S, self.abandon_calls)
