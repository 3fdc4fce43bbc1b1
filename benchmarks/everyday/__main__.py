"""Votes on a real model's responses to everyday prompts, through the real client.

    python -m benchmarks.everyday tuning                    # with no reader
    python -m benchmarks.everyday held_out --reader URL     # a live model is the reader

Each prompt has five recorded responses of SmolLM3-3B, which are replayed as the vote's samples. The answer that each
gives is model-labelled. Only the reader's call goes to the server at URL.

`held_out` has 60 prompts: labels, facts, sums, extraction, code and translations, in English, German and Spanish.
`held_out_labels` has 32 more, all with `choices`. They were labelled before any vote was run.
"""

import argparse
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import httpx2

from reasoning_guard import GuardedClient, NoAnswerError, Selection
from reasoning_guard.sampling.answers import same_answer
from reasoning_guard.testing import StandIn, Turn

Row = dict[str, Any]
OUTCOMES = ("Majority found", "Another response's answer", "Misquoted", "No answer", "Given by no response")


def run_vote(row: Row, *, choices: list[str] | None, reader_url: str | None) -> tuple[Selection, int]:
    """Return the selection, and the number of the reader's calls."""
    responses = iter(row["responses"])
    recorded = StandIn(lambda _: Turn(text=next(responses), thinking=0), dialect="llama.cpp").transport()
    live, reader_requests = httpx2.HTTPTransport(), []

    def send_request(request: Any) -> Any:
        if json.loads(request.content)["model"] == "recorded":
            return recorded.handle_request(request)
        reader_requests.append(request)
        return live.handle_request(request)

    client = GuardedClient(
        base_url=reader_url or "http://127.0.0.1:9/v1",
        api_key="none",
        http_client=httpx2.Client(transport=httpx2.MockTransport(send_request)),
        store="memory://",
    )
    try:
        selection = client.vote(
            model="recorded",
            messages=[{"role": "user", "content": row["prompt"]}],
            n=len(row["responses"]),
            rule="fixed",
            concurrency=1,
            choices=choices,
            reader={"model": "reader"} if reader_url else False,
        )
    except NoAnswerError as error:
        selection = error.selection
    return selection, len(reader_requests)


def classify_outcome(row: Row, selection: Selection, *, has_choices: bool) -> str:
    """The majority is found if the winning response has its label, and the answer states that label."""
    if selection.winner is None:
        return "No answer"
    index, answer = selection.samples.index(selection.winner), str(selection.answer)
    label, response = row["answers"][index], row["responses"][index]
    is_whole_record = isinstance(selection.answer, dict) and selection.answer == selection.winner.parsed
    if not (answer in row["answers"] if has_choices else answer in response or is_whole_record):
        return "Given by no response"
    if (answer if has_choices else label) != row["majority"] or row["majority"] is None:
        return "Another response's answer"
    spellings = [label, *row["spellings"].get(label, ())]
    is_stated = any(same_answer(answer, text) or (len(text) > 1 and text in answer) for text in spellings if text)
    return "Majority found" if has_choices or is_stated or answer == response.strip() else "Misquoted"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", help="tuning, held_out, held_out_labels, or the path of a file like them")
    parser.add_argument("--reader", metavar="URL", help="a Chat Completions server")
    parser.add_argument("--choices-only", action="store_true", help="skip the votes without choices=")
    parser.add_argument("--misses", action="store_true", help="print each vote that missed the majority")
    arguments = parser.parse_args()
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    bundled = Path(__file__).with_name(f"{Path(arguments.rows).name}.jsonl")
    lines = (bundled if bundled.exists() else Path(arguments.rows)).read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines]

    print(f"| Vote | Prompts | With a majority | {' | '.join(OUTCOMES)} | Reader calls |\n{'|---' * 9}|")
    for name, has_choices in (("With `choices=`", True), ("Without", False))[: 1 if arguments.choices_only else 2]:
        selected = [row for row in rows if row["choices"] or not has_choices]
        outcomes: Counter[str] = Counter()
        reader_call_count = 0
        for row in selected:
            choices = row["choices"] if has_choices else None
            selection, call_count = run_vote(row, choices=choices, reader_url=arguments.reader)
            outcome = classify_outcome(row, selection, has_choices=has_choices)
            # Without a majority, any response's answer is acceptable, and so is none.
            outcomes[outcome] += row["majority"] is not None or outcome == "Given by no response"
            reader_call_count += call_count
            if arguments.misses and outcome != "Majority found":
                print(f"  {row['id']} {outcome}: {selection.answer!r} for {row['majority']!r}", flush=True)
        majority_count = sum(row["majority"] is not None for row in selected)
        counts = " | ".join(str(outcomes[outcome]) for outcome in OUTCOMES)
        print(f"| {name} | {len(selected)} | {majority_count} | {counts} | {reader_call_count} |", flush=True)


if __name__ == "__main__":
    main()
