"""Builds the requests of a run, and rejects those that cannot be sent unchanged or scored."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from reasoning_guard.apis import APIS, detect_api
from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.guard.preview import Previewer
from reasoning_guard.lab.analysis.known_answers import parse_structure
from reasoning_guard.lab.data.cells import format_names, normalize_column_name
from reasoning_guard.lab.data.questions import Question
from reasoning_guard.lab.data.records import Setting, Task
from reasoning_guard.lab.data.requests import SETTING_FIELDS, check_repeatable
from reasoning_guard.lab.errors import LabError, prefix_errors
from reasoning_guard.policy.labels import LabelSet
from reasoning_guard.reports import ApiName
from reasoning_guard.sampling.reader import Reader

PASSTHROUGH_ROUTE = "lab/as-given"
"""The route on which the guard changes neither the cap nor the effort."""
PASSTHROUGH_RULES = {"headroom": "off", "truncation_retries": 0, "raise_on": "never"}


def choose_api(questions: Sequence[Question], named: ApiName | None, instructions: str | None) -> ApiName:
    """Full requests determine the API. Otherwise it is `named`, or Chat Completions."""
    if named not in (None, *APIS):
        raise LabError(f"api must be chat or responses, not {named!r}.")
    apis = {detect_api(question.request).name for question in questions if question.request}
    if apis and instructions:
        raise LabError("instructions cannot be combined with full requests, which have their own.")
    if len(apis := apis | ({named} if named else set())) > 1:
        raise LabError("A run takes one API, and its requests must be written for it: 'messages' or 'input'.")
    return apis.pop() if apis else "chat"


def build_shared_fields(api: ApiName, request: Mapping[str, Any] | None, schema: Mapping[str, Any] | None) -> Json:
    """Return the fields that are added to every request."""
    fields: Json = to_jsonable_python(dict(request or {}))
    if reserved := sorted((SETTING_FIELDS - {"stream_options"} | {"messages", "input", "reasoning"}) & fields.keys()):
        raise LabError(f"The request cannot set {', '.join(reserved)} in the lab.")
    with prefix_errors("The fields of every request"):
        check_repeatable(APIS[api], fields)
    if schema is None:
        return fields
    if not {"type", "properties", "anyOf", "$ref"} & schema.keys():
        raise LabError('The schema must be a JSON Schema itself, such as {"type": "object", "properties": ...}.')
    added = APIS[api].add_schema({}, "answer", to_jsonable_python(dict(schema)))
    return fields | {name: {**as_object(fields.get(name)), **value} for name, value in added.items()}


class RequestBuilder:
    def __init__(self, task: Task, previewer: Previewer) -> None:
        self._task, self._api, self._previewer = task, APIS[task.api], previewer
        self._labels = LabelSet(task.choices) if task.choices else None

    def build_request(self, setting: Setting, question: Question) -> Json:
        body = self._task.get_request_fields(question)
        if question.request is None:
            body |= self._build_conversation(self._task.instructions, question.text)
        return self._apply_setting(body, setting)

    def create_reader(self, setting: Setting, question: Question) -> Reader:
        context = self._previewer.preview_request(
            self._api.build_request(setting.model, "", ""), route=PASSTHROUGH_ROUTE
        ).context
        return Reader(context, self._task.get_request_fields(question), setting.effort, self._labels)

    def replace_cap(self, body: Json, cap: int | None) -> Json:
        return body | {name: cap for name in self._api.cap_names if cap and name in body}

    def check_setting(self, setting: Setting) -> None:
        """Check each full request, since any of them may set a parameter that the model rejects."""
        questions = self._task.questions
        for number, question in enumerate(questions, start=1):
            if number == 1 or question.request:
                name = f"{setting}, question {number}" if question.request else str(setting)
                self.check_body(name, self.build_request(setting, question))

    def check_body(self, name: str, body: Json) -> None:
        preview = self._previewer.preview_request(body, route=PASSTHROUGH_ROUTE)
        max_output_tokens = preview.context.model.max_output_tokens
        if max_output_tokens and (preview.plan.key.cap or 0) > max_output_tokens:
            raise LabError(f"{name}: the model writes at most {max_output_tokens:,} tokens.")
        if refusal := preview.plan.validation.refusal:
            raise LabError(f"{name}: {refusal.message.partition(' If your gateway')[0]}")

    def _build_conversation(self, instructions: str | None, text: str) -> Json:
        if instructions:
            return self._api.build_request("", instructions, text)
        return {"messages": [{"role": "user", "content": text}]} if self._task.api == "chat" else {"input": text}

    def _apply_setting(self, body: Json, setting: Setting) -> Json:
        # The cap is sent as the caller's own, since the guard reverts a cap that it chose if the server rejects it.
        body = {**body, "model": setting.model} | ({self._api.cap_names[0]: setting.cap} if setting.cap else {})
        return self._api.set_efforts(body, setting.effort, ()) if setting.effort else body


def check_schema(request: Json, field: str | None, known: str) -> None:
    """Raise `LabError` if no response that fits the request's schema could have `field` or the `known` answer."""
    shape = as_object(request.get("response_format")).get("json_schema") or as_object(request.get("text")).get("format")
    schema = {} if request.get("tools") else as_object(as_object(shape).get("schema"))
    for name in field.split(".") if field else ():
        if (properties := as_object(schema.get("properties"))) and name not in properties:
            raise LabError(f"the schema has no field {field!r}. It has {format_names(list(properties))}.")
        schema = as_object(properties.get(name))
    names, answer = list(as_object(schema.get("properties"))), parse_structure(known)
    if isinstance(answer, dict):
        missing_names = [
            name for name in answer if normalize_column_name(name) not in map(normalize_column_name, names)
        ]
        if missing_names and schema.get("additionalProperties") is False:
            raise LabError(f"the schema lacks the known field {missing_names[0]!r}. It has {format_names(names)}.")
    elif known and len(names) > 1 and schema.get("type") == "object":
        raise LabError(
            f"its known answer is one value, and a response has {format_names(names)}. Name one with --field."
        )
