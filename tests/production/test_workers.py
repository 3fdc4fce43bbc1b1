"""An application that serves the default registry from several workers, with no set-up of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from reasoning_guard import GuardedClient
from reasoning_guard.telemetry import metrics
from reasoning_guard.telemetry.prometheus import PrometheusBackend
from reasoning_guard.testing import StandIn

metric_files = pytest.importorskip("reasoning_guard.telemetry.metric_files", reason="needs fcntl")

RUN = [sys.executable, "-m", "reasoning_guard.cli", "run", "--"]
WARNING = "a scrape shows the calls of only one"
# Workers run one after another, and then the parent scrapes. With "preload", it makes a call before it forks.
PROGRAM = """
import json, multiprocessing, os, sys

def serve_requests(call_count):
    from prometheus_client import REGISTRY, Counter
    from prometheus_client.openmetrics.exposition import generate_latest
    from reasoning_guard import GuardedClient
    from reasoning_guard.testing import StandIn

    client = GuardedClient(**StandIn().options())
    for _ in range(call_count):
        client.chat.completions.create(model="gpt-6.2-sol", messages=[{"role": "user", "content": "Hello"}])
    own_counter = Counter("own", "The application's.")
    own_counter.inc(exemplar={"trace": "7"})
    print(json.dumps(generate_latest(REGISTRY).decode()), flush=True)
    REGISTRY.unregister(own_counter)

if __name__ == "__main__":
    if sys.argv[1] == "preload":
        serve_requests(1)
    for call_count in (2, 3):
        if sys.argv[1] == "spawn":
            (worker := multiprocessing.get_context("spawn").Process(target=serve_requests, args=[call_count])).start()
            worker.join()
        elif os.fork():
            os.wait()
        else:
            serve_requests(call_count)
            os._exit(0)
    if sys.argv[1] == "preload":
        serve_requests(0)
    if directory := os.environ.get("REASONING_GUARD_RUN_METRICS"):
        print("counter files:", sum(name.startswith("counter") for name in os.listdir(directory)), file=sys.stderr)
"""


def run_workers(tmp_path, start_method, *prefix, **environment):
    """Return each scrape's text, its calls by `pid` label, and stderr."""
    Path(tmp_path, "program.py").write_text(PROGRAM)
    command = [*prefix, sys.executable, tmp_path / "program.py", start_method]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in result.stderr, result.stderr
    scrapes = [json.loads(line) for line in result.stdout.splitlines()]
    call_counts = [
        {
            sample.labels.get("pid"): sample.value
            for family in text_string_to_metric_families(scrape)
            for sample in family.samples
            if sample.name == "reasoning_guard_calls_total" and sample.labels["outcome"] == "completed"
        }
        for scrape in scrapes
    ]
    return scrapes, call_counts, result.stderr


@pytest.mark.parametrize(
    ("start_method", "expected_counts", "file_count"),
    [("fork", [2, 5], 1), ("spawn", [2, 5], 1), ("preload", [1, 3, 6, 6], 2)],
)
def test_under_run_each_scrape_counts_all_workers(tmp_path, start_method, expected_counts, file_count):
    scrapes, call_counts, stderr = run_workers(tmp_path, start_method, *RUN)
    assert call_counts == [{None: count} for count in expected_counts]
    assert all('own_total 1.0 # {trace="7"}' in scrape for scrape in scrapes)  # multiprocess mode drops exemplars
    assert WARNING not in stderr
    assert f"counter files: {file_count}" in stderr


def test_in_multiprocess_mode_the_default_registry_counts_all_workers(tmp_path):
    scrapes, call_counts, _ = run_workers(tmp_path, "preload", PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert call_counts == [{None: count} for count in (1, 3, 6, 6)]
    assert [scrape.count("# TYPE own ") for scrape in scrapes] == [1] * 4


@pytest.mark.parametrize("start_method", ["fork", "spawn", "preload"])
def test_without_run_each_worker_has_its_own_series_and_warns(tmp_path, start_method):
    if start_method == "fork" and sys.platform != "linux":
        pytest.skip("only Linux shows a fork that came before the import")
    _, call_counts, stderr = run_workers(tmp_path, start_method)
    by_pid = {pid: count for counts in call_counts for pid, count in counts.items()}
    assert by_pid.pop(None, 0) == (start_method == "preload")
    assert list(by_pid.values()) == [2, 3]
    assert stderr.count(WARNING) == (3 if start_method == "preload" else 2)


def test_the_files_hold_what_the_instruments_would(tmp_path):
    backend, files = PrometheusBackend(CollectorRegistry()), metric_files.MetricFiles(str(tmp_path))
    for metric in metrics.TABLE:
        names = (*(("route", "model", "effort") if metric.per_route else ()), *metric.labels)
        labels = names[:3] if metric.per_route else None
        for record in (
            backend.bind_metric(metric, labels, metric.labels),
            files.bind_metric(metric, {name: name for name in names}),
        ):
            for value in (*metric.buckets, 0.3, 1e12, 7):
                record(value)

    def list_samples(collector):
        return sorted(
            (family.name, family.type, sample.name, sorted(sample.labels.items()), sample.value)
            for family in collector.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        )

    assert list_samples(MultiProcessCollector(None, str(tmp_path))) == list_samples(backend)


def test_a_deleted_directory_does_not_fail_a_call_or_a_scrape(tmp_path, monkeypatch, caplog):
    registry = CollectorRegistry()
    monkeypatch.setattr("reasoning_guard.telemetry.prometheus.REGISTRY", registry)
    monkeypatch.setenv("REASONING_GUARD_RUN_METRICS", str(tmp_path))
    Counter("own", "The application's.", registry=registry).inc()
    client = GuardedClient(**StandIn().options())
    shutil.rmtree(tmp_path)
    assert client.responses.create(model="gpt-6.2-sol", input="Hello").output_text == "42"
    assert registry.get_sample_value("own_total") == 1
    assert "contained a fault in metrics" in caplog.text
