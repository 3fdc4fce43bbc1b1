"""Computes how much of an increased cap the token bucket grants.

A cap has up to three parts. The caller's own is free. The proven part, which completed responses have needed, is
charged only if it is lost, and meanwhile its likely loss is held in this process. The exploratory part is debited
first, and refunded if it is answered.
"""

from typing import NamedTuple

from reasoning_guard.history import DEFAULT_CAP
from reasoning_guard.limiters.token_bucket import Balances
from reasoning_guard.preflight.plan import AttemptPlan

RESERVE = 3 * DEFAULT_CAP
"""The last tokens of the bucket are granted in small parts, so that a route can still learn after a few runaways."""
_MIN_GROWTH = 1.5
"""A retry that is not this much larger is not worth the bucket's tokens."""
_MAX_PROVEN_SHARE = 0.2
RESCUE_SUFFIX = "\x1frescued"
_DEFAULT_INPUT_PRICE_RATIO = 0.25
MAX_FOREIGN_TRIAL_AGE_S = 60.0
"""Nothing waits for an older trial of another process, which may have died."""


class Grant(NamedTuple):
    cap: int = 0
    proven_cap: int = 0
    debit: int = 0
    """For the cap above `proven_cap`, and for the repeated input."""


def compute_grant(plan: AttemptPlan, balances: Balances, held_tokens: int) -> Grant:
    """`held_tokens` are the proven parts of the route's attempts in flight."""
    route, estimate, choices = plan.context.target.route, plan.estimate, plan.key.choices
    cap, base_cap, min_cap = plan.cap or 0, plan.base_cap or 0, get_min_cap(plan)
    # The last tokens are for retries that are likely to be answered, and never for shadows.
    is_runaway = _is_probable_runaway(plan)
    withheld = RESERVE if plan.context.target.is_shadow else 0 if plan.recovery and not is_runaway else DEFAULT_CAP
    available = balances.get_available(route)
    credit = balances.get_credit(route + RESCUE_SUFFIX) - held_tokens
    proven_cap = estimate.proven_cap - plan.carried_tokens if estimate else 0
    # A route's caps shrink with its credit, but only to a size that is usually answered and so earns more.
    spare = (max(available - withheld, 0) + credit) / choices
    affordable = max(spare * _MAX_PROVEN_SHARE, 2 * estimate.mean if estimate and spare > 0 else 0)
    proven_cap = min(proven_cap, cap, base_cap + int(affordable))
    if proven_cap == cap:
        return Grant(cap, cap)
    proven_cap = proven_cap if proven_cap >= min_cap else base_cap
    available += min(credit - (proven_cap - base_cap) * choices, 0)

    input_tokens, spendable = weigh_repeated_input(plan), available - RESERVE
    if not plan.recovery and estimate and estimate.is_near_cap:
        spendable /= 2  # it only adds to a cap that the route's responses already justify
    elif estimate and estimate.proven_cap and not is_runaway:
        preferred = get_preferred_cap(plan) * choices + input_tokens
        spendable = max(spendable, min((available - withheld) / 2, preferred))
    elif not is_runaway and any(trial.age_s < MAX_FOREIGN_TRIAL_AGE_S for trial in balances.trials.values()):
        spendable = (available - withheld) / 3  # in a burst of calls, each leaves most of the rest to the others
    elif available - withheld >= (trial := _get_trial_cap(plan) * choices):
        spendable = max(spendable, min(available - withheld, trial + input_tokens))
    else:  # nothing shows that a smaller trial can succeed, and a series of them would consume every refill
        spendable = 0
    extra = min((int(spendable) - input_tokens) // choices, cap - proven_cap)
    if extra <= 0 or proven_cap + extra < min_cap:
        return Grant(proven_cap, proven_cap)
    return Grant(proven_cap + extra, proven_cap, extra * choices + input_tokens)


def _is_probable_runaway(plan: AttemptPlan) -> bool:
    estimate, recovery = plan.estimate, plan.recovery
    return bool(estimate and recovery and estimate.is_often_truncated and recovery.truncated_cap > (estimate.p95 or 0))


def _get_trial_cap(plan: AttemptPlan) -> int:
    cap = plan.cap or 0
    return cap if plan.estimate and plan.estimate.proven_cap else min(cap, DEFAULT_CAP)


def get_min_cap(plan: AttemptPlan) -> int:
    min_cap, estimate = (plan.base_cap or 0) + 1, plan.estimate
    if plan.recovery and plan.purpose == "recover":
        min_cap = max(int(plan.recovery.truncated_cap * _MIN_GROWTH) - plan.carried_tokens, 1)
    elif plan.is_optional:
        min_cap = plan.min_cap
    if plan.purpose != "force" and estimate and estimate.proven_cap:
        min_cap = max(min_cap, estimate.mean - plan.carried_tokens)
    return min(min_cap, plan.cap or 0)


def get_preferred_cap(plan: AttemptPlan) -> int:
    recommended_cap = plan.estimate.recommended_cap if plan.estimate else DEFAULT_CAP
    if plan.recovery and plan.purpose == "recover":
        return max(recommended_cap, 2 * plan.recovery.truncated_cap)
    return max(recommended_cap, DEFAULT_CAP)


def weigh_repeated_input(plan: AttemptPlan) -> int:
    """Return the output tokens that cost as much as the input which a retry sends again."""
    if not plan.recovery or not (input_tokens := (plan.recovery.input_tokens or 0) + plan.carried_tokens):
        return 0
    rates = tariff.get_rates(input_tokens) if (tariff := plan.context.prices.get_tariff()) else None
    return round(input_tokens * (rates.input / rates.output if rates and rates.output else _DEFAULT_INPUT_PRICE_RATIO))
