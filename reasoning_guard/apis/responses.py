"""Reads and writes the requests and responses of the Responses API."""

from typing import Any

from reasoning_guard.apis.base import (
    Api,
    Content,
    RequestKey,
    ResponseSummary,
    Setting,
    is_prewarm,
    normalize_setting,
    read_caps,
)
from reasoning_guard.apis.continuation import ContinuationPrefix, PartialOutput
from reasoning_guard.apis.controls import PolicyEffort
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.repeatability import (
    CALLER_ITEMS,
    SIDE_EFFECT_FREE_ITEMS,
    find_repeat_hazard,
    list_hosted_tools,
)
from reasoning_guard.apis.thinking import extract_text, opens_with_thinking, split_text
from reasoning_guard.apis.usage import BilledUsage, UsageNames, count_added_input, join_usage, read_usage
from reasoning_guard.apis.wire import Json, as_count, as_object, as_objects, as_text, is_json
from reasoning_guard.registry.host_facts import Continuation
from reasoning_guard.reports import ApiName

_SETTINGS = ("temperature", "top_p", "top_logprobs")
_STEP_ITEMS = ("function_call", "function_call_output", "reasoning")
USAGE_NAMES = UsageNames("input_tokens", "output_tokens", "input_tokens_details", "output_tokens_details")
_PRICED_ITEMS = (
    *("message", "reasoning", "compaction", "web_search_call", "file_search_call"),
    *("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output", *CALLER_ITEMS),
)
"""They cost only tokens, or a fee that is counted. Any other may have a fee of its own."""


