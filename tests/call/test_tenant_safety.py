"""A missing tag is reported, and a refusal's text can be shown to a tenant."""

import re

import pytest

from reasoning_guard import BudgetExceededError, scope
from reasoning_guard.testing import Turn
from tests.rig import Rig

BUDGETS = {"customers": {"usd": 5, "per": "month", "each": "tenant"}, "company": {"usd": 0.37, "per": "day"}}


def create_client(rig, **options):
    return rig.new_client(policy=rig.policy | {"budgets": BUDGETS}, **options)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("tags", [{}, {"tennant": "acme"}, {"tenant": None}])
def test_a_call_without_the_budgets_tag_gets_a_notice(tags, mode, caplog):
    rig = Rig(mode=mode)
    client = create_client(rig)
    with scope(tenant="acme"):
        rig.ask(client=client, cap=2000)
    assert "tag_missing" not in rig.causes
    with scope(**tags):
        rig.ask(client=client, cap=2000)
    (notice,) = [change for change in rig.last.changes if change.cause == "tag_missing"]
    assert (notice.param, notice.applied, notice.message in caplog.text) == ("tenant", False, True)
    assert ("tennant" in notice.message) == ("tennant" in tags)


def test_a_limit_of_zero_on_the_shared_account_refuses_only_untagged_calls():
    rig = Rig()
    client = create_client(rig)
    client.budgets.set_limit("customers", usd=0)
    rig.ask(client=client.scope(tenant="acme"), cap=2000)
    with pytest.raises(BudgetExceededError):
        rig.ask(client=client.scope(tennant="acme"), cap=2000)


def test_the_companys_spend_is_in_the_attributes_and_the_log_but_not_in_the_text(caplog):
    rig = Rig(Turn(thinking=20_999, visible_tokens=1, input_tokens=0))
    client = create_client(rig)
    rig.ask(client=client.scope(tenant="globex"), cap=25_000)
    with pytest.raises(BudgetExceededError) as refusal:
        rig.ask(client=client.scope(tenant="acme"), cap=25_000)
    error = refusal.value
    assert not re.search(r"\$|0\.21|0\.37|globex", f"{error} {error!r}")
    assert (error.budget, error.limit_usd, error.spent_usd) == ("company", 0.37, 0.21)
    assert "Of $0.37 per day $0.2100 is spent" in caplog.text


def test_the_stores_address_is_in_the_log_but_not_in_the_text(tmp_path, caplog):
    rig = Rig()
    client = create_client(rig, store=f"sqlite:///{tmp_path}/missing/guard.db")
    with pytest.raises(BudgetExceededError) as refusal:
        rig.ask(client=client.scope(tenant="acme"))
    assert (refusal.value.cause, "guard.db" in f"{refusal.value} {refusal.value!r}") == ("store_down", False)
    assert "guard.db" in refusal.value.__notes__[0]
    assert refusal.value.__notes__[0] in caplog.text
