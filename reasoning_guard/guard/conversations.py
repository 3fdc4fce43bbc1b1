"""Decides whether a request is part of a conversation, and keeps that conversation on its model."""

from collections.abc import Callable
from dataclasses import replace

from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.budgets.scopes import ScopeLimits, Scopes, merge_tags
from reasoning_guard.conversations.conversation import Conversation, Credentials
from reasoning_guard.effects import Flow, Send
from reasoning_guard.guard.guard import Guard
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.validation import validate_request


def open_conversation(
    guard: Guard,
    context: RouteContext,
    request: Json,
    scopes: Scopes,
    credentials: Credentials | Callable[[], Send],
    *,
    is_vote: bool = False,
) -> Flow[Conversation | None]:
    """Return `None` if no other request can depend on this one. A function returns an effect that has `credentials`."""
    rules, messages = context.rules, request.get(context.api.messages_param)
    messages = messages if type(messages) is list else []
    may_change_model = is_vote or guard.can_reload_policy or rules.model or rules.vote or rules.shadow
    may_have_state = rules.preserve_reasoning and context.model.reasoning is not False
    is_budgeted = bool(context.route.budgets or (scopes and ScopeLimits(scopes)))

    has_turns = bool(may_change_model or may_have_state) and _has_turns(context, request, messages)
    has_sized_history = is_budgeted and len(messages) > 2
    may_start_chain = (may_change_model or is_budgeted or guard.policy.has_max_effort) and context.api.has_reusable_ids
    is_chained = request.get("previous_response_id") or request.get("conversation")
    if not (has_turns or has_sized_history or may_start_chain or is_chained):
        return None
    conversation = None
    try:
        conversation = Conversation(guard.shared.turns, context, request, is_budgeted=is_budgeted)
        if has_turns or has_sized_history:
            resolved = (yield credentials()) if callable(credentials) else credentials
            conversation.find_turns(resolved, merge_tags(scopes), records_outputs=has_turns)
    except Exception as fault:  # the SDK or the server reports a malformed request
        guard.telemetry.record_fault("conversations", fault)
    return conversation


def _has_turns(context: RouteContext, request: Json, messages: list[object]) -> bool:
    """The last step of an agent often offers no tools, and only follows a tool's result."""
    last = as_object(messages[-1]) if messages else {}
    is_tool_loop = request.get("tools") or last.get("role") == "tool" or "call_id" in last
    return bool(is_tool_loop) or context.select_state_turns(request) == "all"


def keep_model(guard: Guard, context: RouteContext, request: Json, conversation: Conversation | None) -> RouteContext:
    """Return the context of the conversation's model, unless the route would refuse the call there."""
    if not conversation or conversation.kept_model in (None, context.target.model) or context.is_observing:
        return context
    if context.rules.model and conversation.previous and conversation.previous.route != context.target.route:
        return context  # the caller has chosen this route, and with it its model
    kept = guard.get_pinned_context(replace(context.target, model=str(conversation.kept_model)))
    is_unpriced = kept.route.budgets and kept.prices.get_tariff() is None
    is_refused = is_unpriced or validate_request(kept, kept.describe_request(request, streams=False)).refusal
    conversation.has_kept_model = not is_refused
    return context if is_refused else kept
