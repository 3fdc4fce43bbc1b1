"""A log that an earlier release wrote gives the figures that it gave, and new lines keep its keys."""

from dataclasses import fields
from pathlib import Path

import pytest

from reasoning_guard import CallReport, GuardedClient
from reasoning_guard.lab.usage import read_usage
from reasoning_guard.testing import StandIn, Turn
from tests.released.compatibility import FIXTURES, MODEL, assert_contains, read_json_lines, run_json_command

LOG_0_2_0 = Path(__file__).with_name("usage_0_2_0.jsonl")


def test_a_0_1_0_log_gives_the_same_figures():
    usage = read_usage([Path(__file__).with_name("usage_0_1_0.jsonl")])
    total = usage.total
    assert [(route.route, route.calls) for route in usage.routes] == [("reports/weekly", 7), ("default", 2)]
    others = dict.fromkeys(("empty", "failed", "filtered", "truncated", "abandoned", "pending"), 1)
    assert total.outcomes == {"completed": 3, **others}
    assert (total.spend_usd, total.reasoning_usd, total.wasted_usd) == pytest.approx((3.8588505, 1.94846, 2.540158))
    assert (total.unpriced, total.wasted_tokens) == ({"no_usage": 2}, 254_006)
    assert (total.replies, total.cut_replies, total.p50.tokens) == (4, 2, 501)  # a call with two choices has no length
    assert sum(total.changes.values()) == 10


def test_a_0_2_0_log_gives_the_same_figures():
    usage = run_json_command("report", LOG_0_2_0, "--by", "tenant")
    total = {
        "calls": 13,
        "outcomes": {"completed": 12, "failed": 1},
        "refused": {"budget_spent": 1},
        "spend_usd": 0.615056,
        "reasoning_usd": 0.613,
        "wasted_tokens": 25_000,
        "wasted_usd": 0.2502,
        "p50": {"tokens": 505, "at_least": False},
        "changes": {"cap_raised max_output_tokens": 1, "cap_retried max_output_tokens": 1},
    }
    tenants = [
        {"key": ["acme"], "calls": 2, "spend_usd": 0.5578, "input_tokens": 300, "output_tokens": 55_720},
        {"key": [None], "calls": 9, "spend_usd": 0.050656, "input_tokens": 158, "output_tokens": 5034},
        {"key": ["globex"], "calls": 2, "spend_usd": 0.0066, "input_tokens": 200, "output_tokens": 620},
    ]
    shadows = [
        {"route": "triage", "candidate": {"effort": "low"}, "compared": 1, "gap": 0, "cost_ratio": 0.22902444},
        {"route": "triage", "candidate": {"effort": "medium"}, "compared": 1, "gap": 1, "cost_ratio": 0.56066946},
    ]
    assert_contains(usage, {"total": total, "groups": {"rows": tenants}, "shadows": shadows})


def test_a_new_line_has_the_keys_and_values_of_0_2_0(tmp_path):
    server = StandIn(Turn(text="after 700", thinking=700, input_tokens=100, visible_tokens=10))
    options = {"policy": FIXTURES / "policy.toml", "store": "memory://", "usage_log": tmp_path / "usage.jsonl"}
    with GuardedClient(**server.options(), **options) as client:
        messages = [{"role": "user", "content": "700"}]
        list(client.scope(tenant="acme").chat.completions.create(model=MODEL, messages=messages, stream=True))
    volatile_keys = ["started_at", "duration_s", "first_chunk_s", "first_token_s", "response_id", "request_id", "floor"]
    (line,) = read_json_lines(tmp_path / "usage.jsonl")
    assert_contains(line, read_json_lines(LOG_0_2_0)[1], volatile_keys=volatile_keys)
    assert len(line) == len(fields(CallReport)) + 2, (
        "a line has `v`, `error_type` and a key for each field of CallReport"
    )
