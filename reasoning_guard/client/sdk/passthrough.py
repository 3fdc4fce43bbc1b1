"""Sends a call on a route whose `mode` is `off`: the SDK handles it alone, and nothing is read or counted."""

import time
from collections.abc import Callable
from typing import Any

from reasoning_guard.client.sdk.request import SdkArguments, wrap_parser
from reasoning_guard.reports import NO_USAGE, CallReport, Target, attach_report


class Passthrough:
    """An effect. What it returns or raises has an empty report, so that code which calls `report` survives it."""

    def __init__(self, request: Callable[..., Any], arguments: SdkArguments, target: Target) -> None:
        self._request, self._arguments, self._target, self._started_at = request, arguments, target, time.time()

    def send_sync(self) -> Any:
        client, cast_to, options, is_stream, stream_cls = self._arguments
        try:
            result = self._request(client, cast_to, options, stream=is_stream, stream_cls=stream_cls)
        except Exception as error:
            attach_report(error, self._build_report(error))
            raise
        return self._attach_report(result)

    async def send_async(self) -> Any:
        client, cast_to, options, is_stream, stream_cls = self._arguments
        try:
            result = await self._request(client, cast_to, options, stream=is_stream, stream_cls=stream_cls)
        except Exception as error:
            attach_report(error, self._build_report(error))
            raise
        return self._attach_report(result)

    def _attach_report(self, result: Any) -> Any:
        report, attributes = self._build_report(None), getattr(result, "__dict__", {})
        if "http_response" in attributes:  # a raw response, which is parsed later
            vars(result._options)["post_parser"] = wrap_parser(result._options.post_parser, report)
        attach_report(attributes.get("http_response") or attributes.get("response") or result, report)
        return result

    def _build_report(self, error: Exception | None) -> CallReport:
        target = self._target
        return CallReport(
            route=target.route,
            model=target.model,
            effort=None,
            outcome="failed" if error else "completed",
            changes=(),
            attempts=(),
            usage=NO_USAGE,
            wasted_tokens=None,
            cost_usd=None,
            cost_partial=False,
            reasoning_cost_usd=None,
            wasted_cost_usd=None,
            api=target.api,
            host=target.host,
            started_at=self._started_at,
            duration_s=time.time() - self._started_at,
            asked_cap=None,
            floor=None,
            mode="off",
            error=type(error).__name__ if error else None,
            streamed=self._arguments.is_stream,
        )
