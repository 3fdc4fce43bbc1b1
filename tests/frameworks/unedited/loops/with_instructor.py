"""Instructor's tool loop is its retry: it answers each tool call with the validation error."""

import instructor
from loop_driver import run_cases
from openai import DefaultHttpxClient, OpenAI
from pydantic import BaseModel, Field

http_client = DefaultHttpxClient()


class LastPage(BaseModel):
    page: int = Field(ge=5)


async def run_loop(case):
    client = instructor.from_openai(OpenAI(base_url=case.base_url, http_client=http_client))
    messages = [{"role": "user", "content": case.questions[0]}]
    result = client.create(
        model=case.model, messages=messages, response_model=LastPage, max_retries=4, extra_body=case.extra_body
    )
    return str(result.page)


run_cases(run_loop)
