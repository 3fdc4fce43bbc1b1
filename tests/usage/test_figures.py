import random
from collections import Counter
from contextlib import suppress

import pytest
from openai import OpenAIError

from reasoning_guard.lab.report.usage_tables import list_warnings
from reasoning_guard.lab.usage import read_usage
from reasoning_guard.lab.usage.database import MAX_ROUTES
from reasoning_guard.lab.usage.performance import ErrorCount
from reasoning_guard.lab.usage.routes import Percentile, compute_percentiles
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig

DAY = 86_400


def test_spend_reasoning_and_waste(send_call, log):
    send_call(200)
    send_call(900, max_cap=500)
    (usage,) = read_usage([log]).routes
    assert (usage.spend_usd, usage.wasted_usd, usage.wasted_tokens) == pytest.approx((7.2, 5.1, 500))
    assert (usage.reasoning_share, usage.reasoning_usd) == pytest.approx((690 / 700, 6.9))
    assert (usage.p50, usage.p95) == (Percentile(200), Percentile(500, at_least=True))
    assert (usage.last_cap, usage.changes) == (500, {"cap_set max_output_tokens": 1})


def test_unknown_is_never_zero(send_call, log):
    send_call(900, model="in-house", max_cap=500)
    send_call(100, model="in-house", turn={"error": Refusal(400, "no")})
    send_call(100, route="silent", turn={"overrides": {"usage": None}})
    unpriced, silent = read_usage([log]).routes
    assert (unpriced.spend_usd, unpriced.wasted_usd, unpriced.reasoning_usd) == (None, None, None)
    assert (unpriced.unpriced, unpriced.wasted_tokens) == ({"no_price": 1}, 500)
    assert (silent.unpriced, silent.reasoning_share, silent.p50) == ({"no_usage": 1}, None, None)


def test_truncations_at_a_low_cap_do_not_drag_the_percentiles_down():
    rng = random.Random(0)
    finished, cut = Counter(), Counter()
    for number in range(40_000):
        length, cap = round(rng.lognormvariate(7.313, 0.6)), 1000 if number % 2 else 10**6
        (finished if length <= cap else cut)[min(length, cap)] += 1
    assert [each.tokens for each in compute_percentiles(finished, cut, (0.5, 0.95, 0.99))] == pytest.approx(
        [1500, 4024, 6057], 0.03
    )


def test_without_truncations_a_percentile_is_the_nearest_rank():
    lengths = Counter(range(1, 101))
    assert [each.tokens for each in compute_percentiles(lengths, Counter(), (0.5, 0.95, 0.99))] == [50, 95, 99]


def test_a_forced_answer_is_not_a_length(send_call, log):
    send_call(900, 20, max_cap=500, force_answer=True)
    assert read_usage([log]).total.p50 == Percentile(500, at_least=True)


@pytest.mark.parametrize("cap", [100, 395, 401, 1000])
def test_another_cap_costs_what_the_same_calls_cost_under_it(send_call, log, cap):
    for length in (50, 400, 900):
        send_call(length, route="free")
        send_call(length, route="capped", max_cap=cap)
    routes = {usage.route: usage for usage in read_usage([log], caps=[cap]).routes}
    (replayed,), real = routes["free"].under_caps, routes["capped"]
    assert (replayed.least_usd, replayed.most_usd) == pytest.approx((real.spend_usd, real.spend_usd))
    assert (replayed.cut, replayed.blank) == (real.cut_replies, real.outcomes.get("empty", 0))


def test_a_cap_above_a_truncation_gives_a_range(send_call, log):
    send_call(900, max_cap=500)
    same, higher = read_usage([log], caps=[2000, 500]).routes[0].under_caps
    assert (same.cut, same.unknown, higher.cut, higher.unknown) == (1, 0, 0, 1)
    assert (higher.least_usd, higher.most_usd) == pytest.approx((5.1, 20.1))


def test_without_a_known_output_rate_a_lower_cap_gives_a_range(send_call, log):
    send_call(10)
    (under,) = read_usage([log], caps=[5]).routes[0].under_caps
    assert (under.cut, under.blank, under.least_usd, under.most_usd) == pytest.approx((1, 0, 0.1, 0.2))


def test_a_short_retry_does_not_undo_the_truncation_before_it(send_call, log):
    send_call(30_000, 700, cap=25_000)
    (usage,) = read_usage([log], caps=[25_000]).routes
    (under,) = usage.under_caps
    assert (usage.p50.tokens, under.cut, under.blank) == (25_000, 1, 1)
    assert (under.most_usd, under.logged_usd) == pytest.approx((250.1, 257.2))


