"""Runs a program's tool loop once for each case in the JSON file `argv[1]`, and writes the results to `argv[2]`."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

PARAMETERS = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
FUNCTION = {"name": "read_page", "description": "Returns a page of the report.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]


def read_page(page: int) -> str:
    """Returns a page of the report."""
    return f"This is page {page}."


def run_tool(arguments):
    return read_page(**json.loads(arguments))


def run_cases(run_loop):
    """`run_loop` is async, asks each of `case.questions` in one conversation, and returns the last answer."""

    async def run_case(case):
        try:
            return {"answer": await run_loop(SimpleNamespace(**case))}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    async def run_all():
        return [await run_case(case) for case in json.loads(Path(sys.argv[1]).read_text())]

    Path(sys.argv[2]).write_text(json.dumps(asyncio.run(run_all())))
