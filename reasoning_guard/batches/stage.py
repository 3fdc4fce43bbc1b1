"""Chooses the lines that are sent together, and their caps, within the token bucket, the budgets and the queue.

A line waits for a later stage if that can give it its preferred cap. The responses to one stage release its debit, earn
more, and show the cap that is needed, so the stages of a route with no history start small and grow quickly.
"""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from operator import add, gt
from typing import NamedTuple

from reasoning_guard.apis.wire import Json
from reasoning_guard.batches.allowance import BatchAllowance
from reasoning_guard.batches.budget import StageBudget
from reasoning_guard.batches.directory import BatchDirectory
from reasoning_guard.batches.lines import MAX_FILE_BYTES
from reasoning_guard.batches.queue_limit import read_queue_limits
from reasoning_guard.batches.validation import ValidLine, choose_caps, quote_line
from reasoning_guard.budgets.sizing import CapRange
from reasoning_guard.guard.guard import Guard
from reasoning_guard.limiters.allowance import ALLOWANCE_REASON
from reasoning_guard.preflight.plan import BUDGET_REASON, AttemptPlan, TokenLimit, limit_cap
from reasoning_guard.pricing.cost import Quote, estimate_input_tokens
from reasoning_guard.transports.pending import PendingAttempt

NO_ALLOWANCE, NO_BUDGET = f"the cap is limited by {ALLOWANCE_REASON}", "the budget cannot cover it"
MAX_LINES = 50_000
_MAX_DEFERRALS = 8
"""Of one round, for the token bucket. Each can take a completion window."""
_LINE_FRAME_BYTES = 120
_FREE = Quote(0, 0)


class _Demand(NamedTuple):
    tokens: float = 0
    unproven_tokens: float = 0
    usd: float = 0
    extra_usd: float = 0
    """The part of `usd` above the lines' minimum caps."""

    def add_demand(self, other: _Demand) -> _Demand:
        return _Demand._make(map(add, self, other, strict=True))

    def exceeds_limit(self, limit: _Demand) -> bool:
        return any(map(gt, self, limit, strict=True))

    def exceeds_allowance(self, limit: _Demand) -> bool:
        return self.tokens > limit.tokens or self.unproven_tokens > limit.unproven_tokens


class _Group(NamedTuple):
    """Lines that get the same cap."""

    plan: AttemptPlan
    caps: CapRange
    granted_cap: int
    output_quote: Quote


@dataclass(slots=True)
class _Part:
    url: str
    line_count: int = 0
    byte_count: int = 0
    max_usd: float = 0.0
    indexes: defaultdict[_Group, array[int]] = field(default_factory=lambda: defaultdict(partial(array, "q")))


