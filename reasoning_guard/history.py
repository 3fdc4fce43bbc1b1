"""The recent response lengths of one route, model and effort, and the cap that they call for."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

WINDOW = 1000
"""The number of lengths that are kept."""
RELIABLE_COUNT = 50
"""Below this, a history is short: it has not seen its tail, and every new length counts at once."""

_TAIL_QUANTILE = 0.997
_REFRESH_INTERVAL = 100
_MAX_LENGTH = 2**31 - 1


class HistoryKey(NamedTuple):
    host: str
    route: str
    model: str
    effort: str


@dataclass(frozen=True, slots=True, eq=False)
class Summary:
    count: int = 0
    mean: float = 0.0
    finished: int = 0
    """How many were not truncated. The quantiles are of these, since a truncation does not show the cap needed."""
    finished_tokens: int = 0
    p90: int = 0
    p95: int = 0
    tail: int = 0
    """The p99.7."""
    longest: int = 0


def summarize(lengths: Sequence[int]) -> Summary:
    """A negative length is a response that was truncated there."""
    if not lengths:
        return Summary()
    ordered = sorted(lengths)
    truncated = [-length for length in reversed(ordered[: bisect_left(ordered, 0)])]
    finished = ordered[len(truncated) :]
    mean = (sum(finished) + sum(truncated)) / len(ordered)
    if not finished:
        return Summary(count=len(ordered), mean=mean)

    cumulative = list(accumulate(compute_weights(finished, truncated))) if truncated else range(1, len(finished) + 1)
    p90, p95, tail = (
        finished[bisect_left(cumulative, share * cumulative[-1] - 1e-9)] for share in (0.9, 0.95, _TAIL_QUANTILE)
    )
    return Summary(
        count=len(ordered),
        mean=mean,
        finished=len(finished),
        finished_tokens=sum(finished),
        p90=p90,
        p95=p95,
        tail=tail,
        longest=finished[-1],
    )


def compute_weights(finished: Sequence[int], truncated: Sequence[int]) -> list[float]:
    """Kaplan-Meier: a truncated response's weight is shared among the longer responses.

    Otherwise a cap would hide the very responses that show it to be too small.
    """
    weights: list[float] = []
    weight, at_risk = 1.0, len(finished) + len(truncated)
    for length in truncated:
        ended = bisect_right(finished, length) - len(weights)
        weights += [weight] * ended
        at_risk -= ended + 1
        weight += weight / max(at_risk, 1)
    return weights + [weight] * (len(finished) - len(weights))


class History:
    """Safe across threads without a lock: each change is one operation on an array."""

    def __init__(self, *, shared: bool = False) -> None:
        self._lengths = array("i")
        self._unsent: deque[int] | None = deque(maxlen=WINDOW) if shared else None
        self._unsummarized = 0
        self.summary = Summary()

    def add(self, tokens: int, *, is_truncated: bool = False) -> None:
        tokens = min(tokens, _MAX_LENGTH)
        length = -tokens if is_truncated else tokens
        self._lengths.append(length)
        if self._unsent is not None:
            self._unsent.append(length)
        self._unsummarized += 1
        summary = self.summary
        # A length above the tail can raise the cap, so it counts at once. Others wait longer as the history grows.
        interval = min(_REFRESH_INTERVAL, summary.finished // RELIABLE_COUNT * 10)
        if length > summary.tail or self._unsummarized >= interval:
            self._refresh()

    @property
    def last_length(self) -> int:
        """Negative if the latest response was truncated, and 0 if there is none."""
        return self._lengths[-1] if self._lengths else 0

    def take_unsent(self) -> list[int]:
        unsent = self._unsent
        return [unsent.popleft() for _ in range(len(unsent))] if unsent else []

    def merge_stored(self, stored: Sequence[int]) -> None:
        """Takes the store's window, which includes what this worker sent.

        A length added meanwhile may be missed here. It comes back with the next exchange.
        """
        merged = array("i", stored)
        merged.extend(list(self._unsent or ()))
        # A store that lost its data must not make a warm worker cold.
        self._lengths = self._lengths[: max(len(self._lengths) - len(merged), 0)] + merged
        self._refresh()

    def _refresh(self) -> None:
        self._unsummarized = 0
        del self._lengths[:-WINDOW]
        self.summary = summarize(self._lengths)


DEFAULT_CAP = 25_000
"""OpenAI's advice for a workload whose usage is not known yet."""

