"""Runs the candidates' processes, and has them time one row."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import openai

from benchmarks.overhead.canned import canned, stand_in

PEERS = {
    "official": "opentelemetry-instrumentation-genai-openai==1.3b0",
    "openllmetry": "opentelemetry-instrumentation-openai==0.62.4",
    "litellm": "litellm==1.115.1",
}
# No peer has these, so it makes the nearest call that it does trace.
PEERS_CALL = {
    "scope": "create",
    "budget": "create",
    "install": "create",
    "socket": "stream",
    "long socket": "long stream",
}
ROOT = Path(__file__).parents[2]


def environment(folder, peer):
    python = folder / peer / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        packages = [PEERS[peer], f"openai=={openai.__version__}", "opentelemetry-sdk"]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return python


class Bench(ExitStack):
    """Starts each process and server when it is first needed."""

    def __init__(self, peers, rounds):
        super().__init__()
        self.peers, self.rounds = peers, rounds
        self._workers, self._urls = {}, {}

    def compare(self, api, case, is_async, count, *, extra=None, alone=False):
        """Microseconds of a bare call, and those that each candidate adds. `None` is a call that a peer lacks."""
        row = {"api": api, "is_async": is_async, "count": count, "extra": extra or {}}
        rows = {"guard": row | self._case(api, case)}
        for peer in () if alone else self.peers:
            rows[peer] = row | self._case(api, PEERS_CALL.get(case, case))
        if "litellm" in rows and case != "concurrent":  # it adds milliseconds, which a few calls show well enough
            rows["litellm"]["count"] = max(count // 8, 1)
        runs = {name: [] for name in rows}
        for turn in range(self.rounds):
            for name, times in runs.items():
                if not times or "error" not in times[-1]:
                    worker = "installed" if (name, case) == ("guard", "install") else name
                    times.append(self._measure(worker, rows[name] | {"bare_first": turn % 2 == 0}))
        if "error" in runs["guard"][-1]:
            raise RuntimeError(runs["guard"][-1]["error"])

        def compute_added_us(times):
            # A shared machine changes speed between two processes' turns, so each is scaled by its own bare calls.
            if "error" in times[-1]:
                return None
            reference = times if "socket" in case else runs["guard"]  # beside a socket, a peer makes another call
            return median(t["own"] / t["bare"] - 1 for t in times) * median(t["bare"] for t in reference) * 1e6

        added = {name: compute_added_us(times) for name, times in runs.items()}
        return median(t["bare"] for t in runs["guard"]) * 1e6, added

    def _case(self, api, case):
        if "socket" not in case:
            return {"case": case, "replies": canned(api, case)}
        if case not in self._urls:  # served from here, so that the worker is not charged for it
            self._urls[case] = self.enter_context(stand_in(case).serve())
        return {"case": case, "replies": self._urls[case]}

    def _measure(self, name, row):
        if name not in self._workers:
            command = [self.peers.get(name, sys.executable), "-W", "ignore", "-m", "benchmarks.overhead.worker", name]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._workers[name] = self.enter_context(process)
            self.callback(process.kill)  # its open sockets would hold up its exit
        worker = self._workers[name]
        print(json.dumps(row), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())
