"""A loop on the SDK alone, in the two ways that applications commonly store history.

By default it keeps only text and tool calls. With the argument `normalize`, it also keeps reasoning, in one form for
every server: text as `reasoning_content`, and a reasoning item as its id.
"""

import re
import sys

from loop_driver import CHAT_TOOLS, RESPONSES_TOOLS, run_cases, run_tool
from openai import DefaultHttpxClient, OpenAI

NORMALIZES = "normalize" in sys.argv
http_client = DefaultHttpxClient()


def fetch_message(client, case, messages):
    request = {"model": case.model, "messages": messages, "tools": CHAT_TOOLS, "extra_body": case.extra_body}
    if case.stream:
        chunks = client.chat.completions.create(**request, stream=True)
        parts = [choice.delta.to_dict() for chunk in chunks for choice in chunk.choices]
    else:
        parts = [client.chat.completions.create(**request).choices[0].message.to_dict()]
    calls = []
    for call in (call for part in parts for call in part.get("tool_calls") or ()):
        if call.get("id"):
            function = {"name": call["function"]["name"], "arguments": ""}
            calls.append({"id": call["id"], "type": "function", "function": function})
        calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    content = "".join(part.get("content") or "" for part in parts)
    reasoning = "".join(part.get("reasoning_content") or part.get("reasoning") or "" for part in parts)
    if NORMALIZES and (match := re.fullmatch(r"<think>(.*)</think>\s*(.*)", content, re.DOTALL)):
        reasoning, content = match.groups()
    optional_fields = {"tool_calls": calls, "reasoning_content": NORMALIZES and reasoning}
    return {"role": "assistant", "content": content or None} | {k: v for k, v in optional_fields.items() if v}


def run_chat_turn(client, case, history):
    history.append(message := fetch_message(client, case, history))
    for call in message.get("tool_calls", ()):
        history.append({"role": "tool", "tool_call_id": call["id"], "content": run_tool(call["function"]["arguments"])})
    return None if "tool_calls" in message else message["content"]


def run_responses_turn(client, case, history):
    result = client.responses.create(
        model=case.model, input=history, tools=RESPONSES_TOOLS, store=False, stream=case.stream
    )
    response = list(result)[-1].response if case.stream else result
    for item in response.output:
        if item.type != "reasoning":
            history.append(item.to_dict())
        elif NORMALIZES:
            history.append({"type": "reasoning", "id": item.id, "summary": []})
    for call in (item for item in response.output if item.type == "function_call"):
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": run_tool(call.arguments)})
    return response.output_text or None


async def run_loop(case):
    client, history = OpenAI(base_url=case.base_url, http_client=http_client), []
    run_turn = run_chat_turn if case.api == "chat" else run_responses_turn
    for question in case.questions:
        history.append({"role": "user", "content": question})
        answer = next(filter(None, (run_turn(client, case, history) for _ in range(10))), None)
    return answer


run_cases(run_loop)
