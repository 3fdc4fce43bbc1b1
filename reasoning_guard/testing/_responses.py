"""Serializes a generation for the Responses API, and stores it for retrieval."""

from collections.abc import Iterator
from threading import Lock

from reasoning_guard.testing._generation import Generation
from reasoning_guard.testing._http import Event, Json
from reasoning_guard.testing._script import Refusal

_INCOMPLETE_REASONS = {"truncated": "max_output_tokens", "filtered": "content_filter"}
_INDEX_FIELDS = ("sequence_number", "output_index", "content_index")

Step = tuple[float, str, Json]  # the delay in seconds, the event's type after "response.", its fields


def build_pending_body(generation: Generation, status: str) -> Json:
    """Return the response with no output and no usage."""
    request = generation.request
    response: Json = {
        **generation.get_shared_fields("resp_"),
        "object": "response",
        "created_at": generation.created,
        "status": status,
        "output": [],
        "usage": None,
    }
    if generation.is_llama_cpp:
        return response
    return {
        **response,
        "error": None,
        "incomplete_details": None,
        "background": bool(request.body.get("background")),
        "max_output_tokens": request.cap,
        "reasoning": {"effort": request.effort, "summary": None},
        "previous_response_id": request.body.get("previous_response_id"),
        "metadata": request.body.get("metadata") or {},
        "parallel_tool_calls": True,
        "tool_choice": request.body.get("tool_choice") or "auto",
        "tools": request.body.get("tools") or [],
    }


def build_body(generation: Generation) -> Json:
    finish_reason = generation.choices[0].finish_reason
    response = build_pending_body(generation, "completed")
    response["output"] = [
        *_build_reasoning_items(generation),
        *_build_extra_items(generation),
        *_build_answer_items(generation),
    ]
    response["usage"] = _build_usage(generation)
    if finish_reason == "failed":
        error = Refusal.server_error()
        response.update(status="failed", error={"code": error.code, "message": error.message})
    elif finish_reason == "filtered" or (finish_reason == "truncated" and not generation.is_llama_cpp):
        response.update(status="incomplete", incomplete_details={"reason": _INCOMPLETE_REASONS[finish_reason]})
    return {**response, **generation.turn.overrides}


def generate_events(generation: Generation) -> Iterator[Event]:
    for number, (delay, kind, fields) in enumerate(_generate_steps(generation)):
        event = {"type": f"response.{kind}", "sequence_number": number, **fields}
        if generation.is_llama_cpp:
            event = {name: value for name, value in event.items() if name not in _INDEX_FIELDS}
        yield delay, event


def _build_reasoning_items(generation: Generation) -> list[Json]:
    choice = generation.choices[0]
    item: Json = {"id": f"rs_{generation.key}", "type": "reasoning", "summary": []}
    if generation.is_llama_cpp:
        item["content"] = [{"type": "reasoning_text", "text": choice.reasoning}]
    return [item] if choice.reasoning_tokens or choice.prefix_reasoning else []


def _build_extra_items(generation: Generation) -> list[Json]:
    return [{"id": f"item_{generation.key}{i}", **item} for i, item in enumerate(generation.turn.items)]


