"""The stored form of an attempt whose response another process may parse, price and report. It holds no prompt."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from pydantic_core import from_json, to_json

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.history import CapEstimate
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan, Recovery
from reasoning_guard.preflight.validation import accept_request
from reasoning_guard.reports import Change, Target

_CAP_CAUSES = ("cap_set", "cap_raised", "cap_lowered", "cap_too_low", "cap_retried", "resampled")


class PendingAttempt(NamedTuple):
    target: Target
    effort: str | None
    caller_cap: int | None
    cap: int | None
    recommended_cap: int | None = None
    changes: tuple[Change, ...] = ()
    purpose: Literal["ask", "recover"] = "ask"
    completion_window: str | None = None

    @classmethod
    def from_plan(cls, plan: AttemptPlan) -> Self:
        return cls(
            target=plan.context.target,
            effort=plan.validation.named_effort,
            caller_cap=plan.key.cap,
            cap=plan.cap,
            recommended_cap=plan.estimate.recommended_cap if plan.estimate else None,
            changes=(*plan.validation.changes, *plan.cap_changes),
            purpose="ask" if plan.purpose == "ask" else "recover",
            completion_window=plan.key.completion_window,
        )

    def to_plan(self, context: RouteContext, key: RequestKey) -> AttemptPlan:
        """`key` says what else is known of the request."""
        caps = ((context.api.cap_names[0], self.caller_cap),) if self.caller_cap else ()
        recovery, other_changes = None, tuple(change for change in self.changes if change.cause not in _CAP_CAUSES)
        if self.purpose == "recover":  # or a new sample, which the changes show
            truncated_cap = next((c.before for c in self.changes if c.cause == "cap_retried"), 0)
            recovery = Recovery(truncated_cap if isinstance(truncated_cap, int) else 0, None, False)
        return AttemptPlan(
            context=context,
            key=key._replace(caps=caps, completion_window=self.completion_window),
            validation=replace(accept_request(context, self.effort), changes=other_changes),
            estimate=None if self.recommended_cap is None else CapEstimate(self.recommended_cap),
            cap=self.cap,
            cap_changes=tuple(change for change in self.changes if change.cause in _CAP_CAUSES),
            purpose="resample" if any(change.cause == "resampled" for change in self.changes) else self.purpose,
            recovery=recovery,
            base_cap=0 if recovery else self.caller_cap,
        )

    # The stored form is a JSON list. Items may only be added at its end.

    def to_row(self) -> list[Any]:
        target = self.target
        return [
            [target.route, target.host, target.api, target.model],
            self.effort,
            self.caller_cap,
            self.cap,
            self.recommended_cap,
            [[c.cause, c.param, c.before, c.after, c.message, c.applied] for c in self.changes],
            self.purpose,
            self.completion_window,
        ]

    @classmethod
    def from_row(cls, row: list[Any]) -> Self:
        (route, host, api, model), effort, caller_cap, cap, recommended_cap, changes, purpose, window = row[:8]
        return cls(
            target=Target(route=route, host=host, api=api, model=model),
            effort=effort,
            caller_cap=caller_cap,
            cap=cap,
            recommended_cap=recommended_cap,
            changes=tuple(
                Change(cause=cause, param=param, before=before, after=after, message=message, applied=applied)
                for cause, param, before, after, message, applied in changes
            ),
            purpose=purpose,
            completion_window=window,
        )

    def to_json(self) -> str:
        return to_json(self.to_row()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls.from_row(from_json(text))
