"""`reasoning-guard batch`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from reasoning_guard.cli.output import (
    OPENAI_URL,
    AsJson,
    BaseUrl,
    Command,
    PolicyPath,
    StoreUrl,
    UsageLogPath,
    encode_json,
    print_json,
    sanitize_text,
)
lazy from reasoning_guard.batches.results import Batch
lazy from reasoning_guard.batches.validation import preview_batch
lazy from reasoning_guard.client.batch_schema import find_schema_error
lazy from reasoning_guard.client.batches import settle_batches
lazy from reasoning_guard.client.clients import GuardedClient
lazy from reasoning_guard.guard.preview import Previewer
lazy from reasoning_guard.private_files import create_private_file
lazy from reasoning_guard.stores.status import read_status

_EXIT_STILL_RUNNING = 75  # EX_TEMPFAIL in sysexits.h

InputFile = Annotated[Path, typer.Argument(help="The requests, as JSON Lines in the Batch API's input format.")]
Route = Annotated[str | None, typer.Option(help="The route of all lines. By default, the route that they match.")]


class _RunByDefaultGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_command = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if has_command else ["run", *args])


app = typer.Typer(cls=_RunByDefaultGroup, help="Validate and run requests on the Batch API.", no_args_is_help=True)


@app.command("check", cls=Command)
def check_batch(
    file: InputFile,
    route: Route = None,
    policy: PolicyPath = None,
    store: StoreUrl = None,
    base_url: BaseUrl = OPENAI_URL,
    as_json: AsJson = False,
) -> None:
    """List the invalid lines, and the maximum cost of the others.

    Nothing is sent. Exits with 1 if any line is invalid.
    """
    read_status(store)  # raises for an unreachable store, which the preview would treat as empty
    preview = preview_batch(Previewer(policy, base_url=base_url, store=store), file, find_schema_error, route=route)
    if not preview.lines:
        raise ValueError(f"{file} has no lines.")
    if as_json:
        totals = {name: getattr(preview, name) for name in ("lines", "changes", "max_cost_usd", "unpriced_lines")}
        print_json({**totals, "problems": [problem._asdict() for problem in preview.problems]})
    else:
        for problem in preview.problems:
            typer.echo(sanitize_text(problem))
        typer.echo(f"{preview.lines:,} lines, {len(preview.problems):,} of them invalid.")
        _print_line_counts(preview.changes)
        unpriced = f", and {preview.unpriced_lines:,} have no price" if preview.unpriced_lines else ""
        typer.echo(f"Without retries, the valid lines cost at most ${preview.max_cost_usd:,.2f}{unpriced}.")
    raise typer.Exit(1 if preview.problems else 0)


@app.command("run", cls=Command)
def run_batch(
    file: InputFile,
    directory: Annotated[
        Path | None, typer.Option("--folder", help="The batch directory. By default, FILE with the suffix .batch.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="With --no-wait, exit with 75 until the batch is done.")] = True,
    poll_seconds: Annotated[float, typer.Option(min=0, max=86_400, help="The polling interval.")] = 60,
    route: Route = None,
    policy: PolicyPath = None,
    store: StoreUrl = None,
    usage_log: UsageLogPath = None,
    base_url: BaseUrl = OPENAI_URL,
) -> None:
    """Run or resume a batch, and write results.jsonl in its directory.

    The word "run" is optional. The API key is read from OPENAI_API_KEY. A resumed batch keeps its route. Only the
    owner can read results.jsonl. Exits with 1 if any line has an error.
    """
    client = GuardedClient(base_url=base_url, policy=policy, store=store, usage_log=usage_log)
    batch = (client if route is None else client.route(route)).run_batch(
        file,
        folder=directory or file.with_suffix(".batch"),
        wait=wait,
        poll_seconds=poll_seconds,
        on_progress=lambda progress: typer.echo(str(progress), err=True),
    )
    if not batch.done:
        raise typer.Exit(_EXIT_STILL_RUNNING)
    error_counts = _write_results(batch, path := batch.folder / "results.jsonl")
    line_count = len(batch.results)
    cost = "an unknown cost" if batch.cost_usd is None else f"${batch.cost_usd:,.4f}"
    typer.echo(
        sanitize_text(f"{line_count - error_counts.total():,} of {line_count:,} lines answered, at {cost}: {path}")
    )
    _print_line_counts(error_counts)
    raise typer.Exit(1 if error_counts else 0)


@app.command("settle", cls=Command)
def settle_budgets(policy: PolicyPath = None, store: StoreUrl = None, base_url: BaseUrl = OPENAI_URL) -> None:
    """Charge budgets for batches that ended and were never collected.

    This releases their reservations. The API key is read from OPENAI_API_KEY.
    """
    read_status(store)  # raises for an unreachable store, which would seem to hold no batch
    charges = settle_batches(GuardedClient(base_url=base_url, policy=policy, store=store))
    for batch_id, cost_usd in charges.items():
        typer.echo(sanitize_text(f"{batch_id}: ${cost_usd:,.4f}"))
    typer.echo(f"Batches settled: {len(charges):,}")


def _print_line_counts(counts: Counter[Any]) -> None:
    for cause, line_count in counts.most_common():
        typer.echo(sanitize_text(f"{cause}: {line_count:,} lines"))


def _write_results(batch: Batch, path: Path) -> Counter[str]:
    """Write the API's output format, in input order and with each line's report. Return the count of each error."""
    error_counts: Counter[str] = Counter()
    partial_path = create_private_file(path.with_suffix(".part"))
    with partial_path.open("wb") as file:
        for result in batch.results:
            request_id = result.report.request_id if result.report else None
            response = result.body and {"status_code": 200, "request_id": request_id, "body": result.body}
            line = {"custom_id": result.custom_id, "response": response, "error": result.error, "report": result.report}
            file.write(encode_json(line) + b"\n")
            if result.error:
                error_counts[result.error.code] += 1
    partial_path.replace(path)
    return error_counts
