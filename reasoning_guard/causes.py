"""The stable names under which changes and refusals are reported, counted and logged."""

from typing import Literal

ChangeCause = Literal[
    # The model
    "model_replaced",
    "model_retired",
    "unknown_model",
    "unsupported_api",
    # The effort and the other parameters
    "effort_ignored",
    "effort_lifted",
    "effort_lowered",
    "effort_repaired",
    "effort_set",
    "effort_skipped",
    "effort_translated",
    "param_dropped",
    "reasoning_limited",
    "stream_usage_added",
    "tier_set",
    "unsupported_effort",
    "unsupported_param",
    # The first cap
    "cap_lowered",
    "cap_raised",
    "cap_renamed",
    "cap_set",
    "cap_too_low",
    # What followed a truncation or an error
    "answer_forced",
    "cap_retried",
    "cap_undone",
    "cut_continued",
    "loop_stopped",
    "not_retried",
    "rate_limit_awaited",
    "resampled",
    "server_refused",
    "unknown_finish_reason",
    # Conversations
    "model_kept",
    "prompt_cache_missed",
    "reasoning_missing",
    "reasoning_removed",
    "reasoning_restored",
    # The route's policy
    "budget_awaited",
    "budget_skipped",
    "field_unsettled",
    "refused",
    "route_unmatched",
    "sample_cached",
    "tag_missing",
    "vote_skipped",
    "voted",
    # Shadows
    "route_moved",
    "route_moved_back",
    "setting_adopted",
    "setting_undone",
    "shadow_skipped",
]

UnsupportedCause = Literal["unsupported_api", "unsupported_effort", "unsupported_param"]
BudgetCause = Literal["budget_spent", "budget_unpriced", "store_down"]
RefusalCause = Literal[UnsupportedCause, "max_effort", BudgetCause]
