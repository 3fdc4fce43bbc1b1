"""A fake model server for tests. It reasons, obeys the cap, counts billed tokens and rejects invalid requests.

It shares the registry's facts with the guard but none of its validation code, so it can expose the guard's mistakes.
"""

from reasoning_guard.testing._generation import Bill
from reasoning_guard.testing._script import Received, Refusal, Turn
from reasoning_guard.testing._stand_in import StandIn

__all__ = ["Bill", "Received", "Refusal", "StandIn", "Turn"]
