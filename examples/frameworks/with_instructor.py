"""Instructor's structured output, guarded by `install`."""

import sys

import instructor
from openai import OpenAI
from pydantic import BaseModel

from reasoning_guard import install, route

if "--real" not in sys.argv:
    sys.exit("This example sends billed requests to the API. Pass --real to run it.")


class Forecast(BaseModel):
    sky: str


install(on_call=lambda call: print(call.route, call.outcome, call.cost_usd))
# Instructor defaults to function tools on Chat Completions, which this model refuses.
extractor = instructor.from_openai(OpenAI(), mode=instructor.Mode.RESPONSES_TOOLS)
question = [{"role": "user", "content": "What is the weather in Paris?"}]
with route("weather"):
    print(extractor.create(model="gpt-6.2-sol", messages=question, response_model=Forecast, max_output_tokens=200))
