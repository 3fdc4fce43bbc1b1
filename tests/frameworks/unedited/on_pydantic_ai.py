import asyncio

from openai import APITimeoutError
from pydantic_ai import Agent, ModelAPIError

settings = {"max_tokens": 200, "timeout": 77, "extra_headers": {"X-Team": "weather"}}
agent = Agent("openai-responses:gpt-6.2-sol", model_settings=settings)
chat = Agent("openai-chat:gpt-6.2-sol", model_settings=settings)


@agent.tool_plain
def weather(city: str) -> str:
    return f"It is sunny in {city}."


async def main():
    print((await agent.run("Weather?")).output)
    async with chat.run_stream("Weather?") as stream:
        print(await stream.get_output())
    chat.model.client.max_retries = 0
    try:
        await chat.run("Take your time.", model_settings={"timeout": 0.5})
    except ModelAPIError as error:
        print("timed out" if isinstance(error.__cause__, APITimeoutError) else error)


asyncio.run(main())
