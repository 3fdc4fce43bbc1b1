"""A background call's attempt stays open until a client on its store sees the job end."""

import time
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from reasoning_guard.apis.wire import Json
from reasoning_guard.budgets.lease import BudgetLease
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.effects import Flow, RunBlocking
from reasoning_guard.guard.guard import Guard
from reasoning_guard.guard.jobs import format_job_id
from reasoning_guard.limiters.allowance import AllowanceLease
from reasoning_guard.limiters.grant import Grant
from reasoning_guard.pipeline import Call
from reasoning_guard.pricing.cost import Quote
from reasoning_guard.reports import CallReport
from reasoning_guard.stores.entries import JobLookup
from reasoning_guard.stores.schema import decode_account, encode_account
from reasoning_guard.transports.pending import PendingAttempt


class BackgroundCall:
    """An entry of `Jobs`. It keeps neither the prompt nor the response."""

    def __init__(self, call: Call, stored_lease: BudgetLease | None) -> None:
        """`stored_lease` is given if the store knows of the call, so that another process may end it."""
        self.call, self.started_at, self._stored_lease = call, call.state.log.started_at, stored_lease
        call.is_background = call.state.is_idle = True
        call.state.request = {}

    @property
    def report(self) -> CallReport | None:
        return self.call.report

    def expire_job(self) -> None:
        if self._stored_lease is None:
            self.call.finish_with(RequestFailure(outcome="pending", was_in_flight=True, is_final=True))
        else:
            self._stored_lease.is_settled = True
            _drop_allowance(self.call)
            self.call.discard_report()


def register_background_call(call: Call, data: Json) -> bool:
    """Leave the call's attempt open. Return `False` if the response has no id to retrieve it by."""
    if call.is_background or not isinstance(response_id := data.get("id"), str):
        return call.is_background
    guard, plan, log = call.guard, call.plan, call.state.log
    job_id, lease = format_job_id(plan.context.target.host, response_id), None
    if guard.store.is_shared:
        lease = next((lease for lease in call.leases if isinstance(lease, BudgetLease)), None)
        if lease is None:
            call.leases.append(lease := BudgetLease(guard.store, plan, ()))
        allowance = next(lease for lease in call.leases if isinstance(lease, AllowanceLease))
        allowance.end_hold()  # this process may never see the job end
        debit = [allowance.grant.debit, allowance.grant.proven_cap, allowance.trial_id]
        attempt, quote = PendingAttempt.from_plan(plan)._replace(changes=log.changes), lease.quote
        accounts = [encode_account(account) for account in lease.accounts]
        stored_quote = quote and [quote.input_usd, quote.token_usd, quote.uncapped_tokens]
        payload = to_json([attempt.to_row(), log.tags, log.started_at, accounts, stored_quote, *debit]).decode()
        entry, deadline = lease.transfer_to_job(job_id, payload), call.state.deadline
        call.store_waits.append(lambda: guard.store.ledger.wait_for_entry(entry, deadline.get_remaining_s()))
    guard.shared.jobs.add_job(job_id, BackgroundCall(call, lease))
    return True


def find_background_call(guard: Guard, job_id: str, timeout_s: float, *, has_ended: bool) -> Flow[Call | None]:
    """Return the call from this process or from the store. Only the first client to see its end publishes it."""
    job = guard.shared.jobs.get_job(job_id)
    call = job.call if isinstance(job, BackgroundCall) else None
    if not guard.store.is_shared or (call and (call.report or not has_ended)):
        return call
    guard.store.ledger.submit_entry(lookup := JobLookup(job_id, should_claim=has_ended))
    yield RunBlocking(partial(guard.store.ledger.wait_for_entry, lookup, timeout_s))
    if call is None and lookup.payload:
        return _restore_call(guard, job_id, lookup.payload, is_published=not lookup.was_claimed)
    if call and lookup.was_claimed:
        call.is_published = False
        _drop_allowance(call)
    return call


def _drop_allowance(call: Call) -> None:
    """The process that publishes the call also settles its debit from the token bucket."""
    call.leases = [lease for lease in call.leases if not isinstance(lease, AllowanceLease)]


def _restore_call(guard: Guard, job_id: str, payload: str, *, is_published: bool) -> Call:
    row, tags, started_at, accounts, quote, *debit = from_json(payload)[:8]
    attempt = PendingAttempt.from_row(row)
    context = guard.get_pinned_context(attempt.target)
    request: dict[str, Any] = {"model": attempt.target.model, "background": True}
    call = Call(guard, context, request, CallOptions(can_wait=False), is_published=is_published)
    call.state.log.tags = tags
    call.state.log.set_start_time(started_at)
    plan = attempt.to_plan(context, call.state.key)

    lease = BudgetLease(guard.store, plan, ())
    lease.job_id, lease.started_counter = job_id, lease.started_counter - (time.time() - started_at)
    lease.accounts = tuple(map(decode_account, accounts))
    lease.quote = (
        Quote(input_usd=quote[0], token_usd=quote[1], uncapped_tokens=quote[2]) if quote and accounts else None
    )
    allowance = AllowanceLease(guard.shared.token_bucket, guard.store)
    if debit:
        allowance.grant, allowance.trial_id = Grant(debit=debit[0], proven_cap=debit[1]), debit[2]
    call.leases = [allowance, lease] if is_published else [lease]
    call.open_attempt(plan)
    guard.shared.jobs.add_job(job_id, BackgroundCall(call, lease))
    return call
