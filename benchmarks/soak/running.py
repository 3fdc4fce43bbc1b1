"""Soaks one path."""

from dataclasses import dataclass
from unittest.mock import patch

from benchmarks.soak.counts import mismatches
from benchmarks.soak.growth import leaks, sizes
from benchmarks.soak.rig import Rig

MOST_JOBS = 16
"""In place of the 10,000 that a process remembers, so that the table fills while warming up."""
MOST_RESTS = 20


@dataclass(frozen=True)
class Result:
    calls: int
    grown: dict
    leaks: dict
    mismatches: dict


def soak(path, model, rounds):
    with patch("reasoning_guard.guard.jobs.MAX_JOBS", MOST_JOBS), Rig(path, model, tenants=path.steps // 2) as rig:
        rig.run(path.steps * path.warm_up)
        settle(lambda: mismatches(rig), rig)
        before = sizes(rig.store)

        def grown():
            return {name: size - before[name] for name, size in sizes(rig.store).items()}

        steps = path.steps * rounds
        rig.run(steps)
        off = settle(lambda: mismatches(rig), rig)
        leaked = settle(lambda: leaks(grown(), steps * path.jobs), rig)
        return Result(rig.seen.total() - rig.seen["selections"], grown(), leaked, off)


def settle(faults, rig):
    """Work that is still ending goes away with a rest, and a fault does not."""
    for _ in range(MOST_RESTS):
        rig.rest()
        if not (found := faults()):
            break
    return found
