import openai
import pytest

from reasoning_guard.testing import Refusal, StandIn, Turn

MODELS = {
    "strict": {
        "efforts": ["low", "medium", "max"],
        "chat_efforts": ["low", "medium"],
        "refuses": ["temperature", "penalties", "max_tokens", "chat_tools"],
        "max_output_tokens": 1000,
        "takes_n": False,
    },
    "optional": {
        "efforts": ["none", "low"],
        "default_effort": "low",
        "refuses_while_reasoning": ["top_p"],
        "refuses_with_effort": ["chat_tools"],
    },
    "plain": {"reasoning": False},
    "pro": {"apis": ["responses"]},
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def send(api, model, **request):
    client = openai.OpenAI(**StandIn(models=MODELS).options())
    if api == "chat":
        return client.chat.completions.create(model=model, messages=[], **request).choices[0].message.content
    return client.responses.create(model=model, input="hi", **request).output_text


@pytest.mark.parametrize(
    ("api", "model", "keywords", "param", "words"),
    [
        (
            "responses",
            "strict",
            {"reasoning": {"effort": "none"}},
            "reasoning.effort",
            "'medium', and 'max'.",
        ),
        ("chat", "strict", {"reasoning_effort": "max"}, "reasoning_effort", "are: 'low' and 'medium'."),
        ("chat", "strict", {"temperature": 0.5}, "temperature", "does not support 0.5"),
        ("responses", "strict", {"temperature": 1}, "temperature", "Unsupported parameter"),
        ("chat", "strict", {"presence_penalty": 1}, "presence_penalty", "Unsupported parameter"),
        ("chat", "strict", {"max_tokens": 50}, "max_tokens", "Use 'max_completion_tokens' instead."),
        ("chat", "strict", {"tools": TOOLS}, "reasoning_effort", "Function tools"),
        ("chat", "strict", {"n": 1}, "n", "Unsupported parameter"),
        ("chat", "strict", {"max_completion_tokens": 1001}, None, "at most 1000 completion tokens"),
        ("responses", "strict", {"max_output_tokens": 15}, "max_output_tokens", ">= 16, but got 15"),
        ("chat", "optional", {"top_p": 0.5}, "top_p", "Unsupported parameter"),
        (
            "chat",
            "optional",
            {"tools": TOOLS, "reasoning_effort": "low"},
            "reasoning_effort",
            "Function tools",
        ),
        ("responses", "plain", {"reasoning": {"effort": "low"}}, "reasoning.effort", "Unsupported parameter"),
        ("chat", "unheard-of", {"n": 1.5}, "n", "expected an integer"),
        ("chat", "unheard-of", {"n": -1}, "n", ">= 1, but got -1"),
        ("chat", "plain", {"max_tokens": "50"}, "max_tokens", "expected an integer"),
        ("responses", "unheard-of", {"max_output_tokens": "50"}, "max_output_tokens", "expected an integer"),
        ("chat", "pro", {}, "model", "only supported in v1/responses"),
    ],
)
def test_refused(api, model, keywords, param, words):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        send(api, model, **keywords)
    assert (caught.value.status_code, caught.value.param) == (404 if model == "pro" else 400, param)


@pytest.mark.parametrize(
    ("api", "model", "keywords"),
    [
        ("chat", "optional", {"top_p": 0.5, "reasoning_effort": "none", "tools": TOOLS}),
        ("chat", "optional", {"tools": TOOLS}),
        ("chat", "gpt-5", {"temperature": 1}),
        ("chat", "plain", {"n": 2.0, "max_tokens": 50.0}),
        ("chat", "unheard-of", {"temperature": 0.5, "reasoning_effort": "max", "n": 2}),
    ],
)
def test_accepted(api, model, keywords):
    assert send(api, model, **keywords) == "42"


@pytest.mark.parametrize(
    ("refusal", "error", "words", "requests"),
    [
        (Refusal.cap_spent(), openai.BadRequestError, "Could not finish the message", 1),
        (Refusal.context_overflow(4096, 5000), openai.BadRequestError, "context length is 4096", 1),
        (Refusal.too_large(100, 250), openai.RateLimitError, "Limit 100, Requested 250", 2),
        (Refusal.rate_limited(), openai.RateLimitError, "Rate limit reached", 2),
        (Refusal.server_error(), openai.InternalServerError, "had an error", 2),
    ],
)
def test_scripted_errors_are_free_and_quick_to_retry(connect, refusal, error, words, requests):
    model = StandIn(Turn(error=refusal))
    with pytest.raises(error, match=words) as caught:
        connect(model, max_retries=1).responses.create(model="o3", input="hi")
    assert (len(model.requests), model.bill.calls) == (requests, 0)
    assert caught.value.response.headers.get("retry-after-ms") == ("1" if requests > 1 else None)


@pytest.mark.parametrize(
    "keywords", [{"script": []}, {"script": "Paris"}, {"dialect": "vllm"}, {"models": {"m": {"effort": 1}}}]
)
def test_an_invalid_setup_fails_at_once(keywords):
    with pytest.raises(ValueError, match=r"at least one Turn|Unknown dialect|Extra inputs"):
        StandIn(**keywords)


def test_llama_cpp_also_refuses_a_count_that_is_not_a_number():
    client = openai.OpenAI(**StandIn(dialect="llama.cpp").options())
    with pytest.raises(openai.BadRequestError, match="expected an integer"):
        client.chat.completions.create(model="m", messages=[], max_tokens="50")
