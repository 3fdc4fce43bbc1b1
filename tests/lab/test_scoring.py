"""The lab extracts and compares answers as a vote does."""

import json
import tomllib
from collections import Counter
from itertools import count

import pytest

from reasoning_guard import lab
from reasoning_guard.testing import Turn
from tests.lab.helpers import create_experiment
from tests.sampling.fake_reader import format_readings

TEMPLATES = {
    "url": "https://example.com/docs/page-{}?a=1",
    "sql": "SELECT id FROM orders WHERE total > {}",
    "code": "def add(x):\n    return x + {}",
    "summary": "The team met and agreed to ship release {} after the tests pass. " * 5 + "Nobody objected.",
}
REFERENCE_OPTIONS = {"repeats": 2, "reference": "own:high@200", "reader": "own@200"}


def format_text(template, number):
    return template.replace("{}", str(number))


@pytest.mark.parametrize("prefix", ["", "Answer: "])
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_identical_responses_agree_and_match_their_known_answer(tmp_path, template, prefix):
    rows = [
        {"question": f"q{index}", "answer": format_text(template, index), "model": model, "output_tokens": tokens}
        | {"reply": prefix + format_text(template, index + (model == "wrong"))}
        for index in range(12)
        for model, tokens in (("wrong", 1), ("cheap", 10), ("ref", 100))
        for _ in range(3)
    ]
    lab.import_samples(tmp_path, rows)
    analysis, comparison = lab.analyse(tmp_path), lab.compare(tmp_path, reference="ref")
    assert [result.accuracy.value for result in analysis.settings] == [0, 1, 1]
    assert [step.automated.value for step in analysis.agreement if step.agree == 3] == [1, 1, 1]
    assert [result.agreement.value for result in comparison.settings] == [0, 1, 1]
    assert comparison.withheld is None


@pytest.mark.parametrize("has_choices", [False, True])
@pytest.mark.parametrize(
    ("response", "labels", "is_correct"),
    [
        ("Answer: (B) Paris", ["B", "C"], True),
        ("Answer: 42.", ["42", "43"], True),
        ("No, that is not allowed under the policy.", ["no", "yes"], True),
        ("Category: Billing.", ["billing", "other"], True),
        ("It is a high risk change, so I would wait.", ["high risk", "high"], True),
        ("Answer: B, C", ["B", "C"], False),
        ("billing; other", ["billing", "other"], False),
        ("Safe: no", ["safe", "unsafe"], False),
        ("The content is not safe for any of our readers.", ["safe", "unsafe"], False),
        ("This is not a billing issue, I would say.", ["billing", "other"], False),
    ],
)
def test_a_stated_label_is_correct_and_a_mentioned_one_is_not(tmp_path, response, labels, is_correct, has_choices):
    rows = [
        {"question": f"q{index}", "answer": labels[index % 2], "model": "m", "reply": labels[1] if index else response}
        for index in range(4)
    ]
    run = lab.import_samples(tmp_path, rows, choices=labels if has_choices else None)
    assert run.records[0].correct is is_correct


@pytest.mark.parametrize("template", ["Answer: {}", '{"dose": "{}", "count": 2}'])
def test_the_reader_groups_answers_that_differ_and_reads_each_once(tmp_path, template):
    call_counts = Counter()

    def script(request):
        if '"responses"' in request.prompt:
            assert request.body["user"] == "alice"
            call_counts["reader"] += 1
            texts = json.loads(request.prompt)["responses"]
            values = [(text, text.replace("1500 mg", "1.5 g")) for text in texts.values()]
            return Turn(text=format_readings(values), thinking=0)
        doses = {"0": "15 g", "1": "1.5 g"} if request.effort == "low" else {request.prompt: "1.5 g"}
        dose = doses.get(request.prompt, "1500 mg")
        return Turn(text=format_text(template, dose), thinking=9 if request.effort == "low" else 99)

    questions = [lab.Question(str(index)) for index in range(10)]
    for reader, expected_gap in [("own@200", 0.1), (False, 0.9), ("own@200", 0.1)]:
        options = REFERENCE_OPTIONS | {"reader": reader, "request": {"user": "alice"}}
        create_experiment(tmp_path, questions, script, ["own:low@200"], **options)[0].run()
        assert lab.compare(tmp_path).settings[0].gap.value == pytest.approx(expected_gap)
        lab.rescore(tmp_path)
        assert lab.compare(tmp_path).settings[0].gap.value == pytest.approx(expected_gap)
    assert call_counts["reader"] == 8  # identical answers need no reader, nor do 15 g and 1.5 g


