"""Runs with no known answers."""

import json
from collections import Counter
from itertools import count
from math import ceil
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

from reasoning_guard import lab
from reasoning_guard.cli.lab import app
from reasoning_guard.lab.analysis.intervals import estimate_difference, estimate_question_count
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.lab.helpers import create_experiment
from tests.lab.population import Population
from tests.sampling.fake_reader import format_readings

PROSE = "Having thought it over for a while, I would say that it has to be {}, all things considered."


def compare_rows(tmp_path, responses_by_model, questions=200, **options):
    """`responses_by_model` gives each model's samples of a question, cheapest model first. `None` is a failed call."""
    rows = [
        {"question": f"q{question}", "model": model, "reply": response, "output_tokens": 10**index}
        | ({} if response else {"outcome": "failed"})
        for question in range(questions)
        for index, (model, own) in enumerate(responses_by_model(question).items())
        for response in own
    ]
    lab.import_samples(tmp_path, rows, reference="ref", **options)
    return lab.compare(tmp_path, route="task")


def test_the_cheapest_setting_whose_whole_interval_is_within_the_tolerance_is_recommended(tmp_path):
    def responses_by_model(question):
        return {
            "poor": ["2", "2"] if question % 4 == 0 else ["1", "1"],
            "close": ["2", "2"] if question < 2 else ["1", "1"],
            "same": ["The answer is 1.", "**1**"],
            "ref": ["1", "1"],
        }

    analysis = compare_rows(tmp_path, responses_by_model)
    assert [(gap.setting, gap.verdict, gap.gap and gap.gap.value) for gap in analysis.settings] == [
        ("poor", "outside", 0.25),
        ("close", "open", 0.01),
        ("same", "within", 0),
        ("ref", "reference", None),
    ]
    assert (analysis.recommendation.setting, analysis.recommendation.times_cheaper.value) == ("same", 10)
    assert 'model = "same"' in analysis.block
    assert "close costs less and may be within" in analysis.notes[-1]
    assert lab.compare(tmp_path, tolerance=0).recommendation.setting == "ref"
    with pytest.raises(lab.LabError, match="no known answers"):
        lab.analyse(tmp_path)


def test_the_gaps_interval_covers_the_true_gap():
    population = Population()
    cheap, strong = population.success
    truth = (strong**2 + (1 - strong) ** 2 - strong * cheap - (1 - strong) * (1 - cheap)).mean()
    gaps = [
        lab.compare(population.generate_run(60, 3, seed), reference="model-1").settings[0].gap for seed in range(100)
    ]
    assert np.mean([gap.contains(truth) for gap in gaps]) >= 0.9
    assert np.mean([gap.value for gap in gaps]) == pytest.approx(truth, abs=0.01)


def test_prose_with_no_answer_is_compared_by_its_words(tmp_path):
    nonsense = "Colourless green ideas sleep furiously beneath seven purple teapots near Mars."
    responses_by_model = {"poor": [nonsense] * 2, "ref": [PROSE.format("a fine day"), PROSE.format("a dull day")]}
    poor, _ = compare_rows(tmp_path, lambda _: responses_by_model, questions=10).settings
    assert (poor.questions, poor.gap.value) == (10, 1)


def test_a_truncated_reference_is_not_compared(tmp_path):
    samples = [("poor", "2", "completed")] * 2 + [("ref", "1", "completed")] * 2 + [("ref", "", "truncated")]
    rows = [
        {"question": f"q{index}", "model": model, "reply": response, "outcome": outcome}
        for index in range(10)
        for model, response, outcome in samples
    ]
    gaps = {gap.setting: gap for gap in lab.compare(lab.import_samples(tmp_path, rows, reference="ref")).settings}
    assert (gaps["ref"].agreement.value, gaps["poor"].gap.value) == (1, 1)


def test_a_failed_call_flatters_nobody(tmp_path):
    def responses_by_model(question):
        return {"flaky": [None, None] if question % 4 == 0 else ["1", "1"], "ref": ["1", None, "1"]}

    flaky, reference = compare_rows(tmp_path, responses_by_model).settings
    assert (flaky.gap.value, flaky.failed.value, reference.agreement.value) == (0.25, 0.25, 1)


