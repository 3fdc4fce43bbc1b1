"""Which candidates are tried, how they are compared, and how a route moves."""

import itertools
import json
import tomllib
from dataclasses import replace

import httpx2
import pydantic
import pytest

from reasoning_guard import PolicyError, report
from reasoning_guard.lab.report.usage_shadows import build_shadow_policies, build_shadow_table
from reasoning_guard.shadows.monitor import StudyMonitor
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, Rig, text_of
from tests.sampling.fake_reader import format_readings
from tests.shadows.rig import CHEAP, ShadowRig, cycle_responses


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_route_moves_to_a_candidate_that_agrees_and_back_when_it_stops(api, stream, caplog):
    rig = ShadowRig()
    rig.call_until_adopted(api=api, stream=stream)
    assert (rig.served[-1].effort, rig.moves) == ("low", ["route_moved"])
    assert rig.findings["r-old:low"].is_adopted

    rig.responses["low"] = "41"
    rig.send_calls(12, api, stream=stream)
    assert (rig.served[-1].effort, rig.moves) == ("high", ["route_moved", "route_moved_back"])
    assert [rig.metric("route_moves_total", move=move) for move in ("adopted", "back")] == [1, 1]
    assert "moved back to r-old:high" in caplog.text


def test_a_call_is_sent_again_once_as_it_was_and_once_at_each_lower_effort():
    rig = ShadowRig(shadow={"candidates": None})
    rig.send_calls()
    assert rig.efforts == ["high", "high", "minimal", "low", "medium"]
    assert [report.route for report in rig.reports] == ["default", *["default#shadow"] * 4]
    assert rig.metric("calls_total", route="default") == 1


def test_the_cheapest_is_adopted_inside_min_effort_and_a_worse_one_is_dropped():
    rig = ShadowRig({"low": "41"}, shadow={"candidates": None}, min_effort="low")
    rig.call_until_adopted()
    assert {name: finding.verdict for name, finding in rig.findings.items()} == {
        "r-old:low": "worse",
        "r-old:medium": "within_tolerance",
    }
    assert "minimal" not in rig.efforts
    assert rig.efforts.count("low") < 10


def test_without_adopt_it_only_reports_a_policy_that_works():
    rig = ShadowRig(shadow={"adopt": None})
    rig.send_calls(40)
    finding = rig.findings["r-old:low"]
    assert (finding.is_cheapest, finding.is_adopted, {report.effort for report in rig.served}) == (
        True,
        False,
        {"high"},
    )
    pasted = Rig(**tomllib.loads("\n".join(finding.candidate.as_rules())))
    assert {report(pasted.ask(effort=effort)).effort for effort in (None, "minimal", "high")} == {"low"}


def test_another_model_is_sent_no_effort_that_it_would_refuse():
    rig = ShadowRig(shadow={"candidates": [{"model": "cheap"}]}, model="r-old")
    rig.call_until_adopted()
    assert (rig.served[-1].model, rig.served[-1].effort) == ("cheap", None)


def test_a_moved_call_that_is_refused_goes_to_the_routes_own_setting():
    rig = ShadowRig(shadow={"candidates": [{"model": "cheap"}]})
    rig.call_until_adopted()
    rig.responses["cheap"] = Turn(error=Refusal(404, "No such model."))
    response = rig.send_calls()
    assert (text_of(response), [change.cause for change in report(response).changes]) == ("42", ["setting_undone"])
    rig.send_calls(10)
    assert rig.moves[-1] == "route_moved_back"


def test_an_adopted_model_that_stops_answering_costs_callers_nothing_though_no_call_is_shadowed(monkeypatch):
    def refuse_connection(_):
        raise httpx2.ConnectError("refused")

    rig = ShadowRig(shadow={"candidates": [{"model": "cheap"}]})
    rig.call_until_adopted()
    monkeypatch.setattr(StudyMonitor, "draw_uniform", lambda _: 1.0)
    rig.responses["cheap"], sent = refuse_connection, len(rig.served)
    assert text_of(rig.send_calls(10, client=rig.client.with_options(max_retries=0))) == "42"
    assert [call_report.model for call_report in rig.served[sent:]] == ["cheap", "r-old"] * 3 + ["r-old"] * 7


