"""Finds the rates of a model once, so that pricing a response is a few multiplications."""

from functools import partial

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.pricing.cost import BATCH, BATCH_FACTOR, Rates, Tariff
from reasoning_guard.pricing.published import find_published_tariff
from reasoning_guard.registry.facts import Prices
from reasoning_guard.registry.host_facts import Host
from reasoning_guard.registry.models import Layers, find_model, is_fine_tune, list_name_variants

_STANDARD_TIERS = (None, "default", "auto", "standard", "on_demand")


class PriceList:
    """The tariffs of calls to one model on one server. A look-up takes 0.2 ms, so each is kept."""

    def __init__(self, name: str, host: Host, layers: Layers, *, address: str) -> None:
        self._find = partial(find_tariff, name, host, layers, address=address)
        self._found: BoundedDict[tuple[str | None, str | None], Tariff | None] = BoundedDict(16)

    def get_tariff(self, *, served: str | None = None, tier: str | None = None) -> Tariff | None:
        try:
            return self._found[served, tier]
        except KeyError:
            return self._found.put((served, tier), self._find(served=served, tier=tier))


def find_tariff(
    name: str,
    host: Host,
    layers: Layers = (),
    *,
    address: str = "",
    served: str | None = None,
    tier: str | None = None,
) -> Tariff | None:
    """The rates for a call to `name` that the model `served` answered, or `None` if they are unknown."""
    tier = None if tier in _STANDARD_TIERS else "priority" if tier == "fast" else tier
    tariff = _find_listed_tariff(name, host, layers, address=address, served=served, tier=tier)
    if tariff is None:
        return None
    factor = host.price_factor
    if host.surcharge:
        released = find_model(name, layers, host).released
        factor *= host.surcharge.factor if released is None or released >= host.surcharge.released_from else 1
        tariff = tariff._replace(exact=tariff.exact and released is not None)
    return tariff.scale_rates(factor)


def _find_listed_tariff(
    name: str,
    host: Host,
    layers: Layers,
    *,
    address: str,
    tier: str | None,
    served: str | None = None,
    is_model_for_another: bool = False,
) -> Tariff | None:
    # A fine-tune has prices of its own, so nothing said of its base model applies.
    names = (name,) if is_fine_tune(name) else list_name_variants(name, host)
    tables = [layer[spelling] for layer in reversed(layers) for spelling in names if spelling in layer]
    if prices := next((table.prices for table in tables if table.prices), None):
        return _build_policy_tariff(prices, tier)
    if is_fine_tune(name):
        return find_published_tariff(name, host, address=address, tier=tier)
    like = next((table.like for table in tables if table.like), None)
    if served and is_fine_tune(served):
        like = served
    as_served = None
    if served and served not in names:
        as_served = _find_listed_tariff(served, host, layers, address=address, tier=tier)
    if like and like != name:
        rest = [{key: table for key, table in layer.items() if key == like or key not in names} for layer in layers]
        rest = [{key: table for key, table in layer.items() if table.like != like} for layer in rest]
        mapped = _find_listed_tariff(like, host, rest, address=address, tier=tier, is_model_for_another=True)
        fell_back = mapped and as_served and as_served.get_rates(0).output > mapped.get_rates(0).output
        return as_served._replace(exact=False) if fell_back and as_served else mapped
    if as_served:
        return as_served
    tariff = find_published_tariff(name, host, address=address, tier=tier, from_anywhere=is_model_for_another)
    another_answered = served and set(list_name_variants(served, host)).isdisjoint(names)
    return tariff._replace(exact=False) if tariff and another_answered else tariff


def _build_policy_tariff(prices: Prices, tier: str | None) -> Tariff:
    factor = prices.tiers.get(tier or "default", BATCH_FACTOR if tier == BATCH else 1.0) / 1e6
    cache_read = prices.input if prices.cache_read is None else prices.cache_read
    cache_write = prices.input if prices.cache_write is None else prices.cache_write

    def build_band(above: int, into: float, out: float) -> Rates:
        return Rates(above, prices.input * into, cache_read * into, cache_write * into, prices.output * out)

    bands = [build_band(-1, factor, factor)]
    if long := prices.long_context:
        bands.insert(0, build_band(long.above, factor * long.input, factor * long.output))
    return Tariff(tuple(bands), exact=tier in (None, BATCH, *prices.tiers))
