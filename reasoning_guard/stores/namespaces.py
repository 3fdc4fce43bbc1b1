"""A process's copy of the histories and documents, and their synchronization with a shared store."""

import json
import random
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.history import History, HistoryKey
from reasoning_guard.stores.base import MAX_HISTORIES, PAGE_SIZE, Namespace, SampleBatch, Store, encode_key
from reasoning_guard.stores.schema import decode_samples, encode_samples

type Edit = Callable[[bytes], bytes]

TOKEN_BUCKET_KEY = "token_bucket"
"""The one document that is not a shadow study."""
MAX_COMMIT_ATTEMPTS = 32
_MAX_PAGES_PER_SYNC = 2 * MAX_HISTORIES // PAGE_SIZE + 1
_MAX_PENDING_EDITS = 10_000
_MAX_BACKOFF_SECONDS = 0.01
_random = random.SystemRandom()


class SampleKey(NamedTuple):
    host: str
    name: str
    kind: Literal["cost", "pace", "reasoning"]
    """The unit of the samples: micro-dollars, output tokens per second, or reasoning tokens."""


class Namespaces:
    def __init__(self) -> None:
        self.lengths: BoundedDict[HistoryKey, History] = BoundedDict(MAX_HISTORIES)
        self.costs: BoundedDict[SampleKey, History] = BoundedDict(MAX_HISTORIES)
        self.documents = Documents()


class HistorySync:
    """Appends one namespace's new samples to the store, and loads those of other workers."""

    def __init__(
        self, namespace: Namespace, histories: BoundedDict[Any, History], key_type: Callable[..., Any]
    ) -> None:
        self._namespace, self._histories, self._key_type = namespace, histories, key_type
        self._worker_id = uuid.uuid4().hex
        self._sequence = self._cursor = 0
        self._batches: deque[SampleBatch] = deque()

    def sync_pages(self, store: Store) -> Iterator[None]:
        """Yield after each round trip."""
        if self._batches:  # Left by an outage. Newer samples stayed in their histories, which are bounded.
            yield from self._transfer_pages(store)
        unsent = [
            (encode_key(key), encode_samples(samples))
            # Unlike OrderedDict's view, dict's can be copied while other threads reorder the keys.
            for key in list(dict.keys(self._histories))
            if (history := self._histories.get(key)) and (samples := history.take_unsent())
        ]
        for start in range(0, len(unsent), PAGE_SIZE):
            self._sequence += 1
            self._batches.append(SampleBatch(self._worker_id, self._sequence, dict(unsent[start : start + PAGE_SIZE])))
        yield from self._transfer_pages(store)

    def _transfer_pages(self, store: Store) -> Iterator[None]:
        for _ in range(_MAX_PAGES_PER_SYNC):
            page = store.sync_page(self._namespace, self._batches[0] if self._batches else None, self._cursor)
            if self._batches:
                self._batches.popleft()
            for key, value, version in page:
                self._cursor = version  # Advanced first, so that a malformed record fails only once.
                history = self._histories.get_or_add(self._key_type(*json.loads(key)), partial(History, shared=True))
                history.merge_stored(decode_samples(value))
            yield
            if not self._batches and len(page) < PAGE_SIZE:
                return


class _Document:
    def __init__(self) -> None:
        self.value = b""
        self.version = 0
        """The stored version that `value` is based on."""
        self.pending_edits: deque[Edit] = deque(maxlen=_MAX_PENDING_EDITS)

    def apply_edits(self) -> tuple[bytes, int]:
        """Return the edited value and the number of edits, without changing the document."""
        value, edits = self.value, list(self.pending_edits)
        for edit in edits:
            value = edit(value)
        return value, len(edits)

    def accept_edits(self, value: bytes, edit_count: int) -> None:
        self.value = value
        for _ in range(edit_count):
            self.pending_edits.popleft()


class Documents:
    """Small values that any worker may edit. An edit is a pure function, so it can be reapplied after a conflict.

    With a shared store an edit is visible only once it is committed, so all workers see the same sequence of values.
    """

    def __init__(self) -> None:
        self._documents: BoundedDict[str, _Document] = BoundedDict(MAX_HISTORIES)
        self._cursor = 0
        self._lock = threading.Lock()
        _lifecycle.reset_in_child(self)

    def read_value(self, key: str) -> bytes:
        return document.value if (document := self._documents.get(key)) else b""

    def queue_edit(self, key: str, edit: Edit) -> None:
        self._documents.get_or_add(key, _Document).pending_edits.append(edit)

    def apply_edit(self, key: str, edit: Edit) -> None:
        document = self._documents.get_or_add(key, _Document)
        with self._lock:
            document.value = edit(document.value)

    def sync_pages(self, store: Store) -> Iterator[None]:
        """Load changes, then commit pending edits. After `MAX_COMMIT_ATTEMPTS` conflicts they await the next sync."""
        self._load_changes(store)
        for key, document in self._list_edited():
            for attempt in range(MAX_COMMIT_ATTEMPTS):
                is_committed = self._commit_edits(store, key, document)
                yield
                if is_committed:
                    break
                time.sleep(_random.uniform(0, min(attempt / 1000, _MAX_BACKOFF_SECONDS)))
                rejected_version = document.version
                self._load_changes(store)
                if document.version == rejected_version:  # The store rolled back to a version before the cursor.
                    self._cursor = 0
                    self._load_changes(store)

    def apply_edits_locally(self) -> None:
        """For an outage. Afterwards, the first worker to commit overwrites the local edits of the others."""
        for _, document in self._list_edited():
            document.accept_edits(*document.apply_edits())

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        for document in self._documents.values():
            document.pending_edits.clear()  # The parent commits these.

    def _commit_edits(self, store: Store, key: str, document: _Document) -> bool:
        value, edit_count = document.apply_edits()
        try:
            version = store.replace_document(key, value, document.version)
        except Exception:
            document.accept_edits(value, edit_count)  # The write may have succeeded, and no edit may apply twice.
            raise
        if version is not None:
            document.version = version
            document.accept_edits(value, edit_count)
        return version is not None

    def _load_changes(self, store: Store) -> None:
        while True:
            page = store.sync_page("documents", None, self._cursor)
            for key, value, version in page:
                document, self._cursor = self._documents.get_or_add(key, _Document), version
                if version != document.version:
                    document.value, document.version = value, version
            if len(page) < PAGE_SIZE:
                return

    def _list_edited(self) -> list[tuple[str, _Document]]:
        return [(key, document) for key, document in list(dict.items(self._documents)) if document.pending_edits]
