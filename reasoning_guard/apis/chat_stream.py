"""Parses a Chat Completions stream, and splices a later attempt into it."""

import re
from collections.abc import Sequence
from functools import cache

from reasoning_guard.apis.base import EVERY_EVENT, Deltas, Shown, Splice, compile_string_pattern
from reasoning_guard.apis.chat import has_any_value, replace_message_output
from reasoning_guard.apis.continuation import ContinuationPrefix, OutputMerger, PartialOutput
from reasoning_guard.apis.dialect import UNFINISHED, Dialect
from reasoning_guard.apis.thinking import MarkedText, split_message
from reasoning_guard.apis.wire import Json, as_object, as_objects

_ENDS = rb'reason":\s*"[^"]|tokens"'
_CALLS = rb'calls?":\s*(?:\[\s*)?\{'
_TEXT = rb'"(?:(?:content|refusal)":\s*(?:"[^"]|\[)|audio":\s*\{)'
# A search is quick when every match starts with one rare character, as these two do.
_AFTER_CALL = re.compile(b"_(?:%b)" % _ENDS)
_AFTER_TEXT = re.compile(b"_(?:%b|%b)" % (_ENDS, _CALLS))
_WHILE_THINKING = re.compile(b"%b|%b" % (_AFTER_TEXT.pattern, _TEXT))
_NOT_THINKING = ("role", "content", "audio", "function_call")
_THINKING = "reasoning_content"
_find_text, _find_arguments = compile_string_pattern("content").findall, compile_string_pattern("arguments").findall
_compile_thinking_pattern = cache(compile_string_pattern)


