"""What one model accepts on one API and server: the registry's facts, and overrides learned from the server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reasoning_guard.apis.base import Api, Setting
from reasoning_guard.registry.facts import EFFORTS, Model
from reasoning_guard.registry.reasoning_state import StateError

# The registry's name for each request parameter.
_FACTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "frequency_penalty": "penalties",
    "presence_penalty": "penalties",
    "logprobs": "logprobs",
    "top_logprobs": "logprobs",
    "include": "logprobs",
    "stop": "stop",
    "logit_bias": "logit_bias",
    "prediction": "prediction",
    "tools": "chat_tools",
    "functions": "chat_tools",
}
_ONE_BY_DEFAULT = ("temperature", "top_p", "n")
_STYLE_ONLY = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "verbosity", "text.verbosity")


class RejectedSetting(NamedTuple):
    """A server may refuse a value only beside some other, so the whole of the request's settings is kept."""

    param: str
    settings: frozenset[Setting]
    """Without the parameter itself, if it was refused whatever its value."""
    effort: str | None

    def matches_request(self, param: str, settings: Collection[Setting], effort: str | None) -> bool:
        return param == self.param and effort == self.effort and self.settings.issubset(settings)


@dataclass(frozen=True, slots=True)
class CapabilityOverride:
    """`None` is not known. It steers repairs and the guard's own choices, and no call is refused on it."""

    rejected_efforts: frozenset[str] = frozenset()
    offered_efforts: tuple[str, ...] | None = None
    """Those that a refusal named in their place."""
    rejected_settings: frozenset[RejectedSetting] = frozenset()
    cap_name: str | None = None
    rejects_stream_usage: bool = False
    rejects_continuation: bool = False
    rejected_tier: str | None = None
    is_reasoning: bool = False
    thinks_by_default: bool = False
    """It has reasoned on a request that did not ask it to."""
    ignored_controls: frozenset[str] = frozenset()
    default_cap: int | None = None
    has_fixed_cap: bool = False
    """Sending a cap did not lengthen a response that was truncated without one."""
    min_caps: frozenset[tuple[str | None, int]] = frozenset()
    """Efforts, each with a cap below which the server rejects it."""
    state_error: StateError | None = None
    """What the server answers to reasoning state, or to the lack of it."""

    def merge_override(self, newer: CapabilityOverride) -> CapabilityOverride:
        return CapabilityOverride(
            rejected_efforts=self.rejected_efforts | newer.rejected_efforts,
            offered_efforts=self.offered_efforts if newer.offered_efforts is None else newer.offered_efforts,
            rejected_settings=self.rejected_settings | newer.rejected_settings,
            cap_name=newer.cap_name or self.cap_name,
            rejects_stream_usage=self.rejects_stream_usage or newer.rejects_stream_usage,
            rejects_continuation=self.rejects_continuation or newer.rejects_continuation,
            rejected_tier=newer.rejected_tier or self.rejected_tier,
            is_reasoning=self.is_reasoning or newer.is_reasoning,
            thinks_by_default=self.thinks_by_default or newer.thinks_by_default,
            ignored_controls=self.ignored_controls | newer.ignored_controls,
            default_cap=newer.default_cap or self.default_cap,
            has_fixed_cap=self.has_fixed_cap or newer.has_fixed_cap,
            min_caps=self.min_caps | newer.min_caps,
            state_error=newer.state_error or self.state_error,
        )


class Violation(NamedTuple):
    param: str
    value: object
    problem: str
    fix: str
    is_verified: bool

    @property
    def is_default(self) -> bool:
        """Leaving the parameter out means the same."""
        return self.value is None or self.value == (1 if self.param in _ONE_BY_DEFAULT else 0)

    @property
    def is_droppable(self) -> bool:
        """Leaving it out changes neither the task nor the shape of the response."""
        return self.param in _STYLE_ONLY


