"""The guard's attempts share the caller's timeout and the SDK's retries."""

import openai
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS, both_apis, create_warm_rig
from tests.rig import Rig

DOWN = Turn(error=Refusal.server_error())
SLOW = Turn(text="word " * 5000, thinking=20, visible_tokens=20_000, seconds_per_token=0.0005)


def test_a_failing_server_gets_the_sdks_three_requests_and_an_untried_increase_is_reverted():
    rig = create_warm_rig(DOWN, truncation_retries=2)
    with pytest.raises(openai.InternalServerError):
        rig.ask(cap=100)
    assert rig.caps == [attempt.cap for attempt in rig.last.attempts] == [25_000, 100, 100]


def test_the_sdks_retries_are_shared_across_attempts():
    rig = Rig([DOWN, DOWN, ENDLESS, DOWN])
    with pytest.raises(TruncatedError):
        rig.ask(cap=100)
    assert rig.caps == [100, 100, 100, 100_000]


def test_two_timeouts_then_a_response_are_three_attempts_two_of_unknown_cost():
    rig = Rig([Turn(delay=60), Turn(delay=60), Turn()])
    call_report = report(rig.ask(timeout=0.02))
    assert [attempt.cost_usd is None for attempt in call_report.attempts] == [True, True, False]
    assert call_report.cost_partial


@both_apis
def test_an_increase_that_times_out_is_reverted_on_one_of_the_sdks_retries(api):
    rig = create_warm_rig(SLOW)
    call_report = report(rig.ask(api, cap=100, timeout=1))
    assert (rig.caps, call_report.outcome, call_report.attempts[0].cost_usd) == ([25_000, 100], "truncated", None)


@both_apis
def test_without_sdk_retries_that_timeout_is_raised_and_the_next_call_keeps_its_cap(api):
    rig = create_warm_rig(SLOW)
    client = rig.client.with_options(max_retries=0)
    with pytest.raises(openai.APITimeoutError):
        rig.ask(api, client=client, cap=100, timeout=1)
    assert report(rig.ask(api, client=client, cap=100, timeout=1)).outcome == "truncated"
    assert rig.caps == [25_000, 100]


def test_an_increased_call_that_writes_state_is_not_repeated_after_a_timeout():
    rig = Rig(Turn(delay=60))
    with pytest.raises(openai.APITimeoutError) as caught:
        rig.ask(cap=100, timeout=0.02, conversation="conv_1")
    assert (len(rig.caps), "raised the cap" in caught.value.__notes__[0]) == (1, True)


def test_after_such_a_timeout_no_cap_is_increased_until_the_breaker_half_opens(clock):
    rig = Rig([Turn(delay=60), Turn(thinking=90)])
    with pytest.raises(openai.APITimeoutError):
        rig.ask(cap=100, timeout=0.02, conversation="conv_1")
    for _ in range(2):
        clock.elapsed_s += 31
        rig.ask(cap=100, conversation="conv_1")
    assert (rig.caps[:2], rig.caps[2] > 100) == ([50_000, 100], True)


@pytest.mark.parametrize("status", [408, 502, 504])
def test_an_instant_gateway_error_is_free_and_is_the_sdks_to_retry(status):
    rig = create_warm_rig([Turn(), Turn(error=Refusal(status, "Gateway timeout")), Turn()])
    rig.ask(cap=100)
    call_report = report(rig.ask(cap=100))
    assert (rig.caps, call_report.attempts[0].cost_usd, call_report.cost_partial) == ([25_000] * 3, 0, False)


def test_a_retry_gets_only_what_is_left_of_the_timeout():
    rig = Rig([Turn(thinking=10**7, delay=0.1), Turn()])
    rig.ask(cap=100, timeout=openai.Timeout(30, connect=2))
    first, second = (float(request.headers["x-stainless-read-timeout"]) for request in rig.model.requests)
    assert (first, second) == (30, pytest.approx(29.9))


def test_a_retry_that_times_out_is_not_repeated():
    rig = Rig([ENDLESS, Turn(delay=60)])
    with pytest.raises(TruncatedError):
        rig.ask(cap=100, timeout=0.3)
    assert len(rig.caps) == 2


def test_no_retry_starts_without_the_time_to_finish():
    rig = Rig(Turn(thinking=10**7, delay=0.3))
    with pytest.raises(TruncatedError, match="timeout"):
        rig.ask(cap=100, timeout=0.55)
    assert len(rig.caps) == 1


@pytest.mark.parametrize(("retry_after", "requests"), [("1", 3), ("50", 2)])
def test_the_sdk_repeats_a_retry_only_if_its_wait_fits_the_deadline(retry_after, requests):
    rig = Rig(
        [
            ENDLESS,
            Turn(error=Refusal(503, "Busy."), headers={"retry-after": retry_after, "retry-after-ms": ""}),
            ENDLESS,
        ]
    )
    with pytest.raises(TruncatedError):
        rig.ask(cap=100, timeout=30)
    assert len(rig.caps) == requests


def test_a_truncation_whose_retry_the_timeout_limited_says_so():
    rig = Rig([Turn(thinking=200, seconds_per_token=0.001), Turn(thinking=10**6)])
    rig.ask(cap=1000, timeout=10)
    with pytest.raises(TruncatedError, match="To fix it: raise the timeout"):
        rig.ask(cap=100, timeout=2)
