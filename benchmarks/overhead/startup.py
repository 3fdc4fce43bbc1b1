"""The cost of importing the package, and of starting its command."""

import os
import resource
import subprocess
import sys
import time
from statistics import median

from benchmarks.overhead.comparing import ROOT
from benchmarks.overhead.tables import header

BARE = "import openai"
COMMANDS = {
    BARE: ["-c", BARE],
    "--help": ["-m", "reasoning_guard.cli", "--help"],
    "check": ["-m", "reasoning_guard.cli", "check", "examples/guard.toml"],
}


def python(*arguments):
    # An installed package has its bytecode, as openai does.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, check=True, stdout=subprocess.PIPE).stdout


def imports(rounds):
    """Both in one process, so that both meet the same machine. The first run writes the bytecode."""
    program = "from time import process_time as t; a = t(); import openai; b = t(); "
    program += "from reasoning_guard import GuardedClient; print(b - a, t() - b)"
    runs = [python("-c", program).split() for _ in range(rounds + 1)][1:]
    bare, guard = (median(map(float, times)) * 1e3 for times in zip(*runs, strict=True))
    print(f"\nImport: openai {bare:.0f} ms, and GuardedClient {guard:.0f} ms more")
    yield "import", "import", 1 + guard / bare


def commands(rounds):
    header("Milliseconds for a whole process", ["Command", "CPU", "Elapsed", "CPU ratio"])
    runs = [{name: _timed(arguments) for name, arguments in COMMANDS.items()} for _ in range(rounds + 1)][1:]
    for name in COMMANDS:
        cpu, elapsed = (median(times) * 1e3 for times in zip(*(run[name] for run in runs), strict=True))
        ratio = median(run[name][0] / run[BARE][0] for run in runs)
        print(f"| `{name}` | {cpu:,.0f} | {elapsed:,.0f} | {ratio:.2f} |")
        if name != BARE:
            yield "command", name, ratio


def _timed(arguments):
    def clocks():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime, time.perf_counter()

    before = clocks()
    python(*arguments)
    return [now - then for now, then in zip(clocks(), before, strict=True)]
