from loop_driver import read_page, run_cases
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

http_client = DefaultAsyncHttpxClient()


async def read_events(context, events):
    async for _ in events:
        pass


async def run_loop(case):
    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=case.base_url, http_client=http_client))
    model = (OpenAIChatModel if case.api == "chat" else OpenAIResponsesModel)(case.model, provider=provider)
    agent, history = Agent(model, tools=[read_page], model_settings={"extra_body": case.extra_body}), []
    for question in case.questions:
        result = await agent.run(
            question, message_history=history, event_stream_handler=read_events if case.stream else None
        )
        history = result.all_messages()
    return result.output


run_cases(run_loop)