def test_a_ladder_and_another_model_behind_one_deployment_are_not_tried():
    laddered = ShadowRig(vote={"ladder": [{"effort": "low"}]})
    laddered.send_calls()
    pinned = ShadowRig(shadow={"candidates": [{"model": "cheap"}]})
    pinned.send_calls(client=pinned.new_client(base_url="http://127.0.0.1:9/openai/deployments/r-old"), api="chat")
    assert laddered.shadows == pinned.shadows == []


def test_a_policy_is_offered_only_if_it_is_proven_for_all_of_the_routes_settings():
    rig = ShadowRig()
    rig.call_until_adopted()
    proven = rig.findings["r-old:low"]
    assert len(build_shadow_policies([proven])) == 1
    assert (
        build_shadow_policies([proven, replace(proven, own=replace(proven.own, model="r-new"), is_cheapest=False)])
        == []
    )


@pytest.mark.parametrize("failure", [Turn(error=Refusal()), Turn(error=Refusal.server_error()), Turn(thinking=9000)])
def test_a_candidates_failures_count_against_it(failure):
    rig = ShadowRig({"low": cycle_responses("42", failure)}, max_cap=3000)
    rig.send_calls(40, client=rig.client.with_options(max_retries=0))
    assert rig.findings["r-old:low"].verdict == "worse"


def test_a_control_that_fails_is_not_counted_for_the_candidate():
    rig = ShadowRig({"high": cycle_responses("42", Turn(error=Refusal()))})
    rig.send_calls(40)
    assert (rig.findings["r-old:low"].compared, "low" in rig.efforts) == (0, False)


def format_record(total, note):
    return json.dumps({"total": total, "note": note})


def build_tool_turn(name, **arguments):
    return Turn("", thinking=10, tool_call=(name, json.dumps(arguments)))


NOTES = ("The sum of both lines.", "I added up the two items.", "Found at the foot of the page.")
TOOLS = {"tools": [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("pay", "ask")]}


@pytest.mark.parametrize(
    ("responses", "shadow", "request_", "gap"),
    [
        (("Answer: 0.5", "1/2", "0.50"), {}, {}, 0),
        (("Answer: 7", "7", "8"), {}, {}, 1),
        (("7", "8", "8"), {}, {}, -0.5),
        (("Billing.", "Category: billing", "**billing**"), {"choices": ["billing", "other"]}, {}, 0),
        ([format_record(5, note) for note in NOTES], {"ignore": ["note"]}, {}, 0),
        (
            [format_record(total, note) for total, note in zip((5, 5, 6), NOTES, strict=True)],
            {"ignore": ["note"]},
            {},
            1,
        ),
        (('{"a": 1, "b": 1}', '{"a": 1, "b": 1}', '{"a": 1, "b": 2}'), {"field": "a"}, {}, 0),
        ((build_tool_turn("pay", usd=5), build_tool_turn("pay", usd=5), build_tool_turn("pay", usd=5)), {}, TOOLS, 0),
        ((build_tool_turn("pay", usd=5), build_tool_turn("pay", usd=5), build_tool_turn("pay", usd=50)), {}, TOOLS, 1),
        ((*NOTES[:2], build_tool_turn("pay", usd=5)), {"reader": False}, TOOLS, 1),
        (NOTES, {"reader": False}, TOOLS, None),
        (NOTES, {"reader": False}, {}, None),
        (
            ("Your refund is on its way.", "The refund is on its way to you.", "asdf qwer zxcv go away."),
            {"reader": False},
            TOOLS,
            1,
        ),
    ],
)
def test_answers_are_compared_as_a_vote_does(responses, shadow, request_, gap):
    rig = ShadowRig({"all": cycle_responses(*responses)}, shadow=shadow)
    rig.send_calls(2, **request_)
    finding = rig.findings["r-old:low"]
    assert (finding.gap if finding.compared else None) == gap


