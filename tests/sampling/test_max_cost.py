"""`max_cost_usd` is a hard limit on what the server bills for the samples, the reader and the judge."""

import asyncio
import itertools

import pytest

from reasoning_guard import BudgetExceededError, NoAnswerError, verifiers
from reasoning_guard.testing import Turn
from tests.rig import PRICES, Rig
from tests.sampling.fake_reader import get_reader_requests
from tests.sampling.helpers import REQUEST, create_rig, run_best_of, run_vote, sync_and_async

concurrencies = pytest.mark.parametrize("concurrency", [1, 8])


def compute_billed_usd(rig):
    bill = rig.model.bill
    return (bill.input_tokens * PRICES["input"] + bill.output_tokens * PRICES["output"]) / 1e6


def test_a_vote_stops_before_a_sample_that_it_cannot_afford():
    count = itertools.count()
    rig = Rig(lambda _: Turn(text=str(next(count)), thinking=999, visible_tokens=1, input_tokens=0))
    result = rig.client.vote(**REQUEST, max_cost_usd=0.045)
    assert (result.stopped, result.cost_usd) == ("max_cost", pytest.approx(0.04))


def test_the_model_needs_a_price():
    with pytest.raises(ValueError, match="needs a price"):
        Rig().client.vote(model="unpriced", input="Hi", max_cost_usd=1)


@sync_and_async
@concurrencies
def test_a_first_sample_that_would_exceed_the_limit_is_capped(is_async, concurrency):
    rig = create_rig(Turn(thinking=8000))
    with pytest.raises((NoAnswerError, BudgetExceededError), match=r"max_cost_usd|\$0\.02"):
        run_vote(rig, is_async, max_cost_usd=0.02, concurrency=concurrency)
    assert compute_billed_usd(rig) <= 0.02


@sync_and_async
@concurrencies
@pytest.mark.parametrize("cheap_count", [1, 4])
def test_expensive_samples_after_cheap_ones_stay_within_the_limit(is_async, concurrency, cheap_count):
    rig = create_rig(*[Turn(thinking=100)] * cheap_count, Turn(thinking=10_000, delay=0.005))
    result = run_vote(rig, is_async, n=40, rule="fixed", max_cost_usd=0.05, concurrency=concurrency)
    assert (result.answer, result.stopped) == ("42", "max_cost")
    assert result.cost_usd == pytest.approx(compute_billed_usd(rig))
    assert compute_billed_usd(rig) <= 0.05


@pytest.mark.parametrize("is_failed", [False, True])
def test_samples_without_usage_stay_within_the_limit(is_failed):
    rig = create_rig(Turn(thinking=3000, overrides={"usage": None}, failed=is_failed))
    try:
        result = run_vote(rig, rule="fixed", max_cost_usd=0.1)
    except NoAnswerError as error:
        result = error.selection
    assert compute_billed_usd(rig) <= 0.1
    assert result.stopped == "max_cost"


@sync_and_async
@concurrencies
def test_the_limit_includes_the_reader(is_async, concurrency):
    texts = [f"It is Mars, according to source {index}." for index in range(9)]
    rig = create_rig(*texts, reader=Turn(thinking=20_000))
    with pytest.raises(NoAnswerError) as caught:
        run_vote(rig, is_async, max_cost_usd=0.1, concurrency=concurrency)
    assert get_reader_requests(rig)
    assert caught.value.selection.cost_usd == pytest.approx(compute_billed_usd(rig))
    assert compute_billed_usd(rig) <= 0.1


@sync_and_async
@concurrencies
def test_the_limit_includes_the_judge(is_async, concurrency):
    judge_turns = itertools.chain([Turn("Score: 5", thinking=50)] * 2, itertools.repeat(Turn(thinking=20_000)))
    rig = Rig(lambda request: next(judge_turns) if request.model == "r-new" else Turn(thinking=50))
    judge = verifiers.judge(rig.async_client() if is_async else rig.client, model="r-new")
    result = run_best_of(rig, is_async, n=20, verifier=judge, max_cost_usd=0.1, concurrency=concurrency)
    assert (result.winner.score, result.stopped) == (0.5, "max_cost")
    assert result.cost_usd == pytest.approx(compute_billed_usd(rig))
    assert 0.05 < compute_billed_usd(rig) <= 0.1


def test_concurrent_votes_have_separate_limits():
    rig = create_rig(Turn(thinking=999, delay=0.005))

    async def run_votes():
        client = rig.async_client()
        return await asyncio.gather(*[client.vote(**REQUEST, max_cost_usd=0.05) for _ in range(3)])

    assert [(result.stopped, result.agreement) for result in asyncio.run(run_votes())] == [("settled", 1)] * 3
