"""The error that the lab raises for bad input."""

from collections.abc import Iterator
from contextlib import contextmanager


class LabError(ValueError):
    """The lab cannot use this input. The message names the cause."""


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Add `location`, such as a file and line, to the message of a `LabError`."""
    try:
        yield
    except LabError as error:
        raise LabError(f"{location}: {error}") from None


@contextmanager
def require_cli_extra(reason: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LabError(f"{reason}, which needs {error.name}. Install reasoning-guard with its [cli] extra.") from None
