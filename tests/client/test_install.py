"""`install` guards the SDK's own clients, and can be undone."""

import asyncio
from urllib.request import urlopen

import pytest
from openai import AsyncOpenAI, AzureOpenAI, OpenAI

from reasoning_guard import BudgetExceededError, GuardedClient, PolicyError, install, report, route, scope, uninstall
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, Rig, text_of
from tests.servers import free_port


@pytest.fixture(autouse=True)
def _uninstall_after_test():
    yield
    uninstall()


@pytest.mark.parametrize("api", APIS)
def test_clients_from_before_and_after_and_their_copies_are_guarded(api):
    rig = Rig(Turn(thinking=2000))
    before = OpenAI(**rig.model.options())
    install(**rig.guard_options)
    for client in (before, before.with_options(max_retries=1), OpenAI(**rig.model.options())):
        response = rig.ask(api, client=client, cap=100)
        assert (text_of(response), report(response)) == ("42", rig.last)
    assert ([len(seen.attempts) for seen in rig.reports], rig.model.bill.calls) == ([2, 1, 1], 4)


def test_an_async_client_is_guarded_and_follows_the_route_and_scope():
    rig = Rig(routes={"cheap": {"effort": "low"}})
    install(**rig.guard_options)

    async def main():
        with route("cheap"), scope(tenant="acme"):
            stream = await rig.ask(client=AsyncOpenAI(**rig.model.async_options()), stream=True)
        return [event async for event in stream]

    assert asyncio.run(main())[-1].type == "response.completed"
    assert (rig.model.requests[0].effort, rig.last.route, rig.last.tags) == ("low", "cheap", {"tenant": "acme"})


def test_an_azure_client_is_guarded():
    rig = Rig(Turn(thinking=2000))
    install(**rig.guard_options)
    http = rig.model.options()["http_client"]
    client = AzureOpenAI(azure_endpoint="http://127.0.0.1:9", api_key="none", api_version="preview", http_client=http)
    assert text_of(rig.ask("chat", client=client, cap=100)) == "42"
    assert len(rig.reports) == 1


def test_a_client_keeps_its_headers_and_its_retries_are_attempts():
    rig = Rig([Turn(error=Refusal.server_error(), headers={"retry-after-ms": "1"}), Turn()])
    install(**rig.guard_options)
    rig.ask(client=OpenAI(**{**rig.model.options(), "max_retries": 1}, default_headers={"x-team": "search"}))
    assert [request.headers["x-team"] for request in rig.model.requests] == ["search"] * 2
    assert [attempt.outcome for attempt in rig.last.attempts] == ["failed", "completed"]


def test_a_guarded_client_with_a_policy_keeps_its_own_guard():
    rig, seen_by_installed = Rig(), []
    install(**{**rig.guard_options, "on_call": seen_by_installed.append})
    rig.ask()
    assert (len(rig.reports), seen_by_installed) == (1, [])


@pytest.mark.parametrize("is_built_first", [False, True])
def test_a_guarded_client_without_a_policy_follows_the_installation(is_built_first):
    rig = Rig(routes={"triage": {"max_effort": "low"}})

    def create_clients():
        client = GuardedClient(**rig.model.options()).route("triage")
        return [client, client.with_options(timeout=9), GuardedClient(client).scope(tenant="acme")]

    clients = create_clients() if is_built_first else None
    with install(**rig.guard_options):
        clients = clients or create_clients()
        for client in clients:
            rig.ask(client=client, effort="high")
    rig.ask(client=clients[0], effort="high")
    assert [request.effort for request in rig.model.requests] == ["low", "low", "low", "high"]
    assert [call_report.tags for call_report in rig.reports] == [{}, {}, {"tenant": "acme"}]


def test_a_guarded_clients_own_options_replace_only_those_of_the_installation(tmp_path, monkeypatch):
    rig, own_reports = Rig(Turn(thinking=100), budget={"usd": 10, "per": "day"}), []
    monkeypatch.chdir(tmp_path)
    install(**rig.guard_options, usage_log="usage.jsonl")
    monkeypatch.chdir(tmp_path.parent)
    hooked_client = GuardedClient(**rig.model.options(), on_call=own_reports.append)
    isolated_client = GuardedClient(**rig.model.options(), store="memory://", usage_log=tmp_path / "own.jsonl")
    for client in (OpenAI(**rig.model.options()), hooked_client, isolated_client):
        rig.ask(client=client)

    line_counts = [len((tmp_path / name).read_text().splitlines()) for name in ("usage.jsonl", "own.jsonl")]
    assert (len(rig.reports), len(own_reports), line_counts) == (2, 1, [2, 1])
    spent_usd = [client.budgets.get("defaults").spent for client in (hooked_client, isolated_client)]
    assert spent_usd == pytest.approx([2 * rig.last.cost_usd, rig.last.cost_usd])


def test_a_second_installation_replaces_the_first_and_undoing_leaves_the_sdk_as_it_was():
    rig, untouched = Rig(), [dict(vars(kind)) for kind in (OpenAI, AsyncOpenAI)]
    client = OpenAI(**rig.model.options())
    install(**rig.guard_options)
    with install(**rig.guard_options):
        rig.ask(client=client, cap=100)
    rig.ask(client=client, cap=100)
    assert (rig.caps, len(rig.reports)) == ([100, 100_000, 100], 1)
    assert [dict(vars(kind)) for kind in (OpenAI, AsyncOpenAI)] == untouched


def test_its_settings_can_come_from_the_environment(monkeypatch, tmp_path):
    rig, policy, log = Rig(), tmp_path / "guard.toml", tmp_path / "usage.jsonl"
    policy.write_text('[defaults]\nbudget = { usd = 0.01, per = "day" }\n')
    port = free_port()
    for name, value in {"POLICY": policy, "STORE": "memory://", "USAGE_LOG": log, "METRICS_PORT": port}.items():
        monkeypatch.setenv(f"REASONING_GUARD_{name}", str(value))
    install(prometheus_registry=rig.registry)
    with pytest.raises(BudgetExceededError):
        rig.ask(client=OpenAI(**rig.model.options()), model="gpt-6.2-sol", cap=100_000)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as scrape:
        assert b'cause="budget_spent"' in scrape.read()
    assert "budget_spent" in log.read_text()


def test_a_bad_policy_leaves_the_earlier_installation_in_force():
    rig = Rig()
    install(**rig.guard_options)
    with pytest.raises(PolicyError):
        install(policy={"defaults": {"efort": "low"}})
    rig.ask(client=OpenAI(**rig.model.options()))
    assert len(rig.reports) == 1
