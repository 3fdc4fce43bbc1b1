"""Hints about costly habits, logged once per route. They never change a request."""

import re
from dataclasses import dataclass

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.wire import Json, as_object, as_objects
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import CallReport
from reasoning_guard.telemetry.logs import log

# Only a route's first calls and a few later ones are read, and only the ends of a few messages.
_INITIAL_CHECKS, _CHECK_INTERVAL, _END_CHARS = 32, 512, 1000
_STEP_BY_STEP = re.compile(r"(?:think|reason)\w* (?:\w+ ){0,3}step[ -]by[ -]step", re.IGNORECASE)
_TOP_EFFORTS = ("high", "xhigh", "max")
_MIN_CALLS, _MIN_REASONING_SHARE = 20, 0.9


@dataclass(slots=True)
class _RouteTotals:
    calls: int = 0
    top_effort_calls: int = 0
    cost: float = 0.0
    reasoning_cost: float = 0.0


class Advisor:
    def __init__(self) -> None:
        self._routes: BoundedDict[str, _RouteTotals] = BoundedDict(2000)

    def read_request(self, context: RouteContext, key: RequestKey, body: Json) -> None:
        """For calls that reason."""
        route, api = context.target.route, context.api
        totals = self._routes.get_or_add(route, _RouteTotals)
        totals.calls += 1
        if totals.calls > _INITIAL_CHECKS and totals.calls % _CHECK_INTERVAL:
            return
        messages = api.get_messages(body)
        ends = as_objects([*messages[:2], *messages[-1:]]) if isinstance(messages, list | tuple) else []
        if any(_has_step_by_step(content) for content in (body.get("instructions"), *map(_get_text, ends))):
            message = 'the prompt says to "think step by step". This model reasons by itself; state the goal instead.'
            self._log_advice(route, "step_by_step", message)
        if key.follows_tool_result and api.loses_reasoning and context.model.apis:
            message = "a tool loop on Chat Completions loses the reasoning between turns. Responses keeps it."
            self._log_advice(route, "chat_tool_loop", message)

    def read_report(self, report: CallReport) -> None:
        if report.effort not in _TOP_EFFORTS or not report.cost_usd or not (totals := self._routes.get(report.route)):
            return
        totals.top_effort_calls += 1
        totals.cost += report.cost_usd
        totals.reasoning_cost += report.reasoning_cost_usd or 0
        if (
            totals.top_effort_calls % _MIN_CALLS == 0
            and (share := totals.reasoning_cost / totals.cost) >= _MIN_REASONING_SHARE
        ):
            message = f"reasoning is {share:.0%} of the bill at effort {report.effort}. Measure a lower effort."
            self._log_advice(report.route, "reasoning_share", message)

    def _log_advice(self, route: str, topic: str, message: str) -> None:
        log.write_once((route, topic), f"route {route!r}: advice: {message}")


def _get_text(message: Json) -> object:
    content = message.get("content")
    return as_object(content[0]).get("text") if content and isinstance(content, list) else content


def _has_step_by_step(text: object) -> bool:
    return isinstance(text, str) and any(map(_STEP_BY_STEP.search, (text[:_END_CHARS], text[-_END_CHARS:])))
