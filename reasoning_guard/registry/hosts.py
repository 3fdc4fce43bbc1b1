"""Finds a server's facts: its kind from the bundled table, then the user's table on top."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit
lazy import tomllib

from reasoning_guard.registry.host_facts import ADDITIVE_KEYS, Host, HostFacts

COMPATIBLE = "compatible"
"""The kind of a server that is not recognised, and the dialect that all the others add to."""


@cache
def load_server_kinds() -> dict[str, Host]:
    rows = tomllib.loads(files(__package__).joinpath("hosts.toml").read_text("utf-8"))
    hosts = {name: Host.model_validate({**row, "kind": name}) for name, row in rows.items()}
    return {name: host if name == COMPATIBLE else _merge_facts(hosts[COMPATIBLE], host) for name, host in hosts.items()}


def normalize_address(url: str) -> str:
    """Return `url` without its scheme, credentials, query or trailing slash, so that it is safe to log."""
    parts = urlsplit(url if "//" in url else f"//{url}")
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return host + parts.path.rstrip("/")


def find_host(address: str, tables: Mapping[str, HostFacts], hint: str | None = None) -> Host:
    """Return the facts for `address`. `hint` is the server kind to use if no address pattern matches."""
    netloc = address.partition("/")[0]
    by_address = (n for n, kind in load_server_kinds().items() if any(fnmatchcase(netloc, a) for a in kind.addresses))
    host = load_server_kinds()[next(by_address, hint or COMPATIBLE)]
    matching = [url for url in tables if f"{address}/".startswith(f"{normalize_address(url)}/")]
    for url in sorted(matching, key=lambda url: len(normalize_address(url))):
        facts = tables[url]
        host = _merge_facts(load_server_kinds()[facts.like] if facts.like else host, facts)
    return host


def _merge_facts(host: Host, facts: HostFacts) -> Host:
    explicit = facts.get_explicit_fields()
    added = {key: _extend_value(getattr(host, key), explicit[key]) for key in ADDITIVE_KEYS if key in explicit}
    return host.model_copy(update=explicit | added)


def _extend_value(old: Any, new: Any) -> Any:
    if isinstance(old, dict):
        return old | {key: _extend_value(old.get(key), value) for key, value in new.items()}
    return (*new, *old) if isinstance(old, tuple) else new
