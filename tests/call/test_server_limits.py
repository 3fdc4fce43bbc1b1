"""An increase stays within the server's limits. If it may have caused a failure, it is reverted."""

import openai
import pytest

from reasoning_guard import report
from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import both_apis, create_warm_rig
from tests.rig import Rig


def reject_caps_above(above, refusal, thinking=3000):
    return lambda sent: Turn(thinking=thinking, error=refusal if sent.cap > above else None)


def build_rate_headers(limit, remaining):
    return {"x-ratelimit-limit-tokens": str(limit), "x-ratelimit-remaining-tokens": str(remaining)}


@both_apis
@pytest.mark.parametrize(
    "refusal",
    [
        Refusal.context_overflow(10_000, 25_020),
        Refusal.too_large(10_000, 25_020),
        Refusal(400, "This model supports at most 8,192 completion tokens."),
        Refusal(400, "max_tokens must lie in [1, 10000]"),
        Refusal(400, "Bad request."),
        Refusal(402, "This request requires more credits. You can only afford 9000."),
        Refusal(413, "Request too large on tokens per minute (TPM): Limit 10000, Requested 25020"),
        Refusal(429, "Too many requests."),
        Refusal(403, "The quota is not enough."),
        Refusal(400, "Out of range.", "max_new_tokens"),
        Refusal(500, "upstream error: max_tokens is too large"),
    ],
    ids=lambda refusal: refusal.message[:24],
)
def test_a_rejected_increase_is_reverted_and_never_switches_headroom_off(api, refusal):
    rig = create_warm_rig(reject_caps_above(10_000, refusal))
    assert [report(rig.ask(api, cap=500)).outcome for _ in range(4)] == ["completed"] * 4
    assert list(dict.fromkeys(rig.caps))[:2] == [25_000, 500]
    assert "cap_undone" in [change.cause for change in rig.reports[0].changes]
    assert len(rig.last.attempts) == 1


def test_a_stated_limit_holds_on_other_routes_and_for_an_hour(clock):
    rig = create_warm_rig(
        reject_caps_above(8192, Refusal(400, "This model supports at most 8192 completion tokens."), thinking=10),
        warm_routes="abc",
    )
    for route, later in (("a", 0), ("b", 0), ("c", 3601)):
        clock.elapsed_s += later
        rig.ask(cap=500, client=rig.client.route(route))
    assert rig.caps == [25_000, 500, 8192, 25_000, 500]


def test_one_accounts_limit_is_not_anothers():
    rig = create_warm_rig(
        lambda sent: Turn(
            error=Refusal.too_large(1000, 25_000)
            if "small" in sent.headers["authorization"] and sent.cap > 900
            else None,
            thinking=9,
        ),
        warm_routes=("small", "large"),
    )
    for key in ("small", "large"):
        rig.ask(cap=500, client=rig.client.with_options(api_key=key).route(key))
    assert rig.caps == [25_000, 500, 25_000]


def test_what_one_long_prompt_teaches_does_not_hold_for_short_ones():
    rig = create_warm_rig(
        lambda sent: Turn(thinking=9, error=Refusal(400, "No.") if len(sent.prompt) + sent.cap > 100_000 else None),
        warm_routes=("long", "short"),
    )
    for route, prompt in (("long", "x" * 90_000), ("short", "Hi")):
        rig.ask(cap=500, input=prompt, client=rig.client.route(route))
    assert rig.caps == [25_000, 500, 25_000]


def test_a_prompt_too_long_by_itself_sets_no_limit():
    too_long = Turn(error=Refusal(400, "Your input exceeds the context window of this model."))
    rig = create_warm_rig([too_long, too_long, Turn(thinking=10)])
    with pytest.raises(openai.BadRequestError) as caught:
        rig.ask(cap=500)
    rig.ask(cap=500)
    assert rig.caps == [25_000, 500, 25_000]
    assert "raised the cap to 25,000" in " ".join(caught.value.__notes__)


def test_a_400_that_names_another_parameter_is_not_blamed_on_a_cap_that_has_worked():
    rig = create_warm_rig(
        [Turn(thinking=9), Turn(error=Refusal(400, "Invalid schema.", "tools[0].parameters"))],
        warm_routes=("first", "default"),
    )
    rig.ask(cap=500, client=rig.client.route("first"))
    with pytest.raises(openai.BadRequestError):
        rig.ask(cap=500)
    assert rig.caps == [25_000, 25_000]


def test_a_server_that_fails_on_a_large_cap_still_answers_the_callers_own():
    rig = create_warm_rig(reject_caps_above(10_000, Refusal(503, "Upstream failed."), thinking=9))
    assert [report(rig.ask(cap=500)).outcome for _ in range(3)] == ["completed"] * 3
    assert rig.caps[:2] == [25_000, 500]


def test_one_unrelated_rejection_sets_no_limit():
    rig = create_warm_rig(
        [Turn(error=Refusal(400, "Timed out after 5000 ms fetching the image.")), Turn(thinking=15_000)]
    )
    assert (rig.ask(cap=500).output_text, rig.caps) == ("42", [25_000, 500, 100_000])


def test_a_rejection_in_the_body_of_a_200_is_reverted_too():
    failed = {
        "status": "failed",
        "error": {"code": "rate_limit_exceeded", "message": "Slow down."},
        "usage": None,
        "output": [],
    }
    rig = create_warm_rig(lambda sent: Turn(thinking=9, overrides=failed if sent.cap > 1000 else {}))
    assert (report(rig.ask(cap=500)).outcome, rig.caps) == ("completed", [25_000, 500])
    assert (rig.ask(cap=30_000).status, rig.last.outcome) == ("failed", "failed")