def test_records_are_compared_without_their_ignored_fields_or_on_one_field(tmp_path):
    lines = count()

    def record(total, currency="EUR"):
        return json.dumps({"sum": {"total": total, "currency": currency}, "why": f"it is on line {next(lines)} of it"})

    def responses_by_model(question):
        return {"cheap": [record(5, "USD" if question % 2 else "EUR")], "ref": [record(5), record(5)]}

    assert compare_rows(tmp_path, responses_by_model, 20, ignore=["why"]).settings[0].gap.value == 0.5
    for field, gap in [("sum", 0.5), ("sum.total", 0)]:
        lab.rescore(tmp_path, field=field)
        assert lab.compare(tmp_path).settings[0].gap.value == gap


@pytest.mark.parametrize(
    ("response", "why"),
    [
        (lambda rng: PROSE.format(rng.random()), "Only 0% of the reference's"),
        (lambda rng: str(rng.randrange(30)), "with itself only"),
    ],
)
def test_a_reference_that_is_unread_or_erratic_gives_no_recommendation(tmp_path, response, why):
    rng = Random(0)
    analysis = compare_rows(tmp_path, lambda _: {model: [response(rng), response(rng)] for model in ("cheap", "ref")})
    assert (analysis.recommendation, analysis.block) == (None, None)
    assert why in analysis.withheld
    analysis.write_html(tmp_path / "lab.html")
    assert "No recommendation" in (tmp_path / "lab.html").read_text("utf-8")


def test_tool_calls_are_compared_by_tool_and_arguments(tmp_path):
    def script(request):
        if request.effort == "low" and request.prompt == "0":
            return Turn(text="I am afraid that I cannot help you with that today.", thinking=9)
        order = 8 if request.effort == "low" and request.prompt == "1" else 7
        return Turn(tool_call=("refund", json.dumps({"order": order})), thinking=9 if request.effort == "low" else 99)

    tools = [{"type": "function", "function": {"name": "refund"}}]
    options = {"reference": "own:high@200", "reader": False, "repeats": 2, "request": {"tools": tools}}
    create_experiment(tmp_path, [lab.Question(str(n)) for n in range(10)], script, ["own:low@200"], **options)[0].run()
    assert lab.compare(tmp_path).settings[0].gap.value == 0.2


def build_prose_script(calls, *, takes_schemas=True):
    """Answers in prose, the low effort wrongly on one question, and reads prose when it is asked to."""

    def script(request):
        if '"responses"' not in request.prompt:
            calls["samples"] += 1
            name = "Huxley" if request.effort == "low" and request.prompt == "Book 0?" else "Orwell"
            return Turn(text=PROSE.format(name), thinking=9 if request.effort == "low" else 99, visible_tokens=1)
        if "response_format" in request.body and not takes_schemas:
            return Turn(error=Refusal(400, "No schemas here."))
        calls["readings"] += 1
        texts = json.loads(request.prompt)["responses"]
        names = {number: "Huxley" if "Huxley" in response else "Orwell" for number, response in texts.items()}
        return Turn(
            text=format_readings((name, name) for name in names.values()),
            thinking=0,
            visible_tokens=50,
        )

    return script


@pytest.mark.parametrize("takes_schemas", [True, False])
def test_prose_is_read_within_the_limit_and_never_twice(tmp_path, takes_schemas):
    calls, books = Counter(), [lab.Question(f"Book {n}?") for n in range(10)]
    script = build_prose_script(calls, takes_schemas=takes_schemas)
    run, model = create_experiment(
        tmp_path, books, script, ["own:low@200"], repeats=2, reference="own:high@200", reader="own@200"
    )

    assert run.run(max_tokens=2200 + 300).stopped == "limit"
    assert (calls["samples"], calls["readings"]) == (40, 3)
    assert run.run().spent.output_tokens == model.bill.output_tokens == 2200 + 500
    assert lab.compare(tmp_path).settings[0].gap.value == 0.1

    lab.rescore(tmp_path)
    assert run.run().stopped == "done"
    lab.rescore(tmp_path, answers=[lab.Question(book.text, "Orwell") for book in books])
    assert [result.accuracy.value for result in lab.analyse(tmp_path).settings] == [0.9, 1]

    options = {"repeats": 2, "reference": "own:high@200"}
    create_experiment(tmp_path, books, script, ["own:low@200"], reader=False, **options)[0].run()
    assert not any(record.by_reader for record in lab.load(tmp_path).records)
    create_experiment(tmp_path, books, script, ["own:low@200"], reader="own@200", **options)[0].run()
    assert [result.accuracy.value for result in lab.analyse(tmp_path).settings] == [0.9, 1]
    assert calls == {"samples": 40, "readings": 10}


