"""The schema of a server's table, in `hosts.toml` and in a policy's `[hosts.*]`.

A response field is named by its dotted path, such as `usage.cost`. At a list, a path takes the first item.
"""

from datetime import date
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from reasoning_guard.registry.facts import Amount, ApiName, Count, Flag, ModelFacts, TomlTable

Text = Annotated[str, Field(min_length=1)]
Scalar = bool | int | float | str
CapName = Literal["max_tokens", "max_completion_tokens"]
UsagePart = Literal["usage", "cached", "cache_write", "reasoning"]
ErrorCategory = Literal["cap_spent", "filtered", "effort", "cap"]
Ending = Literal[
    "failed", "abandoned", "pending", "length", "context", "loop", "interrupted", "stopped", "filtered", "steered",
    "finished",
]  # fmt: skip
"""In order of severity. A new sample may avoid `interrupted`, and nothing is known to avoid `stopped`."""


class CostField(TomlTable):
    field: Text = Field(description="The response field that holds the cost.")
    per_dollar: Annotated[Amount, Field(gt=0)] = Field(default=1, description="Units per dollar.")
    zero_is_free: Flag = Field(default=True, description="If false, a cost of 0 means unknown.")
    plus: Text | None = Field(default=None, description="The field of a second amount, which is billed separately.")
    plus_when: Text | None = Field(default=None, description="The field that is true when `plus` applies.")


class Continuation(TomlTable):
    """How to send a truncated response back as the last assistant message (prefill), so that the model continues it."""

    apis: tuple[ApiName, ...] = Field(default=("chat",), description="The APIs on which it works.")
    thinking_field: Text | None = Field(
        default=None, description="The Chat message field for the reasoning. If unset, it goes in the text."
    )
    opener: str = Field(default="<think>\n", description="The marker before reasoning in the text.")
    closer: str = Field(default="</think>", description="The marker after it.")
    message: dict[str, Any] = Field(default={}, description="Extra fields for that message.")
    request: dict[str, Any] = Field(default={}, description="Extra fields for the request.")
    keeps_format: Flag = Field(default=False, description="Whether partial JSON is completed to its schema.")


class Surcharge(TomlTable):
    factor: Amount
    released_from: date


