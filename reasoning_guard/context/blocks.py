"""The `route` and `scope` blocks that apply to the current context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType


class Block:
    """One entry into a `route` or `scope`. Several tasks and threads can enter the same one."""

    __slots__ = ("generator_frame", "has_exited", "inherited_from", "owner")

    def __init__(self, owner: object, inherited_from: Block | None = None) -> None:
        self.owner = owner
        self.inherited_from = inherited_from
        """Set on a thread's copy of a block, which applies only until the original exits."""
        self.generator_frame: FrameType | None = None
        self.has_exited = False


Blocks = tuple[Block, ...]

context_blocks: ContextVar[Blocks] = ContextVar("reasoning_guard_blocks", default=())
"""Outermost first. A task's copy of the context keeps its blocks after they exit."""


def get_active_owners[T](owner_type: type[T]) -> list[T]:
    """Return the routes or scopes of `owner_type` that apply, outermost first."""
    return [
        block.owner
        for block in context_blocks.get()
        if isinstance(block.owner, owner_type) and not (block.inherited_from and block.inherited_from.has_exited)
    ]


def add_blocks(blocks: Sequence[Block]) -> None:
    context_blocks.set((*context_blocks.get(), *blocks))


def remove_blocks(blocks: Sequence[Block]) -> None:
    context_blocks.set(tuple([block for block in context_blocks.get() if block not in blocks]))


@contextmanager
def create_blocks(owners: Sequence[object]) -> Iterator[Blocks]:
    """Yield a block for each of `owners`, without adding it to the context, and mark them as exited afterwards."""
    blocks = tuple(map(Block, owners))
    try:
        yield blocks
    finally:
        for block in blocks:
            block.has_exited = True


@contextmanager
def apply_blocks(blocks: Blocks) -> Iterator[None]:
    add_blocks(blocks)
    try:
        yield
    finally:
        remove_blocks(blocks)
