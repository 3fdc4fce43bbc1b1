"""The policies that a route can run, and the `[routes.*]` block for each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from reasoning_guard.context import check_route_name
from reasoning_guard.lab.data.records import Setting
from reasoning_guard.registry.facts import RANK
from reasoning_guard.registry.models import find_model

Rule = Literal["thrifty", "fixed", "beta"] | int

MAX_VOTE_SIZE = 40
_SIZES = (3, 5, 9, 15)
_RULES: tuple[Rule, ...] = (2, 3, "thrifty", "beta")
_TOP_RULES: tuple[Rule, ...] = (2, "thrifty")
_FIRST_STAGE_SIZES = (2, 3, 4)
_STOP_DESCRIPTIONS = {
    "fixed": "",
    "thrifty": " (stop when another call is not worth its cost)",
    "beta": " (stop at 95% confidence)",
}


@dataclass(frozen=True, slots=True)
class Strategy:
    """Up to `n` samples of `setting`, asked only if `agree` samples of `cheap` do not all agree."""

    setting: Setting
    n: int = 1
    rule: Rule = "fixed"
    cheap: Setting | None = None
    agree: int = 0

    def __str__(self) -> str:
        """The identifier in JSON output. Text for people uses `format_description`."""
        rule = f"lead {self.rule}" if isinstance(self.rule, int) else self.rule
        top = f"{self.setting} x{self.n}" + (f" {rule}" if self.n > 1 else "")
        return f"{self.cheap} x{self.agree}, then {top}" if self.cheap else top

    def format_description(self) -> str:
        text = f"one call to {self.setting}"
        if self.n > 1:
            stop = (
                f" (stop at a {self.rule}-vote lead)" if isinstance(self.rule, int) else _STOP_DESCRIPTIONS[self.rule]
            )
            text = f"a majority vote of up to {self.n} calls to {self.setting}{stop}"
        return f"{self.agree} calls to {self.cheap} and, if they disagree, {text}" if self.cheap else text

    def build_rules(
        self, field: str | None = None, choices: Sequence[str] = (), ignore: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Return the route's table. It also sets the keys by which `[defaults]` could change what was measured."""
        top, cheap = self.setting, self.cheap
        efforts = sorted((s.effort for s in (top, cheap) if s and s.effort), key=lambda effort: RANK[effort])
        rules: dict[str, Any] = {"mode": "enforce", "model": top.model}
        if top.effort:
            rules |= {"effort": top.effort, "min_effort": efforts[0], "max_effort": efforts[-1]}
        rules |= {"max_cap": top.cap, "headroom": "enforce", "truncation_retries": 0, "force_answer": False}
        rules["vote"] = self._build_vote(field, choices, ignore) if self.n > 1 or cheap else False
        return _drop_none(rules)

    def _build_vote(self, field: str | None, choices: Sequence[str], ignore: Sequence[str]) -> dict[str, Any]:
        vote: dict[str, Any] = {"n": self.n, "rule": self.rule if self.n > 1 else None, "field": field}
        if ignore:
            vote["ignore"] = list(ignore)
        if choices:
            vote |= {"choices": list(choices), "reader": False}  # as simulated
        if self.cheap:
            vote["effort"] = self.setting.effort
            vote["ladder"] = [_drop_none({"model": self.cheap.model, "effort": self.cheap.effort, "n": self.agree})]
        return _drop_none(vote)

    def format_block(
        self, route: str, field: str | None = None, choices: Sequence[str] = (), ignore: Sequence[str] = ()
    ) -> str:
        lines = [f"{key} = {_format_toml(value)}" for key, value in self.build_rules(field, choices, ignore).items()]
        return "\n".join([f"[routes.{_format_toml(check_route_name(route))}]", *lines])


def list_strategies(depths: Mapping[Setting, int]) -> Iterator[Strategy]:
    """Yield what can be simulated from each setting's samples per question. `depths` is sorted by cost."""
    for setting, depth in depths.items():
        yield Strategy(setting)
        # A lead that needs most of the n samples is the same vote as a smaller lead.
        yield from (
            Strategy(setting, n, rule) for n in _list_vote_sizes(depth) for rule in _RULES if n > 5 or rule == 2
        )
    for cheap, top in combinations(depths, 2):
        if _can_cascade(cheap, top):
            votes = [(n, rule) for n in _list_vote_sizes(depths[top]) for rule in _TOP_RULES if n > 3 or rule == 2]
            for agree in (size for size in _FIRST_STAGE_SIZES if size <= depths[cheap]):
                yield Strategy(top, cheap=cheap, agree=agree)
                yield from (Strategy(top, n, rule, cheap=cheap, agree=agree) for n, rule in votes)


def _list_vote_sizes(depth: int) -> list[int]:
    max_size = min(depth, MAX_VOTE_SIZE)
    if max_size < 3:
        return []
    return [*(n for n in _SIZES if n < max_size), max_size]


def _can_cascade(cheap: Setting, top: Setting) -> bool:
    """A route has one cap for all its stages, and a stage that names no effort gets the route's."""
    keeps_its_effort = bool(cheap.effort) or not top.effort or find_model(cheap.model).reasoning is False
    return cheap.cap == top.cap and keeps_its_effort


def _drop_none(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def _format_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
