"""Builds one call's request with the reasoning state that its server expects, and without any that it rejects."""

from reasoning_guard.apis import STATE_ADAPTERS
from reasoning_guard.apis.base import RequestKey
from reasoning_guard.apis.wire import Json, as_objects
from reasoning_guard.causes import ChangeCause
from reasoning_guard.conversations.conversation import Conversation
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.preflight.validation import validate_request
from reasoning_guard.registry.reasoning_state import StateError, find_state_error
from reasoning_guard.reports import Change

STATE_MESSAGES: dict[ChangeCause, str] = {
    "reasoning_restored": "restored reasoning state that the application had dropped",
    "reasoning_removed": "removed reasoning state that the server rejects",
    "reasoning_missing": "reasoning state that the server requires is lost, so the turn was sent without it",
}


class StateEditor:
    def __init__(self, request: Json, conversation: Conversation | None) -> None:
        self._request, self._conversation = request, conversation
        self._errors: list[StateError] = []
        self._tried_errors: set[StateError] = set()
        self._is_reverted = False
        self._counts: dict[ChangeCause, int] = {}

    def build_request(self, context: RouteContext, key: RequestKey) -> tuple[Json, list[Change]]:
        """Return the caller's own request if it needs no change."""
        api, conversation, errors = context.api, self._conversation, self._errors
        items, self._counts = api.get_messages(self._request), {}
        if not context.rules.preserve_reasoning:
            return self._request, []
        if conversation and conversation.records_outputs:
            if (known := context.override.state_error) and not validate_request(context, key).is_off:
                errors = [*errors, known]
            if self._is_reverted:
                self._counts["reasoning_removed"] = 1
            elif not any(error.removes_state for error in errors):
                items = self._restore_states(context, conversation, items)
        for error in errors:
            items = self._avoid_error(context, error, items)
        changes = [
            Change(
                cause,
                api.messages_param,
                None,
                count if cause == "reasoning_restored" else None,
                STATE_MESSAGES[cause],
                not context.is_observing,
            )
            for cause, count in self._counts.items()
            if count
        ]
        is_changed = changes and not context.is_observing
        return {**self._request, api.messages_param: items} if is_changed else self._request, changes

    def record_error(self, context: RouteContext, message: str) -> bool:
        """Return whether it is a new error about state. One that recurs was about something else, and is dropped."""
        error, items = find_state_error(message), context.api.get_messages(self._request)
        if error in self._errors:
            self._errors.remove(error)
        if error is None or error in self._tried_errors or as_objects(items) != items:
            return False
        self._errors.append(error)
        self._tried_errors.add(error)
        return True

    def revert_edits(self) -> bool:
        """For an error that nothing explains. Return whether restored state may be its cause."""
        was_removed = any(error.removes_state for error in self._tried_errors)
        can_revert = bool(self._counts.get("reasoning_restored")) and not was_removed
        self._is_reverted |= can_revert
        return can_revert

    def record_acceptance(self, plan: AttemptPlan) -> StateError | None:
        """Only now is it certain that the errors were about state. Return one that holds for every conversation."""
        rejection = next((error for error in self._errors if error.removes_state), None)
        if self._conversation and (rejection or self._is_reverted) and not plan.context.target.is_shadow:
            self._conversation.discard_states(plan, rejection)
        return next((error for error in reversed(self._errors) if error.is_general), None)

    def _restore_states(self, context: RouteContext, conversation: Conversation, items: list[Json]) -> list[Json]:
        scope = context.select_state_turns(self._request, *self._errors)
        start = {"all": 0, "tool_loop": conversation.loop_start, "none": len(items)}[scope]
        end = len(items) - 1  # a last output is the start of the response
        model, definitions = context.target.model, conversation.definitions
        rejected_end, rejection = conversation.rejection or (0, None)
        start = max(start, rejected_end)
        states = [
            (index - rejected_end, turn.state)
            for index, turn in conversation.turns
            if turn.state and start <= index < end and turn.model == model
            if turn.definitions is definitions or turn.definitions <= definitions or definitions <= turn.definitions
        ]
        adapter = STATE_ADAPTERS[context.api.name]
        restored, self._counts["reasoning_restored"] = adapter.restore_states(items[rejected_end:], states)
        return self._avoid_error(context, rejection, items[:rejected_end]) + restored if rejection else restored

    def _avoid_error(self, context: RouteContext, error: StateError, items: list[Json]) -> list[Json]:
        adapter, edited = STATE_ADAPTERS[context.api.name], items
        if error.removes_state:
            edited = adapter.remove_states(items)
        start = 0
        if error.turns == "tool_loop":
            start = next((end for end in range(len(edited), 0, -1) if edited[end - 1].get("role") == "user"), 0)
        edited = edited[:start] + adapter.replace_missing_states(edited[start:], error)
        if edited != items:
            self._counts["reasoning_removed" if error.removes_state else "reasoning_missing"] = 1
        return edited
