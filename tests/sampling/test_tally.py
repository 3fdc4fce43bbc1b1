"""What a response votes for, and which responses count."""

import re

import pytest

from reasoning_guard import NoAnswerError
from reasoning_guard.sampling.answers import find_answer, same_answer
from reasoning_guard.testing import Turn
from tests.sampling.fake_reader import get_reader_requests
from tests.sampling.helpers import CHAT_REQUEST, REFUSAL, REQUEST, create_rig, get_causes, run_vote, vote_on_all

both_apis = pytest.mark.parametrize("request_", [REQUEST, CHAT_REQUEST])


def build_turn_with_id(text, *, thinking=100, created_at=1_700_000_000):
    return Turn(text=text, thinking=thinking, overrides={"id": "r-1", "created": created_at, "created_at": created_at})


@pytest.mark.parametrize("template", ["Answer: {}", "I checked twice.\n**Final answer:** {}", "<answer>{}</answer>"])
@pytest.mark.parametrize(
    "value",
    ["A Room with a View", "St. Kitts, since 1983", "3**2 * 4", "(B) Paris", "Orwell wrote it in 1949.", "__init__"],
)
def test_a_marked_answer_is_returned_complete(template, value):
    assert vote_on_all(template.format(value)).answer == value


@pytest.mark.parametrize(
    "text",
    [
        "The parcel left the depot on Monday. It was returned because the address was incomplete.",
        "def is_even(number):\n    return number % 2 == 0",
        "SELECT name\nFROM users\nWHERE age > 30;",
        "A long report. " * 500 + "End.",
    ],
    ids=["summary", "code", "sql", "long"],
)
@pytest.mark.parametrize("options", [{}, {"reader": False}])
def test_identical_responses_are_unanimous_without_the_reader(text, options):
    rig = create_rig(text)
    result = run_vote(rig, **options)
    assert (result.answer, result.agreement, len(result.samples), get_reader_requests(rig)) == (text, 1, 3, [])


@pytest.mark.parametrize(
    ("minority", "majority"),
    [
        ("2.2", "2.20"),
        ("kQ7zP", "Kq7Zp"),
        ("-r", "-R"),
        ("8 Gb", "8 GB"),
        ("6, 4, 5", "4, 5, 6"),
        ("0.25%", "0.25"),
        ("$1,250.00", "1250"),
        ("5", "5 km"),
        ("007", "7"),
        ("resume", "résumé"),
    ],
)
def test_case_order_units_and_digits_are_significant(minority, majority):
    result = run_vote(create_rig(*[f"Answer: {value}" for value in (minority, minority, majority)]))
    assert (result.answer, result.tally[minority], result.agreement < 1) == (majority, 2, True)


def test_surrounding_space_emphasis_and_the_kind_of_marker_are_not_significant():
    result = vote_on_all("**Oslo**", " Oslo\n", "Answer: Oslo", "<answer> Oslo </answer>", "The answer is Oslo.")
    assert (result.tally, result.agreement) == ({"Oslo": 5}, 1)


@pytest.mark.parametrize("remark", ["I hope this answer is helpful.", "The answer is final.", "The answer is correct."])
def test_a_closing_remark_does_not_replace_a_marked_answer(remark):
    result = vote_on_all(*[f"Answer: {value}\n{remark}" for value in (11, 12, 12)])
    assert (str(result.answer).removeprefix("Answer: ").split()[0], result.agreement) == ("12", 2 / 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Answer: SELECT *\nFROM orders\n\nIt reads every row.", "SELECT *\nFROM orders"),
        ("Answer: 4 Mill Lane\nLeeds", "4 Mill Lane\nLeeds"),
        ("Answer: Leeds\nIt is in Yorkshire.", "Leeds"),
        ("Answer: Leeds\r\nIt is in Yorkshire.\r\nIt is large.", "Leeds"),
        ("Answer: Leeds\nConfidence: high", "Leeds"),
        ("Answer: 12\nsince 3 times 4", "12"),
        ("Answer: DELETE FROM t\nWHERE id = ?", "DELETE FROM t\nWHERE id = ?"),
        ("Answer: cd /app\ngit add .", "cd /app\ngit add ."),
        ("Answer: 2\n3\n5", "2\n3\n5"),
        ("Answer: name: web\nport: 80", "name: web\nport: 80"),
        ("Answer: import os\n\nprint(os.sep)", "import os\n\nprint(os.sep)"),
        (r"\boxed{007}", "007"),
    ],
)
def test_a_marked_answer_continues_until_a_sentence_or_a_label(text, expected):
    assert vote_on_all(text, text).answer == expected


