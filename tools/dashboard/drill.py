"""An incident drill: injects incidents into the example service through its fake model, and reports the alerts.

Time is compressed in one way. After each round of calls the service is scraped, and the scrapes are backfilled into
Prometheus with timestamps `STEP_SECONDS` apart. Metric values and the shipped rules are unchanged, and the number of
calls in a window does not depend on the machine's load.
"""

import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

from examples.service.traffic import post_text
from reasoning_guard.testing import Bill, Received, Refusal, StandIn, Turn
from tools.dashboard.stack import Prometheus, fetch_text, run_prometheus, run_service

STEP_SECONDS = 120
BASELINE_STEPS, INCIDENT_STEPS = 40, 15
INCIDENTS = ("tier change", "cache collapse", "longer reasoning", "repetition loop", "rate limit", "control")
MAX_CAP = 8000
LOOP_ITEM = {
    "type": "reasoning",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Wait, let me check that result again. " * 800}],
}


class FiringAlert(NamedTuple):
    name: str
    labels: dict[str, str]
    minutes_after_start: float
    """From the start of the incident. It is negative for an alert that fired before it."""


@dataclass(frozen=True)
class Drill:
    prometheus: Prometheus
    bill: Bill
    scrape_times: list[int]
    """The timestamps in Prometheus. The incident starts at index `BASELINE_STEPS`."""
    wall_times: list[float]
    """When each scrape really happened, which is the usage log's clock."""

    def list_firing_alerts(self) -> list[FiringAlert]:
        """Evaluate each loaded rule at every scrape. It fires once its query has matched for its `for` period."""
        alerts, start, end = [], self.scrape_times[0], self.scrape_times[-1]
        (group,) = self.prometheus.call_api("rules")["groups"]
        for rule in group["rules"]:
            data = self.prometheus.call_api("query_range", query=rule["query"], start=start, end=end, step=STEP_SECONDS)
            offsets = range(0, rule["duration"] + STEP_SECONDS, STEP_SECONDS)
            for series in data["result"]:
                match_times = {timestamp for timestamp, _ in series["values"]}
                if firing_times := [t for t in match_times if all(t - offset in match_times for offset in offsets)]:
                    minutes = (min(firing_times) - self.scrape_times[BASELINE_STEPS]) / 60
                    alerts.append(FiringAlert(rule["name"].removeprefix("ReasoningGuard"), series["metric"], minutes))
        return alerts


class IncidentScript:
    """The fake model's script. Each route has its own typical lengths, and log-normal noise around them."""

    def __init__(self, incidents: Mapping[str, str], seconds_per_token: float) -> None:
        self.has_started = False
        self._incidents, self._seconds_per_token = incidents, seconds_per_token
        self._request_indexes = {route: count() for route in incidents}

    def __call__(self, request: Received) -> Turn:
        route = request.prompt.partition(":")[0].lower()
        index = next(self._request_indexes[route])
        route_random, request_random = Random(route), Random(f"{route} {index}")
        prefix_tokens = route_random.randint(6000, 16_000)
        reasoning_tokens = round(route_random.randint(300, 900) * request_random.lognormvariate(0, 0.4))
        turn = Turn(
            "Done.",
            reasoning_tokens,
            visible_tokens=request_random.randint(100, 300),
            input_tokens=prefix_tokens + request_random.randint(500, 3000),
            cached_tokens=prefix_tokens if request_random.random() < 0.9 else 0,
            seconds_per_token=self._seconds_per_token,
        )
        match self._incidents[route] if self.has_started else "control":
            case "tier change":
                return replace(turn, overrides={"service_tier": "priority"})
            case "cache collapse":
                return replace(turn, cached_tokens=0)
            case "longer reasoning":
                return replace(turn, thinking=3 * reasoning_tokens)
            case "repetition loop" if index % 8 == 0:
                return replace(turn, thinking=MAX_CAP, items=[LOOP_ITEM])
            case "rate limit" if index % 3 == 0:
                retry_after_ms = round(2000 * self._seconds_per_token * 1000) + 1
                return Turn(error=Refusal.rate_limited(), headers={"retry-after-ms": str(retry_after_ms)})
        return turn


@contextmanager
def run_drill(
    directory: Path, incidents: Mapping[str, str], *, calls_per_step: int = 4, seconds_per_token: float = 0
) -> Iterator[Drill]:
    """`incidents` maps each route to one of `INCIDENTS`, and `calls_per_step` is per route."""
    script = IncidentScript(incidents, seconds_per_token)
    model = StandIn(script, keep_requests=False)
    policy = "".join(f'[routes.{route}]\neffort = "medium"\nmax_cap = {MAX_CAP}\n' for route in incidents)
    routes, scrapes, wall_times = list(incidents) * calls_per_step, [], []
    # Without delays to overlap, more concurrency would only add the machine's load to the calls' duration.
    with (
        model.serve() as model_url,
        run_service(directory, model_url, policy) as service_url,
        ThreadPoolExecutor(len(routes) if seconds_per_token else 4) as executor,
    ):
        for step in range(BASELINE_STEPS + INCIDENT_STEPS + 1):
            script.has_started = step > BASELINE_STEPS
            list(executor.map(partial(post_text, service_url), routes))
            scrapes.append(fetch_text(f"{service_url}/metrics"))
            wall_times.append(time.time())
    start = int(time.time()) - STEP_SECONDS * (len(scrapes) - 1)
    scrape_times = [start + STEP_SECONDS * step for step in range(len(scrapes))]
    backfill_scrapes(directory, dict(zip(scrape_times, scrapes, strict=True)))
    with run_prometheus(directory, "rule_files: [alerts.yml]\n") as prometheus:
        yield Drill(prometheus, model.bill, scrape_times, wall_times)


def backfill_scrapes(directory: Path, scrapes: Mapping[int, str]) -> None:
    """Write the guard's samples to the database in `directory`/data. `scrapes` maps a timestamp to a scrape's text."""
    lines = [
        f'{name}{{job="service"{labels and ","}{labels}}} {value} {timestamp}\n'
        for timestamp, text in scrapes.items()
        for name, labels, value in re.findall(r"(?m)^(reasoning_guard_\w+)(?:\{(.*)})? (\S+)$", text)
    ]
    (directory / "scrapes.txt").write_text("".join(lines) + "# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", directory / "scrapes.txt", directory / "data"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
