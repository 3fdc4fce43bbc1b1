"""A call's context: its route, its scopes, and whether a verifier made it."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, cast

from reasoning_guard.context.blocks import Block, add_blocks, context_blocks, remove_blocks
from reasoning_guard.context.generators import attach_block, detach_block, get_generator_blocks
from reasoning_guard.context.patches import apply_patches
from reasoning_guard.context.wrappers import wrap_callable
from reasoning_guard.reports import SHADOW_SUFFIX, CallReport

MAX_NAME_LENGTH = 200
TAG_NAME = r"^[A-Za-z_][A-Za-z0-9_.-]{0,63}$"

verifier_calls: ContextVar[list[CallReport] | None] = ContextVar("verifier_calls", default=None)
"""Set while a verifier runs, to collect the reports of the calls that it makes."""


class BlockOwner:
    """A context manager and decorator that applies to the work started inside it."""

    def __enter__(self) -> Self:
        apply_patches()
        block = Block(self)
        attach_block(block, sys._getframe(1))
        add_blocks([block])
        return self

    def __exit__(self, *_: object) -> None:
        for block in reversed(get_generator_blocks(sys._getframe(1)) or context_blocks.get()):
            if block.owner is self:
                block.has_exited = True
                remove_blocks([block])
                detach_block(block)
                return

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        """Decorate a function or a generator function, sync or async."""
        if isinstance(function, type | staticmethod) or not callable(function):
            raise TypeError(f"@{type(self).__name__}(...) decorates a function, not {function!r:.80}.")

        def create_owners() -> list[BlockOwner]:
            apply_patches()
            return [self._copy_for_invocation()]

        return cast(F, wrap_callable(function, create_owners))

    def _copy_for_invocation(self) -> Self:
        return self


class route(BlockOwner):
    """Puts the guarded calls of a `with` block or a function on a route. `client.route()` takes precedence."""

    def __init__(self, name: str) -> None:
        self._name = check_route_name(name)


def find_current_route() -> str | None:
    """Return the innermost `route` block's name, or `None` if no block names a route."""
    for block in context_blocks.get()[::-1]:
        if isinstance(block.owner, route) and not (block.inherited_from and block.inherited_from.has_exited):
            return block.owner._name
    return None


def get_current_route() -> str:
    return find_current_route() or "default"


def check_route_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"A route's name must be 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}.")
    if name.endswith(SHADOW_SUFFIX):
        raise ValueError(f"The route name {name!r} ends in {SHADOW_SUFFIX}, which is reserved for shadows.")
    return name
