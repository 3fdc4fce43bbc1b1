"""Questions, scoring and a resumable result file for the benchmarks that call a live llama.cpp server."""

import argparse
import json
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

Row = dict[str, Any]
TIMEOUT_S = 7200
SYSTEM_MESSAGE = "Reason inside <think> </think>, then give your answer."
NUMBER_PATTERN = r"\d+(?:\.\d+)?"


class Question(NamedTuple):
    prompt: str
    expected: str
    pattern: str = NUMBER_PATTERN
    """Matches every candidate answer, the wrong ones included."""

    def build_messages(self) -> list[Any]:
        return [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": self.prompt}]

    def check_answer(self, text: str) -> bool:
        """Compare `expected` with the last boxed or bold candidate, else with the last number or the first label."""
        text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
        marked = " ".join(re.findall(r"\\boxed\{.*\}|\*\*.+?\*\*", text))
        pattern = re.compile(rf"\b(?:{self.pattern})\b", re.IGNORECASE)
        marked_candidates = pattern.findall(marked)
        candidates = marked_candidates or pattern.findall(text)
        if not candidates:
            return False
        if self.pattern == NUMBER_PATTERN:
            return float(candidates[-1]) == float(self.expected)
        return candidates[-1 if marked_candidates else 0].lower() == self.expected.lower()


class ResultFile:
    """One JSON line for each variant and prompt. A run that is interrupted resumes from it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self._rows = {(row["variant"], row["prompt"]): row for row in rows}

    def get_or_measure(self, variant: str, question: Question, measure: Callable[[], Row]) -> Row:
        key = (variant, question.prompt)
        if key not in self._rows:
            row = self._rows[key] = {"variant": variant, "prompt": question.prompt, **measure()}
            with self._lock, self._path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        return self._rows[key]


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True, help="a llama.cpp server, such as http://127.0.0.1:8080/v1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file; rows in it are not run again")
    parser.add_argument("--concurrency", type=int, default=4, help="at most the server's slot count")
    return parser


def count_tokens(base_url: str, text: str) -> int:
    url = base_url.rstrip("/").removesuffix("/v1") + "/tokenize"
    return len(httpx2.post(url, json={"content": text}, timeout=TIMEOUT_S).raise_for_status().json()["tokens"])


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells) + " |")
