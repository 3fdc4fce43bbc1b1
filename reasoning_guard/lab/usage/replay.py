"""What a logged call would have done under another cap, or if its policy had been enforced."""

from reasoning_guard.lab.usage.facts import Facts, describe_change, find_response
from reasoning_guard.lab.usage.schema import CallRow

# Observe mode marks every change as not applied, so notices are identified by their cause.
_NOTICE_CAUSES = frozenset(
    ("cap_too_low", "not_retried", "effort_ignored", "effort_skipped", "vote_skipped", "shadow_skipped")
)
_CAP_CAUSES = frozenset(("cap_raised", "cap_lowered", "cap_set"))
_RECOVERY_CAUSES = frozenset(("cap_retried", "cut_continued"))


def replay_under_cap(row: CallRow, cap: int) -> Facts | None:
    """Replay the call as one attempt under `cap`, with no increase and no retry. It is `None` with no response."""
    attempt, length = find_response(row, max_length=cap)  # a retry is a new sample, which must not undo a truncation
    if row.attempts and (first := row.attempts[0]).cut == "loop":  # under any cap it gives no answer
        attempt, length = first, first.usage.output_tokens
    if attempt is None:
        return None
    facts = Facts()
    facts.section, facts.route, facts.cap, facts.calls = "replay", row.route, cap, 1
    if length is None:
        facts.replay_unknown = facts.unpriced = 1
        return facts

    cut, usage = attempt.cut, attempt.usage
    min_tokens = max_tokens = billed_tokens = usage.output_tokens or length
    if length > cap or (cut and (length == cap or cut != "cap")):
        facts.replay_truncated = 1
        facts.empty_responses = int((usage.reasoning_tokens or 0) >= cap or attempt.outcome == "empty")
        facts.replay_empty_unknown = int(usage.reasoning_tokens is None and not facts.empty_responses)
        min_tokens = max_tokens = min(length, cap)
    elif cut:
        facts.replay_unknown = 1
        min_tokens, max_tokens = length, cap

    if (cost_usd := attempt.cost_usd) is None or row.cost_usd is None:
        facts.unpriced = 1
        return facts
    # Priced reasoning gives the output rate exactly. Otherwise the attempt's cost only bounds it.
    rates = (0.0, cost_usd / max(billed_tokens, 1))
    reasoning_usd, total = row.reasoning_cost_usd, row.usage
    if reasoning_usd is not None and total.reasoning_tokens and not total.output_is_estimated:
        rates = (reasoning_usd / total.reasoning_tokens,) * 2
    facts.spend_usd = row.cost_usd
    facts.min_usd = cost_usd + min((min_tokens - billed_tokens) * rate for rate in rates)
    facts.max_usd = cost_usd + max((max_tokens - billed_tokens) * rate for rate in rates)
    return facts


def add_enforcement(facts: Facts, row: CallRow) -> None:
    """Add what enforce mode would have done to a call that was logged in observe mode."""
    attempt, length = find_response(row)
    cut = attempt.cut if attempt else None
    facts.observed, facts.observed_truncated = 1, int(bool(cut or facts.loops))
    changes, cap = {}, None
    for change in row.changes:
        cause = change.cause
        if cause == "refused":  # nothing would be sent, so the other changes do not apply
            facts.would_refuse, facts.observed_changes = 1, [describe_change(change)]
            return
        if cause not in _NOTICE_CAUSES and (change.before != change.after or cause == "resampled"):
            changes[cause, change.param] = change
            if cause in _CAP_CAUSES:
                cap = change.after
    if not changes:
        return
    facts.would_change = 1
    if cut == "cap":
        causes = {cause for cause, _ in changes}
        facts.would_increase_cap = int("cap_raised" in causes or (cap is None and bool(causes & _RECOVERY_CAUSES)))
    elif attempt and not facts.observed_truncated and isinstance(cap, int):
        facts.would_truncate = int(length is not None and length > cap)
        facts.would_truncate_unknown = int(length is None and (attempt.cap is None or attempt.cap > cap))
    # The logged recovery follows from the caller's cap, which enforce mode would not have sent.
    facts.observed_changes = [
        describe_change(change) for change in changes.values() if cap is None or change.cause not in _RECOVERY_CAUSES
    ]
