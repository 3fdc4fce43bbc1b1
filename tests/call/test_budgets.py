"""Reserving before each attempt and settling after it. The shared stores have tests of their own."""

import asyncio
import gc

import openai
import pytest

from reasoning_guard import BudgetExceededError, GuardedClient, PolicyError, TruncatedError, report
from reasoning_guard.stores.status import read_status
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.call.helpers import ENDLESS
from tests.rig import Rig
from tests.servers import wait_until

DOLLAR = {"usd": 1, "per": "day"}


def test_twenty_concurrent_calls_of_thirty_cents_admit_three():
    rig = Rig(Turn(thinking=29_000, delay=0.05), budget=DOLLAR)
    client = rig.async_client()

    async def main():
        return await asyncio.gather(*(rig.ask(client=client, cap=30_000) for _ in range(20)), return_exceptions=True)

    refused = [result for result in asyncio.run(main()) if isinstance(result, BudgetExceededError)]
    assert (len(refused), rig.model.bill.calls, rig.metric("refusals_total", cause="budget_spent")) == (17, 3, 17)


def test_a_reservation_settles_at_the_real_cost():
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget=DOLLAR)
    for _ in range(30):
        rig.ask()
    assert rig.metric("budget_spent_usd") == pytest.approx(0.3)


def test_a_patterns_routes_share_a_budget():
    rig = Rig(Turn(thinking=20_000), routes={"reports/*": {"budget": {"usd": 0.4, "per": "hour"}}})
    rig.ask(client=rig.client.route("reports/a"), cap=25_000)
    with pytest.raises(BudgetExceededError, match=r"'reports/b', budget 'reports/\*'"):
        rig.ask(client=rig.client.route("reports/b"), cap=25_000)
    rig.ask()


def test_a_retry_that_the_budget_cannot_cover_is_not_sent():
    rig = Rig(ENDLESS, budget={"usd": 0.7, "per": "day"})
    with pytest.raises(TruncatedError, match="the budget cannot cover it"):
        rig.ask()
    assert (len(rig.caps), rig.causes) == (1, ["cap_set", "not_retried"])


@pytest.mark.parametrize(("usd", "cap"), [(2, 50_000), (0.3, 15_000), (0.011, 900)])
def test_an_increase_takes_at_most_half_of_what_the_callers_own_cap_leaves(usd, cap):
    rig = Rig(Turn(thinking=10), budget={"usd": usd, "per": "day"}, truncation_retries=0)
    rig.ask(cap=800)
    assert rig.caps == [pytest.approx(cap, abs=60)]


def test_a_retry_takes_what_it_must_and_half_of_the_rest():
    rig = Rig(Turn(thinking=30_000), budget=DOLLAR)
    assert rig.ask(cap=25_000).output_text == "42"
    assert rig.caps == [25_000, pytest.approx(51_250, abs=60)]


def test_a_model_with_no_price_cannot_bypass_the_budget():
    rig = Rig(budget=DOLLAR)
    with pytest.raises(BudgetExceededError, match="cannot be enforced"):
        rig.ask(model="r-old-tiny")
    assert rig.caps == []


def test_a_stream_that_is_left_is_charged_for_its_time_at_the_models_throughput(clock):
    rig = Rig(Turn(thinking=999, visible_tokens=1, delay=10), budget={"usd": 9, "per": "day"})
    rig.ask(stream=True).close()
    assert (rig.last.cost_usd, rig.last.estimated_cost_usd) == (None, pytest.approx(0.101, abs=0.001))
    for response_count, estimate in ((1, 0.101), (9, 0.015)):  # ten show 100 tokens a second, which gets a margin
        for _ in range(response_count):
            rig.ask()
        rig.ask(stream=True).close()
        assert rig.last.estimated_cost_usd == pytest.approx(estimate, abs=0.001)
    for other in ({"client": rig.client.route("other")}, {"service_tier": "default"}):
        rig.ask(stream=True, **other).close()
        assert rig.last.estimated_cost_usd == pytest.approx(0.101, abs=0.001)
    rig.ask(stream=True, cap=30_000, effort="low").close()
    stream = rig.ask(stream=True, cap=30_000)
    clock.elapsed_s += 10_000
    stream.close()
    assert rig.last.estimated_cost_usd == pytest.approx(0.3, abs=0.001)


def test_streams_that_are_dropped_are_charged_what_their_reports_say(real_clock):
    rig = Rig(budget={"usd": 50, "per": "day"})
    for _ in range(4):
        rig.ask(stream=True)
        gc.collect()
    wait_until(lambda: len(rig.reports) == 4)
    assert rig.metric("budget_spent_usd") == pytest.approx(
        sum(call_report.estimated_cost_usd for call_report in rig.reports)
    )


def test_a_dropped_stream_blocks_no_call_and_is_settled_once_the_application_collects_it(real_clock):
    rig = Rig(budget={"usd": 2, "per": "day"})
    stream = rig.ask(stream=True)
    gc.collect()  # moves the stream to the oldest generation
    del stream
    assert report(rig.ask()).outcome == "completed"
    gc.collect()
    wait_until(lambda: {call_report.outcome for call_report in rig.reports} == {"abandoned", "completed"})
    assert rig.client.budgets.get("defaults").held == 0


def test_a_stream_that_times_out_midway_is_charged_for_its_time():
    rig = Rig(Turn(thinking=1000, seconds_per_token=1), budget={"usd": 50, "per": "day"}, truncation_retries=0)
    with pytest.raises(Exception, match="timed out"):
        list(rig.ask(stream=True, timeout=0.05))
    assert 0 < rig.last.estimated_cost_usd < 0.5


