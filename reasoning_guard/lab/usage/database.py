"""The fact table, in a temporary DuckDB database. All SQL text is the package's own: users' values are only data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
from msgspec.json import Encoder

from reasoning_guard.lab.usage.facts import MEASURE_TYPES, Facts

MAX_ROUTES = 500
"""The costliest routes have their own row. The others share the route `None`."""
SELECTED = "section = 'selected'"
TOTAL = sentinel("TOTAL")
"""The key of the sum over all routes."""

type RouteKey = str | TOTAL | None
type RouteCounts = defaultdict[RouteKey, Counter[Any]]

_FIELD_NAMES = frozenset(Facts.__struct_fields__)
_COLUMN_TYPES = (
    {name: "VARCHAR" for name in Facts.__annotations__ if name != "group_key"}
    | {name: "BIGINT" if kind is int else "DOUBLE" for name, kind in MEASURE_TYPES.items()}
    | dict.fromkeys(("started_at", "first_token_s"), "DOUBLE")
    | dict.fromkeys(("cap", "length"), "BIGINT")
    | dict.fromkeys(("has_error", "is_truncated"), "BOOLEAN")
    | dict.fromkeys(("tag_values", "request_errors", "changes", "observed_changes"), "VARCHAR[]")
)
_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "128MB",  # beyond it, DuckDB spills to the temporary directory
    "threads": 1,  # floats are summed in one order, so the same log always gives the same figures
}
_CREATE_VIEWS = f"""
    CREATE TABLE top_routes AS
        SELECT route FROM facts WHERE section <> 'replay' GROUP BY route
        ORDER BY coalesce(sum(spend_usd), 0) + coalesce(sum(estimated_usd), 0) DESC, count(*) DESC, route
        LIMIT {MAX_ROUTES};
    CREATE VIEW calls AS
        SELECT facts.* REPLACE (top_routes.route AS route), facts.route AS full_route
        FROM facts LEFT JOIN top_routes ON facts.route = top_routes.route
"""


class Database:
    """Queries on the view `calls`, whose columns are the attributes of `Facts`. A default value is NULL."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def fetch_rows(self, query: str, parameters: Sequence[object] = ()) -> Iterator[tuple[Any, ...]]:
        result = self._connection.execute(query, parameters)
        while rows := result.fetchmany(10_000):
            yield from rows

    def sum_measures(
        self, keys: Sequence[str], where: str = SELECTED, measures: Iterable[str] = MEASURE_TYPES
    ) -> Iterator[Facts]:
        """Yield a row for each group. A key is a column, or `expression AS column`."""
        measures = list(measures)
        names = [*(key.rpartition(" ")[2] for key in keys), *measures]
        columns = ", ".join([*keys, *(f"sum({name})" for name in measures)])
        for row in self.fetch_rows(f"SELECT {columns} FROM calls WHERE {where} GROUP BY ALL"):
            pairs = zip(names, row, strict=True)
            yield Facts(**{name: value for name, value in pairs if value is not None and name in _FIELD_NAMES})

    def count_values(self, expressions: Sequence[str], where: str = SELECTED) -> list[RouteCounts]:
        """Count each expression's non-null values, or the items of its lists, on each route and in `TOTAL`."""
        results: list[RouteCounts] = [defaultdict(Counter) for _ in expressions]
        query = f"SELECT count(*), route, {', '.join(expressions)} FROM calls WHERE {where} GROUP BY ALL"
        for count, route, *values in self.fetch_rows(query):
            for counts, value in zip(results, values, strict=True):
                for item in () if value is None else value if isinstance(value, list) else (value,):
                    counts[route][item] += count
                    counts[TOTAL][item] += count
        return results


@contextmanager
def open_database(rows: Iterable[Facts]) -> Iterator[Database]:
    """Load `rows`. DuckDB can reach only one private directory, which is deleted on exit."""
    with TemporaryDirectory(prefix="reasoning-guard-") as directory:
        facts_path = Path(directory, "facts.jsonl")
        with facts_path.open("wb") as file:
            file.writelines(map(Encoder().encode_lines, batched(rows, 100, strict=False)))
        with duckdb.connect(config=_CONFIG | {"temp_directory": directory}) as connection:
            connection.execute("SET allowed_directories = ?", [[directory]])
            connection.execute("SET enable_external_access = false; SET enable_progress_bar = false")
            connection.execute(
                "CREATE TABLE facts AS SELECT * REPLACE (coalesce(section, 'selected') AS section) "
                "FROM read_json(?, columns = ?, format = 'newline_delimited', hive_partitioning = false)",
                [str(facts_path), _COLUMN_TYPES],
            )
            connection.execute(_CREATE_VIEWS)
            yield Database(connection)
