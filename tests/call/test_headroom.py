"""Sizing the cap."""

import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import ENDLESS, both_apis, send_calls
from tests.rig import Rig, generate_prose


def create_steady_rig(tokens, **rules):
    rig = Rig(Turn(thinking=tokens - 1, visible_tokens=1), **rules)
    for _ in range(51):
        rig.ask()
    return rig


def test_a_stable_route_is_truncated_far_less_than_one_call_in_twenty():
    rig = Rig()
    for _ in range(500):
        rig.ask(cap=100)
    assert rig.metric("cuts_total") <= 2
    assert rig.last.floor < 25_000


def test_a_cold_route_starts_at_the_callers_cap_and_its_increase_shrinks_as_responses_complete():
    rig = Rig(Turn(thinking=299, visible_tokens=1))
    for _ in range(12):
        rig.ask(cap=100)
    assert rig.caps[1:] == sorted(rig.caps[1:], reverse=True)
    assert (rig.caps[:3], rig.caps[-1] < 700, len(rig.caps)) == ([100, 100_000, 1260], True, 13)


@pytest.mark.parametrize(("caller_cap", "is_increased"), [(1499, True), (1500, False)])
def test_a_cap_is_increased_only_if_the_routes_responses_come_near_it(caller_cap, is_increased):
    rig = create_steady_rig(1000)
    rig.ask(cap=caller_cap)
    assert (rig.caps[-1] > caller_cap, rig.causes) == (is_increased, ["cap_raised"] * is_increased)


def test_a_truncation_that_was_not_recovered_increases_the_next_calls_cap():
    rig = Rig([ENDLESS, Turn(error=Refusal(401, "No.")), Turn(thinking=9000)])
    send_calls(rig, 2, cap=500)
    assert (rig.caps, rig.last.outcome) == ([500, 100_000, 25_000], "completed")


@both_apis
@pytest.mark.parametrize("stream", [False, True])
def test_a_rare_long_response_on_a_route_of_short_ones_is_rescued(api, stream):
    rig = Rig(lambda sent: Turn(thinking=60_000 if len(rig.reports) == 60 else 200))
    for _ in range(61):
        list(rig.ask(api, cap=1000, stream=stream))
    assert rig.caps == [1000] * 61 + [100_000]
    assert (rig.last.outcome, rig.last.wasted_tokens) == ("completed", 1000)


@both_apis
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [0, 50, 140])
def test_plain_text_that_fills_the_callers_cap_gets_no_retry_and_no_increase(api, stream, thinking):
    rig = Rig(Turn(text="word " * 1000, thinking=thinking, visible_tokens=1000))
    for _ in range(5):
        list(rig.ask(api, cap=300, stream=stream))
    assert (rig.caps, rig.last.outcome) == ([300] * 5, "truncated")


@both_apis
def test_an_increase_adds_only_the_routes_reasoning_to_the_callers_cap(api):
    rig = Rig(Turn(text=generate_prose(5000), thinking=400, visible_tokens=5000), headroom_factor=1.5)
    rig.ask(api, cap=20_000)
    for _ in range(5):
        rig.ask(api, cap=300)
    assert (rig.caps[1:], rig.last.outcome) == ([300 + 600] * 5, "truncated")


@both_apis
def test_a_retry_of_plain_text_adds_only_twice_its_reasoning_to_the_callers_cap(api):
    rig = Rig(Turn(text=generate_prose(5000), thinking=280, visible_tokens=5000))
    assert (report(rig.ask(api, cap=300)).outcome, rig.caps) == ("truncated", [300, 300 + 2 * 280])


def test_clients_with_no_store_share_what_they_learn_and_a_memory_store_is_private():
    rig = Rig(Turn(thinking=300))
    for store in (None, None, "memory://"):
        rig.ask(cap=100, client=rig.new_client(store=store))
    assert [call_report.attempts[0].cap > 100 for call_report in rig.reports] == [False, True, False]


def test_history_is_kept_per_route_model_effort_and_host():
    rig = create_steady_rig(1000)
    other_route, other_host = rig.client.route("b"), rig.client.with_options(base_url="http://127.0.0.1:10/v1")
    others = ({"effort": "low"}, {"effort": "high"}, {"model": "r-on"}, {"client": other_route}, {"client": other_host})
    for other in others:
        assert report(rig.ask(cap=100, **other)).attempts[0].cap == 100
    assert 1500 <= report(rig.ask(cap=100, effort="medium")).attempts[0].cap < 3000


