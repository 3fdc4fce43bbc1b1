"""Full requests as questions: which fields a setting replaces, and which the lab cannot send."""

from reasoning_guard.apis import detect_api
from reasoning_guard.apis.base import Api
from reasoning_guard.apis.wire import Json, as_objects
from reasoning_guard.lab.data.cells import InputRow, replace_surrogates
from reasoning_guard.lab.errors import LabError
from reasoning_guard.sampling.prompts import format_conversation

SETTING_FIELDS = frozenset(
    {"model", "reasoning_effort", "max_tokens", "max_completion_tokens", "max_output_tokens"}
    | {"stream", "stream_options"}
)
# These would make a call cost more than its cap says, or change something each time that it is repeated.
_UNREPEATABLE = ("background", "conversation", "previous_response_id", "prompt", "web_search_options", "functions")
_CLIENT_TOOL_TYPES = ("function", "custom", "namespace")


def parse_request_row(row: InputRow, other_keys: list[str]) -> Json | None:
    """Return the request that a row is, or has under `body` as a Batch API line does. Otherwise return `None`."""
    body = row["body"] if isinstance(row.get("body"), dict) else row
    if "messages" not in body and "input" not in body:
        return None
    excluded = {"id", "custom_id", "answer", *other_keys}
    api, request = detect_api(body), remove_setting_fields({name: body[name] for name in body if name not in excluded})
    messages = request.get("messages", request.get("input"))
    if not (messages and (isinstance(request.get("input"), str) or as_objects(messages) == messages)):
        raise LabError("a request needs a list of messages, or text as its input.")
    if api.get_messages(request)[-1].get("role") == "assistant":
        raise LabError("the request ends with the assistant's own response. Move that to 'answer'.")
    check_repeatable(api, request)
    return request


def remove_setting_fields(request: Json) -> Json:
    return detect_api(request).set_efforts(
        {name: request[name] for name in request if name not in SETTING_FIELDS}, None, ()
    )


def check_repeatable(api: Api, request: Json) -> None:
    refused = [name for name in _UNREPEATABLE if request.get(name) not in (None, False)]
    if request.get("n") not in (None, 1):
        refused.append("n")
    if refused:
        raise LabError(f"a request cannot set {', '.join(refused)} in the lab.")
    hosted = [
        str(tool.get("type")) for tool in as_objects(request.get("tools")) if tool.get("type") not in _CLIENT_TOOL_TYPES
    ]
    if (
        hazard := f"each sample would run {hosted[0]!r:.40}"
        if hosted
        else api.describe_request(request, streams=False).repeat_hazard
    ):
        raise LabError(f"the lab takes only your own functions as tools, since {hazard}.")


def format_request_text(request: Json) -> str:
    """Return the text for the HTML page, a scorer and the reader model, without images and files."""
    return replace_surrogates(format_conversation(None, detect_api(request).get_messages(request))) or "(no text)"
