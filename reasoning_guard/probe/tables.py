"""Turns a probe's findings into policy tables, and compares them with the registry. An unknown fact gets no key."""

import json
from typing import Any, NamedTuple

from reasoning_guard.apis import CHAT
from reasoning_guard.apis.controls import EFFORT
from reasoning_guard.apis.wire import Json
from reasoning_guard.probe.checks import Probe
from reasoning_guard.registry.hosts import COMPATIBLE


class Disagreement(NamedTuple):
    key: str
    expected: Any
    found: Any


def build_tables(probe: Probe) -> dict[str, dict[str, Json]]:
    """Return a policy with one `hosts` table and one `models` table."""
    endpoint, found = probe.endpoint, {name: finding.value for name, finding in probe.findings.items()}
    cap_names, switches = found["cap_names"] or [], found["off_switches"]
    effort_levels, efforts = _derive_effort_facts(probe, found)
    if switches == [] and "none" not in found["efforts"]:
        switches = None  # a fact of this model, which need not hold for the server's others
    host = {
        "like": None if found["server"] == COMPATIBLE else found["server"],
        "cap_name": cap_names[0] if len(cap_names) == 1 and endpoint.api is CHAT else None,
        "default_cap": found["default_cap"],
        "effort_levels": effort_levels,
        "thinking_switches": switches,
        "thinking_budget": "" if found["budget_field"] is False else found["budget_field"],
        "hides_thinking": found["reasoning_is_shown"] is False or None,
        "continues": found["continues"],
        **probe.host_facts,
    }
    model = {
        "reasoning": found["reasons"],
        "chat_efforts" if endpoint.api is CHAT and probe.model.efforts else "efforts": efforts,
        "default_effort": "none" if found["reasons_by_default"] is False else None,
        "context_window": found["context_window"],
    }
    return {
        "hosts": {endpoint.address: {key: value for key, value in host.items() if value is not None}},
        "models": {endpoint.model: {key: value for key, value in model.items() if value is not None}},
    }


def _derive_effort_facts(probe: Probe, found: Json) -> tuple[str | None, list[str] | None]:
    """Return the host's `effort_levels` and the model's `efforts`."""
    has_levels, switches, level_mode = (
        found["levels_are_acted_on"],
        found["off_switches"] or (),
        probe.host.effort_levels,
    )
    if not found["reasons"] or found["efforts"] is None:
        return None, None
    # The guard uses a switch only on a model that lists `none`.
    efforts = list(dict.fromkeys([*(["none"] if switches else []), *found["efforts"]]))
    if has_levels is None:
        return None, efforts if level_mode == "server" else None  # under `template`, `efforts` claims that levels work
    if has_levels or not efforts:
        return "server" if has_levels and level_mode == "ignored" else None, efforts
    # Under `ignored` the guard does not rely on the effort `none` either.
    may_obey_none = EFFORT in switches or (found["off_switches"] is None and level_mode != "ignored")
    return "template" if may_obey_none and not probe.model.efforts else "ignored", None


def find_disagreements(probe: Probe) -> list[Disagreement]:
    """Return the keys whose value differs from what the guard assumes without the tables."""
    tables, host, model = build_tables(probe), probe.host, probe.model
    found = tables["hosts"][probe.endpoint.address] | tables["models"][probe.endpoint.model]
    expected = host.model_dump(mode="json") | model.model_dump(mode="json", exclude_none=True)
    expected |= {"like": host.kind, "thinking_budget": host.thinking_budget or ""}
    expected["chat_efforts"] = list(model.get_efforts("chat") or ())
    expected["context_window"] = host.context_window or model.context_window or found.get("context_window")
    if "max_tokens" in model.refuses:
        expected["cap_name"] = "max_completion_tokens"
    if found.get("thinking_switches", [])[:1] == expected["thinking_switches"][:1]:  # the guard starts with the first
        expected.pop("thinking_switches")
    return [
        Disagreement(key, expected[key], value) for key, value in found.items() if expected.get(key, value) != value
    ]


def format_tables(probe: Probe) -> str:
    lines = [f"# Measured on {probe.endpoint.api.title}. A hosts table applies to every model at its address."]
    for section, tables in build_tables(probe).items():
        ((name, table),) = tables.items()
        lines += [f"[{section}.{format_value(name)}]", *(f"{key} = {format_value(table[key])}" for key in table), ""]
    return "\n".join(lines).rstrip()


def format_value(value: object) -> str:
    """Return `value` in TOML."""
    if isinstance(value, dict) and value:
        pairs = (f"{format_value(key) if '.' in key else key} = {format_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)
