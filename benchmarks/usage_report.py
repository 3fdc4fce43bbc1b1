"""Time `report` on generated usage logs, and measure its peak memory.

Run as `python -m benchmarks.usage_report`. The lines are the guarded client's own, from calls to the fake server.
They are resampled with new times and lengths. The largest log takes about 2 GB in the temporary directory.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

POLICY = {
    "routes": {
        "extract": {"max_cap": 4000},
        "support/chat": {"mode": "observe", "max_effort": "low"},
        "reports/weekly": {"effort": "high"},
    }
}
CALLS = [
    ("triage", {"model": "gpt-6.2-sol", "max_output_tokens": 800, "reasoning": {"effort": "low"}}),
    ("extract", {"model": "gpt-6.2-sol", "max_output_tokens": 2000}),
    ("support/chat", {"model": "gpt-6.2-sol", "max_output_tokens": 2500}),
    ("reports/weekly", {"model": "gpt-6.2-sol"}),
    ("local", {"model": "in-house-7b", "max_output_tokens": 8000}),
]
DAY_COUNT = 14
TENANT_COUNT = 100_000
COMMAND = "import typer; from reasoning_guard.cli.report import report_usage; typer.run(report_usage)"


def record_calls(path: Path, calls: int = 2000) -> list[str]:
    from openai import OpenAIError

    from reasoning_guard import GuardedClient
    from reasoning_guard.testing import StandIn

    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    client = GuardedClient(policy=POLICY, usage_log=path, **StandIn(seed=1, keep_requests=False).options())
    for number in range(calls):
        route, request = CALLS[number % len(CALLS)]
        with suppress(OpenAIError):
            client.route(route).responses.create(input="A question. " * 200, **request)
    return path.read_text().splitlines()


def generate_log(path: Path, recorded: list[str], line_count: int, *, distinct_routes: bool = False) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(line_count):
            row = json.loads(rng.choice(recorded))
            row["started_at"] += number / line_count * DAY_COUNT * 86_400
            row["tags"] = {"tenant": f"tenant-{number % TENANT_COUNT}"}
            if distinct_routes:
                row["route"] += f"/{number}"
            if row["outcome"] == "completed":
                reduction = rng.randint(0, row["attempts"][-1]["usage"]["reasoning_tokens"] // 10)
                for usage in (row["usage"], row["attempts"][-1]["usage"]):
                    usage["output_tokens"] -= reduction
                    usage["reasoning_tokens"] -= reduction
            file.write(json.dumps(row, separators=(",", ":")) + "\n")


def measure_command(*arguments: object) -> str:
    """Run the whole command in a new process, imports included."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, resources = os.wait4(process.pid, 0)
    wall = time.perf_counter() - started
    if status:
        raise SystemExit("the report failed")
    megabytes = resources.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{wall:5.1f} s wall {resources.ru_utime + resources.ru_stime:5.1f} s CPU {megabytes:4.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    max_line_count = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as directory:
        log, page = Path(directory, "usage.jsonl"), Path(directory, "usage.html")
        # A child's peak memory starts at its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as pool:
            recorded = pool.submit(record_calls, Path(directory, "recorded.jsonl")).result()
        middle, end = (datetime.now(UTC).date() + timedelta(days) for days in (DAY_COUNT // 2, DAY_COUNT - 1))
        for lines, distinct in ((max_line_count // 10, False), (max_line_count, False), (max_line_count, True)):
            generate_log(log, recorded, lines, distinct_routes=distinct)
            print(f"{lines:,} lines, {lines if distinct else len(CALLS):,} routes, {log.stat().st_size / 1e6:.0f} MB")
            print("  tables          ", measure_command(log), flush=True)
            print("  --cap and --html", measure_command(log, "--cap", 3000, "--html", page), flush=True)
            if not distinct:
                print("  --by and --csv  ", measure_command(log, "--by", "tenant", "--csv", page.with_suffix(".csv")))
                print(
                    "  --compare       ",
                    measure_command(log, "--since", middle, "--until", end, "--compare"),
                    flush=True,
                )


if __name__ == "__main__":
    main()
