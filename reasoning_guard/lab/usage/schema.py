"""The fields of a log line that the report reads. Others are ignored, so the format can gain fields.

A field has a default if the lines of some release lack it, so that two rows of one call compare equal.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from reasoning_guard.reports import Outcome, ShadowFinding, TruncationCause

Tokens = Annotated[int, Meta(ge=0, lt=2**53)]
Amount = Annotated[float, Meta(ge=0, lt=2**53)]


class UsageRow(Struct, kw_only=True, gc=False):
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None
    reasoning_tokens: Tokens | None
    reasoning_is_estimated: bool = False
    output_is_estimated: bool = False


class CallUsageRow(UsageRow):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None


class AttemptRow(Struct, kw_only=True, gc=False):
    cap: Tokens | None
    outcome: Outcome
    usage: UsageRow
    cost_usd: Amount | None
    cut: TruncationCause | None
    error: str | None = None
    retry_of: str | None
    purpose: str | None = None
    choices: int = 1
    carried_tokens: Tokens = 0


class ChangeRow(Struct, kw_only=True, gc=False):
    cause: str
    param: str
    before: Any
    after: Any
    applied: bool


class CallRow(Struct, kw_only=True, gc=False):
    v: Literal[1]
    route: str
    model: str
    effort: str | None = None
    outcome: Outcome
    mode: Literal["enforce", "observe", "off"]
    changes: list[ChangeRow]
    attempts: list[AttemptRow]
    usage: CallUsageRow
    wasted_tokens: Tokens | None
    cost_usd: Amount | None
    cost_partial: bool
    reasoning_cost_usd: Amount | None
    wasted_cost_usd: Amount | None
    estimated_cost_usd: Amount | None = None
    unpriced: str | None
    started_at: Annotated[float, Meta(ge=0, lt=2**32)]
    duration_s: Amount | None = None
    first_token_s: Amount | None = None
    wait_s: Amount | None = None
    error: str | None = None
    error_type: str | None = None
    refused: str | None = None
    service_tier: str | None = None
    policy_version: str | None = None
    tags: dict[str, str] | None = None
    shadow_findings: tuple[ShadowFinding, ...] = ()
