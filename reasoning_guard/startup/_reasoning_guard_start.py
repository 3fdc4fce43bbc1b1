"""Entry points that must not import the SDK. It is installed at the top level of site-packages."""

import os
import sys


def add_startup_directory() -> None:
    """Under `run`, restore its `sitecustomize` where PYTHONPATH is replaced or ignored, as by `python -I`.

    `reasoning_guard.start` calls this as each interpreter starts.
    """
    if not os.environ.get("REASONING_GUARD_RUN"):
        return
    from importlib.util import find_spec

    if not find_spec("reasoning_guard_run_marker") and (package := find_spec("reasoning_guard")) and package.origin:
        sys.path.insert(0, os.path.join(os.path.dirname(package.origin), "startup"))


def run_command() -> None:
    """Run `reasoning-guard` with the package's exports lazy, since they import the SDK, which is slow."""
    sys.set_lazy_imports_filter(lambda importer, *_: importer == "reasoning_guard")
    sys.set_lazy_imports("all")
    from reasoning_guard.cli import main  # in a function, so it is not lazy itself

    sys.set_lazy_imports("normal")
    sys.set_lazy_imports_filter(None)
    main()
