"""Score answer extraction and equality against recorded labels, and time them.

Run as `python -m benchmarks.answers DATA`. `--half working` leaves the held-back rows unscored.

Each file is split by a hash of the row's id, and the rules were written against the working half only. A tail is the
last 300 characters of a response. It is scored if its label is undisputed, and either its reference is a number or its
answer is marked or bare. It is correct if the extracted answer equals the reference exactly when the label says so.
Abstentions are excluded.
"""

import argparse
import hashlib
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.traces import Row, read
from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.sampling.answers import find_answer, group_answers, same_answer
from reasoning_guard.sampling.answers.extraction import find_stated_answer
from reasoning_guard.sampling.answers.forms import parse_form

TAILS = ("reasoning_models", "mathv_gpt4", "lineage")
HALVES = ("working", "held-back")
ORDINARY = "Adding 12 to $x^2$ gives 3.5, so we try the next case.\n"
HOSTILE = ("\\boxed{", "{", "<answer>", "answer is ", "Answer:\n", "1", "1,", "$", "\\(", "(a", " ", "*", "a")


def half_of(row: Row) -> str:
    return HALVES[hashlib.sha256(str(row["id"]).encode()).digest()[0] % 2]


def rows_in(data: Path, name: str, half: str) -> list[Row]:
    return [row for row in read(data, "tails", name) if half_of(row) == half]


def score_tails(label: str, rows: list[Row]) -> None:
    """Score the undisputed rows whose reference is a number or whose reply marks its answer."""
    undisputed = [row for row in rows if not row.get("label_disputed")]
    scored = [
        (find_answer(row["tail"]), row)
        for row in undisputed
        if parse_form(row["gold"]).value is not None or find_stated_answer(strip_thinking(row["tail"]))
    ]
    verdicts = [same_answer(found, row["gold"]) == row["correct"] for found, row in scored if found]
    missed = [row["correct"] for found, row in scored if not found]
    print(
        f"  {label}: {len(scored)} of {len(undisputed)} in scope; {sum(verdicts)} of {len(verdicts)} agree "
        f"({sum(verdicts) / len(verdicts):.1%}); {len(missed)} abstain ({sum(missed)} labelled correct)"
    )


def math_verify_alone(gold: str, answer: str) -> bool:
    from math_verify import parse, verify

    return bool(verify(*(parse(text if "$" in text else f"${text}$") for text in (gold, answer))))


def score_pairs(label: str, rows: list[Row], same: Callable[[str, str], bool]) -> None:
    right, wrong = (sum(same(row["gold"], row[key]) for row in rows) for key in ("equivalent", "not_equivalent"))
    print(f"  {len(rows)} pairs, {label}: merges {right} equivalent and {wrong} not_equivalent")


def milliseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=5)) * 1000


def time_calls() -> None:
    for size in (100_000, 1_000_000):
        times = {
            unit: milliseconds(partial(find_answer, unit * (size // len(unit)) + ".")) for unit in (ORDINARY, *HOSTILE)
        }
        worst = max(HOSTILE, key=times.__getitem__)
        print(f"find_answer, {size:,} bytes: ordinary {times[ORDINARY]:.1f} ms, ", end="")
        print(f"worst hostile {times[worst]:.1f} ms ({worst!r})")
    for label, answers in (("identical", ["42"] * 9), ("different", [str(n) for n in range(9)])):
        print(f"group_answers, 9 {label} numbers: {milliseconds(partial(group_answers, answers)):.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--half", choices=HALVES)
    arguments = parser.parse_args()
    for half in [arguments.half] if arguments.half else HALVES:
        print(half)
        tails = {name: rows_in(arguments.data, name, half) for name in TAILS}
        for name, rows in tails.items():
            score_tails(name, rows)
        score_tails("all tails", [row for rows in tails.values() for row in rows])
        pairs = rows_in(arguments.data, "hardverify_pairs", half)
        score_pairs("same_answer", pairs, same_answer)
        score_pairs("math-verify alone", pairs, math_verify_alone)
    time_calls()


if __name__ == "__main__":
    main()
