"""The `reasoning-guard` command."""

import atexit
import gc
import io
import sys


def main() -> None:
    # Scanning the imported modules for garbage, while they load and at exit, would slow a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a route name may not fit the terminal's encoding
    try:
        from reasoning_guard.cli.app import app
    except ModuleNotFoundError as error:
        sys.exit(f"The reasoning-guard command needs {error.name}. Install reasoning-guard with its [cli] extra.")
    app(prog_name="reasoning-guard")
