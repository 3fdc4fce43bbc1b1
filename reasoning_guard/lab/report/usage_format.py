"""The figures of a usage report as text."""

from collections.abc import Mapping

from reasoning_guard.lab.report.formats import UNKNOWN, format_integer, format_significant

_MAX_LISTED_NAMES = 3


def format_route(route: str | None) -> str:
    return "(other routes)" if route is None else route


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds * 1000:z.0f} ms" if 0 < abs(seconds) < 0.9995 else f"{format_significant(seconds)} s"


def format_share(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def format_mean(mean: float | None) -> str:
    return format_integer(None if mean is None else round(mean))


def format_mix(counts: Mapping[str, int]) -> str:
    """Return the first names in `counts`, with their shares if there are several."""
    if len(counts) < 2:
        return next(iter(counts), UNKNOWN)
    total = sum(counts.values())
    names = [f"{name} {count / total:.0%}" for name, count in list(counts.items())[:_MAX_LISTED_NAMES]]
    return ", ".join(names + ["..."] * (len(counts) > _MAX_LISTED_NAMES))


def mark_estimate(figure: str, is_estimated: object) -> str:
    """Prefix `figure` with `~` if `is_estimated` is true and the figure is known."""
    return f"~{figure}" if is_estimated and figure != UNKNOWN else figure
