"""What restoring reasoning state costs: CPU on a request of 200 messages, and memory over 100,000 conversations.

    python -m benchmarks.conversations [--calls 300] [--conversations 100000]

The server is an in-process mock. The history is decoded from JSON for each call, so no string has a cached hash.
The added CPU is that of a guard over one with `preserve_reasoning = false`, so it includes encoding the restored state
as JSON. It is divided by the bare SDK's CPU on the history with its state, and without. Memory is read on Linux.
"""

import argparse
import json
import logging
import resource
import time
from itertools import count
from random import Random
from statistics import median

import httpx2
import openai

from reasoning_guard import GuardedClient, report
from tests.rig import generate_prose

TOOL = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
RESULT_WORDS, TOOL_COUNT = 100, 10


class Server:
    def __init__(self, state_words: int) -> None:
        self._serials, self._state = count(), generate_prose(state_words)

    def create_client(self, client_class: type, **options: object) -> openai.OpenAI:
        http_client = httpx2.Client(transport=httpx2.MockTransport(self.handle_request))
        return client_class(base_url="http://127.0.0.1:9/v1", api_key="k", http_client=http_client, **options)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        serial = next(self._serials)
        state, call = f"{serial} {self._state}", {"name": "read", "arguments": json.dumps({"path": f"file-{serial}"})}
        if request.url.path.endswith("responses"):
            reasoning = {"id": f"rs_{serial}", "type": "reasoning", "summary": [], "encrypted_content": state}
            output = [reasoning, {"id": f"fc_{serial}", "type": "function_call", "call_id": f"call_{serial}", **call}]
            return httpx2.Response(200, json={"id": f"resp_{serial}", "status": "completed", "output": output})
        calls = [{"id": f"call_{serial}", "type": "function", "function": call}]
        message = {"role": "assistant", "content": None, "tool_calls": calls, "reasoning_content": state}
        return httpx2.Response(200, json={"choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}]})


def send_history(client: openai.OpenAI, api: str, history: list) -> object:
    tools = [TOOL | {"name": f"tool_{index}"} for index in range(TOOL_COUNT)]
    if api == "chat":
        tools = [{"type": "function", "function": tool} for tool in tools]
        return client.chat.completions.create(model="local", messages=history, tools=tools)
    return client.responses.create(model="local", input=history, tools=[{"type": "function", **each} for each in tools])


def build_histories(client: openai.OpenAI, api: str, prompt: str, turn_count: int) -> tuple[list, list]:
    """Return a tool loop's history without its state, and with it."""
    dropped = [{"role": "user", "content": prompt}]
    whole = list(dropped)
    for turn in range(turn_count):
        data, text = send_history(client, api, dropped).to_dict(), generate_prose(RESULT_WORDS, turn)
        if api == "chat":
            message = data["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}
            whole += message, result
            dropped += {name: value for name, value in message.items() if name != "reasoning_content"}, result
        else:
            result = {"type": "function_call_output", "call_id": data["output"][1]["call_id"], "output": text}
            whole += *data["output"], result
            dropped += {name: value for name, value in data["output"][1].items() if name != "id"}, result
    return dropped, whole


def measure_cpu(api: str, state_words: int, call_count: int) -> str:
    server = Server(state_words)
    guarded, bare = server.create_client(GuardedClient), server.create_client(openai.OpenAI)
    passive = server.create_client(GuardedClient, policy={"defaults": {"preserve_reasoning": False}})
    dropped, whole = build_histories(guarded, api, "Read the files.", 100)
    changes = report(send_history(guarded, api, dropped)).changes
    assert [change.after for change in changes if change.cause == "reasoning_restored"] == [100], changes

    cases = [(bare, dropped), (passive, dropped), (guarded, dropped), (bare, whole)]
    random, rounds = Random(0), []
    for _ in range(call_count):  # the machine's speed varies, so each figure compares adjacent calls
        seconds = [0.0] * len(cases)
        for index in random.sample(range(len(cases)), len(cases)):
            client, history = cases[index][0], json.loads(json.dumps(cases[index][1]))
            started_at = time.thread_time()
            send_history(client, api, history)
            seconds[index] = time.thread_time() - started_at
        sdk_dropped, without_state, restoring, sdk_whole = seconds
        rounds.append((added := restoring - without_state, added / sdk_whole, added / sdk_dropped))
    added, of_whole, of_dropped = map(median, zip(*rounds, strict=True))
    return f"| {api} | {state_words * 4:,} | {added * 1e6:,.0f} | {of_whole:.1%} | {of_dropped:.1%} |"


def measure_memory(conversation_count: int) -> None:
    client = Server(500).create_client(GuardedClient)
    for index in range(1, conversation_count + 1):
        build_histories(client, "chat", f"Task {index}", 2)
        if index % (conversation_count // 10) == 0:
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{index:,} conversations: peak resident memory {peak_mib:.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--conversations", type=int, default=100_000)
    arguments = parser.parse_args()
    logging.disable()
    print("| API | Bytes of state per turn | Added CPU, us | Of the SDK's, with the state | Of the SDK's, without it |")
    for api in ("chat", "responses"):
        for state_words in (5, 500):
            print(measure_cpu(api, state_words, arguments.calls), flush=True)
    measure_memory(arguments.conversations)


if __name__ == "__main__":
    main()