class ChatStreamParser:
    """Unless it may be continued, only the start of each choice is kept, which shows whether it is empty."""

    def __init__(self, body: Json, dialect: Dialect, *, may_be_spliced: bool) -> None:
        self.event_filter = EVERY_EVENT
        self.shown: Shown = "nothing"
        self.has_shown_thinking = self.has_visible_token = self.has_ended = False
        self.may_be_unusable = self.must_wait = self.can_be_continued = False
        self.is_finishing = self.has_usage = self._is_done = False
        self.repaired_event: Json | None = None
        self._thinking_fields: Sequence[str] = dialect.host.thinking_fields
        self._dialect, self._keeps_text = dialect, may_be_spliced and dialect.host.continues
        self._top: Json = {}
        self._choices: dict[object, Json] = {}
        self._marked: dict[object, MarkedText] = {}
        self._usages: list[Json] = []
        self._pieces: list[PartialOutput] = []
        self._closing_piece = PartialOutput()

    def parse_event(self, event: Json) -> bool:
        self._top |= {key: value for key, value in event.items() if value}
        choices = as_objects(event.get("choices"))
        for choice in choices:
            index = choice.get("index", 0)
            kept = self._choices.setdefault(index, _create_choice(index))
            piece = self._record_delta(as_object(choice.get("delta")), kept)
            if reason := choice.get("finish_reason"):
                kept["finish_reason"], self._closing_piece = reason, piece

        endings = [self._dialect.classify_ending(choice["finish_reason"]) for choice in self._choices.values()]
        is_truncated = endings == ["length"] and 0 in self._choices
        if event.get("error"):
            self.has_ended = True
            if not is_truncated:  # OpenRouter follows a truncation with an error about it
                self._choices[0] = {"index": 0, "finish_reason": "error", "message": {}}
        ends_empty = len(endings) == 1 and endings != ["pending"] and 0 in self._choices and not self.has_visible_token
        self.may_be_unusable = self.must_wait = self.has_ended or is_truncated or ends_empty
        self.can_be_continued = is_truncated and self._keeps_text and not self._has_more_than_text()
        self.is_finishing = bool(endings) and "pending" not in endings
        if self.is_finishing:
            self.event_filter = EVERY_EVENT
            self.has_usage = self.has_usage or bool(event.get("usage"))
        holds_only_usage = not choices and bool(event.get("usage"))
        if holds_only_usage:
            self._usages.append(event["usage"])
        return holds_only_usage

    def record_done(self) -> None:
        self._is_done = True
        self.may_be_unusable |= not self.has_visible_token

    def extract_deltas(self, lines: bytes) -> Deltas:
        thinking = b""
        for field in self._thinking_fields:
            if field.encode() in lines and (thinking := b"".join(_compile_thinking_pattern(field).findall(lines))):
                self._thinking_fields = [field]  # some servers send the same thinking under two names
                break
        arguments = b"".join(_find_arguments(lines)) if b"arguments" in lines else b""
        return Deltas(thinking, b"".join(_find_text(lines)), arguments)

    def build_closing_event(self, written: PartialOutput, *, is_finished: bool) -> Json:
        identity = {name: self._top.get(name) for name in ("id", "object", "created", "model")}
        return {
            **identity,
            "choices": [{"index": 0, "delta": {}, "finish_reason": "stop" if is_finished else "length"}],
        }

    def build_response(self) -> Json:
        choices = list(self._choices.values()) or [_create_choice(0)]
        if self._is_done or len(self._usages) >= len(choices):  # it has ended, though some servers give no reason
            choices = [{**c, "finish_reason": None} if c["finish_reason"] == UNFINISHED else c for c in choices]
        if self._pieces and len(choices) == 1:
            thinking, text = map("".join, zip(*self._pieces, strict=True))
            choices = [{**choices[0], "message": {**choices[0]["message"], _THINKING: thinking, "content": text}}]
        response = {**self._top, "object": "chat.completion", "choices": choices}
        if len(self._usages) == len(choices) > 1:  # llama.cpp counts each choice in a chunk of its own
            output = sum(usage["completion_tokens"] for usage in self._usages)
            response["usage"] = {**response["usage"], "completion_tokens": output, "total_tokens": None}
        return response

    def create_splice(self, earlier: Splice | None, prefix: ContinuationPrefix | None) -> ChatSplice:
        response_id = earlier.response_id if isinstance(earlier, ChatSplice) else self._top.get("id")
        return ChatSplice(response_id, OutputMerger(prefix, unseen=self._closing_piece), self._dialect)

    def _record_delta(self, delta: Json, choice: Json) -> PartialOutput:
        message = choice["message"]
        thinking, text = split_message(delta, self._dialect)
        piece = PartialOutput(thinking or "", text)
        if self._keeps_text:
            self._pieces.append(piece)
        if text.strip():
            self.shown = "output"  # marked thinking too, since a second block could not follow it
        if text and "content" not in message:
            marked = self._marked.get(choice["index"]) or MarkedText(self._dialect)
            self._marked[choice["index"]] = marked
            text = marked.extract_answer(text)
            thinking = thinking or (marked.thinking[0] if marked.thinking else None)
        if thinking and not thinking.isspace():
            message[_THINKING] = thinking

        if delta.get("tool_calls") or has_any_value(delta.get("function_call")):
            message["tool_calls"] = [{"type": "function", "function": {"name": "unread"}}]
        elif has_any_value(delta.get("audio")):
            message.setdefault("audio", {"transcript": "unread"})
        elif text.strip():
            message.setdefault("content", text)
        elif delta.get("refusal"):
            message.setdefault("refusal", delta["refusal"])
        if message.keys() - {_THINKING}:
            self.has_visible_token, self.shown = True, "output"
        elif self.shown == "nothing" and (thinking or any(delta[name] for name in delta if name not in _NOT_THINKING)):
            self.shown = "thinking"  # under whatever name this server gives it
        self.has_shown_thinking |= self.shown == "thinking" or _THINKING in message

        if "tool_calls" in message:
            self.event_filter = _AFTER_CALL
        elif message and not self._keeps_text:
            self.event_filter = _AFTER_TEXT if self.has_visible_token else _WHILE_THINKING
        return piece

    def _has_more_than_text(self) -> bool:
        return bool(self._choices[0]["message"].keys() - {_THINKING, "content"})


class ChatSplice:
    def __init__(self, response_id: object, merger: OutputMerger, dialect: Dialect) -> None:
        self.response_id, self.merger, self._dialect = response_id, merger, dialect

    def rewrite_event(self, event: Json) -> list[Json]:
        """Readers join chunks by their id, and some would join two roles into one word."""
        if "choices" not in event:
            return [event]
        choices = [
            {**choice, "delta": self._merge_delta(as_object(choice.get("delta")))}
            for choice in as_objects(event["choices"])
        ]
        return [{**event, "id": self.response_id, "choices": choices}]

    def _merge_delta(self, delta: Json) -> Json:
        delta = {name: value for name, value in delta.items() if name != "role"}
        if self.merger.prefix is None:
            return delta
        thinking, text = split_message(delta, self._dialect)
        return replace_message_output(
            delta, self.merger.merge_piece(PartialOutput(thinking or "", text)), self._dialect
        )


def _create_choice(index: object) -> Json:
    return {"index": index, "finish_reason": UNFINISHED, "message": {}}
