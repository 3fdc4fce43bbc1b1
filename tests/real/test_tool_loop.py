"""A tool loop on llama.cpp's server, in an application that drops `reasoning_content`."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from reasoning_guard import GuardedClient
from tests.real.conftest import _find_program, _get_file, _get_thread_count, _run_server
from tests.servers import free_port

TEMPLATE_PATH = Path(__file__).with_name("smollm3_tools.jinja")
QUESTION = "Which port does the server use? Start by reading README.txt."
FILES = {"README.txt": "The port is set in net.cfg. Read that file next.", "net.cfg": "The server uses port 7431."}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": PARAMETERS}}]
MAX_REASONING_TOKENS = 100
MAX_TURNS = 4


@pytest.fixture
def llama_url(tmp_path_factory):
    """A server for each test: a prompt cached by an earlier test changes the output, even at temperature 0."""
    port = free_port()
    command = [_find_program("LLAMA_SERVER", "llama-server"), "--model", _get_file("GGUF"), "--alias", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--jinja", "--cache-ram", "0"]
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", _get_thread_count()]
    command += ["--chat-template-file", str(TEMPLATE_PATH)]
    with _run_server(command, port, tmp_path_factory.mktemp("llama")) as url:
        yield url


def get_path(call):
    return json.loads(call.function.arguments)["path"]


def run_tool_loop(bare, *, is_streamed, preserve_reasoning):
    """Return each turn's message and report."""
    rules = {"max_reasoning_tokens": MAX_REASONING_TOKENS, "preserve_reasoning": preserve_reasoning}
    policy, reports = {"defaults": rules, "hosts": {str(bare.base_url): {"like": "llama.cpp"}}}, []
    completions = GuardedClient(bare, policy=policy, store="memory://", on_call=reports.append).chat.completions
    options = {"model": "local", "tools": TOOLS, "temperature": 0, "max_tokens": 300}
    history, messages = [{"role": "user", "content": QUESTION}], []
    for _ in range(MAX_TURNS):
        if is_streamed:
            with completions.stream(messages=history, **options) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = completions.create(messages=history, **options).choices[0].message
        messages.append(message)
        print(f"\n{reports[-1].usage}")
        if not message.tool_calls:
            break
        [call] = message.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        path = get_path(call)
        result = f"read_file succeeded. The content of {path} is:\n{FILES[path]}"
        calls = [{"id": call.id, "type": "function", "function": function}]
        history.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return messages, reports


def count_reused_output(reports):
    """For each turn after the first, return the cached tokens beyond the previous turn's prompt."""
    return [later.usage.cached_tokens - earlier.usage.input_tokens for earlier, later in pairwise(reports)]


@pytest.mark.parametrize("is_streamed", [False, True], ids=["plain", "streamed"])
def test_a_tool_loop_is_answered_with_its_reasoning_restored(bare, is_streamed):
    (*tool_turns, answer), reports = run_tool_loop(bare, is_streamed=is_streamed, preserve_reasoning=True)

    assert [get_path(message.tool_calls[0]) for message in tool_turns] == ["README.txt", "net.cfg"]
    assert "7431" in answer.content
    restored_counts = [[each.after for each in call.changes if each.cause == "reasoning_restored"] for call in reports]
    assert restored_counts == [[], [1], [2]]
    # The cache holds the reasoning as it was generated, so a hit there shows that the model read the same tokens.
    assert all(token_count > MAX_REASONING_TOKENS / 2 for token_count in count_reused_output(reports))


def test_a_tool_loop_without_its_reasoning_reuses_no_output(bare):
    _, reports = run_tool_loop(bare, is_streamed=False, preserve_reasoning=False)

    assert max(count_reused_output(reports)) <= 0
