"""Expresses a route's effort and reasoning limit in the server's own controls.

A request can set reasoning through an effort, a switch or a token budget. Servers differ only in the data of `Host`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.controls import EFFORT, FieldEdit
from reasoning_guard.causes import ChangeCause
from reasoning_guard.policy.rules import Rules
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.rules import RuleResult, apply_rules
from reasoning_guard.registry.facts import RANK
from reasoning_guard.registry.host_facts import Scalar
from reasoning_guard.registry.models import UNKNOWN
from reasoning_guard.reports import Change

STREAM = "stream"
"""The control of last resort: the guard reads the reasoning as a stream, and closes it at the limit."""
DEFAULT_BUDGETS = {"minimal": 512, "low": 1024, "medium": 8192, "high": 24_576, "xhigh": 49_152, "max": 98_304}
"""`low` to `high` are the budgets that Gemini documents for these levels."""

CLOSING_PHRASE = (
    "\n\nI must stop thinking now. "
    "I will state only the final answer, in the requested form, with no further working.\n"
)
"""After a block that is closed in mid-sentence, a model continues its reasoning in the answer."""

_EFFORT_CAUSES = ("effort_set", "effort_lifted", "effort_lowered", "effort_translated")
_LIMIT_KEY = "max_reasoning_tokens"
_CAUSES_BY_PARAM = {_LIMIT_KEY: ("reasoning_limited",)}
_OFF = "reasoning is to be off"
_MAX_BUDGET_SHARE = 0.8
"""Of the cap, on a server that refuses a budget which reaches it."""


class ReasoningControl(NamedTuple):
    """How one request limits its reasoning, which its response is then checked against."""

    limit: int | None = None
    """In tokens. 0 is off."""
    controls: frozenset[str] = frozenset()
    """Those that are expected to enforce `limit`."""
    added: str | None = None
    """The one that the guard added, and takes out again if the server rejects it."""
    edits: tuple[FieldEdit, ...] = ()
    drops_effort: bool = False
    awaits_evidence: bool = False
    """A limit was withheld, since it would switch reasoning on unless the model reasons by default."""

    @property
    def is_off(self) -> bool:
        return self.limit == 0 and bool(self.controls)


NO_CONTROL = ReasoningControl()


def resolve_reasoning(context: RouteContext, key: RequestKey, rules: Rules) -> tuple[RuleResult, ReasoningControl]:
    return _ControlResolver(context, key, rules).resolve_controls()


def read_off_control(context: RouteContext, key: RequestKey) -> ReasoningControl:
    """Return the control of a request that is sent as it is."""
    switches = {path: value for path, value in key.controls if path in context.host.thinking_off}
    off = {path for path, value in switches.items() if value == context.host.thinking_off[path]}
    if key.last_effort == "none":
        off.add(EFFORT)
    if not off or switches.keys() - off or key.last_effort not in (None, "none"):  # a server may obey either field
        return NO_CONTROL
    return ReasoningControl(0, frozenset(off - context.ignored_controls))


def can_stream_internally(context: RouteContext, key: RequestKey) -> bool:
    """Whether the guard can read this request's response as a stream, and stop its cost by closing it."""
    is_readable = key.streams or not (context.rejects_control(STREAM, key, None) or ("audio", True) in key.settings)
    return is_readable and not (key.sampling_obstacle or key.is_detached or context.finishes_closed_streams)


def drop_control_changes(changes: tuple[Change, ...]) -> tuple[Change, ...]:
    """For a request that was rejected. The next attempt reports its own."""
    return tuple(change for change in changes if change.cause not in (*_EFFORT_CAUSES, *_CAUSES_BY_PARAM[_LIMIT_KEY]))


def retract_effort_changes(changes: tuple[Change, ...]) -> tuple[Change, ...]:
    """What the guard set is not `applied` if the server ignores it."""
    ignored = {change.param for change in changes if change.cause == "effort_ignored"}
    causes = {cause for param in ignored for cause in _CAUSES_BY_PARAM.get(param, _EFFORT_CAUSES)}
    return tuple(replace(change, applied=False) if change.cause in causes else change for change in changes)