class Stage:
    def __init__(
        self,
        directory: BatchDirectory,
        guard: Guard,
        round_number: int,
        allowance: BatchAllowance,
        budget: StageBudget | None,
    ) -> None:
        self.is_full = False
        self._directory, self._guard, self._round, self._allowance = directory, guard, round_number, allowance
        self._budget, self._queue_limits = budget, read_queue_limits(directory)
        self._tags = budget.tags if budget else {}
        usd_limits = (budget.stage_usd, budget.extra_usd) if budget else (0, 0)
        self._limit, self._total = _Demand(*allowance.read_limits(is_retry=round_number > 1), *usd_limits), _Demand()
        self._deferring_parts: list[int] = directory.get_note("deferring parts") or []
        query = "SELECT EXISTS (SELECT 1 FROM sends WHERE part = ? AND +round = ?)"
        deferral_count = sum(directory.query_value(query, part, round_number) for part in self._deferring_parts)
        self._can_defer, self._has_deferred, self._has_lowered = deferral_count < _MAX_DEFERRALS, False, False
        self._queued_tokens = Counter[str]()
        self._parts: list[_Part] = []
        self._open_parts: dict[tuple[str, str], _Part] = {}
        self._plans: dict[_Group, AttemptPlan] = {}
        self._caps: dict[AttemptPlan, CapRange] = {}

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def offer_line(self, index: int, line: ValidLine, plan: AttemptPlan, body_bytes: int) -> str | None:
        """Add the line, or set `is_full`, or return why it is never sent. A first send raises in that case."""
        if plan.recovery:  # the request is not hashable, and the directory has it
            plan = plan._replace(recovery=plan.recovery._replace(request=None))
        caps = self._caps.get(plan) or self._caps.setdefault(plan, choose_caps(plan, self._guard, self._tags))
        quote = self._budget.require_quote(plan, quote_line(plan, line.body)) if self._budget else _FREE
        cap, demand = caps.preferred, self._compute_demand(plan, caps, caps.preferred, quote)
        must_send_now = not (self._can_defer or plan.recovery) and plan.is_increased
        if cap > caps.minimum and (must_send_now or demand.exceeds_limit(self._limit)):
            cap, demand, self._has_lowered = caps.minimum, self._compute_demand(plan, caps, caps.minimum, quote), True
        if (total := self._total.add_demand(demand)).exceeds_limit(self._limit):
            if (demand if self._can_defer else total).exceeds_allowance(self._limit):
                return NO_ALLOWANCE
            is_unaffordable = self._budget and demand.usd > self._budget.available_usd
            if is_unaffordable and self._round > 1:
                return NO_BUDGET
            if not self.is_empty:
                self.is_full, self._has_deferred = True, total.exceeds_allowance(self._limit)
                return None
            if self._budget and is_unaffordable:
                raise self._budget.build_error(plan.context, demand.usd)
        if self._reserve_queue(plan.context.target.model, line.body):
            self._total, size = total, body_bytes + 6 * len(line.line.custom_id) + _LINE_FRAME_BYTES
            part = self._find_part(line.line.url, plan.context.target.model, size)
            part.line_count += 1
            part.byte_count += size
            part.max_usd += quote.input_usd
            part.indexes[_Group(plan, caps, cap, Quote(0, quote.token_usd, quote.uncapped_tokens))].append(index)
        return None

    def withdraw_tokens(self) -> bool:
        """Fix the caps and debit them. Return `False` if the bucket has been drained since the stage was opened."""
        self._plans, debit = self._raise_caps(), _Demand()
        for part in self._parts:
            for group, indexes in part.indexes.items():
                demand = self._compute_group_demand(group, self._plans[group].cap or group.caps.maximum, len(indexes))
                debit = debit.add_demand(demand)
                part.max_usd += demand.usd
        return self._allowance.withdraw_tokens(debit.tokens, debit.unproven_tokens)

    def assign_parts(self) -> dict[int, float]:
        """Store the parts, and return the most that each can cost."""
        db, costs = self._directory.db, {}
        for part in self._parts:
            row = (self._round, part.url, part.line_count)
            number = db.execute("INSERT INTO parts (round, url, lines) VALUES (?, ?, ?)", row).lastrowid or 0
            costs[number] = part.max_usd
            for group, indexes in part.indexes.items():
                attempt = PendingAttempt.from_plan(self._plans[group]).to_json()
                rows = ((attempt, number, self._round, index) for index in sorted(indexes))
                db.executemany("UPDATE sends SET ticket = ?, part = ? WHERE round = ? AND place = ?", rows)
        if self._has_deferred:
            self._directory.set_note("deferring parts", [*self._deferring_parts, min(costs)])
        return costs

    def _raise_caps(self) -> dict[_Group, AttemptPlan]:
        """Share half of the surplus among the lines, or all of it if any has less than its preferred cap."""
        counts, granted, maximum = Counter[_Group](), _Demand(), _Demand()
        for part in self._parts:
            counts.update({group: len(indexes) for group, indexes in part.indexes.items()})
        for group, count in counts.items():
            granted = granted.add_demand(self._compute_group_demand(group, group.granted_cap, count))
            maximum = maximum.add_demand(self._compute_group_demand(group, group.caps.maximum, count))
        share = 1 if self._has_lowered else 0.5
        fractions = [
            min(max(limit - total, 0) * share / (high - low), 1) if high > low else 1
            for limit, total, low, high in zip(self._limit, self._total, granted, maximum, strict=True)
        ]
        by_allowance, by_budget = (min(fractions[:2]), ALLOWANCE_REASON), (min(fractions[2:]), BUDGET_REASON)
        plans = {}
        for group in counts:
            fraction, reason = min(by_allowance, by_budget) if group.plan.is_increased else by_budget
            cap = group.granted_cap + int(fraction * (group.caps.maximum - group.granted_cap))
            plans[group] = limit_cap(group.plan, TokenLimit(cap, reason)) if cap < group.caps.maximum else group.plan
        return plans

    def _compute_demand(self, plan: AttemptPlan, caps: CapRange, cap: int, quote: Quote) -> _Demand:
        extra_usd = (cap - caps.minimum) * plan.key.choices * quote.token_usd
        return _Demand(*self._allowance.compute_debit(plan, cap), quote.compute_cost(cap * plan.key.choices), extra_usd)

    def _compute_group_demand(self, group: _Group, cap: int, count: int) -> _Demand:
        """Without the cost of the input."""
        return _Demand._make(
            each * count for each in self._compute_demand(group.plan, group.caps, cap, group.output_quote)
        )

    def _reserve_queue(self, model: str, body: Json) -> bool:
        if model in self._queue_limits:
            total = self._queued_tokens[model] + estimate_input_tokens(body)
            self.is_full = self._queued_tokens[model] > 0 and total > self._queue_limits[model].tokens
            self._queued_tokens[model] = total
        return not self.is_full

    def _find_part(self, url: str, model: str, size: int) -> _Part:
        """A batch on the server takes one endpoint and one model."""
        part = self._open_parts.get((url, model))
        if part is None or part.line_count == MAX_LINES or part.byte_count + size > MAX_FILE_BYTES:
            self._parts.append(part := _Part(url))
            self._open_parts[url, model] = part
        return part
