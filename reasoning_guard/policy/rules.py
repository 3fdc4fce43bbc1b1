"""The keys of `[defaults]` and of a `[routes.*]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from reasoning_guard.context import TAG_NAME
from reasoning_guard.policy.labels import LabelSet
from reasoning_guard.registry.facts import RANK, Amount, Count, Effort, Flag, Level, TomlTable
from reasoning_guard.reports import Mode

MAX_SAMPLES = 1000
MAX_CANDIDATES = 8
SampleCount = Annotated[int, Field(strict=True, ge=1, le=MAX_SAMPLES)]
TokenCount = Annotated[int, Field(strict=True, ge=16)]


class Budget(TomlTable):
    usd: Amount = Field(description="The dollar limit per period.")
    per: Literal["hour", "day", "month"] = Field(description="The period, in UTC.")
    on_store_down: Literal["refuse", "allow"] = Field(
        default="refuse", description="What calls do while the store is unreachable."
    )


class NamedBudget(Budget):
    each: Annotated[str, Field(pattern=TAG_NAME)] | None = Field(
        default=None, description="A tag name. Each value gets an account; untagged calls share one."
    )
    routes: Annotated[tuple[str, ...], Field(min_length=1)] | None = Field(
        default=None, description="Route names or patterns. Defaults to all."
    )


class CascadeStage(TomlTable):
    """One entry of `ladder`: a cheaper model or effort to try before the call's own."""

    model: str | None = Field(default=None, description="Defaults to the call's.")
    effort: Effort | None = Field(default=None, description="Defaults to the call's.")
    n: SampleCount = Field(default=3, description="How many samples must agree to accept the stage's answer.")


class Reader(TomlTable):
    """The model that extracts answers from prose, and groups those that mean the same."""

    model: str | None = Field(default=None, description="Defaults to the call's.")
    effort: Effort | None = Field(default=None, description="Defaults to the model's lowest.")


class ComparisonOptions(TomlTable):
    """How votes and shadows extract and compare answers."""

    field: str | None = Field(default=None, description="Compares only this JSON field.")
    ignore: tuple[str, ...] = Field(default=(), description="Fields or tool arguments that need not agree.")
    choices: tuple[str, ...] | dict[str, tuple[str, ...]] | None = Field(
        default=None, description="The allowed labels, or a table of each label's aliases."
    )
    reader: Reader | Flag | None = Field(
        default=None,
        description="The model that extracts answers from prose: `{ model, effort }`, `true` or `false`. On by "
        "default in shadows, and with `choices`.",
    )

    @field_validator("choices")
    @classmethod
    def _check_choices(cls, choices: tuple[str, ...] | dict[str, tuple[str, ...]] | None) -> object:
        if choices is not None:
            LabelSet(choices)
        return choices


class Vote(ComparisonOptions):
    n: SampleCount = Field(default=9, description="The maximum number of samples.")
    rule: Literal["thrifty", "fixed", "beta"] | SampleCount = Field(
        default="thrifty", description="The early stopping rule, or the lead that wins."
    )
    wave: SampleCount | None = Field(default=None, description="The minimum number of samples sent at once.")
    spare: Annotated[int, Field(strict=True, ge=0, le=MAX_SAMPLES)] = Field(
        default=0, description="Hedged samples, which spend tokens to reduce latency."
    )
    effort: Effort | None = Field(default=None, description="The last stage's effort. Defaults to the call's.")
    ladder: tuple[CascadeStage, ...] = Field(
        default=(), description="A cascade of cheaper `{ model, effort, n }` stages to try first."
    )


class Candidate(TomlTable):
    """A model or effort to compare with the route's own."""

    model: str | None = Field(default=None, description="Defaults to the call's.")
    effort: Effort | None = Field(default=None, description="Defaults to the call's.")

    @model_validator(mode="after")
    def _check_has_setting(self) -> Self:
        if not (self.model or self.effort):
            raise ValueError("a candidate needs a `model`, an `effort` or both")
        return self


