"""Runs a call on a route with a `shadow`: at the adopted setting if that applies. It may then enqueue a shadow.

A moved call that fails is sent again at the route's own setting. After 3 failures in 10 moved calls, the process moves
none until `adoption_breaker` closes. While the candidate is suspect, calls use the route's setting and are shadowed at
the full `share`.
"""

import math
import weakref
from functools import cached_property, partial
from typing import Any

from reasoning_guard.apis.base import RequestKey
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.effects import Enqueue, Flow
from reasoning_guard.guard.conversations import keep_model
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.shared_state import SharedState
from reasoning_guard.limiters.load import ServerLoad, is_self_hosted
from reasoning_guard.pipeline import Call
from reasoning_guard.policy.rules import Shadow, Vote
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import CallReport, Change, Setting, report
from reasoning_guard.sampling.handlers import vote_on_route
from reasoning_guard.sampling.sampler import Annotate
from reasoning_guard.shadows.job import ShadowJob
from reasoning_guard.shadows.monitor import StudyMonitor, count_shadow
from reasoning_guard.shadows.plan import ShadowPlan, apply_setting, classify_request, compile_plan
from reasoning_guard.stores.base import MAX_HISTORIES
from reasoning_guard.transports.http import create_call
from reasoning_guard.transports.sender import Sender
from reasoning_guard.transports.stream import run_sdk_call

_plans: BoundedDict[tuple[RouteContext, RequestKey], ShadowPlan | str] = BoundedDict(1024)
_monitors: weakref.WeakKeyDictionary[SharedState, BoundedDict[str, StudyMonitor]] = weakref.WeakKeyDictionary()


def run_shadowed_call(guard: Guard, context: RouteContext, sender: Sender, shadow: Shadow) -> Flow[Any]:
    key = context.describe_request(sender.body, streams=sender.options.is_stream)
    plan = _plans.get_or_add((context, key), partial(compile_plan, guard, context, key, shadow))
    conversation_context = keep_model(guard, context, sender.body, sender.conversation)
    if isinstance(plan, ShadowPlan):
        return _ShadowedCall(guard, context, sender, key, plan).run_call(conversation_context)
    notice = Change("shadow_skipped", "shadow", None, None, f"did not shadow: {plan}", applied=False)
    return _send_call(
        guard,
        conversation_context,
        sender,
        conversation_context.rules.vote,
        lambda call: call.state.log.add_changes(notice),
    )


def _send_call(guard: Guard, context: RouteContext, sender: Sender, vote: Vote | None, annotate: Annotate) -> Flow[Any]:
    if vote:
        return (yield from vote_on_route(guard, context, sender, vote, annotate))
    annotate(call := create_call(guard, context, sender))
    return (yield from run_sdk_call(call, sender))


