"""CPU added to the bare SDK by the guard and by its peers, and how that stands against each speed target.

    python -m benchmarks.overhead [--peers official] [--only create votes] [--api chat] [--mode sync]

Each candidate has its own process and environment, a mock transport, and real OpenTelemetry providers. In each
round it alternates bare calls with its own; a figure is the median of the rounds' relative differences in
`time.process_time`, which counts every thread, times the median bare call.
One metric collection is charged per 1,000 calls.

`scope` opens a scope with a tag and a ceiling for each call, and `budget` charges a company and one of 100 tenants in
memory. Beside those and `install`, peers make a plain call. Beside `socket`, on loopback, they stream over HTTP.
"""

import argparse
import os
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.overhead import startup, tables
from benchmarks.overhead.comparing import PEERS, ROOT, Bench, environment
from benchmarks.overhead.tables import CALLS, FEATURES, VOTES
from benchmarks.overhead.targets import summarise

PARTS = (*CALLS, *FEATURES, "chunks", *VOTES, "commands", "imports", "stores")
GROUPS = {"calls": CALLS, "features": FEATURES, "votes": VOTES, "startup": ("commands", "imports")}
APIS, MODES = ("responses", "chat"), ("sync", "async")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *PARTS], default=PARTS)
    parser.add_argument("--api", nargs="+", choices=APIS, default=APIS)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv-peers")
    parser.add_argument("--redis", help="the URL of a Redis to measure, which gets written to")
    return parser.parse_args()


def main():
    arguments, ratios = parse(), []
    only = {part for name in arguments.only for part in GROUPS.get(name, [name])}
    variants = list(product(arguments.api, arguments.mode))
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    peers = {peer: environment(arguments.environments, peer) for peer in arguments.peers}
    with tempfile.TemporaryDirectory() as folder, Bench(peers, arguments.rounds) as bench:
        if cases := [case for case in (*CALLS, *FEATURES) if case in only]:
            ratios += tables.per_call(bench, cases, variants)
        if "chunks" in only:
            ratios += tables.per_chunk(bench, variants)
        if cases := [case for name, case in VOTES.items() if name in only]:
            ratios += tables.votes(bench, cases, variants)
        if "stores" in only:
            tables.stores(bench, folder, arguments.redis)
    if "commands" in only:
        ratios += startup.commands(arguments.rounds)
    if "imports" in only:
        ratios += startup.imports(arguments.rounds)
    if ratios:
        summarise(ratios)


if __name__ == "__main__":
    main()
