"""`reasoning-guard status` and `reasoning-guard resume`."""

from typing import Annotated, Any

import typer

from reasoning_guard.cli.output import (
    STORE_HELP,
    AsJson,
    PolicyPath,
    print_json,
    print_policies,
    print_report_table,
    print_table,
    sanitize_text,
)
lazy from reasoning_guard.history import recommend_cap, summarize
lazy from reasoning_guard.lab.report.usage_shadows import build_shadow_policies, build_shadow_table
lazy from reasoning_guard.policy.policy import Policy
lazy from reasoning_guard.shadows.findings import read_findings
lazy from reasoning_guard.stores.status import Status, read_status, resume_budgets
lazy from reasoning_guard.stores.urls import redact_url

_MAX_ROWS = 8

StoreArgument = Annotated[str, typer.Argument(envvar="REASONING_GUARD_STORE", help=STORE_HELP)]


def show_status(
    store: StoreArgument,
    policy: PolicyPath = None,
    show_all: Annotated[bool, typer.Option("--all", help=f"Show all rows, not {_MAX_ROWS} per table.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a store's recommended caps, budgets and shadows.

    With --policy, the caps use its headroom_factor, and only its shadows are shown. In JSON, which has all rows,
    "floor" is the recommended cap, "replies" counts responses and "cut" counts truncated ones.
    """
    loaded_policy, status = Policy.load(policy or {}), read_status(store)
    findings = [
        f for f in read_findings(status.documents) if not policy or loaded_policy.resolve_route(f.route).rules.shadow
    ]
    caps: list[dict[str, Any]] = [
        {
            **key._asdict(),
            "replies": (summary := summarize(lengths)).count,
            "cut": sum(length < 0 for length in lengths),
            "p95": summary.p95 if summary.finished else None,
            "floor": recommend_cap(summary, loaded_policy.resolve_route(key.route).rules.headroom_factor),
        }
        for key, lengths in status.histories.items()
    ]
    if as_json:
        print_json(
            {
                "store": redact_url(store),
                "floors": caps,
                "budgets": status.budgets,
                "lost_usd": status.lost_usd,
                "has_unknown_loss": status.has_unknown_loss,
                "shadows": findings,
                "shadow_policies": build_shadow_policies(findings),
            }
        )
        return

    def print_section(title: str, columns: list[str], rows: list[Any]) -> None:
        if not rows:
            typer.echo(sanitize_text(f"{title}: none."))
        elif show_all or len(rows) <= _MAX_ROWS:
            print_table(columns, rows, title)
        else:
            print_table(columns, rows[:_MAX_ROWS], f"{title}: the top {_MAX_ROWS} of {len(rows):,} (see --all)")

    print_section(
        f"Recommended caps in {redact_url(store)}",
        ["host", "route", "model", "effort", "responses", "truncated", "p95", "recommended cap"],
        [row.values() for row in sorted(caps, key=lambda row: -row["replies"])],
    )
    # A budget's own account comes first, then its tag's accounts by the fraction spent.
    budgets = sorted(status.budgets, key=lambda b: (b.key is not None, -b.spent_usd / max(b.limit_usd, 1e-9)))
    print_section(
        "Budgets used in the current period",
        ["budget", "account", "period", "spent", "reserved", "limit"],
        [
            (b.name, b.key, b.period, f"${b.spent_usd:.4f}", f"${b.reserved_usd:.4f}", f"${b.limit_usd:g}")
            for b in budgets
        ],
    )
    if loss := _describe_loss(status):
        typer.echo(f"{loss} It counts against every account until you run `reasoning-guard resume`.")
    if findings:
        print_report_table(build_shadow_table(findings))
        print_policies(build_shadow_policies(findings))


def resume_store(store: StoreArgument) -> None:
    """Unblock budgets after a store has lost data.

    Spend that no worker could restore counts against every account. This stops counting it.
    """
    loss = _describe_loss(resume_budgets(store))
    typer.echo(f"{loss} It no longer counts against any account." if loss else "The store records no lost spend.")


def _describe_loss(status: Status) -> str | None:
    if status.has_unknown_loss:
        return "The store lost an unknown amount of spend."
    amounts = ", ".join(f"${usd:.4f} of {sanitize_text(name)}" for name, usd in status.lost_usd.items())
    return f"The store lost spend that no worker could restore: {amounts}." if amounts else None
