import asyncio
from collections import Counter

import pytest

from reasoning_guard.testing import Refusal, Turn
from tests.rig import Rig
from tests.servers import extend_store_timeouts

TRUNCATED = Turn(thinking=10**6)
TURNS = {
    "plain": [Turn(thinking=100)],
    "truncated": [TRUNCATED, Turn(thinking=100)],
    "truncated in its text": [Turn(thinking=24_990, text="word " * 500), Turn(thinking=100)],
    "always truncated": [TRUNCATED],
    "expired": [Turn(expires=True), Turn(thinking=100)],
    "always expired": [Turn(expires=True)],
    "truncated then expired": [TRUNCATED, Turn(expires=True)],
    "rejected": [Turn(error=Refusal(400, "Not that.", "input", "invalid_prompt"))],
    "no usage": [Turn(thinking=100, overrides={"usage": None})],
    "half a pair": [Turn(text="ends on \ud83d", thinking=100)],
}


class BatchRig(Rig):
    """A line's prompt is its id, which starts with what the fake server does to it: `truncated/3`."""

    def __init__(self, directory, **rules):
        super().__init__(self._choose_turn, **rules)
        self.directory, self.sends = directory, Counter()

    def _choose_turn(self, request):
        turns = TURNS[request.prompt.partition("/")[0]]
        self.sends[request.prompt] += 1
        return turns[min(self.sends[request.prompt], len(turns)) - 1]

    def make_lines(self, *kinds, api="responses", **body):
        return [self.make_line(f"{kind}/{number}", api, **body) for number, kind in enumerate(kinds)]

    def make_line(self, name, api="responses", **body):
        if api == "chat":
            url, own = "/v1/chat/completions", {"messages": [{"role": "user", "content": name}]}
        else:
            url, own = "/v1/responses", {"input": name}
        cap = {"max_completion_tokens" if api == "chat" else "max_output_tokens": 1000}
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "r-old", **own, **cap, **body}}

    def run_batch(self, lines=None, *, client=None, **options):
        return (client or self.client).run_batch(lines, folder=self.directory, poll_seconds=0, **options)

    def run_batch_async(self, lines=None, **options):
        return asyncio.run(self.run_batch(lines, client=self.async_client(), **options))

    def with_budget(self, usd, store="memory://"):
        """A new client, under the budget `company`."""
        self.policy["budgets"] = {"company": {"usd": usd, "per": "month"}}
        self.client = self.new_client(store=store)
        return self

    @property
    def account(self):
        return self.client.budgets.get("company")

    @property
    def billed_usd(self):
        """At half of the rig's $2 and $10 a million."""
        return pytest.approx((self.model.bill.input_tokens + 5 * self.model.bill.output_tokens) / 1e6)


@pytest.fixture
def new_rig(tmp_path, monkeypatch):
    extend_store_timeouts(monkeypatch)
    return lambda **rules: BatchRig(tmp_path / "run", **rules)


@pytest.fixture
def rig(new_rig):
    return new_rig()
