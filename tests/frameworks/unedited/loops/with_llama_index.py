from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.memory import Memory
from llama_index.llms.openai import OpenAIResponses
from llama_index.llms.openai_like import OpenAILike
from loop_driver import read_page, run_cases
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

http_clients = {"http_client": DefaultHttpxClient(), "async_http_client": DefaultAsyncHttpxClient()}


async def run_loop(case):
    options = {"model": case.model, "api_base": case.base_url, "context_window": 100_000, **http_clients}
    if case.api == "chat":
        extra = {"extra_body": case.extra_body} if case.extra_body else {}
        llm = OpenAILike(**options, is_chat_model=True, is_function_calling_model=True, additional_kwargs=extra)
    else:
        llm = OpenAIResponses(**options)
    agent = FunctionAgent(tools=[read_page], llm=llm, streaming=case.stream)
    memory = Memory.from_defaults(tokenizer_fn=str.split)  # the default tokenizer may download its vocabulary
    for question in case.questions:
        result = await agent.run(question, memory=memory)
    return str(result)


run_cases(run_loop)
