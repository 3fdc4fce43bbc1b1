import asyncio

import pytest

from reasoning_guard import install, route
from tests.frameworks.harness import CAP, LEARNED, MODEL, RETRIED, SUNNY, Forecast, need, weather

langchain_openai = need("langchain_openai")

both_apis = pytest.mark.parametrize("api", ["responses", "chat"])
both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@pytest.fixture(autouse=True)
def _installed(harness):
    with install(prometheus_registry=harness.registry, on_call=harness.reports.append):
        yield


def model_on(harness, api):
    options = harness.model.options()
    return langchain_openai.ChatOpenAI(
        model=MODEL,
        max_completion_tokens=CAP,
        use_responses_api=api == "responses",
        base_url=options["base_url"],
        http_client=options["http_client"],
        http_async_client=harness.model.async_options()["http_client"],
    )


def test_a_tool_call(harness):
    with route("weather"):
        (call,) = model_on(harness, "responses").bind_tools([weather]).invoke("Weather?").tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})
    harness.check("responses", RETRIED)


@both_apis
@both_modes
def test_structured_output(harness, api, is_async):
    model = model_on(harness, api).with_structured_output(Forecast)
    with route("weather"):
        forecast = asyncio.run(model.ainvoke("Weather?")) if is_async else model.invoke("Weather?")
    assert forecast == Forecast(sky="sunny")
    harness.check(api, RETRIED)


@both_apis
@both_modes
def test_a_stream(harness, api, is_async):
    model = model_on(harness, api)

    async def streamed():
        return [chunk async for chunk in model.astream("Weather?")]

    with route("weather"):
        chunks = asyncio.run(streamed()) if is_async else list(model.stream("Weather?"))
    assert "".join(chunk.text for chunk in chunks) == SUNNY
    harness.check(api, RETRIED)


def test_the_route_reaches_the_threads_of_a_batch(harness):
    with route("weather"):
        replies = model_on(harness, "chat").batch(["Paris?", "Rome?"], {"max_concurrency": 1})
    assert [reply.text for reply in replies] == [SUNNY] * 2
    harness.check("chat", RETRIED, LEARNED)
