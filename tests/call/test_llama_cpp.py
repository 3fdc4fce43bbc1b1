"""What the guard infers from llama.cpp's responses, directly and behind a gateway."""

import pytest

from reasoning_guard import report
from tests.call.dialect_server import ASK, GATEWAY, Server, build_chunks, build_completion


@pytest.mark.parametrize(
    ("total_tokens", "host", "expected"),
    [(4096, {}, "truncated"), (4000, {}, "completed"), (4096, {"context_window": 8192}, "completed")],
)
def test_a_response_that_fills_the_context_is_truncated_whatever_it_claims(total_tokens, host, expected):
    message = {"type": "message", "content": [{"type": "output_text", "text": "The answer is"}]}
    usage = {"input_tokens": 3000, "output_tokens": total_tokens - 3000}
    server = Server(
        {"status": "completed", "output": [message], "usage": usage}, hosts={GATEWAY: {"like": "llama.cpp", **host}}
    )
    assert report(server.client.responses.create(model="m", input="Hi")).outcome == expected


def test_shown_text_is_not_continued_through_a_gateway_that_only_passes_on_the_servers_signs():
    usage, timings = {"prompt_tokens": 10, "completion_tokens": 100}, {"predicted_n": 100}
    server = Server(
        build_completion(timings=timings),
        build_chunks({"reasoning_content": "Hm. " * 90}, {"content": "It is"}, finish="length", usage=usage),
        build_chunks({"content": "It is 42."}, usage=usage),
    )
    server.chat()
    stream = server.client.chat.completions.create(model="m", messages=ASK, max_tokens=100, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "It is"
