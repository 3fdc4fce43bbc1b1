"""What one response votes for, as far as that is certain without a model."""

import re
from dataclasses import is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from reasoning_guard.apis.base import Content
from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.apis.wire import is_json
from reasoning_guard.sampling.answers.markers import find_marked_or_bare, normalize_box
from reasoning_guard.sampling.answers.structure import MAX_DEPTH
from reasoning_guard.sampling.selection import NO_VOTE, Vote
from reasoning_guard.sampling.settings import Settings
lazy from reasoning_guard.sampling.answers.extraction import find_answer

_PLAIN_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_LABEL_MARKER = re.compile(r"\A\**(?:category|class|classification|label|intent|sentiment)\**:", re.IGNORECASE)
_CLOSING_MARKUP = re.compile(r"(?:[.*}\s]|</[\w-]+>)*+")
_FENCED = re.compile(r"```(?:json\w?)?[ \t]*+\r?\n?(.*?)```", re.DOTALL | re.IGNORECASE)


def parse_document(content: Content, settings: Settings, *, requests_json: bool, parsed: Any = None) -> Any:
    """Return the response's tool calls or JSON, or `None`. Raise `ValueError` if requested JSON is invalid.

    `parsed` is the model that the SDK's `parse` gave.
    """
    document: Any
    if content.calls:
        calls = [{"name": name, "arguments": _parse_json(text, default=text)} for name, text in content.calls]
        document = calls[0] if len(calls) == 1 else calls
    else:
        text = _find_json(strip_thinking(content.text), is_expected=requests_json or bool(settings.field))
        document = _parse_json(text) if requests_json or text.startswith(("{", "[")) else None
        if requests_json and document is None and parsed is None:
            from_json(text)  # it raises, unless the JSON is null
        if not requests_json and isinstance(document, list):
            document = None  # `[1, 2]` may be an interval, so the caller gets it as text
    return document if parsed is None else _normalize_decimals(document, parsed)


def parse_vote(content: Content, document: Any, settings: Settings, parsed: Any = None) -> Vote:
    """For a usable response, where the caller gave no `extract`. Raise `LookupError` if its JSON lacks `field`."""
    field = settings.field
    if content.calls:
        tools = tuple(sorted({name for name, _ in content.calls}))
        if not field:
            return Vote("json", document, document, tools)
        try:
            values = [get_field(call["arguments"], field) for call in (document if content.calls[1:] else [document])]
        except LookupError:
            return Vote(tools=tools)
        value = values if content.calls[1:] else values[0]
        return _build_json_vote(value, value, settings)._replace(tools=tools)
    if document is not None or parsed is not None:
        answer = get_field(document if parsed is None else parsed, field)
        try:
            return _build_json_vote(answer, answer if document is None else get_field(document, field), settings)
        except LookupError:  # the field has an alias or a default
            return _build_json_vote(answer, answer, settings)
    return parse_text_vote(strip_thinking(content.text), settings)


def parse_text_vote(text: str, settings: Settings) -> Vote:
    marked = find_marked_or_bare(text)
    if settings.strategy == "best_of":  # `answer` is only for the verifier
        if marked and marked.start == 0 and _CLOSING_MARKUP.fullmatch(text.rpartition(marked.text)[2]):
            return Vote("short", find_answer(text), marked.text)
        return Vote("prose", find_answer(text), text)
    if settings.labels:
        label = _LABEL_MARKER.sub("", marked.text if marked else text)
        return parse_label_vote(text, settings) or parse_label_vote(label, settings) or _build_abstention(text)
    if (array := _find_json(text, is_expected=False)).startswith("[") and is_json(array):
        return Vote("json", array, from_json(array))
    if marked is None:
        return NO_VOTE if settings.field else Vote("prose", text, text)
    if marked.is_math:
        return Vote("math", marked.text, normalize_box(marked.text))
    return Vote("short", marked.text, marked.text)


def parse_label_vote(value: Any, settings: Settings) -> Vote | None:
    """Return a vote for the label that all of `value` spells."""
    labels = settings.labels.find_label(str(getattr(value, "value", value))) if settings.labels else []
    return Vote("exact", labels[0], labels[0]) if labels else None


def get_field(value: Any, field: str | None) -> Any:
    for name in field.split(".") if field else ():
        if isinstance(value, BaseModel) or is_dataclass(value):
            value = vars(value)
        if not isinstance(value, dict) or name not in value:
            raise LookupError(f"the response has no field {field!r}")
        value = value[name]
    return value


def _build_json_vote(answer: Any, value: Any, settings: Settings) -> Vote:
    if not settings.labels:
        return Vote("json", answer, value)
    if isinstance(value, dict) and len(value) == 1:  # as in {"category": "billing"}
        answer = next(iter(value.values()))
    return parse_label_vote(answer, settings) or _build_abstention(to_json(value, fallback=str).decode())


def _build_abstention(text: str) -> Vote:
    """It abstains unless the reader finds a label in `text`."""
    return Vote(value=text)


def _find_json(text: str, *, is_expected: bool) -> str:
    if "```" in text and not is_json(text) and (blocks := _FENCED.findall(text)):
        is_one_block = text.startswith("```") and text.endswith("```") and len(blocks) == 1
        return blocks[-1].strip() if is_one_block or is_expected else text
    return text


def _parse_json(text: str, default: Any = None) -> Any:
    """Return `default` if `text` is not JSON. Raise `ValueError` if it is nested too deeply."""
    try:
        document = from_json(text)
    except ValueError as error:
        if "recursion limit" not in str(error):
            return default
    else:
        if text.count("{") + text.count("[") <= MAX_DEPTH:
            return document
        level = [document]
        for _ in range(MAX_DEPTH + 1):
            if not (containers := [value for value in level if isinstance(value, dict | list)]):
                return document
            level = [inner for value in containers for inner in (value.values() if isinstance(value, dict) else value)]
    raise ValueError(f"the response's JSON is nested more than {MAX_DEPTH} levels deep")


def _normalize_decimals(document: Any, parsed: Any) -> Any:
    """A `Decimal` field may be sent as `1190`, `"1190.0"` or `"1190.00"`, which are one value."""
    if isinstance(parsed, BaseModel):
        parsed = {field.alias or name: getattr(parsed, name) for name, field in type(parsed).model_fields.items()}
    if isinstance(document, dict) and isinstance(parsed, dict):
        return {key: _normalize_decimals(value, parsed.get(key)) for key, value in document.items()}
    if isinstance(document, list) and isinstance(parsed, list) and len(document) == len(parsed):
        return list(map(_normalize_decimals, document, parsed, strict=True))
    if isinstance(parsed, Decimal) and _PLAIN_DECIMAL.fullmatch(text := str(document)):
        return text.rstrip("0").rstrip(".") if "." in text else text
    return document
