"""Cost against loss for the stopping rules and the ladder, replayed on recorded samples.

    python -m benchmarks.vote_rules DATA

Loss is accuracy points below the vote over all n samples, on the same draws. Cost is the output tokens of
every sample sent, in units of the file's mean sample. Figures are means over files.

Each of the 35 files gets 4,000 votes, and standard errors are over draws and over files. Waves is the longest chain of
samples that waited on each other. Sketch is a simpler rule: stop at a lead of 3, minus 1 for every 20 units spent. The
ladder has up to three samples of gpt-oss-20b before Qwen3-30B-A3B-Thinking.
"""

import argparse
import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import traces
from benchmarks.traces import Row
from benchmarks.vote_replay import Draws, History, Result, draw, order, replay, replay_ladder, winner
from reasoning_guard.sampling.stopping import Standing, StopRule, beta, fixed, lead, thrifty

N = 40
BETA = "Beta 0.95"
DEFAULT = "thrifty() (default)"
CURVE = (30, 100, 200, 500, 2000, 20000)
CHEAP, STRONG = "gpt-oss-20b", "qwen3-30b-a3b-thinking-2507"
LADDER_TASKS = ("math500", "gpqa_diamond", "aime2025")

Files = Mapping[str, Sequence[Row]]


class Score(NamedTuple):
    """One rule on one file."""

    loss: float
    variance: float  # of `loss`, from the random draws
    cost: float
    samples: float
    waves: float


def sketch(standing: Standing) -> bool:
    """A baseline: a lead of 3, one less for every 20 typical samples' worth of tokens spent."""
    typical = standing.typical_tokens
    spent = standing.output_tokens / typical if typical else standing.drawn
    return standing.lead >= max(1, 3 - spent // 20) or standing.lead > standing.remaining


def score_file(
    rows: Sequence[Row], rules: Mapping[str, StopRule], votes: int, n: int, rng: np.random.Generator
) -> dict[str, Score]:
    """Every rule on the same draws."""
    drawn = draw(rows, order(len(rows), votes, rng), n, rng)
    full = np.array([100.0 * (winner(vote.answers) == vote.gold) for vote in drawn])
    unit = np.mean([count or 0 for row in rows for count in row["output_tokens"]])
    scores = {}
    for label, rule in rules.items():
        right, tokens, samples, waves = _columns(drawn, replay(rule, drawn, hedges=label == DEFAULT))
        loss = full - right
        variance = loss.var() / len(loss)
        scores[label] = Score(loss.mean(), variance, tokens.mean() / unit, samples.mean(), waves.mean())
    return scores


def compare_rules(files: Files, votes: int, rng: np.random.Generator) -> None:
    """Print the baselines and the default's curve."""
    baselines = {"All n": fixed(), BETA: beta(), "Lead of 3": lead(3), "Lead of 2": lead(2)}
    rules = {**baselines, "Sketch": sketch, DEFAULT: thrifty()}
    curve = {f"thrifty({worth})": thrifty(worth) for worth in CURVE}
    scores = [score_file(rows, rules | curve, votes, N, rng) for rows in files.values()]
    beta_costs = {name: score[BETA].cost for name, score in zip(files, scores, strict=True)}
    _print_scores(f"Rules at n = {N}, {votes:,} votes a file", list(rules), scores, beta_costs)
    _print_scores("The default's family, on the same draws", list(curve), scores, beta_costs)

    rules = {**baselines, DEFAULT: thrifty()}
    scores = [score_file(rows, rules, votes // 2, 9, rng) for rows in files.values()]
    costs = {name: score[BETA].cost for name, score in zip(files, scores, strict=True)}
    _print_scores(f"Rules at n = 9, {votes // 2:,} votes a file", list(rules), scores, costs)


def compare_ladders(files: Files, votes: int, rng: np.random.Generator) -> None:
    """Print each top-rung rule beside the Beta rule on the strong model alone."""
    tops = {"lead(2)": lead(2), "thrifty(15)": thrifty(15), "thrifty()": thrifty()}
    columns = ("Task", "Passes", "Policy", "Accuracy", "Loss", "Tokens", "Of Beta", "Waves")
    _print_head(f"Ladder from {CHEAP} to {STRONG}", columns)
    for task in LADDER_TASKS:
        strong_rows = files[f"{STRONG}__{task}"]
        by_id = {row["id"]: row for row in files[f"{CHEAP}__{task}"]}
        indices = order(len(strong_rows), votes, rng)
        cheap = draw([by_id[row["id"]] for row in strong_rows], indices, 3, rng)
        strong = draw(strong_rows, indices, N, rng)
        results = {f"{BETA}, no ladder": _columns(strong, replay(beta(), strong))}
        base_right, base_tokens, *_ = next(iter(results.values()))
        for label, rule in tops.items():
            history = History()
            climbed = [replay_ladder(rule, *rungs, history) for rungs in zip(cheap, strong, strict=True)]
            results[f"Ladder, {label}"] = _columns(strong, climbed)
        for label, (right, tokens, _, waves) in results.items():
            loss = base_right - right
            print(
                f"| {task} | {len(indices) // len(strong_rows)} | {label} | {right.mean():.1f}% "
                f"| {loss.mean():.2f} ± {loss.std() / len(loss) ** 0.5:.2f} | {tokens.mean():,.0f} "
                f"| {tokens.mean() / base_tokens.mean():.3f} | {waves.mean():.2f} |"
            )


def _columns(votes: Sequence[Draws], results: Sequence[Result]) -> list[np.ndarray]:
    """Per vote: 100 if right else 0, tokens, samples and waves."""
    answers, *spent, _ = zip(*results, strict=True)
    right = [100.0 * (answer == vote.gold) for answer, vote in zip(answers, votes, strict=True)]
    return [np.array(column) for column in (right, *spent)]


def _print_head(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def _print_scores(
    title: str, labels: Sequence[str], scores: Sequence[Mapping[str, Score]], beta_costs: Mapping[str, float]
) -> None:
    _print_head(title, ("Rule", "Loss", "± draws", "± files", "Cost", "Of Beta", "Samples", "Waves"))
    for label in labels:
        table = np.array([score[label] for score in scores])
        loss, variance, cost, samples, waves = table.mean(axis=0)
        draws_error, files_error = np.sqrt(np.array([variance, table[:, 0].var(ddof=1)]) / len(table))
        print(
            f"| {label} | {loss:.3f} | {draws_error:.3f} | {files_error:.3f} | {cost:.2f} "
            f"| {cost / np.mean(list(beta_costs.values())):.3f} | {samples:.2f} | {waves:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds traces/boinf/")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of votes replayed")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.scale < 0.01:
        parser.error("--scale must be at least 0.01")
    try:
        files = dict(traces.boinf(arguments.data))
    except FileNotFoundError as error:
        parser.error(str(error))
    gc.disable()  # the replay makes millions of tuples and no cycles
    rng = np.random.default_rng(arguments.seed)
    print("± is one standard error: from the random draws, or from the spread between files.")
    compare_rules(files, round(4_000 * arguments.scale), rng)
    compare_ladders(files, round(100_000 * arguments.scale), rng)


if __name__ == "__main__":
    main()
