"""What a client and all its copies share: the policy, its compiled routes, the store and the limiters."""

import os
import threading
import time
from typing import get_args

from reasoning_guard import _lifecycle
from reasoning_guard.bounded import BoundedDict
from reasoning_guard.budgets.scopes import ScopeLimits, Scopes
from reasoning_guard.errors import PolicyError
from reasoning_guard.guard.jobs import PendingSamples
from reasoning_guard.guard.shared_state import SharedState, get_shared_state
from reasoning_guard.limiters.allowance import AllowanceLimiter
from reasoning_guard.limiters.base import Limiter
from reasoning_guard.limiters.load import LoadLimiter
from reasoning_guard.limiters.server import ServerLimiter
from reasoning_guard.policy.file import get_policy_file
from reasoning_guard.policy.policy import Policy, PolicySource, Route
from reasoning_guard.preflight.context import RouteContext, compile_context
from reasoning_guard.pricing.rates import find_tariff
from reasoning_guard.registry.hosts import load_server_kinds
from reasoning_guard.registry.models import load_model_ids
from reasoning_guard.registry.reasoning_state import load_state_rules
from reasoning_guard.reports import ApiName, Mode, Target
from reasoning_guard.stores.state import open_state
from reasoning_guard.stores.urls import is_private
from reasoning_guard.telemetry import metrics
from reasoning_guard.telemetry.logs import logger
from reasoning_guard.telemetry.publisher import Telemetry
lazy from reasoning_guard.budgets.limiter import BudgetLimiter, BudgetRecorder, ShadowLimiter

_MAX_CONTEXTS, _MAX_MODELS = 10_000, 500
_POLICY_CHECK_INTERVAL_S = 1.0
_CONTEXT_TTL_S = 60.0  # overrides expire, and prices change with the date

_loading = threading.RLock()
_lifecycle.around_fork(pause=_loading.acquire, resume=_loading.release)
_is_data_loaded = threading.Event()


def load_bundled_data() -> None:
    """Read the registry and the prices, once per process and not at import."""
    with _loading:
        if not _is_data_loaded.is_set():
            find_tariff(
                next(iter(load_model_ids())), load_server_kinds()["openai"]
            )  # the first lookup builds the rate table
            load_state_rules()
            _is_data_loaded.set()


def _read_mode_override() -> str:
    mode = os.environ.get("REASONING_GUARD_MODE", "").strip().lower()
    if mode and mode not in get_args(Mode):
        raise PolicyError(f"REASONING_GUARD_MODE: {mode!r} is not allowed. Choose from: {', '.join(get_args(Mode))}.")
    return mode


