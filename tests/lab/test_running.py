import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from reasoning_guard import lab
from reasoning_guard.lab.data.storage import lock_directory
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.lab.helpers import PRICES, answer_correctly, build_questions, create_doubling_experiment


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_each_setting_is_sent_as_given_whatever_the_users_routes_say(tmp_path, monkeypatch, api):
    policy = tmp_path / "guard.toml"
    policy.write_text(
        '[defaults]\nmodel = "o3"\nmin_effort = "high"\nvote = { n = 3 }\n'
        '[models."gpt-5.4"]\nprices = { input = 0, output = 1000 }\n'
    )
    monkeypatch.setenv("REASONING_GUARD_POLICY", str(policy))
    settings = ["gpt-5.4:low@50", "gpt-5.4:high@500"]
    run, model = create_doubling_experiment(
        tmp_path / "run", settings=settings, api=api, policy=None, instructions="Be brief."
    )

    assert run.run().saved == 16
    sent = Counter((request.api, request.model, request.effort, request.cap) for request in model.requests)
    assert sent == {(api, "gpt-5.4", "low", 50): 8, (api, "gpt-5.4", "high", 500): 8}
    assert "Be brief." in str(model.requests[0].body)
    truncated, completed = ([r for r in lab.load(run.directory).records if r.setting == index] for index in (0, 1))
    assert {(r.outcome, r.correct, r.output_tokens, r.first_token_s) for r in truncated} == {("empty", False, 50, None)}
    assert {(r.outcome, r.correct, r.reasoning_tokens, round(r.cost_usd, 6)) for r in completed} == {
        ("completed", True, 99, 0.1)
    }
    assert all(0 < r.first_token_s <= r.seconds for r in completed)


def test_the_estimate_sends_nothing_and_then_learns_from_saved_samples(tmp_path):
    run, model = create_doubling_experiment(tmp_path / "run")
    (before,) = run.estimate()
    assert (before.calls, before.measured, before.maximum.usd) == (8, False, pytest.approx(1.6))
    assert not model.requests
    assert not run.directory.exists()

    run.run()
    (after,) = create_doubling_experiment(run.directory, repeats=3)[0].estimate()
    assert (after.calls, after.response_tokens, after.expected.usd) == (4, 100, pytest.approx(0.4))


@pytest.mark.parametrize(
    ("limit", "more"), [({"max_usd": 1.05}, {"max_usd": 1.55}), ({"max_tokens": 1050}, {"max_tokens": 1550})]
)
def test_the_limit_holds_with_calls_in_flight_and_across_a_resume(tmp_path, limit, more):
    run, model = create_doubling_experiment(tmp_path, lambda request: answer_correctly(request, delay=0.01), count=20)

    first = run.run(concurrency=16, **limit)
    assert (first.stopped, first.saved, model.bill.output_tokens) == ("limit", 9, 900)
    assert run.run(concurrency=16, **limit).saved == 9
    assert run.run(concurrency=16, **more).spent.usd == pytest.approx(1.4)
    assert model.bill.output_tokens == 1400


def test_a_broken_stream_is_charged_at_its_worst(tmp_path):
    run, model = create_doubling_experiment(tmp_path, Turn(thinking=150, drop_after=1))
    status = run.run(max_tokens=700)
    assert (status.saved, status.spent.output_tokens, model.bill.calls) == (0, 600, 3)


