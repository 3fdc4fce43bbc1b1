"""A betting confidence sequence for the mean gap (Waudby-Smith and Ramdas, 2024).

Under the null hypothesis the wealth is a supermartingale, so by Ville's inequality it ever reaches `1 / alpha` with a
probability of at most `alpha`. A comparison's gap is 1 for a loss, -0.5 for a win and 0 for a tie. The bounds assume
stationary traffic, so the CUSUM detectors in `evidence` monitor a proven candidate.
"""

import math
from typing import NamedTuple

_LOSS_GAP, _WIN_GAP = 1.0, -0.5
_BET_FRACTIONS = (0.95, 0.5, 0.25, 0.125)
"""The wealth is averaged over these. A large one is best at a low variance, and a small one at a high variance."""
_BISECTION_STEPS = 16


class GapCounts(NamedTuple):
    losses: int = 0
    """The two references agreed, and the candidate differed."""
    ties: int = 0
    wins: int = 0
    """The two references differed, and the candidate matched one."""

    def add_gap(self, gap: float) -> GapCounts:
        return GapCounts(self.losses + (gap > 0), self.ties + (gap == 0), self.wins + (gap < 0))

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def mean(self) -> float:
        return (self.losses * _LOSS_GAP + self.wins * _WIN_GAP) / max(self.total, 1)

    @property
    def variance(self) -> float:
        """Smoothed with one loss and one tie, so that it is never 0."""
        smoothed = self.add_gap(_LOSS_GAP).add_gap(0)
        return (smoothed.losses * _LOSS_GAP**2 + smoothed.wins * _WIN_GAP**2) / smoothed.total - smoothed.mean**2

    def is_below(self, bound: float, alpha: float) -> bool:
        return self._rejects_null(bound, _LOSS_GAP, alpha)

    def is_above(self, bound: float, alpha: float) -> bool:
        return self._rejects_null(bound, _WIN_GAP, alpha)

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        """Each bound has an error probability of at most `alpha`."""
        return self._find_bound(_WIN_GAP, alpha), self._find_bound(_LOSS_GAP, alpha)

    def _find_bound(self, worst_gap: float, alpha: float) -> float:
        outer, inner = worst_gap, self.mean
        for _ in range(_BISECTION_STEPS if outer != inner else 0):
            middle = (outer + inner) / 2
            outer, inner = (middle, inner) if self._rejects_null(middle, worst_gap, alpha) else (outer, middle)
        return outer

    def _rejects_null(self, bound: float, worst_gap: float, alpha: float) -> bool:
        """Test the hypothesis that the mean lies between `bound` and `worst_gap`."""
        payoffs = [(bound - gap) / (worst_gap - bound) for gap in (_LOSS_GAP, 0, _WIN_GAP)]
        logs = [math.sumprod(self, [math.log1p(bet * payoff) for payoff in payoffs]) for bet in _BET_FRACTIONS]
        largest = max(logs)
        return largest + math.log(sum(math.exp(log - largest) for log in logs) / len(logs)) >= -math.log(alpha)
