"""Usage and price."""

import pytest

from reasoning_guard import Usage, report
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig

BASE = {"input_tokens": 1000, "output_tokens": 500, "output_tokens_details": {"reasoning_tokens": 400}}


def price_usage(usage, api="responses", *, name="r-old", fields=None, rig=None, turn=None, **request):
    script = Turn(overrides={"usage": usage, **(fields or {})}, **(turn or {}))
    return report(Rig(script, **(rig or {})).ask(api, model=name, **request))


def approx_usd(amount):
    return pytest.approx(amount, rel=1e-9)


@pytest.mark.parametrize(
    ("input_tokens", "output_tokens", "reasoning", "cost"),
    [(75, 1186, 1024, 0.009638), (900, 300, 300, 0.0042), (1500, 5200, 4800, 0.0446)],
)
def test_reference_costs(input_tokens, output_tokens, reasoning, cost):
    models = {"m": {"reasoning": True, "prices": {"input": 2, "cache_read": 0.5, "output": 8}}}
    usage = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
    }
    assert price_usage(usage, name="m", rig={"models": models}).cost_usd == approx_usd(cost)


def test_reasoning_is_counted_once():
    call_report = price_usage(BASE)
    assert (call_report.cost_usd, call_report.reasoning_cost_usd, call_report.cost_partial) == (
        approx_usd(0.007),
        approx_usd(0.004),
        False,
    )


@pytest.mark.parametrize(
    ("extra", "host"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 300}}, None),
        ({"reasoning_tokens": 300}, None),
        ({}, {"like": "gemini"}),
    ],
)
def test_reasoning_outside_the_output_count_is_added_to_it(extra, host):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 420, **extra}
    call_report = price_usage(usage, "chat", rig={"host": host})
    assert (call_report.usage, call_report.cost_usd) == (Usage(100, 320, 300), approx_usd(0.0034))


def test_usage_that_does_not_add_up_is_flagged_and_left_unpriced():
    call_report = price_usage({"input_tokens": 10, "output_tokens": 20, "total_tokens": 99})
    assert (call_report.cost_usd, call_report.unpriced) == (None, "inconsistent_usage")


@pytest.mark.parametrize("details", [None, {"cached_tokens": None}])
def test_missing_details_stay_unknown(details):
    call_report = price_usage({"prompt_tokens": 10, "completion_tokens": 20, "prompt_tokens_details": details}, "chat")
    assert (call_report.usage, call_report.cost_usd) == (Usage(10, 20), approx_usd(0.00022))


def test_no_usage_is_unknown_and_not_zero():
    call_report = price_usage(None)
    assert (call_report.usage, call_report.cost_usd, call_report.unpriced) == (Usage(), None, "no_usage")


def test_a_zero_reasoning_count_is_unknown_where_the_server_always_says_zero():
    usage = {**BASE, "output_tokens_details": {"reasoning_tokens": 0}}
    assert price_usage(usage, rig={"host": {"like": "ollama"}}).usage.reasoning_tokens is None
    assert price_usage(usage).usage.reasoning_tokens == 0


def test_cache_reads_and_writes_are_parts_of_the_input():
    details = {"cached_tokens": 6000, "cache_write_tokens": 3000}
    usage = {"input_tokens": 10_000, "output_tokens": 100, "input_tokens_details": details}
    assert price_usage(usage).cost_usd == approx_usd(0.0117)
    details["cache_write_tokens_details"] = {"ttl_12h_tokens": 2000, "ttl_30m_tokens": 1000}
    assert price_usage(usage).cost_usd == approx_usd(0.0117 + 2000 * (4 - 2.5) / 1e6)


def test_deepseeks_cache_reads():
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_cache_hit_tokens": 900}
    assert price_usage(usage, "chat").usage.cached_tokens == 900


@pytest.mark.parametrize("name", ["r-old", "gpt-5.6-sol"])
@pytest.mark.parametrize(("served", "factor"), [("default", 1), ("flex", 0.5), ("priority", 2)])
def test_the_tier_in_the_response_sets_the_price(name, served, factor):
    standard = price_usage(BASE, name=name).cost_usd
    call_report = price_usage(BASE, name=name, fields={"service_tier": served}, service_tier="priority")
    assert (call_report.cost_usd, call_report.cost_partial) == (approx_usd(standard * factor), False)


def test_a_snapshot_keeps_its_tier_prices_and_a_tier_without_a_price_is_flagged():
    assert price_usage(BASE, fields={"model": "r-old-2030-01-15", "service_tier": "priority"}).cost_usd == approx_usd(
        0.014
    )
    assert price_usage(BASE, fields={"service_tier": "scale"}).cost_partial
    assert price_usage(BASE, name="gpt-6.2-sol", fields={"service_tier": "flex"}).cost_partial


