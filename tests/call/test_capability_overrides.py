"""Learning from the server when the registry is stale or silent."""

import openai
import pytest

from reasoning_guard.testing import Refusal, Turn
from tests.call.helpers import both_apis
from tests.rig import FUNCTION, MODELS, Rig

NARROWER = {"r-new": {"efforts": ["low", "medium"]}}
NEXT = {"r-next": MODELS["r-old"]}


def list_efforts(rig):
    return [request.effort for request in rig.model.requests]


@both_apis
def test_under_raise_the_sdks_error_is_kept_and_no_later_call_is_refused_on_it(api):
    rig = Rig(served=NARROWER)
    with pytest.raises(openai.BadRequestError) as caught:
        rig.ask(api, model="r-new", effort="high")
    assert (type(caught.value), rig.causes) == (openai.BadRequestError, ["server_refused"])
    with pytest.raises(openai.BadRequestError):
        rig.ask(api, model="r-new", effort="high")
    assert list_efforts(rig) == ["high", "high"]


@both_apis
def test_under_repair_one_corrected_retry_is_remembered_per_host_and_model(api):
    rig = Rig(served=NARROWER, on_invalid="repair")
    for client in (rig.client, rig.client.route("b"), rig.client.copy(base_url="http://127.0.0.1:10/v1")):
        rig.ask(api, client=client, model="r-new", effort="high")
    assert list_efforts(rig) == ["high", "medium", "medium", "high", "medium"]


def test_a_server_that_refuses_every_effort_gets_one_retry():
    rig = Rig(Turn(error=Refusal(400, "", "reasoning.effort", "unsupported_value")), on_invalid="repair")
    with pytest.raises(openai.BadRequestError):
        rig.ask(effort="high")
    assert list_efforts(rig) == ["high", "medium"]


def test_an_unknown_models_parameters_are_learned():
    rig = Rig(Turn(thinking=10), served=NEXT, on_invalid="repair")
    for _ in range(2):
        rig.ask("chat", model="r-next", temperature=0.2, max_tokens=90_000)
    assert rig.sent.keys() == {"model", "messages", "max_completion_tokens"}
    assert len(rig.model.requests) == 4


def test_a_value_out_of_range_says_nothing_of_other_values():
    too_hot = Refusal(
        400, "Invalid 'temperature': decimal above maximum value.", "temperature", "decimal_above_max_value"
    )
    rig = Rig([Turn(error=too_hot), Turn()], on_invalid="repair")
    rig.ask(model="r-opt", temperature=5)
    assert "param_dropped" in rig.causes
    rig.ask(model="r-opt", temperature=0.2)
    assert rig.sent["temperature"] == 0.2


@both_apis
@pytest.mark.parametrize("rule", ["effort", "max_effort"])
def test_a_400_that_the_routes_effort_caused_is_reverted(api, rule):
    rig = Rig(served={"plain-next": {"reasoning": False}}, **{rule: "low"})
    for _ in range(2):
        rig.ask(api, model="plain-next")
    assert list_efforts(rig) == ["low", None, None]


@pytest.mark.parametrize("extra", [{"temperature": 0.2}, {"tools": [FUNCTION]}])
def test_a_conflict_that_the_routes_effort_caused_is_reverted(extra):
    rig = Rig(served={"r-next": MODELS["r-opt"]}, effort="low")
    rig.ask("chat", model="r-next", **extra)
    assert list_efforts(rig) == ["low", "none"]
    assert extra.keys() <= rig.sent.keys()


def test_a_rename_that_the_server_refuses_is_reverted():
    refusal = Refusal(422, "Unexpected field: max_completion_tokens")
    script = lambda sent: Turn(error=refusal if "max_completion_tokens" in sent.body else None)  # noqa: E731
    rig = Rig(script, served={"r-old": {}})
    rig.ask("chat", max_tokens=90_000)
    assert rig.sent["max_tokens"] == 90_000


def test_observe_never_resends():
    rig = Rig(served=NARROWER, on_invalid="repair", mode="observe")
    with pytest.raises(openai.BadRequestError):
        rig.ask(model="r-new", effort="high")
    assert list_efforts(rig) == ["high"]


@pytest.mark.parametrize(
    ("message", "extra"),
    [
        ("'messages.1': property 'reasoning_content' is unsupported", {"effort": "high"}),
        ("Unknown field for messages[1]: reasoning_details", {}),
        ("This image is not supported, so we had to stop", {"stop": ["x"]}),
    ],
)
def test_a_400_about_something_else_teaches_nothing(message, extra):
    rig = Rig([Turn(error=Refusal(400, message)), Turn()], max_effort="high")
    with pytest.raises(openai.BadRequestError):
        rig.ask("chat", model="r-next", **extra)
    rig.ask("chat", model="r-next", **extra)
    assert rig.model.requests[0].body == rig.sent


def test_one_refused_n_says_nothing_of_another():
    rig = Rig([Turn(error=Refusal(400, "Unsupported value: 'n' does not support 200", "n")), Turn()])
    with pytest.raises(openai.BadRequestError):
        rig.ask("chat", n=200)
    assert len(rig.ask("chat", n=2).choices) == 2
