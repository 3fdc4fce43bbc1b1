"""A whole policy, and the rules that it gives each route."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple
lazy import difflib
lazy import tomllib

from pydantic import Field, ValidationError
lazy from genai_prices.data_snapshot import get_snapshot

from reasoning_guard.context import MAX_NAME_LENGTH, check_route_name
from reasoning_guard.errors import PolicyError
from reasoning_guard.policy.error_messages import format_validation_error, suggest_choices
from reasoning_guard.policy.rules import Budget, Match, NamedBudget, Rules
from reasoning_guard.registry.facts import ModelFacts, TomlTable
from reasoning_guard.registry.host_facts import HostFacts
from reasoning_guard.registry.hosts import find_host, load_server_kinds, normalize_address
from reasoning_guard.registry.models import UNKNOWN, find_model, load_model_ids
from reasoning_guard.reports import SHADOW_SUFFIX, Change
from reasoning_guard.text_files import read_text

MAX_FILE_BYTES = 1_000_000
_MAX_COMPARED_TABLES = 200
_MIN_SIMILARITY = 0.82
# Text that is copied from a web page has no-break spaces, which TOML allows only in strings and comments.
_TOML_STRING_OR_NO_BREAK_SPACE = r"""(?s)(("{3}|'{3}).*?\2|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*)|\xa0"""


class AppliedBudget(NamedTuple):
    name: str
    """The key in `[budgets]`, or the table that set it. Routes with the same name share the budget."""
    terms: Budget
    each: str | None = None

    def __str__(self) -> str:
        return f"{self.name} (${self.terms.usd:g} per {self.terms.per}{f' for each {self.each}' if self.each else ''})"


class Route(NamedTuple):
    name: str
    rules: Rules
    table: str | None
    """The most specific `[routes.*]` table that matched."""
    budgets: tuple[AppliedBudget, ...]
    tables: tuple[str, ...]
    """All that set its rules, from the least specific."""
    policy_version: str | None
    notices: tuple[Change, ...] = ()


class Policy(TomlTable):
    """A validated policy. `Policy(**tables)` takes the tables of a policy file."""

    defaults: Rules = Rules.model_construct()
    routes: dict[str, Rules] = Field(default_factory=dict)
    budgets: dict[str, NamedBudget] = Field(default_factory=dict)
    models: dict[str, ModelFacts] = Field(default_factory=dict)
    hosts: dict[str, HostFacts] = Field(default_factory=dict)

    def __init__(self, /, **tables: Any) -> None:
        try:
            super().__init__(**tables)
        except ValidationError as error:
            raise PolicyError(format_validation_error(error, Policy)) from None
        self._check_likes()
        self._check_hosts()
        self._check_budget_names()
        self._check_matches()

    @classmethod
    def load(cls, source: PolicySource) -> Policy:
        """Read a policy from a TOML file or from a mapping of the same shape."""
        if isinstance(source, Policy):
            return source
        try:
            return cls(**(source if isinstance(source, Mapping) else _read_toml(source)))
        except (PolicyError, OSError, ValueError, RecursionError) as error:
            name = "policy" if isinstance(source, Mapping) else os.fspath(source)
            raise PolicyError(f"{name}: {getattr(error, 'strerror', None) or error}") from None

    def resolve_route(self, name: str) -> Route:
        """Merge the matching tables into `[defaults]`, from the least specific pattern to the exact name."""
        if name.endswith(SHADOW_SUFFIX):
            base = self.resolve_route(name.removesuffix(SHADOW_SUFFIX))
            shared = tuple(budget for budget in base.budgets if not budget.each)  # no tenant asked for a shadow
            return base._replace(name=name, table=base.table and base.table + SHADOW_SUFFIX, budgets=shared, notices=())
        prefixes = (name[:length] for length in range(len(name) + 1))
        matching = [
            entry
            for prefix in prefixes
            for entry in self._tables_by_prefix.get(prefix, ())
            if route_matches(entry[1], name)
        ]
        tables = [key for _, key in sorted(matching, key=lambda e: (e[1] == name, len(e[1].replace("*", "")), e[0]))]
        rules, budget_name = self.defaults, "defaults"
        for key in tables:
            rules = rules.model_copy(update=self.routes[key].get_explicit_fields())
            budget_name = key if self.routes[key].budget else budget_name
        budgets = [AppliedBudget(budget_name, rules.budget)] if rules.budget else []
        for budget_key, budget in self.budgets.items():
            if budget.routes is None or any(route_matches(pattern, name) for pattern in budget.routes):
                budgets.append(AppliedBudget(budget_key, budget, budget.each))
        is_unmatched = name != "default" and not any(key.strip("*") for key in tables)
        notices = self._describe_similar_table(name) if is_unmatched else ()
        names = ("defaults",) * bool(self.defaults.model_fields_set) + tuple(f"routes.{key}" for key in tables)
        return Route(name, rules, tables[-1] if tables else None, tuple(budgets), names, self.version, notices)

    @cached_property
    def version(self) -> str | None:
        """A hash of the values, which comments and spacing do not change. `None` for an empty policy."""
        values = self.model_dump(exclude_unset=True, warnings=False)
        return hashlib.sha256(repr(values).encode()).hexdigest()[:8] if values else None

    @cached_property
    def matches(self) -> dict[str, Match]:
        return {name: rules.match for name, rules in self.routes.items() if rules.match}

    def match_route(self, model: str, tool_names: Collection[str]) -> str | None:
        """Return the first route whose `match` conditions the call meets."""
        for name, match in self.matches.items():
            has_tools = all(any(route_matches(tool, each) for each in tool_names) for tool in match.tools)
            if has_tools and route_matches(match.model or "*", model):
                return name
        return None

    @cached_property
    def all_budgets(self) -> dict[str, AppliedBudget]:
        named = {name: AppliedBudget(name, budget, budget.each) for name, budget in self.budgets.items()}
        return self._list_table_budgets() | named

    @cached_property
    def has_max_effort(self) -> bool:
        return any(rules.max_effort for rules in (self.defaults, *self.routes.values()))

    def has_budget(self) -> bool:
        return bool(self.all_budgets)

    @cached_property
    def _tables_by_prefix(self) -> dict[str, list[tuple[int, str]]]:
        """Each table's index and name, by the text before its first `*`, so that a lookup need not scan them all."""
        tables: dict[str, list[tuple[int, str]]] = {}
        for index, key in enumerate(self.routes):
            tables.setdefault(key.partition("*")[0], []).append((index, key))
        return tables

    def _list_table_budgets(self) -> dict[str, AppliedBudget]:
        tables = [*self.routes.items(), ("defaults", self.defaults)]
        return {name: AppliedBudget(name, rules.budget) for name, rules in tables if rules.budget}

    def _describe_similar_table(self, name: str) -> tuple[Change, ...]:
        """Names that differ only in their digits are a numbered series, not a misspelling."""
        for key in list(self.routes)[:_MAX_COMPARED_TABLES]:
            stem, wildcard, _ = key.partition("*")
            compared = name[: len(stem)] if wildcard else name
            similarity = difflib.SequenceMatcher(None, compared.lower(), stem.lower())
            is_similar = similarity.quick_ratio() >= _MIN_SIMILARITY and similarity.ratio() >= _MIN_SIMILARITY
            if is_similar and re.sub(r"\d+", "", compared) != re.sub(r"\d+", "", stem):
                message = f"no policy table matches this route, so it gets [defaults]. Did you mean {key!r}?"
                return (Change("route_unmatched", "route", name, key, message, applied=False),)
        return ()

    def _check_matches(self) -> None:
        if self.defaults.match:
            raise PolicyError("defaults.match: it belongs in the [routes.*] table of the route that it selects.")
        for name in self.matches:
            try:
                check_route_name(name)
            except ValueError as error:
                raise PolicyError(f'routes."{name}".match: {error}') from None
            if "*" in name:
                raise PolicyError(f'routes."{name}".match: a table with a `match` names one route, so it has no `*`.')

    def _check_budget_names(self) -> None:
        for name in self.budgets.keys() & self._list_table_budgets().keys():
            raise PolicyError(f"budgets.{name}: the table {name!r} has a `budget` of that name. Rename one of them.")
        for name in self.budgets:
            if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
                raise PolicyError(f"budgets: a name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}.")

    def _check_likes(self) -> None:
        for url, host in self.hosts.items():
            if host.like is not None and host.like not in load_server_kinds():
                hint = suggest_choices(host.like, load_server_kinds())
                raise PolicyError(f'hosts."{url}".like: {host.like!r} is not a known kind of server. {hint}')
        for tables in (self.models, *(host.models for host in self.hosts.values())):
            visible = self.models | tables
            for name, facts in tables.items():
                if (like := facts.like) != name and like in visible and visible[like].like == name:
                    raise PolicyError(f'models."{name}".like: {name!r} and {like!r} are each like the other.')
                if like is None or like in load_model_ids():
                    continue
                others = {key: table for key, table in visible.items() if key != name}
                if find_model(like, [others]) is UNKNOWN:
                    hint = suggest_choices(like, [*load_model_ids(), *others])
                    raise PolicyError(f'models."{name}".like: {like!r} is not a known model. {hint}')

    def _check_hosts(self) -> None:
        for url, facts in self.hosts.items():
            if facts.provider and facts.provider not in (providers := _list_price_providers()):
                hint = suggest_choices(facts.provider, providers)
                raise PolicyError(f'hosts."{url}".provider: genai-prices has no provider {facts.provider!r}. {hint}')
            if facts.continues and not find_host(normalize_address(url), self.hosts).continuation:
                supported = ", ".join(name for name, kind in load_server_kinds().items() if kind.continuation)
                raise PolicyError(
                    f'hosts."{url}".continues: give its `continuation`, or a `like` that has one: {supported}.'
                )


PolicySource = Policy | Mapping[str, Any] | str | os.PathLike[str]


def route_matches(pattern: str, name: str) -> bool:
    """Only `*` is a wildcard: brackets and question marks in a route's name are literal."""
    return name == pattern or ("*" in pattern and fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]")))


def _list_price_providers() -> list[str]:
    return [provider.id for provider in get_snapshot().providers]


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        return tomllib.loads(re.sub(_TOML_STRING_OR_NO_BREAK_SPACE, lambda match: match[1] or " ", text))
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{error}, at {error.doc[error.pos :].partition('\n')[0]!r:.30}. It must be TOML.") from None
