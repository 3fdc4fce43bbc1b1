"""`reasoning-guard run` puts this directory on PYTHONPATH, so that each Python process imports this file as it starts.

It installs the guard once `openai` is imported, so a process that never uses the SDK is not slowed.
It may run under any interpreter, and so imports nothing else of the package until then.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_RUN_VARIABLE = "REASONING_GUARD_RUN"
_PACKAGES = ("openai", "reasoning_guard")
_running_imports: list[str] = []
_warned_programs: set[str] = set()


class _ImportHook:
    def __init__(self) -> None:
        self._pending_lookups: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (*_PACKAGES, *_PATCHES) or name in self._pending_lookups:
            return None
        self._pending_lookups.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._pending_lookups.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        if patch_module := _PATCHES.get(module.__name__):
            self._loader.exec_module(module)
            patch_module(module)
            return
        _running_imports.append(module.__name__)
        try:
            self._loader.exec_module(module)
            if module.__name__ == "openai":
                _require_guard_in_constructors(module)
            # The package imports the SDK, so the guard is installed when the last of the two imports ends.
            if len(_running_imports) == 1:
                _install_guard(may_defer=True)
        finally:
            _running_imports.remove(module.__name__)


class _WorkerMetricsCollector:
    """Shows the workers' metrics in a process that has not imported `openai`, and so has no guard to show them."""

    def describe(self) -> Any:
        return []

    def collect(self) -> Any:
        directory = os.environ.get("REASONING_GUARD_RUN_METRICS")
        if not directory or "openai" in sys.modules:
            return []
        try:
            multiprocess = importlib.import_module("prometheus_client.multiprocess")
            return multiprocess.MultiProcessCollector(None, directory).collect()
        except Exception:  # a fault must not fail the scrape of the program's own metrics
            return []


def _require_guard_in_constructors(openai: Any) -> None:
    """If another thread is still importing the package, a client's constructor waits for it and installs the guard."""
    for name in ("OpenAI", "AsyncOpenAI"):
        if hasattr(openai, name):
            _run_before_constructor(getattr(openai, name), lambda *_, **__: _install_guard(may_defer=False))


def _run_before_constructor(owner: Any, hook: Any) -> None:
    from functools import wraps

    constructor = owner.__init__

    @wraps(constructor)
    def initialize_instance(instance: Any, *args: Any, **kwargs: Any) -> None:
        hook(*args, **kwargs)
        constructor(instance, *args, **kwargs)

    owner.__init__ = initialize_instance


def _install_guard(*, may_defer: bool) -> None:
    try:
        import reasoning_guard

        if may_defer and not hasattr(reasoning_guard, "__all__"):
            return  # partly initialized: the thread that imports it is waiting for this thread's import of `openai`
        from reasoning_guard.client.install import install_for_run
    except (ImportError, SyntaxError) as error:
        # Not an ImportError, which a framework would take for a missing SDK.
        raise RuntimeError(
            f"reasoning-guard run cannot guard {sys.executable}: {error}. Install reasoning-guard for that interpreter."
        ) from None
    install_for_run()


def _warn_if_unguarded(args: Any = None, *_: Any, env: Any = None, **__: Any) -> None:
    """Take `Popen`'s arguments. An explicit `env` may isolate the child on purpose, so nothing is added to it."""
    if not (args and isinstance(args, (list, tuple)) and isinstance(args[0], (str, bytes, os.PathLike))):
        return
    program = os.fsdecode(args[0])
    if env is None or _RUN_VARIABLE in env or program in _warned_programs or not sys.stderr:
        return
    if os.path.basename(program).startswith("python"):
        _warned_programs.add(program)
        message = f"{program} was started with an env that omits {_RUN_VARIABLE}, so its calls are not guarded."
        print(f"reasoning-guard: {message} Pass it the REASONING_GUARD_* variables.", file=sys.stderr)


def _run_next_sitecustomize() -> None:
    own_directory = os.path.dirname(os.path.abspath(__file__))
    directories = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    # An earlier file has run already, and may be what ran this one.
    later_directories = directories[directories.index(own_directory) + 1 :] if own_directory in directories else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later_directories)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_PATCHES: Any = {
    "subprocess": lambda module: _run_before_constructor(module.Popen, _warn_if_unguarded),
    "prometheus_client": lambda module: module.REGISTRY.register(_WorkerMetricsCollector()),
}

if __name__ == "sitecustomize":
    if run_state := os.environ.get(_RUN_VARIABLE):
        program_pid, _, marker_path = run_state.partition(":")
        importlib.import_module("reasoning_guard_run_marker").register_process(int(program_pid), marker_path)
    sys.meta_path.insert(0, _ImportHook())
    for module_name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[module_name](sys.modules[module_name])
    if "openai" in sys.modules:
        _install_guard(may_defer=False)
    _run_next_sitecustomize()
