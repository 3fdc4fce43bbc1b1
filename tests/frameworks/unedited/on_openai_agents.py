"""Takes the transport as its argument: `http` or `websocket`."""

import asyncio
import sys

import agents
from openai import APITimeoutError

agents.set_tracing_disabled(True)
agents.set_default_openai_responses_transport(sys.argv[1])


@agents.function_tool
def weather(city: str) -> str:
    return f"It is sunny in {city}."


def agent(timeout=77, **options):
    settings = agents.ModelSettings(
        max_tokens=200,
        extra_headers={"X-Team": "weather"},
        extra_args={"timeout": timeout},
        retry=agents.ModelRetrySettings(max_retries=0),
    )
    return agents.Agent("forecaster", model="gpt-6.2-sol", model_settings=settings, **options)


async def main():
    print((await agents.Runner.run(agent(tools=[weather]), "Weather?")).final_output)
    streamed = agents.Runner.run_streamed(agent(), "Weather?")
    events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
    print("".join(event.delta for event in events if event.type == "response.output_text.delta"))
    try:
        await agents.Runner.run(agent(timeout=0.5), "Take your time.")
    except APITimeoutError, TimeoutError:
        print("timed out")


asyncio.run(main())
