"""Building, wrapping and copying clients, routes, and `report()`."""

import asyncio
import copy
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError

import openai
import pytest

import reasoning_guard
from reasoning_guard import AsyncGuardedClient, GuardedClient, Policy, TruncatedError, report, route
from reasoning_guard.testing import StandIn, Turn
from tests.rig import Rig


def azure_options(options):
    return {
        "azure_endpoint": "http://127.0.0.1:9",
        "api_version": "2026-01-01",
        "api_key": "azure-key",
        "http_client": options["http_client"],
    }


def test_each_client_is_the_sdk_class_that_it_replaces():
    model = StandIn()
    pairs = [
        (GuardedClient(**model.options()), openai.OpenAI),
        (AsyncGuardedClient(**model.async_options()), openai.AsyncOpenAI),
        (GuardedClient(openai.AzureOpenAI(**azure_options(model.options()))), openai.AzureOpenAI),
        (AsyncGuardedClient(openai.AsyncAzureOpenAI(**azure_options(model.async_options()))), openai.AsyncAzureOpenAI),
    ]
    for client, sdk_class in pairs:
        for derived in (client, client.route("r"), client.with_options(timeout=5)):
            assert isinstance(derived, sdk_class)
            assert isinstance(derived, GuardedClient | AsyncGuardedClient)


def test_wrapping_guards_a_client_that_was_already_used_and_leaves_it_bare():
    rig = Rig(Turn(thinking=5), max_cap=50)
    bare = openai.OpenAI(**rig.model.options(), default_headers={"x-team": "a"})
    rig.ask(client=bare, cap=100)
    rig.ask(client=GuardedClient(bare, **rig.guard_options, max_retries=0), cap=100)
    rig.ask(client=bare, cap=100)
    assert (rig.caps, rig.model.requests[1].headers["x-team"]) == ([100, 50, 100], "a")


def test_wrapping_a_guarded_client_counts_each_call_once():
    rig = Rig()
    rig.ask(client=GuardedClient(rig.client, **rig.guard_options))
    assert len(rig.reports) == 1


def test_wrapping_the_wrong_kind_of_client_says_so():
    with pytest.raises(TypeError, match="AsyncGuardedClient"):
        GuardedClient(openai.AsyncOpenAI(**StandIn().async_options()))


def test_a_wrapped_azure_client_keeps_its_deployment():
    rig = Rig(Turn(thinking=90, visible_tokens=1), models={"billing-eu": {"like": "r-old"}}, max_cap=100)
    client = GuardedClient(openai.AzureOpenAI(**azure_options(rig.model.options())), **rig.guard_options)
    assert report(rig.ask(client=client, model="billing-eu")).outcome == "completed"
    rig.ask("chat", client=client, model="billing-eu", extra_body={"model": "r-old"})
    assert (rig.model.requests[-1].path, rig.sent["model"]) == (
        "/openai/deployments/billing-eu/chat/completions",
        "r-old",
    )


def test_copies_share_the_policy_the_history_and_the_route():
    rig = Rig(Turn(thinking=100), effort="low")
    routed = rig.client.route("r")
    for _ in range(30):
        rig.ask(client=routed.with_options(timeout=5))
        rig.ask(client=routed.copy())
    assert (rig.last.route, rig.last.effort, rig.last.floor < 1000) == ("r", "low", True)


def test_a_changed_key_or_url_is_followed():
    rig = Rig()
    rig.ask()
    rig.client.api_key, rig.client.base_url = "new", "http://user:secret@127.0.0.1:10/v2"
    assert report(rig.ask(client=rig.client.route("r"))).host == "127.0.0.1:10/v2"


def test_route_blocks_nest_and_a_clients_own_route_wins():
    rig = Rig()
    with route("outer"):
        with route("inner"):
            rig.ask()
            rig.ask(client=rig.client.route("own"))
        rig.ask()
    rig.ask()
    assert [seen.route for seen in rig.reports] == ["inner", "own", "outer", "default"]


def test_concurrent_tasks_keep_their_own_routes():
    rig = Rig(Turn(delay=0.01))
    client = rig.async_client()

    async def ask(name):
        with route(name):
            return report(await rig.ask(client=client)).route

    async def main():
        return await asyncio.gather(*map(ask, "abc"))

    assert asyncio.run(main()) == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 201, None, "\ud800"])
def test_a_bad_route_name_is_refused(name):
    with pytest.raises(ValueError, match="route's name"):
        Rig().client.route(name)


