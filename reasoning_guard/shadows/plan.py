"""Compiles a route's `shadow` for a request: its own setting, its candidates and how to compare them."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from reasoning_guard.apis.base import Api, RequestKey
from reasoning_guard.apis.repeatability import list_tool_names
from reasoning_guard.apis.wire import Json, as_object, as_objects
from reasoning_guard.guard.guard import Guard
from reasoning_guard.policy.rules import Candidate, Shadow
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.validation import Validation, validate_request
from reasoning_guard.pricing.cost import estimate_input_tokens
from reasoning_guard.registry.facts import EFFORTS, RANK
from reasoning_guard.reports import Setting, Target
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.shadows.study import StudyConfig, StudyKey
from reasoning_guard.stores.base import encode_key
from reasoning_guard.telemetry.backend import Series

_COMPARISON_OPTIONS = ("field", "ignore", "choices", "reader")


class ShadowPlan(NamedTuple):
    key: StudyKey
    document_key: str
    series: Sequence[Series]
    config: StudyConfig
    max_share: float
    vote_effort: str | None
    """On a route that votes, the route's own setting is that of the vote."""
    valid_candidates: tuple[Setting, ...]
    """Those that accept this request's parameters."""
    comparison: Settings


def compile_plan(guard: Guard, context: RouteContext, key: RequestKey, shadow: Shadow) -> ShadowPlan | str:
    """Return a string with the reason if the request cannot be shadowed."""
    vote, target = context.rules.vote, context.target
    if context.is_observing:
        return "the route only observes"
    if key.sampling_obstacle or key.has_hosted_tools:
        return key.sampling_obstacle or "its hosted tools would run and be billed again"
    if key.updates:
        return "its input changes the effort"
    if vote and vote.ladder:
        return "its vote has a `ladder`, which chooses the setting"
    vote_effort = vote.effort if vote and not key.streams else None  # a stream is not voted on
    own = validate_request(context, key._replace(effort=vote_effort or key.effort))

    validity: dict[Setting, bool] = {}
    for candidate in shadow.candidates or _list_lower_efforts(context, own):
        other = guard.get_pinned_context(replace(target, model=candidate.model or target.model))
        effort = candidate.effort or own.named_effort
        if not candidate.effort and effort and other.capabilities.check_effort(effort):
            effort = None
        is_own = other.target == target and (effort or other.model.default_effort) == own.effort
        is_reachable = other.target == target or "/deployments/" not in target.host  # Azure then ignores `model`
        if is_reachable and _is_allowed(other, effort) and not is_own:
            checked = validate_request(other, key._replace(model=other.target.model, effort=effort))
            validity[Setting(other.target.model, effort)] = not checked.refusal and checked.named_effort == effort
    if not validity:
        return f"{target.model} has no candidate that it takes and the route allows. Name some in `candidates`"

    options: dict[str, Any] = (vote.get_explicit_fields() if vote else {}) | shadow.get_explicit_fields()
    comparison = Settings(strategy="vote", **{name: options[name] for name in options.keys() & _COMPARISON_OPTIONS})
    checksum = _compute_checksum(comparison.field, comparison.choices, *sorted(comparison.ignore))
    study_key = StudyKey(target.host, target.route, target.api, own.labels.model, own.labels.effort, checksum)
    return ShadowPlan(
        key=study_key,
        document_key=encode_key(study_key),
        series=guard.telemetry.get_series(own.labels, context.route.table),
        config=StudyConfig(tuple(validity), shadow.tolerance, shadow.adopt),
        max_share=shadow.share,
        vote_effort=vote_effort,
        valid_candidates=tuple(setting for setting, is_valid in validity.items() if is_valid),
        comparison=comparison,
    )


def classify_request(api: Api, key: RequestKey, request: Json) -> str:
    """Return the kind of call, as "TOOLS-SHAPE". Both parts are stored checksums, independent of the prompt's text."""
    parts = (part for message in as_objects(api.get_messages(request)) for part in as_objects(message.get("content")))
    media = {name for part in parts if "text" not in (name := str(part.get("type")))}
    fields = sorted(map(str, as_object(api.get_schema(request).get("properties"))))
    magnitude = len(str(max(estimate_input_tokens(request), 1000)))
    shape = _compute_checksum(key.follows_tool_result, key.requests_json, fields, sorted(media), magnitude)
    return f"{_compute_checksum(*sorted(list_tool_names(request)))}-{shape}"


def apply_setting(guard: Guard, target: Target, request: Json, setting: Setting) -> tuple[RouteContext, Json]:
    context = guard.get_pinned_context(replace(target, model=setting.model))
    return context, context.api.set_efforts({**request, "model": setting.model}, setting.effort, ())


def _compute_checksum(*values: object) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


def _list_lower_efforts(context: RouteContext, own: Validation) -> list[Candidate]:
    supported = context.capabilities.efforts
    if supported is None:
        supported = ("low", "medium") if own.named_effort else ()
    lower = EFFORTS[: RANK.get(own.effort, RANK["medium"])]  # an unknown default is most likely medium
    return [Candidate(effort=effort) for effort in lower if effort in supported]


def _is_allowed(context: RouteContext, effort: str | None) -> bool:
    if context.capabilities.check_api() or (effort and context.capabilities.check_effort(effort)):
        return False
    effort = effort or context.model.default_effort or ("none" if context.model.reasoning is False else "medium")
    return RANK[context.rules.min_effort or "none"] <= RANK.get(effort, -1) <= RANK[context.rules.max_effort or "max"]
