"""Which call or command an `error` event answers, against a server that sends scripted events."""

import json
import threading
from contextlib import contextmanager

import pytest
from websockets.sync.server import serve

from reasoning_guard import GuardedClient, scope
from tests.rig import Rig

CREATE = {"type": "response.create", "model": "r-old", "input": "Hi", "max_output_tokens": 100}


def created(name):
    return {"type": "response.created", "response": {"id": name, "status": "in_progress"}}


def ended(name, tokens, kind="completed"):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "42"}]}]
    usage = {"input_tokens": 0, "output_tokens": tokens}
    return {"type": f"response.{kind}", "response": {"id": name, "status": kind, "output": output, "usage": usage}}


def error(status, param=None, **more):
    return {"type": "error", "status": status, "error": {"message": "No.", "param": param}, **more}


@contextmanager
def talk(rig, *answers):
    """Gives a function that sends a message and reads its answers. A message too many takes the wrong ones."""

    def answer(socket):
        for _, events in zip(socket, answers, strict=False):
            for event in events:
                socket.send(json.dumps(event))

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1"
        rig.client = GuardedClient(base_url=url, api_key="none", **rig.guard_options)
        with rig.client.responses.connect() as socket:

            def say(message, reads, tenant=None):
                with scope(tenant=tenant):
                    socket.send_raw(json.dumps(message))
                return [json.loads(socket.recv_bytes())["type"] for _ in range(reads)]

            yield say


def bills(rig):
    return [(seen.tags.get("tenant"), seen.outcome, seen.usage.output_tokens) for seen in rig.reports]


@pytest.mark.parametrize("param", ["buffer_id", None])
def test_a_commands_error_is_not_the_next_calls(param):
    rig = Rig()
    with talk(rig, [error(400, param)], [created("r1"), ended("r1", 7)]) as say:
        say({"type": "content_part_buffer.delete", "buffer_id": "gone"}, 0)
        assert say(CREATE, 3, "a") == ["error", "response.created", "response.completed"]
    assert (bills(rig), len(rig.last.attempts)) == ([("a", "completed", 7)], 1)


def test_a_steer_that_is_rejected_has_no_successor():
    rig = Rig(budget={"usd": 9, "per": "day"})
    with talk(rig, [created("r1")], [error(400, "input"), ended("r1", 7)], [created("r2"), ended("r2", 9)]) as say:
        say(CREATE, 1, "a")
        say({"type": "response.steer", "previous_response_id": "r1", "input": []}, 2)
        assert rig.client.budgets.get("defaults").held == 0
        say(CREATE, 2, "b")
    assert bills(rig) == [("a", "completed", 7), ("b", "completed", 9)]


@pytest.mark.parametrize("late", [[], [ended("r1", 3, "failed")]])
def test_an_error_midway_ends_its_call_and_no_other(late):
    rig = Rig(budget={"usd": 9, "per": "day"})
    with talk(rig, [created("r1"), error(500, sequence_number=1), *late], [created("r2"), ended("r2", 9)]) as say:
        say(CREATE, 2, "a")
        assert (rig.last.outcome, rig.client.budgets.get("defaults").held) == ("failed", 0)
        say(CREATE, 2 + len(late), "b")
    assert bills(rig)[1:] == [("b", "completed", 9)]


def test_a_call_that_is_turned_away_behind_another_leaves_that_one_running():
    rig = Rig()
    with talk(rig, [created("r1")], [error(429), ended("r1", 7)]) as say:
        say(CREATE, 1, "a")
        say(CREATE, 2, "b")
    assert [(tenant, outcome) for tenant, outcome, _ in bills(rig)] == [("b", "failed"), ("a", "completed")]
