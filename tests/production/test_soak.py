"""A short run of each path of the soak benchmark, and proof that it sees a leak."""

import os
import platform
import sqlite3
import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from benchmarks.soak.counts import mismatches
from benchmarks.soak.growth import SLACK
from benchmarks.soak.models import served
from benchmarks.soak.paths import PATHS, mixed
from benchmarks.soak.rig import Rig
from benchmarks.soak.running import settle, soak

pytestmark = [
    pytest.mark.timing,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads /proc and the heap of glibc"),
]

STEPS = 48
FILL_SLOWLY = ("routes", "open-socket")
"""Their bounded tables are still growing at the end of a short run."""


@pytest.fixture(scope="module")
def models():
    with served("openai") as openai, served("llama.cpp") as llama:
        yield {"openai": openai, "llama.cpp": llama}


@pytest.mark.parametrize("name", [name for name in PATHS if name not in FILL_SLOWLY])
def test_counts_are_exact_and_nothing_grows(name, models):
    path = replace(PATHS[name], steps=STEPS, warm_up=1)
    result = soak(path, models[path.dialect], rounds=1)
    assert (result.mismatches, result.leaks) == ({}, {})


@pytest.mark.parametrize("name", FILL_SLOWLY)
def test_counts_are_exact(name, models):
    with Rig(PATHS[name], models["openai"], tenants=STEPS) as rig:
        rig.run(STEPS)
        assert settle(lambda: mismatches(rig), rig) == {}


def test_each_kind_of_leak_and_a_lost_call_are_seen(models, monkeypatch):
    monkeypatch.setattr("benchmarks.soak.running.MOST_RESTS", 1)
    kept, ended = [], threading.Event()

    async def leak(caller):
        await mixed(caller)
        caller.seen["completed"] += 1
        kept.append([bytes(200_000), *([] for _ in range(1000))])
        threading.Thread(target=ended.wait).start()
        stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        with closing(sqlite3.connect(caller.folder / "guard.db")) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS leaked (data)")
            db.execute("INSERT INTO leaked VALUES (zeroblob(4000))")

    with ExitStack() as stack:
        stack.callback(ended.set)
        result = soak(replace(PATHS["calls"], step=leak, steps=STEPS, warm_up=1), models["openai"], rounds=1)
    assert result.leaks.keys() == SLACK.keys()
    assert result.mismatches.keys() >= {"calls_total", "spans", "log lines"}
