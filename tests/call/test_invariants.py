"""Whatever the policy, the request and the responses: the hard limits hold and the tokens equal the bill."""

from collections import Counter
from contextlib import suppress

import openai
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reasoning_guard.registry.facts import EFFORTS, RANK
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, MODELS, Rig

efforts = st.sampled_from(EFFORTS)
rules = st.fixed_dictionaries(
    {"max_cap": st.integers(16, 60_000), "max_effort": efforts},
    optional={
        "on_invalid": st.sampled_from(["raise", "repair", "warn"]),
        "headroom": st.sampled_from(["enforce", "fit", "warn", "off"]),
        "truncation_retries": st.integers(0, 3),
        "force_answer": st.booleans(),
        "raise_on": st.sampled_from(["empty", "truncated", "never"]),
    },
)
route = st.fixed_dictionaries(
    {}, optional={"vote": st.just({"n": 3, "ladder": [{"effort": "high", "model": "r-new"}]})}
).flatmap(
    lambda table: st.dictionaries(st.sampled_from(["effort", "min_effort"]), efforts, max_size=1).map(table.__or__)
)
refusals = st.sampled_from(
    [
        Refusal.cap_spent(),
        Refusal.too_large(9000, 30_000),
        Refusal.context_overflow(9000, 30_000),
        Refusal.server_error(),
    ]
)
turns = st.builds(Turn, thinking=st.integers(0, 150_000), visible_tokens=st.integers(1, 3000)) | st.builds(
    Turn, error=refusals
)
requests = st.fixed_dictionaries(
    {"api": st.sampled_from(APIS), "model": st.sampled_from([*MODELS, "r-next", "gpt-6.2-sol", "gpt-5.5-pro"])},
    optional={"cap": st.integers(1, 200_000), "effort": efforts, "temperature": st.just(0.3), "stream": st.just(True)},
)
VALID_REQUEST = {"model": "r-on", "cap": 500}
"""No generated policy has a reason to refuse it."""


def test_limits_hold_and_tokens_equal_the_bill():
    totals = Counter()

    @settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(rules, route, st.lists(turns, min_size=1, max_size=5), st.lists(requests, min_size=1, max_size=3))
    def check_example(rules, route, script, calls):
        rig = Rig(script, routes={"default": route}, served={"r-next": MODELS["r-on"]}, **rules)
        for call in [*calls, VALID_REQUEST]:
            request_count = len(rig.model.requests)
            with suppress(openai.OpenAIError):
                response = rig.ask(**call)
                if call.get("stream"):
                    list(response)
            is_sent = len(rig.model.requests) > request_count
            assert is_sent or (call is not VALID_REQUEST and rig.last.refused)
            totals.update(generated=call is not VALID_REQUEST, sent=is_sent and call is not VALID_REQUEST)
        check_invariants(rig, rules)
        totals.update(attempt.purpose for call_report in rig.reports for attempt in call_report.attempts)
        totals.update(call_report.outcome for call_report in rig.reports)

    check_example()
    assert totals["sent"] > totals["generated"] / 3
    assert min(totals[name] for name in ("completed", "empty", "failed", "recover", "force")) > 0


def check_invariants(rig, rules):
    for sent in rig.model.requests:
        assert sent.cap <= rules["max_cap"]
        assert RANK[sent.effort or "none"] <= RANK[rules["max_effort"]]
    bill = rig.model.bill
    assert sum(len(call_report.attempts) for call_report in rig.reports) == len(rig.model.requests)
    assert sum(call_report.usage.output_tokens or 0 for call_report in rig.reports) == bill.output_tokens
    assert sum(call_report.usage.input_tokens or 0 for call_report in rig.reports) == bill.input_tokens
    assert rig.metric("reasoning_tokens_total") == bill.reasoning_tokens
