"""Finds a model's facts: the bundled family first, then each layer of the user's on top."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
lazy import tomllib

from reasoning_guard.registry.facts import Model, ModelFacts
from reasoning_guard.registry.host_facts import Host
from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds

_SNAPSHOT = re.compile(r"-\d{4}-\d{2}-\d{2}$")
_HOST_SNAPSHOT = re.compile(r"(@.*|-20\d{6})$")  # Vertex's form, then Anthropic's and OpenRouter's
_FINE_TUNE = re.compile(r"ft:([^:]+):.*|(.+)\.ft-.+")  # OpenAI's form, then Azure's


def is_fine_tune(name: str) -> bool:
    return _FINE_TUNE.fullmatch(name) is not None


def list_base_names(name: str) -> tuple[str, ...]:
    """Return `name`, the base model of a fine-tune, and that without its snapshot date."""
    tuned = _FINE_TUNE.fullmatch(name)
    base = (tuned[1] or tuned[2]) if tuned else name
    return tuple(dict.fromkeys((name, base, _SNAPSHOT.sub("", base))))


def list_vendor_names(name: str, host: Host) -> tuple[str, ...]:
    """Return the vendor's possible names for it, likeliest first. A colon precedes a size or a host's variant."""
    bare = name.lower().rpartition("/")[2]
    if is_fine_tune(bare):
        return (bare,)
    while prefix := next((prefix for prefix in host.model_prefixes if bare.startswith(prefix.lower())), None):
        bare = bare[len(prefix) :]
    while suffix := next((suffix for suffix in host.model_suffixes if bare.endswith(suffix.lower())), None):
        bare = bare[: -len(suffix)]
    return tuple(dict.fromkeys((bare.replace(":", "-"), bare.partition(":")[0])))


def list_name_variants(name: str, host: Host) -> tuple[str, ...]:
    """Return every name under which to look up `name`, most specific first."""
    names = (name, *list_vendor_names(name, host))
    return tuple(dict.fromkeys(variant for alias in names for variant in list_base_names(alias)))


Layers = Sequence[Mapping[str, ModelFacts]]

UNKNOWN = Model.model_construct()

_FILES = ("models.toml", "open_models.toml", "closed_models.toml")
_REFUSALS = ("refuses", "refuses_while_reasoning", "refuses_with_effort")


@cache
def load_families() -> dict[str, Model]:
    tables = [tomllib.loads(files(__package__).joinpath(file).read_text("utf-8")) for file in _FILES]
    return {name: Model.model_validate({**row, "family": name}) for rows in tables for name, row in rows.items()}


@cache
def load_model_ids() -> dict[str, Model]:
    return {id_: model for name, model in load_families().items() for id_ in (name, *model.ids)}


def find_model(name: str, layers: Layers = (), host: Host | None = None) -> Model:
    """Return the facts for the model that `host` calls `name`, or `UNKNOWN`."""
    names = list_name_variants(name, host or load_server_kinds()[COMPATIBLE])
    # Not part of `list_name_variants`, which also selects the price: such a snapshot can have its own.
    names += tuple(_HOST_SNAPSHOT.sub("", variant) for variant in names if _HOST_SNAPSHOT.search(variant))
    model = _find_bundled_model(name, names)
    general_first = dict.fromkeys((model.family or name, *reversed(names)))
    for layer in layers:
        for facts in (layer[variant] for variant in general_first if variant in layer):
            if facts.like is not None:
                # Without this name's own entries, so that a chain of `like` always ends.
                rest = [{k: v for k, v in other.items() if k not in general_first} for other in layers]
                model = find_model(facts.like, rest, host)
            model = _merge_facts(model, facts)
    return model


def is_name_for(model: str, name: str, host: Host, shared: Mapping[str, ModelFacts]) -> bool:
    """Whether `name` is how `host` must be asked for `model`: its name for it, or a deployment of it."""
    # Elsewhere a shared `like` only inherits facts, and names a different model.
    tables = {**shared, **host.models} if host.names_deployments else dict(host.models)
    names = [name, *list_vendor_names(name, host)[:1]]
    while (facts := tables.pop(name, None)) and facts.like:
        name = facts.like
        names += list_base_names(name)
    return model in names


def _find_bundled_model(name: str, names: Sequence[str]) -> Model:
    for variant in names:
        if model := load_model_ids().get(variant) or _find_by_pattern(variant):
            is_exact = variant in list_base_names(name) and variant in load_model_ids()
            return model if is_exact else _mark_unverified(model)
    return UNKNOWN


def _find_by_pattern(name: str) -> Model | None:
    # The prefix test avoids compiling the patterns of other vendors.
    candidates = ((p, model) for model in load_families().values() for p in model.patterns if p[:3] == name[:3])
    matching = [(pattern, model) for pattern, model in candidates if fnmatchcase(name, pattern)]
    return max(matching, key=lambda match: len(match[0]))[1] if matching else None


def _mark_unverified(model: Model) -> Model:
    """A host that renames a model may also translate its requests, so the vendor's facts cause no refusal."""
    stated = [parameter for key in _REFUSALS for parameter in getattr(model, key)]
    refuses = tuple(parameter for parameter in model.refuses if parameter != "max_tokens")
    return model.model_copy(update={"weak": (*ModelFacts.model_fields, *stated), "refuses": refuses, "shutdown": None})


def _merge_facts(model: Model, facts: ModelFacts) -> Model:
    """Return `model` overridden by `facts`, which count as verified."""
    explicit = facts.get_explicit_fields()
    if "efforts" in explicit:
        explicit = {"chat_efforts": None, "reasoning": bool(facts.efforts), **explicit}
    stated = {parameter for key in _REFUSALS for parameter in getattr(facts, key)}
    for key in _REFUSALS:
        explicit.setdefault(key, tuple(parameter for parameter in getattr(model, key) if parameter not in stated))
    weak = tuple(fact for fact in model.weak if fact.partition(".")[0] not in {*explicit, *stated})
    return model.model_copy(update={**explicit, "weak": weak})
