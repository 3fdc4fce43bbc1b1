"""What each name in `reasoning_guard.causes` means. A test fails if a name has no meaning here."""

from reasoning_guard.causes import ChangeCause, RefusalCause

CHANGES: dict[ChangeCause, str] = {
    "model_replaced": "The route's `model` replaced the one that the call named.",
    "model_retired": "Notice: the model is past its shutdown date. The call was sent anyway.",
    "unknown_model": "Notice: the model is not in the registry, so the request was not checked.",
    "unsupported_api": "Notice: the model may not be served on this API. The call was sent anyway.",
    "effort_ignored": "Notice: the server does not act on the effort or the limit in force. "
    "The message gives the evidence.",
    "effort_lifted": "The effort was raised to the route's `min_effort`.",
    "effort_lowered": "The effort was lowered to respect the route's `max_effort`.",
    "effort_repaired": "The model lacks the requested effort, so the nearest one that it has was sent.",
    "effort_set": "The call named no effort, so the route's `effort` was sent.",
    "effort_skipped": "Notice: the route's `effort` or `min_effort` was not applied, since the call names its own "
    "or it would cause a 400.",
    "effort_translated": "The effort was sent as [the server's own control](reasoning.md).",
    "param_dropped": "A parameter that the model refuses, such as `temperature`, was left out.",
    "reasoning_limited": "`max_reasoning_tokens` was sent as a budget, or the guard ended the reasoning at its limit.",
    "stream_usage_added": "A Chat stream was asked to include its usage, so that its tokens can be counted.",
    "tier_set": "The call named no service tier, so the route's `service_tier` was sent.",
    "unsupported_effort": "Notice: the model may not accept this effort. The call was sent anyway.",
    "unsupported_param": "Notice: the model may not accept this parameter. The call was sent anyway.",
    "cap_lowered": "Your cap was above `max_cap`, or above what the model or the server allows, and was lowered.",
    "cap_raised": "Your cap [was increased](headroom.md#when-a-cap-is-increased), since reasoning counts against it.",
    "cap_renamed": "The cap was sent under the name that this model or server reads, such as `max_completion_tokens`.",
    "cap_set": 'A call with no cap was given one, by `max_cap`, `headroom = "fit"` or a budget that is running low.',
    "cap_too_low": "Notice: an increase was due, but your cap was kept. The message says what prevented it.",
    "answer_forced": "The model was [made to answer](recovery.md#forced-answers) with no further reasoning.",
    "cap_retried": "The response was truncated, so the request was sent again with a larger cap.",
    "cap_undone": "The request failed in a way that its cap may have caused, and was sent again with a smaller one.",
    "cut_continued": "The response was truncated, and the server was asked to continue it.",
    "loop_stopped": "A [repetition loop](recovery.md#loops) was ended early.",
    "not_retried": "Notice: the response was incomplete and was not retried. The message says why.",
    "rate_limit_awaited": "The call waited for a token rate limit that earlier increases had drawn on.",
    "resampled": "The request was repeated at the same cap, since a higher one would not help.",
    "server_refused": "The server refused a setting. If applied, the call was sent again with a correction.",
    "unknown_finish_reason": "Notice: the finish reason is unknown, so the response counts as truncated.",
    "model_kept": "The conversation [stayed on its model](conversations.md#a-conversation-keeps-its-model), "
    "which is not the one that the route now chooses.",
    "prompt_cache_missed": "Notice: the guard changed the model or the effort within a conversation.",
    "reasoning_missing": "Reasoning state that the server requires is lost, so its placeholder was sent. "
    "On Responses, the ids of that turn's items were left out.",
    "reasoning_removed": "Reasoning state that the server rejects was taken out.",
    "reasoning_restored": "[Reasoning state](conversations.md) that the application had dropped was put back.",
    "route_unmatched": "Notice: the route's name is close to a `[routes.*]` table that it does not match.",
    "budget_awaited": "The call waited for other calls to release money that they had reserved.",
    "budget_skipped": 'The store was down, and `on_store_down = "allow"` let the call go on without its budget.',
    "refused": "Notice, in `observe` mode: enforcing the policy would have refused this call.",
    "field_unsettled": "Notice: no two samples of a vote or a shadow agreed on a field. "
    "If it need not agree, add it to [`ignore`](voting.md#records).",
    "sample_cached": "Notice: some of a vote's samples were cached copies of one response, and counted once.",
    "tag_missing": "Notice: the call lacks the tag that a budget's `each` names, so it was charged to the account "
    "that all such calls share.",
    "vote_skipped": "Notice: the route has a `vote`, but this call could not be voted on. The message says why.",
    "voted": "The route's `vote` drew several samples, and you got the winner.",
    "route_moved": "Shadows proved a cheaper setting, and the route moved to it.",
    "route_moved_back": "The cheaper setting is no longer proven, and the route went back to its own.",
    "setting_adopted": "This call was sent at the cheaper setting that the route has moved to.",
    "setting_undone": "The cheaper setting failed on this call, so it was sent again at the route's own.",
    "shadow_skipped": "Notice: the route has a `shadow`, but this call could not be shadowed or, "
    "with the `param` `adopt`, was not moved. The message says why.",
}

REFUSALS: dict[RefusalCause, str] = {
    "unsupported_api": "The model is not served on this API. Use the other one.",
    "unsupported_effort": 'The model lacks this effort. Choose another, or set `on_invalid = "repair"`.',
    "unsupported_param": "The model refuses a parameter. `error.param` names it.",
    "max_effort": "The route's `max_effort` cannot be kept: the model has no effort that low, the call asks for "
    "pro mode without `allow_pro`, or it uses persistent reasoning.",
    "budget_spent": "A budget, or a scope's `max_usd`, has too little left for the most that the call could cost.",
    "budget_unpriced": "A budget applies, and the model has no known price. Give it `prices` or `like`.",
    "store_down": "A budget applies, and the store that holds it cannot be reached.",
}
