import asyncio

from langchain_openai import ChatOpenAI
from openai import APITimeoutError


def model(timeout=77, **options):
    headers = {"X-Team": "weather"}
    return ChatOpenAI(
        model="gpt-6.2-sol", max_completion_tokens=200, timeout=timeout, default_headers=headers, **options
    )


print(model().invoke("Weather?").text)
print("".join(chunk.text for chunk in model().stream("Weather?")))
print(asyncio.run(model(use_responses_api=True).ainvoke("Weather?")).text)
try:
    model(timeout=0.5, max_retries=0).invoke("Take your time.")
except APITimeoutError:
    print("timed out")
