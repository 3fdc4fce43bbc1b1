"""Writing the usage log."""

import json
import os
import subprocess
import sys

import pytest

from tests.rig import Rig

WORKER = """
import sys
from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn
client = GuardedClient(**StandIn().options(), usage_log=sys.argv[1]).route(sys.argv[2])
for _ in range(200):
    client.responses.create(model="gpt-6.2-sol", input="Hi")
"""


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_line_holds_the_version_and_the_report(tmp_path):
    rig = Rig()
    rig.ask(client=rig.new_client(usage_log=tmp_path / "log").route('a "b"'), cap=100)
    (line,) = lines(tmp_path / "log")
    assert (line["v"], line["route"], line["cost_usd"]) == (1, 'a "b"', rig.last.cost_usd)
    assert ([attempt["cap"] for attempt in line["attempts"]], line["changes"][0]["cause"]) == (
        [100, 100_000],
        "cap_retried",
    )


@pytest.mark.integration
def test_processes_share_a_log(tmp_path):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path / "log", name]) for name in "abc"]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert sorted(line["route"] for line in lines(tmp_path / "log")) == sorted("abc" * 200)


def test_rotation_loses_nothing(tmp_path):
    rig = Rig()
    client = rig.new_client(usage_log=tmp_path / "log")
    rig.ask(client=client)
    (tmp_path / "log").rename(tmp_path / "log.1")
    rig.ask(client=client)
    assert (len(lines(tmp_path / "log")), len(lines(tmp_path / "log.1"))) == (1, 1)


def test_a_wrong_path_fails_when_the_client_is_built(tmp_path):
    with pytest.raises(FileNotFoundError):
        Rig().new_client(usage_log=tmp_path / "nowhere" / "log")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_disk_that_fills_in_mid_traffic_costs_no_reply(tmp_path):
    rig, link, file = Rig(), tmp_path / "log", tmp_path / "real"
    link.symlink_to(file)
    client = rig.new_client(usage_log=link)
    for target in (file, "/dev/full", file):
        link.unlink()
        link.symlink_to(target)
        assert rig.ask(client=client).output_text == "42"
    assert (len(lines(file)), rig.metric("faults_total", part="usage_log")) == (2, 1)
