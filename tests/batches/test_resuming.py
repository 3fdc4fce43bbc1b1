"""A batch that is stopped resumes from its directory, and sends and counts nothing twice."""

import asyncio
import json
import os
import sqlite3
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import openai
import pytest

from benchmarks.batch import STAGES, Stage, Trial, dying_at
from reasoning_guard import BatchError
from reasoning_guard.client.batches import SdkServer


class Killed(BaseException):
    pass


def die():
    raise Killed


@pytest.mark.parametrize("name", STAGES)
def test_a_stop_at_any_stage_repeats_nothing(rig, tmp_path, name):
    store = f"sqlite:///{tmp_path / 'guard.db'}"
    lines = [
        *rig.make_lines("plain", "truncated", "expired", "rejected", "plain"),
        rig.make_line("refused", temperature=0.5),
    ]
    stage = STAGES[name]
    # The benchmark reaches these after the kills before them; here they start from nothing.
    calls = {"second round": 2, "second judge": 5}.get(name, stage.calls)
    with dying_at(stage._replace(calls=calls), len(lines), die), pytest.raises(Killed):
        rig.with_budget(100, store).run_batch(lines)

    batch = rig.with_budget(100, store).run_batch(lines)
    assert [rig.sends[line["custom_id"]] for line in lines] == [1, 2, 2, 1, 1, 0]
    assert len(rig.model.batches) == 2
    assert [result.error is None for result in batch.results] == [True, True, True, False, True, False]
    assert rig.reports == [result.report for result in batch.results]
    assert (batch.cost_usd, rig.account.spent, rig.account.held) == (rig.billed_usd, rig.billed_usd, 0)
    assert sorted(path.name for path in rig.directory.iterdir()) == ["batch.db", "lock"]
    assert rig.client.files.list().data == []


@pytest.mark.parametrize("function", ["batches.runner.add_to_totals", "telemetry.usage_log:UsageLog.write"])
@pytest.mark.parametrize("line_number", [1, 3])
def test_a_stop_while_publishing_leaves_each_line_in_the_usage_log_once(rig, tmp_path, function, line_number):
    log_path, lines = tmp_path / "usage.jsonl", rig.make_lines("plain", "plain", "plain")
    with dying_at(Stage(f"reasoning_guard.{function}", calls=line_number), 0, die), pytest.raises(Killed):
        rig.run_batch(lines, client=rig.new_client(usage_log=log_path))
    results = rig.run_batch(client=rig.new_client(usage_log=log_path)).results
    logged_ids = [json.loads(line)["response_id"] for line in log_path.read_text().splitlines()]
    assert logged_ids == [result.response.id for result in results]
    log_path.unlink()
    rig.run_batch(client=rig.new_client(usage_log=log_path))
    assert log_path.read_text() == ""


@pytest.mark.parametrize("existing_mode", [None, 0o755])
def test_files_with_prompts_are_private_from_creation(rig, monkeypatch, request, existing_mode):
    request.addfinalizer(partial(os.umask, os.umask(0)))
    if existing_mode:
        rig.directory.mkdir(mode=existing_mode)
    modes = {}

    def record_modes_after(method):
        def call_method(*arguments):
            result = method(*arguments)
            modes.update({path.name: path.stat().st_mode & 0o777 for path in rig.directory.iterdir()})
            return result

        return call_method

    monkeypatch.setattr(Path, "chmod", None)
    for name in ("upload_file", "download_file"):
        monkeypatch.setattr(SdkServer, name, record_modes_after(getattr(SdkServer, name)))
    rig.run_batch(rig.make_lines("plain"))
    del modes["lock"]
    assert modes == dict.fromkeys(["batch.db", "batch.db-shm", "batch.db-wal", "upload.jsonl", "download.jsonl"], 0o600)
    assert rig.directory.stat().st_mode & 0o777 == (existing_mode or 0o700)


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_the_benchmark_adds_up_after_a_real_kill(tmp_path):
    trial = Trial(tmp_path, 20)
    trial.killed(["create"])
    assert (trial.mismatches(), len(trial.model.batches)) == ({}, 3)  # two stages, and the retries


def test_a_request_to_start_that_never_arrived_is_made_again(rig, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(SdkServer, "create_batch", lambda *_: die())
        rig.run_batch(rig.make_lines("plain"))
    assert (rig.run_batch().done, len(rig.model.batches)) == (True, 1)


@pytest.mark.parametrize("run", ["run_batch", "run_batch_async"])
def test_a_batch_whose_start_was_not_answered_is_found_among_many(rig, run):
    with dying_at(STAGES["create"], 0, die), pytest.raises(Killed):
        rig.run_batch(rig.make_lines("plain"))
    with openai.OpenAI(**rig.model.options()) as bare:
        other = bare.files.create(file=b"{}", purpose="batch")
        for _ in range(101):
            bare.batches.create(input_file_id=other.id, endpoint="/v1/responses", completion_window="24h")
    assert (getattr(rig, run)().done, len(rig.model.batches)) == (True, 102)


def test_a_cancelled_task_holds_the_directory_until_its_step_has_ended(rig):
    is_created, may_go_on = threading.Event(), threading.Event()

    def pause():
        is_created.set()
        assert may_go_on.wait(30)

    async def cancel_and_resume():
        client = rig.async_client()
        with dying_at(STAGES["create"], 0, pause):
            task = asyncio.create_task(rig.run_batch(rig.make_lines("plain"), client=client))
            await asyncio.to_thread(is_created.wait, 30)
            task.cancel()
            await asyncio.wait([task], timeout=0.05)
            try:
                with pytest.raises(BatchError, match="Another process"):
                    await rig.run_batch(client=client)
            finally:
                may_go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await task
        return await rig.run_batch(client=client)

    assert (asyncio.run(cancel_and_resume()).done, len(rig.model.batches)) == (True, 1)


def test_a_directory_is_for_one_batch_one_server_and_one_runner(rig):
    def run_beside(_):
        with pytest.raises(BatchError, match="Another process"):
            rig.run_batch()

    rig.run_batch(rig.make_lines("plain"), wait=False, on_progress=run_beside)
    with pytest.raises(BatchError, match="other lines"):
        rig.run_batch(rig.make_lines("truncated"))
    with pytest.raises(BatchError, match="was sent to"):
        rig.run_batch(client=rig.new_client(base_url="http://127.0.0.1:10/v1"))


def test_a_directory_that_cannot_be_read_says_why(rig):
    rig.run_batch(rig.make_lines("plain"))
    with closing(sqlite3.connect(rig.directory / "batch.db")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(BatchError, match="format 2"):
        rig.run_batch()
    (rig.directory / "batch.db").write_text("not a database " * 100)
    with pytest.raises(BatchError, match="not a batch database"):
        rig.run_batch()
