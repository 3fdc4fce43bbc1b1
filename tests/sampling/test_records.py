"""Records are tallied field by field, and tool calls by tool first. The winner is always one sample."""

import json
from decimal import Decimal
from typing import Literal

import pydantic
import pytest

from benchmarks.records import score_votes
from reasoning_guard import NoAnswerError, Policy, PolicyError, report
from tests.rig import FUNCTION
from tests.sampling.helpers import (
    CHAT_REQUEST,
    REQUEST,
    build_tool_call,
    create_rig,
    get_causes,
    run_vote,
    vote_on_all,
)

TOOL_REQUEST = {**CHAT_REQUEST, "tools": [FUNCTION]}
A, B, C = ({"sku": sku, "count": 1, "price": price} for sku, price in (("A", 5), ("B", 7), ("C", 9)))


class Invoice(pydantic.BaseModel):
    total: int
    tax: int
    vendor: str
    reason: str


def build_invoices(*errors):
    correct = {"total": 1190, "tax": 190, "vendor": "Acme"}
    return [{**correct, "reason": f"Read from page {index}.", **error} for index, error in enumerate(errors)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"b": 1, "c": 9}, {"b": 9, "c": 2}, {"b": 1, "c": 2}], {"b": 1, "c": 2}),
        ([[B, A, C], [A, {**B, "price": 70}], [A, B], [{**A, "count": 3}, B]], [A, B]),
        ([[A, C], [{**A, "sku": "4"}, B, C], [A, B, C]], [A, B, C]),
        ([[A], [A, A], [A, A]], [A, A]),
        ([[1, 2], [3, 4], [5, 6]], [1, 2]),
        ([{"b": 1}, None, None], None),
        ([{"card": 1}, {"iban": 2, "bic": 3}, {"bic": 3, "iban": 2}], {"iban": 2, "bic": 3}),
        (["Allergic to most things", None, None], None),
        ([["Bank of England", "Bank of Spain"], [], []], []),
        ([list("bac"), list("abc"), list("cab"), list("abc")], list("abc")),
        (["1234", "01234", "01234"], "01234"),
        ([1, True, True], True),
        (["1 Long Street, Leeds", *["7 Long Street, Leeds"] * 2], "7 Long Street, Leeds"),
    ],
)
def test_the_sample_closest_to_the_consensus_wins(values, expected):
    result = vote_on_all(*[{"value": value} for value in values])
    assert json.dumps(result.answer) == json.dumps({"value": expected})


@pytest.mark.parametrize(
    "request_", [{**REQUEST, "text_format": Invoice}, {**CHAT_REQUEST, "response_format": Invoice}]
)
def test_each_field_has_the_winners_value_and_its_agreement(request_):
    invoices = build_invoices({"total": 11900}, {"tax": 19}, {"vendor": "Acne"})
    result = vote_on_all(*invoices, **request_, ignore=["reason"])
    assert (result.answer, result.agreement) == (Invoice(**invoices[0]), 1 / 3)
    assert {path: (vote.value, vote.agreement) for path, vote in result.fields.items()} == {
        "total": (11900, 1 / 3),
        "tax": (190, 2 / 3),
        "vendor": ("Acme", 2 / 3),
        "reason": ("Read from page 0.", None),
    }


def test_sampling_continues_until_a_sample_matches_the_consensus():
    invoices = build_invoices({"total": 11900}, {"tax": 19}, {"vendor": "Acne"}, {})
    result = run_vote(create_rig(*invoices), rule=lambda standing: standing.drawn >= 3, ignore=["reason"])
    assert (result.answer, result.stopped) == (invoices[3], "settled")


@pytest.mark.parametrize(("field_count", "sample_count"), [(4, 3), (5, 2)])
def test_a_record_with_five_fields_settles_at_a_lead_of_two(field_count, sample_count):
    model = pydantic.create_model("Record", **dict.fromkeys("abcde"[:field_count], int))
    result = run_vote(create_rig(dict.fromkeys(model.model_fields, 1)), text_format=model)
    assert len(result.samples) == sample_count


@pytest.mark.parametrize(
    "records",
    [
        [{"length": length, "unit": unit} for length, unit in [(2400, "m")] * 3 + [(2.4, "km"), (3, "km")] * 2],
        [{name: int(name == chosen) for name in "abc"} for chosen in "abc"],
        [{"a": 9, "b": 9}, {"a": 9, "b": 9}, {"a": 1, "b": 2}, *({"a": 1, "b": b} for b in (3, 4))],
        [{"a": 0, "b": 0}] * 2 + [{"a": 1, "b": b} for b in (2, 3, 4)] + [{"a": a, "b": 2} for a in (5, 6)],
    ],
)
def test_answer_tally_and_response_name_the_same_sample(records):
    result = vote_on_all(*records)
    first_key, vote_count = next(iter(result.tally.items()))
    assert result.answer in records
    assert result.answer == result.winner.answer == json.loads(result.response.output_text) == json.loads(first_key)
    assert (vote_count, sum(result.tally.values())) == (records.count(result.answer), len(records))
    assert result.agreement < 1


