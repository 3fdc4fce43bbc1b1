"""What a worker has seen of the ledger, so that it can restore it if the store loses data.

No worker can restore the last second's spend of one that ended with the store, or calls that settled during a rollback.
"""

from itertools import islice

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.stores.accounts import Balance, get_current_period, get_period_unit
from reasoning_guard.stores.base import BatchResult
from reasoning_guard.stores.schema import split_account_id

_MAX_KNOWN_BALANCES = 200_000
_MAX_EVICTIONS_PER_SYNC = 500


class DataLossError(Exception):
    pass


class KnownLedger:
    """The latest values that the store returned. They include the spend of other workers, live or not."""

    def __init__(self) -> None:
        self.epoch = self.unverified_hour = ""
        self.balances: BoundedDict[str, Balance] = BoundedDict(_MAX_KNOWN_BALANCES)
        self.totals: dict[str, int] = {}
        """Of every budget in the current periods, even one that this worker never uses."""

    def record_result(self, result: BatchResult, *, is_heartbeat: bool) -> None:
        self.epoch, self.unverified_hour = result.epoch, result.unverified_hour
        if is_heartbeat:
            self.totals = {}
            self._evict_ended_periods()
        self.totals.update(result.totals)
        for account_id, balance in result.balances.items():
            if balance.spent or balance.credit_version or balance.limit_version:
                self.balances.put(account_id, balance)
                self.balances.move_to_end(account_id)

    def _evict_ended_periods(self) -> None:
        for account_id in list(islice(self.balances, _MAX_EVICTIONS_PER_SYNC)):
            period, _ = split_account_id(account_id)
            if period >= get_current_period(get_period_unit(period)).label:
                return
            del self.balances[account_id]