def test_old_traffic_is_forgotten():
    lengths = iter([20_000] * 60 + [200] * 1200)
    rig = Rig(lambda _: Turn(thinking=next(lengths)))
    recommended_caps = [report(rig.ask()).floor for _ in range(1260)]
    assert recommended_caps[60] > 30_000
    assert recommended_caps[-1] < 400


@pytest.mark.parametrize(
    ("rules", "asked", "sent", "cause"),
    [
        ({}, 500, 6000, "cap_raised"),
        ({}, 9000, 9000, None),
        ({}, None, None, None),
        ({}, 200_000, 128_000, "cap_lowered"),
        ({"max_cap": 5000}, 500, 5000, "cap_raised"),
        ({"max_cap": 5000}, 9000, 5000, "cap_lowered"),
        ({"max_cap": 5000}, None, 5000, "cap_set"),
        ({"headroom": "fit"}, None, 6000, "cap_set"),
        ({"headroom": "warn"}, 4500, 4500, "cap_too_low"),
        ({"headroom": "warn", "max_cap": 5000}, 9000, 5000, "cap_lowered"),
        ({"headroom": "off"}, 4500, 4500, None),
        ({"host": {"thinking_follows_cap": ["r-*"]}}, 4500, 4500, "cap_too_low"),
    ],
)
def test_the_cap_that_is_sent(rules, asked, sent, cause):
    rig = create_steady_rig(4000, headroom_factor=1.5, **rules)
    rig.ask(cap=asked)
    assert (rig.caps[-1], rig.causes) == (sent, [cause] if cause else [])


@pytest.mark.parametrize("headroom", ["warn", "off"])
def test_a_kept_cap_is_not_increased_by_a_retry_either(headroom):
    rig = Rig(Turn(thinking=900), headroom=headroom)
    with pytest.raises(TruncatedError):
        rig.ask(cap=500)
    assert rig.caps == [500]


def test_max_cap_holds_for_a_plain_model_and_over_extra_body():
    rig = Rig(max_cap=100)
    rig.ask("chat", model="r-old-chat", cap=50, extra_body={"max_tokens": 9000})
    assert (rig.sent["max_tokens"], rig.sent["max_completion_tokens"]) == (50, 50)
    rig.ask(model="r-old-chat", cap=50, extra_body={"max_output_tokens": 9000})
    assert rig.sent["max_output_tokens"] == 100


def test_a_computed_cap_is_at_least_16():
    rig = create_steady_rig(6, headroom="fit", headroom_factor=1.5)
    assert rig.caps[-1] == 16


def test_a_prewarm_call_is_neither_sized_nor_learned():
    rig = Rig(Turn(thinking=0))
    for _ in range(60):
        rig.ask(cap=16, extra_body={"prompt_cache_options": {"prewarm": True}})
    assert (set(rig.caps), report(rig.ask()).floor) == ({16}, 25_000)


@pytest.mark.parametrize(
    ("turn", "outcome", "cut", "recommended_cap"),
    [
        (Turn(thinking=2990, visible_tokens=10), "completed", None, 3000),
        (ENDLESS, "empty", "cap", 25_000),
        (Turn(text="word " * 20, thinking=49_990, visible_tokens=20), "truncated", "cap", 25_000),
        (Turn(text=generate_prose(50_000), thinking=200, visible_tokens=50_000), "truncated", "cap", 25_000),
        (Turn(text=generate_prose(50_000), thinking=5000, visible_tokens=50_000), "truncated", "cap", 5000 + 1000),
        (Turn(thinking=9000, input_tokens=197_000), "empty", "context", 25_000),
        (Turn(thinking=400, failed=True), "failed", None, 25_000),
    ],
)
def test_only_a_response_that_shows_the_cap_it_needs_enters_the_history(turn, outcome, cut, recommended_cap):
    served = {"r-old": {"context_window": 200_000}}
    rig = Rig([turn, Turn(thinking=9)], served=served, truncation_retries=0, headroom_factor=1, raise_on="never")
    first, second = (report(rig.ask(cap=1000)) for _ in range(2))
    assert (first.outcome, first.attempts[0].cut, second.floor) == (outcome, cut, recommended_cap)


def test_a_cap_that_limits_text_is_kept_and_its_rare_long_reasoning_is_retried():
    def create_turn(sent):
        return Turn(text=generate_prose(5000), thinking=int(sent.prompt), visible_tokens=5000)

    rig = Rig(create_turn)
    for index in range(100):
        assert rig.ask(cap=500, input="700" if index % 20 == 19 else "50").output_text
    assert sum(call_report.attempts[0].cap > 500 for call_report in rig.reports) == 0
