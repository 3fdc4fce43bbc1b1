"""What the lab's commands share: their options, the prompt before spending, and the progress bar."""

import json
import logging
import runpy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

from reasoning_guard import lab
from reasoning_guard.cli.output import Command
lazy from reasoning_guard.lab.run.grader import Scorer

Directory = Annotated[Path, typer.Argument(help="The run's directory.")]
Field = Annotated[str | None, typer.Option(help="The field of a JSON response that holds the answer.")]
Ignore = Annotated[list[str] | None, typer.Option(help="Fields that need not agree: a,b.c, or once for each.")]
Choices = Annotated[list[str] | None, typer.Option(help="The labels to pick from: a,b,c, or once for each.")]
ScorerName = Annotated[
    str | None, typer.Option("--scorer", help="file.py:function, which takes (text, question) and returns a bool.")
]
Reference = Annotated[
    str | None, typer.Option(help="A trusted setting to compare the others with, in place of known answers.")
]
MaxUsd = Annotated[
    float | None, typer.Option(help="The spend limit in dollars, including earlier runs in the directory.")
]
MaxTokens = Annotated[int | None, typer.Option(help="The spend limit in output tokens, for a model with no price.")]
Concurrency = Annotated[int, typer.Option(help="The maximum number of concurrent calls.")]
BaseUrl = Annotated[str | None, typer.Option(envvar="OPENAI_BASE_URL", help="The server.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Start without asking.")]

QuestionColumns = Annotated[
    list[str] | None, typer.Option(help="The column of the questions. Repeat it to join several.")
]
AnswerColumns = Annotated[
    list[str] | None, typer.Option(help="The column of the known answers. Several make a record.")
]
Template = Annotated[str | None, typer.Option(help="The question's text, with columns in braces: {subject}.")]
Sheet = Annotated[str | None, typer.Option(help="The workbook's sheet, if several have the columns.")]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, if it is not detected.")]
Decimal = Annotated[
    Literal["point", "comma"] | None, typer.Option(help="The decimal mark, if the file leaves it open.")
]
Dates = Annotated[Literal["dmy", "mdy"] | None, typer.Option(help="Day or month first, if the file leaves it open.")]
AsWritten = Annotated[bool, typer.Option("--as-written", help="Take the known answers verbatim.")]


class EachOptionOnce(Command):
    """Rejects a repeated single-value option, whose last value would otherwise win silently."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple and not getattr(option, "is_flag", False):
                ctx.fail(f"{option.opts[0]} was given more than once.")
        return super().parse_args(ctx, args)


def parse_list(choices: list[str] | None) -> list[str] | None:
    """Given once, it is a list. Given several times, a label may hold a comma."""
    if choices is None or len(choices) > 1:
        return choices
    return [label.strip() for label in choices[0].split(",") if label.strip()]


def parse_json_object(text: str, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise lab.LabError(f"{option} takes a JSON object, and this is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise lab.LabError(f"{option} takes a JSON object, in braces.")
    return value


def load_scorer(name: str | None) -> Scorer | None:
    if name is None:
        return None
    path, _, function = name.rpartition(":")
    scorer: Scorer | None = runpy.run_path(path).get(function) if Path(path).is_file() else None
    if not callable(scorer):
        raise lab.LabError(f"--scorer takes file.py:function, and there is no {name!r}.")
    return scorer


def confirm(yes: bool, as_json: bool) -> None:
    if yes:
        return
    if as_json:
        raise lab.LabError("--json cannot ask before it spends. Pass --yes.")
    typer.confirm("Start?", abort=True)


@contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    logging.disable(logging.WARNING)  # the guard's notices would be about the lab's own routes
    try:
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            task = bar.add_task("Sampling")
            yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        logging.disable(logging.NOTSET)
