"""Servers word the same rejection in many ways."""

import openai
import pytest

from tests.call.dialect_server import ASK, Server, build_completion

REPAIR = {"on_invalid": "repair", "headroom": "off"}


def build_rejection(message, **details):
    return 400, {"error": {"message": message, **details}}


@pytest.mark.parametrize(
    ("error", "repaired"),
    [
        (build_rejection("Invalid reasoning_effort: minimal. Valid values are: high, medium"), "medium"),
        ((400, [{"error": {"message": "reasoningEffort must be one of LOW, HIGH"}}]), "low"),
        ((422, {"detail": [{"loc": ["body", "reasoning_effort"], "msg": "Input should be 'high'"}]}), "high"),
        (build_rejection("Provider returned error", metadata={"raw": "effort takes 'medium' or 'high'"}), "medium"),
        (build_rejection('think value "minimal" is not supported for this model'), "low"),
        (build_rejection("`reasoning_effort` must be one of `none` or `default`"), None),
        (build_rejection('"gemma3" does not support thinking'), None),
        ((400, {"error": "Model m does not support parameter reasoningEffort."}), None),
    ],
)
def test_a_refused_effort_is_read_by_what_the_error_mentions(error, repaired):
    server = Server(error, build_completion(), defaults=REPAIR)
    server.chat(reasoning_effort="minimal")
    assert server.sent[1].get("reasoning_effort") == repaired


@pytest.mark.parametrize("on_invalid", ["raise", "repair"])
@pytest.mark.parametrize(
    ("message", "refused_options", "other_options"),
    [
        ("reasoning_effort must be 'low'", {"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ("temperature is output_tokens of range", {"temperature": 1.9}, {"temperature": 0.2}),
        ("top_p must be 1 when sampling greedily", {"top_p": 0.9, "temperature": 0}, {"top_p": 0.9}),
        ("Thinking does not support this tool_choice", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
    ],
)
def test_a_refusal_blocks_nothing_that_was_not_refused(on_invalid, message, refused_options, other_options):
    server = Server(build_rejection(message), build_completion(), defaults={"on_invalid": on_invalid})
    try:
        server.chat(**refused_options)
    except openai.BadRequestError:
        assert len(server.sent) == 1
    server.chat(**other_options)
    assert other_options.items() <= server.sent[-1].items()


def test_a_reading_that_the_corrected_request_disproves_is_forgotten():
    error = build_rejection("messages[0] is invalid in {'temperature': 0.2, 'messages': []}")
    server = Server(error, error, build_completion(), defaults=REPAIR)
    with pytest.raises(openai.BadRequestError):
        server.chat(temperature=0.2)
    server.chat(temperature=0.2)
    assert [body.get("temperature") for body in server.sent] == [0.2, None, 0.2]


@pytest.mark.parametrize(
    ("message", "lowered", "is_remembered"),
    [
        ("Invalid max_tokens value, the valid range is [1, 8192]", 8192, True),
        ("max_tokens: 9000 > 4096, the maximum for model-3-20240307", 4096, True),
        ("maxOutputTokens runs from 1 (inclusive) to 8193 (exclusive)", 8192, True),
        ("max_tokens must be lower than 4096", 4095, True),
        ("max_tokens must be <= 4096", 4096, True),
        ("max_tokens的范围是[1,1024]", 1024, True),
        ("The context length is 9216. You requested 9500 tokens (500 in the messages)", 8716, False),
        ("input length and `max_tokens` exceed the context limit: 195000 + 9000 > 200000", 5000, False),
    ],
)
def test_under_repair_a_cap_above_a_stated_limit_is_lowered(message, lowered, is_remembered):
    server = Server(build_rejection(message), build_completion(), defaults=REPAIR)
    assert "cap_lowered" in [change.cause for change in server.chat(max_tokens=9000).changes]
    server.chat(max_tokens=9000)
    assert server.caps == [9000, lowered, lowered if is_remembered else 9000]

    with pytest.raises(openai.BadRequestError):
        Server(build_rejection(message), build_completion()).chat(max_tokens=9000)


def test_a_limit_that_may_depend_on_the_prompt_or_on_credit_is_not_applied_to_other_calls():
    server = Server(build_rejection("max_tokens is too large: 192 are left"), build_completion(), defaults=REPAIR)
    server.client.chat.completions.create(model="m", messages=ASK * 500, max_tokens=9000)
    server.chat(max_tokens=9000)
    assert server.caps == [9000, 192, 9000]
    with pytest.raises(openai.APIStatusError):
        Server((402, {"error": "Use fewer max_tokens: you can afford 37"}), defaults=REPAIR).chat(max_tokens=9000)


@pytest.mark.parametrize("message", ["max_tokens is wrong (error 400)", "At most 128 tools", "Nope"])
def test_a_cap_is_not_lowered_on_a_guess(message):
    server = Server(build_rejection(message), build_completion(), defaults=REPAIR)
    with pytest.raises(openai.BadRequestError):
        server.chat(max_tokens=9000)
    assert server.caps == [9000]
