"""One call of the SDK, held at its `request` method. It can be sent any number of times, each with its own body."""

import copy
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, get_origin

import httpx2
import openai
import pydantic
from openai._response import BaseAPIResponse
from openai._retry import rate_limit_deadline
lazy from openai.types.chat import ChatCompletion
lazy from openai.types.responses import Response

from reasoning_guard.apis import CHAT
from reasoning_guard.apis.base import Api
from reasoning_guard.apis.wire import Json, as_objects
from reasoning_guard.budgets.scopes import Scopes
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.failures import RequestFailure, SdkRetry
from reasoning_guard.client.sdk.compat import get_connections, get_pool_size
from reasoning_guard.client.sdk.credentials import ResolveCredentials
from reasoning_guard.client.sdk.errors import build_truncated_error, build_unsupported_error
from reasoning_guard.client.sdk.request import SdkArguments, SdkRequest
from reasoning_guard.conversations.conversation import Conversation
lazy from reasoning_guard.client.sdk.internal_stream import read_stream, read_stream_async
lazy from reasoning_guard.client.sdk.sample_requests import SampleRequests
lazy from reasoning_guard.transports.collector import StreamCollector

_ABSENT = (openai.NotGiven, openai.Omit)
_RAW_HEADER = "X-Stainless-Raw-Response"
_KEY_HEADERS = ("Authorization", "api-key")
_CREDENTIAL_HEADERS = ("authorization", "api-key", "openai-organization", "openai-project")


