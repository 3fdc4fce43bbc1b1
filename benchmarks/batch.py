"""Run a large batch through `reasoning-guard batch`: once to measure it, and once killed at every stage.

Run as `python -m benchmarks.batch`, on Linux. The command is a child process, and the stand-in is served on loopback.
It exits with 1 if a line or a dollar is unaccounted for.

It has a budget in SQLite and a usage log. Of its lines 1% are invalid, 1% rejected, 4% truncated and 4% expired, and a
quarter of the last two kinds fail twice. There is no real network or queue.
"""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MODEL = "gpt-6.2-sol"
INPUT_USD, OUTPUT_USD = 2, 10
POLICY = f"""
[models."{MODEL}".prices]
input = {INPUT_USD}
output = {OUTPUT_USD}

[budgets.company]
usd = 100000
per = "month"
"""
ANSWER = "A sentence of the answer. " * 20


class Kind(NamedTuple):
    sends: int
    error: str | None


KINDS = {
    "invalid": Kind(0, "invalid_line"),
    "rejected": Kind(1, "invalid_prompt"),
    "cut": Kind(2, None),
    "cut twice": Kind(2, "truncated"),
    "expired": Kind(2, None),
    "expired twice": Kind(2, "batch_expired"),
    "plain": Kind(1, None),
}
_MIX = [*KINDS, "cut", "cut", "expired", "expired", *["plain"] * 89]


class Stage(NamedTuple):
    """The process dies when this function has returned, so before the folder knows of what it did."""

    function: str
    calls: int = 1
    share: float = 0
    """Further calls, as a share of the batch's lines."""


_SERVER, _BATCHES = "reasoning_guard.client.batches:SdkServer", "reasoning_guard.batches"
STAGES = {
    "load": Stage(f"{_BATCHES}.loader._add_line", share=0.4),
    "reserve": Stage(f"{_BATCHES}.budget:BatchBudget.reserve_stage"),
    "upload": Stage(f"{_SERVER}.upload_file"),
    "create": Stage(f"{_SERVER}.create_batch"),
    "poll": Stage(f"{_SERVER}.retrieve_batch"),
    "download": Stage(f"{_SERVER}.download_file", calls=2),
    "judge": Stage(f"{_BATCHES}.runner:BatchRunner._store_result", share=0.2),
    "settle": Stage(f"{_BATCHES}.budget:BatchBudget.settle_part"),
    "second round": Stage(f"{_SERVER}.create_batch"),
    "second judge": Stage(f"{_BATCHES}.runner:BatchRunner._store_result", calls=2),
    "publish": Stage("reasoning_guard.telemetry.publisher:Telemetry.publish_report", share=0.4),
}
_SUBMITTED = Stage(f"{_BATCHES}.parts.submit_parts")


