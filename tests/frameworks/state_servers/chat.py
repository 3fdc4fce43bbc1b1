"""Chat Completions servers. Each class is one way to issue and check reasoning state."""

import re
from dataclasses import dataclass

from tests.frameworks.state_servers.conversation import (
    FOLLOW_UP_INDEX,
    RequestError,
    build_error,
    read_text,
    split_text,
)

_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details"}
_USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 50,
    "total_tokens": 150,
    "completion_tokens_details": {"reasoning_tokens": 30},
}


@dataclass
class ChatServer:
    """OpenAI's own: it returns no reasoning, and expects no reasoning field."""

    model: str
    reads_all_turns: bool = False
    """Otherwise it reads only the tool loop, which is everything since the last user message."""
    extra_body: dict | None = None
    """What the application sends to select this behaviour."""
    api = "chat"

    def build_state(self, turn):
        return {}

    def split_state(self, turn):
        """The deltas in which a stream sends the state."""
        return [{name: part} for name, text in self.build_state(turn).items() for part in split_text(text)]

    def has_state(self, turn, message, index):
        """Whether the turn's own state is in `message`, at `index` in the request. Raises the server's error."""
        return _REASONING_FIELDS.isdisjoint(message)

    def check_message(self, message, index):
        """Raises the server's error for a field that it accepts on no turn."""

    def build_calls(self, turn):
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]

    def split_call(self, call):
        name, arguments = call["function"].values()
        return [call | {"function": {"name": name, "arguments": ""}}, {"function": {"arguments": arguments}}]

    def find_lost_turns(self, body, earlier_turns, turn):
        messages = {i: m for i, m in enumerate(body["messages"]) if m["role"] == "assistant"}
        for index, message in messages.items():
            self.check_message(message, index)
        if turn.index == FOLLOW_UP_INDEX and not self.reads_all_turns:
            return []
        indexes = {earlier: _find_message(messages, earlier) for earlier in earlier_turns}
        return [t.index for t, i in indexes.items() if i is None or not self.has_state(t, messages[i], i)]

    def build_response(self, turn):
        state = self.build_state(turn)
        message = {"role": "assistant", **state, "content": state.get("content", "") + turn.text or None}
        if turn.calls:
            message["tool_calls"] = self.build_calls(turn)
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if turn.calls else "stop"}
        envelope = {"id": turn.create_id("chatcmpl-"), "object": "chat.completion", "created": 1, "model": self.model}
        return envelope | {"choices": [choice], "usage": _USAGE}

    def build_events(self, turn, body):
        response = self.build_response(turn)
        deltas = [{"role": "assistant"}, *self.split_state(turn), *({"content": p} for p in split_text(turn.text))]
        for index, call in enumerate(self.build_calls(turn)):
            deltas += [{"tool_calls": [{"index": index, **part}]} for part in self.split_call(call)]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": response["choices"][0]["finish_reason"]})
        chunk = response | {"object": "chat.completion.chunk", "choices": []}
        events = [chunk | {"choices": [choice], "usage": None} for choice in choices]
        return [*events, chunk] if (body.get("stream_options") or {}).get("include_usage") else events


def _find_message(messages, turn):
    for index, message in messages.items():
        call_ids = [call["id"] for call in message.get("tool_calls") or ()]
        if turn.calls[0].id in call_ids if turn.calls else turn.text in read_text(message):
            return index
    return None


@dataclass
class TextServer(ChatServer):
    """Returns text in `field`, reads no other field, and degrades silently without it."""

    field: str = "reasoning_content"

    def build_state(self, turn):
        return {self.field: turn.reasoning}

    def has_state(self, turn, message, index):
        return message.get(self.field) == turn.reasoning


class DeepSeek(TextServer):
    def has_state(self, turn, message, index):
        if message.get("reasoning_content") is None:
            message = "The `reasoning_content` in the thinking mode must be passed back to the API."
            raise build_error(message, code="invalid_request_error")
        return super().has_state(turn, message, index)


class Kimi(TextServer):
    def has_state(self, turn, message, index):
        if turn.calls and not message.get("reasoning_content"):
            text = (
                f"thinking is enabled but reasoning_content is missing in assistant tool call message at index {index}"
            )
            raise build_error(text)
        return super().has_state(turn, message, index)


