"""Parses a Responses stream, and splices a later attempt into the items that it left open."""

import re

from reasoning_guard.apis.base import EVERY_EVENT, Deltas, Shown, Splice, compile_string_pattern
from reasoning_guard.apis.continuation import ContinuationPrefix, OutputMerger, PartialOutput
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.responses import RESPONSES, build_items, replace_item_text
from reasoning_guard.apis.wire import Json, as_count, as_object, as_objects, is_json

_LAST = ("response.completed", "response.incomplete", "response.failed")
_ITEM_EDGES = ("response.output_item.added", "response.output_item.done")
_JSON_DONE = ("response.output_text.done", "response.function_call_arguments.done")
_CONTENT_FIELDS = ("item", "item_id", "output_index", "part", "delta", "text", "arguments")


def _compile_filter(*kinds: str) -> re.Pattern[bytes]:
    endings = "|".join(re.escape(kind.removeprefix("response.")) for kind in kinds)
    return re.compile(rf'response\.(?:{endings})"'.encode())


_WHILE_THINKING = re.compile(rb'"response\.(?!reasoning)')
_AFTER_TEXT = _compile_filter(*_LAST, _ITEM_EDGES[1])
_AFTER_JSON = _compile_filter(*_LAST, _ITEM_EDGES[1], *_JSON_DONE)
_DELTA_TYPES = (b'"response.reasoning', b'"response.output_text.delta', b'"response.function_call_arguments.delta')
_find_deltas = compile_string_pattern("delta").findall


class ResponsesStreamParser:
    def __init__(self, body: Json, dialect: Dialect, *, may_be_spliced: bool) -> None:
        self.event_filter = EVERY_EVENT
        self.shown: Shown = "nothing"
        self.has_shown_thinking = self.has_visible_token = self.has_ended = False
        self.may_be_unusable = self.must_wait = self.can_be_continued = False
        self.is_finishing = self.has_usage = False  # its last event has both
        self._dialect, self._may_be_spliced = dialect, may_be_spliced
        self._once_visible = _AFTER_JSON if "tools" in body or RESPONSES.requests_json(body) else _AFTER_TEXT
        self._response: Json = {}
        self._delivered = DeliveredEvents()
        self._waiting: list[Json] = []
        self._item_kinds: set[object] = set()
        self._done_items: list[Json] = []
        self._last_item: Json = {}
        self.repaired_event: Json | None = None

    def parse_event(self, event: Json) -> bool:
        kind = event.get("type") or ""
        if kind in _LAST or kind == "error" or event.get("error"):
            self._parse_ending(kind, event)
        elif kind in _OPENING:
            self._response = as_object(event.get("response"))
        elif not event.keys().isdisjoint(_CONTENT_FIELDS):  # anything else, such as a keep-alive, shows nothing
            self._parse_content(kind, event)

        # Another attempt continues inside the items that are open, so what closes them waits for what follows.
        self.must_wait = self.may_be_unusable or (self._may_be_spliced and kind.endswith(".done"))
        if self._may_be_spliced and not self.has_ended:
            self._waiting.append(event)
            while self._waiting and not self.must_wait:
                self._delivered.record_event(self._waiting.pop(0))
        if self._may_be_spliced or self.may_be_unusable or self.shown == "nothing":
            self.event_filter = EVERY_EVENT
        else:
            self.event_filter = self._once_visible if self.has_visible_token else _WHILE_THINKING
        return False

    def record_done(self) -> None:
        """Only a terminal event ends a Responses stream."""

    def extract_deltas(self, lines: bytes) -> Deltas:
        present = [kind for kind in _DELTA_TYPES if kind in lines]

        def extract_kind(kind: bytes) -> bytes:
            if kind not in present:
                return b""
            own_lines = lines if len(present) == 1 else b"".join(line for line in lines.splitlines() if kind in line)
            return b"".join(_find_deltas(own_lines))

        return Deltas(*map(extract_kind, _DELTA_TYPES))

    def build_closing_event(self, written: PartialOutput, *, is_finished: bool) -> Json:
        if is_finished:
            message = replace_item_text({**self._last_item, "type": "message", "status": "completed"}, written.text)
            ending: Json = {"status": "completed", "output": [*self._done_items, message]}
            return {"type": "response.completed", "response": {**self._response, **ending}}
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {"type": "response.incomplete", "response": {**self._response, **ending, "output": build_items(written)}}

    def build_response(self) -> Json:
        return self._response if self.has_ended else {**self._response, "status": "in_progress"}

    def create_splice(self, earlier: Splice | None, prefix: ContinuationPrefix | None) -> ResponsesSplice:
        delivered = earlier.delivered if isinstance(earlier, ResponsesSplice) else self._delivered
        items = as_objects(self._response.get("output"))
        reasoning = next((item for item in items if item.get("type") == "reasoning"), {})
        return ResponsesSplice(delivered, OutputMerger(prefix), self._dialect, reasoning)

    def _parse_ending(self, kind: str, event: Json) -> None:
        if self.has_ended:
            return
        if kind in _LAST:
            self._response = {"status": kind.removeprefix("response."), **as_object(event.get("response"))}
            if self._done_items and not self._response.get("output"):  # some gateways leave it out of this event
                self._response["output"] = self._done_items
                self.repaired_event = {**event, "response": self._response}
        else:
            self._response = {**self._response, "status": "failed", "error": as_object(event.get("error")) or event}
        self.can_be_continued = self._may_be_spliced and self._item_kinds <= {"reasoning", "message"}
        self.has_ended = True
        # Whatever it claims: a compatible server calls a truncated response complete.
        self.may_be_unusable = self.may_be_unusable or self.shown != "output"

    def _parse_content(self, kind: str, event: Json) -> None:
        item = as_object(event.get("item"))
        if kind in _ITEM_EDGES:
            self._item_kinds.add(item.get("type"))
            self._last_item = item
            if kind.endswith(".done"):
                self._done_items.append(item)
            if item.get("type") == "reasoning":
                return
        if kind.startswith("response.reasoning"):
            self.has_shown_thinking = True
            self.shown = "thinking" if self.shown == "nothing" else self.shown
        elif kind in _JSON_DONE:
            text = event.get("text") or event.get("arguments") or ""
            self.may_be_unusable |= text.startswith("{") and not is_json(text)
            if text:
                self.shown = "output"
        elif not (_is_empty_message(kind, event) or as_object(event.get("part")).get("type") == "reasoning_text"):
            self.shown = "output"
            self.has_visible_token |= kind.endswith(".delta") and "reasoning" not in kind
            self.may_be_unusable &= kind.endswith(".done")


