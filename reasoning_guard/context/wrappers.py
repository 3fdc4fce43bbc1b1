"""Wrappers that run a function, a coroutine or each step of a generator inside routes and scopes."""

import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Sequence
from functools import partial, wraps
from typing import Any

from reasoning_guard.context.blocks import apply_blocks, create_blocks, get_active_owners

type Function = Callable[..., Any]
type OwnerFactory = Callable[[], Sequence[object]]
"""Returns the routes and scopes for one invocation."""


def wrap_callable(function: Function, get_owners: OwnerFactory) -> Function:
    """Return a function of the same kind and signature, since frameworks inspect both."""
    if inspect.isasyncgenfunction(function):
        wrap = _wrap_async_generator_function
    elif inspect.isgeneratorfunction(function):
        wrap = _wrap_generator_function
    elif inspect.iscoroutinefunction(function):
        wrap = _wrap_coroutine_function
    else:
        wrap = _wrap_function
    return wraps(function)(wrap(function, get_owners))


def bind_deferred_work(value: Any) -> Any:
    """Bind a generator or coroutine to the active routes and scopes. Return any other `value` unchanged."""
    if inspect.isasyncgen(value):
        wrap = _wrap_async_generator_function
    elif inspect.isgenerator(value):
        wrap = _wrap_generator_function
    elif inspect.iscoroutine(value):
        wrap = _wrap_coroutine_function
    else:
        return value
    owners = get_active_owners(object)
    return wrap(lambda: value, lambda: owners)()


def bind_async_iterable(iterable: AsyncIterable[Any]) -> Any:
    return bind_deferred_work(iterable if inspect.isasyncgen(iterable) else _iterate_async(iterable))


def bind_callable(function: Function) -> Function:
    owners = get_active_owners(object)
    return wrap_callable(function, lambda: owners)


async def _iterate_async(iterable: AsyncIterable[Any]) -> AsyncGenerator[Any]:
    async for item in iterable:
        yield item


def _wrap_function(function: Function, get_owners: OwnerFactory) -> Function:
    def call_function(*args: Any, **kwargs: Any) -> Any:
        with create_blocks(get_owners()) as blocks, apply_blocks(blocks):
            return bind_deferred_work(function(*args, **kwargs))

    return call_function


def _wrap_coroutine_function(function: Function, get_owners: OwnerFactory) -> Function:
    async def await_coroutine(*args: Any, **kwargs: Any) -> Any:
        with create_blocks(get_owners()) as blocks, apply_blocks(blocks):
            return bind_deferred_work(await function(*args, **kwargs))

    return await_coroutine


def _wrap_generator_function(function: Function, get_owners: OwnerFactory) -> Function:
    def delegate_to_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, argument = generator.send, None
        with create_blocks(get_owners()) as blocks:
            while True:
                with apply_blocks(blocks):
                    try:
                        item = resume(argument)
                    except StopIteration as stop:
                        return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

    return delegate_to_generator


def _start_async_generator(generator: AsyncGenerator[Any, Any], argument: Any) -> Awaitable[Any]:
    """Keep `generator` from the event loop's hooks, which would close it concurrently with its wrapper."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(argument)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _wrap_async_generator_function(function: Function, get_owners: OwnerFactory) -> Function:
    async def delegate_to_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resume: Function
        resume, argument = partial(_start_async_generator, generator), None
        with create_blocks(get_owners()) as blocks:
            while True:
                with apply_blocks(blocks):
                    if isinstance(argument, GeneratorExit):  # `athrow` would return if `generator` is closed
                        await generator.aclose()
                        return
                    try:
                        item = await resume(argument)
                    except StopAsyncIteration:
                        return
                try:
                    resume, argument = generator.asend, (yield item)
                except BaseException as error:
                    resume, argument = generator.athrow, error

    return delegate_to_generator
