"""Different answers never agree, whatever they look like and whatever the reader says."""

import json

import pytest

from reasoning_guard import NoAnswerError
from reasoning_guard.testing import Turn
from tests.rig import FUNCTION
from tests.sampling.fake_reader import get_reader_requests
from tests.sampling.helpers import REFUSAL, build_tool_call, create_rig, run_vote, vote_on_all


def get_agreement(*samples, **options):
    try:
        return vote_on_all(*samples, **options).agreement
    except NoAnswerError:
        return 0


@pytest.mark.parametrize(
    "template",
    [
        "```python\nfind(r'<answer>(.*)</answer>', {})\n```",
        "```latex\n\\fbox{{Note}} {}\n```",
        "id: {}\nanswer: true",
    ],
)
def test_a_marker_in_code_or_in_a_document_is_not_an_answer(template):
    first, second = template.format("first"), template.format("second")
    assert vote_on_all(second, first, first).tally == {first: 2, second: 1}


@pytest.mark.parametrize(
    ("texts", "quote"),
    [
        (["Это совсем небезопасно сейчас.", "Думаю, что это небезопасно."], "безопасно"),
        (["我数了一下，一共有十五个人。", "我数了一下，一共有二十五个人。"], "五"),  # noqa: RUF001
        (["The price is 12 500 euros in all.", "It comes to 13 500 euros in all."], "500 euros"),
        (["It is written in C++ for speed.", "They wrote it in C# last year."], "C"),
        ([f"Run this:\n```sql\nSELECT a FROM t WHERE b > {n}\n```" for n in (18, 21)], "SELECT a FROM t"),
        (["Answer: rm -rf build/cache", "Answer: rm -f notes/todo.txt"], "rm"),
    ],
)
def test_a_reader_cannot_reduce_different_answers_to_a_common_part(texts, quote):
    assert get_agreement(*texts, reader=lambda _: quote) < 1


def test_a_null_from_the_reader_is_no_answer():
    reading = {"short_answers": {"1": "Paris", "2": "Lyon", "3": None}, "values": dict.fromkeys("123")}
    result = vote_on_all("Paris", "Lyon", "None", reader=Turn(text=json.dumps(reading), thinking=5))
    assert result.tally == {"Paris": 1, "Lyon": 1, "None": 1}


def test_members_of_an_enum_need_no_reader():
    schema = {"type": "object", "properties": {"size": {"enum": ["small", "medium", "large"]}}}
    rig = create_rig({"size": "small"}, {"size": "medium"}, {"size": "large"})
    result = run_vote(rig, n=3, text={"format": {"type": "json_schema", "name": "size", "schema": schema}})
    assert (result.agreement, get_reader_requests(rig)) == (1 / 3, [])


def test_the_reader_is_asked_about_a_bounded_number_of_strings():
    rig = create_rig(*[{"notes": [f"{word} {index}" for index in range(100)]} for word in ("red", "green", "blue")])
    run_vote(rig, n=3)
    assert len(get_reader_requests(rig)) == 2


def test_a_few_refusals_do_not_beat_calls_that_differ_in_an_argument():
    calls = [build_tool_call("read", query=f"topic {index}") for index in range(7)]
    assert vote_on_all(REFUSAL, REFUSAL, *calls, tools=[FUNCTION]).answer["name"] == "read"


def test_tally_keeps_apart_answers_that_python_equates():
    assert vote_on_all({"a": True}, {"a": True}, {"a": 1}, field="a").tally == {True: 2, "1": 1}


def test_prose_is_not_the_value_of_a_field():
    with pytest.raises(NoAnswerError):
        vote_on_all(*["I cannot find that on this page."] * 3, field="total")


def test_a_fenced_array_is_compared_as_json():
    assert vote_on_all("```json\n[1, 2]\n```", "```json\n[1,2]\n```").agreement == 1


@pytest.mark.parametrize(("text", "choices"), [(".5", ["5", "0.5"]), ("!=", ["=", "<="])])
def test_punctuation_that_changes_a_label_is_kept(text, choices):
    assert get_agreement(text, choices=choices) == 0


def test_one_sample_can_use_most_of_max_cost_usd():
    rig = create_rig(Turn(thinking=3000))
    assert run_vote(rig, max_cost_usd=0.05).cost_usd == pytest.approx(0.03, rel=0.05)


def test_a_reader_cannot_pick_a_label_in_place_of_the_one_that_a_response_names():
    rig = create_rig("It belongs under sports, I think.", reader=lambda _: "toys")
    with pytest.raises(NoAnswerError):
        run_vote(rig, choices=["sports", "toys", "books"])
    (request,) = get_reader_requests(rig)
    assert request.body["text"]["format"]["schema"]["properties"]["1"]["enum"] == ["sports", "NONE"]
    assert "question" not in json.loads(request.prompt)