def test_other_endpoints_pass_through():
    rig = Rig(max_cap=100)
    assert rig.client.models.list().data
    assert rig.reports == []


def test_the_report_is_frozen_and_stays_out_of_the_response():
    response = Rig().ask(cap=100)
    with pytest.raises(FrozenInstanceError):
        report(response).route = "other"
    assert report(response).changes[0].cause == "cap_retried"
    assert "cap_retried" not in f"{response.model_dump()}{response.to_json()}{response!r}{dict(response)}"
    assert report(pickle.loads(pickle.dumps(response))) == report(response)


def test_report_takes_raw_responses_and_what_they_parse_to():
    raw = Rig().client.responses.with_raw_response.create(model="r-old", input="Hi")
    assert report(raw) is report(raw.parse())


def test_a_raw_response_is_recovered_too():
    rig = Rig([Turn(thinking=10**7), Turn()])
    with rig.client.responses.with_streaming_response.create(model="r-old", input="Hi", max_output_tokens=99) as raw:
        assert (raw.parse().output_text, len(rig.caps)) == ("42", 2)


def test_report_of_anything_else_says_why_not():
    with pytest.raises(LookupError, match="not returned by a guarded call"):
        report("text")


def test_deepcopy_is_no_worse_than_the_sdks_and_a_policy_and_an_error_pickle():
    rig = Rig(Turn(thinking=10**7), max_cap=100)
    for client in (openai.OpenAI(**rig.model.options()), rig.client):
        with pytest.raises(TypeError, match="pickle"):
            copy.deepcopy(client)
    assert pickle.loads(pickle.dumps(Policy(**rig.policy))) == Policy(**rig.policy)
    with pytest.raises(TruncatedError) as caught:
        rig.ask()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_environment_names_the_policy_and_the_store(monkeypatch, tmp_path):
    (tmp_path / "guard.toml").write_text('[defaults]\neffort = "low"\nbudget = { usd = 1, per = "day" }')
    monkeypatch.setenv("REASONING_GUARD_POLICY", str(tmp_path / "guard.toml"))
    monkeypatch.setenv("REASONING_GUARD_STORE", "memory://")
    client = GuardedClient(**StandIn().options())
    assert report(client.responses.create(model="gpt-6.2-sol", input="Hi")).effort == "low"


def test_the_exported_names():
    public = {name for name in dir(reasoning_guard) if name[0] != "_" and callable(getattr(reasoning_guard, name))}
    assert public == set(reasoning_guard.__all__)


def test_importing_starts_nothing_and_a_call_loads_no_tool():
    program = """
import sys, threading
sys.addaudithook(lambda event, _: event == "socket.connect" and print(event))
import reasoning_guard
reasoning_guard.GuardedClient(api_key="none")
tools = ["numpy", "sympy", "redis", "typer"] + [f"reasoning_guard.{n}" for n in ("plan", "lab", "testing", "cli")]
print(threading.active_count(), [name for name in tools if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1 []\n"


def test_an_async_hook_is_refused_since_it_would_never_run():
    async def hook(_): ...

    with pytest.raises(TypeError, match="plain function"):
        Rig().async_client(on_call=hook)


def test_tasks_can_share_one_route_object():
    rig, triage = Rig(Turn(delay=0.01)), route("triage")

    async def ask():
        with triage:
            return report(await rig.ask(client=rig.async_client())).route

    async def main():
        return await asyncio.gather(ask(), ask())

    assert asyncio.run(main()) == ["triage", "triage"]


def test_wrapping_a_guarded_client_never_drops_its_policy_unasked():
    rig = Rig(effort="low")
    assert report(rig.ask(client=GuardedClient(rig.client))).effort == "low"
    with pytest.raises(TypeError, match="already guarded"):
        GuardedClient(rig.client, on_call=print)


def test_the_rate_table_is_imported_before_the_first_request_and_not_with_the_package():
    program = """
import sys, httpx2, reasoning_guard

def respond(request):
    print("genai_prices" in sys.modules)
    return httpx2.Response(200, json={"choices": [{"message": {"content": "42"}}]})

print("genai_prices" in sys.modules)
http_client = httpx2.Client(transport=httpx2.MockTransport(respond))
client = reasoning_guard.GuardedClient(api_key="none", http_client=http_client)
client.post("/chat/completions", cast_to=object, body={"model": "gpt-6.2-sol", "messages": []})
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\nTrue\n"
