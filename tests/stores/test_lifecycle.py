import asyncio
import gc
import subprocess
import sys
import threading

from reasoning_guard import GuardedClient
from reasoning_guard.stores.state import open_state
from reasoning_guard.stores.status import read_status
from reasoning_guard.testing import StandIn
from tests.servers import wait_until
from tests.stores.helpers import KEY, RecordingWatcher, Worker, get_store_threads, read_totals, run_children


def test_memory_needs_no_thread_and_no_driver():
    script = """
import sys, threading
from reasoning_guard.stores.state import State
state = State(None)
print(threading.active_count(), "redis" in sys.modules, "reasoning_guard.stores.sqlite" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False False\n"


def test_a_dropped_state_commits_its_spend_and_stops_its_thread(url):
    initial_threads = get_store_threads()
    for _ in range(10):
        worker = Worker(url)
        worker.get_history(KEY).add(7)
        worker.submit_settlement(worker.reserve_usd(0.02), 0.01)
    del worker
    wait_until(lambda: get_store_threads() <= initial_threads)
    assert (read_totals(url), read_status(url).histories) == ((0.1, 0), {KEY: (7,) * 10})


def test_clients_share_one_thread_and_one_connection_until_they_are_dropped(private_redis, background_sync):
    def count_resources():
        return len(get_store_threads() - initial_threads), len(private_redis.client.client_list()) - 1

    initial_threads = get_store_threads()
    clients = [GuardedClient(store=private_redis.url, **StandIn().options()) for _ in range(5)]
    assert count_resources() == (1, 1)
    del clients
    wait_until(lambda: gc.collect() is None or count_resources() == (0, 0))


def test_opening_a_state_in_an_event_loop_does_not_wait(private_redis):
    async def open_without_waiting():
        return open_state(private_redis.url, watcher)

    watcher = RecordingWatcher()
    with private_redis.frozen():
        _state = asyncio.run(open_without_waiting())
        assert watcher.is_up is None  # The first sync has neither finished nor failed.
    wait_until(lambda: watcher.is_up)


def test_a_child_does_not_send_or_release_its_parents_pending_work(url):
    worker = Worker(url)
    reservation = worker.reserve_usd(0.5)
    worker.get_history(KEY).add(1)

    def run_child(_):
        worker.get_history(KEY).add(2)
        worker.submit_settlement(worker.reserve_usd(0.1), 0.05)
        worker.flush()
        assert worker.watcher.faults == []

    run_children(run_child, 3)
    assert (read_totals(url), read_status(url).histories) == ((0.15, 0.5), {KEY: (2, 2, 2)})
    worker.submit_settlement(reservation, 0.25)
    worker.flush()
    assert (read_totals(url), read_status(url).histories) == ((0.4, 0), {KEY: (2, 2, 2, 1)})
    assert worker.watcher.faults == []


def test_forking_while_another_thread_uses_the_ledger(any_url):
    worker, should_stop = Worker(any_url), threading.Event()

    def generate_traffic():
        while not should_stop.wait(0.0001):
            worker.submit_settlement(worker.reserve_usd(0.01), 0)

    (thread := threading.Thread(target=generate_traffic)).start()
    try:
        run_children(lambda _: worker.spend_usd(0.01), 10)
    finally:
        should_stop.set()
        thread.join()
    assert (worker.get_totals(), worker.watcher.faults) == ((0.1 if worker.is_shared else 0, 0), [])
