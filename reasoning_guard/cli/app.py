"""Registers the commands. Their modules use `lazy import`, so that each command loads only what it runs."""

from collections.abc import MutableMapping
from functools import cached_property
from importlib import import_module
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from reasoning_guard.cli import batch
from reasoning_guard.cli.dashboard import dashboard
from reasoning_guard.cli.models import show_models
from reasoning_guard.cli.output import Command
from reasoning_guard.cli.policy import check_policy, explain_request
from reasoning_guard.cli.probe import probe_endpoint
from reasoning_guard.cli.report import report_usage
from reasoning_guard.cli.run import run_program
from reasoning_guard.cli.status import resume_store, show_status

app = typer.Typer(
    help="Inspect models, policies, stores and usage logs, and run programs, batches and experiments under the guard."
    "\n\nCOMMAND --help describes each command. The exit status is 1 for invalid input, and 2 for invalid usage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, such as a store's password
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)


class _LazyGroup(TyperGroup):
    """On first use, it takes its commands from the `app` of the module that has its name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.commands  # the instance attribute would shadow the property

    @cached_property
    def commands(self) -> MutableMapping[str, Any]:  # type: ignore[override]
        return typer.main.get_group(import_module(f"reasoning_guard.cli.{self.name}").app).commands


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(version("reasoning-guard"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("models", cls=Command)(show_models)
app.command("check", cls=Command)(check_policy)
app.command("explain", cls=Command)(explain_request)
app.command("probe", cls=Command)(probe_endpoint)
app.command("status", cls=Command)(show_status)
app.command("resume", cls=Command)(resume_store)
app.command("dashboard", cls=Command)(dashboard)
app.command("report", cls=Command)(report_usage)
app.command("run", cls=Command, context_settings={"allow_interspersed_args": False})(run_program)
app.add_typer(batch.app, name="batch")
for name, summary in (
    ("plan", "Estimate the accuracy of n samples, or a route's monthly cost. Calls no model."),
    ("lab", "Measure a task's accuracy and cost, and get a policy for it."),
):
    app.add_typer(typer.Typer(), name=name, help=summary, cls=_LazyGroup, no_args_is_help=True)
