"""The guard prices a response from rates that it looks up once. `calc_price` on the whole usage is the reference."""

from random import Random

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from reasoning_guard import Usage
from reasoning_guard.apis.usage import BilledUsage
from reasoning_guard.pricing.cost import compute_cost
from reasoning_guard.pricing.rates import find_tariff
from reasoning_guard.registry.hosts import load_server_kinds
from reasoning_guard.registry.models import load_model_ids

SELLERS = sorted(
    {kind.provider: name for name, kind in reversed(load_server_kinds().items()) if kind.provider}.values()
)


def list_provider_models(provider):
    (seller,) = [seller for seller in get_snapshot().providers if seller.id == provider]
    listed = [
        model.id for model in seller.models if "ft" not in model.id.replace(".", ":").replace("-", ":").split(":")
    ]
    return [*listed, *(load_model_ids() if provider in ("openai", "azure") else ())]


@pytest.mark.parametrize("kind", SELLERS)
def test_each_models_cost_is_what_genai_prices_makes_it(kind):
    host, random, compared = load_server_kinds()[kind], Random(kind), 0
    for name in list_provider_models(host.provider):
        tier = random.choice([None, None, "flex", "priority"]) if kind == "openai" else None
        into, out = random.choice([50, 9_000, 300_000]), random.randint(1, 50_000)
        read, written = random.randint(0, into // 2), random.choice([0, into // 4])
        usage = genai_prices.Usage(
            input_tokens=into, output_tokens=out, cache_read_tokens=read, cache_write_tokens=written
        )
        try:
            context = {"service_tier": tier} if tier else None
            reference = genai_prices.calc_price(usage, name, provider_id=host.provider, price_context=context)
        except LookupError:
            continue
        rates = reference.model_price
        if rates.input_mtok is None or rates.output_mtok is None:
            continue  # not a model that writes text
        cost = compute_cost(BilledUsage(Usage(into, out, None, read, written)), find_tariff(name, host, tier=tier))
        assert cost.usd == pytest.approx(float(reference.total_price)), name
        compared += 1
    assert compared >= 5


def get_output_rate(name, kind, tier=None):
    tariff = find_tariff(name, load_server_kinds()[kind], tier=tier)
    return tariff.get_rates(0).output, tariff.exact


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("us.anthropic.claude-sonnet-4-6", "bedrock"),
        ("global.anthropic.claude-sonnet-4-6", "bedrock"),
        ("claude-opus-4-5@20251101", "gemini"),
        ("~anthropic/claude-sonnet-latest", "openrouter"),
        ("anthropic/claude-sonnet-4.6:batch", "openrouter"),
        ("zai-glm-4.7", "cerebras"),
    ],
)
def test_a_hosts_alias_keeps_the_hosts_rate(name, kind):
    usage = genai_prices.Usage(output_tokens=1000)
    expected = genai_prices.calc_price(usage, name, provider_id=load_server_kinds()[kind].provider).total_price
    assert get_output_rate(name, kind) == (pytest.approx(float(expected) / 1000), True)


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "us.anthropic.claude-opus-5", "deepseek-flash", "qwen4-max"])
def test_another_vendors_model_has_no_price_on_an_unknown_server(name):
    assert find_tariff(name, load_server_kinds()["compatible"], address="localhost:8000/v1") is None


def test_azure_has_no_published_tiers_so_openais_stand_in():
    assert get_output_rate("gpt-5.5", "azure", "priority") == (
        get_output_rate("gpt-5.5", "openai", "priority")[0],
        False,
    )


@pytest.mark.parametrize(("name", "factor"), [("gpt-5.2", 1), ("gpt-5.4", 1.1), ("gpt-6.2-sol", 1.1)])
def test_the_regional_surcharge_falls_on_newer_models_only(name, factor):
    assert get_output_rate(name, "openai-regional") == (
        pytest.approx(get_output_rate(name, "openai")[0] * factor),
        True,
    )
