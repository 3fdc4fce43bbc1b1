"""The `reasoning_guard` logger, which logs each message once in a process."""

import logging
from collections.abc import Hashable, Sequence

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.reports import CallReport, Change

_MAX_LINE_LENGTH = 4000


def _escape_record(record: logging.LogRecord) -> bool:
    """Names come from callers and servers, so none may forge a line or drive a terminal."""
    text = record.getMessage()[:_MAX_LINE_LENGTH]
    record.msg = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    record.args = ()
    return True


logger = logging.getLogger("reasoning_guard")
logger.addFilter(_escape_record)

_ROUTINE_CAUSES = (
    *("stream_usage_added", "tier_set", "voted", "reasoning_restored", "model_kept"),
    *("effort_set", "effort_translated", "reasoning_limited"),
    *("route_moved", "route_moved_back", "setting_adopted"),
)
"""These are logged at INFO. Each move of a route has its own warning."""
# These parts never see a response or run the user's code, so only their errors are safe to quote.
_QUOTABLE_PARTS = ("store", "usage_log", "metrics")


class Log:
    def __init__(self) -> None:
        self._logged: BoundedDict[Hashable, None] = BoundedDict(5000)

    def write_once(self, key: Hashable, message: str, level: int = logging.WARNING) -> None:
        if key not in self._logged:
            self._logged.put(key, None)
            logger.log(level, "%s", message)

    def write_changes(self, report: CallReport, changes: Sequence[Change]) -> None:
        for change in changes:
            if (key := (report.route, change.cause, change.param)) not in self._logged:
                level = logging.INFO if change.cause in _ROUTINE_CAUSES else logging.WARNING
                prefix = "observed only: " if report.mode == "observe" else ""
                self.write_once(key, f"route {report.route!r}: {prefix}{change.message}", level)

    def write_fault(self, part: str, error: BaseException) -> None:
        message = f"contained a fault in {part}: {type(error).__name__}"
        message += f": {error}" if part in _QUOTABLE_PARTS else ""
        self.write_once(message, message)

    def clear_history(self) -> None:
        self._logged.clear()


log = Log()