class HostFacts(TomlTable):
    """How a server differs from the OpenAI API."""

    like: str | None = Field(default=None, description="The server kind in `hosts.toml` to inherit from.")

    # Requests
    cap_name: CapName | None = Field(default=None, description="The only cap parameter that its Chat API reads.")
    cap_bounds_reasoning: Flag = Field(
        default=True, description="If false, the cap limits only the answer, and is never increased."
    )
    stream_usage: Flag = Field(default=True, description="Whether to ask Chat streams for their usage.")
    thinking_follows_cap: tuple[str, ...] = Field(
        default=(),
        description="Model patterns whose reasoning budget is derived from the cap, which is then not increased.",
    )
    default_cap: Count | None = Field(default=None, description="The cap that it applies to a request without one.")
    stops_on_disconnect: Flag = Field(
        default=False, description="Whether it stops generating when the connection of an unstreamed call closes."
    )
    continues: Flag = Field(default=False, description="Whether to continue truncated responses, using `continuation`.")
    continuation: Continuation | None = Field(
        default=None, description="The request format for continuing a truncated response."
    )
    keeps_responses: Flag = Field(
        default=True, description="Whether a later request can reference a response or its items by id."
    )
    context_window: Count | None = Field(default=None, description="The server's own limit on input plus output.")
    finishes_closed_streams: tuple[str, ...] = Field(
        default=(),
        description="Model patterns whose response it finishes, and bills, after a stream is closed. "
        "The last that matches decides, and one that starts with `!` is an exception.",
    )

    # Reasoning controls
    effort_levels: Literal["server", "template", "ignored"] = Field(
        default="server",
        description="What acts on an effort's level. A `template` does only for a model that lists `efforts`.",
    )
    thinking_switches: tuple[Text, ...] = Field(
        default=("effort",),
        description="How to disable reasoning, in the order tried: `effort`, or a key of `thinking_off`.",
    )
    thinking_budget: str | None = Field(default=None, description="The request field that limits reasoning tokens.")
    thinking_budget_request: dict[str, Scalar] = Field(default={}, description="Extra fields to send with a budget.")
    thinking_budget_message: Text | None = Field(
        default=None, description="The request field for the phrase that closes reasoning at its budget."
    )
    min_thinking_budget: Count | None = Field(
        default=None, description="The lowest budget that it accepts. Such a budget must also be below the cap."
    )
    excludes_effort: tuple[Text, ...] = Field(
        default=(), description="Request fields that cannot be combined with an effort."
    )
    budget_enables_thinking: Flag = Field(default=False, description="Whether sending a budget enables reasoning.")
    thinking_off: dict[str, Scalar] = Field(
        default={}, description="Adds request fields, each with the value that disables reasoning."
    )

    # Responses
    finish_reasons: dict[str, Ending] = Field(
        default={}, description="Adds finish reasons and statuses, each with its meaning."
    )
    reports_cuts: Flag = Field(
        default=False, description="Whether the Responses API reports truncation by the context window."
    )
    hides_thinking: Flag = Field(default=False, description="Whether it returns at most a summary of the reasoning.")
    thinking_fields: tuple[Text, ...] = Field(default=(), description="Adds message fields that hold reasoning.")
    thinking_markers: dict[Text, Text] = Field(
        default={}, description="Adds opening markers of reasoning in text, each with its closing marker."
    )
    refusals: dict[ErrorCategory, tuple[Text, ...]] = Field(
        default={},
        description="Adds error phrases: for an exhausted cap, a filtered prompt, the effort parameter and the cap "
        "parameter.",
    )

    # Usage and cost
    usage_fields: dict[UsagePart, tuple[Text, ...]] = Field(
        default={}, description="Adds paths of the usage object, or of one count."
    )
    counts_reasoning: Flag = Field(default=True, description="Whether a reasoning count of zero is trusted.")
    reasoning_in_total: Flag = Field(default=False, description="Reasoning shows only as a gap in `total_tokens`.")
    usage_covers_all_choices: Flag = Field(default=True, description="Whether usage counts every choice when `n` > 1.")
    reports_cost: tuple[CostField, ...] = Field(
        default=(),
        description="Where a response states its cost. The first present is used, without `price_factor`. `true` "
        "means `usage.cost`, in dollars.",
    )
    fee_fields: tuple[Text, ...] = Field(
        default=(), description="Adds fields that, when set, show a fee that the token counts leave out."
    )
    provider: str | None = Field(default=None, description="The `genai-prices` provider whose rates apply.")
    price_factor: Amount = Field(default=1.0, description="Factor on every rate: a surcharge or your discount.")
    surcharge: Surcharge | None = Field(
        default=None, description="An extra `factor` for models released on or after `released_from`."
    )

    # Models
    model_prefixes: tuple[Text, ...] = Field(default=(), description="Adds prefixes to strip from model names.")
    model_suffixes: tuple[Text, ...] = Field(default=(), description="Adds suffixes to strip from model names.")
    names_deployments: Flag = Field(default=False, description="Whether `model` is a customer's deployment name.")
    models: dict[str, ModelFacts] = Field(default={}, description="`[models.*]` tables for this server only.")

    @field_validator("reports_cost", mode="before")
    @classmethod
    def _expand_cost_flag(cls, value: object) -> object:
        if not isinstance(value, bool):
            return value
        default_field = {
            "field": "usage.cost",
            "plus": "usage.cost_details.upstream_inference_cost",
            "plus_when": "usage.is_byok",
        }
        return [default_field] if value else []


ADDITIVE_KEYS = (
    "thinking_off",
    "thinking_budget_fields",
    "effort_fields",
    "finish_reasons",
    "thinking_fields",
    "thinking_markers",
    "refusals",
    "usage_fields",
    "fee_fields",
    "model_prefixes",
    "model_suffixes",
)
"""A table extends the inherited values of these keys, and replaces those of the others."""


class Host(HostFacts):
    """A server kind in `hosts.toml`, or one merged with a policy's tables. A policy cannot set the keys below."""

    kind: str = "compatible"
    addresses: tuple[str, ...] = ()
    header_patterns: dict[str, str] = Field(default_factory=dict)
    response_patterns: dict[str, str] = Field(default_factory=dict)
    thinking_budget_fields: tuple[str, ...] = ()
    effort_fields: tuple[str, ...] = ()
    """Every request field in which a caller can set a budget or an effort, for `max_effort` to lower."""
    context_multiple: int | None = None
    """Without `context_window`, a token total that is a multiple of this is taken to have filled the context."""
    evidence: Literal["live", "replayed", "read"] | None = None
    source: str | None = None
    checked: date | None = None

    def finishes_closed_stream(self, model: str) -> bool:
        matching = [each for each in self.finishes_closed_streams if fnmatchcase(model, each.removeprefix("!"))]
        return bool(matching) and not matching[-1].startswith("!")
