"""What is the same for every call to one route, server, API and model. It is compiled once."""

from dataclasses import dataclass, field, replace
from datetime import date
from fnmatch import fnmatchcase

from reasoning_guard.apis import APIS
from reasoning_guard.apis.base import Api, Content, RequestKey
from reasoning_guard.apis.controls import EFFORT
from reasoning_guard.apis.dialect import Dialect, Fields
from reasoning_guard.apis.wire import Json, as_text
from reasoning_guard.policy.policy import Policy, Route
from reasoning_guard.policy.rules import Rules
from reasoning_guard.preflight.capabilities import Capabilities, CapabilityOverride
from reasoning_guard.pricing.cost import BATCH, Quote, compute_quote
from reasoning_guard.pricing.input_size import InputSize, bound_input_size
from reasoning_guard.pricing.rates import PriceList
from reasoning_guard.registry.facts import Model
from reasoning_guard.registry.host_facts import Continuation, Host
from reasoning_guard.registry.hosts import COMPATIBLE, find_host
from reasoning_guard.registry.models import UNKNOWN, find_model, is_name_for
from reasoning_guard.registry.reasoning_state import StateError, StateRule, Turns, load_state_rules
from reasoning_guard.reports import Change, Target

_DEFAULT_MAX_OUTPUT_TOKENS = 128_000
"""For a model with no known limit."""


@dataclass(frozen=True, slots=True, eq=False)
class RouteContext:
    target: Target
    route: Route
    rules: Rules
    api: Api
    host: Host
    dialect: Dialect = field(repr=False)
    model: Model
    override: CapabilityOverride
    capabilities: Capabilities
    prices: PriceList = field(repr=False)
    notices: tuple[Change, ...]
    is_observing: bool
    raise_on: str
    """The route's rule, or `"never"` in observe mode."""
    context_window: int | None
    thinking_follows_cap: bool
    reasons_within_cap: bool | None
    """Whether reasoning counts against the cap. `None` if only the model's responses can show it."""
    route_model: str | None
    """The route's `model`, unless the call names that model already."""
    cap_name: str | None
    """The only name of the cap that this model reads here, if its API has several."""
    finishes_closed_streams: bool
    state_rules: tuple[StateRule, ...] = field(repr=False)
    """Those that this server and model meet."""
    state_fields: Fields = field(repr=False)
    """The request fields that they test."""

    @property
    def continuation(self) -> Continuation | None:
        """How this server continues a truncated response, if it can."""
        how = self.host.continuation if self.host.continues and not self.override.rejects_continuation else None
        return how if how and self.api.name in how.apis else None

    @property
    def has_levels(self) -> bool:
        """Whether the level of an effort changes how long this model reasons here."""
        actor = self.host.effort_levels
        return actor == "server" or (actor == "template" and bool(self.model.efforts))

    @property
    def thinks_by_default(self) -> bool:
        return self.override.thinks_by_default or bool(self.model.reasoning and self.model.default_effort != "none")

    @property
    def shows_thinking(self) -> bool:
        return not (self.host.hides_thinking or self.model.apis)

    @property
    def ignored_controls(self) -> frozenset[str]:
        return self.override.ignored_controls | ({EFFORT} if self.host.effort_levels == "ignored" else set())

    def can_splice_stream(self, key: RequestKey) -> bool:
        """Whether a retry's events may follow the first attempt's ids. They may not if a request can name those."""
        is_stateless = key.declines_storage and self.shows_thinking  # hidden reasoning is encrypted with its id
        return is_stateless or not (self.api.has_reusable_ids and self.host.keeps_responses)

    def rejects_control(self, control: str, key: RequestKey, limit: int | None) -> bool:
        """Whether the server has rejected `control` for this `limit`, beside settings that this request has too."""
        return any(each.matches_request(control, key.settings, str(limit)) for each in self.override.rejected_settings)

    def select_state_turns(self, request: Json, *errors: StateError) -> Turns:
        """Return the turns of `request` on which the server wants its reasoning state, given its `errors`."""
        if not self.rules.preserve_reasoning:
            return "none"
        has_tools = bool(request.get("tools"))
        for error in (*errors, self.override.state_error if has_tools else None):
            if error and error.turns == "all" and not error.removes_state:
                return "all"
        values = self.state_fields.find(request).items()
        for rule in self.state_rules:
            if has_tools >= rule.has_tools and rule.request.items() <= values:
                return rule.turns
        return "tool_loop"

    def describe_request(self, request: Json, *, streams: bool) -> RequestKey:
        key = self.api.describe_request(request, streams=streams)
        if controls := self.dialect.read_controls(request):
            key = key._replace(controls=controls)
        if not key.caps and (default_cap := self.host.default_cap or self.override.default_cap):
            key = key._replace(caps=((self.cap_name or self.api.cap_names[-1], default_cap),), has_implied_cap=True)
        return key

    def read_contents(self, data: Json) -> list[Content]:
        return self.api.parse_contents(data, self.dialect)

    def apply_override(self, newer: CapabilityOverride) -> RouteContext:
        override = self.override.merge_override(newer)
        return replace(
            self,
            override=override,
            capabilities=Capabilities(self.target.model, self.model, self.api, override),
            cap_name=_find_cap_name(self.api, self.model, self.host, override, self.rules),
        )

    @property
    def max_output_tokens(self) -> int:
        return self.model.max_output_tokens or self.context_window or _DEFAULT_MAX_OUTPUT_TOKENS

    def build_quote(self, body: Json, size: InputSize, *, in_batch: bool = False) -> Quote | None:
        """`None` if the model has no price."""
        tiers = {BATCH} if in_batch else {None, as_text(body.get("service_tier"))}
        if not (tariffs := [tariff for tier in tiers if (tariff := self.prices.get_tariff(tier=tier))]):
            return None
        size = size._replace(tokens=min(size.tokens, self.context_window or size.tokens))
        has_uncapped_reasoning = not self.host.cap_bounds_reasoning and self.model.reasoning is not False
        return compute_quote(
            body, size, tariffs, uncapped_tokens=self.max_output_tokens if has_uncapped_reasoning else 0
        )

    def compute_max_cost(self, body: Json, output_tokens: int) -> float | None:
        """An upper bound on one attempt, or `None` if the model has no price."""
        return (
            None
            if (found := self.build_quote(body, bound_input_size(body))) is None
            else found.compute_cost(output_tokens)
        )

    def copy_for_route(self, route: Route, policy: Policy) -> RouteContext:
        """Return the context of the same server and model on another route, without compiling them again."""
        route_model_name, name = route.rules.model, self.target.model
        return replace(
            self,
            target=replace(self.target, route=route.name),
            route=route,
            rules=route.rules,
            is_observing=route.rules.mode != "enforce",
            raise_on=route.rules.raise_on if route.rules.mode == "enforce" else "never",
            route_model=None
            if not route_model_name or is_name_for(route_model_name, name, self.host, policy.models)
            else route_model_name,
            cap_name=_find_cap_name(self.api, self.model, self.host, self.override, route.rules),
        )


