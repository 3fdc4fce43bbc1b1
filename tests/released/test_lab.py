"""A lab run that 0.2.0 wrote gives the same analysis, and neither it nor its trials ask for a saved sample again."""

import json
import shutil

import pytest
from openai import OpenAI

from reasoning_guard import lab
from reasoning_guard.testing import StandIn, Turn
from tests.released.compatibility import FIXTURES, assert_contains, read_json_lines, run_json_command
from tests.released.write_0_2_0 import choose_prose_turn

LOW, HIGH = "gpt-6.2-sol:low@8000", "gpt-6.2-sol:high@8000"


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FIXTURES / "lab", tmp_path / "lab")


@pytest.fixture
def server():
    return StandIn(Turn(text="billing", thinking=900))


@pytest.mark.parametrize(
    ("name", "arguments"), [("lab_analysis.json", []), ("lab_reference_analysis.json", ["--reference", HIGH])]
)
def test_the_analysis_has_the_same_json(run_directory, name, arguments):
    expected = json.loads((FIXTURES / name).read_text())
    assert_contains(run_json_command("lab", "analyse", run_directory, *arguments), expected, volatile_keys=["notes"])


@pytest.mark.parametrize(
    ("strategy", "digest", "cost_usd"),
    [(None, "cffd02bd2e36", 0.00911), (f"{LOW} x2, then {HIGH} x1", "15b8cccdf344", 0.00422)],
)
def test_a_saved_trial_is_found(run_directory, server, strategy, digest, cost_usd):
    trial = lab.Trial(run_directory, lab.analyse(run_directory), strategy=strategy, client=OpenAI(**server.options()))
    comparison = trial.run(max_usd=20)
    assert (trial.directory, server.requests) == (run_directory / "trials" / digest, [])
    assert (comparison.questions, comparison.accuracy.real.value) == (5, 1)
    assert comparison.cost.real.value == pytest.approx(cost_usd)


def test_the_run_resumes_and_writes_the_same_format(run_directory, server):
    questions = [lab.Question(f"Ticket's n\N{DEGREE SIGN} {number}", "billing") for number in range(10)]
    options = {"instructions": "Name the team.", "request": {"seed": 7}, "choices": ["billing", "shipping"]}
    client = OpenAI(**server.options())
    lab.Experiment(run_directory, questions, [LOW, HIGH], repeats=3, client=client, **options).run(max_usd=20)

    assert len(server.requests) == 20
    assert_contains(*(json.loads((path / "run.json").read_bytes()) for path in (run_directory, FIXTURES / "lab")))
    samples = read_json_lines(run_directory / "samples.jsonl")
    old_sample, new_sample = (
        next(line for line in samples if (line["setting"], line["question"], line["repeat"]) == (1, 0, repeat))
        for repeat in (1, 2)
    )
    volatile_keys = ["repeat", "seconds", "first_token_s", "priced", "cost_usd"]
    assert_contains(new_sample, old_sample, volatile_keys=volatile_keys)


def test_saved_readings_are_kept_and_saved_answers_agree_with_new_ones(tmp_path):
    directory = shutil.copytree(FIXTURES / "lab_readings", tmp_path / "lab")
    server, questions = StandIn(choose_prose_turn), [lab.Question(f"Book {n}?", "Orwell") for n in range(2)]

    def get_figures():
        accuracies = {result.setting: result.accuracy.value for result in lab.analyse(directory).settings}
        return accuracies, {result.setting: result.agreement.value for result in lab.compare(directory).settings}

    assert get_figures() == ({LOW: 0.5, HIGH: 1}, {LOW: 0.5, HIGH: 1})
    lab.Experiment(directory, questions, [LOW], reference=HIGH, repeats=3, client=OpenAI(**server.options())).run()
    assert sorted(request.prompt for request in server.requests) == ["Book 0?"] * 2 + ["Book 1?"] * 2
    assert get_figures() == ({LOW: 0.5, HIGH: 1}, {LOW: 0.5, HIGH: 1})
