"""In-process mocks of each server's reasoning controls. They share no data with the registry."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import httpx2

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
LOCAL_URL = "http://127.0.0.1:9/v1"
TEMPLATE_SWITCH = {"chat_template_kwargs.enable_thinking": False}
PROMPT_TOKENS, THINKING_TOKENS, ANSWER_TOKENS = 100, 300, 30


def get_field(body, path):
    for name in path.split("."):
        body = body.get(name) if isinstance(body, dict) else None
    return body


def build_error(status, message, **headers):
    return httpx2.Response(status, json={"error": {"message": message}}, headers=headers)


@dataclass
class FakeServer:
    url: str = LOCAL_URL
    signs: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    cap_names: tuple = ("max_completion_tokens", "max_tokens", "max_output_tokens")
    cap_bounds_reasoning: bool = True
    efforts: tuple | None = None
    """`None` accepts any string."""
    effort_acts: bool = True
    """Whether `none` switches reasoning off, and a level switches it on."""
    prompt_names_level: bool = False
    reasons: bool = True
    reasons_by_default: bool = True
    switches: dict = field(default_factory=dict)
    budget_field: str | None = None
    budget_enables_thinking: bool = False
    thinking_field: str | None = "reasoning_content"
    count: str | None = "details"
    """Where usage has the reasoning count: `details`, `zero`, `total` or nowhere."""
    continues: Callable = lambda body, message: False
    validate: Callable = lambda body: None
    """Returns the message of a 400, or a response."""
    requests: list = field(default_factory=list, init=False)
    billed_tokens: int = field(default=0, init=False)
    thinking_tokens: int = field(default=0, init=False)
    """Of the last response."""

    def create_http_client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self.handle_request))

    def handle_request(self, request):
        if not request.url.path.endswith(("/v1/chat/completions", "/v1/responses", "/openai/chat/completions")):
            document = self.metadata.get(request.url.path)
            return httpx2.Response(200, json=document) if document else build_error(404, "Not Found")
        self.requests.append(body := json.loads(request.content))
        effort = body.get("reasoning_effort") or get_field(body, "reasoning.effort")
        if error := self.validate(body):
            return build_error(400, error) if isinstance(error, str) else error
        if effort and self.efforts is not None and effort not in self.efforts:
            return build_error(400, f"Invalid reasoning effort {effort!r}")
        tokens, is_truncated = self._generate_tokens(body, effort)
        self.thinking_tokens = sum(kind == "thinking" for kind, _ in tokens)
        input_tokens = PROMPT_TOKENS + len(effort or "") * self.prompt_names_level + 20 * bool(_get_prefix(body))
        self.billed_tokens += input_tokens
        build = self._build_chat if "messages" in body else self._build_responses
        whole, build_delta, closing_events = build(tokens, input_tokens, is_truncated)
        if not body.get("stream"):
            self.billed_tokens += len(tokens)
            return httpx2.Response(200, json=whole)

        def generate_events():
            for kind, text in tokens:
                self.billed_tokens += 1
                if kind == "text" or self.thinking_field:
                    yield build_delta(kind, text)
            yield from closing_events

        content = (f"data: {json.dumps(event)}\n\n".encode() for event in generate_events())
        return httpx2.Response(200, content=content, headers={"content-type": "text/event-stream"})

    def _generate_tokens(self, body, effort):
        budget = self.budget_field and get_field(body, self.budget_field)
        is_on = effort != "none" if effort and self.effort_acts else self.reasons_by_default
        is_on = is_on or bool(budget and self.budget_enables_thinking)
        for path, off in self.switches.items():
            is_on = is_on if get_field(body, path) is None else get_field(body, path) != off
        length = min(THINKING_TOKENS, THINKING_TOKENS if budget is None else budget) if is_on and self.reasons else 0
        thinking = [("thinking", f" w{index:02}") for index in range(length)]
        answer = [("text", f" {101 + index}") for index in range(ANSWER_TOKENS)]
        if (message := _get_prefix(body)) and self.continues(body, message):
            thinking, answer = ([("thinking", " 74")], answer) if thinking else ([], [("text", " 74"), *answer])
        cap = next((body[name] for name in self.cap_names if name in body), 10_000)
        tokens = (thinking + answer)[:cap] if self.cap_bounds_reasoning else thinking + answer[:cap]
        return tokens, len(tokens) < len(thinking + answer)

    def _build_usage(self, names, input_tokens, output_tokens):
        usage = {f"{names[0]}_tokens": input_tokens, "total_tokens": input_tokens + output_tokens}
        usage[f"{names[1]}_tokens"] = output_tokens - self.thinking_tokens * (self.count == "total")
        if self.count in ("details", "zero"):
            usage[f"{names[1]}_tokens_details"] = {"reasoning_tokens": self.thinking_tokens * (self.count != "zero")}
        return usage

    def _build_chat(self, tokens, input_tokens, is_truncated):
        top = {"id": "chat-1", "created": 1, "model": "m", **self.signs}
        usage = self._build_usage(("prompt", "completion"), input_tokens, len(tokens))
        ending = {"index": 0, "finish_reason": "length" if is_truncated else "stop"}
        names = {"thinking": self.thinking_field, "text": "content"}
        message = {"role": "assistant"} | {name: _join_text(tokens, kind) for kind, name in names.items() if name}
        return (
            {**top, "choices": [{**ending, "message": message}], "usage": usage},
            lambda kind, text: {**top, "choices": [{"index": 0, "delta": {names[kind]: text}}]},
            [{**top, "choices": [{**ending, "delta": {}}]}, {**top, "choices": [], "usage": usage}],
        )

    def _build_responses(self, tokens, input_tokens, is_truncated):
        thinking, text = _join_text(tokens, "thinking"), _join_text(tokens, "text")
        parts = [{"type": "reasoning_text", "text": thinking}] if self.thinking_field else []
        output = [{"type": "reasoning", "summary": [], "content": parts}] if thinking else []
        output += [{"type": "message", "content": [{"type": "output_text", "text": text}]}] if text else []
        status = "incomplete" if is_truncated else "completed"
        usage = self._build_usage(("input", "output"), input_tokens, len(tokens))
        whole = {"id": "resp-1", "model": "m", "status": status, "output": output, "usage": usage}
        names = {"thinking": "response.reasoning_text.delta", "text": "response.output_text.delta"}
        return (
            whole,
            lambda kind, text: {"type": names[kind], "delta": text},
            [{"type": f"response.{status}", "response": whole}],
        )


def _join_text(tokens, expected_kind):
    return "".join(text for kind, text in tokens if kind == expected_kind)


def _get_prefix(body):
    items = body.get("messages") or body["input"]
    return items[-1] if isinstance(items, list) and items[-1].get("role") != "user" else None


def _validate_openai(body):
    known = {"model", "messages", "input", "stream", "stream_options", "reasoning_effort", "reasoning"}
    for name in body.keys() - known - {"max_completion_tokens", "max_output_tokens"}:
        return f"Unsupported parameter: {name!r} is not supported with this model."
    if body.get("reasoning", {}).keys() - {"effort"}:
        return "Unknown parameter in 'reasoning'."
    return None


def _validate_anthropic(body):
    if get_field(body, "thinking.type") == "enabled" and body["thinking"].get("budget_tokens", 0) < 1024:
        return "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
    return None


def _reject_effort_with(path):
    return lambda body: "reasoning_effort" in body and get_field(body, path) and f"Give only one of effort and {path}"


def _validate_context(body):
    cap = body.get("max_completion_tokens") or body.get("max_tokens") or 0
    return cap > 32_768 and f"This model's maximum context length is 32768 tokens. However, you requested {cap} tokens."


_GEMINI_BUDGET = "extra_body.google.thinking_config.thinking_budget"
_VLLM = FakeServer(
    signs={"system_fingerprint": "vllm-0.36"},
    metadata={"/v1/models": {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 32_768}]}},
    efforts=LEVELS,
    switches=TEMPLATE_SWITCH,
    budget_field="thinking_token_budget",
    thinking_field="reasoning",
    continues=lambda body, message: body.get("continue_final_message") and "reasoning_content" not in message,
    validate=_validate_context,
)
SERVERS = {
    "vllm": _VLLM,
    "gateway": replace(_VLLM, signs={}, metadata={}, cap_names=("max_tokens",)),
    "sglang": FakeServer(
        signs={"metadata": {"weight_version": "default"}},
        efforts=LEVELS,
        switches={**TEMPLATE_SWITCH, "thinking.type": "disabled"},
        continues=lambda body, message: body.get("continue_final_message") and message["content"],
    ),
    "llama.cpp": FakeServer(
        signs={"timings": {"predicted_n": 1}},
        metadata={
            "/v1/models": {"data": [{"id": "m", "meta": {"n_ctx": 2048}}]},
            "/props": {"chat_template_caps": {"supports_reasoning_effort": False}},
        },
        switches=TEMPLATE_SWITCH,
        budget_field="thinking_budget_tokens",
        count=None,
        continues=lambda body, message: "reasoning_content" in message,
    ),
    "ollama": FakeServer(
        signs={"system_fingerprint": "fp_ollama"},
        metadata={
            "/api/ps": {"models": [{"name": "m:latest", "context_length": 4096}]},
            "/api/show": {"template": "{{ if .Think }}<think>{{ end }}", "parameters": "num_predict    900"},
        },
        cap_names=("max_tokens", "max_output_tokens"),
        efforts=("none", "low", "medium", "high", "max"),
        thinking_field="reasoning",
        count=None,
    ),
    "openrouter": FakeServer(
        url="https://openrouter.ai/api/v1",
        metadata={"/api/v1/models": {"data": [{"id": "m", "context_length": 200_000}]}},
        cap_names=("max_tokens",),
        efforts=LEVELS,
        switches={"reasoning.enabled": False},
        budget_field="reasoning.max_tokens",
        thinking_field="reasoning",
        validate=_reject_effort_with("reasoning.max_tokens"),
    ),
    "deepseek": FakeServer(
        url="https://api.deepseek.com/v1",
        cap_names=("max_tokens",),
        efforts=("low", "medium", "high", "xhigh", "max"),
        switches={"thinking.type": "disabled"},
    ),
    "anthropic": FakeServer(
        url="https://api.anthropic.com/v1",
        effort_acts=False,
        reasons_by_default=False,
        thinking_field=None,
        count=None,
        validate=_validate_anthropic,
    ),
    "gemini": FakeServer(
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        efforts=LEVELS[:5],
        budget_field=_GEMINI_BUDGET,
        thinking_field=None,
        count="total",
        validate=_reject_effort_with(_GEMINI_BUDGET),
    ),
    "openai": FakeServer(
        url="https://api.openai.com/v1", efforts=LEVELS[1:5], thinking_field=None, validate=_validate_openai
    ),
}


def create_server(name, **changes):
    return replace(SERVERS[name], **changes)