_P95_MARGIN, _MIN_P95_MARGIN, _TAIL_MARGIN = 1.5, 1.15, 1.4
_SAMPLING_ERROR = 2
"""After n responses, the tail's margin is multiplied by 1 + 2/sqrt(n)."""
_FREQUENT_TRUNCATION_RATE = 0.03
_MAX_WASTE_RATIO = 0.5
"""The tokens that truncations at the proven cap may cost, over those of the completed responses."""
_PRIOR_TRUNCATIONS = 20
"""Responses that never finish end last, so a short history has not yet seen those in flight."""


class CapEstimate(NamedTuple):
    recommended_cap: int = DEFAULT_CAP
    p95: int | None = None
    """`None` until a response has completed."""
    mean: int = 0
    """Of the completed responses."""
    is_near_cap: bool = False
    """Completed responses come close to the caller's cap, or exceed it."""
    proven_cap: int = 0
    """The part of `recommended_cap` that has paid off. 0 until a response has needed more than the caller's cap."""
    truncation_risk: float = 1.0
    """A bound on the chance that a call in flight ends truncated. Where runaways are common, they outlast the rest."""
    is_reliable: bool = False
    is_often_truncated: bool = False
    """Many calls end truncated, so the next truncation is probably a response that never finishes."""


@lru_cache(maxsize=64)  # a busy route's summaries change once in a hundred calls
def estimate_cap(outputs: Summary, reasoning: Summary, caller_cap: int | None, factor: float | None) -> CapEstimate:
    """`factor` is the policy's `headroom_factor`."""
    if not outputs.finished:
        return CapEstimate()
    cap, is_reliable = recommend_cap(outputs, factor), outputs.finished >= RELIABLE_COUNT
    if caller_cap is None:
        return CapEstimate(cap, outputs.p95, is_reliable=is_reliable)

    if reasoning.finished:  # the caller's cap still limits visible text
        reasoning_cap = recommend_cap(reasoning, factor)
        cap = min(cap, caller_cap + reasoning_cap)
        if factor is None and outputs.p95 >= caller_cap + reasoning.p90:  # any margin would be spent on more text
            cap = min(cap, max(caller_cap + reasoning.tail, reasoning_cap))
    proven_cap = min(cap, _compute_proven_cap(outputs, factor)) if outputs.longest > caller_cap else 0
    is_often_truncated = outputs.count - outputs.finished > _FREQUENT_TRUNCATION_RATE * (outputs.count + RELIABLE_COUNT)
    # Where most responses are truncated in their text after little reasoning, the cap is a limit on length.
    limits_text = reasoning.finished - outputs.finished > outputs.count / 2 and reasoning.mean < caller_cap / 2
    return CapEstimate(
        recommended_cap=max(proven_cap, min(cap, caller_cap)) if is_often_truncated and is_reliable else cap,
        p95=outputs.p95,
        mean=outputs.finished_tokens // outputs.finished,
        is_near_cap=not limits_text and max(outputs.p95 * (factor or _P95_MARGIN), outputs.tail) > caller_cap,
        proven_cap=proven_cap,
        truncation_risk=1 if is_often_truncated else min((outputs.count - outputs.finished + 3) / outputs.count, 1),
        is_reliable=is_reliable,
        is_often_truncated=is_often_truncated,
    )


def recommend_cap(lengths: Summary, factor: float | None = None) -> int:
    if not lengths.finished:
        return DEFAULT_CAP
    if factor is not None:
        return math.ceil(lengths.p95 * factor)
    tail_margin = _TAIL_MARGIN * (1 + _SAMPLING_ERROR / math.sqrt(lengths.finished))
    return math.ceil(max(lengths.p95 * _P95_MARGIN, lengths.tail * tail_margin))


def _compute_proven_cap(outputs: Summary, factor: float | None) -> int:
    """Each truncation costs the whole cap, so the more of them there are, the closer this is to the p95."""
    truncation_count = outputs.count - outputs.finished + _PRIOR_TRUNCATIONS * (1 - outputs.count / WINDOW)
    affordable_cap = _MAX_WASTE_RATIO * outputs.finished_tokens / (truncation_count + 1)
    margin = _P95_MARGIN
    if outputs.finished >= RELIABLE_COUNT:  # extrapolate the slope from the p90 to the p95
        margin = min(max(outputs.p95 / max(outputs.p90, 1), _MIN_P95_MARGIN), _P95_MARGIN)
    return math.ceil(max(affordable_cap, outputs.p95 * (factor or margin)))
