"""Runs a scenario in forked processes, so that each run starts with fresh guard state."""

import gc
import heapq
import itertools
import logging
import multiprocessing
import os
import random
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep as real_sleep

from benchmarks.arena.application import Trace, run_application
from benchmarks.arena.clock import START, Clock
from benchmarks.arena.scenario import Completion, Prompt, Scenario

IDLE_POLL_INTERVAL = 0.0005
HANG_TIMEOUT = 600
"""Real seconds without a message from a process, after which its run fails."""


def create_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return workers for `run_scenario`. They are spawned, so they inherit no guard state from this process."""
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), initializer=initialize_worker)


def initialize_worker() -> None:
    """Load lazy modules and response schemas once, and not in each forked process."""
    for name in [name for name in os.environ if name.startswith("REASONING_GUARD_")]:
        del os.environ[name]
    logging.getLogger("reasoning_guard").setLevel(logging.CRITICAL)
    prompts = (Prompt(0, 1, (Completion(1, 1),), 1000),)
    for api, stream, sync in itertools.product(["responses", "chat"], [False, True], [False, True]):
        scenario = Scenario(
            family="warm-up", seed=0, prompts=prompts, api=api, model="gpt-6.2-sol", cap=100, stream=stream, sync=sync
        )
        run_application(scenario, guarded=True, clock=Clock(start=0))
    gc.collect()
    gc.freeze()


def wait_for_idle_threads() -> None:
    """Let the store's thread, which runs in real time, finish its work before virtual time advances. Requires Linux."""
    own_id, idle_poll_count = str(threading.get_native_id()), 0
    while idle_poll_count < 2:  # A thread that waits for the GIL appears idle in one poll.
        real_sleep(IDLE_POLL_INTERVAL)
        idle_poll_count += 1
        for task in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # The thread has exited.
                if task.name != own_id and (task / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D"):
                    idle_poll_count = 0


def run_process(
    scenario: Scenario, guarded: bool, store_url: str | None, index: int, start: float, parent: Connection
) -> None:
    """Send `parent` each wake time and wait to be resumed. Finally send a `Trace`, or a traceback."""

    def wait_until(wake_time: float) -> None:
        if store_url:
            wait_for_idle_threads()
        if scenario.concurrent_processes > 1:
            parent.send(wake_time)
            parent.recv()

    gc.set_threshold(50_000)
    random.seed(scenario.seed + index)  # The SDK draws its backoff jitter from the global generator.
    clock = Clock(start, wait_until)
    try:
        parent.send(run_application(scenario, guarded, clock, index, store_url))
    except Exception:
        parent.send(traceback.format_exc())


def run_scenario(scenario: Scenario, guarded: bool) -> Trace:
    """Run in a worker of `create_pool`. Only the process with the earliest wake time runs, so the clocks agree."""
    context, merged = multiprocessing.get_context("fork"), Trace()
    schedule = [(START, index) for index in range(min(scenario.concurrent_processes, scenario.process_count))]
    unscheduled = iter(range(len(schedule), scenario.process_count))
    children: dict[int, Connection] = {}
    with ExitStack() as cleanup:
        store_url = None
        if guarded and scenario.uses_store:
            store_url = f"sqlite:///{cleanup.enter_context(TemporaryDirectory())}/store.db"
        while schedule:
            now, index = heapq.heappop(schedule)
            if index in children:
                children[index].send(None)
            else:
                children[index], parent = context.Pipe()
                process = context.Process(target=run_process, args=(scenario, guarded, store_url, index, now, parent))
                process.start()
                parent.close()
                cleanup.callback(process.join)
                cleanup.callback(process.kill)
            if not children[index].poll(HANG_TIMEOUT):
                raise TimeoutError(f"Process {index} sent no message for {HANG_TIMEOUT} s.")
            match children[index].recv():
                case str(formatted_traceback):
                    raise RuntimeError(f"Process {index} failed:\n{formatted_traceback}")
                case Trace() as trace:
                    merged.outcomes |= trace.outcomes
                    merged.requests += trace.requests
                    merged.max_overrun_seconds = max(merged.max_overrun_seconds, trace.max_overrun_seconds)
                    merged.end_time = max(merged.end_time, trace.end_time)
                    if (next_index := next(unscheduled, None)) is not None:
                        heapq.heappush(schedule, (trace.end_time + scenario.seconds_between_processes, next_index))
                case wake_time:
                    heapq.heappush(schedule, (wake_time, index))
    merged.requests.sort(key=lambda request: request.seconds)
    return merged
