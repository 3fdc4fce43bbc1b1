"""LangChain's structured output, guarded by `install`."""

import sys

from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from reasoning_guard import install, route

if "--real" not in sys.argv:
    sys.exit("This example sends billed requests to the API. Pass --real to run it.")


class Forecast(BaseModel):
    sky: str


install(on_call=lambda call: print(call.route, call.outcome, call.cost_usd))
model = ChatOpenAI(model="gpt-6.2-sol", max_completion_tokens=200)
with route("weather"):
    print(model.with_structured_output(Forecast).invoke("What is the weather in Paris?"))
