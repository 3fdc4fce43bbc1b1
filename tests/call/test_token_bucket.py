"""Increases and retries that give no answer draw on the token bucket."""

import asyncio
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.guard.shared_state import clear_shared_states
from reasoning_guard.testing import Turn
from tests.call.helpers import ENDLESS, send_calls
from tests.rig import Rig
from tests.servers import wait_until


@pytest.mark.parametrize("extra", [{}, {"n": 4}, {"stream": True}])
def test_runaways_cost_the_bucket_once_and_then_only_the_callers_cap(extra):
    rig = Rig(ENDLESS)
    send_calls(rig, 100, "chat", cap=1000, **extra)
    assert rig.model.bill.output_tokens <= 250_000 + 100 * 1000 * extra.get("n", 1)


@pytest.mark.parametrize("extra", [{}, {"conversation": "conv_1"}, {"background": True}])
def test_concurrent_increases_never_exceed_the_bucket(extra):
    rig = Rig(Turn(thinking=10**7, delay=0.05), truncation_retries=0, raise_on="never")
    client = rig.async_client()

    async def main():
        await asyncio.gather(*(rig.ask(client=client, cap=1000, **extra) for _ in range(40)))

    asyncio.run(main())
    assert 100_000 < sum(rig.caps) - 40 * 1000 <= 250_000


def test_a_truncated_stream_does_not_wait_for_streams_that_nobody_is_reading(clock):
    rig = Rig(ENDLESS)
    streams = [rig.ask(cap=100, stream=True, conversation="conv_1") for _ in range(30)]
    with pytest.raises(TruncatedError):
        list(rig.ask(cap=100, stream=True))
    assert (rig.caps[-1] < 10_000, clock.sleeps) == (True, [])
    for stream in streams:
        stream.close()


def test_one_route_cannot_drain_the_bucket():
    rig = Rig(lambda sent: ENDLESS if sent.prompt == "hard" else Turn(thinking=20_000))
    send_calls(rig, 30, cap=1000, input="hard")
    assert rig.caps[-1] == 1000
    assert 150_000 < rig.model.bill.output_tokens - 30 * 1000 <= 200_000
    assert rig.ask(cap=1000, client=rig.client.route("other")).output_text == "42"


def test_many_routes_share_one_bucket():
    rig = Rig(ENDLESS)
    for index in range(40):
        send_calls(rig, 1, cap=1000, client=rig.client.route(f"route-{index}"))
    assert 200_000 < rig.model.bill.output_tokens - 40 * 1000 <= 250_000


def test_short_lived_clients_on_one_store_share_one_bucket(tmp_path, real_clock):
    rig = Rig(ENDLESS)
    for index in range(10):
        clear_shared_states()  # as in a new process
        with rig.new_client(store=f"sqlite:///{tmp_path}/guard.db") as client:
            send_calls(rig, 1, cap=1000, client=client.route(f"route-{index}"))
    assert rig.caps[:2] == [1000, 100_000]
    assert 200_000 < rig.model.bill.output_tokens - 10 * 1000 <= 250_000


@pytest.mark.parametrize(("cancel_after_s", "timeout_s"), [(5, None), (None, 5)])
def test_a_retry_that_is_interrupted_is_charged_its_cap(cancel_after_s, timeout_s):
    rig = Rig(lambda sent: Turn(thinking=10**7, delay=60 * (sent.cap > 1000)))
    client = rig.async_client()

    async def send_on_new_routes():
        for index in range(20):
            with pytest.raises((TimeoutError, TruncatedError)):
                async with asyncio.timeout(cancel_after_s):
                    await rig.ask(client=client.route(str(index)), cap=1000, timeout=timeout_s)

    asyncio.run(send_on_new_routes())
    assert 200_000 < sum(rig.caps) - 20 * 1000 <= 250_000


