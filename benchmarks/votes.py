"""The default vote through the real async client, on recorded samples, in virtual time.

    python -m benchmarks.votes DATA

The stand-in gives each vote its pre-drawn samples in order, each taking a tick a token, and its bill is the cost.
`extract` returns `None` for a sample with no answer. Each file is one route, from a cold start. The baseline is the
Beta rule, in waves, replayed on the same draws. The last column is the share of votes in which the replay of the
default gives the same answer from as many samples.
"""

import argparse
import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import traces
from benchmarks.arena.clock import run_in_virtual_time
from benchmarks.vote_replay import Draws, Result, draw, order, replay, winner
from benchmarks.vote_rules import N
from reasoning_guard import AsyncGuardedClient, NoAnswerError
from reasoning_guard.sampling.stopping import beta, thrifty
from reasoning_guard.testing import StandIn, Turn

TICK_S = 0.001


def extract_answer(text: str) -> str | None:
    return text[1:] if text.startswith("=") else None


async def run_votes(votes: Sequence[Draws], spare: int) -> list[Result]:
    def script(_: Any) -> Turn:
        answer, tokens = next(samples)
        text = "No answer." if answer is None else f"={answer}"
        return Turn(text=text, thinking=max(tokens - 1, 0), visible_tokens=1, delay=tokens * TICK_S)

    model = StandIn(script, keep_requests=False)
    client = AsyncGuardedClient(**model.async_options(), store="memory://")
    results = []
    for vote in votes:
        samples, bill, started_at = zip(vote.answers, vote.tokens, strict=True), model.bill, time.monotonic()
        try:
            selection = await client.vote(model="gpt-6.2-sol", input="?", n=N, spare=spare, extract=extract_answer)
        except NoAnswerError as error:
            selection = error.selection
        wait = (time.monotonic() - started_at) / TICK_S
        await asyncio.sleep(600)  # for the spare samples
        tokens, sample_count = model.bill.output_tokens - bill.output_tokens, model.bill.calls - bill.calls
        results.append(Result(selection.answer, tokens, sample_count, selection.waves, wait))
    return results


def score_file(vote_count: int, spare: int, seed: int, questions: Sequence[traces.Row]) -> list[float]:
    """Return the loss, its variance, the mean tokens and wait of the client and the baseline, and the last column."""
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    rng = np.random.default_rng(seed)
    votes = draw(questions, order(len(questions), vote_count, rng), N, rng)[:vote_count]
    results = run_in_virtual_time(run_votes(votes, spare))
    losses = [100 * ((winner(v.answers) == v.gold) - (r.answer == v.gold)) for v, r in zip(votes, results, strict=True)]
    unit = np.mean([count or 0 for row in questions for count in row["output_tokens"]])
    runs = (results, replay(beta(), votes, in_waves=True))
    costs = np.concatenate([np.mean([(result.tokens, result.wait) for result in run], axis=0) for run in runs]) / unit
    pairs = zip(results, replay(thrifty(), votes, spare=spare, hedges=True), strict=True)
    matches = [(own.answer, own.samples) == (replayed.answer, replayed.samples) for own, replayed in pairs]
    return [np.mean(losses), np.var(losses) / len(losses), *costs, np.mean(matches)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--votes", type=int, default=2000, help="per file")
    parser.add_argument("--spare", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    files = [questions for _, questions in traces.boinf(arguments.data)]
    seeds = range(arguments.seed * 1000, arguments.seed * 1000 + len(files))
    print("| Vote | Loss | Tokens | Of Beta's | Wait | Of Beta's | Same as the replay |\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for spare in arguments.spare:
            scores = list(pool.map(partial(score_file, arguments.votes, spare), seeds, files))
            loss, variance, tokens, wait, beta_tokens, beta_wait, match_share = np.mean(scores, axis=0)
            print(
                f"| `spare={spare}` | {loss:.2f} ± {(variance / len(files)) ** 0.5:.2f} | {tokens:.2f} "
                f"| {tokens / beta_tokens:.3f} | {wait:.2f} | {wait / beta_wait:.3f} | {match_share:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
