"""What `run_batch` returns. Results are read from the directory on demand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, overload

from pydantic import TypeAdapter
from pydantic_core import from_json

from reasoning_guard.apis.wire import Json, as_object, decode_object
from reasoning_guard.batches.directory import BatchDirectory
from reasoning_guard.batches.lines import Problem
from reasoning_guard.batches.outcomes import LineError
from reasoning_guard.reports import CallReport, attach_report

ToModel = Callable[[str, Json], Any]
"""Builds the SDK's object from an API's name and a response body."""

_RESULTS = """SELECT place, custom_id, error, report,
    (SELECT reply FROM replies WHERE replies.round = results.round AND replies.place = lines.place)
    FROM lines LEFT JOIN results USING (place) WHERE 1"""


@dataclass(frozen=True, slots=True)
class BatchProgress:
    lines: int
    ended: int
    """Those that the server has processed, or that were never sent."""
    resubmitted: int
    done: bool

    def __str__(self) -> str:
        suffix = f", {self.resubmitted:,} sent again" if self.resubmitted else ""
        return f"{self.ended:,} of {self.lines:,} lines ended{suffix}{', done' if self.done else ''}"


@dataclass(frozen=True)
class BatchResult:
    """A line that has not ended has neither a report nor an error."""

    custom_id: str
    error: LineError | None
    report: CallReport | None
    body: Json | None = field(repr=False)
    """The response as JSON."""
    _to_model: ToModel = field(repr=False, compare=False)

    @cached_property
    def response(self) -> Any:
        """The SDK's `Response` or `ChatCompletion`. With the error `truncated`, it is the truncated response."""
        if self.body is None or self.report is None:
            return None
        attach_report(response := self._to_model(self.report.api, self.body), self.report)
        return response


class Results(Sequence[BatchResult]):
    """In the order of the input."""

    def __init__(self, path: Path, line_count: int, to_model: ToModel) -> None:
        self._path, self._line_count, self._to_model = path, line_count, to_model

    def __len__(self) -> int:
        return self._line_count

    def __iter__(self) -> Iterator[BatchResult]:
        with closing(BatchDirectory(self._path)) as directory:
            yield from map(self._parse_row, directory.iterate_rows(_RESULTS))

    @overload
    def __getitem__(self, index: int) -> BatchResult: ...

    @overload
    def __getitem__(self, index: slice) -> list[BatchResult]: ...

    def __getitem__(self, index: int | slice) -> BatchResult | list[BatchResult]:
        indexes = range(1, self._line_count + 1)[index]
        with closing(BatchDirectory(self._path)) as directory:
            if isinstance(indexes, int):
                return self._read_result(directory, indexes)
            return [self._read_result(directory, index) for index in indexes]

    def _read_result(self, directory: BatchDirectory, index: int) -> BatchResult:
        return self._parse_row(directory.db.execute(f"{_RESULTS} AND place = ?", (index,)).fetchone())

    def _parse_row(self, row: Sequence[Any]) -> BatchResult:
        _, custom_id, error, report, output_line = row
        response = as_object(decode_object(output_line).get("response")) if output_line else {}
        return BatchResult(
            custom_id=custom_id,
            error=LineError(**from_json(error)) if error else None,
            report=read_report(report) if report else None,
            body=response.get("body") if response.get("status_code") == 200 else None,
            _to_model=self._to_model,
        )


@dataclass(frozen=True, slots=True)
class Batch:
    folder: Path
    done: bool
    cost_usd: float | None
    """Of the lines that have ended. `None` if no response has a known cost."""
    progress: BatchProgress
    problems: Sequence[Problem]
    """The lines that were not sent."""
    results: Results = field(repr=False)


def read_report(text: bytes) -> CallReport:
    return _get_report_adapter().validate_json(text)


@cache
def _get_report_adapter() -> TypeAdapter[CallReport]:
    return TypeAdapter(CallReport)