class SdkSender:
    conversation: Conversation | None = None
    _sample_requests: SampleRequests | None = None
    _has_resolved_keys = False

    def __init__(self, request: Callable[..., Any], arguments: SdkArguments, api: Api, scopes: Scopes = ()) -> None:
        """`request` is the SDK's own unbound method of that name."""
        client, cast_to, options = arguments.client, arguments.cast_to, arguments.options
        self._request, self._arguments, self._send_count = request, arguments, itertools.count()
        # The application may give its client another key or URL before a retry or a shadow is sent.
        self._client_state = client.__dict__.copy()
        self._accepted: list[httpx2.Request] = []
        self._outlives_caller = arguments.is_stream
        self.api, self.scopes, self.parses_output = api, scopes, callable(options.post_parser)
        self.body = self._original_body = _merge_extra_body(options) if options.extra_json else options.json_data or {}
        self.account = _hash_account(client, options)
        self._timeouts = timeouts = client.timeout if isinstance(options.timeout, openai.NotGiven) else options.timeout
        max_retries = options.get_max_retries(client.max_retries)
        timeout_s = getattr(timeouts, "read", timeouts)
        self.options = CallOptions(arguments.is_stream, timeout_s, max_retries, rate_limit_deadline.get())
        self._is_raw = (
            _RAW_HEADER in (options.headers or ())
            or _RAW_HEADER in client._custom_headers
            or BaseAPIResponse in getattr(cast_to if isinstance(cast_to, type) else get_origin(cast_to), "__mro__", ())
        )
        """Whether the SDK wraps the HTTP response, and leaves parsing to the caller."""

    @property
    def connections(self) -> object:
        return get_connections(self._arguments.client)

    @property
    def max_connections(self) -> int:
        return get_pool_size(self.connections)

    def prepare_request(
        self,
        body: Json,
        decide_retry: Callable[[RequestFailure], SdkRetry] | None = None,
        timeout_s: float | None = None,
        max_retries: int | None = None,
        collector: StreamCollector | None = None,
    ) -> SdkRequest:
        arguments, send_index = self._arguments, next(self._send_count)
        client, options = arguments.client, arguments.options.__copy__()  # the SDK edits the options it is given
        fields = options.__dict__
        if not client._idempotency_header:  # the SDK would generate a key that it never sends
            fields["idempotency_key"] = ""
        if body is not self._original_body:
            fields.update(self._build_body_options(body))
        if send_index or self._sample_requests or collector or self._has_resolved_keys:
            client = object.__new__(type(client))
            client.__dict__ = self._client_state.copy()
            if self._sample_requests:
                client._build_request = partial(self._sample_requests.build_request, weakref.proxy(client))
            if collector:
                read = read_stream_async if isinstance(client, openai.AsyncOpenAI) else read_stream
                client._send_request = partial(read, weakref.proxy(client), collector)
        if send_index:
            # Under the caller's idempotency key, a gateway would answer a retry or a sample with the first response.
            fields["headers"] = {
                name: f"{value}-{send_index}" if name.lower() == "idempotency-key" and value else value
                for name, value in (options.headers or {}).items()
            }
            has_provider = client._api_key_provider or getattr(client, "_azure_ad_token_provider", None)
            if has_provider and self._accepted and self._outlives_caller:  # it may return another tenant's key by now
                client._api_key_provider, sent_headers = None, self._accepted[0].headers
                fields["headers"] |= {name: sent_headers[name] for name in _KEY_HEADERS if name in sent_headers}
        if max_retries is not None:
            fields["max_retries"] = max_retries
        if timeout_s is not None:
            has_parts = hasattr(self._timeouts, "as_dict")
            fields["timeout"] = (
                openai.Timeout(**self._timeouts.as_dict() | {"read": timeout_s}) if has_parts else timeout_s
            )
        # A plain HTTP response comes back unparsed, so a response that `parse` raises on is still counted.
        cast_to = arguments.cast_to if self._is_raw or arguments.is_stream else httpx2.Response
        sent = SdkArguments(client, cast_to, options, arguments.is_stream, arguments.stream_cls)
        is_unread = self._is_raw and not sent.is_stream
        return SdkRequest(self._request, sent, arguments, decide_retry, self._accepted, is_unread=is_unread)

    def resolve_credentials(self) -> ResolveCredentials:
        effect = ResolveCredentials(self._client_state, self._arguments)
        self._has_resolved_keys = bool(effect.providers)
        return effect

    def start_sampling(self) -> None:
        self._sample_requests = SampleRequests(self._arguments.client)

    def close_samples(self) -> None:
        if self._sample_requests:
            self._sample_requests.close_connections()

    def copy_with_body(self, body: Json) -> SdkSender:
        sender = copy.copy(self)
        sender.body = body
        return sender

    def copy_for_shadow(self, body: Json) -> SdkSender:
        # A deep copy, since the caller will soon add the response to its messages.
        body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        sender, arguments = self.copy_with_body(copy.deepcopy(body)), self._arguments
        sender.scopes, sender.options = (
            (),
            CallOptions(False, self.options.timeout_s, self.options.max_retries, can_wait=False),
        )
        sender._outlives_caller = True
        if arguments.is_stream:  # its timeout was for one read
            options = arguments.options.__copy__()
            vars(options)["timeout"] = sender._timeouts = openai.DEFAULT_TIMEOUT
            sender._arguments = SdkArguments(arguments.client, arguments.cast_to, options, False, None)
            sender.options = sender.options._replace(timeout_s=openai.DEFAULT_TIMEOUT.read)
        return sender

    def build_unsupported_error(self, message: str, param: str) -> Exception:
        return build_unsupported_error(message, param, self._format_url())

    def build_status_error(self, status: int, body: Json) -> Exception:
        response = httpx2.Response(status, json=body, request=self._accepted[0])
        return self._arguments.client._make_status_error_from_response(response)  # type: ignore[no-any-return]

    def build_connection_error(self, message: str) -> Exception:
        return openai.APIConnectionError(message=message, request=self._accepted[0])

    def build_truncated_error(self, message: str, data: Json, *, sdk_error: BaseException | None) -> Exception:
        if not data:
            return build_truncated_error(message, None, sdk_error, self._format_url())
        if self.api is not CHAT:
            return build_truncated_error(message, Response.construct(**data), sdk_error, self._format_url())
        completion = ChatCompletion.construct(**data)
        if self.options.is_stream and any(c.get("finish_reason") == "length" for c in as_objects(data.get("choices"))):
            sdk_error = openai.LengthFinishReasonError(completion=completion)  # as the stream helper would raise
        return build_truncated_error(message, completion, sdk_error, self._format_url())

    def _format_url(self) -> str:
        return f"{self._arguments.client.base_url.copy_with(userinfo=b'')}{self._arguments.options.url[1:]}"

    def _build_body_options(self, body: Json) -> dict[str, Any]:
        options = self._arguments.options
        if not (options.extra_json and "model" in options.extra_json):
            return {"json_data": body, "extra_json": None}
        # Azure picks the deployment by the named `model`, even when `extra_body` overrides it.
        named = options.json_data.get("model") if body["model"] == self._original_body["model"] else None
        return {"json_data": {**body, "model": named or body["model"]}, "extra_json": {"model": body["model"]}}


def _merge_extra_body(options: Any) -> Json:
    merged = {**(options.json_data or {}), **{key: _dump_models(value) for key, value in options.extra_json.items()}}
    return {key: value for key, value in merged.items() if not isinstance(value, _ABSENT)}


def _dump_models(value: Any) -> Any:
    """`extra_body` may hold the SDK's models, which it would dump only as it sends them."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if isinstance(value, dict):
        return {key: _dump_models(item) for key, item in value.items()}
    return [_dump_models(item) for item in value] if isinstance(value, list | tuple) else value


def _hash_account(client: Any, options: Any) -> int:
    # A key that comes from a function changes as it is refreshed, and the account does not.
    credentials = [id(client._api_key_provider) if client._api_key_provider else client.api_key]
    for headers in (client._custom_headers, options.headers):
        if headers:
            credentials += [str(value) for name, value in headers.items() if name.lower() in _CREDENTIAL_HEADERS]
    return hash((client.organization, client.project, *credentials))