class _ShadowedCall:
    first_call: Call | None = None
    moved_to: Setting | None = None
    _sample_count = 0

    def __init__(self, guard: Guard, context: RouteContext, sender: Sender, key: RequestKey, plan: ShadowPlan) -> None:
        self.guard, self.context, self.sender, self.plan = guard, context, sender, plan
        self._key, self._own_name = key, str(Setting(plan.key.model, plan.key.effort))
        monitors = _monitors.get(guard.shared) or _monitors.setdefault(guard.shared, BoundedDict(MAX_HISTORIES))
        self.monitor = monitors.get_or_add(plan.document_key, StudyMonitor)
        self.load = guard.shared.server_loads.get_or_add(context.target.host, ServerLoad)

    @cached_property
    def kind(self) -> str:
        return classify_request(self.context.api, self._key, self.sender.body)

    def run_call(self, conversation_context: RouteContext) -> Flow[Any]:
        """`conversation_context` is that of the model that has served the conversation so far."""
        changes: tuple[Change, ...] = ()
        try:
            self.monitor.refresh_study(self.guard, self.plan)
            changes = self._choose_setting(conversation_context)
        except Exception as fault:
            self.guard.telemetry.record_fault("shadows", fault)
        if (
            conversation_context is not self.context and not self.moved_to
        ):  # neither the route's setting nor a candidate is served
            return (
                yield from _send_call(
                    self.guard,
                    conversation_context,
                    self.sender,
                    conversation_context.rules.vote,
                    self.monitor.annotate_call,
                )
            )
        try:
            result = yield from (self._send_moved(self.moved_to) if self.moved_to else self._send_own(*changes))
        except Exception:
            if self.moved_to or (self.first_call and self.first_call.state.response):
                yield from self._enqueue_shadow()  # an unusable response is evidence too
            raise
        yield from self._enqueue_shadow()
        return result

    def _choose_setting(self, conversation_context: RouteContext) -> tuple[Change, ...]:
        """Set `moved_to` if the adopted setting applies. Otherwise return any notice of why it does not."""
        study, conversation = self.monitor.study, self.sender.conversation
        own_model, candidates = self.context.target.model, self.plan.valid_candidates
        pinned_model = (conversation.kept_model or own_model) if conversation and conversation.is_continuing else None
        if study is None or self.monitor.adoption_breaker.get_wait_s():
            return ()
        if pinned_model not in (None, own_model):
            # The contexts are the same if that model rejects the caller's effort, which a candidate replaces.
            settings = [study.adopted, *candidates] if conversation_context is self.context else [study.adopted]
            self.moved_to = next((s for s in settings if s and s in candidates and s.model == pinned_model), None)
            return ()
        if study.adopted not in candidates or (evidence := study.chosen_evidence) is None:
            return ()
        adopted, is_same_model = evidence.setting, evidence.setting.model == own_model
        if pinned_model and not is_same_model:
            return ()
        # A tool loop keeps its model, so moving its first turn also moves the later ones.
        tools = self.kind.partition("-")[0]
        is_loop = not is_same_model and self.context.api.offers_tools(self.sender.body)
        related = [counts for kind, counts in evidence.kinds.items() if is_loop and kind.startswith(tools)]
        counts = evidence.get_kind_counts(self.kind)
        is_compared = counts and all(each.is_acceptable(study.config.tolerance) for each in (counts, *related))
        if is_compared and not evidence.is_suspect:
            self.moved_to = adopted
            return ()
        reason = "it is being checked again" if is_compared else "shadows have not shown it to agree on calls like this"
        return (Change("shadow_skipped", "adopt", None, None, f"did not use {adopted}: {reason}", applied=False),)

    def _send_own(self, *changes: Change, sender: Sender | None = None) -> Flow[Any]:
        annotate = partial(self._annotate_call, changes)
        return _send_call(self.guard, self.context, sender or self.sender, self.context.rules.vote, annotate)

    def _send_moved(self, setting: Setting) -> Flow[Any]:
        own, sender, vote = self._own_name, self.sender, self.context.rules.vote
        adopted = Change("setting_adopted", "shadow", own, str(setting), f"sent the call to {setting}, not {own}")
        message = f"the call failed at {setting}, so it was sent to {own}"
        reverted = Change("setting_undone", "shadow", str(setting), own, message)

        def create_fallback(failed: CallReport) -> Call | None:
            if not self._should_fall_back(failed, setting):
                return None
            self._annotate_call((reverted,), call := create_call(self.guard, self.context, sender))
            return call

        def annotate_call(call: Call) -> None:
            call.listeners.append(self.monitor.record_moved_call)
            call.create_fallback = create_fallback if sender.options.is_stream else None
            self._annotate_call((adopted,), call)

        context, request = apply_setting(self.guard, self.context.target, sender.body, setting)
        vote = vote and vote.model_copy(update={"effort": None})
        try:
            return (yield from _send_call(self.guard, context, sender.copy_with_body(request), vote, annotate_call))
        except Exception as error:
            if not self._should_fall_back(failed := report(error), setting):
                raise
        fallback_sender = sender.copy_with_body(sender.body)
        if sender.options.timeout_s and not sender.options.is_stream:  # one deadline covers both calls
            fallback_sender.options = sender.options._replace(time_limit_s=sender.options.timeout_s - failed.duration_s)
        return (yield from self._send_own(reverted, sender=fallback_sender))

    def _should_fall_back(self, failed: CallReport, setting: Setting) -> bool:
        if not failed.attempts:
            return False  # a budget refused it
        options, last = self.sender.options, failed.attempts[-1]
        # A stream's timeout is for one read.
        elapsed_s = 0 if options.is_stream and "Timeout" not in (last.error or "") else failed.duration_s
        # A model's outages and rate limits are the same at any effort.
        is_request_failure = last.outcome != "failed" or last.error in ("400", "422")
        is_model_failure = setting.model != self.context.target.model and last.error != "401"
        return (is_request_failure or is_model_failure) and elapsed_s < (options.timeout_s or math.inf)

    def _annotate_call(self, changes: tuple[Change, ...], call: Call) -> None:
        self._sample_count += 1
        self._server = call.state.server
        if not self.context.rules.vote:
            self.first_call = self.first_call or call
        call.state.log.add_changes(*changes)
        self.monitor.annotate_call(call)

    def _enqueue_shadow(self) -> Flow[None]:
        monitor, plan, shares = self.monitor, self.plan, self.monitor.shares
        try:
            chosen = monitor.study.chosen_evidence if monitor.study and not self.moved_to else None
            if chosen and (monitor.adoption_breaker.get_wait_s() or not chosen.get_kind_counts(self.kind)):
                shares = {**shares, chosen.setting: plan.max_share}
            threshold = monitor.draw_uniform()  # one for all candidates, so that they share the references
            candidates = [setting for setting in plan.valid_candidates if threshold < shares.get(setting, 0)]
            if not (candidates and self._sample_count):
                return
            monitor.pending_weight += self._sample_count / max(shares[setting] for setting in candidates)
            if monitor.shadow_breaker.get_wait_s():
                return
            has_limit, is_check = self._server.has_stated_rate_limit, self.moved_to in candidates
            self.load.is_self_hosted = not has_limit and is_self_hosted(self.context)
            request_count = len(candidates) + 1 + (self._key.streams or self.first_call is None)
            if not self.load.admit_shadow(request_count, has_stated_limit=has_limit, is_required=is_check):
                count_shadow(plan, "slow_start")
            elif not (yield Enqueue(ShadowJob(self, self.kind, candidates))):
                count_shadow(plan, "queue_full")
        except Exception as fault:
            self.guard.telemetry.record_fault("shadows", fault)
