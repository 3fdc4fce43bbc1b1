"""Parameters after a model switch, and the route's efforts."""

import copy
import enum

import openai
import pytest
from openai.types import Reasoning

from reasoning_guard import UnsupportedRequestError, report
from reasoning_guard.testing import Turn
from tests.call.helpers import both_apis
from tests.rig import FUNCTION, Rig


def build_update(effort):
    return [{"role": "user", "content": "Hi"}, {"type": "configuration_update", "reasoning": {"effort": effort}}]


@both_apis
def test_a_refusal_names_the_model_the_parameter_the_values_and_the_fix(api):
    rig = Rig()
    with pytest.raises(
        openai.BadRequestError, match=r"r-opt.*effort='minimal'.*none, low, medium, high.*repair"
    ) as caught:
        rig.ask(api, model="r-opt", effort="minimal")
    error = caught.value
    assert isinstance(error, UnsupportedRequestError)
    assert (error.status_code, error.response.status_code, error.body["param"]) == (400, 400, error.param)
    assert (rig.model.requests, report(error).cost_usd, rig.metric("refusals_total")) == ([], 0, 1)


@both_apis
@pytest.mark.parametrize(
    ("model", "asked", "sent"),
    [("r-opt", "minimal", "low"), ("r-opt", "xhigh", "high"), ("r-new", "none", "low"), ("r-old-chat", "high", None)],
)
def test_repair_takes_the_nearest_effort(api, model, asked, sent):
    rig = Rig(on_invalid="repair")
    (change,) = report(rig.ask(api, model=model, effort=asked)).changes
    assert (change.before, change.after, rig.model.requests[0].effort) == (asked, sent, sent)


def test_repair_does_not_guess_at_a_misspelt_effort():
    with pytest.raises(UnsupportedRequestError):
        Rig(on_invalid="repair").ask(effort="hihg")


def test_warn_sends_as_is():
    rig = Rig(on_invalid="warn", served={"r-old": {}})
    rig.ask(effort="max", temperature=0.2)
    assert (rig.sent["temperature"], rig.sent["reasoning"]) == (0.2, {"effort": "max"})
    assert [change.applied for change in rig.last.changes] == [False, False]


@both_apis
@pytest.mark.parametrize(
    ("model", "effort", "allowed"),
    [
        ("r-opt", None, True),
        ("r-opt", "low", False),
        ("r-on", None, False),
        ("r-on", "none", True),
        ("r-old", None, False),
    ],
)
def test_temperature_is_judged_by_the_effort_in_force(api, model, effort, allowed):
    repairing = Rig(on_invalid="repair")
    repairing.ask(api, model=model, effort=effort, temperature=0.2)
    assert ("temperature" in repairing.sent) == allowed
    if not allowed:
        with pytest.raises(UnsupportedRequestError, match="temperature"):
            Rig().ask(api, model=model, effort=effort, temperature=0.2)


def test_a_configuration_update_sets_the_effort_in_force():
    with pytest.raises(UnsupportedRequestError):
        Rig().ask(model="r-opt", temperature=0.2, input=build_update("high"))
    assert report(Rig().ask(model="r-opt", input=build_update("high"))).effort == "high"


@pytest.mark.parametrize("extra", [{"stop": ["x"]}, {"logprobs": True}])
def test_repair_still_raises_for_what_changes_the_response(extra):
    with pytest.raises(UnsupportedRequestError):
        Rig(on_invalid="repair").ask("chat", **extra)


def test_defaults_spelt_out_are_always_dropped():
    rig = Rig()
    rig.ask("chat", n=1, temperature=1, top_p=1.0, presence_penalty=0, logprobs=False, stop=None, reasoning_effort=None)
    assert rig.sent.keys() == {"model", "messages"}


@pytest.mark.parametrize("on_invalid", ["raise", "repair"])
def test_chat_tools_with_reasoning_point_to_responses(on_invalid):
    with pytest.raises(UnsupportedRequestError, match=r"client\.responses"):
        Rig(on_invalid=on_invalid).ask("chat", model="r-on", tools=[FUNCTION])


