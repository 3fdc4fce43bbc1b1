"""A request's conversation as text, for a verifier or the reader."""

from collections.abc import Sequence
from typing import Any

from reasoning_guard.apis.wire import Json, as_object, as_objects


def format_conversation(instructions: object, messages: Sequence[Any]) -> str:
    """One question stands alone after the instructions. In a longer conversation each turn is named."""
    turns = [(_get_role(message), text) for message in as_objects(list(messages)) if (text := _format_message(message))]
    is_one_question = sum(role not in ("system", "developer") for role, _ in turns) <= 1
    texts = [text if is_one_question else f"{role}: {text}" for role, text in turns]
    return "\n\n".join([instructions, *texts] if instructions and isinstance(instructions, str) else texts)


def _get_role(message: Json) -> str:
    return str(message.get("role") or ("tool" if "output" in message else "assistant"))


def _format_message(message: Json) -> str:
    content = message.get("content") or message.get("output")
    parts = [content] if isinstance(content, str) else [str(part.get("text") or "") for part in as_objects(content)]
    calls = [message, *(as_object(call.get("function")) for call in as_objects(message.get("tool_calls")))]
    parts += [f"{call.get('name')}({call['arguments']})" for call in calls if "arguments" in call]
    return "\n".join(filter(None, parts))
