"""A Pydantic AI agent, guarded by `install`."""

import sys

from pydantic_ai import Agent

from reasoning_guard import install, route

if "--real" not in sys.argv:
    sys.exit("This example sends billed requests to the API. Pass --real to run it.")

install(on_call=lambda call: print(call.route, call.outcome, call.cost_usd))
agent = Agent("openai-responses:gpt-6.2-sol", model_settings={"max_tokens": 200})


@agent.tool_plain
def weather(city: str) -> str:
    return f"It is sunny in {city}."


with route("weather"):
    print(agent.run_sync("What is the weather in Paris?").output)
