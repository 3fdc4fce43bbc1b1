"""Blank replies, waste and the size of the first cap, on recorded reply lengths.

    python -m benchmarks.caps DATA

The guard runs through the real client against the stand-in; the baselines are replayed on the same lengths.
A call needs the same length on every attempt. The caller's cap is 4,000 and the model's maximum 128,000.

Each of the 11 files that were hardly ever truncated when recorded gives 2,000 lengths, from a cold start, over three
seeds. Waste is the output of truncated attempts over the output that the answers needed. The harder traffic is made
from the same lengths, with one seed.
"""

import argparse
import logging
import random
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import traces
from reasoning_guard import GuardedClient, report
from reasoning_guard.testing import StandIn, Turn

CALLS, ASKED, MAXIMUM, COLD = 2000, 4000, 128_000, 25_000
ENDLESS = 10**9

Attempts = list[list[int]]
"""The caps of each call's attempts."""


class Score(NamedTuple):
    unanswered: float
    waste: float
    first_cap: float


def guarded(lengths: Sequence[int]) -> Attempts:
    model = StandIn(lambda sent: Turn(thinking=int(sent.prompt) - 1, visible_tokens=1), keep_requests=False)
    options = model.options()
    policy = {"defaults": {"raise_on": "never"}, "hosts": {options["base_url"]: {"like": "openai"}}}
    client = GuardedClient(**options, policy=policy, store="memory://")
    replies = (client.responses.create(model="gpt-6.2-sol", input=str(n), max_output_tokens=ASKED) for n in lengths)
    return [[attempt.cap for attempt in report(reply).attempts] for reply in replies]


def baseline(first: Callable[[Sequence[int]], float], growth: int = 1, retries: int = 0) -> Callable[..., Attempts]:
    def run(lengths: Sequence[int]) -> Attempts:
        seen, calls = deque(maxlen=1000), []
        for length in lengths:
            caps = [min(int(first(seen)), MAXIMUM)]
            while caps[-1] < min(length, MAXIMUM) and len(caps) <= retries:
                caps.append(min(caps[-1] * growth, MAXIMUM))
            seen.append(min(length, caps[-1]))
            calls.append(caps)
        return calls

    return run


def times_p95(factor: float) -> Callable[[Sequence[int]], float]:
    return lambda seen: max(ASKED, factor * sorted(seen)[int(0.95 * len(seen))]) if len(seen) >= 20 else COLD


RULES = {
    "The caller's 4,000": baseline(lambda _: ASKED),
    "Fixed 25,000": baseline(lambda _: COLD),
    "4,000, doubled on each truncation": baseline(lambda _: ASKED, 2, 9),
    "p95 x 1.2, doubled on each truncation": baseline(times_p95(1.2), 2, 9),
    "p95 x 3, one retry": baseline(times_p95(3), 4, 1),
    "reasoning-guard": guarded,
}


def score(lengths: Sequence[int], calls: Attempts, p95: float) -> Score:
    """Endless calls need no tokens and have no answer, so they add only to the waste."""
    finite = [(length, caps) for length, caps in zip(lengths, calls, strict=True) if length < ENDLESS]
    wasted = sum(cap for length, caps in zip(lengths, calls, strict=True) for cap in caps if cap < length)
    return Score(
        unanswered=np.mean([caps[-1] < length for length, caps in finite]),
        waste=wasted / sum(length for length, _ in finite),
        first_cap=np.mean([caps[0] for caps in calls]) / p95,
    )


def uncapped_files(data: Path) -> list[list[int]]:
    """The files whose lengths were hardly ever cut when they were recorded."""
    files = [[n for row in rows for n in row["output_tokens"] if n] for _, rows in traces.boinf(data)]
    return [lengths for lengths in files if np.mean(np.array(lengths) >= 0.98 * max(lengths)) <= 0.002]


def show(title: str, scores: dict[str, list[Score]]) -> None:
    print(f"\n{title}\n\n| Rule | Unanswered | Waste | Mean first cap / p95 |\n|---|---|---|---|")
    for name, runs in scores.items():
        unanswered, waste, first_cap = np.mean(runs, axis=0)
        print(f"| {name} | {unanswered:.3%} | {waste:.2%} | {first_cap:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    files = uncapped_files(arguments.data)

    runs = [
        (random.Random(seed).choices(f, k=CALLS), np.quantile(f, 0.95))
        for seed in range(arguments.seeds)
        for f in files
    ]
    scores = {name: [score(lengths, rule(lengths), p95) for lengths, p95 in runs] for name, rule in RULES.items()}
    show(f"{len(files)} files, {arguments.seeds} seeds, {CALLS:,} calls each from a cold start", scores)

    # A tenth of the recorded lengths is the small side, so that the large side stays under the maximum.
    shapes = {
        "Tenfold shift up, after the shift": lambda n, at, _: n // 10 + 1 if at < CALLS // 2 else n,
        "Tenfold shift down, after the shift": lambda n, at, _: n if at < CALLS // 2 else n // 10 + 1,
        "1% of calls are ten times as long": lambda n, _, luck: n if luck < 0.01 else n // 10 + 1,
        "2% of calls reason through any cap": lambda n, _, luck: ENDLESS if luck < 0.02 else n // 10 + 1,
    }
    for title, shape in shapes.items():
        draws, start = random.Random(0), CALLS // 2 if "shift" in title else 0
        scores = {name: [] for name in ("p95 x 1.2, doubled on each truncation", "reasoning-guard")}
        for file in files:
            lengths = [shape(n, at, draws.random()) for at, n in enumerate(draws.choices(file, k=CALLS))]
            p95 = np.quantile([n for n in lengths[start:] if n < ENDLESS], 0.95)
            for name, runs in scores.items():
                runs.append(score(lengths[start:], RULES[name](lengths)[start:], p95))
        show(title, scores)


if __name__ == "__main__":
    main()
