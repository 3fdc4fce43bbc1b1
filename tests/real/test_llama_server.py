"""The guard against llama.cpp's server. A test with a recording also runs without one, on that."""

import pytest

from reasoning_guard import GuardedClient, TruncatedError, report

QUESTION = "What is the capital of France? Answer in one sentence."

both = pytest.mark.parametrize("api", ["responses", "chat"])
plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture
def guarded(bare):
    def build(server=None, **rules):
        hosts = {str(bare.base_url): server} if server else {}
        return GuardedClient(bare, policy={"defaults": rules, "hosts": hosts}, store="memory://")

    return build


def ask(client, api, cap, **options):
    options |= {"model": "local", "temperature": 0}
    if api == "responses":
        return client.responses.create(input=QUESTION, max_output_tokens=cap, **options)
    messages = [{"role": "user", "content": QUESTION}]
    return client.chat.completions.create(messages=messages, max_completion_tokens=cap, **options)


def get_text(response):
    if hasattr(response, "output_text"):
        return response.output_text
    if hasattr(response, "choices"):
        return response.choices[0].message.content
    events = list(response)
    pieces = [event.delta for event in events if getattr(event, "type", None) == "response.output_text.delta"]
    return "".join(pieces or [choice.delta.content or "" for e in events for choice in getattr(e, "choices", ())])


@both
def test_a_truncation_is_detected(guarded, api):
    # On Responses this server calls the truncated response "completed".
    call = report(ask(guarded(headroom="off", raise_on="never"), api, 4))

    assert call.outcome == "empty"
    assert [(attempt.cap, attempt.cut, attempt.usage.output_tokens) for attempt in call.attempts] == [(4, "cap", 4)]


@both
def test_an_empty_response_raises(bare, guarded, api):
    assert get_text(ask(bare, api, 16)) == ""
    with pytest.raises(TruncatedError) as raised:
        ask(guarded(max_cap=16), api, 16)
    assert (report(raised.value).outcome, report(raised.value).wasted_tokens) == ("empty", 16)


@both
def test_a_stream_is_counted(bare, guarded, api):
    stream = ask(guarded(headroom="off", raise_on="never"), api, 12, stream=True)
    events = list(stream)

    call, usage = report(stream), ask(bare, api, 12).usage
    assert call.usage.input_tokens + call.usage.output_tokens == usage.total_tokens
    assert api == "responses" or all(chunk.choices for chunk in events)  # the usage chunk stays hidden


@both
@plain_and_streamed
def test_a_first_call_at_a_cap_of_60_is_answered(guarded, api, stream):
    response = ask(guarded(), api, 60, stream=stream)

    assert get_text(response).count("Paris") == 1
    call = report(response)
    assert [(attempt.cut, attempt.carried_tokens) for attempt in call.attempts] == [("cap", 0), (None, 60)]
    assert (call.outcome, call.attempts[0].cap, call.wasted_tokens) == ("completed", 60, 0)


def test_a_later_call_gets_a_cap_above_the_p95(guarded):
    client = guarded()
    first, second = (report(ask(client, "chat", 60)) for _ in range(2))

    assert [len(call.attempts) for call in (first, second)] == [2, 1]
    assert (second.outcome, "cap_raised" in [change.cause for change in second.changes]) == ("completed", True)
    assert 1.5 * first.usage.output_tokens <= second.attempts[0].cap < 2048


@both
def test_a_continuation_costs_what_a_single_response_does(bare, guarded, api):
    untruncated = ask(bare, api, 1500)
    whole = untruncated.usage.total_tokens - (
        untruncated.usage.input_tokens if api == "responses" else untruncated.usage.prompt_tokens
    )
    generated = {}
    for name, cap, server in (
        ("continued from its thinking", whole // 2, None),
        ("continued from its text", whole - 4, None),
        ("restarted", whole // 2, {"continues": False}),
    ):
        response = ask(guarded(server), api, cap)
        assert get_text(response).strip() == get_text(untruncated).strip()
        generated[name] = report(response).usage.output_tokens
    print(f"\n{api}: untruncated {whole}, {generated}")

    restarted = generated.pop("restarted")
    assert max(generated.values()) <= 1.02 * whole < restarted


@both
def test_a_stream_that_is_truncated_in_its_text_is_continued(bare, guarded, api):
    # The server ends the thinking after 8 tokens, so the truncation falls in the answer.
    options = {"stream": True, "extra_body": {"thinking_budget_tokens": 8}}
    partial = get_text(ask(bare, api, 14, **options))
    stream = ask(guarded(), api, 14, **options)
    text = get_text(stream)

    assert partial.strip()
    assert (text.startswith(partial), len(text) > len(partial), text.count(partial.strip())) == (True, True, 1)
    assert [attempt.carried_tokens for attempt in report(stream).attempts] == [0, 14]


@both
@plain_and_streamed
def test_an_answer_is_forced(guarded, api, stream):
    response = ask(guarded(max_cap=24, force_answer=True), api, 24, stream=stream)

    assert "Paris" in get_text(response)
    call = report(response)
    assert call.forced
    assert [(attempt.purpose, attempt.carried_tokens) for attempt in call.attempts] == [("ask", 0), ("force", 24)]


@plain_and_streamed
def test_thinking_that_the_server_leaves_in_the_text_is_continued_and_closed(guarded, stream):
    options = {"stream": stream, "extra_body": {"reasoning_format": "none"}}
    text = get_text(response := ask(guarded(max_cap=36, force_answer=True), "chat", 18, **options))

    assert (text.count("<think>"), text.count("</think>"), "Paris" in text.partition("</think>")[2]) == (1, 1, True)
    assert [attempt.carried_tokens for attempt in report(response).attempts] == [0, 18, 36]


def test_a_vote_whose_samples_are_truncated(guarded):
    messages = [{"role": "user", "content": "Is a tomato plant an animal or a plant? Answer with one word."}]
    result = guarded().vote(
        model="local", messages=messages, max_tokens=60, n=3, choices=["animal", "plant"], reader=False, concurrency=1
    )

    assert (result.answer, result.report.wasted_tokens) == ("plant", 0)
    assert any(attempt.carried_tokens for attempt in result.report.attempts)
