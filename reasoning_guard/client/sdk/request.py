"""Sends one request through the SDK, collects the retries that the SDK makes, and wraps its response."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import openai
import pydantic
lazy from openai.types.chat import ChatCompletion

from reasoning_guard.apis.wire import Json, decode_object
from reasoning_guard.call.failures import RequestFailure, SdkRetry
from reasoning_guard.client.sdk.errors import build_unretried_error, describe_failure
from reasoning_guard.client.sdk.relay import Relay
from reasoning_guard.reports import CallReport, attach_report
from reasoning_guard.transports.stream import StreamTransport

_UNPARSED = object()
_MODEL_METACLASS = type(openai.BaseModel)


class SdkArguments(NamedTuple):
    """The arguments of the SDK's `request`."""

    client: Any
    cast_to: Any
    options: Any
    is_stream: bool
    stream_cls: Any


type _Result = tuple[list[RequestFailure], SdkResponse | None]


class SdkRequest:
    """An effect. Its result is the failures, in order, and then the response if there was one."""

    _sent_at: float | None
    """`None` while the SDK backs off."""

    def __init__(
        self,
        request: Callable[..., Any],
        sent: SdkArguments,
        original: SdkArguments,
        decide_retry: Callable[[RequestFailure], SdkRetry] | None,
        accepted: list[Any],
        *,
        is_unread: bool,
    ) -> None:
        """`accepted` gets the call's first HTTP request that succeeds.

        `is_unread` is for `with_streaming_response`, which leaves even a whole body to be read later.
        """
        self._request, self._sent, self._original, self._accepted = request, sent, original, accepted
        self.decide_retry, self._is_unread = decide_retry, is_unread
        self._failures: list[RequestFailure] = []

    def send_sync(self) -> _Result:
        client, cast_to, options, is_stream, stream_cls = self._sent
        self._sent_at, token = time.perf_counter(), _in_flight.set(in_flight := [self])
        try:
            result = self._request(client, cast_to, options, stream=is_stream, stream_cls=stream_cls)
            response = SdkResponse(self._original, result)
            if self._is_unread:
                response.http.read()
        except BaseException as error:
            return self._add_failure(error), None
        finally:
            _in_flight.reset(token)
            in_flight.clear()
        return self._add_response(response, self._sent_at)

    async def send_async(self) -> _Result:
        client, cast_to, options, is_stream, stream_cls = self._sent
        self._sent_at, token = time.perf_counter(), _in_flight.set(in_flight := [self])
        try:
            result = await self._request(client, cast_to, options, stream=is_stream, stream_cls=stream_cls)
            response = SdkResponse(self._original, result)
            if self._is_unread:
                await response.http.aread()
        except BaseException as error:
            return self._add_failure(error), None
        finally:
            _in_flight.reset(token)
            in_flight.clear()
        return self._add_response(response, self._sent_at)

    @contextmanager
    def intercept_backoff(
        self, error: BaseException, decide_retry: Callable[[RequestFailure], SdkRetry]
    ) -> Iterator[None]:
        failure = describe_failure(error, time.perf_counter() - (self._sent_at or 0))
        if (decision := decide_retry(failure)) != "forbid":
            self._failures.append(failure)
            self._sent_at, failed_at = None, time.monotonic()
            yield
            now = time.monotonic()
            self._failures[-1] = replace(failure, sdk_retry=decision, backoff_s=now - failed_at, resent_at=now)
        if decision == "allow":
            self._sent_at = time.perf_counter()
            return
        raised = build_unretried_error(self._sent.client, error)
        raise raised from raised.__cause__

    def _add_response(self, response: SdkResponse, sent_at: float) -> _Result:
        response.elapsed_s = time.perf_counter() - sent_at
        if not self._accepted:
            self._accepted.append((response.http.history or [response.http])[0].request)
        return self._failures, response

    def _add_failure(self, error: BaseException) -> list[RequestFailure]:
        failures = self._failures
        if self._sent_at is not None:
            return [*failures, describe_failure(error, time.perf_counter() - self._sent_at)]
        # The request that the SDK was about to retry is the last, and `error` ended its backoff.
        is_cancellation = not isinstance(error, Exception)
        return [
            *failures[:-1],
            replace(failures[-1], error=error, is_final=is_cancellation, is_cancellation=is_cancellation),
        ]


