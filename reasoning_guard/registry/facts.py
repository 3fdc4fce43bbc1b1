"""The schema of a model's table, in the registry's data files and in a policy's `[models.*]`."""

import json
import re
import unicodedata
from datetime import date
from functools import reduce
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from reasoning_guard.reports import ApiName as ApiName

Level = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Effort = Literal["none", Level]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
RANK: dict[str | None, int] = {effort: rank for rank, effort in enumerate(EFFORTS)}

Parameter = Literal[
    "temperature", "top_p", "penalties", "logprobs", "stop", "logit_bias", "prediction", "max_tokens", "chat_tools"
]  # fmt: skip

Count = Annotated[int, Field(strict=True, gt=0)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]


class TomlTable(BaseModel):
    """A TOML table: frozen, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_field(cls, value: object, info: ValidationInfo) -> object:
        return _normalize_value(value, cls.model_fields[str(info.field_name)].annotation)

    def get_explicit_fields(self) -> dict[str, object]:
        """Return the keys that were set explicitly, for merging into another table."""
        return {key: getattr(self, key) for key in self.model_fields_set}


def _normalize_value(value: Any, annotation: Any) -> Any:
    """Accept a fixed choice in any letter case, and a number or a boolean in quotes. Free text is never changed."""
    if not isinstance(value, str | dict | list | tuple):
        return value
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _normalize_value(value, arguments[0])
    if origin is Union:
        return value if str in arguments else reduce(_normalize_value, arguments, value)
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip().lower()
        if origin is Literal:
            return next((choice for choice in arguments if str(choice).lower() == text), value)
        if annotation in (int, float, bool) and re.fullmatch(r"true|false|(0|[1-9][0-9]*)(\.[0-9]+)?", text):
            return json.loads(text)
    elif isinstance(value, dict):
        if origin is dict:
            return {_normalize_value(k, arguments[0]): _normalize_value(v, arguments[1]) for k, v in value.items()}
    elif origin in (tuple, list, frozenset):
        return [_normalize_value(item, arguments[0]) for item in value]
    return value


class LongContext(TomlTable):
    above: Count = Field(description="Input tokens above which the whole request is repriced.")
    input: Amount = Field(description="Factor on the input and cache rates.")
    output: Amount = Field(description="Factor on the output rate.")


class Prices(TomlTable):
    input: Amount = Field(description="Dollars per million input tokens.")
    output: Amount = Field(description="Dollars per million output tokens, reasoning included.")
    cache_read: Amount | None = Field(default=None, description="Per million cached tokens. Defaults to `input`.")
    cache_write: Amount | None = Field(default=None, description="Per million cache writes. Defaults to `input`.")
    tiers: dict[str, Amount] = Field(default={}, description="Factor per service tier, such as `{ flex = 0.5 }`.")
    long_context: LongContext | None = Field(default=None, description="`{ above = 272000, input = 2, output = 1.5 }`.")


class ModelFacts(TomlTable):
    """What a model accepts. An omitted key is unknown, and never causes a refusal."""

    like: str | None = Field(default=None, description="The model to inherit facts and prices from.")
    reasoning: Flag | None = Field(default=None, description="Whether it is a reasoning model.")
    apis: tuple[ApiName, ...] | None = Field(default=None, description="The APIs that serve it.")
    efforts: tuple[Effort, ...] | None = Field(default=None, description="The efforts it accepts.")
    chat_efforts: tuple[Effort, ...] | None = Field(default=None, description="The efforts on Chat, if they differ.")
    default_effort: Effort | None = Field(default=None, description="The effort in force when a call names none.")
    modes: tuple[str, ...] | None = Field(default=None, description="The values of `reasoning.mode` it accepts.")
    summary: Flag | None = Field(default=None, description="Whether it gives reasoning summaries.")
    verbosity: tuple[str, ...] | None = Field(default=None, description="The verbosity levels it accepts.")
    refuses: tuple[Parameter, ...] = Field(default=(), description="Parameters refused at every effort.")
    refuses_while_reasoning: tuple[Parameter, ...] = Field(
        default=(), description="Parameters refused unless the effort in force is `none`."
    )
    refuses_with_effort: tuple[Parameter, ...] = Field(
        default=(), description="Parameters refused only when the call names an effort other than `none`."
    )
    takes_n: Flag | None = Field(default=None, description="Whether Chat takes an explicit `n`.")
    max_n: Count | None = Field(default=None, description="The largest `n`.")
    context_window: Count | None = Field(default=None, description="Input and output tokens together.")
    max_input_tokens: Count | None = Field(default=None, description="The maximum input length.")
    max_output_tokens: Count | None = Field(default=None, description="The maximum cap.")
    released: date | None = Field(default=None, description="The release date, on which a surcharge can depend.")
    shutdown: date | None = Field(default=None, description="The retirement date.")
    successor: str | None = Field(default=None, description="The replacement for a retired model.")
    prices: Prices | None = Field(default=None, description="Replaces the bundled rates.")

    def get_efforts(self, api: ApiName) -> tuple[Effort, ...] | None:
        if self.reasoning is False:
            return ()
        return self.chat_efforts if api == "chat" and self.chat_efforts is not None else self.efforts


class Model(ModelFacts):
    """A family in the registry, or one merged with a policy's table."""

    family: str | None = None
    ids: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    checked: date | None = None
    weak: tuple[str, ...] = ()
    note: str | None = None

    def is_verified(self, fact: str, value: object = None) -> bool:
        """Whether a call may be refused on `fact`. An entry `fact.value` in `weak` exempts only that value."""
        return fact not in self.weak and f"{fact}.{value}" not in self.weak
