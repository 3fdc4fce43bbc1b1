"""Read the recorded model outputs that the benchmarks replay.

The `boinf` traces are by Komiyama, Oba and Oyamada (Best-of-Infinity, jkomiyama/BoInf-code-publish).

DATA holds them as `traces/boinf/<model>__<task>.jsonl.gz`: 35 files, with one question per line. `loops` reads
`traces/reasoning/lineage.jsonl.xz`, `answers` reads `traces/tails/`, and `recorded` reads `recorded/replies.jsonl.gz`.
`make bench-traces DATA=directory` runs every replay.
"""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One question. In `boinf`: `gold`, and the parallel lists `answers` (None abstains) and `output_tokens`."""

SUFFIX = ".jsonl.gz"


def read(data: Path, folder: str, name: str) -> list[Row]:
    """The rows of `data/traces/<folder>/<name>.jsonl.gz`."""
    with gzip.open(data / "traces" / folder / f"{name}{SUFFIX}", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def boinf(data: Path) -> Iterator[tuple[str, list[Row]]]:
    """Each `boinf` file's name (`<model>__<task>`) and rows, in name order."""
    folder = data / "traces" / "boinf"
    names = sorted(path.name.removesuffix(SUFFIX) for path in folder.glob(f"*{SUFFIX}"))
    if not names:
        raise FileNotFoundError(f"no *{SUFFIX} files in {folder}")
    for name in names:
        yield name, read(data, "boinf", name)
