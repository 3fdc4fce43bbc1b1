import asyncio

import pytest

from reasoning_guard import route
from tests.frameworks.harness import CAP, MODEL, RETRIED, Forecast, need

instructor = need("instructor")

MODES = {"responses": instructor.Mode.RESPONSES_TOOLS, "chat": instructor.Mode.JSON_SCHEMA}

pytestmark = pytest.mark.parametrize("api", MODES)


def request(api):
    cap = {"max_completion_tokens" if api == "chat" else "max_output_tokens": CAP}
    return {"model": MODEL, "messages": [{"role": "user", "content": "Weather?"}], "response_model": Forecast, **cap}


def test_structured_output(harness, api):
    extractor = instructor.from_openai(harness.client.route("weather"), mode=MODES[api])
    assert extractor.create(**request(api)).sky == "sunny"
    harness.check(api, RETRIED)


def test_structured_output_async(harness, api):
    extractor = instructor.from_openai(harness.async_client, mode=MODES[api])
    with route("weather"):
        assert asyncio.run(extractor.create(**request(api))).sky == "sunny"
    harness.check(api, RETRIED)


def test_a_stream(harness, api):
    extractor = instructor.from_openai(harness.client, mode=MODES[api])
    with route("weather"):
        partials = list(extractor.create_partial(**request(api)))
    assert partials[-1].sky == "sunny"
    harness.check(api, RETRIED)
