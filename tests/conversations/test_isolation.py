"""State never crosses conversations, and its memory is bounded."""

import json
import time
from contextvars import ContextVar
from random import Random

import pytest

from reasoning_guard import scope
from reasoning_guard.conversations import memory
from tests.conversations.agent import Agent, StateServer, list_states

DIMENSIONS = ["key", "key_function", "project", "header", "query", "url", "tenant", "user", "model", "system", "prompt"]
DIMENSIONS += ["result", "arguments"]
current_key = ContextVar("current_key")


class Caller:
    """An agent that is like every other, except in the dimensions that `variant` names."""

    def __init__(self, server, client, api, variant, stream):
        self.server, self.expected = server, []
        self.values = values = {name: "b" if name in variant else "a" for name in DIMENSIONS}
        client = client.with_options(
            api_key=(lambda: values["key"] + current_key.get()),
            project=values["project"],
            base_url=f"http://127.0.0.1:9/{values['url']}",
            default_headers={"X-Gateway-Key": values["header"]},
            default_query={"api_key": values["query"]},
        )
        request = {"model": values["model"], "user": values["user"], "stream": stream}
        self.agent = Agent(client, api, values["prompt"], **request)
        if api == "chat":
            self.agent.history.insert(0, {"role": "system", "content": values["system"]})
        else:
            self.agent.request["instructions"] = values["system"]

    def run_turn(self):
        server, values = self.server, self.values
        # A conversation that differs only in what follows a turn is the same conversation until then.
        server.arguments = json.dumps({"value": values["arguments"] + (values["result"] if not self.expected else "")})
        current_key.set(values["key_function"])
        with scope(tenant=values["tenant"]):
            self.agent.run_turn(server.arguments)
        self.agent.history[-1]["content" if self.agent.api == "chat" else "output"] = values["result"]
        assert list_states(server.bodies[-1]) == self.expected
        self.expected.append(server.issued[-1])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_interleaved_conversations_get_exactly_their_own_state(api, seed):
    """The server gives every tool call the same id, so only the rest of the request tells conversations apart."""
    random, server = Random(seed), StateServer(call_id="call_0")
    client = server.create_client()
    variants = {frozenset(), *(frozenset([name]) for name in DIMENSIONS)}
    variants |= {frozenset(random.sample(DIMENSIONS, 3)) for _ in range(5)}
    callers = [Caller(server, client, api, each, random.choice([None, True])) for each in sorted(variants, key=sorted)]
    for caller in random.sample(callers * 4, len(callers) * 4):
        caller.run_turn()
    assert {len(caller.expected) for caller in callers} == {4}


@pytest.mark.parametrize("index", [0, 1, 2])
def test_an_edited_history_gets_no_state_from_the_edit_on(index):
    server = StateServer(call_id="call_0")
    agent = Agent(server.create_client())
    agent.run_turn()
    agent.run_turn()
    agent.history[index]["content"] = "edited"
    agent.send_history()
    assert list_states(server.bodies[-1]) == (["state-0"] if index else [])


@pytest.mark.parametrize("tools", [[{"name": "read", "description": "Another user's files"}], [{"name": "other"}]])
def test_state_is_not_restored_beside_other_tools_than_the_model_saw(tools):
    server = StateServer()
    agent = Agent(server.create_client())
    agent.run_turn()
    agent.send_history(tools=[{"type": "function", "function": tool} for tool in tools])
    assert list_states(server.bodies[-1]) == []


def test_state_expires_unless_it_is_used(monkeypatch):
    server, now = StateServer(), time.monotonic()
    used, idle = (Agent(client, prompt=prompt) for client in [server.create_client()] for prompt in "ab")
    used.run_turn()
    idle.run_turn()
    for step in (1, 2):
        monkeypatch.setattr(time, "monotonic", lambda step=step: now + step * memory.MAX_IDLE_S / 2)
        used.send_history()
    idle.send_history()
    assert list(map(list_states, server.bodies[-2:])) == [["state-0"], []]


def test_the_oldest_state_is_dropped_at_the_limit_of_bytes(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 20_000)
    server = StateServer()
    agents = [Agent(client, prompt=str(index)) for client in [server.create_client()] for index in range(40)]
    for agent in agents:
        agent.run_turn()
    agents[-1].send_history()
    agents[0].send_history()
    assert list(map(list_states, server.bodies[-2:])) == [["state-39"], []]
