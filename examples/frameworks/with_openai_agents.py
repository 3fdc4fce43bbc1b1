"""An OpenAI Agents SDK agent, guarded by `install`."""

import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

from reasoning_guard import install, route

if "--real" not in sys.argv:
    sys.exit("This example sends billed requests to the API. Pass --real to run it.")

install(on_call=lambda call: print(call.route, call.outcome, call.cost_usd))
set_tracing_disabled(True)  # by default the Agents SDK uploads its traces to OpenAI


@function_tool
def weather(city: str) -> str:
    return f"It is sunny in {city}."


agent = Agent("forecaster", model="gpt-6.2-sol", tools=[weather], model_settings=ModelSettings(max_tokens=200))
with route("weather"):
    print(Runner.run_sync(agent, "What is the weather in Paris?").final_output)