def test_the_commands_with_no_known_answers(tmp_path):
    (tmp_path / "q.csv").write_text("question\n" + "".join(f"Book {n}?\n" for n in range(10)))
    directory, page = tmp_path / "run", tmp_path / "lab.html"
    with StandIn(build_prose_script(Counter())).serve() as url:

        def command(*arguments):
            env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
            result = CliRunner().invoke(app, list(map(str, arguments)), env=env)
            assert result.exit_code == 0, result.output
            return result.stdout

        settings = ["-s", "gpt-5.4:low@200", "--reference", "gpt-5.4:high@200"]
        assert "gpt-5.4 reads any prose" in command(
            "run", directory, tmp_path / "q.csv", *settings, "--repeats", 2, "-y"
        )
    printed = command("analyse", directory, "--html", page)
    for text in (printed, page.read_text("utf-8")):
        assert "Recommended: keep gpt-5.4:high@200" in text
        assert "Agreement is not correctness" in text
    assert json.loads(command("analyse", directory, "--json"))["settings"][0]["gap"]["value"] == 0.1
    command("rescore", directory, "--reference", "gpt-5.4:low@200")
    assert json.loads(command("analyse", directory, "--json"))["reference"] == "gpt-5.4:low@200"


def test_free_text_gives_a_note_and_no_recommendation_until_it_is_ignored(tmp_path):
    lines = count()

    def records():
        return [json.dumps({"total": 5, "why": f"it is on line {next(lines)} of it"}) for _ in range(2)]

    analysis = compare_rows(tmp_path, lambda _: {"cheap": records(), "ref": records()})
    assert (analysis.settings[1].agreement.value, analysis.recommendation) == (0, None)
    assert ["'why'" in note for note in analysis.notes if "--ignore" in note] == [True]

    assert CliRunner().invoke(app, ["rescore", str(tmp_path), "--ignore", "why"]).exit_code == 0
    analysis = lab.compare(tmp_path)
    assert not any("--ignore" in note for note in analysis.notes)
    assert (analysis.settings[1].agreement.value, analysis.recommendation.setting) == (1, "cheap")


def test_nothing_is_recommended_while_prose_is_unread_and_new_choices_keep_its_readings(tmp_path):
    calls, books = Counter(), [lab.Question(f"Book {n}?", "Orwell") for n in range(10)]
    options = {"repeats": 2, "reference": "own:high@200", "reader": "own@200"}

    def run(**more):
        return create_experiment(tmp_path, books, build_prose_script(calls), ["own:low@200"], **options, **more)[0].run

    assert run()(max_tokens=2200 + 550).stopped == "limit"
    for analysis in (lab.analyse(tmp_path), lab.compare(tmp_path)):
        assert (analysis.recommendation, "yet to read 8 responses" in analysis.withheld) == (None, True)
    run()()
    lab.rescore(tmp_path, choices=["Orwell", "Huxley"])
    analysis = lab.analyse(tmp_path)
    assert ([result.accuracy.value for result in analysis.settings], analysis.withheld) == ([0.9, 1], None)
    run(choices=["Orwell", "Huxley"])()
    assert calls == {"samples": 40, "readings": 10}


@pytest.mark.parametrize("differing", [0, 1])
def test_the_questions_that_an_open_gap_is_said_to_need_are_about_enough(differing):
    def gap(questions):
        return estimate_difference(
            np.ones(questions), 1.0 * (np.arange(questions) >= round(differing * questions / 80))
        )

    needed = estimate_question_count(gap(80), 80, 0.02)
    assert gap(ceil(needed / 80) * 80).high <= 0.02 < gap(needed // 80 * 80).high
