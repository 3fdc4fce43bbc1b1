"""A Chat server whose responses are scripted word by word, one token each."""

import json
import re
from itertools import chain, cycle, islice
from typing import NamedTuple

import httpx2

from tests.rig import Rig

INPUT_TOKENS, LOOP_TOKENS = 100, 20_000
INPUT_USD, OUTPUT_USD = 2e-6, 10e-6


class Response(NamedTuple):
    reasoning: list[str]
    answer: str = "42"
    finish_reason: str = "stop"


def build_reasoning(word_count):
    """Return words that never repeat."""
    return [f"{number * 7919 % 100_003} " for number in range(word_count)]


_PHRASE = re.findall(r"\S+ ", "Wait, let me check the result one more time. ")
LOOP = Response(list(islice(chain(build_reasoning(20), cycle(_PHRASE)), LOOP_TOKENS)), "", "length")
ANSWER = Response(build_reasoning(49))


class ScriptedRig(Rig):
    """Gives `responses` in turn, and then repeats the last one."""

    def __init__(self, *responses, usage_log=None, **options):
        super().__init__(**options)
        self._responses = chain(responses, cycle(responses[-1:]))
        http_client = httpx2.Client(transport=httpx2.MockTransport(self._handle_request))
        self.client = self.new_client(http_client=http_client, usage_log=usage_log)

    def send_chat(self, *, route="r", model="r-old", stream=False, **request):
        result = self.ask("chat", client=self.client.route(route), model=model, stream=stream, **request)
        return list(result) if stream else result

    def _handle_request(self, request):
        body, response = json.loads(request.content), next(self._responses)
        output_tokens = len(response.reasoning) + bool(response.answer)
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": output_tokens}
        usage["completion_tokens_details"] = {"reasoning_tokens": len(response.reasoning)}
        head, end = {"id": "c", "model": body["model"]}, {"index": 0, "finish_reason": response.finish_reason}
        if not body.get("stream"):
            message = {
                "role": "assistant",
                "content": response.answer,
                "reasoning_content": "".join(response.reasoning),
            }
            return httpx2.Response(200, json={**head, "choices": [{**end, "message": message}], "usage": usage})
        deltas = [*({"reasoning_content": word} for word in response.reasoning), {"content": response.answer}]
        chunks = [{**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks += [{**head, "choices": [{**end, "delta": {}}]}, {**head, "choices": [], "usage": usage}]
        lines = (f"data: {data}\n\n".encode() for data in chain(map(json.dumps, chunks), ["[DONE]"]))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=lines)
