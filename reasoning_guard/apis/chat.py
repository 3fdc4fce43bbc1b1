"""Reads and writes the requests and responses of the Chat Completions API."""

from typing import Any, get_args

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
from reasoning_guard.apis.controls import PolicyEffort, apply_field_edits
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.repeatability import find_repeat_hazard, list_hosted_tools
from reasoning_guard.apis.thinking import opens_with_thinking, split_message, split_text
from reasoning_guard.apis.usage import UsageNames, count_added_input, join_usage, read_usage
from reasoning_guard.apis.wire import Json, as_count, as_object, as_objects, as_text, is_incomplete_json, is_json
from reasoning_guard.registry.facts import RANK
from reasoning_guard.registry.host_facts import Continuation, Ending
from reasoning_guard.reports import ApiName

_SETTINGS = frozenset(
    {"temperature", "top_p", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs"}
    | {"stop", "n", "logit_bias", "prediction", "functions", "audio"}
)
USAGE_NAMES = UsageNames("prompt_tokens", "completion_tokens", "prompt_tokens_details", "completion_tokens_details")
_ENDINGS_BY_SEVERITY = get_args(Ending)
"""When choices end differently, the first of these is the ending of the response."""


class Chat:
    name: ApiName = "chat"
    title = "Chat Completions"
    other_api = "client.responses"
    effort_param = "reasoning_effort"
    messages_param = "messages"
    usage_names = USAGE_NAMES
    cap_names: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    may_hide_truncation = False
    loses_reasoning = True
    has_reusable_ids = False

    def describe_request(self, body: Json, *, streams: bool) -> RequestKey:
        settings: list[Setting] = [(name, normalize_setting(body[name])) for name in body if name in _SETTINGS]
        if "tools" in body and any(tool.get("type") == "function" for tool in as_objects(body["tools"])):
            settings.append(("tools", True))
        if body.get("verbosity"):
            settings.append(("verbosity", as_text(body["verbosity"])))
        effort = as_text(body.get("reasoning_effort"))
        if effort is None and "reasoning_effort" in body:
            settings.append(("reasoning_effort", None))
        # OpenRouter takes the Responses form on Chat. Given both, the higher is the one to bound.
        if nested := as_object(body["reasoning"]).get("effort") if "reasoning" in body else None:
            effort = max(filter(None, (effort, as_text(nested))), key=lambda each: RANK.get(each, len(RANK)))
        messages = body.get("messages")
        last_message = messages[-1] if messages and isinstance(messages, (list, tuple)) else None
        hosted_tools = list_hosted_tools([body]) if "tools" in body else []
        return RequestKey(
            model=as_text(body.get("model")) or "",
            caps=read_caps(body, self.cap_names),
            effort="none" if effort == "off" else effort,  # SGLang's other word for it
            is_policy_effort=PolicyEffort in (type(body.get("reasoning_effort")), type(nested)),
            settings=tuple(settings),
            choices=as_count(body.get("n")) or 1,
            streams=streams,
            lacks_usage=streams and as_object(body.get("stream_options")).get("include_usage") is None,
            is_prewarm=is_prewarm(body),
            names_tier=body.get("service_tier") is not None,
            requests_json="response_format" in body and self.requests_json(body),
            follows_tool_result=as_object(last_message).get("role") == "tool",
            is_prefilled=as_object(last_message).get("role") == "assistant",
            repeat_hazard=find_repeat_hazard(body, hosted_tools),
            has_hosted_tools=bool(hosted_tools) or body.get("web_search_options") is not None,
        )

    def build_request(self, model: str, instructions: str, text: str) -> Json:
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        return {"model": model, "messages": messages}

    def add_schema(self, body: Json, name: str, schema: Json) -> Json:
        shape = {"name": name, "schema": schema, "strict": True}
        return {**body, "response_format": {"type": "json_schema", "json_schema": shape}}

    def get_schema(self, body: Json) -> Json:
        return as_object(as_object(as_object(body.get("response_format")).get("json_schema")).get("schema"))

    def offers_tools(self, body: Json) -> bool:
        return bool(body.get("tools") or body.get("functions")) and body.get("tool_choice") != "none"

    def set_efforts(self, body: Json, effort: str | None, updates: tuple[str, ...]) -> Json:
        # On Ollama a `reasoning` object, even an empty one, hides `reasoning_effort`.
        path = "reasoning.effort" if isinstance(body.get("reasoning"), dict) else "reasoning_effort"
        return apply_field_edits(body, [("reasoning_effort", None), (path, effort and PolicyEffort(effort))])

    def disable_storage(self, body: Json, *, is_openai: bool) -> Json:
        # Other servers store nothing unless asked, and some refuse the field.
        return {**self.remove_param(body, "metadata"), "store": False} if is_openai or body.get("store") else body

    def add_stream_usage(self, body: Json) -> Json:
        return {**body, "stream_options": {**as_object(body.get("stream_options")), "include_usage": True}}

    def remove_param(self, body: Json, param: str) -> Json:
        return {key: value for key, value in body.items() if key != param}

    def append_message(self, body: Json, text: str) -> Json:
        return {**body, "messages": [*self.get_messages(body), {"role": "user", "content": text}]}

    def get_messages(self, body: Json) -> list[Any]:
        return body.get("messages") or []

    def requests_json(self, body: Json) -> bool:
        return as_object(body.get("response_format")).get("type") in ("json_schema", "json_object")

    def append_prefix(self, body: Json, written: PartialOutput, how: Continuation) -> Json:
        message = {"role": "assistant", "content": written.text, **how.message}
        if written.thinking and how.thinking_field:
            message[how.thinking_field] = written.thinking
        elif written.thinking:
            answer = how.closer + written.text if written.text else ""
            message["content"] = how.opener + written.thinking + answer
        return {**body, **how.request, "messages": [*self.get_messages(body), message]}

    def parse_response(self, data: Json, dialect: Dialect) -> ResponseSummary:
        choices = data.get("choices") or ()
        reason = choices[0].get("finish_reason") if choices else "error" if data.get("error") else None
        at_limit = 1
        if len(choices) > 1:
            reasons = [choice.get("finish_reason") for choice in choices]
            reason = min(reasons, key=lambda reason: _ENDINGS_BY_SEVERITY.index(dialect.classify_ending(reason)))
            at_limit = sum(dialect.classify_ending(reason) == "length" for reason in reasons) or len(choices)

        message = (choices and choices[0].get("message")) or {}
        thinking, text = split_message(message, dialect)
        is_empty, has_calls = False, bool(message.get("tool_calls") or message.get("function_call"))
        if not text or text.isspace() or opens_with_thinking(text, dialect):
            contents = self.parse_contents(data, dialect)
            thinking = contents[0].thinking if contents else None
            has_media = message.get("images") or has_any_value(message.get("audio"))
            is_empty = not (has_media or any(content.is_usable or content.calls for content in contents))
        billed = read_usage(data, USAGE_NAMES, dialect, thought=bool(thinking))
        if len(choices) > 1 and not dialect.host.usage_covers_all_choices:
            billed = billed._replace(partial=True)
        return ResponseSummary(
            data,
            dialect.classify_ending(reason),
            reason,
            billed,
            choices=len(choices) or 1,
            choices_at_limit=at_limit,
            is_empty=is_empty,
            shows_thinking=bool(thinking),
            has_calls=has_calls,
        )

    def parse_contents(self, data: Json, dialect: Dialect) -> list[Content]:
        return [_parse_choice(choice, dialect) for choice in as_objects(data.get("choices"))]

    def parse_output(self, data: Json, dialect: Dialect) -> PartialOutput | None:
        choices = as_objects(data.get("choices"))
        if len(choices) != 1:
            return None
        message = as_object(choices[0].get("message"))
        if message.get("images") or has_any_value(message.get("audio")) or message.get("refusal"):
            return None
        thinking, text = split_message(message, dialect)
        return PartialOutput(thinking or "", text)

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
        choice = data["choices"][0]
        return {
            **data,
            "choices": [
                {**choice, "message": replace_message_output(as_object(choice.get("message")), output, dialect)}
            ],
        }


CHAT: Api = Chat()


def replace_message_output(message: Json, written: PartialOutput, dialect: Dialect) -> Json:
    """A message or a delta, with this thinking and text in place of its own."""
    how, message = dialect.host.continuation, dict(message)
    fields = [field for field in dialect.host.thinking_fields if isinstance(message.get(field), str)]
    if written.thinking and not fields:
        fields = [(how and how.thinking_field) or "reasoning_content"]
    message |= dict.fromkeys(fields, written.thinking)
    return {**message, "content": written.text} if written.text or message.get("content") else message


def has_any_value(value: object) -> bool:
    """Some servers send every field of the schema, empty."""
    return any(as_object(value).values())


def _parse_choice(choice: Json, dialect: Dialect) -> Content:
    message = as_object(choice.get("message"))
    thinking, text = split_message(message, dialect)
    inline, text = split_text(text or as_object(message.get("audio")).get("transcript") or "", dialect)
    calls = [as_object(call.get("function") or call.get("custom")) for call in as_objects(message.get("tool_calls"))]
    calls = list(filter(has_any_value, [*calls, as_object(message.get("function_call"))]))
    arguments = as_text(calls[-1].get("arguments")) or "" if calls else ""
    # Several servers say `tool_calls` of a call that they truncated.
    was_truncated = dialect.classify_ending(choice.get("finish_reason")) != "finished"
    has_partial_call = bool(calls) and (not is_json(arguments) if was_truncated else is_incomplete_json(arguments))
    return Content(
        text=text,
        thinking=thinking or inline,
        has_reasoning=bool(inline) or (thinking is not None and not thinking.isspace()),
        calls=[(call.get("name") or "", call.get("arguments") or call.get("input") or "") for call in calls],
        has_partial_call=has_partial_call,
        is_refusal=bool(message.get("refusal")),
        had_side_effects=bool(message.get("executed_tools")),
        last_arguments=arguments,
    )
