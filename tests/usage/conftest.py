import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
from openai import OpenAIError
from typer.testing import CliRunner

from reasoning_guard import GuardedClient
from reasoning_guard.cli.app import app
from reasoning_guard.reports import sum_known
from reasoning_guard.testing import StandIn, Turn

# With 100 input tokens, a reply of n tokens costs $0.10 + n cents.
MODELS = {"thinker": {"like": "gpt-6.2-sol", "prices": {"input": 1000, "output": 10_000}}}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "usage.jsonl"


@pytest.fixture
def send_call(log):
    """Makes one logged call. Each length is what one attempt needs, its 10 visible tokens included."""

    def send_call(*lengths, route="r", model="thinker", cap=None, request=None, turn=None, **rules):
        turns = [Turn(thinking=n - 10, visible_tokens=10, input_tokens=100, **turn or {}) for n in lengths]
        policy = {"defaults": rules, "models": MODELS}
        stand_in = StandIn(turns, models={"thinker": {"like": "gpt-6.2-sol"}})
        client = GuardedClient(policy=policy, usage_log=log, **stand_in.options())
        with suppress(OpenAIError):
            client.route(route).responses.create(model=model, input="?", max_output_tokens=cap, **request or {})

    return send_call


@pytest.fixture
def sample():
    """Written by the first release's client. It must keep opening, so never write it again."""
    return Path(__file__).with_name("format_1.jsonl")


@pytest.fixture
def write_log(sample, log):
    """Writes a log of the sample's first call, with other values in some fields."""

    def write_log(*changes):
        row = json.loads(sample.read_bytes().splitlines()[0])
        log.write_text("".join(json.dumps(row | change) + "\n" for change in changes))
        return log

    return write_log


@pytest.fixture
def run():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def build_line():
    """The fields of one call. Prices are dollars per thousand tokens, and a cached token costs a tenth.

    `counted=False` hides the reasoning count. `discarded` is the cut or error, and the length, of an earlier attempt.
    """

    def build_line(
        day="2026-03-10", *, input_tokens=1000, thinking=2000, answer=500, prices=(1, 4), counted=True, **fields
    ):
        cached, discarded = fields.pop("cached", 0), fields.pop("discarded", None)

        def build_attempt(reasoning, visible, **values):
            usage = {"input_tokens": input_tokens, "output_tokens": reasoning + visible, "cached_tokens": cached}
            usage["reasoning_tokens"] = reasoning if counted else None
            cost_usd = ((input_tokens - 0.9 * cached) * prices[0] + (reasoning + visible) * prices[1]) / 1000
            defaults = {"cap": None, "outcome": "completed", "cut": None, "retry_of": None}
            return defaults | {"usage": usage, "cost_usd": cost_usd} | values

        attempts = [build_attempt(thinking, answer)]
        if discarded and discarded[1]:
            attempts.insert(0, build_attempt(discarded[1], 0, outcome="empty", cut=discarded[0]))
        usage = {name: sum_known(each["usage"][name] for each in attempts) for name in attempts[0]["usage"]}
        cost_usd = sum(attempt["cost_usd"] for attempt in attempts)
        if discarded and not discarded[1]:
            failure = {"outcome": "failed", "error": discarded[0], "cost_usd": 0, "usage": dict.fromkeys(usage)}
            attempts.insert(0, build_attempt(0, 0, **failure))
        return {
            "started_at": datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp(),
            "duration_s": 25,
            "attempts": attempts,
            "changes": [],
            "usage": usage,
            "cost_usd": cost_usd,
            "reasoning_cost_usd": usage["reasoning_tokens"] * prices[1] / 1000 if counted else None,
        } | fields

    return build_line


@pytest.fixture
def run_json_report(run):
    return lambda *arguments: json.loads(run("report", *arguments, "--json").stdout)