def _is_empty_message(kind: str, event: Json) -> bool:
    """A message can be opened, and even closed, with no text in it."""
    if kind in _ITEM_EDGES:
        item = as_object(event.get("item"))
        return item.get("type") == "message" and not any(map(_has_text, as_objects(item.get("content"))))
    return kind.startswith("response.content_part.") and not _has_text(as_object(event.get("part")))


def _has_text(part: Json) -> bool:
    return bool(part.get("text") or part.get("refusal"))


_OPENING = ("response.created", "response.queued", "response.in_progress")
_CONTINUED_KINDS = ("reasoning", "message")
_INDEX_FIELDS = ("content_index", "summary_index")


class DeliveredEvents:
    """The caller's view of a stream, over all its attempts."""

    def __init__(self) -> None:
        self.response_id: object = None
        self.next_number = 0
        self.items: dict[object, object] = {}
        """Each id with its kind, in order."""
        self._steps: set[tuple[object, ...]] = set()

    def record_event(self, event: Json) -> None:
        if (number := as_count(event.get("sequence_number"))) is not None:
            self.next_number = number + 1
        if event.get("type") in _OPENING:
            self.response_id = as_object(event.get("response")).get("id")
        elif item := as_object(event.get("item")):
            self.items.setdefault(item.get("id"), item.get("type"))
        if not str(event.get("type")).endswith(".delta"):
            self._steps.add(_get_step_key(event))

    def was_delivered(self, event: Json) -> bool:
        return _get_step_key(event) in self._steps


