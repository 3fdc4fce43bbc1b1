"""Everything that the policy and the registry decide about a request, except its cap."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.controls import FieldEdit
from reasoning_guard.history import HistoryKey
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.reasoning import NO_CONTROL, ReasoningControl, read_off_control, resolve_reasoning
from reasoning_guard.preflight.rules import Refusal
from reasoning_guard.reports import Change
from reasoning_guard.stores.base import encode_key
from reasoning_guard.stores.namespaces import SampleKey
from reasoning_guard.telemetry.attributes import DEFAULT_EFFORT, Labels

_MAX_LABEL_LENGTH = 200


class Edits(NamedTuple):
    """What to change in the caller's request, apart from its cap."""

    model: str | None = None
    efforts: tuple[str | None, tuple[str, ...]] | None = None
    """The request's own effort, and those of its input items."""
    fields: tuple[FieldEdit, ...] = ()
    """Of the server's own reasoning controls."""
    dropped: tuple[str, ...] = ()
    service_tier: str | None = None
    adds_usage: bool = False
    """The stream is asked for a usage chunk that the caller does not expect."""


NO_EDITS = Edits()


@dataclass(frozen=True, slots=True, eq=False)
class Validation:
    named_effort: str | None
    """The effort that the edited request names last."""
    effort: str | None
    """The effort in force: `named_effort`, else the model's default if that is known."""
    labels: Labels
    output_history: HistoryKey
    reasoning_history: SampleKey
    control: ReasoningControl = NO_CONTROL
    edits: Edits = NO_EDITS
    changes: tuple[Change, ...] = ()
    refusal: Refusal | None = None

    @property
    def is_off(self) -> bool:
        """Whether the model is expected not to reason."""
        return self.control.is_off if self.control.limit == 0 else self.effort == "none"


@lru_cache(maxsize=1024)  # this costs more than the rest of a call, and a route's requests share a few keys
def validate_request(context: RouteContext, key: RequestKey, **replaced_rules: object) -> Validation:
    rules = context.rules.model_copy(update=replaced_rules) if replaced_rules else context.rules
    result, control = resolve_reasoning(context, key, rules)
    changes = [*context.notices, *context.route.notices, *result.changes]

    model = context.route_model or context.target.model if context.is_observing else context.target.model
    if is_replaced := model != key.model:
        changes.append(Change("model_replaced", "model", key.model, model, f"sent the call to {model}"))
    tier = None if key.names_tier or rules.service_tier == context.override.rejected_tier else rules.service_tier
    if tier:
        changes.append(Change("tier_set", "service_tier", None, tier, f"used the {tier} tier"))
    if adds_usage := key.lacks_usage and context.host.stream_usage and not context.override.rejects_stream_usage:
        message = "asked the stream for its usage; the extra chunk is hidden"
        changes.append(Change("stream_usage_added", "stream_options.include_usage", None, True, message))

    if context.is_observing:
        if refusal := result.refusal:
            changes.append(Change("refused", refusal.param, None, None, refusal.message))
        control = read_off_control(context, key)
        return replace(accept_request(context, key.last_effort), control=control, changes=tuple(changes))
    efforts = (None if control.drops_effort else result.effort, result.updates)
    edits = Edits(
        model=model if is_replaced else None,
        efforts=None if efforts == (key.effort, key.updates) else efforts,
        fields=control.edits,
        dropped=result.dropped,
        service_tier=tier,
        adds_usage=adds_usage,
    )
    accepted = accept_request(context, "none" if control.is_off else result.last_effort)
    return replace(accepted, control=control, edits=edits, changes=tuple(changes), refusal=result.refusal)


@lru_cache(maxsize=64)
def accept_request(context: RouteContext, named_effort: str | None) -> Validation:
    """Return the validation of a request that is sent as it is."""
    target, effort = context.target, named_effort or context.model.default_effort
    model_label = _format_label(target.model)
    effort_label = _format_label(effort or ("none" if context.model.reasoning is False else DEFAULT_EFFORT))
    return Validation(
        named_effort=named_effort,
        effort=effort,
        labels=Labels(target.route, model_label, effort_label, context.host.provider or "openai", target.host),
        output_history=HistoryKey(target.host, target.route, model_label, effort_label),
        reasoning_history=SampleKey(target.host, encode_key((target.route, model_label, effort_label)), "reasoning"),
    )


def is_reasoning(context: RouteContext, key: RequestKey, validation: Validation, *, has_history: bool) -> bool:
    if key.is_prewarm or validation.is_off:
        return False
    if context.reasons_within_cap is not None:
        return context.reasons_within_cap
    if has_history:  # only calls that reason have one, so another worker's history is evidence too
        return True
    requests_reasoning = key.last_effort is not None and validation.named_effort is not None
    return requests_reasoning or context.override.is_reasoning


def _format_label(name: str) -> str:
    return name[:_MAX_LABEL_LENGTH].encode(errors="replace").decode()
