"""Chooses the flow for each request or socket of an SDK client. Guarded clients and `install` share it."""

import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from reasoning_guard.apis import CHAT, RESPONSES
from reasoning_guard.apis.base import Api
from reasoning_guard.apis.repeatability import list_tool_names
from reasoning_guard.apis.wire import Json, as_text
from reasoning_guard.budgets.scopes import Scopes, get_active_scopes
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.client.sdk.compat import is_azure
from reasoning_guard.client.sdk.credentials import read_socket_credentials
from reasoning_guard.client.sdk.errors import suppress_repeats
from reasoning_guard.client.sdk.request import SdkArguments
from reasoning_guard.client.sdk.sender import SdkSender
from reasoning_guard.context import find_current_route, get_current_route
from reasoning_guard.conversations.conversation import Credentials
from reasoning_guard.effects import Flow, RunBlocking
from reasoning_guard.guard.conversations import keep_model, open_conversation
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.jobs import format_job_id
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.registry.hosts import normalize_address
from reasoning_guard.reports import Change
from reasoning_guard.transports.http import create_call
from reasoning_guard.transports.stream import run_sdk_call
lazy from reasoning_guard.batches.direct import check_direct_batch
lazy from reasoning_guard.client.sdk.passthrough import Passthrough
lazy from reasoning_guard.client.sdk.sockets import AsyncTap, SyncTap
lazy from reasoning_guard.sampling.handlers import select_sample, vote_on_route
lazy from reasoning_guard.sampling.selection import Selection
lazy from reasoning_guard.sampling.settings import Settings, Strategy
lazy from reasoning_guard.shadows.handler import run_shadowed_call
lazy from reasoning_guard.transports.retrieval import retrieve_job

_HOST_ATTRIBUTE = "_reasoning_guard_address"
_HANDLERS_MODULE = "reasoning_guard.shadows.handler"
_GUARDED_ENDPOINTS = {"responses": RESPONSES, "responses?beta=true": RESPONSES, "chat/completions": CHAT}
_UNGUARDED_ENDPOINTS = re.compile(
    r"/?(batches|completions|fine_tuning/alpha/graders/run|decisions|responses/compact|responses|chat/completions"
    r"|(?:images|audio)/(?!voice)\w+|videos|realtime/calls|live/sessions|agents/sessions|chatkit/sessions)(?:$|\?)"
    r"|/(threads|evals)/(?:[^/]+/)?runs(?:$|/[^/]+/submit)|/(videos|agents/sessions)/.*(?:remix|edits|extensions|events)$"
)
"""Other requests that make a model generate. Each group is a name with no id in it."""


class SelectionRequest:
    """Carried by a copy of the client from `vote` to `request`, so that the SDK builds the request only once."""

    def __init__(self, strategy: Strategy, options: dict[str, Any]) -> None:
        self.strategy, self.options = strategy, options
        self.selection: Selection | None = None