def test_ignore_is_saved_with_the_run_and_is_in_the_recommended_block(tmp_path):
    counter = count()

    def script(request):
        index = next(counter)
        return Turn(text=json.dumps({"total": 5 + (index // 10 == 0), "why": f"line {index}"}), thinking=9)

    questions = [lab.Question(str(index), '{"total": 5}') for index in range(10)]
    create_experiment(tmp_path, questions, script, repeats=3)[0].run(concurrency=1)
    assert any("'why'" in note and "--ignore" in note for note in lab.analyse(tmp_path).notes)
    with pytest.raises(lab.LabError, match="differs in its ignore"):
        create_experiment(tmp_path, questions, script, repeats=3, ignore=["why"])[0].run()
    with pytest.raises(lab.LabError, match="list of field names"):
        lab.rescore(tmp_path, ignore="why")

    lab.rescore(tmp_path, ignore=["why"])
    recommendation = lab.analyse(tmp_path).recommendation
    assert tomllib.loads(recommendation.block)["routes"]["default"]["vote"]["ignore"] == ["why"]
    assert recommendation.accuracy.value == 1
    assert lab.rescore(tmp_path, ignore=[]).task.ignore == ()


def score_response(tmp_path, known, response, **options):
    experiment, _ = create_experiment(tmp_path, [lab.Question("q", known)], Turn(text=response, thinking=9), **options)
    experiment.run()
    return lab.load(tmp_path).records[0].correct


@pytest.mark.parametrize(
    "text",
    [
        "Answer: 42",
        "First add them.\n#### 42",
        "The answer is 5 because of the units.",
        "<answer>7</answer> is the tag",
        '```json\n{"a": 1}\n```',
        '{"a": [1, {"b": null}], "A": 2}',
        "[1, 2]",
        "{}",
        "**bold** and `code`",
        "caf\N{LATIN SMALL LETTER E}\N{COMBINING ACUTE ACCENT} au\xa0lait",
        "01/02/2024",
        "...",
        "null",
    ],
)
def test_a_response_that_is_identical_to_the_known_answer_is_correct(tmp_path, text):
    assert score_response(tmp_path, text, text) is True


@pytest.mark.parametrize("template", ["{}", "Answer: {}", '{{"value": "{}"}}'])
@pytest.mark.parametrize(
    ("known", "answer"),
    [
        ("3.10", "3.1"),
        ("007", "7"),
        ("1/2", "2/4"),
        ("1e3", "1000"),
        ("5 mW", "5 MW"),
        ("5 km", "5"),
        ("5%", "5"),
        ("Polish", "polish"),
        ("a, b", "b, a"),
        ("x+1", "1+x"),
    ],
)
def test_case_order_units_and_digits_are_significant(tmp_path, template, known, answer):
    assert score_response(tmp_path, known, template.format(answer)) is False


@pytest.mark.parametrize(
    ("known", "response", "is_correct"),
    [
        ("3.10", '{"value": 3.1}', True),
        ("007", '{"value": 7}', False),
        ("0.5", r"\boxed{\frac{1}{2}}", True),
        (r"\frac{1}{2}", "Answer: 0.5", True),
        ("Paris", "**Paris**", True),
        ("if a:\n    b()\nc()", "if a:\n    b()\n    c()", False),
    ],
)
def test_only_json_numbers_and_latex_are_compared_by_value(tmp_path, known, response, is_correct):
    assert score_response(tmp_path, known, response) is is_correct


@pytest.mark.parametrize("template", ["{}", '{"dose": "{}"}'])
@pytest.mark.parametrize(("answer", "is_correct"), [("1500 mg", True), ("150 mg", False)])
def test_the_reader_decides_whether_other_text_means_the_known_answer(tmp_path, template, answer, is_correct):
    def script(request):
        if '"responses"' not in request.prompt:
            return Turn(text=format_text(template, answer), thinking=9)
        texts = json.loads(request.prompt)["responses"].values()
        return Turn(text=format_readings((text, text.replace("1500 mg", "1.5 g")) for text in texts), thinking=0)

    questions = [lab.Question("q", format_text(template, "1.5 g"))]
    experiment, server = create_experiment(tmp_path, questions, script, reader="own@200")
    experiment.run()
    experiment.run()
    assert (lab.rescore(tmp_path).records[0].correct, server.bill.calls) == (is_correct, 2)
