"""The background job of one shadowed call: it repeats the request at each setting, and stores the comparison.

The two references are at the route's own setting, and one is the live response where possible. A stream's text is not
kept and a vote has no single response, so for those both references are new requests.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from reasoning_guard.apis.wire import Json
from reasoning_guard.call.deadline import CallOptions, Deadline
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.effects import Executor, Flow, NextResult, Sleep, WithExecutor
from reasoning_guard.guard.guard import Guard
from reasoning_guard.limiters.load import ServerLoad
from reasoning_guard.pipeline import Call
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import SHADOW_SUFFIX, Setting
from reasoning_guard.sampling.samples import SampleSource
from reasoning_guard.sampling.selection import Sample
from reasoning_guard.shadows.comparison import compare_candidates
from reasoning_guard.shadows.evidence import Observation
from reasoning_guard.shadows.findings import update_document
from reasoning_guard.shadows.monitor import StudyMonitor, count_shadow
from reasoning_guard.shadows.plan import ShadowPlan, apply_setting
from reasoning_guard.shadows.study import Trial
from reasoning_guard.transports.sender import Sender

_MAX_STREAM_WAIT_S, _MAX_SLOT_WAIT_S = 1800, 60
_MAX_AWAITED_INTERRUPTS = 2
"""The first may precede the connection. Some transports cannot be interrupted, so callers wait for no more."""


class LiveCall(Protocol):
    guard: Guard
    context: RouteContext
    sender: Sender
    plan: ShadowPlan
    monitor: StudyMonitor
    load: ServerLoad
    first_call: Call | None
    """`None` for a vote."""
    moved_to: Setting | None


class _Preempted(Exception):
    """Callers need a resource. The argument is the `result` label of `shadows_total`."""


class ShadowJob(SampleSource):
    def __init__(self, live: LiveCall, kind: str, candidates: Sequence[Setting]) -> None:
        context, sender = live.context, live.sender
        self._live, self._candidates, self._kind = live, candidates, kind
        self.connections, self.max_connections = sender.connections, sender.max_connections
        target = replace(context.target, route=context.target.route + SHADOW_SUFFIX)
        sender = sender.copy_for_shadow(context.api.disable_storage(sender.body, is_openai=bool(context.model.apis)))
        super().__init__(live.guard, live.guard.get_pinned_context(target), sender, live.plan.comparison)
        self._current_call: Call | None = None
        self._interrupt_count = 0
        self._was_billed = self._has_ended = False

    def run_job(self, delay_s: float) -> Flow[None]:
        try:
            yield Sleep(delay_s)
            if call := self._live.first_call:
                yield from _wait_until(lambda: call.report is not None, _MAX_STREAM_WAIT_S)
            yield WithExecutor(self._run_in_slot)
        except (_Preempted, CancelledError) as reason:
            self._end_job(str(reason) or "server_busy", None)
        except Exception as fault:
            self._guard.telemetry.record_fault("shadows", fault)
        finally:
            self._live.load.release_slot(self)
            self._end_job("lost", {})

    def abandon_job(self) -> None:
        if call := self._current_call:
            call.finish_with(RequestFailure(outcome="abandoned", was_in_flight=True, is_final=True))
        self._end_job("lost", {})

    def create_call(self, *arguments: Any, **options: Any) -> Call:
        if self._interrupt_count:
            raise _Preempted("server_busy")
        self._current_call = super().create_call(*arguments, **options)
        return self._current_call

    def _run_in_slot(self, executor: Executor) -> Flow[None]:
        self._sender.start_sampling()  # so that `close_samples` can find the connection
        interrupt = partial(self._interrupt_job, executor, threading.get_ident())
        if not (yield from _wait_until(partial(self._live.load.acquire_slot, self, interrupt), _MAX_SLOT_WAIT_S)):
            raise _Preempted("server_busy")
        executor.submit_flow(self._run_trial())
        yield NextResult(executor)

    def _interrupt_job(self, executor: Executor, thread_id: int) -> bool:
        self._interrupt_count += 1
        self._live.load.record_interruption()
        if call := self._current_call:
            call.state.discard_result("a caller needed its slot")
        if threading.get_ident() == thread_id:  # a task can be cancelled only from its own loop
            executor.cancel_flows()
        self._sender.close_samples()
        return self._interrupt_count <= _MAX_AWAITED_INTERRUPTS

    def _run_trial(self) -> Flow[None]:
        live, context, request, call = self._live, self._context, self.request, self._live.first_call
        if live.plan.vote_effort:
            request = context.api.set_efforts(request, live.plan.vote_effort, ())
        references: list[Sample] = []
        samples: dict[Setting, Sample] = {}
        if call and call.state.response and not call.state.options.is_stream:  # a stream's text is not kept
            sample = yield from self.build_sample(call.state.response, call.get_report())
            references, samples = ([], {live.moved_to: sample}) if live.moved_to else ([sample], {})
        while len(references) < 2 and all(map(_is_completed, references)):
            references.append((yield from self._send_request(context, request)))
        if not all(map(_is_completed, references)):
            return  # a truncated or failed reference would favour every candidate
        for setting in self._candidates:
            if setting not in samples:
                samples[setting] = yield from self._send_request(
                    *apply_setting(self._guard, context.target, request, setting)
                )

        usage = ((call and call.report) or references[0].report).usage
        results, is_unsettled = yield from compare_candidates(
            self._guard, self, live.plan, references, samples, usage, self._kind
        )
        if results:
            live.monitor.record_fields(is_unsettled=is_unsettled)
            label = "compared" if any(each.gap is not None for each in results.values()) else "no_answer"
            self._end_job(label, results)
        elif self._interrupt_count:
            raise _Preempted("server_busy")

    def _send_request(self, context: RouteContext, request: Json) -> Flow[Sample]:
        call, self._was_billed = self.create_call(context, request), True
        sample, _ = yield from self.draw_sample(call)
        attempts = sample.report.attempts
        if self._interrupt_count and not _is_completed(sample):
            raise _Preempted("server_busy")
        if not attempts or attempts[-1].error == "429":
            self._live.monitor.shadow_breaker.pause_requests()
            if attempts:
                self._live.load.record_rejection()
            raise _Preempted("budget" if sample.report.refused else "rate_limit")
        return sample

    def _end_job(self, result: str, observations: dict[Setting, Observation] | None) -> None:
        """`observations` is `None` after a preemption, which says nothing about a candidate."""
        if self._has_ended:
            return
        self._has_ended, plan, monitor = True, self._live.plan, self._live.monitor
        count_shadow(plan, result)
        if observations or (observations is not None and self._was_billed):  # repeated failures lower the share
            weight, monitor.pending_weight = monitor.pending_weight, 0
            trial = Trial(observations or dict.fromkeys(self._candidates, Observation()), weight, time.time())
            self._guard.store.edit_document(plan.document_key, partial(update_document, plan.config, trial))
            monitor.refresh_study(self._guard, plan)


def _is_completed(sample: Sample) -> bool:
    return sample.report.outcome == "completed"


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> Flow[bool]:
    deadline = Deadline(CallOptions())
    while not (is_met := condition()) and (wait := deadline.plan_wait(max_total_s=timeout_s)):
        yield Sleep(wait.seconds)
    return is_met
