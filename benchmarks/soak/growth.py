"""What must stay flat once the guard's bounded tables are full."""

import ctypes
import gc
import json
import os
import sqlite3
import sys
import threading
from contextlib import closing

import pydantic_core

from benchmarks.soak.rig import IDLE_CONNECTIONS

SLACK = {
    "objects": 3000,
    "heap KB": 4000,
    "threads": 0,
    "descriptors": 2 * IDLE_CONNECTIONS,
    "rows": 4,
    "store KB": 40,
}
"""For a whole run of any length, so a longer one finds a smaller leak. The quota's window takes minutes to fill."""
JOB_KB = 2
POOLS = ("AnyIO worker", "asyncio_")
"""The loop's own bounded pools, which keep as many idle threads as their busiest moment needed."""


def sizes(store):
    with closing(sqlite3.connect(store)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()]
        rows = sum(db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)
        pages, free, size = (
            db.execute(f"PRAGMA {n}").fetchone()[0] for n in ("page_count", "freelist_count", "page_size")
        )
    _level_caches()
    gc.collect()
    return {
        "objects": sys.getallocatedblocks(),
        "heap KB": _heap_bytes() // 1024,
        "threads": sum(not thread.name.startswith(POOLS) for thread in threading.enumerate()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "rows": rows,
        "store KB": (pages - free) * size // 1024,
    }


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def _heap_bytes():
    """In use, by glibc's count: large objects, and SQLite. Resident memory would also show what has been freed."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    fields = mallinfo().fields
    mapped, allocated = fields[4], fields[7]
    return mapped + allocated


def _level_caches():
    """Each keeps thousands of strings alive, and takes longer to fill than a run lasts."""
    pydantic_core.from_json(json.dumps([f"filler {number}" for number in range(100_000)]))
    sys._clear_internal_caches()


def leaks(grown, jobs):
    allowed = {"rows": jobs, "store KB": jobs * JOB_KB}
    return {name: amount for name, amount in grown.items() if amount > SLACK[name] + allowed.get(name, 0)}