def build_reading(*quotes, values=None):
    return format_readings(zip(quotes, values or quotes, strict=True))


@pytest.mark.parametrize(("reader", "gap"), [(True, 0), (False, 1)])
def test_short_answers_that_differ_are_grouped_by_the_reader(reader, gap):
    reading = build_reading("1500 mg", "1.5 g", values=["1.5 g"] * 2)
    rig = ShadowRig({"high": "Answer: 1500 mg", "low": "Answer: 1.5 g", "minimal": reading}, shadow={"reader": reader})
    rig.send_calls(2)
    assert rig.findings["r-old:low"].gap == gap


def test_an_adopted_route_moves_back_when_free_text_disables_its_check(caplog):
    rig, counter = ShadowRig({"all": format_record(5, "")}, shadow={"reader": False}), itertools.count()
    rig.call_until_adopted()
    rig.send_calls(100)
    rig.responses["all"] = lambda _: json.dumps({"total": 5, "private_note": f"line {next(counter)}"})
    rig.send_calls(55)
    finding = rig.findings["r-old:low"]
    assert (rig.moves, rig.served[-1].effort) == (["route_moved", "route_moved_back"], "high")
    assert finding.verdict == "not_comparable"
    assert "`ignore`" in build_shadow_table([finding]).note
    assert "field_unsettled" in [change.cause for change in rig.served[-1].changes]
    assert "set `ignore`" in caplog.text
    assert "private_note" not in caplog.text + repr(rig.reports)


def test_prose_is_read_by_a_reader_in_one_call():
    prose = ("It was written by George Orwell in exile.", "George Orwell is the one who wrote it.")
    reading = build_reading("George Orwell", "George Orwell", "Huxley")
    rig = ShadowRig(
        {"high": cycle_responses(*prose), "low": "I believe that Huxley wrote that book.", "minimal": reading}
    )
    rig.send_calls(2)
    assert (rig.efforts[:5], rig.findings["r-old:low"].gap) == (["high", "high", "low", "minimal", "high"], 1)


def test_a_response_that_parse_rejects_counts_against_its_setting():
    class Total(pydantic.BaseModel):
        total: int

    rig = ShadowRig({"high": '{"total": 5}', "low": '{"total": "five"}'})
    rig.send_calls(2, method="parse", text_format=Total)
    assert rig.findings["r-old:low"].gap == 1


def test_a_cached_repeat_is_priced_as_the_first_request_was():
    def build_cached_turn(cached):
        return Turn(thinking=100, input_tokens=50_000, cached_tokens=cached)

    rig = ShadowRig(
        {"all": cycle_responses(build_cached_turn(0), build_cached_turn(49_000), build_cached_turn(49_000))},
        shadow={"candidates": [{"model": "cheap"}]},
    )
    rig.send_calls(2)
    uncached = 50_000 * CHEAP["prices"]["input"] / 1e6 / rig.served[0].cost_usd
    assert rig.findings["cheap"].cost_ratio == pytest.approx(uncached, rel=0.02)


def test_a_route_that_votes_moves_all_of_its_samples():
    rig = ShadowRig({"all": "billing"}, vote={"n": 3, "effort": "high", "choices": ["billing", "other"]})
    rig.call_until_adopted(effort=None)
    assert rig.findings["r-old:low"].own.effort == "high"
    assert {attempt.effort for attempt in report(rig.send_calls(effort=None)).attempts} == {"low"}


@pytest.mark.parametrize(
    ("shadow", "message"),
    [
        ({"candidates": [{}]}, "needs a `model`"),
        ({"candidates": [{"effort": "lwo"}]}, "Did you mean 'low'"),
        ({"share": 20}, "shadow.share"),
        ({"tolerance": 2}, "shadow.tolerance"),
        ({"adpot": True}, "Did you mean 'adopt'"),
    ],
)
def test_an_error_in_the_table_is_named(shadow, message):
    with pytest.raises(PolicyError, match=message):
        ShadowRig(shadow=shadow)
