"""The spending simulation passes on each store, and each of its checks can fail."""

import pytest

from benchmarks.spending import application, scenario
from benchmarks.spending.scenario import draw_scenario
from benchmarks.spending.simulation import measure_scenario
from reasoning_guard import scope
from tests.servers import extend_store_timeouts

SEED = 2


def list_failed_checks(result):
    return {violation.partition(":")[0] for violation in result.list_violations()}


@pytest.mark.parametrize(
    ("store", "seed"), [("memory", 32), ("sqlite", SEED), pytest.param("redis", SEED, marks=pytest.mark.integration)]
)
def test_budgets_neither_overspend_nor_lock_out(store, seed, monkeypatch):
    """Seed 32 has batches, response chains and cancelled streams. With `SEED`, the store loses its data midway."""
    extend_store_timeouts(monkeypatch)
    result = measure_scenario(draw_scenario(seed, store))
    assert len(result.usable_shares) == 3
    assert result.list_violations() == []


def test_seed_determines_the_result():
    assert measure_scenario(draw_scenario(SEED, "memory")) == measure_scenario(draw_scenario(SEED, "memory"))


def test_observe_mode_overspends():
    assert list_failed_checks(measure_scenario(draw_scenario(SEED, "memory"), "observe")) == {"overspent"}


def test_shared_account_refuses_other_tenants(monkeypatch):
    monkeypatch.setattr(application, "scope", lambda tenant: scope(tenant="tenant0"))
    assert "refused" in list_failed_checks(measure_scenario(draw_scenario(SEED, "memory")))


def test_overcharged_limit_is_unusable(monkeypatch):
    drawn = draw_scenario(SEED, "memory")
    discounted = {model: [0.8 * price for price in prices] for model, prices in scenario.PRICES.items()}
    monkeypatch.setattr(scenario, "PRICES", discounted)
    assert list_failed_checks(measure_scenario(drawn)) == {"unusable"}
