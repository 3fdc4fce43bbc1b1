import asyncio

import pytest

from reasoning_guard import route
from tests.frameworks.harness import CAP, LEARNED, MODEL, RETRIED, SUNNY, Forecast, need, weather

pydantic_ai = need("pydantic_ai")
models = need("pydantic_ai.models.openai")
providers = need("pydantic_ai.providers.openai")


def agent_on(harness, api, **options):
    model_class = models.OpenAIChatModel if api == "chat" else models.OpenAIResponsesModel
    model = model_class(MODEL, provider=providers.OpenAIProvider(openai_client=harness.async_client))
    return pydantic_ai.Agent(model, model_settings={"max_tokens": CAP}, **options)


def test_a_tool_loop(harness):
    with route("weather"):
        assert asyncio.run(agent_on(harness, "responses", tools=[weather]).run("Weather?")).output == SUNNY
    harness.check("responses", RETRIED, LEARNED)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_structured_output(harness, api):
    agent = agent_on(harness, api, output_type=pydantic_ai.NativeOutput(Forecast))
    with route("weather"):
        assert asyncio.run(agent.run("Weather?")).output == Forecast(sky="sunny")
    harness.check(api, RETRIED)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_a_stream(harness, api):
    async def streamed():
        async with agent_on(harness, api).run_stream("Weather?") as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    with route("weather"):
        assert asyncio.run(streamed()) == SUNNY
    harness.check(api, RETRIED)
