"""One candidate's process. For each row on its input it prints the CPU of bare calls and of its own."""

import asyncio
import gc
import json
import logging
import sys
import time

from benchmarks.overhead import calls
from benchmarks.overhead.candidates import CANDIDATES, Candidate

CALLS_PER_COLLECTION = 1000
SLICES = 8
_AMPLE = {"usd": 1e6, "per": "day"}
TENANT_BUDGETS = {"store": "memory://", "policy": {"budgets": {"all": _AMPLE, "tenants": _AMPLE | {"each": "tenant"}}}}


def main():
    candidate, loop, clients = CANDIDATES[sys.argv[1]](), asyncio.new_event_loop(), {}
    logging.disable(logging.WARNING)  # a candidate is not charged for what it logs
    results, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        row = json.loads(line)
        try:
            result = measure(candidate, loop, clients, **row)
        except Exception as error:  # a peer that lacks this call path
            result = {"error": repr(error)}
        print(json.dumps(result), file=results, flush=True)


def measure(candidate, loop, clients, api, case, is_async, replies, count, extra, bare_first):
    def seconds(client, times):
        start = calls.one_call(client, api, case)
        before = time.process_time()
        loop.run_until_complete(calls.run_async(start, case, times)) if is_async else calls.run(start, case, times)
        return time.process_time() - before

    def bare(times):
        return seconds(plain, times * (calls.VOTE_SAMPLES if "vote" in case else 1))

    def own(times):
        with candidate.active():
            return seconds(client, times)

    key = json.dumps([api, case, is_async, extra])
    if key not in clients:
        plain, client = both_sides(candidate, loop, case, is_async, replies, extra)
        before = candidate.spans()
        with candidate.active():
            seconds(client, calls.AT_ONCE if case == "concurrent" or count >= 20 else 3)
            collected = min(cpu(candidate.collect) for _ in range(3)) / CALLS_PER_COLLECTION
        if before is not None and candidate.spans() == before:
            raise LookupError("it does not trace this call")
        bare(2)
        clients[key] = plain, client, collected
        gc.collect()
        gc.freeze()  # a full collection of the imported modules would land on one side at random
    plain, client, collected = clients[key]
    # The two sides take turns, since a shared machine changes speed within a second. A store's thread works
    # between calls, so those rows run unbroken and it is charged to the right side.
    slices = 1 if case == "concurrent" or extra else min(SLICES, count)
    totals = {bare: 0.0, own: 0.0}
    for side in ((bare, own) if bare_first else (own, bare)) * slices:
        totals[side] += side(count // slices)
    exported = cpu(candidate.spans)
    return {"bare": totals[bare] / count, "own": (totals[own] + exported) / count + collected}


def both_sides(candidate, loop, case, is_async, replies, extra):
    """The bare client and the candidate's. For a socket, `replies` is the server's URL and each is a connection."""

    def options():
        return (
            {"base_url": replies, "api_key": "none"} if "socket" in case else calls.Replies(replies).options(is_async)
        )

    extra = TENANT_BUDGETS if case == "budget" else extra
    sides = Candidate.client(candidate, is_async, options()), candidate.client(is_async, options(), **extra)
    if "socket" not in case:
        return sides
    # No pings, since the loop stands still between rows.
    connections = [side.responses.connect(websocket_connection_options={"ping_interval": None}) for side in sides]
    return [loop.run_until_complete(each.enter()) if is_async else each.enter() for each in connections]


def cpu(function):
    before = time.process_time()
    function()
    return time.process_time() - before


if __name__ == "__main__":
    main()