def test_what_enforcing_would_change(send_call, log):
    send_call(900, cap=500, mode="observe")  # no history yet, so enforcing would retry it
    send_call(900, cap=500, mode="observe")
    send_call(900, max_cap=600, mode="observe")
    send_call(100, max_effort="low", mode="observe")
    send_call(100, cap=500, request={"temperature": 0.3}, mode="observe")
    send_call(900, cap=500, headroom="warn", mode="observe")
    send_call(100, model="in-house", mode="observe")
    send_call(100, cap=500)
    enforcing = read_usage([log]).routes[0].enforcing
    assert (enforcing.observed, enforcing.changed, enforcing.refused) == (7, 4, 1)
    assert (enforcing.cut, enforcing.given_room, enforcing.newly_cut) == (3, 2, 1)
    assert enforcing.changes == {
        "cap_retried max_output_tokens": 1,
        "cap_raised max_output_tokens": 1,
        "cap_set max_output_tokens": 1,
        "effort_lowered reasoning.effort: medium -> low": 1,
        "refused temperature": 1,
    }


def test_a_stream_with_no_usage_has_unknown_counts(log, run):
    rig = Rig(Turn(thinking=3000), mode="observe", max_cap=1000)
    list(rig.ask("chat", client=rig.new_client(usage_log=log), stream=True))
    (usage,) = read_usage([log], caps=[500]).routes
    assert (usage.enforcing.newly_cut, usage.enforcing.newly_cut_unknown) == (None, 1)
    assert (usage.under_caps[0].finished, usage.under_caps[0].unknown) == (0, 1)
    assert {usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.cut_replies, usage.p50} == {None}
    assert "default 1 1 0 0 0 unknown" in " ".join(run("report", log).stdout.split())


def test_errors_count_per_request_and_per_call(log):
    limited = Turn(error=Refusal(429), headers={"retry-after-ms": "1"})
    rig = Rig([limited, Turn(), limited, limited, Turn(error=Refusal(401))])
    client = rig.new_client(usage_log=log, max_retries=1)
    for _ in range(3):
        with suppress(OpenAIError):
            rig.ask(client=client)
    report = read_usage([log], by=["error_type"])
    assert report.total.errors == {"429": ErrorCount(requests=3, calls=1), "401": ErrorCount(requests=1, calls=1)}
    assert report.total.requests == len(rig.model.requests) == 5
    assert {row.key: row.calls for row in report.groups.rows} == {(None,): 1, ("401",): 1, ("429",): 1}


def test_latency_tokens_and_tiers(write_log, build_line):
    lines = [build_line(duration_s=seconds, cached=250, service_tier="flex") for seconds in range(1, 101)]
    total = read_usage([write_log(*lines, build_line(duration_s=0, cached=250))]).total
    latency = total.latency
    assert (latency.calls, latency.mean_s, latency.p50_s, latency.p95_s, latency.p99_s) == (100, 50.5, 50, 95, 99)
    assert (latency.mean_wait_s, latency.first_token_p95_s) == (None, None)
    assert (total.input_tokens, total.cached_share, total.service_tiers) == (101_000, 0.25, {"flex": 100})


def test_the_month_is_projected_over_the_whole_log(write_log):
    log = write_log({"started_at": 10 * DAY}, {"started_at": 0}, {"started_at": DAY, "route": "rare/a"})
    assert [usage.month_usd for usage in read_usage([log]).routes] == pytest.approx([12.6, 6.3])
    selected = read_usage([log], route="rare/*")
    assert (selected.total.calls, selected.total.month_usd, selected.idle_days) == pytest.approx((1, 6.3, 8))


def test_a_short_log_is_not_projected(write_log):
    report = read_usage([write_log({"started_at": 0}, {"started_at": DAY / 2})])
    assert report.total.month_usd is None
    assert "12.0 hours: too short" in next(list_warnings(report))


def test_very_many_names_share_a_row_and_keep_the_total(write_log):
    log = write_log(*({"route": f"user/{n}", "model": f"m{n}"} for n in range(MAX_ROUTES + 100)))
    report = read_usage([log])
    others = report.routes[0]
    assert (len(report.routes), others.route, others.calls) == (MAX_ROUTES + 1, None, 100)
    assert (len(others.models), others.models["(others)"]) == (41, 60)
    assert report.total.spend_usd == pytest.approx(600 * 2.1)
    assert read_usage([log], route="user/599").routes[0].route == "user/599"