@dataclass
class RejectingServer(TextServer):
    """Returns reasoning, needs none back, and rejects `reasoning_content` on input with `error`."""

    error: str = ""

    def has_state(self, turn, message, index):
        return True

    def check_message(self, message, index):
        if "reasoning_content" in message:
            raise build_error(self.error.format(index=index))


class ThinkTagServer(ChatServer):
    def build_state(self, turn):
        return {"content": f"<think>\n{turn.reasoning}\n</think>\n\n"}

    def has_state(self, turn, message, index):
        blocks = re.findall(r"<think>(.*?)</think>", read_text(message), re.DOTALL)
        return [block.strip() for block in blocks] == [turn.reasoning]


class Gemini(ChatServer):
    PLACEHOLDERS = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")

    def build_calls(self, turn):
        calls = super().build_calls(turn)
        for call in calls[:1]:
            call["extra_content"] = {"google": {"thought_signature": turn.create_id("CiQB")}}
        return calls

    def split_call(self, call):
        return [call]

    def has_state(self, turn, message, index):
        signature = message["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
        if signature not in (turn.create_id("CiQB"), *self.PLACEHOLDERS):
            missing = "Function call is missing a thought_signature in functionCall parts."
            text = "Corrupted thought signature." if signature else missing
            raise RequestError([{"error": {"code": 400, "message": text, "status": "INVALID_ARGUMENT"}}])
        return signature not in self.PLACEHOLDERS


class DetailsServer(ChatServer):
    """MiniMax M2 with `reasoning_split`."""

    def build_details(self, turn):
        return [{"type": "reasoning.text", "text": turn.reasoning, "format": "MiniMax-response-v1", "index": 0}]

    def build_state(self, turn):
        return {"reasoning_details": self.build_details(turn)}

    def split_state(self, turn):
        return [{"reasoning_details": [self.build_details(turn)[0] | {"text": p}]} for p in split_text(turn.reasoning)]

    def has_state(self, turn, message, index):
        return "".join(detail.get("text") or "" for detail in message.get("reasoning_details") or ()) == turn.reasoning


@dataclass
class OpenRouter(ChatServer):
    """Anthropic behind OpenRouter. Only `reasoning_details` holds the signature."""

    rejects_missing_state: bool = False

    def build_state(self, turn):
        common = {"format": "anthropic-claude-v1"}
        text = {"type": "reasoning.text", "text": turn.reasoning, "signature": turn.create_id("EqQB"), "index": 0}
        redacted = {"type": "reasoning.encrypted", "data": turn.create_id("EmwK"), "index": 1}
        return {"reasoning": turn.reasoning, "reasoning_details": [text | common, redacted | common]}

    def split_state(self, turn):
        text, redacted = self.build_state(turn)["reasoning_details"]
        unsigned = {name: value for name, value in text.items() if name != "signature"}
        deltas = [{"reasoning": p, "reasoning_details": [unsigned | {"text": p}]} for p in split_text(turn.reasoning)]
        return [*deltas, {"reasoning_details": [text | {"text": ""}]}, {"reasoning_details": [redacted]}]

    def has_state(self, turn, message, index):
        details = message.get("reasoning_details")
        if details and _list_blocks(details) != _list_blocks(self.build_state(turn)["reasoning_details"]):
            raise _build_provider_error(f"messages.{index}.content.0: Invalid `signature` in `thinking` block")
        if not details and self.rejects_missing_state:
            expected = "Expected `thinking` or `redacted_thinking`, but found `tool_use`."
            raise _build_provider_error(f"messages.{index}.content.0.type: {expected}")
        return bool(details)


def _list_blocks(details):
    return [[detail.get(name) or None for name in ("type", "text", "signature", "data")] for detail in details]


def _build_provider_error(message):
    raw = f'{{"type":"error","error":{{"type":"invalid_request_error","message":"{message}"}}}}'
    metadata = {"raw": raw, "provider_name": "Anthropic"}
    return RequestError({"error": {"message": "Provider returned error", "code": 400, "metadata": metadata}})
