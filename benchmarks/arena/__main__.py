"""Compares the guard with the bare SDK, and prints the worst scenario for each target. Exits with 1 on a miss.

python -m benchmarks.arena [--worlds N] [--first-seed S] [--jobs J] [--family F] [--save FILE] [--baseline FILE]
python -m benchmarks.arena --seed S [--family F] [--requests [bare]]

The default mix has 2.5 N scenarios, so --worlds 400 runs 1,000: N mixed, N/4 runaway, N/4 starved, and N/5 of each
other family.

Both clients use the real SDK against a simulated server, in virtual time. A rescued call is one that only the guard
gets answered. No constant was tuned on the seeds from 60000.

`mixed` varies lengths, runaways (prompts that reason through any cap), caps, timeouts, quotas, context windows, streams
and concurrency. `starved` has a cap too small for every response, with 15% runaways. `runaway` sends one runaway six
times. `cancellation` has deadlines that the client cannot see. `length_limit` limits visible text on purpose.
`long_prompt` has up to 200,000 input tokens. `many_routes` and `fleet` share one store among many routes or short-lived
processes.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from benchmarks.arena.application import Trace
from benchmarks.arena.families import FAMILIES, list_default_mix
from benchmarks.arena.processes import create_pool, run_scenario
from benchmarks.arena.results import (
    Results,
    build_result,
    load_results,
    measure_scenario,
    save_results,
    summarize_trace,
)
from benchmarks.arena.targets import (
    SCENARIO_TARGETS,
    Measurement,
    count_rescued,
    evaluate_scenario,
    evaluate_totals,
    group_by_family,
)


def print_families(results: Results) -> None:
    print("| Family | Scenarios | Bare SDK answered | Guard answered | Rescued | Bill over the bare SDK's |")
    print("|---|---|---|---|---|---|")
    for family, group in group_by_family(results).items():
        bare, guard = ([result[client] for result in group] for client in ("bare", "guard"))
        bare_count, guard_count = (sum(len(run["answered"]) for run in runs) for runs in (bare, guard))
        ratio = sum(run["bill"] for run in guard) / max(1, sum(run["bill"] for run in bare))
        print(
            f"| {family} | {len(group)} | {bare_count:,} | {guard_count:,} | {count_rescued(group):,} | {ratio:.2f} |"
        )


def print_worst_scenarios(measurements: list[Measurement]) -> None:
    print("\n| Target | At most | Worst | Scenario | Scenarios that miss |\n|---|---|---|---|---|")
    notes = []
    for target in SCENARIO_TARGETS:
        ranked = sorted((m for m in measurements if m.target == target), key=lambda m: -m.value)
        if not ranked:
            continue
        worst, misses = ranked[0], [f"{m.subject} ({m.value:{target.format}})" for m in ranked if m.is_miss]
        print(
            f"| {target.name} | {target.limit:{target.format}} | {worst.value:{target.format}} "
            f"| {worst.subject} | {len(misses)} of {len(ranked)} |"
        )
        family, seed = worst.subject.split()
        notes.append(f"\n{target.name}\n  {worst.subject}: {FAMILIES[family].draw_scenario(int(seed))}")
        if misses:
            notes.append(f"  Misses, worst first: {', '.join(misses)}")
    print(*notes, "", sep="\n")


def format_counts(values: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(values).most_common())


def print_requests(trace: Trace) -> None:
    print(f"{'seconds':>10} {'prompt':>6} {'cap':>7} {'input':>7} {'output':>7}  result")
    for seconds, prompt, cap, result, input_tokens, output_tokens in trace.requests:
        print(f"{seconds:10.1f} {prompt:6} {cap or '-':>7} {input_tokens:7} {output_tokens:7}  {result}")


def report_scenario(family: str, seed: int, requests_client: str | None) -> bool:
    """Return whether the scenario meets its targets."""
    scenario = FAMILIES[family].draw_scenario(seed)
    with create_pool(1) as pool:
        traces = {
            client: pool.submit(run_scenario, scenario, client == "guard").result() for client in ("bare", "guard")
        }
    if requests_client:
        print_requests(traces[requests_client])
    print(f"{family} {seed}: {scenario}\n")
    summaries = {client: summarize_trace(scenario, trace) for client, trace in traces.items()}
    for client, trace in traces.items():
        print(
            f"{client}: {len(summaries[client]['answered']):,} answered, {summaries[client]['bill']:,.0f} tokens billed"
        )
        print(f"  calls: {format_counts(trace.outcomes.values())}")
        print(f"  requests: {format_counts(request.result for request in trace.requests)}\n")
    measurements = list(evaluate_scenario(build_result(scenario, **summaries)))
    print(*measurements, sep="\n")
    return not any(measurement.is_miss for measurement in measurements)


def measure_scenarios(keys: list[tuple[str, int]], baseline: Results, worker_count: int) -> Results:
    """A scenario that raises is reported on stderr and omitted."""
    results: Results = {}
    pool = create_pool(worker_count)
    try:
        futures = {key: pool.submit(measure_scenario, *key, baseline.get(key)) for key in keys}
        for (family, seed), future in futures.items():
            if error := future.exception():
                print(f"--family {family} --seed {seed} raised {type(error).__name__}: {error}", file=sys.stderr)
            else:
                results[family, seed] = future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worlds", type=int, default=200, metavar="N", help="the number of mixed scenarios")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--family", choices=FAMILIES, help="run N scenarios of this family only")
    parser.add_argument("--seed", type=int, help="show one scenario in full; a mixed one unless --family is given")
    parser.add_argument("--requests", nargs="?", const="guard", choices=["guard", "bare"], help="with --seed")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the result of each scenario as JSON")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="compare rescues with a saved run, and reuse its bare SDK results"
    )
    arguments = parser.parse_args()

    if arguments.seed is not None:
        return int(not report_scenario(arguments.family or "mixed", arguments.seed, arguments.requests))

    keys = list_default_mix(arguments.worlds, arguments.first_seed)
    if arguments.family:
        keys = [(arguments.family, arguments.first_seed + offset) for offset in range(arguments.worlds)]
    baseline = load_results(arguments.baseline) if arguments.baseline else {}
    results = measure_scenarios(keys, baseline, arguments.jobs)
    if arguments.save:
        save_results(arguments.save, results)

    print(f"{len(results):,} of {len(keys):,} scenarios ran; {len(results.keys() & baseline):,} are in the baseline.\n")
    print_families(results)
    measurements = [measurement for result in results.values() for measurement in evaluate_scenario(result)]
    print_worst_scenarios(measurements)
    totals = list(evaluate_totals(results, baseline))
    print(*totals, sep="\n")
    return int(len(results) < len(keys) or any(measurement.is_miss for measurement in measurements + totals))


if __name__ == "__main__":
    sys.exit(main())
