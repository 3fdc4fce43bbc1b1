"""When a vote has drawn enough samples, and how many to send next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb, inf

_HEDGE_FACTOR = 0.3
_GAIN_DECAY_PER_LEAD, _GAIN_DECAY_PER_SAMPLE = 0.1, 0.88


@dataclass(frozen=True, slots=True)
class Standing:
    """The tally of a vote after a sample has ended, which is the input of a stopping rule."""

    counts: tuple[int, ...]  # votes per answer, largest first
    drawn: int  # samples drawn, abstentions included
    remaining: int  # samples that may still be drawn
    output_tokens: int  # spent in this vote
    typical_tokens: float | None  # the route's mean sample from its history; None with too few calls

    @property
    def lead(self) -> int:
        """The leader's votes minus the runner-up's."""
        return compute_lead(self.counts)


def compute_lead(counts: Sequence[int]) -> int:
    """Return the first count minus the largest of the others."""
    return counts[0] - max(counts[1:], default=0) if counts else 0


StopRule = Callable[[Standing], bool]
"""Returns True to stop. It is called only once there is an answer.

It must be pure: `count_samples_in_flight` also calls it with hypothetical tallies."""


def fixed() -> StopRule:
    """Draw every sample, in one batch."""
    return lambda tally: tally.remaining <= 0


def lead(margin: int) -> StopRule:
    """Stop once the leader is `margin` votes ahead of the runner-up."""
    if margin < 1:
        raise ValueError(f"margin must be at least 1, not {margin!r}")
    return lambda tally: _is_decided(tally) or tally.lead >= margin


def beta(confidence: float = 0.95) -> StopRule:
    """Stop once the leader is likelier than the runner-up with this confidence (Adaptive-Consistency)."""
    if not 0.5 < confidence < 1:
        raise ValueError(f"confidence must be above 0.5 and below 1, not {confidence!r}")

    def should_stop(tally: Standing) -> bool:
        first, second, *_ = (*tally.counts, 0, 0)
        return _is_decided(tally) or _compute_confidence(first, second) >= confidence

    return should_stop


def thrifty(worth: float = 280) -> StopRule:
    """Stop once the expected gain of another sample is no more than its price. This is the default rule.

    Both sides are counted in the route's typical samples:

    - The gain is `worth * 0.1**lead * 0.88**drawn`. Each vote of lead makes a change of leader far less likely, and
      more samples seldom correct a question that is still undecided after many.
    - The price is this vote's mean sample, or 1 when the route has no history or usage is not reported.

    At a price of 1 the defaults stop at a lead of 3, or of 2 from the 9th sample, or of 1 from the 27th.
    Samples ten times as long stop a vote one lead sooner, and samples a tenth as long one later.
    Increase `worth` for accuracy, and decrease it for cost. A tie continues while samples remain.
    """
    if not 0 < worth < inf:
        raise ValueError(f"worth must be a positive number, not {worth!r}")

    def should_stop(tally: Standing) -> bool:
        current_lead = tally.lead
        gain = worth * _GAIN_DECAY_PER_LEAD**current_lead * _GAIN_DECAY_PER_SAMPLE**tally.drawn
        return (current_lead > 0 and gain <= _compute_price(tally)) or _is_decided(tally)

    return should_stop


def count_samples_in_flight(should_stop: StopRule, tally: Standing, spare: int = 0, *, hedges: bool = False) -> int:
    """Return how many samples to have in flight, or 0 to stop.

    That is the fewest that could settle the vote, plus `spare` or, if more, the hedged samples. The more the samples
    disagree, the less likely the fewest are to suffice, so the hedged ones would mostly have been sent later anyway.
    """
    if not (min_count := _count_min_samples(should_stop, tally)):
        return 0
    leader_count = tally.counts[0] if tally.counts else 0
    odds_against_leader = (tally.drawn - leader_count + 1) / (leader_count + 1)
    is_contested = hedges and 0 < leader_count < tally.drawn
    hedge_count = int(_HEDGE_FACTOR * min_count * odds_against_leader) if is_contested else 0
    return min(min_count + max(spare, hedge_count), tally.remaining)


def _count_min_samples(should_stop: StopRule, tally: Standing) -> int:
    """In the best case, they all vote for the leader and are as long as this vote's samples so far."""
    if tally.remaining <= 0 or (tally.counts and should_stop(tally)):
        return 0
    first, *others = tally.counts or (0,)
    mean_tokens = tally.output_tokens / tally.drawn if tally.drawn else tally.typical_tokens or 0
    for sample_count in range(1, tally.remaining):
        best_case = Standing(
            (first + sample_count, *others),
            tally.drawn + sample_count,
            tally.remaining - sample_count,
            tally.output_tokens + round(sample_count * mean_tokens),
            tally.typical_tokens,
        )
        if should_stop(best_case):
            return sample_count
    return tally.remaining


def _is_decided(tally: Standing) -> bool:
    return tally.remaining <= 0 or tally.lead > tally.remaining


def _compute_price(tally: Standing) -> float:
    if not (tally.typical_tokens and tally.output_tokens and tally.drawn):
        return 1.0
    return tally.output_tokens / tally.drawn / tally.typical_tokens


@lru_cache(maxsize=4096)
def _compute_confidence(first: int, second: int) -> float:
    """P(x > 1/2) for x ~ Beta(first + 1, second + 1), which is a binomial tail."""
    trials = first + second + 1
    return 1 - sum(comb(trials, k) for k in range(second + 1)) / (1 << trials)
