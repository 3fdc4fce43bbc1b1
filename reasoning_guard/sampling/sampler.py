"""The one sampling loop: guarded calls, stage by stage, with a decision as each one ends."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reasoning_guard.apis.wire import Json
from reasoning_guard.call.responses import AttemptResult
from reasoning_guard.effects import Executor, Flow, NextResult, WithExecutor
from reasoning_guard.errors import BudgetExceededError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.history import RELIABLE_COUNT
from reasoning_guard.pipeline import Call
from reasoning_guard.policy.rules import CascadeStage
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.validation import Validation, validate_request
from reasoning_guard.reports import CallReport
from reasoning_guard.sampling.equality import AnswerComparer
from reasoning_guard.sampling.limits import Limits
from reasoning_guard.sampling.samples import SampleSource
from reasoning_guard.sampling.selection import Sample, Stopped
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.sampling.strategies import BestOfN, Decision, PluralityVote, StageProgress, Strategy
from reasoning_guard.sampling.tally import Tally
from reasoning_guard.transports.sender import Sender

_MAX_PENDING_FOR_RECOUNT = 16

type Annotate = Callable[[Call], None]
"""Adds to the report of each sample before it is sent."""


class _Draw(NamedTuple):
    send_index: int
    wave: int
    sample: Sample
    call: Call
    result: AttemptResult | None
    is_verified: bool = False


@dataclass
class Stage:
    """The samples of one model and effort."""

    context: RouteContext
    request: Json
    validation: Validation
    n: int
    is_last: bool
    typical_tokens: float | None = None
    draws: dict[int, _Draw] = field(default_factory=dict)
    """The finished samples, by their index in sending order."""
    queue: deque[int] = field(default_factory=deque)
    """The wave of each sample that is yet to be sent."""
    sent_count: int = 0
    running_count: int = 0
    last_wave: int = 0
    """The wave of the sample that ended last."""
    sent_count_at_last_end: int = 0
    is_rejected: bool = False
    """The guard refused to send a sample, and no other has ended since that one was started."""

    @property
    def pending_count(self) -> int:
        return len(self.queue) + self.running_count

    @property
    def samples(self) -> list[Sample]:
        return [self.draws[send_index].sample for send_index in sorted(self.draws)]


class Sampler:
    def __init__(
        self, guard: Guard, context: RouteContext, sender: Sender, settings: Settings, annotate: Annotate | None = None
    ) -> None:
        self.guard, self.context, self.sender, self.settings = guard, context, sender, settings
        sender.start_sampling()
        self.source = SampleSource(guard, context, sender, settings)
        self.comparer = AnswerComparer(settings, sender.body)
        stage_settings = settings.list_stages()
        if sender.conversation and sender.conversation.is_continuing:
            stage_settings = [
                setting
                for setting in stage_settings
                if setting.model in (None, context.target.model) or setting is stage_settings[-1]
            ]
        self.stages = [self._build_stage(setting, is_last=setting is stage_settings[-1]) for setting in stage_settings]
        self.samples: list[Sample] = []
        """Of the finished stages, in the order that they were sent."""
        self.rejections: list[Exception] = []
        """Of the calls that the guard did not send. They are not samples."""
        self.pending_reports: list[CallReport] = []
        """Of the calls that were still in flight when the vote was settled."""
        self.tally = Tally()
        self.wave_count = 0

        self._annotate, self._limits = annotate, Limits(settings, self.source.other_reports)
        self._offers_tools = context.api.offers_tools(sender.body)
        self._strategy: Strategy = BestOfN(self.comparer)
        if settings.strategy == "vote":
            schema = context.api.get_schema(sender.body)
            self._strategy = PluralityVote(self.comparer, offers_tools=self._offers_tools, schema=schema)
        self._uncounted_calls: set[Call] = set()
        self._calls_in_flight: set[Call] = set()
        self._is_finished = self._awaits_reader = False
        self._lock = threading.Lock()

    def run_stages(self) -> Flow[Stopped]:
        try:
            stopped: Stopped = yield WithExecutor(self._run_stages)
        finally:
            self._discard_pending_calls()
            self.guard.pending_samples.add_vote(self._calls_in_flight)
        return stopped

    def record_winner(self) -> None:
        """Samples can differ in nothing but their reasoning, and the conversation continues from the winner's."""
        for draw in (draw for stage in self.stages for draw in stage.draws.values()):
            if draw.sample is self.tally.winner and draw.call.state.response:
                draw.call.record_output(draw.call.state.response.summary.data)

    def find_result(self, sample: Sample) -> AttemptResult | None:
        return next(draw.result for stage in self.stages for draw in stage.draws.values() if draw.sample is sample)

    def _run_stages(self, executor: Executor) -> Flow[Stopped]:
        self._executor = executor
        for stage in self.stages:
            lengths = self.guard.store.get_history(stage.validation.output_history).summary
            stage.typical_tokens = lengths.mean if lengths.count >= RELIABLE_COUNT else None
            stage.last_wave = self.wave_count
            self.comparer.clear_groups()
            decision, stopped = yield from self._run_stage(stage)
            self.samples += stage.samples
            if decision.tally.winner or (stage.is_last and (stage.draws or not stopped)):
                self.tally = decision.tally
            if stopped:
                return stopped
            if self.settings.strategy == "best_of" and decision.is_conclusive:
                return "accepted"
            if self.settings.strategy == "vote" and (
                len(stage.draws) < stage.n if stage.is_last else decision.is_conclusive
            ):
                return "settled"
        is_timed_out = self._limits.find_exceeded_limit() == "max_seconds" and not decision.tally.winner
        return "max_seconds" if is_timed_out else "exhausted"

    def _run_stage(self, stage: Stage) -> Flow[tuple[Decision, Stopped | None]]:
        """Return the last decision, and the reason if the whole selection is to stop."""
        limit: Stopped | None = None
        while True:
            if self._should_count(stage):
                decision = yield from self._decide_next(stage)
                is_ending = bool(limit) or not decision.target_count
                can_return = not stage.running_count or bool(self.settings.spare and stage.is_last and not limit)
                if (yield from self._resolve_answers(stage, decision, is_final=is_ending and can_return)):
                    continue
                if (
                    is_ending
                    and can_return
                    and (decision.tally.winner or decision.tally.is_refused or not stage.running_count)
                ):
                    if stage.running_count:
                        self._cancel_pending_calls(stage)
                    stage.queue.clear()
                    return decision, limit or (decision.stopped if stage.is_last else None)
                if not (limit or self._awaits_reader):
                    limit = self._queue_samples(stage, decision.target_count)
            if limit := limit or self._send_queued(stage):
                stage.queue.clear()
            if stage.running_count:
                self._record_draw(stage, (yield NextResult(self._executor)))

    def _should_count(self, stage: Stage) -> bool:
        """Whether a recount can change what is sent. Counting after every sample takes quadratic time."""
        if isinstance(self._strategy, BestOfN):
            if stage.pending_count <= _MAX_PENDING_FOR_RECOUNT or len(stage.draws) <= 1:
                return True
            last = next(reversed(stage.draws.values())).sample
            return bool(last.error) or self._strategy.is_accepted(last)
        is_all_sent = stage.running_count and stage.sent_count == stage.n and not stage.queue
        if is_all_sent and not (self.settings.spare or self.settings.max_seconds):
            return bool(self.rejections)  # a rejected sample does not count towards `n`
        return len(stage.queue) <= (
            0 if self.settings.rule == "fixed" and stage.running_count else _MAX_PENDING_FOR_RECOUNT
        )

    def _decide_next(self, stage: Stage) -> Flow[Decision]:
        samples = stage.samples
        yield from self.comparer.compare_answers(samples)
        progress = StageProgress(stage.n, stage.is_last, stage.typical_tokens, samples, stage.pending_count)
        decision = self._strategy.decide_next(progress, self.samples)
        if not (stage.is_rejected and decision.target_count):
            return decision
        # The budget is fully reserved, and only a sample that ends releases any of it.
        error, max_cost_usd = self.rejections[-1], self.settings.max_cost_usd
        is_own_limit = max_cost_usd and isinstance(error, BudgetExceededError) and error.budget == "scope"
        target_count = min(decision.target_count, stage.pending_count)
        return replace(decision, target_count=target_count, stopped="max_cost" if is_own_limit else "failures")

    def _resolve_answers(self, stage: Stage, decision: Decision, *, is_final: bool) -> Flow[bool]:
        """Call the reader, and then the verifier of what it read, if that is due. Return whether it was.

        Prose cannot be counted unread, so it is read when its wave has ended. Short answers are read only when the vote
        would end.
        """
        unverified = [draw for draw in stage.draws.values() if not draw.is_verified]
        items = {}
        if self.source.can_read and (self._limits.remaining_s or 1) > 0:
            contenders = stage.samples if unverified else decision.tally.contenders
            if is_final or unverified or any(sample.vote.kind in ("prose", None) for sample in contenders):
                items = self.comparer.find_unread(contenders, is_exhaustive=bool(unverified))
        prose_count = len(unverified) or sum(item.is_prose for item in items.values())
        # With `max_seconds`, the slowest sample may leave no time to read the others.
        max_pending_count = max(self.settings.spare, prose_count - 1 if self.settings.max_seconds else 0)
        self._awaits_reader = bool(prose_count) and stage.pending_count > max_pending_count
        if not (items or unverified) or not (is_final or (prose_count and not self._awaits_reader)):
            return False

        if items:
            yield from self.source.read_answers(self.comparer, items, self._limits.remaining_s)
            for send_index, draw in stage.draws.items():
                stage.draws[send_index] = draw._replace(sample=self.comparer.apply_reading(draw.sample))
        for draw in unverified:
            self._executor.submit_flow(self._verify_draw(stage.draws.pop(draw.send_index)))
            stage.running_count += 1
        return True

    def _queue_samples(self, stage: Stage, target_count: int) -> Stopped | None:
        if not target_count:
            stage.queue.clear()
        if target_count <= stage.pending_count:
            return None
        if limit := self._limits.find_exceeded_limit(expects_sample=True):
            return limit
        is_probe = self.settings.is_route_vote and not any(draw.sample.usable for draw in stage.draws.values())
        batch_size = max(target_count - stage.pending_count, 1 if is_probe else self.settings.wave or 1)
        batch_size = min(batch_size, stage.n - len(stage.draws) - stage.pending_count)
        if self.settings.max_cost_usd is not None:
            if stage.pending_count:
                return None  # the cost of the pending samples is not known yet
            if (batch_size := self._limits.count_affordable_samples(batch_size, stage.samples)) < 1:
                return "max_cost"
        stage.queue.extend([stage.last_wave + 1] * batch_size)
        return None

    def _send_queued(self, stage: Stage) -> Stopped | None:
        while stage.queue and stage.running_count < self.settings.concurrency:
            if limit := self._limits.find_exceeded_limit():
                return limit
            is_only_pending = stage.pending_count == 1 and self.settings.max_cost_usd is not None
            self._executor.submit_flow(
                self._draw_sample(stage, stage.sent_count, is_only_pending, stage.queue.popleft())
            )
            stage.sent_count += 1
            stage.running_count += 1
        return None

    def _draw_sample(self, stage: Stage, send_index: int, is_only_pending: bool, wave: int) -> Flow[_Draw | None]:
        # Looked up again, since an earlier sample may have added an override.
        context = self.guard.get_pinned_context(stage.context.target)
        options = self.sender.options._replace(time_limit_s=self._limits.remaining_s, is_sample=not is_only_pending)
        with self._lock:
            if self._is_finished:  # the vote was decided before this thread started
                return None
            call = self.source.create_call(context, stage.request, options)
            if self._annotate:
                self._annotate(call)
            self._uncounted_calls.add(call)
            self._calls_in_flight.add(call)
        try:
            sample, result = yield from self.source.draw_sample(call)
        finally:
            self._calls_in_flight.discard(call)
        if not self.settings.verifier:
            return _Draw(send_index, wave, sample, call, result, is_verified=True)
        draw = _Draw(send_index, wave, sample, call, result)
        is_unread = sample.usable and sample.vote.kind in ("prose", None) and isinstance(sample.vote.value, str)
        return draw if is_unread and self.source.can_read else (yield from self._verify_draw(draw))

    def _verify_draw(self, draw: _Draw) -> Flow[_Draw]:
        sample = self.comparer.apply_reading(draw.sample)
        # Where tools are offered, any response votes for using none.
        is_voting = sample.vote.kind or sample.vote.tools or self._offers_tools or self.settings.strategy == "best_of"
        if is_voting and not self._is_finished:
            sample = yield from self.source.verify_sample(sample, self._limits.remaining_s)
        return draw._replace(sample=sample, is_verified=True)

    def _record_draw(self, stage: Stage, draw: _Draw) -> None:
        stage.running_count -= 1
        self._uncounted_calls.discard(draw.call)
        sample = self.comparer.apply_reading(draw.sample)
        if sample.report.refused and sample.error:
            self.rejections.append(sample.error)
            stage.is_rejected = draw.send_index >= stage.sent_count_at_last_end
            return
        stage.draws[draw.send_index] = draw if sample is draw.sample else draw._replace(sample=sample)
        stage.last_wave, self.wave_count = draw.wave, max(self.wave_count, draw.wave)
        stage.is_rejected, stage.sent_count_at_last_end = False, stage.sent_count
        if draw.is_verified:
            self._limits.record_sample(sample)

    def _cancel_pending_calls(self, stage: Stage) -> None:
        """Without `stops_on_disconnect` a closed request is still billed, and its cost would be unknown."""
        if self.guard.get_pinned_context(stage.context.target).host.stops_on_disconnect:
            self._discard_pending_calls()
            self._executor.cancel_flows()
            self.sender.close_samples()

    def _discard_pending_calls(self) -> None:
        with self._lock:
            self._is_finished = True
        while self._uncounted_calls:
            call = self._uncounted_calls.pop()
            call.state.discard_result("its vote had been decided")
            self.pending_reports.append(call.get_report())

    def _build_stage(self, setting: CascadeStage, *, is_last: bool) -> Stage:
        context, request = self.context, self.sender.body
        if setting.model:
            context = self.guard.get_pinned_context(replace(context.target, model=setting.model))
            request = {**request, "model": setting.model}
        if setting.effort:
            updates = tuple(setting.effort for _ in context.describe_request(request, streams=False).updates)
            request = context.api.set_efforts(request, setting.effort, updates)
        validation = validate_request(context, context.describe_request(request, streams=False))
        return Stage(context, request, validation, setting.n, is_last)
