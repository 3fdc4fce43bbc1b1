"""Counts stay exact, and memory, threads, descriptors and the store stay flat, over a long run of each path.

    python -m benchmarks.soak [--only scopes batches] [--rounds 20]

It runs on Linux with glibc, against the stand-in and a SQLite store. It exits with 1 on a leak or a count that is off.

Each path runs in its own process, from four threads and four asyncio tasks, with budgets, a usage log, Prometheus and
OpenTelemetry. A warm-up fills the guard's bounded tables first. The limits on growth are for the whole run, so more
rounds find a smaller leak. When another thread's garbage collection finds a dropped async stream, Python can print
`async generator already executing`; the call is still counted.
"""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.soak.growth import SLACK
from benchmarks.soak.models import served
from benchmarks.soak.paths import PATHS
from benchmarks.soak.running import soak


def run(name, rounds):
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    with served(PATHS[name].dialect) as model:
        return soak(PATHS[name], model, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=5, help="after the warm-up; each is up to 1,000 steps")
    arguments = parser.parse_args()
    print(f"Growth after the warm-up\n\n| Path | Calls | {' | '.join(SLACK)} | Faults |\n{'|---' * (len(SLACK) + 3)}|")
    failed = False
    for name in arguments.only:
        # A process each, or what one path frees late would hide the next one's growth.
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            result = pool.submit(run, name, arguments.rounds).result()
        faults = result.leaks | result.mismatches
        grown = " | ".join(f"{amount:+,}" for amount in result.grown.values())
        print(f"| {name} | {result.calls:,} | {grown} | {faults or 'none'} |", flush=True)
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
