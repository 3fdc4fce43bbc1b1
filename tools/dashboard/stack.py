"""Runs the example service and a real Prometheus on loopback ports."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from examples.service.traffic import opener
from tests.servers import free_port, wait_until
from tools.dashboard import ROOT, SHIPPED
from tools.dashboard.panels import MIN_STEP_MINUTES
from tools.dashboard.rows import FILTERS

SERVICE = ROOT / "examples" / "service"
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Prometheus:
    url: str

    def call_api(self, path: str, **parameters: object) -> Any:
        return json.loads(fetch_text(f"{self.url}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def query_values(self, query: str) -> list[float]:
        return [float(series["value"][1]) for series in self.call_api("query", query=query)["result"]]

    def wait_for_scrape(self) -> None:
        """Return once Prometheus has a scrape that began after this call."""
        query = f"timestamp(up) > {time.time()} and up == 1"
        wait_until(lambda: self.query_values(query), TIMEOUT_SECONDS)

    def query_target(
        self, target: dict[str, Any], start: float, end: float, step: int = MIN_STEP_MINUTES * 60, **filters: str
    ) -> Any:
        """Run a panel's query with its variables substituted, as Grafana would. `step` is in seconds."""
        variables = {"__range": f"{round(end - start)}s", "__rate_interval": f"{4 * step}s"}
        query = target["expr"]
        for name, value in (variables | dict.fromkeys(FILTERS, ".*") | filters).items():
            query = query.replace(f"${name}", value)
        if target.get("instant"):
            return self.call_api("query", query=query, time=end)["result"]
        return self.call_api("query_range", query=query, start=start, end=end, step=step)["result"]


def format_legend(target: dict[str, Any], series: dict[str, Any]) -> str:
    return re.sub(r"\{\{(\w+)}}", lambda match: series["metric"][match[1]], target["legendFormat"])


def fetch_text(url: str) -> str:
    with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read().decode()


@contextmanager
def run_service(directory: Path, model_url: str, policy: str) -> Iterator[str]:
    """Yield the service's URL. Its guard.toml, store, usage.jsonl and access.log are in `directory`."""
    address = f"127.0.0.1:{free_port()}"
    (directory / "guard.toml").write_text(policy)
    environment = {"USE_REAL_API": "1", "OPENAI_API_KEY": "fake", "OPENAI_BASE_URL": model_url}
    environment |= {"TMPDIR": str(directory), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "reasoning_guard.cli", "run", f"--policy={directory / 'guard.toml'}"]
    command += [f"--store=sqlite:///{directory / 'guard.db'}", f"--usage-log={directory / 'usage.jsonl'}", "--"]
    command += [sys.executable, "-m", "gunicorn", f"--bind={address}"]
    command += [f"--access-logfile={directory / 'access.log'}", "--access-logformat=%(p)s %(m)s"]
    with _run_server(command, SERVICE, directory / "gunicorn.log", environment, f"http://{address}/metrics"):
        yield f"http://{address}"


@contextmanager
def run_prometheus(directory: Path, config: str) -> Iterator[Prometheus]:
    """Its database is `directory`/data, and `config` can list the shipped rules as alerts.yml."""
    address = f"127.0.0.1:{free_port()}"
    (directory / "prometheus.yml").write_text(config)
    rules = (SHIPPED / "alerts.yml").read_text()
    (directory / "alerts.yml").write_text(re.sub(r"(?m)^ +interval: .*\n", "", rules))  # use the interval in `config`
    # Debian's build defaults to the system's configuration and data.
    command = ["prometheus", f"--web.listen-address={address}"]
    command += [f"--config.file={directory / 'prometheus.yml'}", f"--storage.tsdb.path={directory / 'data'}"]
    with _run_server(command, directory, directory / "prometheus.log", {}, f"http://{address}/-/ready"):
        yield Prometheus(f"http://{address}")


@contextmanager
def _run_server(
    command: list[str], cwd: Path, log_path: Path, environment: dict[str, str], ready_url: str
) -> Iterator[None]:
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )

    def is_ready() -> bool:
        assert process.poll() is None, log_path.read_text()
        with suppress(OSError):
            return bool(fetch_text(ready_url))
        return False

    try:
        wait_until(is_ready, TIMEOUT_SECONDS)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the process group, so that no worker remains
        process.wait()
