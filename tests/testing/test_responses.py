from statistics import median

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from reasoning_guard.apis.repetition import LoopDetector, find_trailing_loop
from reasoning_guard.apis.token_estimate import estimate_tokens
from reasoning_guard.testing import Bill, StandIn, Turn

MODEL = "gpt-5.2"
HI = [{"role": "user", "content": "hi"}]


def create_response(stand_in, **request):
    client = openai.OpenAI(**stand_in.options())
    return client.responses.create(**{"model": MODEL, "input": "hi", **request})


def create_completion(stand_in, **request):
    return openai.OpenAI(**stand_in.options()).chat.completions.create(model=MODEL, messages=HI, **request)


def test_both_apis_report_what_the_bill_holds(connect):
    model = StandIn(Turn("Paris", thinking=100, visible_tokens=5, input_tokens=30, cached_tokens=8))
    client = connect(model)
    response = client.responses.create(model=MODEL, input="hi")
    completion = client.chat.completions.create(model=MODEL, messages=HI)

    assert response.output_text == completion.choices[0].message.content == "Paris"
    assert response.usage.total_tokens == completion.usage.total_tokens == 135
    assert response.usage.output_tokens_details.reasoning_tokens == 100
    assert completion.usage.completion_tokens_details.reasoning_tokens == 100
    assert response.usage.input_tokens_details.cached_tokens == 8
    assert completion.usage.prompt_tokens_details.cached_tokens == 8
    assert model.bill == Bill(calls=2, input_tokens=60, output_tokens=210, reasoning_tokens=200)
    assert response._request_id != completion._request_id
    Response.model_validate(response.to_dict())
    ChatCompletion.model_validate(completion.to_dict())


@pytest.mark.parametrize(
    ("cap", "text", "items", "is_truncated"),
    [
        (60, "", ["reasoning"], True),
        (100, "", ["reasoning"], True),
        (110, "abcd", ["reasoning", "message"], True),
        (120, "abcdefgh", ["reasoning", "message"], False),
    ],
)
def test_the_cap_takes_reasoning_first(cap, text, items, is_truncated):
    model = StandIn(Turn("abcdefgh", thinking=100, visible_tokens=20))
    response = create_response(model, max_output_tokens=cap)
    choice = create_completion(model, max_completion_tokens=cap).choices[0]

    assert response.output_text == choice.message.content == text
    assert [item.type for item in response.output] == items
    assert (response.status, choice.finish_reason) == (
        ("incomplete", "length") if is_truncated else ("completed", "stop")
    )
    assert (model.bill.output_tokens, model.bill.cut_tokens) == (2 * cap, 2 * cap * is_truncated)


def test_a_truncated_tool_call_keeps_part_of_its_arguments():
    model = StandIn(Turn(thinking=20, visible_tokens=10, tool_call=("read", '{"path": "/a"}')))
    assert create_response(model, max_output_tokens=25).output[-1].arguments == '{"path"'
    assert (
        create_completion(model, max_completion_tokens=25).choices[0].message.tool_calls[0].function.arguments
        == '{"path"'
    )
    assert create_completion(model).choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(("input_tokens", "cap", "output"), [(10, None, 500), (900, 400, 100)])
def test_the_models_own_limits_truncate_too(input_tokens, cap, output):
    limits = {MODEL: {"max_output_tokens": 500, "context_window": 1000}}
    response = create_response(
        StandIn(Turn(thinking=9000, input_tokens=input_tokens), models=limits), max_output_tokens=cap
    )
    assert (response.incomplete_details.reason, response.usage.output_tokens) == ("max_output_tokens", output)


def test_seeded_reasoning_repeats_and_follows_the_effort():
    def draw_lengths(seed, effort):
        client = openai.OpenAI(**StandIn(seed=seed, median_thinking=1000).options())
        completion = client.chat.completions.create
        responses = (completion(model=MODEL, messages=HI, reasoning_effort=effort) for _ in range(40))
        return [response.usage.completion_tokens_details.reasoning_tokens for response in responses]

    medium = draw_lengths(1, "medium")
    assert medium == draw_lengths(1, "medium") != draw_lengths(2, "medium")
    assert 750 < median(medium) < 1300
    assert median(draw_lengths(1, "high")) == pytest.approx(2.5 * median(medium), abs=2)


@pytest.mark.parametrize(("name", "reasons"), [("gpt-4.1", False), (MODEL, False), ("o3", True), ("new", True)])
def test_which_models_reason_by_default(name, reasons):
    assert (create_response(StandIn(), model=name).usage.output_tokens_details.reasoning_tokens > 0) is reasons


