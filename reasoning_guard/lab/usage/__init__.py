"""Reports on usage logs: spend, latency, errors and output lengths, and why they changed between two periods."""

from reasoning_guard.lab.usage.comparison import Comparison
from reasoning_guard.lab.usage.groups import Group, Grouping
from reasoning_guard.lab.usage.periods import Period
from reasoning_guard.lab.usage.reading import UsageLogError
from reasoning_guard.lab.usage.routes import RouteUsage
from reasoning_guard.lab.usage.summary import UsageReport, read_usage

__all__ = ["Comparison", "Group", "Grouping", "Period", "RouteUsage", "UsageLogError", "UsageReport", "read_usage"]
