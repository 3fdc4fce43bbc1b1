"""Rewrites the generated blocks of the docs from the code: `python -m tools.reference`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from reasoning_guard.policy.rules import (
    Budget,
    Candidate,
    CascadeStage,
    NamedBudget,
    Reader,
    Rules,
    Shadow,
    Vote,
)
from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds
from reasoning_guard.telemetry.metrics import TABLE
from tools import reasoning_table
from tools.causes import CHANGES, REFUSALS

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_EVIDENCE_LABELS = {"live": "Tested live", "replayed": "Tested on recordings", "read": "From documentation only"}


def format_table(columns: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [columns, *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    header, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return "".join([header, "|---" * len(columns) + "|\n", *body])


def format_code(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def list_literals(annotation: object) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [argument] if isinstance(argument, str) else list_literals(argument)


def format_keys(model: type[BaseModel]) -> str:
    def build_row(name: str, field: FieldInfo) -> tuple[str, str, str]:
        default = "required" if field.is_required() else format_code([json.dumps(field.default)])
        choices = [choice for choice in list_literals(field.annotation) if f"`{choice}`" not in field.description]
        values = f" Values: {format_code(choices)}." if choices and "effort" not in name else ""
        return f"`{name}`", "" if field.default in (None, (), {}) else default, field.description + values

    return format_table(["Key", "Default", "Meaning"], (build_row(*item) for item in model.model_fields.items()))


def format_servers() -> str:
    kinds = {name: kind.evidence for name, kind in load_server_kinds().items() if name != COMPATIBLE}
    return "".join(
        f"- {label}: {format_code(name for name in kinds if kinds[name] == evidence)}\n"
        for evidence, label in _EVIDENCE_LABELS.items()
    )


def format_metrics() -> str:
    def build_row(metric) -> tuple[str, ...]:
        name = metric.prometheus_name.removeprefix("reasoning_guard_")
        labels = f"{{{','.join(metric.labels)}}}" if metric.labels else ""
        kind = "" if metric.kind == "counter" else f"{metric.kind.title()}. "
        return f"`{name}{labels}`{'' if metric.per_route else '†'}", kind + metric.help

    return format_table(["Metric", "Meaning"], map(build_row, TABLE))


def format_causes(meanings: Mapping[str, str]) -> str:
    return format_table(["Cause", "Meaning"], ((f"`{cause}`", meaning) for cause, meaning in meanings.items()))


GENERATORS: dict[str, Callable[[], str]] = {
    **{
        model.__name__: partial(format_keys, model)
        for model in (Rules, Budget, NamedBudget, Vote, Reader, CascadeStage, Shadow, Candidate)
    },
    "servers": format_servers,
    "reasoning": lambda: format_table(reasoning_table.COLUMNS, reasoning_table.generate_rows()),
    "metrics": format_metrics,
    "changes": partial(format_causes, CHANGES),
    "refusals": partial(format_causes, REFUSALS),
}


def regenerate_blocks(page: Path) -> str:
    return _BLOCK.sub(lambda block: block[1] + GENERATORS[block[2]]() + block[3], page.read_text("utf-8"))


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        if (text := regenerate_blocks(page)) != page.read_text("utf-8"):
            page.write_text(text, "utf-8")