def test_a_stream_that_is_left_at_its_finish_reason_has_its_real_cost():
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget=DOLLAR)
    with rig.ask("chat", stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].finish_reason)
    assert (rig.last.outcome, rig.last.cost_usd, rig.last.estimated_cost_usd) == (
        "completed",
        pytest.approx(0.01),
        None,
    )


def test_a_refused_request_costs_the_budget_nothing():
    rig = Rig(Turn(error=Refusal(400, "No.")), budget=DOLLAR)
    for _ in range(10):
        with pytest.raises(openai.BadRequestError):
            rig.ask()
    assert rig.metric("budget_spent_usd") == 0


@pytest.mark.parametrize(("usd", "sent"), [(1, 3), (0.7, 2)])
def test_each_timeout_is_charged_its_cap_and_repeated_on_a_new_reservation(usd, sent):
    rig = Rig(Turn(delay=60), budget={"usd": usd, "per": "day"})
    with pytest.raises(openai.APITimeoutError):
        rig.ask(cap=30_000, timeout=0.02)
    assert (rig.model.bill.calls, rig.metric("budget_spent_usd")) == (sent, pytest.approx(0.3 * sent, abs=0.001))


def test_a_call_that_is_cancelled_is_charged_its_cap():
    rig = Rig(Turn(delay=60), budget=DOLLAR)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rig.ask(client=rig.async_client(), cap=30_000), 0.5)

    asyncio.run(main())
    assert rig.last.estimated_cost_usd == pytest.approx(0.3, abs=0.001)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("usd", "thinking"), [(1000, 120_000), (1, 80_000)])
def test_an_uncapped_call_completes_while_the_budget_can_cover_it(usd, thinking, stream):
    rig = Rig([*[Turn(thinking=10)] * 60, Turn(thinking=thinking)], budget={"usd": usd, "per": "day"})
    for _ in range(61):
        response = rig.ask("chat", stream=stream)
        list(response)
    assert (rig.last.outcome, len(rig.last.attempts)) == ("completed", 2 if usd == 1 and not stream else 1)
    assert set(rig.caps) == {None} or usd == 1
    assert rig.last.wasted_tokens < thinking / 100


@pytest.mark.parametrize("cap", [500, None])
def test_what_the_guard_chose_to_hold_refuses_no_other_call(cap):
    rig = Rig(Turn(thinking=300, delay=0.05), budget={"usd": 0.25, "per": "day"})
    client = rig.async_client()

    async def main():
        return await asyncio.gather(*(rig.ask(client=client, cap=cap) for _ in range(40)))

    assert {report(response).outcome for response in asyncio.run(main())} == {"completed"}


def test_input_that_the_server_adds_is_reserved_at_the_accounts_most_expensive_call():
    rig = Rig(Turn(thinking=10, input_tokens=200_000), budget=DOLLAR)
    for _ in range(2):
        rig.ask(cap=100, previous_response_id="resp_1")
    with pytest.raises(BudgetExceededError):
        rig.ask(cap=100, previous_response_id="resp_1")
    assert rig.metric("budget_spent_usd") < 1


def test_an_inline_image_is_not_reserved_as_if_it_were_text():
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 2_000_000}
    assert report(Rig(budget=DOLLAR).ask(input=[{"role": "user", "content": [image]}])).outcome == "completed"


def test_a_budget_needs_a_store_to_be_named():
    with pytest.raises(PolicyError, match="needs a store"):
        GuardedClient(**StandIn().options(), policy={"defaults": {"budget": DOLLAR}})


def test_observe_refuses_nothing_and_records_its_spend():
    rig = Rig(budget={"usd": 0, "per": "day"}, mode="observe")
    assert (report(rig.ask()).outcome, rig.caps) == ("completed", [None])
    assert rig.client.budgets.get("defaults").spent == pytest.approx(rig.last.cost_usd)


def test_text_that_mentions_an_inline_image_is_still_reserved_for():
    with pytest.raises(BudgetExceededError):
        Rig(budget=DOLLAR).ask(input="![logo](data:image/png;base64,AAAA) " + "word " * 450_000, cap=100)


def test_the_fast_tier_is_reserved_at_the_priority_rate():
    rig = Rig(budget={"usd": 0.4, "per": "day"})
    rig.ask(service_tier="fast", cap=25_000)
    assert 15_000 < rig.caps[0] < 20_000


def test_a_request_that_never_left_costs_nothing():
    def no_key():
        raise OSError("The vault is down.")

    rig = Rig(budget=DOLLAR)
    with pytest.raises(OSError, match="vault"):
        rig.ask(client=rig.new_client(api_key=no_key))
    assert (rig.last.cost_usd, rig.metric("budget_spent_usd")) == (0, 0)


def test_cancelling_between_the_sdks_retries_costs_nothing():
    rig = Rig(Turn(error=Refusal(429, "Slow down."), headers={"retry-after-ms": "30000"}), budget=DOLLAR)

    async def main():
        task = asyncio.create_task(rig.ask(client=rig.async_client()))
        while not rig.model.requests:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert (rig.last.outcome, len(rig.last.attempts), rig.metric("budget_spent_usd")) == ("abandoned", 1, 0)


def test_calls_that_go_on_while_the_store_is_down_are_recorded_when_it_is_back(tmp_path, real_clock):
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0), budget={**DOLLAR, "on_store_down": "allow"})
    url = f"sqlite:///{tmp_path}/later/guard.db"
    with rig.new_client(store=url) as client:
        for _ in range(3):
            rig.ask(client=client)
        assert "budget_skipped" in rig.causes
        (tmp_path / "later").mkdir()
    assert read_status(url).budgets[0].spent_usd == pytest.approx(0.03)
