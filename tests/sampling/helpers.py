"""Scripted samples, and calls that select among them."""

import asyncio
import json
from itertools import chain, repeat

import pydantic
import pytest

from reasoning_guard.testing import Turn
from tests.rig import Rig
from tests.sampling.fake_reader import build_reader_turn, is_reader_request

REQUEST = {"model": "r-old", "input": "How many?"}
CHAT_REQUEST = {"model": "r-old", "messages": [{"role": "user", "content": "How many?"}]}
REFUSAL = Turn(refusal="I can't help with that.", thinking=9)

sync_and_async = pytest.mark.parametrize("is_async", [False, True])


class Order(pydantic.BaseModel):
    sku: str
    note: str = ""


def build_turn(sample):
    """`sample` is a `Turn`, text or a JSON value."""
    if isinstance(sample, Turn):
        return sample
    return Turn(text=sample if isinstance(sample, str) else json.dumps(sample), thinking=100)


def build_tool_call(name, /, **arguments):
    return Turn(tool_call=(name, json.dumps(arguments)), thinking=9)


def create_rig(*samples, reader=frozendict(), **rules):
    """The last sample repeats. The reader's calls consume no sample, and by default it finds no answer."""
    turns = map(build_turn, chain(samples, repeat(samples[-1])))
    return Rig(lambda sent: build_reader_turn(sent, reader) if is_reader_request(sent) else next(turns), **rules)


def run_vote(rig, is_async=False, **options):
    return _run_selection(rig, "vote", is_async, options)


def run_best_of(rig, is_async=False, **options):
    return _run_selection(rig, "best_of", is_async, options)


def vote_on_all(*samples, reader=frozendict(), **options):
    """Draw each of `samples` once, in order."""
    return run_vote(create_rig(*samples, reader=reader), n=len(samples), rule="fixed", **options)


def get_causes(call_report):
    return [change.cause for change in call_report.changes]


def _run_selection(rig, method, is_async, options):
    """`concurrency` is 1 by default, so that samples are drawn in the order of the script."""
    options = {**({} if "messages" in options else REQUEST), "concurrency": 1, **options}
    if is_async:
        return asyncio.run(getattr(rig.async_client(), method)(**options))
    return getattr(rig.client, method)(**options)
