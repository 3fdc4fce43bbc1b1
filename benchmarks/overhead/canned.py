"""Records the stand-in's replies, for a mock transport to give."""

import json

import openai

from benchmarks.overhead.calls import VOTE_SAMPLES, request_for
from reasoning_guard.testing import StandIn, Turn

LONG_STREAM_WORDS = 500


def texts_for(case):
    if case == "field vote":
        return [json.dumps(_invoice(sample)) for sample in range(VOTE_SAMPLES)]
    if "vote" in case:  # each has its own id, or they would count as cached copies
        return ['{"answer": 42}'] * VOTE_SAMPLES
    return ["word " * LONG_STREAM_WORDS if case.startswith("long") else '{"answer": 42}']


def _invoice(sample):
    """Each sample slips in a field of its own and words its note its own way, so no two are the same."""
    fields = {f"field_{number}": number + (number == sample) for number in range(10)}
    items = [{"sku": f"A-{number}", "quantity": number} for number in range(3)]
    return {**fields, "items": items, "note": f"Read from page {sample} of the scan."}


def stand_in(case):
    # A socket's replies are live, so they must fit the bare SDK's cap too.
    tokens = {"thinking": 150, "visible_tokens": 40} if "socket" in case else {"thinking": 1000}
    return StandIn([Turn(text=text, **tokens) for text in texts_for(case)], keep_requests=False)


def canned(api, case):
    """Each reply is a body, or a list of events."""
    client = openai.OpenAI(**stand_in(case).options())
    resource = client.responses if api == "responses" else client.chat.completions
    request = {key: value for key, value in request_for(api, large=False).items() if "tokens" not in key}
    if "stream" in case or case == "helper":
        request |= {"stream": True} | ({"stream_options": {"include_usage": True}} if api == "chat" else {})

    def reply():
        with resource.with_streaming_response.create(**request) as raw:
            body = raw.text()
        return [f"{event}\n\n" for event in body.split("\n\n") if event] if "stream" in request else body

    return [reply() for _ in texts_for(case)]