def _build_answer_items(generation: Generation) -> list[Json]:
    turn, choice, key = generation.turn, generation.choices[0], generation.key
    if (not choice.text and choice.finish_reason != "stop") or generation.is_warm_up:
        return []
    status = "completed" if choice.finish_reason == "stop" or generation.is_llama_cpp else "incomplete"
    if turn.tool_call:
        call = {"call_id": f"call_{key}", "name": turn.tool_call[0], "arguments": choice.text}
        return [{"id": f"fc_{key}", "type": "function_call", "status": status, **call}]
    part: Json = {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": []}
    if turn.refusal:
        part = {"type": "refusal", "refusal": choice.text}
    return [{"id": f"msg_{key}", "type": "message", "status": status, "role": "assistant", "content": [part]}]


def _build_usage(generation: Generation) -> Json:
    choice = generation.choices[0]
    usage: Json = {
        "input_tokens": generation.input_tokens,
        "input_tokens_details": {"cached_tokens": generation.turn.cached_tokens},
        "output_tokens": choice.output_tokens,
        "total_tokens": generation.input_tokens + choice.output_tokens,
    }
    if not generation.is_llama_cpp:
        usage["input_tokens_details"]["cache_write_tokens"] = 0
        usage["output_tokens_details"] = {"reasoning_tokens": choice.reasoning_tokens}
    return usage


def _generate_steps(generation: Generation) -> Iterator[Step]:
    background = generation.request.body.get("background")
    yield 0, "created", {"response": build_pending_body(generation, "queued" if background else "in_progress")}
    if background:
        yield 0, "queued", {"response": build_pending_body(generation, "queued")}
    yield 0, "in_progress", {"response": build_pending_body(generation, "in_progress")}
    writers = [
        *((_stream_reasoning, item) for item in _build_reasoning_items(generation)),
        *((_stream_extra_item, item) for item in _build_extra_items(generation)),
        *(
            (_stream_tool_call if generation.turn.tool_call else _stream_message, item)
            for item in _build_answer_items(generation)
        ),
    ]
    for index, (write, item) in enumerate(writers):
        for delay, kind, fields in write(generation, item):
            owner = {} if "item" in fields else {"item_id": item["id"]}
            yield delay, kind, {"output_index": index, **owner, **fields}
    final = build_body(generation)
    ending = final["status"] if final["status"] in ("incomplete", "failed") else "completed"
    yield 0, ending, {"response": final}


def _stream_reasoning(generation: Generation, item: Json) -> Iterator[Step]:
    choice = generation.choices[0]
    if generation.is_llama_cpp:
        yield 0, "output_item.added", {"item": {**item, "content": []}}
        for delay, word in generation.split_deltas(choice.new_reasoning, choice.reasoning_tokens):
            yield delay, "reasoning_text.delta", {"delta": word}
        yield 0, "output_item.done", {"item": item}
    else:
        yield 0, "output_item.added", {"item": item}
        yield generation.turn.seconds_per_token * choice.reasoning_tokens, "output_item.done", {"item": item}


def _stream_extra_item(generation: Generation, item: Json) -> Iterator[Step]:
    yield 0, "output_item.added", {"item": item}
    yield 0, "output_item.done", {"item": item}


def _stream_tool_call(generation: Generation, item: Json) -> Iterator[Step]:
    yield 0, "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
    for delay, word in generation.split_deltas(item["arguments"], generation.choices[0].visible_tokens):
        yield delay, "function_call_arguments.delta", {"delta": word}
    yield 0, "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    yield 0, "output_item.done", {"item": item}


def _stream_message(generation: Generation, item: Json) -> Iterator[Step]:
    part = item["content"][0]
    kind, field = part["type"], "refusal" if generation.turn.refusal else "text"
    common: Json = {"content_index": 0} if generation.turn.refusal else {"content_index": 0, "logprobs": []}
    yield 0, "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
    yield 0, "content_part.added", {"content_index": 0, "part": {**part, field: ""}}
    for delay, word in generation.split_deltas(generation.choices[0].new_text, generation.choices[0].visible_tokens):
        yield delay, f"{kind}.delta", {**common, "delta": word}
    yield 0, f"{kind}.done", {**common, field: part[field]}
    yield 0, "content_part.done", {"content_index": 0, "part": part}
    yield 0, "output_item.done", {"item": item}


_NEXT_STATE = {"queued": "in_progress", "in_progress": "done"}
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class StoredResponse:
    """A response that can be retrieved, resumed or cancelled. In the background it advances one state per poll."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._state = "queued" if generation.request.body.get("background") else "done"
        self._lock = Lock()

    def get_body(self) -> Json:
        state = self._state
        if state == "done":
            return build_body(self._generation)
        return build_pending_body(self._generation, state)

    def poll(self) -> Json:
        with self._lock:
            self._state = _NEXT_STATE.get(self._state, self._state)
            return self.get_body()

    def cancel(self) -> Json:
        self._finish("cancelled")
        return self.get_body()

    def generate_events(self, starting_after: int = -1) -> Iterator[Event]:
        for number, (delay, event) in enumerate(generate_events(self._generation)):
            if self._state == "cancelled":
                return
            if isinstance(event, dict) and event["type"] in _TERMINAL_EVENTS:
                self._finish("done")
            if number > starting_after:
                yield delay, event

    def _finish(self, state: str) -> None:
        with self._lock:
            if self._state in _NEXT_STATE:
                self._state = state
