"""What a verifier receives, and what a vote or a best-of-n returns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from reasoning_guard.errors import GuardError
from reasoning_guard.portable import Deferred, make_error_portable
from reasoning_guard.reports import CallReport, Usage

Stopped = Literal["settled", "accepted", "exhausted", "max_cost", "max_seconds", "failures", "unvotable"]

type AnswerKind = Literal["exact", "json", "short", "math", "prose", "extracted", "refusal"]
"""How an answer is compared.

- `exact`: a label or a result of `extract`, which is compared as it is.
- `json`: a JSON value or tool calls, compared field by field.
- `short`: a marked answer, or a response that is only a short answer.
- `math`: the same, in a box or in LaTeX.
- `prose`: the whole of any other text.
- `extracted`: the words that the reader quoted from prose.
"""


class Vote(NamedTuple):
    """What one response votes for."""

    kind: AnswerKind | None = None
    """`None` if it abstains."""
    answer: Any = None
    """As the caller gets it."""
    value: Any = None
    """As it is compared: text, or plain JSON."""
    tools: tuple[str, ...] = ()
    """The sorted names of the tools that it calls."""


NO_VOTE = Vote()


@dataclass(frozen=True, eq=False)
class Sample:
    """One guarded call of a selection."""

    report: CallReport = field(repr=False)
    prompt: str = field(default="", repr=False)
    """The request's instructions and its conversation, as text."""
    text: str = ""
    """The response's text or, for a tool call, its arguments."""
    vote: Vote = field(default=NO_VOTE, repr=False)
    parsed: Any = None
    """Its structured output: the model that `parse` gives, or plain JSON."""
    score: bool | float | None = None
    """The verifier's result. `None` is unscored, which is not the same as wrong."""
    error: Exception | None = None
    """What the call, the extractor or the verifier raised."""
    usable: bool = False
    """False for a sample that failed, was filtered, truncated or refused, or could not be parsed."""
    privacy_params: Mapping[str, Any] = field(default=frozendict(), repr=False)
    """The request's settings, such as `store`, that also hold for any call that repeats its text."""
    fingerprint: tuple[Hashable, ...] = field(default=(), repr=False)
    """The response's id, followed by what a cached copy of it would share."""
    deferred_response: Deferred = field(default_factory=Deferred, repr=False)

    @property
    def answer(self) -> Any:
        return self.vote.answer

    @property
    def usage(self) -> Usage:
        return self.report.usage

    @property
    def response(self) -> Any:
        """The SDK's response, built on first use. `None` if the call raised."""
        return self.deferred_response.get()

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error": self.error and make_error_portable(self.error)}


@dataclass(frozen=True, slots=True)
class FieldVote:
    value: Any
    """The winner's, as plain JSON."""
    agreement: float | None
    """The share of the samples that gave it. `None` for a field in `ignore`."""


@dataclass(frozen=True)
class Selection:
    answer: Any
    """The winner's complete answer. For `best_of`, its whole text, unless it is structured or extracted."""
    winner: Sample | None = field(repr=False)
    tally: dict[Hashable, int]
    """Votes per answer in the deciding stage, the winner's first. An unhashable answer is given as JSON."""
    agreement: float
    """The winner's share of all samples drawn; for a record, that of its least agreed field. It is not correctness."""
    tied: bool
    """Whether another answer did as well. The one that appeared first wins."""
    stopped: Stopped
    waves: int
    samples: tuple[Sample, ...] = field(repr=False)
    report: CallReport = field(repr=False)
    """Sums every sample, and every guarded call that the verifier or the reader made."""
    fields: Mapping[str, FieldVote] = field(default_factory=dict, repr=False)
    """For a record, each field by its path, such as `total` or `items.0.sku`."""
    stragglers: int = 0
    """Spare samples that were still in flight. They are counted when they end, but not in this report's cost."""
    deferred_response: Deferred = field(default_factory=Deferred, repr=False, compare=False)

    @property
    def response(self) -> Any:
        """The winner's response, whose report is this selection's."""
        return self.deferred_response.get()

    @property
    def usage(self) -> Usage:
        return self.report.usage

    @property
    def cost_usd(self) -> float | None:
        return self.report.cost_usd


class NoAnswerError(GuardError, ValueError):
    """Most samples gave no answer or refused, or the verifier accepted none."""

    selection: Selection
