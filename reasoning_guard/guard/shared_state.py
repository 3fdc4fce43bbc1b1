"""What a process has learned from traffic, apart from what a store holds. Clients on one store, or none, share it."""

import math
import time

from reasoning_guard.bounded import BoundedDict
from reasoning_guard.conversations.memory import TurnMemory
from reasoning_guard.guard.advice import Advisor
from reasoning_guard.guard.jobs import Jobs
from reasoning_guard.limiters.load import ServerLoad
from reasoning_guard.limiters.token_bucket import TokenBucket
from reasoning_guard.preflight.capabilities import CapabilityOverride
from reasoning_guard.preflight.server_limits import STATED_LIMIT_TTL_S, ServerLimits
from reasoning_guard.reports import Target
from reasoning_guard.stores.namespaces import Namespaces
lazy from reasoning_guard.budgets.sizing import AccountHistories

_MAX_OVERRIDES = 32
_INITIAL_DETECTIONS, _DETECTION_INTERVAL = 4, 256


class SharedState:
    def __init__(self) -> None:
        self.version = 0
        """Incremented whenever a compiled `RouteContext` may be out of date."""
        self.token_bucket = TokenBucket()
        self.advisor = Advisor()
        self.jobs = Jobs()
        self.turns = TurnMemory()
        self.account_histories: AccountHistories = BoundedDict(50_000)
        self.namespaces = Namespaces()
        """For clients with no shared store."""
        self.server_limits: BoundedDict[tuple[str, str, int], ServerLimits] = BoundedDict(2000)
        """By server, model and account."""
        self.server_ports: BoundedDict[str, int] = BoundedDict(1000)
        """An address omits the default port of its scheme."""
        self.server_loads: BoundedDict[str, ServerLoad] = BoundedDict(1000)
        """Only of the servers that a route with a `shadow` has used."""
        self._overrides: BoundedDict[tuple[str, str, str], list[tuple[CapabilityOverride, float]]] = BoundedDict(1000)
        self._reasoning_models: BoundedDict[tuple[str, str], None] = BoundedDict(1000)
        # One gateway can front many kinds of server, so each of its models is detected by itself.
        self._detected_kinds: BoundedDict[tuple[str, str], tuple[str, float]] = BoundedDict(1000)
        self._response_counts: BoundedDict[tuple[str, str], int] = BoundedDict(1000)
        self._declared_kinds: BoundedDict[str, str] = BoundedDict(1000)

    def get_override(self, target: Target) -> CapabilityOverride:
        merged = CapabilityOverride(is_reasoning=(target.host, target.model) in self._reasoning_models)
        for override, expires_at in self._overrides.get((target.host, target.api, target.model), ()):
            if expires_at > time.monotonic():
                merged = merged.merge_override(override)
        return merged

    def add_override(self, target: Target, override: CapabilityOverride) -> None:
        key = (target.host, target.api, target.model)
        others = [entry for entry in self._overrides.get(key, ()) if entry[0] != override]
        # Once a limit is sent on that evidence, no later response could renew it.
        ttl_s = math.inf if override.thinks_by_default else STATED_LIMIT_TTL_S
        self._overrides.put(key, [*others[1 - _MAX_OVERRIDES :], (override, time.monotonic() + ttl_s)])
        self.version += 1

    def add_reasoning_model(self, target: Target) -> None:
        """For a model that the registry does not know."""
        if (target.host, target.model) not in self._reasoning_models:
            self._reasoning_models.put((target.host, target.model), None)
            self.version += 1

    def get_server_kind(self, target: Target) -> str | None:
        """For a server whose address does not identify it."""
        kind, expires_at = self._detected_kinds.get((target.host, target.model), (None, 0.0))
        return self._declared_kinds.get(target.host) or (kind if expires_at > time.monotonic() else None)

    def should_detect_kind(self, target: Target) -> bool:
        """Whether to search this response for signs of the kind of server. Not every response has them."""
        key = (target.host, target.model)
        self._response_counts.put(key, count := self._response_counts.get(key, 0) + 1)
        return count <= _INITIAL_DETECTIONS or count % _DETECTION_INTERVAL == 0

    def set_detected_kind(self, target: Target, kind: str) -> None:
        self._detected_kinds.put((target.host, target.model), (kind, time.monotonic() + STATED_LIMIT_TTL_S))
        self._response_counts.pop((target.host, target.model), None)
        self.version += 1

    def set_declared_kind(self, host: str, kind: str) -> None:
        if self._declared_kinds.get(host) != kind:
            self._declared_kinds.put(host, kind)
            self.version += 1


_by_store: BoundedDict[str | None, SharedState] = BoundedDict(100)


def get_shared_state(store_url: str | None) -> SharedState:
    """Without this, a client built for each request would learn nothing, and would start with a full token bucket."""
    return _by_store.get_or_add(store_url, SharedState)


def clear_shared_states() -> None:
    _by_store.clear()
