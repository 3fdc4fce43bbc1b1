"""Reads and writes the request fields through which servers control reasoning. Each is named by its dotted path."""

from collections.abc import Iterable

from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.registry.host_facts import Scalar

EFFORT = "effort"
"""Stands for the API's own effort parameter, wherever controls are listed."""

type FieldEdit = tuple[str, Scalar | None]
"""A path and its new value. `None` removes the field."""


class PolicyEffort(str):
    """An effort that the guard puts in a request for a vote, a shadow or the lab.

    It is sent as the server's own control, as a route's effort is, so that they measure what a route would get.
    """

    __slots__ = ()


def apply_field_edits(body: Json, edits: Iterable[FieldEdit]) -> Json:
    """Return a copy of `body`. An object that a removal leaves empty is removed too."""
    for path, value in edits:
        body = _set_field(body, path, value)
    return body


def _set_field(body: Json, path: str, value: object) -> Json:
    name, _, rest = path.partition(".")
    if rest:
        value = _set_field(as_object(body.get(name)), rest, value) or None
    return {key: item for key, item in body.items() if key != name} if value is None else {**body, name: value}
