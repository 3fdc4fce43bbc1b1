"""Time ranges in UTC, and their syntax on the command line."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

_FORMS = "a date (2026-03-01), a month (2026-03), a time (2026-03-01T09:30), a span back from now (15min, 12h, 7d, 2w)"
_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_DAY = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Period:
    """`since` is included and `until` is not, so periods that meet share no call. `None` is an open end."""

    since: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if any(end and end.tzinfo is None for end in (self.since, self.until)):
            raise ValueError("the ends of a period need a time zone")
        if self.since and self.until and self.since >= self.until:
            raise ValueError(f"the period {self} is empty: it must start before it ends")

    def __str__(self) -> str:
        since = f"from {_format_time(self.since)} " if self.since else ""
        until = f"until just before {_format_time(self.until)} " if self.until else ""
        return f"{since}{until}UTC" if since or until else "at any time"

    @classmethod
    def parse(cls, since: str | None = None, until: str | None = None, *, now: datetime | None = None) -> Period:
        """A day or a month counts whole, at either end."""
        now = now or datetime.now(UTC)
        return cls(
            None if since is None else _parse_bounds(since, now)[0],
            None if until is None else _parse_bounds(until, now)[1],
        )

    @classmethod
    def parse_range(cls, text: str, *, now: datetime | None = None) -> Period:
        """One day, one month, or `SINCE..UNTIL`."""
        since, dots, until = text.partition("..")
        if dots:
            return cls.parse(since, until, now=now)
        start, end = _parse_bounds(text, now or datetime.now(UTC))
        if start == end:
            raise ValueError(f"{text!r} is an instant. Give a day, a month, or two ends, such as 14d..7d.")
        return cls(start, end)

    def get_timestamps(self) -> tuple[float, float]:
        """Return the bounds as Unix times."""
        return (
            self.since.timestamp() if self.since else float("-inf"),
            self.until.timestamp() if self.until else float("inf"),
        )

    def get_previous(self) -> Period:
        """Return the preceding period: as many whole months, or else the same duration."""
        if not (self.since and self.until):
            raise ValueError("only a period with both ends has one before it")
        since, until = self.since.astimezone(UTC), self.until.astimezone(UTC)
        if since == _get_month_start(since) and until == _get_month_start(until):
            return Period(_get_month_start(since, (since.year - until.year) * 12 + since.month - until.month), since)
        if until - since > since - datetime.min.replace(tzinfo=UTC):
            raise ValueError(f"the period {self} is too long to have one before it")
        return Period(since - (until - since), since)


def _parse_bounds(original_text: str, now: datetime) -> tuple[datetime, datetime]:
    """Return the start and end of what the text names, which are the same for an instant."""
    text = original_text.strip().lower()
    if re.fullmatch(r"\d{1,2}[-/.]\d{1,2}([-/.]\d{2,4})?([ t].*)?", text):
        raise ValueError(f"{original_text!r} is ambiguous: day and month come in either order. Write YYYY-MM-DD.")
    if re.fullmatch(r"\d+ ?m", text):
        raise ValueError(f"{original_text!r} is ambiguous: write minutes as 30min, and months as 90d or 2026-03.")
    try:
        if text in _DAYS_AGO:
            day = now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - _DAYS_AGO[text] * _DAY
            return day, day + _DAY
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|min|h|d|w)", text):
            instant = now - timedelta(**{_UNITS[span[2]]: float(span[1])})
            return instant, instant
        if date := re.fullmatch(r"(\d{4})[-/](\d{1,2})(?:[-/](\d{1,2}))?", text):
            start = datetime(int(date[1]), int(date[2]), int(date[3] or 1), tzinfo=UTC)
            return start, start + _DAY if date[3] else _get_month_start(start, 1)
        if re.match(r"\d{4}-\d\d-\d\d[t ]\d", text):
            instant = datetime.fromisoformat(text.removesuffix(" utc").upper())
            instant = instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC)
            return instant, instant
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{original_text!r} is not a real date or time: {error}") from None
    raise ValueError(f"cannot read {original_text!r} as a time. Give {_FORMS}, today or yesterday.")


def _get_month_start(instant: datetime, months_later: int = 0) -> datetime:
    year, month = divmod(instant.year * 12 + instant.month - 1 + months_later, 12)
    return datetime(year, month + 1, 1, tzinfo=UTC)


def _format_time(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M:%S}".removesuffix(":00")