@pytest.mark.parametrize("message", ["Rate limit reached on requests per min (RPM).", "The engine is overloaded."])
def test_a_429_for_something_other_than_tokens_is_the_sdks_to_retry(message):
    rig = create_warm_rig([Turn(), Turn(error=Refusal(429, message)), Turn()])
    for _ in range(2):
        rig.ask(cap=500)
    assert rig.caps == [25_000] * 3


def test_no_cap_passes_a_known_context_window():
    rig = Rig(Turn(thinking=26_000, input_tokens=75), host={"context_window": 32_768})
    for _ in range(2):
        rig.ask(cap=1000)
    assert rig.caps[:2] == [1000, 32_768 - 75]
    assert 26_000 < rig.caps[2] <= 32_768 - 75


def test_reverting_never_exceeds_max_cap():
    rig = Rig(Turn(error=Refusal(400, "The request exceeds the context size.")), max_cap=9000)
    with pytest.raises(openai.BadRequestError):
        rig.ask()
    assert rig.caps == sorted(rig.caps, reverse=True)
    assert (rig.caps[0], len(rig.caps) <= 7) == (9000, True)


@pytest.mark.parametrize("rules", [{"max_cap": 8000}, {"budget": {"usd": 0.5, "per": "day"}}])
def test_a_cap_that_must_stay_shrinks_to_what_the_prompt_leaves(rules):
    def script(sent):
        return Turn(thinking=9, error=Refusal.context_overflow(8192, 6000 + sent.cap) if sent.cap > 2192 else None)

    rig = Rig(script, **rules)
    assert (rig.ask().output_text, rig.caps[-1]) == ("42", 2192)


@pytest.mark.parametrize(("remaining", "expected_cap"), [(39_900, 25_000), (18_000, 8000), (4900, 500)])
def test_an_increase_leaves_a_quarter_of_the_stated_rate_limit(remaining, expected_cap):
    rig = create_warm_rig(Turn(thinking=9, headers=build_rate_headers(40_000, remaining)))
    for _ in range(2):
        rig.ask(cap=500)
    assert rig.caps == [25_000, expected_cap]


def test_a_retry_waits_for_the_stated_rate_limit_to_refill(clock):
    rig = Rig(Turn(thinking=900, headers=build_rate_headers(40_000, 0)))
    assert rig.ask(cap=500).output_text == "42"
    assert (len(rig.caps), 15 < clock.elapsed_s < 60) == (2, True)


def test_a_call_waits_out_a_rate_limit_that_the_guards_increases_used_up(clock):
    full = Turn(error=Refusal(429, "Token rate limit exceeded."))
    rig = create_warm_rig(lambda sent: full if len(rig.caps) > 1 and clock.elapsed_s < 20 else Turn(thinking=9))
    client = rig.new_client(max_retries=0)
    rig.ask(cap=500, client=client)
    assert report(rig.ask(cap=500, client=client)).outcome == "completed"
    assert ("rate_limit_awaited" in rig.causes, rig.caps[-1]) == (True, 500)


@pytest.mark.parametrize(
    ("message", "max_retries"), [("Requests per min.", 0), ("Limit on tokens per day.", 2), ("Budget exceeded.", 2)]
)
def test_a_429_that_a_minute_cannot_end_is_not_waited_for(message, max_retries, clock):
    rig = create_warm_rig([Turn(thinking=9), Turn(error=Refusal(429, message))])
    client = rig.new_client(max_retries=max_retries)
    rig.ask(cap=500, client=client)
    with pytest.raises(openai.RateLimitError):
        rig.ask(cap=500, client=client)
    assert clock.elapsed_s < 1


def test_a_rate_limit_that_the_guard_had_no_part_in_is_not_waited_for(clock):
    rig = create_warm_rig([Turn(thinking=9), Turn(error=Refusal.rate_limited())])
    client = rig.new_client(max_retries=0)
    rig.ask(cap=30_000, client=client)
    with pytest.raises(openai.RateLimitError):
        rig.ask(cap=30_000, client=client)
    assert (len(rig.caps), clock.elapsed_s) == (2, 0)


@pytest.mark.parametrize(
    ("turn", "is_reverted"),
    [
        (Turn(error=Refusal(400, "No.")), True),
        (Turn(error=Refusal(429, "Slow down.")), True),
        (Turn(delay=10**4), True),
        (Turn(error=Refusal(504, "Gateway timeout"), delay=60), True),
        (Turn(error=Refusal(502, "Bad gateway"), delay=60), True),
        (Turn(error=Refusal(504, "Gateway timeout"), delay=0.1), False),
        (Turn(error=Refusal.server_error()), False),
        (Turn(error=Refusal(429, "No credit.", code="insufficient_quota")), False),
    ],
)
def test_an_increase_of_an_accepted_size_is_reverted_only_after_a_failure_that_it_may_have_caused(turn, is_reverted):
    rig = create_warm_rig([Turn(thinking=9), turn, Turn(thinking=9)])
    for _ in range(2):
        rig.ask(cap=500)
    assert (rig.caps, "cap_undone" in rig.causes) == ([25_000, 25_000, 500 if is_reverted else 25_000], is_reverted)


@pytest.mark.parametrize(("timeout_s", "max_wait_s"), [(600, 120), (20, 10)])
def test_the_wait_for_a_rate_limit_ends_within_two_minutes_and_half_the_timeout(timeout_s, max_wait_s, clock):
    rig = create_warm_rig([Turn(thinking=9), Turn(error=Refusal(429, "Too many requests."))])
    client = rig.new_client(max_retries=0, timeout=timeout_s)
    rig.ask(cap=500, client=client)
    with pytest.raises(openai.RateLimitError):
        rig.ask(cap=500, client=client)
    assert max_wait_s / 2 < clock.elapsed_s <= max_wait_s
