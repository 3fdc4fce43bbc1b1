"""Thinking against not thinking on a real model: `python -m benchmarks.shadows.live BASE_URL MODEL`.

Since each call takes minutes, `share` is 1 and `tolerance` is 0.15. So few calls can reject a bad candidate, but seldom
prove a good one.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from reasoning_guard import GuardedClient, TruncatedError
from reasoning_guard.cli.output import print_report_table
from reasoning_guard.lab.report.usage_shadows import build_shadow_table
from reasoning_guard.shadows.findings import read_findings
from reasoning_guard.stores.status import read_status

TICKETS = {
    "billing": [
        "I was charged twice for order {}.",
        "Invoice {} shows the wrong amount.",
        "Refund payment {}, please.",
    ],
    "shipping": [
        "Parcel {} has not arrived.",
        "Where is the courier with order {}?",
        "Send order {} to my new address.",
    ],
    "bug": ["The app crashes with error {}.", "Version {} shows a blank screen.", "The page freezes at step {}."],
}
_NUMBER = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
ONLY_A_NUMBER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _NUMBER}}
"""It keeps a model that does not think from working the sum out in its reply."""


def generate_ticket(generator: random.Random) -> str:
    ticket = generator.choice(TICKETS[generator.choice(list(TICKETS))]).format(generator.randrange(100, 999))
    return f"Label this ticket as billing, shipping or bug. Reply with the label only.\nTicket: {ticket}"


def generate_arithmetic(generator: random.Random) -> str:
    a, b, c = (generator.randrange(13, 48) for _ in range(3))
    return f"What is {a} * {b} - {c} * 7? Reply with the number only."


def run_study(
    client: GuardedClient,
    model: str,
    route: str,
    question: Callable[[random.Random], str],
    call_count: int,
    **request: Any,
) -> None:
    """Send one call at a time, and at most one a minute, since shadows start slowly and yield their slot."""
    generator = random.Random(0)
    for _ in range(call_count):
        messages = [{"role": "user", "content": question(generator)}]
        with suppress(TruncatedError):  # a small model may stop in the middle of its thinking
            client.route(route).chat.completions.create(model=model, messages=messages, **request)
        next_call_at = time.monotonic() + 60
        client.wait_for_shadows()
        time.sleep(max(next_call_at - time.monotonic(), 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    arguments = parser.parse_args()

    shadow = {"share": 1, "tolerance": 0.15, "candidates": [{"effort": "none"}], "adopt": True}
    policy = {"routes": {"easy": {"shadow": {**shadow, "choices": list(TICKETS)}}, "hard*": {"shadow": shadow}}}
    with tempfile.TemporaryDirectory() as directory:
        store = f"sqlite:///{directory}/guard.db"
        client = GuardedClient(base_url=arguments.url, api_key="none", timeout=3600, policy=policy, store=store)
        run_study(client, arguments.model, "easy", generate_ticket, 28)
        run_study(client, arguments.model, "hard", generate_arithmetic, 8)
        run_study(client, arguments.model, "hard, as JSON", generate_arithmetic, 8, response_format=ONLY_A_NUMBER)
        print_report_table(build_shadow_table(read_findings(read_status(store).documents)))


if __name__ == "__main__":
    main()
