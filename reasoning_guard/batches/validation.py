"""Validates each line against the policy and the registry, plans its first attempt and bounds its cost."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reasoning_guard.apis.repeatability import list_tool_names
from reasoning_guard.apis.wire import Json
from reasoning_guard.batches.lines import BatchLines, Line, Problem, parse_line, read_raw_lines
from reasoning_guard.budgets.lease import get_account
from reasoning_guard.budgets.sizing import NO_HISTORY, CapRange
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.state import CallState
from reasoning_guard.errors import BatchError
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.preview import Previewer
from reasoning_guard.limiters.grant import get_min_cap, get_preferred_cap
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan, build_body
from reasoning_guard.preflight.server_limits import ServerLimits
from reasoning_guard.pricing.cost import Quote
from reasoning_guard.pricing.input_size import bound_input_size

BATCH_OPTIONS = CallOptions(can_wait=False, carrier="batch")

FindSchemaError = Callable[[RouteContext, Json], str | None]


class ValidLine(NamedTuple):
    line: Line
    plan: AttemptPlan
    body: Json
    """As it is to be sent, except for the cap."""

    def to_problem(self, code: str, message: str) -> Problem:
        line = self.line
        return Problem(line.number, line.custom_id, code, message, self.plan.context.target.model, line.api.name)


def match_route(guard: Guard, lines: Iterable[tuple[int, bytes]]) -> str:
    """Return the route of a batch that names none."""
    guard.read_files()
    parsed = (parse_line(number, raw) for number, raw in (lines if guard.policy.matches else ()))
    bodies = (line.body for line in parsed if isinstance(line, Line))
    routes = {guard.policy.match_route(body["model"], list_tool_names(body)) or "default" for body in bodies}
    if len(routes) > 1:
        raise BatchError(
            f"The lines match the routes {sorted(routes)}, and a batch has one. Name it, or split the lines."
        )
    return routes.pop() if routes else "default"


def validate_lines(
    guard: Guard, route: str, host: str, lines: Iterable[tuple[int, bytes]], find_schema_error: FindSchemaError
) -> Iterator[ValidLine | Problem]:
    guard.read_files()
    first_numbers: dict[str, int] = {}
    for number, raw in lines:
        line = parse_line(number, raw)
        if line.custom_id and (first := first_numbers.setdefault(line.custom_id, number)) != number:
            yield Problem(number, None, "duplicate_id", f"its custom_id {line.custom_id!r:.80} is that of line {first}")
        else:
            yield _check_schema(validate_line(guard, route, host, line), find_schema_error)


def _check_schema(valid: ValidLine | Problem, find_schema_error: FindSchemaError) -> ValidLine | Problem:
    if isinstance(valid, Problem):
        return valid
    context = valid.plan.context
    is_checked = not context.is_observing and context.rules.on_invalid != "warn"
    if is_checked and (error := find_schema_error(context, valid.body)):
        return valid.to_problem("invalid_line", f'{error}. To send it as it is, set on_invalid = "warn".')
    return valid


def validate_line(guard: Guard, route: str, host: str, line: Line | Problem) -> ValidLine | Problem:
    if isinstance(line, Problem):
        return line
    context = guard.get_context(route, host, line.api.name, line.body["model"])
    plan = CallState(context, line.body, BATCH_OPTIONS, guard.store, ServerLimits()).first_plan
    if refusal := plan.validation.refusal:
        return Problem(line.number, line.custom_id, refusal.cause, refusal.message, context.target.model, line.api.name)
    return ValidLine(line, plan, build_body(plan._replace(cap=plan.key.cap), line.body))


def _find_typical_tokens(plan: AttemptPlan, guard: Guard, tags: Mapping[str, str]) -> int:
    """The route's mean includes other tenants' responses, which must not get this one's batch refused."""
    context = plan.context
    keys = [get_account(budget, tags).key for budget in context.route.budgets]
    if not any(keys):
        return int(guard.store.get_history(plan.validation.output_history).summary.mean)
    history_key = (context.target.route, context.target.model, *keys)
    return guard.shared.account_histories.get(history_key, NO_HISTORY).typical_tokens


def choose_caps(plan: AttemptPlan, guard: Guard, tags: Mapping[str, str]) -> CapRange:
    """A line waits for a stage that can grant its preferred cap."""
    maximum, estimate = plan.cap or plan.context.max_output_tokens, plan.estimate
    if plan.recovery:
        minimum, preferred = max(plan.min_cap, get_min_cap(plan)), get_preferred_cap(plan)
    elif plan.key.cap is None:
        return CapRange.for_uncapped(plan, _find_typical_tokens(plan, guard, tags), maximum)
    else:
        minimum = preferred = plan.min_cap
        # Where a reliable history has never exceeded the caller's cap, an increase is not worth a wait.
        if estimate and (
            estimate.p95 is None or estimate.proven_cap or (estimate.is_near_cap and not estimate.is_reliable)
        ):
            preferred = estimate.recommended_cap
    return CapRange(min(minimum, maximum), min(max(preferred, minimum), maximum), maximum)


def quote_line(plan: AttemptPlan, body: Json) -> Quote | None:
    return plan.context.build_quote(body, bound_input_size(body), in_batch=True)


def compute_max_cost(plan: AttemptPlan, body: Json, cap: int | None) -> float | None:
    """Return the cost if every choice reaches `cap`, or `None` if the model has no price."""
    quote = quote_line(plan, body)
    return quote.compute_cost((cap or plan.context.max_output_tokens) * plan.key.choices) if quote else None


@dataclass(slots=True)
class BatchPreview:
    lines: int = 0
    problems: list[Problem] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    """How many lines have a change or a notice of each cause."""
    max_cost_usd: float = 0.0
    """Of sending each line once."""
    unpriced_lines: int = 0


def preview_batch(
    previewer: Previewer, source: BatchLines, find_schema_error: FindSchemaError, *, route: str | None
) -> BatchPreview:
    preview, route = BatchPreview(), route or match_route(previewer.guard, read_raw_lines(source))
    for line in validate_lines(previewer.guard, route, previewer.host, read_raw_lines(source), find_schema_error):
        preview.lines += 1
        if not isinstance(line, ValidLine):
            preview.problems.append(line)
            continue
        plan = line.plan
        preview.changes.update({change.cause for change in (*plan.validation.changes, *plan.cap_changes)})
        if (cost_usd := compute_max_cost(plan, line.body, plan.cap)) is not None:
            preview.max_cost_usd += cost_usd
        else:
            preview.unpriced_lines += 1
    return preview