class Guard:
    def __init__(
        self, policy: PolicySource | None, store_url: str | None, telemetry: Telemetry, *, is_preview: bool = False
    ) -> None:
        """A guard that `is_preview` sends no call, and so leaves the store's accounts alone."""
        self._has_named_store, self._mode = store_url is not None, _read_mode_override()
        self.telemetry = telemetry
        self._policy_file = get_policy_file(policy) if isinstance(policy, str | os.PathLike) else None
        try:
            self.policy = self._file_policy = self._read_policy_file() or Policy.load({} if policy is None else policy)
            self._check_budgets(self.policy)
        except PolicyError:
            if self._mode != "off":  # a broken policy is one reason to switch the guard off
                raise
            self.policy, self._policy_file = Policy(), None
        self.shared = SharedState() if is_private(store_url) else get_shared_state(store_url)
        self.store = open_state(
            store_url,
            telemetry.health,
            namespaces=None if store_url else self.shared.namespaces,
            has_budgets=self.policy.has_budget() and not is_preview,
        )
        self.pending_samples = PendingSamples()
        self._limiters = (
            ServerLimiter(),
            AllowanceLimiter(self.shared.token_bucket, self.store),
            LoadLimiter(self.shared.server_loads),
        )
        self._next_check_at = 0.0
        self._clear_contexts()

    def select_limiters(self, context: RouteContext, scopes: Scopes) -> tuple[Limiter, ...]:
        """Return a call's limiters in the order that they run. Each sees the cap that the earlier ones left."""
        if context.rules.mode == "off":
            return ()
        if context.target.is_shadow:
            return (*self._limiters, ShadowLimiter(self.store, self.shared.account_histories))
        if not (context.route.budgets or (scopes and ScopeLimits(scopes))):
            return self._limiters
        limiter_class = BudgetRecorder if context.is_observing else BudgetLimiter
        return (*self._limiters, limiter_class(self.store, scopes, self.shared.account_histories))

    @property
    def can_reload_policy(self) -> bool:
        return self._policy_file is not None

    def has_files_to_read(self) -> bool:
        """Quick, and asked before each call. If true, `read_files` is due, which can take half a second."""
        now = time.monotonic()
        if now < self._next_check_at:
            return False
        if not _is_data_loaded.is_set():
            return True
        self._next_check_at = now + _POLICY_CHECK_INTERVAL_S
        self.shared.jobs.expire_jobs()
        self.shared.turns.expire_turns()
        if now >= self._contexts_expire_at:
            self._clear_contexts()
        file = self._policy_file
        return file is not None and (file.policy is not self._file_policy or file.has_changed())

    def read_files(self) -> None:
        load_bundled_data()
        if (policy := self._read_policy_file()) is None or policy is self._file_policy:
            return
        self._file_policy = policy
        try:
            self._check_budgets(policy)
        except PolicyError as error:
            self._reject_edit(error)
            return
        self.policy = policy
        self._clear_contexts()
        if policy.has_budget():
            self.store.enable_budgets()
        logger.info("reloaded the policy")
        self.telemetry.health.record_value((metrics.RELOADS, "applied"))

    def get_context(self, route: str, host: str, api: ApiName, model: str, *, is_pinned: bool = False) -> RouteContext:
        """Return the context of a call to `model`. Unless `is_pinned`, the route's own model replaces it."""
        if self._contexts_version != self.shared.version:
            self._clear_contexts()
        # Read before the policy, so that a context of the old policy is never cached among the new ones.
        (contexts, by_model), key = self._contexts, (route, host, api, model, is_pinned)
        if context := contexts.get(key):
            return context
        policy = self.policy
        resolved_route = self.resolve_route(route, policy)

        def compile_for_model(name: str) -> RouteContext:
            if on_another_route := by_model.get((host, api, name)):
                return on_another_route.copy_for_route(resolved_route, policy)
            target = Target(route, host, api, name)
            override, kind = self.shared.get_override(target), self.shared.get_server_kind(target)
            return by_model.put((host, api, name), compile_context(target, policy, resolved_route, override, kind))

        context = compile_for_model(model)
        if context.route_model and not context.is_observing and not is_pinned:
            context = compile_for_model(context.route_model)
        return contexts.put(key, context)

    def resolve_route(self, name: str, policy: Policy | None = None) -> Route:
        route = (policy or self.policy).resolve_route(name)
        return route._replace(rules=route.rules.model_copy(update={"mode": self._mode})) if self._mode else route

    def get_pinned_context(self, target: Target) -> RouteContext:
        return self.get_context(target.route, target.host, target.api, target.model, is_pinned=True)

    def _read_policy_file(self) -> Policy | None:
        if (file := self._policy_file) is None:
            return None
        try:
            file.update_policy(may_have_budget=self._has_named_store)
        except PolicyError as error:
            if file.policy is None:
                raise
            self._reject_edit(error)
        return file.policy

    def _reject_edit(self, error: PolicyError) -> None:
        logger.error("kept the last good policy: %s", error)
        self.telemetry.health.record_value((metrics.RELOADS, "rejected"))

    def _clear_contexts(self) -> None:
        self._contexts_version = self.shared.version
        self._contexts_expire_at = time.monotonic() + _CONTEXT_TTL_S
        self._contexts: tuple[BoundedDict[object, RouteContext], ...] = (
            BoundedDict(_MAX_CONTEXTS),
            BoundedDict(_MAX_MODELS),
        )

    def _check_budgets(self, policy: Policy) -> None:
        if policy.has_budget() and not self._has_named_store:
            raise PolicyError(
                f"{self._policy_file.path if self._policy_file else 'policy'}: a budget needs a store, or each process "
                'would get a budget of its own. Pass store="sqlite:///guard.db" or a redis:// URL, or set '
                'REASONING_GUARD_STORE. For one client in one process, name store="memory://".'
            )
