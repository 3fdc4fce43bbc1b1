"""The allow-list of what may be sent twice. A tool or an output item that is not listed here is unsafe."""

from reasoning_guard.apis.wire import Json, as_object, as_objects

CALLER_ITEMS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "mcp_approval_request",
)
"""Output items that ask the caller to act. Nothing has run yet."""
SIDE_EFFECT_FREE_ITEMS = frozenset(
    {*CALLER_ITEMS, "message", "reasoning", "reasoning_deadline", "compaction", "current_time_reminder"}
    | {"web_search_call", "file_search_call", "tool_search_call", "tool_search_output", "additional_tools"}
    | {"clock_call", "clock_call_output", "configuration_update", "mcp_list_tools"}
    | {"video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"}
)

_CALLER_TOOLS = ("function", "custom", "namespace", "computer", "computer_use_preview", "local_shell", "apply_patch")
_READ_ONLY_TOOLS = ("web_search", "file_search", "tool_search", "clock", "video_read")
"""Prefixes, since a type can end in a version."""


def list_hosted_tools(holders: list[Json]) -> list[str]:
    """Return the types of the tools that the server would run, wherever a request or its input items declare them."""
    hosted_tools = []
    for holder in holders:
        if holder.get("type") == "mcp_approval_response" and holder.get("approve"):
            hosted_tools.append("mcp")  # it runs a tool that an earlier turn declared
        for key in ("tools", "add", "definition"):
            if not (declared := holder.get(key)):
                continue
            tools = [declared] if isinstance(declared, dict) else as_objects(declared)
            hosted_tools += [str(tool["type"]) for tool in tools if "type" in tool and _is_hosted(tool)]
            hosted_tools += list_hosted_tools(tools)
    return hosted_tools


def list_tool_names(body: Json) -> list[str]:
    """A hosted tool is named by its type, and a namespace is followed by its tools."""
    names = []
    for tool in as_objects(body.get("tools")):
        kind = str(tool.get("type"))
        names += [str(as_object(tool.get(kind) or tool).get("name") or kind), *list_tool_names(tool)]
    return names


def find_repeat_hazard(body: Json, hosted_tools: list[str]) -> str | None:
    if body.get("background"):
        return "it runs in the background"
    if body.get("conversation"):
        return "it writes to a conversation"
    if body.get("prompt"):
        return "a second request could run a stored prompt's tools again"
    for tool in hosted_tools:
        if not tool.startswith(_READ_ONLY_TOOLS):
            return f"a second request could run {tool:.40} again"
    return None


def _is_hosted(tool: Json) -> bool:
    is_local = as_object(tool.get("environment")).get("type") == "local" or tool.get("execution") == "client"
    return tool["type"] not in _CALLER_TOOLS and not is_local
