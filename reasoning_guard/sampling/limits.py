"""The limits of one selection, checked before each sample is queued and before it is sent."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from reasoning_guard.reports import CallReport
from reasoning_guard.sampling.selection import Sample, Stopped
from reasoning_guard.sampling.settings import Settings

_MAX_CONSECUTIVE_ERRORS = 6


class Limits:
    """A scope enforces `max_cost_usd`. This only avoids samples that the scope would truncate."""

    def __init__(self, settings: Settings, other_reports: Sequence[CallReport]) -> None:
        self._settings, self._other_reports = settings, other_reports
        self._started_at = time.perf_counter()
        self._samples: list[Sample] = []
        self._failure_count = self._consecutive_errors = 0

    def record_sample(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._failure_count += not sample.usable and sample.vote.kind != "refusal"
        self._consecutive_errors = self._consecutive_errors + 1 if sample.error else 0

    @property
    def remaining_s(self) -> float | None:
        limit = self._settings.max_seconds
        return None if limit is None else limit - (time.perf_counter() - self._started_at)

    def find_exceeded_limit(self, *, expects_sample: bool = False) -> Stopped | None:
        settings = self._settings
        if not self._samples:
            return None
        expected_s = self._samples[-1].report.duration_s if expects_sample else 0
        if (remaining_s := self.remaining_s) is not None and remaining_s <= expected_s:
            return "max_seconds"
        if settings.max_failures is None:
            return "failures" if self._consecutive_errors >= _MAX_CONSECUTIVE_ERRORS else None
        return "failures" if self._failure_count > settings.max_failures else None

    def count_affordable_samples(self, sample_count: int, stage_samples: Sequence[Sample]) -> int:
        """Return how many of `sample_count` further samples `max_cost_usd` is expected to cover."""
        costs = [sample.report.cost_usd for sample in self._samples]
        # A sample of unknown cost counts as the most expensive one or, if none is known, as all that was left.
        max_usd = max(filter(None, costs), default=math.inf)
        other_usd = sum(report.cost_usd or 0 for report in self._other_reports)
        spent_usd = other_usd + sum(max_usd if cost is None else cost for cost in costs)
        remaining_usd = max((self._settings.max_cost_usd or 0) - spent_usd, 0)
        if not (stage_costs := [sample.report.cost_usd for sample in stage_samples if sample.report.cost_usd]):
            return int(remaining_usd > 0)  # one sample, to measure the cost
        mean_usd = fmean(stage_costs) + other_usd / len(costs)
        # A mean over few samples is unreliable, so the stage's sample count at most doubles.
        return min(sample_count, len(stage_costs), int(remaining_usd / mean_usd + 1e-9))
