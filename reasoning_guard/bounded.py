"""Bounds on what is keyed by a caller's or a server's strings: caches, and the labels of metrics."""

import re
from collections import OrderedDict
from collections.abc import Callable

_LABEL = re.compile(r"[A-Za-z][A-Za-z_.-]{0,39}\d?|[1-5]\d\d")


def bound_label(code: object) -> str:
    """Return a server's `code`, or `other` if it is missing or may be an id or a sentence."""
    return str(code) if code and _LABEL.fullmatch(str(code)) else "other"


class BoundedDict[K, V](OrderedDict[K, V]):
    """Forgets its oldest entry when full. Reads cost the same as a dict's."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def put(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self._limit:
            self.popitem(last=False)
        return value

    def get_or_add(self, key: K, make: Callable[[], V]) -> V:
        """Two threads that meet a new key together get the same value."""
        try:
            return self[key]
        except KeyError:
            return self.put(key, self.setdefault(key, make()))