class Responses:
    name: ApiName = "responses"
    title = "Responses"
    other_api = "client.chat.completions"
    effort_param = "reasoning.effort"
    messages_param = "input"
    usage_names = USAGE_NAMES
    cap_names: tuple[str, ...] = ("max_output_tokens",)
    may_hide_truncation = True
    loses_reasoning = False
    has_reusable_ids = True

    def describe_request(self, body: Json, *, streams: bool) -> RequestKey:
        reasoning = as_object(body.get("reasoning"))
        # Messages and the steps of a tool loop, which are nearly all of the items, change nothing about the request.
        items = as_objects(body.get("input"))
        others = [item for item in items if item.get("type") not in _STEP_ITEMS and not item.get("content")]
        hosted_tools = list_hosted_tools([body, *others]) if others or "tools" in body else []
        key = RequestKey(
            model=as_text(body.get("model")) or "",
            caps=read_caps(body, self.cap_names),
            effort=as_text(reasoning.get("effort")),
            is_policy_effort=type(reasoning.get("effort")) is PolicyEffort,
            settings=_read_settings(body, reasoning),
            streams=streams,
            shows_summary=bool(reasoning.get("summary")),
            is_persistent=_is_persistent(reasoning),
            is_prewarm=is_prewarm(body),
            requests_json="text" in body and self.requests_json(body),
            declines_storage=body.get("store") is False,
            names_tier=body.get("service_tier") is not None,
            in_background=bool(body.get("background")),
            completion_window=as_text(as_object(body.get("background_options")).get("completion_window")),
            repeat_hazard=find_repeat_hazard(body, hosted_tools),
            has_hosted_tools=bool(hosted_tools or body.get("prompt")),
            follows_tool_result=bool(items) and _is_tool_result(items[-1]),
        )
        if not others:
            return key
        return key._replace(
            updates=tuple(filter(None, map(_read_updated_effort, others))),
            is_persistent=key.is_persistent or any(_is_persistent(as_object(item.get("reasoning"))) for item in others),
        )

    def build_request(self, model: str, instructions: str, text: str) -> Json:
        return {"model": model, "instructions": instructions, "input": text}

    def add_schema(self, body: Json, name: str, schema: Json) -> Json:
        return {**body, "text": {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": True}}}

    def get_schema(self, body: Json) -> Json:
        return as_object(as_object(as_object(body.get("text")).get("format")).get("schema"))

    def offers_tools(self, body: Json) -> bool:
        kinds = [tool.get("type") for tool in as_objects(body.get("tools"))]
        return any(kind in ("function", "custom", "namespace") for kind in kinds) and body.get("tool_choice") != "none"

    def set_efforts(self, body: Json, effort: str | None, updates: tuple[str, ...]) -> Json:
        if effort is None:
            body = self.remove_param(body, "reasoning.effort")
        else:
            body = {**body, "reasoning": {**as_object(body.get("reasoning")), "effort": PolicyEffort(effort)}}
        if updates:
            efforts = iter(updates)
            body["input"] = [
                {**item, "reasoning": {**item["reasoning"], "effort": next(efforts)}}
                if _read_updated_effort(as_object(item))
                else item
                for item in body["input"]
            ]
        return body

    def disable_storage(self, body: Json, *, is_openai: bool) -> Json:
        return {**body, "store": False}

    def add_stream_usage(self, body: Json) -> Json:
        return body  # its last event always has it

    def remove_param(self, body: Json, param: str) -> Json:
        outer, _, inner = param.partition(".")
        body = dict(body)
        rest = {key: value for key, value in as_object(body.pop(outer, None)).items() if key != inner}
        return {**body, outer: rest} if inner and rest else body

    def append_message(self, body: Json, text: str) -> Json:
        return {**body, "input": [*self.get_messages(body), {"role": "user", "content": text}]}

    def get_messages(self, body: Json) -> list[Any]:
        items = body.get("input") or []
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def requests_json(self, body: Json) -> bool:
        return as_object(as_object(body.get("text")).get("format")).get("type") in ("json_schema", "json_object")

    def append_prefix(self, body: Json, written: PartialOutput, how: Continuation) -> Json:
        *closed, last = build_items(written)
        return {**body, **how.request, "input": [*self.get_messages(body), *closed, {**last, "status": "incomplete"}]}

    def parse_response(self, data: Json, dialect: Dialect) -> ResponseSummary:
        reason = data.get("status")
        ending = "failed" if reason is None and data.get("error") else dialect.classify_ending(reason)
        if reason == "incomplete":
            reason = as_object(data.get("incomplete_details")).get("reason")
            ending = dialect.classify_ending(reason) if reason else "length"
            ending = "stopped" if ending == "finished" else ending

        items = data.get("output") or []
        kinds = [item.get("type") for item in items]
        has_other_items = len(kinds) > kinds.count("message") + kinds.count("reasoning")
        reasoning = items[kinds.index("reasoning")] if "reasoning" in kinds else {}
        thought = bool(reasoning.get("content") or (dialect.summary_is_thinking and reasoning.get("summary")))
        is_empty = not has_other_items and "message" not in kinds
        if kinds and kinds[-1] == "message" and not has_other_items:
            parts = items[-1].get("content")
            text = extract_text(parts[0] if type(parts) is list and parts else parts)
            if not text or text.isspace() or opens_with_thinking(text, dialect):
                (content,) = self.parse_contents(data, dialect)
                thought = thought or (bool(content.thinking) and not reasoning)
                is_empty = not content.is_usable
        billed = read_usage(data, USAGE_NAMES, dialect, thought=thought)
        if has_other_items or data.get("tool_usage"):
            billed = _add_tool_use(billed, data)
        return ResponseSummary(data, ending, reason, billed, 1, 1, is_empty, thought, "function_call" in kinds)

    def parse_contents(self, data: Json, dialect: Dialect) -> list[Content]:
        items = as_objects(data.get("output"))
        thoughts = [item for item in items if item.get("type") == "reasoning"]
        messages = [item for item in items if item.get("type") == "message" and item.get("phase") != "commentary"]
        parts = [part for item in messages for part in as_objects(item.get("content"))]
        inline_thinking, text = split_text(extract_text(parts), dialect)

        calls, has_partial_call, last_arguments = [], False, ""
        for item in items:
            if (kind := item.get("type")) in (*CALLER_ITEMS, "image_generation_call"):
                arguments = item.get("arguments", item.get("input"))
                is_unreadable = False
                if kind == "function_call" and item is items[-1]:
                    last_arguments = as_text(arguments) or ""
                    is_unreadable = not is_json(last_arguments)
                if is_unreadable or item.get("status") in ("incomplete", "in_progress"):
                    has_partial_call = True
                else:
                    calls.append((item.get("name") or kind, arguments or ""))
        content = Content(
            text=text,
            thinking=extract_text(thoughts) + inline_thinking,
            has_reasoning=bool(thoughts or inline_thinking),
            calls=calls,
            has_partial_call=has_partial_call,
            is_refusal=any(part.get("refusal") for part in parts),
            had_side_effects=any(item.get("type") not in SIDE_EFFECT_FREE_ITEMS for item in items),
            last_arguments=last_arguments,
        )
        return [content]

    def parse_output(self, data: Json, dialect: Dialect) -> PartialOutput | None:
        items = [item for item in as_objects(data.get("output")) if item.get("type") not in CALLER_ITEMS]
        # A summary is not the thinking itself.
        texts = {item.get("type"): extract_text(item.get("content")) for item in items}
        if len(texts) < len(items) or texts.keys() - {"reasoning", "message"}:
            return None
        return PartialOutput(texts.get("reasoning", ""), texts.get("message", ""))

    def join_continuation(self, data: Json, prefix: ContinuationPrefix, dialect: Dialect) -> Json | None:
        later, usage = self.parse_output(data, dialect), as_object(data.get("usage"))
        whole = later and prefix.join_output(
            later, added_input_tokens=count_added_input(prefix.usage, usage, USAGE_NAMES)
        )
        if not whole:
            return None
        usage = join_usage(prefix.usage, usage, USAGE_NAMES, dialect)
        return {**self.replace_output(data, whole, dialect), "usage": usage or None}

    def replace_output(self, data: Json, output: PartialOutput, dialect: Dialect) -> Json:
        items = as_objects(data.get("output"))
        own: dict[object, Json] = {item.get("type"): item for item in items}
        texts = [
            replace_item_text(own.get(item["type"], item), extract_text(item["content"]))
            for item in build_items(output)
        ]
        return {**data, "output": texts + [item for item in items if item.get("type") in CALLER_ITEMS]}


RESPONSES: Api = Responses()


def _read_settings(body: Json, reasoning: Json) -> tuple[Setting, ...]:
    settings: list[Setting] = [(name, normalize_setting(body[name])) for name in _SETTINGS if name in body]
    settings += [(f"reasoning.{name}", as_text(reasoning[name])) for name in ("mode", "summary") if reasoning.get(name)]
    if "text" in body and (verbosity := as_object(body["text"]).get("verbosity")):
        settings.append(("text.verbosity", as_text(verbosity)))
    if "message.output_text.logprobs" in (body.get("include") or ()):
        settings.append(("include", True))
    return tuple(settings)


def _is_tool_result(item: object) -> bool:
    return str(as_object(item).get("type")).endswith(("_output", "_response"))


def _is_persistent(reasoning: Json) -> bool:
    return "experimental" in reasoning and bool(as_object(reasoning["experimental"]).get("persistent"))


def _read_updated_effort(item: Json) -> str | None:
    is_update = item.get("type") == "configuration_update"
    return as_text(as_object(item.get("reasoning")).get("effort")) if is_update else None


def build_items(written: PartialOutput) -> list[Json]:
    reasoning: Json = {"id": "rs_continued", "type": "reasoning", "summary": [], "status": "completed"}
    message: Json = {"id": "msg_continued", "type": "message", "role": "assistant", "status": "completed"}
    return [replace_item_text(item, text) for item, text in zip((reasoning, message), written, strict=True) if text]


def replace_item_text(item: Json, text: str) -> Json:
    """A reasoning item or a message, with this text in place of its own."""
    empty = {"type": "output_text", "annotations": []} if item.get("type") == "message" else {"type": "reasoning_text"}
    part = next(iter(as_objects(item.get("content"))), empty)
    return {**item, "content": [{**part, "text": text}]}


def _add_tool_use(billed: BilledUsage, data: Json) -> BilledUsage:
    items = as_objects(data.get("output"))
    kinds = [item.get("type") for item in items]
    billable = as_count(as_object(as_object(data.get("tool_usage")).get("web_search")).get("num_requests"))
    actions = [as_object(item.get("action")).get("type") for item in items if item.get("type") == "web_search_call"]
    return billed._replace(
        web_searches=sum(action in ("search", None) for action in actions) if billable is None else billable,
        file_searches=kinds.count("file_search_call"),
        partial=billed.partial or any(kind not in _PRICED_ITEMS for kind in kinds),
    )
