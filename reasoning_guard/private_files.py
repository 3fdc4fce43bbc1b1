"""Creates files and directories for prompts and responses, which only their owner may read."""

from contextlib import suppress
from pathlib import Path


def create_private_directory(path: Path) -> Path:
    """Create `path` and its missing parents with mode 0700. An existing directory may be shared, so it is unchanged."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True, parent_mode=0o700)
    return path


def create_private_file(path: Path) -> Path:
    """Create `path` with mode 0600, or restrict an existing regular file to that mode and keep its content."""
    if not path.exists():  # closing a descriptor would release this process's SQLite locks on the file
        path.touch(mode=0o600)
    elif path.is_file() and path.stat().st_mode & 0o077:
        with suppress(PermissionError):
            path.chmod(0o600)
    return path
