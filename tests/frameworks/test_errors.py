"""No framework repeats a call after a guard error more often than after the SDK's own response."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import pytest

from reasoning_guard import BudgetExceededError, GuardedClient, NoAnswerError, TruncatedError, install, scope
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.frameworks import callers
from tests.frameworks.callers import FALLBACK_MODEL, Mode
from tests.frameworks.harness import MODEL, SUNNY, need

litellm = need("litellm")

pytestmark = pytest.mark.filterwarnings(
    "ignore:Item.*ReadOnly", "ignore:The opentelemetry", "ignore::pydantic.PydanticDeprecatedSince20"
)

MODES = {"sync": Mode(False, False), "async": Mode(True, False)}
MODES |= {"sync-stream": Mode(False, True), "async-stream": Mode(True, True)}
CALLERS = {
    "langgraph-chat": partial(callers.ask_langgraph, uses_responses=False),
    "langgraph-responses": partial(callers.ask_langgraph, uses_responses=True),
    "litellm": callers.ask_litellm,
    "litellm-router": callers.ask_litellm_router,
    "llama-index": callers.ask_llama_index,
    "instructor": callers.ask_instructor,
    "pydantic-ai-chat": partial(callers.ask_pydantic_ai, uses_responses=False),
    "pydantic-ai-responses": partial(callers.ask_pydantic_ai, uses_responses=True),
    "openai-agents-chat": partial(callers.ask_openai_agents, uses_responses=False),
    "openai-agents-responses": partial(callers.ask_openai_agents, uses_responses=True),
}
ASYNC_ONLY = ("pydantic-ai", "openai-agents")
ANSWER = Turn(text=SUNNY, thinking=10)
REPETITION = Turn(text='{"sky": "' + "sunny and " * 5000, thinking=10)
RETRY_COUNT = 2

every_caller = pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, id=f"{name}-{mode_name}")
        for name in CALLERS
        for mode_name, mode in MODES.items()
        if mode.is_async or not name.startswith(ASYNC_ONLY)
    ],
)


class Outcome(NamedTuple):
    result: object
    """The answer, or the exception."""
    requests: Counter
    reports: list

    def count_calls(self, model):
        return sum(report.model == model for report in self.reports)


def find_cause(error, error_type):
    while error is not None and not isinstance(error, error_type):
        error = error.__cause__ or error.__context__
    return error


def run_caller(name, mode, turn, policy=None, retry_count=RETRY_COUNT):
    """`MODEL` plays `turn`, and the fallback model answers. Without a `policy` there is no guard."""
    server, reports = StandIn(lambda request: turn if request.model == MODEL else ANSWER), []
    with server.serve() as url, nullcontext() if policy is None else install(policy=policy, on_call=reports.append):
        try:
            result = CALLERS[name](url, mode, retry_count)
        except Exception as error:
            result = error
    return Outcome(result, Counter(request.model for request in server.requests), reports)


@every_caller
@pytest.mark.parametrize(
    ("turn", "rules"),
    [(Turn(thinking=10**6), {}), (REPETITION, {"raise_on": "truncated"})],
    ids=["empty", "repetition"],
)
def test_a_truncation_is_not_retried_and_allows_a_fallback(name, mode, turn, rules):
    unguarded = run_caller(name, mode, turn)
    guarded = run_caller(name, mode, turn, {"defaults": {"max_cap": 1000, **rules}})
    assert guarded.count_calls(MODEL) == 1 <= unguarded.requests[MODEL]
    assert guarded.reports[0].outcome in ("empty", "truncated")
    # The Router ends a stream on any 4xx error, and pydantic-ai keeps a model whose stream has shown output.
    has_fallback = name == "litellm-router" and not mode.is_streamed
    has_fallback |= name.startswith("pydantic-ai") and not (mode.is_streamed and rules)
    assert guarded.count_calls(FALLBACK_MODEL) == has_fallback
    if has_fallback:
        assert guarded.result == SUNNY
    elif name == "openai-agents-responses" and mode.is_streamed:  # it raises on the `response.incomplete` event
        assert type(guarded.result) is type(unguarded.result) is need("agents").ModelBehaviorError
    else:
        assert find_cause(guarded.result, TruncatedError)


@every_caller
def test_an_unsupported_request_is_handled_like_the_servers_400(name, mode):
    unguarded = run_caller(name, mode, Turn(error=Refusal()))
    guarded = run_caller(name, mode, ANSWER, {"models": {MODEL: {"apis": []}}})
    assert guarded.requests[MODEL] == 0
    assert Counter(report.model for report in guarded.reports) == unguarded.requests
    assert isinstance(guarded.result, type(unguarded.result))


@every_caller
def test_a_budget_refusal_sends_nothing(name, mode):
    with scope(max_usd=0.000001):
        guarded = run_caller(name, mode, ANSWER, {})
    assert not guarded.requests
    # `litellm.completion` retries every error, and the Router falls back on every error. The guard refuses each call.
    expected_counts = {"litellm": (1 + RETRY_COUNT, 0), "litellm-router": (1, 1)}.get(name, (1, 0))
    assert (guarded.count_calls(MODEL), guarded.count_calls(FALLBACK_MODEL)) == expected_counts
    error = find_cause(guarded.result, BudgetExceededError)
    assert error
    assert (error is guarded.result) != name.startswith(("litellm", "instructor"))


@every_caller
def test_a_server_error_keeps_its_type(name, mode):
    turn = Turn(error=Refusal.server_error())
    unguarded, guarded = (run_caller(name, mode, turn, policy, retry_count=0) for policy in (None, {}))
    assert guarded.count_calls(MODEL) == 1
    assert (type(guarded.result), guarded.requests) == (type(unguarded.result), unguarded.requests)


@pytest.mark.parametrize("mode", [MODES["async"], MODES["async-stream"]], ids=["async", "async-stream"])
@pytest.mark.parametrize(("max_usd", "thinking"), [(0.000001, 10), (None, 10**6)], ids=["budget", "truncation"])
def test_one_tenants_errors_put_no_deployment_in_cooldown(mode, max_usd, thinking):
    error_count = 12
    turns = [Turn(thinking=thinking)] * (0 if max_usd else error_count) + [ANSWER]
    with StandIn(turns).serve() as url, install(policy={"defaults": {"truncation_retries": 0}}):
        router = callers.create_router(url, num_retries=0, allowed_fails=1)
        for _ in range(error_count):
            with scope(tenant="first", max_usd=max_usd), pytest.raises(litellm.BadRequestError):
                callers.ask_router(router, mode)
        with scope(tenant="second"):
            assert callers.ask_router(router, mode) == SUNNY


def test_langgraph_does_not_repeat_a_vote_with_no_answer():
    graphs, types = need("langgraph.graph"), need("langgraph.types")
    server = StandIn(Turn(refusal="No.", thinking=10))
    client = GuardedClient(**server.options())
    graph = graphs.StateGraph(callers.GraphState).add_node(
        "vote",
        lambda _: {"answer": client.vote(model=MODEL, input="Weather?", n=3, rule="fixed").answer},
        retry_policy=types.RetryPolicy(initial_interval=0.001),
    )
    with pytest.raises(NoAnswerError):
        graph.add_edge(graphs.START, "vote").compile().invoke({})
    assert len(server.requests) == 3