class Measure(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


@contextmanager
def dying_at(stage: Stage, lines: int, die: Callable[[], object]) -> Iterator[None]:
    path, _, name = stage.function.rpartition(".")
    owner, left = pkgutil.resolve_name(path), stage.calls + int(stage.share * lines)
    function = getattr(owner, name)

    def counted(*args: object, **options: object) -> object:
        nonlocal left
        result = function(*args, **options)
        if (left := left - 1) == 0:
            die()
        return result

    setattr(owner, name, counted)
    try:
        yield
    finally:
        setattr(owner, name, function)


def kind_of(number: int) -> str:
    return _MIX[number % len(_MIX)]


def line_of(number: int) -> dict[str, object]:
    body = {"model": MODEL, "input": f"{number} " + "A word of the question. " * 40, "max_output_tokens": 2000}
    url = "/v1/response" if kind_of(number) == "invalid" else "/v1/responses"
    return {"custom_id": f"line-{number}", "method": "POST", "url": url, "body": body}


class Trial:
    def __init__(self, folder: Path, lines: int) -> None:
        from reasoning_guard.testing import StandIn

        self.folder, self.lines, self.sends = folder, lines, Counter[int]()
        self.model = StandIn(self._turn, keep_requests=False)
        self.store = f"sqlite:///{folder / 'guard.db'}"
        (folder / "policy.toml").write_text(POLICY)
        with (folder / "lines.jsonl").open("w") as file:
            file.writelines(json.dumps(line_of(number)) + "\n" for number in range(lines))

    def _turn(self, request):
        from reasoning_guard.testing import Refusal, Turn

        number = int(request.prompt.partition(" ")[0])
        self.sends[number] += 1
        kind, is_first = kind_of(number), self.sends[number] == 1
        if kind == "rejected":
            return Turn(error=Refusal(400, "The prompt was refused.", "input", "invalid_prompt"))
        is_cut = kind == "cut twice" or (kind == "cut" and is_first)
        expires = kind == "expired twice" or (kind == "expired" and is_first)
        return Turn(text=ANSWER, thinking=request.cap + 1 if is_cut else 300 + number % 900, expires=expires)

    def command(self, url: str, stage: Stage | None = None) -> Measure:
        """Runs it to its end, or until it is killed at `stage`."""
        folder = self.folder
        arguments = [folder / "lines.jsonl", "--policy", folder / "policy.toml", "--store", self.store]
        arguments += ["--usage-log", folder / "usage.jsonl", "--base-url", url, "--poll-seconds", "0"]
        code = f"from benchmarks.batch import *; child({stage!r}, {self.lines})"
        environment = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        start = time.perf_counter()
        ran = subprocess.run(
            [sys.executable, "-c", code, "batch", *arguments],
            cwd=Path(__file__).parents[1],
            env=environment,
            capture_output=True,
            text=True,
        )
        if ran.returncode != (-signal.SIGKILL if stage else 1):  # some lines fail on purpose
            raise RuntimeError(f"the command ended with {ran.returncode} at {stage}:\n{ran.stderr[-2000:]}")
        return Measure(time.perf_counter() - start, *json.loads(ran.stdout.splitlines()[-1]))

    def measured(self) -> dict[str, Measure]:
        with self.model.serve() as url:
            return {"preparing": self.command(url, _SUBMITTED), "collecting": self.command(url)}

    def killed(self, stages: Sequence[str] = tuple(STAGES)) -> None:
        with self.model.serve() as url:
            for name in stages:
                self.command(url, STAGES[name])
            self.command(url)

    @property
    def billed_usd(self) -> float:
        bill = self.model.bill
        return (bill.input_tokens * INPUT_USD + bill.output_tokens * OUTPUT_USD) / 1e6 / 2

    def mismatches(self) -> dict[str, tuple[object, object]]:
        """Each figure that is not what the server saw, as (found, expected)."""
        from reasoning_guard.stores.status import read_status

        found, wrong = Counter[str](), 0
        for number, row in enumerate(_rows(self.folder / "lines.batch" / "results.jsonl")):
            ending = Kind(self.sends[number], row["error"] and row["error"]["code"])
            is_answered = bool(row["response"]) and row["response"]["body"]["status"] == "completed"
            is_right = ending == KINDS[kind_of(number)] and is_answered == (ending.error is None)
            wrong += not is_right or row["custom_id"] != f"line-{number}"
            found.update(results=1, usd=row["report"]["cost_usd"])
            found.update({name: row["report"]["usage"][name] or 0 for name in ("input_tokens", "output_tokens")})
        for row in _rows(self.folder / "usage.jsonl"):
            found.update(logged=1, logged_usd=row["cost_usd"])
        (account,), bill = read_status(self.store).budgets, self.model.bill
        figures = {
            "lines that ended wrongly": (wrong, 0),
            "results": (found["results"], self.lines),
            "input tokens": (found["input_tokens"], bill.input_tokens),
            "output tokens": (found["output_tokens"], bill.output_tokens),
            "dollars in the reports": (found["usd"], self.billed_usd),
            "lines in the usage log": (found["logged"], self.lines),
            "dollars in the usage log": (found["logged_usd"], self.billed_usd),
            "dollars spent from the budget": (account.spent_usd, self.billed_usd),
            "dollars still held": (account.reserved_usd, 0),
        }
        return {name: pair for name, pair in figures.items() if abs(pair[0] - pair[1]) > 1e-6}


def _rows(path: Path) -> Iterator[dict]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def child(stage: Stage | None, lines: int) -> None:
    from reasoning_guard.cli.app import app

    def print_use() -> None:
        # `ru_maxrss` would start from the parent's, which holds the whole stand-in.
        peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        print(json.dumps([time.process_time(), peak_kib * 1024 / 1e6]), flush=True)

    def die() -> None:
        print_use()
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        if stage is None:
            app()
        else:
            with dying_at(stage, lines, die):
                app()
    finally:
        print_use()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--only", choices=("measured", "killed"))
    options, has_failed = parser.parse_args(), False
    for name in [options.only] if options.only else ["measured", "killed"]:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(Path(folder), options.lines)
            if name == "measured":
                for phase, (seconds, cpu_seconds, peak_mb) in trial.measured().items():
                    print(f"{phase}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak_mb:.0f} MB at most")
            else:
                trial.killed()
                print(f"killed at: {', '.join(STAGES)}")
            sizes = [Path(folder, part).stat().st_size / 1e6 for part in ("lines.jsonl", "lines.batch/batch.db")]
            print(f"{trial.lines:,} lines in {sizes[0]:.0f} MB, and {sizes[1]:.0f} MB in batch.db")
            print(f"{trial.sends.total():,} sent in {len(trial.model.batches)} batches, for ${trial.billed_usd:,.4f}")
            print(f"mismatches: {(mismatches := trial.mismatches()) or 'none'}", flush=True)
            has_failed |= bool(mismatches)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
