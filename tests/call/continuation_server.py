"""A server that writes one fixed response word by word, and answers a continuation in one of several ways."""

import json

import httpx2

from reasoning_guard import GuardedClient

URL = "http://127.0.0.1:9/v1"
PROMPT_TOKENS = 10
_OWN_NAMES = {"repeats": "reasoning_content", "adds": "reasoning"}


class ContinuationServer:
    """`behaviour` is `repeats`, `adds`, `refuses`, `ignores` (a new response, in other words) or `stops`."""

    def __init__(self, thinking, text, behaviour="repeats", *, ends_with_a_word=False):
        self.thinking, self.text = [f" t{i}" for i in range(thinking)], [f" w{i}" for i in range(text)]
        self.behaviour, self.ends_with_a_word = behaviour, ends_with_a_word
        self.field = _OWN_NAMES.get(behaviour, "reasoning_content")
        self.requests, self.generated = [], 0

    def create_client(self, kind=GuardedClient, **rules):
        host = {"like": "vllm", "continues": True, "keeps_responses": False} if self.behaviour == "adds" else {}
        policy = {"defaults": rules, "hosts": {URL: host or {"like": "llama.cpp"}}}
        transport = httpx2.MockTransport(self)
        http_client = (httpx2.Client if kind is GuardedClient else httpx2.AsyncClient)(transport=transport)
        return kind(base_url=URL, api_key="k", http_client=http_client, policy=policy, store="memory://", max_retries=0)

    def __call__(self, request):
        body = json.loads(request.content)
        self.requests.append(body)
        is_chat = "messages" in body
        sent = self._read_prefix(body["messages"] if is_chat else body["input"])
        if any(sent) and self.behaviour == "refuses":
            return httpx2.Response(400, json={"error": {"message": "The last message must be the user's."}})

        thinking, text = self.thinking, self.text
        if any(sent) and self.behaviour == "ignores":
            thinking, text, sent = [" again", *thinking], [" anew", *text], ("", "")
        elif any(sent) and self.behaviour == "stops":
            thinking = text = []
        thinking, text = [] if sent[1] else thinking[len(sent[0].split()) :], text[len(sent[1].split()) :]
        cap = body.get("max_tokens") or body.get("max_output_tokens")
        is_truncated = len(thinking) + len(text) > cap
        thinking, text = thinking[:cap], text[: max(cap - len(thinking), 0)]
        self.generated += (output := len(thinking) + len(text))
        input_tokens = PROMPT_TOKENS + len("".join(sent).split())
        if self.behaviour != "adds":
            thinking, text = (
                [prefix, *words] if prefix else words for prefix, words in zip(sent, (thinking, text), strict=True)
            )

        write = self._build_chat if is_chat else self._build_response
        response, events = write(f"id{len(self.requests)}", thinking, text, is_truncated, input_tokens, output)
        if not body.get("stream"):
            return httpx2.Response(200, json=response)
        lines = [f"data: {json.dumps(event)}\n\n".encode() for event in events] + [b"data: [DONE]\n\n"] * is_chat
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=b"".join(lines))

    def _read_prefix(self, messages):
        messages = [] if isinstance(messages, str) else messages[1:]
        if messages and "type" in messages[0]:
            items = {item["type"]: item["content"][0]["text"] for item in messages}
            return items.get("reasoning", ""), items.get("message", "")
        has_prefix = messages and messages[0]["role"] == "assistant"
        return (messages[0].get(self.field, ""), messages[0]["content"]) if has_prefix else ("", "")

    def _build_chat(self, name, thinking, text, is_truncated, input_tokens, output):
        top, finish = {"id": name, "model": "m", "created": 1}, "length" if is_truncated else "stop"
        usage = {"prompt_tokens": input_tokens, "completion_tokens": output, "total_tokens": input_tokens + output}
        message = {"role": "assistant", "content": "".join(text), self.field: "".join(thinking)}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        deltas = [{"role": "assistant"}, *({self.field: word} for word in thinking), *({"content": w} for w in text)]
        choices = [{"index": 0, "delta": delta} for delta in deltas + [{}] * (not self.ends_with_a_word)]
        choices[-1]["finish_reason"] = finish
        chunks = [{"choices": [choice]} for choice in choices] + [{"choices": [], "usage": usage}]
        events = [{**top, "object": "chat.completion.chunk", **chunk} for chunk in chunks]
        return {**top, "object": "chat.completion", "choices": [choice], "usage": usage}, events

    def _build_response(self, name, thinking, text, is_truncated, input_tokens, output):
        response = {"id": name, "object": "response", "model": "m", "status": "in_progress", "output": []}
        events, items = [{"type": "response.created", "response": response}], []
        for kind, part_kind, words in (("reasoning", "reasoning_text", thinking), ("message", "output_text", text)):
            if not words:
                continue
            part = {"type": part_kind, "text": "".join(words), "annotations": []}
            item = {"id": f"{kind}_{name}", "type": kind, "role": "assistant", "summary": [], "content": [part]}
            position = {"output_index": len(items), "item_id": item["id"], "content_index": 0}
            steps = [
                ("output_item.added", {"output_index": len(items), "item": {**item, "content": []}}),
                ("content_part.added", {**position, "part": {**part, "text": ""}}),
                *((f"{part_kind}.delta", {**position, "delta": word, "logprobs": []}) for word in words),
                (f"{part_kind}.done", {**position, "text": part["text"], "logprobs": []}),
                ("content_part.done", {**position, "part": part}),
                ("output_item.done", {"output_index": len(items), "item": item}),
            ]
            events += [{"type": f"response.{step}", **fields} for step, fields in steps]
            items.append(item)
        status = "incomplete" if is_truncated else "completed"
        usage = {"input_tokens": input_tokens, "output_tokens": output, "total_tokens": input_tokens + output}
        response = {**response, "status": status, "output": items, "usage": usage}
        events.append({"type": f"response.{status}", "response": response})
        return response, [{**event, "sequence_number": number} for number, event in enumerate(events)]
