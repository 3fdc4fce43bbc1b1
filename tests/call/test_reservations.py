"""A reservation is near the real cost, and is sized by nothing but its own account and conversation."""

import asyncio
import base64
import io
import json
import wave
from contextlib import suppress

import httpx2
import openai
import pytest

from reasoning_guard import AsyncGuardedClient, BudgetExceededError, report, scope
from reasoning_guard.testing import Turn
from tests.rig import FUNCTION, MODELS, Rig, generate_prose

DOLLAR = {"usd": 1, "per": "day"}


def ask_together(rig, count, **request):
    client = rig.async_client()

    async def send_requests():
        for _ in range(10):
            await rig.ask(client=client, input="short", cap=request.get("cap"))
        return await asyncio.gather(*(rig.ask(client=client, **request) for _ in range(count)))

    return [report(response).outcome for response in asyncio.run(send_requests())]


def test_concurrent_calls_whose_caps_do_not_fit_together_wait_for_each_other():
    rig = Rig(Turn(thinking=1000, delay=0.01), budget=DOLLAR)
    assert ask_together(rig, 20, cap=30_000) == ["completed"] * 20
    assert set(rig.caps) == {30_000}


@pytest.mark.parametrize(("count", "tokens"), [(6, 18_000), (4, 45_000)])
def test_concurrent_uncapped_calls_that_outgrow_their_history_all_complete(count, tokens):
    def answer(request):
        return Turn(thinking=500 if request.prompt == "short" else tokens, delay=0.01)

    rig = Rig(answer, budget={"usd": 0.06 + count * tokens * 1.15e-5, "per": "day"})
    assert ask_together(rig, count) == ["completed"] * count


def test_prose_that_a_contended_cap_truncated_is_retried_though_the_model_does_not_reason():
    def answer(request):
        return Turn(thinking=0, visible_tokens=10 if request.prompt == "short" else 9000, delay=0.01)

    rig = Rig(answer, budget={"usd": 0.6, "per": "day"})
    assert ask_together(rig, 4, model="r-old-chat") == ["completed"] * 4
    assert max(len(each.attempts) for each in rig.reports) == 2


@pytest.mark.parametrize("history", ["tools", "chat", "chain"])
def test_an_agent_loop_with_a_large_cap_uses_most_of_its_ceiling(history):
    def answer(request):
        input_tokens = len(rig.model.requests) * 600
        return Turn(thinking=800, input_tokens=input_tokens, tool_call=("read", "{}") if history == "tools" else None)

    rig, messages, previous_id = Rig(answer), [{"role": "user", "content": "Hi"}], openai.omit
    with scope(max_usd=0.5) as run, suppress(BudgetExceededError):
        for turn in range(100):
            text = generate_prose(500, turn)
            if history == "chain":
                previous_id = rig.ask(input=text, cap=32_000, previous_response_id=previous_id).id
                continue
            tools = [FUNCTION] if history == "tools" else openai.omit
            messages.append(message := rig.ask("chat", messages=messages, cap=32_000, tools=tools).choices[0].message)
            role = {"role": "tool", "tool_call_id": message.tool_calls[0].id} if tools else {"role": "user"}
            messages.append({**role, "content": text})
    assert 0.45 < run.cost_usd <= 0.5


def test_a_callers_cap_is_lowered_if_a_response_may_fit_and_a_truncation_there_is_a_budget_error():
    rig = Rig([Turn(thinking=500), Turn(thinking=500), Turn(thinking=20_000)])
    with scope(max_usd=0.03):
        with pytest.raises(BudgetExceededError):
            rig.ask(cap=30_000)
        rig.ask(cap=1000)
        assert [change.cause for change in report(rig.ask(cap=30_000)).changes] == ["cap_lowered"]
        with pytest.raises(BudgetExceededError):
            rig.ask(cap=30_000)
    assert len(rig.caps) == 3


@pytest.mark.parametrize("added", [{"previous_response_id": "resp_1"}, {"tools": [{"type": "web_search"}]}, {}])
def test_one_tenants_expensive_calls_do_not_refuse_another(added):
    def answer(request):
        return Turn(thinking=100_000, input_tokens=250_000) if request.prompt == "long" else Turn(thinking=100)

    rig = Rig(answer)
    client = rig.new_client(policy=rig.policy | {"budgets": {"tenants": {"usd": 0.1, "per": "day", "each": "tenant"}}})
    client.budgets.set_limit("tenants", "large", usd=100)
    for _ in range(5):
        rig.ask(client=client.scope(tenant="large"), input="long", **added)
    assert report(rig.ask(client=client.scope(tenant="small"), **added)).outcome == "completed"