def test_nearly_every_generated_record_is_wholly_correct():
    assert score_votes(60, n=9, ways=3)[0] >= 0.95


def test_a_route_returns_the_closest_response():
    records = [{"a": 9, "b": 9}, {"a": 1, "b": 2}, {"a": 1, "b": 8}, {"a": 7, "b": 2}]
    response = create_rig(*records, vote={"n": 4, "rule": "fixed"}).ask()
    assert (json.loads(response.output_text), report(response).agreement) == (records[1], 0.5)


@pytest.mark.parametrize("text", ['```json\n{"sku": "A"}\n```', 'Here it is:\n```\n{"sku": "A"}\n```\nAnything else?'])
def test_fenced_json_has_fields_too(text):
    assert run_vote(create_rig(text), field="sku").answer == "A"


def test_a_decimal_is_one_vote_however_it_is_written():
    class Bill(pydantic.BaseModel):
        totals: list[Decimal]

    result = vote_on_all(
        *[{"totals": [total]} for total in (11900, 11900, "1190.00", "1190.0", 1190)], text_format=Bill
    )
    assert (result.answer.totals, result.agreement) == ([1190], 0.6)


def test_an_enum_value_of_several_words_is_compared():
    class Ticket(pydantic.BaseModel):
        order: int
        step: Literal["refund the customer", "close the ticket", "ask a human"]

    steps = ["refund the customer", "close the ticket", "ask a human"]
    rig = create_rig(*[{"order": 1, "step": step} for step in steps])
    assert run_vote(rig, text_format=Ticket).answer.step == "ask a human"


def test_arrays_are_compared_by_position():
    result = run_vote(create_rig(*[{"best": list(order)} for order in ("cba", "bca", "acb", "abc")]))
    assert (result.answer, result.agreement < 1) == ({"best": list("abc")}, True)


VARYING_FIELDS = [
    ("score", lambda index: {"label": "urgent", "score": 0.9 + index / 100}),
    ("reason", lambda index: {"urgent": True, "reason": f"It says so on line {index}."}),
    ("meta.note", lambda index: {"note": "kept", "meta": {"id": 4, "note": f"領収書の{index}行目にあります"}}),
    ("items.note", lambda index: {"items": [{"sku": sku, "note": f"{sku}{index}"} for sku in "AB"]}),
    ("steps", lambda index: {"x": 4, "steps": [f"Subtract {index}."] * (index + 1)}),
    ("query", lambda index: build_tool_call("search", query=f"refund policy of shop {index}", limit=5)),
    ("name", lambda index: build_tool_call("save", name=f"draft {index}", size=5)),
    ("rows.note", lambda index: build_tool_call("insert", rows=[{"id": 1, "note": f"Row {index}"}])),
]


@pytest.mark.parametrize(("path", "build_sample"), VARYING_FIELDS)
def test_a_varying_field_lowers_agreement_and_the_notice_names_it(path, build_sample):
    result = run_vote(create_rig(*map(build_sample, range(4))), n=4)
    (notice,) = result.report.changes
    assert (result.agreement, result.stopped, notice.cause) == (1 / 4, "exhausted", "field_unsettled")
    assert f"ignore=[{path!r}]" in notice.message


@pytest.mark.parametrize(("path", "build_sample"), VARYING_FIELDS)
def test_an_ignored_field_does_not_vote_and_stays_in_the_answer(path, build_sample):
    result = run_vote(create_rig(*map(build_sample, range(9))), ignore=[path], rule=3)
    assert (len(result.samples), result.agreement, result.tied, get_causes(result.report)) == (3, 1, False, [])
    assert (result.answer["arguments"] if "arguments" in result.answer else result.answer) == json.loads(
        result.winner.text
    )


@pytest.mark.parametrize(("path", "build_sample"), VARYING_FIELDS)
def test_a_routes_table_can_ignore_a_field(path, build_sample):
    rig = create_rig(*map(build_sample, range(9)), routes={"triage": {"vote": {"rule": 3, "ignore": [path]}}})
    call_report = report(rig.ask(client=rig.client.route("triage")))
    assert (len(call_report.attempts), call_report.agreement) == (3, 1)
    assert rig.client.route("triage").vote(**REQUEST).agreement == 1


