"""Passes routes and scopes to work that Python starts without the caller's context: threads, pools and response bodies.

Nothing is patched until a route or scope is entered.
"""

import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial, wraps
from importlib import import_module
from threading import Thread
from typing import Any

from reasoning_guard.context.blocks import Block, context_blocks, create_blocks, get_active_owners
from reasoning_guard.context.generators import lock
from reasoning_guard.context.wrappers import Function, bind_async_iterable, bind_callable

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


def apply_patches() -> None:
    """Patch the classes of the modules that have been imported since the last call."""
    if sys.modules.keys().isdisjoint(tuple(_pending_patches)):
        return
    with lock:
        import_module("concurrent.futures.thread")  # otherwise imported on first use, which may be inside the block
        for module_name, (class_name, method_names, wrap) in list(_pending_patches.items()):
            if owner := getattr(sys.modules.get(module_name), class_name, None):
                for name in method_names:
                    method = getattr(owner, name)
                    setattr(owner, name, wraps(method)(wrap(method)))
                del _pending_patches[module_name]


def _wrap_thread_start(start: Function) -> Function:
    def start_thread(thread: Thread, *args: Any, **kwargs: Any) -> Any:
        # `Thread(context=...)` is left as it is.
        if (blocks := context_blocks.get()) and vars(thread).get("_context", False) is None:
            context = copy_context() if sys.flags.thread_inherit_context else Context()
            inherited = tuple(Block(block.owner, block.inherited_from or block) for block in blocks)
            context.run(context_blocks.set, inherited)
            vars(thread)["_context"] = context
        return start(thread, *args, **kwargs)

    return start_thread


def _wrap_executor_submit(submit: Function) -> Function:
    def submit_task(executor: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        # An `InterpreterPoolExecutor` is a subclass that pickles its tasks.
        is_isolated = executor.BROKEN.__name__ == "BrokenInterpreterPool"
        task = function if is_isolated or not context_blocks.get() else _bind_task(function)
        with context_blocks.set(()):  # a new worker thread belongs to the pool, so it inherits nothing
            return submit(executor, task, *args, **kwargs)

    return submit_task


def _wrap_pool_method(method: Function) -> Function:
    def submit_task(pool: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
        return method(pool, _bind_task(func), *args, **kwargs)

    return submit_task


def _bind_task(function: Function) -> Function:
    """Return `function` with the active routes and scopes in place of those of the worker that runs it."""
    owners = get_active_owners(object)

    def run_task(*args: Any, **kwargs: Any) -> Any:
        with create_blocks(owners) as blocks, context_blocks.set(blocks):
            return function(*args, **kwargs)

    return run_task


def _wrap_constructor(attribute: str, bind: Function, constructor: Function) -> Function:
    def initialize_instance(instance: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(instance, *args, **kwargs)
        if context_blocks.get():
            setattr(instance, attribute, bind(getattr(instance, attribute)))

    return initialize_instance


_wrap_response = partial(_wrap_constructor, "body_iterator", bind_async_iterable)
_pending_patches: dict[str, tuple[str, tuple[str, ...], Callable[[Function], Function]]] = {
    "concurrent.futures.thread": ("ThreadPoolExecutor", ("submit",), _wrap_executor_submit),
    "multiprocessing.pool": ("ThreadPool", _POOL_METHODS, _wrap_pool_method),
    "threading": ("Thread", ("start",), _wrap_thread_start),
    "starlette.responses": ("StreamingResponse", ("__init__",), _wrap_response),
    "sse_starlette.sse": ("EventSourceResponse", ("__init__",), _wrap_response),
    "starlette.background": ("BackgroundTask", ("__init__",), partial(_wrap_constructor, "func", bind_callable)),
}
