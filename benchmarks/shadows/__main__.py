"""python -m benchmarks.shadows recorded DATA, or python -m benchmarks.shadows generated.

Both use the real client with `adopt = true`. `recorded` replays every pair of files on one task: the one with more
tokens is the route's setting, and the other its candidate. Every call is shadowed, at a tolerance of 0.02 and with no
reader, until a verdict or 3,000 calls. The true gap is computed from all the recorded samples.

`generated` sends calls at high effort to a synthetic route with four labels and `share = 0.2`. The bill includes the
shadows, and is relative to the same calls with no shadow. If the route adopts low effort, low then degrades, and the
run counts the calls until the rollback.
"""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.shadows import generated, recorded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["recorded", "generated"])
    parser.add_argument("data", type=Path, nargs="?", help="the directory that holds traces/")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--calls", type=int, default=100_000, help="per generated run")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.kind == "recorded" and arguments.data is None:
        parser.error("the replay needs the directory that holds traces/")

    seeds = range(arguments.seeds)
    with ProcessPoolExecutor(arguments.workers, initializer=logging.disable) as pool:
        if arguments.kind == "recorded":
            results = pool.map(
                recorded.replay_pair, *zip(*product(recorded.list_pairs(arguments.data), seeds), strict=True)
            )
            print(*recorded.format_summary(list(results)), sep="\n")
            return
        for scenario in generated.SCENARIOS:
            runs = list(pool.map(partial(generated.run_scenario, scenario, call_count=arguments.calls), seeds))
            print(*generated.format_summary(scenario, runs), sep="\n", flush=True)


if __name__ == "__main__":
    main()
