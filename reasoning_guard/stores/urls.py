"""Selects a store by its URL, and keeps the URL's password out of every message."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from reasoning_guard.errors import PolicyError
from reasoning_guard.stores.base import Store

_REDIS_SCHEMES = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster")

# These match the raw text: a URL parser splits a password that holds an unescaped "/", "#" or "@".
_SECRET_PATTERNS = (
    re.compile(r"^(?![\w+.-]+:///)(?:[\w+.-]+://)?+(?:[^:@/]*:)?(.+)@", re.DOTALL),
    re.compile(r"(?:pass|pwd|secret|token|auth)\w*=(.+)", re.DOTALL | re.IGNORECASE),
    re.compile(r"^[\w+.-]+://[^:@/\[]*:(?!\d+(?:[/?,]|$))([^@]+)$"),  # The "@host" was left out.
)


def redact_url(url: str) -> str:
    """Return `url` without its password. In a malformed URL, every part that could be one is hidden."""
    redacted, position = "", 0
    for start, end in sorted(found.span(1) for pattern in _SECRET_PATTERNS if (found := pattern.search(url))):
        if start >= position:
            redacted += url[position:start] + "***"
        position = max(position, end)
    return redacted + url[position:]


@dataclass(frozen=True, slots=True)
class Address:
    """A shared store's validated URL."""

    redacted_url: str
    open_store: Callable[..., Store] = field(repr=False)
    """Does no I/O. Takes `read_only=`."""
    secrets: tuple[str, ...] = field(repr=False)
    identity: object = field(repr=False)
    """Equal for two URLs that name one store in one way."""

    def format_error(self, error: Exception) -> str:
        """Return text, because the driver's exception can reference the password."""
        cause = str(error)
        for secret in self.secrets:
            cause = cause.replace(secret, "***")
        return f"The store {self.redacted_url} cannot be used: {type(error).__name__}: {cause}"


def parse_url(url: str | None) -> Address | None:
    """Return `None` for a memory store."""
    if url is None:
        return None
    if not isinstance(url, str):
        raise PolicyError(f"The store must be a URL such as sqlite:///guard.db, not a {type(url).__name__}.")
    try:
        opener = _build_opener(url := url.strip())
    except ValueError as error:
        cause = str(error)
    else:
        return Address(redact_url(url), opener, _find_secrets(url), opener.args) if opener else None
    # Raised outside the handler, so that no earlier exception is chained to it.
    raise PolicyError(f"The store {redact_url(url)!r} cannot be used: {cause}.")


def to_absolute_url(url: str) -> str:
    """Return a URL that names the same store from any directory. Raise `PolicyError` if `url` is invalid."""
    parse_url(url)
    scheme, _, rest = url.strip().partition("://")
    return f"sqlite:///{quote(_parse_sqlite_path(rest))}" if scheme.lower() == "sqlite" else url


def is_private(url: str | None) -> bool:
    """Whether `url` is `memory://`, which is private to one client. With no URL, a process's clients share memory."""
    return url is not None and parse_url(url) is None


def _build_opener(url: str) -> partial[Any] | None:
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "memory":
        if rest:
            raise ValueError("memory:// takes no name or options")
        return None
    if scheme == "sqlite":
        from reasoning_guard.stores.sqlite import SqliteStore

        return partial(SqliteStore, _parse_sqlite_path(rest))
    if scheme in _REDIS_SCHEMES:
        try:
            from reasoning_guard.stores.redis import RedisStore, parse_target
        except ImportError:
            raise ValueError("it needs the redis extra: pip install 'reasoning-guard[redis]'") from None
        return partial(RedisStore, parse_target(scheme, rest))
    known = ", ".join(f"{name}://" for name in ("memory", "sqlite", *_REDIS_SCHEMES))
    raise ValueError(f"its scheme is not one of {known}")


def _parse_sqlite_path(rest: str) -> str:
    if not rest.startswith("/") or rest.endswith("/"):
        raise ValueError("write sqlite:///relative/file.db or sqlite:////absolute/file.db")
    if "?" in rest:
        raise ValueError("a SQLite URL takes no options")
    if rest == "/:memory:":
        raise ValueError("for a store in memory, write memory://")
    # Absolute, so that a later change of directory does not change the store.
    return os.path.abspath(os.path.expanduser(unquote(rest[1:])))


def _find_secrets(url: str) -> tuple[str, ...]:
    matches = [found[1] for pattern in _SECRET_PATTERNS if (found := pattern.search(url))]
    matches += [secret.partition("&")[0] for secret in matches]
    forms = {form for secret in matches for form in (secret, unquote(secret), unquote_plus(secret)) if form}
    return tuple(sorted(forms, key=len, reverse=True))
