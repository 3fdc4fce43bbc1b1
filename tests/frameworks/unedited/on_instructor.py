import asyncio

import instructor
from instructor.core import InstructorRetryException
from openai import APITimeoutError, AsyncOpenAI, OpenAI
from pydantic import BaseModel


class Forecast(BaseModel):
    sky: str


def ask(client, mode, question="Weather?", **options):
    messages = [{"role": "user", "content": question}]
    extractor = instructor.from_openai(client, mode=mode)
    return extractor.create(model="gpt-6.2-sol", messages=messages, response_model=Forecast, **options)


settings = {"timeout": 77, "default_headers": {"X-Team": "weather"}}
chat, responses = instructor.Mode.JSON_SCHEMA, instructor.Mode.RESPONSES_TOOLS
print(ask(OpenAI(**settings), chat, max_completion_tokens=200).sky)
print(asyncio.run(ask(AsyncOpenAI(**settings), responses, max_output_tokens=200)).sky)
try:
    hasty = OpenAI(**settings | {"timeout": 0.5, "max_retries": 0})
    ask(hasty, chat, "Take your time.", max_completion_tokens=200, max_retries=0)
except (APITimeoutError, InstructorRetryException) as error:
    print("timed out" if "timed out" in str(error) else error)