@pytest.mark.parametrize("rule", ["effort", "min_effort"])
@pytest.mark.parametrize("extra", [{"tools": [FUNCTION]}, {"temperature": 0.2}, {"model": "gpt-5.2-chat-latest"}])
def test_a_routes_effort_is_skipped_where_it_would_cause_a_400(rule, extra):
    rig = Rig(**{rule: "high"})
    rig.ask("chat", **{"model": "r-opt", **extra})
    assert "reasoning_effort" not in rig.sent
    assert "effort_skipped" in rig.causes


def test_efforts_are_per_api_and_per_host():
    Rig().ask(model="r-new", effort="max")
    with pytest.raises(UnsupportedRequestError, match="responses, which accepts it"):
        Rig().ask("chat", model="r-new", effort="max")
    wider = {"r-new": {"efforts": ["low", "max"]}}
    assert report(Rig(host={"models": wider}, served=wider).ask("chat", model="r-new", effort="max")).effort == "max"


@pytest.mark.parametrize(
    ("host", "given", "sent"),
    [
        (None, {"max_tokens": 90_000}, "max_completion_tokens"),
        (None, {"max_tokens": 5, "max_completion_tokens": 90_000}, "max_completion_tokens"),
        ({"cap_name": "max_tokens"}, {"max_completion_tokens": 90_000}, "max_tokens"),
    ],
)
def test_the_cap_goes_under_the_one_name_that_works(host, given, sent):
    rig = Rig(host=host, served={"r-old": {}})
    rig.ask("chat", **given)
    assert {key: value for key, value in rig.sent.items() if "tokens" in key} == {sent: 90_000}


@pytest.mark.parametrize("model", ["r-next", "r-old-test", "gpt-6.2-sol-next"])
def test_an_unknown_model_passes_untouched_with_one_warning(model, caplog):
    rig = Rig(Turn(thinking=0))
    for _ in range(2):
        rig.ask("chat", model=model, max_tokens=9, temperature=0.2, effort="ultra", n=1)
    assert rig.sent.keys() == {"model", "messages", "max_tokens", "temperature", "reasoning_effort", "n"}
    assert caplog.text.count("not in the registry") == 1


@pytest.mark.parametrize("name", ["billing-eu", "r-old-2030-01-15", "ft:r-old:org:triage:x1", "r-old.ft-x1"])
def test_deployments_snapshots_and_fine_tunes_get_their_familys_checks_and_keep_their_name(name):
    rig = Rig(models={"billing-eu": {"like": "r-old"}}, on_invalid="repair")
    rig.ask(model=name, temperature=0.2)
    assert rig.sent == {"model": name, "input": "Hi"}


def test_a_weak_fact_only_warns_under_raise_but_is_used_by_repair():
    agreeable = {"gpt-6.2-sol": {"refuses": []}}
    rig = Rig(served=agreeable)
    rig.ask("chat", model="gpt-6.2-sol", presence_penalty=0.5)
    assert (rig.sent["presence_penalty"], rig.last.changes[0].applied) == (0.5, False)
    rig = Rig(on_invalid="repair")
    rig.ask("chat", model="gpt-6.2-sol", presence_penalty=0.5)
    assert "presence_penalty" not in rig.sent


def test_a_dispute_weakens_only_the_disputed_value():
    rig = Rig(served={"gpt-5.5-pro": {"efforts": ["low"]}})
    rig.ask(model="gpt-5.5-pro", effort="low")
    with pytest.raises(UnsupportedRequestError):
        rig.ask(model="gpt-5.5-pro", effort="max")


def test_a_retired_model_only_warns():
    rig = Rig()
    rig.ask(model="o1")
    assert rig.causes == ["model_retired"]


def test_a_model_that_chat_does_not_serve_is_refused():
    with pytest.raises(UnsupportedRequestError, match=r"client\.responses"):
        Rig().ask("chat", model="gpt-5.5-pro")


