"""Looks a model up in `genai-prices`, under the names and the sellers that it may be listed by."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from reasoning_guard.pricing.cost import BATCH, BATCH_FACTOR, Rates, Tariff
from reasoning_guard.registry.host_facts import Host
from reasoning_guard.registry.hosts import COMPATIBLE
from reasoning_guard.registry.models import find_model, is_fine_tune, list_vendor_names


class Listing(NamedTuple):
    name: str
    provider: str | None = None
    url: str | None = None
    is_own: bool = True
    """These are the rates that this server charges."""


def find_published_tariff(
    name: str, host: Host, *, address: str, tier: str | None, from_anywhere: bool = False
) -> Tariff | None:
    """`from_anywhere` takes another seller's rates for a model that this server has none for."""
    from genai_prices.data_snapshot import get_snapshot

    for listing in _generate_listings(name, host, address, from_anywhere):
        try:
            provider, model = get_snapshot().find_provider_model(listing.name, None, listing.provider, listing.url)
        except LookupError:
            continue
        condition = "processing" if tier == BATCH else "service_tier"
        price = model.get_prices(datetime.now(UTC), {condition: tier} if tier else None)
        is_free = not any(vars(price).values())
        is_by_token = price.input_mtok is not None and price.output_mtok is not None
        if not (is_free or is_by_token) or is_fine_tune(listing.name) != model.id.startswith("ft:"):
            continue
        # Azure is listed at OpenAI's standard rates, without tiers.
        is_inherited = not any(model is own for own in provider.models)
        has_tier = any(variant.when.get(condition) == tier for variant in model.price_variants or ())
        starts = {step.start for rate in vars(price).values() for step in getattr(rate, "tiers", ())}
        bands = tuple(_build_band(price, above) for above in sorted({-1, *starts}, reverse=True))
        tariff = Tariff(bands, exact=listing.is_own and (tier is None or (has_tier and not is_inherited)))
        return tariff.scale_rates(BATCH_FACTOR) if tier == BATCH and not has_tier else tariff
    return None


def _generate_listings(name: str, host: Host, address: str, from_anywhere: bool) -> Iterator[Listing]:
    vendor_name, *variants = list_vendor_names(name, host)
    url = None if host.provider else f"https://{address}"
    yield Listing(name, host.provider, url)
    # What follows a colon can change the price, so it stays in the name.
    yield Listing(vendor_name, host.provider, url)
    if host.provider:
        yield from _list_other_spellings(vendor_name, host.provider, host)
    bare = variants[0] if variants else vendor_name
    if find_model(name, (), host).apis:
        # A model that only OpenAI serves costs OpenAI's price behind a plain gateway. A reseller sets its own.
        yield Listing(bare, "openai", is_own=host.kind == COMPATIBLE and vendor_name in name.lower().split("/"))
    if from_anywhere:
        yield Listing(vendor_name, is_own=False)
        # Open weights have no list price, and OpenRouter's is the nearest thing.
        yield from _list_other_spellings(vendor_name, "openrouter", host)


def _list_other_spellings(vendor_name: str, provider: str, host: Host) -> list[Listing]:
    """The provider's other spellings of the model. Each may be a region or an edition with a price of its own."""
    from genai_prices.data_snapshot import get_snapshot

    ids = [model.id for seller in get_snapshot().providers if seller.id == provider for model in seller.models]
    return [Listing(id_, provider, is_own=False) for id_ in ids if list_vendor_names(id_, host)[0] == vendor_name]


def _build_band(price: Any, above: int) -> Rates:
    def get_unit_rate(rate: Any, units: float = 1e6) -> float:
        steps = [step.price for step in getattr(rate, "tiers", ()) if step.start <= above]
        return float(steps[-1] if steps else getattr(rate, "base", rate or 0)) / units

    def get_cache_rate(rate: Any) -> float:
        return get_unit_rate(price.input_mtok if rate is None else rate)

    def get_optional_rate(rate: Any, units: float = 1e6) -> float | None:
        return None if rate is None else get_unit_rate(rate, units)

    return Rates(
        above,
        input=get_unit_rate(price.input_mtok),
        cache_read=get_cache_rate(price.cache_read_mtok),
        cache_write=get_cache_rate(price.cache_write_mtok),
        output=get_unit_rate(price.output_mtok),
        web_search=get_optional_rate(price.web_searches_kcount, 1e3),
        file_search=get_optional_rate(price.storage_searches_kcount, 1e3),
        audio_input=get_optional_rate(price.input_audio_mtok),
        audio_output=get_optional_rate(price.output_audio_mtok),
        request=get_unit_rate(price.requests_kcount, 1e3),
    )