def test_a_sequence_runs_in_order_and_a_refused_request_takes_no_turn():
    model = StandIn([Turn("a"), Turn("b")])
    with pytest.raises(openai.BadRequestError):
        create_response(model, max_output_tokens=1)
    assert [create_response(model).output_text for _ in range(3)] == ["a", "b", "b"]
    assert ([request.cap for request in model.requests], model.bill.calls) == ([1, None, None, None], 3)


def test_a_function_sees_the_prompt_and_the_effective_effort():
    model = StandIn(lambda request: Turn(f"{request.prompt} {request.effort}"))
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    last = {"role": "user", "content": [{"type": "input_text", "text": "last"}]}
    assert create_response(model).output_text == "hi none"
    assert create_response(model, input=[*HI, update, last], reasoning={"effort": "low"}).output_text == "last high"


def test_requests_need_not_be_kept():
    model = StandIn(keep_requests=False)
    create_response(model)
    assert (model.requests, model.bill.calls) == ([], 1)


def test_chat_gives_n_choices():
    completion = create_completion(StandIn(Turn(thinking=9)), n=3)
    assert ([choice.index for choice in completion.choices], completion.usage.completion_tokens) == (
        [0, 1, 2],
        30,
    )


def test_other_endings():
    refusing, filtered, failing = (StandIn(t) for t in (Turn(refusal="No."), Turn(filtered=True), Turn(failed=True)))
    assert (
        create_response(refusing).output[0].content[0].refusal
        == create_completion(refusing).choices[0].message.refusal
        == "No."
    )
    assert create_response(filtered).incomplete_details.reason == "content_filter"
    assert create_completion(filtered).choices[0].finish_reason == "content_filter"
    assert create_response(failing).status == "failed"
    with pytest.raises(openai.InternalServerError):
        create_completion(failing)


def test_items_overrides_and_headers(connect):
    turn = Turn(items=[{"type": "web_search_call"}], overrides={"usage": None}, headers={"X-Served": "o3"})
    raw = connect(StandIn(turn)).responses.with_raw_response.create(model=MODEL, input="hi", service_tier="fast")
    response = raw.parse()
    assert [item.type for item in response.output] == ["web_search_call", "message"]
    assert (response.usage, response.service_tier, raw.headers["x-served"]) == (None, "priority", "o3")


def test_llama_cpp_hides_a_truncation_and_counts_no_reasoning(connect):
    client = connect(StandIn(Turn(thinking=100), dialect="llama.cpp"))
    raw = client.responses.with_raw_response.create(model=MODEL, input="hi", max_output_tokens=8)
    response = raw.parse()
    assert (raw.headers["server"], response.status, response.output_text) == ("llama.cpp", "completed", "")
    assert (response.usage.output_tokens, response.usage.output_tokens_details) == (8, None)

    budget = {"thinking_budget_tokens": 2}
    completion = client.chat.completions.create(model=MODEL, messages=HI, max_tokens=8, extra_body=budget)
    message = completion.choices[0].message
    assert (message.content, message.reasoning_content) == ("42", " aaa aab")
    assert (completion.usage.completion_tokens, completion.usage.completion_tokens_details) == (3, None)


def test_long_reasoning_is_no_loop_and_a_continuation_completes_it(connect):
    client = connect(StandIn(Turn(thinking=200_000), dialect="llama.cpp"))

    def get_reasoning(messages, **options):
        completion = client.chat.completions.create(model="local", messages=messages, **options)
        return completion.choices[0].message.reasoning_content

    thinking = get_reasoning(HI)
    assert (len(thinking), estimate_tokens(thinking)) == (800_000, 200_000)
    assert LoopDetector(is_visible=False).feed_text(thinking) is None
    assert find_trailing_loop(thinking, is_visible=False) is None
    truncated_message = {"role": "assistant", "reasoning_content": get_reasoning(HI, max_tokens=20_000)}
    assert get_reasoning([*HI, truncated_message]) == thinking


def test_azure_paths():
    model = StandIn()
    options = model.options()
    del options["base_url"]
    client = openai.AzureOpenAI(**options, azure_endpoint="http://127.0.0.1:9", api_version="2025-04-01")
    client.chat.completions.create(model="billing", messages=HI)
    client.responses.create(model="billing", input="hi")
    assert [(request.model, request.path) for request in model.requests] == [
        ("billing", "/openai/deployments/billing/chat/completions"),
        ("billing", "/openai/responses"),
    ]


def test_other_paths(connect):
    client = connect(StandIn(models={"mine": {}}))
    assert {"mine", MODEL} <= {model.id for model in client.models.list()}
    assert client.post("/responses?beta=true", body={"model": MODEL}, cast_to=Response).output_text == "42"
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve("resp_missing")
    with pytest.raises(openai.BadRequestError):
        client.post("/responses", body=[], cast_to=Response)
