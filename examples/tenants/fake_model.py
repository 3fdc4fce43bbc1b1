"""The model that the service calls unless USE_REAL_API=1 is set. Its lengths and delays are synthetic."""

import json
import random

from reasoning_guard.testing import Received, StandIn, Turn


def build_turn(request: Received) -> Turn:
    thinking = {"thinking": random.randint(200, 800), "seconds_per_token": 0.001}
    if request.body.get("tools") and "function_call_output" not in str(request.body["input"]):
        calls = [
            {"type": "function_call", "call_id": side, "name": "research", "arguments": json.dumps({"input": side})}
            for side in ("for", "against")
        ]
        return Turn("I will look at both sides.", items=calls, **thinking)
    return Turn("The fake model wrote this in place of a real response.", visible_tokens=300, **thinking)


def create_fake_model() -> StandIn:
    return StandIn(build_turn, keep_requests=False)
