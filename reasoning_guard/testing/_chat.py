"""Serializes a generation for Chat Completions, as a body or as chunks."""

from collections.abc import Iterator

from reasoning_guard.testing._generation import Choice, Generation
from reasoning_guard.testing._http import Event, Json
from reasoning_guard.testing._script import Refusal


def build_body(generation: Generation) -> Json:
    choices = [
        {
            "index": index,
            "message": _build_message(generation, index, choice),
            "logprobs": None,
            "finish_reason": _get_finish_reason(generation, choice),
        }
        for index, choice in enumerate(generation.choices)
    ]
    common_fields = _build_common_fields(generation, "chat.completion")
    return {**common_fields, "choices": choices, "usage": _build_usage(generation), **generation.turn.overrides}


def generate_events(generation: Generation) -> Iterator[Event]:
    common_fields = _build_common_fields(generation, "chat.completion.chunk")

    def build_chunk(index: int, delta: Json, finish_reason: str | None = None) -> Json:
        return {**common_fields, "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}

    for index, choice in enumerate(generation.choices):
        yield 0, build_chunk(index, {"role": "assistant", "content": None if generation.is_llama_cpp else ""})
        reasoning_delay = generation.turn.seconds_per_token * choice.reasoning_tokens
        if generation.is_llama_cpp:
            reasoning_delay = 0
            for delay, word in generation.split_deltas(choice.new_reasoning, choice.reasoning_tokens):
                yield delay, build_chunk(index, {"reasoning_content": word})
        for delay, delta in _generate_visible_deltas(generation, index, choice):
            yield reasoning_delay + delay, build_chunk(index, delta)
            reasoning_delay = 0
        if choice.finish_reason == "failed":
            yield reasoning_delay, Refusal.server_error().to_json()
            return
        yield reasoning_delay, build_chunk(index, {}, _get_finish_reason(generation, choice))
    if (generation.request.body.get("stream_options") or {}).get("include_usage"):
        yield 0, {**common_fields, "usage": _build_usage(generation), **generation.turn.overrides, "choices": []}
    yield 0, "[DONE]"


def _build_common_fields(generation: Generation, object_type: str) -> Json:
    return {**generation.get_shared_fields("chatcmpl-"), "object": object_type, "created": generation.created}


def _build_message(generation: Generation, index: int, choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.text and generation.turn.tool_call:
        call = _build_tool_call(generation, index, generation.turn.tool_call[0], choice.text)
        message.update(content=None, tool_calls=[call])
    elif choice.text and generation.turn.refusal:
        message.update(content=None, refusal=choice.text)
    if generation.is_llama_cpp and choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    return message


def _generate_visible_deltas(generation: Generation, index: int, choice: Choice) -> Iterator[tuple[float, Json]]:
    turn = generation.turn
    if choice.text and turn.tool_call:
        yield 0, {"tool_calls": [{"index": 0, **_build_tool_call(generation, index, turn.tool_call[0], "")}]}
    for delay, word in generation.split_deltas(choice.new_text, choice.visible_tokens):
        if turn.tool_call:
            yield delay, {"tool_calls": [{"index": 0, "function": {"arguments": word}}]}
        else:
            yield delay, {"refusal" if turn.refusal else "content": word}


def _build_tool_call(generation: Generation, index: int, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{generation.key}{index}", "type": "function", "function": function}


def _get_finish_reason(generation: Generation, choice: Choice) -> str:
    if choice.finish_reason == "stop":
        return "tool_calls" if generation.turn.tool_call else "stop"
    return "length" if choice.finish_reason == "truncated" else "content_filter"


def _build_usage(generation: Generation) -> Json:
    # llama.cpp counts one choice, however many it generated.
    counted = generation.choices[:1] if generation.is_llama_cpp else generation.choices
    output = sum(choice.output_tokens for choice in counted)
    usage = {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": output,
        "total_tokens": generation.input_tokens + output,
        "prompt_tokens_details": {"cached_tokens": generation.turn.cached_tokens},
    }
    if not generation.is_llama_cpp:
        usage["completion_tokens_details"] = {"reasoning_tokens": sum(choice.reasoning_tokens for choice in counted)}
    return usage
