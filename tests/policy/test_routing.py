"""Which route a call gets when it names none or misspells one, and what `mode = "off"` leaves of the guard."""

import asyncio

import openai
import pytest

from reasoning_guard import Policy, PolicyError, report, route, scope
from reasoning_guard.testing import Turn
from tests.rig import APIS, FUNCTION, Rig

MATCHES = {
    "readers": {"match": {"model": "r-o*", "tools": ["re*d"]}},
    "search": {"match": {"tools": ["web_search"]}},
    "old": {"match": {"model": "r-old"}},
}


@pytest.mark.parametrize(
    ("api", "model", "tools", "expected"),
    [
        ("chat", "r-old", [FUNCTION], "readers"),
        ("responses", "r-old", [{"type": "function", **FUNCTION["function"]}], "readers"),
        ("responses", "r-old", [{"type": "web_search"}], "search"),
        ("chat", "r-old", None, "old"),
        ("chat", "r-new", [FUNCTION], "default"),
    ],
)
def test_the_first_table_that_matches_takes_a_call_with_no_route(api, model, tools, expected):
    rig = Rig(routes=MATCHES)
    rig.ask(api, model=model, **({"tools": tools} if tools else {}))
    with route("named"):
        rig.ask(api, model=model)
    assert [each.route for each in rig.reports] == [expected, "named"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"defaults": {"match": {"model": "m"}}}, "defaults.match"),
        ({"routes": {"a/*": {"match": {"model": "m"}}}}, "names one route"),
        ({"routes": {"a": {"match": {}}}}, "needs a `model`"),
    ],
)
def test_a_match_that_names_no_route_or_condition_is_refused(tables, message):
    with pytest.raises(PolicyError, match=message):
        Policy(**tables)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("invoice", "invoices"),
        ("Invoices", "invoices"),
        ("agent/research", "agents/*"),
        ("invoices", None),
        ("tenant-18", None),
        ("triage", None),
    ],
)
def test_a_route_name_that_nearly_matches_a_table_gets_a_notice(name, expected):
    rig = Rig(routes={"*": {}, "invoices": {}, "agents/*": {}, "tenant-17": {}})
    rig.ask(client=rig.client.route(name))
    assert next((change.after for change in rig.last.changes if change.cause == "route_unmatched"), None) == expected


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_route_that_is_off_sends_what_the_sdk_does_and_counts_nothing(api, stream):
    rig = Rig(
        Turn(thinking=900), mode="off", max_effort="low", model="r-new", vote=True, budget={"usd": 0, "per": "day"}
    )
    with scope(max_usd=0):
        results = [
            rig.ask(api, client=client, cap=100, effort="high", stream=stream)
            for client in (openai.OpenAI(**rig.model.options()), rig.client)
        ]
    assert all(list(result) for result in results)
    bare, guarded = (request.body for request in rig.model.requests)
    assert (guarded, rig.reports, rig.spans) == (bare, [], ())
    assert (report(results[1]).mode, report(results[1]).attempts) == ("off", ())


def test_the_environment_overrides_the_mode_of_every_route(monkeypatch):
    routes = {"a": {"mode": "enforce", "max_effort": "low"}, "b": {"mode": "off", "max_effort": "low"}}
    sent = {}
    for mode in ("OFF", "observe", "enforce"):
        monkeypatch.setenv("REASONING_GUARD_MODE", mode)
        rig = Rig(routes=routes)
        rig.ask(client=rig.client.route("a"), effort="high")
        asyncio.run(rig.ask(client=rig.async_client().route("b"), effort="high"))
        sent[mode] = [request.effort for request in rig.model.requests], len(rig.reports)
    assert sent == {"OFF": (["high"] * 2, 0), "observe": (["high"] * 2, 2), "enforce": (["low"] * 2, 2)}

    monkeypatch.setenv("REASONING_GUARD_MODE", "off")
    assert report(Rig(effort="invalid").ask()).mode == "off"

    monkeypatch.setenv("REASONING_GUARD_MODE", "of")
    with pytest.raises(PolicyError, match="REASONING_GUARD_MODE"):
        Rig()