class Capabilities:
    def __init__(self, name: str, model: Model, api: Api, override: CapabilityOverride) -> None:
        self.name, self.model, self.api, self._override = name, model, api, override
        self.efforts: Sequence[str] | None = model.get_efforts(api.name)
        if override.rejected_efforts:
            offered = next(e for e in (override.offered_efforts, self.efforts, EFFORTS) if e is not None)
            self.efforts = [effort for effort in offered if effort not in override.rejected_efforts]
        self.description = f"{name} on {api.title}"

    def check_api(self) -> Violation | None:
        apis = self.model.apis
        if apis is None or self.api.name in apis:
            return None
        problem, fix = f"{self.description} is not served", f"Call {self.api.other_api}" if apis else "Use its own API"
        return Violation("model", self.name, problem=problem, fix=fix, is_verified=self.model.is_verified("apis"))

    def check_effort(self, effort: str) -> Violation | None:
        model, was_rejected = self.model, effort in self._override.rejected_efforts
        listed = model.get_efforts(self.api.name)
        if not was_rejected and (listed is None or effort in listed or effort in (self.efforts or ())):
            return None
        fact = "chat_efforts" if effort in (model.efforts or ()) else "efforts"
        fix = f"Use one of: {', '.join(self.efforts)}" if self.efforts else "It takes no effort, so leave it out"
        if fact == "chat_efforts" and not was_rejected:
            fix += f"; or call {self.api.other_api}, which accepts it"
        problem = f"{self.description} does not accept {self.api.effort_param}={effort!r}"
        is_verified = not was_rejected and model.is_verified(fact, effort)
        return Violation(self.api.effort_param, effort, problem=problem, fix=fix, is_verified=is_verified)

    def check_settings(self, settings: Sequence[Setting], effort: str | None) -> list[Violation]:
        """`effort` is the one the request names, if any."""
        return [found for setting in settings if (found := self._check_setting(setting, settings, effort))]

    def _check_setting(self, setting: Setting, settings: Sequence[Setting], effort: str | None) -> Violation | None:
        param, value = setting
        model, fact = self.model, _FACTS.get(param)
        in_force = effort or model.default_effort

        def build_violation(fix: str, *, is_verified: bool, when: str = "") -> Violation:
            shown = param if isinstance(value, bool) else f"{param}={value!r}"
            return Violation(
                param,
                value,
                problem=f"{self.description} does not accept {shown}{when}",
                fix=fix,
                is_verified=is_verified,
            )

        fix = f"Call {self.api.other_api} for function tools" if fact == "chat_tools" else "Leave it out"
        if any(refused.matches_request(param, settings, effort) for refused in self._override.rejected_settings):
            return build_violation(fix, is_verified=False, when=" (the server said so)")
        if fact in model.refuses:
            return build_violation(fix, is_verified=model.is_verified(fact, effort or "omitted"))
        if fact is not None and in_force != "none":
            if fact in model.refuses_while_reasoning or (effort and fact in model.refuses_with_effort):
                is_verified = model.is_verified(fact, effort or "omitted") and in_force is not None
                when = f" at effort {in_force!r}" + ("" if effort else ", its default")
                return build_violation(f"{fix}, or set the effort to 'none'", is_verified=is_verified, when=when)
            return None

        if param == "n" and model.reasoning and not model.takes_n and value in (1, None):
            return build_violation(fix, is_verified=False)
        if param == "n" and model.max_n and isinstance(value, int) and value > model.max_n:
            return build_violation(f"Use at most {model.max_n}, or client.vote", is_verified=model.is_verified("max_n"))
        if param == "reasoning_effort" and model.reasoning is not None:
            return build_violation(fix, is_verified=False)  # a null effort
        if param == "reasoning.summary" and model.summary is False:
            return build_violation(fix, is_verified=model.is_verified("summary"))
        fact, choices = ("modes", model.modes) if param == "reasoning.mode" else ("verbosity", model.verbosity)
        if param in ("reasoning.mode", "verbosity", "text.verbosity") and choices and value not in choices:
            return build_violation(f"Use one of: {', '.join(choices)}", is_verified=model.is_verified(fact, value))
        return None
