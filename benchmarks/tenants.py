"""What a call under a company budget and a tenant's budget costs, from 10 tenants to 100,000.

    python -m benchmarks.tenants [--calls 1500] [--rounds 3]

Each size gets a store of its own, in which every tenant has spent something. The sizes then take turns, each call for
a tenant drawn at random. CPU is that of this process, its store thread included, and of Redis. It needs redis-server.
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from random import Random
from statistics import median

from reasoning_guard import GuardedClient
from reasoning_guard.budgets.lease import get_account
from reasoning_guard.stores.entries import Settlement
from reasoning_guard.stores.redis import RedisStore
from reasoning_guard.stores.sqlite import SqliteStore
from reasoning_guard.testing import StandIn, Turn
from tests.servers import redis_server

SIZES = (10, 1_000, 100_000)
BUDGETS = {"company": {"usd": 1e6, "per": "day"}, "customers": {"usd": 1e4, "per": "month", "each": "tenant"}}
postings: Counter[str] = Counter()


def count_postings(store: type) -> None:
    post = store.apply_batch

    def counted(self, posting):
        postings["of calls"] += bool(posting.reservations or posting.costs)
        return post(self, posting)

    store.apply_batch = counted


def client_with_tenants(url: str, tenants: int) -> GuardedClient:
    model = StandIn(Turn(thinking=300), keep_requests=False)
    client = GuardedClient(**model.options(), policy={"budgets": BUDGETS}, store=url)
    customers, ledger = client.policy.all_budgets["customers"], client._guard.store.ledger
    for tenant in range(tenants):
        ledger.submit_entry(settlement := Settlement((get_account(customers, {"tenant": str(tenant)}),), 1000))
    settlement.done.wait()
    return client


def cost_of_calls(client: GuardedClient, tenants: int, calls: int, server_cpu) -> tuple[float, float]:
    """Microseconds of CPU, and round trips, per call."""
    random, began = Random(time.time()), time.process_time() + server_cpu()
    postings.clear()
    for _ in range(calls):
        client.scope(tenant=random.randrange(tenants)).responses.create(model="gpt-6.2-sol", input="Hi")
    return (time.process_time() + server_cpu() - began) / calls * 1e6, postings["of calls"] / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    count_postings(SqliteStore)
    count_postings(RedisStore)

    print("| Store | Tenants | CPU per call | Over 10 tenants | Round trips |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, redis_server() as redis:

        def redis_cpu() -> float:
            used = redis.client.info("cpu")
            return used["used_cpu_sys"] + used["used_cpu_user"]

        for store, url in (("SQLite", f"sqlite:///{folder}/{{}}.db"), ("Redis", f"{redis.url}?prefix={{}}")):
            clients = {size: client_with_tenants(url.format(size), size) for size in SIZES}
            rounds = [
                {size: cost_of_calls(client, size, options.calls, redis_cpu) for size, client in clients.items()}
                for _ in range(options.rounds)
            ]
            for size in SIZES:
                cpu, trips = (median(costs[size][part] for costs in rounds) for part in (0, 1))
                ratio = median(costs[size][0] / costs[SIZES[0]][0] for costs in rounds)
                print(f"| {store} | {size:,} | {cpu:,.0f} µs | {ratio:.2f} | {trips:.2f} |", flush=True)


if __name__ == "__main__":
    main()
