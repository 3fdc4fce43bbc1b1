import litellm
from loop_driver import CHAT_TOOLS, run_cases, run_tool

litellm.suppress_debug_info = True


def run_turn(case, history, options):
    result = litellm.completion(messages=history, tools=CHAT_TOOLS, extra_body=case.extra_body, **options)
    message = (litellm.stream_chunk_builder(list(result)) if case.stream else result).choices[0].message
    history.append(message)
    for call in message.tool_calls or ():
        history.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(call.function.arguments)})
    return None if message.tool_calls else message.content


async def run_loop(case):
    options, history = {"model": f"openai/{case.model}", "api_base": case.base_url, "stream": case.stream}, []
    for question in case.questions:
        history.append({"role": "user", "content": question})
        answer = next(filter(None, (run_turn(case, history, options) for _ in range(10))), None)
    return answer


run_cases(run_loop)
