"""The most input tokens that a request can count for."""

from binascii import a2b_base64
from typing import Any, NamedTuple

from pydantic_core import to_json

from reasoning_guard.apis.wire import Json
from reasoning_guard.pricing.media_size import IMAGE_TOKENS, SCALED_IMAGE_TOKENS, bound_audio_tokens, bound_file_tokens
from reasoning_guard.pricing.text_size import bound_text_tokens

_STORED_INPUT = ("previous_response_id", "conversation", "prompt")
_PART_HOLDERS = ("input", "messages", "content", "output")
_BUILT_IN_TOOLS = ("apply_patch", "computer", "computer_use_preview", "local_shell")  # which the caller runs
_BUILT_IN_TOOL_TOKENS = 2_000  # a margin for a definition that the server writes
_MAX_DEPTH = 6  # deeper than either API puts a part


class InputSize(NamedTuple):
    tokens: int
    """Audio aside."""
    audio_tokens: int = 0
    has_hidden_input: bool = False
    """The server adds input that the request does not show, apart from that of a hosted tool."""
    has_hosted_tool: bool = False

    @property
    def is_open(self) -> bool:
        return self.has_hidden_input or self.has_hosted_tool


def bound_input_size(body: Json) -> InputSize:
    """What is not media counts as text, in its JSON, which outweighs the framing of each message."""
    counter = _MediaCounter()
    text = encode_json(counter.extract_media(body, 0))
    has_hidden_input = (
        counter.is_open
        or any(map(body.get, _STORED_INPUT))
        or body.get("web_search_options") is not None
        or _get_field(body.get("reasoning"), "mode") == "pro"
    )
    return InputSize(
        counter.tokens + bound_text_tokens(text), counter.audio_tokens, has_hidden_input, counter.has_hosted_tool
    )


class _MediaCounter:
    tokens = 0
    audio_tokens = 0
    is_open = has_hosted_tool = False

    def extract_media(self, node: Any, depth: int) -> Any:
        """Only looks where parts belong, since a schema or metadata may use the same words."""
        if isinstance(node, (list, tuple)) and depth < _MAX_DEPTH:
            return [self.extract_media(item, depth + 1) for item in node]
        if not isinstance(node, dict) or depth >= _MAX_DEPTH:
            return node
        rest = dict(node)
        if "type" in node:
            rest.pop(self._count_part(node), None)
        elif depth and (_get_field(node.get("audio"), "id") or ("id" in node and "role" not in node)):
            self.is_open = True  # an earlier audio response, or a reference, whose type is optional
        if isinstance(tools := node.get("tools"), (list, tuple)) and node.get("type") != "mcp_list_tools":
            for tool in tools:
                self._count_tool(tool)
        for key in _PART_HOLDERS:
            if key in rest and not isinstance(rest[key], str):
                rest[key] = self.extract_media(rest[key], depth + 1)
        return rest

    def _count_part(self, part: Json) -> str | None:
        """Returns the key whose value has been counted."""
        match part["type"]:
            case "input_image" | "image_url" | "computer_screenshot" | "image_generation_call":
                detail = part.get("detail") or _get_field(part.get("image_url"), "detail")
                self.tokens += SCALED_IMAGE_TOKENS if detail in ("low", "high") else IMAGE_TOKENS
                return "result" if "result" in part else "image_url"
            case "input_file" | "file":
                if data := part.get("file_data") or _get_field(part.get("file"), "file_data"):
                    self.tokens += bound_file_tokens(_decode_base64(data))
                    self.tokens += len(encode_json(_get_field(part.get("file"), "filename")))
                    return "file_data" if part.get("file_data") else "file"
                self.is_open = True
            case "input_audio" | "audio_url":
                audio = part.get("input_audio") or part.get("audio_url")
                data = _get_field(audio, "data") or _get_field(audio, "url") or audio
                if not isinstance(data, str) or data.startswith(("http:", "https:")):
                    self.is_open = True
                else:
                    self.audio_tokens += bound_audio_tokens(_decode_base64(data))
                return "input_audio" if part.get("input_audio") else "audio_url"
            case "reasoning" | "compaction":
                if (sealed := part.get("encrypted_content")) and isinstance(sealed, str):
                    self.tokens += len(sealed) * 3 // 4  # a token for each byte under the base64
                    return "encrypted_content"
                self.is_open |= bool(part.get("id") and not part.get("content"))  # the server looks it up
            case "item_reference" | "input_video" | "video_url":
                self.is_open = True
        return None

    def _count_tool(self, tool: object) -> None:
        kind = _get_field(tool, "type")
        if kind in ("function", "custom", "namespace"):
            return
        is_local = (
            _get_field(_get_field(tool, "environment"), "type") == "local" or _get_field(tool, "execution") == "client"
        )
        self.tokens += _BUILT_IN_TOOL_TOKENS
        self.has_hosted_tool |= not (is_local or kind in _BUILT_IN_TOOLS)  # so a tool not known here is taken as hosted


def _get_field(node: object, key: str) -> object:
    return node.get(key) if isinstance(node, dict) else None


def _decode_base64(data: object) -> bytes:
    """Base64, bare or in a data URL. Anything else is taken as the content itself."""
    if not isinstance(data, str):
        return encode_json(data)
    try:
        return a2b_base64(data[data.find(",", 0, 256) + 1 :].replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError:
        return data.encode(errors="replace")


def encode_json(value: object) -> bytes:
    try:
        return to_json(value, fallback=str)
    except Exception:  # half a surrogate pair, or a cycle, which the SDK rejects
        try:
            return ascii(value).encode()
        except Exception:  # too deep to print, and so to send
            return b""
