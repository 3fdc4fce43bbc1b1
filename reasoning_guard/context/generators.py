"""Confines a block that spans a `yield` to its generator.

A generator has no context of its own: it uses that of whoever resumes it. So `sys.monitoring` events, enabled only for
the code of generators that enter a block, remove the blocks from the context at `yield` and restore them on resume.
"""

import inspect
import opcode
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import _GeneratorContextManager
from functools import cache
from types import CodeType, FrameType

from reasoning_guard import _lifecycle
from reasoning_guard.context import wrappers
from reasoning_guard.context.blocks import Block, add_blocks, remove_blocks

_EVENTS = sys.monitoring.events
_TOOL_IDS = (4, 3, 5, 2)  # 3 and 4 are not reserved for any kind of tool
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTER_METHODS = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
_FIXTURE_MODULES = ("_pytest.fixtures", "pytest_asyncio.")
_DEPENDENCY_FUNCTION = "contextmanager_in_threadpool"

lock = threading.RLock()
_lifecycle.around_fork(pause=lock.acquire, resume=lock.release)


class _GeneratorState:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.is_suspended = False


# Keyed by frame, which does not keep the generator alive and, unlike a weak reference, is valid in its finalizer.
_generators: dict[FrameType, _GeneratorState] = {}
_dependency_blocks: weakref.WeakKeyDictionary[object, list[Block]] = weakref.WeakKeyDictionary()


def attach_block(block: Block, frame: FrameType) -> None:
    """Attach `block`, entered by `frame`, to the generator whose `with` statement it belongs to, if there is one."""
    callee = None
    while frame.f_back and (frame.f_code.co_name in _ENTER_METHODS or _is_context_manager(frame)):
        callee, frame = frame, frame.f_back
    if _get_module_name(frame).startswith("reasoning_guard."):
        return  # a flow yields effects, which its driver runs on its behalf
    if frame.f_code.co_flags & _GENERATOR_FLAGS:
        _enable_events(frame.f_code, _EVENTS.PY_YIELD | _EVENTS.PY_RESUME | _EVENTS.PY_THROW)
        block.generator_frame = frame
        _generators.setdefault(frame, _GeneratorState()).blocks.append(block)
    elif callee and _get_module_name(callee) == "contextlib" and _get_module_name(frame).startswith(("anyio", "trio")):
        _attach_to_dependency(block, callee.f_locals["self"])


def get_generator_blocks(frame: FrameType) -> list[Block] | None:
    return state.blocks if (state := _generators.get(frame)) else None


def detach_block(block: Block) -> None:
    if frame := block.generator_frame:
        block.generator_frame = None
        _generators[frame].blocks.remove(block)
        if not _generators[frame].blocks:
            del _generators[frame]


def _is_context_manager(frame: FrameType) -> bool:
    """Return whether `frame` is a generator whose `yield` stands for its caller's code, as under `@contextmanager`."""
    if not (frame.f_code.co_flags & _GENERATOR_FLAGS and (caller := frame.f_back)):
        return False
    code, module_name = caller.f_code, _get_module_name(caller)
    if code.co_name in _ENTER_METHODS or module_name.startswith(_FIXTURE_MODULES):
        return True
    is_yield_from = code.co_flags & inspect.CO_GENERATOR and code.co_code[caller.f_lasti] == opcode.opmap["SEND"]
    return (is_yield_from or module_name == wrappers.__name__) and _is_context_manager(caller)


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _attach_to_dependency(block: Block, context_manager: object) -> None:
    """FastAPI enters a sync dependency in a thread, and discards that thread's copy of the request's context.

    Its function that awaits the thread adds the block to the request's context. A patch would miss the first request,
    for which that function is already running.
    """
    if function := getattr(sys.modules.get("fastapi.concurrency"), _DEPENDENCY_FUNCTION, None):
        _dependency_blocks.setdefault(context_manager, []).append(block)
        _enable_events(inspect.unwrap(function).__code__, _EVENTS.PY_YIELD | _EVENTS.PY_RETURN | _EVENTS.PY_UNWIND)


def _get_dependency_blocks(frame: FrameType) -> list[Block]:
    context_manager = frame.f_locals[frame.f_code.co_varnames[0]]
    return _dependency_blocks.get(context_manager, []) if isinstance(context_manager, _GeneratorContextManager) else []


def _handle_yield(code: CodeType, _offset: int, value: object) -> None:
    if code.co_flags & inspect.CO_ASYNC_GENERATOR and type(value).__name__ != "async_generator_wrapped_value":
        return  # an `await`, which suspends the whole task
    frame = sys._getframe(1)
    if state := _generators.get(frame):
        state.is_suspended = True
        remove_blocks(state.blocks)
    elif code.co_name == _DEPENDENCY_FUNCTION:
        add_blocks([block for block in _get_dependency_blocks(frame) if not block.has_exited])


def _handle_resume(*_: object) -> None:
    if (state := _generators.get(sys._getframe(1))) and state.is_suspended:
        state.is_suspended = False
        add_blocks(state.blocks)


def _handle_dependency_exit(*_: object) -> None:
    remove_blocks(_get_dependency_blocks(sys._getframe(1)))


def _enable_events(code: CodeType, events: int) -> None:
    with lock:
        sys.monitoring.set_local_events(_register_tool(), code, events)


@cache
def _register_tool() -> int:
    tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
    if tool_id is None:
        raise RuntimeError(
            "A route or scope block in a generator needs a sys.monitoring tool id, and none is free. "
            "Decorate the generator with @route(...) or @scope(...) instead."
        )
    sys.monitoring.use_tool_id(tool_id, "reasoning-guard")
    callbacks: dict[int, Callable[..., None]] = {
        _EVENTS.PY_YIELD: _handle_yield,
        _EVENTS.PY_RESUME: _handle_resume,
        _EVENTS.PY_THROW: _handle_resume,
        _EVENTS.PY_RETURN: _handle_dependency_exit,
        _EVENTS.PY_UNWIND: _handle_dependency_exit,
    }
    for event, callback in callbacks.items():
        sys.monitoring.register_callback(tool_id, event, callback)
    return tool_id
