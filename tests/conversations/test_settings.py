"""A conversation stays on its model, and a change that misses the prompt cache is reported."""

import pytest

from reasoning_guard.guard import guard
from tests.conversations.agent import Agent, StateServer, list_states


@pytest.fixture
def write_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "_POLICY_CHECK_INTERVAL_S", 0)

    def write_defaults(text):
        (path := tmp_path / "guard.toml").write_text(f"[defaults]\n{text}\n")
        return path

    return write_defaults


def list_models(server):
    return [body["model"] for body in server.bodies]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(("before", "first_model"), [("", "local"), ('model = "old"', "old")])
def test_a_reload_changes_the_model_only_after_the_tool_loop(write_policy, api, before, first_model):
    server = StateServer()
    agent = Agent(server.create_client(policy=write_policy(before)), api)
    agent.run_turn()
    write_policy('model = "newer"')
    server.calls_tool = False
    agent.run_turn()
    assert "model_kept" in server.causes
    agent.run_turn()
    assert list_models(server) == [first_model, first_model, "newer"]
    assert list(map(list_states, server.bodies)) == [[], ["state-0"], []]
    assert "prompt_cache_missed" in server.causes


def test_a_reload_does_not_change_the_model_of_a_chain_unless_the_caller_names_another(write_policy):
    server = StateServer()
    responses = server.create_client(policy=write_policy('model = "old"')).responses
    response = responses.create(model="local", input="Hi")
    write_policy("")
    for model in ("local", "local", "other"):
        response = responses.create(model=model, input="More", previous_response_id=response.id)
    assert list_models(server) == ["old", "old", "old", "other"]


def test_a_reload_does_not_change_the_model_of_a_stored_conversation(write_policy):
    server = StateServer()
    responses = server.create_client(policy=write_policy('model = "old"')).responses
    responses.create(model="local", input="Hi", conversation="conv_1")
    write_policy("")
    for conversation in ({"id": "conv_1"}, "conv_2"):
        responses.create(model="local", input="More", conversation=conversation)
    assert list_models(server) == ["old", "old", "local"]


def test_a_hard_limit_moves_the_conversation(write_policy):
    server = StateServer()
    agent = Agent(server.create_client(policy=write_policy("")), "responses", model="gpt-5-pro")
    agent.run_turn()
    write_policy('model = "gpt-6-luna"\nmax_effort = "low"')
    agent.run_turn()
    assert list_models(server) == ["gpt-5-pro", "gpt-6-luna"]
    assert "prompt_cache_missed" in server.causes


@pytest.mark.parametrize("is_callers_change", [False, True])
def test_a_change_of_effort_is_reported_unless_the_caller_made_it(write_policy, is_callers_change):
    server = StateServer()
    agent = Agent(server.create_client(policy=write_policy('effort = "high"')), "responses", model="gpt-6.2-sol")
    agent.run_turn()
    write_policy('effort = "low" ')
    agent.run_turn(reasoning={"effort": "low"} if is_callers_change else None)
    assert ("prompt_cache_missed" in server.causes) is not is_callers_change


@pytest.mark.parametrize("is_first_turn_voted", [False, True])
def test_a_ladder_does_not_change_the_model_within_a_tool_loop(is_first_turn_voted):
    server = StateServer(call_id="call_0")
    client = server.create_client(policy={"routes": {"voted": {"vote": {"n": 3, "ladder": [{"model": "cheap"}]}}}})
    agent = Agent(client.route("voted") if is_first_turn_voted else client)
    agent.run_turn()
    first_count, winner = len(server.bodies), agent.response.choices[0].message.reasoning_content
    agent.client = client.route("voted")
    agent.run_turn()
    assert set(list_models(server)) == {"cheap" if is_first_turn_voted else "local"}
    assert {tuple(list_states(body)) for body in server.bodies[first_count:]} == {(winner,)}


def test_max_effort_lowers_an_effort_that_an_earlier_turn_stored():
    server = StateServer()
    client = server.create_client(policy={"routes": {"limited": {"max_effort": "low"}}})
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    response = client.responses.create(model="gpt-6.2-sol", input=[{"role": "user", "content": "Hi"}, update])
    for route in ("default", "limited", "limited"):
        response = client.route(route).responses.create(
            model="gpt-6.2-sol", input="More", previous_response_id=response.id
        )
    inputs = [body["input"] for body in server.bodies[1:]]
    assert inputs == ["More", [update | {"reasoning": {"effort": "low"}}, {"role": "user", "content": "More"}], "More"]
