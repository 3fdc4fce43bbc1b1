"""A drop-in OpenAI client for reasoning models."""

from reasoning_guard.budgets.scopes import scope
from reasoning_guard.client.clients import AsyncGuardedClient, GuardedClient
from reasoning_guard.context import route
from reasoning_guard.errors import (
    BatchError,
    BudgetExceededError,
    GuardError,
    PolicyError,
    TruncatedError,
    UnsupportedRequestError,
)
from reasoning_guard.policy.policy import Policy
from reasoning_guard.reports import Attempt, CallReport, Change, ShadowFinding, Usage, report
lazy from reasoning_guard.budgets.control import BudgetBalance
lazy from reasoning_guard.client.install import install, uninstall
lazy from reasoning_guard.sampling.selection import FieldVote, NoAnswerError, Sample, Selection
lazy from reasoning_guard.sampling.stopping import Standing

__all__ = [
    "AsyncGuardedClient",
    "Attempt",
    "BatchError",
    "BudgetBalance",
    "BudgetExceededError",
    "CallReport",
    "Change",
    "FieldVote",
    "GuardError",
    "GuardedClient",
    "NoAnswerError",
    "Policy",
    "PolicyError",
    "Sample",
    "Selection",
    "ShadowFinding",
    "Standing",
    "TruncatedError",
    "UnsupportedRequestError",
    "Usage",
    "install",
    "report",
    "route",
    "scope",
    "uninstall",
]
