"""The SDK's `.stream()` helpers raise on truncated JSON as `parse` does."""

import asyncio

import openai
import pydantic
import pytest

from reasoning_guard import TruncatedError, report
from reasoning_guard.testing import Turn
from tests.call.helpers import both_apis
from tests.rig import Rig

LONG_JSON = Turn(text='{"sku": "' + "A" * 2000 + '"}', thinking=100)


class Order(pydantic.BaseModel):
    sku: str


def build_format(api):
    return {"text_format" if api == "responses" else "response_format": Order}


@both_apis
def test_truncated_json_raises_the_guards_error_with_the_usage(api):
    rig = Rig(LONG_JSON, max_cap=200)
    with pytest.raises(TruncatedError) as caught, rig.ask(api, method="stream", cap=200, **build_format(api)) as stream:
        list(stream)
    assert (report(caught.value).usage.output_tokens, len(rig.reports)) == (200, 1)
    assert isinstance(caught.value, openai.LengthFinishReasonError) == (api == "chat")


@both_apis
def test_the_async_helpers_do_too(api):
    rig = Rig(LONG_JSON, max_cap=200)

    async def main():
        async with rig.ask(api, client=rig.async_client(), method="stream", cap=200, **build_format(api)) as stream:
            await stream.until_done()

    with pytest.raises(TruncatedError):
        asyncio.run(main())


@both_apis
def test_truncated_prose_still_reaches_the_caller(api):
    rig = Rig(Turn(text="word " * 400, thinking=100), max_cap=200)
    with rig.ask(api, method="stream", cap=200) as stream:
        list(stream)
    assert rig.last.outcome == "truncated"
