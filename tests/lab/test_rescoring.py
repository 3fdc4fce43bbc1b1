"""A saved run is scored again, or given another setting, without paying again."""

import json
import shutil
from pathlib import Path

import pytest
from openai import OpenAI
from typer.testing import CliRunner

from reasoning_guard import lab
from reasoning_guard.cli.lab import app
from reasoning_guard.lab.data.records import Record, Run, Task
from reasoning_guard.testing import StandIn, Turn
from tests.lab.helpers import PRICES, answer_correctly, create_doubling_experiment


def as_record(request):
    return answer_correctly(request, text=json.dumps({"double": int(answer_correctly(request).text), "check": 0}))


def accuracies(directory):
    return [result.accuracy.value for result in lab.analyse(directory).settings]


def test_the_responses_of_a_mistyped_field_are_kept(tmp_path):
    with pytest.raises(lab.LabError, match="lab rescore"):
        create_doubling_experiment(tmp_path, as_record, field="duble")[0].run()
    before = (tmp_path / "samples.jsonl").read_bytes()
    with pytest.raises(lab.LabError, match=r"'dubble'.*Nothing was changed"):
        lab.rescore(tmp_path, field="dubble")
    assert (tmp_path / "samples.jsonl").read_bytes() == before

    lab.rescore(tmp_path, field="double")
    run, model = create_doubling_experiment(tmp_path, as_record, field="double")
    assert (run.run().saved, model.bill.calls, accuracies(tmp_path)) == (8, 3, [1])


def test_each_way_of_scoring_can_be_changed_and_changed_back(tmp_path):
    directory, answers, scorer = tmp_path / "run", tmp_path / "fixed.csv", tmp_path / "score.py"
    create_doubling_experiment(directory, as_record, field="check")[0].run()
    spend = (directory / "spend.jsonl").read_bytes()
    answers.write_text("question,answer\nDouble 3,7\n")
    scorer.write_text("def never(text, question):\n    return False\n")

    def rescored(*arguments):
        result = CliRunner().invoke(app, ["rescore", str(directory), *map(str, arguments)])
        return accuracies(directory)[0] if result.exit_code == 0 else result.output

    assert rescored() == 0.25
    assert rescored("--field", "double") == 1
    assert rescored("--answers", answers) == 0.75
    assert rescored("--scorer", f"{scorer}:never") == 0
    assert "Give a scorer again" in rescored("--field", "check")
    assert rescored("--no-scorer", "--choices", "0,2,4,7") == 0.75
    assert rescored("--choices", "", "--field", "") == 0
    answers.write_text("question,answer\nTriple 3,9\n")
    assert "never asked 'Triple 3'" in rescored("--answers", answers)
    assert (directory / "spend.jsonl").read_bytes() == spend


def test_an_imported_samples_own_answer_and_verdict_outlast_rescoring(tmp_path):
    row = {"question": "a", "answer": "1", "model": "m"}
    lab.import_samples(tmp_path, [row | {"extracted": "2"}, row | {"reply": "3", "correct": True}])
    rescored = lab.rescore(tmp_path, answers=[lab.Question("a", "2")])
    assert [(record.answer, record.correct) for record in rescored.records] == [("2", True), ("3", True)]


def test_a_few_known_answers_can_be_added_to_a_run_that_had_none(tmp_path):
    rows = [{"question": str(n), "model": "m", "reply": "1"} for n in range(20)]
    lab.import_samples(tmp_path, rows, reference="m")
    lab.rescore(tmp_path, answers=[lab.Question("0", "1"), lab.Question("1", "2")])
    assert accuracies(tmp_path) == [0.5]


@pytest.mark.parametrize("settings", [["own@50"], ["own@50", "own@200"]])
def test_another_setting_pays_only_for_itself(tmp_path, settings):
    create_doubling_experiment(tmp_path)[0].run()
    run, model = create_doubling_experiment(tmp_path, settings=settings)
    assert sum(part.calls for part in run.estimate()) == 8
    run.run()
    assert [request.cap for request in model.requests] == [50] * 8
    assert accuracies(tmp_path) == [0, 1]


def test_a_trial_of_format_1_is_found_again():
    task = Task(questions=tuple(lab.Question(f"Q{n}", "1") for n in range(10)), settings=(lab.Setting("m"),))
    analysis = lab.analyse(Run(task, [Record(0, n, 0, answer="1", marked=True, correct=True) for n in range(10)]))
    trial = lab.Trial("run", analysis, client=OpenAI(**StandIn(Turn()).options()))
    assert trial.directory == Path("run", "trials", "fffe72a8c400")


def released(name, tmp_path):
    """A directory as 0.1.0 wrote it."""
    return shutil.copytree(Path(__file__).parent / name, tmp_path / name)


def test_a_trial_of_format_1_is_not_paid_for_again(tmp_path):
    directory, model = released("format_1_trial", tmp_path), StandIn(answer_correctly)
    for _ in range(2):
        trial = lab.Trial(directory, lab.analyse(directory), client=OpenAI(**model.options()), policy=PRICES).run()
        assert (trial.accuracy.real.value, trial.status.spent.usd, model.bill.calls) == (1, 0.5, 0)
        lab.rescore(directory)


@pytest.mark.parametrize(
    ("name", "answers", "before", "after"),
    [
        ("format_1_import", ["The City of Kings", "Lima", "Lima", "Quito"], [1, 0, 1, 0], [1, 0, 1, 0]),
        ("format_1_import_with_no_verdicts", ["Lima", "Lima", "Quito"], [1, 1, 0], [0, 0, 1]),
    ],
)
def test_an_import_of_format_1_keeps_its_own_answers_and_verdicts(tmp_path, caplog, name, answers, before, after):
    directory = released(name, tmp_path)
    assert [record.correct for record in lab.rescore(directory).records] == before
    records = lab.rescore(directory, answers=[lab.Question("Capital of Peru?", "Quito")]).records
    assert ([record.answer for record in records], [record.correct for record in records]) == (answers, after)
    assert ("4 samples keep the verdict" in caplog.text) == (before == after)
