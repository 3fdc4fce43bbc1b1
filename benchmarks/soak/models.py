"""The stand-in, in a process of its own: it keeps jobs and files, which must not count as the guard's growth."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from random import choice, lognormvariate, random

from reasoning_guard.testing import Refusal, StandIn, Turn

WORDS = "one two three four five six seven eight"
SMALL_CAP = 200
LEFT_TOKENS = 5
"""Billed for a stream that the caller leaves."""

TURNS = {
    "closed": lambda: Turn(text=WORDS, thinking=0, visible_tokens=LEFT_TOKENS),
    "dropped": lambda: Turn(text=WORDS, thinking=0, visible_tokens=LEFT_TOKENS),
    "endless": lambda: Turn(thinking=10**7),
    "refused": lambda: Turn(error=Refusal(400, "No.")),
    "filtered": lambda: Turn(filtered=True),
    "expiring": lambda: Turn(expires=random() < 0.5),
    "label": lambda: Turn(text=choice(["Billing.", "Category: billing", "**shipping**"])),
    "record": lambda: Turn(text=json.dumps({"total": choice([1, 1, 2]), "paid": random() < 0.8, "note": random()})),
    "prose": lambda: Turn(text=f"I looked at {random()} of the maps, and Paris is where they all put the capital."),
    "split": lambda: Turn(text=choice("AAB"), delay=random() / 50),
}
"""By the prompt that asks for them."""

_RATE_LIMIT = {"x-ratelimit-limit-requests": "10000", "x-ratelimit-remaining-requests": "9999"}
"""Without a stated limit, shadows would be paced by the clock."""
_asked = set()


def turn_for(sent):
    if sent.prompt in ("plain", "stream"):
        return _build_answer(sent)
    if sent.prompt in TURNS:
        return TURNS[sent.prompt]()
    if sent.prompt.startswith("cut"):
        return _cut_once(sent)
    answers = dict.fromkeys(json.loads(sent.prompt)["responses"], "Paris")  # for a vote's reader
    return Turn(text=json.dumps({"short_answers": answers, "values": answers}))


def _build_answer(sent):
    """It is complete or empty: no cap falls inside its text or at its end, which would also count as a truncation."""
    thinking = round(lognormvariate(0, 0.7) * (1200 if sent.effort in (None, "medium") else 400))
    text = WORDS if sent.prompt == "stream" else "42"
    return Turn(text=text, thinking=thinking + (thinking + 1 == sent.cap), visible_tokens=1, headers=_RATE_LIMIT)


def _cut_once(sent):
    """Thinks through a small first cap, whatever the guard has learned. The retry finishes."""
    is_cut = sent.cap <= SMALL_CAP and sent.prompt not in _asked
    _asked.add(sent.prompt)
    return Turn(text=WORDS, thinking=sent.cap if is_cut else 10, visible_tokens=1)


class Model:
    def __init__(self, process):
        self._process = process
        self.url = process.stdout.readline().strip()

    def bill(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def served(dialect):
    command, root = [sys.executable, "-m", __name__, dialect], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Model(process)


def main():
    model = StandIn(turn_for, dialect=sys.argv[1], keep_requests=False)
    with model.serve() as url:
        print(url, flush=True)
        for _ in sys.stdin:
            print(json.dumps(asdict(model.bill)), flush=True)


if __name__ == "__main__":
    main()