def test_a_burst_of_calls_that_name_a_large_file_does_not_pass_the_limit():
    rig = Rig(
        lambda request: Turn(input_tokens=100_000 if "large" in str(request.body) else 50, delay=0.01), budget=DOLLAR
    )
    client = rig.async_client()

    def send_file(file_id):
        return rig.ask(
            client=client, cap=2000, input=[{"role": "user", "content": [{"type": "input_file", "file_id": file_id}]}]
        )

    async def send_files():
        await send_file("small")
        await asyncio.gather(*(send_file("large") for _ in range(20)), return_exceptions=True)

    asyncio.run(send_files())
    assert 0.6 < rig.metric("budget_spent_usd") <= 1


def test_a_call_is_sized_by_the_tighter_of_a_scope_and_a_budget_without_a_wait():
    rig = Rig(budget={"usd": 0.1, "per": "day"})
    with scope(max_usd=0.2):
        assert [change.cause for change in report(rig.ask(cap=30_000)).changes] == ["cap_lowered"]
    assert 4096 < rig.caps[0] < 10_000


@pytest.mark.parametrize("model", ["r-old", "r-old-chat"])
def test_one_cancelled_call_does_not_take_most_of_a_small_budget(model):
    rig = Rig([*[Turn(thinking=0, visible_tokens=300)] * 5, Turn(delay=60)], budget={"usd": 0.15, "per": "day"})
    client = rig.async_client()

    async def cancel_last_call():
        for _ in range(5):
            await rig.ask(client=client, model=model)
        task = asyncio.create_task(rig.ask(client=client, model=model))
        while len(rig.model.requests) < 6:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_last_call())
    assert 0 < rig.last.estimated_cost_usd < (0.02 if model == "r-old" else 0.09)


def test_a_projects_default_tier_is_learned_from_its_responses():
    def answer(request):
        output_tokens = json.loads(request.content)["max_output_tokens"]
        message = {"type": "message", "content": [{"type": "output_text", "text": "42"}]}
        usage = {"input_tokens": 10, "output_tokens": output_tokens}
        return httpx2.Response(
            200, json={"status": "completed", "output": [message], "usage": usage, "service_tier": "priority"}
        )

    rig = Rig()
    client = rig.new_client(http_client=httpx2.Client(transport=httpx2.MockTransport(answer)))
    with scope(max_usd=0.55) as run, suppress(BudgetExceededError):
        for _ in range(5):
            rig.ask(client=client, cap=10_000)
    assert 0.4 < run.cost_usd <= 0.55


def test_an_uncapped_call_gets_no_more_room_than_its_timeout_could_deliver():
    rig = Rig(budget={"usd": 100, "per": "day"})
    for request in ({"timeout": 10}, {}, {"timeout": 10, "stream": True}):
        list(rig.ask(**request))
    assert rig.caps == [20_000, None, None]


@pytest.mark.parametrize(
    ("model", "is_charged_in_full"), [("google/m", True), ("openai/gpt-oss", True), ("openai/m", False)]
)
def test_a_closed_stream_is_charged_its_cap_where_the_server_finishes_it(model, is_charged_in_full):
    rig = Rig(host={"like": "openrouter", "reports_cost": False}, models={model: MODELS["r-new"]}, budget=DOLLAR)
    with rig.ask("chat", model=model, cap=50_000, stream=True) as stream:
        next(stream)
    assert (rig.last.estimated_cost_usd >= 0.5) is is_charged_in_full


def test_a_call_that_is_cancelled_while_it_waits_for_a_connection_is_not_charged():
    async def cancel_calls():
        received = asyncio.Event()

        async def accept_request(reader, writer):
            await reader.read(1)
            received.set()
            await reader.read()
            writer.close()

        async with await asyncio.start_server(accept_request, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
            http_client = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=1), trust_env=False)
            async with AsyncGuardedClient(api_key="k", base_url=url, http_client=http_client) as client:
                with scope(max_usd=10) as run:
                    request = {"model": "gpt-6.2-sol", "input": "Hi", "max_output_tokens": 10_000}
                    tasks = [asyncio.create_task(client.responses.create(**request)) for _ in range(5)]
                    await received.wait()
                    for task in tasks:
                        task.cancel()
                    await asyncio.wait(tasks)
        return run.estimated_cost_usd

    assert asyncio.run(cancel_calls()) == pytest.approx(0.1, abs=0.005)


def test_audio_in_a_data_url_is_reserved_by_its_duration():
    with wave.open(audio := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 24_000, 0, "NONE", ""))
        writer.writeframes(bytes(range(256)) * 2000)
    part = {"type": "input_audio", "audio_url": "data:audio/wav;base64," + base64.b64encode(audio.getvalue()).decode()}
    with scope(max_usd=0.02):
        assert (
            report(
                Rig(Turn(thinking=10, input_tokens=200)).ask(input=[{"role": "user", "content": [part]}], cap=1000)
            ).outcome
            == "completed"
        )