def test_a_limit_that_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(lab.LabError, match="needs a cap on own"):
        create_doubling_experiment(tmp_path, settings=["own"])[0].run(max_usd=1)
    with pytest.raises(lab.LabError, match="other@200 has no known price"):
        create_doubling_experiment(tmp_path, settings=["other@200"])[0].run(max_usd=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": ["gpt-4.1:high"]}, "does not accept reasoning_effort"),
        ({"settings": ["gpt-5.4@999999"]}, "at most 128,000 tokens"),
        ({"settings": ["own", "own"]}, "each of them once"),
        ({"repeats": 201}, "1 to 200 repeats"),
        ({"repeats": 200, "count": 5001}, "at most 1,000,000 samples"),
        ({"request": {"n": 4}}, "cannot set n"),
        ({"request": {"tools": [{"type": "web_search"}]}}, "would run 'web_search'"),
        (
            {"schema": {"type": "object", "properties": {"total": {}}}, "field": "totl"},
            "no field 'totl'. It has 'total'",
        ),
        ({"choices": ["0", "2"]}, "Question 3's known answer '4' is none of the choices"),
        ({"reference": "own@200", "repeats": 1}, "at least 2 repeats"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_call(tmp_path, options, message):
    with pytest.raises(lab.LabError, match=message):
        create_doubling_experiment(tmp_path, **options)


@pytest.mark.integration
def test_a_killed_run_resumes_with_nothing_lost_or_repeated(tmp_path):
    arrivals, killed = [], threading.Event()

    def script(request):
        arrivals.append(request.prompt)
        if len(arrivals) > 20:
            killed.wait(60)
        return answer_correctly(request)

    code = (
        "import sys, openai; from tests.lab.helpers import create_doubling_experiment;"
        "client = openai.OpenAI(base_url=sys.argv[2], api_key='none');"
        "create_doubling_experiment(sys.argv[1], count=20, client=client)[0].run(concurrency=1)"
    )
    with StandIn(script).serve() as url:
        process = subprocess.Popen([sys.executable, "-c", code, tmp_path, url], cwd=Path(__file__).parents[2])
        while len(arrivals) < 21 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        process.wait()
        killed.set()
    samples = tmp_path / "samples.jsonl"
    saved = samples.read_bytes()
    assert saved.count(b"\n") == 20
    samples.write_bytes(saved + b'{"setting":0,"quest')

    run, model = create_doubling_experiment(tmp_path, count=20)
    status = run.run()

    assert (status.saved, model.bill.calls) == (40, 20)
    assert samples.read_bytes().startswith(saved)
    rows = [json.loads(line) for line in samples.read_text().splitlines()]
    assert sorted((row["question"], row["repeat"]) for row in rows) == [(q, r) for q in range(20) for r in (0, 1)]
    assert status.spent.output_tokens == 40 * 100 + 200  # the call in flight stays charged at its cap


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"count": 5}, "questions"),
        ({"field": "total"}, "field.*lab rescore"),
        ({"instructions": "Guess."}, "instructions"),
        ({"request": {"temperature": 0.5}}, "request"),
        ({"scorer": lambda text, question: True}, "scorer"),
    ],
)
def test_another_run_is_not_mixed_in(tmp_path, other, named):
    create_doubling_experiment(tmp_path)[0].run()
    run, model = create_doubling_experiment(tmp_path, **other)
    with pytest.raises(lab.LabError, match=f"differs in its {named}"):
        run.run()
    assert not model.requests


def test_two_writers_cannot_share_a_directory(tmp_path):
    run, _ = create_doubling_experiment(tmp_path)
    with lock_directory(tmp_path), pytest.raises(lab.LabError, match="Another process"):
        run.run()


def test_failed_calls_are_named_and_tried_again(tmp_path):
    def script(request):
        return Turn(error=Refusal.server_error()) if request.prompt == "Double 3" else answer_correctly(request)

    status = create_doubling_experiment(tmp_path, script)[0].run()
    assert (status.stopped, status.saved, status.failed) == ("failures", 6, 2)
    assert status.spent.output_tokens == 600
    assert "InternalServerError" in status.reason
    analysis = lab.analyse(tmp_path)
    assert analysis.settings[0].accuracy.value == 0.75
    assert "2 calls failed" in analysis.notes[0]

    run, model = create_doubling_experiment(tmp_path)
    assert (run.run().stopped, model.bill.calls) == ("done", 2)
    assert lab.analyse(tmp_path).settings[0].accuracy.value == 1


