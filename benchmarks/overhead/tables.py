"""Measures each table and prints it. Each gives its rows' ratios, by the target that they are held to."""

from benchmarks.overhead.canned import canned

BATCH = 64  # as many as the guard records at once, so that every round pays for its metrics
CALLS = ("create", "large", "parse", "raw", "route", "concurrent", "stream", "helper")
FEATURES = ("scope", "budget", "install", "socket")
VOTES = {"small-vote": "small vote", "large-vote": "large vote", "field-vote": "field vote"}


def header(title, columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def show(label, bare, added, digits=0):
    """Gives the guard's share of the official instrumentation's CPU, if that was measured."""
    cells = ["-" if value is None else f"{value:,.{digits}f}" for value in (bare, *added.values())]
    ratio = added["guard"] / added["official"] if added.get("official") else None
    print(f"| {label} | {' | '.join(cells)} | {'-' if ratio is None else f'{ratio:.{digits + 2}f}'} |", flush=True)
    return ratio


def rows(cases, variants):
    for case in cases:
        for api, mode in variants:
            if api == "responses" or case != "socket":
                yield f"{case}: {api}, {mode}", case, api, mode == "async"


def per_call(bench, cases, variants):
    header("Microseconds added per call", ["Call", "Bare SDK", "guard", *bench.peers, "guard / official"])
    for label, case, api, is_async in rows(cases, variants):
        bare, added = bench.compare(api, case, is_async, BATCH)
        if (ratio := show(label, bare, added)) is not None:
            yield "call" if case in CALLS else "feature", label, ratio
        if peers := [added[peer] for peer in bench.peers if added[peer]]:
            yield "peers", label, added["guard"] / min(peers)


def per_chunk(bench, variants):
    header("Microseconds added per stream chunk", ["Stream", "Bare SDK", "guard", *bench.peers, "guard / official"])
    for label, case, api, is_async in rows(("stream", "socket"), variants):
        chunks = len(canned(api, "long stream")[0]) - len(canned(api, "stream")[0])
        short_bare, short = bench.compare(api, case, is_async, BATCH)
        long_bare, long = bench.compare(api, f"long {case}", is_async, 8)
        added = {n: None if None in (long[n], short[n]) else (long[n] - short[n]) / chunks for n in long}
        if (ratio := show(label, (long_bare - short_bare) / chunks, added, digits=1)) is not None:
            yield f"{case} chunk", label, ratio


def votes(bench, cases, variants):
    header("A vote of nine samples, in microseconds", ["Request", "Nine bare calls", "Vote", "Ratio"])
    for label, case, api, is_async in rows(cases, variants):
        bare, added = bench.compare(api, case, is_async, 8, alone=True)
        vote = bare + added["guard"]
        print(f"| {label} | {bare:,.0f} | {vote:,.0f} | {vote / bare:.2f} |", flush=True)
        yield case, label, vote / bare


def stores(bench, folder, redis_url):
    header("Microseconds added per small Responses call", ["Store", "Plain", "Usage log", "Budget", "Both"])
    log, budget = {"usage_log": f"{folder}/log"}, {"policy": {"defaults": {"budget": {"usd": 1e6, "per": "day"}}}}
    for url in filter(None, ("memory://", f"sqlite:///{folder}/guard.db", redis_url)):
        extras = [{"store": url, **extra} for extra in ({}, log, budget, log | budget)]
        cells = [bench.compare("responses", "create", False, 128, extra=e, alone=True)[1]["guard"] for e in extras]
        print(f"| {url.partition(':')[0]} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)