class ResponsesSplice:
    def __init__(self, delivered: DeliveredEvents, merger: OutputMerger, dialect: Dialect, reasoning: Json) -> None:
        """`reasoning` is the earlier attempt's item."""
        self.delivered, self.merger, self._dialect = delivered, merger, dialect
        self._reasoning = {"type": "reasoning", "summary": [], **reasoning, "status": "completed"}
        self._closed_items: list[Json] = []
        self._open: dict[object, object] = {
            kind: item_id for item_id, kind in delivered.items.items() if kind in _CONTINUED_KINDS
        }
        self._ids: dict[object, object] = {}
        """The later attempt's ids, with those that the caller knows its items by."""

    def rewrite_event(self, event: Json) -> list[Json]:
        """Close the caller's reasoning item first, if this attempt has no reasoning to continue it with."""
        events, is_past_reasoning = [event], as_object(event.get("item")).get("type") not in (None, "reasoning")
        if "reasoning" in self._open and not self._closed_items and (is_past_reasoning or event.get("type") in _LAST):
            self._closed_items.append(item := {**self._reasoning, "id": self._open["reasoning"]})
            self._ids[item["id"]] = item["id"]
            events.insert(0, {"type": _ITEM_EDGES[1], "item": item, "output_index": 0, "sequence_number": 0})
        return [rewritten for each in events if (rewritten := self._rewrite_event(each))]

    def _rewrite_event(self, event: Json) -> Json | None:
        kind = str(event.get("type"))
        if kind in _OPENING:
            return None
        event = self._map_item_ids(event)
        if self.delivered.was_delivered(event):
            return None
        if (item_kind := self.delivered.items.get(_get_item_id(event))) in _CONTINUED_KINDS and self.merger.prefix:
            event = self._merge_event_text(event, kind, str(item_kind))
            if event.get("delta") == "":
                return None
        if response := as_object(event.get("response")):
            event["response"] = self._join_response(response)
        if "sequence_number" in event:
            event["sequence_number"] = self.delivered.next_number
        self.delivered.record_event(event)
        if "output_index" in event and _get_item_id(event) in self.delivered.items:
            event["output_index"] = list(self.delivered.items).index(_get_item_id(event))
        return event

    def _map_item_ids(self, event: Json) -> Json:
        event = dict(event)
        if item := as_object(event.get("item")):
            event["item"] = self._map_item(item)
        elif "item_id" in event:
            event["item_id"] = self._ids.get(event["item_id"], event["item_id"])
        return event

    def _map_item(self, item: Json) -> Json:
        if item.get("id") not in self._ids:
            self._ids[item.get("id")] = self._open.pop(item.get("type"), item.get("id"))
        return {**item, "id": self._ids[item.get("id")]}

    def _merge_event_text(self, event: Json, kind: str, item_kind: str) -> Json:
        """A delta holds only what is new, and what closes an item holds all of it."""
        merger, is_text = self.merger, item_kind == "message"
        if kind.endswith(".delta"):
            return {
                **event,
                "delta": (merger.merge_text if is_text else merger.merge_thinking)(event.get("delta") or ""),
            }
        if not kind.endswith(".done"):
            return event
        text = (merger.text if is_text else merger.thinking).full_text
        if "item" in event:
            return {**event, "item": replace_item_text(event["item"], text)}
        return {**event, "part": {**event["part"], "text": text}} if "part" in event else {**event, "text": text}

    def _join_response(self, response: Json) -> Json:
        prefix = self.merger.prefix
        response = (prefix and RESPONSES.join_continuation(response, prefix, self._dialect)) or response
        output = [self._map_item(item) for item in as_objects(response.get("output"))]
        output = [item for item in self._closed_items if all(item["id"] != each["id"] for each in output)] + output
        return {**response, "id": self.delivered.response_id or response.get("id"), "output": output}


def _get_item_id(event: Json) -> object:
    return event.get("item_id") or as_object(event.get("item")).get("id")


def _get_step_key(event: Json) -> tuple[object, ...]:
    """Equal for two events that open or close the same thing."""
    item_id = _get_item_id(event)
    return (event.get("type"), item_id or object(), *(event.get(field) for field in _INDEX_FIELDS))
