"""What the guard would do with a request. This is all that the lab and the command see of it."""

from dataclasses import dataclass

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider
from prometheus_client import CollectorRegistry

from reasoning_guard.apis import detect_api
from reasoning_guard.apis.wire import Json, as_text
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.state import CallState
from reasoning_guard.guard.guard import Guard
from reasoning_guard.policy.policy import PolicySource
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.preflight.plan import AttemptPlan, build_body
from reasoning_guard.preflight.server_limits import ServerLimits
from reasoning_guard.registry.hosts import normalize_address
from reasoning_guard.telemetry.publisher import Telemetry


@dataclass(frozen=True, slots=True)
class Preview:
    context: RouteContext
    plan: AttemptPlan
    body: Json
    """As it would be sent."""
    history_count: int

    @property
    def max_output_tokens(self) -> int | None:
        return self.plan.cap or self.context.model.max_output_tokens

    @property
    def max_cost_usd(self) -> float | None:
        """Of one attempt. `None` if the model has no price."""
        output_tokens = (self.plan.cap or self.context.max_output_tokens) * self.plan.key.choices
        return self.context.compute_max_cost(self.body, output_tokens)


class Previewer:
    """Sends nothing, and counts nothing."""

    def __init__(self, policy: PolicySource | None, *, base_url: str, store: str | None = None) -> None:
        silent = Telemetry(CollectorRegistry(), NoOpMeterProvider(), NoOpTracerProvider())
        self.guard = Guard(policy, store or "memory://", silent, is_preview=True)
        self.host = normalize_address(base_url)

    def preview_request(self, request: Json, *, route: str = "default") -> Preview:
        context = self.guard.get_context(
            route, self.host, detect_api(request).name, as_text(request.get("model")) or ""
        )
        options, store = CallOptions(is_stream=bool(request.get("stream"))), self.guard.store
        plan = CallState(context, request, options, store, ServerLimits()).first_plan
        history = store.get_history(plan.validation.output_history)
        return Preview(context, plan, build_body(plan, request), history.summary.count)
