"""Makes what a call returns or raises fit to be pickled and copied."""

import copy
from collections.abc import Callable
from typing import Any
lazy import pickle

import pydantic


class Deferred:
    """A value that is built when first read. It is pickled and copied as the value, without what builds it."""

    def __init__(self, build: Callable[[], Any] | None = None, value: Any = None) -> None:
        self._build, self._value = build, value

    def get(self) -> Any:
        if (build := self._build) is not None:
            self._value = build()
            self._build = None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (None, make_portable(self.get()))


def make_portable(value: Any) -> Any:
    """An equal value that pickle can take, and that holds no credentials."""
    if isinstance(value, list):
        return [make_portable(item) for item in value]
    if isinstance(value, pydantic.BaseModel):
        return _strip_type_arguments(value)
    if type(value).__module__.startswith("httpx"):
        return _strip_credentials(value)
    return value


def make_error_portable(error: Exception) -> object:
    """Something that unpickles as `error` or, failing that, as a `RuntimeError` that names it."""
    pickles_itself = type(error).__reduce__ is not BaseException.__reduce__
    candidate = error if pickles_itself else _ErrorByAttributes(error)
    try:
        pickle.loads(pickle.dumps(candidate))
    except Exception:  # a user's error can hold anything
        return RuntimeError(f"{type(error).__name__}: {error}")
    return candidate


def reduce_error(error: Exception) -> tuple[Any, ...]:
    """A `__reduce__` for an error whose constructor takes more than its `args`, as the SDK's do."""
    attributes = {name: make_portable(value) for name, value in vars(error).items()}
    return _create_error, (type(error), error.args), attributes


class _ErrorByAttributes:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_error(self._error)


def _create_error(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error


def _strip_type_arguments(model: pydantic.BaseModel) -> pydantic.BaseModel:
    """A class such as `Parsed[Order]` is made at run time, so pickle cannot find it by name."""
    generic = type(model).__pydantic_generic_metadata__["origin"]
    if generic is None:
        return model
    state = model.__getstate__()
    state["__dict__"] = {name: make_portable(value) for name, value in state["__dict__"].items()}
    plain = generic.__new__(generic)
    plain.__setstate__(state)
    return plain


def _strip_credentials(message: Any) -> Any:
    """An HTTP request's headers hold the API key, and a response holds its request."""
    if hasattr(message, "method"):
        return type(message)(message.method, message.url.copy_with(userinfo=b"", query=None))
    if hasattr(message, "status_code"):
        message = copy.copy(message)
        message.request = _strip_credentials(message.request)
        message.history, message.next_request = [], None
    return message
