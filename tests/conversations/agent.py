"""A server that calls a tool and issues reasoning state, and an application that drops that state."""

import json
import re
from itertools import count

import httpx2

from reasoning_guard import GuardedClient

URL = "http://127.0.0.1:9/v1"
TOOL = {"name": "read", "parameters": {"type": "object"}}
TOOLS = {"chat": [{"type": "function", "function": TOOL}], "responses": [{"type": "function", **TOOL}]}
ARGUMENTS = '{"path": "é", "line": 1}'


class StateServer:
    """`find_error` gets each body, and may return a status and a message. `issued` has each response's state."""

    def __init__(self, find_error=lambda body: None, *, call_id=None, field="reasoning_content"):
        self.find_error, self.call_id, self.field = find_error, call_id, field
        self.bodies, self.issued, self.keys, self.reports, self._serials = [], [], [], [], count()
        self.arguments, self.calls_tool = ARGUMENTS, True

    def create_client(self, url=URL, **options):
        options = {"api_key": "k", "store": "memory://", "on_call": self.reports.append, "max_retries": 0, **options}
        return GuardedClient(base_url=url, http_client=httpx2.Client(transport=httpx2.MockTransport(self)), **options)

    @property
    def causes(self):
        return [change.cause for change in self.reports[-1].changes if change.cause != "unknown_model"]

    def __call__(self, request):
        self.bodies.append(body := json.loads(request.content))
        self.keys.append(request.headers.get("authorization"))
        if error := self.find_error(body):
            return httpx2.Response(error[0], json={"error": {"message": error[1]}})
        serial = next(self._serials)
        self.issued.append(state := f"state-{serial}")
        call_id = f"call_{serial}" if self.call_id is None else self.call_id
        build = self._build_chat if "messages" in body else self._build_responses
        whole, events = build(body, serial, state, call_id)
        if not body.get("stream"):
            return httpx2.Response(200, json=whole)
        return httpx2.Response(200, content=(f"data: {json.dumps(event)}\n\n".encode() for event in events))

    def _build_chat(self, body, serial, state, call_id):
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": self.arguments}}
        message, deltas = {"role": "assistant", "content": None if self.calls_tool else "Done."}, []
        if self.field == "extra_content":
            call["extra_content"] = {"google": {"thought_signature": state}}
        elif self.field == "content":
            message["content"] = f"<think>\n{state}\n</think>\n\n{message['content'] or ''}"
        elif self.field == "reasoning_details":
            block = {"type": "reasoning.text", "index": 0}
            message[self.field] = [{**block, "text": state, "signature": "signed"}]
            parts = [{"text": state[:3]}, {"text": state[3:]}, {"signature": "signed"}]
            deltas = [{self.field: [block | part]} for part in parts]
        else:
            message[self.field], deltas = state, [{self.field: state[:3]}, {self.field: state[3:]}]
        deltas.append({"content": message["content"]})
        if self.calls_tool:
            message["tool_calls"] = [call]
            first = {**call, "index": 0, "function": {"name": "read", "arguments": self.arguments[:5]}}
            deltas += [
                {"tool_calls": [each]} for each in (first, {"index": 0, "function": {"arguments": self.arguments[5:]}})
            ]
        top = {"id": f"chat_{serial}", "model": body["model"]}
        ending = {"index": 0, "finish_reason": "tool_calls" if self.calls_tool else "stop"}
        usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 20}}
        events = [{**top, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events.append({**top, "choices": [{**ending, "delta": {}}], **usage})
        return {**top, "choices": [{**ending, "message": message}], **usage}, events

    def _build_responses(self, body, serial, state, call_id):
        reasoning = {"id": f"rs_{serial}", "type": "reasoning", "summary": [], "encrypted_content": state}
        output = [reasoning]
        if self.field == "preamble" or not self.calls_tool:
            part = {"type": "output_text", "text": "Done.", "annotations": []}
            output.append({"id": f"msg_{serial}", "type": "message", "role": "assistant", "content": [part]})
        if self.calls_tool:
            call = {"call_id": call_id, "name": "read", "arguments": self.arguments}
            output.append({"id": f"fc_{serial}", "type": "function_call", **call})
        usage = {"input_tokens": 10, "output_tokens": 20}
        whole = {
            "id": f"resp_{serial}",
            "model": body["model"],
            "status": "completed",
            "output": output,
            "usage": usage,
        }
        events = [{"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}}]
        events += [{"type": "response.output_item.done", "item": item} for item in output]
        events.append(
            {
                "type": "response.completed",
                "response": whole | {"output": [{**reasoning, "encrypted_content": None}, *output[1:]]},
            }
        )
        return whole, events


class Agent:
    """Keeps nothing of a response but its tool call's id, and writes the arguments in its own way."""

    def __init__(self, client, api="chat", prompt="Hi", **request):
        self.client, self.api, self.history = client, api, [{"role": "user", "content": prompt}]
        self.request = {"model": "local", "tools": TOOLS[api], **request}

    def send_history(self, **changes):
        request = {name: value for name, value in (self.request | changes).items() if value is not None}
        if self.api == "chat":
            return self.client.chat.completions.create(messages=self.history, **request)
        return self.client.responses.create(input=self.history, **request)

    def run_turn(self, arguments=ARGUMENTS, **changes):
        self.response = self.send_history(**changes)  # held, so that a stream stays open
        call_id = _read_call_id(self.response)
        function = {"name": "read", "arguments": json.dumps(json.loads(arguments), sort_keys=True, indent=1)}
        if call_id is None:
            self.history += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More"}]
        elif self.api == "chat":
            call = {"id": call_id or "generated", "type": "function", "function": function}
            self.history += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": "1"},
            ]
        else:
            self.history += [{"type": "function_call", "call_id": call_id, **function}]
            self.history += [{"type": "function_call_output", "call_id": call_id, "output": "1"}]


def list_states(body):
    return re.findall(r"state-\d+", json.dumps(body))


def _read_call_id(response):
    """A stream is read no further than its usage, as by a loop that breaks there."""
    events = []
    for event in [response] if hasattr(response, "to_dict") else response:
        events.append(data := event.to_dict())
        if data.get("usage") or data.get("type") == "response.completed":
            break
    items = [item for data in events for item in data.get("response", data).get("output", ())]
    messages = [choice.get("message") or choice["delta"] for data in events for choice in data.get("choices", ())]
    ids = [item.get("call_id") for item in items] + [
        call.get("id") for each in messages for call in each.get("tool_calls", ())
    ]
    return next((call_id for call_id in ids if call_id is not None), None)
