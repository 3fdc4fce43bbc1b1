"""`reasoning-guard probe`."""

from typing import Annotated, Literal

import typer
lazy import openai

from reasoning_guard.cli.output import (
    OPENAI_URL,
    AsJson,
    BaseUrl,
    PolicyPath,
    print_json,
    print_policies,
    print_table,
    sanitize_text,
)
lazy from reasoning_guard.cli.lab_options import confirm
lazy from reasoning_guard.policy.policy import Policy
lazy from reasoning_guard.pricing.rates import find_tariff
lazy from reasoning_guard.probe.checks import Probe
lazy from reasoning_guard.probe.endpoint import MIN_CAP, Endpoint
lazy from reasoning_guard.probe.tables import build_tables, find_disagreements, format_tables, format_value

_TIMEOUT_SECONDS = 300
"""A local server may have to load the model first."""


def probe_endpoint(
    model: Annotated[str, typer.Argument(help="The model's name on the server.")],
    base_url: BaseUrl = OPENAI_URL,
    api: Annotated[Literal["chat", "responses"], typer.Option(help="The API to call.")] = "chat",
    policy: PolicyPath = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The spending limit in input and output tokens.")] = 15_000,
    max_usd: Annotated[float | None, typer.Option(min=0, help="The spending limit in dollars.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Start without confirmation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure how a server handles caps and reasoning controls.

    It sends 20 to 40 billed requests with one short question, most with a cap of 16 tokens. The API key is read from
    OPENAI_API_KEY. It prints each fact with its evidence, the keys on which the registry and --policy disagree with it,
    and the [hosts.*] and [models.*] tables to paste into a policy. A fact without evidence is "unknown" and gets no
    key. Exits with 1 if it stops early.

    A request that could exceed the spending limit is not sent, and a stream that exceeds its cap is closed. A server
    that ignores caps, and also hides its reasoning or finishes closed streams, can bill up to three whole responses.

    A [hosts.*] table applies to both APIs and to every model at its address. Behind a gateway with several back ends,
    keep only the keys that they share.
    """
    loaded_policy = Policy.load(policy or {})
    with openai.OpenAI(base_url=base_url, timeout=_TIMEOUT_SECONDS) as client:
        probe = Probe(Endpoint(client, model, api, max_tokens), loaded_policy)
        _print_progress(_apply_spending_limit(probe, loaded_policy, max_usd))
        confirm(yes, as_json)
        probe.run_checks(_print_progress)
    (_print_json_result if as_json else _print_result)(probe)
    raise typer.Exit(1 if probe.stop_reason else 0)


def _print_progress(message: str) -> None:
    typer.echo(sanitize_text(message), err=True)


def _apply_spending_limit(probe: Probe, policy: Policy, max_usd: float | None) -> str:
    """Lower the endpoint's token limit to what `max_usd` buys at the highest rate, and describe the limit."""
    endpoint, host, price = probe.endpoint, probe.host, "The model has no known price."
    if tariff := find_tariff(endpoint.model, host, (policy.models, host.models), address=endpoint.address):
        rates = tariff.get_rates(0)
        token_usd = max(rates.input, rates.cache_write, rates.output) + rates.request / MIN_CAP
        if max_usd is not None and max_usd < endpoint.max_tokens * token_usd:
            endpoint.max_tokens = int(max_usd / token_usd)
        price = f"That costs at most ${endpoint.max_tokens * token_usd:.4f}."
    elif max_usd is not None:
        raise ValueError(
            f"--max-usd needs a price for {endpoint.model}. Use --max-tokens, or give `prices` in --policy."
        )
    message = f"Probing {endpoint.model} at {endpoint.address} with at most {endpoint.max_tokens:,} tokens. {price}"
    finishes_streams = host.finishes_closed_stream(endpoint.model)
    if finishes_streams or not host.cap_bounds_reasoning:
        message += " If this server ignores a cap, it bills that whole response, which can exceed the limit."
    return message


def _print_json_result(probe: Probe) -> None:
    result = {
        "findings": {name: finding._asdict() for name, finding in probe.findings.items()},
        "disagreements": [disagreement._asdict() for disagreement in find_disagreements(probe)],
        "policy": build_tables(probe),
        "toml": format_tables(probe),
        "requests": probe.endpoint.request_count,
        "spent_tokens": probe.endpoint.spent_tokens,
        "stop_reason": probe.stop_reason,
    }
    print_json(result)


def _print_result(probe: Probe) -> None:
    rows = [(name, _format_finding(value), evidence) for name, (value, evidence) in probe.findings.items()]
    print_table(["fact", "value", "evidence"], rows)
    rows = [
        (key, "unset" if expected is None else format_value(expected), format_value(found))
        for key, expected, found in find_disagreements(probe)
    ]
    if rows:
        print_table(["key", "registry and policy", "found"], rows, "Disagreements")
    print_policies([format_tables(probe)])
    typer.echo(f"{probe.endpoint.request_count} requests, {probe.endpoint.spent_tokens:,} tokens.")
    if probe.stop_reason:
        _print_progress(f"Stopped early: {probe.stop_reason}")


def _format_finding(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "(empty)"
    return "unknown" if value is None else "yes" if value is True else "no" if value is False else str(value)
