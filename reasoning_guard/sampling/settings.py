"""The options of one vote or best-of-n."""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from reasoning_guard.policy.labels import Labels, LabelSet
from reasoning_guard.policy.rules import MAX_SAMPLES, CascadeStage, Reader, Vote
from reasoning_guard.registry.facts import Effort
from reasoning_guard.sampling import stopping
from reasoning_guard.sampling.selection import Sample
from reasoning_guard.sampling.stopping import StopRule

Strategy = Literal["vote", "best_of"]
Score = bool | float | None
Verifier = Callable[[Sample], object]
"""It may be async. A number is a score, `None` is unscored, and anything else counts by its truth value."""
Rule = Literal["thrifty", "fixed", "beta"] | int | StopRule
Same = Callable[[Any, Any], bool | Awaitable[bool]]
ReaderOption = bool | Reader | Mapping[str, Any]
Ladder = Sequence[CascadeStage | Mapping[str, Any]]

_NAMED_RULES = {"thrifty": stopping.thrifty(), "fixed": stopping.fixed(), "beta": stopping.beta()}
_CASCADE_RULE = stopping.thrifty(15)
"""Only contested questions reach a cascade's last stage, and on those further samples gain little."""
_RECORD_RULE, _MIN_RECORD_FIELDS = stopping.thrifty(60), 5
"""A lead of 2. Every field must reach the lead, so a lead of 3 would cost a third more for little gain."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    strategy: Strategy
    n: int = 9
    rule: Rule = "thrifty"
    verifier: Verifier | None = None
    accept_at: float | None = None
    extract: Callable[[str], Any] | None = None
    field: str | None = None
    ignore: Sequence[str] = ()
    same: Same | None = None
    choices: Labels | None = None
    reader: ReaderOption | None = None
    spare: int = 0
    effort: Effort | None = None
    ladder: Ladder = ()
    wave: int | None = None
    concurrency: int = 8
    max_cost_usd: float | None = None
    max_seconds: float | None = None
    max_failures: int | None = None
    verifier_timeout: float | None = 120
    is_route_vote: bool = False
    """The caller made a plain call, and the route's policy votes on it."""

    def __post_init__(self) -> None:
        for name, minimum in (("n", 1), ("wave", 1), ("spare", 0), ("concurrency", 1), ("max_failures", 0)):
            value = getattr(self, name)
            is_unset = value is None and name in ("wave", "max_failures")
            if not is_unset and not (type(value) is int and minimum <= value <= MAX_SAMPLES):
                raise ValueError(f"{name} must be an integer from {minimum} to {MAX_SAMPLES}, not {value!r}.")
        for name in ("max_cost_usd", "max_seconds", "verifier_timeout"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}.")
        if self.strategy == "best_of" and not callable(self.verifier):
            raise TypeError("best_of needs a verifier: a function from a Sample to a bool or a score.")
        if self.extract and self.field:
            raise ValueError("Pass extract or field, not both.")
        if not isinstance(self.ignore, list | tuple | Set) or not all(isinstance(name, str) for name in self.ignore):
            raise TypeError(f'ignore must be a list of field names, such as ["reason"], not {self.ignore!r:.60}.')
        _ = self.labels, self.get_stop_rule()  # invalid `choices` or `rule` must raise before any sample is sent
        if self.same and self.ignore:
            raise ValueError("Pass same or ignore, not both: same compares whole answers.")

    @classmethod
    def from_route(cls, vote: Vote) -> Settings:
        return cls(strategy="vote", is_route_vote=True, **dict(vote))

    @classmethod
    def from_call(cls, strategy: Strategy, options: Mapping[str, Any], vote: Vote | None) -> Settings:
        """`options` override those of the route's `vote` table."""
        inherited = vote.get_explicit_fields() if vote and strategy == "vote" else {}
        if "extract" in options:
            inherited.pop("field", None)
        if "same" in options:
            inherited.pop("ignore", None)
        merged: dict[str, Any] = {**inherited, **options}
        return cls(strategy=strategy, **merged)

    @cached_property
    def labels(self) -> LabelSet | None:
        return None if self.choices is None else LabelSet(self.choices)

    def get_reader(self) -> Reader | None:
        """On a route's vote, which its callers did not request, the reader is off unless the policy enables it."""
        reader = self.reader
        if reader is None:
            reader = self.choices is not None or not self.is_route_vote
        if reader is False or self.strategy != "vote" or self.extract:
            return None
        return Reader() if reader is True else Reader.model_validate(reader)

    def list_stages(self) -> list[CascadeStage]:
        """Return the stages of `ladder`, and then the call's own model and effort."""
        return [
            *(CascadeStage.model_validate(rung) for rung in self.ladder),
            CascadeStage(n=self.n, effort=self.effort),
        ]

    def get_stop_rule(self, field_count: int = 0) -> StopRule:
        if callable(self.rule):
            return self.rule
        if isinstance(self.rule, int):
            return stopping.lead(self.rule)
        if self.rule not in _NAMED_RULES:
            raise ValueError(f"rule must be {', '.join(_NAMED_RULES)}, a lead or a function, not {self.rule!r}.")
        if self.rule == "thrifty" and (self.ladder or field_count >= _MIN_RECORD_FIELDS):
            return _CASCADE_RULE if self.ladder else _RECORD_RULE
        return _NAMED_RULES[self.rule]
