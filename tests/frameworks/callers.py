"""One question through each framework, with its usual retry settings, and a fallback model where it has one.

Each function takes the server's URL, a `Mode` and the number of retries, and returns the answer's text.
"""

import asyncio
from functools import partial
from typing import NamedTuple, TypedDict

from openai import AsyncOpenAI, OpenAI

from tests.frameworks.harness import CAP, MODEL, Forecast, need

FALLBACK_MODEL = "gpt-6-luna"
QUESTION = "Weather?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Mode(NamedTuple):
    is_async: bool
    is_streamed: bool


def read_result(mode, send, send_async):
    """Call the function that `mode` selects. Return the items of the stream, or a list of the one response."""

    async def read_async():
        result = send_async()
        result = result if hasattr(result, "__aiter__") else await result
        return [item async for item in result] if mode.is_streamed else [result]

    if mode.is_async:
        return asyncio.run(read_async())
    return list(send()) if mode.is_streamed else [send()]


class GraphState(TypedDict, total=False):
    answer: str


def ask_langgraph(url, mode, retry_count, *, uses_responses):
    graphs, types = need("langgraph.graph"), need("langgraph.types")
    model = need("langchain_openai").ChatOpenAI(
        model=MODEL,
        max_tokens=CAP,
        base_url=url,
        streaming=mode.is_streamed,
        use_responses_api=uses_responses,
        max_retries=retry_count,
    )

    async def ask_async(_):
        return {"answer": (await model.ainvoke(QUESTION)).text}

    node = ask_async if mode.is_async else lambda _: {"answer": model.invoke(QUESTION).text}
    policy = types.RetryPolicy(initial_interval=0.001, jitter=False, max_attempts=retry_count + 1)
    graph = graphs.StateGraph(GraphState).add_node("ask", node, retry_policy=policy)
    graph = graph.add_edge(graphs.START, "ask").compile()
    return (asyncio.run(graph.ainvoke({})) if mode.is_async else graph.invoke({}))["answer"]


def _read_litellm_text(mode, send, send_async, **request):
    request |= {"messages": MESSAGES, "max_tokens": CAP, "stream": mode.is_streamed}
    items = read_result(mode, partial(send, **request), partial(send_async, **request))
    parts = [choice.delta if mode.is_streamed else choice.message for item in items for choice in item.choices]
    return "".join(part.content or "" for part in parts)


def ask_litellm(url, mode, retry_count):
    litellm = need("litellm")
    options = {"model": f"openai/{MODEL}", "api_base": url, "num_retries": retry_count, "max_retries": retry_count}
    return _read_litellm_text(mode, litellm.completion, litellm.acompletion, **options)


def create_router(url, **options):
    deployments = [
        {"model_name": name, "litellm_params": {"model": f"openai/{model}", "api_base": url, "api_key": key}}
        for name, model, key in [("main", MODEL, "a"), ("main", MODEL, "b"), ("fallback", FALLBACK_MODEL, "a")]
    ]
    return need("litellm").Router(model_list=deployments, **options)


def ask_router(router, mode):
    return _read_litellm_text(mode, router.completion, router.acompletion, model="main")


def ask_litellm_router(url, mode, retry_count):
    return ask_router(create_router(url, num_retries=retry_count, fallbacks=[{"main": ["fallback"]}]), mode)


def ask_llama_index(url, mode, retry_count):
    llm = need("llama_index.llms.openai_like").OpenAILike(
        model=MODEL,
        api_base=url,
        is_chat_model=True,
        max_retries=retry_count,
        temperature=1,
        additional_kwargs={"max_completion_tokens": CAP},
    )
    methods = (llm.stream_complete, llm.astream_complete) if mode.is_streamed else (llm.complete, llm.acomplete)
    return read_result(mode, *(partial(method, QUESTION) for method in methods))[-1].text


def ask_instructor(url, mode, retry_count):
    instructor = need("instructor")
    client = (AsyncOpenAI if mode.is_async else OpenAI)(base_url=url, max_retries=retry_count)
    extractor = instructor.from_openai(client, mode=instructor.Mode.JSON_SCHEMA)
    request = {"model": MODEL, "messages": list(MESSAGES), "max_completion_tokens": CAP, "max_retries": retry_count}
    method = extractor.create_partial if mode.is_streamed else extractor.create
    send = partial(method, response_model=Forecast, **request)
    return "".join(item.model_dump_json() for item in read_result(mode, send, send)[-1:])


def ask_pydantic_ai(url, mode, retry_count, *, uses_responses):
    models = need("pydantic_ai.models.openai")
    model_class = models.OpenAIResponsesModel if uses_responses else models.OpenAIChatModel
    client = AsyncOpenAI(base_url=url, max_retries=retry_count)
    provider = need("pydantic_ai.providers.openai").OpenAIProvider(openai_client=client)
    candidates = [model_class(name, provider=provider) for name in (MODEL, FALLBACK_MODEL)]
    model = need("pydantic_ai.models.fallback").FallbackModel(*candidates)
    agent = need("pydantic_ai").Agent(model, model_settings={"max_tokens": CAP}, retries=retry_count)

    async def read_events(context, events):
        async for _ in events:
            pass

    return asyncio.run(agent.run(QUESTION, event_stream_handler=read_events if mode.is_streamed else None)).output


def ask_openai_agents(url, mode, retry_count, *, uses_responses):
    agents = need("agents")
    policies = agents.retry_policies
    policy = policies.any(policies.provider_suggested(), policies.network_error(), policies.retry_after())
    settings = agents.ModelSettings(retry=agents.ModelRetrySettings(max_retries=retry_count, policy=policy))
    settings.extra_body = {"max_output_tokens" if uses_responses else "max_completion_tokens": CAP}
    model_class = agents.OpenAIResponsesModel if uses_responses else agents.OpenAIChatCompletionsModel
    model = model_class(MODEL, AsyncOpenAI(base_url=url, max_retries=retry_count))
    agent = agents.Agent("forecaster", model=model, model_settings=settings)
    config = agents.RunConfig(tracing_disabled=True)

    async def run_streamed():
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    run = run_streamed() if mode.is_streamed else agents.Runner.run(agent, QUESTION, run_config=config)
    return asyncio.run(run).final_output
