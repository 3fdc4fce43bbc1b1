"""Deletes a batch's files from the server. Each is listed in the directory until its deletion has succeeded."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from reasoning_guard.apis.wire import Json
from reasoning_guard.batches.directory import OBSOLETE_FILES_NOTE, BatchDirectory
from reasoning_guard.telemetry.logs import logger

_UPLOAD_SUFFIX = ".jsonl"


class Server(Protocol):
    """The SDK's files and batches, as plain JSON."""

    def upload_file(self, path: Path, filename: str) -> str: ...

    def create_batch(self, file_id: str, url: str, name: str) -> Json:
        """Never repeats its request, which could start the batch twice."""

    def list_newest_batches(self) -> Iterator[Json]: ...

    def retrieve_batch(self, batch_id: str) -> Json: ...

    def download_file(self, file_id: str, path: Path) -> None: ...

    def find_uploads(self, filename: str) -> list[str]: ...

    def delete_file(self, file_id: str) -> None: ...


def format_upload_name(batch_name: str, part: int) -> str:
    return f"reasoning-guard-{batch_name}-{part}{_UPLOAD_SUFFIX}"


def mark_obsolete(directory: BatchDirectory, files: Iterable[str | None]) -> None:
    """Each is a file's ID, or the name of an upload whose response may have been lost."""
    directory.set_note(OBSOLETE_FILES_NOTE, [*(directory.get_note(OBSOLETE_FILES_NOTE) or ()), *filter(None, files)])


def delete_obsolete_files(directory: BatchDirectory, server: Server) -> None:
    """A failure never costs the results. The next poll or call tries again."""
    if files := directory.get_note(OBSOLETE_FILES_NOTE):
        directory.set_note(OBSOLETE_FILES_NOTE, [file for file in files if not _delete_file(server, file)])


def _delete_file(server: Server, file: str) -> bool:
    try:
        for file_id in server.find_uploads(file) if file.endswith(_UPLOAD_SUFFIX) else [file]:
            server.delete_file(file_id)
    except Exception as error:
        if getattr(error, "status_code", None) != 404:
            logger.warning("batch: could not delete %s from the server: %s", file, type(error).__name__)
            return False
    return True
