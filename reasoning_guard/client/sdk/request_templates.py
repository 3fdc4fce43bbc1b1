"""Reuses an HTTP request that the SDK has built for later requests that differ only in their body.

Merging headers and parsing the URL are a quarter of the SDK's CPU, and give the same result on nearly every call.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

import httpx2
import openai
from openai._utils._json import openapi_dumps

_ENDPOINTS = ("/responses", "/chat/completions")
_MAX_TEMPLATES = 8
_KNOWN_PACKAGES = {"openai", "httpx2", "reasoning_guard", "typing", "builtins"}


def build_request(client: Any, sdk_build: Callable[..., httpx2.Request], options: Any, retries_taken: int) -> Any:
    """`sdk_build` is the SDK's own unbound `_build_request`."""
    is_plain = type(options.json_data) is dict and options.extra_json is options.files is options.content is None
    if not (is_plain and options.method == "post" and options.url in _ENDPOINTS and has_own_builder(client, sdk_build)):
        return sdk_build(client, options, retries_taken=retries_taken)
    templates, inputs = client._request_templates, _list_inputs(client, options, retries_taken)
    for template_inputs, template in templates:
        if template_inputs == inputs:
            return copy_request(template, openapi_dumps(options.json_data))
    # Another thread may give the client another key meanwhile, which must not be stored under this one.
    snapshot = object.__new__(client.__class__)
    snapshot.__dict__ = client.__dict__.copy()
    inputs = _list_inputs(snapshot, options, retries_taken)
    request = sdk_build(snapshot, options, retries_taken=retries_taken)
    if request.headers.raw[-1][0] == b"Content-Length":  # or else the caller has chosen the framing
        templates[:] = [(inputs, copy_request(request, b"")), *templates[: _MAX_TEMPLATES - 1]]
    return request


def copy_request(template: httpx2.Request, content: bytes | None = None) -> httpx2.Request:
    """Hooks may edit the copy's headers and extensions. With `content`, the last header must be its length."""
    request = object.__new__(type(template))  # `copy.copy` would drop the body's stream
    extensions = {name: dict(value) if type(value) is dict else value for name, value in template.extensions.items()}
    vars(request).update(vars(template), headers=template.headers.copy(), extensions=extensions)
    if content is not None:
        request._content, request.stream = content, httpx2.ByteStream(content)
        request.headers._list[-1] = (*request.headers._list[-1][:2], b"%d" % len(content))
    return request


def has_own_builder(client: Any, sdk_build: object) -> bool:
    """Return whether no subclass or patch takes part, since one may compute something for each request."""
    methods = (client._build_headers, client._prepare_url, client._client.build_request)
    functions = (sdk_build, *(getattr(method, "__func__", None) for method in methods))
    return _are_known(client.__class__, client._client.__class__, *functions)


@lru_cache(maxsize=64)
def _are_known(*owners: Any) -> bool:
    """A wrapper copies `__module__` from what it wraps, so a function is judged by its globals."""
    modules = []
    for owner in owners:
        if isinstance(owner, type):
            modules += [base.__module__ for base in owner.__mro__]
        else:
            modules.append(owner.__globals__["__name__"] if type(owner) is FunctionType else "")
    return {module.partition(".")[0] for module in modules} <= _KNOWN_PACKAGES


def _list_inputs(client: Any, options: Any, retries_taken: int) -> tuple[object, ...]:
    """Return all that the SDK and its HTTP client build a request from, apart from the body."""
    http, security, timeout = client._client, options.security, options.timeout
    timeout = client.timeout if isinstance(timeout, openai.NotGiven) else timeout
    jar = http.cookies.jar
    return (
        options.url,
        options.json_data.get("model"),  # Azure puts it in the URL
        retries_taken,
        client._idempotency_header and options.idempotency_key,
        client.base_url._uri_reference,
        vars(timeout).copy() if isinstance(timeout, httpx2.Timeout) else repr(timeout),
        *map(_freeze_values, (client._auth_headers(security), client.default_headers, options.headers)),
        *map(_freeze_values, (client._auth_query(security), client.default_query, options.params)),
        http.headers._list.copy(),
        http.params._dict,
        [(each.domain, each.path, each.name, each.value, each.is_expired()) for each in jar] if jar._cookies else None,
    )


def _freeze_values(values: Mapping[str, object] | None) -> list[object] | None:
    if not values:
        return None
    return [
        item if type(item[1]) is str else (item[0], isinstance(item[1], openai.Omit) or [repr(item[1])])
        for item in values.items()
    ]
