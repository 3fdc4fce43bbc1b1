"""A route with a `shadow`, called at high effort on a fake server."""

import itertools
from dataclasses import replace

from reasoning_guard.testing import Turn
from tests.rig import PRICES, Rig

THINKING = {"none": 0, "minimal": 50, "low": 200, "medium": 600, "high": 1200}
CHEAP = {"apis": ["responses", "chat"], "reasoning": False, "prices": {**PRICES, "input": 0.1, "output": 0.4}}
SPARE_RATE_LIMIT = {"x-ratelimit-limit-requests": "10000", "x-ratelimit-remaining-requests": "9999"}


class ShadowRig(Rig):
    """`responses` maps an effort, a model or "all" to text, a `Turn`, or a function of the request."""

    def __init__(self, responses=None, *, shadow=None, headers=SPARE_RATE_LIMIT, **rules):
        self.responses, self._headers = responses or {}, headers
        shadow = {"share": 1, "tolerance": 0.15, "adopt": True, "candidates": [{"effort": "low"}], **(shadow or {})}
        shadow = {key: value for key, value in shadow.items() if value is not None}
        super().__init__(self._build_turn, models={"cheap": CHEAP}, shadow=shadow, **rules)

    def _build_turn(self, request):
        responses = self.responses
        response = responses.get(request.model) or responses.get(request.effort) or responses.get("all", "42")
        response = response(request) if callable(response) else response
        turn = response if isinstance(response, Turn) else Turn(response, thinking=THINKING.get(request.effort, 0))
        return replace(turn, headers={**self._headers, **turn.headers})

    def send_calls(self, count=1, api="responses", client=None, **extra):
        client = client or self.client
        for _ in range(count):
            result = self.ask(api, client=client, **{"effort": "high", **extra})
            result = list(result) if extra.get("stream") else result
            client.wait_for_shadows()
        return result

    def call_until_adopted(self, **options):
        for _ in range(100):
            self.send_calls(**options)
            if any(change.cause == "setting_adopted" for change in self.served[-1].changes):
                return
        raise AssertionError(f"nothing was adopted: {self.findings}")

    @property
    def efforts(self):
        return [request.effort for request in self.model.requests]

    @property
    def served(self):
        return [report for report in self.reports if not report.route.endswith("#shadow")]

    @property
    def shadows(self):
        return [report for report in self.reports if report.route.endswith("#shadow")]

    @property
    def findings(self):
        latest = next((report.shadow_findings for report in reversed(self.reports) if report.shadow_findings), ())
        return {str(finding.candidate): finding for finding in latest}

    @property
    def moves(self):
        return [change.cause for report in self.reports for change in report.changes if "moved" in change.cause]


def cycle_responses(*responses):
    iterator = itertools.cycle(responses)
    return lambda _: next(iterator)
