"""The conversation that every mock follows: five turns with tools, then one follow-up question."""

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple

ANSWER_INDEX, FOLLOW_UP_INDEX = 4, 5
FOLLOW_UP = "And in one word?"
ANSWERS = {ANSWER_INDEX: "The report has five pages.", FOLLOW_UP_INDEX: "Five."}
_PAGES = {0: [1], 1: [2, 3], 2: [4], 3: [5]}


class RequestError(Exception):
    def __init__(self, body, status=400):
        self.body, self.status = body, status


def build_error(message, status=400, **fields):
    return RequestError(
        {"error": {"message": message, "type": "invalid_request_error", "code": None, **fields}}, status
    )


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    """One response. Its ids and state differ from those of every other turn and conversation."""

    question: str
    index: int
    tool_name: str
    is_tool_forced: bool

    def create_id(self, prefix):
        return prefix + hashlib.sha256(f"{prefix} {self.question} {self.index}".encode()).hexdigest()[:24]

    @property
    def reasoning(self):
        return f"Step {self.index + 1}: I note {self.create_id('fact-')}.\nThen I continue."

    @property
    def calls(self):
        pages = [self.index + 1] if self.is_tool_forced else _PAGES.get(self.index, [])
        return [ToolCall(self.create_id(f"call_{n}"), self.tool_name, json.dumps({"page": n})) for n in pages]

    @property
    def text(self):
        return "" if self.calls else ANSWERS[self.index]


def list_turns(body):
    """Return the turns before this request, and the turn that answers it."""
    messages = body.get("messages") or body["input"]
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    questions = [read_text(message) for message in messages if message.get("role") == "user"]
    tool = body["tools"][0]
    is_tool_forced = isinstance(body.get("tool_choice"), dict)
    turns = [Turn(questions[0], index, tool.get("function", tool)["name"], is_tool_forced) for index in range(6)]
    answered_ids = {m.get("tool_call_id") for m in messages} | {m.get("call_id") for m in messages if "output" in m}
    index = next(turn.index for turn in turns if not (turn.calls and {call.id for call in turn.calls} <= answered_ids))
    if index == ANSWER_INDEX and FOLLOW_UP in questions:
        index = FOLLOW_UP_INDEX
    return turns[:index], turns[index]


def read_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def split_text(text):
    return [text[start : start + 30] for start in range(0, len(text), 30)]
