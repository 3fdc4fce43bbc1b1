from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from loop_driver import read_page, run_cases
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

http_clients = {"http_client": DefaultHttpxClient(), "http_async_client": DefaultAsyncHttpxClient()}
tools = ToolNode([read_page])


async def run_loop(case):
    model = ChatOpenAI(
        model=case.model,
        base_url=case.base_url,
        use_responses_api=case.api == "responses",
        streaming=case.stream,
        extra_body=case.extra_body,
        **http_clients,
    ).bind_tools([read_page])
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]}).add_node("tools", tools)
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    graph, history = builder.compile(), []
    for question in case.questions:
        history = graph.invoke({"messages": [*history, ("user", question)]})["messages"]
    return history[-1].text


run_cases(run_loop)
