"""Lets one `async def` serve both clients. On the sync client it never really waits."""

import inspect
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any


@dataclass
class Caller:
    """One thread or task. It lasts for the whole run."""

    client: Any
    folder: Path
    luck: Random
    number: int = 0
    """Of the step in hand, counted over all callers."""
    seen: Counter = field(default_factory=Counter)
    """The calls that it made, by how it saw them end."""
    socket: Any = None


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def each(stream):
    if hasattr(stream, "__aiter__"):
        return [item async for item in stream]
    return list(stream)


def without_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise RuntimeError("A step waited on the sync client.")