@pytest.mark.parametrize("answers", [("5 apples", "6 apples", "7 apples"), ("$1,250", "$1,350", "about $1,450")])
def test_a_reader_cannot_equate_answers_that_differ_only_in_their_numbers(answers):
    result = vote_on_all(*[f"Answer: {answer}" for answer in answers], reader=lambda text: (text, "some"))
    assert result.agreement < 1


def test_boxes_are_compared_by_the_rules_of_mathematics():
    result = vote_on_all(r"\boxed{7}", r"\boxed{\frac{1}{2}}", r"\boxed{0.5}", r"\boxed{7}", r"\boxed{\dfrac12}")
    assert (result.answer, result.agreement) == ("0.5", 0.6)


def test_find_answer_and_same_answer_apply_on_request():
    texts = ["That leaves 7 in all.", "It costs $1,250.00.", "We get 1250 in the end."]
    assert vote_on_all(*texts, extract=find_answer, same=same_answer).tally == {"1250": 2, "7": 1}


def test_abstentions_under_extract_do_not_end_a_vote():
    def extract_code(text):
        return next(iter(re.findall(r"CODE-\d+", text)), None)

    result = run_vote(create_rig(*["The scan is blank."] * 7, "It is CODE-31."), n=12, extract=extract_code)
    assert (result.answer, result.agreement) == ("CODE-31", result.tally["CODE-31"] / len(result.samples))
    assert len(result.samples) == 7 + result.tally["CODE-31"]


@both_apis
@pytest.mark.parametrize("samples", [["Answer: 7310", REFUSAL], [REFUSAL], [{"pin": 7310}, {"pin": 7310}, REFUSAL]])
def test_a_majority_of_refusals_raises(request_, samples):
    with pytest.raises(NoAnswerError, match=r"\d refused") as caught:
        run_vote(create_rig(*samples), **request_)
    assert (caught.value.selection.answer, caught.value.selection.response) == (None, None)


def test_a_refusal_is_a_vote_and_not_a_failure():
    result = run_vote(create_rig(REFUSAL, "8"), rule=3, max_failures=0)
    assert (result.answer, result.agreement, result.stopped) == ("8", 4 / 5, "settled")


@both_apis
def test_cached_copies_count_once_with_a_notice(request_):
    result = vote_on_all(*[build_turn_with_id("5")] * 3, "6", "6", **request_)
    assert (result.answer, result.tally, get_causes(result.report)) == ("6", {"6": 2, "5": 1}, ["sample_cached"])


def test_a_cache_that_repeats_one_response_does_not_settle_a_vote():
    result = run_vote(create_rig(build_turn_with_id("5")), n=40)
    assert (result.tally, result.stopped, get_causes(result.report)) == ({"5": 1}, "unvotable", ["sample_cached"])
    assert result.agreement == 1 / len(result.samples) > 1 / 10


@both_apis
@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([build_turn_with_id(text) for text in "566"], {"6": 2, "5": 1}),
        ([build_turn_with_id("6", thinking=count) for count in (10, 10, 30)], {"6": 3}),
        ([build_turn_with_id("6", created_at=time) for time in (1, 2, 2)], {"6": 3}),
    ],
    ids=["content", "token_count", "creation_time"],
)
def test_a_server_that_gives_every_response_the_same_id_is_not_a_cache(request_, turns, expected):
    result = vote_on_all(*turns, **request_)
    assert (result.tally, get_causes(result.report)) == (expected, [])
