import agents
from loop_driver import read_page, run_cases
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

agents.set_tracing_disabled(True)
http_client = DefaultAsyncHttpxClient()
tool = agents.function_tool(read_page)


async def run_loop(case):
    model_class = agents.OpenAIChatCompletionsModel if case.api == "chat" else agents.OpenAIResponsesModel
    model = model_class(case.model, AsyncOpenAI(base_url=case.base_url, http_client=http_client))
    settings = agents.ModelSettings(extra_body=case.extra_body)
    agent, history = agents.Agent("reader", model=model, tools=[tool], model_settings=settings), []
    for question in case.questions:
        history.append({"role": "user", "content": question})
        if case.stream:
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, history)
        history = result.to_input_list()
    return result.final_output


run_cases(run_loop)
