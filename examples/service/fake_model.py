"""The model that the service calls unless USE_REAL_API=1 is set. Its lengths and delays are synthetic."""

import random

from reasoning_guard.testing import Received, StandIn, Turn

MEDIAN_REASONING_TOKENS = {"low": 400, "medium": 1500, "high": 5000}


def build_turn(request: Received) -> Turn:
    reasoning_tokens = round(MEDIAN_REASONING_TOKENS.get(request.effort or "", 1500) * random.lognormvariate(0, 0.6))
    if request.prompt.startswith("Triage"):
        text, visible_tokens = random.choice(["bug", "billing", "other"]), 2
    elif request.prompt.startswith("Solve"):
        text, visible_tokens = f"Answer: {random.choices([42, 41, 24], [7, 2, 1])[0]}", 150
    else:
        text, visible_tokens = "The fake model wrote this instead of a real response.", 700
    return Turn(
        text,
        reasoning_tokens,
        visible_tokens,
        input_tokens=random.randint(1200, 3000),
        cached_tokens=1024,
        seconds_per_token=0.0002,
    )


def create_fake_model() -> StandIn:
    return StandIn(build_turn, keep_requests=False)
