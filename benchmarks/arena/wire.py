"""A completion in the format of each API: one body, or events with the token count at which each is due."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from random import Random
from string import ascii_lowercase
from typing import Any, NamedTuple

from benchmarks.arena.scenario import Completion, Prompt, Scenario

Json = dict[str, Any]
Events = Iterator[tuple[int, Json | str]]
END_MARKER = "."
"""Ends a finished text and no other, so that a response is classified by its text and not by its status."""


def generate_text(scenario: Scenario, tokens: int) -> str:
    return _generate_words(scenario.characters_per_token, tokens.bit_length())[: scenario.characters_per_token * tokens]


@cache
def _generate_words(word_length: int, count_bits: int) -> str:
    """One word repeated would be a repetition loop."""
    characters = Random(0).choices(ascii_lowercase, k=word_length << count_bits)
    if word_length > 1:
        characters[::word_length] = " " * (1 << count_bits)
    return "".join(characters)


class Choice(NamedTuple):
    completion: Completion
    finished: bool


@dataclass(frozen=True)
class Generation:
    id: str
    scenario: Scenario
    request: Json
    prompt: Prompt
    choices: list[Choice]

    @property
    def output_tokens(self) -> int:
        return sum(choice.completion.tokens for choice in self.choices)

    def build_text(self, choice: Choice) -> str:
        return generate_text(self.scenario, choice.completion.visible_tokens) + END_MARKER * choice.finished

    def split_text(self, choice: Choice) -> list[tuple[int, str]]:
        """The first token, and then the rest."""
        text, first = self.build_text(choice), self.scenario.characters_per_token
        chunks = [(choice.completion.reasoning_tokens + 1, text[:first]), (choice.completion.tokens, text[first:])]
        return [(due, chunk) for due, chunk in chunks if chunk]

    def build_usage(self, inputs: str, outputs: str) -> Json:
        reasoning = sum(choice.completion.reasoning_tokens for choice in self.choices)
        return {
            f"{inputs}_tokens": self.prompt.tokens,
            f"{inputs}_tokens_details": {"cached_tokens": 0},
            f"{outputs}_tokens": self.output_tokens,
            f"{outputs}_tokens_details": None if self.scenario.shows_reasoning else {"reasoning_tokens": reasoning},
            "total_tokens": self.prompt.tokens + self.output_tokens,
        }


def build_initial_response(id: str, request: Json) -> Json:
    return {
        "id": f"resp_{id}",
        "object": "response",
        "created_at": 0,
        "model": request["model"],
        "max_output_tokens": request.get("max_output_tokens"),
        "status": "in_progress",
        "output": [],
        "usage": None,
    }


def build_response_body(generation: Generation) -> Json:
    [choice] = generation.choices
    status = "completed" if choice.finished else "incomplete"
    output: list[Json] = [{"id": f"rs_{generation.id}", "type": "reasoning", "summary": []}]
    if choice.completion.visible_tokens:
        content = [{"type": "output_text", "text": generation.build_text(choice), "annotations": []}]
        output.append(
            {"id": f"msg_{generation.id}", "type": "message", "role": "assistant", "status": status, "content": content}
        )
    return build_initial_response(generation.id, generation.request) | {
        "status": status,
        "incomplete_details": None if choice.finished else {"reason": "max_output_tokens"},
        "output": output,
        "usage": generation.build_usage("input", "output"),
    }


def iter_response_events(generation: Generation) -> Events:
    [choice] = generation.choices
    reasoning_tokens, end = choice.completion.reasoning_tokens, choice.completion.tokens
    initial, final = build_initial_response(generation.id, generation.request), build_response_body(generation)
    reasoning, *messages = final["output"]
    yield 0, {"type": "response.created", "response": initial}
    yield 0, {"type": "response.in_progress", "response": initial}
    yield 0, {"type": "response.output_item.added", "output_index": 0, "item": reasoning}
    yield reasoning_tokens, {"type": "response.output_item.done", "output_index": 0, "item": reasoning}
    for message in messages:
        [part], location = message["content"], {"item_id": message["id"], "output_index": 1, "content_index": 0}
        empty = message | {"status": "in_progress", "content": []}
        yield reasoning_tokens, {"type": "response.output_item.added", "output_index": 1, "item": empty}
        yield reasoning_tokens, {"type": "response.content_part.added", **location, "part": part | {"text": ""}}
        for due, chunk in generation.split_text(choice):
            yield due, {"type": "response.output_text.delta", **location, "delta": chunk, "logprobs": []}
        yield end, {"type": "response.output_text.done", **location, "text": part["text"], "logprobs": []}
        yield end, {"type": "response.content_part.done", **location, "part": part}
        yield end, {"type": "response.output_item.done", "output_index": 1, "item": message}
    yield end, {"type": f"response.{final['status']}", "response": final}


def iter_rejection_events(id: str, request: Json, error: Json, shape: str) -> Events:
    initial = build_initial_response(id, request)
    yield 0, {"type": "response.created", "response": initial}
    yield 0, {"type": "error", "error": error} if shape == "nested" else error | {"type": "error"}
    yield 0, {"type": "response.failed", "response": initial | {"status": "failed", "error": error}}


def build_chat_envelope(generation: Generation, kind: str, choices: list[Json]) -> Json:
    model = generation.request["model"]
    return {"id": f"chatcmpl-{generation.id}", "object": kind, "created": 0, "model": model, "choices": choices}


def build_reasoning_field(generation: Generation, choice: Choice) -> Json:
    scenario = generation.scenario
    return (
        {"reasoning_content": generate_text(scenario, choice.completion.reasoning_tokens)}
        if scenario.shows_reasoning
        else {}
    )


def build_chat_body(generation: Generation) -> Json:
    choices = [
        {
            "index": index,
            "message": {
                "role": "assistant",
                "content": generation.build_text(choice),
                **build_reasoning_field(generation, choice),
            },
            "finish_reason": "stop" if choice.finished else "length",
        }
        for index, choice in enumerate(generation.choices)
    ]
    return build_chat_envelope(generation, "chat.completion", choices) | {
        "usage": generation.build_usage("prompt", "completion")
    }


def iter_chat_events(generation: Generation) -> Events:
    deltas: list[tuple[int, int, Json, str | None]] = []
    for index, choice in enumerate(generation.choices):
        deltas.append((0, index, {"role": "assistant", "content": ""}, None))
        if reasoning := build_reasoning_field(generation, choice):
            deltas.append((choice.completion.reasoning_tokens, index, reasoning, None))
        deltas += [(due, index, {"content": chunk}, None) for due, chunk in generation.split_text(choice)]
        deltas.append((choice.completion.tokens, index, {}, "stop" if choice.finished else "length"))
    for due, index, delta, reason in sorted(deltas, key=lambda entry: entry[0]):
        choices = [{"index": index, "delta": delta, "finish_reason": reason}]
        yield due, build_chat_envelope(generation, "chat.completion.chunk", choices)
    if (generation.request.get("stream_options") or {}).get("include_usage"):
        usage = generation.build_usage("prompt", "completion")
        yield due, build_chat_envelope(generation, "chat.completion.chunk", []) | {"usage": usage}
    yield due, "[DONE]"