def test_a_retry_that_gives_no_answer_is_charged_its_repeated_input():
    def count_retries(input_tokens):
        rig = Rig(Turn(thinking=10**7, input_tokens=input_tokens), max_cap=2000)
        for index in range(30):
            send_calls(rig, 1, cap=1000, client=rig.client.route(str(index)))
        return rig.caps.count(2000)

    # 200,000 input tokens cost as much as 40,000 output tokens.
    assert (count_retries(10), count_retries(200_000)) == (30, 250_000 // (40_000 + 2000))


def test_increases_that_are_answered_cost_the_bucket_nothing():
    rig = Rig(Turn(thinking=20_000))
    assert all(report(rig.ask(cap=1000, conversation="conv_1")).outcome == "completed" for _ in range(40))


def test_an_empty_bucket_refills_over_a_day(clock):
    rig = Rig(lambda sent: ENDLESS if sent.prompt == "hard" else Turn(thinking=7000))
    send_calls(rig, 30, cap=1000, input="hard")
    send_calls(rig, 1, cap=1000)
    clock.elapsed_s += 4 * 3600
    send_calls(rig, 10, cap=1000)
    assert [call_report.outcome for call_report in rig.reports[30:]] == ["empty"] + ["completed"] * 10


def test_an_empty_bucket_does_not_lock_out_a_route_with_steady_traffic(clock):
    rig = Rig(lambda sent: ENDLESS if sent.prompt == "hard" else Turn(thinking=7000))
    send_calls(rig, 30, cap=1000, input="hard")
    for _ in range(144):
        clock.elapsed_s += 600
        send_calls(rig, 1, cap=1000)
    assert [call_report.outcome for call_report in rig.reports[-10:]] == ["completed"] * 10


def test_a_burst_of_cold_calls_is_all_answered_though_only_a_few_can_retry_at_once():
    rig = Rig(Turn(thinking=3000, seconds_per_token=0.00002))
    client = rig.async_client()

    async def main():
        return await asyncio.gather(*(rig.ask(client=client, cap=200) for _ in range(60)))

    assert {response.output_text for response in asyncio.run(main())} == {"42"}
    assert rig.caps[:60] == [200] * 60


def test_an_answer_is_forced_even_with_the_bucket_empty():
    rig = Rig(lambda sent: Turn(thinking=5) if sent.effort == "minimal" else ENDLESS, force_answer=True)
    send_calls(rig, 30, cap=1000)
    assert [attempt.purpose for attempt in rig.last.attempts] == ["ask", "force"]
    assert (rig.last.outcome, rig.caps[-1]) == ("completed", 1000)


def test_retries_on_many_routes_wait_for_each_others_tokens():
    rig = Rig(Turn(thinking=2000, delay=1))
    client = rig.async_client()

    async def main():
        await asyncio.gather(*(rig.ask(client=client.route(str(index)), cap=500) for index in range(12)))

    asyncio.run(main())
    assert [call_report.outcome for call_report in rig.reports] == ["completed"] * 12


def test_concurrent_runaways_at_a_proven_cap_never_exceed_the_bucket():
    rig = Rig(lambda sent: Turn(thinking=10**7 if sent.prompt == "hard" else 4000, delay=0.01), raise_on="never")
    client = rig.async_client()

    async def main():
        for _ in range(3):
            await rig.ask(client=client, cap=500)
        await asyncio.gather(*(rig.ask(client=client, cap=500, input="hard") for _ in range(100)))

    asyncio.run(main())
    assert 100_000 < sum(call_report.wasted_tokens for call_report in rig.reports[3:]) - 100 * 500 <= 250_000


def run_forked_jobs(rig, store, job_count, thread_count):
    """Return the exit codes of jobs that run at once, and end without closing their client."""

    def run_job():
        client = rig.new_client(store=store)
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(lambda _: rig.ask(client=client, cap=500), range(thread_count)))

    jobs = [multiprocessing.get_context("fork").Process(target=run_job) for _ in range(job_count)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    return [job.exitcode for job in jobs]


@pytest.mark.integration
@pytest.mark.usefixtures("real_clock")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_jobs_return_the_tokens_of_answered_retries_and_wait_for_each_others(tmp_path):
    rig = Rig(Turn(thinking=2000, delay=0.3))
    assert [run_forked_jobs(rig, f"sqlite:///{tmp_path}/serial.db", 1, 1) for _ in range(6)] == [[0]] * 6
    assert run_forked_jobs(rig, f"sqlite:///{tmp_path}/parallel.db", 4, 4) == [0] * 4


@pytest.mark.usefixtures("real_clock")
def test_a_retry_that_is_interrupted_while_the_store_debits_it_is_refunded(tmp_path, monkeypatch):
    rig = Rig(Turn(thinking=2000))
    client = rig.new_client(store=f"sqlite:///{tmp_path}/guard.db")
    store, flush = client._guard.store, client._guard.store.flush

    def flush_and_interrupt(timeout_s):
        flush(timeout_s)
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "flush", flush_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rig.ask(client=client, cap=500)
    flush()
    assert client._guard.shared.token_bucket.read_balances(store).get_available("default") == 200_000


@pytest.mark.parametrize(("history_length", "job_count"), [(0, 8), (30, 100)])
def test_a_burst_of_calls_that_cannot_be_retried_shares_the_bucket(history_length, job_count):
    rig = Rig(Turn(thinking=3000))
    send_calls(rig, history_length, cap=500)
    for _ in range(job_count):
        rig.ask(cap=500, background=True)
    assert min(rig.caps[-job_count:]) > 3001


@pytest.mark.usefixtures("real_clock")
def test_a_dropped_stream_releases_what_it_held():
    rig = Rig(Turn(thinking=3000))
    send_calls(rig, 3, cap=500)
    held_tokens = rig.client._guard.shared.token_bucket.held_tokens
    stream = rig.ask(cap=500, stream=True)
    assert held_tokens["default"] > 0
    del stream
    gc.collect()
    wait_until(lambda: not held_tokens)