@pytest.mark.parametrize(
    ("rules", "model", "asked", "sent"),
    [
        ({"effort": "low"}, "r-old", None, "low"),
        ({"effort": "low"}, "r-old", "high", "high"),
        ({"min_effort": "low"}, "r-opt", None, "low"),
        ({"min_effort": "low"}, "r-old", None, None),
        ({"min_effort": "medium"}, "r-old", "minimal", "medium"),
        ({"max_effort": "low"}, "r-old", None, "low"),
        ({"max_effort": "high"}, "r-old", None, None),
        ({"max_effort": "high"}, "r-old", "max", "high"),
        ({"max_effort": "minimal"}, "r-on", "high", "none"),
        ({"max_effort": "high"}, "r-new", None, "medium"),
        ({"max_effort": "low"}, "r-new", None, "low"),
        ({"max_effort": "max"}, "r-new", None, None),
        ({"max_effort": "low"}, "r-old-chat", None, None),
        ({"max_effort": "low"}, "r-next", None, "low"),
        ({"max_effort": "low", "on_invalid": "warn"}, "r-old", "ultra", "low"),
    ],
)
def test_the_routes_efforts(rules, model, asked, sent):
    rig = Rig(**rules)
    rig.ask(model=model, effort=asked)
    assert rig.sent.get("reasoning", {}).get("effort") == sent


def test_max_effort_reaches_configuration_updates_and_leaves_the_callers_objects_alone():
    rig = Rig(max_effort="low")
    arguments = {"input": build_update("high"), "extra_body": {"reasoning": {"effort": "high", "summary": "auto"}}}
    before = copy.deepcopy(arguments)
    rig.ask(**arguments)
    assert (rig.sent["input"], rig.sent["reasoning"]) == (build_update("low"), {"effort": "low", "summary": "auto"})
    assert arguments == before


@pytest.mark.parametrize(
    "extra",
    [
        {"model": "r-new"},
        {"extra_body": {"reasoning": {"mode": "pro"}}},
        {"extra_body": {"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}},
    ],
)
def test_what_max_effort_cannot_bound_is_refused_even_under_warn(extra):
    with pytest.raises(UnsupportedRequestError, match="max_effort"):
        Rig(max_effort="minimal", on_invalid="warn").ask(**extra)


def test_allow_pro():
    rig = Rig(max_effort="low", allow_pro=True)
    rig.ask(extra_body={"reasoning": {"mode": "pro"}})
    assert rig.sent["reasoning"] == {"mode": "pro", "effort": "low"}


def test_a_routes_model_replaces_the_calls():
    rig = Rig(model="r-new")
    call_report = report(rig.ask(model="r-old"))
    assert (rig.sent["model"], call_report.model, call_report.changes[0].before) == ("r-new", "r-new", "r-old")


@both_apis
def test_observe_sends_the_request_unchanged_raises_nothing_and_says_what_it_would_do(api):
    rig = Rig(Turn(thinking=900), mode="observe", max_effort="low", model="r-new", served={"r-old": {}})
    rig.ask(api, cap=100, effort="high", temperature=0.2)
    assert (rig.caps, rig.model.requests[0].effort, rig.sent["model"]) == ([100], "high", "r-old")
    assert (rig.last.outcome, rig.last.effort) == ("empty", "high")
    assert {"effort_lowered", "cap_retried", "model_replaced", "refused"} <= set(rig.causes)
    assert not any(change.applied for change in rig.last.changes)


@pytest.mark.parametrize(
    ("api", "extra"),
    [
        ("responses", {"extra_body": {"reasoning": Reasoning(effort="high")}}),
        ("chat", {"effort": "low", "extra_body": {"reasoning": {"effort": "high"}}}),
    ],
)
def test_max_effort_holds_however_the_effort_is_spelt(api, extra):
    rig = Rig(max_effort="medium")
    rig.ask(api, **extra)
    assert (rig.sent["reasoning"], "high" in str(rig.sent)) == ({"effort": "medium"}, False)


def test_a_model_named_by_an_enum_is_not_a_change():
    class Name(str, enum.Enum):  # noqa: UP042
        OLD = "r-old"

    assert report(Rig().ask(model=Name.OLD)).changes == ()
