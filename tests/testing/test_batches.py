import json

import openai
import pytest
from openai.types import Batch, FileObject

from reasoning_guard.testing import StandIn, Turn


def build_line(key, url="/v1/responses", **body):
    body = {"model": "gpt-6.2-sol", "input": str(key), **body}
    return json.dumps({"custom_id": str(key), "method": "POST", "url": url, "body": body})


def submit_batch(client, lines, endpoint="/v1/responses", **keywords):
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **keywords)


def finish_batch(client, batch):
    return [client.batches.retrieve(batch.id) for _ in range(3)][-1]


def read_results(client, file_id):
    return {row["custom_id"]: row for row in map(json.loads, client.files.content(file_id).content.splitlines())}


def test_a_file_comes_back_as_it_was_sent(connect):
    client, content = connect(StandIn()), b"\r\n--a\r\n\r\n\xff\r\n"
    file = client.files.create(file=("é.jsonl", content), purpose="batch")
    FileObject.model_validate(file.to_dict())
    assert (file.filename, file.bytes) == ("é.jsonl", len(content))
    assert client.files.content(file.id).content == content
    assert list(client.files.list()) == [client.files.retrieve(file.id)] == [file]
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)


def test_a_file_over_200_mb_is_refused(connect):
    with pytest.raises(openai.APIStatusError, match="larger"):
        connect(StandIn()).files.create(file=bytes(200 * 2**20 + 1), purpose="batch")


def test_lines_run_once_and_split_between_the_files(connect):
    model = StandIn(lambda request: Turn(thinking=10, expires=request.prompt == "late"))
    client = connect(model)
    good = [build_line(key, service_tier="flex") for key in range(10)]
    batch = submit_batch(client, [*good, build_line("late"), build_line("bad", max_output_tokens=1)])
    polls = [batch, *(client.batches.retrieve(batch.id) for _ in range(4))]
    assert [poll.status for poll in polls] == ["validating", "in_progress", "finalizing", "expired", "expired"]
    batch = Batch.model_validate(model.batches[0])
    output, errors = read_results(client, batch.output_file_id), read_results(client, batch.error_file_id)
    assert list(output) != sorted(output) == list("0123456789")
    assert output["0"]["response"]["body"]["service_tier"] == "default"
    assert (errors["bad"]["response"]["status_code"], errors["bad"]["error"]) == (400, None)
    assert (errors["late"]["response"], errors["late"]["error"]["code"]) == (None, "batch_expired")
    assert batch.request_counts.to_dict() == {"total": 12, "completed": 10, "failed": 2}
    assert (len(model.requests), model.bill.calls, model.bill.output_tokens) == (12, 10, batch.usage.output_tokens)


def test_a_chat_batch(connect):
    client, url = connect(StandIn()), "/v1/chat/completions"
    batch = finish_batch(client, submit_batch(client, [build_line("a", url, messages=[])], url))
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert read_results(client, batch.output_file_id)["a"]["response"]["body"]["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("second", "code"),
    [
        ("{", "invalid_json_line"),
        (build_line("a"), "duplicate_custom_id"),
        (build_line("b", "/v1/chat/completions"), "mismatched_url"),
        (build_line("b", model="other"), "mismatched_model"),
    ],
)
def test_an_invalid_line_fails_the_whole_file(connect, second, code):
    client = connect(model := StandIn())
    batch = finish_batch(client, submit_batch(client, [build_line("a"), second]))
    assert (batch.status, model.requests) == ("failed", [])
    assert [(error.code, error.line) for error in batch.errors.data] == [(code, 2)]


def test_batches_are_listed_newest_first(connect):
    client = connect(StandIn())
    for number in "012":
        submit_batch(client, [build_line("a")], metadata={"n": number})
    assert len(client.batches.list(limit=2).data) == 2
    assert [batch.metadata["n"] for batch in client.batches.list(limit=2)] == list("210")


def test_a_cancelled_batch_keeps_what_ran(connect):
    client = connect(model := StandIn())
    batch = client.batches.retrieve(submit_batch(client, [build_line("a"), build_line("b")]).id)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = finish_batch(client, batch)
    assert (batch.status, model.bill.calls, list(read_results(client, batch.output_file_id))) == ("cancelled", 1, ["a"])
    assert read_results(client, batch.error_file_id)["b"]["error"]["code"] == "batch_cancelled"


@pytest.mark.parametrize(
    ("count", "status", "calls"),
    [pytest.param(50_000, "completed", 50_000, marks=pytest.mark.integration), (50_001, "failed", 0)],
)
def test_the_limit_on_lines(count, status, calls):
    model = StandIn(keep_requests=False)
    client = openai.OpenAI(**model.options())
    assert (finish_batch(client, submit_batch(client, map(build_line, range(count)))).status, model.bill.calls) == (
        status,
        calls,
    )
