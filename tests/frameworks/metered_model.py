"""A Responses server that bills by its own clock. It shares no code with the guard.

A prompt holds its order: `<tenant job thinking text rounds>`. The model thinks and writes that many tokens, after that
many rounds of parallel tool calls. A stream is billed until its connection closes. An unstreamed call runs on to its
need or its cap, whether or not the caller waits.
"""

import json
import re
import select
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS_PER_SECOND = 800
INPUT_USD, OUTPUT_USD = 2e-6, 10e-6  # a token of gpt-6.2-sol
TOOL_CALLS = 3
TOKENS_PER_DELTA = 40
ORDER = re.compile(r"<(\w+) (\w+) (\d+) (\d+) (\d+)>")


def order(tenant, job, thinking, text, rounds=0):
    return f"<{tenant} {job} {thinking} {text} {rounds}>"


@dataclass
class Call:
    tenant: str
    job: str
    streams: bool
    input_tokens: int
    output_tokens: int
    started: float
    ended: float | None = None
    left_during: str | None = None

    @property
    def usd(self):
        return self.input_tokens * INPUT_USD + self.output_tokens * OUTPUT_USD


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body = json.loads(raw)
        tenant, job, *numbers = ORDER.search(raw).groups()
        thinking, text, rounds = map(int, numbers)
        tokens = min(thinking + text, body.get("max_output_tokens") or 128_000)
        call = Call(tenant, job, bool(body.get("stream")), len(raw) // 4, tokens, time.monotonic())
        self.server.calls.append(call)

        status = "completed" if tokens == thinking + text else "incomplete"
        output = [{"type": "reasoning", "id": new_id(), "summary": []}]
        if status == "completed" and raw.count('"function_call_output"') < rounds * TOOL_CALLS:
            arguments = json.dumps({"input": order(tenant, job, thinking, text)})
            tool_call = {"type": "function_call", "name": body["tools"][0]["name"], "arguments": arguments}
            output += [{**tool_call, "id": new_id(), "call_id": new_id()} for _ in range(TOOL_CALLS)]
        elif tokens > thinking:
            words = "word " * len(range(thinking, tokens, TOKENS_PER_DELTA))
            content = [{"type": "output_text", "text": words, "annotations": []}]
            output += [{"type": "message", "id": new_id(), "role": "assistant", "status": status, "content": content}]
        response = {
            "id": new_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": status,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "output": output,
            "usage": {
                "input_tokens": call.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": tokens,
                "output_tokens_details": {"reasoning_tokens": min(thinking, tokens)},
                "total_tokens": call.input_tokens + tokens,
            },
        }
        try:
            if call.streams:
                self.stream(call, response, min(thinking, tokens))
            else:
                self.generate(call, tokens)
                self.begin("application/json")
                self.wfile.write(json.dumps(response).encode())
        except ConnectionError:
            so_far = int((time.monotonic() - call.started) * TOKENS_PER_SECOND)
            call.left_during = "thinking" if so_far < thinking else "text"
            if call.streams:
                call.output_tokens = min(so_far, tokens)
        finally:
            call.ended = time.monotonic()

    def stream(self, call, response, thinking):
        self.begin("text/event-stream")
        opening = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        self.event("created", response=response | opening)
        reasoning, *messages = response["output"]
        self.event("output_item.added", output_index=0, item=reasoning)
        self.generate(call, thinking)
        self.event("output_item.done", output_index=0, item=reasoning)
        for message in messages:
            place = {"output_index": 1, "content_index": 0, "item_id": message["id"]}
            self.event("output_item.added", output_index=1, item=message | {"status": "in_progress", "content": []})
            self.event("content_part.added", **place, part=message["content"][0] | {"text": ""})
            for written in range(thinking, call.output_tokens, TOKENS_PER_DELTA):
                self.generate(call, min(written + TOKENS_PER_DELTA, call.output_tokens))
                self.event("output_text.delta", **place, delta="word ")
            self.event("output_item.done", output_index=1, item=message)
        self.event(response["status"], response=response)

    def generate(self, call, tokens):
        """Waits until the call has this many tokens. The request has been read, so a readable socket is closed."""
        seconds = call.started + tokens / TOKENS_PER_SECOND - time.monotonic()
        if select.select([self.connection], [], [], max(seconds, 0))[0]:
            raise ConnectionResetError

    def begin(self, content_type):
        self.send_response_only(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def event(self, kind, **fields):
        data = json.dumps({"type": f"response.{kind}", **fields})
        self.wfile.write(f"event: response.{kind}\ndata: {data}\n\n".encode())


def new_id():
    return uuid.uuid4().hex


class MeteredModel(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls = []

    def find(self, **fields):
        return [call for call in self.calls if fields.items() <= vars(call).items()]

    def billed(self, **fields):
        return sum(call.usd for call in self.find(**fields))


@contextmanager
def metered_model():
    with MeteredModel() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