class Shadow(ComparisonOptions):
    candidates: Annotated[tuple[Candidate, ...], Field(min_length=1, max_length=MAX_CANDIDATES)] | None = Field(
        default=None, description="Up to 8 `{ model, effort }` tables. Defaults to the lower efforts."
    )
    share: Annotated[Amount, Field(le=1)] = Field(default=0.1, description="The maximum fraction of calls to repeat.")
    tolerance: Annotated[Amount, Field(gt=0, le=0.15)] = Field(
        default=0.02, description="The acceptable loss of agreement, at most 0.15."
    )
    adopt: Flag = Field(
        default=False, description="Switches to the cheapest proven candidate, and rolls back if it fails."
    )


class Match(TomlTable):
    """A call must meet every key that is set. In each name, `*` is a wildcard."""

    model: str | None = Field(default=None, description="The call's model.")
    tools: tuple[str, ...] = Field(default=(), description="Tools that the call offers, by name or type.")

    @model_validator(mode="after")
    def _check_has_condition(self) -> Self:
        if not (self.model or self.tools):
            raise ValueError("a match needs a `model`, `tools` or both")
        return self


class Rules(TomlTable):
    """The most common keys come first, since the manual lists them in this order."""

    effort: Effort | None = Field(default=None, description="The reasoning effort for calls that set none.")
    max_effort: Effort | None = Field(
        default=None, description="Lowers any higher effort. A model with none that low is refused."
    )
    max_reasoning_tokens: TokenCount | None = Field(
        default=None, description="Ends reasoning at this length, and forces an answer."
    )
    max_cap: TokenCount | None = Field(default=None, description="A hard limit on every attempt's output tokens.")
    on_invalid: Literal["raise", "repair", "warn"] = Field(
        default="raise", description="Handles a request that the model would reject."
    )
    mode: Mode = Field(default="enforce", description="Whether the rules are applied.")
    budget: Budget | None = Field(default=None, description="A [spending limit](budgets.md) for the table's routes.")
    vote: Vote | None = Field(default=None, description="Makes each `create` or `parse` a [majority vote](voting.md).")
    shadow: Shadow | None = Field(default=None, description="[Tests cheaper settings](shadows.md) on live traffic.")
    match: Match | None = Field(default=None, description="Selects calls that name no route.")
    model: str | None = Field(default=None, description="Replaces the call's model.")
    min_effort: Effort | None = Field(default=None, description="Increases any lower effort, the default included.")
    effort_budgets: dict[Level, Count] = Field(
        default={}, description="Overrides the [reasoning budget](reasoning.md) of each effort."
    )
    allow_pro: Flag = Field(default=False, description="Allows pro mode despite `max_effort`.")
    service_tier: Literal["auto", "default", "flex", "priority", "fast", "ultrafast", "scale"] | None = Field(
        default=None, description="For calls that set none."
    )
    headroom: Literal["enforce", "fit", "warn", "off"] = Field(
        default="enforce",
        description="`enforce` increases a low cap, `fit` also caps uncapped calls, and `warn` and `off` keep yours.",
    )
    headroom_factor: Annotated[Amount, Field(ge=1)] | None = Field(
        default=None, description="Fixes the recommended cap at this multiple of the p95 length."
    )
    truncation_retries: Annotated[int, Field(strict=True, ge=0, le=10)] = Field(
        default=1, description="Retries after an [unusable response](headroom.md)."
    )
    retry_allowance: Annotated[Amount, Field(le=1)] = Field(
        default=0.1, description="The fraction of answered output that increases and retries may waste."
    )
    raise_on: Literal["empty", "truncated", "never"] = Field(
        default="empty", description="Which responses raise `TruncatedError`."
    )
    force_answer: Flag = Field(default=False, description="Forces an answer if a response is still empty.")
    stop_loops: Flag = Field(default=True, description="Stops repetition loops.")
    preserve_reasoning: Flag = Field(default=True, description="Restores dropped reasoning state in tool loops.")

    @field_validator("vote", "shadow", mode="before")
    @classmethod
    def _expand_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            return {} if value else None  # TOML has no null
        return value

    @model_validator(mode="after")
    def _check_effort_order(self) -> Self:
        ranks = [RANK[effort] for effort in (self.min_effort, self.effort, self.max_effort) if effort]
        if ranks != sorted(ranks):
            raise ValueError("min_effort, effort and max_effort must be in ascending order")
        return self
