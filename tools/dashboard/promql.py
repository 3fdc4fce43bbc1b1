"""The PromQL that the dashboard and the alerts share. Metric names omit the prefix `reasoning_guard_`."""

from reasoning_guard.reports import SHADOW_SUFFIX

EXCLUDE_SHADOWS = f'route!~".*{SHADOW_SUFFIX}"'
"""No caller receives a shadow's response, so its failures are not incidents."""
EXCLUDE_FAILED = 'outcome!="failed"'
"""Failed calls are rarely billed, so they would lower a cost per call."""


def build_selector(metric: str, *matchers: str) -> str:
    return f"reasoning_guard_{metric}" + (f"{{{', '.join(matchers)}}}" if matchers else "")


def build_sum(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def build_increase_from_zero(selector: str, window: str) -> str:
    """Return `increase()`, but with a series created in `window` counted from 0 and not from its first scrape.

    The 1 h lookback keeps a series with a few failed scrapes from counting as new. A new series that was then reset
    uses plain `increase()`.
    """
    return (
        f"(max_over_time({selector}[{window}])\n"
        f"  unless last_over_time({selector}[1h] offset {window})\n"
        f"  unless resets({selector}[{window}]) > 0)\n"
        f"or increase({selector}[{window}])"
    )


def build_ratio(numerator: str, denominator: str, on: str = "") -> str:
    """Give no data, rather than NaN or infinity, where `denominator` is 0. `on` names its labels, if it has fewer."""
    matching = f"on ({on}) group_left () " if on else ""
    return f"{numerator}\n/ {matching}({denominator} > 0)"


def default_to_zero(expression: str, scope: str) -> str:
    """Give 0 for each series of `scope` that `expression` lacks. A counter has no series before its first event."""
    return f"({expression}\nor 0 * {scope})"


def add_optional(required: str, optional: str) -> str:
    """Add two vectors, and keep the series that only `required` has."""
    return f"({required} + {optional}\nor {required})"


def subtract_uncounted(total: str, uncounted: str) -> str:
    """Return the part of `total` that has a reasoning count.

    Under 1% gives no data, since rounding and extrapolation can leave a remainder where nothing was counted.
    """
    return f"({total}\n- {default_to_zero(uncounted, total)}\n> 0.01 * {total})"


def build_budget_share(by: str) -> str:
    # Every machine reports the whole fleet's spend, so a sum would multiply it.
    return f"max by ({by}) ({build_selector('budget_spent_usd')} / ({build_selector('budget_limit_usd')} > 0))"
