"""A synthetic route with four labels, on which low effort takes a sixth of the tokens of high, and medium a half."""

import random
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.shadows.route import MODEL, Route
from reasoning_guard.testing import Received, Turn

_THINKING = {"low": 500, "medium": 1500, "high": 3000}
_LABELS = ("billing", "shipping", "bug", "other")
_INPUT_TOKENS = 100


class Scenario(NamedTuple):
    name: str
    hard_fraction: float
    """Of the questions. Any effort is correct on 60% of these, and on 99% of the others."""
    loss: float
    """Of accuracy, at low and at medium effort."""
    names_low: bool = True
    """Otherwise both lower efforts are candidates."""
    final_loss: float = 0.1
    """It replaces `loss` at the end of a run that has adopted low effort."""


SCENARIOS = (
    Scenario("low is as good", 0.2, 0),
    Scenario("the same, and then always wrong", 0.2, 0, final_loss=1),
    Scenario("the same, with no candidates named", 0.2, 0, names_low=False),
    Scenario("low is as good, on a noisier route", 0.5, 0),
    Scenario("lower efforts are 10 points worse", 0.2, 0.1, names_low=False),
    Scenario("low is 2.5 points worse", 0.2, 0.025),
)


class RunResult(NamedTuple):
    cost_ratio: float
    """Relative to the same calls with no shadow."""
    false_alarm_count: int
    detection_calls: int | None = None
    """The shadowed calls from `final_loss` until the route moves back."""
    degraded_calls: int | None = None
    """The calls that low effort serves meanwhile."""


def run_scenario(scenario: Scenario, seed: int, call_count: int) -> RunResult:
    generator, loss, plain_usd = random.Random(f"{scenario.name} {seed}"), scenario.loss, 0.0
    accuracy, prices = 0.6 * scenario.hard_fraction + 0.99 * (1 - scenario.hard_fraction), MODEL["prices"]

    def draw_thinking(effort: str) -> int:
        return round(_THINKING[effort] * generator.lognormvariate(0, 0.6))

    def build_turn(request: Received) -> Turn:
        factor = 1 if request.effort == "high" else 1 - loss / accuracy
        is_correct = generator.random() < (0.6 if request.prompt == "hard" else 0.99) * factor
        label = _LABELS[0] if is_correct else generator.choice(_LABELS[1:])
        return Turn(label, draw_thinking(request.effort), visible_tokens=2, input_tokens=_INPUT_TOKENS)

    def send_call() -> None:
        route.send_call("hard" if generator.random() < scenario.hard_fraction else "easy")

    route = Route(build_turn, {"share": 0.2} | ({"candidates": [{"effort": "low"}]} if scenario.names_low else {}))
    with patch.object(random.SystemRandom, "random", lambda _: generator.random()):
        for _ in range(call_count):
            send_call()
            plain_usd += (_INPUT_TOKENS * prices["input"] + (draw_thinking("high") + 2) * prices["output"]) / 1e6
        result = RunResult(route.usd / plain_usd, route.rollback_count)
        if not route.finding.is_adopted:
            return result
        loss, shadowed_count, degraded_calls = scenario.final_loss, route.shadowed_count, 0
        while route.finding.is_adopted:
            send_call()
            degraded_calls += route.effort == "low"
    return result._replace(detection_calls=route.shadowed_count - shadowed_count, degraded_calls=degraded_calls)


def format_summary(scenario: Scenario, results: list[RunResult]) -> Iterator[str]:
    ratios = sorted(result.cost_ratio for result in results)
    yield f"{scenario.name}: bill {median(ratios):.3f} of the plain one ({', '.join(f'{r:.3f}' for r in ratios)})"
    if adopted := [result for result in results if result.detection_calls]:
        yield f"  moved back after {sorted(result.detection_calls for result in adopted)} shadowed calls"
        yield f"  calls served meanwhile: {sorted(result.degraded_calls for result in adopted)}"
        yield f"  false alarms before: {sum(result.false_alarm_count for result in results)}"
