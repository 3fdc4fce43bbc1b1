"""Tags, totals, scope limits, and budgets with an account for each value of a tag."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from uuid import UUID

import pytest

from reasoning_guard import BudgetExceededError, GuardError, Policy, PolicyError, report, scope
from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig

CENT = Turn(thinking=999, visible_tokens=1, input_tokens=0)
BUDGETS = {
    "company": {"usd": 10, "per": "day"},
    "customers": {"usd": 0.1, "per": "month", "each": "tenant", "routes": ["chat", "reports/*"]},
}


def create_budget_rig(script=CENT, **options):
    rig = Rig(script, headroom="off")
    rig.policy["budgets"] = BUDGETS
    rig.client = rig.new_client(**options).route("chat")
    return rig


def send_until_refused(rig, client=None, max_calls=100):
    """The calls that were answered, and the error that ended them."""
    for answered in range(max_calls):
        try:
            rig.ask(client=client, cap=1100)
        except BudgetExceededError as error:
            return answered, error
    return max_calls, None


def test_tags_nest_and_reach_the_report_the_span_and_the_log_but_no_label(tmp_path):
    rig = Rig(Turn(headers={"x-request-id": "req_1"}))
    client = rig.new_client(usage_log=tmp_path / "log").scope(user=UUID(int=1)).with_options(timeout=9)
    with scope(tenant="acme", user="outer", plan="pro"), scope(tenant=7, plan=None):
        response = rig.ask(client=client)
    tags, line = {"tenant": "7", "user": str(UUID(int=1))}, json.loads((tmp_path / "log").read_text())
    assert report(response).tags == line["tags"] == tags
    assert (line["response_id"], line["request_id"], line["service_tier"]) == (response.id, "req_1", "default")
    assert rig.spans[0].attributes["reasoning_guard.tag.tenant"] == "7"
    assert not [s for family in rig.registry.collect() for s in family.samples if "tenant" in s.labels]
    assert report(rig.ask()).tags == {}


@pytest.mark.parametrize(
    "options", [{"tenant": ""}, {"tenant": "a\nb"}, {"a b": 1}, {"t": object()}, {"max_usd": -1}, {"max_usd": "1"}]
)
def test_a_bad_scope_is_an_error(options):
    with pytest.raises(ValueError, match=r"tag's|max_usd"):
        scope(**options)


def test_a_stream_stays_in_the_scope_that_it_was_opened_in():
    rig = Rig(CENT)
    with scope(tenant="acme") as run:
        stream = rig.ask(stream=True)
    list(stream)
    assert (report(stream).tags, run.calls, run.cost_usd) == ({"tenant": "acme"}, 1, pytest.approx(0.01))


def test_a_scope_limit_needs_no_store_and_nested_ones_all_apply():
    rig = Rig(CENT, headroom="off")
    client = rig.new_client(store=None)
    with scope(max_usd=0.1) as outer:
        with scope(max_usd=0.035) as inner:
            assert send_until_refused(rig, client)[0] == 3
        with scope(max_usd=5):
            answered, error = send_until_refused(rig, client)
    assert (answered, outer.calls, inner.calls, outer.usage.output_tokens) == (6, 9, 3, 9000)
    assert (error.budget, error.limit_usd, error.spent_usd, error.resets_at) == ("scope", 0.1, 0.09, None)


def test_a_scope_limit_bounds_parallel_tasks_threads_and_votes(real_clock):
    rig = Rig(Turn(thinking=999, visible_tokens=1, input_tokens=0, delay=0.01))
    client = rig.async_client()

    async def tasks():
        await asyncio.gather(*(rig.ask(client=client) for _ in range(30)), return_exceptions=True)

    def in_thread(run):
        with run:
            rig.ask()

    with scope(max_usd=0.2) as run:
        asyncio.run(tasks())
    with scope(max_usd=0.2) as threaded, ThreadPoolExecutor(8) as pool:
        [pool.submit(in_thread, threaded) for _ in range(30)]
    with scope(max_usd=0.2) as voting:
        rig.client.vote(model="r-old", input="Hi", n=30, rule="fixed")
    assert [0.17 < each.cost_usd <= 0.2 + 1e-9 for each in (run, threaded, voting)] == [True] * 3
    assert rig.model.bill.output_tokens == sum(each.usage.output_tokens for each in (run, threaded, voting))


def test_each_tenant_has_an_account_and_the_error_says_which():
    rig = create_budget_rig()
    with scope(tenant="acme"):
        answered, error = send_until_refused(rig)
        rig.ask(client=rig.client.route("search"), cap=1100)
    assert (answered, send_until_refused(rig, rig.client.scope(tenant="other"))[0], send_until_refused(rig)[1].key) == (
        9,
        9,
        None,
    )

    error = pickle.loads(pickle.dumps(error))
    assert (error.budget, error.key, error.cause) == ("customers", "acme", "budget_spent")
    assert (error.limit_usd, error.spent_usd, error.resets_at.day) == (0.1, 0.09, 1)
    assert error.resets_at > datetime.now(UTC)
    assert f"resets at {error.resets_at:%Y-%m-%d}" in str(error)
    company = rig.client.budgets.get("company")
    assert (company.spent, company.held) == (pytest.approx(0.28), 0)


def test_limits_and_credits_change_while_running(tmp_path, real_clock):
    rig = create_budget_rig(store=f"sqlite:///{tmp_path}/guard.db")
    acme, budgets = rig.client.scope(tenant="acme"), rig.client.budgets
    send_until_refused(rig, acme)
    assert budgets.credit("customers", "acme", usd=0.05).left == pytest.approx(0.06)
    assert send_until_refused(rig, acme)[0] == 5
    assert budgets.set_limit("customers", "acme", usd=0.2).limit == 0.25
    assert send_until_refused(rig, acme)[0] == 10
    assert budgets.credit("customers", "acme", usd=-0.05).limit == 0.2
    assert (budgets.set_limit("customers", "acme", usd=None).limit, budgets.get("customers", "b").limit) == (0.1, 0.1)
    async_client = rig.async_client(store=f"sqlite:///{tmp_path}/guard.db")
    assert asyncio.run(async_client.budgets.get("customers", "acme")).spent == pytest.approx(0.24)


def test_mistakes_with_an_account_are_named(tmp_path, real_clock):
    budgets = create_budget_rig().client.budgets
    with pytest.raises(PolicyError, match="Did you mean 'customers'"):
        budgets.get("customer", "acme")
    with pytest.raises(ValueError, match="no `each`"):
        budgets.get("company", "acme")
    with pytest.raises(ValueError, match="number of dollars"):
        budgets.set_limit("customers", "acme", usd=float("nan"))
    with pytest.raises(GuardError, match="unable to open"):
        create_budget_rig(store=f"sqlite:///{tmp_path}/no/guard.db").client.budgets.get("company")
    with pytest.raises(PolicyError, match="Rename one"):
        Policy(budgets={"chat": BUDGETS["company"]}, routes={"chat": {"budget": BUDGETS["company"]}})


def test_a_budget_that_refuses_leaves_nothing_held_on_the_scope_limit():
    rig = create_budget_rig()
    with scope(max_usd=0.12):
        with scope(tenant="acme"):
            for _ in range(5):
                send_until_refused(rig)
        with scope(tenant="other"):
            assert send_until_refused(rig)[0] == 2


def test_a_routes_tier_is_used_unless_the_call_names_one_or_the_server_refuses_it():
    rig = Rig(service_tier="flex")
    assert [report(rig.ask(**tier)).service_tier for tier in ({}, {"service_tier": "priority"})] == ["flex", "priority"]

    refusal = Refusal(400, "Flex is not available for this model.", "service_tier")
    rig = Rig(lambda sent: Turn(error=refusal if "service_tier" in sent.body else None), service_tier="flex")
    for _ in range(2):
        rig.ask()
    assert [request.body.get("service_tier") for request in rig.model.requests] == ["flex", None, None]
