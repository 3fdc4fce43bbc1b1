"""`reasoning-guard models`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, get_args

import typer
lazy from genai_prices.data_snapshot import get_snapshot
lazy from openai.types.shared import AllModels

from reasoning_guard.cli.output import AsJson, PolicyPath, print_json, print_table
lazy from reasoning_guard.policy.error_messages import suggest_choices
lazy from reasoning_guard.policy.policy import Policy
lazy from reasoning_guard.pricing.rates import find_tariff
lazy from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds
lazy from reasoning_guard.registry.models import UNKNOWN, find_model, list_vendor_names, load_families, load_model_ids

_COVERED_NAME = re.compile(r"gpt-|o\d|claude|gemini|deepseek|qwen|qwq|kimi|moonshot|glm")
_SUMMARY_KEYS = ("model", "efforts", "default_effort", "max_output_tokens", "usd_per_million", "shutdown")


def show_models(
    name: Annotated[str | None, typer.Argument(help="A model id. Without it, every model family is listed.")] = None,
    missing: Annotated[
        bool,
        typer.Option(
            "--missing",
            help="List the OpenAI, Claude, Gemini, DeepSeek, Qwen, Kimi and GLM ids that the SDK or genai-prices knows "
            "and the registry lacks.",
        ),
    ] = False,
    policy: PolicyPath = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's efforts, limits, price and sources."""
    loaded_policy = Policy.load(policy or {})
    result: Any
    if missing:
        result = _find_missing_ids(loaded_policy)
        columns, rows = ["missing id", "known to"], result.items()
    elif name:
        result = _describe_model(name, loaded_policy)
        columns, rows = ["fact", "value"], result.items()
    else:
        result = [_describe_model(family, loaded_policy) for family in (*load_families(), *loaded_policy.models)]
        columns, rows = list(_SUMMARY_KEYS), [map(facts.get, _SUMMARY_KEYS) for facts in result]
    if as_json:
        print_json(result)
    else:
        print_table(columns, [map(_format_cell, row) for row in rows])


def _describe_model(name: str, policy: Policy) -> dict[str, Any]:
    model = find_model(name, [policy.models])
    if model is UNKNOWN:
        hint = suggest_choices(name, [*load_model_ids(), *policy.models])
        raise ValueError(f"{name!r} is not in the registry, so its requests are not validated. {hint}")
    facts = {"model": name, **model.model_dump(mode="json", exclude_defaults=True, exclude={"prices"})}
    facts["usd_per_million"] = None
    if tariff := find_tariff(name, load_server_kinds()[COMPATIBLE], [policy.models]):
        rates = tariff.get_rates(0)
        facts["usd_per_million"] = {k: round(getattr(rates, k) * 1e6, 6) for k in ("input", "cache_read", "output")}
    return facts


def _find_missing_ids(policy: Policy) -> dict[str, list[str]]:
    sources = {"openai": set(_list_literals(AllModels)), "genai-prices": set(_list_priced_ids())}
    missing_ids = sorted(id_ for id_ in set().union(*sources.values()) if find_model(id_, [policy.models]) is UNKNOWN)
    return {id_: [source for source, ids in sources.items() if id_ in ids] for id_ in missing_ids}


def _list_priced_ids() -> Iterator[str]:
    """Yield the maker's name for each model of a covered maker, whichever provider sells it."""
    for provider in get_snapshot().providers:
        for model in provider.models:
            if "ft:" in model.id or ".ft-" in model.id:
                continue  # the prefix of a fine-tuned model's name
            # "regional." is genai-prices' placeholder for any Bedrock region.
            name = list_vendor_names(model.id.removeprefix("regional."), load_server_kinds()[COMPATIBLE])[-1]
            if provider.id == "openai" or _COVERED_NAME.match(name):
                yield name


def _list_literals(annotation: object) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [argument] if isinstance(argument, str) else _list_literals(argument)


def _format_cell(value: object) -> object:
    if isinstance(value, dict):
        return ", ".join(f"{key} {amount:g}" for key, amount in value.items())
    return ", ".join(value) if isinstance(value, list) else value
