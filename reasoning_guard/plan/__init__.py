"""Estimates the accuracy of n samples and the monthly cost of a route, without calling a model."""

from reasoning_guard.plan.accuracy import best_of_n, coverage, majority, plurality, top_score, verified
from reasoning_guard.plan.projection import Projection, project_month
from reasoning_guard.plan.spending import Comparison, cost_per_correct, equal_spend, smallest_n

__all__ = [
    "Comparison",
    "Projection",
    "best_of_n",
    "cost_per_correct",
    "coverage",
    "equal_spend",
    "majority",
    "plurality",
    "project_month",
    "smallest_n",
    "top_score",
    "verified",
]
