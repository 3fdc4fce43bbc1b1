"""Reads the SDK's errors into plain values, and builds the guard's errors as the SDK's own types."""

import copy
import math
import sys
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from traceback import walk_tb
from typing import Any

import httpx2
import openai

from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.effects import Flow
from reasoning_guard.errors import GuardError, TruncatedError, UnsupportedRequestError

_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")
_STEPS_BEFORE_SENDING = frozenset(
    {"_prepare_options", "_prepare_request", "wait_for_connection", "_connect"}
    | {"_wait_for_available_connection", "_create_connection"}
)
"""Functions of the SDK, of httpcore and of aiohttp. A request that was cancelled in one of them never left."""


class TruncatedCompletionError(TruncatedError, openai.LengthFinishReasonError):
    """Stands for the error of `chat.completions.parse`."""


class TruncatedRequestError(TruncatedError, openai.BadRequestError):
    """Stands for Chat's 400 on a spent cap. There is no body to parse, so `response` is the HTTP response."""


_TRUNCATED_ERRORS: dict[type[Exception], type[TruncatedError]] = {
    openai.LengthFinishReasonError: TruncatedCompletionError,
    openai.BadRequestError: TruncatedRequestError,
}


def build_truncated_error(
    message: str, response: object, sdk_error: BaseException | None, url: str = ""
) -> TruncatedError:
    """The `TruncatedError` that is also of the type the SDK raised, if it raised."""
    kind = next((ours for theirs, ours in _TRUNCATED_ERRORS.items() if isinstance(sdk_error, theirs)), TruncatedError)
    error = kind(message)
    error.__cause__ = sdk_error
    # Gateways treat any error whose `message` contains "rate limit" as a 429, whatever its status.
    message = message.replace("rate limit", "per-minute limit")
    vars(error).update(_build_status_attributes(message, "response_truncated", None, url))
    if response is not None:
        # Handlers of `APIStatusError` read these. They are not fields, so `model_dump` and `==` ignore them.
        vars(response).update(status_code=error.status_code, headers=error.response.headers, request=error.request)
        error.response = response
    if isinstance(sdk_error, openai.OpenAIError):
        vars(error).update(vars(sdk_error), message=message)
    if isinstance(sdk_error, openai.LengthFinishReasonError):
        sdk_error.completion.usage = getattr(response, "usage", None)  # which counts every attempt
    return error


def build_unsupported_error(message: str, param: str, url: str) -> UnsupportedRequestError:
    """The refusal, with the `param`, `body` and `response` of the 400 that it stands for."""
    error = UnsupportedRequestError(message)
    vars(error).update(_build_status_attributes(message, "unsupported_value", param, url))
    return error


def _build_status_attributes(message: str, code: str, param: str | None, url: str) -> dict[str, Any]:
    """The attributes of the SDK's error for a 400 that forbids a retry."""
    body = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    headers, request = {"x-should-retry": "false"}, httpx2.Request("POST", url.partition("?")[0])
    response = httpx2.Response(400, headers=headers, json={"error": body}, request=request)
    return vars(openai.BadRequestError(message, response=response, body=body))


def suppress_repeats[T](flow: Flow[T], body: object, *settings: Hashable) -> Flow[T]:
    """Run `flow`, unless the error being handled wraps a `TruncatedError` for the same `body` and `settings`.

    Some libraries convert each error to a type of their own and retry inside its handler, whatever its status.
    Every such retry would repeat the whole recovery. A handler of `TruncatedError` itself retries deliberately.
    """
    if (earlier := _find_wrapped_truncation()) and earlier._request_hash == hash((repr(body), settings)):
        repeated = copy.copy(earlier)  # raising `earlier` would unlink it from the error that is being handled
        repeated.add_note("reasoning-guard did not send an identical request from the handler of this error.")
        raise repeated
    try:
        return (yield from flow)
    except TruncatedError as error:
        error._request_hash = hash((repr(body), settings))
        raise


def _find_wrapped_truncation() -> TruncatedError | None:
    error, visited = sys.exception(), list[BaseException]()
    while error is not None and error not in visited:
        if isinstance(error, TruncatedError):
            return error if visited else None
        visited.append(error)
        error = error.__cause__ or error.__context__
    return None


def build_unretried_error(client: Any, error: BaseException) -> Exception:
    """What the SDK raises for an error of its HTTP library once it has no retries left."""
    if (response := getattr(error, "response", None)) is not None:
        return client._make_status_error_from_response(response)  # type: ignore[no-any-return]
    cause = _unwrap_error(error)
    kind = openai.APITimeoutError if isinstance(cause, httpx2.TimeoutException) else openai.APIConnectionError
    raised = kind(request=getattr(cause, "_request", None) or httpx2.Request("POST", ""))
    raised.__cause__ = cause
    return raised


def describe_failure(error: BaseException, elapsed_s: float) -> RequestFailure:
    """Takes the SDK's errors, and those of the HTTP library under it."""
    if isinstance(error, GuardError):  # from a guarded call inside an `api_key` function or a hook
        return RequestFailure(name=type(error).__name__, outcome="failed", error=error, elapsed_s=elapsed_s)
    response = getattr(error, "response", None)
    if hasattr(response, "status_code"):
        return _describe_status_error(error, response, elapsed_s)
    cause = error.__cause__ or error if isinstance(error, openai.APIConnectionError) else _unwrap_error(error)
    is_from_transport = type(cause).__module__.partition(".")[0] in ("httpx", "httpx2", "ssl", "anyio")
    # Any other exception, such as one from an `api_key` function, came before the request left.
    is_cancellation = not isinstance(error, Exception)
    may_have_left = is_from_transport or isinstance(error, openai.APIError)
    if is_cancellation:
        may_have_left = _STEPS_BEFORE_SENDING.isdisjoint(
            frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)
        )
    return RequestFailure(
        name=type(error).__name__,
        outcome="abandoned" if is_cancellation else "failed",
        error=error,
        elapsed_s=elapsed_s,
        is_final=is_cancellation,
        is_cancellation=is_cancellation,
        was_in_flight=may_have_left and type(cause).__name__ not in _NEVER_SENT,
        is_read_timeout=type(cause).__name__ in ("ReadTimeout", "APITimeoutError"),
    )


def _describe_status_error(error: BaseException, response: Any, elapsed_s: float) -> RequestFailure:
    body: object = ""
    with suppress(RuntimeError, ValueError):  # the error body of a stream is not read before a retry
        body = response.text
        body = response.json()
    return replace(
        RequestFailure.from_body(response.status_code, body),
        error=error,
        headers=response.headers,
        elapsed_s=elapsed_s,
        retry_after_s=_parse_retry_after_s(response.headers),
    )


def _parse_retry_after_s(headers: Any) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit_s):
                return seconds
    return None


def _unwrap_error(error: BaseException) -> BaseException:
    """The SDK wraps a failed read while it handles it."""
    inner = getattr(error, "error", None)
    return inner if isinstance(inner, BaseException) else error