@pytest.mark.parametrize(
    ("path", "minority", "majority"),
    [
        ("note", {"meta": {"note": "a"}}, {"meta": {"note": "b"}}),
        ("meta.note", {"note": "a", "meta": {}}, {"note": "b", "meta": {}}),
        ("items.note", {"items": [{"note": "a"}]}, {"items": [{"note": "a"}, {"note": "a"}]}),
        ("name", build_tool_call("delete", name="a"), build_tool_call("open", name="a")),
    ],
)
def test_ignore_affects_only_the_path_that_it_names(path, minority, majority):
    result = vote_on_all(minority, majority, majority, ignore=[path])
    assert (result.winner is result.samples[1], result.agreement) == (True, 2 / 3)


def test_ignore_applies_to_each_item_of_a_top_level_array():
    assert vote_on_all(*[[{"sku": "A", "note": note}] for note in "xyz"], ignore=["note"]).agreement == 1


def test_an_ignored_field_may_be_missing():
    assert vote_on_all({"a": 1}, {"a": 1, "note": "x"}, {"a": 1, "note": None}, ignore=["note"]).agreement == 1


def test_an_invalid_ignore_is_rejected_before_any_request():
    rig = create_rig({"a": 1})
    with pytest.raises(TypeError, match="ignore must be a list"):
        run_vote(rig, ignore="reason")
    with pytest.raises(ValueError, match="same or ignore"):
        run_vote(rig, ignore=["reason"], same=lambda first, second: True)
    with pytest.raises(PolicyError, match="ignore"):
        Policy(defaults={"vote": {"ignore": "reason"}})
    assert rig.caps == []


def test_the_majoritys_arguments_win_in_a_vote_and_on_a_route():
    commands = [f"{verb} the logs of every stopped container" for verb in ("remove", "archive", *["list"] * 5)]
    calls = [build_tool_call("run", command=command) for command in commands]
    result = vote_on_all(*calls, **TOOL_REQUEST)
    assert (result.answer, result.agreement) == ({"name": "run", "arguments": {"command": commands[-1]}}, 5 / 7)
    response = create_rig(*calls, vote={"n": 7, "rule": "fixed"}).ask("chat", tools=[FUNCTION])
    (call,) = response.choices[0].message.tool_calls
    assert (json.loads(call.function.arguments), report(response).agreement) == ({"command": commands[-1]}, 5 / 7)


def test_the_tool_is_chosen_before_its_arguments():
    searches = [build_tool_call("search", query=f"refund policy of shop {index}", limit=5) for index in range(7)]
    result = vote_on_all(*[build_tool_call("refund", order=1)] * 2, *searches, **TOOL_REQUEST)
    assert (result.answer["name"], result.answer["arguments"]["limit"], result.agreement) == ("search", 5, 1 / 9)


def test_a_tool_call_is_always_one_that_a_sample_made():
    proposed = [("A", 10), ("A", 11), ("B", 99), ("C", 99)]
    calls = [build_tool_call("refund", order=order, amount=amount) for order, amount in proposed]
    assert tuple(vote_on_all(*calls, **TOOL_REQUEST).answer["arguments"].values()) in proposed


def test_a_route_does_not_return_a_minoritys_tool_call():
    rig = create_rig(build_tool_call("refund", order=1), "Which order do you mean?", vote={})
    assert rig.ask("chat", tools=[FUNCTION]).choices[0].message.tool_calls is None


def test_calling_no_tool_can_win_at_the_agreement_of_its_text():
    questions = [f"Which order do you mean, number {index} or another?" for index in range(4)]
    rig = create_rig(build_tool_call("refund", order=1), *questions)
    result = run_vote(rig, **TOOL_REQUEST, n=5, rule="fixed", reader=False)
    assert (result.answer, result.agreement) == (questions[0], 1 / 5)


def test_offering_tools_does_not_hide_disagreement_in_text():
    readings = {
        "Yes, the warranty covers the screen.": "Yes",
        "No, the warranty expired in March.": "No",
        "No, screens are excluded from the warranty.": "No",
    }
    result = vote_on_all(*readings, reader=readings, **TOOL_REQUEST)
    assert (result.answer, result.agreement) == ("No", 2 / 3)
    assert vote_on_all(*readings, **TOOL_REQUEST).agreement == 1 / 3


def test_of_responses_that_call_no_tool_the_most_frequent_wins():
    texts = ["The capital is probably Sydney, I believe.", *["The capital is, I am sure, Canberra."] * 4]
    assert vote_on_all(*texts, **TOOL_REQUEST).answer == texts[1]


@pytest.mark.parametrize("options", [{"choices": ["a", "b"]}, {"verifier": lambda _: False}])
def test_offering_tools_does_not_let_an_invalid_response_win(options):
    with pytest.raises(NoAnswerError):
        run_vote(create_rig("I am not able to help with that today."), **TOOL_REQUEST, reader=False, **options)
