import asyncio

import pytest

from reasoning_guard import route
from tests.frameworks.harness import CAP, LEARNED, MODEL, RETRIED, SUNNY, Forecast, need, weather

agents = need("agents")


@pytest.fixture(autouse=True)
def _no_trace_upload():
    agents.set_tracing_disabled(True)


def agent_on(harness, api, **options):
    model_class = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    model = model_class(MODEL, harness.async_client)
    return agents.Agent("forecaster", model=model, model_settings=agents.ModelSettings(max_tokens=CAP), **options)


def test_a_tool_loop(harness):
    agent = agent_on(harness, "responses", tools=[agents.function_tool(weather)])
    with route("weather"):
        assert asyncio.run(agents.Runner.run(agent, "Weather?")).final_output == SUNNY
    harness.check("responses", RETRIED, LEARNED)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_structured_output(harness, api):
    with route("weather"):
        result = asyncio.run(agents.Runner.run(agent_on(harness, api, output_type=Forecast), "Weather?"))
    assert result.final_output == Forecast(sky="sunny")
    harness.check(api, RETRIED)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_a_stream(harness, api):
    async def streamed():
        result = agents.Runner.run_streamed(agent_on(harness, api), "Weather?")
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return "".join(event.delta for event in events if event.type == "response.output_text.delta")

    with route("weather"):
        assert asyncio.run(streamed()) == SUNNY
    harness.check(api, RETRIED)
