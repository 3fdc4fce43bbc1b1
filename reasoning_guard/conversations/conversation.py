"""One request as the next step of a conversation: the earlier turns that it holds, and the turn that it adds."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple
lazy import pickle

from reasoning_guard.apis import STATE_ADAPTERS
from reasoning_guard.apis.state import Description
from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.conversations.keys import build_canonical_keys, describe_input, hash_context, hash_definitions
from reasoning_guard.conversations.memory import Turn, TurnMemory
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan
from reasoning_guard.registry.facts import RANK
from reasoning_guard.registry.reasoning_state import StateError
from reasoning_guard.reports import Change, Usage


class Credentials(NamedTuple):
    digest: int
    sources: tuple[object, ...] = ()
    """Objects that authenticate a request in ways that cannot be read, and so count by their identity."""


class Conversation:
    previous: Turn | None = None
    """The latest turn that is remembered."""
    is_continuing = False
    """The request is part of a tool loop, or continues a response or a conversation that the server has stored."""
    kept_model: str | None = None
    """The model that has served that loop or chain so far, if it is remembered."""
    has_kept_model = False
    """The request goes to `kept_model` in place of the route's own."""
    loop_start = 0
    """The index after the last user message."""
    rejection: tuple[int, StateError] | None = None
    """The index before which the server has rejected the state, and its error."""
    definitions = frozenset[int]()
    records_outputs = False
    _sized_turn: Turn | None = None
    """An earlier response, whose `context_tokens` cover the request up to `_sized_end`."""
    _sized_end = 0
    _stored_effort: str | None = None
    _prefix: int | None = None
    _last_key: int | None = None
    _credentials: Credentials | None = None

    def __init__(self, memory: TurnMemory, context: RouteContext, request: Json, *, is_budgeted: bool) -> None:
        memory.expire_turns()
        self.is_budgeted = is_budgeted
        self._memory, self.request, self._api = memory, request, context.api
        self._server: Hashable = (context.target.host, context.target.api, request.get("model"))
        self._requested_effort = request.get("reasoning_effort") or as_object(request.get("reasoning")).get("effort")
        self.turns: list[tuple[int, Turn]] = []
        """By the index of their output in the request."""
        stored = request.get("conversation")
        self._conversation_id = as_object(stored).get("id", stored)
        if chain_id := request.get("previous_response_id") or self._conversation_id:
            self.is_continuing, self.previous = True, memory.get_turn(hash((self._server, chain_id)))
            self.kept_model, self._sized_turn = self.previous.model if self.previous else None, self.previous
            self._stored_effort = self.previous.stored_effort if self.previous else None
            max_effort = None if context.is_observing else context.rules.max_effort
            if max_effort and RANK.get(self._stored_effort, 0) > RANK[max_effort]:
                self._repeat_stored_effort()

    def find_turns(self, credentials: Credentials, tags: Mapping[str, str], *, records_outputs: bool) -> None:
        """Look up each output in the request. Unless it `records_outputs`, only the size of its history is needed."""
        request, memory, turns = self.request, self._memory, self.turns
        describe_item, get_turn = STATE_ADAPTERS[self._api.name].describe_item, memory.current.get
        owner = (credentials.digest, *map(id, credentials.sources), frozenset(tags.items()))
        prefix = input_prefix = hash((self._server, owner, hash_context(request)))
        output_index, loop_start, last_key, last_request = -1, -1, None, (0, 0)
        for index, item in enumerate(self._api.get_messages(request)):
            if (description := describe_item(item)) is None:
                prefix = input_prefix = hash((prefix, describe_input(item, describe_item)))
                if item.get("role") == "user":
                    loop_start = index
            elif len(description) == 2:  # a tool's result
                prefix = input_prefix = hash((prefix, description))
            elif description:
                key = hash((prefix, description))
                if prefix is input_prefix:
                    last_request = index, prefix
                # A response may have several outputs, whichever of which the application kept.
                if records_outputs and (
                    turn := get_turn(key) or self._find_rewritten_turn(key, {prefix, input_prefix}, description)
                ):
                    turns.append((index, turn))
                    if turn.rejection:
                        self.rejection = index + 1, turn.rejection
                output_index, prefix, last_key = index, key, key

        self._credentials, self.definitions = credentials, hash_definitions(self._api, request)
        self._prefix, self.loop_start, self._last_key = prefix, loop_start + 1, last_key
        self.records_outputs = records_outputs
        self.is_continuing |= output_index > loop_start
        if sized_turn := memory.get_turn(hash(last_request[1:])):
            self._sized_turn, self._sized_end = sized_turn, last_request[0]
        if turns:
            index, self.previous = turns[-1]
            if self.previous.definitions == self.definitions:  # all turns then share one set
                self.definitions = self.previous.definitions
            self.kept_model = self.previous.model if index > loop_start else self.kept_model

    def record_output(self, plan: AttemptPlan, data: Json) -> None:
        """`data` is the response as the caller gets it."""
        if self._prefix is None or not self.records_outputs:
            return
        adapter, turns = STATE_ADAPTERS[self._api.name], plan.context.select_state_turns(self.request)
        outputs = adapter.extract_states(data, self.request, plan.context.dialect)
        described = [(each, state) for output, state in outputs if (each := adapter.describe_item(output))]
        if turns != "all" and not any(description[1] for description, _ in described):
            return  # it ends the tool loop
        for description, state in described:
            turn = self._create_turn(plan)
            if state and turns != "none":  # a quick deep copy, since the caller's response shares its lists
                turn.state, turn.definitions = pickle.loads(pickle.dumps(state)), self.definitions
            self._memory.put_turn(build_canonical_keys(self._prefix, description)[0], turn)

    def record_call(self, plan: AttemptPlan, response_id: str | None, usage: Usage) -> None:
        """Record the call's model and size, for later requests that reference its response or repeat its messages."""
        turn = self._create_turn(plan)
        updates = plan.validation.edits.efforts[1] if plan.validation.edits.efforts else plan.key.updates
        turn.stored_effort = updates[-1] if updates else self._stored_effort
        turn.context_tokens = usage.input_tokens and usage.input_tokens + (usage.output_tokens or 0)
        if response_id and self._api.has_reusable_ids:
            self._memory.put_turn(hash((self._server, self._conversation_id or response_id)), turn)
        if self.is_budgeted and self._prefix is not None and turn.context_tokens:
            self._memory.put_turn(hash((self._prefix,)), replace(turn, definitions=self.definitions, byte_count=0))

    def split_known_input(self, plan: AttemptPlan) -> tuple[int, Json] | None:
        """Return the input tokens that the server has already counted, and a request of all that is new since."""
        turn, request = self._sized_turn, self.request
        if turn is None or not turn.context_tokens or turn.model != plan.context.target.model:
            return None
        counted = {"previous_response_id"}
        if self._sized_end:
            request = request | {self._api.messages_param: self._api.get_messages(request)[self._sized_end :]}
            has_same_tools = turn.definitions == self.definitions and not plan.key.has_hosted_tools
            counted |= {"instructions", "tools"} if has_same_tools else {"instructions"}
        return turn.context_tokens, {name: value for name, value in request.items() if name not in counted}

    def discard_states(self, plan: AttemptPlan, rejection: StateError | None) -> None:
        """Forget state that made the request fail. After a `rejection`, the caller's own state is removed too."""
        for _, turn in self.turns:
            turn.state = None
        if rejection and self._last_key is not None:
            self._memory.put_turn(self._last_key, replace(self._create_turn(plan), rejection=rejection))

    def describe_setting(self, plan: AttemptPlan) -> list[Change]:
        """A server's prompt cache is for one model and effort. A change that the caller made needs no notice."""
        assert self.previous is not None
        changes, context = [], plan.context
        route_model = context.rules.model or self.request.get("model")
        if context.target.model == self.kept_model and self.has_kept_model:
            message = f"kept the conversation on {self.kept_model}, though a new one would go to {route_model}"
            changes.append(Change("model_kept", "model", route_model, self.kept_model, message))
        param, before, after = "model", self.previous.model, context.target.model
        if before == after and self.previous.requested_effort == self._requested_effort:
            param, before, after = self._api.effort_param, str(self.previous.effort), str(plan.validation.effort)
        if before != after:
            message = f"{param} changed from {before} to {after} within a conversation, which misses the prompt cache"
            changes.append(Change("prompt_cache_missed", param, before, after, message, applied=False))
        return changes

    def _repeat_stored_effort(self) -> None:
        """Put the effort in force into the request, where `max_effort` then lowers it."""
        update = {"type": "configuration_update", "reasoning": {"effort": self._stored_effort}}
        self.request = self.request | {self._api.messages_param: [update, *self._api.get_messages(self.request)]}

    def _find_rewritten_turn(self, key: int, prefixes: set[int], description: Description) -> Turn | None:
        """Look beyond the recent keys. A hit is stored under `key` too, since the next request will repeat it."""
        keys = (each for prefix in prefixes for each in build_canonical_keys(prefix, description))
        if turn := next(filter(None, map(self._memory.get_turn, chain([key], keys))), None):
            self._memory.put_turn(key, turn)
        return turn

    def _create_turn(self, plan: AttemptPlan) -> Turn:
        model, effort = plan.context.target.model, plan.validation.effort
        return Turn(plan.context.target.route, model, effort, self._requested_effort, credentials=self._credentials)
