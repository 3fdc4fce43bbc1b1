"""A retried response's `usage` has the input once, and the output and stated cost of every attempt."""

import pytest

from reasoning_guard import TruncatedError
from reasoning_guard.testing import Turn
from tests.call.dialect_server import ASK, OPENROUTER, Server, build_chunks, build_completion
from tests.rig import APIS, Rig


def read_usage(rig, api, stream):
    options = {"stream_options": {"include_usage": True}} if stream and api == "chat" else {}
    result = rig.ask(api, cap=2000, stream=stream, **options)
    return getattr(last := list(result)[-1], "response", last).usage if stream else result.usage


def list_counts(usage):
    counts = {name.replace("prompt", "input").replace("completion", "output"): value for name, value in usage}
    reasoning_tokens = counts["output_tokens_details"].reasoning_tokens
    return [counts["input_tokens"], counts["output_tokens"], reasoning_tokens, counts["total_tokens"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_the_output_of_a_truncated_attempt_is_counted(api, stream):
    rig = Rig([Turn(thinking=40_000), Turn(thinking=1000, visible_tokens=10)])
    counts, input_tokens = list_counts(read_usage(rig, api, stream)), rig.last.attempts[0].usage.input_tokens
    assert counts == [input_tokens, 3010, 3000, input_tokens + 3010]


@pytest.mark.parametrize(("method", "stream"), [("create", False), ("create", True), ("parse", False)])
@pytest.mark.parametrize("api", APIS)
def test_the_response_of_a_truncated_error_counts_every_attempt(api, method, stream):
    rig = Rig(Turn(thinking=10**6))
    with pytest.raises(TruncatedError) as caught:
        list(rig.ask(api, cap=2000, method=method, **({"stream": True} if stream else {})))
    responses = caught.value.response, getattr(caught.value, "completion", caught.value.response)
    assert {list_counts(response.usage)[1] for response in responses} == {rig.model.bill.output_tokens}
    assert len(rig.caps) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_stated_cost_covers_every_attempt(stream):
    responses = [
        build_completion("", "length", output_tokens=100, usage={"cost": 0.25}, message={"reasoning": "Hm."}),
        build_completion(usage={"cost": 0.5}),
    ]
    if stream:
        choices = [(each["choices"][0], each["usage"]) for each in responses]
        responses = [
            build_chunks(each["message"], finish=each["finish_reason"], usage=usage) for each, usage in choices
        ]
    result = Server(*responses, url=OPENROUTER).client.chat.completions.create(
        model="m", messages=ASK, max_tokens=100, stream=stream
    )
    usage = (list(result)[-1] if stream else result).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cost) == (1000, 130, 0.75)
