"""Prints each violation, and the figures for each store. Exits with 1 on a violation.

python -m benchmarks.spending [--seeds N] [--first-seed S] [--store STORE] [--jobs J]

Each seed draws three to six tenants under a company budget: single calls, bursts, tool loops, chats, response chains
and batches, some with closed streams, cancellations or timeouts. Each runs until it is refused, through the real SDK in
virtual time. SQLite and Redis are shared by two or three workers, and get up to two faults: a locked or deleted file,
dropped connections, a freeze or an empty restart. The documented figures are of 40, 30 and 30 seeds from 1000, 2000 and
3000, in memory, SQLite and Redis.

A refusal is attributed to another tenant if the tenant's balance and the company's unspent limit each covered twice the
call's bound, and the company was at most 90% spent. The usable share is the bill over the limit, for tenants with no
timeouts under a company limit that covers them all.
"""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks.spending.scenario import FAULTS, draw_scenario
from benchmarks.spending.simulation import measure_scenario

HEADER = (
    "| Store | Scenarios | Calls | Worst billed share | Refusals caused by another tenant "
    "| Those in the company's last tenth | Usable share: lowest / median | That of tenants who cancel |"
)


def format_shares(shares: list[float]) -> str:
    return f"{min(shares):.1%} / {median(shares):.1%} of {len(shares)}" if shares else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--store", choices=list(FAULTS), action="append")
    parser.add_argument("--jobs", type=int, default=4)
    options, has_violations = parser.parse_args(), False
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(HEADER, "|---" * 8 + "|", sep="\n")
    with ProcessPoolExecutor(options.jobs, initializer=logging.disable) as pool:
        for store in options.store or FAULTS:
            results, scenarios = [], [draw_scenario(seed, store) for seed in seeds]
            for seed, result in enumerate(pool.map(measure_scenario, scenarios), options.first_seed):
                results.append(result)
                for violation in result.list_violations():
                    has_violations = True
                    print(store, seed, violation, file=sys.stderr)
            usable = [pair for result in results for pair in result.usable_shares.items()]
            cells = (
                store,
                len(results),
                f"{sum(result.call_count for result in results):,}",
                f"{max(max(result.billed_shares.values()) for result in results):.2%}",
                sum(len(result.unjustified_refusals) for result in results),
                sum(result.contended_count for result in results),
                format_shares([share for tenant, share in usable if not tenant.interruption]),
                format_shares([share for tenant, share in usable if tenant.interruption]),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return has_violations


if __name__ == "__main__":
    sys.exit(main())
