"""The API's validation errors, in its wording. Unlike the guard, this enforces the registry's unverified facts too."""

from collections.abc import Iterator, Sequence

from reasoning_guard.registry.facts import Model
from reasoning_guard.registry.models import UNKNOWN
from reasoning_guard.testing._script import CAP_NAMES, Received, Refusal, is_integer, list_efforts

_FIELDS = {"penalties": ("frequency_penalty", "presence_penalty"), "logprobs": ("logprobs", "top_logprobs")}


def validate_counts(request: Received) -> Refusal | None:
    """Reject a cap or an `n` that no server accepts."""
    for name in (*CAP_NAMES[request.api], "n"):
        value = request.body.get(name)
        if value is not None and not is_integer(value):
            message = f"Invalid type for '{name}': expected an integer, but got {value!r:.80} instead."
            return Refusal(400, message, name, "invalid_type")
    n = request.body.get("n")
    return _build_too_small_error("n", n, minimum=1) if n is not None and n < 1 else None


def validate_request(request: Received, facts: Model) -> Refusal | None:
    if facts is UNKNOWN:
        return None
    checks = (_check_api, _check_efforts, _check_parameters, _check_cap, _check_choices)
    return next((refusal for check in checks for refusal in check(request, facts)), None)


def _check_api(request: Received, facts: Model) -> Iterator[Refusal]:
    if facts.apis is None or request.api in facts.apis:
        return
    if request.api == "chat":
        message = "This model is only supported in v1/responses and not in v1/chat/completions."
        yield Refusal(404, message, "model")
    else:
        message = f"The requested model '{request.model}' is not supported with the Responses API."
        yield Refusal(400, message, "model", "model_not_found")


def _check_efforts(request: Received, facts: Model) -> Iterator[Refusal]:
    allowed = facts.get_efforts(request.api)
    param = "reasoning_effort" if request.api == "chat" else "reasoning.effort"
    for effort in list_efforts(request.api, request.body):
        if allowed is None or effort in allowed:
            continue
        if not allowed:
            yield _build_unsupported_error(param)
            continue
        if request.api == "chat":
            problem = f"'reasoning_effort' does not support '{effort}' with this model"
        else:
            problem = f"'{effort}' is not supported with the '{request.model}' model"
        message = f"Unsupported value: {problem}. Supported values are: {_format_list(allowed)}."
        yield Refusal(400, message, param, "unsupported_value")


def _check_parameters(request: Received, facts: Model) -> Iterator[Refusal]:
    refused = facts.refuses
    if request.effort != "none":
        refused += facts.refuses_while_reasoning
        if list_efforts(request.api, request.body):
            refused += facts.refuses_with_effort
    body, chat = request.body, request.api == "chat"
    for parameter in refused:
        for name in _FIELDS.get(parameter, (parameter,)):
            value = body.get(name)
            if value is None or value is False:
                continue
            if chat and name == "max_tokens":
                yield _build_unsupported_error(name, " Use 'max_completion_tokens' instead.")
            elif not (chat and name == "temperature"):
                yield _build_unsupported_error(name)
            elif value != 1:
                message = (
                    f"Unsupported value: 'temperature' does not support {value} with this model. "
                    "Only the default (1) value is supported."
                )
                yield Refusal(400, message, name, "unsupported_value")
    if "logprobs" in refused and "message.output_text.logprobs" in (body.get("include") or ()):
        yield _build_unsupported_error("logprobs")
    if chat and "chat_tools" in refused and _has_function_tools(request):
        message = (
            f"Function tools with reasoning_effort are not supported for {request.model} in "
            "/v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
        yield Refusal(400, message, "reasoning_effort")


def _check_cap(request: Received, facts: Model) -> Iterator[Refusal]:
    cap, maximum = request.cap, facts.max_output_tokens
    if cap is None:
        return
    name, minimum = ("max_completion_tokens", 1) if request.api == "chat" else ("max_output_tokens", 16)
    if cap < minimum:
        yield _build_too_small_error(name, cap, minimum=minimum)
    if request.api == "chat" and maximum is not None and cap > maximum:
        message = (
            f"max_tokens is too large: {cap}. "
            f"This model supports at most {maximum} completion tokens, whereas you provided {cap}."
        )
        yield Refusal(400, message, code="invalid_value")


def _check_choices(request: Received, facts: Model) -> Iterator[Refusal]:
    n = request.body.get("n")
    if n is None:
        return
    if request.api == "responses" or facts.takes_n is False:
        yield _build_unsupported_error("n")
    elif facts.max_n is not None and n > facts.max_n:
        message = f"Invalid 'n': integer above maximum value. Expected a value <= {facts.max_n}, but got {n} instead."
        yield Refusal(400, message, "n", "integer_above_max_value")


def _has_function_tools(request: Received) -> bool:
    tools = request.body.get("tools") or ()
    return bool(request.body.get("functions")) or any(tool.get("type") == "function" for tool in tools)


def _build_too_small_error(name: str, value: int, *, minimum: int) -> Refusal:
    message = f"Invalid '{name}': integer below minimum value. Expected a value >= {minimum}, but got {value} instead."
    return Refusal(400, message, name, "integer_below_min_value")


def _build_unsupported_error(name: str, advice: str = "") -> Refusal:
    message = f"Unsupported parameter: '{name}' is not supported with this model.{advice}"
    return Refusal(400, message, name, "unsupported_parameter")


def _format_list(values: Sequence[str]) -> str:
    *rest, last = (f"'{value}'" for value in values)
    return f"{', '.join(rest)}{',' if len(rest) > 1 else ''} and {last}" if rest else last