def test_a_passing_failure_is_retried_and_a_lasting_one_ends_the_setting(tmp_path):
    run, _ = create_doubling_experiment(tmp_path / "a", [Turn(error=Refusal.rate_limited()), Turn()])
    assert run.run().stopped == "done"
    run, model = create_doubling_experiment(tmp_path / "b", Turn(error=Refusal(401, "No such key.")), count=100)
    assert "No such key." in run.run(concurrency=1).reason
    assert len(model.requests) == 8


def test_a_scorer_that_fails_costs_no_response(tmp_path):
    def scorer(text, question):
        return int(text) / divisor > 2

    divisor = 0
    run, model = create_doubling_experiment(tmp_path, scorer=scorer)
    with pytest.raises(lab.LabError, match="ZeroDivisionError"):
        run.run()
    divisor = 1
    assert (run.run().saved, model.bill.calls) == (8, 8)
    assert lab.analyse(tmp_path).settings[0].accuracy.value == 0.5


def test_a_field_of_a_json_response_is_the_answer(tmp_path):
    run, _ = create_doubling_experiment(
        tmp_path, Turn(text='{"why": "so", "result": {"value": 4}}', thinking=9), field="result.value"
    )
    run.run()
    assert [q.success[0].value for q in lab.analyse(tmp_path).questions] == [0, 0, 1, 0]


def test_a_format_1_run_still_opens_and_resumes(tmp_path):
    for path in (Path(__file__).parent / "format_1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert lab.load(tmp_path).task.questions == tuple(build_questions(4))
    assert lab.analyse(tmp_path).settings[0].accuracy.value == 0.75
    before = lab.load(tmp_path, texts=True).records
    assert create_doubling_experiment(tmp_path, repeats=3, policy=PRICES)[0].run().spent.usd == pytest.approx(1.4)
    assert lab.rescore(tmp_path).records[:8] == [
        replace(record, kind="short" if record.marked else None) for record in before
    ]

    task = tmp_path / "run.json"
    task.write_text(task.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(lab.LabError, match="has format 3"):
        lab.load(tmp_path)


def test_a_response_that_ends_on_half_a_surrogate_pair_is_saved(tmp_path):
    model = StandIn(Turn(text="x \ud83d Answer: 42"))
    run = lab.Experiment(
        tmp_path, build_questions(2), ["gpt-5.4:low@9000"], repeats=1, client=openai.OpenAI(**model.options())
    )
    assert run.run().saved == 2


def test_the_cap_goes_under_the_name_that_the_server_reads(tmp_path):
    policy = PRICES | {"hosts": {"127.0.0.1:9": {"cap_name": "max_tokens"}}}
    run, model = create_doubling_experiment(tmp_path, policy=policy)
    run.run()
    assert {(sent.body.get("max_tokens"), sent.body.get("max_completion_tokens")) for sent in model.requests} == {
        (200, None)
    }


@pytest.fixture
def permissive_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def list_exposed_paths(directory):
    return [path.name for path in directory.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.usefixtures("permissive_umask")
def test_everything_that_the_lab_writes_is_private(tmp_path):
    run, server = create_doubling_experiment(tmp_path / "runs" / "sampled", count=10, reader="own@200")
    run.run()
    analysis = lab.analyze(lab.rescore(run.directory))
    analysis.write_html(tmp_path / "lab.html")
    lab.Trial(run.directory, analysis, client=openai.OpenAI(**server.options()), policy=PRICES).run()
    lab.import_samples(tmp_path / "imported", [{"question": "q", "answer": "1", "model": "m", "reply": "1"}])
    assert len(list(tmp_path.rglob("samples.jsonl"))) == 3
    assert list_exposed_paths(tmp_path) == []


def test_the_files_of_an_earlier_release_become_private_when_the_run_is_written(tmp_path):
    for path in (Path(__file__).parent / "format_1").iterdir():
        Path(shutil.copy(path, tmp_path)).chmod(0o644)
    lab.rescore(tmp_path)
    assert list_exposed_paths(tmp_path) == []