class _ControlResolver:
    def __init__(self, context: RouteContext, key: RequestKey, rules: Rules) -> None:
        self.context, self.host, self.key, self.rules = context, context.host, key, rules
        self.budgets: dict[str | None, int] = {**DEFAULT_BUDGETS, **rules.effort_budgets}  # type: ignore[dict-item]
        self.fields: dict[str, Scalar | None] = dict(key.controls)
        self.changes: list[Change] = []
        host, fields = context.host, key.controls
        self.off = [path for path, value in fields if value == host.thinking_off.get(path)]
        self.on = [path for path, _ in fields if path in host.thinking_off and path not in self.off]
        self.own_efforts = {path: str(value) for path, value in fields if path in host.effort_fields}
        self.own_budgets = {path: value for path, value in fields if path in context.dialect.budget_paths}
        self.excludes_effort = any(path in self.fields for path in host.excludes_effort)
        self.has_levels = context.has_levels and not self.excludes_effort
        self.is_thinking = bool(self.on) or (context.thinks_by_default and not self.off)
        self.cap = min(key.cap or math.inf, rules.max_cap or math.inf)
        self.is_requested = False
        """The policy asks for reasoning, and does not only limit it."""

    def resolve_controls(self) -> tuple[RuleResult, ReasoningControl]:
        context, key, rules = self.context, self.key, self.rules
        # Any effort can switch reasoning on, so a model whose default may be off gets none from `max_effort`.
        is_opt_in = self.host.budget_enables_thinking or context.model is not UNKNOWN
        may_add = rules.max_effort == "none" or (self.has_levels and (self.is_thinking or not is_opt_in))
        result = apply_rules(key, rules, context.capabilities, self._find_implied_effort(), may_limit_default=may_add)
        if result.refusal:
            return result, NO_CONTROL
        effort, is_policy_effort = result.last_effort, key.is_policy_effort or result.last_effort != key.last_effort

        if effort == "none" and (is_policy_effort or rules.max_effort == "none"):
            control = self._switch_off(is_named=not is_policy_effort)
        elif context.model.reasoning is False:
            control = NO_CONTROL
        else:
            causes = {change.cause for change in result.changes}
            self.is_requested = key.is_policy_effort or not causes.isdisjoint(("effort_set", "effort_lifted"))
            self._clamp_own_fields()
            control = self._limit_reasoning(effort, is_policy_effort=is_policy_effort)
            is_withheld = control.awaits_evidence or (rules.max_effort and self.has_levels and not (effort or may_add))
            control = control._replace(awaits_evidence=bool(is_withheld and not key.controls))

        if EFFORT in control.controls and effort != "none":  # the server ignores the caller's own switch
            result = result._replace(effort="none")
            self.changes.append(Change("effort_translated", context.api.effort_param, effort, "none", _OFF))
        if self.excludes_effort and (key.last_effort is None or key.is_policy_effort):
            control = control._replace(drops_effort=True)
        changes = (*result.changes, *self.changes)
        edits = tuple((path, value) for path, value in self.fields.items() if (path, value) not in key.controls)
        return result._replace(changes=retract_effort_changes(changes)), control._replace(edits=edits)

    def _find_implied_effort(self) -> str | None:
        """Return the level that the caller's other fields amount to, once `_clamp_own_fields` has edited them."""
        rules = self.rules
        if rules.max_effort == "none" and (self.on or self.own_efforts or self.own_budgets):
            return "max"
        if self.own_efforts or self.own_budgets:
            return rules.min_effort or rules.max_effort or "max"
        return "none" if self.off and not self.on else None

    def _clamp_own_fields(self) -> None:
        rules = self.rules
        if self.is_requested:
            self.fields |= dict.fromkeys(self.off)
            self.off = []
        for path, effort in self.own_efforts.items():
            if rules.max_effort and RANK.get(effort.lower(), len(RANK)) > RANK[rules.max_effort]:
                self._edit_field("effort_lowered", path, rules.max_effort, "the route's max_effort")
            elif rules.min_effort and RANK.get(effort.lower(), len(RANK)) < RANK[rules.min_effort]:
                self._edit_field("effort_lifted", path, rules.min_effort, "the route's min_effort")
        for path, value in self.own_budgets.items():
            budget = value if isinstance(value, int | float) and value >= 0 else math.inf  # -1 means no limit
            if budget > self.budgets.get(rules.max_effort, math.inf):
                self._edit_field("effort_lowered", path, self.budgets[rules.max_effort], "the route's max_effort")
            elif budget < (min_budget := self.budgets.get(rules.min_effort, 0)):
                self._edit_field("effort_lifted", path, min_budget, "the route's min_effort")

    def _limit_reasoning(self, effort: str | None, *, is_policy_effort: bool) -> ReasoningControl:
        context, rules = self.context, self.rules
        off = read_off_control(context, self.key) if self.off or effort == "none" else NO_CONTROL
        if off.limit == 0 and not off.controls and context.override.ignored_controls:
            return self._switch_off(is_named=True)
        if off.controls & {EFFORT, *self.host.thinking_switches}:  # any other switch may not be read here
            return off

        levels = () if self.has_levels else (effort if is_policy_effort else None, rules.max_effort)
        limits = [(self.budgets[level], f"effort {level!r}") for level in levels if level in self.budgets]
        if rules.max_reasoning_tokens and not (context.thinking_follows_cap and self.cap <= rules.max_reasoning_tokens):
            limits.append((rules.max_reasoning_tokens, _LIMIT_KEY))
        if not limits:
            if effort and not (self.has_levels or self.own_budgets):
                self._add_ignored(f"this server does not act on effort {effort!r} for {context.target.model}")
            return off
        limit, source = min(limits)
        is_on = self.is_thinking or self.own_budgets or (effort and self.has_levels and not self.off)
        if self.host.budget_enables_thinking and not (is_on or self.is_requested):
            control = self._stop_from_client(limit, source) or NO_CONTROL
            return control._replace(limit=limit, awaits_evidence=True)
        if enforced := self._set_budget(limit, source, effort) or self._stop_from_client(limit, source):
            return enforced
        message = "the server takes no reasoning budget for this request, and the guard cannot end its reasoning"
        self._add_ignored(f"{source} cannot be enforced on {context.target.model}: {message}", source)
        return NO_CONTROL

    def _set_budget(self, limit: int, source: str, effort: str | None) -> ReasoningControl | None:
        host, path, budget = self.host, self.host.thinking_budget, limit
        if not path or not self._is_usable(path, limit):
            return None
        if drops_effort := path.startswith(host.excludes_effort):
            budget = min(budget, self.budgets.get(effort or self.context.model.default_effort, budget))
        for own_path in self.own_budgets:  # the server may prefer another name
            own = self.fields[own_path]
            budget = min(budget, int(own)) if isinstance(own, int | float) and own >= 0 else budget
        if host.min_thinking_budget and budget:
            budget = budget if budget < self.cap else int(self.cap * _MAX_BUDGET_SHARE)
            if budget < host.min_thinking_budget:
                return None if self.is_requested else self._switch_off(is_named=False)
        cause: ChangeCause = "reasoning_limited" if source == _LIMIT_KEY else "effort_translated"
        for own_path in dict.fromkeys((path, *self.own_budgets)):
            if self.fields.get(own_path) != budget:
                self._edit_field(cause, own_path, budget, source)
        self.fields |= host.thinking_budget_request
        if host.thinking_budget_message:
            self.fields.setdefault(host.thinking_budget_message, CLOSING_PHRASE)
        if self.is_requested and host.thinking_off.get(switch := host.thinking_switches[0]) is False:
            self.fields[switch] = True  # here an effort does not switch reasoning on
        return ReasoningControl(limit, frozenset([path]), None if self.own_budgets else path, (), drops_effort)

    def _stop_from_client(self, limit: int, source: str) -> ReasoningControl | None:
        context, key = self.context, self.key
        can_force = context.continuation or any(map(self._is_usable, self.host.thinking_switches))
        is_replaceable = not key.streams or context.can_splice_stream(key)
        if not (context.shows_thinking and can_force and is_replaceable and can_stream_internally(context, key)):
            return None
        if source != _LIMIT_KEY or context.is_observing:  # otherwise it is reported only if it is reached
            message = f"{source} is enforced by ending the reasoning at {limit:,} tokens"
            cause: ChangeCause = "reasoning_limited" if source == _LIMIT_KEY else "effort_translated"
            self.changes.append(Change(cause, _LIMIT_KEY, None, limit, message))
        return ReasoningControl(limit, frozenset([STREAM]))

    def _switch_off(self, *, is_named: bool) -> ReasoningControl:
        """`is_named` if the caller's own effort is `none`, which stays in the request."""
        host = self.host
        control = next(filter(self._is_usable, (*host.thinking_switches, *filter(None, [host.thinking_budget]))), None)
        if control is None:
            self._add_ignored(f"no control is known to switch reasoning off for {self.context.target.model}")
            return ReasoningControl(0)
        self.fields |= dict.fromkeys((*self.own_budgets, *self.own_efforts))
        for path in self.on:
            self._edit_field("effort_lowered", path, host.thinking_off[path], _OFF)
        if control == EFFORT:
            return ReasoningControl(0, frozenset([EFFORT]))
        if self.fields.get(control) != (value := host.thinking_off.get(control, 0)):
            self._edit_field("effort_translated", control, value, _OFF)
        # Withdrawing a replacement of the caller's own setting would lift a hard limit.
        added = None if self.on or self.own_budgets or self.own_efforts else control
        return ReasoningControl(0, frozenset([control]), added, drops_effort=not is_named)

    def _is_usable(self, control: str, limit: int = 0) -> bool:
        context = self.context
        if control in context.ignored_controls or context.rejects_control(control, self.key, limit):
            return False
        # OpenAI's own models have no control but the effort, whatever a gateway makes of another.
        is_excluded = self.excludes_effort if control == EFFORT else bool(context.model.apis)
        return not (is_excluded or (limit == 0 and context.capabilities.check_effort("none")))

    def _edit_field(self, cause: ChangeCause, path: str, value: Scalar, reason: str) -> None:
        before, self.fields[path] = self.fields.get(path), value
        message = f"{path} {'unset' if before is None else before} -> {value}: {reason}"
        self.changes.append(Change(cause, path, before, value, message))

    def _add_ignored(self, message: str, source: str = "") -> None:
        param = _LIMIT_KEY if source == _LIMIT_KEY else self.context.api.effort_param
        self.changes.append(Change("effort_ignored", param, None, None, message, applied=False))
