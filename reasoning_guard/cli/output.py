"""What the commands share: options, JSON and table output, and errors without a traceback."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any
lazy import sqlite3

import typer
from typer.core import TyperCommand
lazy from httpx2 import InvalidURL
lazy from openai import OpenAIError
lazy from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

lazy from reasoning_guard.lab.report.formats import ReportTable
lazy from reasoning_guard.stores.accounts import StoreDown

OPENAI_URL = "https://api.openai.com/v1"
STORE_HELP = "The store's URL, such as sqlite:///guard.db or redis://host:6379/0."

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PolicyPath = Annotated[
    Path | None, typer.Option("--policy", envvar="REASONING_GUARD_POLICY", help="The policy file, in TOML.")
]
StoreUrl = Annotated[str | None, typer.Option(envvar="REASONING_GUARD_STORE", metavar="URL", help=STORE_HELP)]
UsageLogPath = Annotated[
    Path | None, typer.Option(envvar="REASONING_GUARD_USAGE_LOG", help="Append one JSON line per call to this file.")
]
BaseUrl = Annotated[str, typer.Option(envvar="OPENAI_BASE_URL", metavar="URL", help="The server's base URL.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Command(TyperCommand):
    """A command that prints the message of any error that invalid input can cause, and exits with status 1."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.Exit, BrokenPipeError:  # first, since the next clause imports the SDK
            raise
        except (OSError, ValueError, OpenAIError, InvalidURL, StoreDown, sqlite3.Error) as error:
            if ctx.params.get("as_json"):
                print_json({"error": str(error)})
            else:
                typer.echo(f"error: {sanitize_text(error)}", err=True)
            raise typer.Exit(1) from None


def sanitize_text(value: object) -> str:
    """Return `value` as text with no terminal control characters. `None` is a dash."""
    return "-" if value is None else _CONTROL_CHARACTERS.sub("\ufffd", str(value))


def encode_json(value: object, indent: int | None = None) -> bytes:
    try:
        return to_json(value, indent=indent, inf_nan_mode="null")
    except PydanticSerializationError:  # text can be truncated inside a surrogate pair, which UTF-8 cannot encode
        return json.dumps(value, indent=indent, default=to_jsonable_python).encode()


def print_json(value: object) -> None:
    typer.echo(encode_json(value, indent=2).decode())


def print_table(columns: Sequence[str], rows: Iterable[Iterable[object]], title: str | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, title=title and Text(sanitize_text(title)), title_justify="left", pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(sanitize_text(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def print_report_table(table: ReportTable) -> None:
    if table.note:  # on its own line, since a title wraps at the table's width
        typer.echo(sanitize_text(f"{table.title}. {table.note}"))
    print_table(table.columns, table.rows, None if table.note else table.title)


def print_policies(blocks: Sequence[str]) -> None:
    for block in blocks:
        typer.echo(f"To paste into the policy:\n\n{sanitize_text(block)}\n")