_in_flight: ContextVar[Sequence[SdkRequest]] = ContextVar("reasoning_guard_in_flight", default=())
"""Emptied after the request, since a connection that was opened meanwhile keeps a copy of the context alive."""


@contextmanager
def intercept_retry() -> Iterator[None]:
    """Wraps the SDK's backoff, which it starts while it handles the failure."""
    request, error = next(iter(_in_flight.get()), None), sys.exception()
    if request is None or request.decide_retry is None or error is None:
        yield
    else:
        with request.intercept_backoff(error, request.decide_retry):
            yield


class SdkResponse:
    elapsed_s = 0.0
    _model = _UNPARSED
    _data: Json | None = None

    def __init__(self, arguments: SdkArguments, result: Any) -> None:
        self._arguments, self._result = arguments, result
        is_stream = arguments.is_stream and isinstance(result, (openai.Stream, openai.AsyncStream))
        self.http = result.response if is_stream else getattr(result, "http_response", result)
        # Each lookup in the library's own class scans every header.
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self.http.headers.raw
        }

    def read_json(self) -> Json:
        self._data = decode_object(self.http.content)
        return self._data

    def replace_json(self, data: Json) -> None:
        self._data, self.http._content = data, json.dumps(data).encode()
        self._model = _UNPARSED
        vars(self.http).pop("_text", None)
        self.http.headers["content-length"] = str(len(self.http.content))

    def parse_model(self) -> Any:
        if self._model is _UNPARSED:
            client, cast_to, options, _, _ = self._arguments
            if self._data and self._result is self.http and type(cast_to) is _MODEL_METACLASS:  # it is decoded once
                model = _build_model(client, cast_to, self._data, self.http)
                self._model = options.post_parser(model) if callable(options.post_parser) else model
                if isinstance(self._model, openai.BaseModel):
                    self._model._request_id = self.headers.get("x-request-id")
            else:  # the body has been read, so the sync parser serves async clients too
                self._model = openai.APIResponse(
                    raw=self.http, cast_to=cast_to, client=client, stream=False, stream_cls=None, options=options
                ).parse()
        return self._model

    def get_structured_output(self) -> Any:
        model = self.parse_model()
        return model.output_parsed if hasattr(model, "output_parsed") else model.choices[0].message.parsed

    def build_result(self, report: CallReport | None) -> Any:
        if self._result is self.http:
            model = self.parse_model()
            if report:
                attach_report(model, report)
            return model
        if report:
            attach_report(self.http, report)
            vars(self._result._options)["post_parser"] = wrap_parser(self._arguments.options.post_parser, report)
        return self._result

    def build_stream(self, transport: StreamTransport) -> Any:
        attach_report(self.http, transport.get_report)
        Relay(self.http, transport)
        return self._result


def _build_model(client: Any, cast_to: Any, data: Json, response: Any) -> Any:
    """A body that matches its schema exactly validates to the value that the SDK constructs, and much faster.

    OpenAI's own Chat Completions do. Its Responses never do.
    """
    if data.get("object") == "chat.completion" and cast_to is ChatCompletion:
        try:
            return ChatCompletion.model_validate(data, strict=True, extra="forbid")
        except pydantic.ValidationError:
            pass
    return client._process_response_data(data=data.copy(), cast_to=cast_to, response=response)


def wrap_parser(parser: Any, report: CallReport) -> Callable[[Any], Any]:
    def parse_and_attach(model: Any) -> Any:
        model = parser(model) if callable(parser) else model
        attach_report(model, report)
        return model

    return parse_and_attach
