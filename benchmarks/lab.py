"""What the lab's recommendation saves on recorded samples, how well its intervals cover, and how long it takes.

    python -m benchmarks.lab DATA [--only savings|coverage|speed]

Savings: the traces are imported as a run. Each split gives the lab half of the questions and scores on the rest,
against a vote of up to 40 on the strong model that stops by the Beta rule at 0.95.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import traces
from reasoning_guard import lab
from reasoning_guard.lab.analysis.recommendation import Goal, recommend_strategy, split_questions
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.analysis.votes import StrategyStats
from tests.lab.population import Population

CHEAP, STRONG = "gpt-oss-20b", "qwen3-30b-a3b-thinking-2507"
BASELINE = Strategy(lab.Setting(STRONG), 40, "beta")
SPLITS = 50


def read_recorded_rows(data: Path, task: str) -> Iterator[dict[str, Any]]:
    for model in (CHEAP, STRONG):
        for row in traces.read(data, "boinf", f"{model}__{task}"):
            question = {"question": str(row["id"]), "answer": row["gold"], "model": model}
            for answer, tokens in zip(row["answers"], row["output_tokens"], strict=True):
                # The traces hold the content of each box, and only a box is compared by the rules of mathematics.
                yield {**question, "reply": rf"\boxed{{{answer}}}" if answer else "", "output_tokens": tokens}


def measure_savings(data: Path) -> None:
    print("| Task | Goal | Beta 0.95: accuracy, tokens | Recommended | Times fewer | Points lost |")
    print("|---|---|---|---|---|---|")
    for task in ("math500", "gpqa_diamond"):
        with TemporaryDirectory() as directory:
            stats = lab.analyse(lab.import_samples(directory, read_recorded_rows(data, task)), unit="tokens").stats
        base, rows = stats[BASELINE], defaultdict(list)
        for seed in range(SPLITS):
            choosing, held = split_questions(len(base.accuracy), seed)
            seen = {strategy: StrategyStats(*(figure[choosing] for figure in own)) for strategy, own in stats.items()}
            goals = {
                "Within 1 point of the best (default)": Goal(),
                "Target: Beta's accuracy less 1 point": Goal(target=base.accuracy[choosing].mean() - 0.01),
            }
            for name, goal in goals.items():
                chosen = stats[recommend_strategy(seen, goal, seed=seed).strategy]
                rows[name].append(
                    (
                        base.accuracy[held].mean(),
                        base.cost[held].mean(),
                        chosen.accuracy[held].mean(),
                        chosen.cost[held].mean(),
                    )
                )
        for name, splits in rows.items():
            base_right, base_tokens, right, tokens = np.transpose(splits)
            print(
                f"| {task} | {name} | {base_right.mean():.1%}, {base_tokens.mean():,.0f} "
                f"| {right.mean():.1%}, {tokens.mean():,.0f} | {base_tokens.mean() / tokens.mean():.1f} "
                f"| {100 * (base_right - right).mean():.2f} |"
            )


def measure_coverage(runs: int = 500) -> None:
    population = Population()
    for questions, repeats in ((30, 5), (100, 5)):
        hits = [population.check_coverage(questions, repeats, seed) for seed in range(runs)]
        shares = ", ".join(f"{name} {np.mean([hit[name] for hit in hits]):.1%}" for name in hits[0])
        print(f"Coverage in {runs} generated runs of {questions} questions x {repeats}: {shares}")


def measure_speed() -> None:
    print("Seconds of CPU, for 3 settings of 40 generated samples per question:")
    for question_count in (50, 500, 5000):
        with TemporaryDirectory() as directory:
            time_call = partial(print_cpu_time, question_count)
            time_call(lab.import_samples, directory, list(Population(settings=3).generate_rows(question_count, 40)))
            time_call(time_call(lab.analyse, directory).write_html, Path(directory, "lab.html"))
            time_call(lab.compare, directory, reference="model-2")
            time_call(lab.rescore, directory)


def print_cpu_time(question_count: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    started = time.process_time()
    result = function(*args, **kwargs)
    print(f"{question_count:,} questions, {function.__name__}: {time.process_time() - started:.1f}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("savings", "coverage", "speed"))
    arguments = parser.parse_args()
    for name, part in (
        ("savings", lambda: measure_savings(arguments.data)),
        ("coverage", measure_coverage),
        ("speed", measure_speed),
    ):
        if arguments.only in (None, name):
            part()


if __name__ == "__main__":
    main()