class Dispatcher(NamedTuple):
    guard: Guard
    route: str | None = None
    scopes: Scopes = ()
    selection_request: SelectionRequest | None = None
    runs_batch: bool = False

    def select_flow(self, request: Callable[..., Any], arguments: SdkArguments) -> Flow[Any] | None:
        """`request` is the SDK's own unbound method. Return `None` if the request is to pass through it."""
        guard, options = self.guard, arguments.options
        is_post = options.method == "post"
        if is_post and isinstance(options.json_data, dict) and (api := _GUARDED_ENDPOINTS.get(options.url.lstrip("/"))):
            return self._run_generation(request, arguments, api)
        if options.url.startswith("/responses/"):
            response_id, _, action = options.url.partition("?")[0].removeprefix("/responses/").partition("/")
            if (options.method, action) in (("get", ""), ("post", "cancel")):
                job_id = format_job_id(self.get_host(arguments.client), response_id)
                if not (guard.store.is_shared or guard.shared.jobs.get_job(job_id)):
                    return None
                return retrieve_job(guard, job_id, SdkSender(request, arguments, RESPONSES), is_cancel=is_post)
        if is_post and not self.runs_batch and (match := _UNGUARDED_ENDPOINTS.match(options.url)):
            if match[1] == "batches":
                route = self.route or get_current_route()
                check_direct_batch(guard, route, get_active_scopes(self.scopes), options.json_data)
            guard.telemetry.health.record_unguarded_call(match[1] or match[2] or match[3])
        return None

    def guard_socket(self, socket: Any, host: str, *, is_async: bool) -> None:
        """Guard the calls on a Responses WebSocket, in place of any guard that it has."""
        create_call = partial(self._create_socket_call, host, read_socket_credentials(socket))
        (AsyncTap if is_async else SyncTap)(socket, create_call)

    def get_host(self, client: Any) -> str:
        url, cached = client.base_url, client.__dict__.get(_HOST_ATTRIBUTE)
        if cached is None or cached[0] is not url or cached[2] is not self.guard.shared:  # `base_url` can be reassigned
            cached = client.__dict__[_HOST_ATTRIBUTE] = (url, normalize_address(str(url)), self.guard.shared)
            self.guard.shared.server_ports.put(cached[1], url.port or (443 if url.scheme == "https" else 80))
            if is_azure(client):
                self.guard.shared.set_declared_kind(cached[1], "azure")
        address: str = cached[1]
        return address

    def _run_generation(self, request: Callable[..., Any], arguments: SdkArguments, api: Api) -> Flow[Any]:
        guard, sender = self.guard, SdkSender(request, arguments, api, get_active_scopes(self.scopes))
        if guard.has_files_to_read():
            yield RunBlocking(guard.read_files)
        context = self._get_context(self.get_host(arguments.client), api, sender.body)
        if context.rules.mode == "off" and not self.selection_request:
            return (yield Passthrough(request, arguments, context.target))
        settings = (context.target, sender.account, sender.scopes, sender.options.timeout_s)
        return (yield from suppress_repeats(self._run_guarded(context, sender), sender.body, *settings))

    def _run_guarded(self, context: RouteContext, sender: SdkSender) -> Flow[Any]:
        guard, body, is_vote = self.guard, sender.body, self.selection_request is not None
        sender.conversation = yield from open_conversation(
            guard, context, body, sender.scopes, sender.resolve_credentials, is_vote=is_vote
        )
        if sender.conversation:
            sender.body = body = sender.conversation.request
        if is_vote or not context.rules.shadow:  # a shadow's handler also has an adopted setting to consider
            context = keep_model(guard, context, body, sender.conversation)
        if is_vote or context.rules.vote or context.rules.shadow:
            return (yield from self._run_handler(context, sender))
        return (yield from run_sdk_call(create_call(guard, context, sender), sender))

    def _get_context(self, host: str, api: Api, body: Json) -> RouteContext:
        policy, model = self.guard.policy, as_text(body.get("model")) or ""
        route = self.route or find_current_route()
        if route is None and policy.matches:
            route = policy.match_route(model, list_tool_names(body))
        return self.guard.get_context(route or "default", host, api.name, model)

    def _run_handler(self, context: RouteContext, sender: SdkSender) -> Flow[Any]:
        """Votes and shadows wrap calls from outside."""
        guard, rules = self.guard, context.rules
        if not hasattr(sys.modules.get(_HANDLERS_MODULE), "run_shadowed_call"):  # its patterns are slow to compile
            yield RunBlocking(partial(import_module, _HANDLERS_MODULE))
        if request := self.selection_request:
            settings = Settings.from_call(request.strategy, request.options, rules.vote)
            request.selection = yield from select_sample(guard, context, sender, settings)
            return None  # the SDK's method only returns this to `vote`
        if rules.shadow:
            return (yield from run_shadowed_call(guard, context, sender, rules.shadow))
        assert rules.vote is not None
        return (yield from vote_on_route(guard, context, sender, rules.vote))

    def _create_socket_call(self, host: str, credentials: Credentials, event: Json, options: CallOptions) -> Flow[Call]:
        guard, scopes = self.guard, get_active_scopes(self.scopes)
        if guard.has_files_to_read():
            yield RunBlocking(guard.read_files)
        context = self._get_context(host, RESPONSES, event)
        conversation = yield from open_conversation(guard, context, event, scopes, credentials)
        event = conversation.request if conversation else event
        context = keep_model(guard, context, event, conversation)
        call = Call(
            guard, context, event, options, account=credentials.digest, scopes=scopes, conversation=conversation
        )
        if context.rules.vote:
            message = "did not vote: the call was sent over a WebSocket"
            call.state.log.add_changes(Change("vote_skipped", "vote", None, None, message, applied=False))
        return call
