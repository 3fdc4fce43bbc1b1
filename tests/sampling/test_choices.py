import enum
from typing import Literal

import pytest

from reasoning_guard import NoAnswerError, Policy, PolicyError
from tests.sampling.fake_reader import get_reader_requests, get_reader_texts
from tests.sampling.helpers import (
    REQUEST,
    create_rig,
    run_vote,
    vote_on_all,
)

Level = enum.IntEnum("Level", "LOW HIGH")
DESKS = {"billing": ["Abrechnung"], "shipping": [], "high_risk": []}


def test_labels_may_be_any_values_and_may_sit_in_a_field():
    Desk = enum.Enum("Desk", {"BILLING": "billing", "SHIPPING": "shipping"})
    assert (
        create_rig('{"desk": "Billing", "n": 1}').client.vote(**REQUEST, choices=Desk, field="desk").answer
        is Desk.BILLING
    )
    assert create_rig("No.").client.vote(**REQUEST, choices={True: "yes", False: "no"}).answer is False


@pytest.mark.parametrize("choices", ["billing", ["only"], ["Billing", "billing"], ["a", "..."]])
def test_choices_that_cannot_work_are_refused_before_anything_is_sent(choices):
    rig = create_rig("billing")
    with pytest.raises(ValueError, match="choice"):
        rig.client.vote(**REQUEST, choices=choices)
    with pytest.raises(PolicyError, match="choices"):
        Policy(defaults={"vote": {"choices": choices}})
    assert rig.caps == []


@pytest.mark.parametrize(
    ("choices", "text", "expected"),
    [
        (DESKS, "**billing**", "billing"),
        (DESKS, "Abrechnung.", "billing"),
        (DESKS, "High-risk", "high_risk"),
        (DESKS, "It is not about shipping.\nAnswer: Billing", "billing"),
        (DESKS, '{"desk": "Billing"}', "billing"),
        (Literal["spam", "ham"], "Spam", "spam"),
        (Level, "High", Level.HIGH),
        (Level, "2", Level.HIGH),
        (["spam", "not spam"], "Not spam.", "not spam"),
        (["A", "B"], "The answer is (B).", "B"),
        (["C", "C++", "C#"], "C++", "C++"),
        (["A+", "A", "A-"], "A-", "A-"),
        (["Pro", "Pro Plus"], "Pro Plus", "Pro Plus"),
        ([1, 2, -1], "-1", -1),
    ],
)
def test_a_response_that_spells_a_label_needs_no_reader(choices, text, expected):
    rig = create_rig(text)
    result = run_vote(rig, choices=choices, n=1)
    assert (result.answer, type(result.answer), get_reader_requests(rig)) == (expected, type(expected), [])


@pytest.mark.parametrize(
    ("choices", "text"),
    [
        (DESKS, "Unlikely: billing."),
        (DESKS, "This is not a billing issue."),
        (DESKS, "Das ist keine Abrechnung."),
        (DESKS, "It could be billing or shipping."),
        (DESKS, "Rebilling"),
        (DESKS, '{"billing": false, "shipping": true}'),
        (["toxic", "clean"], "Toxic: false"),
        (["fraud", "genuine"], "Fraud: 3%, Genuine: 97%"),
        (["spam", "ham"], "Answer: not spam"),
        (["yes", "no"], "Sorry, no."),
        (["yes", "no"], "No idea"),
        (["A", "B"], "A careful reader would pick the second."),
    ],
)
def test_a_response_that_only_mentions_a_label_abstains_without_a_reader(choices, text):
    with pytest.raises(NoAnswerError, match="held no answer"):
        run_vote(create_rig(text), choices=choices, reader=False)


def test_the_reader_picks_from_an_enum_and_the_answer_is_the_callers_spelling():
    rig = create_rig("**TOXIC**", "Toxic: false", reader={"Toxic: false": "clean"})
    result = run_vote(rig, choices=["Toxic", "Clean"], n=5, rule="fixed")
    (request,) = get_reader_requests(rig)
    assert (result.answer, result.tally) == ("Clean", {"Clean": 4, "Toxic": 1})
    assert get_reader_texts(request) == ["Toxic: false"]
    assert request.body["text"]["format"]["schema"]["properties"]["1"]["enum"] == ["Toxic", "Clean", "NONE"]


def test_a_label_with_a_strict_majority_needs_no_reader():
    rig = create_rig("billing", "They were charged twice.", "Billing.", reader=lambda _: "shipping")
    result = run_vote(rig, choices=DESKS, n=3, rule="fixed")
    assert (result.answer, result.agreement, get_reader_requests(rig)) == ("billing", 2 / 3, [])


@pytest.mark.parametrize("label", ["refunds", ""])
def test_a_reader_result_outside_the_choices_is_an_abstention(label):
    with pytest.raises(NoAnswerError, match="held no answer"):
        run_vote(create_rig("They want refunds.", reader=lambda _: label), choices=DESKS)


def test_short_remarks_do_not_win_as_labels():
    result = vote_on_all("Sorry, no.", "billing", "Sorry, no.", "billing", "billing", choices=DESKS)
    assert (result.tally, result.agreement) == ({"billing": 3}, 0.6)
    with pytest.raises(NoAnswerError):
        vote_on_all(*["Sorry, no."] * 4, "billing", choices=DESKS)
