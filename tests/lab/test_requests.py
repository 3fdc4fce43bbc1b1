"""Full requests, tools, schemas and choices."""

import json
import tomllib

import pytest
from openai import OpenAI

from reasoning_guard import GuardedClient, lab
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.testing import StandIn, Turn
from tests.lab.helpers import PRICES, create_experiment

FUNCTION = {"name": "refund", "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}}}


def chat(text, picture):
    parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": picture}}]
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": parts}]
    return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}


def responses(text, picture):
    parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": picture}]
    return {
        "instructions": "Help.",
        "input": [{"role": "user", "content": parts}],
        "tools": [{"type": "function", **FUNCTION}],
    }


def write(tmp_path, *rows):
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "q.jsonl"


@pytest.mark.parametrize(
    ("written", "setting"),
    [
        (chat, {"model": "o3", "reasoning_effort": "high", "max_tokens": 50}),
        (responses, {"model": "o3", "reasoning": {"effort": "high"}, "max_output_tokens": 50}),
    ],
)
def test_whole_requests_are_sent_as_written_and_their_calls_are_scored(tmp_path, written, setting):
    requests = [written("Refund this.", f"data:image/png;base64,AAA{letter}") for letter in "ABC"]
    requests.append(written("Hello", "data:image/png;base64,AAAA"))
    known = ["refund", {"name": "refund", "arguments": {"order": 7}}, {"arguments": {"order": 8}}, "no tool"]
    batch_line = {"custom_id": "1", "method": "POST", "url": "/v1/any", "body": requests[0] | setting}
    rows = [batch_line, *(request | setting | {"id": 5} for request in requests[1:])]
    path = write(tmp_path, *(row | {"answer": answer} for row, answer in zip(rows, known, strict=True)))

    def script(request):
        if "Hello" in str(request.body):
            return Turn(text="Hello to you too, and how may I be of help today?", thinking=9)
        return Turn(tool_call=("refund", '{"order": 7}'), thinking=9)

    run, model = create_experiment(tmp_path / "run", path, script, ["own:low@200"])
    run.run()

    assert {(request.model, request.effort, request.cap) for request in model.requests} == {("own", "low", 200)}
    assert all(any(own.items() <= sent.body.items() for sent in model.requests) for own in requests)
    assert not any({"answer", "id", "max_tokens"} & sent.body.keys() for sent in model.requests)
    assert [question.success[0].value for question in lab.analyse(run.directory).questions] == [1, 1, 0, 1]
    assert create_experiment(run.directory, path, script, ["own:low@200"])[0].estimate()[0].calls == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "a", "tools": [{"type": "mcp"}]}, "line 1: .* would run 'mcp'"),
        ({"input": "a", "conversation": "c"}, "line 1: a request cannot set conversation"),
        ({"messages": "a"}, "line 1: a request needs a list of messages"),
        ({"messages": [{"role": "assistant", "content": "1"}]}, "ends with the assistant's own response"),
    ],
)
def test_a_request_that_cannot_be_repeated_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(lab.LabError, match=message):
        lab.read_questions(write(tmp_path, row | {"answer": 1}))


def test_a_run_has_one_api(tmp_path):
    path = write(tmp_path, {"input": "a", "answer": 1}, chat("a", "b") | {"answer": 1})
    with pytest.raises(lab.LabError, match="one API"):
        create_experiment(tmp_path / "run", path, Turn())


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_records_under_a_schema_are_scored_by_field_and_an_ignored_field_does_not_vote(tmp_path, api):
    schema = {"type": "object", "properties": {"total": {"type": "number"}}}
    questions = [lab.Question(str(n), {"total": n, "vendor": {"name": "Acme"}}) for n in range(4)]
    reasons = iter(f"it was on line {n} of the page" for n in range(99))

    def script(request):
        record = {"total": min(int(request.prompt), 2), "vendor": {"name": "Acme"}, "reason": next(reasons)}
        return Turn(text=json.dumps(record), thinking=9)

    run, model = create_experiment(tmp_path, questions, script, api=api, schema=schema, repeats=3, ignore=["reason"])
    run.run(concurrency=1)
    analysis = lab.analyse(tmp_path)

    assert json.dumps(schema) in json.dumps(model.requests[0].body)
    assert analysis.settings[0].accuracy.value == 0.75
    assert [(part.name, part.accuracy[0].value) for part in analysis.fields] == [("total", 0.75), ("vendor.name", 1)]
    assert (analysis.agreement[0].agree, analysis.agreement[0].automated.value) == (3, 1)


def test_a_block_with_choices_votes_as_simulated_after_an_unclear_first_response(tmp_path):
    texts = ["I could not say which of the teams should have it, sorry.", "Answer: Billing.", "**billing**"]
    turns = [Turn(text=text, thinking=9, visible_tokens=1) for text in texts]
    run, _ = create_experiment(
        tmp_path, [lab.Question("a", "billing")], turns, choices=["billing", "shipping"], repeats=3
    )
    run.run(concurrency=1)
    vote = Strategy(lab.Setting("own", cap=200), 3, 2)
    assert lab.analyse(tmp_path).stats[vote].accuracy.tolist() == [1]

    policy = tomllib.loads(vote.format_block("task", choices=run.task.choices)) | PRICES
    model = StandIn(turns)
    client = GuardedClient(OpenAI(**model.options()), policy=policy, store="memory://").route("task")
    assert client.responses.create(model="own", input="a").output_text in texts[1:]
    assert model.bill.calls == 3
