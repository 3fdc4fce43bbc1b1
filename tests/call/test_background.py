"""A background call is counted once, when its end is seen."""

import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest

from reasoning_guard import GuardedClient, TruncatedError, report
from reasoning_guard.testing import Turn
from tests.call.helpers import ENDLESS
from tests.rig import Rig
from tests.servers import redis_server, wait_until

pytestmark = pytest.mark.usefixtures("real_clock")


def test_a_job_that_is_retrieved_many_times_is_counted_once():
    rig = Rig()
    job = rig.ask(background=True, cap=100)
    assert (report(job).outcome, report(job).cost_usd, rig.reports, rig.caps) == ("pending", None, [], [50_000])
    outcomes = [report(rig.client.route("other").responses.retrieve(job.id)).outcome for _ in range(4)]
    assert outcomes == ["pending", "completed", "completed", "completed"]
    assert (rig.metric("calls_total", route="default"), len(rig.spans)) == (1, 1)
    assert rig.metric("output_tokens_total") == rig.model.bill.output_tokens


@pytest.mark.parametrize("starter_is_closed", [False, True])
def test_whichever_client_on_the_store_sees_the_end_settles_it_once(tmp_path, starter_is_closed):
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget={"usd": 5, "per": "day"})
    store = f"sqlite:///{tmp_path}/guard.db"
    starter = rig.new_client(store=store)
    job = rig.ask(client=starter.route("jobs").scope(tenant="acme"), background=True)
    if starter_is_closed:
        starter.close()
    readers = [rig.new_client(store=store) for _ in range(2)] + ([] if starter_is_closed else [starter])
    assert readers[0].budgets.get("defaults").held > 1
    call_report = [report(reader.responses.retrieve(job.id)) for reader in readers for _ in range(2)][-1]
    assert (call_report.outcome, call_report.route, call_report.tags, len(rig.reports)) == (
        "completed",
        "jobs",
        {"tenant": "acme"},
        1,
    )
    balance = readers[0].budgets.get("defaults")
    assert (balance.spent, balance.held) == (pytest.approx(0.01), 0)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_job_outlives_the_process_that_started_it(tmp_path, kind):
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget={"usd": 5, "per": "day"})
    stores = nullcontext(f"sqlite:///{tmp_path}/guard.db") if kind == "sqlite" else redis_server()
    with stores as store, rig.model.serve() as url:
        store = getattr(store, "url", store)
        program = f"""
import os
from reasoning_guard import GuardedClient
client = GuardedClient(base_url={url!r}, api_key="none", store={store!r}, policy={rig.policy!r})
print(client.responses.create(model="r-old", input="Hi", background=True).id, flush=True)
os._exit(0)
"""
        job_id = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip()
        with GuardedClient(base_url=url, api_key="none", **{**rig.guard_options, "store": store}) as client:
            statuses = [client.responses.retrieve(job_id).status for _ in range(3)]
            balance = client.budgets.get("defaults")
    assert (statuses[-1], [call_report.cost_usd for call_report in rig.reports]) == ("completed", [pytest.approx(0.01)])
    assert (balance.spent, balance.held) == (pytest.approx(0.01), 0)


def test_a_cancelled_job_has_an_unknown_cost():
    rig = Rig()
    call_report = report(rig.client.responses.cancel(rig.ask(background=True).id))
    assert (call_report.outcome, call_report.cost_usd, rig.reports) == ("abandoned", None, [call_report])


def test_an_empty_job_raises_and_is_not_sent_again():
    rig = Rig(ENDLESS)
    job = rig.ask(background=True, cap=100)
    rig.client.responses.retrieve(job.id)
    with pytest.raises(TruncatedError):
        rig.client.responses.retrieve(job.id)
    assert len(rig.caps) == 1


def test_a_dropped_background_stream_is_counted_when_it_is_resumed():
    rig = Rig(Turn(text="word " * 20))
    with rig.ask(background=True, stream=True) as stream:
        first = next(stream)
    assert rig.reports == []
    list(rig.client.responses.retrieve(first.response.id, stream=True, starting_after=first.sequence_number))
    rig.client.responses.retrieve(first.response.id)
    assert [call_report.usage.output_tokens for call_report in rig.reports] == [rig.model.bill.output_tokens]


def test_retrieving_an_ordinary_response_counts_nothing():
    rig = Rig()
    rig.client.responses.retrieve(rig.ask().id)
    assert len(rig.reports) == 1


def test_a_job_whose_end_is_never_seen_is_counted_as_pending_at_exit():
    program = """
from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn
client = GuardedClient(**StandIn().options(), on_call=lambda call: print(call.outcome, call.cost_usd))
client.responses.create(model="gpt-6.2-sol", input="Hi", background=True)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "pending None\n"


def test_a_job_is_counted_as_pending_when_its_client_goes():
    rig = Rig()
    rig.ask(client=rig.new_client(), background=True)
    gc.collect()
    wait_until(lambda: rig.reports)
    assert rig.last.outcome == "pending"


def test_a_finished_job_keeps_neither_its_prompt_nor_its_response():
    class Text(str):
        pass

    rig, prompt = Rig(), Text("Hi")
    held = weakref.ref(prompt)
    job = rig.ask(background=True, input=prompt).id
    response = weakref.ref([rig.client.responses.with_raw_response.retrieve(job) for _ in range(2)][-1].http_response)
    del prompt
    gc.collect()
    assert (held(), response(), rig.last.outcome) == (None, None, "completed")


def test_jobs_on_a_shared_store_hold_their_increase_until_one_client_sees_them_end(tmp_path):
    rig, store = Rig(Turn(thinking=500)), f"sqlite:///{tmp_path}/guard.db"
    starter, reader = rig.new_client(store=store), rig.new_client(store=store)
    job_ids = [rig.ask(client=starter, background=True, cap=1000).id for _ in range(20)]
    assert 100_000 < sum(rig.caps) - 20 * 1000 <= 200_000

    for client in (reader, reader, reader, starter):
        for job_id in job_ids:
            client.responses.retrieve(job_id)
    guard = starter._guard
    guard.store.flush()
    balances = guard.shared.token_bucket.read_balances(guard.store)
    assert balances.get_credit("default") == pytest.approx(0.1 * rig.model.bill.output_tokens, rel=0.02)
