"""Applies a route's rules and a model's capabilities to a request's efforts and parameters."""

from collections.abc import Sequence
from typing import NamedTuple

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.causes import ChangeCause, RefusalCause, UnsupportedCause
from reasoning_guard.policy.rules import Rules
from reasoning_guard.preflight.capabilities import Capabilities, Violation
from reasoning_guard.registry.facts import EFFORTS, RANK
from reasoning_guard.reports import Change


class Refusal(NamedTuple):
    cause: RefusalCause
    param: str
    message: str


class RuleResult(NamedTuple):
    effort: str | None
    updates: tuple[str, ...]
    dropped: tuple[str, ...]
    changes: tuple[Change, ...]
    refusal: Refusal | None

    @property
    def last_effort(self) -> str | None:
        return self.updates[-1] if self.updates else self.effort


def apply_rules(
    key: RequestKey, rules: Rules, capabilities: Capabilities, implied_effort: str | None, *, may_limit_default: bool
) -> RuleResult:
    """`implied_effort` is what the request sets through other fields than its effort.

    Unless `may_limit_default`, `max_effort` adds no effort where the default is unknown.
    """
    return _RuleEvaluator(key, rules, capabilities, implied_effort).evaluate_rules(may_limit_default)


class _RuleEvaluator:
    def __init__(self, key: RequestKey, rules: Rules, capabilities: Capabilities, implied_effort: str | None) -> None:
        self.key, self.rules, self.capabilities, self.implied_effort = key, rules, capabilities, implied_effort
        self.default_effort = implied_effort or capabilities.model.default_effort
        self.effort, self.updates = key.effort, key.updates
        self.dropped: list[str] = []
        self.changes: list[Change] = []
        self.refusal: Refusal | None = None
        self.max_rank = RANK[rules.max_effort or "max"]
        self.supported_efforts: Sequence[str] = EFFORTS if capabilities.efforts is None else capabilities.efforts
        self.allowed_efforts = sorted(
            (e for e in self.supported_efforts if RANK[e] <= self.max_rank), key=RANK.__getitem__
        )

    def evaluate_rules(self, may_limit_default: bool) -> RuleResult:
        if violation := self.capabilities.check_api():
            self._report_violation(violation, "unsupported_api")
        if self.effort is not None:
            self.effort = self._resolve_effort(self.effort)
        self.updates = tuple(self._resolve_effort(effort) or effort for effort in self.updates)
        self._apply_route_effort()
        self._apply_min_effort()
        if self.rules.max_effort:
            self._limit_default_effort(may_limit_default)
        last_effort = self.updates[-1] if self.updates else self.effort
        for violation in self.capabilities.check_settings(self.key.settings, last_effort):
            self._resolve_violation(violation)
        return RuleResult(
            effort=self.effort,
            updates=self.updates,
            dropped=tuple(self.dropped),
            changes=tuple(self.changes),
            refusal=self.refusal,
        )

    def _resolve_effort(self, effort: str) -> str | None:
        """One of the caller's efforts, made valid and limited to `max_effort`."""
        if RANK.get(effort, 0) <= self.max_rank and (violation := self.capabilities.check_effort(effort)):
            if (
                self.rules.on_invalid == "repair"
                and effort in RANK
                and (self.allowed_efforts or not self.supported_efforts)
            ):
                # A tie goes up, so that a repair does not switch reasoning off.
                nearest = min(reversed(self.allowed_efforts), key=lambda e: abs(RANK[e] - RANK[effort]), default=None)
                return self._record_change("effort_repaired", effort, nearest, violation.problem)
            self._report_violation(violation, "unsupported_effort", repairable=effort in RANK)
        if self.rules.max_effort and RANK.get(effort, len(RANK)) > self.max_rank:
            if self.supported_efforts:
                return self._lower_effort(effort, self.max_rank)
            return self._resolve_effort(
                self._record_change("effort_lowered", effort, self.rules.max_effort, "max_effort") or effort
            )
        return effort

    def _apply_route_effort(self) -> None:
        route_effort = self.rules.effort
        if route_effort and (self.effort or self.implied_effort):
            if self.effort != route_effort and not self.key.is_policy_effort:
                own = f"its own effort {self.effort!r}" if self.effort else "its own reasoning fields"
                problem = (
                    f"the call sets {own}, as some frameworks do by default. min_effort and max_effort override it"
                )
                self._skip_effort(self.effort, route_effort, "the route's effort", problem)
        elif route_effort:
            clamped = (
                self.allowed_efforts[-1]
                if RANK[route_effort] > self.max_rank and self.allowed_efforts
                else route_effort
            )
            self.effort = self._try_set_effort("effort_set", None, clamped, "the route's effort")

    def _apply_min_effort(self) -> None:
        min_effort = self.rules.min_effort
        if min_effort is None:
            return
        sufficient = [effort for effort in self.allowed_efforts if RANK[effort] >= RANK[min_effort]] or [min_effort]

        def raise_effort(effort: str | None) -> str | None:
            in_force = effort or self.default_effort
            if in_force is not None:
                raised, too_low = sufficient[0], RANK.get(in_force, len(RANK)) < RANK[min_effort]
            else:
                # The default is unknown, and most likely medium: naming less could lower it.
                raised = "medium" if "medium" in sufficient else sufficient[0]
                too_low = any(RANK[level] < RANK[min_effort] for level in self.supported_efforts)
            return (
                self._try_set_effort("effort_lifted", effort, raised, "the route's min_effort") if too_low else effort
            )

        self.effort = raise_effort(self.effort)
        self.updates = tuple(raise_effort(effort) or effort for effort in self.updates)

    def _limit_default_effort(self, may_limit_unknown: bool) -> None:
        name, limit, default = self.capabilities.name, self.rules.max_effort, self.default_effort
        if ("reasoning.mode", "pro") in self.key.settings and not self.rules.allow_pro:
            message = f"Pro mode can pass the route's max_effort {limit!r}. Set allow_pro = true to allow it."
            self._refuse_request("max_effort", "reasoning.mode", message)
        possible = [default] if default else self.supported_efforts if may_limit_unknown else ()
        if self.key.is_persistent:
            message = f"Persistent reasoning on {name} takes no effort, so max_effort {limit!r} cannot hold."
            self._refuse_request("max_effort", "reasoning.experimental.persistent", message)
        elif self.effort is None and any(RANK[effort] > self.max_rank for effort in possible):
            self.effort = self._lower_effort(default, self.max_rank if default else min(self.max_rank, RANK["medium"]))

    def _lower_effort(self, effort: str | None, rank: int) -> str | None:
        if not self.allowed_efforts:
            model, max_effort = self.capabilities.description, self.rules.max_effort
            message = (
                f"{model} has no effort as low as the route's max_effort {max_effort!r}; "
                f"it accepts: {', '.join(self.supported_efforts) or 'none'}. Raise max_effort or choose another model."
            )
            self._refuse_request("max_effort", self.capabilities.api.effort_param, message)
            return effort
        lowered = next((e for e in reversed(self.allowed_efforts) if RANK[e] <= rank), self.allowed_efforts[0])
        return self._record_change("effort_lowered", effort, lowered, "the route's max_effort")

    def _try_set_effort(self, cause: ChangeCause, current: str | None, effort: str, reason: str) -> str | None:
        """Takes a policy's effort, unless it would turn a valid call into a 400."""
        capabilities, settings = self.capabilities, self.key.settings
        existing = {violation.param for violation in capabilities.check_settings(settings, current)}
        problems = [
            o.problem
            for o in capabilities.check_settings(settings, effort)
            if not (o.param in existing or o.is_default)
        ]
        if violation := capabilities.check_effort(effort):
            problems.append(violation.problem)
        if self.key.is_persistent:
            problems.append("persistent reasoning takes no effort")
        if RANK[effort] > self.max_rank:
            problems.append("it is above max_effort")
        if not problems:
            return self._record_change(cause, current, effort, reason)
        self._skip_effort(current, effort, reason, problems[0])
        return current

    def _skip_effort(self, current: str | None, effort: str, reason: str, problem: str) -> None:
        message, param = f"skipped {reason} {effort!r}: {problem}", self.capabilities.api.effort_param
        self.changes.append(Change("effort_skipped", param, current, effort, message, applied=False))

    def _record_change(self, cause: ChangeCause, before: str | None, after: str | None, reason: str) -> str | None:
        message = f"effort {before or 'unset'} -> {after or 'unset'}: {reason}"
        self.changes.append(
            Change(cause, self.capabilities.api.effort_param, before=before, after=after, message=message)
        )
        return after

    def _resolve_violation(self, violation: Violation) -> None:
        if violation.is_default or (violation.is_droppable and self.rules.on_invalid == "repair"):
            message = f"dropped {violation.param}: {violation.problem}"
            self.dropped.append(violation.param)
            self.changes.append(
                Change("param_dropped", violation.param, before=violation.value, after=None, message=message)
            )
        else:
            self._report_violation(violation, "unsupported_param", repairable=violation.is_droppable)

    def _report_violation(self, violation: Violation, cause: UnsupportedCause, *, repairable: bool = False) -> None:
        message = f"{violation.problem}. {violation.fix}."
        if violation.is_verified and self.rules.on_invalid != "warn":
            message += ' on_invalid = "repair" fixes this for you.' if repairable else ""
            self._refuse_request(
                cause, violation.param, f'{message} If your gateway accepts it, set on_invalid = "warn".'
            )
        else:
            message = f"sent as is, though {'' if violation.is_verified else 'one source says that '}{message}"
            self.changes.append(
                Change(
                    cause,
                    violation.param,
                    before=violation.value,
                    after=violation.value,
                    message=message,
                    applied=False,
                )
            )

    def _refuse_request(self, cause: RefusalCause, param: str, message: str) -> None:
        self.refusal = self.refusal or Refusal(cause, param, message)
