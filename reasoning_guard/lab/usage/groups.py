"""Spend and tokens, summed by any combination of dimensions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields

from reasoning_guard.lab.usage.database import Database
from reasoning_guard.lab.usage.facts import Measures, get_known

TAG_PREFIX = "tag:"
TIME_FORMATS = {"minute": "%Y-%m-%dT%H:%M", "hour": "%Y-%m-%dT%H:00", "day": "%Y-%m-%d", "month": "%Y-%m"}
DIMENSIONS = {
    **{
        name: f"strftime(make_timestamp(floor(started_at)::BIGINT * 1000000), '{time_format}')"
        for name, time_format in TIME_FORMATS.items()
    },
    "route": "full_route",
    **{name: name for name in ("model", "effort", "service_tier", "policy_version", "error_type")},
}
"""The SQL expression of each built-in dimension. Any other name is a tag's."""

_MAX_LISTED_TAGS = 40


@dataclass(frozen=True, slots=True)
class Group:
    """A sum covers the calls for which it is known, and is `None` if there are none."""

    key: tuple[str | None, ...] | None
    """A value for each dimension, or `None` for the sum of several groups."""
    calls: int
    unpriced: int
    partly_priced: int
    spend_usd: float | None
    estimated_usd: float | None
    """The estimate for attempts of unknown cost. It is no part of the spend."""
    input_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    reasoning_uncounted: int
    """Calls whose reasoning count is unknown or partial."""
    estimated_reasoning_tokens: int
    """The part of `reasoning_tokens` that was estimated from its text."""
    estimated_output_tokens: int
    """The part of `output_tokens` that was estimated, for streams that the guard closed."""
    cached_tokens: int | None
    usage_uncounted: int
    """Calls whose input or output count is unknown or partial."""
    cache_uncounted_input: int
    """The part of `input_tokens` that has no count of cached tokens."""


FIGURE_NAMES = tuple(each.name for each in fields(Group) if each.name != "key")


@dataclass(frozen=True, slots=True)
class Grouping:
    by: tuple[str, ...]
    rows: list[Group]
    """In order of time if they are grouped by it, then in descending order of spend plus estimate."""
    rest: Group | None
    """The sum of the groups that have no row."""
    total: Group

    def keep_costliest(self, row_count: int) -> Grouping:
        if len(self.rows) <= row_count:
            return self
        rows = sorted(self.rows, key=_get_cost_order)
        rest = _sum_groups(rows[row_count:] + ([self.rest] if self.rest else []))
        return Grouping(self.by, _sort_groups(self.by, rows[:row_count]), rest, self.total)


def normalize_dimensions(names: Sequence[str]) -> tuple[str, ...]:
    if any(not name.removeprefix(TAG_PREFIX) for name in names):
        raise ValueError(f"a name to group by is empty. Give any of {', '.join(DIMENSIONS)}, or a tag's name.")
    return tuple(
        dict.fromkeys(name if name in DIMENSIONS else _name_tag(name.removeprefix(TAG_PREFIX)) for name in names)
    )


def list_tags(dimensions: Sequence[str]) -> list[str]:
    return [name.removeprefix(TAG_PREFIX) for name in dimensions if name not in DIMENSIONS]


def check_tags(tags: Collection[str], logged_tags: Collection[str]) -> None:
    """A mistyped name would otherwise give one row of untagged calls, which looks like a result."""
    if missing_tags := [tag for tag in tags if tag not in logged_tags]:
        names = sorted(map(_name_tag, logged_tags))
        listed = ", ".join(names[:_MAX_LISTED_TAGS] + ["..."] * (len(names) > _MAX_LISTED_TAGS))
        raise ValueError(
            f"no line has the tag {' or '.join(map(repr, missing_tags))}. "
            + (f"The tags in the log are: {listed}. " if names else "The log has no tags. ")
            + f"The built-in names are: {', '.join(DIMENSIONS)}."
        )


def query_groups(database: Database, by: tuple[str, ...]) -> Grouping:
    tag_names = [name for name in by if name not in DIMENSIONS]
    values = ", ".join(DIMENSIONS.get(name) or f"tag_values[{tag_names.index(name) + 1}]" for name in by)
    rows = database.sum_measures([f"[{values}] AS group_key"], measures=FIGURE_NAMES)
    groups = [_build_group(tuple(row.group_key), row) for row in rows]
    return Grouping(by, _sort_groups(by, groups), None, _sum_groups(groups))


def _name_tag(tag: str) -> str:
    return TAG_PREFIX + tag if tag in DIMENSIONS or tag.startswith(TAG_PREFIX) else tag


def _build_group(key: tuple[str | None, ...] | None, sums: Measures) -> Group:
    return Group(
        key=key,
        calls=sums.calls,
        unpriced=sums.unpriced,
        partly_priced=sums.partly_priced,
        spend_usd=sums.known_spend_usd,
        estimated_usd=sums.estimated_usd or None,
        input_tokens=get_known(sums.input_tokens, sums.usage_uncounted),
        output_tokens=get_known(sums.output_tokens, sums.usage_uncounted),
        reasoning_tokens=get_known(sums.reasoning_tokens, sums.reasoning_uncounted),
        reasoning_uncounted=sums.reasoning_uncounted,
        estimated_reasoning_tokens=sums.estimated_reasoning_tokens,
        estimated_output_tokens=sums.estimated_output_tokens,
        cached_tokens=get_known(sums.cached_tokens, sums.usage_uncounted + sums.cache_uncounted_input),
        usage_uncounted=sums.usage_uncounted,
        cache_uncounted_input=sums.cache_uncounted_input,
    )


def _sum_groups(groups: Collection[Group]) -> Group:
    sums = {name: sum(getattr(group, name) or 0 for group in groups) for name in FIGURE_NAMES}
    return _build_group(None, Measures(**sums))


def _get_cost_order(group: Group) -> tuple[float, int, str]:
    """Ties are ordered by key, so that the order of the files does not matter."""
    return -(group.spend_usd or 0) - (group.estimated_usd or 0), -group.calls, str(group.key)


def _sort_groups(by: tuple[str, ...], groups: Iterable[Group]) -> list[Group]:
    rows = sorted(groups, key=_get_cost_order)
    if indexes := [index for index, name in enumerate(by) if name in TIME_FORMATS]:
        rows.sort(key=lambda group: [group.key[index] for index in indexes] if group.key else [])
    return rows