def compile_context(
    target: Target, policy: Policy, route: Route, override: CapabilityOverride, server_kind: str | None
) -> RouteContext:
    """`server_kind` is for a server whose address does not tell."""
    api = APIS[target.api]
    host = find_host(target.host, policy.hosts, server_kind)
    layers = (policy.models, host.models)
    model = find_model(target.model, layers, host)
    state_rules = tuple(rule for rule in load_state_rules().rules if rule.matches_target(target, host.kind))
    context = RouteContext(
        target=target,
        route=route,
        rules=route.rules,
        api=api,
        host=host,
        dialect=Dialect(host, marks_thinking=not model.apis and model.reasoning is not False),
        model=model,
        override=override,
        capabilities=Capabilities(target.model, model, api, override),
        prices=PriceList(target.model, host, layers, address=target.host),
        notices=_build_notices(target.model, model, host),
        is_observing=False,
        raise_on=route.rules.raise_on,
        context_window=host.context_window or model.context_window,
        thinking_follows_cap=any(fnmatchcase(target.model, pattern) for pattern in host.thinking_follows_cap),
        reasons_within_cap=host.cap_bounds_reasoning and model.reasoning,
        route_model=None,
        cap_name=None,
        finishes_closed_streams=host.finishes_closed_stream(target.model),
        state_rules=state_rules,
        state_fields=Fields(path for rule in state_rules for path in rule.request),
    )
    return context.copy_for_route(route, policy)


def _find_cap_name(api: Api, model: Model, host: Host, override: CapabilityOverride, rules: Rules) -> str | None:
    if len(api.cap_names) == 1:
        return None
    accepted = [name for name in api.cap_names if name not in model.refuses]
    if rules.max_cap and host.kind == COMPATIBLE and not model.apis:
        accepted = accepted[-1:]  # an unidentified server may ignore the newer name, and `max_cap` must hold
    return override.cap_name or host.cap_name or (accepted[0] if len(accepted) == 1 else None)


def _build_notices(name: str, model: Model, host: Host) -> tuple[Change, ...]:
    if model is UNKNOWN:
        message = f'{name!r} is not in the registry, so it is not checked. Describe it under [models."{name}"].'
        return (Change("unknown_model", "model", before=name, after=name, message=message, applied=False),)
    if model.shutdown and host.provider != "azure" and model.shutdown <= date.today():
        message = f"OpenAI retired {name} on {model.shutdown}."
        if model.successor:
            message += f" Its successor is {model.successor}."
        return (Change("model_retired", "model", before=name, after=name, message=message, applied=False),)
    return ()