@pytest.mark.parametrize("name", ["r-old", "gpt-6.2-sol"])
@pytest.mark.parametrize(("input_tokens", "cost"), [(300_000, 1.215), (272_000, 0.554)])
def test_a_long_context_reprices_the_whole_request(name, input_tokens, cost):
    assert price_usage({"input_tokens": input_tokens, "output_tokens": 1000}, name=name).cost_usd == approx_usd(cost)


def test_a_long_context_on_flex():
    assert price_usage({"input_tokens": 300_000, "output_tokens": 1000}, service_tier="flex").cost_usd == approx_usd(
        0.6075
    )


def test_each_attempt_is_priced_by_itself():
    call_report = report(Rig(Turn(thinking=30_000, visible_tokens=1, input_tokens=200_000)).ask(cap=25_000))
    assert call_report.cost_usd == approx_usd((400_000 * 2 + 55_001 * 10) / 1e6)


@pytest.mark.parametrize(
    "name", ["ft:r-old:org:triage:x1", "r-old.ft-x1", "ft:gpt-4.1:org::x1", "r-old-tiny", "gpt-oss-20b"]
)
def test_a_model_without_a_price_of_its_own_is_unpriced(name):
    rig = Rig()
    assert report(rig.ask(model=name)).cost_usd is None
    assert rig.metric("unpriced_calls_total", reason="no_price") == 1


def test_a_fine_tune_takes_the_prices_that_the_policy_gives_it():
    name = "ft:r-old:org:triage:x1"
    models = {name: {"prices": {"input": 4, "output": 20}}}
    assert price_usage(BASE, name=name, rig={"models": models}).cost_usd == approx_usd(0.014)


def test_a_deployment_is_priced_by_the_map_else_by_the_model_that_served_it():
    mapped = {"models": {"billing-eu": {"like": "r-old"}}}
    assert price_usage(BASE, name="billing-eu", rig=mapped, fields={"model": "gpt-4o-mini"}).cost_usd == approx_usd(
        0.007
    )
    assert price_usage(BASE, name="other", fields={"model": "gpt-6.2-sol"}).cost_usd == approx_usd(0.007)
    azure = {"rig": {"host": {"like": "azure"}}, "turn": {"headers": {"x-ms-served-model": "gpt-6.2-sol"}}}
    assert price_usage(BASE, name="other", **azure).cost_usd == approx_usd(0.007)


def test_hosted_searches_add_their_fees_or_mark_the_cost_partial():
    searched = {"items": [{"type": "web_search_call"}] * 2}
    assert price_usage(BASE, name="gpt-6.2-sol", turn=searched).cost_usd == approx_usd(0.027)
    one_billable = {"tool_usage": {"web_search": {"num_requests": 1}}}
    assert price_usage(BASE, name="gpt-6.2-sol", turn=searched, fields=one_billable).cost_usd == approx_usd(0.017)
    assert price_usage(BASE, turn=searched).cost_partial
    assert price_usage(BASE, turn={"items": [{"type": "image_generation_call"}]}).cost_partial
    assert price_usage(BASE, name="gpt-6.2-sol", tools=[{"type": "web_search"}]).cost_usd == approx_usd(0.007)


def test_the_background_discount_is_read_from_the_request():
    assert price_usage(BASE, extra_body={"background_options": {"completion_window": "8h"}}).cost_usd == approx_usd(
        0.0042
    )


def test_a_local_price_overrides_the_bundled_one_and_a_hosts_factor_applies():
    rig = {"models": {"gpt-6.2-sol": {"prices": {"input": 1, "output": 1}}}, "host": {"price_factor": 1.1}}
    assert price_usage(BASE, name="gpt-6.2-sol", rig=rig).cost_usd == approx_usd(0.00165)


def test_a_cost_that_the_server_states_is_taken():
    usage = {"prompt_tokens": 10, "completion_tokens": 20, "cost": 0.5}
    assert price_usage(usage, "chat", name="some/model", rig={"host": {"like": "openrouter"}}).cost_usd == 0.5


def test_a_free_failure_before_the_response_leaves_the_cost_whole():
    call_report = report(Rig([Turn(error=Refusal.rate_limited()), Turn(overrides={"usage": BASE})]).ask())
    assert ([attempt.error for attempt in call_report.attempts], call_report.cost_partial) == (["429", None], False)


@pytest.mark.parametrize("junk", [{"usage": {"input_tokens": 1, "input_tokens_details": 7}}, {"output": [None, 3]}])
def test_a_response_that_cannot_be_read_is_still_returned(junk):
    rig = Rig(Turn(overrides=junk))
    assert rig.ask().id
    assert (rig.last.cost_usd, rig.metric("faults_total", part="reading")) == (None, 1)


def test_a_fine_tune_gets_a_published_fine_tune_rate():
    openai_host = {"rig": {"host": {"like": "openai"}}}
    tuned, base = (price_usage(BASE, name=name, **openai_host) for name in ("ft:gpt-4o-2024-08-06:org::x1", "gpt-4o"))
    assert tuned.cost_usd > base.cost_usd
